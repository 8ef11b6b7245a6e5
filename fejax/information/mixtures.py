"""Mixtures of `latent.Gaussian` as density models: shrunk against overfitting, and marginalised."""

import jax.numpy as jnp
from jax import Array, lax

from fejax._base import linalg, triangular
from fejax._base.numerics import matmul
from fejax._base.platform import block_rows
from fejax._base.records import Record
from fejax._base.rows import map_batches
from fejax.core.free_energy import gibbs, min_free_energy
from fejax.core.gaussian import FullGaussian
from fejax.information.folds import MOST_FITTED_ROWS
from fejax.latent import Gaussian, GaussianComponents, Mixture

_MOST_COLUMNS = 16
_ROWS_PER_COLUMN = 30
_NUM_STEPS = 60
# The least variance of a component, beside the data's 1: repeated values have none.
_RIDGE = 2e-4


class Density(Record):
    """A mixture in the coordinates that make ``frame`` standard."""

    frame: FullGaussian
    mixture: Mixture

    def marginal(self, columns: Array) -> "Density":
        """The density of some of the columns."""
        basis, root = linalg.qr(self.frame.scale_tril[columns].T)
        whole = self.mixture.components
        means, scales = matmul(whole.means, basis), matmul(basis.T, whole.scales)
        least = jnp.full_like(means, _RIDGE / 2)
        whitening = triangular.inverse_cholesky(matmul(scales, scales.mT), least)
        components = GaussianComponents(means, whitening, jnp.zeros_like(means))
        frame = FullGaussian(self.frame.mean[columns], root.T)
        return Density(frame, self.mixture.replace(components=components))

    def log_prob(self, data: Array) -> Array:
        """The log density of each row."""

        def of_block(z: Array) -> Array:
            return -min_free_energy(self.mixture.joint_loss(z.T)[0], axis=0)

        z = self.frame.whiten(data - self.frame.mean)
        size = block_rows(len(self.mixture.weights))
        return map_batches(of_block, z, size) - self.frame.log_det()


def supported(sizes: tuple[int, ...], num_rows: int, num_columns: int) -> list[int]:
    """The distinct numbers of components above 1, once they are cut to what the rows can fit."""
    most = num_rows // (_ROWS_PER_COLUMN * num_columns) if num_columns <= _MOST_COLUMNS else 0
    return sorted({min(size, most) for size in sizes} - {0, 1})


def fit(data: Array, frame: FullGaussian, num_components: int) -> Density:
    """A short run of EM on shuffled rows, whose `linear.gaussian` is ``frame``."""
    z = frame.whiten(data[:MOST_FITTED_ROWS] - frame.mean)
    size, family = z.shape[1], Gaussian()
    # A direction in which nothing varies gets the same variance in every component.
    floor = jnp.where(jnp.mean(z**2, 0) < 1e-2, 1, _RIDGE).astype(z.dtype)
    # Each component also sees a few imaginary rows, spread over its share of the volume.
    scatter = size / 2 * num_components ** (-2 / size)

    def step(_: int, model: Mixture) -> Mixture:
        shares = gibbs(model.joint_loss(z.T)[0], axis=0)
        counts = shares.sum(1) + 1e-3
        statistics = family.statistics(model.components, z, shares.T)
        shrunk = family.replace(ridge=floor + scatter / counts[:, None, None])
        components = shrunk.maximise(model.components, statistics, counts)
        return model.replace(weights=counts / counts.sum(), components=components)

    # The first rows seed the components, softly: hard cells would forget the correlations.
    seeds = z[:num_components]
    whitening = jnp.tile(jnp.eye(size, dtype=z.dtype) / scatter**0.5, (num_components, 1, 1))
    components = GaussianComponents(seeds, whitening, jnp.zeros_like(seeds))
    start = Mixture(jnp.full(num_components, 1 / num_components, z.dtype), components, family)
    return Density(frame, lax.fori_loop(0, _NUM_STEPS, step, start))
