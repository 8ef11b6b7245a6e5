"""Every plot draws on the axes that it is given, or on new ones, and returns them."""

import matplotlib.pyplot as plt
from matplotlib.axes import Axes


def axes_or_new(ax: Axes | None, size: tuple[float, float] = (6.0, 3.8)) -> Axes:
    """``ax``, or the axes of a new figure."""
    return plt.subplots(figsize=size, layout="constrained")[1] if ax is None else ax
