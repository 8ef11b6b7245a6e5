"""What a run on continuous parameters does when its particles have settled.

1. Bennett's ratio (`mbar` for two states) between the draws and the proposal, whose normaliser is
   known, gives a second ``log Z`` that owes nothing to the start.
2. Hot particles are let descend, in case they lie near a mode that tempering passed by. While it is
   hot, a mode's share goes as its volume, so a narrow one may get no particle.
3. If the two values of ``log Z`` disagree, or both are rough, the run is made again with care.
"""

import math
from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import host
from fejax._base.numerics import namespace
from fejax._base.roots import find_root
from fejax._base.solver import Status, first_status
from fejax._base.streams import nth_key
from fejax.sampling import moves, tempering
from fejax.sampling.moves import Moves, halves, joined
from fejax.sampling.proposal import Proposal
from fejax.sampling.tempering import TemperingState, merged
from fejax.variational.target import Target

if TYPE_CHECKING:
    from fejax.sampling.parameters import ParameterWalk

# An error in log Z above this is worth a second pass, whose stages keep this share of the sample.
_ROUGH, _FINE_SHARE = 0.05, 0.9
# The stages' weights always lag a little. This many nats are no disagreement.
_SLACK = 0.5
# A mode counts as missed if the proposal is this much too thin there, and it has this much mass.
_LEAST_RATIO, _LEAST_MASS = 20.0, 0.02
# Only jumps can give such a mode its right share, so this many must be accepted.
_SOME_JUMPS = 0.03
_MOST_FINDS, _DESCENT_STEPS = 8, 8


def reviewed(state: TemperingState, walk: "ParameterWalk") -> TemperingState:
    """The state as it is if all is well, and otherwise one that is running again."""
    bridged, mode, is_suspect, is_doubtful = _inspect(state, walk)
    state = state.replace(tuning=state.tuning.replace(bridged=bridged))
    if mode is not None:
        state = host.when(is_suspect, partial(_with_mode_if_missed, walk=walk, mode=mode), state)
    is_due = jax.device_get(is_doubtful) & (jax.device_get(state.status) == Status.CONVERGED.value)
    return host.when(is_due, partial(_with_second_pass, walk=walk), state)


@host.jit
def _inspect(state: TemperingState, walk: "ParameterWalk") -> tuple:
    """The second ``log Z``, a mode, whether it may be missed, and whether to run again."""
    xp = namespace(state.beta)
    tuning = state.tuning.replace(bridged=_bridge(state, walk))
    state = state.replace(tuning=tuning)
    is_rough = xp.fmin(tempering.log_evidence(state)[1], tuning.bridged[1]) > _ROUGH
    has_room = 4 * state.num_steps < len(state.betas)
    is_doubtful = (~agree(state) | is_rough) & has_room & xp.isnan(tuning.earlier)
    target = walk.target
    mode, is_suspect = _candidate(state, target) if target.has_gradient() else (None, False)
    is_suspect &= (tuning.moves.jumps_accepted > _SOME_JUMPS) & (tuning.num_finds < _MOST_FINDS)
    return tuning.bridged, mode, is_suspect, is_doubtful


def agree(state: TemperingState) -> Array:
    """Whether the stages, the bridge and any earlier pass allow the same ``log Z``."""
    xp = namespace(state.beta)
    (log_z, error), (other, other_error) = tempering.log_evidence(state), state.tuning.bridged
    is_apart = xp.abs(other - log_z) > _SLACK + 4 * xp.hypot(error, other_error)
    best = xp.where(other_error < error, other + 4 * other_error, log_z + 4 * error)
    return ~is_apart & ~(best < state.tuning.earlier - _SLACK / 2)


def _bridge(state: TemperingState, walk: "ParameterWalk") -> Array:
    """``log Z`` and its error, from the latest draws and as many of the proposal's."""
    xp = namespace(state.beta)
    proposal, count = state.tuning.moves.proposal, state.latest.loss.size
    own = jax.tree.map(lambda a: merged(xp.moveaxis(halves(a), 1, -2)), state.latest)
    points = moves.fresh(state.seed + 1, proposal, count // 2)
    fresh = jax.tree.map(halves, walk.cloud_at(state.tuning.start, joined(points)))
    both = jax.tree.map(lambda *parts: xp.concatenate(parts, -1), own, fresh)
    log_proposal = host.softmax(host.each(Proposal.log_joint, proposal, both.states), 1)[1]
    gaps = both.remaining(walk.temperature()) - both.log_start + log_proposal
    origin = gaps[0, 0]
    gaps, sides = gaps - origin, xp.where(xp.arange(count) < count // 2, -1, 1).astype(gaps.dtype)

    def balance(free_energy: Array) -> tuple[Array, Array]:
        """How much more of the draws the proposal claims than the reverse, and its slope."""
        claimed = 1 / (1 + xp.exp(sides * (gaps - free_energy)))
        return -xp.sum(sides * claimed), xp.sum(claimed * (1 - claimed))

    def newton(free_energy: Array) -> tuple[Array, Array]:
        excess, overlap = balance(free_energy)
        return excess, excess / overlap

    reach = xp.max(xp.abs(gaps), where=xp.isfinite(gaps), initial=0) + 30
    root = find_root(newton, xp.zeros_like(reach), -reach, reach, 0.01)
    error = xp.sqrt(xp.maximum(1 / balance(root.value)[1] - 2 / count, 0))
    error = xp.where(root.converged & ~xp.isnan(error), error, np.inf)
    return xp.stack([-origin - root.value, error])


def _first_proposal(state: TemperingState) -> Proposal:
    return jax.tree.map(lambda a: a[0], state.tuning.moves.proposal)


def _is_thin(state: TemperingState, points: Array, energy: Array) -> Array:
    """Whether ``q*`` is far denser than the proposal at each point."""
    log_proposal = host.softmax(_first_proposal(state).log_joint(points))[1]
    return -energy - state.tuning.bridged[0] - log_proposal > math.log(_LEAST_RATIO)


def _candidate(state: TemperingState, target: Target) -> tuple[Proposal, Array]:
    """A component where Laplace's method finds most mass unseen after a descent, and if any is."""
    xp = namespace(state.beta)
    proposal = _first_proposal(state)
    hot = state.trail.states[:, : tempering.NUM_SLOTS // 2].reshape(proposal.size, -1)
    frame = jax.tree.map(lambda a: a[xp.argmax(proposal.log_weights), None], proposal)
    points, energy, slope, variance = _descended(target, hot, frame)
    has_arrived = variance * xp.sum(slope**2, 0) < proposal.size
    log_mass = proposal.size / 2 * xp.log(variance) - energy
    is_candidate = has_arrived & _is_thin(state, points, energy)
    best = xp.argmax(xp.where(is_candidate, log_mass, -np.inf))
    width, mean = xp.sqrt(variance[best]), points[None, :, best, None]
    mode = frame.replace(means=mean, roots=frame.roots * width, inverses=frame.inverses / width)
    return mode, is_candidate.any()


def _missed_mass(state: TemperingState, walk: "ParameterWalk", mode: Proposal) -> Array:
    """About how many particles would jump to the mode, and to where the proposal is thin."""
    noise, stretches, _ = moves.random_parts(nth_key(state.seed, 3), mode, 256)
    points = mode.draws(jnp.ones((1, 1), bool), noise[0], stretches[0])
    energy = walk.target.map(walk.target.energy, points.T)
    weights = jnp.exp(jnp.minimum(-energy - state.tuning.bridged[0] - mode.log_joint(points)[0], 0))
    return jnp.mean(jnp.where(_is_thin(state, points, energy), weights, 0))


def _descended(target: Target, points: Array, frame: Proposal) -> tuple[Array, ...]:
    """The points after some steps downhill in a frame, with energy, slope and 1/curvature."""
    xp = namespace(points)
    colour = partial(frame.colour, xp.ones((1, 1), bool))

    def step(_: int, carry: tuple) -> tuple:
        points, energy, slope, length = carry
        trial = points - colour(length * slope)
        new_energy, gradient = target.slopes_at(trial.T)
        new_slope = frame.pull_back(gradient.T)
        is_lower = new_energy < energy
        # The step of Barzilai and Borwein (1988), where the last one met curvature.
        secant = length * xp.sum(slope**2, 0) / xp.sum(slope * (slope - new_slope), 0)
        longer = xp.where((secant > 0) & (secant < np.inf), secant, 2 * length)
        # At the bottom a step fails by rounding, and the curvature that is known should stay.
        shorter = xp.where(new_energy < energy + 0.01, length, length / 4)
        new, old = (trial, new_energy, new_slope, longer), (points, energy, slope, shorter)
        return jax.tree.map(partial(xp.where, is_lower), new, old)

    short = xp.full_like(points[0], 0.02)
    first = points, short * np.inf, xp.zeros_like(points), short
    return host.repeat(_DESCENT_STEPS, step, first)


@host.kernel
def _with_mode_if_missed(
    state: TemperingState, walk: "ParameterWalk", mode: Proposal
) -> TemperingState:
    """Offer jumps to a missed mode for two stages, after which the particles must settle anew."""
    tuning = state.tuning
    tuning = tuning.replace(moves=tuning.moves.including(mode), num_finds=tuning.num_finds + 1)
    offering = state.replace(tuning=tuning, num_settled=jnp.int32(-2), status=first_status())
    return host.when(_missed_mass(state, walk, mode) > _LEAST_MASS, lambda _: offering, state)


@host.jit
def _with_second_pass(state: TemperingState, walk: "ParameterWalk") -> TemperingState:
    """The estimates disagree when the particles came late to the bulk of ``q*``.

    It lay far from the start, or it narrowed all at once. So the second start reaches as far as
    the draws do, and the second pass takes finer steps.
    """
    xp = namespace(state.beta)
    tuning, (log_z, error) = state.tuning, tempering.log_evidence(state)
    start, points = tuning.start, tuning.first
    if start.is_own:
        centre, old = start.frame.mean[:, None], start.frame.scale
        reach = xp.sqrt(xp.mean((state.cloud.states - centre) ** 2, 1))
        widths = xp.where(agree(state), reach, xp.maximum(old, 2 * reach))
        widths = xp.where(start.is_prior, old, widths)
        start = start.replace(frame=start.frame._unchecked(scale=widths))
        points = points + (points - centre) * (widths / old - 1)[:, None]
    fresh = tuning.replace(
        start=start,
        moves=Moves.around(points),
        bridged=tuning.bridged * np.nan,
        earlier=xp.fmax(log_z - 4 * error, tuning.bridged[0] - 4 * tuning.bridged[1]),
        num_finds=np.int32(0),
    )
    return tempering.restarted(state, walk.cloud_at(start, points), fresh, _FINE_SHARE)
