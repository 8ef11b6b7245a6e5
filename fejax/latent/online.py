"""Online EM: the M-step is taken on a running average of the batches' statistics."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fejax._base import inputs, kernels
from fejax._base.results import Result
from fejax._base.solver import has_answer, report
from fejax.latent.fitting import (
    SCREENING_STEPS,
    SCREENING_TOL,
    ModelProblem,
    explanations,
    nan_unless,
    search,
)
from fejax.latent.model import Statistics

# Rates fall as this power of the step. Any in (½, 1] converges, and lower ones forget faster.
_DECAY = 0.6


class State(Result):
    """The state of online EM.

    Attributes:
        params: The model so far.
        statistics: The running average.
        temperature: ``T``. Replace it between steps to anneal.
        free_energy: The last batch's free energy per row, before the model learnt from it.
        num_steps: The number of batches since the first.
    """

    params: Any
    statistics: Statistics
    temperature: Array
    free_energy: Array
    num_steps: Array


def as_rate(rate: Any) -> Any:
    """The weight of a batch in the running average, or None for the default schedule."""
    if rate is None:
        return None
    rate = inputs.as_scalar("rate", rate)
    inputs.require("rate", rate, lambda r: 0 < r <= 1, "is not allowed. Pass one in (0, 1].")
    return rate


def _expect(problem: ModelProblem, params: Any, origin: Array | None) -> tuple[Array, Statistics]:
    params = params.shifted(None if origin is None else -origin)
    free_energy, statistics = problem.differentiable(params).expect(params)
    # Totals, so that a short batch counts for less.
    totals = jax.tree.map(lambda mean: problem.total * mean, statistics)
    return nan_unless(problem.is_valid, (free_energy + problem.constant(), totals))


def init(
    name: str, key: Array, problem: ModelProblem, start: Any, origin: Any, k: int, num_starts: int
) -> State:
    """The state after the first batch, which starts the average and, if need be, the model."""
    steps = SCREENING_STEPS if start is None else 0
    fit = search(name, key, problem, start, origin, k, num_starts, steps, SCREENING_TOL)
    # The start is not meant to have converged.
    outcome = fit.replace(status=jnp.where(has_answer(fit.status), 0, fit.status))
    report(name, outcome, explanations(name, problem.family))
    params = fit.params if start is None else _as_given(start, problem, outcome.status)
    return _first_state(problem, params, origin)


@kernels.jit
def _as_given(start: Any, problem: ModelProblem, status: Array) -> Any:
    """The user's start, with its own derivatives and the family that the fit prepared."""
    start = start.with_dtype(problem.columns.dtype).replace(family=problem.family)
    return nan_unless(has_answer(status), start)


@kernels.jit
def _first_state(problem: ModelProblem, params: Any, origin: Array | None) -> State:
    free_energy, statistics = _expect(problem, params, origin)
    return State(params, statistics, problem.temperature, free_energy, jnp.int32(0))


@kernels.jit
def step(state: State, problem: ModelProblem, origin: Array | None, rate: Any) -> State:
    """One batch."""
    old = state.params
    free_energy, batch = _expect(problem, old, origin)
    rate = (state.num_steps + 2.0) ** -_DECAY if rate is None else rate
    rate = jnp.asarray(rate, free_energy.dtype) * inputs.nan_unless(
        (rate > 0) & (rate <= 1), free_energy.dtype
    )
    average = jax.tree.map(lambda a, b: (1 - rate) * a + rate * b, state.statistics, batch)
    new = old.maximise(average)
    family = old.family.recentre(average.family, average.counts, old.components, new.components)
    return state.replace(
        params=new,
        statistics=average._replace(family=family),
        free_energy=free_energy,
        num_steps=state.num_steps + 1,
    )
