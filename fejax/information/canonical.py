"""The linear part of a dependence: canonical correlations."""

import jax.numpy as jnp
from jax import Array

from fejax._base import linalg
from fejax._base.numerics import matmul, positive_or_one
from fejax._base.records import Record
from fejax.information.linear import whitening


class Projection(Record):
    """An affine map to canonical variates."""

    mean: Array
    matrix: Array

    def __call__(self, data: Array) -> Array:
        return matmul(data - self.mean, self.matrix)


class Canonical(Record):
    """Pairs of variates of unit variance. Those that noise could explain are mapped to 0.

    Attributes:
        of_x: The map from ``x``.
        of_y: The map from ``y``.
        slack: One minus each correlation, which keeps its digits as the correlation nears 1.
    """

    of_x: Projection
    of_y: Projection
    slack: Array

    def log_ratio(self, u: Array, v: Array) -> Array:
        """``log p(u, v)/(p(u)·p(v))`` if the variates are Gaussian."""
        apart, together = self.slack, 2 - self.slack
        joint = (u - v) ** 2 / (2 * apart) + (u + v) ** 2 / (2 * together)
        return jnp.sum(u**2 + v**2 - joint - jnp.log(apart * together), -1) / 2


def fit(x: Array, y: Array) -> Canonical:
    """Canonical correlation analysis."""
    mean_x, mean_y = x.mean(0), y.mean(0)
    x, y = x - mean_x, y - mean_y
    white_x, white_y = whitening(x), whitening(y)
    cross = matmul(matmul(x, white_x).T, matmul(y, white_y)) / len(x)
    left, correlations, right = linalg.svd(cross)
    # The edge of the spectrum of independent variables.
    is_kept = correlations > min((x.shape[1] ** 0.5 + y.shape[1] ** 0.5) / len(x) ** 0.5, 0.99)

    def unit(data: Array, matrix: Array) -> Array:
        return is_kept * matrix / positive_or_one(jnp.sqrt(jnp.mean(matmul(data, matrix) ** 2, 0)))

    to_u, to_v = unit(x, matmul(white_x, left)), unit(y, matmul(white_y, right.T))
    slack = jnp.mean((matmul(x, to_u) - matmul(y, to_v)) ** 2, 0) / 2
    slack = jnp.where(is_kept, jnp.maximum(slack, (8 * jnp.finfo(x.dtype).eps) ** 2), 1)
    return Canonical(Projection(mean_x, to_u), Projection(mean_y, to_v), slack)
