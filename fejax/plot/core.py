"""Views of a temperature sweep."""

import numpy as np
from matplotlib.axes import Axes

from fejax._base.inputs import ArrayLike
from fejax.core.thermodynamics import Thermodynamics
from fejax.plot._axes import axes_or_new, with_legend


def thermodynamics(
    temperature: ArrayLike, sweep: Thermodynamics, *, ax: Axes | None = None
) -> Axes:
    """The entropy and heat capacity of `fejax.thermodynamics` against a vector of temperatures.

    They run along the sweep's last axis of that length. Its other axes give further curves. A
    sampled curve has a band of two standard errors.
    """
    ax, count = axes_or_new(ax), len(temperature)
    if count not in sweep.sweep_shape:
        raise ValueError(
            f"sweep has shape {sweep.sweep_shape}, but there are {count} temperatures."
        )
    axis = -1 - sweep.sweep_shape[::-1].index(count)

    def curves(field: str) -> np.ndarray:
        return np.moveaxis(np.asarray(getattr(sweep, field)), axis, -1).reshape(-1, count)

    for colour, field in (("C0", "entropy"), ("C1", "heat_capacity")):
        ax.semilogx(temperature, curves(field).T, color=colour, label=field.replace("_", " "))
        if hasattr(sweep, f"{field}_error"):
            for curve, band in zip(curves(field), 2 * curves(f"{field}_error"), strict=True):
                ax.fill_between(temperature, curve - band, curve + band, color=colour, alpha=0.3)
    ax.set(xlabel="temperature", ylabel="nats")
    return with_legend(ax)
