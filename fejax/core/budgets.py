"""Solving for the temperature: the ``T`` at which ``q*`` spends a budget, or meets another target.

By Lagrange duality, ``max {E_q[L] : D(q) ≤ budget} = min_T T·budget − J*(−L, T)``, so the worst
``q`` is a Gibbs distribution of ``−L`` (Ben-Tal et al. 2013). Newton's method finds ``log T``.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import inputs
from fejax._base.derivatives import value_and_slope, with_derivatives_of
from fejax._base.implicit import as_elementwise_root
from fejax._base.inputs import ArrayLike
from fejax._base.numerics import positive_or_one
from fejax._base.roots import Root, find_root
from fejax._base.solver import Solution, Status, first_status, has_answer, report
from fejax.core import duality, partition
from fejax.core.arguments import (
    Arguments,
    as_argument,
    checked,
    kernel,
    per_problem,
    posed,
    uniform,
)
from fejax.core.penalties import KL, CVaR, Penalty
from fejax.core.problem import GibbsProblem, finite, for_each_problem
from fejax.core.thermodynamics import summarise

# Beyond this many factors of e from the gaps, a temperature cannot be told from its limit.
_COLD_MARGIN, _HOT_MARGIN = 7.0, 36.0
# Likewise for other penalties, whose weights follow powers of the score and of the prior.
_POWER_MARGIN = 80.0
# About how many passes over the states a search takes.
_SEARCH_PASSES = 128


class WorstCase(Solution):
    """The result of `worst_case`.

    Attributes:
        value: The greatest mean loss. Its derivative is ``q`` in the loss, and ``temperature`` in
            the budget.
        q: The distribution that has it, ``gibbs(−loss, temperature, prior)``.
        temperature: The price of the budget: 0 if the budget is too large to spend.
    """

    value: Array
    q: Array
    temperature: Array


def worst_case(
    loss: ArrayLike,
    budget: ArrayLike,
    prior: ArrayLike | None = None,
    *,
    log_prior: ArrayLike | None = None,
    where: ArrayLike | None = None,
    penalty: Penalty = KL(),
    axis: int = -1,
    max_steps: int = 100,
) -> WorstCase:
    """The greatest ``E_q[loss]`` among the ``q`` whose divergence from the prior is within budget.

    Of a batch of examples' losses, it is a distributionally robust training loss. The other
    arguments are those of `gibbs`, but no prior means a uniform one.

    Args:
        loss: Finite, except where it is masked. A problem with no state left has the value −inf.
        budget: The greatest ``D(q)``, from 0 to ``inf``. It broadcasts against the batch. `CVaR`
            has the same ``q`` for any budget.
        max_steps: The step limit of the search for the temperature.

    Example:
        >>> print(worst_case([0.0, 1.0], [0.0, 0.1, 1.0]).value)
        [0.5    0.7198 1.    ]
    """
    given = Arguments(loss, 1.0, prior, log_prior, where)
    budget = inputs.as_non_negative("budget", per_problem("budget", budget, loss, axis))
    loss = inputs.as_array("loss", loss)
    if where is None:
        inputs.require("loss", loss, np.isfinite, "is not finite. Leave it out with `where`.")
    negated = -given.loss if hasattr(given.loss, "iloc") else -loss
    given = checked(given._replace(loss=negated), axis)._replace(temperature=budget)
    return report("worst_case", _worst_case(given, axis, as_argument(penalty), max_steps))


@kernel
def _worst_case(given: Arguments, axis: int, penalty: Penalty | None, max_steps: int) -> WorstCase:
    penalty, problem, budget = _posed_with_target("kl", given, penalty, axis)
    problem = problem.replace(is_valid=problem.is_valid & (budget >= 0))
    found = _find_temperature("kl", penalty, problem, budget, max_steps)
    is_answered = has_answer(found.status)
    problem = problem.replace(temperature=found.temperature, is_valid=is_answered)
    # The dual is flat in T at its minimum, so an error in T hardly reaches the value.
    price = finite(found.temperature) * jnp.where(found.temperature == 0, 0, budget)
    value = price - duality.minimum(penalty, problem)
    return WorstCase(
        problem.result(value if given.offset is None else value - given.offset),
        problem.checked(duality.minimiser(penalty, problem)[0]),
        found.temperature.squeeze(problem.axis),
        status=found.status.squeeze(problem.axis),
        num_steps=found.num_steps,
    )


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
    log_prior: ArrayLike | None = None,
    where: ArrayLike | None = None,
    entropy: ArrayLike | None = None,
    kl: ArrayLike | None = None,
    ess: ArrayLike | None = None,
    energy: ArrayLike | None = None,
    shared: bool = False,
    axis: int = -1,
    max_steps: int = 100,
) -> TemperatureSolution:
    """The temperature at which ``q = gibbs(loss, T, prior)`` meets one target.

    The target broadcasts against the batch of losses, and must lie between the quantity's values
    at ``T = 0`` and ``T = inf``. The temperature is differentiable in loss, prior and target.

    Args:
        loss: As in `gibbs`.
        prior: As in `gibbs`, like ``log_prior`` and ``where``.
        entropy: As in `thermodynamics`: the entropy, or ``−KL(q‖prior)`` if there is a prior.
        kl: A budget for ``KL(q‖prior)``, from uniform if there is no prior. One that is too large
            to spend gives ``T = 0``.
        ess: The effective sample size ``1 / Σ q²``. If the best states tie and already have more,
            ``T`` is 0.
        energy: The mean loss ``E_q[L]``.
        shared: Whether to find one temperature for the whole batch, at which the quantity's mean
            meets the target. Problems with no state left do not count.
        axis: The axis of the states.
        max_steps: The step limit.

    Example:
        >>> round(float(solve_temperature([0.0, 1.0], energy=0.25).temperature), 4)  # 1 / log 3
        0.9102
    """
    targets = {"entropy": entropy, "kl": kl, "ess": ess, "energy": energy}
    named = [name for name, value in targets.items() if value is not None]
    if len(named) != 1:
        raise ValueError(f"Pass exactly one of {', '.join(targets)}; found {named or 'none'}.")
    (name,) = named
    given = Arguments(loss, 1.0, prior, log_prior, where)
    target = inputs.as_array(name, per_problem(name, targets[name], loss, axis))
    inputs.require(name, target, lambda value: value == value, "is not a number.")
    given = checked(given, axis)
    origin = None if name != "energy" or given.offset is None else given.offset.squeeze(axis)
    if shared and origin is not None:
        # One origin for the batch, since the target is its mean.
        origin = np.mean(origin, where=np.isfinite(given.loss).any(axis))
        given = given._replace(loss=given.loss + (given.offset - origin))
    given = given._replace(temperature=target if origin is None else target - origin)
    result = _solve(given, axis, origin, max_steps, name, bool(shared))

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


@partial(kernel, static=("name", "shared"))
def _solve(
    given: Arguments, axis: int, origin: Array | None, max_steps: int, name: str, shared: bool
) -> TemperatureSolution:
    shape = jnp.shape(given.temperature)
    per_state = jax.tree.leaves((given.loss, given.prior, given.log_prior, given.where))
    rank = max(map(jnp.ndim, per_state)) if shared else 0
    if shared:
        targets = jnp.reshape(given.temperature, shape + (1,) * (rank - 1))
        given = given._replace(temperature=targets)
    penalty, problem, target = _posed_with_target(name, given, None, axis)
    found = _find_temperature(name, penalty, problem, target, max_steps, rank)
    is_empty = _pooled(jnp.all, problem.is_empty, rank)
    status = first_status((is_empty, Status.INVALID), default=found.status)
    temperature = found.temperature * inputs.nan_unless(has_answer(status), target.dtype)
    temperature, status, cold, hot = (
        x.reshape(shape) if shared else x.squeeze(problem.axis)
        for x in (temperature, status, *found.attainable)
    )
    attainable = (cold, hot) if origin is None else (cold + origin, hot + origin)
    return TemperatureSolution(temperature, attainable, status=status, num_steps=found.num_steps)


def _posed_with_target(
    name: str, given: Arguments, penalty: Penalty | None, axis: int
) -> tuple[Penalty, GibbsProblem, Array]:
    """`posed` for arguments with a target in the temperature's place, and that target."""
    if name == "kl" and given.prior is None and given.log_prior is None:
        states = inputs.states_axis("loss", jnp.shape(given.loss), axis)
        given = given._replace(prior=uniform(given.loss, states))
    ones = jnp.ones_like(given.temperature)
    penalty, problem = posed(given._replace(temperature=ones), penalty, axis)
    target = jnp.asarray(given.temperature, problem.loss.dtype)
    target = for_each_problem(target, problem.temperature.ndim - 1, problem.axis)
    return penalty, problem, jnp.broadcast_to(target, problem.temperature.shape)


def _pooled(reduce: Callable[..., Array], values: Array, rank: int) -> Array:
    """A reduction over the problems that share a temperature, which lie along the last axes."""
    return reduce(values, tuple(range(-min(rank, values.ndim), 0)), keepdims=True)


def _mean(problem: GibbsProblem, values: Array, rank: int) -> Array:
    """The mean over the problems that share a temperature and have states."""
    counts = jnp.broadcast_to(~problem.is_empty, values.shape)
    total = _pooled(jnp.sum, jnp.where(counts, values, 0), rank)
    return total / positive_or_one(_pooled(jnp.sum, counts.astype(values.dtype), rank))


def _measure(
    name: str, penalty: Penalty, problem: GibbsProblem, rank: int, temperature: Array
) -> Array:
    """The target quantity: "kl" is any penalty's ``D``, and energy is from the least loss."""
    problem = problem.replace(temperature=temperature)
    if name == "ess" and problem.levels is not None:
        value = partition.sample_size(problem)
    elif name == "ess":
        value = 1 / positive_or_one(problem.sum(duality.minimiser(penalty, problem)[0] ** 2))
    elif not isinstance(penalty, KL):
        value = duality.divergence(penalty, duality.minimiser(penalty, problem)[0], problem)
    else:
        summary = summarise(problem)
        value = {"energy": summary.energy, "entropy": summary.entropy, "kl": -summary.entropy}[name]
    return _mean(problem, value, rank)


def _find_temperature(
    name: str, penalty: Penalty, problem: GibbsProblem, target: Array, max_steps: int, rank: int = 0
) -> TemperatureSolution:
    """The ``T`` at which ``name`` meets its target, pooled over the last ``rank`` axes."""
    zeros = jnp.zeros_like(problem.least)
    base = _mean(problem, problem.least if name == "energy" else zeros, rank)
    target -= base
    is_invalid = _pooled(jnp.any, jnp.isnan(problem.checked(zeros + target)), rank)
    if isinstance(penalty, CVaR):  # Its weights are the same at any temperature.
        status = first_status((is_invalid, Status.INVALID), default=Status.CONVERGED)
        zero = jnp.where(is_invalid, jnp.nan, jnp.zeros_like(target))
        return TemperatureSolution(zero, (zero, zero), status=status, num_steps=jnp.int32(0))
    fixed_penalty, fixed_problem, goal = lax.stop_gradient((penalty, problem, target))
    # Levels keep the sums of p, and a sample size needs those of p².
    if isinstance(penalty, KL) and (name != "ess" or problem.prior is None):
        fixed_problem = partition.condensed(fixed_problem, _SEARCH_PASSES)
    measure = partial(_measure, name, fixed_penalty, fixed_problem, rank)
    root, cold, hot = _search(measure, _range(penalty, fixed_problem, rank), goal, max_steps)

    eps = jnp.finfo(goal.dtype).eps
    ends = jnp.maximum(jnp.abs(jnp.where(jnp.isinf(cold), 0, cold)), jnp.abs(hot))
    rounding = 4 * eps * (jnp.abs(base) + ends)
    # Sides are judged by the direction in which the quantity runs.
    direction = jnp.where(hot < cold, -1, 1) if name == "ess" else -1 if name == "kl" else 1
    past_cold, past_hot = direction * (cold - goal), direction * (goal - hot)
    # A budget need not be spent, and a sample size may be exceeded.
    may_fall_short = (goal >= 1) & (goal < cold) if name == "ess" else jnp.bool(name == "kl")
    is_infeasible = (past_hot > rounding) | ((past_cold > rounding) & ~may_fall_short)
    at_limit = (past_cold >= 0) | (past_hot >= 0)
    status = first_status(
        (is_invalid | jnp.isnan(cold), Status.INVALID),
        (is_infeasible, Status.INFEASIBLE),
        (at_limit, Status.CONVERGED),
        default=root.status,
    )

    def residual(log_t: Array) -> Array:
        value = _measure(name, penalty, problem, rank, jnp.exp(log_t))
        return value - jnp.where(at_limit, 0, target)

    interior = jnp.exp(as_elementwise_root(residual, jnp.where(at_limit, 0, root.value)))
    temperature = jnp.where(at_limit, jnp.where(past_cold >= 0, 0, jnp.inf), interior)
    temperature *= inputs.nan_unless(has_answer(status), temperature.dtype)

    def limits(penalty: Penalty, problem: GibbsProblem, ones: Array) -> tuple[Array, ...]:
        return tuple(_measure(name, penalty, problem, rank, t * ones) for t in (0, jnp.inf))

    cold, hot = with_derivatives_of(limits, (cold, hot), penalty, problem, jnp.ones_like(goal))
    return TemperatureSolution(
        temperature, (cold + base, hot + base), status=status, num_steps=root.num_steps
    )


def _range(penalty: Penalty, problem: GibbsProblem, rank: int) -> tuple[Array, Array, Array]:
    """The least ``log T`` that matters, a first guess, and the greatest."""
    gap = jnp.where(penalty.support(problem.reference), jnp.abs(problem.gap), 0)
    gap = jnp.where(jnp.isinf(gap), 0, gap)
    largest = positive_or_one(_pooled(jnp.max, jnp.max(gap, problem.axis, keepdims=True), rank))
    smallest = jnp.min(jnp.where(gap > 0, gap, largest), problem.axis, keepdims=True)
    if problem.handicap is not None:
        smallest /= 1 + jnp.max(problem.handicap, problem.axis, keepdims=True)
    cold, hot = (_COLD_MARGIN, _HOT_MARGIN) if isinstance(penalty, KL) else (_POWER_MARGIN,) * 2
    reach = jnp.log(jnp.finfo(gap.dtype).max) - 2
    lower = jnp.maximum(jnp.log(_pooled(jnp.min, smallest, rank)) - cold, -reach)
    return lower, jnp.log(largest) - 2, jnp.minimum(jnp.log(largest) + hot, reach)


def _search(
    measure: Callable[[Array], Array], span: tuple[Array, ...], goal: Array, max_steps: int
) -> tuple[Root, Array, Array]:
    """Newton's method on ``log T``, and the quantity at both limits."""
    ones = jnp.ones_like(goal)
    cold, hot = lax.map(measure, jnp.stack([0 * ones, jnp.inf * ones]))
    sign = jnp.sign(hot - cold)
    is_inside = ((goal - cold) * sign > 0) & ((hot - goal) * sign > 0)

    def newton(log_t: Array) -> tuple[Array, Array]:
        value, slope = value_and_slope(lambda x: measure(jnp.exp(x)), log_t)
        # When it is hot, the distance to the limit is a power of T.
        change = jnp.where(
            jnp.abs(goal - hot) < jnp.abs(goal - cold),
            (value - hot) * jnp.log((goal - hot) / (value - hot)),
            goal - value,
        )
        return jnp.where(is_inside, sign * (goal - value), 0), change / slope

    lower, start, upper = (end * ones for end in span)
    tol = 8 * jnp.finfo(goal.dtype).eps * jnp.abs(goal)
    root = find_root(newton, jnp.clip(start, lower, upper), lower, upper, tol, max_steps)
    return root, cold, hot
