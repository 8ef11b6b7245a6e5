"""Samples: their checks, their ranks, and the entropies that need no model.

``−log p`` comes from counts where values repeat, and from the gaps between sorted values where
they do not (Vasicek 1976).
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
import scipy.stats
from jax import Array, lax
from jax.scipy.special import ndtri

from fejax._base import inputs, kernels, labels, standard
from fejax._base.inputs import ArrayLike, Numbers
from fejax._base.records import Record

_LEAST_ROWS = 20
_MOST_COLUMNS = 1024
# Neighbours on each side. More would lower the noise a little, and bias the tails.
_REACH = 3
# A value that is this many times as frequent as its neighbours is a point mass.
_SPIKE = 10


class Views(Record):
    """Two forms of a sample.

    Attributes:
        plain: Each column, less its median and over its spread. Linear relations survive.
        normal: Each column's normal scores. Heavy tails and monotone distortions do not.
    """

    plain: Array
    normal: Array


def as_samples(*, is_wide_allowed: bool = False, **values: ArrayLike) -> list[Numbers]:
    """Finite columns, with enough rows to hold some out. A label has the same code in each."""
    codes: dict[int, tuple[str, ...]] = {}
    tables = {
        name: inputs.as_columns(name, labels.with_codes(v, codes)) for name, v in values.items()
    }
    for name, table in tables.items():
        num_rows, num_columns = table.shape
        if num_rows < max(_LEAST_ROWS, 0 if is_wide_allowed else num_columns):
            raise ValueError(
                f"{name} has shape {table.shape}, which is too few rows. Pass one per example: "
                f"at least {_LEAST_ROWS}, and no fewer than the columns. Is it transposed?"
            )
        if num_columns > _MOST_COLUMNS and not is_wide_allowed:
            raise ValueError(
                f"{name} has shape {table.shape}. Reduce it to at most {_MOST_COLUMNS} columns."
            )
    return list(tables.values())


def as_paired(x: ArrayLike, y: ArrayLike, *, is_wide_allowed: bool = False) -> list[Numbers]:
    """Two samples with the same rows."""
    y = labels.on_rows("y", y, labels.rows_of(x))
    (x,) = as_samples(x=x, is_wide_allowed=is_wide_allowed)
    (y,) = as_samples(y=y, is_wide_allowed=is_wide_allowed)
    if len(x) != len(y):
        raise ValueError(
            f"x has {len(x)} rows and y has {len(y)}. Pass one row of each per example."
        )
    return [x, y]


def normal_scores(data: Numbers) -> Array:
    """The normal quantile of each value's rank in its column. Ties stay tied."""
    if inputs.on_host(data):
        return from_ranks(scipy.stats.rankdata(data, axis=0))
    return _normal_scores(data)


@kernels.jit
def _normal_scores(data: Array) -> Array:
    def of_column(column: Array) -> Array:
        return (jnp.add(*_places(column)) + 1).astype(inputs.float_dtype(data)) / 2

    ranks = jax.vmap(of_column, 1, 1)(lax.stop_gradient(data))
    scores = from_ranks(ranks)
    return scores * inputs.nan_unless(jnp.isfinite(data).all(), scores.dtype)


@kernels.jit
def from_ranks(ranks: Array) -> Array:
    """`normal_scores` of ranks that start at 1."""
    return ndtri(jnp.minimum((ranks - 0.5) / len(ranks), 1 - jnp.finfo(ranks.dtype).epsneg))


def views(data: Numbers) -> Views:
    """Both forms. Host data is centred and ranked at its full width."""
    normal = normal_scores(data)
    return Views(jnp.asarray(standard.by_median(data)[0], normal.dtype), normal)


def hashed(normal: Array) -> Array:
    """An integer for each entry of some normal scores. Their sums tell distinct rows apart."""
    multipliers = np.random.default_rng(0).integers(2**31, size=normal.shape[1], dtype=np.int32)
    return (normal * 2**20).astype(jnp.int32) * (multipliers | 1)


def _places(values: Array) -> tuple[Array, Array]:
    """How many of the values are below each, and how many are at most it."""
    ordered = jnp.sort(values)
    return jnp.searchsorted(ordered, values), jnp.searchsorted(ordered, values, "right")


def surprisals_by_count(labels: Array, dtype: np.dtype) -> tuple[Array, Array]:
    """``−log p`` of each label, and the share that occur once, which bounds the bias."""
    first, end = _places(labels)
    counts = end - first
    terms = float(scipy.special.digamma(len(labels))) - jax.scipy.special.digamma(
        counts.astype(dtype)
    )
    return terms, jnp.mean(counts == 1)


def surprisals_by_gap(data: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    """Returns ``(−log p, is_cell, log_width)`` for each entry, from its own column's density.

    A value that is often repeated stands for a cell, over which its probability is spread.
    A cell has width 1 in a column of whole numbers, and at a point mass. Other repeated values are
    taken to be rounded, and their cell reaches halfway to the nearest other value.
    """
    if inputs.on_host(data):
        return _by_gap(np, scipy.special.digamma, data.astype(np.float64))
    return _by_gap_on_device(data)


@kernels.jit
def _by_gap_on_device(data: Array) -> tuple[Numbers, Numbers, Numbers]:
    data = lax.stop_gradient(data)
    return _by_gap(jnp, jax.scipy.special.digamma, data.astype(inputs.float_dtype(data)))


def _by_gap(xp: Any, digamma: Any, data: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    n, order = len(data), xp.argsort(data, 0)
    values, index = xp.take_along_axis(data, order, 0), xp.arange(n)[:, None]

    def at(array: Numbers, rows: Numbers) -> Numbers:
        return xp.take_along_axis(array, xp.clip(rows, 0, n - 1), 0)

    # The first and last place of each run of equal values.
    running_max = np.maximum.accumulate if xp is np else lax.cummax
    first = running_max(xp.where(values != xp.roll(values, 1, 0), index, 0))
    last = -running_max(xp.where(values != xp.roll(values, -1, 0), -index, 1 - n)[::-1])[::-1]
    count = last - first + 1
    below = xp.where(first > 0, values - at(values, first - 1), xp.inf)
    above = xp.where(last < n - 1, at(values, last + 1) - values, xp.inf)
    neighbours = xp.where(below < above, at(count, first - 1), at(count, last + 1))
    is_spike = (neighbours <= _REACH) & (count >= _SPIKE * _REACH)
    is_unit = (values % 1 == 0).all(0) | (count == n)
    log_width = xp.log(xp.where(is_unit | is_spike, 1, xp.minimum(below, above)))
    is_cell = count > _REACH
    low, high = xp.maximum(index - _REACH, 0), xp.minimum(index + _REACH, n - 1)
    span = xp.where(is_cell, 1, at(values, high) - at(values, low))
    enclosed = xp.where(is_cell, count, high - low).astype(data.dtype)
    log_share = digamma(enclosed) - float(scipy.special.digamma(n + 1))
    terms = xp.where(is_cell, log_width, xp.log(span)) - log_share
    back = xp.argsort(order, 0)
    return at(terms, back), at(is_cell, back), at(log_width, back)
