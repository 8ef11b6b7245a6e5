"""Entropy from the counts of distinct rows, for samples in which most rows are repeated."""

import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array
from jax.scipy.special import digamma


def hashed(normal: Array) -> Array:
    """An integer for each entry of some normal scores. Their sums tell distinct rows apart."""
    multipliers = np.random.default_rng(0).integers(2**31, size=normal.shape[1], dtype=np.int32)
    return (normal * 2**20).astype(jnp.int32) * (multipliers | 1)


def places(values: Array) -> tuple[Array, Array]:
    """How many of the values are below each, and how many are at most it."""
    ordered = jnp.sort(values)
    return jnp.searchsorted(ordered, values), jnp.searchsorted(ordered, values, "right")


def surprisals(labels: Array, dtype: np.dtype) -> tuple[Array, Array]:
    """``−log p`` of each label, and the share of labels that occur once, which bounds its bias."""
    first, end = places(labels)
    counts = end - first
    terms = float(scipy.special.digamma(len(labels))) - digamma(counts.astype(dtype))
    return terms, jnp.mean(counts == 1)
