"""Samples, checked and made free of their units."""

import datetime
import numbers
from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats
from jax import Array, lax
from jax.scipy.special import ndtri

from fejax._base import inputs, kernels, labels
from fejax._base.inputs import ArrayLike, Numbers
from fejax._base.records import Record
from fejax.information import counts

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


def as_samples(*, is_wide_allowed: bool = False, **values: ArrayLike) -> list[Numbers]:
    """Finite columns, with enough rows to hold some out. A label has the same code in each."""
    codes: dict[int, dict[str, int]] = defaultdict(dict)
    tables = {name: inputs.as_columns(name, _coded(v, codes)) for name, v in values.items()}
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


def _coded(value: ArrayLike, codes: dict[int, dict[str, int]]) -> ArrayLike:
    """The table with whole numbers for its columns of labels. Its faults are left to be named."""
    try:
        table = np.asarray(None if isinstance(value, Array) else value)
    except (TypeError, ValueError):
        return value
    if table.dtype.kind not in "OSU" or table.ndim not in (1, 2) or not table.size:
        return value

    def code(label: Any, known: dict[str, int]) -> Any:
        if isinstance(label, (datetime.date, datetime.timedelta, list, np.ndarray)):
            return label
        is_missing = not isinstance(label, str) and str(label) in ("nan", "None", "<NA>")
        return np.nan if is_missing else known.setdefault(str(label), len(known))

    # From the value, since NumPy turns the numbers of a mixed list into text.
    table = np.array(value, object).reshape(len(table), -1)
    for index, column in enumerate(table.T):
        if not all(isinstance(entry, (numbers.Number, np.bool)) for entry in column):
            column[:] = [code(label, codes[index]) for label in column]
    return table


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
        return (jnp.add(*counts.places(column)) + 1).astype(inputs.float_dtype(data)) / 2

    ranks = jax.vmap(of_column, 1, 1)(lax.stop_gradient(data))
    scores = from_ranks(ranks)
    return scores * inputs.nan_unless(jnp.isfinite(data).all(), scores.dtype)


@kernels.jit
def from_ranks(ranks: Array) -> Array:
    """`normal_scores` of ranks that start at 1."""
    return ndtri(jnp.minimum((ranks - 0.5) / len(ranks), 1 - jnp.finfo(ranks.dtype).epsneg))


def standardised(data: Numbers) -> tuple[Numbers, Numbers]:
    """Each column less its median and over its spread, and the logarithm of that spread."""
    if inputs.on_host(data):
        return _standardise(np, data.astype(np.float64))
    return _standardise_on_device(data)


@kernels.jit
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
