"""What the bounds and the fits check alike, and how sums are rounded up before they are bounded."""

from collections.abc import Callable
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import inputs, labels
from fejax._base.derivatives import with_derivatives_of
from fejax._base.inputs import ArrayLike, Numbers
from fejax.core.divergences import kl_divergence
from fejax.core.gaussian import DiagonalGaussian
from fejax.pac_bayes import elementary

Bound: TypeAlias = Callable[..., Array]
"""``bound(risk, kl, n, delta)``, for a loss from 0 to 1."""

Range: TypeAlias = tuple[float, float]

# Roundings, in units of eps, allowed for a long sum. A blocked sum of 10⁷ terms loses about 1.
_SUM_MARGIN = 256


def as_delta(delta: ArrayLike) -> Numbers:
    """The probability with which a bound may fail."""
    delta = inputs.as_array("delta", delta)
    advice = "is not allowed. Pass the probability of failure, between 0 and 1, such as 0.05."
    inputs.require("delta", delta, lambda d: (d > 0) & (d < 1), advice)
    return delta


def as_one_delta(delta: ArrayLike) -> Numbers:
    """`as_delta`, for a fit."""
    delta = as_delta(delta)
    if np.ndim(delta):
        raise ValueError(f"delta has shape {np.shape(delta)}. Pass one number, or use `vmap`.")
    return delta


def as_range(loss_range: ArrayLike) -> Range:
    """The least and the greatest loss. They are fixed before the data, so never traced."""
    ends = inputs.as_array("loss_range", loss_range)
    if np.shape(ends) != (2,) or not -np.inf < ends[0] < ends[1] < np.inf:
        raise ValueError(
            f"loss_range = {loss_range} is not allowed. Pass finite `(low, high)` with low < high."
        )
    return float(ends[0]), float(ends[1])


def as_loss(name: str, loss: ArrayLike, loss_range: Range) -> Numbers:
    """Losses, or their mean, inside the stated range."""
    low, high = loss_range
    loss = inputs.as_array(name, loss)
    advice = (
        f"lies outside loss_range = ({low}, {high}), so no bound holds. Pass the range that the "
        "loss can take on any example, or clip the loss."
    )
    inputs.require(name, loss, lambda value: (value >= low) & (value <= high), advice)
    return loss


def require_table(name: str, table: Numbers, columns: str) -> None:
    """Refuse a vector too: it may hold means, which have lost the number of examples."""
    if np.ndim(table) != 2 or 0 in np.shape(table):
        raise ValueError(
            f"{name} has shape {np.shape(table)}. Pass (examples, {columns}), with at least one "
            "of each."
        )


def as_prior(prior: ArrayLike | None, size: int, columns: labels.Labels) -> Numbers:
    """Weights of a finite class. A bound needs a prior, so None is the uniform one."""
    prior = labels.in_order("prior", prior, columns)
    prior = inputs.as_weights("prior", np.ones(size, np.float32) if prior is None else prior)
    if np.shape(prior) != (size,):
        raise ValueError(
            f"prior has shape {np.shape(prior)}, but the table has {size} columns. Pass one "
            "weight for each column; rows are examples."
        )
    return prior


def rounded_up(total: Array, cancelled: ArrayLike = 0.0) -> Array:
    """A sum, raised by what rounding may have taken from it and from terms that ``cancelled``."""
    return total + _SUM_MARGIN * jnp.finfo(total.dtype).eps * (total + cancelled)


def safe_risk(risk: Array) -> Array:
    """A mean of losses from 0 to 1 that is not below the exact one."""
    return jnp.minimum(rounded_up(risk), 1)


def safe_kl(posterior: Array, prior: Array) -> Array:
    """``KL(posterior‖prior)``, not below the exact value."""
    log_ratio = elementary.log_ratio(*jnp.broadcast_arrays(posterior, prior))
    kl = jnp.sum(jnp.where(posterior == 0, 0, posterior * log_ratio), -1)
    return rounded_up(with_derivatives_of(kl_divergence, jnp.maximum(kl, 0), posterior, prior), 1.0)


def safe_gaussian_kl(posterior: DiagonalGaussian, prior: DiagonalGaussian) -> Array:
    """`safe_kl` for Gaussians over the same weights."""
    own, other = posterior.flat_stddev(), prior.flat_stddev()
    shift = (posterior.flat_mean()[0] - prior.flat_mean()[0]) / other
    excess = (own - other) / other
    terms = (shift**2 + excess**2) / 2 + (excess - elementary.log_ratio(own, other))
    kl = jnp.maximum(terms.sum(), 0)
    # Each weight's term is a difference of two that are about as large as its square root.
    return rounded_up(kl, jnp.sqrt(kl * own.size))
