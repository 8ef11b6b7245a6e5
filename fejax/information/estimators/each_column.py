"""The mutual information of each column with one target, from a smoothed table of their ranks.

The table's ratio ``r = p(x, y)/(p(x)·p(y))`` starts at 1. Each step multiplies it by the observed
counts over the counts that it expects, both blurred (Jones, Linton and Nielsen 1995), with less
blur each time. Every step is a critic for ``E[log r] − log E[r(x, y′)]``, on held-out rows.
"""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from fejax._base import inputs, labels
from fejax._base.derivatives import undifferentiated
from fejax._base.inputs import ArrayLike
from fejax._base.numerics import is_traced
from fejax._base.records import Record, static
from fejax.information.estimators import arrays as xp
from fejax.information.estimators import candidates, discrete, estimate, folds, mutual, samples
from fejax.information.estimators.candidates import Candidate, candidate
from fejax.information.estimators.estimate import Estimate
from fejax.information.estimators.folds import Split
from fejax.information.estimators.samples import MANY_VALUES, Sample, Views

_BINS = 64
# The blur of each step, in bins.
_BLURS = np.geomspace(20, 0.6, 14)
# Above this many nats the bins may be too wide, and a curve is tried too.
_SHARP = 0.9
_MOST_SHOWN = 60


class ColumnEstimates(Estimate):
    """An `Estimate` with one value for each column, in the columns' order. It prints ranked.

    ``result["age"]`` or ``result[3]`` is one column's `Estimate`.

    Attributes:
        columns: The frame's column names, or the columns' numbers.
    """

    columns: tuple[Any, ...] = static()

    @property
    def ranking(self) -> Array:
        """The columns' places, from the most informative to the least."""
        return (-self.value).argsort(-1)

    def __getitem__(self, index: Any) -> Any:
        if self.value.ndim > 1 and isinstance(index, (int, np.integer)):
            return super().__getitem__(index)
        if isinstance(index, str):
            if index not in self.columns:
                raise KeyError(f"{index!r} is not among the columns {inputs.listed(self.columns)}.")
            index = (*[slice(None)] * (self.value.ndim - 1), self.columns.index(index))
        return Estimate(self.value, self.standard_error, self.is_reliable)[index]

    def __repr__(self) -> str:
        if (
            is_traced(self)
            or not isinstance(self.value, (Array, np.ndarray))
            or self.value.ndim != 1
        ):
            return Record.__repr__(self)
        values, errors, is_reliable = map(np.asarray, jax.tree.leaves(self))
        width = max(len(str(name)) for name in ("column", *self.columns))
        lines = [
            f"{self.columns[j]!s:<{width}}  {values[j]:7.4f}  {errors[j]:14.4f}"
            + ("" if is_reliable[j] else "  unreliable")
            for j in np.argsort(-values, kind="stable")
        ]
        if len(lines) > _MOST_SHOWN:
            lines[_MOST_SHOWN:] = [f"and {len(lines) - _MOST_SHOWN} more"]
        return "\n".join([f"{'column':<{width}}     nats  standard error", *lines])


def estimate_column_information(key: Array, x: ArrayLike, y: ArrayLike) -> ColumnEstimates:
    """Estimate ``I(X_j; Y)`` in nats for each column ``j`` of ``x``.

    Each column is taken alone, so columns that tell something only together all get 0. The result
    prints as a ranked table, and `fejax.plot.column_information` draws it.

    Args:
        key: A PRNG key.
        x: A frame or array of shape ``(rows, columns)``, with measurements, counts or labels.
        y: The same rows of the target. With several columns, each column of ``x`` takes as long
            as `estimate_mutual_information`.
    """
    key, names = inputs.as_key(key), labels.columns_of(x)
    tables = samples.as_paired(x, y, is_wide_allowed=True)
    found = _estimate(key, *undifferentiated("estimate_column_information", tables))
    names = names or tuple(range(tables[0].shape[1]))
    result = ColumnEstimates(found.value, found.standard_error, found.is_reliable, names)
    if is_traced(result):
        return result
    doubtful = [names[j] for j in np.flatnonzero(~np.asarray(result.is_reliable))]
    subject = f" for the columns {inputs.listed(doubtful)}"
    return estimate.announced("estimate_column_information", result, mutual.TOO_STRONG, subject)


@estimate.estimator
def _estimate(seed: Array, x: Sample, y: Sample) -> Estimate:
    whole, num_x = samples.side_by_side(x, y), len(x.is_whole)
    split = folds.split(seed, whole)
    weights = split.is_original.astype(whole.gaps.dtype)
    whole = whole._replace(views=split(whole.views))
    target = jax.tree.map(lambda a: a[:, num_x:], whole.views)
    is_identifier = discrete.is_identifier(whole, weights)
    is_doubtful = is_identifier | is_identifier[num_x:].any() | split.is_ambiguous
    is_doubtful |= split.is_slow & split.is_slow[num_x:].any()
    information = _of_pair if len(y.is_whole) == 1 else mutual.information

    def of_column(given: tuple[Views, Array]) -> Estimate:
        column, is_doubtful = given
        found = information(split, column, target, weights)
        error = xp.hypot(split.standard_error(found.terms), found.error)
        rows = xp.hstack([column.normal, target.normal]), weights
        value = xp.maximum(found.value, 0)
        return estimate.concluded(value, error, found.is_supported & ~is_doubtful, rows)

    columns = jax.tree.map(lambda a: a.T[:num_x, :, None], whole.views)
    return xp.each(of_column, (columns, is_doubtful[:num_x]))


def _of_pair(split: Split, x: Views, y: Views, weights: Array) -> Candidate:
    """`mutual.information` for one column on each side, at a small part of its cost."""

    def fitted() -> Candidate:
        sizes = x.codes.max() + 1, y.codes.max() + 1
        scores, lost, has_rows = folds.cross_fit(
            partial(_of_fold, length=len(weights), sizes=sizes), (x, y, weights)
        )
        terms, shortfall = folds.joined(scores, len(weights))
        lost = lost.mean(0)
        tables = candidate(terms + lost[:, None], shortfall, lost / 2, lost < 0.1)
        curves = candidates.only_if(
            xp.nanmax(terms.mean(1)) > _SHARP,
            lambda: candidates.along_curves(split, x.plain[:, 0], y.plain[:, 0], weights),
            weights,
            2,
        )
        codes = xp.hstack([x.codes, y.codes]).T
        by_rank = candidates.by_rank(split, codes, codes[::-1], weights)
        best = candidates.chosen(split, tables, curves, by_rank)
        return best._replace(is_supported=best.is_supported & has_rows.all())

    return candidates.counted_or(fitted, x.codes, y.codes, weights)


def _of_fold(train: tuple, test: tuple, length: int, sizes: tuple) -> tuple[Array, Array, Array]:
    """Each critic's scores, the nats that its bins lose, and whether labels had enough rows."""
    x, y = jax.tree.map(lambda *parts: xp.vstack(parts), train[:2], test[:2])
    weights, num_fitted = train[2], len(train[2])
    sides = discrete.recoded_pair(x, y, weights, length)
    (a, scale_a), (b, scale_b) = map(_binned, (side.views for side in sides), sizes)
    cells = a * _BINS + b
    counts = xp.segment_sum(weights, cells[:num_fitted], _BINS**2).reshape(_BINS, _BINS)
    log_ratios, lost = _smoothed(counts, scale_a, scale_b)
    scores = xp.take(log_ratios, cells[num_fitted:], 1)
    u, v = (side.views.normal[:, 0] for side in sides)
    is_untied = xp.maximum(*sizes) > 0.97 * length * weights.mean()
    gaussian = xp.narrowed(_gaussian_ratios(u, v, num_fitted, is_untied))
    scores, lost = xp.vstack([0 * gaussian, gaussian, scores]), xp.pad(lost, (2, 0))
    return scores, lost, sides[0].is_supported & sides[1].is_supported


@xp.kernel
def _smoothed(counts: Array, scale_a: Array, scale_b: Array) -> tuple[Array, Array]:
    """Each step's log ratio in each cell, and the nats that its bins lose."""
    total = counts.sum()
    product = counts.sum(1, keepdims=True) * counts.sum(0) / total
    squares = xp.asarray(np.subtract.outer(*[np.arange(_BINS)] * 2) ** 2, counts.dtype)

    def step(ratio: Array, blur: Array) -> tuple[Array, tuple[Array, Array]]:
        # The floor keeps subnormal numbers, which are slow, out of the products.
        left, right = (
            xp.exp(xp.maximum(-squares / (2 * (blur * s) ** 2), -30)) for s in (scale_a, scale_b)
        )
        observed, expected = xp.matmul(xp.matmul(left, xp.stack([counts, product * ratio])), right)
        # Half an imaginary row keeps an empty region possible.
        ratio *= (observed + 0.5) / (expected + 0.5)
        # The table keeps both margins, so the bound's second term is 0.
        for axis in (0, 1):
            margin = xp.sum(product * ratio, axis, keepdims=True)
            ratio *= xp.where(margin > 0, counts.sum(axis, keepdims=True) / margin, 1)
        lost = _lost_to_bins(product * ratio / total, scale_a == 1, scale_b == 1)
        return ratio, (xp.log(ratio).ravel(), lost)

    return xp.scan(step, xp.ones_like(counts), xp.asarray(_BLURS, counts.dtype))[1]


def _binned(column: Views, num_values: Array) -> tuple[Array, Array]:
    """Each row's bin, and a factor on the blur. A few values have a bin each, and no blur."""
    normal, is_few = column.normal[:, 0], num_values <= MANY_VALUES
    # Between equal shares, which would blur the tails, and equal widths, which blur the middle.
    place = 0.5 * xp.ndtr(normal) + 0.5 * (normal / 6 + 0.5)
    bins = xp.clip(place * _BINS, 0, _BINS - 1).astype(column.codes.dtype)
    scale = xp.where(is_few, 1e-3, 1).astype(normal.dtype)
    return xp.where(is_few, column.codes[:, 0], bins), scale


def _lost_to_bins(joint: Array, is_binned_x: Array, is_binned_y: Array) -> Array:
    """By Richardson's extrapolation: bins of twice the width lose four times as much."""

    def information(table: Array) -> Array:
        parts = table, table.sum(0), table.sum(1)
        whole, of_y, of_x = (xp.xlogy(part, part).sum() for part in parts)
        return whole - of_x - of_y

    def coarse(table: Array, is_binned: Array) -> Array:
        return xp.where(is_binned, xp.repeat(table[::2] + table[1::2], 2, 0) / 2, table).T

    return (information(joint) - information(coarse(coarse(joint, is_binned_x), is_binned_y))) / 3


def _gaussian_ratios(u: Array, v: Array, num_fitted: int, is_continuous: Array) -> Array:
    """The log ratio of a Gaussian copula at the later rows. One column must be untied."""
    u, v = ((z - z[:num_fitted].mean()) / xp.positive_or_one(z[:num_fitted].std()) for z in (u, v))
    correlation = xp.clip(xp.mean((u * v)[:num_fitted]), -0.99, 0.99)
    u, v, variance = u[num_fitted:], v[num_fitted:], 1 - correlation**2
    ratios = (v**2 - (v - correlation * u) ** 2 / variance - xp.log(variance)) / 2
    return xp.where(is_continuous, ratios, 0)
