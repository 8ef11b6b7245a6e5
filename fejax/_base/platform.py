"""What depends on the hardware, and every workaround for a version of XLA."""

import math
import os
from collections.abc import Callable
from functools import partial, reduce, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap, sequential_vmap

from fejax._base.batching import sees_batch
from fejax._base.derivatives import is_perturbed, value_and_slope
from fejax._base.kernels import broadcasting
from fejax._base.numerics import matmul, namespace
from fejax._base.sharding import default_platform, is_spread

# Scratch values per block. A CPU wants them in its cache; an accelerator wants few, large kernels.
_CPU_BLOCK = 2**18
_ACCELERATOR_BLOCK = 2**26

# From this length on a CPU shares a loop among its threads, and most numbers of them divide this.
_SHARED_LOOP, _EVEN_LENGTH = 2**15, 3840

# For a smaller product, what counts is that it compiles soon.
_SUMMED_PRODUCT = 2**13

# A fused softmax of shorter rows is slower, and so is a sum in place of a product of more rows.
_FUSED_ROW, _FEW_ROWS = 32, 3

# A product of more terms than this is faster as one call of a library.
_FEW_TERMS = 6

_BEFORE_0_12 = jax.__version_info__ < (0, 12)

LAPACK_MAY_DEADLOCK = jax.__version_info__ < (0, 12, 2)
"""Whether two batches of LAPACK calls can wait for each other: seen on JAX 0.10, not on 0.12.2."""


def on_cpu() -> bool:
    """Whether kernels are being built for a CPU. `on_its_device` makes that follow the data."""
    return default_platform() == "cpu"


def block_rows(width: int) -> int:
    """How many rows to take at once, if each needs ``width`` values of scratch."""
    values = _CPU_BLOCK if on_cpu() else _ACCELERATOR_BLOCK
    return 1 << max(values // max(width, 1), 256).bit_length() - 1


def in_float64(fn: Callable[..., Any]) -> Callable[..., Any]:
    """``fn`` with float64 allowed inside, for a CPU. It cannot be batched or differentiated."""
    home: Any = jax if hasattr(jax, "enable_x64") else jax.experimental  # As on JAX 0.7.

    def run(*args: Any) -> Any:
        # As one call, since JAX would narrow its operations if it traced them again outside.
        with home.enable_x64(True):
            return jax.jit(fn)(*args)

    return run


def flushed(x: Array) -> Array:
    """``x`` with 0 for subnormal numbers, as on a CPU. A GPU keeps them, and ``1/x`` overflows."""
    if on_cpu() or not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    return x - lax.stop_gradient(jnp.where(jnp.abs(x) < jnp.finfo(x.dtype).tiny, x, 0))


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


def materialised_before_0_12(x: Array) -> Array:
    """`materialised` for a constant factor, which JAX 0.10 would write out for every element."""
    return materialised(x) if _BEFORE_0_12 else x


def kept_in_loop(constant: Any, varying: Array) -> Array:
    """``constant``, made to depend on a loop's state.

    JAX 0.10 and 0.12 would else lift ``matrix − constant`` out of the loop, and store it.
    """
    return constant + 0 * lax.stop_gradient(varying)


def transposed(matrix: Array) -> Array:
    """A transpose made once, as a product. JAX 0.10 and 0.12 repeat a plain one for each use."""
    if namespace(matrix) is np:
        return np.ascontiguousarray(matrix.T)  # type: ignore[return-value]
    return matmul(jnp.eye(matrix.shape[1], dtype=matrix.dtype), matrix.T)


def weighted_sum(matrix: Array, weights: Array, axis: int) -> Array:
    """A product with a vector, as a sum or one with a matrix: JAX 0.12 takes those faster."""
    if namespace(matrix) is np or _BEFORE_0_12 or matrix.size < _SUMMED_PRODUCT or not on_cpu():
        return matmul(matrix, weights) if axis else matmul(weights, matrix)
    if axis:
        return jnp.sum(matrix * weights, 1)
    return matmul(jnp.stack([weights, jnp.zeros_like(weights)]), matrix)[0]


def products_of_rows(a: Array, b: Array) -> Array:
    """``a @ b.mT`` for stacks. With a few long rows, a CPU is up to thrice as fast at sums."""
    if namespace(a) is np or _BEFORE_0_12 or not on_cpu() or b.shape[-2] > _FEW_ROWS:
        return matmul(a, b.mT)
    return jnp.sum(a[..., None, :] * b[..., None, :, :], -1)


def small_matrix_times(matrix: Array, array: Array) -> Array:
    """The product along the array's first axis. A CPU fuses a few sums into what comes next."""
    if len(array) > _FEW_TERMS or not on_cpu():
        return matmul(matrix, array.reshape(len(array), -1)).reshape(-1, *array.shape[1:])
    columns = jnp.expand_dims(matrix.T, range(2, array.ndim + 1))
    return reduce(jnp.add, (columns[i] * array[i, None] for i in range(len(array))))


def fuses_softmax(rows: Array) -> bool:
    """Whether XLA can take a softmax along these rows in one pass, and gains by it."""
    is_long = rows.dtype == jnp.float32 and rows.shape[-1] >= _FUSED_ROW
    return is_long and not _BEFORE_0_12 and on_cpu() and not is_spread(rows)


def one_at_a_time(fn: Callable[..., Any], *matrices: Array) -> Any:
    """``fn(*matrices)``, with a stack or a ``vmap`` made a loop where LAPACK could deadlock.

    Matrices after the first are right-hand sides, whose columns are independent.
    """
    if not (LAPACK_MAY_DEADLOCK and on_cpu()):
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

    JAX 0.7 to 0.12 may not vectorise a loop that a CPU's threads share unequally, which can make a
    logarithm or an exponential several times slower.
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
