"""Mirror maps: ``x ← ∇φ*(∇φ(x) − step·gradient)`` for a convex ``φ`` (Nemirovski and Yudin 1983).

``∇φ`` maps a convex set to dual coordinates, in which a gradient step cannot leave the set.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from fejax._base import linalg
from fejax._base.batching import for_all
from fejax._base.derivatives import value_and_slope
from fejax._base.inputs import float_dtype, states_axis
from fejax._base.numerics import log_or_minus_inf, matmul, two_sum
from fejax._base.records import Record, static
from fejax.core.free_energy import gibbs, min_free_energy
from fejax.core.penalties import Penalty

SMALLEST_WEIGHT = 1e-30
"""The least weight given to a coordinate that is not masked, so that 0 always means masked."""

# More is lost only from log-weights so large that their differences mean nothing.
_MOST_LOST = 16.0
# A step that changes the total weight by fewer nats than this needs no guard against overflow.
_MODEST = 4.0


def _resolution(x: Array) -> float:
    """A relative change that is safely larger than the rounding in ``x + update``."""
    return 8 * float(jnp.finfo(x.dtype).eps)


def _sum_tolerance(x: Array) -> float:
    return max(1e-5, _resolution(x))


class SteppingMethods(Record):
    """What a step derives from a `MirrorMap`. The built-in sets override some, for accuracy."""

    mirror: ClassVar[Any]
    inverse: ClassVar[Any]
    contains: ClassVar[Any]

    def accepts(self, x: Array, expected: Array) -> Array:
        """Whether the user may put ``x`` in the place of what the last update produced."""
        return self.contains(x)

    def has_moved(self, x: Array, expected: Array) -> Array:
        """Which dual coordinates must be read anew from ``x``."""
        return ~(jnp.abs(x - expected) <= _resolution(x) * jnp.abs(expected))

    def pull(self, dual: Array, prior: Array | None) -> tuple[Array, Any]:
        """The gradient of the divergence to the prior, and its curvature in units of the map's."""
        return dual if prior is None else dual - self.mirror(prior), 1

    def advance(self, dual: Array, lost: Array, move: Array) -> tuple[Array, Array, Array]:
        """Subtract ``move``. Returns the new dual, its rounding error so far, and the point."""
        # An infinite coordinate is on the boundary, where the gradient may well be NaN.
        dual, lost = two_sum(dual, lost - jnp.where(jnp.isinf(dual), 0, move))
        return dual, lost, self.inverse(dual)

    def approach(self, x: Array, point: Array, dual: Array) -> Array:
        """What to aim for so that ``x + update``, once rounded, is still in the set."""
        return point


class MirrorMap(SteppingMethods):
    """A set on which `mirror_descent` moves by ``x ← inverse(mirror(x) − step·gradient)``.

    Subclass it and write `mirror` and `inverse`, the gradients of a convex function and of its
    conjugate. Write `contains` too, so that parameters outside the set are reported.
    """

    def mirror(self, x: Array) -> Array:
        """The dual coordinates of a point."""
        raise NotImplementedError(f"{type(self).__name__} must define mirror(x).")

    def inverse(self, dual: Array) -> Array:
        """The point with these dual coordinates."""
        raise NotImplementedError(f"{type(self).__name__} must define inverse(dual).")

    def contains(self, x: Array) -> Array:
        """Whether ``x`` is in the set, in any shape that broadcasts against it."""
        return jnp.isfinite(x)


class Unconstrained(MirrorMap):
    """All of space with the Euclidean map: gradient descent."""

    def mirror(self, x: Array) -> Array:
        return x

    def inverse(self, dual: Array) -> Array:
        return dual


class Box(MirrorMap):
    """``lower ≤ x ≤ upper`` with the logit map. A coordinate that starts on a bound stays there.

    Attributes:
        lower: Finite, and broadcast against each parameter.
        upper: Likewise.
    """

    lower: Any = 0.0
    upper: Any = 1.0

    def mirror(self, x: Array) -> Array:
        return log_or_minus_inf(x - self.lower) - log_or_minus_inf(self.upper - x)

    def inverse(self, dual: Array) -> Array:
        # Measure from the nearer bound, which keeps the distance to it accurate.
        is_high = dual > 0
        distance = (self.upper - self.lower) * jax.nn.sigmoid(jnp.where(is_high, -dual, dual))
        return jnp.where(is_high, self.upper - distance, self.lower + distance)

    def contains(self, x: Array) -> Array:
        width = self.upper - self.lower
        return (self.lower <= x) & (x <= self.upper) & (width > 0) & (width < jnp.inf)

    def approach(self, x: Array, point: Array, dual: Array) -> Array:
        lowest, highest = (b + _resolution(x) * (x - b) for b in (self.lower, self.upper))
        return jnp.clip(point, lowest, highest)


class Orthant(MirrorMap):
    """``x ≥ 0`` with the logarithm: unnormalised exponentiated gradient. Zeros stay zero."""

    def mirror(self, x: Array) -> Array:
        return log_or_minus_inf(x)

    def inverse(self, dual: Array) -> Array:
        return jnp.exp(dual)

    def contains(self, x: Array) -> Array:
        return (x >= 0) & (x < jnp.inf)

    def approach(self, x: Array, point: Array, dual: Array) -> Array:
        # `x + (point − x)` would round a weight that falls far to 0, which means masked.
        floor = jnp.maximum(
            x * _resolution(x), max(SMALLEST_WEIGHT, float(jnp.finfo(x.dtype).tiny))
        )
        return jnp.where(self._is_zero(dual), 0, jnp.maximum(point, floor))

    def _is_zero(self, dual: Array) -> Array:
        return dual == -jnp.inf


class Simplex(Orthant):
    """Distributions along ``axis``, with log-weights as the dual: exponentiated gradient."""

    axis: int = static(default=-1)

    def inverse(self, dual: Array) -> Array:
        return gibbs(-dual, axis=self.axis)

    def contains(self, x: Array) -> Array:
        return self.accepts(x, x / self._sum(x))

    def accepts(self, x: Array, expected: Array) -> Array:
        # Zeroing weights is allowed without renormalising. Any other change of the sum is not.
        total = self._sum(jnp.where(super().contains(x), x, jnp.nan))
        unmasked = self._sum(jnp.where(x == 0, 0, expected))
        error = jnp.fmin(jnp.abs(total - 1), jnp.abs(total / unmasked - 1))
        return error <= _sum_tolerance(x)

    def advance(self, dual: Array, lost: Array, move: Array) -> tuple[Array, Array, Array]:
        move = jnp.where(self._is_zero(dual), 0, move)
        logs = (dual - move) + jnp.clip(lost, -_MOST_LOST, _MOST_LOST)
        weights = jnp.exp(jnp.minimum(logs, 2 * _MODEST))
        total = self._sum(weights)

        def modestly() -> tuple[Array, Array, Array]:
            net, rest = two_sum(move, jnp.log(total))
            new, rounding = two_sum(dual, lost - net)
            return new, rounding - rest, weights / total

        is_modest = for_all(jnp.abs(jnp.log(lax.stop_gradient(total))) < _MODEST)
        return lax.cond(is_modest, modestly, lambda: self._advance_far(dual, lost, move))

    def _advance_far(self, dual: Array, lost: Array, move: Array) -> tuple[Array, Array, Array]:
        # What all weights share does not move them, and would swamp the rounding that is kept.
        shared = jnp.min(jnp.where(self._is_zero(dual), jnp.inf, move), self.axis, keepdims=True)
        dual, lost, _ = super().advance(dual, lost, move - lax.stop_gradient(shared))
        peak = jnp.max(lax.stop_gradient(dual), self.axis, keepdims=True)
        weights = jnp.exp(dual - peak + jnp.clip(lost, -_MOST_LOST, _MOST_LOST))
        total = self._sum(weights)
        return *two_sum(dual, lost - (peak + jnp.log(total))), weights / total

    def _sum(self, x: Array) -> Array:
        return jnp.sum(x, states_axis("params", x.shape, self.axis), float_dtype(x), keepdims=True)


class PenalisedSimplex(Simplex):
    """Distributions with any penalty's divergence. The weights are their own dual coordinates."""

    penalty: Penalty = dataclasses.field(kw_only=True)

    def mirror(self, x: Array) -> Array:
        return x

    def _is_zero(self, dual: Array) -> Array:
        return dual == 0

    def pull(self, dual: Array, prior: Array | None) -> tuple[Array, Any]:
        prior = jnp.ones_like(dual) if prior is None else prior
        prior = prior / self._sum(prior)
        inside = self.penalty.support(prior)
        pull, curvature = value_and_slope(
            lambda q: self.penalty.mirror(q, jnp.where(inside, prior, 1)), dual
        )
        _, own_curvature = value_and_slope(lambda q: self.penalty.mirror(q, dual), dual)
        ratio = jnp.where(inside & (dual > SMALLEST_WEIGHT), curvature / own_curvature, 1)
        stiffness = jnp.nanmax(lax.stop_gradient(ratio), self.axis, keepdims=True, initial=1)
        return jnp.where(inside, pull, jnp.inf), stiffness

    def advance(self, dual: Array, lost: Array, move: Array) -> tuple[Array, Array, Array]:
        move = jnp.where(self.penalty.support(dual), move, 0)
        point = gibbs(move, prior=dual, penalty=self.penalty, axis=self.axis)
        # Where a zero could never grow again, a step must not produce one.
        is_trapped = ~self.penalty.support(point) & (dual > 0) & (move < jnp.inf)
        point = jnp.where(is_trapped, SMALLEST_WEIGHT, point)
        return point, lost, point


class DensityMatrix(MirrorMap):
    """Symmetric positive semi-definite matrices of trace 1, on the last two axes.

    The map is the matrix logarithm, which gives matrix exponentiated gradient. An eigenvalue too
    small to be told from 0 starts at the rounding level, and can grow.
    """

    def mirror(self, x: Array) -> Array:
        return _matrix_function(lambda values: jnp.log(jnp.maximum(values, _resolution(values))), x)

    def inverse(self, dual: Array) -> Array:
        power = _matrix_function(jnp.exp, dual)
        return power / _trace(power)

    def contains(self, x: Array) -> Array:
        if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
            raise ValueError(f"params has shape {x.shape}. Pass square matrices, (..., n, n).")
        least = linalg.eigvalsh(x.astype(float_dtype(x)))[..., :1, None]
        skew = jnp.max(jnp.abs(x - x.mT), (-2, -1), keepdims=True)
        return jnp.maximum(jnp.abs(_trace(x) - 1), jnp.maximum(skew, -least)) <= _sum_tolerance(x)

    def has_moved(self, x: Array, expected: Array) -> Array:
        return ~jnp.all(jnp.abs(x - expected) <= _resolution(x), (-2, -1), keepdims=True)

    def advance(self, dual: Array, lost: Array, move: Array) -> tuple[Array, Array, Array]:
        dual, lost, _ = super().advance(dual, lost, (move + move.mT) / 2)
        log_trace = -min_free_energy(-linalg.eigvalsh(lax.stop_gradient(dual)))
        identity = jnp.eye(dual.shape[-1], dtype=dual.dtype)
        return super().advance(dual, lost, log_trace[..., None, None] * identity)


def _trace(x: Array) -> Array:
    return jnp.trace(x, axis1=-2, axis2=-1)[..., None, None]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _matrix_function(fn: Callable[[Array], Array], x: Array) -> Array:
    values, vectors = linalg.eigh(x)
    result = matmul(vectors * fn(values)[..., None, :], vectors.mT)
    return (result + result.mT) / 2


@_matrix_function.defjvp
def _matrix_function_jvp(fn: Callable[[Array], Array], primals: tuple, tangents: tuple) -> tuple:
    """Divided differences, which unlike the eigenvectors' derivative exist at equal eigenvalues."""
    (x,), (dx,) = primals, tangents
    values, vectors = linalg.eigh(x)
    images, slopes = value_and_slope(fn, values)
    rise, run = (a[..., :, None] - a[..., None, :] for a in (images, values))
    mean_slope = (slopes[..., :, None] + slopes[..., None, :]) / 2
    is_close = jnp.abs(rise) <= _resolution(x) ** 0.5 * jnp.abs(images[..., None, :])
    is_close |= is_close.mT
    ratio = jnp.where(is_close, mean_slope, rise / jnp.where(is_close, 1, run))
    rotated = matmul(matmul(vectors.mT, (dx + dx.mT) / 2), vectors)
    return _matrix_function(fn, x), matmul(matmul(vectors, ratio * rotated), vectors.mT)
