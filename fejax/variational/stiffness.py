"""A control variate for the gradient of a Gaussian's scales.

A direction that is far stiffer than the rest, such as uncentred features give a regression, adds
noise to every scale that grows with the dimension. A few such directions are tracked by power
iteration on the gradients, and the noise that they are known to cause is subtracted.
"""

import jax.numpy as jnp
from jax import Array

from fejax._base import linalg
from fejax._base.numerics import matmul, positive_or_one
from fejax._base.records import Record

_NUM_DIRECTIONS = 4


class Stiffness(Record):
    """Orthonormal directions, in units of the scales, and the curvature along each."""

    directions: Array
    curvatures: Array

    @classmethod
    def unknown(cls, mean: Array) -> "Stiffness":
        count = min(_NUM_DIRECTIONS, mean.size)
        return cls(jnp.eye(mean.size, count, dtype=mean.dtype), jnp.zeros(count, mean.dtype))

    def error(self, noise: Array) -> Array:
        """What these directions add to the log scales' gradient on this noise: 0 on average."""
        sampled = matmul(noise.T, matmul(noise, self.directions)) / len(noise)
        return jnp.sum((sampled - self.directions) * self.directions * self.curvatures, 1)

    def updated(self, noise: Array, slopes: Array) -> "Stiffness":
        """Learn from the gradients at ``noise``, in the same units, less those at ``−noise``."""
        along, response = matmul(noise, self.directions), matmul(slopes, self.directions)
        curvatures = jnp.sum(along * response, 0) / positive_or_one(jnp.sum(along**2, 0))
        images = matmul(slopes.T, response / jnp.abs(response).max())
        directions, _ = linalg.qr(images)
        # A curvature holds only for the direction on which it was measured.
        overlap = jnp.sum(directions * self.directions, 0) ** 2
        is_finite = jnp.isfinite(directions.sum() + curvatures.sum())
        return Stiffness(
            jnp.where(is_finite, directions, self.directions),
            jnp.where(is_finite & (overlap > 0.5), curvatures, 0),
        )
