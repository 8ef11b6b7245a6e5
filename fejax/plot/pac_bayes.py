"""A view of PAC-Bayes bounds across temperature."""

import numpy as np
from matplotlib.axes import Axes

from fejax import pac_bayes
from fejax.pac_bayes.finite import GibbsPosterior
from fejax.plot._axes import axes_or_new, with_legend


def risk_bounds(sweep: GibbsPosterior, *, ax: Axes | None = None) -> Axes:
    """Each bound, and the empirical risk, of a `pac_bayes.gibbs_posterior` against temperature.

    Hoeffding's and Catoni's pay for the whole grid, so the lowest point of any one curve holds.
    The temperatures run along the sweep's last axis, and its other axes give further curves.
    """
    if not sweep.sweep_shape:
        raise ValueError("sweep has one temperature. Give `gibbs_posterior` a vector of them.")
    ax = axes_or_new(ax)
    tops = [_draw(ax, sweep[index]) for index in np.ndindex(sweep.sweep_shape[:-1])]
    ax.set(xlabel="temperature", ylabel="risk", ylim=(sweep.loss_range[0], np.nanmax(tops)))
    return with_legend(ax, ncols=2, fontsize="small")


def _draw(ax: Axes, sweep: GibbsPosterior) -> float:
    """Returns how far up the curves are worth showing."""
    parts, temperature = (sweep.risk, sweep.kl, sweep.n, sweep.delta), sweep.temperature
    low, high = span = sweep.loss_range
    curves = {
        "Hoeffding": pac_bayes.hoeffding_bound(*parts, temperature, loss_range=span),
        "Catoni": pac_bayes.catoni_bound(*parts, temperature, loss_range=span),
        "λ": pac_bayes.lambda_bound(*parts, temperature, loss_range=span),
        "McAllester": pac_bayes.mcallester_bound(*parts, loss_range=span),
        "quadratic": pac_bayes.quadratic_bound(*parts, loss_range=span),
        "kl": pac_bayes.kl_bound(*parts, loss_range=span),
    }
    for i, (label, values) in enumerate(curves.items()):
        ax.semilogx(temperature, values, color=f"C{i}", label=label)
    ax.semilogx(temperature, sweep.risk, "k--", label="empirical risk")
    # The bounds that need a temperature grow without limit at both ends.
    return min(high, low + 1.25 * (float(curves["McAllester"].max()) - low))
