"""Several starts, which escape local optima and find the modes that one Gaussian leaves out."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from fejax._base.records import Record
from fejax._base.solver import Status, first_status, has_answer, iterate
from fejax.core.free_energy import gibbs
from fejax.variational import natural, quasi_newton
from fejax.variational.families import Diagonal, Full
from fejax.variational.target import Target

# A start other than the user's gets this many steps to find something better.
_STEPS_PER_EXTRA_START = 100
# How many of the best Gaussian's standard deviations farther out each pair of starts lies.
_REACH = 6.0
# Two Gaussians sit on different modes if the energy midway is higher by this many nats.
_BARRIER = 0.5


class Modes(Record):
    """The Gaussian that each start found, and its share of the mass; 0 for a repeated mode."""

    q: Diagonal
    weights: Array


def default_num_starts(size: int) -> int:
    """A few random starts explore a space of low dimension, but not one of high dimension."""
    return 7 if size <= 8 else 5 if size <= 16 else 3 if size <= 32 else 1


def solve(
    key: Array, noise: Array, target: Target, num_starts: int, max_steps: Any, tol: Any
) -> tuple[Any, Modes]:
    """Search from each start in turn, then refine the best: the solver's last state.

    Rows of normal ``noise`` place the starts. One loop runs it all, to compile the loss once.
    """
    solver: Any = natural if target.family is Full and target.penalty is None else quasi_newton
    first = solver.init(key, target)

    def run(best: Any, index: Array) -> tuple[Any, tuple[Diagonal, Array]]:
        is_last = index == num_starts

        def fresh() -> Any:
            # All starts share a key, and so their points: their free energies can be compared.
            return solver.init(key, target, _start(index, first.q.mean, best.q, noise))

        def step(state: Any) -> Any:
            state = solver.step(state, target, tol)
            is_found = ~is_last & ~state.is_searching & (state.status == Status.RUNNING.value)
            return _with_status(state, is_found, Status.CONVERGED)

        is_extra = (index > 0) & ~is_last
        limit = jnp.where(is_extra, jnp.minimum(max_steps, _STEPS_PER_EXTRA_START), max_steps)
        state = iterate(step, lax.cond(is_last, lambda: best, fresh), limit)
        found = state.q, jnp.where(state.converged, state.value, jnp.inf)
        state = _with_status(state, ~is_last & has_answer(state.status), Status.RUNNING)
        return lax.cond(~is_extra | (state.value < best.value), lambda: state, lambda: best), found

    state, found = lax.scan(run, first, jnp.arange(num_starts + 1, dtype=jnp.int32))
    modes, is_finite_at_start = _distinct(target, *jax.tree.map(lambda a: a[:-1], found))
    is_valid = (target.temperature > 0) & is_finite_at_start
    return _with_status(state, ~is_valid, Status.INVALID), modes


def _with_status(state: Any, condition: Array, status: Status) -> Any:
    return state.replace(status=first_status((condition, status), default=state.status))


def _start(index: Array, guess: Array, best: Diagonal, noise: Array) -> Array:
    """The first guess; a pair on either side of it; two pairs around the best; and so on."""
    pair = (index - 1) // 2
    # Rows of a Hadamard matrix turn successive pairs towards different corners.
    flips = lax.population_count(pair & jnp.arange(guess.size, dtype=pair.dtype)) + index
    offset = (
        jnp.where(flips % 2, 1, -1) * jnp.sign(noise[0]) * (0.75 + jnp.tanh(noise[pair + 1]) / 4)
    )
    near_guess = guess + offset * (2 + 2 * jnp.abs(guess))
    near_best = best.mean + (1 + pair) * _REACH * offset * best.gaussian().flat_stddev()
    return jnp.where(index == 0, guess, jnp.where(pair % 3 == 0, near_guess, near_best))


def _distinct(target: Target, q: Diagonal, values: Array) -> tuple[Modes, Array]:
    """The modes, and whether the energy is finite at the first guess."""
    count, size = q.mean.shape
    midpoints = ((q.mean[:, None] + q.mean) / 2).reshape(-1, size)
    energies = target.map(target.energy, jnp.vstack([target.space.flat_start(), midpoints]))
    midway = energies[1:].reshape(count, count)
    ends = jnp.maximum(jnp.diagonal(midway)[:, None], jnp.diagonal(midway))
    rounding = 16 * jnp.finfo(ends.dtype).eps * jnp.abs(ends)
    is_same = midway <= ends + _BARRIER + rounding
    order = jnp.arange(count)
    is_better = (values < values[:, None]) | (
        (values == values[:, None]) & (order < order[:, None])
    )
    is_repeat = jnp.any(is_same & is_better, 1)
    return Modes(q, gibbs(jnp.where(is_repeat, jnp.inf, values))), jnp.isfinite(energies[0])
