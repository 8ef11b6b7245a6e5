"""Bookkeeping that runs in NumPy or in JAX from one source.

Compiling costs the same for every operation, however seldom it runs. So a direct call keeps a small
state in NumPy, and compiles only the loss and the loops around it. In each function here, the first
argument decides: it is on the host if it holds no JAX array.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import callables, numerics, solver
from fejax._base.solver import Status


def namespace(tree: Any) -> Any:
    """`numpy` or `jax.numpy`."""
    if isinstance(tree, np.ndarray | np.generic):
        return np
    return jnp if any(isinstance(leaf, Array) for leaf in jax.tree.leaves(tree)) else np


def jit(fn: Callable[..., Any], **options: Any) -> Any:
    """``fn`` itself on the host, and otherwise compiled."""
    compiled, plain = callables.jit(fn, **options), np.errstate(all="ignore")(fn)

    @wraps(fn)
    def run(*args: Any, **kwargs: Any) -> Any:
        return (plain if namespace(args[0]) is np else compiled)(*args, **kwargs)

    return run


def kernel(fn: Callable[..., Any], **options: Any) -> Any:
    """``fn`` compiled, with its results back on the host if it was called from there."""
    compiled = callables.jit(fn, **options)

    @wraps(fn)
    def run(*args: Any, **kwargs: Any) -> Any:
        results = compiled(*args, **kwargs)
        return jax.tree.map(solver.awaited, results) if namespace(args[0]) is np else results

    return run


def where[Tree](condition: Array, chosen: Tree, other: Tree) -> Tree:
    """One of two pytrees."""
    if namespace(condition) is np:
        return chosen if condition else other
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


def when[State](condition: Array, change: Callable[[State], State], state: State) -> State:
    """``change(state)`` if the condition holds. A direct call compiles it only then."""
    if solver.is_traced(condition):
        return lax.cond(condition, change, lambda state: state, state)
    return change(state) if condition else state


def repeat(goes_on: Callable[[Any], Any], step: Callable, state: Any) -> Any:
    """`lax.while_loop`."""
    if solver.is_traced(state):
        return lax.while_loop(goes_on, step, state)
    while goes_on(state):
        state = step(state)
    return state


def with_status[State: Any](state: State, condition: Array, status: Status) -> State:
    """The state, with this status if the condition holds."""
    return state.replace(status=where(condition, np.int32(status), state.status))


def iterate[State: Any](step: Callable[[State], State], state: State, limit: Any) -> State:
    """`solver.iterate`."""
    state = with_status(state, state.status == Status.MAX_STEPS.value, Status.RUNNING)
    state = repeat(lambda state: is_running(state) & (state.num_steps < limit), step, state)
    return with_status(state, is_running(state), Status.MAX_STEPS)


def is_running(state: Any) -> Array:
    return state.status == Status.RUNNING.value


def fixed[Tree](tree: Tree) -> Tree:
    """`lax.stop_gradient`."""
    return lax.stop_gradient(tree) if solver.is_traced(tree) else tree


def einsum(subscripts: str, a: Array, b: Array) -> Array:
    """Products. NumPy's `matmul` would wake threads, which spin on the cores that XLA needs."""
    return (np if namespace(a) is namespace(b) is np else numerics).einsum(subscripts, a, b)


def scan(step: Callable, carry: Any, rows: tuple, reverse: bool = False) -> tuple[Any, Any]:
    """`lax.scan` over a tuple of arrays. On the host, its outputs are a list."""
    if namespace(rows) is jnp:
        return lax.scan(step, carry, rows, reverse=reverse)
    outputs: list[Any] = [None] * len(rows[0])
    for i in range(len(outputs))[:: -1 if reverse else 1]:
        carry, outputs[i] = step(carry, [array[i] for array in rows])
    return carry, outputs


def softmax(scores: Array) -> tuple[Array, Array]:
    """``exp(scores)`` normalised along the first axis, or 0 if all are, and the log of its sum."""
    xp, top = namespace(scores), fixed(scores).max(0)
    top = xp.where(xp.isfinite(top), top, 0)
    weights = xp.exp(scores - top)
    total = weights.sum(0)
    return weights / xp.where(total > 0, total, 1), top + xp.log(total)
