"""What EM does to probabilities, and their derivatives where they are exactly 0.

Logarithms lose those derivatives. The partition function is a sum over paths of products of
probabilities. The paths that use no zero are summed in logarithms as usual. The rest are summed as
plain products, by `Paths`: they add exactly 0 to every result, but carry all of its derivatives.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fejax._base.batching import for_all
from fejax._base.derivatives import unknown_slope, with_derivatives_of
from fejax._base.inputs import PyTree
from fejax._base.numerics import difference, namespace, positive_or_one

# EM cannot revive a probability of 0, so a learnt one stays above this.
LEAST_PROBABILITY = 1e-12
# A component with less weight than this has no data to learn from.
LEAST_COUNT = 1e-30


def maximise(counts: Array, old: Array) -> Array:
    """The M-step, along the last axis. Zeros stay zero, and a vector with no counts is kept."""
    xp, total = namespace(counts, old), counts.sum(-1, keepdims=True)
    is_empty = total < LEAST_COUNT
    new = xp.where(is_empty, old, counts / xp.where(is_empty, 1, total))
    return xp.where(old == 0, 0, xp.maximum(new, LEAST_PROBABILITY))


def distance(new: Array, old: Array) -> Array:
    """``KL(new‖old)`` to second order, which stays finite at zeros."""
    xp = namespace(new, old)
    return 2 * xp.sum((xp.sqrt(new) - xp.sqrt(old)) ** 2, -1)


def extrapolate(new: Array, old: Array, factor: Array) -> Array:
    """Go on past ``new`` in the logarithms, which cannot leave the simplex."""
    return maximise(new * (new / positive_or_one(old)) ** factor, new)


def kept(new: Array, old: Array, is_held: Any) -> Array:
    """``old`` where it is held. The others share what is left, in the proportions of ``new``."""
    left, free = (jnp.where(is_held, 0, p).sum(-1, keepdims=True) for p in (old, new))
    return jnp.where(is_held, old, new * (left / positive_or_one(free)))


def soft_minimum(energy: Array, temperature: Array) -> tuple[Array, Array]:
    """`min_free_energy` and `gibbs` along the first axis, at a finite ``T``, for use in a scan.

    The core's own have derivative rules, and before JAX 0.12 a scan drops those after one
    derivative, so that a Hessian would raise.
    """
    is_removed, least = energy == jnp.inf, jnp.min(energy, 0, keepdims=True)
    gap, is_cold = jnp.where(is_removed, 0, difference(energy, least)), temperature == 0
    weights = jnp.where(is_cold, gap == 0, jnp.exp(-gap / positive_or_one(temperature)))
    weights = jnp.where(is_removed, 0, weights)
    total = positive_or_one(weights.sum(0, keepdims=True))
    return (least - temperature * jnp.log(total))[0], weights / total


class Factored(NamedTuple):
    """Weights ``exp(−loss)·factor``, where the factor is 1, or a 0 that has derivatives."""

    loss: Array
    factor: Array

    @classmethod
    def of(cls, probs: Array) -> "Factored":
        """Probabilities in this form."""
        return cls(-jnp.log(positive_or_one(probs)), jnp.where(probs == 0, probs, 1))

    def times(self, other: "Factored") -> "Factored":
        """The product."""
        return Factored(self.loss + other.loss, self.factor * other.factor)

    def product(self, axis: int) -> "Factored":
        """The product along an axis."""
        return Factored(self.loss.sum(axis), self.factor.prod(axis))

    def where(self, condition: Array) -> "Factored":
        """These weights where the condition holds, and 1 elsewhere."""
        return Factored(jnp.where(condition, self.loss, 0), jnp.where(condition, self.factor, 1))

    def tempered(self, temperature: Array) -> "Factored":
        """The weights to the power ``1/T``. Above ``T = 1``, a zero's slope is infinite."""
        power, is_infinite = 1 / positive_or_one(temperature), jnp.isinf(self.loss)
        is_raised = (self.factor == 0) & (temperature != 1)
        raised = jnp.where(is_raised & (temperature > 0), self.factor, 1) ** power
        loss = jnp.where(is_infinite, jnp.inf, jnp.where(is_infinite, 0, self.loss) * power)
        factor = jnp.where(is_raised, raised * (temperature > 0), self.factor)
        return Factored(loss, factor)


class Paths(NamedTuple):
    """The paths that end in each state, relative to the sum of those that use no zero.

    Arrays have states first and rows last.

    Attributes:
        energy: Minus the logarithm of the sum of those that use no zero.
        rest: The sum of the others, in units of ``exp(−scale)``.
        scale: It has no derivative, and keeps those of ``rest`` near 1.
    """

    energy: Array
    rest: Array
    scale: Array

    @classmethod
    def start(cls, like: Array) -> "Paths":
        """Before the first step."""
        return cls(*(jnp.full_like(like, value) for value in (0, 0, jnp.inf)))

    def extended(self, edges: Factored) -> "Paths":
        """One step later, for `tempered` weights of shape ``(from, to, rows)``."""
        is_zero, one = edges.factor == 0, jnp.ones((), self.energy.dtype)
        new, old = (energy[:, None] + edges.loss for energy in (self.energy, self.scale))
        energy, _ = soft_minimum(jnp.where(is_zero, jnp.inf, new), one)
        both = lax.stop_gradient(jnp.concatenate([new, jnp.where(is_zero, jnp.inf, old)]))
        scale, _ = soft_minimum(both, one)
        unit = jnp.where(jnp.isinf(scale), 0, scale)[None]
        rest = self.rest[:, None] * edges.factor * _capped_exp(unit - old)
        rest += jnp.where(is_zero, edges.factor, 0) * _capped_exp(unit - new)
        total = soft_minimum(energy, one)[0][None]
        total = jnp.where(jnp.isinf(total), 0, total)
        fixed = lax.stop_gradient(total)
        return Paths(energy - total, rest.sum(0) * jnp.exp(total - fixed), scale - fixed)

    def changes(self) -> tuple[Array, Array]:
        """What the rest add to ``log Z``, and to the distribution of the last state."""
        # Slopes too steep for the type shrink together, so that a mask's 0 still cancels them.
        surplus = jnp.maximum(-self.scale.min(0, keepdims=True) - _cap(self.scale), 0)
        rest = self.rest * jnp.exp(-self.scale - surplus)
        total = rest.sum(0, keepdims=True)
        return jnp.log1p(total[0]), (rest - jnp.exp(-self.energy) * total) / (1 + total)


def _cap(like: Array) -> float:
    return 0.5 * jnp.finfo(like.dtype).maxexp


def _capped_exp(x: Array) -> Array:
    return jnp.exp(x - lax.stop_gradient(jnp.maximum(x - _cap(x), 0)))


def restored(value: Any, change: Callable[..., Any], probs: PyTree, *args: Any) -> Any:
    """``value + change(*args)``, for a change of 0 that is computed only for its derivatives.

    It is skipped unless one of ``probs`` is 0.
    """
    has_zeros = jnp.stack([jnp.any(p == 0) for p in jax.tree.leaves(probs)]).any()
    nothing = jax.tree.map(jnp.zeros_like, value)
    changes = with_derivatives_of(partial(_if_needed, change), nothing, has_zeros, nothing, args)
    return jax.tree.map(jnp.add, value, changes)


def _if_needed(change: Callable[..., Any], has_zeros: Array, nothing: Any, args: tuple) -> Any:
    return lax.cond(for_all(~has_zeros), lambda: nothing, lambda: change(*args))


def unknown_at_zeros(results: PyTree, probs: PyTree) -> PyTree:
    """``results``, whose derivative in each 0 of ``probs`` was lost, with NaN for it."""
    zero = sum(jnp.sum(jnp.where(p == 0, p, 0)) for p in jax.tree.leaves(probs))
    return jax.tree.map(lambda leaf: leaf + unknown_slope(jnp.full_like(leaf, zero)), results)
