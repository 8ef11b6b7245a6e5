"""Samples: their checks, and the forms in which the models read them."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from fejax._base import inputs, kernels, labels, standard
from fejax._base.inputs import ArrayLike, Numbers
from fejax.information.estimators import arrays as xp

_LEAST_ROWS = 20
_MOST_COLUMNS = 1024
MANY_VALUES = 32
"""A column with more distinct values than this may be a measurement."""


class Views(NamedTuple):
    """Three forms of a sample, each of shape ``(rows, columns)``.

    Attributes:
        plain: Each column, less its median and over its spread. Linear relations survive.
        normal: Each column's normal scores. Heavy tails and monotone distortions do not.
        codes: Each value's place among its column's distinct values, from 0.
    """

    plain: Array
    normal: Array
    codes: Array


class Sample(NamedTuple):
    """A sample's rows, and where its columns' values lie.

    Attributes:
        views: The rows.
        gaps: From the value of each code to the next, in the column's units. Then zeros.
        log_spread: The logarithm of each column's unit in ``views.plain``.
        is_whole: Whether each column holds only whole numbers.
    """

    views: Views
    gaps: Array
    log_spread: Array
    is_whole: Array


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


def prepared(data: Numbers) -> Sample:
    """Host data is centred and sorted at its full width, before it is cut to float32."""
    with xp.on_host(inputs.on_host(data)):
        return (_prepared if inputs.on_host(data) else _prepared_on_device)(data)


def _prepared(data: Numbers) -> Sample:
    (plain, log_spread), (codes, gaps, is_whole) = standard.by_median(data), places_of(data)
    # Labels that were numbered as they first appeared would show the order of the rows.
    steps = xp.diff(xp.cummax(codes), axis=0, prepend=-1)
    is_numbered = (steps.max(0) == 1) & (codes.max(0) > MANY_VALUES) & is_whole
    is_numbered &= (xp.diff(codes, axis=0) < 0).any(0)
    scrambled = xp.ndtri(((hashed(codes) >> 9) + 0.5).astype(plain.dtype) / 2**23)
    normal = xp.where(is_numbered, scrambled, _scores_of_codes(codes, plain.dtype))
    normal = xp.where(xp.isfinite(plain.sum(0) + gaps.sum(0)), normal, xp.nan)
    views = Views(xp.where(is_numbered, scrambled, plain), normal, codes)
    return Sample(views, gaps, log_spread, is_whole)


_prepared_on_device = kernels.jit(_prepared)


def side_by_side(*parts: Sample) -> Sample:
    """The columns of samples with the same rows."""
    return jax.tree.map(lambda *leaves: xp.concatenate(leaves, -1), *parts)


def places_of(data: Array) -> tuple[Array, Array, Array]:
    """Returns ``(codes, gaps, is_whole)``, as in `Sample`."""
    dtype, columns = xp.float_dtype(data), xp.arange(data.shape[1])
    order = xp.argsort(data, 0)
    values = data[order, columns]
    if xp.issubdtype(data.dtype, xp.integer):
        # Unsigned, since a difference may overflow.
        values, is_whole = values.astype(f"u{data.dtype.itemsize}"), xp.ones(len(columns), bool)
    else:
        # Past 2²⁴ every float32 is whole. A float64 may have been any 64-bit identifier.
        values, largest = values.astype(dtype), 2.0 ** (64 if data.dtype == np.float64 else 24)
        is_whole = ((values == xp.floor(values)) & (abs(values) <= largest)).all(0)
    steps = xp.diff(values, axis=0, append=values[-1:]).astype(dtype)
    ranks = xp.cumsum(steps != 0, 0, np.int32) - (steps != 0)
    codes = xp.put(xp.zeros_like(ranks), (order, columns), ranks)
    # Of equal values only the last holds a step. The others write their 0 to the last gap.
    gaps = xp.put(xp.zeros_like(steps), (xp.where(steps != 0, ranks, -1), columns), steps)
    return codes, gaps, is_whole


def tallies(codes: Array, weights: Array | None = None, length: int | None = None) -> Array:
    """The total weight of the rows with each code, in each column."""
    weights = xp.ones(len(codes), np.int32) if weights is None else weights
    width = codes.shape[1]
    cells, size = (codes * width + xp.arange(width)).ravel(), (length or len(codes)) * width
    return xp.segment_sum(xp.repeat(weights, width), cells, size).reshape(-1, width)


def normal_scores(data: Array) -> Array:
    """The normal quantile of each value's rank in its column. Ties stay tied."""
    scores = _scores_of_codes(places_of(data)[0], xp.float_dtype(data))
    return xp.where(xp.isfinite(data).all(), scores, xp.nan)


def _scores_of_codes(codes: Array, dtype: Any) -> Array:
    counts = tallies(codes)
    ranks = (2 * xp.cumsum(counts, 0) - counts + 1).astype(dtype) / 2
    return from_ranks(xp.take_along_axis(ranks, codes, 0))


def from_ranks(ranks: Array) -> Array:
    """`normal_scores` of ranks that start at 1."""
    return xp.ndtri(xp.minimum((ranks - 0.5) / len(ranks), 1 - xp.eps(ranks) / 2))


def mixed(bits: Array) -> Array:
    """MurmurHash3's last step, which scrambles 32 bits one to one."""
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return bits ^ bits >> 16


def hashed(codes: Array) -> Array:
    """32 scrambled bits for each entry. Each column has its own."""
    salts = np.random.default_rng(0).integers(2**32, size=codes.shape[1], dtype=np.uint32)
    return mixed(codes.astype(np.uint32) + salts)


def row_codes(codes: Array) -> Array:
    """One code for each distinct row."""
    if codes.shape[1] == 1:
        return codes[:, 0]
    return places_of(hashed(codes).sum(1, np.uint32)[:, None])[0][:, 0]


def is_irregular(gaps: Array) -> Array:
    """Whether each column's values lie on no lattice, as they would if they had been rounded."""
    is_gap = gaps > 0
    least = xp.min(gaps, 0, where=is_gap, initial=xp.inf)
    return 4 * xp.sum(is_gap & (gaps < 1.5 * least), 0) < is_gap.sum(0)
