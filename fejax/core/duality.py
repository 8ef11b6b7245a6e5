"""The minimiser and the minimum of a `Problem`, with their exact derivatives.

The rules call the functions that they differentiate, so they hold to every order.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from fejax._base.derivatives import (
    by_rule_only,
    is_perturbed,
    sparse_jvp,
    value_and_slope,
    with_derivatives_of,
)
from fejax._base.numerics import weigh
from fejax.core.penalties import KL
from fejax.core.penalty import Penalty
from fejax.core.problem import Problem, lowest_score


def minimiser(penalty: Penalty, problem: Problem) -> tuple[Array, Array]:
    """``q*`` and its threshold ``τ``."""
    return _solve(penalty, problem.score, problem.reference, problem.axis)


@partial(jax.custom_jvp, nondiff_argnums=(3,))
def _solve(penalty: Penalty, score: Array, prior: Array, axis: int) -> tuple[Array, Array]:
    if isinstance(penalty, KL):
        return penalty.solve(score, prior, axis)
    solution = lax.stop_gradient(penalty).solve(*lax.stop_gradient((score, prior)), axis)
    return by_rule_only(solution, (penalty, score, prior))


@partial(_solve.defjvp, symbolic_zeros=True)
def _solve_jvp(axis: int, primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    """Let the weights move at a fixed ``τ``, then move ``τ`` to restore their sum."""
    (penalty, score, prior), (d_penalty, d_score, d_prior) = primals, tangents
    q, tau = _solve(penalty, score, prior, axis)
    slope, total_slope = penalty.slopes_and_total(q, score - tau, prior, axis)
    change = slope * d_score if is_perturbed(d_score) else 0
    if is_perturbed((d_penalty, d_prior)):
        change += penalty.drift(q, slope, score - tau, prior, (d_penalty, d_prior))
    d_tau = jnp.sum(change, axis, keepdims=True) / total_slope
    return (q, tau), (change - slope * d_tau, d_tau)


def _divergence_and_threshold(penalty: Penalty, problem: Problem) -> tuple[Array, Array]:
    q, tau = minimiser(penalty, problem)
    return penalty.of(q, problem), tau


@jax.custom_jvp
def excess(penalty: Penalty, problem: Problem) -> Array:
    """``J*`` less the least loss, at the finite temperature."""
    value = lax.stop_gradient(penalty).optimum(lax.stop_gradient(problem)).excess
    return by_rule_only(value, (penalty, problem))


@partial(excess.defjvp, symbolic_zeros=True)
def _excess_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The envelope theorem: ``∂J*/∂L = q*``, ``∂J*/∂T = D(q*)``, and ``q*`` may be held fixed."""
    (penalty, problem), (d_penalty, d_problem) = primals, tangents
    value, temperature = excess(penalty, problem), problem.finite_temperature
    q, _ = minimiser(penalty, problem)
    change = jnp.zeros_like(value)
    if is_perturbed(d_problem.loss):
        change += problem.sum(q * d_problem.loss)
    if is_perturbed(d_problem.handicap):
        change += temperature * problem.sum(q * d_problem.handicap)
    if is_perturbed(d_penalty) and not penalty._may_level_off:
        change += temperature * sparse_jvp(
            lambda penalty: penalty.total(q, problem.prior, problem.axis), (penalty,), (d_penalty,)
        )
        d_penalty = None
    if is_perturbed((d_problem.temperature, d_problem.prior, d_penalty)):
        _, *accurate = lax.stop_gradient(penalty).optimum(lax.stop_gradient(problem))
        divergence, tau = with_derivatives_of(
            _divergence_and_threshold, tuple(accurate), penalty, problem
        )
        if is_perturbed(d_problem.temperature):
            change += divergence * d_problem.temperature
        if is_perturbed((d_problem.prior, d_penalty)):
            change += _through_dual(penalty, problem, tau, d_penalty, d_problem.prior)
    return value, jnp.where(problem.is_empty, 0, change)


def _through_dual(
    penalty: Penalty, problem: Problem, tau: Array, d_penalty: Any, d_prior: Any
) -> Array:
    """The change of ``J*``. Unlike ``D``, the dual is smooth at a zero prior, and sees any cap."""
    temperature = problem.finite_temperature
    shifted = problem.replace(temperature=temperature).score - tau
    prior, change = jnp.broadcast_to(problem.reference, shifted.shape), jnp.zeros_like(shifted)
    if is_perturbed(d_prior):
        _, slope = value_and_slope(partial(penalty.conjugates, shifted), prior)
        change -= temperature * slope * d_prior
    if is_perturbed(d_penalty):
        change -= temperature * sparse_jvp(
            lambda penalty: penalty.conjugates(shifted, prior), (penalty,), (d_penalty,)
        )
    if not penalty._may_level_off:
        return problem.sum(change)

    # Where scores have left the range of floats, J* is the mean loss, and moves as the caps do.
    def energy(penalty: Penalty, prior: Array | None) -> Array:
        return problem.sum(weigh(minimiser(penalty, problem.replace(prior=prior))[0], problem.gap))

    is_beyond = (prior > 0) & (shifted > -lowest_score(tau.dtype))
    is_frozen = (temperature == 0) | jnp.any(is_beyond, problem.axis, keepdims=True)
    frozen = sparse_jvp(energy, (penalty, problem.prior), (d_penalty, d_prior))
    return jnp.where(is_frozen, frozen, problem.sum(change))


def minimum(penalty: Penalty, problem: Problem) -> Array:
    """``J*``."""
    return at_limits(problem, excess(penalty, problem))


def at_limits(problem: Problem, excess: Array) -> Array:
    """``J*`` from its excess: infinite if no state is left, or if ``T`` is and ``D`` is not 0."""
    grows = jnp.abs(excess) > problem.finite_temperature * jnp.finfo(excess.dtype).eps ** 2
    limit = jnp.where(jnp.isinf(problem.temperature) & grows, jnp.sign(excess) * jnp.inf, 0)
    return problem.least + excess + lax.stop_gradient(jnp.where(problem.is_empty, jnp.inf, limit))
