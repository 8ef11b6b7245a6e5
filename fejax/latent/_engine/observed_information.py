"""Standard errors: the roots of the diagonal of ``J·H⁻¹·Jᵀ`` (Efron and Hinkley, 1978).

``H`` is the Hessian of ``−log L`` in the model's `Chart`, and ``J`` the Jacobian of what is
reported. A probability or rate is on its boundary if Newton's step would lower its logarithm by
over ½: that step is 0 at an inner maximum, and −1 where the likelihood still rises toward 0.
"""

from functools import singledispatch
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from fejax._base import inputs, kernels, linalg
from fejax._base.numerics import is_traced, positive_or_one
from fejax._base.rows import map_batches
from fejax._base.solver import ConvergenceWarning
from fejax.latent._engine import charts, partly_known
from fejax.latent._engine.latent_model import LatentModel, ModelProblem

_MOST_COORDINATES = 4096
# Values of scratch for the rows of the Hessian that are found side by side.
_WIDEST_PASS = 2**22
# Less information than this, in a logarithm and in a whitened coordinate, is none.
_LEAST_IN_LOGARITHM, _LEAST_INFORMATION = 1e-3, 1e-6
# The logarithm of a number that underflows to 0.
_VANISHED = -800.0


class Uncertainty(NamedTuple):
    """Standard errors and boundaries, shaped like the model, and the checks on them."""

    errors: Any
    on_boundary: Any
    is_same_data: Array
    is_maximum: Array


@singledispatch
def problem_for(model: Any, data: Any, **options: Any) -> tuple[ModelProblem, Any]:
    """The problem that a model was fitted to, at ``T = 1``, and the origin taken from its data."""
    raise NotImplementedError(
        "Standard errors need a Mixture or an HMM, whose constraints are known."
    )


def measure(model: Any, log_likelihood: Array, data: Any, options: dict[str, Any]) -> Uncertainty:
    """The uncertainty of a fit. Outside ``jit`` and ``vmap``, a failed check is explained."""
    problem, origin = problem_for(model, data, **options)
    result = _measured(problem, model, origin, log_likelihood)
    if is_traced(result):
        return result
    if not result.is_same_data:
        raise ValueError(
            "data does not have the fit's log-likelihood. Pass the data that was fitted, with the "
            "same mask, covariates, labels, weights and lengths."
        )
    if not result.is_maximum:
        inputs.warn(
            "Standard errors are NaN, since the fit is no isolated maximum of the likelihood. That "
            "needs convergence at temperature 1 with no ridge, no redundant component, and, in "
            "your own family, parameters that have no constraints.",
            ConvergenceWarning,
        )
    return result


@kernels.jit
def _measured(problem: ModelProblem, model: LatentModel, origin: Any, fitted: Array) -> Uncertainty:
    dtype = problem.weights.dtype
    model = model.with_dtype(dtype).replace(family=partly_known.plain(problem.family))
    chart = model.shifted(origin, -1).chart()
    kinds, unravel = ravel_pytree(jax.tree.map(lambda kind: kind.astype(dtype), chart.kinds))
    if len(kinds) > _MOST_COORDINATES:
        raise ValueError(
            f"Standard errors of about {len(kinds):,} parameters are refused above "
            f"{_MOST_COORDINATES:,}. Bootstrap with `weights=` instead."
        )

    def loss(steps: Array) -> Array:
        return problem.total * problem.free_energy(chart.at(unravel(steps)), 1.0)

    def reported(steps: Array) -> Any:
        return chart.at(unravel(steps)).shifted(origin).reported()

    zero, identity = jnp.zeros_like(kinds), jnp.eye(len(kinds), dtype=dtype)
    (value, gradient), curve = jax.linearize(jax.value_and_grad(loss), zero)
    width = max(_WIDEST_PASS // problem.work(model), 1)
    hessian = map_batches(jax.vmap(lambda direction: curve(direction)[1]), identity, width)

    is_log, sizes = kinds == charts.LOGARITHM, hessian.diagonal()
    is_flat = jnp.abs(sizes) < jnp.where(is_log, _LEAST_IN_LOGARITHM, _LEAST_INFORMATION)
    is_free = (is_log | (kinds == charts.FREE)) & ~is_flat
    root = _inverse_root(hessian, is_free)
    is_falling = jnp.sum(root * jnp.sum(root * gradient, 1, keepdims=True), 0) > 0.5
    is_free &= ~(is_log & (is_falling | (gradient > jnp.abs(sizes) / 2)))
    root, is_bounded = _inverse_root(hessian, is_free), (kinds != charts.HELD) & ~is_free

    # The maximum must lie within one standard error.
    is_maximum = jnp.sum(jnp.sum(root * gradient, 1) ** 2) < 1
    value += problem.constant() * problem.total
    is_same = jnp.abs(value + fitted) <= 1e-4 * (jnp.abs(fitted) + problem.total)
    check = inputs.nan_unless(is_maximum & is_same & problem.is_valid, dtype)

    _, slopes = jax.linearize(reported, jnp.where(is_bounded & is_log, _VANISHED, zero))
    errors = jax.tree.map(_norm, jax.vmap(slopes)(root))
    # Irrational steps, so that no two slopes cancel.
    steps = is_bounded * jnp.sqrt(jnp.arange(len(kinds), dtype=dtype) + jnp.pi)
    pulls = jax.jvp(reported, (zero,), (steps,))[1]
    marks = jax.tree.map(lambda error, pull: (error == 0) & (pull != 0), errors, pulls)
    errors = jax.tree.map(lambda e, mark: jnp.where(mark, jnp.nan, e) * check, errors, marks)
    errors, marks = (tree.replace(family=model.family) for tree in (errors, marks))
    return Uncertainty(errors, marks, is_same, is_maximum)


def _inverse_root(hessian: Array, is_free: Array) -> Array:
    """``R`` with ``RᵀR = H⁻¹`` over the free coordinates, and 0 in the rest."""
    identity = jnp.eye(len(hessian), dtype=hessian.dtype)
    units = jnp.where(is_free, jnp.abs(positive_or_one(hessian.diagonal())) ** -0.5, 0)
    unit = jnp.where(is_free & is_free[:, None], units[:, None] * hessian * units, identity)
    return linalg.solve_lower(linalg.cholesky(unit), identity) * units


def _norm(slopes: Array) -> Array:
    largest = positive_or_one(jnp.abs(slopes).max(0))
    squares = jnp.sum((slopes / largest) ** 2, 0)
    return jnp.where(squares == 0, 0, largest * jnp.sqrt(positive_or_one(squares)))
