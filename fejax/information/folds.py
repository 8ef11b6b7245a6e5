"""Cross-fitting: every row is scored by a model that has not seen it."""

from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fejax._base.inputs import PyTree

NUM_FOLDS = 4
# Iterative fits see no more rows than this. Every row is still scored.
MOST_FITTED_ROWS = 32_768
# How many of its own training rows a model scores, to show how far it overfits.
_MOST_SEEN_ROWS = 8192


class Scores(NamedTuple):
    """The scores of cross-fitted models.

    Attributes:
        held_out: One for each row, along the last axis.
        shortfall: Half of what a row gains, on average, when its model has seen it. The noise of
            a fit lowers held-out scores as much as it raises seen ones, so a fit to unlimited rows
            would score about this much more.
    """

    held_out: Array
    shortfall: Array


def shuffled(key: Array, data: PyTree) -> PyTree:
    """The rows in a random order, the same for every leaf."""
    order = jax.random.permutation(key, len(jax.tree.leaves(data)[0]))
    return jax.tree.map(lambda a: a[order], data)


def cross_fit(score: Callable[[PyTree, PyTree], PyTree], data: PyTree) -> PyTree:
    """``score(train, rows)`` for each fold, stacked. ``rows`` is that fold, and then the
    first rows of ``train``."""

    def of_fold(fold: Array) -> PyTree:
        turned = jax.tree.map(lambda a: jnp.roll(a, -fold * (len(a) // NUM_FOLDS), 0), data)
        train = jax.tree.map(lambda a: a[len(a) // NUM_FOLDS :], turned)
        return score(train, jax.tree.map(lambda a: a[: num_scored(len(a))], turned))

    return lax.map(of_fold, jnp.arange(NUM_FOLDS))


def num_scored(num_rows: int) -> int:
    """How many rows each fold's model scores."""
    return num_rows // NUM_FOLDS + min(num_rows // NUM_FOLDS, _MOST_SEEN_ROWS)


def joined(scores: Array, num_rows: int) -> Scores:
    """From a result of `cross_fit` with shape ``(folds, ..., rows)``, for a sample of this size."""
    unseen, seen = scored_twice(scores, num_rows)
    return Scores(
        _end_to_end(scores[..., : num_rows // NUM_FOLDS]), jnp.mean(seen - unseen, -1) / 2
    )


def scored_twice(scores: Array, num_rows: int) -> Array:
    """Likewise, the scores of some rows from a model that has not seen them, and one that has."""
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
