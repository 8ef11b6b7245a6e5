"""Nonlinear models of a sample: a Gaussian mixture, a network critic, and a curve.

The mixture is fitted by `fejax.latent`'s EM. The network embeds each variable, scores a pair by
its distance, and is trained on InfoNCE (van den Oord et al. 2018). The curve is a local regression
on the values themselves, which resolves noise that is finer than the gaps between ranks.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.scipy.special import ndtr

from fejax._base import linalg, training, triangular
from fejax._base.inputs import PyTree
from fejax._base.numerics import matmul
from fejax._base.platform import block_rows
from fejax._base.records import Record
from fejax._base.rows import map_batches
from fejax.core.bounds import dv_bound
from fejax.core.free_energy import gibbs, min_free_energy
from fejax.core.gaussian import FullGaussian
from fejax.information.estimators.folds import MOST_FITTED_ROWS
from fejax.information.estimators.marginal import surprisals_by_gap
from fejax.latent import Gaussian, GaussianComponents, Mixture
from fejax.latent._engine import loop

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
_RATE = 2e-2
_SPARSITY = 0.6
_DECAY = 0.1
# The waves of all of a variable's columns together.
_WAVES = 16
# InfoNCE saturates at the logarithm of the number of rows that are compared.
_COMPARED = 2500

# The curve.
_DEGREE = 3
# Neighbours on each side.
_REACH = 8, 32
# A density could pile up on repeated values, so no more than this share may be.
_MOST_REPEATED = 1e-3


class WhitenedMixture(Record):
    """A mixture in the coordinates that make ``frame`` standard."""

    frame: FullGaussian
    mixture: Mixture

    def marginal(self, columns: Array) -> "WhitenedMixture":
        """The density of some of the columns."""
        basis, root = linalg.qr(self.frame.scale_tril[columns].T)
        whole = self.mixture.components
        means, scales = matmul(whole.means, basis), matmul(basis.T, whole.scales)
        least = jnp.full_like(means, _RIDGE / 2)
        whitening = triangular.inverse_cholesky(matmul(scales, scales.mT), least)
        components = GaussianComponents(means, whitening, jnp.zeros_like(means))
        frame = FullGaussian(self.frame.mean[columns], root.T)
        return WhitenedMixture(frame, self.mixture.replace(components=components))

    def log_prob(self, data: Array) -> Array:
        """The log density of each row."""

        def of_block(z: Array) -> Array:
            return -min_free_energy(self.mixture.joint_loss(z.T)[0], axis=0)

        z = self.frame.whiten(data - self.frame.mean)
        size = block_rows(len(self.mixture.weights))
        return map_batches(of_block, z, size) - self.frame.log_det()


def mixture_sizes(sizes: tuple[int, ...], num_rows: int, num_columns: int) -> list[int]:
    """The distinct numbers of components above 1, once they are cut to what the rows can fit."""
    most = num_rows // (_ROWS_PER_COLUMN * num_columns) if num_columns <= _MOST_COLUMNS else 0
    return sorted({min(size, most) for size in sizes} - {0, 1})


def mixture(data: Array, frame: FullGaussian, num_components: int) -> WhitenedMixture:
    """A short run of EM on shuffled rows, whose `linear.gaussian` is ``frame``."""
    z = frame.whiten(data[:MOST_FITTED_ROWS] - frame.mean)
    size, one = z.shape[1], jnp.ones((), z.dtype)
    # A direction in which nothing varies gets the same variance in every component.
    floor = jnp.where(jnp.mean(z**2, 0) < 1e-2, one, _RIDGE)
    scatter = size / 2 * num_components ** (-2 / size)
    problem = _ShrunkMixture(one, len(z) * one, jnp.array(True), z, floor, scatter * one)
    # The first rows seed the components, softly: hard cells would forget the correlations.
    seeds = z[:num_components]
    whitening = jnp.tile(jnp.eye(size, dtype=z.dtype) / scatter**0.5, (num_components, 1, 1))
    components = GaussianComponents(seeds, whitening, jnp.zeros_like(seeds))
    start = jnp.full(num_components, 1 / num_components, z.dtype), components
    # The loop does not count its first step.
    run = loop.advance(problem, loop.begin(problem, start, 0), _EM_STEPS - 1, 0)
    return WhitenedMixture(frame, Mixture(*run.last.update))


class _ShrunkMixture(loop.EMProblem):
    """EM in which each component also sees a few imaginary rows, against overfitting.

    Attributes:
        rows: Whitened data.
        floor: Added to each column's variance.
        scatter: The imaginary rows' sum of squares, from a component's share of the volume.
    """

    rows: Array
    floor: Array
    scatter: Array

    def step(self, params: PyTree) -> loop.EMStep:
        model = Mixture(*params)
        loss, _ = model.joint_loss(self.rows.T)
        shares = gibbs(loss, self.temperature, axis=0)
        free_energy = loop.minimum_at(shares, loss, self.temperature)
        counts = shares.sum(1) + 1e-3
        family = Gaussian(ridge=self.floor + self.scatter / counts[:, None, None])
        statistics = family.statistics(model.components, self.rows, shares.T)
        new = counts / counts.sum(), family.maximise(model.components, statistics, counts)
        return loop.EMStep(free_energy.mean(), new, jnp.zeros_like(self.scatter))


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
    # One vector, since each leaf of the optimiser's state takes long to compile.
    start, unravel = ravel_pytree([_tower(rng, side) for side in seen])

    def loss(flat: Array, carry: None, key: Array, batch: PyTree) -> tuple[Array, tuple]:
        params = unravel(flat)
        # A group lasso, at the level of the gradient's noise, switches irrelevant inputs off.
        penalty = sum(_usage(tower).sum() for tower in params) * _SPARSITY / num_rows**0.5
        return penalty - _infonce_terms(params, batch).mean(), (None, None)

    num_steps = min(max(_EPOCHS * num_rows // _BATCH, _STEPS[0]), _STEPS[1])
    optimizer = optax.adamw(
        optax.cosine_decay_schedule(_RATE, num_steps), b2=0.99, weight_decay=_DECAY
    )

    def step(state: training.TrainState, rows: Array) -> tuple[training.TrainState, None]:
        return training.step(state, loss, optimizer, [a[rows] for a in seen])[0], None

    # The loss draws nothing, so any key will do.
    state = training.init(jax.random.key(0), start, optimizer)
    params = unravel(lax.scan(step, state, _batches(rng, num_rows, num_steps))[0].params)
    usage = [
        jnp.linalg.norm(_usage(tower).reshape(-1, side.shape[1]), axis=0)
        for tower, side in zip(params, train, strict=True)
    ]
    # Two blocks at least, so that held-out rows are compared with each other.
    size = min(_COMPARED, len(test[0]) // 2)
    return map_batches(partial(_infonce_terms, params), scored, size), usage


def _features(normal: Array) -> Array:
    """Of each column: its normal score, the square of that, and cosines of its rank."""
    num_columns = normal.shape[1]
    frequencies = jnp.arange(1, _WAVES // num_columns + 1, dtype=normal.dtype)[:, None]
    waves = jnp.cos(jnp.pi * frequencies * ndtr(normal)[:, None]) / jnp.sqrt(frequencies)
    return jnp.hstack([normal, (normal**2 - 1) / 2**0.5, waves.reshape(len(normal), -1)])


def _batches(rng: np.random.Generator, num_rows: int, num_steps: int) -> Array:
    """The distinct rows of each step."""
    size = min(_BATCH, num_rows)
    rows = [rng.choice(num_rows, size, replace=False) for _ in range(num_steps)]
    return jnp.asarray(np.array(rows, np.int32))


def _tower(rng: np.random.Generator, example: Array) -> PyTree:
    shapes = (example.shape[1], 2 * _WIDTH), (_WIDTH, 2 * _WIDTH), (_WIDTH, _EMBEDDING + 1)
    layers = [
        (rng.normal(0, scale / shape[0] ** 0.5, shape), np.zeros(shape[1]))
        for shape, scale in zip(shapes, (1, 1, 0.3), strict=True)
    ]
    return jax.tree.map(lambda leaf: leaf.astype(example.dtype), layers)


def _usage(tower: PyTree) -> Array:
    return jnp.sqrt(jnp.sum(tower[0][0] ** 2, 1) + 1e-8)


def _embed(tower: PyTree, inputs: Array) -> tuple[Array, Array]:
    for weights, bias in tower[:-1]:
        # Gates make products of inputs easy to learn.
        value, gate = jnp.split(matmul(inputs, weights) + bias, 2, -1)
        inputs = value * (1 + jnp.tanh(gate))
    output = matmul(inputs, tower[-1][0]) + tower[-1][1]
    return output[:, 1:], output[:, 0]


def _infonce_terms(params: PyTree, batch: PyTree) -> Array:
    (f, _), (g, bias) = map(_embed, params, batch)
    # −½‖f − g‖², without the part in x alone, which InfoNCE ignores.
    bias -= jnp.sum(g**2, 1) / 2
    # A row's term is the Donsker-Varadhan bound of its own pair against all of its pairs.
    return dv_bound((jnp.sum(f * g, 1) + bias)[:, None], matmul(f, g.T) + bias)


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
    order = jnp.argsort(jnp.where(weights > 0, x, jnp.inf))
    x, y, num_rows = x[order], y[order], jnp.sum(weights > 0)
    reach = _reach(len(x))
    dof = 2 * reach - _DEGREE - 1
    log_constant = math.lgamma((dof + 1) / 2) - math.lgamma(dof / 2) - math.log(math.pi) / 2

    def log_density(rows: Array) -> Array:
        """Student's predictive density, after least squares by Gram-Schmidt."""
        others = (
            jnp.clip(rows - reach, 0, num_rows - 2 * reach - 1) + jnp.arange(2 * reach)[:, None]
        )
        # The row itself comes first. It is predicted, but not fitted.
        window = jnp.vstack([rows, others + (others >= rows)])
        t = x[window] - x[rows]
        t /= jnp.maximum(abs(t).max(0), jnp.finfo(t.dtype).tiny)
        columns = jnp.stack([*(t**power for power in range(_DEGREE + 1)), y[window] - y[rows]])

        def project_out(power: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            columns, inflation = carry
            products = jnp.sum(columns[:, 1:] * columns[power, 1:], 1)
            inverse = jnp.where(products[power] > 1e-8, 1 / products[power], 0)
            residuals = columns - (products * inverse)[:, None] * columns[power]
            return residuals, inflation + columns[power, 0] ** 2 * inverse

        columns, inflation = lax.fori_loop(0, _DEGREE + 1, project_out, (columns, 1 + 0 * t[0]))
        rounding = dof * (jnp.finfo(y.dtype).eps * jnp.maximum(abs(y[window[1]]), 1e-6)) ** 2
        square = (jnp.sum(columns[-1, 1:] ** 2, 0) + rounding) * inflation
        misfit = (dof + 1) * jnp.log1p(columns[-1, 0] ** 2 / square)
        return log_constant - (jnp.log(square) + misfit) / 2

    conditional = map_batches(log_density, jnp.arange(len(x)), block_rows(8 * reach))
    conditional = jnp.zeros_like(conditional).at[order].set(conditional)
    return jnp.where(is_cell.mean() <= _MOST_REPEATED, conditional + marginal[:, 0], jnp.nan)
