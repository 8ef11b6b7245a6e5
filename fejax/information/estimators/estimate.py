"""What the estimators share: the Donsker-Varadhan value, the choice of a model, and the verdict.

Each estimator fits several models, and keeps the one that does best on held-out rows.
`bridged_bound` turns the scores of a fitted log ratio into nats.
"""

import math
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from fejax._base import host, inputs, kernels, padding
from fejax._base.inputs import PyTree
from fejax._base.numerics import is_traced
from fejax._base.platform import members_in_turn
from fejax._base.results import Result
from fejax._base.solver import awaited
from fejax.information.estimators import arrays as xp
from fejax.information.estimators.samples import Sample, prepared

# A fitted density ratio is taken to be normalised to about this, until the samples say otherwise.
_PRIOR_SCALE = 0.1
# Fewer samples than this in the region that two distributions share cannot check a ratio.
LEAST_OVERLAP = 5.0
_LEAST_ROWS_PER_COLUMN = 20
_HALVINGS = 22


class UnreliableEstimateWarning(UserWarning):
    """The sample cannot support an estimate."""


class Estimate(Result):
    """An estimate from samples.

    Attributes:
        value: In nats.
        standard_error: The noise of ``value``, from the sample and from fitting a model to it.
            Of what the models miss, it counts at most what they typically do.
        is_reliable: False if the sample is known not to support the estimate.
    """

    value: Array
    standard_error: Array
    is_reliable: Array


class Bridge(NamedTuple):
    """The result of `bridged_bound`.

    Attributes:
        value: The bound.
        error: The standard error of ``log E_q[exp f]``.
        overlap: How many samples bear on that term.
    """

    value: Array
    error: Array
    overlap: Array


def bridged_bound(scores_p: Array, scores_q: Array, cap: float) -> Bridge:
    """``E_p[f] − log E_q[exp f]`` for a fitted ``f ≈ log(p/q)``, even far above ``log m``.

    The second term is found by bridge sampling (Meng and Wong 1996). Where ``exp f`` is well below
    ``cap`` it is the plain mean. Above, samples of ``q`` are too rare, and those of ``p`` stand in.

    This is `sampling.mbar` of two states, with a prior that uses ``f`` being nearly normalised.
    Without it the error is nats once the samples cease to overlap.
    """
    weight = scores_q.size / (scores_p.size * cap)

    def shares(offset: Array) -> tuple[Array, Array]:
        threshold = offset + math.log(cap)
        return sigmoid(threshold - scores_p), sigmoid(scores_q - threshold)

    def bisect(bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        offset, reach = bracket
        of_p, of_q = shares(offset)
        # Shrink the offset toward 0, but less once it is large: repeated values inflate a ratio.
        # That can add a root near 0, which Newton's method would find.
        pull = offset / (_PRIOR_SCALE**2 + xp.maximum(offset, 0) ** 2)
        return offset + xp.sign(of_q.sum() - weight * of_p.sum() - pull) * reach / 2, reach / 2

    reach = 32 + 2 * xp.maximum(scores_p.mean(), 0)
    offset, _ = xp.iterated(bisect, (xp.zeros_like(reach), reach), _HALVINGS)
    of_p, of_q = shares(offset)
    slope = xp.sum(of_q * (1 - of_q)) + weight * xp.sum(of_p * (1 - of_p)) + _PRIOR_SCALE**-2
    noise = xp.sqrt(of_q.size * of_q.var() + weight**2 * of_p.size * of_p.var())
    overlap = xp.minimum(of_q.sum(), weight * of_p.sum())
    # The offset is log E_q[exp f].
    return Bridge(scores_p.mean() - offset, noise / slope, overlap)


def sigmoid(x: Array) -> Array:
    """`expit`, written out since SciPy's is several times slower."""
    return 1 / (1 + xp.exp(-xp.clip(x, -60, 60)))


def map_pair(fn: Callable[[PyTree], PyTree], first: PyTree, second: PyTree) -> list[PyTree]:
    """``fn`` of each. It is compiled only once if their shapes agree."""
    if jax.tree.map(xp.shape, first) != jax.tree.map(xp.shape, second):
        return [fn(first), fn(second)]
    results = xp.each(fn, jax.tree.map(lambda *leaves: xp.stack(leaves), first, second))
    return [jax.tree.map(itemgetter(index), results) for index in (0, 1)]


def concluded(
    value: Array, error: Array, is_supported: Any, *samples: tuple[Array, Array]
) -> Estimate:
    """The estimate from samples, each given as its normal scores and its weights.

    It is NaN if they are not finite, and unreliable if they are short.
    """
    is_valid = xp.isfinite(sum(normal.sum() for normal, _ in samples))
    for normal, weights in samples:
        is_supported &= weights.sum() >= _LEAST_ROWS_PER_COLUMN * normal.shape[1]
        # A model that finds nothing has terms that are all 0, but the sample is still finite.
        error = xp.hypot(error, 1 / weights.sum())
    value, error = (xp.where(is_valid, a, xp.nan) for a in (value, error))
    return Estimate(value, error, is_valid & is_supported)


def estimator(fn: Callable[..., Estimate]) -> Callable[..., Estimate]:
    """Turns ``fn(seed, *samples, **sizes)`` into a function of a key and tables.

    A direct call runs on the host, unless its arrays were placed on devices.
    """

    @partial(kernels.jit, static_argnames="sizes")
    def compiled(seed: Array, *parts: Sample, sizes: tuple) -> Estimate:
        return members_in_turn(partial(fn, **dict(sizes)))(seed, *parts)

    def run(key: Array, *tables: inputs.Numbers, **sizes: int) -> Estimate:
        if not padding.is_direct(key, tables):
            with np.errstate(over="ignore"):
                parts = map(prepared, tables)
                return compiled(jax.random.key_data(key), *parts, sizes=tuple(sizes.items()))
        dtype = inputs.float_dtype(*tables)
        seed, tables = jax.device_get((jax.random.key_data(key), tables))
        # The products are small. On a busy machine, BLAS's threads make them 100 times slower.
        with xp.on_host(), host.one_thread():
            found = fn(seed, *map(prepared, tables), **sizes)
        found = jax.tree.map(lambda a: a if a.dtype == bool else a.astype(dtype), found)
        return jax.device_put(found)

    return run


def announced(name: str, estimate: Estimate, reason: str, subject: str = "") -> Any:
    """Outside ``jit`` and ``vmap``, raise if there is no estimate and warn if it is unreliable."""
    if is_traced(estimate):
        return estimate
    if np.isnan(awaited(estimate.value)).any():
        raise ValueError(
            f"{name} was given values that are not finite. Drop or fill in those rows."
        )
    if not np.asarray(estimate.is_reliable).all():
        message = (
            f"The sample cannot support {name}{subject}. Either {reason}; or its labels hardly "
            "repeat, as identifiers do; or its rows repeat as a bootstrap's would, or are a series "
            f"that changes too slowly; or it has fewer than {_LEAST_ROWS_PER_COLUMN} distinct rows "
            "for each column. Treat the value as a guess."
        )
        inputs.warn(message, UnreliableEstimateWarning)
    return estimate


def best(merits: Array) -> Array:
    """The index of the largest finite merit."""
    return xp.argmax(xp.where(xp.isfinite(merits), merits, -xp.inf))
