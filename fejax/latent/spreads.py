"""Where the columns of data lie and how far they spread, by measures that outliers cannot move."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base.numerics import matmul, positive_or_one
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
    data, weights = lax.stop_gradient((data, weights))
    data = jnp.where(weights[:, None] > 0, data, heaviest_row(data, weights))
    ordered = jnp.sort(some_rows(data, _SORTED_ROWS), 0)
    centre, gaps = ordered[len(ordered) // 2], jnp.diff(ordered, axis=0, prepend=ordered[:1])
    count = jnp.sum(gaps > 0, 0)
    quartile = jnp.take_along_axis(jnp.sort(gaps, 0), (len(gaps) - 1 - 3 * count // 4)[None], 0)[0]
    deviation = data - centre
    size = positive_or_one(jnp.max(jnp.abs(deviation), 0))
    deviation /= size
    spread = size * jnp.sqrt(matmul((deviation - matmul(deviation.T, weights)).T ** 2, weights))
    return centre, jnp.where(count > 0, jnp.minimum(spread, 4 * count * quartile), spread)


def some_rows(data: Array, count: int) -> Array:
    """At least ``count`` evenly spaced rows, or all of them."""
    # An odd stride, since rows often alternate between kinds.
    return data[:: max(len(data) // count - 1, 0) | 1]


def in_units(deviation: Array, spread: Array) -> Array:
    """Deviations from the centre, in spreads."""
    return jnp.clip(deviation / positive_or_one(spread), -_FARTHEST, _FARTHEST)


def standardised(data: Array, weights: Array) -> Array:
    """The data `in_units` of its own."""
    centre, spread = centre_and_spread(data, weights)
    return in_units(data - centre, spread)


def remoteness(data: Array, weights: Array) -> Array:
    """Each row's squared distance from the centre, capped so that no outlier hides another."""
    squares = jnp.minimum(jnp.mean(standardised(data, weights) ** 2, 1), len(data))
    return squares / positive_or_one(matmul(squares, weights))


def origin(values: np.ndarray) -> np.float32:
    """What to take from a float64 column, with NaN in its gaps, before it is cut to float32."""
    # This origin makes no value larger, but one stray 0 among timestamps pins it there.
    nearest = np.nan_to_num(np.clip(0, np.fmin.reduce(values), np.fmax.reduce(values)))
    distinct = np.unique(values[:: max(len(values) // _SORTED_ROWS - 1, 0) | 1])
    distinct = distinct[np.isfinite(distinct)]
    if len(distinct) < 3:
        return np.float32(nearest)

    def blurred(origin: float) -> float:
        """How many of the gaps between values are lost in rounding."""
        roundings = np.finfo(np.float32).eps * np.abs(distinct[1:] - origin)
        return np.minimum(roundings / np.diff(distinct), 1).sum()

    median = distinct[len(distinct) // 2]
    return np.float32(median if blurred(nearest) > 2 * blurred(median) + 1 else nearest)
