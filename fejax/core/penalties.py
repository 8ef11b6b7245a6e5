"""The built-in penalties."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fejax._base.blocks import fused_sums, in_even_parts
from fejax._base.derivatives import clip_rounding
from fejax._base.numerics import expm1_over, log1p_over, log_ratio, positive_or_one, xlogx
from fejax.core import partition
from fejax.core.penalty import Penalty
from fejax.core.problem import Optimum, Problem


class KL(Penalty):
    """``KL(q‖p)``, or minus the entropy without a prior: ``q* ∝ p·exp(−L/T)``, the softmax."""

    def divergence(self, q: Array, prior: Array) -> Array:
        return in_even_parts(_kl_terms)(*jnp.broadcast_arrays(q, prior))

    terms = divergence

    def terms_without_prior(self, q: Array, num_states: int) -> Array:
        return in_even_parts(xlogx)(q)

    def weight(self, score: Array, prior: Array) -> Array:
        return prior * jnp.exp(score)

    def mirror(self, q: Array, prior: Array) -> Array:
        return log_ratio(q, prior)

    def conjugate(self, score: Array, prior: Array) -> Array:
        return prior * jnp.expm1(score)

    def slopes(self, q: Array, score: Array, prior: Array) -> Array:
        return q

    def solve(self, score: Array, prior: Array, axis: int) -> tuple[Array, Array]:
        is_uniform = prior.ndim == 0
        weights = partition.boltzmann(score, None if is_uniform else prior)
        total = jnp.sum(weights, axis, keepdims=True)
        total = total + jnp.finfo(total.dtype).tiny if is_uniform else positive_or_one(total)
        return weights / total, jnp.log(total) + (jnp.log(prior) if is_uniform else 0)

    def optimum(self, problem: Problem) -> Optimum:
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


@in_even_parts
def _log_ratio_or_zero(q: Array, p: Array) -> Array:
    either_is_zero = (q == 0) | (p == 0)
    return log_ratio(jnp.where(either_is_zero, 1, q), jnp.where(either_is_zero, 1, p))


class _PiecewiseLinear(Penalty):
    def sums(self, terms: tuple[Array, ...], axis: int) -> list[Array]:
        # Without `exp` or `log`, which a fused sum cannot vectorise, memory is the limit.
        return fused_sums(terms, axis)


class Euclidean(_PiecewiseLinear):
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

    def conjugate(self, score: Array, prior: Array) -> Array:
        change = jnp.maximum(score, -prior)
        return change * (prior + change / 2)

    def support(self, prior: Array) -> Array:
        return jnp.ones_like(prior, bool)


class ChiSquare(_PiecewiseLinear):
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


class Tsallis(Penalty):
    """The Bregman divergence of ``Σ (q^α − q) / (α(α − 1))``, or that sum without a prior.

    ``q* = [p^(α−1) − (α − 1)(L/T + τ)]₊^(1/(α−1))``, the entmax. It is `KL` at ``α = 1`` and
    `Euclidean` at 2. Above 1 it gives exact zeros; below 1, heavy tails.

    Attributes:
        alpha: A positive scalar, which may be traced and differentiated, at 1 too.
    """

    alpha: Any = 1.5

    def is_valid(self) -> Any:
        return (self.alpha > 0) & (self.alpha < float("inf"))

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

    @in_even_parts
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
        """``(q^(α−1) − p^(α−1)) / (α − 1)``, with the larger power factored out."""
        order = self.alpha - 1
        log = _log_ratio_or_zero(q, prior)
        q_power, prior_power = self._power(q), self._power(prior)
        q_is_larger = order * log > 0
        shrinkage = expm1_over(jnp.where(q_is_larger, -order, order) * log)
        inside = jnp.where(q_is_larger, q_power, prior_power) * log * shrinkage
        steep = jnp.where(q > prior, jnp.inf, -jnp.inf)
        edge = jnp.where(order > 0, (q_power - prior_power) / positive_or_one(order), steep)
        return jnp.where((q == 0) | (prior == 0), edge, inside)

    def _power(self, x: Array) -> Array:
        """``x^(α−1)``, and 0 at 0, where it has a finite slope that is not 0 only for α = 2."""
        at_zero = jnp.where(self.alpha == 2, x, 0)
        return jnp.where(x == 0, at_zero, positive_or_one(x) ** (self.alpha - 1))
