"""Views of a critic's training, and of curves from Blahut-Arimoto."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes

from fejax._base.inputs import ArrayLike
from fejax.plot._axes import axes_or_new, coloured, with_legend

if TYPE_CHECKING:
    from fejax.information import Bottleneck, CriticFit, RateDistortion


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
