"""Gaussian mixtures as density models: quick, shrunk against overfitting, and easy to marginalise.

A component is its matrix ``S`` of second moments of ``t = [1, z]``, where ``z`` is the whitened
data. Then ``tᵀS⁻¹t`` is one more than the squared Mahalanobis distance, ``det S`` is the
covariance's determinant, and both steps of EM are one product with the features ``t ⊗ t``.
"""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from fejax._base.blocks import block_rows
from fejax._base.records import Record
from fejax.core.free_energy import gibbs, min_free_energy
from fejax.core.gaussian import FullGaussian
from fejax.information.samples import MOST_FITTED_ROWS, map_blocks

# Rows have this many columns at most, since the features grow as the square.
MOST_COLUMNS = 16
_ROWS_PER_COLUMN = 30
_NUM_STEPS = 60
# The least variance of a component, beside the data's 1. Below it, float32 cancels.
_RIDGE = 2e-4


class Density(Record):
    """A mixture in ``z``, where ``data = mean + z @ root``."""

    mean: Array
    root: Array
    weights: Array
    moments: Array

    def marginal(self, columns: slice) -> "Density":
        """The density of some of the columns."""
        basis, root = jnp.linalg.qr(self.root[:, columns])
        basis = jnp.pad(basis, ((1, 0), (1, 0))).at[0, 0].set(1)
        return Density(self.mean[columns], root, self.weights, basis.T @ self.moments @ basis)

    def log_prob(self, data: Array) -> Array:
        """The log density of each row."""
        size = block_rows(self.moments[0].size + len(self.weights))
        volume = jnp.log(abs(jnp.diagonal(self.root)) * math.sqrt(2 * math.pi)).sum()
        form = _quadratic_form(self.weights, self.moments)

        def of_block(rows: Array) -> Array:
            return -min_free_energy(form @ _features(rows - self.mean, self.root), axis=0) - volume

        return map_blocks(of_block, data, size)


def gaussian(data: Array) -> FullGaussian:
    """The fit with one component, for any number of columns."""
    mean, root = _mean_and_root(data)
    return FullGaussian(mean, root.T * jnp.sign(jnp.diagonal(root)))


def _mean_and_root(data: Array) -> tuple[Array, Array]:
    # A covariance matrix would square away the digits of a close dependence.
    floor = 8 * jnp.finfo(data.dtype).eps * jnp.eye(data.shape[1], dtype=data.dtype)
    mean = data.mean(0)
    return mean, jnp.linalg.qr(jnp.vstack([(data - mean) / len(data) ** 0.5, floor]), "r")


def fit(data: Array, num_components: int) -> Density:
    """A short run of EM on shuffled rows of about unit scale. Few rows get fewer components."""
    (mean, root), (num_rows, size) = _mean_and_root(data), data.shape
    features = _features(data[:MOST_FITTED_ROWS] - mean, root)
    z = features[1 : size + 1]
    num_components = max(min(num_components, num_rows // (_ROWS_PER_COLUMN * size)), 1)
    # A direction in which nothing varies gets the same variance in every component.
    floor = jnp.diag(jnp.pad(jnp.where(jnp.mean(z**2, 1) < 1e-2, 1, _RIDGE), (1, 0)))
    # Each component also sees a few imaginary rows, spread over its share of the volume.
    prior = jnp.pad(jnp.eye(size, dtype=z.dtype), (1, 0)) * size / 2 * num_components ** (-2 / size)

    def maximise(responsibilities: Array) -> tuple[Array, Array]:
        sums = (responsibilities @ features.T).reshape(-1, size + 1, size + 1)
        sums = sums.at[:, 0, 0].add(1e-3)
        counts = sums[:, 0, 0]
        return counts / counts.sum(), (sums + prior) / counts[:, None, None] + floor

    def step(_: int, model: tuple[Array, Array]) -> tuple[Array, Array]:
        return maximise(gibbs(_quadratic_form(*model) @ features, axis=0))

    # The first rows seed the components, softly: hard cells would forget the correlations.
    seeds = z[:, :num_components].T
    nearness = jnp.sum(seeds**2, 1, keepdims=True) / 2 - seeds @ z
    start = maximise(gibbs(nearness, size / 2 * num_components ** (-2 / size), axis=0))
    return Density(mean, root, *lax.fori_loop(0, _NUM_STEPS, step, start))


def _features(centred: Array, root: Array) -> Array:
    z = solve_triangular(root, centred.T, trans="T")
    extended = jnp.pad(z, ((1, 0), (0, 0)), constant_values=1)
    return (extended[:, None] * extended).reshape(-1, len(centred))


def _quadratic_form(weights: Array, moments: Array) -> Array:
    """The matrix that takes the features to ``−log p(z, component)``, up to a constant."""
    factors = jnp.linalg.cholesky(moments)
    identity = jnp.broadcast_to(jnp.eye(moments.shape[1], dtype=moments.dtype), moments.shape)
    whitening = solve_triangular(factors, identity, lower=True)[:, 1:]
    constant = jnp.log(jnp.diagonal(factors, axis1=1, axis2=2)).sum(1) - jnp.log(weights)
    quadratic = (whitening.mT @ whitening / 2).at[:, 0, 0].add(constant)
    return quadratic.reshape(len(weights), -1)
