"""What the estimators share: the Donsker-Varadhan value, the choice of a model, and the verdict.

Each estimator fits several models, and keeps the one that does best on held-out rows.
`bridged_bound` turns the scores of a fitted log ratio into nats.
"""

import math
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import inputs
from fejax._base.inputs import PyTree, nan_unless
from fejax._base.results import Result
from fejax._base.roots import find_root
from fejax._base.solver import awaited, is_traced
from fejax.core.bounds import dv_bound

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
        standard_error: The noise of ``value``, from the sample and from fitting a model to it. It
            leaves out what the models miss.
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
        return jax.nn.sigmoid(threshold - scores_p), jax.nn.sigmoid(scores_q - threshold)

    def excess(offset: Array) -> tuple[Array, Array]:
        of_p, of_q = shares(offset)
        # Shrink the offset toward 0, but less once it is large: repeated values inflate a ratio.
        pull = offset / (_PRIOR_SCALE**2 + jnp.maximum(offset, 0) ** 2)
        # The pull can add a root near 0 that Newton's method would find. An endless step bisects.
        return of_q.sum() - weight * of_p.sum() - pull, jnp.full_like(offset, jnp.inf)

    reach = 32 + 2 * jnp.maximum(scores_p.mean(), 0)
    offset = find_root(excess, jnp.zeros_like(reach), -reach, reach, 0, _HALVINGS).value
    of_p, of_q = shares(offset)
    slope = jnp.sum(of_q * (1 - of_q)) + weight * jnp.sum(of_p * (1 - of_p)) + _PRIOR_SCALE**-2
    noise = jnp.sqrt(of_q.size * of_q.var() + weight**2 * of_p.size * of_p.var())
    # The offset is log E_q[exp f], so as a single score it stands for all those of q.
    value = dv_bound(scores_p, offset[None]) * nan_unless(~jnp.isnan(slope), offset.dtype)
    return Bridge(value, noise / slope, jnp.minimum(of_q.sum(), weight * of_p.sum()))


def map_pair(fn: Callable[[PyTree], PyTree], first: PyTree, second: PyTree) -> list[PyTree]:
    """``fn`` of each. It is compiled only once if their shapes agree."""
    if jax.tree.map(jnp.shape, first) != jax.tree.map(jnp.shape, second):
        return [fn(first), fn(second)]
    results = lax.map(fn, jax.tree.map(lambda *leaves: jnp.stack(leaves), first, second))
    return [jax.tree.map(itemgetter(index), results) for index in (0, 1)]


def concluded(
    value: Array, error: Array, is_supported: Any, *samples: tuple[Array, Array]
) -> Estimate:
    """The estimate from samples, each given as its normal scores and its weights.

    It is NaN if they are not finite, and unreliable if they are short.
    """
    is_valid = jnp.isfinite(sum(normal.sum() for normal, _ in samples))
    for normal, weights in samples:
        is_supported &= weights.sum() >= _LEAST_ROWS_PER_COLUMN * normal.shape[1]
        # A model that finds nothing has terms that are all 0, but the sample is still finite.
        error = jnp.hypot(error, 1 / weights.sum())
    factor = nan_unless(is_valid, value.dtype)
    return Estimate(value * factor, error * factor, is_valid & is_supported)


def announced(name: str, estimate: Estimate, reason: str, subject: str = "") -> Any:
    """Outside ``jit`` and ``vmap``, raise if there is no estimate and warn if it is unreliable."""
    if is_traced(estimate):
        return estimate
    if np.isnan(awaited(estimate.value)).any():
        raise ValueError(
            f"{name} was given values that are not finite. Drop or fill in those rows."
        )
    if not np.all(estimate.is_reliable):
        message = (
            f"The sample cannot support {name}{subject}. Either {reason}; or its labels hardly "
            "repeat, as identifiers do; or its rows are a series that changes too slowly; or it "
            f"has fewer than {_LEAST_ROWS_PER_COLUMN} distinct rows for each column. Treat the "
            "value as a guess."
        )
        inputs.warn(message, UnreliableEstimateWarning)
    return estimate


def best(merits: Array) -> Array:
    """The index of the largest finite merit."""
    return jnp.argmax(jnp.where(jnp.isfinite(merits), merits, -jnp.inf))
