"""The partition function ``Z = Σ p·exp(−L/T)``, from which KL has ``J* = −T log Z``, and moments.

The gaps and the prior are shared by every temperature of a sweep, so only a block of
exponentials ever exists for all temperatures at once. Nothing here is differentiated.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base.batching import sees_batch
from fejax._base.blocks import blocked_sum, fused_sums
from fejax._base.numerics import einsum, positive_or_one, weigh
from fejax._base.platform import block_rows, in_even_parts, on_cpu
from fejax.core.problem import GibbsProblem, Optimum, lowest_score, score

# From this many temperatures on, a CPU takes the moments fastest as a matrix product.
_WIDE_SWEEP = 8
# A product adds its terms in order, and drifts, so it is taken over short runs of states.
_RUN, _LONGEST_PRODUCT = 64, 2**14
# Sums that XLA fuses store nothing, so their blocks can be this much longer.
_FUSED_BLOCKS = 16
# A variance taken from raw moments is kept if it cancels by less than this factor.
_CANCELLATION_LIMIT = 64


class Moments(NamedTuple):
    """``Σ p·exp(score)``, and the mean and mean square of the gap under ``q*``."""

    partition: Array
    mean: Array
    mean_square: Array


@in_even_parts
def boltzmann(score: Array, prior: Array | None) -> Array:
    """``p·exp(score)``. Only a state that the prior removes can have a positive score."""
    return jnp.exp(score) if prior is None else prior * jnp.exp(jnp.minimum(score, 0))


def _sweep_width(problem: GibbsProblem) -> int:
    """How many temperatures share each loss."""
    problems = np.broadcast_shapes(problem.least.shape, problem.temperature.shape)
    return math.prod(problems) // max(problem.least.size, 1)


def _fused_rows(problem: GibbsProblem) -> int:
    return _FUSED_BLOCKS * block_rows(_sweep_width(problem) * problem.least.size)


def _sum(problem: GibbsProblem, fn: Callable[[Array, Any], Any], rows: int | None = None) -> Any:
    """Add up ``fn(gap, prior)`` over blocks of states, if a sweep would outgrow the losses."""
    if _sweep_width(problem) <= 1:
        return fn(problem.gap, problem.prior)
    rows = rows or _fused_rows(problem)
    return blocked_sum(fn, problem.gap, problem.prior, rows=rows, axis=problem.axis)


@sees_batch
def moments(problem: GibbsProblem) -> Moments:
    """All three moments from one pass: ``exp(score) @ [1, gap, gap²]``."""
    axis = problem.axis
    is_product = on_cpu() and _sweep_width(problem) >= _WIDE_SWEEP

    def block(gap: Array, prior: Array | None) -> list[Array]:
        # Only a state that the prior removes can have a negative gap.
        gap = gap if prior is None else jnp.maximum(gap, 0)
        finite = jnp.where(jnp.isinf(gap), 0, gap)
        powers = [jnp.ones_like(gap), finite, jnp.minimum(finite, -lowest_score(gap.dtype)) ** 2]
        powers = powers if prior is None else [prior * power for power in powers]
        if not is_product or gap.shape[axis] % _RUN:
            factors = boltzmann(score(gap, problem.temperature), None)
            return [problem.sum(power * factors) for power in powers]
        # With the temperatures last, the product needs no transpose.
        factors = jnp.exp(score(in_runs(gap), problem.temperature.squeeze(axis)))
        sums = einsum("rkn...,rn...->rk...", jnp.stack([*map(in_runs, powers)], 1), factors)
        return list(jnp.expand_dims(sums.sum(0), axis))

    def in_runs(values: Array) -> Array:
        values = jnp.moveaxis(values, axis, 0)
        return values.reshape(-1, _RUN, *values.shape[1:])

    rows = min(_fused_rows(problem), _LONGEST_PRODUCT) if is_product else None
    partition, first, second = _sum(problem, block, rows)
    return Moments(partition, *(raw / positive_or_one(partition) for raw in (first, second)))


@sees_batch
def _partition(problem: GibbsProblem) -> Array:
    return _sum(problem, lambda gap, _: problem.sum(jnp.exp(score(gap, problem.temperature))))


@sees_batch
def heat_capacity(known: tuple[GibbsProblem, Moments]) -> Array:
    """``Var[score]``, from the moments when they allow it and from a second pass otherwise."""
    problem, moments = known
    temperature = problem.temperature
    variance = moments.mean_square - moments.mean**2
    # Outside this range of temperatures, the square of a gap that matters may not be a float.
    in_range = jnp.abs(jnp.log(temperature)) < jnp.log(-lowest_score(variance.dtype)) * 2 / 3
    trusted = in_range & ~(moments.mean**2 > _CANCELLATION_LIMIT * variance)

    def second_pass() -> Array:
        def block(gap: Array, prior: Array | None) -> Array:
            weights = boltzmann(score(gap, temperature), prior)
            deviation = jnp.where(weights == 0, 0, score(gap - moments.mean, temperature))
            return problem.sum(weights * deviation**2)

        centred = _sum(problem, block, block_rows(variance.size))
        return centred / positive_or_one(moments.partition)

    return lax.cond(trusted.all(), lambda: variance / temperature**2, second_pass)


def optimum(problem: GibbsProblem, known: Moments | None = None) -> Optimum:
    """``J*``, ``D(q*)`` and ``τ``. XLA drops the pass behind any of them that is not used."""
    if problem.handicap is not None:
        return _with_handicap(problem)
    temperature = problem.finite_temperature
    mean = (known or moments(problem)).mean
    if problem.prior is None:
        partition = known.partition if known else _partition(problem)
        log_partition = jnp.log(positive_or_one(partition))
        excess = -temperature * log_partition
        threshold = log_partition + jnp.log(problem.reference)
        return Optimum(excess, score(mean, temperature) - log_partition, threshold)
    excess, log_partition = _against_prior(problem)
    divergence = jnp.maximum(score(mean, temperature) - log_partition, 0)
    return Optimum(excess, divergence, log_partition)


def _with_handicap(problem: GibbsProblem) -> Optimum:
    """`optimum` for a log prior. The best state differs by temperature, so a sweep shares none."""
    assert problem.handicap is not None
    temperature, weights = problem.finite_temperature, boltzmann(problem.score, problem.prior)
    total = positive_or_one(problem.sum(weights))
    mean = problem.sum(weigh(weights / total, problem.gap))
    scores = score(jnp.maximum(problem.gap, 0), temperature)
    # Z − 1, which keeps its digits when it is hot.
    terms = problem.reference * jnp.expm1(scores)
    shortfall = problem.sum(jnp.where(problem.handicap > 0, 0, terms))
    log_partition = jnp.where(shortfall > -0.5, jnp.log1p(shortfall), problem.peak + jnp.log(total))
    has_underflowed = -log_partition < jnp.finfo(total.dtype).tiny ** 0.75
    excess = jnp.where(has_underflowed, mean, -temperature * log_partition)
    return Optimum(excess, jnp.maximum(score(mean, temperature) - log_partition, 0), jnp.log(total))


@sees_batch
def _against_prior(problem: GibbsProblem) -> tuple[Array, Array]:
    """``J*`` and ``log Z``, from ``J* = U − T·log1p(E_p[expm1((U − L)/T)])``.

    That holds for any ``U``. If ``U ≥ J*`` the mean is not negative, so nothing cancels when it is
    cold, and ``expm1`` keeps every digit when it is hot. ``U`` is the free energy of the better of
    two candidates: the prior on the best states, and the prior on all that are not removed.
    """
    gap, temperature, prior = problem.gap, problem.finite_temperature, problem.reference
    # A huge loss is usually a mask, and would spoil the second candidate.
    is_removed = jnp.abs(gap) > jnp.finfo(gap.dtype).max ** (2 / 3)
    terms = jnp.where(is_removed, 0, 1), is_removed, jnp.where(is_removed, 0, gap), gap == 0
    kept, removed, total_gap, best = fused_sums(tuple(prior * term for term in terms), problem.axis)
    mean_gap = total_gap / positive_or_one(kept)
    warm = jnp.log1p(removed / positive_or_one(kept)) - score(mean_gap, temperature)
    cold = -jnp.log(positive_or_one(best))
    shift = jnp.minimum(warm, cold)

    def block(gap: Array, prior: Array) -> Array:
        return problem.sum(prior * jnp.expm1(shift + score(jnp.maximum(gap, 0), temperature)))

    log_partition = jnp.where(problem.is_empty, 0, jnp.log1p(_sum(problem, block)) - shift)
    # Once gap / T underflows, J* has long since reached the mean.
    has_underflowed = warm < jnp.finfo(gap.dtype).tiny ** 0.75
    return jnp.where(has_underflowed, mean_gap, -temperature * log_partition), log_partition
