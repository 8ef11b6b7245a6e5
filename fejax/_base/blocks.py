"""Sums over more rows than should be held in memory at once."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from fejax._base.numerics import two_sum

# Scratch values per block. A CPU wants them in its cache; an accelerator wants few, large kernels.
_CPU_BLOCK = 2**18
_ACCELERATOR_BLOCK = 2**26

# Terms that are added one after another, with an error that grows as their number does.
_RUN = 16


def on_cpu() -> bool:
    """Whether kernels are being built for a CPU."""
    return jax.default_backend() == "cpu"


def block_rows(width: int) -> int:
    """How many rows to take at once, if each needs ``width`` values of scratch."""
    values = _CPU_BLOCK if on_cpu() else _ACCELERATOR_BLOCK
    return 1 << max(values // max(width, 1), 256).bit_length() - 1


def blocked_sum(fn: Callable[..., Any], *arrays: Any, rows: int, axis: int = 0) -> Any:
    """Add up ``fn(*blocks)`` over blocks of ``rows`` along ``axis``, with compensation.

    Args:
        fn: Returns a pytree of sums over its block.
        *arrays: Pytrees of arrays that have the same length along ``axis``. They are not copied.
        rows: The length of a block, from `block_rows`.
        axis: The axis to split.
    """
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


def fused_sums(arrays: tuple[Array, ...], axis: int) -> list[Array]:
    """The sums of arrays of one shape, in one pass that stores none of them. Keeps ``axis``."""

    def add_up(terms: list[Array]) -> list[Array]:
        zeros = [jnp.zeros((), a.dtype) for a in terms]
        return lax.reduce(terms, zeros, lambda a, b: list(map(lax.add, a, b)), [terms[0].ndim - 1])

    moved = [jnp.moveaxis(a, axis, -1) for a in arrays]
    length = moved[0].shape[-1]
    split = 0 if length <= 2 * _RUN else length - length % _RUN
    sums = add_up([a[..., split:] for a in moved])
    if split:
        runs = add_up([a[..., :split].reshape(*a.shape[:-1], -1, _RUN) for a in moved])
        sums = [rest + run.sum(-1) for rest, run in zip(sums, runs, strict=True)]
    return [jnp.expand_dims(total, axis) for total in sums]


def sees_batch(fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Make ``vmap`` add a leading axis to a pytree of arrays that ``fn`` broadcasts together.

    ``fn`` then knows how wide the whole sweep is, and can size its blocks to it. Its results must
    have the rank of its widest argument. It cannot be differentiated.
    """

    @custom_vmap
    def whole(tree: Any) -> Any:
        return fn(tree)

    @whole.def_vmap
    def batched(size: int, is_batched: list[Any], tree: Any) -> tuple[Any, Any]:
        tree = jax.tree.map(lambda a, has_axis: a if has_axis else a[None], tree, is_batched[0])
        results = jax.tree.map(lambda a: jnp.broadcast_to(a, (size, *a.shape[1:])), whole(tree))
        return results, jax.tree.map(lambda _: True, results)

    @wraps(fn)
    def aligned(tree: Any) -> Any:
        rank = max(a.ndim for a in jax.tree.leaves(tree))
        return whole(jax.tree.map(lambda a: lax.broadcast_to_rank(a, rank), tree))

    return aligned
