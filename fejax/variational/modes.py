"""The search for modes, which escapes local optima and finds the mass that one Gaussian leaves out.

A Gaussian searches from the first guess, and *scouts* then run downhill from all around it. A scout
is a point that takes L-BFGS steps within a trust radius: one gradient a step, where a Gaussian
takes dozens. Another Gaussian searches from each low point that no earlier one accounts for. If one
is far better, new scouts go out from there. Last, the best Gaussian is refined. The modes share the
mass as the Gibbs distribution of their free energies.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from optax.tree import where

from fejax._base import callables, inputs, kernels
from fejax._base.records import Record
from fejax._base.solver import Solution, Status, first_status, has_answer, iterate, pursue
from fejax.core.free_energy import gibbs
from fejax.variational import natural, quasi_newton
from fejax.variational.families import Diagonal, Full
from fejax.variational.quasi_newton import Memory, times_inverse_hessian
from fejax.variational.target import Target, nth_key

# The steps that a search gets before it is compared with the others.
_STEPS_PER_SEARCH = 100
# A scout stops when its next step promises fewer nats than its tolerance.
_SCOUT_STEPS, _SCOUT_MEMORY, _SCOUT_TOL = 100, 6, 0.01
# Two points are on different modes if the energy between them is higher by this many nats.
_BARRIER = 0.5
# Where the energy is probed on the line from a mean (0) to a point (1). The places are uneven,
# since modes may be evenly spaced.
_FRACTIONS = -0.21, -0.58, 0.21, 0.58, 1
# A gain of this many nats leaves the mode that the scouts set out from with 5% of the mass.
_LARGE_GAIN = 3.0
# In standard deviations, how far from a funnel's neck the second search starts.
_REACH = 24.0


class Scout(Record):
    """One scout in whitened coordinates, or a row for each. ``move`` is the step to try next."""

    position: Array
    energy: Array
    gradient: Array
    memory: Memory
    move: Array
    radius: Array
    is_running: Array

    @property
    def is_on_plateau(self) -> Array:
        """Whether it stopped without meeting any curvature."""
        return ~self.is_running & ~self.memory.steps.any((-2, -1))

    def points(self, frame: Diagonal) -> Array:
        """Where the scouts are, as flat unconstrained vectors."""
        return frame.mean + frame.gaussian().colour(self.position)


class Modes(Solution):
    """What the starts found, with the status and the steps of the solver on the best mode.

    Attributes:
        q: The refined Gaussian on the best mode.
        found: The Gaussian of each search.
        weights: Their shares of the mass; 0 for a repeated mode.
    """

    q: Diagonal
    found: Diagonal
    weights: Array


class _Starts(Solution):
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
    """How many points modes are sought from: the first guess, and one for each scout."""
    default = 33 if size <= 256 else 17
    return default if num_starts is None else inputs.as_count("num_starts", num_starts)


def solve(
    name: str, seed: Array, target: Target, num_starts: int, max_steps: Any, tol: Any
) -> Modes:
    """Search from every start, and refine the best Gaussian."""
    search = _begin(seed, target, num_starts)
    total = max_steps + len(search.values) * (_STEPS_PER_SEARCH + _SCOUT_STEPS) + 1
    advance = partial(_advance, seed, target, max_steps, tol)
    return _end(pursue(name, advance, search, total, target.work))


def is_unbounded(q: Diagonal) -> Array:
    """Whether some direction has spread until its variance overflows."""
    return ~jnp.isfinite(q.gaussian().flat_stddev() ** 2).all()


def _solver(target: Target) -> Any:
    return natural if target.family is Full and target.penalty is None else quasi_newton


@partial(callables.jit, static_argnames="num_starts")
def _begin(seed: Array, target: Target, num_starts: int) -> _Starts:
    first = _solver(target).init(nth_key(seed, 0), target)
    slots = min(num_starts, max(8, num_starts // 3))
    idle = _scouts_at(jnp.zeros((max(num_starts - 1, 1), first.q.mean.size), first.value.dtype))
    zero, infinity = jnp.int32(0), jnp.full_like(first.value, jnp.inf)
    return _Starts(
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
def _end(search: _Starts) -> Modes:
    weights = gibbs(jnp.where(search.is_repeat, jnp.inf, search.values))
    state, best = search.current, search.best
    # Nothing checks a step of the refinement, so if it strays the search's answer stands.
    has_strayed = ~jnp.isfinite(state.value) & jnp.isfinite(best.value) & ~is_unbounded(state.q)
    state = _with_status(where(has_strayed, best, state), has_strayed, Status.STALLED)
    state = _with_status(state, ~has_answer(search.status), Status.INVALID)
    return Modes(state.q, search.found, weights, status=state.status, num_steps=state.num_steps)


@callables.jit
def _advance(
    seed: Array, target: Target, max_steps: Any, tol: Any, search: _Starts, limit: Any
) -> _Starts:
    """Go on until ``limit``. One loop runs every search, to compile the solver once."""
    solver = _solver(target)

    def descend(search: _Starts) -> tuple[_Starts, Array]:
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

    def is_scouting(search: _Starts) -> Array:
        return (search.steps_left > 0) & search.scouts.is_running.any()

    def scout(search: _Starts) -> _Starts:
        moved = _step_scouts(target, search.frame, search.scouts)
        counts = {"steps_left": search.steps_left - 1, "num_steps": search.num_steps + 1}
        return search.replace(scouts=moved, **counts)

    def go_on(search: _Starts) -> _Starts:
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


def _next(seed: Array, target: Target, search: _Starts) -> _Starts:
    """After a search or a round of scouts: search again, send out scouts, or refine."""
    # While scouts run, the solver's state is that of a search which is already recorded.
    is_new = search.num_compared == search.count
    search = where(is_new, _recorded(search), search)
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
    start, frame = scout.points(search.frame)[chosen], search.frame
    # A much lower point may be a funnel's neck. A Gaussian climbs out of one so slowly that it
    # stops short, so the second search comes from far out on the other side.
    is_neck = (search.count == 1) & (energies[chosen] < search.lowest - _margin(size))
    beyond = frame.mean + _REACH * jnp.sign(frame.mean - start) * frame.gaussian().flat_stddev()
    start = jnp.where(is_neck, beyond, start)
    # All searches share a key, and so their points: their free energies can be compared.
    fresh = _solver(target).init(nth_key(seed, 0), target, start).replace(key=best.key)
    resumed = _with_status(best, has_answer(best.status), Status.RUNNING)
    search = search.replace(
        current=where(searches, fresh, where(refines, resumed, search.current)),
        is_open=search.is_open.at[chosen].min(is_neck),
        num_compared=search.count,
        is_refining=refines,
    )
    return lax.cond(launches, partial(_launch, seed, target), lambda search: search, search)


def _margin(size: int) -> float:
    """How far apart, in nats, two energies on a roughly Gaussian mode can be."""
    return 2.0 + size


def _recorded(search: _Starts) -> _Starts:
    state, index = search.current, search.count
    return search.replace(
        best=where((index == 0) | (state.value < search.best.value), state, search.best),
        found=jax.tree.map(lambda a, x: a.at[index].set(x, mode="drop"), search.found, state.q),
        values=search.values.at[index].set(state.value, mode="drop"),
        count=index + 1,
    )


def _launch(seed: Array, target: Target, search: _Starts) -> _Starts:
    best = search.best
    plain = target.around(nth_key(seed, 0), target.space.flat_start())
    frame = where(jnp.isfinite(best.value) & ~is_unbounded(best.q), best.q, plain)
    return search.replace(
        scouts=_new_scouts(nth_key(seed, search.count), target, frame, len(search.is_open)),
        frame=frame,
        frame_value=best.value,
        steps_left=jnp.int32(_SCOUT_STEPS),
        is_open=jnp.ones_like(search.is_open),
        num_compared=jnp.int32(0),
    )


def _compare(target: Target, index: Array, search: _Starts) -> _Starts:
    """Mark the scouts and the other searches that are on this search's mode."""
    found, values, size = search.found, search.values, target.space.flat.size
    mean, count = found.mean[index], len(search.is_open)
    ends = jnp.vstack([search.scouts.points(search.frame), found.mean])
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


def _new_scouts(key: Array, target: Target, frame: Diagonal, count: int) -> Scout:
    """Pairs of scouts: from the prior, and on either side of 0, the first guess and ``frame``."""
    guess, best, gaussian = target.space.flat_start(), frame.mean, frame.gaussian()
    rounds, size = -(-count // 8), best.size
    bits = jax.random.bits(key, (4, rounds, size + 1), jnp.uint32)
    uniform = bits[..., 1:].astype(best.dtype) / 2.0**31 - 1
    corners = jnp.sign(uniform) * (1 + jnp.abs(uniform)) / 2
    sides = np.array([1, -1], best.dtype)[:, None, None]

    draws = jax.vmap(target.draw)(bits[..., 0].reshape(-1, 2))
    draws = draws.reshape(2, rounds, size)
    from_prior = jnp.where(jnp.isfinite(draws), draws, 2 * sides * uniform[0])
    # A symmetry of sign puts a mode at a mirror image, where chance would seldom look.
    images = (sides * jnp.sign(uniform[1]) * best).at[:, 0].set([-best, 2 * guess - best])
    near_guess = guess + sides * corners[2] * (2 + 2 * jnp.abs(guess))
    # A random direction has a share of 1/√size along any given one.
    reach = (3 * math.sqrt(size + 3) * 4.0 ** (np.arange(rounds) % 4)).astype(best.dtype)
    near_best = best + sides * corners[3] * reach[:, None] * gaussian.flat_stddev()

    points = jnp.stack([from_prior, images, near_guess, near_best]).transpose(2, 0, 1, 3)
    return _scouts_at(gaussian.whiten(points.reshape(-1, size)[:count] - best))


def _scouts_at(position: Array) -> Scout:
    """A scout at each row, before its first step."""
    (count, size), dtype = position.shape, position.dtype
    zeros, empty = jnp.zeros_like(position), jnp.zeros((count, _SCOUT_MEMORY, size), dtype)
    radius = (1 + jnp.linalg.norm(position, axis=1)) / 16
    energy, is_running = jnp.full(count, jnp.inf, dtype), jnp.ones(count, bool)
    return Scout(position, energy, zeros, Memory(empty, empty), zeros, radius, is_running)


def downhill(target: Target, q: Diagonal) -> Array:
    """Where one scout gets to from the mean of ``q``."""
    scout = _scouts_at(jnp.zeros_like(q.mean)[None])
    scout = lax.fori_loop(0, _SCOUT_STEPS, lambda _, s: _step_scouts(target, q, s), scout)
    return scout.points(q)[0]


def _step_scouts(target: Target, frame: Diagonal, scouts: Scout) -> Scout:
    moved = jax.vmap(_move)(scouts, *target.whitened(frame, scouts.position + scouts.move))
    return jax.vmap(where)(scouts.is_running, moved, scouts)


def _move(scout: Scout, energy: Array, gradient: Array) -> Scout:
    """Accept or refuse the move that led to this energy, and choose the next."""
    is_better = (energy <= scout.energy) & jnp.isfinite(energy + jnp.sum(gradient**2))
    was_lost, length = jnp.isinf(scout.energy), jnp.linalg.norm(scout.move)
    change = gradient - scout.gradient
    is_convex = jnp.sum(scout.move * change) > 0
    memory = scout.memory.pushed(scout.move, change)
    memory = where(is_better & is_convex & ~was_lost, memory, scout.memory)
    radius = jnp.where(is_better, jnp.maximum(scout.radius, 2 * length), length / 4)
    radius = jnp.where(was_lost, scout.radius, radius)
    position, energy, gradient = where(
        is_better,
        (scout.position + scout.move, energy, gradient),
        (scout.position, scout.energy, scout.gradient),
    )
    direction = -times_inverse_hessian(memory, lambda vector: vector, gradient)
    # Where the slope has not eased, only the radius says how far to go.
    stretch = radius / jnp.linalg.norm(direction)
    move = direction * jnp.where(is_better & (was_lost | ~is_convex), stretch, jnp.fmin(stretch, 1))
    # With no finite point yet, draw in towards the frame.
    is_lost = jnp.isinf(energy)
    return Scout(
        jnp.where(is_lost, position / 2, position),
        energy,
        gradient,
        memory,
        jnp.where(is_lost, 0, move),
        jnp.where(is_lost, radius / 2, radius),
        jnp.where(is_lost, radius > 1e-3, -jnp.sum(move * gradient) > _SCOUT_TOL),
    )
