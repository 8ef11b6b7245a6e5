"""What depends on the hardware, and every workaround for a version of XLA."""

import math
import os
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap, sequential_vmap

from fejax._base.batching import sees_batch
from fejax._base.derivatives import is_perturbed, value_and_slope
from fejax._base.kernels import broadcasting
from fejax._base.sharding import is_spread

# Scratch values per block. A CPU wants them in its cache; an accelerator wants few, large kernels.
_CPU_BLOCK = 2**18
_ACCELERATOR_BLOCK = 2**26

# From this length on a CPU shares a loop among its threads, and most numbers of them divide this.
_SHARED_LOOP, _EVEN_LENGTH = 2**15, 3840


def on_cpu() -> bool:
    """Whether kernels are being built for a CPU."""
    return jax.default_backend() == "cpu"


def block_rows(width: int) -> int:
    """How many rows to take at once, if each needs ``width`` values of scratch."""
    values = _CPU_BLOCK if on_cpu() else _ACCELERATOR_BLOCK
    return 1 << max(values // max(width, 1), 256).bit_length() - 1


def materialised(tree: Any) -> Any:
    """Computed once and stored. Every JAX up to 0.12 would else fuse it into each of its uses."""
    return lax.optimization_barrier(tree)


def members_in_turn(fn: Callable[..., Any]) -> Callable[..., Any]:
    """``fn``, which ``vmap`` runs on one member after another on a CPU. It has no derivatives.

    A true batch would be no faster there, and every member would take each branch and wait for
    the slowest loop. ``fn`` must take every traced value as an argument.
    """

    @wraps(fn)
    def run(*args: Any) -> Any:
        return (sequential_vmap(broadcasting(fn)) if on_cpu() else fn)(*args)

    return run


def one_at_a_time(fn: Callable[..., Any], *matrices: Array) -> Any:
    """``fn(*matrices)``. Further matrices are right-hand sides, whose columns are independent."""
    if not on_cpu():
        return fn(*matrices)

    @custom_vmap
    def single(*matrices: Array) -> Any:
        return fn(*matrices)

    @single.def_vmap
    def batched(size: int, is_batched: list[bool], *matrices: Array) -> tuple[Any, Any]:
        if is_batched[0]:
            full = [jnp.broadcast_to(a, (size, *a.shape[-2:])) for a in matrices]
            results = lax.map(lambda member: single(*member), full)
        else:
            matrix, sides = matrices
            columns = single(matrix, lax.collapse(sides.swapaxes(0, 1), 1))
            results = columns.reshape(len(matrix), size, sides.shape[-1]).swapaxes(0, 1)
        return results, jax.tree.map(lambda _: True, results)

    each = single
    for _ in matrices[0].shape[:-2]:
        each = jax.vmap(each)
    return each(*matrices)


def in_even_parts(fn: Callable[..., Array]) -> Callable[..., Array]:
    """An elementwise function that takes the odd end of a long vector by itself.

    XLA does not vectorise a loop that its threads share unequally, which makes a logarithm or an
    exponential five times slower.
    """

    def split(arrays: tuple) -> Array:
        length = _uneven_length(arrays)
        if not length:  # Under vmap, the threads share the batch.
            return fn(*arrays)

        def part(rows: slice) -> Array:
            return fn(*jax.tree.map(lambda a: a[..., rows] if a.size > 1 else a, arrays))

        cut = length - length % _EVEN_LENGTH
        return jnp.concatenate([part(slice(cut)), part(slice(cut, None))], -1)

    @jax.custom_jvp
    def in_parts(*arrays: Any) -> Array:
        return sees_batch(split)(arrays)

    @partial(in_parts.defjvp, symbolic_zeros=True)
    def in_parts_jvp(arrays: tuple, tangents: tuple) -> tuple[Array, Any]:
        moving = [(i, t) for i, t in enumerate(jax.tree.leaves(tangents)) if is_perturbed(t)]
        changes = (in_even_parts(partial(_slope, fn, i))(*arrays) * t for i, t in moving)
        return in_parts(*arrays), sum(changes)

    @wraps(fn)
    def wrapped(*arrays: Any) -> Array:
        return (in_parts if _uneven_length(arrays) else fn)(*arrays)

    return wrapped


def _slope(fn: Callable[..., Array], index: int, *arrays: Any) -> Array:
    """The derivative of an elementwise function in one leaf of its arguments."""
    leaves, structure = jax.tree.flatten(arrays)

    def of_leaf(leaf: Array) -> Array:
        return fn(*jax.tree.unflatten(structure, [*leaves[:index], leaf, *leaves[index + 1 :]]))

    return value_and_slope(of_leaf, leaves[index])[1]


def _uneven_length(arrays: tuple) -> int:
    """The length of the one vector that the arrays broadcast to, if it needs splitting; else 0."""
    shape = jnp.broadcast_shapes(*map(jnp.shape, jax.tree.leaves(arrays)))
    size = math.prod(shape)
    is_uneven = size >= _SHARED_LOOP and size == shape[-1] and size % (os.cpu_count() or 1)
    return size if is_uneven and on_cpu() and not is_spread(arrays) else 0
