"""The penalties ``D`` of ``J(q) = E_q[L] + T·D(q)``: what a penalty must define, and five of them.

Their minimisers are the softmax, the sparsemax (Martins and Astudillo 2016), the entmax (Peters,
Niculae and Martins 2019), linear calibration, and the tail of Rockafellar and Uryasev (2000).
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from fejax._base.batching import for_all
from fejax._base.blocks import fused_sums
from fejax._base.derivatives import (
    clip_rounding,
    is_perturbed,
    sparse_jvp,
    value_and_slope,
    with_derivatives_of,
)
from fejax._base.numerics import expm1_over, log1p_over, log_ratio, positive_or_one, xlogx
from fejax._base.platform import flushed, in_even_parts
from fejax.core import partition
from fejax.core.duality import DerivedMethods
from fejax.core.problem import GibbsProblem, Optimum, lowest_score

# Above this order, the power of a weight as large as 1e-4 underflows in float32.
_HIGHEST_ALPHA = 10


class Penalty(DerivedMethods):
    """A convex penalty ``D(q) = Σ d(q_i, p_i)`` that is 0, and flat, at the prior ``p``.

    Subclass it and write `divergence` and `weight`. Annotated attributes become the
    constructor's arguments, and may be traced and differentiated. Without a prior, ``p`` is
    uniform. A state whose prior is zero is removed, unless `support` says otherwise. `weight`
    may level off, which puts a cap or a floor on ``q``. The other four methods are optional.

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
        """``∂d/∂q``, elementwise: the inverse of `weight`. By default it is differentiated."""
        return value_and_slope(lambda q: self.divergence(q, prior), q)[1]

    def conjugate(self, score: Array, prior: Array) -> Array:
        """The maximum that `weight` attains, elementwise."""
        q = self._weight(score, prior)
        return jnp.minimum(score, -lowest_score(score.dtype)) * q - self.terms(q, prior)

    def support(self, prior: Array) -> Array:
        """Where ``q`` may be positive."""
        return prior > 0

    def is_valid(self) -> Any:
        """Whether the penalty's own parameters are allowed."""
        return True


class _Uncapped(Penalty):
    """A penalty whose weights are known to reach 1."""

    _may_level_off: ClassVar[bool] = False

    def bracket(self, score: Array, prior: Array, axis: int) -> tuple[Array, Array]:
        if prior.ndim:
            return super().bracket(score, prior, axis)
        # Without a prior, the best score is 0.
        zero = jnp.zeros_like(lax.slice_in_dim(score, 0, 1, axis=axis))
        return zero - self.mirror(jnp.ones_like(prior), prior), zero


class KL(_Uncapped):
    """``KL(q‖p)``, or minus the entropy without a prior: ``q* ∝ p·exp(−L/T)``, the softmax."""

    _is_closed_form: ClassVar[bool] = True

    def divergence(self, q: Array, prior: Array) -> Array:
        return in_even_parts(_kl_terms)(*jnp.broadcast_arrays(q, prior))

    terms = divergence

    def terms_without_prior(self, q: Array, num_states: int) -> Array:
        return xlogx(q)

    def weight(self, score: Array, prior: Array) -> Array:
        return prior * jnp.exp(score)

    def mirror(self, q: Array, prior: Array) -> Array:
        return log_ratio(q, prior)

    def conjugate(self, score: Array, prior: Array) -> Array:
        return prior * jnp.expm1(score)

    def _handicap(self, log_prior: Array, shortfall: Array) -> Array:
        return shortfall

    def slopes(self, q: Array, score: Array, prior: Array) -> Array:
        return q

    def _slopes_and_total(
        self, q: Array, score: Array, prior: Array, axis: int
    ) -> tuple[Array, Array]:
        return q, jnp.ones((), q.dtype)

    def solve(self, score: Array, prior: Array, axis: int) -> tuple[Array, Array]:
        is_uniform = prior.ndim == 0
        weights = partition.boltzmann(score, None if is_uniform else prior)
        total = jnp.sum(weights, axis, keepdims=True)
        total = total + jnp.finfo(total.dtype).tiny if is_uniform else positive_or_one(total)
        return flushed(weights / total), jnp.log(total) + (jnp.log(prior) if is_uniform else 0)

    def optimum(self, problem: GibbsProblem) -> Optimum:
        return partition.optimum(problem)


@jax.custom_jvp
def _kl_terms(q: Array, p: Array) -> Array:
    """``q log(q/p) − q + p``, which unlike ``q log(q/p)`` has no sign to cancel."""
    direct = q * log_ratio(jnp.where(q == 0, 1, q), jnp.where(q == 0, 1, p)) - (q - p)
    # With s = (q − p)/(q + p), log(q/p) = 2 atanh(s), whose first term cancels exactly.
    s = (q - p) / positive_or_one(q + p)
    tail = s**3 * (1 / 3 + s**2 * (1 / 5 + s**2 * (1 / 7 + s**2 / 9)))
    is_close = jnp.abs(s) < float(jnp.finfo(s.dtype).eps) ** (1 / 9)
    return jnp.where(is_close, (q - p) * s + 2 * q * tail, direct)


_kl_terms.defjvps(
    lambda dq, _, q, p: dq * _log_ratio_or_zero(q, p),
    lambda dp, _, q, p: dp * jnp.where(p == 0, 1, (p - q) / positive_or_one(p)),
)


def _log_ratio_or_zero(q: Array, p: Array) -> Array:
    either_is_zero = (q == 0) | (p == 0)
    return log_ratio(jnp.where(either_is_zero, 1, q), jnp.where(either_is_zero, 1, p))


class _Polynomial(_Uncapped):
    """A penalty whose weight is continuous, and has no ``exp`` or ``log``."""

    _may_leap: ClassVar[bool] = False

    def _weight_and_slope(self, score: Array, prior: Array) -> tuple[Array, Array]:
        return value_and_slope(lambda score: self.weight(score, prior), score)

    def sums(self, terms: tuple[Array, ...], axis: int) -> list[Array]:
        # Such weights are cheaper to compute inside the sum than to store.
        return fused_sums(terms, axis)


class Euclidean(_Polynomial):
    """``½‖q − p‖²``, or ``½‖q‖²`` without a prior: ``q* = (p − L/T − τ)₊``, the sparsemax."""

    def divergence(self, q: Array, prior: Array) -> Array:
        return (q - prior) ** 2 / 2

    terms = divergence

    def terms_without_prior(self, q: Array, num_states: int) -> Array:
        return q**2 / 2

    def weight(self, score: Array, prior: Array) -> Array:
        return jax.nn.relu(prior + score)

    def mirror(self, q: Array, prior: Array) -> Array:
        return q - prior

    def slopes(self, q: Array, score: Array, prior: Array) -> Array:
        return (q > 0).astype(q.dtype)

    def conjugate(self, score: Array, prior: Array) -> Array:
        change = jnp.maximum(score, -prior)
        return change * (prior + change / 2)

    def support(self, prior: Array) -> Array:
        return jnp.ones_like(prior, bool)


class ChiSquare(_Polynomial):
    """``½ Σ (q − p)²/p``, with ``p`` uniform without a prior: ``q* = p·(1 − L/T − τ)₊``."""

    def divergence(self, q: Array, prior: Array) -> Array:
        return (q - prior) * self.mirror(q, prior) / 2

    def terms(self, q: Array, prior: Array) -> Array:
        outside = jnp.where(q == 0, prior / 2, jnp.inf)
        return jnp.where(prior == 0, outside, self.divergence(q, positive_or_one(prior)))

    def weight(self, score: Array, prior: Array) -> Array:
        return prior * jax.nn.relu(1 + score)

    def mirror(self, q: Array, prior: Array) -> Array:
        return (q - prior) / prior

    def conjugate(self, score: Array, prior: Array) -> Array:
        change = jnp.maximum(score, -1)
        return prior * change * (1 + change / 2)


class _ThreeHalves(_Polynomial):
    """As much of ``Tsallis(1.5)`` as the search for ``τ`` needs, without logarithms."""

    def _weight_and_slope(self, score: Array, prior: Array) -> tuple[Array, Array]:
        root = jnp.maximum(jnp.sqrt(prior) + score / 2, 0)
        return root**2, root

    def mirror(self, q: Array, prior: Array) -> Array:
        return 2 * (jnp.sqrt(q) - jnp.sqrt(prior))

    support = Euclidean.support


class Tsallis(_Uncapped):
    """The Bregman divergence of ``Σ (q^α − q) / (α(α − 1))``, or that sum without a prior.

    ``q* = [p^(α−1) − (α − 1)(L/T + τ)]₊^(1/(α−1))``, the entmax. It is `KL` at ``α = 1`` and
    `Euclidean` at 2. Above 1 it gives exact zeros; below 1, heavy tails.

    Attributes:
        alpha: Above 0 and at most 10. It may be traced and differentiated, at 1 too. Like a
            temperature it broadcasts against the batch: for losses of shape
            ``(batch, heads, queries, keys)``, one for each head has the shape ``(heads, 1)``.
    """

    alpha: Any = 1.5

    def is_valid(self) -> Any:
        return (self.alpha > 0) & (self.alpha <= _HIGHEST_ALPHA)

    def support(self, prior: Array) -> Array:
        return (prior > 0) | (self.alpha > 1)

    def divergence(self, q: Array, prior: Array) -> Array:
        mirror = self.mirror(q, prior)
        is_steep = jnp.isinf(mirror)
        value = q * jnp.where(is_steep, 0, mirror) - (q - prior) * self._power(prior)
        return jnp.where(is_steep & (q > 0), jnp.inf, clip_rounding(value / self.alpha))

    terms = divergence

    def terms_without_prior(self, q: Array, num_states: int) -> Array:
        mirror = self.mirror(q, jnp.ones((), q.dtype))
        return q * jnp.where(jnp.isinf(mirror), 0, mirror) / self.alpha

    def weight(self, score: Array, prior: Array) -> Array:
        order = self.alpha - 1
        base = self._power(prior) + order * score
        # Near 1 the base has lost the digits that a large exponent needs: keep its excess apart.
        excess = self.mirror(prior, jnp.ones((), prior.dtype)) + score
        is_near = jnp.abs(base - 1) < 0.5
        excess = jnp.where(is_near, excess, 0)
        far = jnp.log(jnp.where(is_near | (base <= 0), 1, base)) / positive_or_one(order)
        log_weight = jnp.where(is_near, excess * log1p_over(order * excess), far)
        return jnp.where(base <= 0, jnp.where(order > 0, 0, jnp.inf), jnp.exp(log_weight))

    @in_even_parts
    def mirror(self, q: Array, prior: Array) -> Array:
        # (q^(α−1) − p^(α−1)) / (α − 1), with the larger power factored out.
        order = self.alpha - 1
        log = _log_ratio_or_zero(q, prior)
        q_power, prior_power = self._power(q), self._power(prior)
        q_is_larger = order * log > 0
        shrinkage = expm1_over(jnp.where(q_is_larger, -order, order) * log)
        inside = jnp.where(q_is_larger, q_power, prior_power) * log * shrinkage
        steep = jnp.where(q > prior, jnp.inf, -jnp.inf)
        edge = jnp.where(order > 0, (q_power - prior_power) / positive_or_one(order), steep)
        return jnp.where((q == 0) | (prior == 0), edge, inside)

    def _handicap(self, log_prior: Array, shortfall: Array) -> Array:
        order = self.alpha - 1
        growth = expm1_over(jnp.minimum(-order * shortfall, 40))
        return jnp.exp(order * log_prior) * shortfall * growth

    def solve(self, score: Array, prior: Array, axis: int) -> tuple[Array, Array]:
        return self._by_order(
            lambda: Penalty.solve(self, score, prior, axis),
            lambda: _ThreeHalves().solve(score, prior, axis),
            lambda: Euclidean().solve(score, prior, axis),
        )

    def _weight_and_slope(self, score: Array, prior: Array) -> tuple[Array, Array]:
        # `weight` with one logarithm, by Kahan's trick for log1p, which has no derivative in α.
        order = self.alpha - 1
        base = self._power(prior) + order * score
        excess = self.mirror(prior, jnp.ones((), prior.dtype)) + score
        is_near = jnp.abs(base - 1) < 0.5
        base = jnp.where(is_near, 1 + order * excess, jnp.maximum(base, 0))
        factor = jnp.where(is_near, excess, 1) / jnp.where(is_near, base - 1, order)
        log = jnp.where((base == 1) | (order == 0), excess, jnp.log(base) * factor)
        q = jnp.where(score < lowest_score(score.dtype), 0, jnp.minimum(jnp.exp(log), 2))
        return q, jnp.where(q == 0, 0, q / base)

    def slopes(self, q: Array, score: Array, prior: Array) -> Array:
        # From the weight, which has more digits than the score has near the threshold.
        steepest = 1.5 * math.log(-lowest_score(q.dtype))
        log = jnp.minimum((2 - self.alpha) * jnp.log(positive_or_one(q)), steepest)
        return jnp.where(q == 0, 0, jnp.exp(log))

    def _slopes_and_total(
        self, q: Array, score: Array, prior: Array, axis: int
    ) -> tuple[Array, Array]:
        def tamed(self: Tsallis, q: Array) -> Array:
            # Above α = 2 one slope can dwarf the rest, so that its state's change cancels to
            # rounding. That change is minus the sum of the others', which a cap leaves as it is.
            slopes = self.slopes(q, q, q)
            is_steep = (self.alpha > 2) & (slopes > 0.9 * jnp.sum(slopes, axis, keepdims=True))
            rest = jnp.sum(jnp.where(is_steep, 0, slopes), axis, keepdims=True)
            limit = rest * jnp.finfo(q.dtype).eps ** -0.5
            return jnp.where(is_steep & (rest > 0) & (slopes > limit), limit, slopes)

        constant, known = lax.stop_gradient((self, q))
        value = constant._by_order(
            lambda: tamed(constant, known), lambda: jnp.sqrt(known), lambda: jnp.sign(known)
        )
        slopes = with_derivatives_of(tamed, value, self, q)
        return slopes, positive_or_one(jnp.sum(slopes, axis, keepdims=True))

    def _drift(self, q: Array, slopes: Array, score: Array, prior: Array, tangents: tuple) -> Array:
        # A weight above 0 moves so that its `mirror` stays at the score.
        inside = jnp.where(q == 0, 1, q)
        shift = sparse_jvp(lambda self, prior: self.mirror(inside, prior), (self, prior), tangents)
        change = -slopes * shift
        if not is_perturbed(tangents[1]):
            return change
        outside = jnp.where(self.support(prior), -jnp.inf, score)
        return change + Penalty._drift(self, q, slopes, outside, prior, tangents)

    def _by_order(self, *branches: Callable[[], Any]) -> Any:
        """The first branch; or the second if α is 1.5, or the third if it is 2, throughout."""
        alpha = lax.stop_gradient(self.alpha)
        return lax.switch(for_all(alpha == 1.5) + 2 * for_all(alpha == 2), branches)

    def _power(self, x: Array) -> Array:
        """``x^(α−1)``, and 0 at 0, where it has a finite slope that is not 0 only for α = 2."""
        at_zero = jnp.where(self.alpha == 2, x, 0)
        return jnp.where(x == 0, at_zero, positive_or_one(x) ** (self.alpha - 1))


class CVaR(Penalty):
    """No cost where ``q ≤ p / level``, and an infinite one elsewhere. ``T`` plays no part.

    ``q*`` fills the best states in turn, so ``J*`` is the mean of the lowest ``level`` of the
    losses, and `worst_case` gives that of the highest: the conditional value at risk.

    Attributes:
        level: The share of the prior to average over: above 0 and at most 1. It may be traced and
            differentiated, and broadcasts against the batch.

    Example:
        >>> import fejax
        >>> float(fejax.worst_case([1.0, 2.0, 3.0, 6.0], 0.0, penalty=CVaR(0.5)).value)
        4.5
    """

    level: Any

    def is_valid(self) -> Any:
        return (self.level > 0) & (self.level <= 1)

    def divergence(self, q: Array, prior: Array) -> Array:
        return 0 * q * prior  # Past the cap on `weight`, every penalty is infinite.

    def weight(self, score: Array, prior: Array) -> Array:
        return jnp.where(score > 0, prior / self.level, 0)

    def _pivoted(self, problem: GibbsProblem) -> GibbsProblem:
        # At T = 0 every score keeps its sign. A temperature that is not valid stays so.
        cold = jnp.minimum(lax.stop_gradient(problem.temperature), 0)
        return super()._pivoted(problem).replace(temperature=cold)

    def solve(self, score: Array, prior: Array, axis: int) -> tuple[Array, Array]:
        # The states that tie at the pivot, whose score is 0, share what the better ones leave.
        full, tied = self.weight(score, prior), jnp.where(score == 0, prior, 0 * jnp.sign(score))
        taken, room = (jnp.sum(x, axis, keepdims=True) for x in (full, tied))
        share = jnp.clip((1 - taken) / positive_or_one(room), 0, 1 / self.level)
        return full + tied * share, 0 * share

    def slopes(self, q: Array, score: Array, prior: Array) -> Array:
        return jnp.where(score == 0, prior, 0)

    def _drift(self, q: Array, slopes: Array, score: Array, prior: Array, tangents: tuple) -> Array:
        share = jnp.where(score == 0, q / positive_or_one(prior), 0)
        return sparse_jvp(
            lambda self, prior: self.weight(score, prior) + share * prior, (self, prior), tangents
        )
