"""Linear models of a sample: its Gaussian, canonical correlations, and independent components.

The methods are Hotelling's (1936), and FastICA (Hyvärinen 1999).
"""

import jax.numpy as jnp
from jax import Array, lax

from fejax._base import linalg, triangular
from fejax._base.numerics import einsum, matmul, positive_or_one
from fejax._base.records import Record
from fejax.core.gaussian import FullGaussian
from fejax.information.estimators.folds import MOST_FITTED_ROWS

# The widths of the edges that `sharpened` looks for, in standard deviations.
_EDGES = 0.27, 0.09, 0.03
_MOST_SHARPENED_COLUMNS = 32


def gaussian(data: Array) -> FullGaussian:
    """The Gaussian with the sample's mean and covariance."""
    # A covariance matrix would square away the digits of a close dependence.
    floor = 8 * jnp.finfo(data.dtype).eps * jnp.eye(data.shape[1], dtype=data.dtype)
    mean = data.mean(0)
    root = linalg.qr(jnp.vstack([(data - mean) / len(data) ** 0.5, floor]))[1]
    return FullGaussian(mean, root.T * jnp.sign(jnp.diagonal(root)))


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


def canonical(x: Array, y: Array) -> Canonical:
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


def log_determinant(matrix: Array) -> Array:
    """``log |det matrix|``, whatever the units of its rows."""
    return jnp.log(jnp.abs(jnp.diagonal(linalg.qr(matrix.T)[1]))).sum()


def whitening(centred: Array) -> Array:
    """A matrix that decorrelates the columns, and drops those that are redundant."""
    scale = positive_or_one(jnp.sqrt(jnp.mean(centred**2, 0)))
    unit = centred / scale
    variances, axes = linalg.eigh(matmul(unit.T, unit) / len(unit))
    is_kept = variances > 16 * jnp.finfo(unit.dtype).eps * variances[-1]
    return matmul(axes * jnp.where(is_kept, lax.rsqrt(variances), 0), axes.T) / scale[:, None]


def robust_whitening(data: Array) -> tuple[Array, Array]:
    """A centre and a matrix that make any elliptical distribution spherical, whatever its tails."""
    data = data[:MOST_FITTED_ROWS]

    def step(_: int, model: tuple[Array, Array]) -> tuple[Array, Array]:
        # EM for a Cauchy distribution, whose centre and shape suit every elliptical one.
        centre, white = model
        z = matmul(data - centre, white)
        weights = 1 / (1 + jnp.sum(z**2, 1))
        weights /= weights.sum()
        weighted = (z - matmul(weights, z)) * jnp.sqrt(weights * len(z))[:, None]
        return matmul(weights, data), matmul(white, whitening(weighted))

    start = jnp.zeros_like(data[0]), jnp.eye(data.shape[1], dtype=data.dtype)
    return lax.fori_loop(0, 20, step, start)


def unmixing(data: Array) -> Array:
    """A matrix that makes the columns of shuffled rows nearly independent, by FastICA."""
    data = data[:MOST_FITTED_ROWS]
    data -= data.mean(0)
    white = whitening(data)
    z = matmul(data, white)

    def step(count: int, rotation: Array) -> Array:
        squashed = jnp.tanh(matmul(z, rotation))
        moved = matmul(z.T, squashed) / len(z) - rotation * jnp.mean(1 - squashed**2, 0)
        left, _, right = linalg.svd(moved)
        return matmul(left, right)

    return matmul(white, lax.fori_loop(0, 30, step, jnp.eye(z.shape[1], dtype=z.dtype)))


def sharpened(data: Array, matrix: Array) -> Array:
    """An `unmixing` matrix after Newton's method on the total entropy of its sources.

    A hard edge that is misaligned by ε costs entropy in proportion to ε, not to its square.
    """
    data = data[:MOST_FITTED_ROWS]
    data, (num_rows, size) = data - data.mean(0), data.shape
    if size > _MOST_SHARPENED_COLUMNS:
        return matrix
    # An edge must hold more rows than it has coefficients to fit.
    widths = jnp.array(_EDGES, data.dtype) * max(1000 * size / num_rows, 1)

    def step(_: int, matrix: Array) -> Array:
        sources = matmul(matrix.T, data.T)
        scale = positive_or_one(sources.std(1))
        sources /= scale[:, None]
        scores = _scores(sources, widths)
        gradient = matmul(sources, scores.T) / num_rows * (1 - jnp.eye(size, dtype=data.dtype))
        # The Hessian has a 2 × 2 block for each pair, which is singular if both are Gaussian.
        fisher = jnp.maximum(jnp.mean(scores**2, 1), 1) + 0.1
        change = (fisher[:, None] * gradient - gradient.T) / (fisher[:, None] * fisher - 1)
        return matrix / scale - matmul(matrix / scale, change)

    return lax.fori_loop(0, 25, step, matrix)


def _scores(sources: Array, widths: Array) -> Array:
    """``−(log p)′`` along each row, by score matching on a basis that is steep at both ends."""
    rates = jnp.concatenate([1 / widths, -1 / widths])[:, None]
    exponents = rates * sources[:, None]
    edges = jnp.exp(exponents - exponents.max(-1, keepdims=True))
    middle, ones = jnp.tanh(2 * sources), jnp.ones_like(sources)
    basis = jnp.hstack([jnp.stack([ones, sources, middle], 1), edges])
    slopes = jnp.hstack([jnp.stack([0 * ones, ones, 2 - 2 * middle**2], 1), rates * edges])
    gram = einsum("sar,sbr->sab", basis, basis) + jnp.eye(basis.shape[1], dtype=basis.dtype) / 2
    root = triangular.inverse_cholesky(gram, jnp.full_like(gram[:, 0], 0.5))
    coefficients = einsum("sca,scb,sb->sa", root, root, slopes.sum(-1))
    return einsum("sa,sar->sr", coefficients, basis)
