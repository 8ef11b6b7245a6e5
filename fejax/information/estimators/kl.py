"""KL divergence from two samples, by the Donsker-Varadhan bound.

``KL(p‖q) ≥ E_p[f] − log E_q[exp f]`` for any critic ``f``, with equality at ``f = log(p/q)``.
"""

import math
from functools import partial
from operator import itemgetter

import jax
import numpy as np
from jax import Array

from fejax._base import inputs, labels, padding
from fejax._base.derivatives import undifferentiated
from fejax._base.inputs import ArrayLike
from fejax._base.numerics import is_traced
from fejax.information.estimators import arrays as xp
from fejax.information.estimators import discrete, estimate, folds, linear, nonlinear, samples
from fejax.information.estimators.estimate import Estimate
from fejax.information.estimators.folds import Split
from fejax.information.estimators.samples import Sample, Views

_NUM_COMPONENTS = 16
# A higher cap trusts the fitted ratio less, and is noisier.
_CAP = 8.0
# The knots of all columns together, and of one.
_KNOTS = 96, 32
# On the features that summarise a whole row, and on those of one column.
_RIDGES = (0.5, 1e5), (2.0, 2.0)
# In median absolute deviations: no outlier may set a feature's scale.
_FARTHEST = 30.0
# Counting is preferred to the models while unseen values could shift it by less than this.
_MOST_DOUBT = 0.06


def estimate_kl(key: Array, samples_p: ArrayLike, samples_q: ArrayLike) -> Estimate:
    """Estimate ``KL(p‖q)`` in nats, with nothing to tune.

    Several models of ``log(p/q)`` are fitted: Gaussians, logistic regressions on radii and on
    splines, and Gaussian mixtures. The one that best tells held-out rows apart gives the value.
    Discrete rows that repeat often enough are simply counted.

    Args:
        key: A PRNG key.
        samples_p: Draws from ``p``, shape ``(n, columns)`` or ``(n,)``.
        samples_q: Draws from ``q``, shape ``(m, columns)`` or ``(m,)``.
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
    is_read = padding.is_direct(p, q) or inputs.on_host(p) or inputs.on_host(q)
    pooled = (np if is_read and not is_traced((p, q)) else xp).vstack([p, q])
    result = _estimate(key, pooled, num_p=len(p))
    reason = "samples_p lies where samples_q hardly reaches, and the divergence may be infinite"
    return estimate.announced("estimate_kl", result, reason)


@estimate.estimator
def _estimate(seed: Array, pooled: Sample, num_p: int) -> Estimate:
    parts = [jax.tree.map(itemgetter(s), pooled.views) for s in (slice(num_p), slice(num_p, None))]
    splits = estimate.map_pair(
        lambda a: folds.split(a[0], pooled._replace(views=a[1])),
        *zip((seed, seed + 1), parts, strict=True),
    )
    p, q = (split(part) for split, part in zip(splits, parts, strict=True))
    weights = [split.is_original.astype(pooled.gaps.dtype) for split in splits]
    counted, doubt = _counted(splits, p.codes, q.codes, weights)

    def fitted() -> tuple[Array, Array, Array]:
        value, error, is_supported = _fitted(splits, (p, weights[0]), (q, weights[1]))
        # Labels too rare to measure a divergence can still show that the models missed one.
        is_missed = pooled.is_whole.all() & (counted[0] - 2 * counted[1] > value + 0.05)
        return value, error, is_supported & ~is_missed

    value, error, is_supported = xp.cond(doubt < _MOST_DOUBT, lambda: counted, fitted)
    for split in splits:
        is_supported &= ~split.is_slow.any() & ~split.is_ambiguous
    in_order = pooled._replace(views=jax.tree.map(lambda *a: xp.vstack(a), p, q))
    is_supported &= ~discrete.is_identifier(in_order, xp.hstack(weights)).any()
    sides = (p.normal, weights[0]), (q.normal, weights[1])
    return estimate.concluded(xp.maximum(value, 0), error, is_supported, *sides)


def _counted(splits: list[Split], p: Array, q: Array, weights: list[Array]) -> tuple[tuple, Array]:
    """Like `_fitted`, from counts (Zhang and Grabchak 2014); then the `discrete.Counted` doubt."""
    codes = samples.row_codes(xp.vstack([p, q]))
    p, q = xp.split(codes, [len(p)])
    in_p, in_q = (
        xp.segment_sum(w, side, len(codes)) for w, side in zip(weights, (p, q), strict=True)
    )
    num_p, num_q = in_p.sum(), in_q.sum()
    own, cross = (discrete.for_unseen(matches, weights[0]) for matches in (in_p[p] - 1, in_q[p]))
    terms = xp.digamma(in_p[p]) - xp.digamma(num_p) - own.terms
    terms -= xp.digamma(in_q[p] + 1) - xp.digamma(num_q + 1) - cross.terms
    ratios, doubt = in_p[q] / num_p * num_q / in_q[q], xp.hypot(own.doubt, cross.doubt)
    errors = splits[0].standard_error(terms), splits[1].standard_error(ratios), doubt
    # A value that is common under p, and that q never shows, may be impossible under q.
    is_supported = xp.max(in_p * (in_q == 0)) / num_p < 0.005 + 10 / xp.minimum(num_p, num_q)
    error = xp.linalg.norm(xp.stack(errors)).astype(terms.dtype)
    return (terms.mean(), error, is_supported), doubt


def _fitted(splits: list[Split], p: tuple, q: tuple) -> tuple[Array, Array, Array]:
    """The best model's value, its error and its support. Each sample is its views and weights."""
    lengths = len(p[1]), len(q[1])
    scores, has_rows = folds.cross_fit(partial(_of_fold, length=sum(lengths)), (p, q))
    (of_p, _), (of_q, _) = map(folds.joined, scores, lengths)
    chosen = _simplest_good(splits, _log_sigmoid(of_p), _log_sigmoid(-of_q))
    of_p, of_q = of_p[chosen], of_q[chosen]
    bound = estimate.bridged_bound(of_p, of_q, _CAP)
    # Rows of q that are not independent make its side noisier by this factor.
    inflation = xp.maximum(
        splits[1].standard_error(of_q) ** 2 / xp.positive_or_one(of_q.var()) * len(of_q), 1
    )
    # The ratio was fitted to both samples, so the noise of each reaches its mean.
    variance = splits[0].standard_error(of_p) ** 2 + inflation * (
        of_p.var() / len(of_q) + bound.error**2
    )
    # Rows of p beyond every row of q have a ratio that is only extrapolated.
    beyond = xp.mean(xp.maximum(of_p - of_q.max(), 0))
    unseen, seen = xp.each(
        lambda pair: estimate.bridged_bound(pair[0], pair[1], _CAP).value,
        [folds.scored_twice(s[:, chosen], n) for s, n in zip(scores, lengths, strict=True)],
    )
    # The shortfall of `folds.HeldOut`, for the whole bound: its second term overfits too.
    shortfall = (seen - unseen) / 2
    is_supported = (bound.overlap * _CAP >= estimate.LEAST_OVERLAP) & (beyond < 1) & has_rows.all()
    return bound.value + shortfall, xp.sqrt(variance + shortfall**2), is_supported


def _of_fold(train: tuple, test: tuple, length: int) -> tuple:
    """`_scores` once labels have useful codes, and whether they had enough rows for that."""
    parts, weights = zip(*train, *test, strict=True)
    sizes = list(map(len, weights))
    is_p = (xp.arange(sizes[0] + sizes[1]) < sizes[0]).astype(weights[0].dtype)
    pooled: Views = jax.tree.map(lambda *a: xp.vstack(a), *parts)
    new = discrete.recoded(pooled, is_p[:, None], xp.hstack(weights[:2]), length)
    p, q, test_p, test_q = xp.split(xp.stack(new.views[:2], 1), np.cumsum(sizes[:-1]))
    return _scores((p, q), (test_p, test_q)), new.is_supported


def _simplest_good(splits: list[Split], fits_p: Array, fits_q: Array) -> Array:
    """The first model that classifies as well as the best, within the noise of the difference."""
    best = estimate.best(fits_p.mean(1) + fits_q.mean(1))
    short_p, short_q = fits_p[best] - fits_p, fits_q[best] - fits_q
    deficit = short_p.mean(1) + short_q.mean(1)
    noise = xp.hypot(splits[0].standard_error(short_p), splits[1].standard_error(short_q))
    # One wild score makes the noise as large as the deficit, so the best's own noise caps it.
    return xp.argmax(deficit <= xp.minimum(noise, splits[0].standard_error(fits_p[best])))


def _scores(train: tuple[Array, Array], test: tuple[Array, Array]) -> tuple:
    """The models' scores of each sample's test rows, simplest first."""
    p, q = (side[: folds.MOST_FITTED_ROWS] for side in train)
    num_fitted, num_least = len(p) + len(q), min(len(p), len(q))
    rows = xp.vstack([p, q, *test])

    def of_sample(sample: Array) -> tuple[Array, Array, list[Array]]:
        """The log densities of the rows under its models, and their distances from its middle."""

        def of_frame(frame: Array) -> tuple[linear.Gaussian, Array]:
            gaussian = linear.gaussian(sample[:, frame])
            return gaussian, gaussian.whiten(rows[:, frame])

        gaussians, z = xp.each(of_frame, xp.arange(2))
        halves = xp.sum(z**2, -1) / 2
        centre, white = linear.robust_whitening(sample[:, 0])
        robust = xp.sum(xp.matmul(rows[:, 0] - centre, white) ** 2, 1) / 2
        frame = jax.tree.map(lambda leaf: leaf[1], gaussians)
        of_mixtures = [
            nonlinear.mixture(sample[:, 1], frame, size).log_prob(rows[num_fitted:, 1])
            for size in nonlinear.mixture_sizes(_NUM_COMPONENTS, num_least, rows.shape[2])
        ]
        of_gaussians = -halves - xp.each(linear.Gaussian.log_det, gaussians)[:, None]
        return of_gaussians, xp.log1p(xp.stack([halves[1], robust])), of_mixtures

    (logs_p, radii_p, mixed_p), (logs_q, radii_q, mixed_q) = estimate.map_pair(of_sample, *train)
    ratios = logs_p - logs_q
    summaries = xp.vstack([radii_p, radii_q, xp.clip(ratios, -_FARTHEST, _FARTHEST)]).T
    logistic = _logistic(summaries, _splines(rows, num_least), len(p), len(q))
    scores = xp.vstack([ratios[:, num_fitted:], logistic, *map(xp.subtract, mixed_p, mixed_q)])
    return tuple(xp.split(scores, [len(test[0])], 1))


def _splines(rows: Array, num_rows: int) -> Array:
    """Functions of one column at a time, as many as a sample of this size can fit."""
    plain, normal = xp.clip(rows[:, 0], -_FARTHEST, _FARTHEST), rows[:, 1]
    count = min(_KNOTS[0] // plain.shape[1], _KNOTS[1], round(2 * num_rows ** (1 / 3)))
    hats = xp.maximum(1 - abs(xp.ndtr(normal)[..., None] * (count - 1) - xp.arange(count)), 0)
    return xp.hstack([plain, plain**2, normal, normal**2, hats.reshape(len(rows), -1)])


def _logistic(summaries: Array, splines: Array, num_p: int, num_q: int) -> Array:
    """The log odds of ``p`` for each pair of ridges, by a damped Newton's method.

    The first rows are from ``p`` and the next from ``q``. The rest are scored.
    """
    raw, num_fitted = xp.hstack([summaries, splines]), num_p + num_q
    centre, spread = raw[:num_fitted].mean(0), raw[:num_fitted].std(0)
    design = (raw - centre) / xp.where(spread > 1e-4, spread, 1)
    design = xp.pad(design, ((0, 0), (1, 0)), constant_values=1)
    signs = xp.where(xp.arange(num_fitted) < num_p, 1, -1).astype(raw.dtype)
    signed, prior_odds = design[:num_fitted] * signs[:, None], math.log(num_p / num_q)
    lengths = xp.array([2, 1, 0.5, 0.1, 0], raw.dtype)[:, None]

    def step(ridge: Array, weights: Array) -> Array:
        wrong = estimate.sigmoid(-xp.matmul(signed, weights) - signs * prior_odds)
        hessian = xp.matmul(signed.T * (wrong * (1 - wrong)), signed) + xp.diag(ridge)
        gradient = xp.matmul(wrong, signed) - ridge * weights
        # Collinear splines leave only the ridge, which the product's rounding could outweigh.
        rounding = 4 * xp.eps(raw) * len(hessian) ** 0.5 * xp.diagonal(hessian)
        trials = weights + lengths * xp.solve_positive(hessian + xp.diag(rounding), gradient)
        fits = _log_sigmoid(xp.matmul(trials, signed.T) + signs * prior_odds).sum(1)
        return trials[estimate.best(fits - xp.matmul(trials**2, ridge) / 2)]

    def solve(weights: Array, ridge: Array) -> tuple[Array, Array]:
        weights = xp.iterated(partial(step, ridge), weights, 5)
        return weights, weights

    is_summary = xp.arange(signed.shape[1]) <= summaries.shape[1]
    ridges = xp.stack([xp.where(is_summary, *pair) for pair in _RIDGES]).astype(raw.dtype)
    return xp.matmul(xp.scan(solve, xp.zeros_like(signed[0]), ridges)[1], design[num_fitted:].T)


def _log_sigmoid(x: Array) -> Array:
    return xp.minimum(x, 0) - xp.log1p(xp.exp(-abs(x)))
