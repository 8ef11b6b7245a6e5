"""Where fits start: a small sample that stands for the data, and k-means++ on it."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from fejax._base.inputs import PyTree
from fejax._base.numerics import matmul, positive_or_one
from fejax._base.platform import materialised
from fejax._base.sharding import by_shard
from fejax.latent.family import Family

_LLOYD_STEPS = 8
# With this few clusters, some start finds them all without spare seeds.
_FEW, _MOST_SPARES = 3, 32
# In spreads.
_NEAR = 8.0


def draw(uniforms: Array, weights: Array) -> Array:
    """Indices with probabilities in proportion to ``weights``."""
    cumulative = by_shard(jnp.cumsum, weights)
    ends = jnp.cumsum(cumulative[:, -1])
    within = uniforms * ends[-1] - (ends - cumulative[:, -1])[:, None]
    method = "compare_all" if uniforms.size <= 16 else "scan"
    indices = jax.vmap(partial(jnp.searchsorted, side="right", method=method))(cumulative, within)
    indices = indices.sum(0)
    # Rounding in the sum can land on a row of no weight, or past the end.
    indices = jnp.minimum(indices, len(weights) - 1)
    return jnp.where(weights[indices] > 0, indices, jnp.argmax(weights))


def stratified(key: Array, weights: Array, size: int) -> Array:
    """``size`` indices, one from each equal share of the weight."""
    return draw((jnp.arange(size) + jax.random.uniform(key, (size,))) / size, weights)


def cluster(uniforms: Array, features: Array, weights: Array, k: int, is_refined: Array) -> Array:
    """Weighted assignments ``(rows, k)`` from greedy k-means++; ``uniforms`` is (seeds, trials).

    Refining takes Lloyd's steps. It begins with all the seeds, so that no cluster goes without one,
    and merges the two that are cheapest to join (Ward's rule) until ``k`` are left.
    """
    slots, columns = jnp.arange(len(uniforms)), features.T
    surplus = len(slots) - k

    def distances(centres: Array) -> Array:
        return jnp.sum((columns - centres[..., None]) ** 2, 1)

    def add_seed(nearest: Array, uniforms: Array) -> tuple[Array, Array]:
        is_first = jnp.isinf(nearest[0])
        candidates = features[draw(uniforms, weights * jnp.where(is_first, 1, nearest))]
        reached = jnp.minimum(nearest, distances(candidates))
        best = jnp.where(is_first, 0, jnp.argmin(jnp.sum(reached * weights, 1)))
        return reached[best], candidates[best]

    def lloyd(carry: tuple) -> tuple:
        centres, _, steps_left = carry
        count = k + jnp.clip(steps_left - _LLOYD_STEPS // 2, 0, surplus)
        squares = distances(centres)
        squares = jnp.where(slots[:, None] < count, squares, jnp.inf) if surplus else squares
        # Seeds that coincide share their rows, so that neither is empty.
        is_nearest = squares == jnp.min(squares, 0)
        shares = is_nearest * (weights / jnp.sum(is_nearest, 0))
        totals = jnp.sum(shares, 1, keepdims=True)
        centres = jnp.where(totals > 0, matmul(shares, features) / positive_or_one(totals), centres)
        if surplus:
            is_merging = (count > k) & (steps_left - _LLOYD_STEPS // 2 <= surplus)
            centres = jnp.where(is_merging, _merged(centres, totals[:, 0], count), centres)
        return centres, shares[:k], steps_left - 1

    _, seeds = lax.scan(add_seed, jnp.full_like(weights, jnp.inf), uniforms)
    steps = jnp.where(is_refined, _LLOYD_STEPS + surplus, 0)
    start = seeds, jnp.zeros((k, len(weights)), weights.dtype), steps
    return lax.while_loop(lambda carry: carry[2] >= 0, lloyd, start)[1].T


def _merged(centres: Array, totals: Array, count: Array) -> Array:
    """The first ``count`` centres, in one slot fewer."""
    slots, pairs = jnp.arange(len(centres)), positive_or_one(totals[:, None] + totals)
    costs = totals[:, None] * totals / pairs * jnp.sum((centres[:, None] - centres) ** 2, -1)
    is_pair = (slots[:, None] < slots) & (slots < count)
    i, j = jnp.divmod(jnp.argmin(jnp.where(is_pair, costs, jnp.inf)), len(slots))
    joined = centres[i] + totals[j] / pairs[i, j] * (centres[j] - centres[i])
    return centres.at[j].set(centres[count - 1]).at[i].set(joined)


def components(
    key: Array,
    family: Family,
    data: Array,
    weights: Array,
    k: int,
    num_starts: int,
    indices: Array,
    order: Array | None = None,
) -> PyTree:
    """Stacked parameters for some of the starts. Clusters are sorted by their mean ``order``."""
    features = family.features(data, weights)
    shape = num_starts, k + min(k, _MOST_SPARES) if k > _FEW else k, 2 + int(math.log(k))
    # XLA compiles a flat draw in a third of the time.
    flat = jax.random.uniform(jax.random.clone(key), (math.prod(shape),), weights.dtype)
    uniforms = materialised(flat).reshape(shape)

    def start(index: Array, uniforms: Array) -> PyTree:
        # Refining makes starts better but more alike, so half go without.
        # A fifth see outliers as close by, since scattered ones would take every seed.
        reach = jnp.where(family.has_location & (index % 5 == 4), _NEAR, jnp.inf)
        shares = cluster(uniforms, jnp.clip(features, -reach, reach), weights, k, index % 2 == 0)
        if order is not None:
            shares = shares[:, jnp.argsort(matmul(order, shares) / shares.sum(0))]
        return family.init(jax.random.fold_in(key, index), data, shares)

    return jax.vmap(start)(indices, uniforms[indices])
