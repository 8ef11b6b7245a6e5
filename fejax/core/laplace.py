"""A fast Laplace transform (Rokhlin 1988): ``Σ p·f(gap/T)`` for many ``T`` from one pass.

Every such sum depends on the states only through how their weight is spread over the gap. So the
gaps are binned by their float's leading bits, and each bin is replaced by the two levels that have
its first four moments (Gauss's rule). A bin is at most 1/128 of its gap wide, which leaves an error
below ``1e-10·(gap/T)⁴`` of its term, and none if it holds at most two distinct gaps.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base.numerics import difference
from fejax._base.platform import in_float64

# A float32 is a sign, 8 bits of octave, 7 of bin and 16 of place within the bin.
_OCTAVES, _BINS, _PLACE_BITS = 2**8, 2**7, 16
_LAST_PLACE = 2**_PLACE_BITS - 1
# States that are scattered at once. Their terms stay in the cache.
_BLOCK = 2**12


class Levels(NamedTuple):
    """Weighted gaps that stand for all the states. Only the first ``num_octaves`` have weight."""

    gap: Array
    weight: Array
    num_octaves: Array

    @classmethod
    def of(cls, axis: int, loss: Array, least: Array, prior: Array | None) -> "Levels":
        """The levels of float32 losses. Without a prior, each state weighs 1."""
        shape = jnp.broadcast_shapes(loss.shape, least.shape)

        def rows(a: Array) -> Array:
            a = jnp.broadcast_to(a, (*shape[:axis], a.shape[axis], *shape[axis:][1:]))
            return jnp.moveaxis(a, axis, -1).reshape(-1, a.shape[axis])

        levels = lax.map(in_float64(_levels), jax.tree.map(rows, (loss, least, prior)))
        batch = np.delete(shape, axis).tolist()
        return cls(*(jnp.moveaxis(a.reshape(*batch, -1), -1, axis) for a in levels))

    def sum(self, fn: Callable[[Array, Array], Any], axis: int) -> Any:
        """Add up ``fn(gap, weight)``, a pytree of sums, over the octaves that have weight."""

        def term(octave: Any) -> Any:
            part = partial(lax.dynamic_slice_in_dim, start_index=octave * 2 * _BINS, axis=axis)
            return fn(*(part(a, slice_size=2 * _BINS) for a in (self.gap, self.weight)))

        def add(octave: Array, total: Any) -> Any:
            return jax.tree.map(jnp.add, total, term(octave))

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, 0))
        return lax.fori_loop(0, self.num_octaves.max(), add, zeros)


def _levels(row: tuple[Array, Array, Array | None]) -> tuple[Array, Array, Array]:
    table = _bin_moments(*row).reshape(_OCTAVES, _BINS, 4)
    is_empty = jnp.all(table[..., 0] == 0, 1)
    octaves = jnp.argsort(is_empty, stable=True).astype(jnp.int32)
    weight, *raw = jnp.unstack(table[octaves], axis=-1)
    mean, square, cube = (moment / jnp.where(weight == 0, 1, weight) for moment in raw)
    variance = square - mean**2
    # Below this the variance is rounding, and the two levels would be the same float.
    is_spread = variance > 1e-2
    tilt = (cube - mean * (3 * variance + mean**2)) / (2 * variance)
    reach = jnp.sqrt(tilt**2 + variance)
    side = np.array([-1.0, 1.0])[:, None, None]
    place = mean + jnp.where(is_spread, tilt + side * reach, 0)
    share = jnp.where(is_spread, 1 - side * tilt / reach, 1 - side) / 2
    start = (octaves[:, None] * _BINS + jnp.arange(_BINS, dtype=jnp.int32)) << _PLACE_BITS
    bits = start + jnp.clip(jnp.round(place), 0, _LAST_PLACE).astype(jnp.int32)
    gap = jnp.where(weight == 0, 0, lax.bitcast_convert_type(bits, jnp.float32))
    gap, weight = (a.swapaxes(0, 1).ravel() for a in (gap, (weight * share).astype(jnp.float32)))
    return gap, weight, jnp.sum(~is_empty, dtype=jnp.int32)


def _bin_moments(loss: Array, least: Array, prior: Array | None) -> Array:
    """``Σ p·placeᵏ`` in each bin. A scatter adds in order, so in float32 it would drift."""
    rows = min(_BLOCK, len(loss))

    def add_block(table: Array, start: Array) -> tuple[Array, None]:
        # Slices are clamped, so the last block overlaps the one before it.
        block = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=rows)
        is_new = jnp.arange(rows, dtype=jnp.int32) >= start + rows - len(loss)
        weight = jnp.where(is_new, 1 if prior is None else block(prior), 0).astype(jnp.float64)
        bits = lax.bitcast_convert_type(jnp.abs(difference(block(loss), least)), jnp.int32)
        place, power = (bits & _LAST_PLACE).astype(jnp.float64)[:, None], jnp.arange(4)
        terms = jnp.where(power % 2, place, 1) * jnp.where(power > 1, place**2, 1)
        bins = table.at[bits >> _PLACE_BITS]
        return bins.add(weight[:, None] * terms, mode="promise_in_bounds"), None

    starts = jnp.arange(0, len(loss), rows, dtype=jnp.int32)
    return lax.scan(add_block, jnp.zeros((_OCTAVES * _BINS, 4), jnp.float64), starts)[0]
