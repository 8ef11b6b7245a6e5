"""Logarithms and exponentials from arithmetic alone, accurate to two roundings.

A TPU's own may be off by thousands of roundings, which would put a bound below its exact value.
Both split off a power of 2, and sum a series for the rest (Cody and Waite, 1980).
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

# The first part is so short that its product with an exponent is exact.
_LOG_2_HIGH, _LOG_2_LOW = 0.693359375, -2.1219444005469057e-4


def _polynomial(x: Array, coefficients: list[float]) -> Array:
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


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
