"""Views of maximum-entropy weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from fejax._base import inputs, labels
from fejax._base.inputs import ArrayLike
from fejax.maxent.distribution import Distribution
from fejax.plot._axes import axes_or_new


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
    """
    columns = labels.columns_of(features)
    values = np.asarray(inputs.as_columns("features", features), float)
    values = values - inputs.as_array("targets", labels.in_order("targets", targets, columns))
    before, after = (np.average(values, 0, weights) for weights in (prior, result.probs))
    spread = np.sqrt(np.average((values - before) ** 2, 0, prior))
    spread[spread == 0] = 1
    rows = np.arange(len(spread))
    ax = axes_or_new(ax, (6.0, 1.4 + 0.25 * len(rows)))
    ax.axvline(0, color="0.7", linewidth=1)
    ax.plot(before / spread, rows, "o", fillstyle="none", label="before")
    ax.plot(after / spread, rows, "o", label="after")
    ax.set_yticks(rows, next(list(map(str, x)) for x in (names, columns, rows) if x is not None))
    ax.set(xlabel="(mean − target) / standard deviation", ylim=(len(rows) - 0.5, -0.5))
    ax.legend()
    return ax


def weights(result: Distribution, *, ax: Axes | None = None) -> Axes:
    """A histogram of the weights relative to equal ones, on a log scale."""
    relative = np.asarray(result.probs, float) * result.probs.size
    shown = relative[relative > 1e-6]
    ax = axes_or_new(ax)
    ax.hist(shown, np.geomspace(shown.min() / 1.1, shown.max() * 1.1, 41).tolist())
    title = f"effective sample size {result.ess:,.0f} of {relative.size:,}"
    if hidden := relative.size - shown.size:
        title += f"; {hidden:,} near zero not shown"
    ax.set(xscale="log", xlabel="weight / equal weight", ylabel="states", title=title)
    return ax
