"""AdaHedge (de Rooij, van Erven, Grünwald and Koolen 2014): exponential weights with no step size.

The weights are ``gibbs(summed gradients, T, first weights)``. Each step adds its Fenchel-Young gap,
the mean gradient less its free energy, to a total ``Δ``, and ``T = Δ / log K`` for ``K`` weights.
From equal weights, the regret is at most ``2Δ``.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from fejax._base import inputs, kernels
from fejax._base.inputs import PyTree
from fejax._base.numerics import log_or_minus_inf, two_sum
from fejax._base.stored import by_name
from fejax.core.free_energy import gibbs, log_gibbs, min_free_energy
from fejax.optim.maps import Simplex, status_of


@by_name
class AdaHedgeState(NamedTuple):
    """The state of `exponentiated_gradient` with no learning rate.

    Attributes:
        num_steps: The number of updates so far.
        log_start: The logarithms of the first weights, or of those that the user last set.
        total: The gradients' sum since then, less its least entry.
        lost: What rounding has taken from ``total``.
        gap: ``Δ``, for each distribution.
        expected: As in `MirrorDescentState`, like ``status``.
    """

    num_steps: Array
    log_start: PyTree
    total: PyTree
    lost: PyTree
    gap: PyTree
    expected: PyTree
    status: Array


def init(geometry: Simplex, first: Any) -> AdaHedgeState:
    """The state before any step, from that of mirror descent."""
    total = optax.tree.zeros_like(first.dual)
    gap = jax.tree.map(lambda zeros: zeros.sum(geometry.axis), total)
    return AdaHedgeState(
        first.num_steps, first.dual, total, first.lost, gap, first.expected, first.status
    )


@kernels.jit
def update(
    geometry: Simplex, gradients: PyTree, state: AdaHedgeState, params: PyTree, maximize: Array
) -> tuple[PyTree, AdaHedgeState]:
    """One step, as optax's ``update``."""
    axis = geometry.axis

    def above_least(loss: Array, is_kept: Array) -> Array:
        least = jnp.min(jnp.where(is_kept, loss, jnp.inf), axis, keepdims=True)
        return jnp.where(is_kept, loss - lax.stop_gradient(least), 0)

    def update_leaf(
        x: Array,
        gradient: Array,
        log_start: Array,
        total: Array,
        lost: Array,
        gap: Array,
        expected: Array,
    ) -> tuple[Array, ...]:
        has_moved = jnp.any(geometry.has_moved(x, expected), axis, keepdims=True)
        log_start = jnp.where(has_moved, log_or_minus_inf(x.astype(total.dtype)), log_start)
        total, lost = (jnp.where(has_moved, 0, part) for part in (total, lost))
        loss = jnp.where(maximize, -gradient, gradient).astype(total.dtype)
        is_kept = (log_start > -jnp.inf) & (loss != jnp.inf)
        log_start, loss = jnp.where(is_kept, log_start, -jnp.inf), above_least(loss, is_kept)
        log_count = jnp.log(jnp.maximum(is_kept.sum(axis), 2).astype(total.dtype))

        log_weights = log_gibbs(total, gap / log_count, log_prior=log_start, axis=axis)
        mix = min_free_energy(loss, gap / log_count, log_prior=log_weights, axis=axis)
        gap += jnp.maximum(jnp.sum(jnp.exp(log_weights) * loss, axis) - mix, 0)
        total, lost = two_sum(total, loss + lost)
        total = above_least(total, is_kept)
        point = gibbs(total, gap / log_count, log_prior=log_start, axis=axis)

        change = geometry.approach(x, point, log_start) - x
        change = (change * inputs.nan_unless(geometry.accepts(x, expected), point.dtype)).astype(
            x.dtype
        )
        return change, log_start, total, lost, gap, x + change

    results = jax.tree.map(update_leaf, params, gradients, *state[1:-1])
    changes, *fields = jax.tree.transpose(
        jax.tree.structure(params), jax.tree.structure((0,) * 6), results
    )
    status = status_of([jnp.isfinite(change) for change in jax.tree.leaves(changes)])
    return changes, AdaHedgeState._make((optax.safe_increment(state.num_steps), *fields, status))
