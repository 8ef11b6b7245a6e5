"""Newton's direction for the dual: by Cholesky, or by conjugate gradients for many features."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.sparse.linalg import cg

from fejax._base import linalg
from fejax._base.numerics import positive_or_one
from fejax.maxent.dual import Dual
from fejax.maxent.features import Features, SparseFeatures

# Above this many features, the Hessian is never formed.
_LARGEST_HESSIAN = 512
_MAX_CG_STEPS, _MAX_REFINEMENTS = 500, 20
# A Hessian from this many rows per feature is good to a few percent, if the weights are even.
_ROWS_PER_FEATURE = 1024
_LEAST_STRIDE = 8
_MAX_PINNING_STEPS = 16


class Model(NamedTuple):
    """A damped Hessian ``H``: ``times(v)``, and ``solve(b, is_free)`` on some coordinates only."""

    times: Callable[[Array], Array]
    solve: Callable[[Array, Array], Array]


def model(
    dual: Dual, slopes: Array, gradient: Array, damping: Any, tol: Any, is_hard: Any
) -> Model:
    """Φ's Hessian, with ``damping`` times each feature's mean square added to its diagonal.

    Args:
        dual: The problem.
        slopes: ``∂q/∂score``.
        gradient: Gives a size to features on which no weight can move.
        damping: Keeps steps short in directions that collinearity leaves flat.
        tol: The relative residual at which conjugate gradients stop.
        is_hard: Whether to spare no effort. Otherwise a tall matrix is only sampled, and the
            Cholesky solution stands as it is.
    """
    features = dual.features
    is_formed = not isinstance(features, SparseFeatures) and features.shape[1] <= _LARGEST_HESSIAN
    if is_formed:
        hessian, squares = _dense_hessian(features, slopes, is_hard)
        hessian += jnp.diag(dual.stiffness)
    else:
        squares = features.sum(slopes, jnp.square)
    limits = jnp.finfo(squares.dtype)
    diagonal = jnp.maximum(squares, gradient**2) + dual.stiffness
    diagonal = jnp.where(diagonal > limits.tiny**0.75, diagonal, 1)
    # Enough to outweigh the rounding in a Hessian that was formed.
    ridge = damping + 4 * limits.eps * features.shape[1] ** 0.5

    def exactly_times(v: Array) -> Array:
        return dual.hessian_times(slopes, v) + damping * diagonal * v

    def solve(b: Array, is_free: Array) -> Array:
        unit = jnp.where(is_free, lax.rsqrt(diagonal), 0)

        def iteratively(max_steps: Any, precondition: Any = None) -> Array:
            def times(v: Array) -> Array:
                return unit * exactly_times(unit * v)

            return cg(times, unit * b, tol=tol, maxiter=max_steps, M=precondition)[0]

        if not is_formed:
            return unit * iteratively(_MAX_CG_STEPS)
        matrix = hessian * unit * unit[:, None] + jnp.diag(jnp.where(is_free, ridge, 1))
        directly = partial(linalg.solve_cholesky, linalg.cholesky(matrix))
        # Forming the Hessian squares the features' condition number; products with them do not.
        # Under vmap both branches run, so the limit on steps also says whether any are wanted.
        refined = partial(iteratively, jnp.where(is_hard, _MAX_REFINEMENTS, 0), directly)
        return unit * lax.cond(is_hard, refined, lambda: directly(unit * b))

    return Model(exactly_times, solve)


def _dense_hessian(features: Features, slopes: Array, exact: Any) -> tuple[Array, Array]:
    def covariance(stride: int) -> tuple[Array, Array]:
        sample, weights = features.every(stride), slopes[::stride]
        total = positive_or_one(weights.sum())
        mean, gram = sample.sum(weights) / total, sample.gram(weights) / total
        return (gram - jnp.outer(mean, mean)) * slopes.sum(), jnp.diagonal(gram) * slopes.sum()

    stride = features.shape[0] // (_ROWS_PER_FEATURE * features.shape[1])
    if stride < _LEAST_STRIDE or exact is True:
        return covariance(1)
    return lax.cond(exact, lambda: covariance(1), lambda: covariance(stride))


def distance_to_zero(multipliers: Array, direction: Array, side: Array) -> Array:
    """The step at which each multiplier would leave its ``side``; 0 marks one that has none."""
    return jnp.where(side * direction < 0, -multipliers / positive_or_one(direction), jnp.inf)


def direction(
    model: Model, multipliers: Array, gradient: Array, side: Array, is_free: Array
) -> Array:
    """Minimise the quadratic model, while each interval's multiplier keeps its sign.

    Those that reach zero are pinned there and the rest are solved for again. Every round lowers
    the model, so the result leads downhill.
    """

    def value(move: Array) -> tuple[Array, Array]:
        product = model.times(move)
        return jnp.sum(move * (gradient + product / 2)), gradient + product

    def pin(move: Array, change: Array, room: Array, is_free: Array) -> tuple:
        candidates = []
        for length in (jnp.ones(()), jnp.min(room)):
            is_pinned = room <= length
            trial = jnp.where(is_pinned, -multipliers, move + length * change)
            candidates.append((*value(trial), trial, is_free & ~is_pinned))
        # Pinning all at once is quicker, but only pinning the first is sure to be downhill.
        at_once, first = candidates
        _, *chosen = (
            jnp.where(at_once[0] < first[0], a, b) for a, b in zip(*candidates, strict=True)
        )
        return tuple(chosen)

    def next_round(state: tuple) -> tuple:
        slope, move, is_free, _, count = state
        change = -model.solve(slope, is_free)
        room = distance_to_zero(multipliers + move, change, side)
        is_blocked = jnp.min(room) < 1
        full = slope, move + change, is_free
        return (
            *lax.cond(is_blocked, lambda: pin(move, change, room, is_free), lambda: full),
            is_blocked,
            count + 1,
        )

    start = gradient, jnp.zeros_like(gradient), is_free, True, 0
    return lax.while_loop(lambda s: s[3] & (s[4] < _MAX_PINNING_STEPS), next_round, start)[1]
