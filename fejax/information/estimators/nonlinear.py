"""Nonlinear models of a sample: a Gaussian mixture, a network critic, and a curve.

The mixture is fitted by EM. The network embeds each variable, scores a pair by its distance, and is
trained on InfoNCE (van den Oord et al. 2018). The curve is a local regression on the values
themselves, which resolves noise that is finer than the gaps between ranks.
"""

import math
from typing import NamedTuple

import jax
import numpy as np
import optax
from jax import Array

from fejax._base.platform import block_rows
from fejax.information.estimators import arrays as xp
from fejax.information.estimators.folds import MOST_FITTED_ROWS
from fejax.information.estimators.linear import Gaussian, log_standard
from fejax.information.estimators.marginal import surprisals_by_gap

# The mixture.
_MOST_COLUMNS = 16
_ROWS_PER_COLUMN = 30
_EM_STEPS = 60
# The least variance of a component, beside the data's 1: repeated values have none.
_RIDGE = 2e-4

# The network.
_WIDTH = 32
_EMBEDDING = 12
_BATCH = 128
_EPOCHS = 20
_STEPS = 300, 4000
_STEPS_AT_ONCE = 50
_RATE = 2e-2
_SPARSITY = 0.6
_DECAY = 0.1
# The waves of all of a variable's columns together.
_WAVES = 16
# InfoNCE saturates at the logarithm of the number of rows that are compared.
_COMPARED = 2500

# The curve: its neighbours on each side.
_REACH = 8, 32
# A density could pile up on repeated values, so no more than this share may be.
_MOST_REPEATED = 1e-3


class Mixture(NamedTuple):
    """A Gaussian mixture in the coordinates that make ``frame`` standard."""

    frame: Gaussian
    weights: Array
    means: Array
    covariances: Array

    def marginal(self, columns: Array) -> "Mixture":
        """The density of some of the columns."""
        basis, root = xp.qr(self.frame.root[columns].T)
        covariances = xp.matmul(xp.matmul(basis.T, self.covariances), basis)
        frame = Gaussian(self.frame.mean[columns], root.T)
        return Mixture(frame, self.weights, xp.matmul(self.means, basis), covariances)

    def coefficients(self) -> Array:
        """``log p(z, component)`` is the product of these with the `_monomials` of ``z``."""
        root = xp.inverse_cholesky(self.covariances, xp.full_like(self.means, _RIDGE / 2))
        centres = xp.einsum("kab,kb->ka", root, self.means)
        logs = log_standard(centres) + xp.log(xp.diagonal(root, 0, 1, 2))
        constant = xp.log(self.weights) + logs.sum(1)
        slopes = xp.einsum("kab,ka->kb", root, centres)
        curvature = xp.matmul(root.mT, root).reshape(len(root), -1)
        return xp.narrowed(xp.column_stack([constant, slopes, -curvature / 2]))

    def log_prob(self, data: Array) -> Array:
        """The log density of each row."""
        coefficients = self.coefficients()

        def of_block(z: Array) -> Array:
            return _exponentials(xp.matmul(coefficients, _monomials(z)))[1]

        size = block_rows(max(coefficients.shape))
        return xp.in_blocks(of_block, self.frame.whiten(data), size) - self.frame.log_det()


def _monomials(z: Array) -> Array:
    """1, each column, and each product of two, with the rows along the last axis."""
    z = xp.narrowed(z.T)
    return xp.vstack([xp.ones_like(z[:1]), z, (z[:, None] * z).reshape(-1, z.shape[1])])


def _exponentials(scores: Array) -> tuple[Array, Array]:
    """Gibbs weights along the first axis, not normalised, and the log-sum-exp of the scores."""
    top = scores.max(0)
    # The floor keeps out subnormal numbers, which are slow.
    weights = xp.exp(xp.maximum(scores - top, -40))
    return weights, top + xp.log(weights.sum(0))


def mixture_sizes(most: int, num_rows: int, num_columns: int) -> list[int]:
    """As many components as the rows can fit, in a list that is empty if no mixture can be."""
    size = min(most, num_rows // (_ROWS_PER_COLUMN * num_columns))
    return [size] if size > 1 and num_columns <= _MOST_COLUMNS else []


def mixture(data: Array, frame: Gaussian, num_components: int) -> Mixture:
    """A short run of EM on shuffled rows, whose `linear.gaussian` is ``frame``."""
    z = frame.whiten(data[:MOST_FITTED_ROWS])
    size, monomials = z.shape[1], _monomials(z)
    identity = xp.eye(size, dtype=z.dtype)
    # A direction in which nothing varies gets the same variance in every component.
    floor = identity * xp.where(xp.mean(z**2, 0) < 1e-2, 1, _RIDGE)
    # Against overfitting, each component also sees imaginary rows from its share of the volume.
    scatter = identity * size / 2 * num_components ** (-2 / size)

    def step(model: Mixture) -> Mixture:
        shares, _ = _exponentials(xp.matmul(model.coefficients(), monomials))
        sums = xp.matmul(shares / shares.sum(0), monomials.T).astype(z.dtype)
        counts = sums[:, :1] + 1e-3
        means = sums[:, 1 : size + 1] / counts
        squares = (sums[:, size + 1 :].reshape(-1, size, size) + scatter) / counts[..., None]
        covariances = squares - means[:, None] * means[..., None] + floor
        return Mixture(frame, counts[:, 0] / counts.sum(), means, covariances)

    # The first rows seed the components, softly: hard cells would forget the correlations.
    weights = xp.full(num_components, 1 / num_components, z.dtype)
    start = Mixture(frame, weights, z[:num_components], xp.tile(scatter, (num_components, 1, 1)))
    return xp.iterated(step, start, _EM_STEPS)


def network_ceiling(num_rows: int) -> float:
    """The most that InfoNCE can show on this many test rows."""
    return math.log(min(num_rows, _COMPARED))


def network_terms(
    train: tuple[Array, Array], test: tuple[Array, Array]
) -> tuple[Array, list[Array]]:
    """Each test row's term of the InfoNCE bound, and how much the critic uses each column."""
    seen, scored, num_rows = list(map(_features, train)), list(map(_features, test)), len(train[0])
    # The rows are already in a random order, and random numbers take seconds to compile.
    rng = np.random.default_rng(0)
    num_steps = min(max(_EPOCHS * num_rows // _BATCH, _STEPS[0]), _STEPS[1])
    num_steps += -num_steps % _STEPS_AT_ONCE
    rates = _RATE * np.cos(np.pi / 2 * np.arange(num_steps) / num_steps) ** 2
    # A power of two, so that short samples share their kernels too.
    size = min(_BATCH, 1 << num_rows.bit_length() - 1)
    batches = [rng.choice(num_rows, size, replace=False) for _ in range(num_steps)]
    plan = np.array(batches, np.int32), rates.astype(seen[0].dtype)

    def advance(state: tuple, steps: tuple[Array, Array]) -> tuple[tuple, None]:
        # A group lasso, at the level of the gradient's noise, switches irrelevant inputs off.
        lasso = _SPARSITY / num_rows**0.5
        return _trained(state, [a[steps[0]] for a in seen], steps[1], lasso), None

    # One vector, since each leaf of the optimiser's state takes long to compile.
    draws = [rng.normal(0, sd, math.prod(shape)) for side in seen for shape, sd in _layers(side)]
    start = np.concatenate(draws).astype(seen[0].dtype)
    state = start, optax.ScaleByAdamState(np.zeros((), np.int32), 0 * start, 0 * start)
    plan = jax.tree.map(lambda a: a.reshape(-1, _STEPS_AT_ONCE, *a.shape[1:]), plan)
    towers = _towers(xp.scan(advance, state, plan)[0][0], seen)
    usage = [
        xp.linalg.norm(_usage(tower).reshape(-1, side.shape[1]), axis=0)
        for tower, side in zip(towers, train, strict=True)
    ]

    def terms(batch: list[Array]) -> Array:
        matched, pairs = _critic(towers, batch)
        return matched - _exponentials(pairs.T)[1] + math.log(len(pairs))

    # Two blocks at least, so that held-out rows are compared with each other.
    return xp.in_blocks(terms, scored, min(_COMPARED, len(test[0]) // 2)), usage


@xp.kernel
def _trained(state: tuple, batches: list[Array], rates: Array, lasso: Array) -> tuple:
    """The weights and Adam's state, after a step on each batch."""

    def loss(flat: Array, batch: list[Array]) -> Array:
        towers = _towers(flat, batch)
        matched, pairs = _critic(towers, batch)
        infonce = xp.mean(matched - jax.nn.logsumexp(pairs, 1))
        return lasso * sum(_usage(tower).sum() for tower in towers) - infonce

    def step(state: tuple, given: tuple) -> tuple[tuple, None]:
        (flat, moments), (batch, rate) = state, given
        move, moments = optax.scale_by_adam(b2=0.99).update(jax.grad(loss)(flat, batch), moments)
        return (flat - rate * (move + _DECAY * flat), moments), None

    return xp.scan(step, state, (batches, rates))[0]


def _features(normal: Array) -> Array:
    """Of each column: its normal score, the square of that, and cosines of its rank."""
    num_columns = normal.shape[1]
    frequencies = xp.arange(1, _WAVES // num_columns + 1, dtype=normal.dtype)[:, None]
    waves = xp.cos(xp.pi * frequencies * xp.ndtr(normal)[:, None]) / xp.sqrt(frequencies)
    features = normal, (normal**2 - 1) / 2**0.5, waves.reshape(len(normal), -1)
    return xp.narrowed(xp.hstack(features))


def _layers(features: Array) -> list[tuple[tuple[int, ...], float]]:
    """The shape of each of a tower's weights and biases, and the spread of its first values."""
    shapes = (features.shape[1], 2 * _WIDTH), (_WIDTH, 2 * _WIDTH), (_WIDTH, _EMBEDDING + 1)
    return [
        part
        for shape, scale in zip(shapes, (1, 1, 0.3), strict=True)
        for part in ((shape, scale / shape[0] ** 0.5), (shape[1:], 0))
    ]


def _towers(flat: Array, sides: list[Array]) -> list[list[Array]]:
    shapes = [shape for side in sides for shape, _ in _layers(side)]
    parts = xp.split(flat, np.cumsum(list(map(math.prod, shapes)))[:-1])
    parts = [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
    return [parts[: len(parts) // 2], parts[len(parts) // 2 :]]


def _usage(tower: list[Array]) -> Array:
    return xp.sqrt(xp.sum(tower[0] ** 2, 1) + 1e-8)


def _embed(tower: list[Array], inputs: Array) -> tuple[Array, Array]:
    for weights, bias in tower[:2], tower[2:4]:
        # Gates make products of inputs easy to learn.
        value, gate = xp.split(xp.matmul(inputs, weights) + bias, 2, -1)
        inputs = value * (1 + xp.tanh(gate))
    output = xp.matmul(inputs, tower[4]) + tower[5]
    return output[:, 1:], output[:, 0]


def _critic(towers: list[list[Array]], batch: list[Array]) -> tuple[Array, Array]:
    """The score of each row's own pair, and of every pair."""
    (f, _), (g, bias) = map(_embed, towers, batch)
    # −½‖f − g‖², without the part in x alone, which InfoNCE ignores.
    bias = bias - xp.sum(g**2, 1) / 2
    return xp.sum(f * g, 1) + bias, xp.matmul(f, g.T) + bias


def curve_shortfall(num_rows: int) -> float:
    """What the mean of `curve_terms` loses to the noise of its fits, if the model is right."""
    # A cubic's middle value has 9/4 of the variance of a mean, and the scale is one more parameter.
    return (9 / 4 + 1) / (4 * _reach(num_rows))


def _reach(num_rows: int) -> int:
    return min(max(round(num_rows**0.5 / 3), _REACH[0]), _REACH[1])


def curve_terms(x: Array, y: Array, weights: Array) -> Array:
    """``log q(y | x) − log p(y)`` of each row, where ``q`` is fitted to its neighbours in ``x``.

    The mean is a lower bound on ``I(X; Y)``. It is NaN if ``y`` is not continuous. Rows whose
    ``weights`` are 0 are copies: they are no row's neighbours, and their own terms mean nothing.
    """
    marginal, is_cell = surprisals_by_gap(y[:, None], weights)
    order = xp.argsort(xp.where(weights > 0, x, xp.inf))
    x, y, num_rows = x[order], y[order], xp.sum(weights > 0)
    reach = _reach(len(x))
    dof = 2 * reach - 4
    log_constant = math.lgamma((dof + 1) / 2) - math.lgamma(dof / 2) - math.log(math.pi) / 2

    def log_density(rows: Array) -> Array:
        """Student's predictive density, after fitting a cubic by Gram-Schmidt."""
        first = xp.maximum(xp.minimum(rows - reach, num_rows - 2 * reach - 1), 0)
        others = first + xp.arange(2 * reach)[:, None]
        # The row itself comes first. It is predicted, but not fitted.
        window = xp.vstack([rows, others + (others >= rows)])
        t = x[window] - x[rows]
        t /= xp.positive_or_one(abs(t).max(0))
        columns, inflation = [xp.ones_like(t), t, t * t, t * t * t, y[window] - y[rows]], 1
        while len(columns) > 1:
            basis = columns.pop(0)
            norm, *products = (xp.sum(a[1:] * basis[1:], 0) for a in (basis, *columns))
            inverse = xp.where(norm > 1e-8, 1 / norm, 0)
            columns = [a - p * inverse * basis for a, p in zip(columns, products, strict=True)]
            inflation += basis[0] ** 2 * inverse
        rounding = dof * (xp.eps(y) * xp.maximum(abs(y[window[1]]), 1e-6)) ** 2
        square = (xp.sum(columns[0][1:] ** 2, 0) + rounding) * inflation
        misfit = (dof + 1) * xp.log1p(columns[0][0] ** 2 / square)
        return log_constant - (xp.log(square) + misfit) / 2

    conditional = xp.in_blocks(log_density, xp.arange(len(x)), block_rows(16 * reach))
    conditional = xp.put(xp.zeros_like(conditional), order, conditional)
    return xp.where(is_cell.mean() <= _MOST_REPEATED, conditional + marginal[:, 0], xp.nan)
