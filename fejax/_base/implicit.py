"""Derivatives, of any order, of what a solver found, without going back through its steps.

A solution ``x`` of ``F(x, problem) = 0`` moves as ``dx = −(∂F/∂x)⁻¹·∂F/∂problem·d(problem)``, by
the implicit function theorem. A minimum moves as if its minimiser stood still, by the envelope
theorem. Nothing here is compiled unless a derivative is asked for.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from fejax._base import host
from fejax._base.derivatives import by_rule_only, sparse_jvp
from fejax._base.inputs import PyTree, nan_unless
from fejax._base.numerics import namespace, positive_or_one

type Linear = Callable[[Any], Any]
type Equations = Callable[[PyTree, Any, Any], tuple[Callable[[Any], Array], Linear]]
"""``(solution, problem, known)`` to ``F(solution, ·)`` and the product with ``(∂F/∂x)⁻¹``."""


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def as_root(equations: Equations, solution: PyTree, problem: Any, known: Any) -> PyTree:
    """``solution``, differentiated as a root of ``equations``.

    ``known`` carries whatever else they need from the solver, such as which bounds are active.
    """
    return by_rule_only(solution, problem)


@partial(as_root.defjvp, symbolic_zeros=True)
def _root_jvp(equations: Equations, primals: tuple, tangents: tuple) -> tuple[PyTree, PyTree]:
    # The rule calls the function, so that the next derivative sees the solution move.
    solution, (_, problem, known) = as_root(equations, *primals), primals
    residual, invert = equations(solution, problem, lax.stop_gradient(known))
    return solution, invert(-sparse_jvp(residual, (problem,), (tangents[1],)))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def as_minimum(
    fn: Callable[[PyTree, Any], Any], value: Any, minimiser: PyTree, problem: Any
) -> Any:
    """``value = fn(minimiser, problem)``, where ``fn`` is level in ``minimiser``.

    Only a second derivative needs to know how the minimiser moves, which `as_root` tells it.
    """
    return by_rule_only(value, problem)


@partial(as_minimum.defjvp, symbolic_zeros=True)
def _minimum_jvp(fn: Any, primals: tuple, tangents: tuple) -> tuple:
    change = sparse_jvp(partial(fn, primals[1]), primals[2:], tangents[2:])
    return as_minimum(fn, *primals), change


def as_minimiser(
    objective: Callable[[PyTree, Any], Array],
    precondition: Callable[[PyTree, PyTree], PyTree],
    solution: PyTree,
    problem: Any,
) -> PyTree:
    """`as_root` of the gradient of ``objective(·, problem)``, which has no constraints.

    ``precondition(solution, vector)`` is a rough product with the inverse of the Hessian.
    """

    def equations(solution: PyTree, problem: Any, _: None) -> tuple[Callable, Linear]:
        # As one vector: JAX cannot transpose a solve in which some leaves ignore the tangent.
        flat, unravel = ravel_pytree(solution)
        gradient = jax.grad(lambda x, problem: objective(unravel(x), problem))
        _, hessian = jax.linearize(lambda x: gradient(x, problem), flat)

        def guess(vector: Array) -> Array:
            return ravel_pytree(precondition(solution, unravel(vector)))[0]

        return partial(gradient, flat), lambda b: unravel(solve_positive(hessian, b, 1e-4, guess))

    return as_root(equations, solution, problem, None)


def as_elementwise_root(residual: Callable[[Array], Array], root: Array) -> Array:
    """`as_root` for many scalar equations, whose problem is what ``residual`` closes over."""

    def invert(linearised: Linear, change: Array) -> Array:
        slope = linearised(jnp.ones_like(change))
        return change / jnp.where(slope == 0, jnp.inf, slope)

    def solve(residual: Callable[[Array], Array], root: Array) -> Array:
        return by_rule_only(root, residual(root))

    return lax.custom_root(residual, lax.stop_gradient(root), solve, invert)


def solve_positive(
    times: Linear, b: Array, tol: Any, guess: Linear = lambda v: v, max_steps: int | None = None
) -> Array:
    """``x`` with ``times(x) = b`` for a positive definite map, by conjugate gradients; else NaN."""

    def solve(times: Linear, b: Array) -> Array:
        # The squares of `b` itself may underflow.
        size = positive_or_one(jnp.abs(b).max())
        b /= size
        x = conjugate_gradients(times, b, tol, max_steps or 10 * b.size, guess)
        # On NaN, or with no solution, conjugate gradients return 0 or their last iterate.
        left, whole = (jnp.sum(v * guess(v)) for v in (b - times(x), b))
        rounding = (16 * jnp.finfo(b.dtype).eps * jnp.sum(x * b)) ** 2 / positive_or_one(whole)
        is_solved = (left <= whole * 100 * tol + rounding) | ~b.any()
        return x * size * nan_unless(is_solved, b.dtype)

    return lax.custom_linear_solve(times, b, solve, solve, symmetric=True)


def conjugate_gradients(
    times: Linear, b: Array, tol: Any, max_steps: Any, guess: Linear = lambda v: v
) -> Array:
    """The iterate whose residual is ``tol`` of ``b``, from 0. It has no derivative.

    Unlike JAX's, it has each product in one place, which halves the code to compile.
    """
    xp = namespace(b)

    def step(state: tuple) -> tuple:
        x, residual, direction, last_size, count = state
        guessed = guess(residual)
        size = xp.sum(residual * guessed)
        direction = guessed + size / last_size * direction
        product = times(direction)
        length = size / xp.sum(direction * product)
        return x + length * direction, residual - length * product, direction, size, count + 1

    def is_unfinished(state: tuple) -> Array:
        return (xp.sum(state[1] ** 2) > tol**2 * xp.sum(b**2)) & (state[4] < max_steps)

    zeros = xp.zeros_like(b)
    return host.while_loop(is_unfinished, step, (zeros, b, zeros, xp.ones((), b.dtype), 0))[0]
