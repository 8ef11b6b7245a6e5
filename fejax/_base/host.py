"""Code that runs in NumPy or in JAX from one source.

Compiling costs the same for every operation, however seldom it runs. So a direct call on small data
keeps its state in NumPy, and compiles only the work that is long or that calls a user's function.
Such code takes its `namespace` from its arrays, and its control flow from here.
"""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, reduce, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from threadpoolctl import ThreadpoolController

from fejax._base import callables, linalg, padding, solver
from fejax._base.inputs import PyTree
from fejax._base.numerics import is_traced, namespace, without_gradient
from fejax._base.solver import Status


def run(kernel: Callable[..., Any], is_cheap: bool, *args: Any) -> Any:
    """``kernel(*args)``; in NumPy if that is cheap and the call is direct."""
    if not (is_cheap and padding.is_direct(args)):
        return kernel(*args)
    with np.errstate(all="ignore"):
        return inspect.unwrap(kernel)(*fetched(args))


def jit(fn: Callable[..., Any], **options: Any) -> Any:
    """``fn`` itself if its first argument is on the host, and otherwise compiled."""
    compiled, plain = callables.jit(fn, **options), np.errstate(all="ignore")(fn)

    @wraps(fn)
    def either(*args: Any, **kwargs: Any) -> Any:
        return (plain if namespace(args[0]) is np else compiled)(*args, **kwargs)

    return either


def kernel(fn: Callable[..., Any], **options: Any) -> Any:
    """``fn`` compiled, with its results back on the host if its first argument is there."""
    compiled = callables.jit(fn, **options)

    @wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        results = compiled(*args, **kwargs)
        return jax.tree.map(solver.awaited, results) if namespace(args[0]) is np else results

    return call


def one_thread(applies: bool = True) -> Any:
    """A context for NumPy's products, whose threads would spin on the cores that XLA needs."""
    return _thread_pools().limit(limits=1, user_api="blas") if applies else nullcontext()


_thread_pools = cache(ThreadpoolController)


def fetched(tree: PyTree) -> PyTree:
    """The tree with NumPy's arrays for JAX's, other than keys."""

    def fetch(leaf: Any) -> Any:
        is_array = isinstance(leaf, jax.Array) and isinstance(leaf.dtype, np.dtype)
        return np.asarray(leaf) if is_array else leaf

    return jax.tree.map(fetch, tree)


def placed(tree: PyTree) -> PyTree:
    """The tree with JAX's arrays for NumPy's. The others stay put: they may span processes."""
    leaves, structure = jax.tree.flatten(tree)
    moved = iter(jax.device_put([a for a in leaves if not isinstance(a, Array)]))
    leaves = [a if isinstance(a, Array) else next(moved) for a in leaves]
    return jax.tree.unflatten(structure, leaves)


def where[Tree](condition: Array, chosen: Tree, other: Tree) -> Tree:
    """One of two pytrees."""
    if isinstance(condition, Array):
        return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)
    return chosen if condition else other


def cond(condition: Any, then: Callable, otherwise: Callable, *args: Any) -> Any:
    """`lax.cond`. A direct call compiles only the branch that it takes."""
    if is_traced(condition):
        return lax.cond(condition, then, otherwise, *args)
    return (then if condition else otherwise)(*args)


def when[State](condition: Array, change: Callable[[State], State], state: State) -> State:
    """``change(state)`` if the condition holds."""
    return cond(condition, change, lambda state: state, state)


def while_loop(goes_on: Callable[[Any], Any], step: Callable, state: Any) -> Any:
    """`lax.while_loop`; outside ``jit``, in Python."""
    if is_traced(state):
        return lax.while_loop(goes_on, step, state)
    while goes_on(state):
        state = step(state)
    return state


def repeat[State](count: Any, step: Callable[[Any, State], State], state: State) -> State:
    """`lax.fori_loop` from 0."""
    if namespace(state) is np:
        return reduce(lambda state, i: step(i, state), range(count), state)
    return lax.fori_loop(0, count, step, state)


def scan(step: Callable, carry: Any, rows: tuple, reverse: bool = False) -> tuple[Any, Any]:
    """`lax.scan` over a tuple of arrays. On the host, its outputs are a list."""
    if namespace(carry) is jnp:
        return lax.scan(step, carry, rows, reverse=reverse)
    items = list(zip(*rows, strict=True))
    outputs: list[Any] = [None] * len(items)
    for i in range(len(items))[:: -1 if reverse else 1]:
        carry, outputs[i] = step(carry, items[i])
    return carry, outputs


def each(fn: Callable[..., Any], *stacks: PyTree) -> PyTree:
    """``jax.vmap(fn)(*stacks)``; for stacks on the host, one member after another."""
    if namespace(stacks) is jnp:
        return jax.vmap(fn)(*stacks)
    leaves, structure = jax.tree.flatten(stacks)
    results = [fn(*jax.tree.unflatten(structure, member)) for member in zip(*leaves, strict=True)]
    return jax.tree.map(lambda *leaves: np.array([np.asarray(a) for a in leaves]), *results)


def in_turn(fn: Callable[[PyTree], PyTree], stack: PyTree) -> PyTree:
    """`lax.map`."""
    return each(fn, stack) if namespace(stack) is np else lax.map(fn, stack)


def with_status[State: Any](state: State, condition: Array, status: Status) -> State:
    """The state, with this status if the condition holds."""
    return state.replace(status=where(condition, np.int32(status), state.status))


def is_running(state: Any) -> Array:
    return state.status == Status.RUNNING.value


def like[Tree](tree: Tree, old: Tree) -> Tree:
    """``tree`` in the types of ``old``. NumPy widens what it computes from integers."""
    return jax.tree.map(lambda new, old: new.astype(old.dtype), tree, old)


def with_row[Tree](tables: Tree, index: Any, row: Any) -> Tree:
    """``table.at[index].set(row)`` for each leaf; past the end, nothing changes."""

    def changed(table: Array, row: Array) -> Array:
        is_own = np.arange(len(table)).reshape(-1, *[1] * (table.ndim - 1)) == index
        return namespace(table, row, index).where(is_own, row, table)

    return jax.tree.map(changed, tables, row)


def rows[Tree](tables: Tree, index: Any) -> Tree:
    """``table[index]`` for each leaf."""
    return jax.tree.map(lambda table: table[index], tables)


def with_rows[Tree](tables: Tree, indices: np.ndarray, rows: Tree) -> Tree:
    """``table.at[indices].set(rows)`` for each leaf, on the host."""

    def changed(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
        (table := table.copy())[indices] = rows
        return table

    return jax.tree.map(changed, tables, rows)


def added(table: Any, indices: tuple, values: Array) -> Array:
    """``table.at[indices].add(values)``."""
    if namespace(table) is jnp:
        return table.at[indices].add(values)
    np.add.at(table := table.copy(), indices, values)
    return table


def softmax(scores: Array, axis: int = 0) -> tuple[Array, Array]:
    """``exp(scores)`` normalised, or 0 if all are, and the logarithm of its sum."""
    xp, top = namespace(scores), without_gradient(scores).max(axis, keepdims=True)
    top = xp.where(xp.isfinite(top), top, 0)
    weights = xp.exp(scores - top)
    total = weights.sum(axis, keepdims=True)
    weights /= xp.where(total > 0, total, 1)
    return weights, (top + xp.log(total)).squeeze(axis)[()]


def or_nan(factor: Callable[[np.ndarray], Any]) -> Callable[[np.ndarray], Any]:
    """One of NumPy's factorisations, which like JAX's gives NaN where it fails."""

    def guarded(matrix: np.ndarray) -> Any:
        try:
            return factor(matrix)
        except np.linalg.LinAlgError:
            identity = np.eye(*matrix.shape[-2:], dtype=matrix.dtype)
            parts = factor(np.broadcast_to(identity, matrix.shape))
            return jax.tree.map(lambda part: part * np.nan, parts)

    return guarded


def factored(name: str, matrix: Any) -> Any:
    """The "qr", "eigh" or "cholesky" of `linalg`. On the host, a failure spoils a whole stack."""
    is_own = namespace(matrix) is np
    return (or_nan(getattr(np.linalg, name)) if is_own else getattr(linalg, name))(matrix)


def inverse_lower(lower: Any) -> Array:
    """The inverses of lower triangular matrices."""
    if namespace(lower) is np:
        # LAPACK finds no rows to swap in an upper triangle.
        return or_nan(np.linalg.inv)(lower.mT).mT
    identity = jnp.eye(lower.shape[-1], dtype=lower.dtype)
    return linalg.solve_lower(lower, jnp.broadcast_to(identity, lower.shape))
