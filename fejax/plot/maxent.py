"""Views of maximum-entropy weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from fejax._base import inputs, labels
from fejax._base.inputs import ArrayLike
from fejax.maxent.matching import Distribution
from fejax.plot._axes import axes_or_new, coloured, with_legend


def balance(
    features: Any,
    targets: ArrayLike,
    result: Distribution,
    prior: ArrayLike | None = None,
    *,
    names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each feature's distance from its target before and after weighting, in standard deviations.

    The features need not be those that were fitted. Names default to a data frame's columns.
    For a sweep, the targets and the prior may have one row for each member.
    """
    columns = labels.columns_of(features)
    features, prior = labels.same_rows(features=features, prior=prior)
    values = np.asarray(inputs.as_columns("features", features), float)
    targets = np.asarray(inputs.as_array("targets", labels.in_order("targets", targets, columns)))
    prior = np.ones(len(values)) if prior is None else np.asarray(prior, float)
    prior, centre = prior / prior.sum(-1, keepdims=True), values.mean(0)
    values, targets = values - centre, targets - centre
    spread = np.sqrt(np.maximum(prior @ values**2 - (prior @ values) ** 2, 0))
    spread[spread == 0] = 1
    before, after = (
        ((weights @ values - targets) / spread).reshape(-1, values.shape[1])
        for weights in (prior, np.asarray(result.probs, float))
    )
    rows = np.arange(values.shape[1])
    ax = axes_or_new(ax, (6.0, 1.4 + 0.25 * len(rows)))
    ax.axvline(0, color="0.7", linewidth=1)
    ax.plot(before.T, rows, "C0o", fillstyle="none", label="before")
    for distances, (_, style) in zip(after, coloured(result, "after"), strict=True):
        ax.plot(distances, rows, "o", **style if result.sweep_shape else style | {"color": "C1"})
    ax.set_yticks(rows, next(list(map(str, x)) for x in (names, columns, rows) if x is not None))
    ax.set(xlabel="(mean − target) / standard deviation", ylim=(len(rows) - 0.5, -0.5))
    return with_legend(ax)


def weights(result: Distribution, *, ax: Axes | None = None) -> Axes:
    """A histogram of the weights relative to equal ones, on a log scale."""
    count = result.probs.shape[-1]
    relative = np.asarray(result.probs, float).reshape(-1, count) * count
    ax, shown = axes_or_new(ax), relative[relative > 1e-6]
    bins = np.geomspace(shown.min() / 1.1, shown.max() * 1.1, 41).tolist()
    for row, (_, style) in zip(relative, coloured(result), strict=True):
        ax.hist(row[row > 1e-6], bins, histtype="step" if result.sweep_shape else "bar", **style)
    sizes = dict.fromkeys(f"{end(np.asarray(result.ess)):,.0f}" for end in (np.nanmin, np.nanmax))
    title = f"effective sample size {' to '.join(sizes)} of {count:,}"
    if hidden := np.sum(relative <= 1e-6):
        title += f"; {hidden:,} near zero not shown"
    ax.set(xscale="log", xlabel="weight / equal weight", ylabel="states", title=title)
    return with_legend(ax)
