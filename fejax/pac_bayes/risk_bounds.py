"""Upper bounds on a posterior's true risk, from its empirical risk and its KL to the prior.

Most follow from ``kl(risk‖true risk) ≤ (KL + log(2√n/δ))/n`` (Maurer, 2004). Each formula is for a
loss from 0 to 1. Its terms are positive, so it loses few roundings, and `_evaluate` adds more.
"""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import inputs, kernels, labels
from fejax._base.inputs import ArrayLike, Numbers
from fejax._base.numerics import weigh
from fejax.pac_bayes import outward
from fejax.pac_bayes.outward import kl_inverse

type Bound = Callable[..., Array]
"""``bound(risk, kl, n, delta)``, for a loss from 0 to 1."""

type Range = tuple[float, float]

# Roundings, in units of eps, that are added to a formula's value.
_MARGIN = 12


def kl_bound(
    risk: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike, *, loss_range: Range = (0, 1)
) -> Array:
    """Seeger and Maurer's bound ``kl⁻¹(risk, C/n)``, with ``C = KL + log(2√n/δ)``.

    With probability ``1 − δ`` over the data, it is above the true risk of every posterior at
    once. It is the tightest here that needs no temperature. All arguments broadcast.

    Args:
        risk: The posterior's mean loss on the examples.
        kl: ``KL(posterior‖prior)`` in nats, for a prior that has not seen those examples.
        n: The number of examples, which are independent draws from one distribution.
        delta: The probability with which the bound may fail.
        loss_range: The least and greatest loss possible. The risk and the bound are in its units.

    Example:
        >>> round(float(kl_bound(0.1, 5.0, 1000, 0.05)), 4)
        0.1531
    """
    return _bound(_kl, risk, kl, n, delta, loss_range)


def mcallester_bound(
    risk: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike, *, loss_range: Range = (0, 1)
) -> Array:
    """``risk + √(C/2n)``: `kl_bound` relaxed by Pinsker's inequality, with the same arguments.

    Example:
        >>> round(float(mcallester_bound(0.1, 5.0, 1000, 0.05)), 4)
        0.1779
    """
    return _bound(_mcallester, risk, kl, n, delta, loss_range)


def quadratic_bound(
    risk: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike, *, loss_range: Range = (0, 1)
) -> Array:
    """``(√(risk + C/2n) + √(C/2n))²``: a relaxation of `kl_bound` that suits a small risk.

    Example:
        >>> round(float(quadratic_bound(0.1, 5.0, 1000, 0.05)), 4)
        0.1629
    """
    return _bound(_quadratic, risk, kl, n, delta, loss_range)


def lambda_bound(
    risk: ArrayLike,
    kl: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    temperature: ArrayLike | None = None,
    *,
    loss_range: Range = (0, 1),
) -> Array:
    """Thiemann and others' ``(risk + C/(nλ)) / (1 − λ/2)``, at ``λ = 1/(nT)``.

    It holds for all temperatures at once, so one may be picked after seeing the data. It is
    infinite for ``λ ≥ 2``. By default the temperature is the best one, where this bound equals
    `quadratic_bound`. The other arguments are those of `kl_bound`.

    Example:
        >>> print(lambda_bound(0.1, 5.0, 1000, 0.05, [0.001, 0.01]))
        [0.2243 0.2331]
    """
    formula = _quadratic if temperature is None else _lambda
    return _bound(formula, risk, kl, n, delta, loss_range, temperature)


def hoeffding_bound(
    risk: ArrayLike,
    kl: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    temperature: ArrayLike,
    *,
    grid_size: ArrayLike | None = None,
    loss_range: Range = (0, 1),
) -> Array:
    """``risk + T·(KL + log(K/δ)) + 1/(8nT)``: the free energy, plus terms free of the posterior.

    The ``K`` temperatures must be fixed before seeing the data. Each spends ``δ/K``, so the bounds
    hold together and the least may be taken. The other arguments are those of `kl_bound`.

    Args:
        temperature: ``T = 1/β``: one positive number, or the whole grid.
        grid_size: ``K``; by default the size of ``temperature``. Give it when a call sees only
            part of the grid, as in a loop or under ``vmap``.

    Example:
        >>> print(hoeffding_bound(0.1, 5.0, 1000, 0.05, [0.001, 0.01]))
        [0.2337 0.1994]
    """
    return _bound(_hoeffding, risk, kl, n, delta, loss_range, temperature, grid_size)


def catoni_bound(
    risk: ArrayLike,
    kl: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    temperature: ArrayLike,
    *,
    grid_size: ArrayLike | None = None,
    loss_range: Range = (0, 1),
) -> Array:
    """``(1 − exp(−λ·risk − (KL + log(K/δ))/n)) / (1 − exp(−λ))``, at ``λ = 1/(nT)``.

    It has the arguments and the conditions of `hoeffding_bound`.

    Example:
        >>> print(catoni_bound(0.1, 5.0, 1000, 0.05, [0.001, 0.01]))
        [0.1629 0.1946]
    """
    return _bound(_catoni, risk, kl, n, delta, loss_range, temperature, grid_size)


def tandem_bound(risk: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike) -> Array:
    """Masegosa and others' ``4·kl⁻¹(risk, (KL + C)/n)``, on the error of a weighted majority vote.

    ``risk`` is the tandem risk: how often two voters drawn from the posterior both err. The other
    arguments are those of `kl_bound`.

    Example:
        >>> round(float(tandem_bound(0.02, 1.0, 1000, 0.05)), 4)
        0.1803
    """
    return _bound(_tandem, risk, kl, n, delta, (0, 1))


def holdout_bound(
    risk: ArrayLike, n: ArrayLike, delta: ArrayLike, *, loss_range: Range = (0, 1)
) -> Array:
    """The test-set bound ``kl⁻¹(risk, log(1/δ)/n)``, for one predictor that saw none of the ``n``.

    It bounds the expectation of any mean of ``n`` independent losses, a Monte Carlo estimate too.

    Example:
        >>> round(float(holdout_bound(0.1, 1000, 0.05)), 4)
        0.1248
    """
    return _bound(_holdout, risk, 0.0, n, delta, loss_range)


# In these, `cost` is KL + log(K/δ), and `rate` is λ = β/n.


def _budget(cost: Array, n: Array) -> Array:
    return (cost + outward.log(4 * n) / 2) / n


def _kl(risk: Array, cost: Array, n: Array) -> Array:
    return kl_inverse(risk, _budget(cost, n))


def _mcallester(risk: Array, cost: Array, n: Array) -> Array:
    return risk + jnp.sqrt(_budget(cost, n) / 2)


def _quadratic(risk: Array, cost: Array, n: Array) -> Array:
    half = _budget(cost, n) / 2
    return (jnp.sqrt(risk + half) + jnp.sqrt(half)) ** 2


def _lambda(risk: Array, cost: Array, n: Array, rate: Array) -> Array:
    # This is the one difference in any formula, so it is rounded down by itself.
    room = 1 - rate / 2 * (1 + 4 * jnp.finfo(rate.dtype).eps)
    value = (risk + _budget(cost, n) / rate) / jnp.where(room > 0, room, 1)
    return jnp.where(room > 0, value, jnp.inf)


def _hoeffding(risk: Array, cost: Array, n: Array, rate: Array) -> Array:
    return risk + cost / (n * rate) + rate / 8


def _catoni(risk: Array, cost: Array, n: Array, rate: Array) -> Array:
    exponent = weigh(risk, rate) + cost / n
    # At a rate of 0 the divisor may be a zero of either sign.
    return jnp.abs(outward.expm1(-exponent) / outward.expm1(-rate))


def _holdout(risk: Array, cost: Array, n: Array) -> Array:
    return kl_inverse(risk, cost / n)


def _tandem(risk: Array, cost: Array, n: Array) -> Array:
    return 4 * _kl(risk, cost, n)


def as_delta(delta: ArrayLike, *, is_single: bool = True) -> Numbers:
    """The probability with which a bound may fail."""
    delta = inputs.as_array("delta", delta)
    if is_single and np.ndim(delta):
        raise ValueError(f"delta has shape {np.shape(delta)}. Pass one number, or use `vmap`.")
    advice = "is not allowed. Pass the probability of failure, between 0 and 1, such as 0.05."
    inputs.require("delta", delta, lambda d: (d > 0) & (d < 1), advice)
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


def _as_count(name: str, count: ArrayLike) -> Array:
    count = inputs.as_array(name, count)
    advice = "is not allowed. Pass a count that is at least 1."
    inputs.require(name, count, lambda value: (value >= 1) & (value < np.inf), advice)
    return count


def _bound(
    formula: Callable[..., Array],
    risk: ArrayLike,
    kl: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    loss_range: Range,
    temperature: ArrayLike | None = None,
    grid_size: ArrayLike | None = 1,
) -> Array:
    if grid_size is None:
        grid_size = np.size(inputs.as_array("temperature", temperature))
    risk, kl, n, delta, temperature, grid_size = labels.alike(
        risk=risk, kl=kl, n=n, delta=delta, temperature=temperature, grid_size=grid_size
    )
    loss_range, delta = as_range(loss_range), as_delta(delta, is_single=False)
    return _evaluate(
        formula,
        as_loss("risk", risk, loss_range),
        inputs.as_non_negative("kl", kl),
        _as_count("n", n),
        # On the host, a δ that float32 cannot hold still has its logarithm.
        -np.log(delta, dtype=float) if inputs.on_host(delta) else _surprise(delta),
        None if temperature is None else inputs.as_non_negative("temperature", temperature),
        _as_count("grid_size", grid_size),
        loss_range,
    )


@kernels.jit
def _surprise(delta: Array) -> Array:
    return -outward.log(delta.astype(inputs.float_dtype(delta)))


@partial(kernels.jit, static_argnames=("formula", "loss_range"))
def _evaluate(
    formula: Callable[..., Array],
    risk: Array,
    kl: Array,
    n: Array,
    surprise: Array,
    temperature: Array | None,
    grid_size: Array,
    loss_range: Range,
) -> Array:
    given = {"risk": risk, "kl": kl, "n": n, "delta": surprise}
    given |= {} if temperature is None else {"temperature": temperature}
    inputs.broadcast_shape(
        "Give each its own axis.", **{name: np.shape(x) for name, x in given.items() if np.ndim(x)}
    )
    dtype = inputs.float_dtype(risk, kl)
    risk, kl, n, surprise = (jnp.asarray(x, dtype) for x in (risk, kl, n, surprise))
    eps, (low, high) = float(jnp.finfo(dtype).eps), loss_range
    width = high - low
    top = np.array(high, dtype)
    top = top if float(top) >= high else np.nextafter(top, np.inf)
    is_valid = (risk >= low) & (risk <= top) & (kl >= 0) & (n >= 1) & (grid_size >= 1)
    is_valid &= (surprise > 0) & (surprise < jnp.inf)
    rates = []
    if temperature is not None:
        is_valid &= temperature >= 0
        rates.append(width / (n * jnp.asarray(temperature, dtype)))
    # Subtracting `low` may lose a rounding of it, which is added back.
    unit = (risk - low) / width + 2 * eps * abs(low) / width
    # A pair of voters has twice the KL of one.
    cost = (2 if formula is _tandem else 1) * kl + surprise
    cost += outward.log(jnp.asarray(grid_size, dtype))
    value = formula(jnp.where(unit > 1, 1, unit), cost, n, *rates)
    value = value * (width * (1 + _MARGIN * eps)) + (low + 2 * eps * abs(low))
    if formula in (_kl, _holdout):
        # These never exceed the range, so that one can be the risk in another.
        value = jnp.minimum(value, top)
    return value * inputs.nan_unless(is_valid, dtype)
