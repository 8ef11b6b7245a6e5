"""The partition function ``Z = Σ p·exp(−L/T)``, from which KL has ``J* = −T log Z``, and moments.

The gaps and the prior are shared by every temperature of a sweep. A wide sweep of a long vector
sums over its `Levels`; in any other, only a block of exponentials exists for all temperatures at
once. Nothing here is differentiated.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base.batching import sees_batch
from fejax._base.blocks import blocked_sum, fused_sums
from fejax._base.numerics import einsum, positive_or_one, weigh
from fejax._base.platform import block_rows, in_even_parts, on_cpu
from fejax._base.sharding import is_spread
from fejax.core.laplace import Levels
from fejax.core.problem import GibbsProblem, Optimum, lowest_score, score

# Levels cost what this many passes over the states do, and as many exponentials to set up.
_PASSES_FOR_LEVELS, _TERMS_FOR_LEVELS = 12, 2**22
# They also take the memory of 2¹⁷ floats, which a large batch of shorter vectors cannot spare.
_STATES_FOR_LEVELS = 2**14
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


def condensed(problem: GibbsProblem, passes: int) -> GibbsProblem:
    """The problem with its `Levels`, if they are faster than this many passes over the states.

    An accelerator takes the passes faster, and float64 needs more digits than levels keep.
    """
    count, axis = problem.loss.shape[problem.axis], problem.axis
    pays = passes >= _PASSES_FOR_LEVELS and count >= max(
        _STATES_FOR_LEVELS, _TERMS_FOR_LEVELS / passes
    )
    applies = problem.loss.dtype == jnp.float32 and on_cpu() and not is_spread(problem)
    if not (pays and applies) or problem.handicap is not None or problem.levels is not None:
        return problem
    states = lax.stop_gradient((problem.loss, problem.least, problem.prior))
    return problem.replace(levels=sees_batch(lambda states: Levels.of(axis, *states))(states))


def _sum(problem: GibbsProblem, fn: Callable[[Array, Any], Any], rows: int | None = None) -> Any:
    """Add up ``fn(gap, weight)``, in blocks of states if a sweep would outgrow the losses."""
    if problem.levels is not None:
        return problem.levels.sum(fn, problem.axis)
    if _sweep_width(problem) <= 1:
        return fn(problem.gap, problem.prior)
    rows = rows or _fused_rows(problem)
    return blocked_sum(fn, problem.gap, problem.prior, rows=rows, axis=problem.axis)


def _moments(problem: GibbsProblem) -> Moments:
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


def _partition(problem: GibbsProblem) -> Array:
    def block(gap: Array, count: Array | None) -> Array:
        factors = jnp.exp(score(gap, problem.temperature))
        return problem.sum(factors if count is None else count * factors)

    return _sum(problem, block)


def sample_size(problem: GibbsProblem) -> Array:
    """``1 / Σ q*²`` without a prior, which is ``Z(T)² / Z(T/2)``."""
    colder = problem.replace(temperature=problem.temperature / 2)
    return positive_or_one(_partition(problem)) ** 2 / positive_or_one(_partition(colder))


def _central_moment(problem: GibbsProblem, known: Moments, order: int) -> Array:
    """Of ``gap / T`` under ``q*``."""

    def block(gap: Array, prior: Array | None) -> Array:
        weights = boltzmann(score(gap, problem.temperature), prior)
        deviation = jnp.where(weights == 0, 0, score(known.mean - gap, problem.temperature))
        return problem.sum(weights * deviation**order)

    return _sum(problem, block, block_rows(known.mean.size)) / positive_or_one(known.partition)


def _heat_capacity(problem: GibbsProblem, known: Moments) -> Array:
    """``Var[score]``, from the moments when they allow it and from a second pass otherwise."""
    second_pass = partial(_central_moment, problem, known, 2)
    if problem.levels is not None:
        return second_pass()
    temperature, variance = problem.temperature, known.mean_square - known.mean**2
    # Outside this range of temperatures, the square of a gap that matters may not be a float.
    in_range = jnp.abs(jnp.log(temperature)) < jnp.log(-lowest_score(variance.dtype)) * 2 / 3
    trusted = in_range & ~(known.mean**2 > _CANCELLATION_LIMIT * variance)
    return lax.cond(trusted.all(), lambda: variance / temperature**2, second_pass)


def optimum(problem: GibbsProblem) -> Optimum:
    """``J*``, ``D(q*)`` and ``τ``. XLA drops the pass behind any of them that is not used."""
    return _swept_optimum(problem) if problem.handicap is None else _with_handicap(problem)


@sees_batch
def _swept_optimum(problem: GibbsProblem) -> Optimum:
    problem = condensed(problem, _sweep_width(problem))
    return _optimum(problem, _moments(problem).mean, partial(_partition, problem))


@sees_batch
def cumulants(problem: GibbsProblem) -> tuple[Optimum, Array, Array, Array]:
    """`optimum`, the mean gap, and the second and third cumulants of ``gap / T``."""
    problem = condensed(problem, _sweep_width(problem))
    known = _moments(problem)
    best = _optimum(problem, known.mean, lambda: known.partition)
    return best, known.mean, _heat_capacity(problem, known), _central_moment(problem, known, 3)


def _optimum(problem: GibbsProblem, mean: Array, partition: Callable[[], Array]) -> Optimum:
    temperature = problem.finite_temperature
    if problem.prior is None:
        log_partition = jnp.log(positive_or_one(partition()))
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


def _against_prior(problem: GibbsProblem) -> tuple[Array, Array]:
    """``J*`` and ``log Z``, from ``J* = U − T·log1p(E_p[expm1((U − L)/T)])``.

    That holds for any ``U``. If ``U ≥ J*`` the mean is not negative, so nothing cancels when it is
    cold, and ``expm1`` keeps every digit when it is hot. ``U`` is the free energy of the better of
    two candidates: the prior on the best states, and the prior on all that are not removed.
    """
    temperature, limits = problem.finite_temperature, jnp.finfo(problem.loss.dtype)

    def shares(gap: Array, prior: Array) -> list[Array]:
        # A huge loss is usually a mask, and would spoil the second candidate.
        is_removed = jnp.abs(gap) > limits.max ** (2 / 3)
        terms = jnp.where(is_removed, 0, 1), is_removed, jnp.where(is_removed, 0, gap), gap == 0
        return fused_sums(tuple(prior * term for term in terms), problem.axis)

    is_whole = problem.levels is None
    sums = shares(problem.gap, problem.reference) if is_whole else _sum(problem, shares)
    kept, removed, total_gap, best = sums
    mean_gap = total_gap / positive_or_one(kept)
    warm = jnp.log1p(removed / positive_or_one(kept)) - score(mean_gap, temperature)
    cold = -jnp.log(positive_or_one(best))
    shift = jnp.minimum(warm, cold)

    def block(gap: Array, prior: Array) -> Array:
        return problem.sum(prior * jnp.expm1(shift + score(jnp.maximum(gap, 0), temperature)))

    log_partition = jnp.where(problem.is_empty, 0, jnp.log1p(_sum(problem, block)) - shift)
    # Once gap / T underflows, J* has long since reached the mean.
    has_underflowed = warm < limits.tiny**0.75
    return jnp.where(has_underflowed, mean_gap, -temperature * log_partition), log_partition
