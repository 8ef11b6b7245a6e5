"""Rival values of ``I(X; Y)``, each a mean over rows, and the choice among them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from fejax.information.estimators import arrays as xp
from fejax.information.estimators import discrete, estimate, folds, nonlinear, samples
from fejax.information.estimators.folds import Split

# Counting is preferred to every model while unseen values could shift it by less than this.
_MOST_DOUBT = 0.025
# An error below this many nats, or below a twentieth of the value, is no ground for a flag.
_TOLERANCE = 0.1
# A flexible critic blurs edges and tails alike in every fold, so no spread in the sample shows it.
# On tasks of known information I, ±2 standard errors cover 95% if they count this much times √I.
_MISSED = 0.025


class Candidate(NamedTuple):
    """A value of the information. Several are stacked along a first axis.

    Attributes:
        terms: Each row's share, whose mean is at most the information, but for noise.
        shortfall: How far below the information that mean is expected to be.
        error: The part of the standard error that the terms' spread does not show.
        is_supported: Whether the sample can check this value.
        is_flexible: Whether its critic only ever approaches the true one, as a network does.
    """

    terms: Array
    shortfall: Array
    error: Array
    is_supported: Array
    is_flexible: Array

    @property
    def value(self) -> Array:
        """In nats."""
        return self.terms.mean(-1) + self.shortfall


def candidate(
    terms: Array, shortfall: Any, error: Any, is_supported: Any, is_flexible: Any = False
) -> Candidate:
    """A `Candidate` with full shapes, and with only the rows that some fold holds out."""
    fields = (xp.asarray(a, terms.dtype) for a in (shortfall, error))
    kept = terms.shape[-1] // folds.NUM_FOLDS * folds.NUM_FOLDS
    full = (xp.broadcast_to(a, terms.shape[:-1]) for a in (*fields, is_supported, is_flexible))
    return Candidate(terms[..., :kept], *full)


def tolerance(value: Array | float) -> Array:
    """The largest doubt that a reliable value may have."""
    return xp.maximum(_TOLERANCE, value / 20)


def only_if(
    is_needed: Array, build: Callable[[], Candidate], weights: Array, *shape: int
) -> Candidate:
    """Candidates of this shape, for rows with ``weights``; or ones that are never chosen."""
    absent = xp.full((*shape, len(weights)), xp.nan, weights.dtype)
    return xp.cond(is_needed, build, lambda: candidate(absent, 0, 0, False))


def chosen(split: Split, *groups: Candidate) -> Candidate:
    """The candidate whose held-out mean is highest, less its standard error."""
    rivals = jax.tree.map(lambda *fields: xp.concatenate(fields), *groups)
    errors = xp.hypot(split.standard_error(rivals.terms), rivals.error)
    index = estimate.best(rivals.terms.mean(1) - errors)
    best = jax.tree.map(lambda field: field[index], rivals)
    missed = _MISSED * xp.sqrt(abs(best.value)) * best.is_flexible
    return best._replace(error=xp.sqrt(best.error**2 + best.shortfall**2 + missed**2))


def counted_or(fitted: Callable[[], Candidate], x: Array, y: Array, weights: Array) -> Candidate:
    """``H(X) + H(Y) − H(X, Y)`` from the counts of these codes, if their rows recur enough."""

    def counted() -> Candidate:
        parts = xp.hstack([x, y])
        is_x = xp.arange(parts.shape[1]) < x.shape[1]
        terms, doubts = xp.each(
            lambda kept: discrete.surprisals_by_count(samples.row_codes(parts * kept), weights),
            xp.stack([is_x, ~is_x, is_x | ~is_x]),
        )
        doubt = doubts.max()
        return candidate(terms[0] + terms[1] - terms[2], 0, doubt, doubt < _MOST_DOUBT)

    singles = xp.sum(samples.tallies(xp.hstack([x, y]), weights) == 1, 0)
    counts = only_if(singles.max() < weights.sum() / 2, counted, weights)
    return xp.cond(counts.is_supported, lambda: counts, fitted)


def by_rank(split: Split, labels: Array, values: Array, weights: Array) -> Candidate:
    """One candidate for each row of ``labels``, against that row of ``values``."""

    def of_pair(labels: Array, values: Array) -> Candidate:
        terms, rarity = discrete.ratios_by_rank(labels, values, weights)
        # Gaps blur a sharp dependence, and more so if each label has few rows.
        doubt = rarity * abs(terms.mean() * (1 + terms.mean())) / 2
        # It is no lower bound, so it must win by more than its bias and its own noise.
        margin = doubt + 0.5 / xp.sqrt(weights.sum())
        has_rows = (rarity <= discrete.MOST_LABELS) | (terms.mean() < _TOLERANCE / 2)
        is_supported = has_rows & (doubt < tolerance(terms.mean()))
        return candidate(terms[split.original] - margin, margin, 0, is_supported)

    def if_labelled(pair: tuple[Array, Array]) -> Candidate:
        is_labelled = discrete.repeats(pair[0][:, None], weights)[0]
        return only_if(is_labelled, lambda: of_pair(*pair), weights)

    return xp.each(if_labelled, (labels, values))


def along_curves(split: Split, x: Array, y: Array, weights: Array) -> Candidate:
    """Each of two columns as a smooth function of the other, plus noise."""
    pairs = xp.stack([x, y]), xp.stack([y, x])
    terms = xp.each(lambda pair: nonlinear.curve_terms(pair[0], pair[1], weights), pairs)
    terms = terms[:, split.original]
    # Far inside the gaps between rows, noise cannot be told from a curve's misfit.
    is_supported = terms.mean(1) <= math.log(len(x)) + 1
    return candidate(terms, nonlinear.curve_shortfall(len(x)), 0, is_supported)
