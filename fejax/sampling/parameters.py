"""Continuous parameters as a `Walk`: where their particles start, and what moves them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base.inputs import PyTree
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

    def terms(self, states: Array) -> tuple[Array, Array]:
        return self.target.map(self.target.terms, states.T)

    def features(self, cloud: Cloud) -> Array:
        return jnp.vstack([cloud.states, cloud.loss])

    def shown(self, states: Array) -> PyTree:
        return self.target.map(self.target.shown, states.T)

    def is_unbounded(self, cloud: Cloud) -> Array:
        reach = _FARTHEST * (1 + jnp.abs(self.target.space.flat_start()))
        is_far = (jnp.abs(cloud.states) > reach[:, None]).any(0) | (cloud.loss < -(_FARTHEST**1.5))
        return is_far.mean() > 0.25

    def has_gradient(self) -> bool:
        try:
            jax.eval_shape(jax.grad(self.target.energy), self.target.space.flat)
        except (ValueError, TypeError, NotImplementedError):  # A callback, or a while loop.
            return False
        return True

    def cloud_at(self, start: Start, points: Array) -> Cloud:
        loss, log_prior = self.terms(points)
        log_start = jax.vmap(start.log_density, (1, 0))(points, log_prior)
        is_inside = jnp.isfinite(loss) & jnp.isfinite(log_prior) & jnp.isfinite(log_start)
        log_start, log_prior = (jnp.where(is_inside, a, 0) for a in (log_start, log_prior))
        return Cloud(points, jnp.where(is_inside, loss, jnp.inf), log_start, log_prior - log_start)

    def begin(self, key: Array, count: int) -> tuple[Cloud, Tuning]:
        guess = self.target.space.flat_start()
        bits = jax.random.bits(key, (2, count, guess.size + 2), jnp.uint32)
        signed = ((bits[..., 2:] >> 9).astype(guess.dtype) + 0.5) / 2**22 - 1
        trial_noise, noise = signed * jnp.sqrt(2 / ((1 - signed) * (1 + signed)))
        if self.start is None:
            drawn = jax.vmap(self.target.draw)(bits[0, :, :2])
            is_prior = jnp.isfinite(drawn).all(1).mean() > 0.25
            unit = 1 + jnp.abs(guess) / 8
            widths = lax.cond(
                is_prior, lambda: unit, lambda: self._widths(guess, unit, trial_noise)
            )
            start = Start(DiagonalGaussian(guess, widths), is_prior, jnp.bool_(True), is_own=True)
            points = jnp.where(is_prior, drawn, guess + widths * noise).T
        else:
            start = self.start
            points = (start.frame.flat_mean()[0] + start.frame.colour(noise)).T
        cloud = self.cloud_at(start, points)
        # A loss that is NaN at the first guess is a mistake, and not an edge of the support.
        is_valid = ~jnp.isnan(self.target.energy(guess))
        cloud = cloud._replace(loss=jnp.where(is_valid, cloud.loss, jnp.inf))
        unknown = jnp.full(2, jnp.nan, guess.dtype)
        return cloud, Tuning(start, points, Moves.around(points), unknown, unknown[0], jnp.int32(0))

    def _widths(self, guess: Array, unit: Array, noise: Array) -> Array:
        """In few dimensions a start can afford to be far too broad, and then finds far modes."""

        def least_energy(width: Array) -> Array:
            energies = self.target.map(self.target.energy, guess + width * unit * noise)
            return jnp.min(energies, where=jnp.isfinite(energies), initial=jnp.inf)

        widths = jnp.asarray(_WIDTHS, guess.dtype)
        least = lax.map(least_energy, widths)
        return unit * jnp.max(jnp.where(least < least.min() + _MARGIN, widths, widths[0]))

    def adapt(self, cloud: Cloud, tuning: Tuning, correlations: Array) -> Tuning:
        slowest = jnp.argmax(correlations[: len(cloud.states)])
        learnt = tuning.moves.adapted(cloud.states, jnp.isfinite(cloud.loss), slowest)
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

        guide = gradient if self.has_gradient() else None
        cloud_at = partial(self.cloud_at, start)
        cloud, learnt = moves.move(
            key, cloud, tuning.moves, cloud_at, energy, guide, turn, ~jnp.isnan(tuning.earlier)
        )
        return cloud, tuning.replace(moves=learnt)

    def review(self, state: TemperingState) -> TemperingState:
        return review.reviewed(state, self)
