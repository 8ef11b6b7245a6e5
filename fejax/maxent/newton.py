"""Newton's method on the dual: ``λ ← λ − t·H⁻¹(E_q[z] − targets)``, for ``q = gibbs(−λ·z)``.

``H`` is the covariance of the features under ``∂q/∂score``, which for KL is ``q``. It is solved by
Cholesky's method, or by conjugate gradients for many features, and ``t`` comes from a line search.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import host, kernels, triangular
from fejax._base.derivatives import with_derivatives_of
from fejax._base.implicit import conjugate_gradients
from fejax._base.numerics import is_traced, matmul, namespace, positive_or_one, without_gradient
from fejax._base.roots import find_root
from fejax._base.sharding import (
    on_any_mesh,
    on_its_device,
)
from fejax._base.solver import Solution, Status, first_status, iterate, pursue
from fejax.core.penalties import KL
from fejax.maxent.dual import Dual, Problem, Weights
from fejax.maxent.features import Features, SparseFeatures, identity

# Steps are searched for between e^-60 times Newton's and this multiple of it.
_LOG_SHORTEST, _LONGEST = -60.0, 16.0
# The search ends when the slope along the step has fallen to this share of its first value.
_SLOPE_LEFT = 0.1
# Far from the solution, slow progress says nothing about the Hessian.
_FIRST_STEPS = 5
# After this many steps, the targets are taken to be out of reach by a rounding, and are widened.
_PATIENCE = 30
# A core computes this many values in about a second.
_MOST_WORK = 2**29
# Above this many features, the Hessian is never formed.
_LARGEST_HESSIAN = 512
_MAX_CG_STEPS, _MAX_REFINEMENTS = 500, 20
# A Hessian from this many rows per feature is good to a few percent, if the weights are even.
_ROWS_PER_FEATURE = 1024
_LEAST_STRIDE = 8
_MAX_PINNING_STEPS = 16


class State(Solution):
    """An iterate, in the solver's own units. Pass it to `result` to read it.

    Attributes:
        multipliers: ``λ``.
        scores: ``λ·z + tilt − offset``, updated by increments so that it can be finer than ``λ``.
        offset: Keeps the scores small near the threshold, where sparse weights need their digits.
        weights: The distribution that has these scores.
        mean: Its mean of ``z``.
        first_spread: The prior's mean of ``|z|``.
        error: The largest residual, relative to its feature's spread.
        is_hard: Whether progress has been slow, so that rough Hessians will not do.
        may_extend: Whether the next step may be longer than Newton's.
        is_widened: Whether the targets have been widened by their rounding.
        must_restart: Whether that has only just happened.
    """

    multipliers: Array
    scores: Array
    offset: Array
    weights: Weights
    mean: Array
    first_spread: Array
    error: Array
    is_hard: Array
    may_extend: Array
    is_widened: Array
    must_restart: Array


@on_its_device
@kernels.jit
@on_any_mesh
def init(problem: Problem) -> State:
    """The first iterate for a problem from `pose`: the prior."""
    return _first(Dual.of(problem).packed())


@on_its_device
@kernels.jit
@on_any_mesh
def step(state: State, problem: Problem) -> State:
    """One step of `fit`. Go on while ``state.status == Status.RUNNING``."""
    return _step(Dual.of(problem).packed(), state)


def _step(dual: Dual, state: State, is_plain: bool = False) -> State:
    """One Newton step, with a search along it.

    A plain one compiles nothing for intervals, ill-conditioning or targets that are out of reach.
    It ends STALLED when it runs out of patience, or in NumPy as soon as it finds them so.
    """
    xp = namespace(state.mean)
    dual, tol = dual.exact() if is_plain else dual.widened(state.is_widened), tolerance(dual)
    gradient = state.mean - dual.goal(state.multipliers, state.mean)
    is_exact_target = is_plain or dual.lower == dual.upper
    # An interval's multiplier keeps its sign within a step. At zero it may only go downhill.
    side = xp.sign(xp.where(state.multipliers == 0, -gradient, state.multipliers))
    is_free, side = is_exact_target | (side != 0), xp.where(is_exact_target, 0, side)

    size, eps = xp.minimum(state.error, 1), np.finfo(gradient.dtype).eps
    # Indicators are collinear, and the rounding of sparse products would move λ along that line.
    is_sparse = isinstance(dual.features, SparseFeatures)
    least_damping = 256 * eps if is_sparse else eps**1.25
    hessian = damped_hessian(
        dual,
        state.weights.slopes,
        gradient,
        damping=size**1.5 / 1e4 + least_damping,
        # Solving for more digits than are missing would only chase the rounding.
        tol=xp.maximum(xp.clip(xp.sqrt(size), 0.01, 0.1), xp.minimum(tol / size / 40, 0.3)),
        is_hard=state.is_hard,
        may_refine=not is_plain,
    )
    if is_plain:
        direction = -hessian.solve(gradient, is_free)
    else:
        direction = _direction(hessian, state.multipliers, gradient, side, is_free)
    direction = xp.where(xp.isfinite(direction).all(), direction, -gradient)
    room = _distance_to_zero(state.multipliers, direction, side)
    change = dual.features.scores(direction)
    longest = xp.minimum(room.min(), xp.where(state.may_extend, _LONGEST, 1)).astype(size.dtype)
    length = _search(dual, state, direction, change, gradient, longest)

    shift = state.weights.threshold
    multipliers = xp.where(room <= length, 0, state.multipliers + length * direction)
    moved = multipliers, state.scores - shift + length * change, state.offset + shift
    first: Any = 0, dual.first_scores, 0
    multipliers, scores, offset = (
        moved if is_plain else host.where(state.must_restart, first, moved)
    )
    weights = dual.weights(scores)
    mean, spread = dual.features.mean_and_spread(weights.probs)
    # On the boundary the spread vanishes with the residual, so it has a floor.
    spread += tol**2 * state.first_spread
    error = _error(dual, multipliers, mean, spread)

    has_slowed = ~(error < state.error / 2)
    # Without a `tol`, go on to a tenth of the default while the error is still halving.
    is_done = (error <= tol) & (dual.tol is not None or (error <= tol / 10) | has_slowed)

    def disproves(multipliers: Array, scores: Array, threshold: Array) -> Array:
        margin = xp.maximum(tol / 2, 4 * eps) * xp.sum(xp.abs(multipliers) * spread)
        return dual.shortfall(multipliers, scores, threshold) > margin

    is_infeasible: Any = np.False_
    if not is_plain or (xp is np and has_slowed):
        untilted = scores + offset if dual.tilt is None else dual.features.scores(multipliers)
        is_infeasible = disproves(multipliers, untilted, weights.threshold + offset)
        is_infeasible |= disproves(direction, change, change.max())
        is_infeasible &= ~is_done & ~state.must_restart
    # Targets that were computed from the features may contradict them by a rounding.
    must_restart = is_infeasible & ~state.is_widened
    # The tolerance of sparse features already covers the rounding of floats.
    is_overdue = (state.num_steps >= _PATIENCE) & (is_plain or not is_sparse)
    status = first_status(
        (is_done, Status.CONVERGED),
        (is_infeasible & state.is_widened, Status.INFEASIBLE),
        (is_plain and is_overdue | is_infeasible, Status.STALLED),
    )
    return State(
        multipliers,
        scores,
        offset,
        weights,
        mean,
        state.first_spread,
        error,
        state.is_hard | (has_slowed & ((error < 0.1) | (state.num_steps >= _FIRST_STEPS))),
        # A long step along a flat direction overshoots in the others, so a plain step follows.
        ~has_slowed | ~state.may_extend,
        state.is_widened | must_restart | is_overdue,
        must_restart,
        status=status,
        num_steps=state.num_steps + 1,
    )


def _first(dual: Dual) -> State:
    xp = namespace(dual.lower)
    multipliers, scores = xp.zeros_like(dual.lower), dual.first_scores
    weights = dual.weights(scores)
    mean, spread = dual.features.mean_and_spread(weights.probs)
    error = _error(dual, multipliers, mean, spread)
    is_valid = dual.is_valid & (tolerance(dual) >= 0)
    status = first_status(
        (~is_valid, Status.INVALID),
        (~dual.has_room, Status.INFEASIBLE),
        (~xp.isfinite(spread).all(), Status.INVALID),
        (error <= tolerance(dual) / 10, Status.CONVERGED),
    )
    offset, no, zero = xp.zeros_like(error), xp.bool(False), xp.int32(0)
    point = multipliers, scores, offset, weights, mean, spread, error
    return State(*point, no, ~no, no, no, status=status, num_steps=zero)


def tolerance(dual: Dual) -> Array:
    """The relative residual that counts as a match."""
    default = 1e-5 if dual.lower.dtype == jnp.float32 else 1e-11
    tol = default if dual.tol is None else dual.tol
    return namespace(dual.lower).asarray(tol, dual.lower.dtype)


def _error(dual: Dual, multipliers: Array, mean: Array, spread: Array) -> Array:
    xp = namespace(mean)
    goal = dual.goal(multipliers, mean)
    miss = xp.abs(mean - goal)
    size = spread + dual.stiffness * xp.abs(multipliers)
    return xp.max(xp.where(miss == 0, 0, miss / size))


def run(dual: Dual, max_steps: int, state: State | None = None, is_plain: bool = False) -> State:
    """The last iterate. It has no derivatives."""
    dual = without_gradient(dual).packed()
    return iterate(partial(_step, dual, is_plain=is_plain), state or _first(dual), max_steps)


def paced(name: str, problem: Problem, max_steps: int) -> State:
    """`run` in blocks, with a bar between them."""
    return pursue(name, partial(_advance, problem), init(problem), max_steps, _work(problem))


@kernels.jit
@on_any_mesh
def _advance(problem: Problem, state: State, max_steps: int) -> State:
    return run(Dual.of(problem), max_steps, state)


def is_brief(problem: Problem, max_steps: int) -> bool:
    """Whether all the steps may run in one kernel, which Ctrl-C cannot stop."""
    return is_traced((problem, max_steps)) or _work(problem) * max_steps <= _MOST_WORK


def _work(problem: Problem) -> int:
    """About how many values a step computes. Without a closed form, weights need a search."""
    is_closed = isinstance(problem.penalty, KL) and problem.bounds is None
    return problem.features.work + problem.features.shape[0] * (16 if is_closed else 128)


def _search(
    dual: Dual, state: State, direction: Array, change: Array, gradient: Array, longest: Array
) -> Array:
    """Where Φ stops falling. It uses slopes, which stay accurate when values no longer differ."""
    xp = namespace(gradient)
    first_slope = xp.sum(gradient * direction)
    stiffness = xp.sum(dual.stiffness * direction**2)
    log_longest = xp.log(longest)

    def newton_step(log_length: Array) -> tuple[Array, Array]:
        length = xp.exp(log_length)
        weights = dual.weights(state.scores - state.weights.threshold + length * change)
        rise = xp.sum((weights.probs - state.weights.probs) * change) + length * stiffness
        curvature = xp.sum(change * dual.curvature_along(weights.slopes, change)) + stiffness
        share = 1 + rise / first_slope
        share = xp.where((share > 0) & (log_length >= log_longest), 0, share)
        move = xp.log1p(-share * first_slope / (length * xp.maximum(curvature, 0)))
        # Far past the minimum the slope is flat, and Newton's step would lead to behind the start.
        move = xp.where(share < 0, xp.fmax(move, xp.minimum(-xp.log1p(-share), -1)), move)
        move = xp.where(xp.abs(share) <= _SLOPE_LEFT, xp.clip(move, -0.2, 0.2), move)
        # The search takes the residual's sign for its step, which must not pass the longest.
        return share, xp.minimum(move, log_longest - log_length)

    start, shortest = xp.minimum(0, log_longest), xp.full_like(longest, _LOG_SHORTEST)
    log_length = find_root(newton_step, start, shortest, log_longest, _SLOPE_LEFT, 40).value
    length = xp.where(log_length >= log_longest - 1e-5, longest, xp.exp(log_length))
    return xp.where(first_slope < 0, length, 0)


class Hessian(NamedTuple):
    """A damped Hessian ``H``: ``times(v)``, and ``solve(b, is_free)`` on some coordinates only."""

    times: Callable[[Array], Array]
    solve: Callable[[Array, Array], Array]


def damped_hessian(
    dual: Dual,
    slopes: Array,
    gradient: Array,
    damping: Any,
    tol: Any,
    is_hard: Any,
    may_refine: bool = True,
) -> Hessian:
    """Φ's Hessian, with ``damping`` times each feature's mean square added to its diagonal.

    Args:
        dual: The problem.
        slopes: ``∂q/∂score``.
        gradient: Gives a size to features on which no weight can move.
        damping: Keeps steps short in directions that collinearity leaves flat.
        tol: The relative residual at which conjugate gradients stop.
        is_hard: Whether to spare no effort. Otherwise a tall matrix is only sampled, and the
            Cholesky solution stands as it is.
        may_refine: If not, it always does.
    """
    xp = namespace(slopes)
    features = dual.features
    is_formed = not isinstance(features, SparseFeatures) and features.shape[1] <= _LARGEST_HESSIAN
    if is_formed:
        hessian, squares = _dense_hessian(features, slopes, is_hard)
        hessian += xp.diag(dual.stiffness)
    else:
        squares = features.sum(slopes, xp.square)
    limits = np.finfo(squares.dtype)
    diagonal = xp.maximum(squares, gradient**2) + dual.stiffness
    diagonal = xp.where(diagonal > limits.tiny**0.75, diagonal, 1)
    # Enough to outweigh the rounding in a Hessian that was formed.
    ridge = damping + 4 * limits.eps * features.shape[1] ** 0.5

    def exactly_times(v: Array) -> Array:
        return dual.hessian_times(slopes, v) + damping * diagonal * v

    def solve(b: Array, is_free: Array) -> Array:
        unit = xp.where(is_free, diagonal**-0.5, 0)

        def iteratively(max_steps: Any, guess: Callable[[Array], Array]) -> Array:
            def times(v: Array) -> Array:
                return unit * exactly_times(unit * v)

            # The squares of `b` itself may underflow.
            size = positive_or_one(xp.abs(unit * b).max())
            return size * conjugate_gradients(times, unit * b / size, tol, max_steps, guess)

        if not is_formed:
            return unit * iteratively(_MAX_CG_STEPS, identity)
        matrix = hessian * unit * unit[:, None] + xp.diag(xp.where(is_free, ridge, 1))
        root = triangular.inverse_cholesky(matrix, xp.full_like(unit, ridge / 2))

        def directly(v: Array) -> Array:
            return matmul(matmul(root, v), root)

        # Forming the Hessian squares the features' condition number; products with them do not.
        # Under vmap both branches run, so the limit on steps also says whether any are wanted.
        refined = partial(iteratively, is_hard * _MAX_REFINEMENTS, directly)
        return unit * host.cond(may_refine and is_hard, refined, lambda: directly(unit * b))

    return Hessian(exactly_times, solve)


def _dense_hessian(features: Features, slopes: Array, exact: Any) -> tuple[Array, Array]:
    xp = namespace(slopes)

    def covariance(stride: int) -> tuple[Array, Array]:
        sample, weights = features.every(stride), slopes[::stride]
        total = positive_or_one(weights.sum())
        mean, gram = sample.sum(weights) / total, sample.gram(weights) / total
        return (gram - xp.outer(mean, mean)) * slopes.sum(), xp.diagonal(gram) * slopes.sum()

    stride = features.shape[0] // (_ROWS_PER_FEATURE * features.shape[1])
    if stride < _LEAST_STRIDE or exact is True:
        return covariance(1)
    return host.cond(exact, lambda: covariance(1), lambda: covariance(stride))


def _distance_to_zero(multipliers: Array, direction: Array, side: Array) -> Array:
    """The step at which each multiplier would leave its ``side``; 0 marks one that has none."""
    xp = namespace(direction)
    return xp.where(side * direction < 0, -multipliers / positive_or_one(direction), np.inf)


def _direction(
    hessian: Hessian, multipliers: Array, gradient: Array, side: Array, is_free: Array
) -> Array:
    """Minimise the quadratic model, while each interval's multiplier keeps its sign.

    Those that reach zero are pinned there and the rest are solved for again. Every round lowers
    the model, so the result leads downhill.
    """

    def value(move: Array) -> tuple[Array, Array]:
        product = hessian.times(move)
        return jnp.sum(move * (gradient + product / 2)), gradient + product

    def pin(move: Array, change: Array, room: Array, is_free: Array) -> tuple:
        candidates = []
        for length in (jnp.ones(()), jnp.min(room)):
            is_pinned = room <= length
            trial = jnp.where(is_pinned, -multipliers, move + length * change)
            candidates.append((*value(trial), trial, is_free & ~is_pinned))
        # Pinning all at once is quicker, but only pinning the first is sure to be downhill.
        at_once, first = candidates
        return jax.tree.map(partial(jnp.where, at_once[0] < first[0]), at_once[1:], first[1:])

    def next_round(state: tuple) -> tuple:
        slope, move, is_free, _, count = state
        change = -hessian.solve(slope, is_free)
        room = _distance_to_zero(multipliers + move, change, side)
        is_blocked = jnp.min(room) < 1
        full = slope, move + change, is_free
        moved = lax.cond(is_blocked, lambda: pin(move, change, room, is_free), lambda: full)
        return *moved, is_blocked, count + 1

    start = gradient, jnp.zeros_like(gradient), is_free, True, 0
    return lax.while_loop(lambda s: s[3] & (s[4] < _MAX_PINNING_STEPS), next_round, start)[1]


def matched_targets(multipliers: Array, dual: Dual, state: State) -> tuple[Any, Any]:
    """For `as_root`: the multipliers of the targets that bind keep Φ's gradient at zero."""
    is_active = (dual.lower == dual.upper) | (state.multipliers != 0)

    def weights(dual: Dual) -> Weights:
        return dual.weights(with_derivatives_of(Dual.scores, state.scores, dual, multipliers))

    def gradient(dual: Dual) -> Array:
        mean = dual.features.sum(weights(dual).probs)
        return jnp.where(is_active, mean - dual.goal(multipliers, mean), 0)

    return gradient, inverse_hessian(dual, weights(dual).slopes, is_active)


def inverse_hessian(dual: Dual, slopes: Array, is_active: Array) -> Callable[[Array], Array]:
    """The product with the inverse of Φ's Hessian in the active multipliers. It has derivatives."""

    def hessian(v: Array) -> Array:
        return jnp.where(is_active, dual.hessian_times(slopes, jnp.where(is_active, v, 0)), 0)

    constant = lax.stop_gradient(dual)
    zeros, tol = jnp.zeros_like(dual.lower), tolerance(constant)
    # With less, rounding would carry the solution far along a line of collinear indicators.
    eps = jnp.finfo(zeros.dtype).eps
    damping = 4 * eps if isinstance(dual.features, SparseFeatures) else eps**1.25
    rough = damped_hessian(constant, lax.stop_gradient(slopes), zeros, damping, tol, is_hard=True)

    def solve(times: Any, b: Array) -> Array:
        return rough.solve(b, is_active)

    return lambda push: lax.custom_linear_solve(hessian, push, solve, symmetric=True)
