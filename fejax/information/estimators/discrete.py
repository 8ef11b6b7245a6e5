"""Labels, identifiers and counts, whose codes may mean nothing.

Counting follows Chao, Wang and Jost (2013), who infer what the sample has missed from how many
values it holds once and twice. Against a measurement, labels are compared by the gaps between their
own rows' ranks (as in Ross 2014), or put in an order that smooth models can use.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import scipy.special
from jax import Array

from fejax.information.estimators import arrays as xp
from fejax.information.estimators import linear, samples
from fejax.information.estimators.samples import Sample, Views

# With more labels than this for each row, a label's effect cannot be told from its rows' noise.
MOST_LABELS = 0.2
_TABLE_SIZE = 64
_MOST_TABLED = 16
_RATES = np.geomspace(1e-9, 100, 256)


class Counted(NamedTuple):
    """The result of `surprisals_by_count`.

    Attributes:
        terms: Each row's ``−log p``.
        doubt: How far their mean may be off, in nats, because of values that were never seen.
    """

    terms: Array
    doubt: Array


def surprisals_by_count(codes: Array, weights: Array) -> Counted:
    """``−log p`` of each row's label. ``weights`` is 1, or 0 for a copy of another row."""
    counts, total = samples.tallies(codes[:, None], weights)[:, 0], weights.sum()
    own = xp.maximum(counts[codes], 1)
    unseen = for_unseen(own - 1, weights)
    return Counted(xp.digamma(total) - xp.digamma(own) + unseen.terms, unseen.doubt)


def for_unseen(matches: Array, weights: Array) -> Counted:
    """What ``−digamma(matches + 1)`` lacks of ``−log`` of each row's expected number of matches."""
    none, one, two = (xp.matmul(weights, (matches == k).astype(weights.dtype)) for k in range(3))
    # Two estimates of that number for rare values, which agree if those are all equally likely.
    rates = xp.stack([(one + 2) / (none + 1), 2 * (two + 3) / (one + 2)])
    table = xp.asarray([np.log(_RATES), np.exp(_RATES) * scipy.special.exp1(_RATES)], weights.dtype)
    missed, other = xp.interp(xp.log(rates), *table)
    noise = xp.minimum(missed, 1) / xp.sqrt(one / 2 + 1)
    return Counted((matches == 0) * missed, none / weights.sum() * xp.hypot(missed - other, noise))


def neighbours(sample: Sample, counts: Array) -> tuple[Array, Array]:
    """How many pairs of rows are equal in each column, and how many differ by 1.

    In a count with a smooth distribution the second is twice the first. Not so in a label's code.
    """
    adjacent = counts * xp.roll(counts, -1, 0) * (sample.gaps == 1)
    return xp.sum(counts * (counts - 1), 0) / 2, adjacent.sum(0)


def is_identifier(sample: Sample, weights: Array) -> Array:
    """Whether each column numbers or hashes labels, most of which occur once."""
    counts = samples.tallies(sample.views.codes, weights)
    num_values = xp.sum(counts > 0, 0)
    is_consecutive = xp.sum(sample.gaps == 1, 0) > 0.9 * (num_values - 1)
    # Hashes fill their range evenly, by Kolmogorov's test. Counts and measurements seldom do.
    is_gap, num_gaps = sample.gaps > 0, xp.sum(sample.gaps > 0, 0)
    drift = xp.cumsum(sample.gaps / sample.gaps.sum(0) * num_gaps - is_gap, 0)
    is_arbitrary = is_consecutive | (abs(drift).max(0) < 2.5 * xp.sqrt(num_gaps))
    return sample.is_whole & is_arbitrary & (xp.sum(counts == 1, 0) > 0.5 * weights.sum())


def repeats(codes: Array, weights: Array) -> Array:
    """Whether each column varies, and a fair share of its rows have a value that recurs."""
    counts = samples.tallies(codes, weights, len(codes))
    return (xp.sum(counts == 1, 0) < 0.8 * weights.sum()) & (xp.sum(counts > 0, 0) > 1)


def ratios_by_rank(labels: Array, values: Array, weights: Array) -> tuple[Array, Array]:
    """Each row's ``log p(value | label)/p(value)``, and the number of labels for each row.

    The mean is unbiased under independence, however rare the labels are. The rows are in a random
    order, which breaks ties.
    """
    index, is_copy = xp.arange(len(labels)), weights == 0
    by_value = xp.argsort(xp.where(is_copy, len(labels), values))
    ordered = xp.where(is_copy, len(labels), labels)[by_value]
    ranks = xp.argsort(ordered)
    ordered = ordered[ranks]
    has_lower, has_upper = (ordered == xp.roll(ordered, s) for s in (1, -1))
    has_lower, has_upper = has_lower & (index > 0), has_upper & (index < len(index) - 1)
    span, enclosed = ranks[index + has_upper] - ranks[index - has_lower], 1 * has_lower + has_upper
    counts, total = samples.tallies(labels[:, None], weights)[:, 0], weights.sum()
    sizes = counts[ordered % len(labels)]
    within = xp.digamma(enclosed.astype(weights.dtype)) - xp.digamma(sizes + 1)
    terms = within - xp.digamma(span.astype(weights.dtype)) + xp.digamma(total + 1)
    is_known = (enclosed > 0) & (ordered < len(labels))
    terms = xp.where(is_known, terms, xp.sum(terms, where=is_known) / (is_known.sum() + 1))
    return xp.put(xp.zeros_like(terms), by_value[ranks], terms), xp.sum(counts > 0) / total


def is_tabled(codes: Array) -> Array:
    """Whether each column varies, and has few enough values for `paired_tables`."""
    return (codes.max(0) > 0) & (codes.max(0) < _TABLE_SIZE)


def paired_tables(x: Array, y: Array, weights: Array) -> Callable[[Array, Array], Array]:
    """A log ratio for several relations at once: a sum over disjoint pairs of columns of codes.

    The most dependent pair is taken first. It is fitted to the first rows, which have ``weights``.
    """
    x, y = (side * is_tabled(side) for side in (x, y))
    is_x, is_y, size = is_tabled(x), is_tabled(y), _TABLE_SIZE

    def counted(i: Array, j: Array) -> tuple[Array, Array]:
        cells = (x[:, i] * size + y[:, j])[: len(weights)]
        counts = xp.segment_sum(weights, cells, size**2).reshape(size, size)
        return counts, counts.sum(1, keepdims=True) * counts.sum(0) / weights.sum()

    def merit(pair: Array) -> Array:
        """Akaike's: the gain in log likelihood, less the number of parameters."""
        counts, expected = counted(*pair)
        rows, columns = (xp.sum(counts.sum(axis) > 0) - 1 for axis in (1, 0))
        return xp.xlogy(counts, counts / xp.positive_or_one(expected)).sum() - rows * columns

    def take(merits: Array, _: Array) -> tuple[Array, tuple[Array, Array, Array]]:
        i, j = xp.unravel_index(xp.argmax(merits), merits.shape)
        counts, expected = counted(i, j)
        table = xp.log((counts + 0.5) / (expected + 0.5)) * (merits[i, j] > 0)
        return xp.put(xp.put(merits, i, 0), (slice(None), j), 0), (i, j, table)

    # Wide tables are cut, since every pair of their columns is counted.
    first_x, first_y = (xp.argsort(~mask)[:_MOST_TABLED] for mask in (is_x, is_y))
    x, y = x[:, first_x], y[:, first_y]
    pairs = xp.indices((len(first_x), len(first_y))).reshape(2, -1).T
    merits = xp.each(merit, pairs).reshape(len(first_x), -1)
    i, j, tables = xp.scan(take, merits, xp.arange(min(merits.shape)))[1]

    def log_ratio(x: Array, y: Array) -> Array:
        x, y = (xp.minimum(a, size - 1) for a in (x[:, first_x[i]], y[:, first_y[j]]))
        return tables[xp.arange(len(tables)), x, y].sum(1)

    return log_ratio


class Recoded(NamedTuple):
    """The result of `recoded`.

    Attributes:
        views: The rows, with new values in some columns.
        num_labels: How many labels each column has if it is one of those; otherwise 0.
        is_supported: Whether those labels have enough rows.
    """

    views: Views
    num_labels: Array
    is_supported: Array


def recoded(views: Views, targets: Array, weights: Array, length: int) -> Recoded:
    """Replace labels by their effects on ``targets``, where the codes' own order hides those.

    The effects are fitted together, by backfitting, to the first rows, which have ``targets`` and
    ``weights``. Every code is below ``length``.
    """
    num_fitted, num_columns = len(targets), views.codes.shape[1]
    counts = samples.tallies(views.codes[:num_fitted], weights, length)
    num_labels, total = xp.sum(counts > 0, 0), weights.sum()
    is_eligible = (num_labels > 2) & (xp.sum(counts == 1, 0) < 0.8 * total)

    def backfitted() -> tuple[Views, Array]:
        x, y = (a - a.mean(0) for a in (views.normal[:num_fitted], targets))
        white = linear.whitening(x)
        slopes = xp.matmul(white, xp.matmul(xp.matmul(x, white).T, y)) / num_fitted

        def refit(j: Array, state: tuple) -> tuple:
            residuals, effects, directions, is_label = state
            own = residuals + effects[j, :num_fitted, None] * directions[j]
            effect, direction, is_rough = _effects(views.codes[:, j], own, weights, counts[:, j])
            is_rough |= is_label[j]
            effects = xp.put(effects, j, xp.where(is_rough, effect, effects[j]))
            directions = xp.put(directions, j, xp.where(is_rough, direction, directions[j]))
            residuals = own - effects[j, :num_fitted, None] * directions[j]
            return residuals, effects, directions, xp.put(is_label, j, is_rough)

        def step(state: tuple, j: Array) -> tuple[tuple, None]:
            return xp.cond(is_eligible[j], lambda: refit(j, state), lambda: state), None

        start = y - xp.matmul(x, slopes), views.normal.T, slopes, xp.zeros(num_columns, bool)
        sweeps = xp.tile(xp.arange(num_columns), 1 if num_columns == 1 else 3)
        (_, effects, _, is_label), _ = xp.scan(step, start, sweeps)

        def replaced() -> Views:
            plain = (effects.T - effects.mean(1)) / xp.positive_or_one(effects.std(1))
            new = Views(plain, samples.normal_scores(plain), views.codes)
            return jax.tree.map(lambda new, old: xp.where(is_label, new, old), new, views)

        return xp.cond(is_label.any(), replaced, lambda: views), is_label

    unchanged = views, xp.zeros(num_columns, bool)
    new, is_label = xp.cond(is_eligible.any(), backfitted, lambda: unchanged)
    num_labels = num_labels * is_label
    return Recoded(new, num_labels, num_labels.sum() <= MOST_LABELS * total)


def recoded_pair(x: Views, y: Views, weights: Array, length: int) -> tuple[Recoded, Recoded]:
    """Each variable `recoded` for the other. The first rows have ``weights``."""
    of_x = recoded(x, y.normal[: len(weights)], weights, length)
    return of_x, recoded(y, of_x.views.normal[: len(weights)], weights, length)


def _effects(codes: Array, targets: Array, weights: Array, counts: Array) -> tuple[Array, ...]:
    """Each row's label's mean along the direction in which labels differ most, and that direction.

    Then whether the means of consecutive codes are too unlike for a smooth function of the code.
    """
    total, fitted = weights.sum(), codes[: len(targets)]
    targets = targets - xp.matmul(weights, targets) / total
    sums = xp.segment_sum(targets * weights[:, None], fitted, len(counts))
    means = sums / xp.positive_or_one(counts)[:, None]
    between, direction = xp.matmul(means.T, sums), xp.ones_like(targets[0])
    if targets.shape[1] > 1:
        scale = xp.positive_or_one(xp.matmul(weights, targets**2))

        def power_step(direction: Array) -> Array:
            direction = xp.matmul(between, direction) / scale
            return direction / xp.positive_or_one(xp.linalg.norm(direction))

        first = xp.arange(len(scale)) == xp.argmax(xp.diagonal(between) / scale)
        direction = xp.iterated(power_step, first.astype(scale.dtype), 4)
    means, num_labels = xp.matmul(means, direction), xp.sum(counts > 0)
    residuals = xp.matmul(targets, direction) - means[fitted]
    noise = xp.matmul(weights, residuals**2) / xp.maximum(total - num_labels, 1)
    signal = xp.maximum(xp.matmul(counts, means**2) - (num_labels - 1) * noise, 0) / total
    # Each code that the fitted rows hold, against the one before it.
    index = xp.arange(len(counts))
    before = xp.put(xp.roll(xp.cummax(xp.where(counts > 0, index, -1)), 1), 0, -1)
    pooled = counts * counts[before] / xp.positive_or_one(counts + counts[before]) * (before >= 0)
    excess = xp.matmul(pooled, (means - means[before]) ** 2) - (num_labels - 1) * noise
    # A smooth function's steps are small beside its range. Those of shuffled means are not.
    is_rough = (excess > noise * (10 + 4 * xp.sqrt(3 * num_labels * len(direction)))) & (
        excess > 0.7 * signal * pooled.sum()
    )
    shrunk = means * counts * signal / xp.positive_or_one(counts * signal + noise)
    return shrunk[codes], direction, is_rough
