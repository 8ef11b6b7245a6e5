"""A function of each row, over more rows than should be worked on at once."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from fejax._base.inputs import PyTree
from fejax._base.sharding import by_shard


def map_rows(fn: Callable[[PyTree], PyTree], data: PyTree, batch_size: int) -> PyTree:
    """``vmap(fn)(data)``, in batches of at most ``batch_size`` rows.

    The batches are equal, and the first rows fill the last one: `lax.map` would compile ``fn`` a
    second time for what is left over.
    """
    results = by_shard(partial(_map_batches, fn, batch_size), data)
    return jax.tree.map(lambda a: lax.collapse(a, 0, 2), results)


def _map_batches(fn: Callable[[PyTree], PyTree], batch_size: int, data: PyTree) -> PyTree:
    length = len(jax.tree.leaves(data)[0])
    if length <= batch_size:
        return jax.vmap(fn)(data)
    count = -(-length // batch_size)

    def batched(a: Array) -> Array:
        return jnp.concatenate([a, a[: -length % count]]).reshape(count, -1, *a.shape[1:])

    results = lax.map(jax.checkpoint(jax.vmap(fn)), jax.tree.map(batched, data))
    return jax.tree.map(lambda a: lax.collapse(a, 0, 2)[:length], results)
