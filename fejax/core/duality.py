"""Fenchel duality: ``q* = ∇D*(−L/T)`` and ``J* = −T·D*(−L/T)``, for any penalty ``D``.

``D`` is a sum over states, so ``q*`` is the penalty's `weight` of each score less one threshold,
which Newton's method finds. The derivatives are ``∂J*/∂L = q*`` and ``∂J*/∂T = D(q*)``. Their rules
call the functions that they differentiate, so they hold to every order.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from fejax._base.batching import for_all
from fejax._base.derivatives import (
    by_rule_only,
    is_perturbed,
    sparse_jvp,
    value_and_slope,
    with_derivatives_of,
)
from fejax._base.numerics import positive_or_one, weigh
from fejax._base.platform import in_even_parts
from fejax._base.records import Record
from fejax._base.roots import find_root, weighted_quantile
from fejax.core.problem import GibbsProblem, Optimum, least_prior, lowest_score

# One-sided derivatives at a zero prior are read off at this weight.
_VANISHING_PRIOR = 2.0**-40
# A score at which a formula with `exp` in it has levelled off, and does not yet overflow.
_LARGE_SCORE = 64.0


def minimiser(penalty: "DerivedMethods", problem: GibbsProblem) -> tuple[Array, Array]:
    """``q* = weight(score − τ)``, and the threshold ``τ`` that makes it sum to 1."""
    return _solve(penalty, problem.score, problem.reference, problem.axis)


def minimum(penalty: "DerivedMethods", problem: GibbsProblem) -> Array:
    """``J* = E_q*[L] + T·D(q*)``."""
    return at_limits(problem, excess(penalty, problem))


def at_limits(problem: GibbsProblem, excess: Array) -> Array:
    """``J*`` from its excess: infinite if no state is left, or if ``T`` is and ``D`` is not 0."""
    grows = jnp.abs(excess) > problem.finite_temperature * jnp.finfo(excess.dtype).eps ** 2
    limit = jnp.where(jnp.isinf(problem.temperature) & grows, jnp.sign(excess) * jnp.inf, 0)
    return problem.least + excess + lax.stop_gradient(jnp.where(problem.is_empty, jnp.inf, limit))


def divergence(penalty: "DerivedMethods", q: Array, problem: GibbsProblem) -> Array:
    """``D(q)`` from the problem's prior."""
    total = penalty.total(q, problem.prior, problem.axis)
    if problem.handicap is None:
        return total
    # Raising the prior also added a cost at q = 0, which a high temperature would magnify.
    is_raised = problem.handicap > 0
    added = jnp.where(is_raised, penalty.terms(jnp.zeros((), q.dtype), problem.reference), 0)
    total += problem.sum(weigh(q, problem.handicap) - added)
    is_rounding = jnp.abs(total) < least_prior(q.dtype) ** 0.6
    is_rounding &= jnp.any(is_raised, problem.axis, keepdims=True)
    return total - lax.stop_gradient(jnp.where(is_rounding, total, 0))


@partial(jax.custom_jvp, nondiff_argnums=(3,))
def _solve(penalty: "DerivedMethods", score: Array, prior: Array, axis: int) -> tuple[Array, Array]:
    if penalty._is_closed_form:
        return penalty.solve(score, prior, axis)
    solution = lax.stop_gradient(penalty).solve(*lax.stop_gradient((score, prior)), axis)
    return by_rule_only(solution, (penalty, score, prior))


@partial(_solve.defjvp, symbolic_zeros=True)
def _solve_jvp(axis: int, primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    """Let the weights move at a fixed ``τ``, then move ``τ`` to restore their sum."""
    (penalty, score, prior), (d_penalty, d_score, d_prior) = primals, tangents
    q, tau = _solve(penalty, score, prior, axis)
    slope, total_slope = penalty._slopes_and_total(q, score - tau, prior, axis)
    change = slope * d_score if is_perturbed(d_score) else 0
    if is_perturbed((d_penalty, d_prior)):
        change += penalty._drift(q, slope, score - tau, prior, (d_penalty, d_prior))
    d_tau = jnp.sum(change, axis, keepdims=True) / total_slope
    return (q, tau), (change - slope * d_tau, d_tau)


def _divergence_and_threshold(
    penalty: "DerivedMethods", problem: GibbsProblem
) -> tuple[Array, Array]:
    q, tau = minimiser(penalty, problem)
    return divergence(penalty, q, problem), tau


@jax.custom_jvp
def excess(penalty: "DerivedMethods", problem: GibbsProblem) -> Array:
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
        spent, tau = with_derivatives_of(
            _divergence_and_threshold, tuple(accurate), penalty, problem
        )
        if is_perturbed(d_problem.temperature):
            change += spent * d_problem.temperature
        if is_perturbed((d_problem.prior, d_penalty)):
            change += _through_dual(penalty, problem, tau, d_penalty, d_problem.prior)
    return value, jnp.where(problem.is_empty, 0, change)


@in_even_parts
def _slope_in_prior(penalty: "DerivedMethods", score: Array, prior: Array) -> Array:
    return value_and_slope(partial(penalty.conjugates, score), prior)[1]


def _through_dual(
    penalty: "DerivedMethods", problem: GibbsProblem, tau: Array, d_penalty: Any, d_prior: Any
) -> Array:
    """How ``J*`` moves with the prior and the penalty: by ``D*``, which is smooth at ``p = 0``."""
    temperature = problem.finite_temperature
    shifted = problem.replace(temperature=temperature).score - tau
    prior, change = jnp.broadcast_to(problem.reference, shifted.shape), jnp.zeros_like(shifted)
    if is_perturbed(d_prior):
        change -= temperature * _slope_in_prior(penalty, shifted, prior) * d_prior
    if is_perturbed(d_penalty):
        change -= temperature * sparse_jvp(
            lambda penalty: penalty.conjugates(shifted, prior), (penalty,), (d_penalty,)
        )
    if not penalty._may_level_off:
        return problem.sum(change)

    # Where scores have left the range of floats, J* is the mean loss, and moves as the caps do.
    def energy(penalty: "DerivedMethods", prior: Array | None) -> Array:
        return problem.sum(weigh(minimiser(penalty, problem.replace(prior=prior))[0], problem.gap))

    is_beyond = (prior > 0) & (shifted > -lowest_score(tau.dtype))
    is_frozen = (temperature == 0) | jnp.any(is_beyond, problem.axis, keepdims=True)
    frozen = sparse_jvp(energy, (penalty, problem.prior), (d_penalty, d_prior))
    return jnp.where(is_frozen, frozen, problem.sum(change))


class DerivedMethods(Record):
    """What the solvers derive from a `Penalty`. The built-in ones override some, for speed."""

    divergence: ClassVar[Any]
    weight: ClassVar[Any]
    mirror: ClassVar[Any]
    conjugate: ClassVar[Any]
    support: ClassVar[Any]

    # What must be allowed for in a user's formula: a cap on the weight, and a jump in it.
    _may_level_off: ClassVar[bool] = True
    _may_leap: ClassVar[bool] = True
    # Whether `solve` has no search in it, and so can be differentiated as it is written.
    _is_closed_form: ClassVar[bool] = False

    def terms(self, q: Array, prior: Array) -> Array:
        """`divergence`, kept away from zeros, where its formula may have no value or slope."""
        inside = self.support(prior)
        prior = jnp.where(inside, prior, 1)
        zero = jnp.zeros((), q.dtype)
        if self._may_level_off:
            is_limit = jnp.isnan(lax.stop_gradient(self.divergence(zero, prior)))  # As 0·log 0.
            zero = jnp.where(is_limit, _VANISHING_PRIOR * lax.stop_gradient(prior), 0)
            # At a cap, too, the formula may have no value. Rounding can take q just past it.
            cap, known = lax.stop_gradient((self._cap(prior), q))
            below = cap * (1 - 4 * jnp.finfo(q.dtype).eps)
            inside &= (known <= cap * (1 + 1e-4)) | (cap == 1)
            q *= jnp.where(known > below, below / positive_or_one(known), 1)
        at_zero = self.divergence(zero, prior)
        terms = jnp.where(q == 0, at_zero, self.divergence(jnp.where(q == 0, prior, q), prior))
        return jnp.where(inside, terms, jnp.where(q == 0, 0, jnp.inf))

    def terms_without_prior(self, q: Array, num_states: int) -> Array:
        """The terms of ``D`` when there is no prior. They may add a constant to its sum."""
        return self.terms(q, jnp.asarray(1 / num_states, q.dtype))

    def total(self, q: Array, prior: Array | None, axis: int) -> Array:
        """``D(q)``, keeping ``axis`` with length 1."""
        if prior is None:
            return jnp.sum(self.terms_without_prior(q, q.shape[axis]), axis, keepdims=True)
        return jnp.sum(self.terms(q, prior), axis, keepdims=True)

    def _handicap(self, log_prior: Array, shortfall: Array) -> Array | None:
        """How far `mirror` rises when the prior's logarithm falls by ``shortfall``.

        None if that depends on ``q``. A prior that would underflow then counts as the least one.
        """
        return None

    def weights(self, score: Array, prior: Array) -> Array:
        """`weight`, extended to removed states and to a zero prior."""
        return self._extend(self._weight, score, prior, lambda prior: 0)

    def slopes(self, q: Array, score: Array, prior: Array) -> Array:
        """The derivative of `weights` in the score, given their value ``q``."""
        return value_and_slope(lambda score: self.weights(score, prior), score)[1]

    def _slopes_and_total(
        self, q: Array, score: Array, prior: Array, axis: int
    ) -> tuple[Array, Array]:
        """`slopes`, and their sum made safe to divide by. They are NaN if ``q`` is."""
        slopes = self.slopes(q, score, prior) + 0 * lax.stop_gradient(q)
        return slopes, positive_or_one(jnp.sum(slopes, axis, keepdims=True))

    def _drift(self, q: Array, slopes: Array, score: Array, prior: Array, tangents: tuple) -> Array:
        """How `weights` move with the tangents of the penalty and the prior, given their value."""
        return sparse_jvp(lambda self, prior: self.weights(score, prior), (self, prior), tangents)

    def conjugates(self, score: Array, prior: Array) -> Array:
        """`conjugate`, extended to removed states and to a zero prior."""
        zero = jnp.zeros((), score.dtype)
        return self._extend(self.conjugate, score, prior, lambda prior: -self.terms(zero, prior))

    def _extend(
        self,
        formula: Callable[[Array, Array], Array],
        score: Array,
        prior: Array,
        if_removed: Callable[[Array], Any],
    ) -> Array:
        inside = self.support(prior)
        vanishing = jnp.asarray(_VANISHING_PRIOR, score.dtype)
        # Outside the support nothing bounds the score, and the formula may have a pole.
        ceiling = self.mirror(jnp.asarray(1024, score.dtype), vanishing) * (1 - 2.0**-16)
        score = jnp.where(inside, score, jnp.fmin(score, lax.stop_gradient(ceiling)))
        is_removed = score < lowest_score(score.dtype)
        positive = jnp.where(inside, prior, vanishing)
        value = formula(jnp.where(is_removed, 0, score), positive)
        value = jnp.where(is_removed, if_removed(positive), value)
        return value * jnp.where(inside, 1, prior / vanishing)

    def _weight(self, score: Array, prior: Array) -> Array:
        """`weight`, for scores up to infinity."""
        if not self._may_level_off:
            return self.weight(score, prior)
        highest = jnp.asarray(-lowest_score(score.dtype), score.dtype)
        overflows = jnp.isnan(lax.stop_gradient(self.weight(highest, prior)))
        return self.weight(jnp.minimum(score, jnp.where(overflows, _LARGE_SCORE, highest)), prior)

    def _cap(self, prior: Array) -> Array:
        """The greatest weight; 1 if there is none, as when the formula has a pole."""
        cap = self._weight(jnp.asarray(jnp.inf, prior.dtype), prior)
        return jnp.where(cap >= prior, jnp.minimum(cap, 1), 1)

    def _pivoted(self, problem: GibbsProblem) -> GibbsProblem:
        """The problem with its losses measured from the last state that the caps let ``q`` fill.

        From the best state, a low temperature would leave the scores that matter no digits.
        """
        if not self._may_level_off:
            return problem
        constant, (loss, prior) = lax.stop_gradient((self, (problem.loss, problem.reference)))
        is_kept = constant.support(prior) & (loss < jnp.inf)
        caps = jnp.where(is_kept, constant._cap(prior), 0)
        room = problem.sum(caps)
        share = jnp.minimum(room, 1) * (1 - 8 * jnp.finfo(room.dtype).eps)
        pivot = weighted_quantile(jnp.where(is_kept, loss, jnp.inf), caps, share, problem.axis)
        is_empty = problem.is_empty | (room < 1 - 1e-4)
        return problem.replace(
            loss=jnp.where(is_empty, jnp.inf, problem.loss),
            least=jnp.where(is_empty | ~(problem.least > -jnp.inf), problem.least, pivot),
            is_empty=is_empty,
        )

    def solve(self, score: Array, prior: Array, axis: int) -> tuple[Array, Array]:
        """``q* = weight(score − τ)`` and the ``τ`` that makes it sum to 1. Not differentiable."""
        one = jnp.ones((), score.dtype)
        inside = self.support(prior)
        prior = jnp.where(inside, prior, 1)
        score = jnp.where(inside, score, -jnp.inf)
        lowest, tol = lowest_score(score.dtype), 16 * jnp.finfo(score.dtype).eps

        def weights_at(tau: Array) -> tuple[Array, Array]:
            return self._weight_and_slope(score - tau, prior)

        def newton(tau: Array) -> tuple[Array, Array]:
            mass, slope = self.sums(weights_at(tau), axis)
            # In the mirror's coordinates the equation is linear when all weights are equal.
            excess, stretch = value_and_slope(lambda mass: self.mirror(mass, one), mass)
            move = excess / (stretch * slope)
            return mass - 1, jnp.where(jnp.isnan(excess / stretch), (mass - 1) / slope, move)

        lower, upper = self.bracket(score, prior, axis)
        start = jnp.where(lower > lowest, lower, jnp.clip(0, lower, upper))
        root = find_root(newton, start, lower, upper, tol)
        q = weights_at(root.value)[0]
        (mass,) = self.sums((q,), axis)
        if not self._may_leap:
            # Without a branch on the mass, this is one pass over the states.
            return q / (mass + jnp.finfo(mass.dtype).tiny), root.value
        is_steep = (jnp.abs(mass - 1) > 2 * tol) & (root.upper > root.lower)

        def between_floats() -> Array:
            """A weight may leap between neighbouring values of ``τ``: it takes what is left."""
            low, high = (weights_at(end)[0] for end in (root.upper, root.lower))
            least, most = self.sums((low, high), axis)
            share = jnp.clip((1 - least) / positive_or_one(most - least), 0, 1)
            filled = jnp.where(is_steep, low + share * (high - low), q)
            return filled / positive_or_one(
                jnp.where(is_steep, least + share * (most - least), mass)
            )

        q = lax.cond(for_all(~is_steep), lambda: q / positive_or_one(mass), between_floats)
        return q, root.value

    def _weight_and_slope(self, score: Array, prior: Array) -> tuple[Array, Array]:
        """What the search for ``τ`` evaluates. An overflow or a pole counts as too much weight."""
        is_removed = score < lowest_score(score.dtype)
        q, slope = value_and_slope(
            lambda x: self._weight(x, prior), jnp.where(is_removed, 0, score)
        )
        q = jnp.where(q < 2, q, 2) + 0 * jnp.sign(score)
        return jnp.where(is_removed, 0, q), jnp.where(is_removed, 0, slope)

    def bracket(self, score: Array, prior: Array, axis: int) -> tuple[Array, Array]:
        """Bounds on ``τ``: no weight exceeds 1, and at a score of 0 a weight is its prior's."""
        lowest = lowest_score(score.dtype)
        ceiling = self.mirror(jnp.ones_like(prior), prior)
        if self._may_level_off:
            ceiling = jnp.where((self._cap(prior) < 1) | jnp.isnan(ceiling), jnp.inf, ceiling)
        score = jnp.minimum(score, -lowest)
        lower, upper = (jnp.max(x, axis, keepdims=True) for x in (score - ceiling, score))
        return jnp.maximum(lower, lowest), jnp.maximum(upper, lowest)

    def sums(self, terms: tuple[Array, ...], axis: int) -> list[Array]:
        """The sum of each term over the states."""
        return [jnp.sum(term, axis, keepdims=True) for term in terms]

    def optimum(self, problem: GibbsProblem) -> Optimum:
        """The minimum of the free energy. Not differentiable."""

        def evaluate(q: Array) -> tuple[Array, Array]:
            spent = divergence(self, q, problem)
            energy = problem.sum(weigh(q, problem.gap))
            return energy + weigh(problem.finite_temperature, spent), spent

        q, threshold = self.solve(problem.score, problem.reference, problem.axis)
        value, spent = evaluate(q)
        # When T is huge it magnifies the rounding in q*, and the prior is the better answer.
        prior = problem.reference
        prior = prior if problem.handicap is None else jnp.where(problem.handicap > 0, 0, prior)
        at_prior, least_spent = evaluate(jnp.broadcast_to(prior, q.shape))
        spent = jnp.where(at_prior < value, least_spent, spent)
        return Optimum(jnp.minimum(value, at_prior), spent, threshold)
