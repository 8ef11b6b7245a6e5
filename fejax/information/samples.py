"""Samples, made free of their units, and split so that no model is scored on rows that it saw."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats
from jax import Array, lax
from jax.scipy.special import ndtri
from jax.scipy.stats import rankdata

from fejax._base import inputs
from fejax._base.inputs import ArrayLike, Numbers, PyTree
from fejax._base.numerics import positive_or_one
from fejax._base.records import Record

NUM_FOLDS = 4
# Iterative fits see no more rows than this. Every row is still scored.
MOST_FITTED_ROWS = 32_768
_LEAST_ROWS = 20
_MOST_COLUMNS = 1024
# Tames outliers whose squares would overflow.
_FARTHEST = 1e12


class Views(Record):
    """Two forms of a sample.

    Attributes:
        plain: Each column, less its median and over its spread. Linear relations survive.
        normal: Each column's normal scores. Heavy tails and monotone distortions do not.
    """

    plain: Array
    normal: Array


def as_sample(name: str, value: ArrayLike, most_columns: float = _MOST_COLUMNS) -> Numbers:
    """Finite columns, with enough rows to hold some out."""
    value = inputs.as_columns(name, value)
    if len(value) < _LEAST_ROWS:
        raise ValueError(
            f"{name} has shape {value.shape}, which is too few rows. Pass at least {_LEAST_ROWS}, "
            "with one row for each example."
        )
    if value.shape[1] > most_columns:
        raise ValueError(
            f"{name} has shape {value.shape}. Reduce it to at most {most_columns} columns first."
        )
    return value


def as_paired(
    x: ArrayLike, y: ArrayLike, most_columns: float = _MOST_COLUMNS
) -> tuple[Numbers, Numbers]:
    """Two samples with the same rows."""
    x, y = as_sample("x", x, most_columns), as_sample("y", y, most_columns)
    if len(x) != len(y):
        raise ValueError(
            f"x has {len(x)} rows and y has {len(y)}. Pass one row of each per example."
        )
    return x, y


def normal_scores(data: Numbers) -> Array:
    """The normal quantile of each value's rank in its column. Ties stay tied."""
    if inputs.on_host(data):
        return _from_ranks(scipy.stats.rankdata(data, axis=0))
    return _normal_scores(data)


@jax.jit
def _normal_scores(data: Array) -> Array:
    scores = _from_ranks(rankdata(lax.stop_gradient(data), axis=0).astype(inputs.float_dtype(data)))
    return scores * inputs.nan_unless(jnp.isfinite(data).all(), scores.dtype)


@jax.jit
def _from_ranks(ranks: Array) -> Array:
    return ndtri(jnp.minimum((ranks - 0.5) / len(ranks), 1 - jnp.finfo(ranks.dtype).epsneg))


def standardised(data: Numbers) -> tuple[Numbers, Numbers]:
    """Each column less its median and over its spread, and the logarithm of that spread."""
    if inputs.on_host(data):
        return _standardise(np, data.astype(np.float64))
    return _standardise_on_device(data)


@jax.jit
def _standardise_on_device(data: Array) -> tuple[Array, Array]:
    data = lax.stop_gradient(data)
    if jnp.issubdtype(data.dtype, jnp.signedinteger):
        # Large integers keep their differences only if they are centred before they are converted.
        data -= jnp.where(jnp.sign(data.min(0)) == jnp.sign(data.max(0)), data[0], 0)
    return _standardise(jnp, data.astype(inputs.float_dtype(data)))


def _standardise(xp: Any, data: Numbers) -> tuple[Numbers, Numbers]:
    data = data - xp.median(data, 0)
    typical, largest = xp.median(abs(data), 0), abs(data).max(0)
    spread = xp.where(typical > 0, typical, xp.where(largest > 0, largest, 1))
    return xp.clip(data / spread, -_FARTHEST, _FARTHEST), xp.log(spread)


def views(data: Numbers) -> Views:
    """Both forms. Host data is centred and ranked at its full width."""
    normal = normal_scores(data)
    return Views(jnp.asarray(standardised(data)[0], normal.dtype), normal)


def shuffled(key: Array, data: PyTree) -> PyTree:
    """The rows in a random order, the same for every leaf."""
    order = jax.random.permutation(key, len(jax.tree.leaves(data)[0]))
    return jax.tree.map(lambda a: a[order], data)


def cross_fit(score: Callable[[Array, PyTree, PyTree], PyTree], key: Array, data: PyTree) -> PyTree:
    """``score(key, train, test)`` with each fold held out in turn, joined along the last axis."""

    def of_fold(fold: Array) -> PyTree:
        turned = jax.tree.map(lambda a: jnp.roll(a, -fold * (len(a) // NUM_FOLDS), 0), data)
        train = jax.tree.map(lambda a: a[len(a) // NUM_FOLDS :], turned)
        test = jax.tree.map(lambda a: a[: len(a) // NUM_FOLDS], turned)
        return score(jax.random.fold_in(key, fold), train, test)

    folds = lax.map(of_fold, jnp.arange(NUM_FOLDS))
    return jax.tree.map(lambda a: jnp.moveaxis(a, 0, -2).reshape(*a.shape[1:-1], -1), folds)


def map_blocks(fn: Callable[[PyTree], Array], data: PyTree, size: int) -> Array:
    """A value for each row, from equal blocks of at most ``size``. The first rows fill the last."""
    num_rows = len(jax.tree.leaves(data)[0])
    count = -(-num_rows // size)
    rows = jnp.arange(count * -(-num_rows // count)).reshape(count, -1) % num_rows
    return lax.map(lambda r: fn(jax.tree.map(lambda a: a[r], data)), rows).ravel()[:num_rows]


def unmixing(data: Array) -> Array:
    """A matrix that makes the columns of shuffled rows nearly independent, by FastICA."""
    data = data[:MOST_FITTED_ROWS]
    data -= data.mean(0)
    white = whitening(data)
    z = data @ white

    def step(count: int, rotation: Array) -> Array:
        squashed = jnp.tanh(z @ rotation)
        moved = z.T @ squashed / len(z) - rotation * jnp.mean(1 - squashed**2, 0)
        left, _, right = jnp.linalg.svd(moved)
        return left @ right

    return white @ lax.fori_loop(0, 30, step, jnp.eye(z.shape[1], dtype=z.dtype))


def whitening(centred: Array) -> Array:
    """A matrix that decorrelates the columns, and drops those that are redundant."""
    scale = positive_or_one(jnp.sqrt(jnp.mean(centred**2, 0)))
    unit = centred / scale
    variances, axes = jnp.linalg.eigh(unit.T @ unit / len(unit))
    is_kept = variances > 16 * jnp.finfo(unit.dtype).eps * variances[-1]
    return (axes * jnp.where(is_kept, lax.rsqrt(variances), 0)) @ axes.T / scale[:, None]
