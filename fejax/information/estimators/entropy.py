"""Entropy from a sample, as the least cross-entropy of several models.

``H(X) ≤ E[−log q(X)]`` for any density ``q``. It is the Donsker-Varadhan bound for the critic
``log q``, whose second term is 0 because ``q`` is normalised.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.stats import norm

from fejax._base import inputs, kernels, standard
from fejax._base.derivatives import undifferentiated
from fejax._base.inputs import ArrayLike
from fejax._base.numerics import matmul
from fejax._base.platform import members_in_turn
from fejax.information.estimators import estimate, linear, nonlinear, samples
from fejax.information.estimators.estimate import Estimate
from fejax.information.estimators.samples import Views

_MIXTURE_SIZES = 4, 24
# Counting distinct rows is accurate while fewer than this share of them occur once.
_MOST_SINGLES = 0.1
# A sample that is this thin in some direction lies in a subspace, as far as float32 can tell.
_THINNEST = 64


def estimate_entropy(key: Array, x: ArrayLike) -> Estimate:
    """Estimate ``H(X)`` in nats, with nothing to tune.

    It is the differential entropy of continuous columns, in their units, and the Shannon entropy
    of columns of whole numbers. Each column's own entropy comes from the gaps between its sorted
    values. Several models of the dependence among columns are fitted, and the lowest total wins.
    What they all miss makes it too high.

    Args:
        key: A PRNG key.
        x: Independent draws, shape ``(rows, columns)`` or ``(rows,)``.
    """
    key, (x,) = inputs.as_key(key), undifferentiated("estimate_entropy", samples.as_samples(x=x))
    plain, log_spread = standard.by_median(x)
    normal = samples.normal_scores(x)
    views = Views(jnp.asarray(plain, normal.dtype), normal)
    result = _estimate(key, views, log_spread.sum(), samples.surprisals_by_gap(x))
    reason = "some column is a function of the others, and the entropy may be minus infinity"
    return estimate.announced("estimate_entropy", result, reason)


@kernels.jit
@members_in_turn
def _estimate(key: Array, x: Views, log_spread: Array, columns: tuple) -> Estimate:
    if x.normal.shape[1] == 1:
        own = columns[0][:, 0].astype(x.normal.dtype)
        return estimate.concluded(own.mean(), estimate.standard_error(own), True, x.normal)
    x, (marginals, is_cell, log_widths) = estimate.shuffled(key, (x, columns))
    dtype = x.normal.dtype
    terms, singles = samples.surprisals_by_count(samples.hashed(x.normal).sum(1), dtype)

    def counted() -> tuple[Array, Array, Array]:
        total = terms + log_widths.sum(1).astype(dtype)
        return total.mean(), estimate.standard_error(total), jnp.array(True)

    def fitted() -> tuple[Array, Array, Array]:
        has_cells = is_cell.mean(0).max() > 0.05
        own = marginals.sum(1).astype(dtype)
        return _fitted(jax.random.fold_in(key, 1), x, log_spread.astype(dtype), own, has_cells)

    is_counted = (singles < _MOST_SINGLES) & (is_cell.mean() > 0.5)
    return estimate.concluded(*lax.cond(is_counted, counted, fitted), x.normal)


def _fitted(
    key: Array, x: Views, log_spread: Array, own: Array, has_cells: Array
) -> tuple[Array, Array, Array]:
    """The best model's entropy, its error, and whether the sample fills its space.

    ``own`` is each row's ``−log p`` if the columns are independent.
    """
    # Breaking ties at random spreads each repeated value evenly over its cell.
    order = jnp.lexsort((jax.random.uniform(key, x.normal.shape, own.dtype), x.normal), 0)
    untied = samples.from_ranks(jnp.argsort(order, 0).astype(own.dtype) + 1)
    unmixing = linear.sharpened(x.plain, linear.unmixing(x.plain))
    sources = matmul(x.plain, unmixing)
    of_sources = (
        samples.surprisals_by_gap(sources)[0].sum(1) + log_spread - linear.log_determinant(unmixing)
    )
    frames = jnp.stack([untied, samples.normal_scores(sources), x.plain], 1)
    scores, thickness = estimate.cross_fit(_log_densities, frames)
    logs, shortfalls = estimate.joined(scores, len(own))
    # In each frame, −log p(x) is its base less the log density of its coordinates.
    bases = jnp.stack([own, of_sources]) + norm.logpdf(frames[:, :2]).sum(2).T
    bases, kept = jnp.pad(bases, ((0, 1), (0, 0)), constant_values=log_spread), logs.shape[-1]
    # Each frame also has a model that needs no held-out rows.
    whole = jnp.stack([own, of_sources, _elliptical(x.plain) + log_spread])
    terms = jnp.hstack([whole[:, None, :kept], bases[:, None, :kept] - logs])
    # A density in any frame but the first could pile up on the repeated values.
    terms = terms.at[1:].set(jnp.where(has_cells, jnp.nan, terms[1:]))
    values, errors = terms.mean(-1).ravel(), estimate.standard_error(terms).ravel()
    chosen = estimate.best(-values - errors)
    shortfall = jnp.pad(shortfalls, ((0, 0), (1, 0))).ravel()[chosen]
    is_thin = thickness.max(0) < _THINNEST * jnp.finfo(own.dtype).eps
    is_flat = is_thin[0] | (is_thin[2] & ~has_cells)
    return values[chosen] - shortfall, jnp.hypot(errors[chosen], shortfall), ~is_flat


def _log_densities(train: Array, test: Array) -> tuple[Array, Array]:
    """Shape ``(frames, models, rows)``, and each frame's least spread across the other columns."""
    sizes = nonlinear.mixture_sizes(_MIXTURE_SIZES, len(train), train.shape[2])

    def of_frame(frame: Array) -> tuple[Array, Array]:
        rows = train[:, frame]
        gaussian = linear.gaussian(rows)
        models: list[Any] = [gaussian, *(nonlinear.mixture(rows, gaussian, size) for size in sizes)]
        thickness = jnp.min(jnp.diagonal(gaussian.scale_tril) / rows.std(0))
        return jnp.stack([model.log_prob(test[:, frame]) for model in models]), thickness

    return lax.map(of_frame, jnp.arange(train.shape[1]))


def _elliptical(data: Array) -> Array:
    """``−log p`` if the density depends only on a Mahalanobis radius, with tails of any weight."""
    size, (centre, white) = data.shape[1], linear.robust_whitening(data)
    log_radius = jnp.log(jnp.linalg.norm(matmul(data - centre, white), axis=1))
    log_area = math.log(2) + size / 2 * math.log(math.pi) - math.lgamma(size / 2)
    radial = samples.surprisals_by_gap(log_radius[:, None])[0][:, 0]
    return radial + size * log_radius + log_area - linear.log_determinant(white)
