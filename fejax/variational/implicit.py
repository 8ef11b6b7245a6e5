"""Derivatives of a minimiser in the problem's parameters."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from jax import Array, lax
from jax.scipy.sparse.linalg import cg

from fejax._base.derivatives import with_derivatives_of
from fejax._base.inputs import PyTree


def as_minimiser(
    objective: Callable[[PyTree, Any], Array],
    precondition: Callable[[PyTree, PyTree], PyTree],
    solution: PyTree,
    problem: Any,
) -> PyTree:
    """``solution``, differentiated as the minimiser of ``objective(·, problem)``.

    Newton's step from a minimiser has the derivative that the implicit function theorem gives.
    Nothing here is compiled unless a derivative is asked for.
    """

    def newton(problem: Any, solution: PyTree) -> PyTree:
        solution, fixed = lax.stop_gradient((solution, problem))
        _, times_hessian = jax.linearize(lambda x: jax.grad(objective)(x, fixed), solution)
        gradient = jax.grad(objective)(solution, problem)
        # Only its tangent matters; a value of zero ends the primal solve at once.
        change = optax.tree.sub(gradient, lax.stop_gradient(gradient))
        move, _ = cg(times_hessian, change, M=lambda v: precondition(solution, v), tol=1e-4)
        return optax.tree.sub(solution, move)

    return with_derivatives_of(newton, solution, problem, lax.stop_gradient(solution))
