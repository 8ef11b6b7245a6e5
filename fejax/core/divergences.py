"""Entropy and divergences of discrete distributions, in nats."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import inputs, labels
from fejax._base.batching import for_all
from fejax._base.derivatives import clip_rounding, is_perturbed, sparse_jvp
from fejax._base.inputs import ArrayLike
from fejax._base.numerics import log_ratio, positive_or_one
from fejax._base.platform import flushed, in_even_parts
from fejax.core.arguments import Arguments, along, kernel
from fejax.core.free_energy import min_free_energy
from fejax.core.penalties import KL
from fejax.core.problem import normalised

# From this order on, rounding in the divergence would show in the weights that are read from it.
_STEEP_ORDER = 16


def entropy(q: ArrayLike, *, axis: int = -1) -> Array:
    """``−Σ q log q`` for probabilities ``q``. A state with ``q = 0`` has gradient 0.

    Example:
        >>> round(float(entropy([0.5, 0.5, 0.0])), 4)
        0.6931
    """
    return _entropy(Arguments(inputs.as_distribution("q", q, axis), 1.0), axis)


def kl_divergence(q: ArrayLike, p: ArrayLike, *, axis: int = -1) -> Array:
    """``Σ q log(q/p)``: never negative, and accurate when the two are close.

    Args:
        q: Probabilities along ``axis``.
        p: Non-negative weights, which are normalised and broadcast as a prior is.
        axis: The axis of the states.

    Example:
        >>> round(float(kl_divergence([0.5, 0.5, 0.0], [0.25, 0.75, 0.0])), 4)
        0.1438
    """
    return _kl_divergence(_checked(q, p, 1.0, axis), axis)


def renyi_divergence(q: ArrayLike, p: ArrayLike, alpha: ArrayLike, *, axis: int = -1) -> Array:
    """``log Σ q^α p^(1−α) / (α − 1)``, for ``α`` from 0 to ``inf``; at 1 it is `kl_divergence`.

    The order ``alpha`` broadcasts against the batch, as a temperature does.

    Example:
        >>> print(renyi_divergence([0.5, 0.5], [0.25, 0.75], [0.5, 1.0, 2.0]))
        [0.0693 0.1438 0.2877]
    """
    return _renyi_divergence(_checked(q, p, inputs.as_non_negative("alpha", alpha), axis), axis)


def _checked(q: ArrayLike, p: ArrayLike, alpha: ArrayLike, axis: int) -> Arguments:
    """``q``, ``α`` and ``p`` are laid out as a loss, a temperature and a prior are."""
    q, p = labels.alike(axis, q=q, p=p)
    q = inputs.as_distribution("q", q, axis)
    return Arguments(
        q, alpha, inputs.as_weights("p", p, inputs.states_axis("q", np.shape(q), axis))
    )


def _pair(given: Arguments, axis: int) -> tuple[Array, Array, Array, int]:
    """Both as distributions, a factor that is NaN if they are not, and the negative axis."""
    q, p = given.loss, given.prior
    axis, dtype = inputs.states_axis("q", jnp.shape(q), axis), inputs.float_dtype(q, p)
    p, is_valid = normalised(along("p", jnp.asarray(p, dtype), q.shape, axis), axis)
    factor = inputs.nan_unless(is_valid & inputs.is_distribution(q, axis), dtype)
    return flushed(q.astype(dtype)), p, factor.squeeze(axis), axis


@kernel
def _entropy(given: Arguments, axis: int) -> Array:
    q = given.loss
    axis, dtype = inputs.states_axis("q", jnp.shape(q), axis), inputs.float_dtype(q)
    value = 0 - KL().total(flushed(q.astype(dtype)), None, axis)
    return (value * inputs.nan_unless(inputs.is_distribution(q, axis), dtype)).squeeze(axis)


@kernel
def _kl_divergence(given: Arguments, axis: int) -> Array:
    q, p, factor, axis = _pair(given, axis)
    return KL().total(q, p, axis).squeeze(axis) * factor


@kernel
def _renyi_divergence(given: Arguments, axis: int) -> Array:
    q, p, factor, axis = _pair(given, axis)
    q, p = (jnp.moveaxis(x, axis, -1) for x in jnp.broadcast_arrays(q, p))
    alpha = jnp.asarray(given.temperature, q.dtype)
    return _renyi(q, p, alpha) * factor * inputs.nan_unless(alpha >= 0, q.dtype)


def _log_ratios(q: Array, p: Array) -> Array:
    log = jnp.where(q == 0, 0, in_even_parts(log_ratio)(positive_or_one(q), positive_or_one(p)))
    # Rounding in the sums of q and p shifts every log-ratio alike.
    return log + lax.stop_gradient(jnp.sum(p - q, -1, keepdims=True))


def _as_free_energy(q: Array, p: Array, alpha: Array) -> Array:
    """That of the loss ``±log(q/p)``, with ``q`` as prior, at ``T = 1/|α − 1|``."""
    log = _log_ratios(q, p)
    sign = jnp.where(alpha > 1, -1, 1)
    is_outside = (p == 0) & (q > 0)
    loss = jnp.where(is_outside | (q == 0), jnp.inf, sign[..., None] * log)
    value = sign * min_free_energy(loss, 1 / positive_or_one(jnp.abs(alpha - 1)), q)

    def about_one() -> Array:
        variance = jnp.sum(q * (log - jnp.sum(q * log, -1, keepdims=True)) ** 2, -1)
        return KL().total(q, p, -1)[..., 0] + jnp.where(alpha == 1, alpha - 1, 0) * variance / 2

    zeros = partial(jnp.zeros, value.shape, value.dtype)
    near_one = lax.cond(for_all(alpha != 1), zeros, jax.checkpoint(about_one))
    value = jnp.where(alpha == 1, near_one, clip_rounding(value))
    return jnp.where((alpha > 1) & is_outside.any(-1), jnp.inf, value)


_renyi = jax.custom_jvp(_as_free_energy)


@partial(_renyi.defjvp, symbolic_zeros=True)
def _renyi_jvp(primals: tuple, tangents: tuple) -> tuple:
    """Away from zeros and limits, both slopes follow from ``ratio = (q/p)^(α−1)`` over its mean."""
    (q, p, alpha), value = primals, _renyi(*primals)
    if is_perturbed(tangents[2]) or value.shape != q.shape[:-1]:
        return value, sparse_jvp(_as_free_energy, primals, tangents)
    moving = [i for i in (0, 1) if is_perturbed(tangents[i])]
    order, log = alpha[..., None] - 1, _log_ratios(q, p)

    def inside() -> list[Array]:
        exponent, total = order * (log - value[..., None]), q.sum(-1, keepdims=True)
        excess, ratio = in_even_parts(jnp.expm1)(exponent), in_even_parts(jnp.exp)(exponent)
        return [(ratio + excess / order, -ratio * q / p)[i] / total for i in moving]

    def anywhere() -> list[Array]:
        return list(jax.grad(lambda *args: _as_free_energy(*args).sum(), moving)(*primals))

    is_inside = (jnp.minimum(q, p).min(-1) > 0) & (alpha != 1) & (alpha < _STEEP_ORDER)
    slopes = lax.cond(for_all(is_inside), inside, anywhere)
    return value, sum(jnp.sum(s * tangents[i], -1) for i, s in zip(moving, slopes, strict=True))
