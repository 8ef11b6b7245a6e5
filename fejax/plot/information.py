"""Views of columns' information, of a critic's training, and of curves from Blahut-Arimoto."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes

from fejax._base.inputs import ArrayLike, as_count
from fejax.plot._axes import axes_or_new, coloured, shades, with_legend

if TYPE_CHECKING:
    from fejax.information import Bottleneck, ColumnEstimates, CriticFit, RateDistortion


def column_information(result: "ColumnEstimates", *, top: int = 30, ax: Axes | None = None) -> Axes:
    """The ``top`` columns of `information.estimate_column_information`, ±2 standard errors.

    Unreliable values are hatched. A sweep has a bar for each member, in the order of their means.
    """
    fields = result.value, result.standard_error, result.is_reliable
    values, errors, is_reliable = (np.reshape(a, (-1, len(result.columns))) for a in fields)
    order = np.argsort(-values.mean(0), kind="stable")[: as_count("top", top)]
    ax, height = axes_or_new(ax, (6.0, 1.2 + 0.22 * len(order))), 0.8 / len(values)
    for i, colour in enumerate(shades(len(values)) if len(values) > 1 else ["C0"]):
        places = np.arange(len(order)) - 0.4 + (i + 0.5) * height
        bars = ax.barh(places, values[i, order], height, xerr=2 * errors[i, order], color=colour)
        for bar in np.array(bars.patches)[~is_reliable[i, order]]:
            bar.set(hatch="//", alpha=0.4)
    names = [
        f"{result.columns[j]}{'' if is_reliable[:, j].all() else ' (unreliable)'}" for j in order
    ]
    ax.set_yticks(np.arange(len(order)), names)
    ax.set(xlabel="information about the target (nats)", ylim=(len(order) - 0.5, -0.5))
    ax.set_xlim(left=0, auto=None)
    return ax


def critic_training(
    fit: "CriticFit", *, truth: float | None = None, ax: Axes | None = None
) -> Axes:
    """The bound on each training batch of `information.mine`, and its held-out value."""
    ax = axes_or_new(ax)
    for member, style in coloured(fit, "held out"):
        ax.plot(
            member.history, linewidth=0.6, alpha=0.6, color=style["color"], label="training batch"
        )
        value, error = float(member.value), float(member.standard_error)
        line = ax.axhline(value, color=style["color"] or "C1", label=style["label"])
        ax.axhspan(value - 2 * error, value + 2 * error, color=line.get_color(), alpha=0.2)
    if truth is not None:
        ax.axhline(truth, color="black", linestyle="--", label="truth")
    ax.set(xlabel="step", ylabel="bound (nats)")
    return with_legend(ax)


def information_plane(
    curve: "Bottleneck",
    *,
    limit: float | None = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Relevance against rate for a sweep of `information.bottleneck`. ``limit`` is ``I(X; Y)``."""
    ax = _curve(ax, curve.rate, curve.relevance, label)
    if limit is not None:
        ax.axhline(float(limit), color="black", linestyle="--", label="I(X; Y)")
        ax.legend()
    ax.set(xlabel="rate I(X; Z) (nats)", ylabel="relevance I(Z; Y) (nats)")
    return ax


def rate_distortion(
    curve: "RateDistortion", *, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Rate against distortion for a sweep of `information.rate_distortion`."""
    ax = _curve(ax, curve.distortion, curve.rate, label)
    ax.set(xlabel="distortion", ylabel="rate (nats)")
    return ax


def _curve(ax: Axes | None, x: ArrayLike, y: ArrayLike, label: str | None) -> Axes:
    """One curve along the last axis, for each place in the others."""
    ax = axes_or_new(ax)
    length = np.atleast_1d(x).shape[-1]
    for xs, ys in zip(np.reshape(x, (-1, length)), np.reshape(y, (-1, length)), strict=True):
        ax.plot(np.sort(xs), ys[np.argsort(xs)], marker=".", label=label)
    return with_legend(ax)
