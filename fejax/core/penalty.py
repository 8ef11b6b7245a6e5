"""The base of all penalties: two elementwise formulas, from which the rest is derived."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from fejax._base.derivatives import value_and_slope
from fejax._base.numerics import positive_or_one, weigh
from fejax._base.records import Record
from fejax._base.roots import find_root
from fejax.core.problem import Optimum, Problem, lowest_score

# One-sided derivatives at a zero prior are read off at this weight.
_VANISHING_PRIOR = 2.0**-40


class Penalty(Record):
    """A convex penalty ``D(q) = Σ d(q_i, p_i)`` that is 0, and flat, at the prior ``p``.

    Subclass it and write `divergence` and `weight`. Annotated attributes become the
    constructor's arguments, and may be traced and differentiated. Without a prior, ``p`` is
    uniform. A state whose prior is zero is removed, unless `support` says otherwise.

    Example:
        >>> import fejax
        >>> class Hellinger(fejax.Penalty):
        ...     def divergence(self, q, prior):
        ...         return 2 * (q**0.5 - prior**0.5) ** 2
        ...     def weight(self, score, prior):
        ...         return prior / (1 - score / 2) ** 2
        >>> print(fejax.gibbs([0.0, 1.0], penalty=Hellinger()))
        [0.719 0.281]
    """

    def divergence(self, q: Array, prior: Array) -> Array:
        """``d(q, p)``, elementwise."""
        raise NotImplementedError(f"{type(self).__name__} must define divergence(q, prior).")

    def weight(self, score: Array, prior: Array) -> Array:
        """The ``q ≥ 0`` that maximises ``score·q − d(q, p)``, elementwise."""
        raise NotImplementedError(f"{type(self).__name__} must define weight(score, prior).")

    def mirror(self, q: Array, prior: Array) -> Array:
        """``∂d/∂q``, elementwise: the inverse of `weight`."""
        return value_and_slope(lambda q: self.divergence(q, prior), q)[1]

    def conjugate(self, score: Array, prior: Array) -> Array:
        """The maximum that `weight` attains, elementwise."""
        q = self.weight(score, prior)
        return score * q - self.terms(q, prior)

    def support(self, prior: Array) -> Array:
        """Where ``q`` may be positive."""
        return prior > 0

    def is_valid(self) -> Any:
        """Whether the penalty's own parameters are allowed."""
        return True

    def terms(self, q: Array, prior: Array) -> Array:
        """`divergence`, kept away from zeros, where its formula may have no value or slope."""
        inside = self.support(prior)
        prior = jnp.where(inside, prior, 1)
        at_zero = self.divergence(jnp.zeros((), q.dtype), prior)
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

    def weights(self, score: Array, prior: Array) -> Array:
        """`weight`, extended to removed states and to a zero prior."""
        return self._extend(self.weight, score, prior, lambda prior: 0)

    def slopes(self, q: Array, score: Array, prior: Array) -> Array:
        """The derivative of `weights` in the score, given their value ``q``."""
        return value_and_slope(lambda score: self.weights(score, prior), score)[1]

    def conjugates(self, score: Array, prior: Array) -> Array:
        """`conjugate`, extended likewise."""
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

    def solve(self, score: Array, prior: Array, axis: int) -> tuple[Array, Array]:
        """``q* = weight(score − τ)`` and the ``τ`` that makes it sum to 1. Not differentiable."""
        one = jnp.ones((), score.dtype)
        inside = self.support(prior)
        prior = jnp.where(inside, prior, 1)
        score = jnp.where(inside, score, -jnp.inf)
        lowest = lowest_score(score.dtype)

        def weights_at(tau: Array) -> Array:
            return self.weight(jnp.maximum(score - tau, lowest), prior)

        def newton(tau: Array) -> tuple[Array, Array]:
            mass, slope = self.sums(value_and_slope(weights_at, tau), axis)
            # In the mirror's coordinates the equation is linear when all weights are equal.
            excess, stretch = value_and_slope(lambda mass: self.mirror(mass, one), mass)
            return mass - 1, excess / (stretch * slope)

        lower, upper = self.bracket(score, prior, axis)
        tau = find_root(newton, lower, lower, upper, 16 * jnp.finfo(score.dtype).eps).value
        q = jnp.where(score < lowest, 0, weights_at(tau))
        return q / positive_or_one(self.sums((q,), axis)[0]), tau

    def bracket(self, score: Array, prior: Array, axis: int) -> tuple[Array, Array]:
        """Bounds on ``τ``: it makes the largest weight at most 1, and at least ``1/n``."""

        def threshold_for_largest(weight: float) -> Array:
            shift = self.mirror(jnp.full_like(prior, weight), prior)
            if prior.ndim == 0:  # The best score is 0.
                return jnp.full_like(lax.slice_in_dim(score, 0, 1, axis=axis), -shift)
            threshold = jnp.max(score - shift, axis, keepdims=True)
            return jnp.maximum(threshold, lowest_score(score.dtype))

        return threshold_for_largest(1), threshold_for_largest(1 / score.shape[axis])

    def sums(self, terms: tuple[Array, ...], axis: int) -> list[Array]:
        """Sums of weights and their slopes, in the way that suits the formula for `weight`."""
        return [jnp.sum(term, axis, keepdims=True) for term in terms]

    def optimum(self, problem: Problem) -> Optimum:
        """The minimum of the free energy. Not differentiable."""

        def evaluate(q: Array) -> tuple[Array, Array]:
            divergence = self.total(q, problem.prior, problem.axis)
            energy = problem.sum(weigh(q, problem.gap))
            return energy + weigh(problem.finite_temperature, divergence), divergence

        q, threshold = self.solve(problem.score, problem.reference, problem.axis)
        value, divergence = evaluate(q)
        # When T is huge it magnifies the rounding in q*, and the prior is the better answer.
        at_prior, least_divergence = evaluate(
            jnp.broadcast_to(problem.reference, problem.gap.shape)
        )
        divergence = jnp.where(at_prior < value, least_divergence, divergence)
        return Optimum(jnp.minimum(value, at_prior), divergence, threshold)
