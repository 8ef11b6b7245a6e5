"""The temperature at which the Gibbs distribution has a given property."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import inputs
from fejax._base.derivatives import implicit_root, value_and_slope
from fejax._base.inputs import ArrayLike
from fejax._base.numerics import positive_or_one
from fejax._base.roots import Root, find_root
from fejax._base.sharding import on_any_mesh
from fejax._base.solver import Solution, Status, first_status, has_answer, report
from fejax.core import duality
from fejax.core.penalties import KL
from fejax.core.problem import Problem, checked, pose
from fejax.core.thermodynamics import summarise

# Beyond this many factors of e from the gaps, a temperature cannot be told from its limit.
_COLD_MARGIN, _HOT_MARGIN = 7.0, 36.0


class TemperatureSolution(Solution):
    """The result of `solve_temperature`.

    Attributes:
        temperature: From 0 to ``inf``, in the shape of the batch and the target.
        attainable: The target quantity at ``T = 0`` and at ``T = inf``.
    """

    temperature: Array
    attainable: tuple[Array, Array]


def solve_temperature(
    loss: ArrayLike,
    prior: ArrayLike | None = None,
    *,
    entropy: ArrayLike | None = None,
    kl: ArrayLike | None = None,
    ess: ArrayLike | None = None,
    energy: ArrayLike | None = None,
    axis: int = -1,
    max_steps: int = 100,
) -> TemperatureSolution:
    """The temperature at which ``q = gibbs(loss, T, prior)`` meets one target.

    The target broadcasts against the batch of losses, and must lie between the quantity's values
    at ``T = 0`` and ``T = inf``. The temperature is differentiable in loss, prior and target.

    Args:
        loss: As in `gibbs`.
        prior: As in `gibbs`.
        entropy: As in `thermodynamics`: the entropy, or ``−KL(q‖prior)`` if there is a prior.
        kl: A budget for ``KL(q‖prior)``, from uniform if there is no prior. One that is too large
            to spend gives ``T = 0``.
        ess: The effective sample size ``1 / Σ q²``.
        energy: The mean loss ``E_q[L]``.
        axis: The axis of the states.
        max_steps: The step limit.

    Example:
        >>> round(float(solve_temperature([0.0, 1.0], energy=0.25).temperature), 4)  # 1 / log 3
        0.9102
    """
    targets = {"entropy": entropy, "kl": kl, "ess": ess, "energy": energy}
    given = [name for name, value in targets.items() if value is not None]
    if len(given) != 1:
        raise ValueError(f"Pass exactly one of {', '.join(targets)}; found {given or 'none'}.")
    (name,) = given
    target = inputs.as_array(name, targets[name])
    inputs.require(name, target, lambda value: value == value, "is not a number.")
    loss, _, prior, offset = checked(loss, 1.0, prior, axis)
    origin = offset.squeeze(axis) if name == "energy" and offset is not None else None
    relative = target if origin is None else target - origin
    result = _solve(loss, prior, relative, origin, max_steps, name, axis)

    def infeasible() -> str:
        index = np.unravel_index(np.argmax(result.status), result.status.shape)
        wanted, cold, hot = (
            np.broadcast_to(lax.stop_gradient(value), result.status.shape)[index]
            for value in (target, *result.attainable)
        )
        return (
            f"No temperature gives {name} = {wanted:.6g}: it runs from {cold:.6g} at T = 0 to "
            f"{hot:.6g} at T = inf. Pass a target in that range."
        )

    return report("solve_temperature", result, {Status.INFEASIBLE: infeasible})


def _measure(name: str, problem: Problem, temperature: Array) -> Array:
    """The target quantity; energy is measured from the least loss."""
    problem = problem.replace(temperature=temperature)
    if name == "ess":
        return 1 / problem.sum(duality.minimiser(KL(), problem)[0] ** 2)
    summary = summarise(problem)
    return {"energy": summary.energy, "entropy": summary.entropy, "kl": -summary.entropy}[name]


@partial(jax.jit, static_argnames=("name", "axis"))
@on_any_mesh
def _solve(
    loss: Array,
    prior: Array | None,
    target: Array,
    origin: Array | None,
    max_steps: int,
    name: str,
    axis: int,
) -> TemperatureSolution:
    if name == "kl" and prior is None:
        prior = jnp.ones(loss.shape[inputs.states_axis("loss", jnp.shape(loss), axis)], bool)
    # The target takes the temperature's place, to be broadcast as a temperature is.
    problem = pose(loss, jnp.ones_like(target), prior, axis)
    base = problem.least if name == "energy" else jnp.zeros_like(problem.least)
    target = jnp.reshape(target, problem.temperature.shape).astype(base.dtype) - base
    constant, goal = lax.stop_gradient((problem, target))
    root, cold, hot = _search(name, constant, goal, max_steps)

    eps = jnp.finfo(goal.dtype).eps
    rounding = 4 * eps * (jnp.abs(base) + jnp.maximum(jnp.abs(cold), jnp.abs(hot)))
    # Sides are judged by the direction in which the quantity runs.
    direction = jnp.where(hot < cold, -1, 1) if name == "ess" else -1 if name == "kl" else 1
    past_cold, past_hot = direction * (cold - goal), direction * (goal - hot)
    is_infeasible = (past_hot > rounding) | ((past_cold > rounding) & (name != "kl"))
    at_limit = (past_cold >= 0) | (past_hot >= 0)
    status = first_status(
        (problem.is_empty | jnp.isnan(problem.checked(goal + cold)), Status.INVALID),
        (is_infeasible, Status.INFEASIBLE),
        (at_limit, Status.CONVERGED),
        default=root.status,
    )
    interior = jnp.exp(
        implicit_root(
            lambda log_t: _measure(name, problem, jnp.exp(log_t)) - target,
            jnp.where(at_limit, 0, root.value),
        )
    )
    temperature = jnp.where(at_limit, jnp.where(past_cold >= 0, 0, jnp.inf), interior)
    temperature *= inputs.nan_unless(has_answer(status), temperature.dtype)
    cold, hot = (
        (end + base).squeeze(problem.axis) + (0 if origin is None else origin)
        for end in (cold, hot)
    )
    return TemperatureSolution(
        temperature.squeeze(problem.axis),
        (cold, hot),
        status=status.squeeze(problem.axis),
        num_steps=root.num_steps,
    )


def _search(name: str, problem: Problem, goal: Array, max_steps: int) -> tuple[Root, Array, Array]:
    """Newton's method on ``log T``, and the quantity at both limits."""
    ones = jnp.ones_like(goal)
    limits = jnp.stack([0 * ones, jnp.inf * ones])
    cold, hot = lax.map(partial(_measure, name, problem), limits)
    gap = jnp.where(problem.reference > 0, problem.gap, 0)
    gap = jnp.where(jnp.isinf(gap), 0, gap)
    largest = positive_or_one(jnp.max(gap, problem.axis, keepdims=True))
    smallest = jnp.min(jnp.where(gap > 0, gap, largest), problem.axis, keepdims=True)
    lower = (jnp.log(smallest) - _COLD_MARGIN) * ones
    upper = (
        jnp.minimum(jnp.log(largest) + _HOT_MARGIN, jnp.log(jnp.finfo(gap.dtype).max) - 2) * ones
    )
    sign = jnp.sign(hot - cold)
    is_inside = (goal - cold) * sign > 0
    is_inside &= (hot - goal) * sign > 0

    def newton(log_t: Array) -> tuple[Array, Array]:
        value, slope = value_and_slope(lambda x: _measure(name, problem, jnp.exp(x)), log_t)
        return jnp.where(is_inside, sign * (goal - value), 0), (goal - value) / slope

    start = jnp.clip(jnp.log(largest) - 2, lower, upper)
    tol = 8 * jnp.finfo(gap.dtype).eps * jnp.abs(goal)
    return find_root(newton, start, lower, upper, tol, max_steps), cold, hot
