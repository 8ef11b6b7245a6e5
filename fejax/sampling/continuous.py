"""Draws of continuous parameters from ``q* ∝ prior·exp(−L/T)``, and ``log Z``.

This is `tempering` with the `moves` of a fitted proposal. The start ``q₀`` is the prior, or a
Student t on a Gaussian frame. At the end, `mbar` between the draws and the proposal, whose
normaliser is known, gives a second ``log Z`` that owes nothing to the start.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn import logsumexp

from fejax._base import callables, inputs
from fejax._base.inputs import ArrayLike, PyTree
from fejax._base.records import Record, static
from fejax._base.sharding import fits_on_any_mesh
from fejax._base.solver import Status
from fejax.core.gaussian import DiagonalGaussian, Gaussian
from fejax.sampling import moves, multistate, samples, tempering
from fejax.sampling.moves import Moves, halves, joined
from fejax.sampling.proposal import Proposal
from fejax.sampling.samples import Samples
from fejax.sampling.tempering import Cloud, TemperingState, Turn, Walk
from fejax.variational.checks import rounding_error
from fejax.variational.target import Target, explain_invalid, pose

# With no prior, the start has the greatest of these widths at which some draw is still within
# a margin, in nats, of the best draw at any.
_WIDTHS, _MARGIN = 2 * 4.0 ** np.arange(10), 8.0
# An error in log Z above this is worth a second pass, whose stages keep this share of the sample.
_ROUGH, _FINE_SHARE = 0.05, 0.9
# The stages' weights always lag a little. This many nats are no disagreement.
_SLACK = 0.5
_FARTHEST = 1e15
_MOST_VALUES = 2**27


def sample(
    key: Array,
    loss: Callable[..., Array] | Any,
    init: PyTree = None,
    temperature: ArrayLike = 1.0,
    prior: Any = None,
    *,
    args: tuple = (),
    transform: PyTree = None,
    start: Any = None,
    num_samples: int = 8192,
    num_particles: int | None = None,
    max_steps: int = 511,
) -> Samples:
    """Draws from ``q* ∝ prior·exp(−loss/T)``, with ``log Z`` and every temperature above ``T``.

    There is nothing to tune. It warns when the answer cannot be trusted; see `Samples`.

    Args:
        key: A PRNG key.
        loss: ``loss(params, *args)``, a scalar that need not have a gradient; or a model from
            `variational.from_numpyro`. ``+inf`` and NaN exclude a point.
        init: A first guess of the parameters, as any pytree, at which the loss is finite.
        temperature: One number above 0.
        prior: As in `variational.fit`. Particles start from it if it can be sampled, and otherwise
            from a broad distribution around ``init``.
        args: Further arguments of ``loss``.
        transform: As in `variational.fit`.
        start: A result of `variational.fit` on the same problem, to start from instead. That is
            faster, but passes through no other temperature and leaves other modes to the fit.
        num_samples: The draws to return, rounded up to a multiple of 16.
        num_particles: 1,024 by default, and up to 4,096 for more than 8 parameters.
        max_steps: The limit on stages.

    Example:
        >>> result = sample(jax.random.key(0), lambda x: 2 * (x - 3) ** 2, 0.0)
        >>> print(f"{result.samples.mean():.1f} ± {result.samples.std():.1f}")
        3.0 ± 0.5
    """
    target = pose(loss, init, temperature, prior, args=args, transform=transform, family="diagonal")
    return _sample(key, target, start, num_samples, num_particles, max_steps)


@fits_on_any_mesh
def _sample(key: Array, target: Target, start: Any, *sizes: Any) -> Samples:
    state = _init(key, target, start, *sizes)
    return result(tempering.run("sample", _walk(target), state), target, sizes[0])


def init(
    key: Array,
    target: Target,
    *,
    start: Any = None,
    num_samples: int = 8192,
    num_particles: int | None = None,
    max_steps: int = 511,
) -> TemperingState:
    """The state before the first stage of `sample`, for a problem from `variational.pose`."""
    return _init(key, target, start, num_samples, num_particles, max_steps)


def step(state: TemperingState, target: Target) -> TemperingState:
    """One more stage. The run is over when the state has ``converged``."""
    return tempering.advance(_walk(target), state, state.num_steps + 1)


def result(state: TemperingState, target: Target, num_samples: int | None = None) -> Samples:
    """What `sample` returns, from its last state."""
    outcome, passes = _conclude(state, _walk(target), num_samples or state.latest.loss.size)
    explain = {
        Status.INVALID: lambda: explain_invalid(target),
        Status.INFEASIBLE: lambda: (
            "The particles spread without limit, so the target is improper. Give each parameter a "
            "prior, or remove those that the loss ignores. If the loss is a log density, negate it."
        ),
    }
    return samples.announced("sample", outcome, passes, explain)


def _init(
    key: Array, target: Target, start: Any, num_samples: int, count: int | None, max_steps: int
) -> TemperingState:
    size = target.space.flat.size
    count = min(max(128 << (size - 1).bit_length(), 1024), 4096) if count is None else count
    sizes = tempering.as_sizes(count, num_samples, max_steps)
    if size * (sizes[0] + sizes[1]) > _MOST_VALUES:
        raise ValueError(
            f"{sizes[0]} particles and {sizes[1]} draws of {size} parameters are more than "
            f"{_MOST_VALUES:,} values. Lower num_particles and num_samples, or use variational.fit."
        )
    walk = _walk(target).replace(start=None if start is None else _as_start(start, size))
    return tempering.begin(inputs.as_key(key), walk, *sizes)


class _Start(Record):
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


class _Tuning(Record):
    """What a run carries beside its particles.

    Attributes:
        start: ``q₀``.
        first: The draws from it.
        moves: What the moves have learnt.
        bridged: ``log Z`` and its error by `_bridge`, once the particles have settled.
        earlier: The least ``log Z`` that a first pass allows; NaN during that pass.
    """

    start: _Start
    first: Cloud
    moves: Moves
    bridged: Array
    earlier: Array


def _as_start(fit: Any, size: int) -> _Start:
    gaussian = getattr(getattr(fit, "q", None), "base", getattr(fit, "q", None))
    if not isinstance(gaussian, Gaussian) or gaussian.flat_mean()[0].shape != (size,):
        raise ValueError(
            f"start is a {type(fit).__name__}. Pass one result of `variational.fit` on the same "
            f"{size} parameters."
        )
    has_looked = jnp.asarray(getattr(fit, "missed_mass", jnp.nan) <= 0.05)
    return _Start(gaussian, jnp.bool_(False), has_looked, is_own=False)


def _walk(target: Target) -> "_Continuous":
    return _Continuous(target, None)


class _Continuous(Walk):
    """Flat unconstrained points, as columns."""

    target: Target
    start: _Start | None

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
        return jnp.mean(jnp.abs(cloud.states) > reach[:, None], 1).max() > 0.25

    def has_gradient(self) -> bool:
        try:
            jax.eval_shape(jax.grad(self.target.energy), self.target.space.flat)
        except (ValueError, TypeError, NotImplementedError):  # A callback, or a while loop.
            return False
        return True

    def cloud_at(self, start: _Start, points: Array) -> Cloud:
        loss, log_prior = self.terms(points)
        log_start = jax.vmap(start.log_density, (1, 0))(points, log_prior)
        is_inside = jnp.isfinite(loss) & jnp.isfinite(log_prior) & jnp.isfinite(log_start)
        log_start, log_prior = (jnp.where(is_inside, a, 0) for a in (log_start, log_prior))
        return Cloud(points, jnp.where(is_inside, loss, jnp.inf), log_start, log_prior - log_start)

    def begin(self, key: Array, count: int) -> tuple[Cloud, _Tuning]:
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
            start = _Start(DiagonalGaussian(guess, widths), is_prior, jnp.bool_(True), is_own=True)
            points = jnp.where(is_prior, drawn, guess + widths * noise).T
        else:
            start = self.start
            points = (start.frame.flat_mean()[0] + start.frame.colour(noise)).T
        cloud = self.cloud_at(start, points)
        # A loss that is NaN at the first guess is a mistake, and not an edge of the support.
        is_valid = ~jnp.isnan(self.target.energy(guess))
        cloud = cloud._replace(loss=jnp.where(is_valid, cloud.loss, jnp.inf))
        unknown = jnp.full(2, jnp.nan, guess.dtype)
        return cloud, _Tuning(start, cloud, Moves.around(points), unknown, unknown[0])

    def _widths(self, guess: Array, unit: Array, noise: Array) -> Array:
        """In few dimensions a start can afford to be far too broad, and then finds far modes."""

        def least_energy(width: Array) -> Array:
            energies = self.target.map(self.target.energy, guess + width * unit * noise)
            return jnp.min(energies, where=jnp.isfinite(energies), initial=jnp.inf)

        widths = jnp.asarray(_WIDTHS, guess.dtype)
        least = lax.map(least_energy, widths)
        return unit * jnp.max(jnp.where(least < least.min() + _MARGIN, widths, widths[0]))

    def adapt(self, cloud: Cloud, tuning: _Tuning, correlations: Array) -> _Tuning:
        slowest = jnp.argmax(correlations[: len(cloud.states)])
        learnt = tuning.moves.adapted(cloud.states, jnp.isfinite(cloud.loss), slowest)
        return tuning.replace(moves=learnt)

    def move(self, key: Array, cloud: Cloud, tuning: _Tuning, turn: Turn) -> tuple[Cloud, _Tuning]:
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
        """Go once more, with care, if the two estimates of ``log Z`` disagree or both are rough.

        They disagree when the particles came late to the bulk of ``q*``: it lay far from the
        start, or it narrowed all at once. The second start reaches as far as the draws do.
        """
        tuning = state.tuning.replace(bridged=_bridge(state, self))
        state, start = state.replace(tuning=tuning), tuning.start
        log_z, error = tempering.log_evidence(state)
        is_late, is_rough = ~_agree(state), jnp.fmin(error, tuning.bridged[1]) > _ROUGH
        has_room = 4 * state.num_steps < len(state.betas)

        def again() -> TemperingState:
            new, points = start, tuning.first.states
            if start.is_own:
                centre, old = start.frame.mean[:, None], start.frame.scale
                reach = jnp.sqrt(jnp.mean((state.cloud.states - centre) ** 2, 1))
                widths = jnp.where(is_late, jnp.maximum(old, 2 * reach), reach)
                widths = jnp.where(start.is_prior, old, widths)
                new = start.replace(frame=start.frame.replace(scale=widths))
                points = centre + (points - centre) * (widths / old)[:, None]
            earlier = jnp.fmax(log_z - 4 * error, tuning.bridged[0] - 4 * tuning.bridged[1])
            fresh = _Tuning(
                new, tuning.first, Moves.around(points), tuning.bridged * jnp.nan, earlier
            )
            share = _FINE_SHARE
            return tempering.restarted(state, self.cloud_at(new, points), fresh, share)

        is_due = (is_late | is_rough) & has_room & jnp.isnan(tuning.earlier)
        return lax.cond(is_due, again, lambda: state)


def _agree(state: TemperingState) -> Array:
    """Whether the stages, the bridge and any earlier pass allow the same ``log Z``."""
    (log_z, error), (other, other_error) = tempering.log_evidence(state), state.tuning.bridged
    is_apart = jnp.abs(other - log_z) > _SLACK + 4 * jnp.hypot(error, other_error)
    best = jnp.where(other_error < error, other + 4 * other_error, log_z + 4 * error)
    return ~is_apart & ~(best < state.tuning.earlier - _SLACK / 2)


@partial(callables.jit, static_argnames="num_samples")
def _conclude(state: TemperingState, walk: _Continuous, num_samples: int) -> tuple[Samples, dict]:
    state, fixed = lax.stop_gradient((state, walk))
    start, energy, point = state.tuning.start, fixed.target.energy, state.cloud.states[:, 0]
    blur = jnp.finfo(point.dtype).eps * jnp.abs(energy(point))
    blur = jnp.fmax(blur, rounding_error(energy, point) if fixed.has_gradient() else 0)
    checks = {"modes": start.has_looked, "agreement": _agree(state)}
    return samples.conclude(
        state, walk, num_samples, blur, start.is_prior, state.tuning.bridged, checks
    )


def _bridge(state: TemperingState, walk: _Continuous) -> Array:
    """``log Z`` and its error, by `mbar` between the latest draws and as many of the proposal's."""
    start, proposal = state.tuning.start, state.tuning.moves.proposal
    own = jax.tree.map(
        lambda a: joined(jnp.moveaxis(halves(a), 1, -2).reshape(2, *a.shape[1:-1], -1)),
        state.latest,
    )
    count = own.loss.size
    key = jax.random.wrap_key_data(~state.seed, impl="threefry2x32")
    noise, stretches, uniforms = moves.random_parts(key, proposal, count // 2)
    is_chosen = moves.chosen(proposal.log_weights[..., None], uniforms[:, 0])
    fresh = walk.cloud_at(
        start, joined(jax.vmap(Proposal.draws)(proposal, is_chosen, noise, stretches))
    )
    both = jax.tree.map(lambda *a: jnp.concatenate([*map(halves, a)], -1), own, fresh)
    log_proposal = logsumexp(jax.vmap(Proposal.log_joint)(proposal, both.states), 1)
    ratios = (both.remaining(walk.temperature()) - both.log_start + log_proposal).ravel()
    guess = ratios[0]
    losses = jnp.stack([jnp.zeros_like(ratios), ratios - guess], 1)
    found = multistate.solve(losses, jnp.full(2, count, losses.dtype), 0 * losses[0])
    return jnp.stack(
        [-guess - found.free_energies[1], jnp.where(found.converged, found.errors[1], jnp.inf)]
    )
