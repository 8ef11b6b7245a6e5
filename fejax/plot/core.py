"""Views of a temperature sweep."""

from matplotlib.axes import Axes

from fejax._base.inputs import ArrayLike
from fejax.core.thermodynamics import Thermodynamics
from fejax.plot._axes import axes_or_new


def thermodynamics(
    temperature: ArrayLike, sweep: Thermodynamics, *, ax: Axes | None = None
) -> Axes:
    """The entropy and heat capacity of `fejax.thermodynamics` against a vector of temperatures."""
    ax = axes_or_new(ax)
    ax.semilogx(temperature, sweep.entropy, label="entropy")
    ax.semilogx(temperature, sweep.heat_capacity, label="heat capacity")
    ax.set(xlabel="temperature", ylabel="nats")
    ax.legend()
    return ax
