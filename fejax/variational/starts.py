"""Several starts, which escape local optima and find the modes that one Gaussian leaves out.

A Gaussian searches from the first guess, and `scouts` then run downhill from all around it. Another
Gaussian searches from each low point that no earlier one accounts for. If one of them is far
better, new scouts go out from there. Last, the best Gaussian is refined.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import callables, inputs, kernels
from fejax._base.records import Record
from fejax._base.solver import Solution, Status, first_status, has_answer, iterate, pursue
from fejax.core.free_energy import gibbs
from fejax.variational import natural, quasi_newton, scouts, seeds
from fejax.variational.families import Diagonal, Full
from fejax.variational.quasi_newton import select
from fejax.variational.scouts import Scout
from fejax.variational.target import Target

# The steps that a search gets before it is compared with the others.
_STEPS_PER_SEARCH = 100
# Two points are on different modes if the energy between them is higher by this many nats.
_BARRIER = 0.5
# Of the way to a point: behind, between and there. Uneven, since modes may be evenly spaced.
_FRACTIONS = -0.21, -0.58, 0.21, 0.58, 1
# A gain of this many nats leaves the mode that the scouts set out from with 5% of the mass.
_LARGE_GAIN = 3.0
# In standard deviations, how far from a funnel's neck the second search starts.
_REACH = 24.0


class Modes(Record):
    """The Gaussian that each search found, and its share of the mass; 0 for a repeated mode."""

    q: Diagonal
    weights: Array


class Search(Solution):
    """All the starts, between steps. ``num_steps`` counts those of solvers and of scouts.

    Attributes:
        current: The solver's state in this search, or in the refinement.
        best: Its state at the end of the best search.
        found: The Gaussian of each search.
        values: Their ``J/T``.
        is_repeat: Whether a better search found the same mode.
        count: The searches that have ended.
        is_refining: Whether they all have.
        scouts: The last scouts.
        frame: The Gaussian that they set out from.
        frame_value: Its ``J/T``.
        steps_left: The steps that they may still take.
        is_open: Whether each is somewhere that no search accounts for.
        num_compared: The searches that they have been compared with.
        lowest: The least energy at a search's mean.
    """

    current: Any
    best: Any
    found: Diagonal
    values: Array
    is_repeat: Array
    count: Array
    is_refining: Array
    scouts: Scout
    frame: Diagonal
    frame_value: Array
    steps_left: Array
    is_open: Array
    num_compared: Array
    lowest: Array


def as_num_starts(num_starts: int | None, size: int) -> int:
    """The first guess and the scouts."""
    default = 33 if size <= 256 else 17
    return default if num_starts is None else inputs.as_count("num_starts", num_starts)


def solve(
    name: str, seed: Array, target: Target, num_starts: int, max_steps: Any, tol: Any
) -> tuple[Any, Modes]:
    """The solver's last state on the best mode, and all the modes."""
    search = _begin(seed, target, num_starts)
    total = max_steps + len(search.values) * (_STEPS_PER_SEARCH + scouts.MOST_STEPS) + 1
    advance = partial(_advance, seed, target, max_steps, tol)
    return _end(pursue(name, advance, search, total, target.work))


def is_unbounded(q: Diagonal) -> Array:
    """Whether some direction has spread until its variance overflows."""
    return ~jnp.isfinite(q.gaussian().flat_stddev() ** 2).all()


def _solver(target: Target) -> Any:
    return natural if target.family is Full and target.penalty is None else quasi_newton


@partial(callables.jit, static_argnames="num_starts")
def _begin(seed: Array, target: Target, num_starts: int) -> Search:
    first = _solver(target).init(seeds.key(seed, 0), target)
    slots = min(num_starts, max(8, num_starts // 3))
    idle = scouts.at(jnp.zeros((max(num_starts - 1, 1), first.q.mean.size), first.value.dtype))
    zero, infinity = jnp.int32(0), jnp.full_like(first.value, jnp.inf)
    return Search(
        current=first,
        best=first,
        found=jax.tree.map(lambda a: jnp.broadcast_to(a, (slots, *a.shape)), first.q),
        values=jnp.broadcast_to(infinity, slots),
        is_repeat=jnp.zeros(slots, bool),
        count=zero,
        is_refining=jnp.bool_(False),
        scouts=idle,
        frame=first.q,
        frame_value=infinity,
        steps_left=zero,
        is_open=jnp.zeros(len(idle.energy), bool),
        num_compared=zero,
        lowest=infinity,
        status=first_status(),
        num_steps=zero,
    )


@kernels.jit
def _end(search: Search) -> tuple[Any, Modes]:
    weights = gibbs(jnp.where(search.is_repeat, jnp.inf, search.values))
    state, best = search.current, search.best
    # Nothing checks a step of the refinement, so if it strays the search's answer stands.
    has_strayed = ~jnp.isfinite(state.value) & jnp.isfinite(best.value) & ~is_unbounded(state.q)
    state = _with_status(select(has_strayed, best, state), has_strayed, Status.STALLED)
    state = _with_status(state, ~has_answer(search.status), Status.INVALID)
    return state, Modes(search.found, weights)


@callables.jit
def _advance(
    seed: Array, target: Target, max_steps: Any, tol: Any, search: Search, limit: Any
) -> Search:
    """Go on until ``limit``. One loop runs every search, to compile the solver once."""
    solver = _solver(target)

    def descend(search: Search) -> tuple[Search, Array]:
        def step(state: Any) -> Any:
            state = solver.step(state, target, tol)
            is_found = ~search.is_refining & ~state.is_searching & _is_running(state)
            return _with_status(state, is_found, Status.CONVERGED)

        before = search.current.num_steps
        most = jnp.where(search.is_refining, max_steps, jnp.minimum(max_steps, _STEPS_PER_SEARCH))
        state = iterate(step, search.current, jnp.minimum(most, before + limit - search.num_steps))
        is_over = (state.status != Status.MAX_STEPS.value) | (state.num_steps >= most)
        num_steps = search.num_steps + state.num_steps - before
        return search.replace(current=state, num_steps=num_steps), is_over

    def is_scouting(search: Search) -> Array:
        return (search.steps_left > 0) & search.scouts.is_running.any()

    def scout(search: Search) -> Search:
        moved = scouts.step(search.scouts, target, search.frame)
        counts = {"steps_left": search.steps_left - 1, "num_steps": search.num_steps + 1}
        return search.replace(scouts=moved, **counts)

    def go_on(search: Search) -> Search:
        search = lax.while_loop(lambda s: is_scouting(s) & (s.num_steps < limit), scout, search)
        search, is_over = descend(search)
        is_over &= ~is_scouting(search)
        search = _with_status(search, is_over & search.is_refining, Status.CONVERGED)
        is_due = is_over & ~search.is_refining
        return lax.cond(is_due, partial(_next, seed, target), lambda search: search, search)

    return iterate(go_on, search, limit)


def _is_running(state: Any) -> Array:
    return state.status == Status.RUNNING.value


def _with_status(state: Any, condition: Array, status: Status) -> Any:
    return state.replace(status=first_status((condition, status), default=state.status))


def _next(seed: Array, target: Target, search: Search) -> Search:
    """After a search or a round of scouts: search again, send out scouts, or refine."""
    # While scouts run, the solver's state is that of a search which is already recorded.
    is_new = search.num_compared == search.count
    search = select(is_new, _recorded(search), search)
    search = lax.fori_loop(search.num_compared, search.count, partial(_compare, target), search)
    best, scout, size = search.best, search.scouts, target.space.flat.size

    # A higher point matters only if its mode is over a hundred times as wide in every direction.
    is_low = (scout.energy < search.lowest + 20 + 5 * size) | scout.is_on_plateau
    energies = jnp.where(search.is_open & is_low, scout.energy, jnp.inf)
    has_room = search.count < len(search.values)
    searches = has_room & jnp.isfinite(energies.min())
    is_far_better = best.value < search.frame_value - _LARGE_GAIN
    launches = has_room & ~searches & is_new & ((search.count == 1) | is_far_better)
    refines = ~searches & ~launches

    chosen = jnp.argmin(energies)
    start, frame = scouts.points(scout, search.frame)[chosen], search.frame
    # A much lower point may be a funnel's neck. A Gaussian climbs out of one so slowly that it
    # stops short, so the second search comes from far out on the other side.
    is_neck = (search.count == 1) & (energies[chosen] < search.lowest - _margin(size))
    beyond = frame.mean + _REACH * jnp.sign(frame.mean - start) * frame.gaussian().flat_stddev()
    start = jnp.where(is_neck, beyond, start)
    # All searches share a key, and so their points: their free energies can be compared.
    fresh = _solver(target).init(seeds.key(seed, 0), target, start).replace(key=best.key)
    resumed = _with_status(best, has_answer(best.status), Status.RUNNING)
    search = search.replace(
        current=select(searches, fresh, select(refines, resumed, search.current)),
        is_open=search.is_open.at[chosen].min(is_neck),
        num_compared=search.count,
        is_refining=refines,
    )
    return lax.cond(launches, partial(_launch, seed, target), lambda search: search, search)


def _margin(size: int) -> float:
    """How far apart, in nats, two energies on a roughly Gaussian mode can be."""
    return 2.0 + size


def _recorded(search: Search) -> Search:
    state, index = search.current, search.count
    return search.replace(
        best=select((index == 0) | (state.value < search.best.value), state, search.best),
        found=jax.tree.map(lambda a, x: a.at[index].set(x, mode="drop"), search.found, state.q),
        values=search.values.at[index].set(state.value, mode="drop"),
        count=index + 1,
    )


def _launch(seed: Array, target: Target, search: Search) -> Search:
    best = search.best
    plain = target.around(seeds.key(seed, 0), target.space.flat_start())
    frame = select(jnp.isfinite(best.value) & ~is_unbounded(best.q), best.q, plain)
    return search.replace(
        scouts=scouts.launch(seeds.key(seed, search.count), target, frame, len(search.is_open)),
        frame=frame,
        frame_value=best.value,
        steps_left=jnp.int32(scouts.MOST_STEPS),
        is_open=jnp.ones_like(search.is_open),
        num_compared=jnp.int32(0),
    )


def _compare(target: Target, index: Array, search: Search) -> Search:
    """Mark the scouts and the other searches that are on this search's mode."""
    found, values, size = search.found, search.values, target.space.flat.size
    mean, count = found.mean[index], len(search.is_open)
    ends = jnp.vstack([scouts.points(search.scouts, search.frame), found.mean])
    fractions = np.array(_FRACTIONS, mean.dtype)[:, None, None]
    lines = (mean + fractions * (ends - mean)).reshape(-1, size)
    energies = target.map(target.energy, jnp.vstack([target.space.flat_start(), mean, lines]))
    at_guess, own, along = energies[0], energies[1], energies[2:].reshape(len(fractions), -1)
    higher = jnp.maximum(own, along[-1])
    rounding = 4 * jnp.finfo(own.dtype).eps * jnp.abs(higher)
    is_joined = jnp.all(along[2:] <= higher + _BARRIER + rounding, 0) & jnp.isfinite(values[index])

    # With no barrier, a deep well or a plateau may still hold mass that this Gaussian misses.
    rise, margin = along[-1, :count] - own, _margin(size) + rounding[:count]
    is_apart = (rise < -margin) | (search.scouts.is_on_plateau & (rise > margin))
    # A Gaussian that sits on a pass between two modes accounts for neither.
    is_apart |= jnp.any(jnp.maximum(along[:2], along[2:4]) < own - _BARRIER - rounding)
    log_dets = jax.vmap(lambda q: q.gaussian().log_det())(found)
    is_same = is_joined[count:] & (jnp.abs(log_dets - log_dets[index]) < 2 + size / 10)
    is_same &= jnp.arange(len(values)) < index
    is_repeat = search.is_repeat | (is_same & (values > values[index]))
    is_valid = (target.temperature > 0) & jnp.isfinite(at_guess)
    return _with_status(search, ~is_valid, Status.INVALID).replace(
        is_repeat=is_repeat.at[index].max(jnp.any(is_same & (values <= values[index]))),
        is_open=search.is_open & (is_apart | ~is_joined[:count]),
        lowest=jnp.fmin(search.lowest, own),
    )
