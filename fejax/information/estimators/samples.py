"""Samples: their checks, and the forms in which the models read them."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri

from fejax._base import inputs, kernels, labels, standard
from fejax._base.inputs import ArrayLike, Numbers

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
    plain, log_spread = standard.by_median(data)
    places = _places(np, data.astype(np.float64)) if inputs.on_host(data) else places_of(data)
    with np.errstate(over="ignore"):
        return _prepared(plain, log_spread, *places)


@kernels.jit
def _prepared(
    plain: Array, log_spread: Array, codes: Array, gaps: Array, is_whole: Array
) -> Sample:
    valid = inputs.nan_unless(jnp.isfinite(plain.sum(0) + gaps.sum(0)), plain.dtype)
    # Labels that were numbered as they first appeared would show the order of the rows.
    steps = jnp.diff(lax.cummax(codes), axis=0, prepend=-1)
    is_numbered = (steps.max(0) == 1) & (codes.max(0) > MANY_VALUES) & is_whole
    is_numbered &= (jnp.diff(codes, axis=0) < 0).any(0)
    scrambled = ndtri(((hashed(codes) >> 9) + 0.5).astype(plain.dtype) / 2**23)
    normal = jnp.where(is_numbered, scrambled, _scores_of_codes(codes, plain.dtype)) * valid
    views = Views(jnp.where(is_numbered, scrambled, plain), normal, codes)
    return Sample(views, gaps, log_spread, is_whole)


def side_by_side(*parts: Sample) -> Sample:
    """The columns of samples with the same rows."""
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves, -1), *parts)


@kernels.jit
def places_of(data: Array) -> tuple[Array, Array, Array]:
    """Returns ``(codes, gaps, is_whole)``, as in `Sample`."""
    return _places(jnp, lax.stop_gradient(data).astype(int if data.dtype == bool else data.dtype))


def _places(xp: Any, data: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    order, columns = xp.argsort(data, 0), xp.arange(data.shape[1])
    values = data[order, columns]
    steps = xp.diff(values, axis=0, append=values[-1:])
    if jnp.issubdtype(data.dtype, jnp.integer):
        # Unsigned, since a difference may overflow.
        steps, is_whole = steps.astype(f"u{steps.dtype.itemsize}"), xp.ones(len(columns), bool)
    else:
        # Past 2²⁴ every float32 is whole. A float64 may have been any 64-bit identifier.
        largest = 2.0**64 if data.dtype == np.float64 else 2 / jnp.finfo(data.dtype).eps
        is_whole = ((values % 1 == 0) & (abs(values) <= largest)).all(0)
    ranks = xp.cumsum(steps != 0, 0, np.int32) - (steps != 0)
    if xp is jnp:
        gaps = jnp.zeros(data.shape, inputs.float_dtype(data))
        gaps = gaps.at[ranks, columns].add(steps.astype(gaps.dtype))
        return jnp.zeros_like(ranks).at[order, columns].set(ranks), gaps, is_whole
    codes, gaps = np.empty_like(ranks), np.zeros_like(steps)
    # The last of equal values is written last, and it holds the step.
    codes[order, columns], gaps[ranks, columns] = ranks, steps
    return codes, gaps, is_whole


def tallies(codes: Array, weights: Any = 1, length: int | None = None) -> Array:
    """The total weight of the rows with each code, in each column."""
    weights = jnp.broadcast_to(weights, len(codes))
    totals = jnp.zeros((length or len(codes), codes.shape[1]), jnp.result_type(weights, np.int32))
    return totals.at[codes, jnp.arange(codes.shape[1])].add(weights[:, None].astype(totals.dtype))


def normal_scores(data: Numbers) -> Array:
    """The normal quantile of each value's rank in its column. Ties stay tied."""
    if inputs.on_host(data):
        return prepared(data).views.normal
    dtype = inputs.float_dtype(data)
    valid = inputs.nan_unless(jnp.isfinite(data).all(), dtype)
    return _scores_of_codes(places_of(data)[0], dtype) * valid


@partial(kernels.jit, static_argnames="dtype")
def _scores_of_codes(codes: Array, dtype: Any) -> Array:
    counts = tallies(codes)
    ranks = (2 * jnp.cumsum(counts, 0) - counts + 1).astype(dtype) / 2
    return from_ranks(jnp.take_along_axis(ranks, codes, 0), len(codes))


def from_ranks(ranks: Array, num_rows: Any) -> Array:
    """`normal_scores` of ranks that start at 1."""
    least = jnp.finfo(ranks.dtype).epsneg
    return ndtri(jnp.clip((ranks - 0.5) / num_rows, least, 1 - least))


def hashed(codes: Array) -> Array:
    """32 scrambled bits for each entry, by MurmurHash3's last step. Each column has its own."""
    salts = np.random.default_rng(0).integers(2**32, size=codes.shape[1], dtype=np.uint32)
    bits = codes.astype(np.uint32) + salts
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return bits ^ bits >> 16


def row_codes(codes: Array) -> Array:
    """One code for each distinct row."""
    if codes.shape[1] == 1:
        return codes[:, 0]
    return places_of(hashed(codes).sum(1, np.uint32)[:, None])[0][:, 0]


def is_irregular(gaps: Array) -> Array:
    """Whether each column's values lie on no lattice, as they would if they had been rounded."""
    is_gap = gaps > 0
    least = jnp.min(gaps, 0, where=is_gap, initial=jnp.inf)
    return 4 * jnp.sum(is_gap & (gaps < 1.5 * least), 0) < is_gap.sum(0)
