"""Derivatives, of any order, of a minimiser and a minimum in the problem's parameters."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.scipy.sparse.linalg import cg

from fejax._base.derivatives import by_rule_only, sparse_jvp
from fejax._base.inputs import PyTree


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def as_minimiser(
    objective: Callable[[PyTree, Any], Array],
    precondition: Callable[[PyTree, PyTree], PyTree],
    solution: PyTree,
    problem: Any,
) -> PyTree:
    """``solution``, differentiated as the minimiser of ``objective(·, problem)``.

    This is the implicit function theorem. Nothing is compiled unless a derivative is asked for.
    """
    return by_rule_only(solution, problem)


@partial(as_minimiser.defjvp, symbolic_zeros=True)
def _minimiser_jvp(objective: Any, precondition: Any, primals: tuple, tangents: tuple) -> tuple:
    # The rule calls the function, so that the next derivative sees the minimiser move.
    solution, problem = as_minimiser(objective, precondition, *primals), primals[1]
    # As one vector: JAX cannot transpose a solve in which some leaves do not depend on the tangent.
    flat, unravel = ravel_pytree(solution)
    gradient = jax.grad(lambda x, problem: objective(unravel(x), problem))
    _, times_hessian = jax.linearize(lambda x: gradient(x, problem), flat)
    change = sparse_jvp(partial(gradient, flat), (problem,), tangents[1:])

    def guess(vector: Array) -> Array:
        return ravel_pytree(precondition(solution, unravel(vector)))[0]

    def solve(times: Callable[[Array], Array], vector: Array) -> Array:
        # On NaN, or with no solution, conjugate gradients return 0 or their last iterate.
        move, _ = cg(times, vector, M=guess, tol=1e-4)
        left, whole = (jnp.sum(v * guess(v)) for v in (vector - times(move), vector))
        return jnp.where((left <= whole / 100) | ~vector.any(), move, jnp.nan)

    return solution, unravel(-lax.custom_linear_solve(times_hessian, change, solve, symmetric=True))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def as_minimum(
    fn: Callable[[PyTree, Any], Any], value: Any, minimiser: PyTree, problem: Any
) -> Any:
    """``value = fn(minimiser, problem)``, which is level in the result of `as_minimiser`.

    By the envelope theorem, only a second derivative needs to know how the minimiser moves.
    """
    return by_rule_only(value, problem)


@partial(as_minimum.defjvp, symbolic_zeros=True)
def _minimum_jvp(fn: Any, primals: tuple, tangents: tuple) -> tuple:
    change = sparse_jvp(partial(fn, primals[1]), primals[2:], tangents[2:])
    return as_minimum(fn, *primals), change


@jax.custom_jvp
def unknown_slope(x: Array) -> Array:
    """0, with a derivative of NaN wherever ``x`` moves. Add it to a field that has none."""
    return jnp.zeros_like(x)


@unknown_slope.defjvp
def _unknown_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # A plain NaN factor would spoil the gradients of the other fields, where this one's is 0.
    def solve(_: Any, change: Array) -> Array:
        return jnp.where(change == 0, change, jnp.nan)

    change = lax.custom_linear_solve(lambda x: 0 * x, tangents[0], solve, symmetric=True)
    return unknown_slope(*primals), change
