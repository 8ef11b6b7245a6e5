"""What the estimators share: cross-fitting, the Donsker-Varadhan value, and the verdict.

Each estimator fits several models on three folds of its rows, scores the fourth, and keeps the
model that does best there. `bridged_bound` turns the scores of a fitted log ratio into nats.
"""

import math
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fejax._base import inputs
from fejax._base.inputs import PyTree, nan_unless
from fejax._base.results import Result
from fejax._base.roots import find_root
from fejax._base.solver import is_traced
from fejax.core.bounds import dv_bound

# A fitted density ratio is taken to be normalised to about this, until the samples say otherwise.
_PRIOR_SCALE = 0.1
# Fewer samples than this in the region that two distributions share cannot check a ratio.
LEAST_OVERLAP = 5.0
_LEAST_ROWS_PER_COLUMN = 20
_HALVINGS = 22
NUM_FOLDS = 4
# Iterative fits see no more rows than this. Every row is still scored.
MOST_FITTED_ROWS = 32_768
# How many of its own training rows a model scores, to show how far it overfits.
_MOST_SEEN_ROWS = 8192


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


class HeldOut(NamedTuple):
    """The scores of cross-fitted models.

    Attributes:
        scores: One for each row, along the last axis.
        shortfall: Half of what a row gains, on average, when its model has seen it. The noise of
            a fit lowers held-out scores as much as it raises seen ones, so a fit to unlimited rows
            would score about this much more.
    """

    scores: Array
    shortfall: Array


def shuffled(key: Array, data: PyTree) -> PyTree:
    """The rows in a random order, the same for every leaf."""
    order = jax.random.permutation(key, len(jax.tree.leaves(data)[0]))
    return jax.tree.map(lambda a: a[order], data)


def cross_fit(score: Callable[[PyTree, PyTree], PyTree], data: PyTree) -> PyTree:
    """``score(train, rows)`` for each fold, stacked.

    ``rows`` is the held-out fold, followed by some rows of ``train``, which show the overfitting.
    """

    def of_fold(fold: Array) -> PyTree:
        turned = jax.tree.map(lambda a: jnp.roll(a, -fold * (len(a) // NUM_FOLDS), 0), data)
        train = jax.tree.map(lambda a: a[len(a) // NUM_FOLDS :], turned)
        return score(train, jax.tree.map(lambda a: a[: _num_scored(len(a))], turned))

    return lax.map(of_fold, jnp.arange(NUM_FOLDS))


def _num_scored(num_rows: int) -> int:
    """How many rows each fold's model scores."""
    return num_rows // NUM_FOLDS + min(num_rows // NUM_FOLDS, _MOST_SEEN_ROWS)


def joined(scores: Array, num_rows: int) -> HeldOut:
    """Gather scores from `cross_fit`, shape ``(folds, ..., rows)``, of a sample of this size."""
    unseen, seen = scored_twice(scores, num_rows)
    return HeldOut(
        _end_to_end(scores[..., : num_rows // NUM_FOLDS]), jnp.mean(seen - unseen, -1) / 2
    )


def scored_twice(scores: Array, num_rows: int) -> Array:
    """Some rows' scores from `cross_fit`: by a model that has not seen them, then one that has."""
    seen = scores[..., num_rows // NUM_FOLDS :]
    unseen = jnp.roll(scores[..., : seen.shape[-1]], -1, 0)
    return _end_to_end(jnp.stack([unseen, seen], 1))


def _end_to_end(scores: Array) -> Array:
    return jnp.moveaxis(scores, 0, -2).reshape(*scores.shape[1:-1], -1)


def map_pair(fn: Callable[[PyTree], PyTree], first: PyTree, second: PyTree) -> list[PyTree]:
    """``fn`` of each. It is compiled only once if their shapes agree."""
    if jax.tree.map(jnp.shape, first) != jax.tree.map(jnp.shape, second):
        return [fn(first), fn(second)]
    results = lax.map(fn, jax.tree.map(lambda *leaves: jnp.stack(leaves), first, second))
    return [jax.tree.map(itemgetter(index), results) for index in (0, 1)]


def concluded(value: Array, error: Array, is_supported: Any, *samples: Array) -> Estimate:
    """The estimate from these samples: NaN if they are not finite, unreliable if they are short."""
    is_valid = jnp.isfinite(sum(sample.sum() for sample in samples))
    has_rows = all(len(sample) >= _LEAST_ROWS_PER_COLUMN * sample.shape[1] for sample in samples)
    factor = nan_unless(is_valid, value.dtype)
    # A model that finds nothing has terms that are all 0, but the sample is still finite.
    error = jnp.hypot(error, 1 / min(map(len, samples)))
    return Estimate(value * factor, error * factor, is_valid & is_supported & has_rows)


def announced(name: str, estimate: Estimate, reason: str) -> Estimate:
    """Outside ``jit`` and ``vmap``, raise if there is no estimate and warn if it is unreliable."""
    if is_traced(estimate):
        return estimate
    if jnp.isnan(estimate.value):
        raise ValueError(
            f"{name} was given values that are not finite. Drop or fill in those rows."
        )
    if not estimate.is_reliable:
        message = (
            f"The sample cannot support {name}: {reason}, or it has fewer than "
            f"{_LEAST_ROWS_PER_COLUMN} rows for each column. Treat the value as a guess."
        )
        inputs.warn(message, UnreliableEstimateWarning)
    return estimate


def standard_error(terms: Array) -> Array:
    """The standard error of the mean along the last axis."""
    return terms.std(-1) / (terms.shape[-1] - 1) ** 0.5


def best(merits: Array) -> Array:
    """The index of the largest finite merit."""
    return jnp.argmax(jnp.where(jnp.isfinite(merits), merits, -jnp.inf))
