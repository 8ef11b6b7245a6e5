"""Entropy from a sample."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import digamma
from jax.scipy.stats import norm

from fejax._base.inputs import ArrayLike
from fejax.information import estimate, mixtures, samples
from fejax.information.estimate import Estimate
from fejax.information.samples import Views
from fejax.information.spacings import surprisals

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
    x = samples.as_sample("x", x)
    plain, log_spread = samples.standardised(x)
    normal = samples.normal_scores(x)
    views = Views(jnp.asarray(plain, normal.dtype), normal)
    result = _estimate(key, views, log_spread.sum(), surprisals(x))
    reason = "some column is a function of the others, and the entropy may be minus infinity"
    return estimate.announced("estimate_entropy", result, reason)


@jax.jit
@jax.default_matmul_precision("highest")
def _estimate(key: Array, x: Views, log_spread: Array, columns: tuple) -> Estimate:
    x, (marginals, is_cell, log_widths) = samples.shuffled(key, (x, columns))
    dtype = x.normal.dtype
    own = marginals.sum(1).astype(dtype)
    if x.normal.shape[1] == 1:
        return estimate.concluded(own.mean(), estimate.standard_error(own), True, x.normal)
    # Breaking ties at random spreads each repeated value evenly over its cell.
    noise = jax.random.uniform(jax.random.fold_in(key, 1), x.normal.shape, dtype)
    untied = samples.normal_scores(jnp.argsort(jnp.lexsort((noise, x.normal), 0), 0).astype(dtype))
    unmixing = samples.unmixing(x.plain)
    sources = x.plain @ unmixing
    of_sources = surprisals(sources)[0].sum(1) + log_spread - jnp.linalg.slogdet(unmixing)[1]
    # In each frame, −log p(x) is its base less the log density of its coordinates.
    frames = jnp.stack([untied, samples.normal_scores(sources), x.plain], 1)
    bases = jnp.stack([own, of_sources]) + norm.logpdf(frames[:, :2]).sum(2).T
    logs = samples.cross_fit(_log_densities, key, frames)
    kept = logs.shape[-1]
    fitted = (
        jnp.pad(bases[:, None, :kept], ((0, 1), (0, 0), (0, 0)), constant_values=log_spread) - logs
    )
    counted = _counted(x.normal, is_cell, log_widths.astype(dtype))[:kept]
    anywhere = jnp.vstack([own[:kept], fitted[0]])
    smooth = jnp.vstack([of_sources[:kept], *fitted[1:], _elliptical(x.plain)[:kept] + log_spread])
    # A density in any other frame could pile up on the repeated values.
    has_cells = is_cell.mean(0).max() > 0.05
    terms = jnp.vstack([anywhere, jnp.where(has_cells, jnp.nan, smooth)])
    errors = estimate.standard_error(terms)
    chosen = estimate.best(-terms.mean(1) - errors)
    is_counted = jnp.isfinite(counted[0])
    terms = jnp.where(is_counted, counted, terms[chosen])
    is_flat = _is_flat(untied) | (_is_flat(x.plain) & ~has_cells)
    return estimate.concluded(
        terms.mean(), estimate.standard_error(terms), is_counted | ~is_flat, x.normal
    )


def _is_flat(data: Array) -> Array:
    thickness = jnp.diagonal(mixtures.gaussian(data).scale_tril) / data.std(0)
    return thickness.min() < _THINNEST * jnp.finfo(data.dtype).eps


def _log_densities(key: Array, train: Array, test: Array) -> Array:
    """Shape ``(frames, models, rows)``."""
    sizes = _MIXTURE_SIZES if train.shape[2] <= mixtures.MOST_COLUMNS else ()

    def of_frame(frame: Array) -> Array:
        rows = train[:, frame]
        models: list[Any] = [mixtures.gaussian(rows), *(mixtures.fit(rows, size) for size in sizes)]
        return jnp.stack([model.log_prob(test[:, frame]) for model in models])

    return lax.map(of_frame, jnp.arange(train.shape[1]))


def _counted(normal: Array, is_cell: Array, log_widths: Array) -> Array:
    """``−log p`` from the count of each distinct row; NaN unless most rows are repeated."""
    _, labels, counts = jnp.unique(normal, False, True, True, axis=0, size=len(normal))
    counts = counts[labels.ravel()].astype(normal.dtype)
    terms = digamma(len(normal) + 1.0) - digamma(counts) + log_widths.sum(1)
    return jnp.where(
        (jnp.mean(counts == 1) < _MOST_SINGLES) & (is_cell.mean() > 0.5), terms, jnp.nan
    )


def _elliptical(data: Array) -> Array:
    """``−log p`` if the density depends only on a Mahalanobis radius, with tails of any weight."""
    size, fitted = data.shape[1], data[: samples.MOST_FITTED_ROWS]

    def step(_: int, model: tuple[Array, Array]) -> tuple[Array, Array]:
        # EM for a Cauchy distribution, whose centre and shape suit every elliptical one.
        centre, white = model
        z = (fitted - centre) @ white
        weights = 1 / (1 + jnp.sum(z**2, 1))
        weights /= weights.sum()
        weighted = (z - weights @ z) * jnp.sqrt(weights * len(z))[:, None]
        return weights @ fitted, white @ samples.whitening(weighted)

    start = jnp.zeros_like(data[0]), jnp.eye(size, dtype=data.dtype)
    centre, white = lax.fori_loop(0, 20, step, start)
    log_radius = jnp.log(jnp.linalg.norm((data - centre) @ white, axis=1))
    log_area = math.log(2) + size / 2 * math.log(math.pi) - math.lgamma(size / 2)
    radial = surprisals(log_radius[:, None])[0][:, 0]
    return radial + size * log_radius + log_area - jnp.linalg.slogdet(white)[1]
