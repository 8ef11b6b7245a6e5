"""Continuous parameters as a `Walk`: where their particles start, and what moves them."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import host, streams
from fejax._base.inputs import PyTree
from fejax._base.numerics import namespace
from fejax._base.records import Record, static
from fejax.core.gaussian import DiagonalGaussian, Gaussian
from fejax.sampling import moves, review
from fejax.sampling.moves import Moves
from fejax.sampling.tempering import Cloud, TemperingState, Turn, Walk
from fejax.variational.target import Target

# With no prior, the start has the greatest of these widths at which some draw is still within
# a margin, in nats, of the best draw at any.
_WIDTHS, _MARGIN = 2 * 4.0 ** np.arange(10), 8.0
_FARTHEST = 1e15
# Up to this many values in a cloud, NumPy takes the stages of a run sooner than XLA compiles them.
_MOST_HOST_VALUES = 2**17


class Start(Record):
    """``q₀``: the prior, or independent Student t (2) variables in a Gaussian's frame.

    ``has_looked`` says whether it, or the search that found it, gave other modes a chance, and
    ``is_own`` whether the frame is the run's own choice, which it may change.
    """

    frame: Gaussian
    is_prior: Array
    has_looked: Array
    is_own: bool = static()

    def log_density(self, point: Array, log_prior: Array) -> Array:
        whitened = self.frame.whiten(point - self.frame.flat_mean()[0])
        log_t = -1.5 * jnp.sum(jnp.log(2 + whitened**2)) - self.frame.log_det()
        return jnp.where(self.is_prior, log_prior, log_t)


class Tuning(Record):
    """What a run carries beside its particles.

    Attributes:
        start: ``q₀``.
        first: The draws from it.
        moves: What the moves have learnt.
        bridged: ``log Z`` and its error by `review`, once the particles have settled.
        earlier: The least ``log Z`` that a first pass allows; NaN during that pass.
        num_finds: The missed modes that this pass has taken in.
    """

    start: Start
    first: Array
    moves: Moves
    bridged: Array
    earlier: Array
    num_finds: Array


class ParameterWalk(Walk):
    """Flat unconstrained points, as columns."""

    target: Target
    start: Start | None = None

    def temperature(self) -> Array:
        return self.target.temperature

    def work(self) -> int:
        return self.target.width + 16 * self.target.space.flat.size

    def on_host(self, num_particles: int) -> Walk | None:
        if num_particles * self.target.space.flat.size > _MOST_HOST_VALUES:
            return None
        return ParameterWalk(self.target.on_host(), host.fetched(self.start))

    def terms(self, states: Array) -> Any:
        if namespace(states) is np:
            return self.target.terms_at(states.T, "sample")
        return self.target.map(self.target.terms, states.T)

    def features(self, cloud: Cloud) -> Array:
        return namespace(cloud).vstack([cloud.states, cloud.loss])

    def shown(self, states: Array) -> PyTree:
        return _shown(states, self.target)

    def is_unbounded(self, cloud: Cloud) -> Array:
        xp = namespace(cloud)
        reach = _FARTHEST * (1 + xp.abs(self.target.space.flat_start(xp)))
        is_far = (xp.abs(cloud.states) > reach[:, None]).any(0) | (cloud.loss < -(_FARTHEST**1.5))
        return is_far.mean() > 0.25

    def energies(self, points: Array) -> Array:
        loss, log_prior = self.terms(points)
        return loss / self.temperature() - log_prior

    def cloud_at(self, start: Start, points: Array) -> Cloud:
        xp = namespace(points)
        loss, log_prior = self.terms(points)
        log_start = _log_start(points, log_prior, start)
        is_inside = xp.isfinite(loss) & xp.isfinite(log_prior) & xp.isfinite(log_start)
        log_start, log_prior = (xp.where(is_inside, a, 0) for a in (log_start, log_prior))
        return Cloud(points, xp.where(is_inside, loss, np.inf), log_start, log_prior - log_start)

    def begin(self, seed: Array, count: int) -> tuple[Cloud, Tuning]:
        xp = namespace(seed)
        guess = self.target.space.flat_start(xp)
        bits = streams.words(seed, (2, count, guess.size + 2))
        signed = ((bits[..., 2:] >> 9).astype(guess.dtype) + 0.5) / 2**22 - 1
        trial_noise, noise = signed * xp.sqrt(2 / ((1 - signed) * (1 + signed)))
        if self.start is None:
            drawn = self.target.draws(bits[0, :, :2])
            is_prior = xp.isfinite(drawn).all(1).mean() > 0.25
            unit = 1 + xp.abs(guess) / 8
            widths = host.cond(
                is_prior, lambda: unit, lambda: self._widths(guess, unit, trial_noise)
            )
            frame = DiagonalGaussian(guess)._unchecked(scale=widths)
            start = Start(frame, is_prior, xp.bool_(True), is_own=True)
            points = xp.where(is_prior, drawn, guess + widths * noise).T
        else:
            start = self.start
            points = xp.asarray(start.frame.flat_mean()[0] + start.frame.colour(noise)).T
        cloud = self.cloud_at(start, points)
        # A loss that is NaN at the first guess is a mistake, and not an edge of the support.
        is_valid = ~xp.isnan(self.energies(guess[:, None]))
        cloud = cloud._replace(loss=xp.where(is_valid, cloud.loss, np.inf))
        unknown = xp.full(2, np.nan, guess.dtype)
        return cloud, Tuning(start, points, Moves.around(points), unknown, unknown[0], xp.int32(0))

    def _widths(self, guess: Array, unit: Array, noise: Array) -> Array:
        """In few dimensions a start can afford to be far too broad, and then finds far modes."""
        xp = namespace(guess)

        def least_energy(width: Array) -> Array:
            energies = self.energies((guess + width * unit * noise).T)
            return xp.min(energies, where=xp.isfinite(energies), initial=np.inf)

        widths = xp.asarray(_WIDTHS, guess.dtype)
        least = host.in_turn(least_energy, widths)
        return unit * xp.max(xp.where(least < least.min() + _MARGIN, widths, widths[0]))

    def adapt(self, cloud: Cloud, tuning: Tuning, correlations: Array) -> Tuning:
        slowest = correlations[: len(cloud.states)].argmax()
        learnt = tuning.moves.adapted(cloud.states, cloud.loss < np.inf, slowest)
        return tuning.replace(moves=learnt)

    def move(self, key: Array, cloud: Cloud, tuning: Tuning, turn: Turn) -> tuple[Cloud, Tuning]:
        start, beta = tuning.start, turn.beta

        def energy(cloud: Cloud) -> Array:
            return beta * cloud.remaining(self.temperature()) - cloud.log_start

        def energy_at(point: Array) -> Array:
            loss, log_prior = self.target.terms(point)
            log_start = start.log_density(point, log_prior)
            return beta / self.temperature() * loss - beta * log_prior - (1 - beta) * log_start

        def gradient(points: Array) -> Array:
            return self.target.map(jax.grad(energy_at), points.T).T

        guide = gradient if self.target.has_gradient() else None
        cloud_at = partial(self.cloud_at, start)
        cloud, learnt = moves.move(
            key, cloud, tuning.moves, cloud_at, energy, guide, turn, ~jnp.isnan(tuning.earlier)
        )
        return cloud, tuning.replace(moves=learnt)

    def review(self, state: TemperingState) -> TemperingState:
        return review.reviewed(state, self)


@host.kernel
def _log_start(points: Array, log_prior: Array, start: Start) -> Array:
    return jax.vmap(start.log_density, (1, 0))(points, log_prior)


@host.kernel
def _shown(states: Array, target: Target) -> PyTree:
    return target.map(target.shown, states.T)
