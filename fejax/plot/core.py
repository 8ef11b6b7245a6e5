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

    They run along the sweep's last axis of that length. Its other axes give further curves.
    """
    ax, count = axes_or_new(ax), len(temperature)
    if count not in sweep.sweep_shape:
        raise ValueError(
            f"sweep has shape {sweep.sweep_shape}, but there are {count} temperatures."
        )
    axis = -1 - sweep.sweep_shape[::-1].index(count)
    for i, name in enumerate(("entropy", "heat capacity")):
        curves = np.moveaxis(np.asarray(getattr(sweep, name.replace(" ", "_"))), axis, 0)
        ax.semilogx(temperature, curves.reshape(count, -1), color=f"C{i}", label=name)
    ax.set(xlabel="temperature", ylabel="nats")
    return with_legend(ax)
