"""Tempered sequential Monte Carlo (Del Moral, Doucet and Jasra, 2006), on any space of states.

Particles go from a start ``q₀`` to ``q* ∝ prior·exp(−L/T)`` through ``q₀·exp(−β·u)``, where
``u = L/T − log(prior/q₀)`` and ``β`` rises from 0 to 1. A stage weighs the particles by the Gibbs
distribution of ``u`` at the temperature ``1/Δβ``, and resamples them. Moves then spread the
particles out again. At ``β = 1`` they go on moving until they have settled.

The particles form populations that are resampled apart, and whose spread gives the error bars.
Arrays have the particles on their last axis, which is the layout that a CPU vectorises.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import callables, host, inputs, kernels, padding, streams
from fejax._base.inputs import PyTree
from fejax._base.numerics import namespace, positive_or_one, without_gradient
from fejax._base.records import Record
from fejax._base.roots import find_root
from fejax._base.sharding import replicated, spread_rows
from fejax._base.solver import Solution, Status, first_status, iterate, pursue
from fejax._base.stored import by_name
from fejax._base.streams import nth_key, words

NUM_POPULATIONS = 16
# Each particle leaves a record of this many stages, chosen at random; some leave their states too.
NUM_SLOTS, NUM_KEPT_WHOLE = 32, 16
# The last stages leave no feature a higher correlation with where it was.
_CORRELATION_AT_LAST = 0.15
_MOST_MOVES = 64
# A feature whose mean moves by this many standard errors has not settled.
_LARGEST_DRIFT = 4.5
_NUM_PIVOTS = 16
_LEAST_RISE = 1e-34
# Student's t for the populations' degrees of freedom, over the normal's, at 95%.
_FEW_POPULATIONS = 1.09


@by_name
class Cloud(NamedTuple):
    """Particles, with their loss, ``log q₀``, and ``log(prior/q₀)``."""

    states: PyTree
    loss: Array
    log_start: Array
    log_ratio: Array

    def remaining(self, temperature: Array) -> Array:
        """``u``. It is ``+inf`` for a state that ``q*`` cannot take."""
        remaining = self.loss / temperature - self.log_ratio
        return namespace(remaining).where(abs(remaining) < 1e30, remaining, np.inf)


class Turn(NamedTuple):
    """A move's ``β``, how many moves the stage has made, and how many stages have been calm."""

    beta: Array
    num_moves: Array
    num_settled: Array


class Walk(Record):
    """A space of states, with a loss and a way to move. ``tuning`` is whatever the moves learn."""

    # The effective sample size that a stage keeps, as a share of the particles.
    kept_share: ClassVar[float] = 0.6
    # A stage's moves end when no feature correlates by more than this with where it was.
    correlation: ClassVar[float] = 0.3

    def temperature(self) -> Array:
        raise NotImplementedError

    def work(self) -> int:
        """About how many values it takes to move one particle once."""
        raise NotImplementedError

    def on_host(self, num_particles: int) -> "Walk | None":
        """The walk for a direct call whose stages are best kept in NumPy, if there is one."""
        return None

    def terms(self, states: PyTree) -> tuple[Array, Array]:
        """Each particle's loss and log prior."""
        raise NotImplementedError

    def begin(self, seed: Array, count: int) -> tuple[Cloud, Any]:
        """Draws from ``q₀``, and the first tuning."""
        raise NotImplementedError

    def move(self, key: Array, cloud: Cloud, tuning: Any, turn: Turn) -> tuple[Cloud, Any]:
        """One move of every particle, which leaves ``q₀·exp(−β·u)`` as it is."""
        raise NotImplementedError

    def adapt(self, cloud: Cloud, tuning: Any, correlations: Array) -> Any:
        """The tuning for a stage, given how well the last stage's moves mixed each feature."""
        return tuning

    def review(self, state: "TemperingState") -> "TemperingState":
        """A state that has settled. A walk that doubts it may give one that is `restarted`."""
        return state

    def features(self, cloud: Cloud) -> Array:
        """The rows that moves must mix."""
        return cloud.loss[None]

    def shown(self, states: PyTree) -> PyTree:
        """The states as users see them, with the particles first."""
        return jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), states)

    def is_unbounded(self, cloud: Cloud) -> Array:
        """Whether particles have run off to infinity."""
        return jnp.bool_(False)


@by_name
class Trail(NamedTuple):
    """Particles from all stages: each array has the shape ``(..., slots, populations, rows)``."""

    states: PyTree
    loss: Array
    log_ratio: Array
    stage: Array


class TemperingState(Solution):
    """A run between stages.

    Attributes:
        beta: How far it has come, from 0 to 1.
        log_z: Each population's estimate of the normaliser at ``beta``.
    """

    beta: Array
    log_z: Array
    least_variance: Array
    kept_share: Array
    num_stages: Array
    cloud: Cloud
    tuning: Any
    correlations: Array
    num_settled: Array
    latest: Cloud
    betas: Array
    log_zs: Array
    trail: Trail
    seed: Array


def stage(state: TemperingState, walk: Walk) -> TemperingState:
    """Cool, reweight, resample and move."""
    xp, seed = namespace(state.beta), streams.folded(state.seed, state.num_steps)
    uniforms = streams.uniform(seed, state.cloud.loss.shape, state.beta.dtype)
    loss = state.cloud.remaining(walk.temperature())

    rise = _cooling(loss, state.kept_share, 1 - state.beta)
    loss = by_population(loss)
    weights, gain = host.softmax(xp.where(xp.isinf(loss), -np.inf, -rise * (loss - loss.min())), 1)
    gain = gain - math.log(loss.shape[1]) - rise * loss.min()
    is_cooling = state.beta < 1
    beta = xp.where(rise >= 1 - state.beta, 1, state.beta + rise)

    cloud = _spread(_resampled(state.cloud, weights, by_population(uniforms)[:, :1]))
    tuning = host.like(walk.adapt(cloud, state.tuning, state.correlations), state.tuning)
    cloud, tuning, correlations, drift = _mixed(seed, walk, cloud, tuning, beta, state.num_settled)

    variance = xp.mean(xp.sum(weights**2, 1) - 1 / loss.shape[1]) / NUM_POPULATIONS
    num_settled = xp.where(is_cooling | (drift > _LARGEST_DRIFT), 0, state.num_settled + 1)
    status = first_status(
        (walk.is_unbounded(cloud), Status.INFEASIBLE),
        (num_settled >= len(state.latest.loss), Status.CONVERGED),
    )
    new = state.replace(
        beta=beta,
        log_z=state.log_z + xp.where(is_cooling, gain, 0),
        least_variance=state.least_variance + variance,
        cloud=cloud,
        tuning=tuning,
        correlations=correlations,
        num_settled=num_settled,
        status=status,
        num_steps=state.num_steps + 1,
        num_stages=state.num_stages + 1,
    )
    return _recorded(host.like(new, state), uniforms[::-1])


def _cooling(loss: Array, kept_share: Array, most: Array) -> Array:
    """The rise in ``β``, up to ``most``, whose weights keep this share of the sample.

    `solve_temperature` would find it too, but cannot run on the host, and is slow to compile.
    """
    xp, is_kept = namespace(loss), loss < np.inf
    gap = xp.where(is_kept, loss - loss.min(), 0)
    goal = xp.maximum(kept_share * is_kept.sum(dtype=loss.dtype), 1)
    top = xp.log(most + _LEAST_RISE)

    def newton(log_rise: Array) -> tuple[Array, Array]:
        scores = -xp.exp(log_rise) * gap
        weights = xp.exp(scores) * is_kept
        powers = xp.stack([weights, weights**2])
        totals, moments = powers.sum(1), (powers * scores).sum(1)
        excess, means = xp.log(totals[0] ** 2 / totals[1] / goal), moments / totals
        move = excess / (2 * (means[1] - means[0]))
        return xp.where(log_rise < top, excess, xp.minimum(excess, 0)), move

    found = find_root(newton, top, xp.full_like(top, math.log(_LEAST_RISE)), top, 0.01).value
    return xp.where(found < top, xp.exp(found), most)


def restarted(state: TemperingState, cloud: Cloud, tuning: Any, kept_share: Any) -> TemperingState:
    """The state at ``β = 0`` again, with these draws from ``q₀``."""
    xp = namespace(cloud)
    names = "beta", "log_z", "least_variance", "num_stages", "num_settled", "betas", "log_zs"
    state = state.replace(**{name: xp.zeros_like(getattr(state, name)) for name in names})
    share, running = xp.asarray(kept_share, state.beta.dtype), xp.int32(Status.RUNNING)
    state = state.replace(cloud=cloud, tuning=tuning, kept_share=share, status=running)
    return _recorded(state, cloud.loss)


def log_evidence(state: TemperingState) -> tuple[Array, Array]:
    """``log Z`` by the stages' weights, and its standard error."""
    xp = namespace(state.log_z)
    log_z = host.softmax(state.log_z)[1] - math.log(NUM_POPULATIONS)
    error = standard_error(xp.exp(state.log_z - log_z))
    return log_z, xp.fmax(error, xp.sqrt(state.least_variance))


def standard_error(values: Array) -> Array:
    """That of the mean of one value from each population."""
    return _FEW_POPULATIONS * values.std(ddof=1) / math.sqrt(NUM_POPULATIONS)


def by_population(values: Array) -> Array:
    """The last axis as ``(populations, particles)``."""
    return values.reshape(*values.shape[:-1], NUM_POPULATIONS, -1)


def merged(values: Array) -> Array:
    """The last two axes as one."""
    return values.reshape(*values.shape[:-2], math.prod(values.shape[-2:]))


def _spread(cloud: Cloud) -> Cloud:
    """The cloud with its particles divided among the devices of the mesh, if there is one."""
    return jax.tree.map(lambda a: spread_rows(a.T, ()).T, cloud)


def _resampled(cloud: Cloud, weights: Array, offsets: Array) -> Cloud:
    """Systematic resampling in each population. Equal weights leave the particles as they are."""
    xp = namespace(weights)
    size = weights.shape[1]
    edges = xp.cumsum(weights * size, 1)
    places = (xp.arange(size) + xp.clip(offsets, 0.001, 0.999)) * (edges[:, -1:] / size)
    chosen = host.each(partial(xp.searchsorted, side="right"), edges, places).clip(max=size - 1)
    chosen = (chosen + size * xp.arange(NUM_POPULATIONS)[:, None]).ravel()
    return jax.tree.map(lambda a: a[..., chosen], cloud)


def ranks(features: Array, others: Array) -> Array:
    """Each feature's rough rank among ``others``, and then its distance from the middle rank.

    Ranks are free of units and of heavy tails, and a few comparisons are cheaper than a sort.
    """
    pivots = others[:, :: others.shape[1] // _NUM_PIVOTS]
    above: Any = sum((features > pivots[:, i, None]).astype(np.int32) for i in range(_NUM_PIVOTS))
    signs = 2 * above - _NUM_PIVOTS
    return namespace(signs).concatenate([signs, abs(signs)]).astype(features.dtype)


@host.kernel
def _mixed(
    seed: Array, walk: Walk, cloud: Cloud, tuning: Any, beta: Array, num_settled: Array
) -> tuple:
    """Move until the particles forget where they were, or more moves no longer help.

    Returns the cloud, the tuning, each feature's remaining correlation, and their worst drift.
    """
    features = walk.features(cloud)
    before = ranks(features, features)
    spread = 2 * before.var(1)
    goal = 1 - jnp.where(beta < 1, walk.correlation, min(walk.correlation, _CORRELATION_AT_LAST))

    def move(carry: tuple) -> tuple:
        count, _, cloud, tuning, _, _, earlier = carry
        cloud, tuning = walk.move(
            nth_key(seed, count + 1), cloud, tuning, Turn(beta, count, num_settled)
        )
        change = ranks(walk.features(cloud), features) - before
        squares = jnp.mean(change**2, 1)
        travelled = jnp.where(spread > 0, squares / positive_or_one(spread), 1)
        drift = jnp.abs(change.mean(1)) * jnp.sqrt(change.shape[1] / positive_or_one(squares))
        # A feature that doubling the moves has hardly taken further is held by a barrier.
        count += 1
        has_doubled = count & (count - 1) == 0
        is_held = has_doubled & (count >= 8) & (travelled <= 1.1 * earlier)
        is_done = jnp.all((travelled >= goal) | is_held) | (count >= _MOST_MOVES)
        earlier = jnp.where(has_doubled, travelled, earlier)
        return count, is_done, cloud, tuning, 1 - travelled, drift.max(), earlier

    first = jnp.int32(0), jnp.bool_(False), cloud, tuning, spread, spread[0], spread
    return lax.while_loop(lambda carry: ~carry[1], move, first)[2:-1]


def _recorded(state: TemperingState, uniforms: Array) -> TemperingState:
    """The state with this stage in its records, whose size does not grow (Vitter, 1985)."""
    xp = namespace(uniforms)
    count, cloud = state.num_stages, state.cloud
    slots = xp.where(count < NUM_SLOTS, count, (uniforms * (count + 1)).astype(np.int32))
    places = xp.arange(NUM_SLOTS)[:, None, None]
    # Slots that no stage has reached yet hold copies of the latest.
    is_replaced = (by_population(slots) == places) | (places > count)

    def kept(old: Array, new: Array) -> Array:
        rows = old.shape[-1]
        return xp.where(is_replaced[..., :rows], by_population(new)[..., None, :, :rows], old)

    new = Trail(cloud.states, cloud.loss, cloud.log_ratio, xp.full(slots.shape, count, np.int32))
    return state.replace(
        latest=host.with_row(state.latest, count % len(state.latest.loss), cloud),
        betas=host.with_row(state.betas, count, state.beta),
        log_zs=host.with_row(state.log_zs, count, state.log_z),
        trail=jax.tree.map(kept, state.trail, new),
    )


def called(fn: Callable[..., Any], first: PyTree, walk: Walk, count: int, *args: Any) -> Any:
    """``fn(first, walk, *args)``; on the `host`, for a direct call that suits it."""
    hosted = padding.is_direct(first, walk, args) and walk.on_host(count)
    if not hosted:
        return fn(host.placed(first), walk, *args)
    with host.one_thread():
        return host.placed(fn(host.fetched(first), hosted, *args))


def begin(key: Array, walk: Walk, *sizes: int) -> TemperingState:
    """The state at ``β = 0``, for the sizes from `as_sizes`."""
    return called(_begin, jax.random.key_data(key), walk, sizes[0], *sizes)


@partial(host.jit, static_argnames=("num_particles", "num_samples", "max_steps"))
def _begin(
    key_data: Array, walk: Walk, num_particles: int, num_samples: int, max_steps: int
) -> TemperingState:
    xp, walk = namespace(key_data), without_gradient(walk)
    seeds = words(words(key_data, (2,)), (2, 2))
    cloud, tuning = walk.begin(seeds[0], num_particles)
    cloud, temperature = _spread(cloud), walk.temperature()
    zero, num_latest = xp.zeros_like(temperature), max(-(-num_samples // num_particles), 2)

    def empty(values: Array, rows: int | None = None) -> Array:
        shape = by_population(values)[..., :rows].shape
        return xp.zeros((*shape[:-2], NUM_SLOTS, *shape[-2:]), values.dtype)

    states = jax.tree.map(partial(empty, rows=NUM_KEPT_WHOLE), cloud.states)
    stages = empty(cloud.loss.astype(np.int32))
    is_valid = xp.isfinite(cloud.remaining(temperature)).any() & (temperature > 0)
    state = TemperingState(
        beta=zero,
        log_z=xp.broadcast_to(zero, NUM_POPULATIONS),
        least_variance=zero,
        kept_share=zero + walk.kept_share,
        num_stages=xp.int32(0),
        cloud=cloud,
        tuning=tuning,
        correlations=xp.broadcast_to(zero, 2 * len(walk.features(cloud))),
        num_settled=xp.int32(0),
        latest=jax.tree.map(lambda a: xp.broadcast_to(a, (num_latest, *a.shape)), cloud),
        betas=xp.broadcast_to(zero, max_steps + 1),
        log_zs=xp.broadcast_to(zero, (max_steps + 1, NUM_POPULATIONS)),
        trail=Trail(states, empty(cloud.loss), empty(cloud.loss), stages),
        seed=seeds[1],
        status=first_status((~is_valid, Status.INVALID)),
        num_steps=xp.int32(0),
    )
    return _placed(_recorded(state, cloud.loss))


def advance(walk: Walk, state: TemperingState, limit: Any) -> TemperingState:
    """Take stages until there have been ``limit``, or the particles have settled.

    A direct call goes from kernel to kernel, and so compiles only the parts that it comes to.
    """
    run = _advance if padding.is_direct(walk, state, limit) else _advance_at_once
    return called(run, *without_gradient((state, walk)), state.cloud.loss.size, limit)


def _advance(state: TemperingState, walk: Walk, limit: Any) -> TemperingState:
    def go_on(carry: tuple[Any, TemperingState]) -> tuple[Any, TemperingState]:
        has_settled, state = _take_stages(carry[1], walk, limit)
        state = host.when(has_settled, walk.review, state)
        return jax.device_get(state.status) == Status.RUNNING.value, state

    return host.while_loop(lambda carry: carry[0], go_on, (True, state))[1]


@callables.jit
def _advance_at_once(state: TemperingState, walk: Walk, limit: Any) -> TemperingState:
    return _placed(_advance(state, walk, limit))


@host.jit
def _take_stages(state: TemperingState, walk: Walk, limit: Any) -> tuple[Array, TemperingState]:
    """Whether the particles have just settled, and the state."""
    limit = namespace(state.beta).minimum(limit, len(state.betas) - 1)
    new = iterate(partial(stage, walk=walk), state, limit)
    return new.converged & ~state.converged, new


def _placed(state: TemperingState) -> TemperingState:
    return replicated(state).replace(cloud=_spread(state.cloud))


def as_sizes(num_particles: Any, num_samples: Any, max_steps: Any) -> tuple[int, int, int]:
    """The sizes of a run, with the counts rounded up to fill the populations equally."""
    least = NUM_POPULATIONS * NUM_KEPT_WHOLE
    counts = (
        inputs.as_count("num_particles", num_particles, least),
        inputs.as_count("num_samples", num_samples, NUM_POPULATIONS),
    )
    num_particles, num_samples = (count + -count % NUM_POPULATIONS for count in counts)
    return num_particles, num_samples, inputs.as_count("max_steps", max_steps)


@kernels.broadcasting
def run(name: str, walk: Walk, state: TemperingState) -> TemperingState:
    """`advance` to the end, with a progress bar."""
    work = 16 * state.cloud.loss.size * walk.work()
    return pursue(name, partial(advance, walk), state, len(state.betas) - 1, work)
