"""Damped Newton steps on the dual."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from fejax._base import kernels
from fejax._base.roots import find_root
from fejax._base.sharding import on_any_mesh
from fejax._base.solver import Solution, Status, first_status, is_traced, iterate, pursue
from fejax.core.penalties import KL
from fejax.maxent import newton
from fejax.maxent.dual import Dual, Weights
from fejax.maxent.features import SparseFeatures
from fejax.maxent.problem import Problem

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


def tolerance(dual: Dual) -> Array:
    """The relative residual that counts as a match."""
    default = 1e-5 if dual.lower.dtype == jnp.float32 else 1e-11
    return jnp.asarray(default if dual.tol is None else dual.tol, dual.lower.dtype)


def _error(dual: Dual, multipliers: Array, mean: Array, spread: Array) -> Array:
    goal = dual.goal(multipliers, mean)
    miss = jnp.abs(mean - goal)
    size = spread + dual.stiffness * jnp.abs(multipliers)
    return jnp.max(jnp.where(miss == 0, 0, miss / size))


def init(dual: Dual) -> State:
    """Start from the prior."""
    multipliers, scores = jnp.zeros_like(dual.lower), dual.first_scores
    weights = dual.weights(scores)
    mean, spread = dual.features.mean_and_spread(weights.probs)
    error = _error(dual, multipliers, mean, spread)
    is_valid = dual.base.is_valid.all() & (tolerance(dual) >= 0)
    status = first_status(
        (~is_valid, Status.INVALID),
        (~dual.has_room, Status.INFEASIBLE),
        (~jnp.isfinite(spread).all(), Status.INVALID),
        (error <= tolerance(dual) / 10, Status.CONVERGED),
    )
    no = jnp.bool(False)
    return State(
        multipliers,
        scores,
        jnp.zeros_like(error),
        weights,
        mean,
        spread,
        error,
        no,
        ~no,
        no,
        no,
        status=status,
        num_steps=jnp.int32(0),
    )


def step(dual: Dual, state: State) -> State:
    """One Newton step, with a search along it."""
    dual, tol = dual.widened(state.is_widened), tolerance(dual)
    gradient = state.mean - dual.goal(state.multipliers, state.mean)
    is_exact_target = dual.lower == dual.upper
    # An interval's multiplier keeps its sign within a step. At zero it may only go downhill.
    side = jnp.sign(jnp.where(state.multipliers == 0, -gradient, state.multipliers))
    is_free, side = is_exact_target | (side != 0), jnp.where(is_exact_target, 0, side)

    size, eps = jnp.minimum(state.error, 1), jnp.finfo(gradient.dtype).eps
    # Sparse products are rough, and indicators are collinear: multipliers must not drift far.
    is_sparse = isinstance(dual.features, SparseFeatures)
    least_damping = 256 * eps if is_sparse else eps**1.25
    model = newton.model(
        dual,
        state.weights.slopes,
        gradient,
        damping=size**1.5 / 1e4 + least_damping,
        tol=jnp.clip(jnp.sqrt(size), 0.01, 0.1),
        is_hard=state.is_hard,
    )
    direction = newton.direction(model, state.multipliers, gradient, side, is_free)
    direction = jnp.where(jnp.isfinite(direction).all(), direction, -gradient)
    room = newton.distance_to_zero(state.multipliers, direction, side)
    change = dual.features.scores(direction)
    longest = jnp.minimum(room.min(), jnp.where(state.may_extend, _LONGEST, 1))
    length = _search(dual, state, direction, change, gradient, longest)

    shift = state.weights.threshold
    multipliers = jnp.where(room <= length, 0, state.multipliers + length * direction)
    moved = multipliers, state.scores - shift + length * change, state.offset + shift
    pairs: Any = zip((0, dual.first_scores, 0), moved, strict=True)
    multipliers, scores, offset = (jnp.where(state.must_restart, first, x) for first, x in pairs)
    weights = dual.weights(scores)
    mean, spread = dual.features.mean_and_spread(weights.probs)
    # On the boundary the spread vanishes with the residual, so it has a floor.
    spread += tol**2 * state.first_spread
    error = _error(dual, multipliers, mean, spread)

    has_slowed = ~(error < state.error / 2)
    # Without a `tol`, a digit more is taken if it comes easily.
    is_done = (error <= tol) & (dual.tol is not None or (error <= tol / 10) | has_slowed)

    def disproves(multipliers: Array, scores: Array, threshold: Array) -> Array:
        margin = jnp.maximum(tol / 2, 4 * eps) * jnp.sum(jnp.abs(multipliers) * spread)
        return dual.shortfall(multipliers, scores, threshold) > margin

    untilted = scores + offset if dual.tilt is None else dual.features.scores(multipliers)
    is_infeasible = disproves(multipliers, untilted, weights.threshold + offset)
    is_infeasible = (
        ~is_done
        & ~state.must_restart
        & (is_infeasible | disproves(direction, change, change.max()))
    )
    # Targets that were computed from the features may contradict them by a rounding.
    must_restart = is_infeasible & ~state.is_widened
    # The tolerance of sparse features already covers the rounding of floats.
    is_overdue = (state.num_steps >= _PATIENCE) & (not is_sparse)
    status = first_status(
        (is_done, Status.CONVERGED), (is_infeasible & state.is_widened, Status.INFEASIBLE)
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
        # A long step along a flat direction overshoots the others, which a plain one mends.
        ~has_slowed | ~state.may_extend,
        state.is_widened | must_restart | is_overdue,
        must_restart,
        status=status,
        num_steps=state.num_steps + 1,
    )


def run(dual: Dual, max_steps: int) -> State:
    """The last iterate. It has no derivatives."""
    dual = lax.stop_gradient(dual).packed()
    return iterate(partial(step, dual), init(dual), max_steps)


def is_brief(problem: Problem, max_steps: int) -> bool:
    """Whether all the steps may run in one kernel, which Ctrl-C cannot stop."""
    return is_traced((problem, max_steps)) or _work(problem) * max_steps <= _MOST_WORK


def _work(problem: Problem) -> int:
    """About how many values a step computes. Without a closed form, weights need a search."""
    is_closed = isinstance(problem.penalty, KL) and problem.bounds is None
    return problem.features.work + problem.features.shape[0] * (16 if is_closed else 128)


def paced(name: str, problem: Problem, max_steps: int, is_kept: Any = None) -> State:
    """`run` in blocks, with a bar. ``is_kept`` marks the targets to match, if not all."""
    advance = partial(_advance, problem, is_kept)
    return pursue(name, advance, _begin(problem, is_kept), max_steps, _work(problem))


def _some_targets(problem: Problem, is_kept: Array | None) -> Dual:
    dual = Dual.of(problem).packed()
    if is_kept is None:
        return dual
    lower, upper = jnp.where(is_kept, dual.lower, -jnp.inf), jnp.where(is_kept, dual.upper, jnp.inf)
    return dual.replace(lower=lower, upper=upper)


@kernels.jit
@on_any_mesh
def _begin(problem: Problem, is_kept: Array | None) -> State:
    return init(_some_targets(problem, is_kept))


@kernels.jit
@on_any_mesh
def _advance(problem: Problem, is_kept: Array | None, state: State, max_steps: int) -> State:
    return iterate(partial(step, _some_targets(problem, is_kept)), state, max_steps)


def _search(
    dual: Dual, state: State, direction: Array, change: Array, gradient: Array, longest: Array
) -> Array:
    """Where Φ stops falling. It uses slopes, which stay accurate when values no longer differ."""
    first_slope = jnp.sum(gradient * direction)
    stiffness = jnp.sum(dual.stiffness * direction**2)
    log_longest = jnp.log(longest)

    def newton_step(log_length: Array) -> tuple[Array, Array]:
        length = jnp.exp(log_length)
        weights = dual.weights(state.scores - state.weights.threshold + length * change)
        rise = jnp.sum((weights.probs - state.weights.probs) * change) + length * stiffness
        curvature = jnp.sum(change * dual.curvature_along(weights.slopes, change)) + stiffness
        share = 1 + rise / first_slope
        share = jnp.where((share > 0) & (log_length >= log_longest), 0, share)
        move = jnp.log1p(-share * first_slope / (length * jnp.maximum(curvature, 0)))
        # Far past the minimum the slope is flat, and Newton's step would lead to behind the start.
        move = jnp.where(share < 0, jnp.fmax(move, jnp.minimum(-jnp.log1p(-share), -1)), move)
        move = jnp.where(jnp.abs(share) <= _SLOPE_LEFT, jnp.clip(move, -0.2, 0.2), move)
        # The search takes the residual's sign for its step, which must not pass the longest.
        return share, jnp.minimum(move, log_longest - log_length)

    start, shortest = jnp.minimum(0, log_longest), jnp.full_like(longest, _LOG_SHORTEST)
    log_length = find_root(newton_step, start, shortest, log_longest, _SLOPE_LEFT, 40).value
    length = jnp.where(log_length >= log_longest - 1e-5, longest, jnp.exp(log_length))
    return jnp.where(first_slope < 0, length, 0)
