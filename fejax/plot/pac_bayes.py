"""A view of PAC-Bayes bounds across temperature."""

import numpy as np
from matplotlib.axes import Axes

from fejax import pac_bayes
from fejax.pac_bayes.finite import GibbsPosterior
from fejax.plot._axes import axes_or_new


def risk_bounds(sweep: GibbsPosterior, *, ax: Axes | None = None) -> Axes:
    """Each bound, and the empirical risk, of a `pac_bayes.gibbs_posterior` against temperature.

    Hoeffding's and Catoni's pay for the whole grid, so the lowest point of any one curve holds.
    """
    if np.ndim(sweep.temperature) != 1:
        raise ValueError(
            f"sweep has temperatures of shape {np.shape(sweep.temperature)}. Give "
            "`gibbs_posterior` a vector of them."
        )
    ax = axes_or_new(ax)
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
    for label, values in curves.items():
        ax.semilogx(temperature, values, label=label)
    ax.semilogx(temperature, sweep.risk, "k--", label="empirical risk")
    # The bounds that need a temperature grow without limit at both ends.
    top = min(high, low + 1.25 * (float(curves["McAllester"].max()) - low))
    ax.set(xlabel="temperature", ylabel="risk", ylim=(low, top))
    ax.legend(ncols=2, fontsize="small")
    return ax
