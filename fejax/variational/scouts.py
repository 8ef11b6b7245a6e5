"""Points that run downhill from far and wide, to find the modes that a Gaussian leaves out.

A scout costs one gradient a step, where a Gaussian costs dozens. Each takes L-BFGS steps within a
trust radius, in the whitened coordinates of the best Gaussian so far.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base.records import Record
from fejax.variational.families import Diagonal
from fejax.variational.quasi_newton import Memory, select, times_inverse_hessian
from fejax.variational.target import Target

MOST_STEPS = 100
_MEMORY = 6
# A scout stops when its next step promises fewer nats than this.
_TOL = 0.01


class Scout(Record):
    """One scout in whitened coordinates, or a row for each. ``move`` is the step to try next."""

    position: Array
    energy: Array
    gradient: Array
    memory: Memory
    move: Array
    radius: Array
    is_running: Array

    @property
    def is_on_plateau(self) -> Array:
        """Whether it stopped without meeting any curvature."""
        return ~self.is_running & ~self.memory.steps.any((-2, -1))


def launch(key: Array, target: Target, frame: Diagonal, count: int) -> Scout:
    """Pairs of scouts: from the prior, and on either side of 0, the first guess and ``frame``."""
    guess, best, gaussian = target.space.flat_start(), frame.mean, frame.gaussian()
    rounds, size = -(-count // 8), best.size
    bits = jax.random.bits(key, (4, rounds, size + 1), jnp.uint32)
    uniform = bits[..., 1:].astype(best.dtype) / 2.0**31 - 1
    corners = jnp.sign(uniform) * (1 + jnp.abs(uniform)) / 2
    sides = np.array([1, -1], best.dtype)[:, None, None]

    draws = jax.vmap(target.draw)(bits[..., 0].reshape(-1, 2))
    draws = draws.reshape(2, rounds, size)
    from_prior = jnp.where(jnp.isfinite(draws), draws, 2 * sides * uniform[0])
    # A symmetry of sign puts a mode at a mirror image, where chance would seldom look.
    images = (sides * jnp.sign(uniform[1]) * best).at[:, 0].set([-best, 2 * guess - best])
    near_guess = guess + sides * corners[2] * (2 + 2 * jnp.abs(guess))
    # A random direction has a share of 1/√size along any given one.
    reach = (3 * math.sqrt(size + 3) * 4.0 ** (np.arange(rounds) % 4)).astype(best.dtype)
    near_best = best + sides * corners[3] * reach[:, None] * gaussian.flat_stddev()

    points = jnp.stack([from_prior, images, near_guess, near_best]).transpose(2, 0, 1, 3)
    return at(gaussian.whiten(points.reshape(-1, size)[:count] - best))


def at(position: Array) -> Scout:
    """A scout at each row, before its first step."""
    (count, size), dtype = position.shape, position.dtype
    zeros, empty = jnp.zeros_like(position), jnp.zeros((count, _MEMORY, size), dtype)
    radius = (1 + jnp.linalg.norm(position, axis=1)) / 16
    energy, is_running = jnp.full(count, jnp.inf, dtype), jnp.ones(count, bool)
    return Scout(position, energy, zeros, Memory(empty, empty), zeros, radius, is_running)


def points(scouts: Scout, frame: Diagonal) -> Array:
    """Where the scouts are, as flat unconstrained vectors."""
    return frame.mean + frame.gaussian().colour(scouts.position)


def step(scouts: Scout, target: Target, frame: Diagonal) -> Scout:
    """Try each scout's move, and choose its next."""
    trials = scouts.position + scouts.move
    moved = jax.vmap(_move)(scouts, *target.whitened(frame, trials))
    return jax.vmap(select)(scouts.is_running, moved, scouts)


def _move(scout: Scout, energy: Array, gradient: Array) -> Scout:
    is_better = (energy <= scout.energy) & jnp.isfinite(energy + jnp.sum(gradient**2))
    was_lost, length = jnp.isinf(scout.energy), jnp.linalg.norm(scout.move)
    change = gradient - scout.gradient
    is_convex = jnp.sum(scout.move * change) > 0
    memory = scout.memory.pushed(scout.move, change)
    memory = select(is_better & is_convex & ~was_lost, memory, scout.memory)
    radius = jnp.where(is_better, jnp.maximum(scout.radius, 2 * length), length / 4)
    radius = jnp.where(was_lost, scout.radius, radius)
    position, energy, gradient = select(
        is_better,
        (scout.position + scout.move, energy, gradient),
        (scout.position, scout.energy, scout.gradient),
    )
    direction = -times_inverse_hessian(memory, lambda vector: vector, gradient)
    # Where the slope has not eased, only the radius says how far to go.
    stretch = radius / jnp.linalg.norm(direction)
    move = direction * jnp.where(is_better & (was_lost | ~is_convex), stretch, jnp.fmin(stretch, 1))
    # With no finite point yet, draw in towards the frame.
    is_lost = jnp.isinf(energy)
    return Scout(
        jnp.where(is_lost, position / 2, position),
        energy,
        gradient,
        memory,
        jnp.where(is_lost, 0, move),
        jnp.where(is_lost, radius / 2, radius),
        jnp.where(is_lost, radius > 1e-3, -jnp.sum(move * gradient) > _TOL),
    )
