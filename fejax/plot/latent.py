"""Views of mixtures, hidden Markov models and their fits."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Ellipse

from fejax._base import inputs
from fejax._base.inputs import ArrayLike
from fejax._base.labels import in_order
from fejax.latent import HMM, Fit, GaussianComponents, Mixture, Selection
from fejax.latent.mixture import Annealing
from fejax.plot._axes import axes_or_new, coloured, with_legend


def components(
    model: Fit | Mixture | HMM,
    data: ArrayLike,
    *,
    columns: tuple[int, int] = (0, 1),
    mask: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Gaussian components as ellipses of 1 and 2 standard deviations, over the labelled rows.

    For a sweep the rows are grey, and each member has its own colour. Cells that ``mask`` leaves
    out are drawn at their conditional means.
    """
    model = model.params if isinstance(model, Fit) else model
    data = in_order("data", data, model.columns)
    filled = data if mask is None else model.impute(data, mask)
    rows = np.asarray(inputs.as_columns("data", filled))
    if not isinstance(model.components, GaussianComponents) or rows.shape[1] < 2:
        raise ValueError("Ellipses need Gaussian components, and data with at least two columns.")
    ax, pair = axes_or_new(ax), list(columns)
    if model.sweep_shape:
        ax.scatter(rows[:, pair[0]], rows[:, pair[1]], s=8, color="0.7", alpha=0.5)
    else:
        is_mixture = isinstance(model, Mixture)
        found = (model.labels if is_mixture else model.viterbi)(data, mask=mask)  # type: ignore[union-attr]
        labels = getattr(found, "states", found)
        for index in range(model.num_components):
            x, y = rows[np.asarray(labels) == index][:, pair].T
            ax.scatter(x, y, s=8, color=f"C{index}", alpha=0.5)
    for member, style in coloured(model.components):
        means = _means(member)[:, pair]
        covariances = np.asarray(member.covariances, float)[:, pair][:, :, pair]
        for index in np.flatnonzero(np.isfinite(covariances).all((1, 2))).tolist():
            own = style if model.sweep_shape else {"color": f"C{index}"}
            _ellipses(ax, means[index], covariances[index], own)
    names = getattr(data, "columns", [f"column {j}" for j in range(rows.shape[1])])
    ax.set(xlabel=names[columns[0]], ylabel=names[columns[1]])
    return with_legend(ax)


def _ellipses(ax: Axes, mean: np.ndarray, covariance: np.ndarray, style: dict[str, Any]) -> None:
    variances, directions = np.linalg.eigh(covariance)
    angle = np.degrees(np.arctan2(directions[1, 0], directions[0, 0]))
    for sigmas in (1, 2):
        width, height = 2 * sigmas * np.sqrt(np.maximum(variances, 0))
        ax.add_patch(Ellipse(tuple(mean), width, height, angle=angle, fill=False, **style))


def _means(components: Any) -> np.ndarray:
    if isinstance(components, GaussianComponents):
        return np.asarray(components.means, float) + np.asarray(components.remainder, float)
    return np.asarray(components)


def free_energy_trace(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """The free energy at the start of EM and after each step."""
    ax = axes_or_new(ax)
    for member, style in coloured(fit):
        ax.plot(np.asarray(member.history)[: int(member.num_steps) + 1], marker=".", **style)
    ax.set(xlabel="step", ylabel="free energy (nats)")
    return with_legend(ax)


def selection(result: Selection, *, ax: Axes | None = None) -> Axes:
    """BIC and AIC against the number of components, with a ring round the least BIC."""
    ax = axes_or_new(ax)
    for member, style in coloured(result):
        order = np.argsort(member.candidates)
        sizes, bic, aic = (
            np.asarray(a)[order] for a in (member.candidates, member.bic, member.aic)
        )
        (line,) = ax.plot(sizes, bic, "o-", color=style["color"], label="BIC")
        ax.plot(sizes, aic, ".--", color=style["color"], label="AIC")
        best = np.argmin(np.nan_to_num(bic, nan=np.inf))
        ax.scatter(sizes[best], bic[best], 200, facecolors="none", edgecolors=line.get_color())
    ax.set(xlabel="number of components", ylabel="criterion", xticks=result.candidates)
    return with_legend(ax)


def states(
    series: ArrayLike, decoded: ArrayLike, *, time: ArrayLike | None = None, ax: Axes | None = None
) -> Axes:
    """One series, with each step coloured by its decoded state.

    The states of a sweep, with one row for each member, are drawn as strips below the series.
    """
    series, decoded = np.asarray(series, float).squeeze(), np.asarray(decoded)
    if series.ndim != 1 or series.shape != decoded.shape[-1:]:
        raise ValueError(
            f"series has shape {series.shape} and decoded {decoded.shape}. Pass one column of one "
            "sequence, and a state for each of its steps."
        )
    ax, time = axes_or_new(ax), np.arange(len(series)) if time is None else np.asarray(time)
    ax.plot(time, series, color="0.75", linewidth=1, zorder=1)
    strips, span = decoded.reshape(-1, len(series)), np.ptp(series[~np.isnan(series)]) or 1
    levels = np.nanmin(series) - span * np.linspace(0.1, 0.4, len(strips))[:, None]
    x, y, _ = np.broadcast_arrays(time, series if decoded.ndim == 1 else levels, strips)
    for state in np.unique(decoded[decoded >= 0]):
        steps = strips == state
        ax.scatter(x[steps], y[steps], s=12, color=f"C{state}", label=f"state {state}")
    ax.set(xlabel="time")
    return with_legend(ax)


def annealing_path(
    path: Annealing | Fit,
    temperatures: ArrayLike | None = None,
    *,
    column: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Each component's mean in one column, as the temperature falls.

    ``path`` is the result of `mixture.anneal`, or fits stacked by ``vmap`` over ``temperatures``.
    """
    if isinstance(path, Annealing):
        temperatures, path = path.temperatures, path.path
    means, shape = _means(path.params.components), path.params.sweep_shape
    if temperatures is None or not shape or np.ndim(means) != len(shape) + 2:
        raise ValueError(
            "Pass the result of `mixture.anneal`, or stacked fits and their temperatures, of a "
            "family that has a mean in each column."
        )
    ax, temperatures = axes_or_new(ax), np.broadcast_to(temperatures, shape)
    for i, index in enumerate(np.ndindex(shape[:-1])):
        # Components have no fixed order from one fit to the next, and lines would zigzag.
        ax.plot(temperatures[index], np.sort(means[index][..., column], 1), ".", color=f"C{i}")
    if temperatures.min() > 0:
        ax.set_xscale("log")
    ax.xaxis.set_inverted(True)
    ax.set(xlabel="temperature", ylabel=f"means of column {column}")
    return ax
