"""A family for rows that have gaps or known labels, both of which ride in the data.

A missing cell is NaN, and a last column holds each row's label, or −1. So blocks, samples and
chunks of a chain carry them with no code of their own. A label makes every other component's loss
infinite, which removes it from the E-step at any temperature.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import host
from fejax._base.inputs import PyTree
from fejax._base.numerics import matmul, namespace, positive_or_one
from fejax._base.records import Record, static
from fejax.latent._engine.probabilities import LEAST_PROBABILITY, Factored


class PartlyKnown(Record):
    """Stands for ``family`` during a computation. What reads no data goes straight to it.

    Attributes:
        num_active: How many components are in use, if the rest only pad the model.
    """

    family: Any
    num_active: Array | None = None
    has_gaps: bool = static(default=False)
    has_labels: bool = static(default=False)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "family":
            raise AttributeError(name)
        return getattr(self.family, name)

    def loss(self, params: PyTree, data: Array) -> Array:
        loss = self.family._marginal_loss(params, *self._cells(data))
        return self._restricted(loss, data)

    def statistics(self, params: PyTree, data: Array, responsibilities: Array) -> PyTree:
        cells, observed = self._cells(data)
        return self.family._marginal_statistics(params, cells, responsibilities, observed)

    def impute(self, params: PyTree, data: Array, responsibilities: Array) -> Array:
        cells, observed = self._cells(data)
        return self.family.impute(params, cells, responsibilities, observed)

    def init(self, key: Array, data: Array, responsibilities: Array) -> PyTree:
        shares = _labelled(responsibilities, data[:, -1]) if self.has_labels else responsibilities
        xp, is_active = namespace(shares), active(self, shares.shape[1])
        # A component with no rows of its own starts from all of them, and a spare as the first.
        is_empty = (shares.sum(0) < LEAST_PROBABILITY) & is_active
        shares = xp.where(is_empty, 1e-3 * shares.sum(1, keepdims=True), shares)
        params = self.family.init(key, self._filled(data, shares), shares)
        if self.num_active is None or xp is np:
            return params
        return jax.tree.map(lambda leaf: jnp.where(is_active, leaf.T, leaf[:1].T).T, params)

    def prepare(self, data: Array, weights: Array) -> Self:
        filled = self._filled(data, weights[:, None])
        return self.replace(family=self.family.prepare(filled, weights))

    def features(self, data: Array, weights: Array) -> Array:
        return self.family.features(self._filled(data, weights[:, None]), weights)

    def collapsed(self, params: PyTree) -> Array | None:
        marks = self.family.collapsed(params)
        return None if marks is None else marks & active(self, len(marks))[:, None]

    def shortcut(self, params: PyTree) -> tuple[Array, Self] | None:
        found = None if self.has_gaps else self.family.shortcut(params)
        return found and (found[0], self.replace(family=found[1]))

    def scratch(self, num_components: int, num_columns: int) -> int:
        scratch = self.family._scratch_with_gaps if self.has_gaps else self.family.scratch
        return scratch(num_components, num_columns - self.has_labels)

    def _for_block(self, params: PyTree, data: Array, observed: None) -> Self:
        return self.replace(family=self.family._for_block(params, *self._cells(data)))

    def _constants(self, data: Array) -> Array:
        return self.family._constants(*self._cells(data))

    def _factored(self, params: PyTree, data: Array) -> Factored:
        loss, factor = self.family._factored(params, *self._cells(data))
        return Factored(self._restricted(loss, data), factor)

    def _supports(self, columns: Array) -> Array:
        cells = columns[:-1] if self.has_labels else columns
        return self.family._supports(cells) | (self.has_gaps & (cells != cells))

    def _remoteness(self, data: Array, weights: Array) -> Array:
        remoteness = self.family._remoteness(self._filled(data, weights[:, None]), weights)
        if not self.has_labels:
            return remoteness
        # Without its few labelled rows, a sample would not know which component is which.
        is_known = (data[:, -1] >= 0).astype(weights.dtype)
        return (remoteness + is_known / positive_or_one(matmul(is_known, weights))) / 2

    def _cells(self, data: Array) -> tuple[Array, Array | None]:
        """The data with 0 in its gaps, and which cells are observed."""
        cells = data[..., :-1] if self.has_labels else data
        if not self.has_gaps:
            return cells, None
        return namespace(cells).where(cells != cells, 0, cells), cells == cells

    def _restricted(self, loss: Array, data: Array) -> Array:
        slots, label = jnp.arange(loss.shape[1]), data[:, -1:]
        is_allowed = (label == -1) | (label == slots) if self.has_labels else True
        is_allowed &= self.num_active is None or slots < self.num_active
        return jnp.where(is_allowed, loss, jnp.inf)

    def _filled(self, data: Array, shares: Array) -> Array:
        """For starts: a gap takes the value of its column that is nearest its cluster's mean."""
        xp = namespace(data)
        cells, observed = self._cells(data)
        if observed is None:
            return cells

        def typical(share: Array) -> Array:
            weights = share[:, None] * observed
            # A cluster that never shows a column borrows from the others.
            weights = xp.where(weights.any(0), weights, shares.sum(1, keepdims=True) * observed)
            mean = xp.sum(weights * cells, 0) / positive_or_one(weights.sum(0))
            nearest = xp.argmin(xp.where(weights > 0, xp.abs(cells - mean), np.inf), 0)
            return cells[nearest, xp.arange(cells.shape[1])]

        return xp.where(observed, cells, host.in_turn(typical, shares.T)[shares.argmax(1)])


def has_gaps(family: Any) -> bool:
    """Whether NaN marks missing cells for this family."""
    return isinstance(family, PartlyKnown) and family.has_gaps


def wrapped(family: Any) -> PartlyKnown:
    """The family as a `PartlyKnown`."""
    return family if isinstance(family, PartlyKnown) else PartlyKnown(family)


def num_active(family: Any) -> Any:
    """How many components are in use, or None if the model is not padded."""
    return family.num_active if isinstance(family, PartlyKnown) else None


def active(family: Any, size: int) -> Any:
    """Which of ``size`` components are in use."""
    count = num_active(family)
    return np.arange(size) < (size if count is None else count)


def evenly(family: Any, size: int, dtype: Any) -> Any:
    """The uniform distribution over those."""
    is_active = active(family, size).astype(dtype)
    return is_active / is_active.sum()


def with_spares(components: PyTree, size: int) -> PyTree:
    """Components on the host, and copies of the first up to ``size``."""
    return jax.tree.map(
        lambda leaf: leaf[np.arange(size) * (np.arange(size) < len(leaf))], components
    )


def plain(tree: Any) -> Any:
    """A result with the user's own family back in it."""

    def is_wrapped(node: Any) -> bool:
        return isinstance(node, PartlyKnown)

    return jax.tree.map(lambda n: n.family if is_wrapped(n) else n, tree, is_leaf=is_wrapped)


def _labelled(shares: Array, label: Array) -> Array:
    """Clusters renumbered to agree with the labels, greedily, and those rows put in their own."""
    xp, slots = namespace(shares), np.arange(shares.shape[1])
    known = (label[:, None] == slots).astype(shares.dtype)

    def match(_: Any, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        overlap, order = carry
        own, cluster = divmod(overlap.argmax(), len(slots))
        is_taken = (slots == own)[:, None] | (slots == cluster)
        return xp.where(is_taken, -1, overlap), xp.where(slots == own, cluster, order)

    _, order = host.repeat(len(slots), match, (matmul(known.T, shares), xp.arange(len(slots))))
    return xp.where(label[:, None] >= 0, known * shares.sum(1, keepdims=True), shares[:, order])
