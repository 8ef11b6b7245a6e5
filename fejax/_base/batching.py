"""Functions that see the whole of a ``vmap``, and not one member of it."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from fejax._base.kernels import broadcasting
from fejax._base.numerics import is_traced


def sees_batch(fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Make ``vmap`` add a leading axis to a pytree of arrays that ``fn`` broadcasts together.

    ``fn`` then knows how wide the whole sweep is, and can size its blocks to it. Its results must
    have the rank of its widest argument. It cannot be differentiated.
    """

    @custom_vmap
    def whole(tree: Any) -> Any:
        return fn(tree)

    @whole.def_vmap
    @broadcasting
    def batched(size: int, is_batched: list[Any], tree: Any) -> tuple[Any, Any]:
        tree = jax.tree.map(lambda a, has_axis: a if has_axis else a[None], tree, is_batched[0])
        results = jax.tree.map(lambda a: jnp.broadcast_to(a, (size, *a.shape[1:])), whole(tree))
        return results, jax.tree.map(lambda _: True, results)

    @wraps(fn)
    def aligned(tree: Any) -> Any:
        rank = max(a.ndim for a in jax.tree.leaves(tree))
        return whole(jax.tree.map(lambda a: lax.broadcast_to_rank(a, rank), tree))

    return aligned


def for_all(condition: Array) -> Array:
    """Whether a condition holds, under ``vmap`` for every member: `lax.cond` then runs one side."""
    return _for_all(condition) if is_traced(condition) else condition.all()


@custom_vmap
def _for_all(condition: Array) -> Array:
    return jnp.all(condition)


@_for_all.def_vmap
def _for_all_members(size: int, is_batched: Any, condition: Array) -> tuple[Array, bool]:
    return _for_all(condition), False
