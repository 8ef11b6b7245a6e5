"""The estimators' array library: JAX's, or NumPy's while a direct call runs `on_host`.

An estimator is a thousand small steps, each of which XLA would compile, and few of which a given
sample needs. So one source runs both ways. On the host only a `kernel` compiles, and the shapes
of those do not depend on the number of rows. Names that are not defined here are the library's.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special
from jax import Array, lax

from fejax._base import inputs, kernels, numerics, triangular
from fejax._base import linalg as _linalg  # Lest it hide the libraries' own.
from fejax._base.host import or_nan
from fejax._base.inputs import PyTree

_IS_ON_HOST = ContextVar("is_on_host", default=False)


@contextmanager
def on_host(is_on_host: bool = True) -> Iterator[None]:
    """A context in which this module is NumPy. As in JAX, a NaN arises without a warning."""
    token = _IS_ON_HOST.set(is_on_host)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        _IS_ON_HOST.reset(token)


def __getattr__(name: str) -> Any:
    for library in (np, scipy.special) if _IS_ON_HOST.get() else (jnp, jax.scipy.special):
        if not name.startswith("_") and hasattr(library, name):
            return getattr(library, name)
    raise AttributeError(name)


def kernel(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """A function that is worth compiling even in a direct call."""
    compiled = kernels.jit(fn)

    @wraps(fn)
    def run(*args: PyTree) -> PyTree:
        with on_host(False):
            results = compiled(*args)
        return jax.device_get(results) if _IS_ON_HOST.get() else results

    return run


def _either(host: Callable[..., Any], device: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **options: (host if _IS_ON_HOST.get() else device)(*args, **options)


def _scan(step: Callable[[PyTree, PyTree], tuple], state: PyTree, items: PyTree) -> tuple:
    results = []
    for index in range(len(jax.tree.leaves(items)[0])):
        state, result = step(state, jax.tree.map(itemgetter(index), items))
        results.append(result)
    return state, jax.tree.map(lambda *leaves: np.stack(leaves), *results)


def _put(array: np.ndarray, index: Any, values: Any) -> np.ndarray:
    array = array.copy()
    array[index] = values
    return array


def _segment_sum(values: np.ndarray, codes: np.ndarray, length: int) -> np.ndarray:
    if values.ndim > 1:
        return np.stack([_segment_sum(a, codes, length) for a in values.swapaxes(0, 1)], 1)
    return np.bincount(codes, values, length).astype(values.dtype, copy=False)


cond = _either(lambda holds, then, otherwise: then() if holds else otherwise(), lax.cond)
scan = _either(_scan, lax.scan)
put = _either(_put, lambda array, index, values: array.at[index].set(values))
segment_sum = _either(_segment_sum, jax.ops.segment_sum)
cummax = _either(np.maximum.accumulate, lax.cummax)
argsort = _either(partial(np.argsort, stable=True), jnp.argsort)
matmul, einsum = _either(np.matmul, numerics.matmul), _either(np.einsum, numerics.einsum)
float_dtype = _either(lambda _: np.dtype(np.float64), inputs.float_dtype)
qr, eigh = _either(np.linalg.qr, _linalg.qr), _either(or_nan(np.linalg.eigh), _linalg.eigh)
svd = _either(or_nan(partial(np.linalg.svd, full_matrices=False)), _linalg.svd)
solve_lower = _either(lambda lower, b: or_nan(np.linalg.inv)(lower) @ b, _linalg.solve_lower)
solve_positive = _either(
    lambda matrix, b: or_nan(np.linalg.inv)(matrix) @ b,
    lambda matrix, b: _linalg.solve_cholesky(_linalg.cholesky(matrix), b),
)
# The floor on the pivots only guards against float32's rounding, and the host has float64.
inverse_cholesky = _either(
    lambda matrices, _: or_nan(lambda m: np.linalg.inv(np.linalg.cholesky(m)))(matrices),
    triangular.inverse_cholesky,
)


def each(fn: Callable[[PyTree], PyTree], items: PyTree) -> PyTree:
    """`lax.map`."""
    return scan(lambda _, item: (None, fn(item)), None, items)[1]


def iterated(step: Callable[[PyTree], PyTree], state: PyTree, count: int) -> PyTree:
    """The state after ``count`` steps."""
    return scan(lambda state, _: (step(state), None), state, np.arange(count))[0]


def in_blocks(fn: Callable[[PyTree], Array], data: PyTree, size: int) -> Array:
    """A number for each row, from ``fn`` of equal blocks. The first rows fill the last block."""
    length = len(jax.tree.leaves(data)[0])
    count = -(-length // size)

    def blocks(a: Array) -> Array:
        filled = __getattr__("concatenate")([a, a[: -length % count]])
        return filled.reshape(count, -1, *a.shape[1:])

    return each(fn, jax.tree.map(blocks, data)).ravel()[:length]


def positive_or_one(x: Array) -> Array:
    """``x`` made safe to divide by, where zero is handled apart."""
    return x + (x == 0)


def narrowed(array: Array) -> Array:
    """In the type that JAX would give it, which on the host may be float32 for float64."""
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))


def eps(array: Array) -> float:
    """The rounding of the `narrowed` type, so that both libraries reach the same verdicts."""
    return float(jnp.finfo(jax.dtypes.canonicalize_dtype(array.dtype)).eps)
