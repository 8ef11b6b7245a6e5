"""The loop that every iterative solver runs, and how its outcome reaches the user."""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import inputs, progress
from fejax._base.numerics import is_traced, namespace
from fejax._base.results import Result


class Status(enum.IntEnum):
    """How a solver ended. Results hold it as an integer array, which compares with these."""

    CONVERGED = 0
    """The tolerance was met."""
    RUNNING = 1
    """More steps are needed; seen only in a state, between steps."""
    MAX_STEPS = 2
    """The step limit came first. The answer is the last iterate."""
    STALLED = 3
    """Rounding stopped progress short of the tolerance. The answer is the last iterate."""
    INVALID = 4
    """The input was not valid. The answer is NaN."""
    INFEASIBLE = 5
    """No solution exists. The answer is NaN."""


class ConvergenceWarning(UserWarning):
    """A solver stopped before it met its tolerance."""


class Solution(Result):
    """What every iterative solver reports.

    Attributes:
        status: A `Status`, as an integer array.
        num_steps: The number of steps taken.
    """

    status: Array = dataclasses.field(kw_only=True)
    num_steps: Array = dataclasses.field(kw_only=True)

    @property
    def converged(self) -> Array:
        """Whether the tolerance was met."""
        return self.status == Status.CONVERGED.value

    @property
    def sweep_shape(self) -> tuple[int, ...]:
        return np.shape(self.status)

    def _describe(self, name: str, value: Any) -> str:
        if name == "status" and not is_traced(value):
            codes, counts = np.unique(value, return_counts=True)
            names = [Status(code).name for code in codes]
            tally = " and ".join(f"{n} {name}" for n, name in zip(counts, names, strict=True))
            return tally if jnp.ndim(value) else names[0]
        return super()._describe(name, value)


def awaited(value: Any) -> np.ndarray:
    """The value on the host. Ctrl-C can end this wait, and not that of `np.asarray` alone."""
    return np.asarray(value.block_until_ready() if isinstance(value, Array) else value)


def first_status(*cases: tuple[Any, Status], default: Any = Status.RUNNING) -> Array:
    """The status of the first case whose condition holds."""
    xp = namespace(cases, default)
    status = xp.asarray(default, np.int32)
    for condition, outcome in reversed(cases):
        status = xp.where(condition, np.int32(outcome), status)
    return status


def has_answer(status: Array) -> Array:
    """Whether a solver that ended so has an answer to give, converged or not."""
    return status < Status.INVALID.value


def iterate[State: Any](step: Callable[[State], State], state: State, max_steps: Any) -> State:
    """Apply ``step`` while any of ``state.status`` is RUNNING, up to ``max_steps`` in all.

    The state is a `Solution`, and ``step`` counts ``num_steps`` so that it also works alone. One
    that stopped at an earlier limit goes on.
    """
    was_paused = state.status == Status.MAX_STEPS.value
    state = state.replace(status=first_status((was_paused, Status.RUNNING), default=state.status))

    def unfinished(state: State) -> Array:
        return ((state.status == Status.RUNNING.value) & (state.num_steps < max_steps)).any()

    if namespace(state) is np:
        while unfinished(state):
            state = step(state)
    else:
        state = lax.while_loop(unfinished, step, state)
    ran_out = state.status == Status.RUNNING.value
    return state.replace(status=first_status((ran_out, Status.MAX_STEPS), default=state.status))


def pursue[State: Any](
    name: str, advance: Callable[[State, Any], State], state: State, max_steps: Any, work: int
) -> State:
    """``advance(state, max_steps)``, a jitted `iterate`, with a bar and within reach of Ctrl-C.

    Neither can get inside a kernel, so a direct call raises the limit a block at a time. ``work``
    is about how many values a step computes, and sizes the first block.
    """
    if not is_traced((state, max_steps)):
        for block in progress.paced(int(max_steps), work, name):
            state = advance(state, block.stop)
            if is_traced(state):
                break
            if block.stop == max_steps or not np.any(awaited(state.status) == Status.MAX_STEPS):
                return state
    return advance(state, max_steps)


_ADVICE = {
    Status.MAX_STEPS: "reached max_steps before its tolerance. Raise max_steps, or loosen tol.",
    Status.STALLED: "cannot reach its tolerance at this precision. Loosen tol, or use float64.",
    Status.INVALID: "was given values that are not valid. Check them for NaN and infinity.",
    Status.INFEASIBLE: "was given a problem that has no solution.",
}


def report[Outcome: Solution](
    solver: str, result: Outcome, explain: Mapping[Status, Callable[[], str]] | None = None
) -> Outcome:
    """Outside ``jit`` and ``vmap``, raise if there is no answer and warn if it is unfinished.

    ``explain`` gives the solver's own message for a status, built only when it is needed.
    """
    if isinstance(result.status, jax.core.Tracer):
        return result
    worst = Status(awaited(result.status).max(initial=0))
    if worst in _ADVICE:
        message = explain[worst]() if explain and worst in explain else f"{solver} {_ADVICE[worst]}"
        if worst >= Status.INVALID:
            raise ValueError(message)
        inputs.warn(message, ConvergenceWarning)
    return result
