"""The one EM loop (Dempster, Laird and Rubin, 1977), which every model runs.

It repeats ``θ ← problem.step(θ).update``, adds momentum to slow fits (Nesterov's, with the restarts
of O'Donoghue and Candès, 2015), and differentiates the fixed point.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from fejax._base import callables, host, padding
from fejax._base.derivatives import with_derivatives_of
from fejax._base.implicit import as_root
from fejax._base.inputs import PyTree
from fejax._base.numerics import is_traced, namespace, positive_or_one, weigh
from fejax._base.platform import on_cpu
from fejax._base.records import Record
from fejax._base.solver import Solution, Status, first_status, iterate, pursue
from fejax.core.free_energy import min_free_energy

# Momentum starts after this many steps, and progress is judged over this many.
_PLAIN_STEPS, _WINDOW = 10, 50
_LONGEST_HISTORY = 10_000
_MOST_LINEAR_STEPS = 10_000
# Work in a step for which a CPU takes runs in turn: less is quicker than a call from Python.
_LEAST_IN_TURN, _MOST_IN_TURN = 3 * 2**10, 2**20


def minimum_at(q: Array, loss: Array, temperature: Array, prior: Array | None = None) -> Array:
    """`min_free_energy` along the first axis, given its minimiser ``q``."""
    if prior is not None:
        return min_free_energy(loss, temperature, prior, axis=0)
    # J* = L + T·log q* in every state, which saves a second pass of exponentials.
    return jnp.min(loss, 0) + weigh(jnp.log(positive_or_one(jnp.max(q, 0))), temperature)


class EMStep(NamedTuple):
    """The free energy per row at some parameters, their EM update, and how far away that is."""

    free_energy: Array
    update: PyTree
    distance: Array


class EMProblem(Record):
    """Data and a temperature, to which EM fits parameters.

    Attributes:
        temperature: ``T``.
        total: The number of rows, or their total weight.
        is_valid: Whether the input was valid.
    """

    temperature: Array
    total: Array
    is_valid: Array

    def bare(self, params: PyTree) -> PyTree:
        """The parameters without what never changes, which the loop need not carry."""
        return params

    def whole(self, params: PyTree) -> PyTree:
        """The inverse of `bare`."""
        return params

    def admissible(self, params: PyTree) -> PyTree:
        """A start that meets the problem's constraints."""
        return params

    def packed(self, params: PyTree) -> "EMProblem":
        """The form that is fastest to take many steps on, for parameters like these."""
        return self

    def suits_numpy(self, k: int = 1) -> bool:
        """Whether one-off work, on ``k`` copies of the data, is best done on the host."""
        return False

    def stacked(self, params: PyTree) -> "EMProblem | None":
        """The form that takes steps of stacked runs on the host, if they are best taken there."""
        return None

    def work(self, params: PyTree) -> int:
        """About how many values a step computes, for one run."""
        raise NotImplementedError

    def step(self, params: PyTree) -> EMStep:
        """An E-step and an M-step."""
        raise NotImplementedError

    def free_energy(self, params: PyTree, temperature: Any) -> Array:
        """The free energy per row, less `constant`."""
        raise NotImplementedError

    def constant(self) -> Any:
        """A term of the free energy per row that is kept apart, since it never changes."""
        return 0.0

    def extrapolate(self, new: PyTree, old: PyTree, factor: Array) -> PyTree:
        """Valid parameters near ``new + factor·(new − old)``."""
        return new

    def is_stationary(self) -> Any:
        """Whether a fixed point of `step` is known to be stationary in the free energy."""
        return False

    def differentiable(self, params: PyTree) -> Self:
        """The form whose derivatives at ``params`` are all right."""
        return self

    def collapsed(self, params: PyTree) -> Array | None:
        """Where a component has no spread in a column, if that can happen."""
        return None

    def with_derivatives(self, params: PyTree, start: PyTree = None) -> PyTree:
        """A fixed point of `step`, as a differentiable function of the problem and the start.

        What the M-step holds fixed follows the start, so the unknown is the way from there.
        """
        shift = None if start is None else motion(start)
        return _shifted(as_root(_fixed_point, params, (self, shift), None), shift)


class EMRun(Solution):
    """The state of the loop.

    Attributes:
        params: The last parameters accepted.
        last: Their `EMStep`.
        trial: The parameters to try next.
        streak: The number of steps since momentum last started.
        anchor: The free energy when the window began.
        noise: Its largest rise since then.
        history: The free energy after each step.
    """

    params: PyTree
    last: EMStep
    trial: PyTree
    streak: Array
    anchor: Array
    noise: Array
    history: Array


def begin(problem: EMProblem, params: PyTree, max_steps: int) -> EMRun:
    """The state before the first E-step, which measures the start and counts as no step."""
    xp, params = namespace(problem.temperature), problem.bare(problem.admissible(params))
    zero, high = (xp.full((), value, problem.temperature.dtype) for value in (0, np.inf))
    history = xp.zeros(min(max_steps, _LONGEST_HISTORY) + 1, zero.dtype)
    status = xp.where(problem.is_valid, np.int32(Status.RUNNING), np.int32(Status.INVALID))
    fields = params, EMStep(high, params, zero), params, xp.int32(0), high, zero, history
    return EMRun(*fields, status=status, num_steps=xp.int32(-1))


def _step(problem: EMProblem, tol: Array, run: EMRun) -> EMRun:
    xp = namespace(run.history)
    new, old, count = problem.step(run.trial), run.last, run.num_steps + 1
    # Nesterov's momentum, dropped whenever it raises the free energy.
    is_rejected = (run.streak > 1) & ~(new.free_energy <= old.free_energy)
    streak = xp.where((count >= _PLAIN_STEPS) & (tol > 0) & ~is_rejected, run.streak + 1, 0)
    params, new = _either(is_rejected, lambda: (run.params, old), lambda: (run.trial, new))
    factor = ((streak - 1) / (streak + 2)).astype(new.free_energy.dtype)
    ahead = partial(problem.extrapolate, new.update, old.update, factor)
    trial = _either(streak > 1, ahead, lambda: new.update)

    value = new.free_energy
    fall, net_fall = (xp.where(a == value, 0, a - value) for a in (old.free_energy, run.anchor))
    # Steps resolve far smaller progress than the free energy does, and grow off a saddle.
    is_still = (new.distance * (1 + streak) < tol) & (new.distance <= old.distance) & ~is_rejected
    is_still &= fall <= xp.maximum(tol, 8 * np.finfo(value.dtype).eps * xp.abs(value))
    # Where rounding keeps steps from shrinking, a window with no net progress ends the fit.
    noise, ends_window = xp.maximum(run.noise, -fall), (count % _WINDOW == 0) & (count > 0)
    least_fall = xp.maximum(noise, _WINDOW * tol * xp.minimum(1, xp.abs(value)))
    is_flat = ends_window & (xp.abs(net_fall) <= least_fall) & (tol > 0)
    status = first_status(
        (~(value < np.inf) | xp.isnan(new.distance), Status.INVALID),
        (is_still | is_flat, Status.CONVERGED),
    )
    is_now = xp.arange(run.history.shape[-1]) == count[..., None]
    return EMRun(
        params,
        new,
        trial,
        streak,
        xp.where(ends_window, value, run.anchor),
        xp.where(ends_window, 0, noise),
        xp.where(is_now, value[..., None], run.history),
        status=status,
        num_steps=count,
    )


def _either(condition: Array, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """`lax.cond`, where runs on the host are stacked and each has its own condition."""
    if is_traced(condition):
        return lax.cond(condition, then, otherwise)
    if condition.all() or not condition.any():
        return then() if condition.all() else otherwise()
    return jax.tree.map(lambda a, b: np.where(condition, a.T, b.T).T, then(), otherwise())


@np.errstate(all="ignore")
def _advance_in_numpy(problem: EMProblem, runs: EMRun, max_steps: int, tol: Any) -> EMRun:
    """`advance`. Runs step together, and each leaves the stack when it ends."""
    if not runs.status.ndim:
        return host.rows(_advance_in_numpy(problem, host.rows(runs, None), max_steps, tol), 0)

    def goes_on(runs: EMRun) -> Any:
        return host.is_running(runs) & (runs.num_steps < max_steps)

    def until_one_ends(runs: EMRun) -> EMRun:
        index = np.flatnonzero(goes_on(runs))
        some = host.rows(runs, index)
        while goes_on(some).all():
            # Rounding follows the layout, which must not depend on when the bar was drawn.
            some = jax.tree.map(np.ascontiguousarray, _step(problem, tol, some))
        return host.with_rows(runs, index, some)

    with host.one_thread():
        return iterate(until_one_ends, runs, max_steps)


@callables.jit
def advance(problem: EMProblem, run: EMRun, max_steps: Any, tol: Any) -> EMRun:
    """Take steps until the fit ends or has taken ``max_steps``; runs may be stacked."""
    if run.status.ndim:
        return jax.vmap(lambda run: advance(problem, run, max_steps, tol))(run)
    problem, run, tol = lax.stop_gradient((problem, run, jnp.asarray(tol, run.history.dtype)))
    return iterate(partial(_step, problem.packed(run.params), tol), run, max_steps)


def solve(name: str, problem: EMProblem, run: EMRun, max_steps: int, tol: Any) -> EMRun:
    """`advance`, with a progress bar where one can be drawn."""
    work = problem.work(run.params)
    # Or a Python float and a NumPy one would each have their own kernel.
    tol = tol if is_traced(tol) else np.asarray(tol, run.history.dtype)

    def paced(steps: Callable[..., EMRun], problem: EMProblem, run: EMRun) -> EMRun:
        go_on = partial(steps, problem, tol=tol)
        return pursue(name, go_on, run, max_steps, work * run.status.size)

    is_direct = padding.is_direct(problem, run, tol)
    if is_direct and (stacked := problem.stacked(run.params)):
        return paced(_advance_in_numpy, stacked, host.fetched(run))
    is_in_turn = on_cpu() and (problem.suits_numpy() or work >= _LEAST_IN_TURN)
    if is_direct and run.status.ndim and is_in_turn and work <= _MOST_IN_TURN:
        # No run then waits for the slowest, and one kernel serves any number of them.
        alone = partial(paced, advance, jax.device_put(problem))
        return host.each(lambda run: alone(run) if host.is_running(run) else run, host.fetched(run))
    return paced(advance, problem, run)


def while_improving(attempt: Callable[[Any, Any], tuple], state: Any, most: int) -> Any:
    """Repeat ``state, has_improved = attempt(state, count)``; outside ``jit``, in Python."""

    def step(carry: tuple) -> tuple:
        return *attempt(carry[0], carry[2]), carry[2] + 1

    def goes_on(carry: tuple) -> Any:
        return carry[1] & (carry[2] < most)

    return host.while_loop(goes_on, step, (state, np.True_, np.int32(0)))[0]


def measure_at_one(problem: EMProblem, run: EMRun, tol: Any) -> EMRun:
    """The run after one more E-step at its parameters, at ``T = 1``."""

    def filled(like: Array, value: float) -> Any:
        return np.full(like.shape, value, like.dtype)

    again = run.replace(
        trial=run.params,
        streak=filled(run.streak, 0),
        status=filled(run.status, Status.RUNNING),
        num_steps=filled(run.num_steps, -1),
    )
    return solve("", problem.replace(temperature=filled(problem.temperature, 1)), again, 0, tol)


def motion(tree: PyTree) -> PyTree:
    """Zeros that have the derivatives of ``tree``, even where it is infinite."""
    return with_derivatives_of(lambda tree: tree, jax.tree.map(jnp.zeros_like, tree), tree)


def _shifted(params: PyTree, shift: PyTree) -> PyTree:
    return params if shift is None else jax.tree.map(jnp.add, params, shift)


def _fixed_point(params: PyTree, given: tuple[EMProblem, PyTree], _: None) -> tuple[Any, Any]:
    """For `as_root`: ``θ − M(θ) = 0``, where ``M`` is one step of EM and ``θ = params + shift``."""
    flat, unravel = ravel_pytree(params)

    def residual(flat: Array, given: tuple[EMProblem, PyTree]) -> Array:
        params = _shifted(unravel(flat), given[1])
        return ravel_pytree(params)[0] - ravel_pytree(given[0].step(params).update)[0]

    _, linear = jax.linearize(lambda flat: residual(flat, given), flat)

    def invert(push: Array) -> PyTree:
        return unravel(lax.custom_linear_solve(linear, push, _neumann, _neumann))

    return partial(residual, flat), invert


def _neumann(residual: Any, target: Array) -> Array:
    """Solve ``residual(x) = target`` by iteration, which converges as fast as EM did."""

    def step(carry: tuple) -> tuple:
        # The series itself, whose terms go on shrinking when the residual has reached rounding.
        x, change, _, count = carry
        new = change - residual(change)
        # A term that never shrinks belongs to a parameter that the M-step holds fixed.
        is_large = jnp.abs(new) > jnp.finfo(x.dtype).eps ** 0.8 * jnp.abs(x + new)
        left = jnp.max(jnp.abs(new), where=is_large & (new != change), initial=0)
        return x + new, new, left, count + 1

    def is_moving(carry: tuple) -> Array:
        return (carry[2] > 0) & (carry[3] < _MOST_LINEAR_STEPS)

    x, _, left, count = lax.while_loop(is_moving, step, (target, target, abs(target).max(), 0))
    return jnp.where(left * count > jnp.abs(x).max() / 100, jnp.nan, x)
