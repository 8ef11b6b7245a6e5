"""Any penalty, with lower and upper bounds on the weights."""

import jax.numpy as jnp
from jax import Array, lax

from fejax.core.penalty import Penalty


class Bounded(Penalty):
    """``base`` where ``lower ≤ q ≤ upper``, and infinite elsewhere. The states form a vector."""

    base: Penalty
    lower: Array
    upper: Array

    def divergence(self, q: Array, prior: Array) -> Array:
        return self.base.divergence(q, prior)

    def terms(self, q: Array, prior: Array) -> Array:
        return self.base.terms(q, prior)

    def terms_without_prior(self, q: Array, num_states: int) -> Array:
        return self.base.terms_without_prior(q, num_states)

    def mirror(self, q: Array, prior: Array) -> Array:
        return self.base.mirror(q, prior)

    def support(self, prior: Array) -> Array:
        return self.base.support(prior)

    def weight(self, score: Array, prior: Array) -> Array:
        # Well past the upper bound, the base's formula may overflow or have a pole.
        ceiling = lax.stop_gradient(self.mirror(jnp.full_like(prior, 2), prior))
        weight = self.base.weight(jnp.minimum(score, ceiling), prior)
        weight = jnp.where(weight < self.lower, self.lower, weight)
        return jnp.where(weight > self.upper, self.upper, weight)

    def bracket(self, score: Array, prior: Array, axis: int) -> tuple[Array, Array]:
        """All weights at their upper bounds; and none above its share of what the lower leave."""
        is_kept = (score > -jnp.inf) & (self.upper > 0)
        share = jnp.maximum(1 - self.lower.sum(), jnp.finfo(score.dtype).eps) / score.size
        full, spare = (score - self.mirror(q, prior) for q in (self.upper, self.lower + share))
        return (
            jnp.min(full, keepdims=True, where=is_kept, initial=jnp.inf),
            jnp.max(spare, keepdims=True, where=is_kept, initial=-jnp.inf),
        )

    def highest_mean(self, score: Array, threshold: Array) -> Array:
        """An upper bound on ``q·score`` within the bounds, tight at the right threshold."""
        excess = score - threshold
        return threshold + jnp.sum(jnp.maximum(self.upper * excess, self.lower * excess))
