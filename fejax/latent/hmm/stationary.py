"""A chain that starts in its stationary distribution, ``π = π·A``.

Its M-step raises ``Σ pairs·log A + Σ firsts·log π(A)``, which has no closed form (Hamilton, 1994).
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import kernels
from fejax._base.numerics import positive_or_one
from fejax.latent._engine import probabilities

# Added to every transition, so that a chain whose states do not all connect has one answer.
_LEAK = 1e-15
_MOST_UNROLLED = 3


@kernels.jit
def distribution(transitions: Array) -> Array:
    """``π``, by removing one state at a time (Grassmann, Taksar and Heyman, 1985).

    Nothing is subtracted, so it is accurate however rarely the chain moves.
    """
    slots = jnp.arange(len(transitions))

    def remove(matrix: Array, state: Array) -> tuple[Array, Array]:
        into, out = (jnp.where(slots < state, a, 0) for a in (matrix[:, state], matrix[state]))
        return matrix + into[:, None] * (out / out.sum()), into / out.sum()

    def restore(probs: Array, item: tuple[Array, Array]) -> tuple[Array, None]:
        probs += (slots == item[0]) * jnp.sum(probs * item[1])
        return probs / probs.sum(), None

    _, inflows = lax.scan(
        remove, transitions + _LEAK, slots[1:], reverse=True, unroll=_MOST_UNROLLED
    )
    first = (slots == 0).astype(transitions.dtype)
    return lax.scan(restore, first, (slots[1:], inflows), unroll=_MOST_UNROLLED)[0]


def improved(old: Array, firsts: Array, pairs: Array, is_held: np.ndarray) -> Array:
    """Transitions after one damped step, which is Baum-Welch's own where ``firsts`` is 0."""

    def of_firsts(logs: Array) -> Array:
        moved = old * jnp.exp(logs)
        return jnp.sum(firsts * jnp.log(distribution(moved / moved.sum(1, keepdims=True))))

    pull, free = jax.grad(of_firsts)(jnp.zeros_like(old)), jnp.where(is_held, 0, old)
    counts = jnp.where(is_held, 0, pairs + pull)
    expected = free * counts.sum(1, keepdims=True) / positive_or_one(free.sum(1, keepdims=True))
    # A first state bends the objective as much as one more exit from each state would.
    is_stay = jnp.eye(len(old), dtype=bool)
    exits = jnp.where(is_stay, 1, positive_or_one(jnp.sum(old * ~is_stay, 1, keepdims=True)))
    curvature = old * (pairs.sum(1, keepdims=True) + firsts.sum() / exits) + jnp.abs(pull)
    ratios = jnp.maximum(1 + (counts - expected) / positive_or_one(curvature), 0.01)
    return probabilities.maximise(old * ratios, old)
