"""Entropy from a sample, as the least cross-entropy of several models.

``H(X) ≤ E[−log q(X)]`` for any density ``q``. It is the Donsker-Varadhan bound for the critic
``log q``, whose second term is 0 because ``q`` is normalised.
"""

import math
from typing import Any

import jax
from jax import Array

from fejax._base import inputs
from fejax._base.derivatives import undifferentiated
from fejax._base.inputs import ArrayLike
from fejax.information.estimators import arrays as xp
from fejax.information.estimators import (
    discrete,
    estimate,
    folds,
    linear,
    marginal,
    nonlinear,
    samples,
)
from fejax.information.estimators.estimate import Estimate
from fejax.information.estimators.folds import Split
from fejax.information.estimators.samples import Sample, Views

_NUM_COMPONENTS = 24
# Of a count, in nats: below the first it beats the models, and above the second it is unreliable.
_MOST_DOUBT = 0.05, 0.1
# A sample that is this thin in some direction lies in a subspace, as far as float32 can tell.
_THINNEST = 64


def estimate_entropy(key: Array, x: ArrayLike) -> Estimate:
    """Estimate ``H(X)`` in nats, with nothing to tune.

    It is the differential entropy of continuous columns, in their units, and the Shannon entropy
    of labels and whole numbers. Each column's own entropy comes from its counts, or from the gaps
    between its sorted values. Several models of the dependence among columns are fitted, and the
    lowest total wins. What they all miss makes it too high.

    Args:
        key: A PRNG key.
        x: Shape ``(rows, columns)`` or ``(rows,)``.
    """
    key, (x,) = inputs.as_key(key), undifferentiated("estimate_entropy", samples.as_samples(x=x))
    result = _estimate(key, x)
    reason = "some column is a function of the others, and the entropy may be minus infinity"
    return estimate.announced("estimate_entropy", result, reason)


@estimate.estimator
def _estimate(seed: Array, sample: Sample) -> Estimate:
    split = folds.split(seed, sample)
    x, weights = split(sample.views), split.is_original.astype(sample.gaps.dtype)
    columns = marginal.marginals(sample._replace(views=x), weights)
    own, doubt = columns.terms.sum(1), xp.linalg.norm(columns.doubt)
    found = own.mean(), xp.hypot(split.standard_error(own), doubt), doubt < _MOST_DOUBT[1]
    if x.codes.shape[1] > 1:
        rows = discrete.surprisals_by_count(samples.row_codes(x.codes), weights)

        def counted() -> tuple[Array, Array, Array]:
            total = rows.terms + columns.log_widths.sum(1)
            return total.mean(), xp.hypot(split.standard_error(total), rows.doubt), xp.array(True)

        def fitted() -> tuple[Array, Array, Array]:
            has_cells = columns.is_cell.mean(0).max() > 0.05
            ordered, overfit, has_rows = _with_labels_ordered(x, weights)
            log_spread = sample.log_spread.sum()
            value, error, is_full = _fitted(split, ordered, log_spread, own, has_cells)
            error = xp.sqrt(error**2 + doubt**2 + overfit**2 / 4)
            # Rows that recur far more often than the models expect show what those have missed.
            is_consistent = ~is_discrete | (value < rows.terms.mean() + 2 * rows.doubt + 0.1)
            return value + overfit, error, is_full & has_rows & is_consistent & found[2]

        is_discrete = sample.is_whole.all()
        is_counted = (rows.doubt < _MOST_DOUBT[0]) & (columns.is_cell.mean() > 0.5)
        found = xp.cond(is_counted, counted, fitted)
    value, error, is_supported = found
    is_supported &= ~split.is_slow.any() & ~split.is_ambiguous
    return estimate.concluded(value, error, is_supported, (x.normal, weights))


def _with_labels_ordered(x: Views, weights: Array) -> tuple[Views, Array, Array]:
    """Each column of labels in the order of its effect on the other columns.

    Also the nats that this choice gains by chance, and whether the labels have enough rows for it.
    """

    def reorder(normal: Array, j: Array) -> tuple:
        column = jax.tree.map(lambda a: a[:, j, None], x)
        others = normal * (xp.arange(normal.shape[1]) != j)
        new = discrete.recoded(column, others, weights, len(weights))
        normal = xp.put(normal, (slice(None), j), new.views.normal[:, 0])
        return normal, (new.num_labels, new.is_supported)

    found: tuple[Array, tuple] = xp.scan(reorder, x.normal, xp.arange(x.normal.shape[1]))
    normal, (num_labels, has_rows) = found
    return x._replace(normal=normal), num_labels.sum() / (2 * weights.sum()), has_rows.all()


def _fitted(
    split: Split, x: Views, log_spread: Array, own: Array, has_cells: Array
) -> tuple[Array, Array, Array]:
    """The best model's entropy, its error, and whether the sample fills its space.

    ``own`` is each row's ``−log p`` if the columns are independent.
    """
    weights = split.is_original.astype(own.dtype)
    # Breaking ties at random spreads each repeated value evenly over its cell.
    order = xp.lexsort((samples.hashed(xp.indices(x.normal.shape)[0]), x.normal), 0)
    untied = samples.from_ranks(xp.argsort(order, 0).astype(own.dtype) + 1)
    unmixing = linear.sharpened(x.plain, linear.unmixing(x.plain))
    sources = xp.matmul(x.plain, unmixing)
    of_sources = (
        marginal.surprisals_by_gap(sources, weights)[0].sum(1)
        + log_spread
        - linear.log_determinant(unmixing)
    )
    scores, thickness = folds.cross_fit(_log_densities, xp.stack([untied, x.plain], 1))
    (of_copulas, of_plain), shortfalls = folds.joined(scores, len(own))
    kept = of_plain.shape[-1]
    # A copula is a density of the normal scores over that of independent ones.
    base = own + linear.log_standard(untied).sum(1)
    on_ranks = xp.vstack([own[:kept], base[:kept] - of_copulas])
    unfolded = xp.stack([of_sources, _elliptical(x.plain, weights) + log_spread])
    on_values = xp.vstack([log_spread - of_plain, unfolded[:, :kept]])
    # A density of the values themselves could pile up on those that repeat.
    terms = xp.vstack([on_ranks, xp.where(has_cells, xp.nan, on_values)])
    values, errors = terms.mean(1), split.standard_error(terms)
    chosen = estimate.best(-values - errors)
    shortfall = xp.pad(shortfalls.ravel(), (1, 2))[chosen]
    is_thin = thickness.max(0) < _THINNEST * xp.eps(own)
    is_flat = is_thin[0] | (is_thin[1] & ~has_cells)
    return values[chosen] - shortfall, xp.hypot(errors[chosen], shortfall), ~is_flat


def _log_densities(train: Array, test: Array) -> tuple[Array, Array]:
    """Shape ``(frames, models, rows)``, and each frame's least spread across the other columns."""
    sizes = nonlinear.mixture_sizes(_NUM_COMPONENTS, len(train), train.shape[2])

    def of_frame(frame: Array) -> tuple[Array, Array]:
        rows = train[:, frame]
        gaussian = linear.gaussian(rows)
        models: list[Any] = [gaussian, *(nonlinear.mixture(rows, gaussian, size) for size in sizes)]
        thickness = xp.min(xp.diagonal(gaussian.root) / rows.std(0))
        return xp.stack([model.log_prob(test[:, frame]) for model in models]), thickness

    return xp.each(of_frame, xp.arange(train.shape[1]))


def _elliptical(data: Array, weights: Array) -> Array:
    """``−log p`` if the density depends only on a Mahalanobis radius, with tails of any weight."""
    size, (centre, white) = data.shape[1], linear.robust_whitening(data)
    log_radius = xp.log(xp.linalg.norm(xp.matmul(data - centre, white), axis=1))
    log_area = math.log(2) + size / 2 * math.log(math.pi) - math.lgamma(size / 2)
    radial = marginal.surprisals_by_gap(log_radius[:, None], weights)[0][:, 0]
    return radial + size * log_radius + log_area - linear.log_determinant(white)
