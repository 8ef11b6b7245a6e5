"""Linear models of a sample: its Gaussian, canonical correlations, and independent components.

The methods are Hotelling's (1936), and FastICA (Hyvärinen 1999).
"""

import math
from typing import NamedTuple

from jax import Array

from fejax.information.estimators import arrays as xp
from fejax.information.estimators.folds import MOST_FITTED_ROWS

# The widths of the edges that `sharpened` looks for, in standard deviations.
_EDGES = 0.27, 0.09, 0.03
_MOST_SHARPENED_COLUMNS = 32


class Gaussian(NamedTuple):
    """A mean, and a lower triangular root of a covariance."""

    mean: Array
    root: Array

    def whiten(self, data: Array) -> Array:
        """The rows in the coordinates that make this standard."""
        return xp.solve_lower(self.root, (data - self.mean).T).T

    def log_det(self) -> Array:
        """Of the root."""
        return xp.log(abs(xp.diagonal(self.root))).sum()

    def log_prob(self, data: Array) -> Array:
        """The log density of each row."""
        return log_standard(self.whiten(data)).sum(1) - self.log_det()


def log_standard(z: Array) -> Array:
    """The standard normal log density of each entry."""
    return -(z**2 + math.log(2 * math.pi)) / 2


def gaussian(data: Array) -> Gaussian:
    """The Gaussian with the sample's mean and covariance."""
    # A covariance matrix would square away the digits of a close dependence.
    floor = 8 * xp.eps(data) * xp.eye(data.shape[1], dtype=data.dtype)
    mean = data.mean(0)
    root = xp.qr(xp.vstack([(data - mean) / len(data) ** 0.5, floor]))[1]
    return Gaussian(mean, root.T * xp.sign(xp.diagonal(root)))


class Projection(NamedTuple):
    """An affine map to canonical variates."""

    mean: Array
    matrix: Array

    def __call__(self, data: Array) -> Array:
        return xp.matmul(data - self.mean, self.matrix)


class Canonical(NamedTuple):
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
        return xp.sum(u**2 + v**2 - joint - xp.log(apart * together), -1) / 2


def canonical(x: Array, y: Array) -> Canonical:
    """Canonical correlation analysis."""
    mean_x, mean_y = x.mean(0), y.mean(0)
    x, y = x - mean_x, y - mean_y
    white_x, white_y = whitening(x), whitening(y)
    cross = xp.matmul(xp.matmul(x, white_x).T, xp.matmul(y, white_y)) / len(x)
    left, correlations, right = xp.svd(cross)
    # The edge of the spectrum of independent variables.
    is_kept = correlations > min((x.shape[1] ** 0.5 + y.shape[1] ** 0.5) / len(x) ** 0.5, 0.99)

    def unit(data: Array, matrix: Array) -> Array:
        spread = xp.sqrt(xp.mean(xp.matmul(data, matrix) ** 2, 0))
        return is_kept * matrix / xp.positive_or_one(spread)

    to_u, to_v = unit(x, xp.matmul(white_x, left)), unit(y, xp.matmul(white_y, right.T))
    slack = xp.mean((xp.matmul(x, to_u) - xp.matmul(y, to_v)) ** 2, 0) / 2
    slack = xp.where(is_kept, xp.maximum(slack, (8 * xp.eps(x)) ** 2), 1)
    return Canonical(Projection(mean_x, to_u), Projection(mean_y, to_v), slack)


def log_determinant(matrix: Array) -> Array:
    """``log |det matrix|``, whatever the units of its rows."""
    return xp.log(xp.abs(xp.diagonal(xp.qr(matrix.T)[1]))).sum()


def whitening(centred: Array) -> Array:
    """A matrix that decorrelates the columns, and drops those that are redundant."""
    scale = xp.positive_or_one(xp.sqrt(xp.mean(centred**2, 0)))
    unit = centred / scale
    variances, axes = xp.eigh(xp.matmul(unit.T, unit) / len(unit))
    is_kept = variances > 16 * xp.eps(unit) * variances[-1]
    return xp.matmul(axes * xp.where(is_kept, variances**-0.5, 0), axes.T) / scale[:, None]


def robust_whitening(data: Array) -> tuple[Array, Array]:
    """A centre and a matrix that make any elliptical distribution spherical, whatever its tails."""
    data = data[:MOST_FITTED_ROWS]

    def step(model: tuple[Array, Array]) -> tuple[Array, Array]:
        # EM for a Cauchy distribution, whose centre and shape suit every elliptical one.
        centre, white = model
        z = xp.matmul(data - centre, white)
        weights = 1 / (1 + xp.sum(z**2, 1))
        weights /= weights.sum()
        weighted = (z - xp.matmul(weights, z)) * xp.sqrt(weights * len(z))[:, None]
        return xp.matmul(weights, data), xp.matmul(white, whitening(weighted))

    start = xp.zeros_like(data[0]), xp.eye(data.shape[1], dtype=data.dtype)
    return xp.iterated(step, start, 20)


def unmixing(data: Array) -> Array:
    """A matrix that makes the columns of shuffled rows nearly independent, by FastICA."""
    data = data[:MOST_FITTED_ROWS]
    data = data - data.mean(0)
    white = whitening(data)
    z = xp.matmul(data, white)

    def step(rotation: Array) -> Array:
        squashed = xp.tanh(xp.matmul(z, rotation))
        moved = xp.matmul(z.T, squashed) / len(z) - rotation * xp.mean(1 - squashed**2, 0)
        left, _, right = xp.svd(moved)
        return xp.matmul(left, right)

    return xp.matmul(white, xp.iterated(step, xp.eye(z.shape[1], dtype=z.dtype), 30))


def sharpened(data: Array, matrix: Array) -> Array:
    """An `unmixing` matrix after Newton's method on the total entropy of its sources.

    A hard edge that is misaligned by ε costs entropy in proportion to ε, not to its square.
    """
    data = data[:MOST_FITTED_ROWS]
    data, (num_rows, size) = data - data.mean(0), data.shape
    if size > _MOST_SHARPENED_COLUMNS:
        return matrix
    # An edge must hold more rows than it has coefficients to fit.
    widths = xp.array(_EDGES, data.dtype) * max(1000 * size / num_rows, 1)

    def step(matrix: Array) -> Array:
        sources = xp.matmul(matrix.T, data.T)
        scale = xp.positive_or_one(sources.std(1))
        sources /= scale[:, None]
        scores = _scores(sources, widths)
        gradient = xp.matmul(sources, scores.T) / num_rows * (1 - xp.eye(size, dtype=data.dtype))
        # The Hessian has a 2 × 2 block for each pair, which is singular if both are Gaussian.
        fisher = xp.maximum(xp.mean(scores**2, 1), 1) + 0.1
        change = (fisher[:, None] * gradient - gradient.T) / (fisher[:, None] * fisher - 1)
        return matrix / scale - xp.matmul(matrix / scale, change)

    return xp.iterated(step, matrix, 25)


def _scores(sources: Array, widths: Array) -> Array:
    """``−(log p)′`` along each row, by score matching on a basis that is steep at both ends."""
    rates = xp.concatenate([1 / widths, -1 / widths])[:, None]
    exponents = rates * sources[:, None]
    edges = xp.exp(exponents - exponents.max(-1, keepdims=True))
    middle, ones = xp.tanh(2 * sources), xp.ones_like(sources)
    basis = xp.hstack([xp.stack([ones, sources, middle], 1), edges])
    slopes = xp.hstack([xp.stack([0 * ones, ones, 2 - 2 * middle**2], 1), rates * edges])
    gram = xp.matmul(basis, basis.mT) + xp.eye(basis.shape[1], dtype=basis.dtype) / 2
    root = xp.inverse_cholesky(gram, xp.full_like(gram[:, 0], 0.5))
    coefficients = xp.einsum("sca,scb,sb->sa", root, root, slopes.sum(-1))
    return xp.einsum("sa,sar->sr", coefficients, basis)
