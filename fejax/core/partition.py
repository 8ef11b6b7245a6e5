"""The KL penalty's partition function and moments, in passes that need little memory.

The gaps and the prior are shared by every temperature of a sweep, so only a block of
exponentials ever exists for all temperatures at once. Nothing here is differentiated.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from fejax._base.blocks import block_rows, blocked_sum
from fejax._base.numerics import einsum, positive_or_one
from fejax.core.problem import Optimum, Problem, lowest_score, score

# A kernel cannot see how wide the user's vmap is; blocks are sized for a modest sweep.
_ASSUMED_SWEEP = 16
# A variance taken from raw moments is kept if it cancels by less than this factor.
_CANCELLATION_LIMIT = 64


class Moments(NamedTuple):
    """``Σ p·exp(score)``, and the mean and mean square of the gap under ``q*``."""

    partition: Array
    mean: Array
    mean_square: Array


def boltzmann(score: Array, prior: Array | None) -> Array:
    """``p·exp(score)``. Only a state that the prior removes can have a positive score."""
    return jnp.exp(score) if prior is None else prior * jnp.exp(jnp.minimum(score, 0))


def _sum(problem: Problem, fn: Callable[[Array, Any], Array]) -> Array:
    """Add up ``fn(gap, prior)`` over blocks of states."""
    return blocked_sum(
        lambda loss, prior: fn(problem.replace(loss=loss).gap, prior),
        problem.loss,
        problem.prior,
        rows=block_rows(_ASSUMED_SWEEP),
        axis=problem.axis,
    )


def moments(problem: Problem) -> Moments:
    """All three moments from one product, ``exp(score) @ [1, gap, gap²]``."""
    axis = problem.axis

    def block(gap: Array, prior: Array | None) -> Array:
        finite = jnp.where(jnp.isinf(gap), 0, gap)
        square = jnp.minimum(jnp.abs(finite), -lowest_score(gap.dtype)) ** 2
        powers = jnp.stack([jnp.ones_like(gap), finite, square])
        weights = boltzmann(score(gap, problem.temperature), prior)
        sums = einsum("k...n,...n->k...", *(jnp.moveaxis(a, axis, -1) for a in (powers, weights)))
        return jnp.expand_dims(sums, axis)

    partition, first, second = _sum(problem, block)
    return Moments(partition, *(raw / positive_or_one(partition) for raw in (first, second)))


def heat_capacity(problem: Problem, moments: Moments) -> Array:
    """``Var[score]``, from the moments when they allow it and from a second pass otherwise."""
    temperature = problem.temperature
    variance = moments.mean_square - moments.mean**2
    # Outside this range of temperatures, the square of a gap that matters may not be a float.
    in_range = jnp.abs(jnp.log(temperature)) < jnp.log(-lowest_score(variance.dtype)) * 2 / 3
    trusted = in_range & ~(moments.mean**2 > _CANCELLATION_LIMIT * variance)

    def second_pass(state: tuple[Array, Array]) -> tuple[Array, Array]:
        # Reading the state keeps XLA from hoisting the pass out of the loop.
        mean = jnp.where(state[0], 0, moments.mean)

        def block(gap: Array, prior: Array | None) -> Array:
            weights = boltzmann(score(gap, temperature), prior)
            deviation = jnp.where(weights == 0, 0, score(gap - mean, temperature))
            return problem.sum(weights * deviation**2)

        centred = _sum(problem, block) / positive_or_one(moments.partition)
        return jnp.ones_like(state[0]), jnp.where(state[0], state[1], centred)

    # Under vmap a cond would run both branches; a loop runs only if some member needs it.
    first_pass = trusted, variance / temperature**2
    return lax.while_loop(lambda state: ~state[0].all(), second_pass, first_pass)[1]


def optimum(problem: Problem, known: Moments | None = None) -> Optimum:
    """``J*``, ``D(q*)`` and ``τ``. XLA drops the pass behind any of them that is not used."""
    temperature = problem.finite_temperature
    mean = (known or moments(problem)).mean
    if problem.prior is None:
        partition = (
            known.partition
            if known
            else _sum(problem, lambda gap, _: problem.sum(jnp.exp(score(gap, temperature))))
        )
        log_partition = jnp.log(positive_or_one(partition))
        excess = -temperature * log_partition
        threshold = log_partition + jnp.log(problem.reference)
        return Optimum(excess, score(mean, temperature) - log_partition, threshold)
    excess, log_partition = _against_prior(problem, problem.prior)
    divergence = jnp.maximum(score(mean, problem.temperature) - log_partition, 0)
    is_prior = jnp.isinf(problem.temperature) & (_removed_mass(problem, problem.prior) == 0)
    return Optimum(excess, jnp.where(is_prior, 0, divergence), log_partition)


def _removed_mass(problem: Problem, prior: Array) -> Array:
    return problem.sum(jnp.where(jnp.isinf(problem.gap), prior, 0))


def _against_prior(problem: Problem, prior: Array) -> tuple[Array, Array]:
    """``J*`` and ``log Z``, from ``J* = U − T·log1p(E_p[expm1((U − L)/T)])``.

    That holds for any ``U``. If ``U ≥ J*`` the mean is not negative, so nothing cancels when it is
    cold, and ``expm1`` keeps every digit when it is hot. ``U`` is the free energy of the better of
    two candidates: the prior on the best states, and the prior on all that are not removed.
    """
    gap, temperature = problem.gap, problem.finite_temperature
    kept = jnp.where(jnp.isinf(gap), 0, prior)
    kept_mass = positive_or_one(problem.sum(kept))
    mean_gap = problem.sum(jnp.where(kept == 0, 0, kept * gap)) / kept_mass
    warm = jnp.log1p(_removed_mass(problem, prior) / kept_mass) - score(mean_gap, temperature)
    cold = -jnp.log(positive_or_one(problem.sum(jnp.where(gap == 0, prior, 0))))
    shift = jnp.minimum(warm, cold)

    def block(gap: Array, prior: Array) -> Array:
        return problem.sum(prior * jnp.expm1(shift + score(jnp.maximum(gap, 0), temperature)))

    log_partition = jnp.where(problem.is_empty, 0, jnp.log1p(_sum(problem, block)) - shift)
    # Once gap / T underflows, J* has long since reached the mean.
    has_underflowed = warm < jnp.finfo(gap.dtype).tiny ** 0.75
    return jnp.where(has_underflowed, mean_gap, -temperature * log_partition), log_partition
