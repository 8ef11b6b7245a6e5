"""Every plot draws on the axes that it is given, or on new ones, and returns them.

Given a sweep, it draws every member.
"""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from fejax._base.results import Result, members

_MOST_LABELS = 10


def axes_or_new(ax: Axes | None, size: tuple[float, float] = (6.0, 3.8)) -> Axes:
    """``ax``, or the axes of a new figure."""
    return plt.subplots(figsize=size, layout="constrained")[1] if ax is None else ax


def coloured(result: Result, name: str | None = None) -> list[tuple[Any, dict[str, Any]]]:
    """Each member of a sweep with its colour and label; a single result keeps the defaults."""
    found = members(result)
    colours = shades(len(found)) if result.sweep_shape else [None]
    texts = [" ".join(filter(None, (name, text))) or None for text, _ in found]
    return [
        (member, {"color": colour, "label": text if len(found) <= _MOST_LABELS else None})
        for (_, member), colour, text in zip(found, colours, texts, strict=True)
    ]


def shades(count: int) -> list[Any]:
    """Colours in order, from dark to light."""
    return list(map(tuple, plt.get_cmap("viridis")(np.linspace(0, 0.85, count))))


def with_legend(ax: Axes, **options: Any) -> Axes:
    """The axes, with one entry for each label that it has."""
    entries = dict(zip(*ax.get_legend_handles_labels()[::-1], strict=True))
    if entries:
        ax.legend(entries.values(), entries, **options)
    return ax
