"""The feature matrix, as the few products that Newton's method needs.

Each acts on ``z = (features − centre) · scale``, which is near 0 where the weight lies, so that
neither the features' origin nor their units reach the arithmetic.
"""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from fejax._base.blocks import block_rows, blocked_sum, on_cpu
from fejax._base.numerics import matmul, positive_or_one
from fejax._base.records import Record, static

# A matrix of up to this many entries is worth a centred, transposed copy, which stays in cache.
_LARGEST_COPY = 2**20
# Rows that are read to learn the size of a column.
SAMPLE_ROWS = 512
# A product adds its terms in order, with an error that grows as their number does.
_LONGEST_SUM = 1024

Elementwise = Callable[[Array], Array]


def identity(z: Array) -> Array:
    return z


class Features(Record):
    """States in rows, features in columns."""

    values: Array
    centre: Any = 0.0
    scale: Any = 1.0

    @property
    def shape(self) -> tuple[int, ...]:
        """The numbers of states and of features."""
        return self.values.shape

    @property
    def resolution(self) -> Any:
        """What the rounding in a mean of ``z`` is relative to, beyond the mean of ``|z|``."""
        return 0.0

    def centred_on(self, centre: Array) -> Self:
        """The same features about ``centre``, scaled to a size near 1."""
        sample = self.every(-(-self.shape[0] // SAMPLE_ROWS)).values
        size = jnp.max(jnp.abs(lax.stop_gradient(sample) - centre), 0)
        return self.replace(centre=centre, scale=1 / positive_or_one(size))

    def every(self, stride: int) -> Self:
        """One state in each ``stride``."""
        return self.replace(values=self.values[::stride])

    def packed(self) -> "Features":
        """The fastest form to multiply by many times."""
        if self.values.size > _LARGEST_COPY:
            return self
        return _Packed(self._centred(self.values).T)

    def scores(self, multipliers: Array) -> Array:
        """``z @ multipliers``."""
        return jnp.sum((self.values - self.centre) * (self.scale * multipliers), -1)

    def sums(self, weights: Array, *functions: Elementwise) -> list[Array]:
        """``weights @ fn(z)`` for each function."""

        def block(values: Array, weights: Array) -> list[Array]:
            return [matmul(weights, fn(self._centred(values))) for fn in functions]

        rows = _LONGEST_SUM if on_cpu() else block_rows(self.shape[1])
        return blocked_sum(block, self.values, weights, rows=rows)

    def gram(self, weights: Array) -> Array:
        """``zᵀ · diag(weights) · z``."""

        def block(values: Array, weights: Array) -> Array:
            rows = self._centred(values) * jnp.sqrt(weights)[:, None]
            return matmul(rows.T, rows)

        return blocked_sum(block, self.values, weights, rows=block_rows(self.shape[1]))

    def _centred(self, values: Array) -> Array:
        return (values - self.centre) * self.scale


class _Packed(Features):
    """``values`` holds ``zᵀ``."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape[::-1]

    def every(self, stride: int) -> Self:
        return self.replace(values=self.values[:, ::stride])

    def scores(self, multipliers: Array) -> Array:
        return matmul(multipliers, self.values)

    def sums(self, weights: Array, *functions: Elementwise) -> list[Array]:
        return [jnp.sum(fn(self.values) * weights, -1) for fn in functions]

    def gram(self, weights: Array) -> Array:
        columns = self.values * jnp.sqrt(weights)
        return matmul(columns, columns.T)


class SparseFeatures(Features):
    """``values`` holds the entries that are not zero; centring is left implicit.

    Attributes:
        rows: The state of each entry.
        columns: Its feature.
        size: The matrix's shape.
    """

    rows: Any = None
    columns: Any = None
    size: tuple[int, ...] = static(default=())

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size

    @property
    def resolution(self) -> Any:
        return jnp.abs(self.centre * self.scale)

    def centred_on(self, centre: Array) -> Self:
        largest = jax.ops.segment_max(jnp.abs(self.values), self.columns, self.shape[1])
        size = lax.stop_gradient(jnp.maximum(largest, jnp.abs(centre)))
        return self.replace(centre=centre, scale=1 / positive_or_one(size))

    def packed(self) -> Features:
        centre = self.centre * self.scale
        return self.replace(values=self.values * self.scale[self.columns], centre=centre, scale=1.0)

    def scores(self, multipliers: Array) -> Array:
        multipliers = multipliers * self.scale
        terms = self.values * multipliers[self.columns]
        total = jax.ops.segment_sum(terms, self.rows, self.shape[0])
        return total - jnp.sum(self.centre * multipliers)

    def sums(self, weights: Array, *functions: Elementwise) -> list[Array]:
        centre, scale = (jnp.broadcast_to(a, self.shape[1]) for a in (self.centre, self.scale))
        entries = (self.values - centre[self.columns]) * scale[self.columns]

        def total(fn: Elementwise) -> Array:
            at_zero = fn(-centre * scale)
            changes = weights[self.rows] * (fn(entries) - at_zero[self.columns])
            return self._column_sums(changes) + at_zero * weights.sum()

        return [total(fn) for fn in functions]

    def _column_sums(self, terms: Array) -> Array:
        """A scatter adds in order, so it is given multiples of a unit that add without rounding."""
        magnitude = jax.ops.segment_sum(jnp.abs(terms), self.columns, self.shape[1])
        _, exponent = jnp.frexp(lax.stop_gradient(magnitude))
        limits = jnp.finfo(terms.dtype)
        unit = jnp.maximum(jnp.ldexp(4 * limits.eps, exponent), limits.tiny)[self.columns]
        coarse = jnp.round(lax.stop_gradient(terms) / unit) * unit
        parts = jnp.stack([coarse, terms - coarse], -1)
        return jax.ops.segment_sum(parts, self.columns, self.shape[1]).sum(-1)
