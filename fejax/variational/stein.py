"""Particles, moved by Stein variational gradient descent (Liu and Wang 2016).

Each moves along ``Σ_j ∇_j k(x_j, x) − k(x_j, x)·∇U(x_j)``, for the energy ``U = L/T − log prior``:
the steepest descent of ``J/T = E_q[U] − H(q)`` among the smooth maps of the kernel ``k``.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import callables, inputs, kernels
from fejax._base.derivatives import undifferentiated
from fejax._base.inputs import ArrayLike, PyTree
from fejax._base.numerics import matmul
from fejax._base.results import per_member
from fejax._base.rows import map_rows
from fejax._base.solver import Solution, Status, first_status, has_answer, iterate, pursue, report
from fejax._base.streams import as_seed
from fejax.core.gaussian import LARGEST_DENSE, Gaussian
from fejax.variational import modes
from fejax.variational.numpyro_model import NumPyroModel
from fejax.variational.posterior import as_chains
from fejax.variational.target import Target, explain_invalid, pose

__all__ = ["State", "init", "step"]

_MOMENTUM = 0.9
# In standard deviations of the best Gaussian.
_LONGEST_MOVE = 0.3
# How many differences between the particles' coordinates are held at once.
_BLOCK = 2**20


class Particles(Solution):
    """The result of `fit_particles`.

    Attributes:
        particles: The parameters' pytree, with one row for each equally weighted particle.
    """

    particles: PyTree

    @property
    @per_member
    def mean(self) -> PyTree:
        """The particles' mean, in the parameters' structure."""
        return jax.tree.map(lambda leaf: leaf.mean(0), self.particles)

    @property
    @per_member
    def stddev(self) -> PyTree:
        """Their standard deviations."""
        return jax.tree.map(lambda leaf: leaf.std(0), self.particles)

    def draws(self) -> dict[str, np.ndarray]:
        """The particles as one chain, with a name for each parameter, as ArviZ takes them."""
        return as_chains(self.particles, self.sweep_shape)


class State(Solution):
    """The solver between steps.

    Attributes:
        frame: The Gaussian in whose whitened coordinates the particles move.
        positions: The particles in those coordinates.
        velocity: Their momentum.
        force: Their last Stein gradient.
        rates: Their step sizes.
    """

    frame: Gaussian
    positions: Array
    velocity: Array
    force: Array
    rates: Array

    @property
    @per_member
    def points(self) -> Array:
        """The particles, as flat unconstrained vectors."""
        return self.frame.mean + self.frame.colour(self.positions)


def fit_particles(
    key: Array,
    loss: Callable[..., Array] | NumPyroModel,
    init: PyTree = None,
    temperature: ArrayLike = 1.0,
    prior: Any = None,
    *,
    args: tuple = (),
    transform: PyTree = None,
    num_particles: int = 128,
    num_starts: int | None = None,
    max_steps: int = 5000,
    tol: float = 2e-3,
) -> Particles:
    """Particles that descend ``E_q[loss] + T·KL(q‖prior)``, for skewed or many-peaked posteriors.

    They begin as draws from the Gaussians that `fit` finds, shared among the modes by mass, and
    move in the units of the best of these. Use several times as many particles as parameters.

    Args:
        key: A PRNG key.
        loss: As in `fit`.
        init: One first guess, as in `fit`.
        temperature: As in `fit`.
        prior: As in `fit`.
        args: Further arguments of ``loss``.
        transform: As in `fit`.
        num_particles: More than there are parameters. A step costs the square of this.
        num_starts: As in `fit`.
        max_steps: The step limit.
        tol: The root mean square of the whitened Stein gradient at which to stop.
    """
    key = inputs.as_key(key)
    target = pose(loss, init, temperature, prior, args=args, transform=transform)
    size = target.space.flat.size
    if not size < inputs.as_count("num_particles", num_particles) <= LARGEST_DENSE:
        raise ValueError(
            f"num_particles = {num_particles} must exceed the {size} parameters, to span them, "
            f"and be at most {LARGEST_DENSE}. For many parameters, use `fit`."
        )
    tol = inputs.as_non_negative("tol", tol)
    target = undifferentiated("fit_particles", target)
    result = _fit(key, target, max_steps, tol, num_particles, num_starts)
    return report("fit_particles", result, {Status.INVALID: lambda: explain_invalid(target)})


def _fit(
    key: Array, target: Target, max_steps: int, tol: float, num_particles: int, num_starts: Any
) -> Particles:
    state = init(key, target, num_particles, num_starts)
    work = num_particles * (target.width + num_particles * target.space.flat.size)
    state = pursue("fit_particles", partial(_advance, target, tol), state, max_steps, work)
    return _conclude(target, state)


@callables.jit
def _advance(target: Target, tol: float, state: State, limit: Any) -> State:
    return iterate(partial(step, target=target, tol=tol), state, limit)


@callables.jit
def _conclude(target: Target, state: State) -> Particles:
    points = state.points * inputs.nan_unless(has_answer(state.status), state.positions.dtype)
    return Particles(jax.vmap(target.shown)(points), status=state.status, num_steps=state.num_steps)


@kernels.broadcasting
def init(
    key: Array, target: Target, num_particles: int = 128, num_starts: int | None = None
) -> State:
    """Particles drawn from the Gaussian on each mode that the starts find."""
    solver_key, draw_key = jax.random.split(inputs.as_key(key))
    num_starts = modes.as_num_starts(num_starts, target.space.flat.size)
    found = modes.solve("fit_particles", as_seed(solver_key), target, num_starts, 1000, 5e-3)
    return _scatter(draw_key, found, num_particles)


@partial(kernels.jit, static_argnames="num_particles")
def _scatter(key: Array, best: modes.Modes, num_particles: int) -> State:
    frame, dtype = best.q.gaussian(), best.q.mean.dtype
    noise = jax.random.normal(key, (num_particles, best.q.mean.size), dtype)
    # Particles seldom cross between modes, so their shares are set here, without sampling noise.
    quantiles = (jnp.arange(num_particles, dtype=dtype) + 0.5) / num_particles
    homes = jnp.sum(quantiles[:, None] > jnp.cumsum(best.weights)[:-1], 1)
    draws = jax.vmap(lambda q: q.mean + q.gaussian().colour(noise))(best.found)
    positions = frame.whiten(draws[homes, jnp.arange(num_particles)] - frame.mean)
    positions = jnp.where(best.weights.any(), positions, noise)
    zeros, rates = jnp.zeros_like(positions), jnp.full((num_particles, 1), 0.1, dtype)
    status = first_status((best.status == Status.INVALID.value, Status.INVALID))
    return State(frame, positions, zeros, zeros, rates, status=status, num_steps=jnp.int32(0))


@kernels.broadcasting
def step(state: State, target: Target, tol: float | Array = 2e-3) -> State:
    """Move each particle along its Stein gradient, with momentum and a step size of its own."""

    def energy(position: Array) -> Array:
        return target.energy(state.frame.mean + state.frame.colour(position))

    values, gradients = target.map(jax.value_and_grad(energy), state.positions)
    is_usable = jnp.isfinite(values + gradients.sum(1))[:, None]
    # A particle that has left the support is pulled back by the Gaussian's own gradient.
    force = _stein_gradient(state.positions, jnp.where(is_usable, gradients, state.positions))
    has_turned = jnp.sum(force * state.force, 1, keepdims=True) < 0
    rates = jnp.minimum(state.rates * jnp.where(has_turned, 0.7, 1.02), 2)
    is_downhill = jnp.sum(force * state.velocity, 1, keepdims=True) > 0
    velocity = jnp.where(is_downhill, _MOMENTUM, 0) * state.velocity + rates * force
    velocity /= jnp.maximum(jnp.abs(velocity).max(1, keepdims=True) / _LONGEST_MOVE, 1)
    is_done = (jnp.mean(force**2) < tol**2) & is_usable.all()
    return state.replace(
        positions=state.positions + jnp.where(is_done, 0, velocity),
        velocity=velocity,
        force=force,
        rates=rates,
        status=first_status((is_done, Status.CONVERGED)),
        num_steps=state.num_steps + 1,
    )


def _stein_gradient(x: Array, gradients: Array) -> Array:
    """``Σ_j ∇_j k(x_j, x) − k(x_j, x)·∇U(x_j)``, over each particle's own sum of the kernel.

    The kernel is Gaussian plus linear. Alone, the Gaussian one shrinks the spread as the dimension
    grows; the linear one holds the mean and covariance of a Gaussian target exactly.
    """
    count, size = x.shape
    distances = map_rows(lambda row: jnp.sum((row - x) ** 2, 1), x, max(_BLOCK // x.size, 1))
    kernel = jnp.exp(-distances / (2 * size))
    total = kernel.sum(1, keepdims=True)
    local = (total * x - matmul(kernel, x)) / size - matmul(kernel, gradients)
    centred = x - x.mean(0)
    spread = jnp.mean(centred**2)
    linear = (count * centred - matmul(centred, matmul(centred.T, gradients))) / spread
    return (local + linear - gradients.sum(0)) / (total + count)
