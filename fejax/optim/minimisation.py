"""Smooth minimisation over the simplex, by the steps ``w ← gibbs(∇f, 1/step size, prior=w)``.

The penalty is `Euclidean` or `KL` in turn. Step sizes are Barzilai and Borwein's (1988), and a step
is accepted by the non-monotone rule of Grippo, Lampariello and Lucidi (1986).
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from fejax._base import callables, inputs
from fejax._base.callables import Traced, trace_scalar
from fejax._base.implicit import as_minimum, as_root, solve_positive
from fejax._base.inputs import ArrayLike
from fejax._base.numerics import difference, log_ratio
from fejax._base.solver import Solution, Status, first_status, has_answer, iterate, pursue, report
from fejax.core.free_energy import gibbs
from fejax.core.penalties import Euclidean
from fejax.optim.maps import SMALLEST_WEIGHT

# A step may not rise above the largest of this many latest values.
_MEMORY = 10
# Steps in which the gap must halve: before the other geometry gets a turn, and before giving up.
_TURN, _PATIENCE = 15, 150
# A step that multiplies the gap by this much has run into a barrier at the boundary.
_BARRIER = 1e3


class Minimum(Solution):
    """The result of `minimize`.

    Attributes:
        params: The minimiser.
        value: The objective there.
        gap: The Frank-Wolfe gap. For a convex objective, ``value − gap`` is a lower bound.
    """

    params: Array
    value: Array
    gap: Array


class MinimizeState(Minimum):
    """A `Minimum` so far, with what `step` needs to go on.

    Attributes:
        gradient: The gradient at ``params``.
        scale: The size of the objective's variation.
        tol: The gap to reach, or None for the least that rounding reliably allows.
        step_sizes: The next step size with the Euclidean penalty, and with KL.
        uses_kl: Whose turn it is.
        recent_values: The latest values of the objective.
        best_gap: The gap when it had last halved.
        steps_since_best: How long ago that was.
    """

    gradient: Array
    scale: Array
    tol: Array | None
    step_sizes: Array
    uses_kl: Array
    recent_values: Array
    best_gap: Array
    steps_since_best: Array


def minimize(
    fun: Callable[..., Array],
    init: ArrayLike,
    *,
    args: tuple = (),
    tol: ArrayLike | None = None,
    max_steps: int = 10_000,
) -> Minimum:
    """Minimise a smooth ``fun(weights, *args)`` over weights that sum to 1 along the last axis.

    Each step is a mirror-descent step whose size comes from the last change in the gradient.
    Euclidean steps find sparse minimisers quickly, and KL steps find tiny weights; whichever
    stops making progress hands over to the other. The value and the minimiser are differentiable
    in ``args`` and in what ``fun`` closes over.

    Args:
        fun: Returns a scalar. If it is not convex, the result is a stationary point.
        init: Weights to start from. A zero here may become positive.
        args: Further arguments of ``fun``.
        tol: The Frank-Wolfe gap ``Σ w·∇f − min ∇f`` at which to stop, in the units of ``fun``.
            By default it is near the rounding level: about 1e-5 of ``fun``'s variation in float32.
        max_steps: The limit on steps, each of which evaluates ``fun`` and its gradient once.

    Example:
        >>> target = jnp.array([0.9, 0.5, -1.0])
        >>> print(minimize(lambda w: jnp.sum((w - target) ** 2), jnp.ones(3) / 3).params)
        [0.7 0.3 0. ]
    """
    start, tol = _checked(init, tol)
    traced = jax.device_put(trace_scalar("fun", fun, start, args=args))
    work = traced.program.width + sum(leaf.size for leaf in jax.tree.leaves(traced))
    state = _init(traced, start, tol)
    state = pursue("minimize", partial(_advance, traced), state, max_steps, work)
    invalid = (
        "fun or its gradient is not finite at init, or init is not a distribution. Start from "
        "positive weights that sum to 1, and check args for NaN."
    )
    return report("minimize", _conclude(traced, state), {Status.INVALID: lambda: invalid})


def init(
    fun: Callable[..., Array], params: ArrayLike, *, args: tuple = (), tol: ArrayLike | None = None
) -> MinimizeState:
    """The state from which `minimize` starts, for your own loop over `step`."""
    start, tol = _checked(params, tol)
    return _init(trace_scalar("fun", fun, start, args=args), start, tol)


def step(state: MinimizeState, fun: Callable[..., Array], *, args: tuple = ()) -> MinimizeState:
    """One step of `minimize`. Go on while ``state.status == Status.RUNNING``."""
    return _step(trace_scalar("fun", fun, state.params, args=args), state)


def _euclidean_step(state: MinimizeState, step_size: Array) -> Array:
    return gibbs(state.gradient, 1 / step_size, state.params, penalty=Euclidean())


def _kl_step(state: MinimizeState, step_size: Array) -> Array:
    mean = jnp.sum(state.params * state.gradient, -1, keepdims=True)
    loss = step_size * (state.gradient - mean)
    # Weights grow only linearly: near a barrier such as `−log w`, gradients have no bound.
    return gibbs(jnp.where(loss < 0, -jnp.log1p(-loss), loss), prior=state.params)


@callables.jit
def _step(fun: Traced, state: MinimizeState) -> MinimizeState:
    turn = state.uses_kl.astype(jnp.int32)
    trial = _interior(
        lax.cond(state.uses_kl, _kl_step, _euclidean_step, state, state.step_sizes[turn])
    )
    value, gradient, gap = _evaluate(fun, trial)

    move = trial - state.params
    slope_before, slope_after = (
        jnp.sum(move * _above_least(g)) for g in (state.gradient, gradient)
    )
    rounding = 8 * jnp.finfo(value.dtype).eps * jnp.abs(state.value)
    is_safe = jnp.isfinite(value) & (gap < _BARRIER * jnp.maximum(state.gap, state.scale))
    is_accepted = is_safe & (value <= state.recent_values.max() + slope_before / 1e4 + rounding)

    # Barzilai and Borwein's step in each geometry: the move's squared length over its curvature.
    lengths = jnp.stack([jnp.sum(move**2), jnp.sum(move * log_ratio(trial, state.params))])
    curvature = slope_after - slope_before
    fitted = jnp.where(curvature > 0, lengths / curvature, 16 * state.step_sizes)
    fitted = jnp.minimum(fitted, 1 / (SMALLEST_WEIGHT**0.5 * state.scale))
    shortened = state.step_sizes.at[turn].divide(4)

    moved = state.replace(
        params=trial,
        value=value,
        gap=gap,
        gradient=gradient,
        step_sizes=fitted,
        recent_values=jnp.roll(state.recent_values, 1).at[0].set(value),
    )
    state = jax.tree.map(
        partial(jnp.where, is_accepted), moved, state.replace(step_sizes=shortened)
    )
    has_halved = state.gap < state.best_gap / 2
    steps_since_best = jnp.where(has_halved, 0, state.steps_since_best + 1)
    hands_over = (steps_since_best % _TURN == _TURN - 1) | (~is_safe & ~state.uses_kl)
    state = state.replace(
        uses_kl=state.uses_kl ^ hands_over,
        best_gap=jnp.where(has_halved, state.gap, state.best_gap),
        steps_since_best=steps_since_best,
        num_steps=state.num_steps + 1,
    )
    return _with_status(state)


def _checked(params: ArrayLike, tol: ArrayLike | None) -> tuple[Array, Any]:
    params = inputs.as_distribution("init", params)
    inputs.states_axis("init", jnp.shape(params), -1)
    tol = None if tol is None else inputs.as_non_negative("tol", tol)
    return jnp.asarray(params, inputs.float_dtype(params)), tol


def _evaluate(fun: Traced, params: Array) -> tuple[Array, Array, Array]:
    """The value, the gradient and the Frank-Wolfe gap."""
    value, gradient = jax.value_and_grad(fun)(params)
    return value.astype(params.dtype), gradient, jnp.sum(params * _above_least(gradient))


def _above_least(gradient: Array) -> Array:
    return difference(gradient, jnp.min(gradient, -1, keepdims=True))


def _interior(weights: Array) -> Array:
    # At an exact 0, terms such as the entropy have no gradient, or a misleading one.
    return jnp.maximum(weights / jnp.sum(weights, -1, keepdims=True), SMALLEST_WEIGHT)


def _variation(fun: Traced, params: Array) -> Array:
    """The gap at a generic point, which unlike that at a warm start tells the objective's scale."""
    ramp = jnp.linspace(1, 3, params.shape[-1], dtype=params.dtype)
    gap = _evaluate(fun, _interior(jnp.broadcast_to(ramp, params.shape)))[2]
    return jnp.where(jnp.isfinite(gap), gap, _evaluate(fun, params)[2])


@callables.jit
def _init(fun: Traced, params: Array, tol: Array | None) -> MinimizeState:
    is_valid = inputs.is_distribution(params, -1).all() & (tol is None or tol >= 0)
    params = _interior(params)
    value, gradient, gap = _evaluate(fun, params)
    scale = _variation(fun, params) if tol is None else gap
    state = MinimizeState(
        params,
        value,
        gap,
        gradient,
        scale,
        tol,
        step_sizes=jnp.array([params.shape[-1] ** -0.5, 1], params.dtype) / gap,
        uses_kl=jnp.bool(False),
        recent_values=jnp.full(_MEMORY, value),
        best_gap=gap,
        steps_since_best=jnp.int32(0),
        status=first_status((~(is_valid & jnp.isfinite(value + gap)), Status.INVALID)),
        num_steps=jnp.int32(0),
    )
    return _with_status(state)


def _with_status(state: MinimizeState) -> MinimizeState:
    size = jnp.sum(state.params * jnp.abs(state.gradient))
    rounding = jnp.finfo(state.gap.dtype).eps * (16 * size + 64 * state.scale)
    has_stalled = (state.steps_since_best >= _PATIENCE) & (state.gap <= rounding)
    status = first_status(
        (state.status == Status.INVALID.value, Status.INVALID),
        (state.gap <= (rounding if state.tol is None else state.tol), Status.CONVERGED),
        (has_stalled, Status.STALLED),
    )
    return state.replace(status=status)


@callables.jit
def _advance(fun: Traced, state: MinimizeState, max_steps: int) -> MinimizeState:
    fun, state = lax.stop_gradient((fun, state))
    return iterate(partial(_step, fun), state, max_steps)


@callables.jit
def _conclude(fun: Traced, state: MinimizeState) -> Minimum:
    constant, state = lax.stop_gradient((fun, state))
    is_active = state.params * _variation(constant, state.params) > _above_least(state.gradient)
    is_active |= state.params == state.params.max(-1, keepdims=True)
    params = as_root(_equal_gradients, state.params, fun, is_active)
    factor = inputs.nan_unless(has_answer(state.status), params.dtype)
    return Minimum(
        jnp.where(params > SMALLEST_WEIGHT, params, 0) * factor,
        as_minimum(_value, state.value, params, fun) * factor,
        state.gap * factor,
        status=state.status,
        num_steps=state.num_steps,
    )


def _value(params: Array, fun: Traced) -> Array:
    return fun(params).astype(params.dtype)


def _equal_gradients(params: Array, fun: Traced, is_active: Array) -> tuple[Callable, Callable]:
    """For `as_root`: the active weights move so that their gradients stay equal."""
    # In these units an entropy's Hessian is the identity, however small its weights.
    unit = jnp.where(is_active, jnp.sqrt(lax.stop_gradient(params)), 0)

    def on_simplex(v: Array) -> Array:
        along_normal = jnp.sum(unit * v, -1, keepdims=True) / jnp.sum(unit**2, -1, keepdims=True)
        return jnp.where(is_active, v - unit * along_normal, 0)

    def hessian(v: Array) -> Array:
        along = on_simplex(v)
        # Across the simplex it is the identity, so that rounding there has a solution too.
        return v - along + on_simplex(unit * jax.jvp(jax.grad(fun), (params,), (unit * along,))[1])

    def invert(push: Array) -> Array:
        tol = 64 * jnp.finfo(push.dtype).eps
        return unit * on_simplex(solve_positive(hessian, on_simplex(unit * push), tol))

    return lambda fun: jax.grad(fun)(params), invert
