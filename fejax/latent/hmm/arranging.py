"""Fitting states that were learnt freely into a chain that forbids some transitions.

EM cannot reorder states, so under such a chain it keeps whatever order it starts with. A draft
with spare states and no constraints shows which regimes there are and which follow which. Its
states are merged, and then placed so that as many of its transitions as possible are allowed.
The best fit that follows is split into a new draft, for as long as that helps: a search by split
and merge (Ueda, Nakano, Ghahramani and Hinton, 2000).
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from fejax._base.numerics import matmul, positive_or_one


def merged(pairs: Array, k: int, num_empty: Array) -> Array:
    """Which of ``k`` groups each state joins, one-hot, given the counts of transitions.

    Two halves of one regime have the same successors and predecessors, so the states for which
    those are nearest, in Hellinger's distance, are joined in turn. The last groups are left empty.
    """
    slots = jnp.arange(len(pairs))

    def merge(index: Array, groups: Array) -> Array:
        count, members = len(pairs) - index, jax.nn.one_hot(groups, len(pairs), dtype=pairs.dtype)
        counts = matmul(members.T, matmul(pairs, members))
        both = jnp.concatenate([counts, counts.T], 1)
        sizes = both.sum(1, keepdims=True)
        roots = jnp.sqrt(both / positive_or_one(sizes))
        # Ward's weight, without the logarithm, would give rare regimes up to keep halves apart.
        weights = jnp.log1p(sizes * sizes.T / positive_or_one(sizes + sizes.T))
        costs = weights * (1 - matmul(roots, roots.T))
        is_pair = (slots[:, None] < slots[None]) & (slots[None] < count)
        i, j = jnp.divmod(jnp.argmin(jnp.where(is_pair, costs, jnp.inf)), len(pairs))
        return jnp.where(groups == j, i, groups - (groups > j))

    groups = lax.fori_loop(0, len(pairs) - jnp.maximum(k - num_empty, 1), merge, slots)
    return jax.nn.one_hot(groups, k, dtype=pairs.dtype)


def split(key: Array, shares: Array, features: Array, size: int) -> Array:
    """Shares ``(k, rows)`` for ``size`` states: some are cut in two by a random plane."""
    parent_key, plane_key = jax.random.split(key)
    parents = jax.random.permutation(parent_key, len(shares))[: size - len(shares)]
    normals = jax.random.normal(plane_key, (len(parents), features.shape[1]), features.dtype)
    whole, heights = shares[parents], matmul(normals, features.T)
    middles = jnp.sum(whole * heights, 1) / positive_or_one(whole.sum(1))
    halves = jnp.where(heights > middles[:, None], whole, 0)
    return jnp.concatenate([shares.at[parents].add(-halves), halves])


def course(can_start: Array, can_follow: Array) -> Array:
    """The states in the order in which a path would meet them, for masks of 0 and 1."""
    others = can_follow * (1 - jnp.eye(len(can_start), dtype=can_follow.dtype))

    def visit(is_left: Array, _: None) -> tuple[Array, Array]:
        is_reached = can_start + matmul(1 - is_left, others) > 0
        ways_in = matmul(is_left, others) + len(others) * ~is_reached
        state = jnp.argmin(jnp.where(is_left > 0, ways_in, jnp.inf))
        return is_left.at[state].set(0), state

    return lax.scan(visit, jnp.ones_like(can_start), length=len(can_start))[1]


def placed(
    firsts: Array, pairs: Array, can_start: Array, can_follow: Array, by_time: Array
) -> Array:
    """The group for each state, in their `course`, that leaves the most counts allowed.

    That is a quadratic assignment. The order in time competes with a greedy one from each first
    group, and the best is improved by swaps.
    """
    k = len(firsts)
    slots, margin = jnp.arange(k), 8 * jnp.finfo(pairs.dtype).eps * pairs.sum()

    def grown(first: Array) -> Array:
        def place(state: Array, chosen: Array) -> Array:
            into, out = (matmul(links[state], chosen) for links in (can_follow.T, can_follow))
            gains = matmul(into, pairs) + matmul(pairs, out)
            gains += can_follow[state, state] * pairs.diagonal() * ~can_follow.diagonal().all()
            return chosen.at[state, jnp.argmax(jnp.where(chosen.any(0), -1, gains))].set(1)

        return lax.fori_loop(1, k, place, jnp.zeros_like(pairs).at[0, first].set(1)).argmax(1)

    def allowed(order: Array) -> Array:
        return matmul(can_start, firsts[order]) + jnp.sum(can_follow * pairs[order][:, order])

    def crossed(square: Array) -> Array:
        return square + square.T - square.diagonal()[None] - square.diagonal()[:, None]

    def swap(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        order, _ = carry
        counts = pairs[order][:, order]
        moved = matmul(can_follow, counts.T) + matmul(can_follow.T, counts)
        gains = crossed(moved + jnp.outer(can_start, firsts[order]))
        gains += crossed(can_follow) * crossed(counts)
        (i, j), is_better = jnp.divmod(jnp.argmax(gains), k), gains.max() > 4 * margin
        return jnp.where(is_better, order.at[i].set(order[j]).at[j].set(order[i]), order), is_better

    orders = jnp.concatenate([by_time[None], jax.vmap(grown)(slots)])
    scores = jax.vmap(allowed)(orders)
    best = orders[jnp.argmax(scores >= scores.max() - margin)]
    return lax.while_loop(lambda carry: carry[1], swap, (best, jnp.bool(True)))[0]
