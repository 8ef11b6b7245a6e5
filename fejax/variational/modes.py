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
from jax import Array

from fejax._base import host, inputs, padding
from fejax._base.host import is_running, where, with_status
from fejax._base.numerics import namespace
from fejax._base.records import Record
from fejax._base.solver import Solution, Status, has_answer, iterate, pursue
from fejax._base.streams import words
from fejax.variational import families, natural, quasi_newton
from fejax.variational.families import Diagonal, Full
from fejax.variational.quasi_newton import Memory, times_inverse_hessian
from fejax.variational.target import Target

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
    """A row for each scout, in whitened coordinates. ``move`` is the step to try next."""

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
        return ~self.is_running & ~self.memory.steps.any((0, 2))

    def points(self, frame: Diagonal) -> Array:
        """Where the scouts are, as flat unconstrained vectors."""
        return frame.mean + frame.colour(self.position)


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
        log_dets: The logarithms of their volumes.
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
    log_dets: Array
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


def placed(key: Array, target: Target, *settings: Any) -> tuple[Array, Target]:
    """The key's data, and the target: on the `host`, for a direct call on a small full Gaussian."""
    data = jax.random.key_data(inputs.as_key(key))
    is_small = _solver(target) is natural and target.columns <= families.LARGEST_FULL_BY_DEFAULT
    if not (is_small and padding.is_direct(data, target, settings)):
        return data, target
    return host.fetched(data), target.on_host()


def solve(
    name: str, seed: Array, target: Target, num_starts: int, max_steps: Any, tol: Any
) -> Modes:
    """Search from every start, and refine the best Gaussian."""
    search = _begin(seed, target, num_starts)
    total = max_steps + len(search.values) * (_STEPS_PER_SEARCH + _SCOUT_STEPS) + 1
    advance = partial(_advance, seed, target, jax.device_get(max_steps), tol)
    return _end(pursue(name, advance, search, total, target.work))


def is_unbounded(q: Diagonal) -> Array:
    """Whether some direction has spread until its variance overflows."""
    return ~namespace(q).isfinite(q.stddev() ** 2).all()


def _solver(target: Target) -> Any:
    return natural if target.family is Full and target.penalty is None else quasi_newton


@partial(host.jit, static_argnames="num_starts")
def _begin(seed: Array, target: Target, num_starts: int) -> _Starts:
    xp = namespace(seed)
    first = _solver(target).begin(words(seed, (2,)), target, target.space.flat_start(xp))
    q, slots = first.q, min(num_starts, max(8, num_starts // 3))
    idle = _scouts_at(xp.zeros((max(num_starts - 1, 1), q.mean.size), q.mean.dtype))
    zero, infinity = xp.int32(0), xp.full_like(first.value, np.inf)
    return _Starts(
        current=first,
        best=first,
        found=jax.tree.map(lambda a: xp.broadcast_to(a, (slots, *a.shape)), q),
        values=xp.broadcast_to(infinity, slots),
        log_dets=xp.broadcast_to(infinity, slots),
        is_repeat=xp.zeros(slots, bool),
        count=zero,
        is_refining=xp.bool_(False),
        scouts=idle,
        frame=q,
        frame_value=infinity,
        steps_left=zero,
        is_open=xp.zeros(len(idle.energy), bool),
        num_compared=zero,
        lowest=infinity,
        status=first.status,
        num_steps=zero,
    )


@host.jit
def _end(search: _Starts) -> Modes:
    xp, state, best = namespace(search), search.current, search.best
    weights, _ = host.softmax(xp.where(search.is_repeat, -np.inf, -search.values))
    # Nothing checks a step of the refinement, so if it strays the search's answer stands.
    has_strayed = ~xp.isfinite(state.value) & xp.isfinite(best.value) & ~is_unbounded(state.q)
    state = with_status(where(has_strayed, best, state), has_strayed, Status.STALLED)
    state = with_status(state, ~has_answer(search.status), Status.INVALID)
    return Modes(state.q, search.found, weights, status=state.status, num_steps=state.num_steps)


@host.jit
def _advance(
    seed: Array, target: Target, max_steps: Any, tol: Any, search: _Starts, limit: Any
) -> _Starts:
    """Go on until ``limit``. One loop runs every search, to compile the solver once."""
    xp = namespace(seed)

    def is_scouting(search: _Starts) -> Array:
        return (search.steps_left > 0) & search.scouts.is_running.any()

    def scout(search: _Starts) -> _Starts:
        most = xp.minimum(search.steps_left, limit - search.num_steps)
        count, scouts = _run_scouts(search.scouts, target, search.frame, most)
        counts = {"steps_left": search.steps_left - count, "num_steps": search.num_steps + count}
        return search.replace(scouts=scouts, **counts)

    def go_on(search: _Starts) -> _Starts:
        search = host.when(is_scouting(search), scout, search)
        before, is_refining = search.current.num_steps, search.is_refining
        most = xp.where(is_refining, max_steps, xp.minimum(max_steps, _STEPS_PER_SEARCH))
        end = xp.minimum(most, before + limit - search.num_steps).astype(np.int32)
        state = _descend(search.current, target, tol, is_refining, end)
        is_over = (state.status != Status.MAX_STEPS.value) | (state.num_steps >= most)
        is_over &= ~is_scouting(search)
        num_steps = search.num_steps + state.num_steps - before
        search = search.replace(current=state, num_steps=num_steps)
        search = with_status(search, is_over & is_refining, Status.CONVERGED)
        return host.when(is_over & ~is_refining, partial(_next, seed, target), search)

    return iterate(go_on, search, limit)


@host.jit
def _descend(state: Any, target: Target, tol: Any, is_refining: Array, limit: Array) -> Any:
    def step(state: Any) -> Any:
        advance = natural.advance if _solver(target) is natural else quasi_newton.step
        state = advance(state, target, tol)
        is_found = ~is_refining & ~state.is_searching & is_running(state)
        return with_status(state, is_found, Status.CONVERGED)

    return iterate(step, state, limit)


def _next(seed: Array, target: Target, search: _Starts) -> _Starts:
    """After a search or a round of scouts: search again, send out scouts, or refine."""
    # While scouts run, the solver's state is that of a search which is already recorded.
    xp, is_new = namespace(seed), search.num_compared == search.count
    search = host.when(is_new, _recorded, search)
    search = host.while_loop(lambda s: s.num_compared < s.count, partial(_compare, target), search)
    best, scout, size = search.best, search.scouts, target.space.flat.size

    # A higher point matters only if its mode is over a hundred times as wide in every direction.
    is_low = (scout.energy < search.lowest + 20 + 5 * size) | scout.is_on_plateau
    energies = xp.where(search.is_open & is_low, scout.energy, np.inf)
    has_room = search.count < len(search.values)
    searches = has_room & xp.isfinite(energies.min())
    is_far_better = best.value < search.frame_value - _LARGE_GAIN
    launches = has_room & ~searches & is_new & ((search.count == 1) | is_far_better)
    refines = ~searches & ~launches

    chosen = xp.argmin(energies)
    start, frame = scout.points(search.frame)[chosen], search.frame
    # A much lower point may be a funnel's neck. A Gaussian climbs out of one so slowly that it
    # stops short, so the second search comes from far out on the other side.
    is_neck = (search.count == 1) & (energies[chosen] < search.lowest - _margin(size))
    beyond = frame.mean + _REACH * xp.sign(frame.mean - start) * frame.stddev()
    # All searches share a seed, and so their points: their free energies can be compared.
    fresh = _solver(target).begin(best.key, target, xp.where(is_neck, beyond, start))
    resumed = with_status(best, has_answer(best.status), Status.RUNNING)
    search = search.replace(
        current=where(searches, fresh, where(refines, resumed, search.current)),
        is_open=search.is_open & (is_neck | (xp.arange(len(energies)) != chosen)),
        is_refining=refines,
    )
    return host.when(launches, partial(_launch, seed, target), search)


def _margin(size: int) -> float:
    """How far apart, in nats, two energies on a roughly Gaussian mode can be."""
    return 2.0 + size


def _recorded(search: _Starts) -> _Starts:
    state, index, q = search.current, search.count, search.current.q
    tables = search.found, search.values, search.log_dets
    found, values, log_dets = host.with_row(tables, index, (q, state.value, q.log_det()))
    best = where((index == 0) | (state.value < search.best.value), state, search.best)
    return search.replace(best=best, found=found, values=values, log_dets=log_dets, count=index + 1)


def _launch(seed: Array, target: Target, search: _Starts) -> _Starts:
    xp, best = namespace(seed), search.best
    plain = target.around(best.key, target.space.flat_start(xp))
    frame = where(xp.isfinite(best.value) & ~is_unbounded(best.q), best.q, plain)
    own_seed = seed + search.count.astype(seed.dtype)
    return search.replace(
        scouts=_new_scouts(own_seed, target, frame, len(search.is_open)),
        frame=frame,
        frame_value=best.value,
        steps_left=xp.int32(_SCOUT_STEPS),
        is_open=xp.ones_like(search.is_open),
        num_compared=xp.int32(0),
    )


def _compare(target: Target, search: _Starts) -> _Starts:
    """Mark the scouts and the other searches that are on the mode of the next search."""
    xp, index = namespace(search), search.num_compared
    found, values, size = search.found, search.values, target.space.flat.size
    mean, count = found.mean[index], len(search.is_open)
    ends = xp.vstack([search.scouts.points(search.frame), found.mean])
    fractions = np.array(_FRACTIONS, mean.dtype)[:, None, None]
    lines = (mean + fractions * (ends - mean)).reshape(-1, size)
    loss, log_prior = target.terms_at(xp.vstack([target.space.flat_start(xp), mean, lines]), "fit")
    energies = loss / target.temperature - log_prior
    at_guess, own, along = energies[0], energies[1], energies[2:].reshape(len(fractions), -1)
    higher = xp.maximum(own, along[-1])
    rounding = 4 * xp.finfo(own.dtype).eps * abs(higher)
    is_joined = xp.all(along[2:] <= higher + _BARRIER + rounding, 0) & xp.isfinite(values[index])

    # With no barrier, a deep well or a plateau may still hold mass that this Gaussian misses.
    rise, margin = along[-1, :count] - own, _margin(size) + rounding[:count]
    is_apart = (rise < -margin) | (search.scouts.is_on_plateau & (rise > margin))
    # A Gaussian that sits on a pass between two modes accounts for neither.
    is_apart |= xp.any(xp.maximum(along[:2], along[2:4]) < own - _BARRIER - rounding)
    order = xp.arange(len(values))
    is_same = is_joined[count:] & (abs(search.log_dets - search.log_dets[index]) < 2 + size / 10)
    is_same &= order < index
    is_beaten = (order == index) & xp.any(is_same & (values <= values[index]))
    is_valid = (target.temperature > 0) & xp.isfinite(at_guess)
    return with_status(search, ~is_valid, Status.INVALID).replace(
        is_repeat=search.is_repeat | is_beaten | (is_same & (values > values[index])),
        is_open=search.is_open & (is_apart | ~is_joined[:count]),
        lowest=xp.fmin(search.lowest, own),
        num_compared=index + 1,
    )


def _new_scouts(seed: Array, target: Target, frame: Diagonal, count: int) -> Scout:
    """Pairs of scouts: from the prior, and on either side of 0, the first guess and ``frame``."""
    xp = namespace(seed)
    guess, best = target.space.flat_start(xp), frame.mean
    rounds, size = -(-count // 8), best.size
    bits = words(seed, (4, rounds, size + 1))
    uniform = bits[..., 1:].astype(best.dtype) / 2.0**31 - 1
    corners = xp.sign(uniform) * (1 + abs(uniform)) / 2
    sides = np.array([1, -1], best.dtype)[:, None, None]

    draws = target.draws(bits[..., 0].reshape(-1, 2)).reshape(2, rounds, size)
    from_prior = xp.where(xp.isfinite(draws), draws, 2 * sides * uniform[0])
    # A symmetry of sign puts a mode at a mirror image, where chance would seldom look.
    mirrored = xp.stack([-best, 2 * guess - best])[:, None]
    images = xp.concatenate([mirrored, sides * xp.sign(uniform[1, 1:]) * best], 1)
    near_guess = guess + sides * corners[2] * (2 + 2 * abs(guess))
    # A random direction has a share of 1/√size along any given one.
    reach = (3 * math.sqrt(size + 3) * 4.0 ** (np.arange(rounds) % 4)).astype(best.dtype)
    near_best = best + sides * corners[3] * reach[:, None] * frame.stddev()

    points = xp.stack([from_prior, images, near_guess, near_best]).transpose(2, 0, 1, 3)
    return _scouts_at(frame.whiten(points.reshape(-1, size)[:count] - best))


def _scouts_at(position: Array) -> Scout:
    """A scout at each row, before its first step."""
    xp, (count, size), dtype = namespace(position), position.shape, position.dtype
    zeros, empty = xp.zeros_like(position), xp.zeros((_SCOUT_MEMORY, count, size), dtype)
    radius = (1 + xp.linalg.norm(position, axis=1)) / 16
    energy, is_running = xp.full(count, np.inf, dtype), xp.ones(count, bool)
    return Scout(position, energy, zeros, Memory(empty, empty), zeros, radius, is_running)


def downhill(target: Target, q: Diagonal) -> Array:
    """Where one scout gets to from the mean of ``q``."""
    _, scout = _run_scouts(_scouts_at(jnp.zeros_like(q.mean)[None]), target, q, _SCOUT_STEPS)
    return scout.points(q)[0]


def _run_scouts(scouts: Scout, target: Target, frame: Diagonal, most: Any) -> tuple[Array, Scout]:
    """How many steps it took for all to stop, and where they did."""

    def step(carry: tuple[Array, Scout]) -> tuple[Array, Scout]:
        count, scouts = carry
        return count + 1, _move(scouts, *target.whitened(frame, scouts.position + scouts.move))

    first = np.int32(0), scouts
    return host.while_loop(lambda c: (c[0] < most) & c[1].is_running.any(), step, first)


def _move(scout: Scout, energy: Array, gradient: Array) -> Scout:
    """Accept or refuse the moves that led to these energies, and choose the next."""
    xp = namespace(energy)

    def by_row(condition: Array, chosen: Array, other: Array) -> Array:
        return xp.where(condition[:, None], chosen, other)

    is_better = (energy <= scout.energy) & xp.isfinite(energy + (gradient**2).sum(1))
    is_better &= scout.is_running
    was_lost, length = xp.isinf(scout.energy), xp.linalg.norm(scout.move, axis=1)
    change = gradient - scout.gradient
    is_curved = ((scout.move * change).sum(1) > 0) & ~was_lost
    pushed = scout.memory.pushed(scout.move, change)
    memory = jax.tree.map(partial(by_row, is_better & is_curved), pushed, scout.memory)
    radius = xp.where(is_better, xp.maximum(scout.radius, 2 * length), length / 4)
    radius = xp.where(was_lost, scout.radius, radius)
    position = by_row(is_better, scout.position + scout.move, scout.position)
    gradient = by_row(is_better, gradient, scout.gradient)
    energy = xp.where(is_better, energy, scout.energy)
    direction = -times_inverse_hessian(memory, lambda vector: vector, gradient)
    # Where the slope has not eased, only the radius says how far to go.
    stretch = radius / xp.linalg.norm(direction, axis=1)
    move = direction * xp.where(is_better & ~is_curved, stretch, xp.fmin(stretch, 1))[:, None]
    # With no finite point yet, draw in towards the frame.
    is_lost = xp.isinf(energy)
    goes_on = xp.where(is_lost, radius > 1e-3, -(move * gradient).sum(1) > _SCOUT_TOL)
    goes_on &= scout.is_running
    return Scout(
        by_row(is_lost, position / 2, position),
        energy,
        gradient,
        memory,
        xp.where((is_lost | ~goes_on)[:, None], 0, move),
        xp.where(is_lost, radius / 2, radius),
        goes_on,
    )
