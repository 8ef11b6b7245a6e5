"""Sums over more rows than should be held in memory at once."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from fejax._base.numerics import two_sum

# Scratch values per block. A CPU wants them in its cache; an accelerator wants few, large kernels.
_CPU_BLOCK = 2**18
_ACCELERATOR_BLOCK = 2**26


def on_cpu() -> bool:
    """Whether kernels are being built for a CPU."""
    return jax.default_backend() == "cpu"


def block_rows(width: int) -> int:
    """How many rows to take at once, if each needs ``width`` values of scratch."""
    values = _CPU_BLOCK if on_cpu() else _ACCELERATOR_BLOCK
    return 1 << max(values // width, 256).bit_length() - 1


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
