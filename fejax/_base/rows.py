"""The rows of a table, in batches or in random parts."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from fejax._base import kernels
from fejax._base.inputs import PyTree
from fejax._base.sharding import by_shard, num_shards


def map_rows(fn: Callable[[PyTree], PyTree], data: PyTree, batch_size: int) -> PyTree:
    """``vmap(fn)(data)``, in batches of at most ``batch_size`` rows on each device."""
    results = by_shard(partial(map_batches, jax.vmap(fn), batch_size=batch_size), data)
    return jax.tree.map(lambda a: lax.collapse(a, 0, 2), results)


def map_batches(fn: Callable[[PyTree], PyTree], data: PyTree, batch_size: int) -> PyTree:
    """A result for each row, from ``fn`` of batches of at most ``batch_size`` rows.

    The batches are equal, and the first rows fill the last one: `lax.map` would compile ``fn`` a
    second time for what is left over.
    """
    length = len(jax.tree.leaves(data)[0])
    if length <= batch_size:
        return fn(data)
    count = -(-length // batch_size)

    def batched(a: Array) -> Array:
        return jnp.concatenate([a, a[: -length % count]]).reshape(count, -1, *a.shape[1:])

    results = lax.map(jax.checkpoint(fn), jax.tree.map(batched, data))
    return jax.tree.map(lambda a: lax.collapse(a, 0, 2)[:length], results)


@partial(kernels.jit, static_argnames="count")
def split_rows(key: Array, data: PyTree, count: int) -> list[PyTree]:
    """``count`` random rows, and the others, each in a random order on its device.

    Each device splits its own rows, which is as independent of the data as any other split.
    """
    length = len(jax.tree.leaves(data)[0])
    shards = num_shards(data, math.gcd(length, count))
    orders = jax.random.permutation(key, jnp.indices((shards, length // shards))[1], 1, True)

    def take(rows: Array, a: Array) -> Array:
        blocks = a.reshape(shards, -1, *a.shape[1:])
        return lax.collapse(jax.vmap(lambda block, i: block[i])(blocks, rows), 0, 2)

    return [jax.tree.map(partial(take, i), data) for i in jnp.split(orders, [count // shards], 1)]
