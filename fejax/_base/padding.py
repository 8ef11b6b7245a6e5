"""A few sizes that stand for all small ones, so that data of a new size seldom compiles.

A direct call on small data pads it on the host, gives the padding no weight, and cuts the results
back on the host: on the device, each length would compile its own slice.
"""

from typing import Any

import jax
import numpy as np

from fejax._base.inputs import PyTree

FEWEST_ROWS, MOST_ROWS = 128, 2**14
"""Past the most, the work on up to as many rows again would outweigh a compilation."""

_MOST_VALUES = 2**20


def is_direct(*trees: PyTree) -> bool:
    """Whether a call is outside every transformation and mesh, on arrays tied to no device."""
    # Inside `jit` even a constant becomes a tracer.
    leaves = jax.tree.leaves((trees, jax.device_put(np.int32(0))))
    arrays = (leaf for leaf in leaves if isinstance(leaf, jax.Array))
    is_tied = any(isinstance(a, jax.core.Tracer) or a.committed for a in arrays)
    return not is_tied and jax.sharding.get_abstract_mesh().empty


def size(count: int, width: int = 1, *, least: int = FEWEST_ROWS, most: int = MOST_ROWS) -> int:
    """The power of two that stands for ``count`` items of ``width`` values; itself, if large."""
    return _rounded(count, least) if applies(count, width, least=least, most=most) else count


def applies(count: int, width: int = 1, *, least: int = FEWEST_ROWS, most: int = MOST_ROWS) -> bool:
    """Whether so many items are few enough to be padded."""
    return _rounded(count, least) <= min(most, _MOST_VALUES // max(width, 1))


def rows_for(count: int, width: int, *arguments: Any) -> int | None:
    """How many rows stand for ``count``, if the data is small and the call direct."""
    return size(count) if applies(count, width) and is_direct(arguments) else None


def _rounded(count: int, least: int) -> int:
    return max(least, 1 << (count - 1).bit_length())


def extended(tree: PyTree, length: int, fill: Any = None, axis: int = 0) -> PyTree:
    """Each array lengthened with ``fill``, or with its first item, which keeps its range."""

    def extend(array: Any) -> np.ndarray:
        array = np.moveaxis(np.asarray(array), axis, 0)
        longer = np.empty_like(array, shape=(length, *array.shape[1:]))
        longer[: len(array)], longer[len(array) :] = array, array[0] if fill is None else fill
        return np.moveaxis(longer, 0, axis)

    return jax.tree.map(extend, tree)


def trimmed(tree: PyTree, length: int, axis: int = 0) -> PyTree:
    """The first ``length`` items of each array, as JAX arrays."""

    def trim(array: Any) -> Any:
        if array.shape[axis] == length:
            return array
        return jax.device_put(
            np.asarray(array)[(*[slice(None)] * (axis % array.ndim), slice(length))]
        )

    return jax.tree.map(trim, tree)
