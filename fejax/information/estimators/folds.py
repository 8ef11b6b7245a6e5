"""Cross-fitting on rows that need not be independent.

Each model is fitted to three folds and scores the fourth. A held-out score is honest only if the
training rows tell nothing about the held-out ones, so copies of a row stay together, and a series
is cut into blocks (Burman, Chow and Nolan 1994). Standard errors treat each such group as one draw.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from fejax._base.inputs import PyTree
from fejax.information.estimators import arrays as xp
from fejax.information.estimators import samples
from fejax.information.estimators.samples import MANY_VALUES, Sample

NUM_FOLDS = 4
# Iterative fits see no more rows than this. Every row is still scored.
MOST_FITTED_ROWS = 32_768
# How many of its own training rows a model scores, to show how far it overfits.
_MOST_SEEN_ROWS = 8192
_NUM_BLOCKS = 32
# In a bootstrap sample, a row's value is present twice on average.
_MOST_RESAMPLED = 2.4
# With more equal rows than this, a bootstrap would add under a twentieth of a nat.
_MOST_AMBIGUOUS = 12


class Split(NamedTuple):
    """The rows, ordered so that each quarter is a fold. The other fields follow that order.

    Attributes:
        order: Each row's place in the sample.
        original: The row of which it is a copy, or itself.
        groups: Rows with different numbers here are independent.
        is_slow: Whether each column changes too slowly for its blocks to be independent.
        is_ambiguous: Whether the rows taken for copies could as well be labels that recur.
    """

    order: Array
    original: Array
    groups: Array
    is_slow: Array
    is_ambiguous: Array

    @property
    def is_original(self) -> Array:
        """True for one of each row's copies."""
        return self.original == xp.arange(len(self.original))

    def __call__(self, data: PyTree) -> PyTree:
        return jax.tree.map(lambda a: a[self.order], data)

    def standard_error(self, terms: Array) -> Array:
        """Of the mean along the last axis, which holds the first rows."""
        groups, centred = self.groups[: terms.shape[-1]], terms - terms.mean(-1, keepdims=True)
        totals = xp.segment_sum(xp.moveaxis(centred, -1, 0), groups, len(self.groups))
        count = xp.put(xp.zeros_like(self.groups, terms.dtype), groups, 1).sum()
        return xp.sqrt(xp.sum(totals**2, 0) * count / xp.maximum(count - 1, 1)) / len(groups)


def split(seed: Array, sample: Sample) -> Split:
    """Random folds, which keep copies together, and neighbours too if they are alike."""
    num_rows = len(sample.views.codes)
    index, (original, is_ambiguous) = xp.arange(num_rows), _originals(sample)
    is_series, is_slow = _persistence(sample)
    blocks = (original * (min(_NUM_BLOCKS, num_rows) / num_rows)).astype(original.dtype)
    in_turn = (blocks % NUM_FOLDS).astype(np.uint32) << 30 | original.astype(np.uint32)
    order = xp.argsort(xp.where(is_series, in_turn, _draws(seed, original)))
    # The few rows after the last fold are in none.
    length = num_rows // NUM_FOLDS
    fold = xp.minimum(index // length, NUM_FOLDS)
    # Copies that spill over a fold's end are replaced by copies of the next fold's last row.
    first = _run_starts(original[order])
    is_spilt = (first < fold * length) & (fold < NUM_FOLDS)
    source = xp.where(is_spilt, (fold + 1) * length - 1, index)
    order, first = order[source], first[source]
    # Each fold is shuffled too, since models take neighbouring rows as mismatched pairs.
    shuffle = xp.argsort(fold.astype(np.uint32) << 29 | _draws(~seed, index) >> 3)
    order, back = order[shuffle], xp.put(xp.zeros_like(index), shuffle, index)
    groups = xp.where(is_series, blocks, original)
    return Split(order, back[first[shuffle]], groups[order], is_slow, is_ambiguous)


def _draws(seed: Array, rows: Array) -> Array:
    """Distinct random bits for distinct rows, from a key's words. `jax.random` would compile."""
    bits = rows.astype(np.uint32)
    for word in seed:
        bits = samples.mixed(bits + word)
    return samples.mixed(bits)


def _run_starts(values: Array) -> Array:
    """Where each entry's run of equal values begins."""
    return xp.cummax(xp.arange(len(values)) * (values != xp.roll(values, 1)))


def _originals(sample: Sample) -> tuple[Array, Array]:
    """The first copy of each row, and `Split.is_ambiguous`.

    Equal rows that chance explains, as among a few labels, are no copies.
    """
    codes = sample.views.codes
    (num_rows, num_columns), dtype = codes.shape, sample.gaps.dtype
    index = xp.arange(num_rows)
    hashes = samples.hashed(codes).sum(1, np.uint32)
    order = xp.argsort(hashes)
    start = _run_starts(hashes[order])
    counts, num_distinct = samples.tallies(start[:, None])[start, 0], xp.sum(start == index)
    # A few very frequent rows are point masses, such as zeros.
    is_mass = (counts >= 16) & (counts > xp.sum(counts > 1) // 8)
    ties = samples.tallies(codes, length=len(sample.gaps)).astype(dtype)
    num_values = xp.sum(ties > 0, 0)
    has_many, is_varied = num_values > MANY_VALUES, num_distinct > MANY_VALUES

    # A real measurement does not come up twice. Alone, one that often does is a label.
    is_real = has_many & ~sample.is_whole & samples.is_irregular(sample.gaps)
    is_measured = xp.any(is_real & (num_values > 0.9 * num_distinct))
    is_measured &= (num_columns > 1) | (num_rows < _MOST_RESAMPLED * num_distinct)
    # A bootstrap repeats rows a little, and far more than their columns' own ties explain.
    by_chance = num_rows * xp.prod(xp.sum(ties * (ties - 1), 0) / float(num_rows) ** 2)
    repeats = counts.astype(dtype).mean()
    is_resampled = (repeats < _MOST_RESAMPLED) & (repeats - 1 > 3 * by_chance)
    # Whole numbers that depend on each other do so too, but some rows far more than others.
    has_fractions = xp.any(has_many & ~sample.is_whole)
    is_even = (repeats > 1.6) & (counts.astype(dtype).var() < 2 * (repeats - 1))
    is_resampled &= is_varied & (repeats > 1.2) & (has_fractions | is_even)
    # A join repeats every row equally. So does a balanced design, but more often.
    divisor = counts.min()
    is_joined = is_varied & xp.all(counts % divisor == 0)
    is_joined &= (divisor <= 4) | (counts.max() > divisor)

    is_copied = (is_measured | is_resampled) & ~is_mass
    copies = xp.where(is_copied, counts, xp.where(is_joined, divisor, 1))
    first = xp.put(xp.zeros_like(order), order, order[index - (index - start) % copies])
    is_plain = has_fractions | (is_joined & (divisor > 1))
    is_plain |= has_many.any() & (num_columns > 2) & (repeats - 1 > 100 * by_chance)
    # Where chance repeats rows too, a bootstrap adds one match to each, and so might dependence.
    has_one_more = is_varied & (abs(repeats - 2 - by_chance) < 0.25) & (repeats < _MOST_AMBIGUOUS)
    return first, (is_resampled | has_one_more) & ~is_plain


def _persistence(sample: Sample) -> tuple[Array, Array]:
    """Whether neighbouring rows are alike, and not merely sorted; and `Split.is_slow`."""
    _, normal, codes = sample.views
    num_rows, length = len(normal), max(len(normal) // _NUM_BLOCKS, 1)
    # Magnitudes show volatility that persists.
    z = xp.stack([normal, abs(normal)], 1)
    z = (z - z.mean(0)) * (z.max(0) - z.min(0) > 1e-3)

    def share(products: Array, z: Array) -> Array:
        return products.mean(0) / xp.positive_or_one(xp.mean(z**2, 0))

    blocks = z[: num_rows // length * length].reshape(-1, length, *z.shape[1:])
    between = share(blocks.mean(1) ** 2, z)
    # Independent rows pass either limit about once in 10⁵ samples.
    limit = 4.5 / num_rows**0.5
    is_alike = (abs(share(z[1:] * z[:-1], z)) > limit) | (between > 2.5 / length)

    # Sorting by a measurement explains any likeness. A clock or an index is no measurement.
    counts = samples.tallies(codes, length=len(sample.gaps))
    steps, num_values = xp.diff(codes, axis=0), xp.sum(counts > 0, 0)
    is_monotone = (steps >= 0).all(0) | (steps <= 0).all(0)
    is_sorted = xp.any(is_monotone & ~sample.is_whole & samples.is_irregular(sample.gaps))
    # So does grouping by a label, unless a measurement also persists within the groups.
    is_label = (xp.sum(steps != 0, 0) == num_values - 1) & (2 * num_values <= num_rows)
    is_label &= num_values > 1
    label = xp.argmax(num_values * is_label)
    sums = xp.segment_sum(z[:, 0], codes[:, label], len(counts))
    within = z[:, 0] - (sums / counts[:, label, None].astype(z.dtype))[codes[:, label]]
    persists = share(within[1:] * within[:-1], within) > limit
    is_sorted |= is_label.any() & ~xp.any(persists & ~is_label & (num_values > MANY_VALUES))
    is_alike &= ~is_sorted
    return is_alike.any(), xp.any(is_alike & (between > 1 / 4), 0)


class HeldOut(NamedTuple):
    """The scores of cross-fitted models.

    Attributes:
        scores: One for each row, along the last axis.
        shortfall: Half of what a row gains, on average, when its model has seen it. The noise of
            a fit lowers held-out scores as much as it raises seen ones, so a fit to unlimited rows
            would score about this much more.
    """

    scores: Array
    shortfall: Array


def cross_fit(score: Callable[[PyTree, PyTree], PyTree], data: PyTree) -> PyTree:
    """``score(train, rows)`` for each fold, stacked.

    ``rows`` is the held-out fold, followed by some rows of ``train``, which show the overfitting.
    """

    def turned(a: Array, fold: Array) -> Array:
        length = len(a) // NUM_FOLDS
        return xp.roll(a[: NUM_FOLDS * length], -fold * length, 0)

    def of_fold(fold: Array) -> PyTree:
        rows = jax.tree.map(lambda a: turned(a, fold), data)
        train = jax.tree.map(lambda a: a[len(a) // NUM_FOLDS :], rows)
        return score(train, jax.tree.map(lambda a: a[: _num_scored(len(a))], rows))

    return xp.each(of_fold, xp.arange(NUM_FOLDS))


def _num_scored(num_rows: int) -> int:
    """How many rows each fold's model scores."""
    return num_rows // NUM_FOLDS + min(num_rows // NUM_FOLDS, _MOST_SEEN_ROWS)


def joined(scores: Array, num_rows: int) -> HeldOut:
    """Gather scores from `cross_fit`, shape ``(folds, ..., rows)``, of a sample of this size."""
    unseen, seen = scored_twice(scores, num_rows)
    return HeldOut(
        _end_to_end(scores[..., : num_rows // NUM_FOLDS]), xp.mean(seen - unseen, -1) / 2
    )


def scored_twice(scores: Array, num_rows: int) -> Array:
    """Some rows' scores from `cross_fit`: by a model that has not seen them, then one that has."""
    seen = scores[..., num_rows // NUM_FOLDS :]
    unseen = xp.roll(scores[..., : seen.shape[-1]], -1, 0)
    return _end_to_end(xp.stack([unseen, seen], 1))


def _end_to_end(scores: Array) -> Array:
    return xp.moveaxis(scores, 0, -2).reshape(*scores.shape[1:-1], -1)
