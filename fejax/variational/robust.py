"""The β-divergence (density power) loss: a likelihood on which no outlier pulls much."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import inputs, kernels, labels
from fejax._base.inputs import ArrayLike
from fejax._base.numerics import expm1_over


def density_power_loss(log_prob: ArrayLike, log_integral: ArrayLike, beta: ArrayLike) -> Array:
    """``(1 − p(y)^β)/β + (∫p^(1+β) − 1)/(1 + β)`` for each observation; at ``β = 0``, ``−log p``.

    An observation's pull on the parameters is weighted by ``p(y)^β``. A density has units, so
    standardise continuous observations, or choose the temperature to suit.

    Args:
        log_prob: ``log p(y)`` under the model.
        log_integral: ``log ∫p^(1+β)``; for classes, ``logsumexp((1 + β)·log_probs)``.
        beta: At least 0. Larger is more robust, and less efficient; 0.1 to 0.5 is usual.

    Example:
        >>> print(density_power_loss([-1.0, -1000.0], 0.0, beta=0.5))
        [0.7869 2.    ]
    """
    log_prob, log_integral, beta = labels.alike(
        log_prob=log_prob, log_integral=log_integral, beta=beta
    )
    arrays = inputs.as_array("log_prob", log_prob), inputs.as_array("log_integral", log_integral)
    return _density_power_loss(*arrays, _as_beta(beta))


@kernels.broadcasting
def gaussian_power_loss(y: ArrayLike, mean: ArrayLike, scale: ArrayLike, beta: ArrayLike) -> Array:
    """`density_power_loss` for ``y ~ N(mean, scale²)``, elementwise.

    Example:
        >>> print(gaussian_power_loss([0.0, 3.0, 100.0], 0.0, 1.0, beta=0.5))
        [0.4139 1.544  1.6771]
    """
    y, mean, scale, beta = labels.alike(y=y, mean=mean, scale=scale, beta=beta)
    residual = inputs.as_array("y", y) - inputs.as_array("mean", mean)
    scale = inputs.as_array("scale", scale)
    inputs.require("scale", scale, lambda s: s > 0, "is not allowed. Pass one above 0.")
    return _gaussian_power_loss(residual, scale, _as_beta(beta))


def _as_beta(beta: ArrayLike) -> Array:
    beta = inputs.as_array("beta", beta)
    advice = "is not allowed. Pass a finite number that is at least 0."
    inputs.require("beta", beta, lambda b: (b >= 0) & (b < np.inf), advice)
    return beta


@kernels.jit
def _density_power_loss(log_prob: Array, log_integral: Array, beta: Array) -> Array:
    dtype = inputs.float_dtype(log_prob, log_integral)
    log_prob, beta = jnp.asarray(log_prob, dtype), jnp.asarray(beta, dtype)
    # Past this, p^β is 0 to any precision, and the series below would only risk overflow.
    is_remote = (beta * log_prob < -100) | (log_prob == -jnp.inf)
    log_prob = jnp.where(is_remote, 0, log_prob)
    ceiling = 1 / jnp.where(is_remote, beta, 1)
    misfit = jnp.where(is_remote, ceiling, -log_prob * expm1_over(beta * log_prob))
    return (misfit + jnp.expm1(log_integral) / (1 + beta)) * inputs.nan_unless(beta >= 0, dtype)


@kernels.jit
def _gaussian_power_loss(residual: Array, scale: Array, beta: Array) -> Array:
    log_peak = -jnp.log(scale) - math.log(2 * math.pi) / 2
    log_integral = beta * log_peak - jnp.log1p(beta) / 2
    return _density_power_loss(log_peak - (residual / scale) ** 2 / 2, log_integral, beta)
