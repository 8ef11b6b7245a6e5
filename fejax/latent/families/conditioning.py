"""A Gaussian's missing cells given the observed ones (Ghahramani and Jordan, 1994).

With the precision ``P = WᵀW``, the missing deviations have covariance ``C = P_mm⁻¹`` and mean
``−C·P_mo·(x_o − μ_o)``. Filled in so, a row has the Mahalanobis distance of its observed cells.
Each row inverts a matrix of the size of its gaps, and not of its observations.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from fejax._base.batching import for_all
from fejax._base.numerics import matmul
from fejax.latent.families.components import GaussianComponents

# Up to this many gaps in a row, the loops over them are written out.
_FEW_GAPS = 4


def completed(params: GaussianComponents, data: Array, observed: Array) -> tuple[Array, Array]:
    """Deviations ``(k, d, rows)`` with their means in the gaps, and ``½·log det Σ_oo``."""
    deviation, whitening = jnp.where(observed.T, params.deviation(data), 0), params.whitening
    if whitening.ndim == 2 or whitening.shape[-1] == 1:
        logs = jnp.log(whitening.reshape(len(whitening), -1))
        return deviation, -matmul(logs, observed.T.astype(logs.dtype))
    units, precision = _unit_precision(whitening)
    pull = matmul(precision * units[:, None], deviation)
    fill, log_det = _by_width(_conditional_means, ~observed.T, precision, pull)
    log_det += matmul(jnp.log(units), ~observed.T * jnp.ones((), units.dtype))
    whole = jnp.log(whitening.diagonal(0, 1, 2)).sum(1, keepdims=True)
    return deviation + fill / units[..., None], log_det - whole


def uncertainty(params: GaussianComponents, observed: Array, shares: Array) -> Array:
    """``Σ r·W·C·Wᵀ``, or its diagonal: what the gaps add to the second moment of ``z``."""
    whitening = params.whitening
    if whitening.ndim == 2 or whitening.shape[-1] == 1:
        return matmul(shares, (~observed).astype(shares.dtype)).reshape(whitening.shape)
    units, precision = _unit_precision(whitening)
    total = _by_width(_summed_covariances, ~observed.T, precision, shares)
    scaled = whitening / units[:, None]
    return matmul(matmul(scaled, total), scaled.mT)


def _conditional_means(width: int, missing: Array, precision: Array, pull: Array) -> tuple:
    ranks, places = _gaps(width, missing)
    covariance, log_det = _inverse(precision, places)
    pull = jnp.take_along_axis(pull, places[None], 1, mode="fill", fill_value=0)
    means = -jnp.sum(covariance * pull[:, None], 2)
    if width > _FEW_GAPS:
        return jnp.take_along_axis(means, ranks[None], 1, mode="clip") * missing, log_det / 2
    return sum(jnp.where(ranks == j, means[:, j, None], 0) for j in range(width)), log_det / 2


def _summed_covariances(width: int, missing: Array, precision: Array, shares: Array) -> Array:
    (k, d, _), (_, places) = precision.shape, _gaps(width, missing)
    terms = _inverse(precision, places)[0] * shares[:, None, None]
    total = jnp.zeros((d + 1, d + 1, k), shares.dtype)
    total = total.at[places[:, None], places].add(jnp.moveaxis(terms, 0, -1), mode="clip")
    return jnp.moveaxis(total[:d, :d], -1, 0)


def _gaps(width: int, missing: Array) -> tuple[Array, Array]:
    """Each gap's rank in its row, or −1; and the column of each row's j-th gap, or ``d``."""
    d = len(missing)
    counts = matmul(jnp.tri(d, dtype=jnp.float32), missing.astype(jnp.float32)).astype(jnp.int32)
    places = jnp.sum(counts <= jnp.arange(width)[:, None, None], 1, jnp.int32)
    return jnp.where(missing, counts - 1, -1), places


def _inverse(precision: Array, places: Array) -> tuple[Array, Array]:
    """``P_mm⁻¹`` as ``(k, width, width, rows)``, by the sweep operator, and ``log det P_mm``."""
    (k, d, _), width = precision.shape, len(places)
    identity = jnp.eye(width, dtype=precision.dtype)[..., None]
    pairs = places[:, None] * d + places
    is_real = (places[:, None] < d) & (places < d)
    block = jnp.where(is_real, jnp.take(precision.reshape(k, -1), pairs, 1, mode="clip"), identity)

    def sweep(block: Array, i: Array) -> tuple[Array, Array]:
        pivot = jnp.maximum(block[:, i, i], jnp.finfo(block.dtype).eps)
        row, unit = block[:, i] - identity[i], identity[i]
        swept = block - row[:, None] * (row / pivot[:, None])[:, :, None]
        return swept - 2 * unit * unit[:, None], jnp.log(pivot)

    block, logs = lax.scan(sweep, block, jnp.arange(width))
    return -block, logs.sum(0)


def _unit_precision(whitening: Array) -> tuple[Array, Array]:
    """The roots of the precision's diagonal, and the precision in those units."""
    largest = jnp.abs(lax.stop_gradient(whitening)).max(1)
    units = largest * jnp.linalg.norm(lax.stop_gradient(whitening) / largest[:, None], axis=1)
    scaled = whitening / units[:, None]
    return units, matmul(scaled.mT, scaled)


def _by_width(fn: Callable[..., Any], missing: Array, *args: Array) -> Any:
    """``fn(width, missing, *args)``, for the least power of 2 that holds every row's gaps."""
    d, most = len(missing), missing.sum(0).max()
    widths = [2**i for i in range((d - 1).bit_length()) if d > _FEW_GAPS]
    index = sum((~for_all(most <= width)).astype(int) for width in widths)
    return lax.switch(index, [partial(fn, width) for width in [*widths, d]], missing, *args)
