"""What EM does to probability vectors, which lie along the last axis."""

import jax.numpy as jnp
from jax import Array

from fejax._base.numerics import difference, positive_or_one

# EM cannot revive a probability of 0, so a learnt one stays above this.
LEAST_PROBABILITY = 1e-12
# A component with less weight than this has no data to learn from.
LEAST_COUNT = 1e-30


def log(probs: Array) -> Array:
    """The logarithm, with no gradient where it is ``-inf``."""
    return jnp.where(probs == 0, -jnp.inf, jnp.log(positive_or_one(probs)))


def soft_minimum(energy: Array, temperature: Array) -> tuple[Array, Array]:
    """`min_free_energy` and `gibbs` along the first axis, at a finite ``T``, for use in a scan.

    A scan drops their custom rules after one derivative, so this has none.
    """
    is_removed, least = energy == jnp.inf, jnp.min(energy, 0, keepdims=True)
    gap, is_cold = jnp.where(is_removed, 0, difference(energy, least)), temperature == 0
    weights = jnp.where(is_cold, gap == 0, jnp.exp(-gap / positive_or_one(temperature)))
    weights = jnp.where(is_removed, 0, weights)
    total = positive_or_one(weights.sum(0, keepdims=True))
    return (least - temperature * jnp.log(total))[0], weights / total


def maximise(counts: Array, old: Array) -> Array:
    """The M-step. Zeros of ``old`` stay zero, and a vector with no counts stays as it was."""
    total = jnp.sum(counts, -1, keepdims=True)
    is_empty = total < LEAST_COUNT
    new = jnp.where(is_empty, old, counts / jnp.where(is_empty, 1, total))
    return jnp.where(old == 0, 0, jnp.maximum(new, LEAST_PROBABILITY))


def distance(new: Array, old: Array) -> Array:
    """``KL(new‖old)`` to second order, which stays finite at zeros."""
    return 2 * jnp.sum((jnp.sqrt(new) - jnp.sqrt(old)) ** 2, -1)


def extrapolate(new: Array, old: Array, factor: Array) -> Array:
    """Go on past ``new`` in the logarithms, which cannot leave the simplex."""
    return maximise(new * (new / positive_or_one(old)) ** factor, new)
