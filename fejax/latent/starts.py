"""Where fits start: a small sample that stands for the data, and k-means++ on it."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from fejax._base.inputs import PyTree
from fejax._base.numerics import matmul, positive_or_one
from fejax.latent.family import Family

_LLOYD_STEPS = 8


def draw(uniforms: Array, weights: Array) -> Array:
    """Indices with probabilities in proportion to ``weights``."""
    cumulative = jnp.cumsum(weights)
    method = "compare_all" if uniforms.size <= 16 else "scan"
    indices = jnp.searchsorted(cumulative, uniforms * cumulative[-1], "right", method=method)
    # Rounding in the sum can land on a row of no weight, or past the end.
    indices = jnp.minimum(indices, len(weights) - 1)
    return jnp.where(weights[indices] > 0, indices, jnp.argmax(weights))


def stratified(key: Array, weights: Array, size: int) -> Array:
    """``size`` indices, one from each equal share of the weight."""
    return draw((jnp.arange(size) + jax.random.uniform(key, (size,))) / size, weights)


def cluster(uniforms: Array, features: Array, weights: Array, lloyd_steps: Array) -> Array:
    """Weighted assignments ``(rows, k)`` from greedy k-means++; ``uniforms`` is ``(k, trials)``."""
    k, columns = len(uniforms), features.T

    def distances(centres: Array) -> Array:
        return jnp.sum((columns - centres[..., None]) ** 2, 1)

    def add_seed(nearest: Array, uniforms: Array) -> tuple[Array, Array]:
        is_first = jnp.isinf(nearest[0])
        candidates = features[draw(uniforms, weights * jnp.where(is_first, 1, nearest))]
        reached = jnp.minimum(nearest, distances(candidates))
        best = jnp.where(is_first, 0, jnp.argmin(jnp.sum(reached * weights, 1)))
        return reached[best], candidates[best]

    def lloyd(carry: tuple) -> tuple:
        centres, _, count = carry
        squares = distances(centres)
        # Seeds that coincide share their rows, so that neither is empty.
        is_nearest = squares == jnp.min(squares, 0)
        shares = is_nearest * (weights / jnp.sum(is_nearest, 0))
        totals = jnp.sum(shares, 1, keepdims=True)
        means = matmul(shares, features) / positive_or_one(totals)
        return jnp.where(totals > 0, means, centres), shares, count + 1

    _, seeds = lax.scan(add_seed, jnp.full_like(weights, jnp.inf), uniforms)
    start = seeds, jnp.zeros((k, len(weights)), weights.dtype), 0
    return lax.while_loop(lambda carry: carry[2] <= lloyd_steps, lloyd, start)[1].T


def components(
    key: Array,
    family: Family,
    data: Array,
    weights: Array,
    k: int,
    num_starts: int,
    order: Array | None = None,
) -> PyTree:
    """Stacked parameters for each start. Clusters are sorted by their mean of ``order``."""
    features = family.features(data, weights)
    shape = num_starts, k, 2 + int(math.log(k))
    uniforms = jax.random.uniform(key, shape, weights.dtype)

    def start(index: Array, uniforms: Array) -> PyTree:
        # Lloyd's steps make starts better but more alike, so half go without.
        shares = cluster(uniforms, features, weights, _LLOYD_STEPS * (1 - index % 2))
        if order is not None:
            shares = shares[:, jnp.argsort(matmul(order, shares) / shares.sum(0))]
        return family.init(jax.random.fold_in(key, index), data, shares)

    return jax.vmap(start)(jnp.arange(num_starts), uniforms)
