"""The entropy of single columns, from the gaps between their sorted values."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from fejax._base import inputs, kernels
from fejax._base.inputs import Numbers

# Neighbours on each side. More would lower the noise a little, and bias the tails.
_REACH = 3
# A value that is this many times as frequent as its neighbours is a point mass.
_SPIKE = 10


def surprisals(data: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    """For each entry: ``−log`` of its column's density there, whether it is a repeated value that
    stands for a cell, and the logarithm of that cell's width.

    A cell has width 1 in a column of whole numbers, and at a point mass. Other repeated values are
    taken to be rounded, and their cell reaches halfway to the nearest other value.
    """
    if inputs.on_host(data):
        return _surprisals(np, scipy.special.digamma, data.astype(np.float64))
    return _on_device(data)


@kernels.jit
def _on_device(data: jax.Array) -> tuple[Numbers, Numbers, Numbers]:
    data = jax.lax.stop_gradient(data)
    return _surprisals(jnp, jax.scipy.special.digamma, data.astype(inputs.float_dtype(data)))


def _surprisals(xp: Any, digamma: Any, data: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    n, order = len(data), xp.argsort(data, 0)
    values, index = xp.take_along_axis(data, order, 0), xp.arange(n)[:, None]

    def at(array: Numbers, rows: Numbers) -> Numbers:
        return xp.take_along_axis(array, xp.clip(rows, 0, n - 1), 0)

    # The first and last place of each run of equal values.
    running_max = np.maximum.accumulate if xp is np else jax.lax.cummax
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
