"""Sums over more rows than should be held in memory at once."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from fejax._base.numerics import two_sum
from fejax._base.sharding import by_shard, sum_of_shards

# Terms that are added one after another, with an error that grows as their number does.
_RUN = 16


def blocked_sum(fn: Callable[..., Any], *arrays: Any, rows: int, axis: int = 0) -> Any:
    """Add up ``fn(*blocks)`` over blocks of ``rows`` along ``axis``, with compensation.

    Each device adds up its own blocks.

    Args:
        fn: Returns a pytree of sums over its block.
        *arrays: Pytrees of arrays that have the same length along ``axis``. They are not copied.
        rows: The length of a block, from `block_rows`.
        axis: The axis to split.
    """
    return sum_of_shards(partial(_add_blocks, fn, rows, axis), *arrays, axis=axis)


def _add_blocks(fn: Callable[..., Any], rows: int, axis: int, *arrays: Any) -> Any:
    length = jax.tree.leaves(arrays)[0].shape[axis]
    if length <= rows:
        return fn(*arrays)

    def block_sum(start: Array | int, size: int) -> Any:
        return fn(*jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size, axis), arrays))

    def add_block(carry: tuple[Any, Any], start: Array) -> tuple[tuple[Any, Any], None]:
        total, lost = carry
        term = jax.tree.map(jnp.add, block_sum(start, rows), lost)
        pairs = jax.tree.map(two_sum, total, term)
        return jax.tree.transpose(
            jax.tree.structure(total), jax.tree.structure((0, 0)), pairs
        ), None

    # The odd-sized block goes first, which also gives the sums their shapes.
    head = (length - 1) % rows + 1
    total = block_sum(0, head)
    carry = total, jax.tree.map(jnp.zeros_like, total)
    (total, _), _ = lax.scan(jax.checkpoint(add_block), carry, jnp.arange(head, length, rows))
    return total


def blocked_map(fn: Callable[[Array], Array], data: Array, rows: int, axis: int = -1) -> Array:
    """``fn(data)`` a block at a time. Rows lie along ``axis``, and last in the result."""

    def map_blocks(data: Array) -> Array:
        length = data.shape[axis]
        if length <= rows:
            return fn(data)

        def fill(result: Array, start: Array) -> tuple[Array, None]:
            # Slices are clamped, so the last block overlaps the one before it.
            block = fn(lax.dynamic_slice_in_dim(data, start, rows, axis))
            return lax.dynamic_update_slice_in_dim(result, block, start, -1), None

        like = jax.eval_shape(fn, lax.slice_in_dim(data, 0, rows, axis=axis))
        empty = jnp.zeros((*like.shape[:-1], length), like.dtype)
        return lax.scan(fill, empty, jnp.arange(0, length, rows))[0]

    return lax.collapse(jnp.moveaxis(by_shard(map_blocks, data, axis=axis), 0, -2), -2)


def fused_sums(arrays: tuple[Array, ...], axis: int) -> list[Array]:
    """The sums of arrays of one shape, in one pass that stores none of them. Keeps ``axis``."""

    def add_up(terms: list[Array]) -> list[Array]:
        zeros = [jnp.zeros((), a.dtype) for a in terms]
        return lax.reduce(terms, zeros, lambda a, b: list(map(lax.add, a, b)), [terms[0].ndim - 1])

    def in_runs(*terms: Array) -> list[Array]:
        length = terms[0].shape[-1]
        split = 0 if length <= 2 * _RUN else length - length % _RUN
        sums = add_up([a[..., split:] for a in terms])
        if not split:
            return sums
        runs = add_up([a[..., :split].reshape(*a.shape[:-1], -1, _RUN) for a in terms])
        return [rest + run.sum(-1) for rest, run in zip(sums, runs, strict=True)]

    sums = sum_of_shards(in_runs, *(jnp.moveaxis(a, axis, -1) for a in arrays), axis=-1)
    return [jnp.expand_dims(total, axis) for total in sums]
