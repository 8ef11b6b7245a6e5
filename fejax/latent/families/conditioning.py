"""A Gaussian's missing cells given the observed ones (Ghahramani and Jordan, 1994).

With the precision ``P = WᵀW``, the missing deviations have covariance ``C = P_mm⁻¹`` and mean
``−C·P_mo·(x_o − μ_o)``. Filled in so, a row has the Mahalanobis distance of its observed cells.
Each row inverts a matrix of the size of its gaps, and not of its observations.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from fejax._base.batching import for_all
from fejax._base.numerics import matmul
from fejax._base.platform import materialised
from fejax.latent.families.components import GaussianComponents, eye

# Up to this many gaps in a row, the loops over them are written out.
_FEW_GAPS = 4
# Each is compiled, and costs its cube.
_WIDTHS = 0, 1, 2, 3, 4, 6, 8, 11, 16, 32, 64, 128


def completed(params: GaussianComponents, data: Array, observed: Array) -> tuple[Array, Array]:
    """Deviations ``(k, d, rows)`` with their means in the gaps, and ``½·log det Σ_oo``."""
    # As stored numbers, since XLA does not vectorise a selection that repeats for each component.
    shown, whitening = materialised(observed.T.astype(data.dtype)), params.whitening
    deviation = params.deviation(materialised(data.T).T) * shown
    if whitening.ndim == 2 or whitening.shape[-1] == 1:
        logs = jnp.log(whitening.reshape(len(whitening), -1))
        return deviation, -matmul(logs, shown)
    units, precision = _unit_precision(whitening)
    missing, shows_any = _partly(observed)
    deviation, log_det = _by_width(_with_means, missing, precision, units, deviation)
    log_det += matmul(jnp.log(units), missing.astype(units.dtype))
    whole = jnp.log(whitening.diagonal(0, 1, 2)).sum(1, keepdims=True)
    return deviation, log_det - whole * shows_any


def uncertainty(params: GaussianComponents, observed: Array, shares: Array) -> Array:
    """``Σ r·W·C·Wᵀ``, or its diagonal: what the gaps add to the second moment of ``z``."""
    whitening = params.whitening
    if whitening.ndim == 2 or whitening.shape[-1] == 1:
        return matmul(shares, (~observed).astype(shares.dtype)).reshape(whitening.shape)
    units, precision = _unit_precision(whitening)
    missing, shows_any = _partly(observed)
    total = _by_width(_summed_covariances, missing, precision, shares)
    of_empty = jnp.sum(shares * ~shows_any, 1)[:, None, None] * eye(whitening)
    scaled = whitening / units[:, None]
    return matmul(matmul(scaled, total), scaled.mT) + of_empty


def _partly(observed: Array) -> tuple[Array, Array]:
    """The gaps ``(d, rows)`` of the rows that show anything, and which those are."""
    shows_any = observed.any(1)
    return ~observed.T & shows_any, shows_any


def _with_means(width: int, missing: Array, precision: Array, units: Array, known: Array) -> tuple:
    if not width:
        return known, jnp.zeros_like(known[:, 0])
    (k, _, rows), (ranks, places) = known.shape, _gaps(width, missing)
    covariance, log_det = _inverse(precision, places)
    pull = matmul(precision * units[:, None], known)
    pull = pull.at[:, places, jnp.arange(rows)].get(mode="fill", fill_value=0)
    pull = jnp.moveaxis(pull, 0, -1).reshape(width, -1)
    means: Any = sum(covariance[j] * pull[j] for j in range(width))
    means = means.reshape(width, rows, k)
    means = materialised(jnp.moveaxis(-means / jnp.take(units.T, places, 0, mode="clip"), -1, 0))
    if width > _FEW_GAPS:
        gaps: Any = jnp.take_along_axis(means, ranks[None], 1, mode="clip") * missing
    else:
        slots = materialised(jax.nn.one_hot(ranks, width, dtype=known.dtype, axis=0))
        gaps = sum(slots[j] * means[:, j, None] for j in range(width))
    return known + gaps, log_det.reshape(rows, k).T / 2


def _summed_covariances(width: int, missing: Array, precision: Array, shares: Array) -> Array:
    if not width:
        return jnp.zeros_like(precision)
    (k, d, _), (_, places) = precision.shape, _gaps(width, missing)
    terms = (_inverse(precision, places)[0] * shares.T.ravel()).reshape(width, width, -1, k)
    total = jnp.zeros((d + 1, d + 1, k), shares.dtype)
    total = total.at[places[:, None], places].add(terms, mode="clip")
    return jnp.moveaxis(total[:d, :d], -1, 0)


def _gaps(width: int, missing: Array) -> tuple[Array, Array]:
    """Each gap's rank in its row, or −1; and the column of each row's j-th gap, or ``d``."""
    d = len(missing)
    counts = matmul(jnp.tri(d, dtype=jnp.float32), missing.astype(jnp.float32)).astype(jnp.int32)
    places = jnp.sum(counts <= jnp.arange(width)[:, None, None], 1, jnp.int32)
    return jnp.where(missing, counts - 1, -1), places


def _inverse(precision: Array, places: Array) -> tuple[Array, Array]:
    """``P_mm⁻¹`` as ``(width, width, rows·k)``, by the sweep operator, and ``log det P_mm``."""
    (k, d, _), width = precision.shape, len(places)
    identity = jnp.eye(width, dtype=precision.dtype)[..., None]
    if width == 1:  # The diagonal is 1.
        ones = jnp.ones(places.size * k, precision.dtype)
        return ones[None, None], 0 * ones
    # A row with fewer gaps is padded with further, independent columns.
    places = jnp.where(places < d, places, d + jnp.arange(width)[:, None])
    padded = jnp.tile(jnp.eye(d + width, dtype=precision.dtype)[..., None], k)
    padded = padded.at[:d, :d].set(jnp.moveaxis(precision, 0, -1))
    block = padded.at[places[:, None], places].get(mode="clip").reshape(width, width, -1)

    def sweep(block: Array, i: Array) -> tuple[Array, Array]:
        pivot = jnp.maximum(block[i, i], jnp.finfo(block.dtype).eps)
        row, unit = block[i] - identity[i], identity[i]
        row, scaled, corner = materialised((row, row / pivot, 2 * unit * unit[:, None]))
        return block - row * scaled[:, None] - corner, jnp.log(pivot)

    block, logs = lax.scan(sweep, block, jnp.arange(width), unroll=width <= _FEW_GAPS)
    return -block, logs.sum(0)


def _unit_precision(whitening: Array) -> tuple[Array, Array]:
    """The roots of the precision's diagonal, and the precision in those units."""
    largest = jnp.abs(lax.stop_gradient(whitening)).max(1)
    units = largest * jnp.linalg.norm(whitening / largest[:, None], axis=1)
    scaled = whitening / units[:, None]
    return units, matmul(scaled.mT, scaled)


def _by_width(fn: Callable[..., Any], missing: Array, *args: Array) -> Any:
    """``fn(width, missing, *args)``, for the least width that holds every row's gaps."""
    largest, most = len(missing) - 1, missing.sum(0).max()
    widths = [width for width in _WIDTHS if width < largest]
    index = sum((~for_all(most <= width)).astype(int) for width in widths)
    return lax.switch(index, [partial(fn, width) for width in [*widths, largest]], missing, *args)
