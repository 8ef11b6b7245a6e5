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
from fejax._base.inputs import Numbers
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

    values: Numbers
    centre: Any = 0.0
    scale: Any = 1.0

    @property
    def shape(self) -> tuple[int, ...]:
        """The numbers of states and of features."""
        return self.values.shape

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
        if self.values.size > _LARGEST_COPY or self.shape[1] > self.shape[0]:
            return self
        # As a product, the transpose is made once. XLA would repeat a plain one for each use.
        return _Packed(matmul(jnp.diag(self.scale), (self.values - self.centre).T))

    def scores(self, multipliers: Array) -> Array:
        """``z @ multipliers``."""
        # Were the centre constant, XLA would lift a centred copy of the matrix out of the loop.
        centre = self.centre + 0 * lax.stop_gradient(multipliers)
        return jnp.sum((self.values - centre) * (self.scale * multipliers), -1)

    def sum(self, weights: Array, fn: Elementwise = identity) -> Array:
        """``weights @ z``, or of its square, accurate enough for a Newton direction."""
        return self._sums(weights, fn)[0]

    def mean_and_spread(self, probs: Array) -> list[Array]:
        """``probs @ z``, to full accuracy, and ``probs @ |z|``."""
        return self._sums(probs, identity, jnp.abs)

    def _sums(self, weights: Array, *functions: Elementwise) -> list[Array]:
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

    def sum(self, weights: Array, fn: Elementwise = identity) -> Array:
        return matmul(fn(self.values), weights)

    def mean_and_spread(self, probs: Array) -> list[Array]:
        return [jnp.sum(self.values * probs, -1), self.sum(probs, jnp.abs)]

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

    def centred_on(self, centre: Array) -> Self:
        largest = jax.ops.segment_max(jnp.abs(self.values), self.columns, self.shape[1])
        size = lax.stop_gradient(jnp.maximum(largest, jnp.abs(centre)))
        return self.replace(centre=centre, scale=1 / positive_or_one(size))

    def packed(self) -> Features:
        values = self.values * _take(self.scale, self.columns)
        return self.replace(values=values, centre=self.centre * self.scale, scale=1.0)

    def scores(self, multipliers: Array) -> Array:
        multipliers = multipliers * self.scale
        terms = self.values * _take(multipliers, self.columns)
        total = jax.ops.segment_sum(terms, self.rows, self.shape[0])
        return total - jnp.sum(self.centre * multipliers)

    def sum(self, weights: Array, fn: Elementwise = identity) -> Array:
        centre = jnp.broadcast_to(self.centre, self.shape[1])
        if fn is identity:
            total = self._by_column(_take(weights, self.rows) * self.values)
            return (total - centre * weights.sum()) * self.scale
        entries = fn(self.values - _take(centre, self.columns)) - _take(fn(centre), self.columns)
        total = self._by_column(_take(weights, self.rows) * entries)
        return (total + fn(centre) * weights.sum()) * fn(self.scale)

    def mean_and_spread(self, probs: Array) -> list[Array]:
        # A scatter adds in order, so it is given multiples of a unit that add without rounding.
        terms = _take(probs, self.rows) * self.values
        magnitude = self._by_column(jnp.abs(terms))
        limits, (_, exponent) = jnp.finfo(terms.dtype), jnp.frexp(magnitude)
        unit = jnp.maximum(jnp.ldexp(4 * limits.eps, exponent), limits.tiny)
        multiples = terms / _take(unit, self.columns)
        whole = jnp.round(multiples)
        total = self._by_column(whole) * unit + self._by_column(multiples - whole) * unit
        # The centre is taken off after the sum, so rounding is relative to both.
        mean, spread = total - self.centre * probs.sum(), magnitude + jnp.abs(self.centre)
        return [mean * self.scale, spread * self.scale]

    def _by_column(self, terms: Array) -> Array:
        return jax.ops.segment_sum(terms, self.columns, self.shape[1])


def _take(values: Array, indices: Array) -> Array:
    return values.at[indices].get(mode="clip", wrap_negative_indices=False)
