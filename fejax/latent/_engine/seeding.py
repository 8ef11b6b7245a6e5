"""Starts from greedy k-means++ (Arthur and Vassilvitskii, 2007).

They depend on neither rows of no weight nor spare components, so padding changes none of them.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import host, streams
from fejax._base.host import repeat
from fejax._base.inputs import PyTree
from fejax._base.numerics import matmul, namespace, positive_or_one
from fejax._base.sharding import by_shard
from fejax.latent._engine import partly_known

_LLOYD_STEPS = 8
# With this few clusters, some start finds them all without spare seeds.
_FEW, _MOST_SPARES = 3, 32
# Some starts clip the rows to this many spreads from the centre.
_NEAR = 8.0


def seeded(
    key: Array, family: Any, columns: Any, weights: Any, k: int, indices: Any, order: Any = None
) -> PyTree:
    """Stacked parameters for some of the starts. Clusters are sorted by their mean ``order``."""
    xp, family = namespace(columns), partly_known.wrapped(family)
    words = xp.asarray(jax.random.key_data(key))
    size, count = k, k if family.num_active is None else family.num_active
    if xp is np:
        size, is_used = int(count), weights > 0
        columns, weights = columns.compress(is_used, 1), weights[is_used]
        order = None if order is None else order[is_used]
    features = family.features(columns.T, weights)

    def clustered(index: Any, is_refined: Any) -> Any:
        # A fifth see outliers as close by, since scattered ones would take every seed.
        is_clipped = family.has_location & (index[..., None, None] % 5 == 4)
        near = xp.where(is_clipped, xp.clip(features.T, -_NEAR, _NEAR), features.T)
        uniforms = _uniforms(words, index, size, count).astype(weights.dtype)
        return cluster(uniforms, near.mT, weights, size, is_refined, count)

    def start(index: Any, shares: Any) -> PyTree:
        if order is not None:
            shares = shares[:, xp.argsort(matmul(order, shares) / shares.sum(0), stable=True)]
        return family.init(family._start_key(key, index, columns), columns.T, shares)

    # Refining makes starts better but more alike, so half go without.
    is_refined = indices % 2 == 0
    if xp is jnp:
        return jax.vmap(start)(indices, jax.vmap(clustered)(indices, is_refined))
    shares = np.zeros((len(indices), size, len(weights)), weights.dtype).mT
    for kind in set(is_refined):
        shares[is_refined == kind] = clustered(indices[is_refined == kind], kind)
    return host.each(lambda *a: partly_known.with_spares(start(*a), k), indices, shares)


def _uniforms(words: Any, index: Any, size: int, count: Any) -> Any:
    """Shape ``(..., seeds, trials)``: a hash of the key and each place, whatever the shape.

    `jax.random` would take as long to compile as a third of the fit.
    """
    xp, trials = namespace(words), np.arange(2 + int(math.log(size)))
    seeds = np.arange(size + min(size, _MOST_SPARES) if size > _FEW else size)[:, None]
    trials = xp.minimum(trials, 1 + xp.log(count * 1.0).astype(int))
    bits = (16 * seeds + trials).astype(np.uint32)
    for word in (*words, index[..., None, None].astype(np.uint32), *words):
        bits = streams.mixed(bits + word + np.uint32(0x9E3779B9))
    return (bits >> 8).astype(np.float32) / 2**24


def cluster(
    uniforms: Any, features: Any, weights: Any, size: int, is_refined: Any, k: Any = None
) -> Any:
    """Weighted assignments ``(..., rows, size)``, to the first ``k`` clusters, which may be traced.

    Refining takes Lloyd's steps. It begins with spare seeds, so that no cluster goes without one,
    and merges the two that are cheapest to join (Ward's rule) until ``k`` are left.
    """
    xp, slots, columns = namespace(features), np.arange(uniforms.shape[-2])[:, None], features.mT
    k = size if k is None else k
    surplus = xp.where(is_refined & (k > _FEW), xp.minimum(k, len(slots) - size), 0)

    def distances(centres: Any) -> Any:
        return xp.sum((columns[..., None, :, :] - centres[..., None]) ** 2, -2)

    def add_seed(slot: Any, carry: tuple) -> tuple:
        centres, nearest = carry
        odds = weights * xp.where(slot == 0, 1, nearest)
        ends = odds.cumsum(-1, dtype=float)
        is_past = (ends > uniforms[..., slot, :, None] * ends[..., -1:]) & (odds > 0)
        candidates = _rows(features, is_past.argmax(-1))
        reached = xp.minimum(nearest, distances(candidates))
        best = xp.sum(reached * weights, -1).argmin(-1, keepdims=True) * (slot > 0)
        return xp.where(slots == slot, _rows(candidates, best), centres), _rows(reached, best)

    def lloyd(step: Any, carry: tuple) -> tuple:
        merges_left = surplus + _LLOYD_STEPS // 2 - step
        centres, count = carry[0], k + xp.clip(merges_left, 0, surplus)
        squares = xp.where(slots < count, distances(centres), np.inf)
        # Seeds that coincide share their rows, so that neither is empty.
        is_nearest = (squares == squares.min(-2, keepdims=True)).astype(weights.dtype)
        shares = is_nearest * (weights / is_nearest.sum(-2, keepdims=True))
        totals = shares.sum(-1, keepdims=True)
        centres = xp.where(totals > 0, matmul(shares, features) / positive_or_one(totals), centres)
        if len(slots) > size:
            is_merging = (merges_left > 0) & (merges_left <= surplus)
            centres = xp.where(is_merging, _merged(centres, totals, count), centres)
        return centres, shares[..., :size, :]

    *batch, rows, d = features.shape
    centres = xp.zeros((*batch, len(slots), d), weights.dtype)
    nearest = xp.full((*batch, 1, rows), np.inf, weights.dtype)
    centres, _ = repeat(k + surplus, add_seed, (centres, nearest))
    start = centres, xp.zeros((*batch, size, rows), weights.dtype)
    return repeat(1 + is_refined * (_LLOYD_STEPS + surplus), lloyd, start)[1].mT


def _rows(table: Any, indices: Any) -> Any:
    return namespace(table).take_along_axis(table, indices[..., None], -2)


def _merged(centres: Any, totals: Any, count: Any) -> Any:
    """The first ``count`` centres, in one slot fewer."""
    xp, slots = namespace(centres), np.arange(centres.shape[-2])
    squares = xp.sum((centres[..., None, :] - centres[..., None, :, :]) ** 2, -1)
    costs = totals * totals.mT / positive_or_one(totals + totals.mT) * squares
    costs = xp.where((slots[:, None] < slots) & (slots < count), costs, np.inf)
    i, j = divmod(costs.reshape(*costs.shape[:-2], -1).argmin(-1, keepdims=True), len(slots))
    share = _rows(totals, j) / positive_or_one(_rows(totals, i) + _rows(totals, j))
    joined = _rows(centres, i) + share * (_rows(centres, j) - _rows(centres, i))
    centres = xp.where((slots == j)[..., None], centres[..., count - 1, None, :], centres)
    return xp.where((slots == i)[..., None], joined, centres)


def stratified(seed: Array, weights: Array, size: int) -> Array:
    """``size`` indices, one from each equal share of the weight."""
    xp = namespace(weights)
    uniforms = (xp.arange(size) + streams.uniform(seed, (size,), np.float32)) / size
    cumulative = by_shard(xp.cumsum, weights)
    ends = xp.cumsum(cumulative[:, -1])
    within = uniforms * ends[-1] - (ends - cumulative[:, -1])[:, None]
    indices = host.each(partial(xp.searchsorted, side="right"), cumulative, within).sum(0)
    # Rounding in the sum can land on a row of no weight, or past the end.
    indices = xp.minimum(indices, len(weights) - 1)
    return xp.where(weights[indices] > 0, indices, xp.argmax(weights))
