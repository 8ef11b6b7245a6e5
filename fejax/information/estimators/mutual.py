"""Mutual information from samples, by the Donsker-Varadhan bound on ``KL(p(x, y)‖p(x)·p(y))``.

``I(X; Y) ≥ E[f(x, y)] − log E[exp f(x, y′)]`` for any critic ``f``, with ``y′`` from another row.
Conditional information follows by the chain rule, ``I(X; Y | Z) = I(X, Z; Y) − I(Z; Y)``.
"""

from collections.abc import Callable
from functools import partial

import jax
from jax import Array

from fejax._base import inputs, labels
from fejax._base.derivatives import undifferentiated
from fejax._base.inputs import ArrayLike
from fejax.information.estimators import arrays as xp
from fejax.information.estimators import (
    candidates,
    discrete,
    estimate,
    folds,
    linear,
    nonlinear,
    samples,
)
from fejax.information.estimators.candidates import Candidate, candidate
from fejax.information.estimators.estimate import Estimate
from fejax.information.estimators.folds import Split
from fejax.information.estimators.samples import Sample, Views

_NUM_COMPONENTS = 32
_MIXTURE_COLUMNS = 3
# Mismatched pairs: about this many in a fold, and within these limits for each row.
_NUM_PAIRS = 40_000
_SHIFTS = 2, 16
# Ranks that differ by fewer places than this lie on a lattice, which a mixture would fit.
_LEAST_RANK_NOISE = 10
TOO_STRONG = "the dependence is too strong to check, and may be infinite"


def estimate_mutual_information(
    key: Array, x: ArrayLike, y: ArrayLike, given: ArrayLike | None = None
) -> Estimate:
    """Estimate ``I(X; Y)``, or ``I(X; Y | Z)``, in nats, with nothing to tune.

    Several critics are fitted: Gaussian, Gaussian mixtures, a network and a smooth curve. Each is
    scored on rows that it has not seen, and the best gives the value. What they all miss makes it
    too low. Discrete rows that repeat often enough are simply counted.

    Args:
        key: A PRNG key.
        x: Shape ``(rows, columns)`` or ``(rows,)``. Columns may hold measurements, counts or labels
            of any type. Rows may be repeated, or be a series in its own order.
        y: The same rows of the other variable. With ``given``, it is the one that is predicted.
        given: The same rows of ``Z``. The value is then what ``x`` tells about ``y`` beyond this.
    """
    key, tables = inputs.as_key(key), samples.as_paired(x, y)
    if given is not None:
        index = labels.rows_of(y if labels.rows_of(x) is None else x)
        tables += samples.as_samples(given=labels.on_rows("given", given, index))
        if len(tables[2]) != len(tables[0]):
            raise ValueError(
                f"x has {len(tables[0])} rows and given has {len(tables[2])}. Pass one row of each "
                "per example."
            )
    tables = undifferentiated("estimate_mutual_information", tables)
    result = _estimate(key, *tables)
    return estimate.announced("estimate_mutual_information", result, TOO_STRONG)


@estimate.estimator
def _estimate(seed: Array, x: Sample, y: Sample, *given: Sample) -> Estimate:
    whole, num_x, num_y = samples.side_by_side(x, *given, y), len(x.is_whole), len(y.is_whole)
    split = folds.split(seed, whole)
    weights = split.is_original.astype(whole.gaps.dtype)
    whole = whole._replace(views=split(whole.views))
    sources = jax.tree.map(lambda a: a[:, :-num_y], whole.views)
    target = jax.tree.map(lambda a: a[:, -num_y:], whole.views)
    if given:
        found = _conditional(split, sources, target, weights, num_x)
    else:
        found = information(split, sources, target, weights)
    is_slow = split.is_slow[:num_x].any() & split.is_slow[-num_y:].any()
    is_supported = found.is_supported & ~is_slow & ~discrete.is_identifier(whole, weights).any()
    is_supported &= ~split.is_ambiguous
    error = xp.hypot(split.standard_error(found.terms), found.error)
    value = xp.maximum(found.value, 0)
    return estimate.concluded(value, error, is_supported, (whole.views.normal, weights))


def _conditional(split: Split, sources: Views, y: Views, weights: Array, num_x: int) -> Candidate:
    """What the first columns add. Both values use the same rows, so their noise partly cancels."""

    def of_columns(is_kept: Array) -> Candidate:
        return information(split, jax.tree.map(lambda a: a * is_kept, sources), y, weights)

    columns = xp.arange(sources.codes.shape[1])
    terms, shortfall, error, is_supported, _ = xp.each(
        of_columns, xp.stack([columns >= 0, columns >= num_x])
    )
    gain = candidate(
        terms[0] - terms[1], shortfall[0] - shortfall[1], error.max(), is_supported.all()
    )
    # More columns cannot tell less, unless the models have failed on them.
    is_ordered = gain.value > -3 * split.standard_error(gain.terms) - candidates.tolerance(0.0) / 2
    return gain._replace(is_supported=gain.is_supported & is_ordered)


def information(split: Split, x: Views, y: Views, weights: Array) -> Candidate:
    """The best candidate for ``I(X; Y)``, from rows in the order of ``split``."""
    return candidates.counted_or(lambda: _fitted(split, x, y, weights), x.codes, y.codes, weights)


def _fitted(split: Split, x: Views, y: Views, weights: Array) -> Candidate:
    num_rows = len(weights)
    data = x, y, weights
    (pairs, terms, columns), has_rows = folds.cross_fit(partial(_of_fold, length=num_rows), data)
    terms, shortfall = folds.joined(terms[:, None], num_rows)
    ceiling = nonlinear.network_ceiling(num_rows // folds.NUM_FOLDS) - 1
    best_x, best_y = (
        jax.tree.map(lambda a, j=column[0]: a[:, j], side)
        for side, column in zip((x, y), columns, strict=True)
    )
    of_x, of_y = estimate.map_pair(
        lambda codes: samples.row_codes(codes * discrete.repeats(codes, weights)), x.codes, y.codes
    )
    labelled = xp.stack([of_x, of_y]), xp.stack([best_y.codes, best_x.codes])
    best = candidates.chosen(
        split,
        _of_ratios(pairs, num_rows),
        candidate(terms, shortfall, 0, terms.mean(1) <= ceiling, is_flexible=True),
        candidates.along_curves(split, best_x.plain, best_y.plain, weights),
        candidates.by_rank(split, *labelled, weights),
    )
    return best._replace(is_supported=best.is_supported & has_rows.all())


def _of_ratios(pairs: Array, num_rows: int) -> Candidate:
    """The bounds of log density ratios with shape ``(folds, critics, shifts, rows)``."""
    matched, shortfall = folds.joined(pairs[:, :, 0], num_rows)
    mismatched = xp.moveaxis(pairs[:, :, 1:], 1, 0)
    cap = 4 * mismatched.size / matched.size
    bound = xp.each(lambda s: estimate.bridged_bound(s[0], s[1], cap), (matched, mismatched))
    terms = matched + (bound.value - matched.mean(1))[:, None]
    is_supported = bound.overlap >= estimate.LEAST_OVERLAP
    # The first two are the Gaussian critics.
    return candidate(terms, shortfall, bound.error, is_supported, xp.arange(len(terms)) >= 2)


def _of_fold(train: tuple, test: tuple, length: int) -> tuple:
    """`_scores` once labels have useful codes, and whether they had enough rows for that."""
    x, y = jax.tree.map(lambda *parts: xp.vstack(parts), train[:2], test[:2])
    num_fitted = len(train[2])
    sides = discrete.recoded_pair(x, y, train[2], length)
    frames = [xp.stack([side.views.normal, side.views.plain], 1) for side in sides]
    pairs, *others = _scores([a[:num_fitted] for a in frames], [a[num_fitted:] for a in frames])

    def of_tables() -> Array:
        log_ratio = discrete.paired_tables(x.codes, y.codes, train[2])
        return _pairs(log_ratio, x.codes[num_fitted:], y.codes[num_fitted:])

    if min(x.codes.shape[1], y.codes.shape[1]) > 1:
        has_tables = discrete.is_tabled(x.codes).any() & discrete.is_tabled(y.codes).any()
        pairs = xp.vstack([pairs, xp.cond(has_tables, of_tables, lambda: 0 * pairs[0])[None]])
    return (pairs, *others), sides[0].is_supported & sides[1].is_supported


def _scores(train: list[Array], test: list[Array]) -> tuple:
    """Log density ratios, the network's terms, and the column of each side that matters most.

    Each side has shape ``(rows, 2, columns)``: its normal scores, and its plain values.
    """

    def of_frame(frame: Array) -> tuple[Array, linear.Canonical]:
        fit = linear.canonical(train[0][:, frame], train[1][:, frame])
        return _pairs(fit.log_ratio, fit.of_x(test[0][:, frame]), fit.of_y(test[1][:, frame])), fit

    scores, fits = xp.each(of_frame, xp.arange(2))
    fit = jax.tree.map(lambda a: a[0], fits)
    x, y, test_x, test_y = (side[:, 0] for side in (*train, *test))
    # Ranks that nearly agree show only that the noise is too fine for them.
    rank_noise = xp.sqrt(fit.slack.min()) * len(x)
    scores = xp.put(scores, 0, xp.where(rank_noise > 1, scores[0], 0))
    terms, usage = nonlinear.network_terms((x, y), (test_x, test_y))
    of_x, of_y = (xp.argsort(-used)[:_MIXTURE_COLUMNS] for used in usage)
    picked = xp.hstack([x[:, of_x], y[:, of_y]])
    for size in nonlinear.mixture_sizes(_NUM_COMPONENTS, *picked.shape):
        model = nonlinear.mixture(picked, linear.gaussian(picked), size)
        of_mixture = _mixture_pairs(model, test_x[:, of_x], test_y[:, of_y])
        is_smooth = rank_noise > _LEAST_RANK_NOISE
        scores = xp.vstack([scores, xp.where(is_smooth, of_mixture, 0)[None]])
    return scores, terms, (of_x[0], of_y[0])


def _shifts(num_rows: int) -> Array:
    """0 matches the rows; any other shift of shuffled rows is a derangement."""
    return xp.arange(1 + min(max(_NUM_PAIRS // num_rows, _SHIFTS[0]), _SHIFTS[1], num_rows - 1))


def _pairs(score: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
    return xp.each(lambda shift: score(x, xp.roll(y, shift, 0)), _shifts(len(x)))


def _mixture_pairs(model: nonlinear.Mixture, x: Array, y: Array) -> Array:
    split = x.shape[1]
    of_x, of_y = estimate.map_pair(
        lambda side: model.marginal(side[0]).log_prob(side[1]),
        (xp.arange(split), x),
        (split + xp.arange(y.shape[1]), y),
    )

    def score(x: Array, y: Array) -> Array:
        return model.log_prob(xp.hstack([x, y[:, :-1]])) - of_x - y[:, -1]

    return _pairs(score, x, xp.column_stack([y, of_y]))
