"""Metropolis moves for continuous parameters, both shaped by a `Proposal`.

A jump is a fresh draw from the proposal. It needs no gradient and crosses between modes, and where
the proposal fits, two or three jumps are all that a stage needs. A glide is Hamiltonian Monte
Carlo (Duane et al., 1987) in the frame of a component that the particle is drawn to belong to.

Each half of the particles moves by the proposal that was fitted to the other half, since a
proposal that has seen a particle is too dense there.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn import logsumexp

from fejax._base import host, streams
from fejax._base.numerics import namespace
from fejax._base.records import Record
from fejax.sampling.proposal import Proposal
from fejax.sampling.tempering import Cloud, Turn, merged

# Glides join in when fewer jumps than this are accepted, or after this many moves.
_ENOUGH_JUMPS, _PATIENCE = 0.25, 4
_GLIDES_ACCEPTED = 0.65
# Steps differ among particles by up to this factor: short ones get into narrow places.
_STEP_RANGE = 4.0
_MOST_LEAPS = 16


class Moves(Record):
    """What the moves have learnt. Each array has a first axis for the two halves.

    Attributes:
        proposal: The proposal that moves each half.
        log_joint: Its `Proposal.log_joint` at the particles.
        steps: The longest step of a glide in each component's frame.
        jumps_accepted: The share of the last jumps that were.
        is_offering: Whether the proposal has a new component, with no particle yet to refit it.
    """

    proposal: Proposal
    log_joint: Array
    steps: Array
    jumps_accepted: Array
    is_offering: Array

    @classmethod
    def around(cls, points: Array) -> Self:
        xp = namespace(points)
        proposal = host.each(Proposal.around, halves(points))
        log_joint = xp.zeros((*proposal.log_weights.shape, points.shape[1] // 2), points.dtype)
        steps = xp.full_like(proposal.log_weights, len(points) ** -0.25)
        return cls(proposal, log_joint, steps, xp.ones((), points.dtype), xp.bool_(False))

    def adapted(self, points: Array, is_counted: Array, slowest: Array) -> Self:
        """The moves for a new stage. ``slowest`` is the row that the last stage mixed least."""
        points, is_counted = halves(points), halves(is_counted)
        refit = partial(Proposal.refitted, row=slowest)
        proposal = host.each(refit, self.proposal, points[::-1], is_counted[::-1])
        proposal = host.where(self.is_offering, self.proposal, proposal)
        log_joint = host.each(Proposal.log_joint, proposal, points)
        return self.replace(proposal=proposal, log_joint=log_joint, is_offering=np.False_)

    def including(self, component: Proposal) -> Self:
        """The moves with this component in both proposals."""
        include = jax.vmap(Proposal.including, (0, None, 0))
        proposal = include(self.proposal, component, self.log_joint)
        return self.replace(proposal=proposal, is_offering=jnp.bool_(True))


def halves(values: Array) -> Array:
    """The two halves of the last axis, along a new first one."""
    return namespace(values).moveaxis(values.reshape(*values.shape[:-1], 2, -1), -2, 0)


def joined(parts: Array) -> Array:
    """The inverse of `halves`."""
    return merged(namespace(parts).moveaxis(parts, 0, -2))


def random_parts(key: Array, proposal: Proposal, count: int) -> tuple[Array, Array, Array]:
    """For each half: normal noise, uniform numbers for `Proposal.draws`, and two more rows."""
    size, dtype = proposal.size, proposal.means.dtype
    shape = 2, size + proposal.freedom // 2 + 2, count
    signed = jax.random.uniform(key, shape, dtype, jnp.finfo(dtype).eps - 1, 1)
    uniforms = (signed[:, size:] + 1) / 2
    return 2**0.5 * lax.erf_inv(signed[:, :size]), uniforms[:, 2:], uniforms[:, :2]


def chosen(log_weights: Array, uniforms: Array) -> Array:
    """For each half, a component for each particle, as a column that is true in one place."""
    xp = namespace(uniforms)
    ends = xp.cumsum(host.softmax(log_weights, 1)[0], 1)
    index = xp.sum(ends[:, :-1] < uniforms[:, None], 1, keepdims=True)
    return index == xp.arange(log_weights.shape[1])[:, None]


def fresh(seed: Array, proposal: Proposal, count: int) -> Array:
    """For each half, so many draws from its proposal."""
    dtype = proposal.means.dtype
    noise = streams.normal(seed, (2, proposal.size, count), dtype)
    uniforms = streams.uniform(seed + 1, (2, proposal.freedom // 2 + 1, count), dtype)
    is_chosen = chosen(proposal.log_weights[..., None], uniforms[:, 0])
    return host.each(Proposal.draws, proposal, is_chosen, noise, uniforms[:, 1:])


def move(
    key: Array,
    cloud: Cloud,
    moves: Moves,
    cloud_at: Callable[[Array], Cloud],
    energy: Callable[[Cloud], Array],
    gradient: Callable[[Array], Array] | None,
    turn: Turn,
    is_careful: Array,
) -> tuple[Cloud, Moves]:
    """One jump or glide of every particle, which leaves ``exp(−energy)`` as it is."""
    proposal, old = moves.proposal, moves.log_joint
    noise, stretches, uniforms = random_parts(key, proposal, old.shape[2])
    is_glide = _is_glide(turn, moves.jumps_accepted, is_careful)
    is_chosen = chosen(jnp.where(is_glide, old, proposal.log_weights[..., None]), uniforms[:, 0])

    def own(values: Array) -> Array:
        return jnp.sum(jnp.where(is_chosen, values, 0), 1)

    def jump() -> tuple[Array, Array]:
        return jax.vmap(Proposal.draws)(proposal, is_chosen, noise, stretches), 0 * uniforms[:, 0]

    def glide() -> tuple[Array, Array]:
        steps = own(moves.steps[..., None])
        leaps = jnp.clip(jnp.ceil(2.4 / steps.mean()), 2, _MOST_LEAPS).astype(jnp.int32)
        steps = (steps * _STEP_RANGE ** -stretches[:, 0])[:, None]
        return _glide(proposal, is_chosen, halves(cloud.states), noise, steps, leaps, gradient)

    points, cooling = lax.cond(is_glide, glide, jump)
    trial, new = cloud_at(joined(points)), jax.vmap(Proposal.log_joint)(proposal, points)
    # A glide must also keep the chance of its component, which is joint over marginal.
    gain = halves(energy(cloud) - energy(trial)) + logsumexp(old, 1) - logsumexp(new, 1)
    gain += jnp.where(is_glide, cooling + own(new - old), 0)
    is_accepted = jnp.log(uniforms[:, 1]) < gain

    rates = jnp.sum(is_chosen * (is_accepted - _GLIDES_ACCEPTED)[:, None], 2) / (
        is_chosen.sum(2) + 8
    )
    steps = jnp.clip(moves.steps * jnp.exp(1.5 * rates), 1e-4, 2).astype(old.dtype)
    return jax.tree.map(partial(jnp.where, joined(is_accepted)), trial, cloud), moves.replace(
        log_joint=jnp.where(is_accepted[:, None], new, old),
        steps=jnp.where(is_glide, steps, moves.steps),
        jumps_accepted=jnp.where(is_glide, moves.jumps_accepted, is_accepted.mean(dtype=old.dtype)),
    )


def _is_glide(turn: Turn, jumps_accepted: Array, is_careful: Array) -> Array:
    """Jumps hide how slowly particles reach what the proposal misses, such as a funnel's neck.

    So glides work alone until the particles first settle, and nearly alone in a careful pass.
    """
    alternates = (turn.beta == 1) | (jumps_accepted < _ENOUGH_JUMPS) | (turn.num_moves >= _PATIENCE)
    usually = alternates & (turn.num_moves % 2 == 1)
    on_the_way = jnp.where(is_careful, turn.num_moves % 16 != 15, usually)
    return jnp.where(turn.beta < 1, on_the_way, usually | (turn.num_settled == 0))


def _glide(
    proposal: Proposal,
    is_chosen: Array,
    points: Array,
    momentum: Array,
    steps: Array,
    leaps: Array,
    gradient: Callable[[Array], Array] | None,
) -> tuple[Array, Array]:
    """The ends of leapfrog trajectories, and the kinetic energy that each has lost."""
    colour = partial(jax.vmap(Proposal.colour), proposal, is_chosen)
    pull_back = jax.linear_transpose(colour, momentum)

    def force(points: Array) -> Array:
        if gradient is None:
            # Any force keeps the move exact, and the component's own is a fair guess.
            return -jax.vmap(Proposal.whiten)(proposal, is_chosen, points)
        (slope,) = pull_back(halves(gradient(joined(points))))
        return jnp.where(jnp.isfinite(slope), -slope, 0)

    def leap(count: Any, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        points, momentum = carry
        points += colour(jnp.where(count == 0, steps / 2, steps) * momentum)
        return points, momentum + steps * force(points)

    points, last = lax.fori_loop(0, leaps, leap, (points, momentum))
    return points + colour(steps / 2 * last), jnp.sum(momentum**2 - last**2, 1) / 2
