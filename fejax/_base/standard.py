"""Standardising: where the columns of data lie, and how far they spread."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import inputs, kernels, labels, padding
from fejax._base.inputs import ArrayLike, Numbers
from fejax._base.numerics import matmul, namespace, positive_or_one, without_gradient
from fejax._base.records import Record, static
from fejax._base.sharding import heaviest_row

# About this many rows are sorted.
_SORTED_ROWS = 256
# Rows further out than this many spreads are alike to a start, whose squares then stay finite.
_FARTHEST = 1e12


def centre_and_spread(data: Array, weights: Array) -> tuple[Array, Array]:
    """Each column's median, and its standard deviation unless empty space makes up most of that.

    The gaps between sorted values, each counted as their lower quartile, add up to about one
    standard deviation of a Gaussian. A gap between clusters counts no more however wide it is.
    """
    xp = namespace(data, weights)
    data, weights = without_gradient((data, weights))
    data = xp.where(weights[:, None] > 0, data, heaviest_row(data, weights))
    ordered = xp.sort(some_weighted_rows(data, weights, _SORTED_ROWS), 0)
    centre, gaps = ordered[len(ordered) // 2], xp.diff(ordered, axis=0, prepend=ordered[:1])
    count = xp.sum(gaps > 0, 0)
    quartile = xp.take_along_axis(xp.sort(gaps, 0), (len(gaps) - 1 - 3 * count // 4)[None], 0)[0]
    deviation, widest = data - centre, 4 * count.astype(data.dtype) * quartile
    size = positive_or_one(xp.max(xp.abs(deviation), 0))
    deviation /= size
    spread = size * xp.sqrt(matmul((deviation - matmul(deviation.T, weights)).T ** 2, weights))
    return centre, xp.where(count > 0, xp.minimum(spread, widest), spread)


def some_rows(data: Numbers, count: int) -> Numbers:
    """At least ``count`` evenly spaced rows, or all of them."""
    # An odd stride, since rows often alternate between kinds.
    return data[:: max(len(data) // count - 1, 0) | 1]


def some_weighted_rows(data: Array, weights: Array, count: int) -> Array:
    """`some_rows`, which on small data are the same however many rows of no weight pad it."""
    if len(data) > padding.MOST_ROWS:
        return some_rows(data, count)
    xp = namespace(data, weights)
    ranks = xp.cumsum(weights > 0)
    # Twice as many, so that their stride is odd and yet reaches the end. Any to spare wrap around.
    stride = (ranks[-1] - 1) // (2 * count) + 1 | 1
    wanted = xp.arange(2 * count) * stride % xp.maximum(ranks[-1], 1) + 1
    # Invalid data can leave no row any weight.
    return data[xp.searchsorted(ranks[:-1], wanted)]


def in_units(deviation: Array, spread: Array) -> Array:
    """Deviations from the centre, in spreads."""
    return (deviation / positive_or_one(spread)).clip(-_FARTHEST, _FARTHEST)


def standardised(data: Array, weights: Array) -> Array:
    """The data `in_units` of its own."""
    centre, spread = centre_and_spread(data, weights)
    return in_units(data - centre, spread)


def by_median(data: Numbers) -> tuple[Numbers, Numbers]:
    """Each column in median absolute deviations from its median, and the logarithm of that unit.

    Unlike `standardised` it reads every row, and keeps host data at its full width.
    """
    return _by_median(data.astype(np.float64)) if inputs.on_host(data) else _on_device(data)


def _by_median(data: Numbers) -> tuple[Numbers, Numbers]:
    xp: Any = np if inputs.on_host(data) else jnp
    data = data - xp.median(data, 0)
    typical, largest = xp.median(abs(data), 0), abs(data).max(0)
    spread = xp.where(typical > 0, typical, xp.where(largest > 0, largest, 1))
    return xp.clip(data / spread, -_FARTHEST, _FARTHEST), xp.log(spread)


@kernels.jit
def _on_device(data: Array) -> tuple[Array, Array]:
    data = lax.stop_gradient(data)
    if jnp.issubdtype(data.dtype, jnp.signedinteger):
        # Large integers keep their differences only if they are centred before they are converted.
        data -= jnp.where(jnp.sign(data.min(0)) == jnp.sign(data.max(0)), data[0], 0)
    return _by_median(data.astype(inputs.float_dtype(data)))


def remoteness(data: Array, weights: Array) -> Array:
    """Each row's squared distance from the centre, capped so that no outlier hides another."""
    count = (weights > 0).sum(dtype=data.dtype)
    squares = (standardised(data, weights) ** 2).mean(1).clip(max=count)
    return squares / positive_or_one(matmul(squares, weights))


def middle_row(data: np.ndarray) -> np.ndarray:
    """Each column's rough median in float32: a quick origin, where no row is far from the rest."""
    rows = some_rows(data, _SORTED_ROWS)
    middle = np.partition(rows, len(rows) // 2, 0)[len(rows) // 2].astype(np.float32)
    return np.where(np.isfinite(middle), middle, 0)


def origins(columns: np.ndarray) -> np.ndarray:
    """What to take from float64 columns ``(d, rows)``, NaN in gaps, before the cut to float32."""
    # This origin makes no value larger, but one stray 0 among timestamps pins it there.
    nearest = np.nan_to_num(np.clip(0, np.fmin.reduce(columns, 1), np.fmax.reduce(columns, 1)))
    ordered = np.sort(some_rows(columns.T, _SORTED_ROWS), 0)
    gaps = np.diff(ordered, axis=0, prepend=ordered[:1])
    ranks = np.cumsum(gaps > 0, 0)
    median = ordered[np.argmax(2 * ranks >= ranks[-1], 0), np.arange(len(columns))]

    def blurred(origin: np.ndarray) -> np.ndarray:
        """How many of the gaps between distinct values are lost in rounding."""
        roundings = np.finfo(np.float32).eps * np.abs(ordered - origin)
        return np.sum(np.minimum(roundings / np.where(gaps > 0, gaps, 1), 1), 0, where=gaps > 0)

    return np.where(blurred(nearest) > 2 * blurred(median) + 1, median, nearest).astype(np.float32)


def less_origin(data: np.ndarray, is_used: Any = True) -> tuple[np.ndarray, np.ndarray]:
    """Data ``(..., d)`` less the `origins` of the cells in use, cut to float32; and those."""
    # Column by column, since NumPy reduces a narrow array along its long axis slowly.
    columns = np.moveaxis(np.where(is_used & np.isfinite(data), data, np.nan), -1, 0)
    with np.errstate(over="ignore"):
        origin = origins(np.ascontiguousarray(columns).reshape(data.shape[-1], -1))
        return (data - origin).astype(np.float32), origin


class Units(Record):
    """The origin and scale that make data standard.

    The origin is the sum of two float32 arrays, so that it does not round a float64 offset.
    New data frames are matched to ``columns`` by name.
    """

    origin: Array
    remainder: Array
    scale: Array
    columns: labels.Labels = static()

    @classmethod
    def of(cls, data: Numbers, columns: labels.Labels, *, per_column: bool) -> Self:
        """Each column's mean, and its own or the columns' common standard deviation."""
        xp: Any = np if inputs.on_host(data) else jnp
        data = data.astype(np.float64 if xp is np else inputs.float_dtype(data))
        mean, variance = data.mean(0), data.var(0)
        scale = xp.sqrt(variance if per_column else xp.full_like(variance, variance.mean()))
        scale = xp.where((data == data[0]).all(0) & (per_column | (scale == 0)), 1, scale)
        origin = mean.astype(jax.dtypes.canonicalize_dtype(mean.dtype))
        return cls(jnp.asarray(origin), jnp.asarray(mean - origin), jnp.asarray(scale), columns)

    @classmethod
    def none(cls, data: Numbers, columns: labels.Labels) -> Self:
        zeros = jnp.zeros(data.shape[1:], inputs.float_dtype(data))
        return cls(zeros, zeros, zeros + 1, columns)

    def standardise(self, name: str, data: ArrayLike) -> Array:
        data = labels.as_new_rows(name, data, self.origin.shape, self.columns)
        # In two parts, since the origin may be traced and the data would be rounded before it.
        rounded = data.astype(np.float32) if inputs.is_narrowed(data) else data
        remainder = self.remainder if rounded is data else self.remainder - (data - rounded)
        return ((jnp.asarray(rounded) - self.origin) - remainder) / self.scale

    def restore(self, standard: Array) -> Array:
        return self.origin + (self.remainder + self.scale * standard)
