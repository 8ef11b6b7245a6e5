"""Ways to keep work small: blocks of rows, and branches that stay branches under ``vmap``."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap


def blocked_map(fn: Callable[[Array], Array], columns: Array, rows: int) -> Array:
    """``fn(columns)`` for a function of each row, with rows on the last axis, a block at a time."""
    length = columns.shape[-1]
    if length <= rows:
        return fn(columns)

    def fill(result: Array, start: Array) -> tuple[Array, None]:
        # Slices are clamped, so the last block overlaps the one before it.
        block = fn(lax.dynamic_slice_in_dim(columns, start, rows, -1))
        return lax.dynamic_update_slice_in_dim(result, block, start, -1), None

    like = jax.eval_shape(fn, columns[..., :rows])
    empty = jnp.zeros((*like.shape[:-1], length), like.dtype)
    return lax.scan(fill, empty, jnp.arange(0, length, rows))[0]


@custom_vmap
def for_all(condition: Array) -> Array:
    """Whether a condition holds, under ``vmap`` for every member: `lax.cond` then runs one side."""
    return jnp.all(condition)


@for_all.def_vmap
def _for_all_members(size: int, is_batched: Any, condition: Array) -> tuple[Array, bool]:
    return for_all(condition), False
