"""Views of a critic's training, and of curves from Blahut-Arimoto."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes

from fejax._base.inputs import ArrayLike
from fejax.plot._axes import axes_or_new

if TYPE_CHECKING:
    from fejax.information import Bottleneck, CriticFit, RateDistortion


def critic_training(
    fit: "CriticFit", *, truth: float | None = None, ax: Axes | None = None
) -> Axes:
    """The bound on each training batch of `information.mine`, and its held-out value."""
    ax = axes_or_new(ax)
    ax.plot(fit.history, linewidth=0.6, alpha=0.6, label="training batch")
    ax.axhline(float(fit.value), color="C1", label="held out")
    ax.axhspan(
        *float(fit.value) + float(fit.standard_error) * np.array([-2, 2]), color="C1", alpha=0.2
    )
    if truth is not None:
        ax.axhline(truth, color="black", linestyle="--", label="truth")
    ax.set(xlabel="step", ylabel="bound (nats)")
    ax.legend()
    return ax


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
    ax, order = axes_or_new(ax), np.argsort(np.ravel(x))
    ax.plot(np.ravel(x)[order], np.ravel(y)[order], marker=".", label=label)
    if label is not None:
        ax.legend()
    return ax
