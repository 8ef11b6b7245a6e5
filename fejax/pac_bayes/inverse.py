"""The inverse of the KL divergence between two coins, rounded outward.

A coin of bias ``a = 1 − b`` is moved up to ``1 − b·exp(−u)``. With ``w = 1 − exp(−u)``, the
divergence is ``b·u − a·log(1 + b·w/a)``, which is convex and rising in ``u``. So a Newton step
from anywhere lands at or beyond the root, and only rounding can put the answer on the wrong side.
The lower inverse is the same problem with heads and tails exchanged.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import inputs, kernels, labels
from fejax._base.inputs import ArrayLike
from fejax._base.platform import in_even_parts
from fejax.pac_bayes import elementary

# Roundings, in units of eps, by which the answer is moved outward. The arithmetic loses about 4.
_MARGIN = 12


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
    """``a`` and ``b``."""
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
        w = -elementary.expm1(-u)
        u -= (u - odds * elementary.log1p(w / odds) - target) * (a + b * w) / w
    # For a tiny budget the series is exact, and Newton's residual is all rounding.
    u = jnp.where(leading < eps ** (1 / 3) * a, start, u)
    if lower:
        p = b * elementary.exp(-u) * (1 - _MARGIN * eps * (1 + u))
        return jnp.where(risk > 2 * _floor(risk), p, 0), u
    return jnp.minimum((a - b * elementary.expm1(-u)) * (1 + _MARGIN * eps), 1), u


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
