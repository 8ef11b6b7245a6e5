"""KL divergence from two samples."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtr

from fejax._base import inputs
from fejax._base.blocks import block_rows
from fejax._base.inputs import ArrayLike
from fejax._base.numerics import positive_or_one
from fejax._base.solver import is_traced
from fejax.information import estimate, mixtures, samples
from fejax.information.estimate import Estimate
from fejax.information.samples import Views

_MIXTURE_SIZES = 4, 16
# A higher cap trusts the fitted ratio less, and is noisier.
_CAP = 8.0
# The knots of all columns together, and of one.
_KNOTS = 96, 32
_RIDGES = 40.0, 2.0
# In median absolute deviations: no outlier may set a feature's scale.
_FARTHEST = 30.0


def estimate_kl(key: Array, samples_p: ArrayLike, samples_q: ArrayLike) -> Estimate:
    """Estimate ``KL(p‖q)`` in nats, with nothing to tune.

    Several models of ``log(p/q)`` are fitted: Gaussians, a logistic regression on splines, and
    Gaussian mixtures. The one that best tells held-out rows apart gives the value.

    Args:
        key: A PRNG key.
        samples_p: Independent draws from ``p``, shape ``(n, columns)`` or ``(n,)``.
        samples_q: Independent draws from ``q``, shape ``(m, columns)`` or ``(m,)``.
    """
    p, q = samples.as_sample("samples_p", samples_p), samples.as_sample("samples_q", samples_q)
    if p.shape[1] != q.shape[1]:
        raise ValueError(
            f"samples_p has {p.shape[1]} columns and samples_q has {q.shape[1]}. Pass the same "
            "variables in each, with one row for each draw."
        )
    stays_on_device = is_traced((p, q)) or not (inputs.on_host(p) or inputs.on_host(q))
    pooled = jnp.vstack([p, q]) if stays_on_device else np.vstack([p, q])
    result = _estimate(key, samples.views(pooled), len(p))
    reason = "samples_p lies where samples_q hardly reaches, and the divergence may be infinite"
    return estimate.announced("estimate_kl", result, reason)


@partial(jax.jit, static_argnames="num_p")
@jax.default_matmul_precision("highest")
def _candidates(key: Array, pooled: Views, num_p: int) -> tuple[Array, Array]:
    """Each model's held-out ``log(p/q)`` on the samples of ``p``, and on those of ``q``."""
    frames = jnp.stack([pooled.plain, pooled.normal], 1)
    data = tuple(map(samples.shuffled, jax.random.split(key), (frames[:num_p], frames[num_p:])))
    return samples.cross_fit(_scores, key, data)


@partial(jax.jit, static_argnames="num_p")
def _estimate(key: Array, pooled: Views, num_p: int) -> Estimate:
    of_p, of_q = _candidates(key, pooled, num_p)
    chosen = _simplest_good(jax.nn.log_sigmoid(of_p), jax.nn.log_sigmoid(-of_q))
    of_p, of_q = of_p[chosen], of_q[chosen]
    normaliser = estimate.log_normaliser(of_p, of_q, _CAP)
    # The ratio was fitted to both samples, so the noise of each reaches its mean.
    error = estimate.standard_error(of_p) * math.sqrt(1 + len(of_p) / len(of_q))
    # Rows of p beyond every row of q have a ratio that is only extrapolated.
    beyond = jnp.mean(jnp.maximum(of_p - of_q.max(), 0))
    value = jnp.maximum(of_p.mean() - normaliser.value, 0)
    is_supported = (normaliser.overlap * _CAP >= estimate.LEAST_OVERLAP) & (beyond < 1)
    parts = pooled.normal[:num_p], pooled.normal[num_p:]
    return estimate.concluded(value, jnp.hypot(error, normaliser.error), is_supported, *parts)


def _simplest_good(fits_p: Array, fits_q: Array) -> Array:
    """The first model that classifies as well as the best, within the noise of the difference."""
    best = estimate.best(fits_p.mean(1) + fits_q.mean(1))
    short_p, short_q = fits_p[best] - fits_p, fits_q[best] - fits_q
    shortfall = short_p.mean(1) + short_q.mean(1)
    noise = jnp.hypot(estimate.standard_error(short_p), estimate.standard_error(short_q))
    # One wild score makes the noise as large as the shortfall, so the best's own noise caps it.
    return jnp.argmax(shortfall <= jnp.minimum(noise, estimate.standard_error(fits_p[best])))


def _scores(key: Array, train: tuple[Array, Array], test: tuple[Array, Array]) -> tuple:
    """The models' scores of each sample's test rows, simplest first."""
    (p, q), rows = train, jnp.vstack(test)
    gaussians = [[mixtures.gaussian(side[:, frame]) for side in train] for frame in (0, 1)]

    def gaussian_scores(rows: Array) -> Array:
        """Shape ``(frame, sample, rows)``."""
        return jnp.array(
            [[g.log_prob(rows[:, i]) for g in pair] for i, pair in enumerate(gaussians)]
        )

    def features(rows: Array) -> Array:
        plain, normal = jnp.clip(rows[:, 0], -_FARTHEST, _FARTHEST), rows[:, 1]
        count = min(
            _KNOTS[0] // plain.shape[1], _KNOTS[1], round(2 * min(len(p), len(q)) ** (1 / 3))
        )
        hats = jnp.maximum(1 - abs(ndtr(normal)[..., None] * (count - 1) - jnp.arange(count)), 0)
        logs = gaussian_scores(rows)
        peaks = jnp.array([[g.log_prob(g.mean) for g in pair] for pair in gaussians])
        radii = jnp.log1p(jnp.maximum(peaks[..., None] - logs, 0)).reshape(4, -1)
        ratios = jnp.clip(logs[:, 0] - logs[:, 1], -_FARTHEST, _FARTHEST)
        powers = plain, plain**2, normal, normal**2
        return jnp.hstack([*powers, hats.reshape(len(rows), -1), radii.T, ratios.T])

    logs = gaussian_scores(rows)
    scores = [logs[:, 0] - logs[:, 1], _logistic(features, p, q, rows)]
    if p.shape[2] <= mixtures.MOST_COLUMNS:
        scores += [
            _mixture_ratio(p[:, 1], q[:, 1], rows[:, 1], size)[None] for size in _MIXTURE_SIZES
        ]
    return tuple(jnp.split(jnp.vstack(scores), [len(test[0])], 1))


def _mixture_ratio(p: Array, q: Array, rows: Array, size: int) -> Array:
    return mixtures.fit(p, size).log_prob(rows) - mixtures.fit(q, size).log_prob(rows)


def _logistic(features: Callable[[Array], Array], p: Array, q: Array, rows: Array) -> Array:
    """The log odds of ``p`` at ``rows`` for each ridge, by a damped Newton's method."""
    p, q = p[: samples.MOST_FITTED_ROWS], q[: samples.MOST_FITTED_ROWS]
    raw = features(jnp.vstack([p, q]))
    centre, scale = raw.mean(0), positive_or_one(jnp.where(raw.std(0) > 1e-4, raw.std(0), 0))

    def design(raw: Array) -> Array:
        return jnp.pad((raw - centre) / scale, ((0, 0), (1, 0)), constant_values=1)

    signs = jnp.where(jnp.arange(len(raw)) < len(p), 1, -1).astype(raw.dtype)
    signed, prior_odds = design(raw) * signs[:, None], math.log(len(p) / len(q))
    lengths = jnp.array([2, 1, 0.5, 0.1, 0], raw.dtype)[:, None]
    identity = jnp.eye(signed.shape[1], dtype=raw.dtype)

    def step(ridge: Array, _: int, weights: Array) -> Array:
        wrong = jax.nn.sigmoid(-signed @ weights - signs * prior_odds)
        hessian = (signed.T * (wrong * (1 - wrong))) @ signed + ridge * identity
        trials = weights + lengths * jnp.linalg.solve(hessian, wrong @ signed - ridge * weights)
        fits = jax.nn.log_sigmoid(trials @ signed.T + signs * prior_odds).sum(1)
        return trials[estimate.best(fits - ridge / 2 * jnp.sum(trials**2, 1))]

    def solve(weights: Array, ridge: Array) -> tuple[Array, Array]:
        weights = lax.fori_loop(0, 5, partial(step, ridge), weights)
        size = block_rows(len(weights))
        return weights, samples.map_blocks(lambda r: design(features(r)) @ weights, rows, size)

    return lax.scan(solve, jnp.zeros_like(signed[0]), jnp.array(_RIDGES, raw.dtype))[1]
