"""The feature matrix, as the few products that Newton's method needs.

Each acts on ``z = (features − centre) · scale``, which is near 0 where the weight lies, so that
neither the features' origin nor their units reach the arithmetic.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import inputs, labels, padding
from fejax._base.blocks import blocked_map, blocked_sum
from fejax._base.derivatives import with_derivatives_of
from fejax._base.inputs import Numbers
from fejax._base.numerics import matmul, namespace, positive_or_one, without_gradient
from fejax._base.platform import block_rows, kept_in_loop, on_cpu, transposed, weighted_sum
from fejax._base.records import Record, static
from fejax._base.sharding import sum_of_shards
from fejax._base.standard import middle_row

# A matrix of up to this many entries is worth a centred, transposed copy, which stays in cache.
_LARGEST_COPY = 2**20
# Rows that are read to learn the size of a column.
_SAMPLE_ROWS = 512
# A product adds its terms in order, with an error that grows as their number does.
_LONGEST_SUM = 1024
_PRODUCTS_PER_STEP = 16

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

    @property
    def work(self) -> int:
        """About how many values a Newton step computes from the matrix."""
        return self.values.size * (1 + min(self.shape[1], 512) // 64)

    @property
    def width(self) -> int:
        """About how many values a state has."""
        return self.shape[1]

    @property
    def is_small(self) -> bool:
        """Whether it is worth a centred, transposed copy."""
        return self.values.size <= _LARGEST_COPY and self.shape[1] <= self.shape[0]

    def padded(self, length: int) -> Self:
        """With further states, on the host."""
        return self.replace(values=padding.extended(self.values, length))

    def centred_on(self, centre: Array) -> Self:
        """The same features about ``centre``, scaled to a size near 1."""
        sample = self.every(-(-self.shape[0] // _SAMPLE_ROWS)).values
        size = abs(without_gradient(sample) - centre).max(0)
        return self.replace(centre=centre, scale=1 / positive_or_one(size))

    def every(self, stride: int) -> Self:
        """One state in each ``stride``."""
        return self.replace(values=self.values[::stride])

    def packed(self) -> "Features":
        """The fastest form to multiply by many times."""
        return _Packed(transposed(self._centred(self.values))) if self.is_small else self

    def scores(self, multipliers: Array) -> Array:
        """``z @ multipliers``."""
        if self.values.size <= _LARGEST_COPY or not on_cpu():
            return self._fused_scores(multipliers)
        # By blocks, the centred matrix stays in the cache, and is never stored whole.
        scaled, rows = self.scale * multipliers, block_rows(4 * self.shape[1])
        scores = blocked_map(lambda x: matmul(x - self.centre, scaled), self.values, rows, axis=0)
        return with_derivatives_of(Features._fused_scores, scores, self, multipliers)

    def _fused_scores(self, multipliers: Array) -> Array:
        centre = kept_in_loop(self.centre, multipliers)
        return jnp.sum((self.values - centre) * (self.scale * multipliers), -1)

    def sum(self, weights: Array, fn: Elementwise = identity) -> Array:
        """``weights @ z``, or of its square, accurate enough for a Newton direction."""
        return self._sums(weights, fn)[0]

    def mean_and_spread(self, probs: Array) -> list[Array]:
        """``probs @ z``, to full accuracy, and ``probs @ |z|``."""
        return self._sums(probs, identity, jnp.abs)

    def _sums(self, weights: Array, *functions: Elementwise) -> list[Array]:
        def block(values: Array, weights: Array) -> list[Array]:
            return [weighted_sum(fn(self._centred(values)), weights, 0) for fn in functions]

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
        return weighted_sum(self.values, multipliers, 0)

    def sum(self, weights: Array, fn: Elementwise = identity) -> Array:
        return weighted_sum(fn(self.values), weights, 1)

    def mean_and_spread(self, probs: Array) -> list[Array]:
        return [(self.values * probs).sum(-1), self.sum(probs, abs)]

    def gram(self, weights: Array) -> Array:
        columns = self.values * namespace(weights).sqrt(weights)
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
    def work(self) -> int:
        return _PRODUCTS_PER_STEP * self.values.size

    @property
    def width(self) -> int:
        return -(-self.values.size // self.shape[0])

    def padded(self, length: int) -> Self:
        count = 1 << max(self.values.size - 1, 0).bit_length()
        entries = padding.extended((self.values, self.rows, self.columns), count, 0)
        return self.replace(
            values=entries[0], rows=entries[1], columns=entries[2], size=(length, self.shape[1])
        )

    def centred_on(self, centre: Array) -> Self:
        largest = jax.ops.segment_max(jnp.abs(self.values), self.columns, self.shape[1])
        size = lax.stop_gradient(jnp.maximum(largest, jnp.abs(centre)))
        return self.replace(centre=centre, scale=1 / positive_or_one(size))

    def packed(self) -> Features:
        values = self.values * _take(self.scale, self.columns)
        return self.replace(values=values, centre=self.centre * self.scale, scale=1.0)

    def scores(self, multipliers: Array) -> Array:
        multipliers = multipliers * self.scale
        terms = self.values * _shared(multipliers, self.columns)
        return self._by_state(terms) - jnp.sum(self.centre * multipliers)

    def sum(self, weights: Array, fn: Elementwise = identity) -> Array:
        centre = jnp.broadcast_to(self.centre, self.shape[1])
        if fn is identity:
            total = self._by_column(self._at_entries(weights) * self.values)
            return (total - centre * weights.sum()) * self.scale
        entries = fn(self.values - _take(centre, self.columns)) - _take(fn(centre), self.columns)
        total = self._by_column(self._at_entries(weights) * entries)
        return (total + fn(centre) * weights.sum()) * fn(self.scale)

    def mean_and_spread(self, probs: Array) -> list[Array]:
        terms = self._at_entries(probs, is_exact=True) * self.values
        total, magnitude = _segment_sums(terms, self.columns, self.shape[1], is_exact=True)
        # The centre is taken off after the sum, so rounding is relative to both.
        mean, spread = total - self.centre * probs.sum(), magnitude + jnp.abs(self.centre)
        return [mean * self.scale, spread * self.scale]

    def in_scipy(self) -> Any:
        """The matrix in float64, without the entries that pad one of JAX's."""
        return _compressed(self.values, self.rows, self.columns, self.shape)

    def _at_entries(self, weights: Array, is_exact: bool = False) -> Array:
        """The weight that each entry bears."""
        return _take(weights, self.rows)

    def _by_state(self, terms: Array) -> Array:
        return jax.ops.segment_sum(terms, self.rows, self.shape[0])

    def _by_column(self, terms: Array) -> Array:
        return _segment_sums(terms, self.columns, self.shape[1])[0]


class Tabulated(SparseFeatures):
    """Each state lies in one cell of each of a few tables, and has the features of those cells.

    The sparse matrix has a row for each cell, so the states are read once for each table.

    Attributes:
        cells: For each table, each state's cell. Cells are numbered across all tables.
        num_cells: Their number.
    """

    cells: tuple[Array, ...] = ()
    num_cells: int = static(default=0)

    @property
    def work(self) -> int:
        return super().work + _PRODUCTS_PER_STEP * len(self.cells) * self.shape[0]

    def padded(self, length: int) -> Self:
        return self.replace(
            cells=padding.extended(self.cells, length), size=(length, self.shape[1])
        )

    def in_scipy(self) -> Any:
        (count, width), cells = self.shape, np.stack(self.cells, 1).ravel()
        states = np.arange(count).repeat(len(self.cells))
        members = _compressed(np.ones(len(cells)), states, cells, (count, self.num_cells))
        return members @ _compressed(self.values, self.rows, self.columns, (self.num_cells, width))

    def _at_entries(self, weights: Array, is_exact: bool = False) -> Array:
        sums = (_segment_sums(weights, cells, self.num_cells, is_exact)[0] for cells in self.cells)
        return _take(reduce(jnp.add, sums), self.rows)

    def _by_state(self, terms: Array) -> Array:
        by_cell = jax.ops.segment_sum(terms, self.rows, self.num_cells)
        return reduce(jnp.add, (_shared(by_cell, cells) for cells in self.cells))


def as_features(features: Any) -> tuple[Features, Any]:
    """The matrix, and the origin that was taken from it if it is float64 on the host."""
    if isinstance(features, Features):
        return features, None
    if hasattr(type(features), "tocoo"):
        entries = features.tocoo()
        values = inputs.as_array("features", entries.data)
        return _sparse(values, entries.row, entries.col, entries.shape), None
    if is_sparse(features):
        entries = features.to_bcoo() if hasattr(features, "to_bcoo") else features
        entries = entries.update_layout(n_batch=0, n_dense=0) if entries.n_sparse < 2 else entries
        is_direct = padding.is_direct(entries)
        rows, columns = (np.asarray(entries.indices) if is_direct else entries.indices).T
        return _sparse(entries.data, rows, columns, entries.shape), None
    # Finiteness is checked by the solver, which reads every value anyway.
    values = inputs.as_columns("features", features, check_finite=False)
    if not inputs.is_narrowed(values):
        return Features(values), None
    origin = middle_row(values)
    centred = np.empty(values.shape, np.float32)
    return Features(np.subtract(values, origin.astype(np.float64), out=centred)), origin


def row_labels(*values: Any) -> Any:
    """The index of the first pandas object among the values, or in a pair of them."""
    pairs = (v if isinstance(v, (tuple, list)) and len(v) == 2 else [v] for v in values)
    indexes = (labels.rows_of(value) for pair in pairs for value in pair)
    return next((index for index in indexes if index is not None), None)


def as_new_features(name: str, rows: Any, count: int, columns: labels.Labels) -> tuple:
    """`as_features` for further rows of a fit that had ``count`` features with these names."""
    if not is_sparse(rows):
        rows = labels.as_new_rows(name, rows, (count,), columns)
    matrix, origin = as_features(rows)
    if matrix.shape[1:] != (count,):
        raise ValueError(
            f"{name} has shape {matrix.shape}, but the fit has {count} features. Pass one row for "
            "each point."
        )
    return matrix, origin


def is_sparse(features: Any) -> bool:
    """Whether a matrix is stored as its entries that are not zero."""
    # By their methods, since importing SciPy's and JAX's takes half a second.
    return any(hasattr(type(features), name) for name in ("tocoo", "to_bcoo", "update_layout"))


def _sparse(values: Numbers, rows: Any, columns: Any, shape: tuple[int, ...]) -> SparseFeatures:
    return SparseFeatures(values, rows=rows, columns=columns, size=tuple(shape))


def _compressed(values: Any, rows: Any, columns: Any, shape: tuple[int, ...]) -> Any:
    import scipy.sparse  # Here, since it takes longer than all the rest of `maxent`.

    if not (is_inside := (rows < shape[0]) & (columns < shape[1])).all():
        values, rows, columns = values[is_inside], rows[is_inside], columns[is_inside]
    return scipy.sparse.csr_array((values.astype(float), (rows, columns)), shape)


def _segment_sums(terms: Array, segments: Array, size: int, is_exact: bool = False) -> list[Array]:
    """The sum in each segment, and if it is to be exact also that of the magnitudes.

    A scatter adds in order, with an error that grows with the number of terms. So each run of them
    goes to its own copy of the sums, and an exact sum takes integer multiples of a small unit.
    """

    def of_shard(terms: Array, segments: Array) -> list[Array]:
        count, places = _in_copies(segments, size)
        terms = jnp.where(segments < size, terms, 0)  # JAX pads its matrices with such entries.

        def add(terms: Array) -> Array:
            return jax.ops.segment_sum(terms, places, count * size).reshape(count, size).sum(0)

        if not is_exact:
            return [add(terms)]
        magnitude, limits = add(jnp.abs(terms)), jnp.finfo(terms.dtype)
        unit = jnp.maximum(magnitude * 2.0 ** (2 - limits.bits), limits.tiny)
        multiples = terms / _take(unit, segments)
        whole = jnp.round(multiples)
        total = add(whole.astype(f"int{limits.bits}")).astype(terms.dtype) + add(multiples - whole)
        return [total * unit, magnitude]

    return sum_of_shards(of_shard, terms, segments)


def _in_copies(indices: Array, size: int) -> tuple[int, Array]:
    """How many copies of ``size`` values there are, and each index's place among them."""
    run = max(4 * _LONGEST_SUM, 8 * size)
    starts = jnp.arange(len(indices)) // run * size
    return max(-(-len(indices) // run), 1), starts + jnp.clip(indices, 0, size - 1)


def _shared(values: Array, indices: Array) -> Array:
    """`_take`, where many indices are alike, so that its gradient is a long scatter."""

    def from_copies(values: Array, indices: Array) -> Array:
        count, places = _in_copies(indices, len(values))
        return _take(jnp.tile(values, count), places)

    return with_derivatives_of(from_copies, _take(values, indices), values, indices)


def _take(values: Array, indices: Array) -> Array:
    return values.at[indices].get(mode="clip", wrap_negative_indices=False)
