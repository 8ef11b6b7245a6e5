"""KL divergence from two samples, by the Donsker-Varadhan bound.

``KL(p‖q) ≥ E_p[f] − log E_q[exp f]`` for any critic ``f``, with equality at ``f = log(p/q)``.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtr

from fejax._base import inputs, kernels, labels, linalg
from fejax._base.derivatives import undifferentiated
from fejax._base.inputs import ArrayLike
from fejax._base.numerics import matmul
from fejax._base.platform import members_in_turn
from fejax._base.solver import is_traced
from fejax.core.gaussian import FullGaussian
from fejax.information.estimators import estimate, linear, nonlinear, samples
from fejax.information.estimators.estimate import Estimate
from fejax.information.estimators.samples import Views

_MIXTURE_SIZES = 4, 16
# A higher cap trusts the fitted ratio less, and is noisier.
_CAP = 8.0
# The knots of all columns together, and of one.
_KNOTS = 96, 32
# On the features that summarise a whole row, and on those of one column.
_RIDGES = (0.5, 1e5), (40.0, 40.0), (2.0, 2.0)
# In median absolute deviations: no outlier may set a feature's scale.
_FARTHEST = 30.0


def estimate_kl(key: Array, samples_p: ArrayLike, samples_q: ArrayLike) -> Estimate:
    """Estimate ``KL(p‖q)`` in nats, with nothing to tune.

    Several models of ``log(p/q)`` are fitted: Gaussians, logistic regressions on radii and on
    splines, and Gaussian mixtures. The one that best tells held-out rows apart gives the value.

    Args:
        key: A PRNG key.
        samples_p: Independent draws from ``p``, shape ``(n, columns)`` or ``(n,)``.
        samples_q: Independent draws from ``q``, shape ``(m, columns)`` or ``(m,)``.
    """
    key, columns = inputs.as_key(key), labels.columns_of(samples_p)
    if labels.columns_of(samples_q):
        samples_q = labels.in_order("samples_q", samples_q, columns)
    p, q = undifferentiated(
        "estimate_kl", samples.as_samples(samples_p=samples_p, samples_q=samples_q)
    )
    if p.shape[1] != q.shape[1]:
        raise ValueError(
            f"samples_p has {p.shape[1]} columns and samples_q has {q.shape[1]}. Pass the same "
            "variables in each, with one row for each draw."
        )
    stays_on_device = is_traced((p, q)) or not (inputs.on_host(p) or inputs.on_host(q))
    pooled = jnp.vstack([p, q]) if stays_on_device else np.vstack([p, q])
    result = _estimate(key, *_parted(samples.views(pooled), len(p)))
    reason = "samples_p lies where samples_q hardly reaches, and the divergence may be infinite"
    return estimate.announced("estimate_kl", result, reason)


@partial(kernels.jit, static_argnames="num_p")
def _parted(pooled: Views, num_p: int) -> list[Array]:
    """Each sample with shape ``(rows, 2, columns)``: its plain values, and its normal scores."""
    return jnp.split(jnp.stack([pooled.plain, pooled.normal], 1), [num_p])


@kernels.jit
@members_in_turn
def _estimate(key: Array, p: Array, q: Array) -> Estimate:
    shuffled = estimate.map_pair(
        lambda a: estimate.shuffled(*a), *zip(jax.random.split(key), (p, q), strict=True)
    )
    scores = estimate.cross_fit(_scores, tuple(shuffled))
    (of_p, _), (of_q, _) = map(estimate.joined, scores, (len(p), len(q)))
    chosen = _simplest_good(jax.nn.log_sigmoid(of_p), jax.nn.log_sigmoid(-of_q))
    of_p, of_q = of_p[chosen], of_q[chosen]
    bound = estimate.bridged_bound(of_p, of_q, _CAP)
    # The ratio was fitted to both samples, so the noise of each reaches its mean.
    error = estimate.standard_error(of_p) * math.sqrt(1 + len(of_p) / len(of_q))
    # Rows of p beyond every row of q have a ratio that is only extrapolated.
    beyond = jnp.mean(jnp.maximum(of_p - of_q.max(), 0))
    unseen, seen = lax.map(
        lambda pair: estimate.bridged_bound(pair[0], pair[1], _CAP).value,
        [estimate.scored_twice(s[:, chosen], len(a)) for s, a in zip(scores, (p, q), strict=True)],
    )
    # The shortfall of `estimate.HeldOut`, for the whole bound: its second term overfits too.
    shortfall = (seen - unseen) / 2
    value = jnp.maximum(bound.value + shortfall, 0)
    is_supported = (bound.overlap * _CAP >= estimate.LEAST_OVERLAP) & (beyond < 1)
    error = jnp.sqrt(error**2 + bound.error**2 + shortfall**2)
    return estimate.concluded(value, error, is_supported, p[:, 1], q[:, 1])


def _simplest_good(fits_p: Array, fits_q: Array) -> Array:
    """The first model that classifies as well as the best, within the noise of the difference."""
    best = estimate.best(fits_p.mean(1) + fits_q.mean(1))
    short_p, short_q = fits_p[best] - fits_p, fits_q[best] - fits_q
    deficit = short_p.mean(1) + short_q.mean(1)
    noise = jnp.hypot(estimate.standard_error(short_p), estimate.standard_error(short_q))
    # One wild score makes the noise as large as the deficit, so the best's own noise caps it.
    return jnp.argmax(deficit <= jnp.minimum(noise, estimate.standard_error(fits_p[best])))


def _scores(train: tuple[Array, Array], test: tuple[Array, Array]) -> tuple:
    """The models' scores of each sample's test rows, simplest first."""
    p, q = (side[: estimate.MOST_FITTED_ROWS] for side in train)
    num_fitted, num_least = len(p) + len(q), min(len(p), len(q))
    rows = jnp.vstack([p, q, *test])

    def of_sample(sample: Array) -> tuple[Array, Array, list[Array]]:
        """The log densities of the rows under its models, and their distances from its middle."""

        def of_frame(frame: Array) -> tuple[FullGaussian, Array]:
            gaussian = linear.gaussian(sample[:, frame])
            return gaussian, gaussian.whiten(rows[:, frame] - gaussian.mean)

        gaussians, z = lax.map(of_frame, jnp.arange(2))
        halves = jnp.sum(z**2, -1) / 2
        centre, white = linear.robust_whitening(sample[:, 0])
        robust = jnp.sum(matmul(rows[:, 0] - centre, white) ** 2, 1) / 2
        frame = jax.tree.map(lambda leaf: leaf[1], gaussians)
        of_mixtures = [
            nonlinear.mixture(sample[:, 1], frame, size).log_prob(rows[num_fitted:, 1])
            for size in nonlinear.mixture_sizes(_MIXTURE_SIZES, num_least, rows.shape[2])
        ]
        of_gaussians = -halves - jax.vmap(FullGaussian.log_det)(gaussians)[:, None]
        return of_gaussians, jnp.log1p(jnp.stack([halves[1], robust])), of_mixtures

    (logs_p, radii_p, mixed_p), (logs_q, radii_q, mixed_q) = estimate.map_pair(of_sample, *train)
    ratios = logs_p - logs_q
    summaries = jnp.vstack([radii_p, radii_q, jnp.clip(ratios, -_FARTHEST, _FARTHEST)]).T
    logistic = _logistic(summaries, _splines(rows, num_least), len(p), len(q))
    scores = jnp.vstack([ratios[:, num_fitted:], logistic, *map(jnp.subtract, mixed_p, mixed_q)])
    return tuple(jnp.split(scores, [len(test[0])], 1))


def _splines(rows: Array, num_rows: int) -> Array:
    """Functions of one column at a time, as many as a sample of this size can fit."""
    plain, normal = jnp.clip(rows[:, 0], -_FARTHEST, _FARTHEST), rows[:, 1]
    count = min(_KNOTS[0] // plain.shape[1], _KNOTS[1], round(2 * num_rows ** (1 / 3)))
    hats = jnp.maximum(1 - abs(ndtr(normal)[..., None] * (count - 1) - jnp.arange(count)), 0)
    return jnp.hstack([plain, plain**2, normal, normal**2, hats.reshape(len(rows), -1)])


def _logistic(summaries: Array, splines: Array, num_p: int, num_q: int) -> Array:
    """The log odds of ``p`` for each pair of ridges, by a damped Newton's method.

    The first rows are from ``p`` and the next from ``q``. The rest are scored.
    """
    raw, num_fitted = jnp.hstack([summaries, splines]), num_p + num_q
    centre, spread = raw[:num_fitted].mean(0), raw[:num_fitted].std(0)
    design = (raw - centre) / jnp.where(spread > 1e-4, spread, 1)
    design = jnp.pad(design, ((0, 0), (1, 0)), constant_values=1)
    signs = jnp.where(jnp.arange(num_fitted) < num_p, 1, -1).astype(raw.dtype)
    signed, prior_odds = design[:num_fitted] * signs[:, None], math.log(num_p / num_q)
    lengths = jnp.array([2, 1, 0.5, 0.1, 0], raw.dtype)[:, None]

    def step(ridge: Array, _: int, weights: Array) -> Array:
        wrong = jax.nn.sigmoid(-matmul(signed, weights) - signs * prior_odds)
        hessian = matmul(signed.T * (wrong * (1 - wrong)), signed) + jnp.diag(ridge)
        gradient = matmul(wrong, signed) - ridge * weights
        # Collinear splines leave only the ridge, which the product's rounding could outweigh.
        rounding = 4 * jnp.finfo(raw.dtype).eps * len(hessian) ** 0.5 * jnp.diagonal(hessian)
        root = linalg.cholesky(hessian + jnp.diag(rounding))
        trials = weights + lengths * linalg.solve_cholesky(root, gradient)
        fits = jax.nn.log_sigmoid(matmul(trials, signed.T) + signs * prior_odds).sum(1)
        return trials[estimate.best(fits - matmul(trials**2, ridge) / 2)]

    def solve(weights: Array, ridge: Array) -> tuple[Array, Array]:
        weights = lax.fori_loop(0, 5, partial(step, ridge), weights)
        return weights, weights

    is_summary = jnp.arange(signed.shape[1]) <= summaries.shape[1]
    ridges = jnp.stack([jnp.where(is_summary, *pair) for pair in _RIDGES]).astype(raw.dtype)
    return matmul(lax.scan(solve, jnp.zeros_like(signed[0]), ridges)[1], design[num_fitted:].T)
