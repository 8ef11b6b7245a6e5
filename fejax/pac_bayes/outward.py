"""The inverse of the KL between two coins, and sums, rounded so that no bound comes out too low.

For the inverse, a coin of bias ``a = 1 − b`` is moved up to ``1 − b·exp(−u)``. With
``w = 1 − exp(−u)``, the divergence is ``b·u − a·log(1 + b·w/a)``, convex and rising in ``u``. So a
Newton step from anywhere lands at or beyond the root, and only rounding can put the answer on the
wrong side. The lower inverse is the same problem with heads and tails exchanged.
"""

import math
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import inputs, kernels, labels
from fejax._base.derivatives import with_derivatives_of
from fejax._base.inputs import ArrayLike
from fejax._base.platform import flushed, in_even_parts
from fejax.core.divergences import kl_divergence
from fejax.core.gaussian import DiagonalGaussian

# Roundings, in units of eps, by which the answer is moved outward. The arithmetic loses about 4.
_MARGIN = 12
# The same for a long sum. A blocked sum of 10⁷ terms loses about 1.
_SUM_MARGIN = 256
# log 2 in two parts. The first is so short that its product with an exponent is exact.
_LOG_2_HIGH, _LOG_2_LOW = 0.693359375, -2.1219444005469057e-4


def kl_inverse(risk: ArrayLike, budget: ArrayLike, *, lower: bool = False) -> Array:
    """The largest ``p`` with ``kl(risk‖p) ≤ budget``, where ``kl`` is the KL between two coins.

    It is never below the exact value, and in float32 within 1e-5 of it. Its derivatives are
    implicit. Where they would be infinite, at a risk or budget of 0, they are large and finite.

    Args:
        risk: From 0 to 1.
        budget: In nats, from 0 to ``inf``. It broadcasts against ``risk``.
        lower: Whether to give the smallest such ``p``, which is never above the exact value.

    Example:
        >>> print(kl_inverse([0.0, 0.5], [0.01, 2.0]), kl_inverse([0.5], 0.02, lower=True))
        [0.01   0.9954] [0.401]
    """
    risk, budget = labels.alike(risk=risk, budget=budget)
    risk = inputs.as_array("risk", risk)
    advice = "is not a probability. Pass a rate from 0 to 1."
    inputs.require("risk", risk, lambda r: (r >= 0) & (r <= 1), advice)
    return _kl_inverse(risk, inputs.as_non_negative("budget", budget), bool(lower))


@partial(kernels.jit, static_argnames="lower")
def _kl_inverse(risk: Array, budget: Array, lower: bool) -> Array:
    inputs.broadcast_shape("Pass one of each.", risk=np.shape(risk), budget=np.shape(budget))
    dtype = inputs.float_dtype(risk, budget)
    risk, budget = jnp.broadcast_arrays(jnp.asarray(risk, dtype), jnp.asarray(budget, dtype))
    is_valid = (risk >= 0) & (risk <= 1) & (budget >= 0)
    inverse = in_even_parts(lambda risk, budget: _solve(risk, budget, lower)[0])(risk, budget)
    return inverse * inputs.nan_unless(is_valid, dtype)


def _floor(x: Array) -> float:
    # The ratio or product of two numbers above this neither overflows nor underflows.
    return float(jnp.finfo(x.dtype).tiny) ** 0.5


def _sides(risk: Array, lower: bool) -> tuple[Array, Array]:
    """``a`` and ``b``: the chance of the side that is moved up, and that of the other."""
    # The lower inverse is steep near 1, where the risk may itself have been rounded up.
    risk = risk * (1 - jnp.finfo(risk.dtype).eps) if lower else risk
    heads, tails = jnp.maximum(risk, _floor(risk)), jnp.maximum(1 - risk, _floor(risk))
    return (tails, heads) if lower else (heads, tails)


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _solve(risk: Array, budget: Array, lower: bool) -> tuple[Array, Array]:
    """The inverse, and ``u``."""
    eps = float(jnp.finfo(risk.dtype).eps)
    a, b = _sides(risk, lower)
    odds = a / b
    # Beyond the cap, exp(−u) is 0.
    target = jnp.minimum(jnp.maximum(budget, _floor(risk)) / b, 1000)
    # Two terms of the series in √budget, in a form that stays close for a large budget too.
    leading = jnp.sqrt(2 * a * target)
    u = start = target + 6 * a * leading / (6 * a + (1 + a) * leading)
    for _ in range(2 if risk.dtype == jnp.float32 else 4):
        w = -expm1(-u)
        u -= (u - odds * log1p(w / odds) - target) * (a + b * w) / w
    # For a tiny budget the series is exact, and Newton's residual is all rounding.
    u = jnp.where(leading < eps ** (1 / 3) * a, start, u)
    if lower:
        p = b * exp(-u) * (1 - _MARGIN * eps * (1 + u))
        return jnp.where(risk > 2 * _floor(risk), p, 0), u
    return jnp.minimum((a - b * expm1(-u)) * (1 + _MARGIN * eps), 1), u


@_solve.defjvp
def _solve_jvp(lower: bool, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    """The divergence keeps to its budget."""
    p, u = _solve(*primals, lower)
    a, b = _sides(primals[0], lower)
    sign = -1 if lower else 1
    d_a, d_budget = sign * tangents[0], tangents[1]
    w = -jnp.expm1(-u)
    log_odds_ratio = u + jnp.log1p(b * w / a)
    push = (a + b * w) / w * (d_budget + log_odds_ratio * d_a)
    return (p, u), (sign * jnp.exp(-u) * push, (push - d_a) / b)


def _rounded_up(total: Array, cancelled: ArrayLike = 0.0) -> Array:
    """A sum, raised by what rounding may have taken from it and from terms that ``cancelled``."""
    return total + _SUM_MARGIN * jnp.finfo(total.dtype).eps * (total + cancelled)


def safe_risk(risk: Array) -> Array:
    """A mean of losses from 0 to 1 that is not below the exact one."""
    return jnp.minimum(_rounded_up(risk), 1)


def safe_kl(posterior: Array, prior: Array) -> Array:
    """``KL(posterior‖prior)``, not below the exact value."""
    posterior, prior = flushed(posterior), flushed(prior)
    terms = posterior * log_ratio(*jnp.broadcast_arrays(posterior, prior))
    kl = jnp.maximum(jnp.sum(jnp.where(posterior == 0, 0, terms), -1), 0)
    return _rounded_up(with_derivatives_of(kl_divergence, kl, posterior, prior), 1.0)


def safe_gaussian_kl(posterior: DiagonalGaussian, prior: DiagonalGaussian) -> Array:
    """`safe_kl` for Gaussians over the same weights."""
    own, other = posterior.flat_stddev(), prior.flat_stddev()
    shift = (posterior.flat_mean()[0] - prior.flat_mean()[0]) / other
    excess = (own - other) / other
    terms = (shift**2 + excess**2) / 2 + (excess - log_ratio(own, other))
    kl = jnp.maximum(terms.sum(), 0)
    # Each weight's term is a difference of two that are about as large as its square root.
    return _rounded_up(kl, jnp.sqrt(kl * own.size))


# A TPU's logarithms and exponentials may be off by thousands of roundings. These are accurate to
# two: they split off a power of 2, and sum a series for the rest (Cody and Waite, 1980).


def _polynomial(x: Array, coefficients: list[Any]) -> Array:
    return reduce(lambda total, coefficient: total * x + coefficient, coefficients[::-1])


def _exponential(x: Array) -> tuple[Array, Array]:
    """``2^k`` and ``exp(r) − 1``, where ``x = k·log 2 + r``. The first is 0 if it underflows."""
    info = jnp.finfo(x.dtype)
    x = jnp.maximum(x, info.minexp)
    k = jnp.round(x / math.log(2))
    r = (x - k * _LOG_2_HIGH) - k * _LOG_2_LOW
    series = [1 / math.factorial(i) for i in range(2, 8 if info.bits == 32 else 14)]
    exponent = jnp.maximum(k + (1 - info.minexp), 0).astype(f"int{info.bits}")
    power = lax.bitcast_convert_type(exponent << info.nmant, x.dtype)
    return power, r + r * r * _polynomial(r, series)


@jax.custom_jvp
def exp(x: Array) -> Array:
    """``exp(x)`` for ``x ≤ 0``."""
    power, excess = _exponential(x)
    return power * (1 + excess)


@jax.custom_jvp
def expm1(x: Array) -> Array:
    """``exp(x) − 1`` for ``x ≤ 0``."""
    power, excess = _exponential(x)
    return power * excess + (power - 1)


def _logarithm(y: Array, excess: Array) -> Array:
    """``log y``, given also ``y − 1``, which near 1 may have more digits."""
    info = jnp.finfo(y.dtype)
    bits, least = (
        lax.bitcast_convert_type(a, f"int{info.bits}") for a in (y, jnp.asarray(0.5**0.5, y.dtype))
    )
    # y = 2^k·(1 + f), with 1 + f between √½ and √2.
    k = (bits - least) >> info.nmant
    f = jnp.where(k == 0, excess, lax.bitcast_convert_type(bits - (k << info.nmant), y.dtype) - 1)
    z, k = f / (2 + f), k.astype(y.dtype)
    series = [2 / i for i in range(3, 11 if info.bits == 32 else 23, 2)]
    value = k * _LOG_2_HIGH + (f - (z * (f - z * z * _polynomial(z * z, series)) - k * _LOG_2_LOW))
    return jnp.where(y < info.tiny, -jnp.inf, jnp.where(y < jnp.inf, value, y))


@jax.custom_jvp
def log(x: Array) -> Array:
    """``log x`` for ``x ≥ 0``."""
    return _logarithm(x, x - 1)


@jax.custom_jvp
def log1p(x: Array) -> Array:
    """``log(1 + x)`` for ``x ≥ 0``."""
    return _logarithm(1 + x, x)


def log_ratio(a: Array, b: Array) -> Array:
    """``log(a / b)``, to full relative accuracy when the two are close. It is for values only."""
    return jnp.sign(a - b) * log1p(jnp.abs(a - b) / jnp.minimum(a, b))


exp.defjvps(lambda dx, value, x: dx * value)
expm1.defjvps(lambda dx, value, x: dx * exp(x))
log.defjvps(lambda dx, value, x: dx / x)
log1p.defjvps(lambda dx, value, x: dx / (1 + x))
