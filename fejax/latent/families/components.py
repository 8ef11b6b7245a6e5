"""The parameters of Gaussian components, and the moments of data about them.

Moments are those of ``z = W·(x − μ)``, each component's own whitened deviation. The second is
near the identity, so nothing cancels however tight, distant or correlated a cluster is.
"""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import triangular
from fejax._base.numerics import einsum, matmul, namespace, two_sum, without_gradient
from fejax._base.platform import products_of_rows
from fejax._base.results import Result, per_member
from fejax.core.gaussian import DiagonalGaussian, FullGaussian

# One product serves all components while that costs them fewer roundings than this.
_MOST_ROUNDINGS = 128


class GaussianComponents(Result):
    """The parameters of ``k`` Gaussians. `Gaussian.components` builds them.

    Attributes:
        means: Shape ``(k, d)``.
        whitening: The inverse Cholesky factors ``(k, d, d)``, or one over the scales ``(k, d)``.
        remainder: What rounding took from the means, which matters when they are far from 0.
    """

    means: Array
    whitening: Array
    remainder: Array = dataclasses.field(repr=False)

    @property
    def sweep_shape(self) -> tuple[int, ...]:
        return np.shape(self.means)[:-2]

    @property
    @per_member
    def scales(self) -> Array:
        """The Cholesky factors ``(k, d, d)``, or the standard deviations ``(k, d)``."""
        if self.whitening.ndim == 2:
            return 1 / self.whitening
        return triangular.inverse(self.whitening)

    @property
    @per_member
    def variances(self) -> Array:
        """The variance of each column, shape ``(k, d)``."""
        return self.scales**2 if self.whitening.ndim == 2 else jnp.sum(self.scales**2, -1)

    @property
    @per_member
    def covariances(self) -> Array:
        """The covariance matrices, shape ``(k, d, d)``."""
        if self.whitening.ndim == 2:
            return self.variances[..., None] * eye(self.whitening)
        return matmul(self.scales, self.scales.mT)

    @per_member
    def distribution(self, index: Any) -> DiagonalGaussian | FullGaussian:
        """One component."""
        kind = DiagonalGaussian if self.whitening.ndim == 2 else FullGaussian
        return kind(jnp.asarray(self.means)[index], jnp.asarray(self.scales)[index])

    def moved(self, offset: Array) -> Self:
        """The components with ``offset`` added to their means."""
        means, lost = two_sum(self.means, offset)
        means, remainder = two_sum(means, self.remainder + lost)
        return self.replace(means=means, remainder=remainder)

    def means_less(self, other: Self) -> Array:
        """The difference of the means."""
        return (self.means - other.means) + (self.remainder - other.remainder)

    def whiten(self, data: Array) -> Array:
        """``z``, with shape ``(k, d, rows)``: rows come last so that they fill vector lanes."""
        return times_columns(self.whitening, self.deviation(data))

    def moments(self, data: Array, shares: Array) -> tuple[Array, Array]:
        """``Σ r·z`` and ``Σ r·zzᵀ``, or its diagonal, for weights ``r`` of shape ``(k, rows)``."""
        return moments_of(self.whiten(data), shares, self.whitening.ndim == 3)

    def moments_about(self, other: Self, moments: tuple, counts: Array) -> tuple[Array, Array]:
        """The `moments` that ``other`` would have found."""
        first, second = moments
        is_matrix = self.whitening.ndim == 3
        change = (matmul if is_matrix else jnp.multiply)(other.whitening, self.scales)
        offset = times(other.whitening, self.means_less(other))
        first = times(change, first)
        total = first + counts[:, None] * offset
        if not is_matrix:
            return total, change**2 * second + offset * (first + total)
        second = einsum("kij,kjl,kml->kim", change, second, change)
        return total, second + outer(first, offset) + outer(offset, total)

    def are_near(self) -> Array:
        """Whether the components are broad enough, for how far apart they lie, to act jointly."""
        squares = self.whitening**2
        skew = times(squares, self.variances)
        reach = skew + times(squares, self._from_centre() ** 2)
        return jnp.all(skew.max(1) * reach.max(1) < _MOST_ROUNDINGS**2)

    def whiten_jointly(self, data: Array) -> Array:
        """`whiten` by one large matrix product, for full components that `are_near`."""
        (k, d), offsets = self.means.shape, times(self.whitening, self._from_centre())
        product = matmul(self.whitening.reshape(k * d, d), (data - self.means.mean(0)).T)
        return product.reshape(k, d, -1) - offsets[..., None]

    def moments_jointly(self, data: Array, shares: Array) -> tuple[Array, Array]:
        """`moments` likewise. One factor is still centred exactly, so the error is first-order."""
        (k, d), columns = self.means.shape, (data - self.means.mean(0)).T
        offsets = self._from_centre()
        weighted = (shares[:, None] * (columns - offsets[..., None])).reshape(k * d, -1)
        sums = matmul(weighted, columns.T).reshape(k, d, d)
        first = weighted.sum(1).reshape(k, d)
        second = matmul(matmul(self.whitening, sums - outer(first, offsets)), self.whitening.mT)
        return times(self.whitening, first), (second + second.mT) / 2

    def deviation(self, data: Array) -> Array:
        """``x − μ``, with shape ``(k, d, rows)``."""
        deviation = (data.T - self.means[..., None]) - self.remainder[..., None]
        # A row this far has no share in the component, but 0 times an infinite z would be NaN.
        slopes = abs(self.whitening)
        steepest = slopes if slopes.ndim == 2 else slopes.max(1)
        farthest = without_gradient(jnp.finfo(slopes.dtype).max ** 0.75 / steepest)[..., None]
        return deviation.clip(-farthest, farthest)

    def _from_centre(self) -> Array:
        return (self.means - self.means.mean(0)) + self.remainder


class GaussianErrors(Result):
    """A standard error for each of the components' attributes; None for those that they lack."""

    means: Array
    scales: Array
    variances: Array
    covariances: Array
    degrees_of_freedom: Array | None = None
    intercepts: Array | None = None
    coefficients: Array | None = None

    @property
    def sweep_shape(self) -> tuple[int, ...]:
        return np.shape(self.means)[:-2]


def moments_of(z: Array, shares: Array, is_matrix: bool) -> tuple[Array, Array]:
    """`GaussianComponents.moments`, from ``z``."""
    weighted = shares[:, None] * z
    second = products_of_rows(weighted, z) if is_matrix else (weighted * z).sum(-1)
    return weighted.sum(-1), second


def eye(like: Array) -> Array:
    """The identity, for the last axis of an array."""
    return namespace(like).eye(like.shape[-1], dtype=like.dtype)


def times(matrices: Array, vectors: Array) -> Array:
    """A product for each component, where matrices of shape ``(k, d)`` are diagonal."""
    return matrices * vectors if matrices.ndim == 2 else (matrices * vectors[:, None]).sum(-1)


def times_columns(matrices: Array, columns: Array) -> Array:
    """`times` for several vectors of each component, shape ``(k, d, n)``."""
    return matrices[..., None] * columns if matrices.ndim == 2 else matmul(matrices, columns)


def outer(a: Array, b: Array) -> Array:
    """An outer product for each component."""
    return a[:, :, None] * b[:, None]
