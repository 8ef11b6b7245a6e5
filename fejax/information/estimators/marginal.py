"""The entropy of each column by itself, with no model.

``−log p`` comes from the gaps between sorted values (Vasicek 1976), or from counts in a column of
labels.
"""

from typing import NamedTuple

import jax
from jax import Array

from fejax.information.estimators import arrays as xp
from fejax.information.estimators import discrete, samples
from fejax.information.estimators.samples import MANY_VALUES, Sample

# Neighbours on each side. More would lower the noise a little, and bias the tails.
_REACH = 3
# A value that is this frequent needs no neighbours. Among rare ones, it is a point mass.
_FREQUENT = 16


class Marginals(NamedTuple):
    """The result of `marginals`.

    Attributes:
        terms: Each entry's ``−log p``.
        log_widths: The width of the cell that it stands for, if it is a rounded measurement.
        is_cell: Whether its value recurs too often for a density.
        doubt: For each column, as in `discrete.Counted`.
    """

    terms: Array
    log_widths: Array
    is_cell: Array
    doubt: Array


def marginals(sample: Sample, weights: Array) -> Marginals:
    """Whole numbers are discrete. So are other values that recur, unless they look rounded."""
    codes, gaps = sample.views.codes, sample.gaps
    counts = samples.tallies(codes, weights)
    by_gap, log_widths, is_cell = _by_gap(codes, gaps, counts)
    by_count, doubt = xp.each(lambda c: discrete.surprisals_by_count(c, weights), codes.T)
    is_few = xp.sum(counts > 0, 0) <= MANY_VALUES / 2
    recurs = xp.sum(counts == 1, 0) < 0.15 * weights.sum()
    is_label = sample.is_whole | (recurs & (doubt < 0.05) & (is_few | samples.is_irregular(gaps)))
    # Large counts seldom recur, but their ties can confirm that their distribution is smooth.
    equal, adjacent = discrete.neighbours(sample, counts)
    is_smooth = (adjacent >= 30) & (abs(adjacent - 2 * equal) < 3.5 * xp.sqrt(adjacent + 4 * equal))
    is_counted = is_label & (recurs | ~is_smooth)
    return Marginals(
        xp.where(is_counted, by_count.T, by_gap),
        xp.where(is_label, 0, log_widths),
        is_cell | is_counted,
        doubt * is_counted,
    )


def surprisals_by_gap(data: Array, weights: Array) -> tuple[Array, Array]:
    """Returns ``(−log p, is_cell)`` for each entry of some measurements, as in `Marginals`."""
    codes, gaps, _ = samples.places_of(data)
    terms, _, is_cell = _by_gap(codes, gaps, samples.tallies(codes, weights))
    return terms, is_cell


def _by_gap(codes: Array, gaps: Array, counts: Array) -> tuple[Array, Array, Array]:
    """A frequent value stands for a cell: of width 1 at a point mass, or else of the lesser gap."""

    def around(per_gap: Array) -> Array:
        padded = xp.pad(per_gap, ((_REACH, _REACH - 1), (0, 0)))
        return sum(padded[k : k + len(per_gap)] for k in range(2 * _REACH))  # type: ignore[return-value]

    above = xp.where(gaps > 0, gaps, xp.inf)
    below, following = xp.roll(above, 1, 0), xp.roll(counts, -1, 0)
    is_frequent, width = counts >= _FREQUENT, xp.minimum(below, above)
    nearest = xp.where(below < above, xp.roll(counts, 1, 0), following)
    is_alone = (nearest <= _REACH) & (counts >= 2 * _FREQUENT)
    is_spike = is_alone | (is_frequent & (width == xp.inf))
    log_width = xp.log(xp.where(is_spike, 1, width))
    spread = xp.where(is_spike, 1, counts)
    enclosed = around((spread + xp.roll(spread, -1, 0)) / 2 * (gaps > 0))
    log_share = xp.digamma(xp.where(is_frequent, counts, enclosed)) - xp.digamma(counts.sum(0) + 1)
    terms = xp.where(is_frequent, log_width, xp.log(around(gaps))) - log_share
    return jax.tree.map(
        lambda a: xp.take_along_axis(a, codes, 0), (terms, log_width, counts > _REACH)
    )
