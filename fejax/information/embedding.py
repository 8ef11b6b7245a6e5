"""A critic that embeds each variable with a small network, and scores a pair by its distance."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.scipy.special import ndtr

from fejax._base import training
from fejax._base.inputs import PyTree
from fejax._base.numerics import matmul
from fejax._base.rows import map_batches
from fejax.information.canonical import Canonical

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


def _features(normal: Array) -> Array:
    """Normal scores, their radius, and cosines of their ranks, which set discrete values apart."""
    num_columns = normal.shape[1]
    radius = jnp.mean(normal**2, 1, keepdims=True) ** (1 / 3)
    # Wilson and Hilferty: this is nearly standard normal if the columns are independent.
    variance = 2 / (9 * num_columns)
    radius = (radius - 1 + variance) / jnp.sqrt(variance + radius.var()) * 2**0.5
    frequencies = jnp.arange(1, _WAVES // num_columns + 1, dtype=normal.dtype)[:, None]
    waves = jnp.cos(jnp.pi * frequencies * ndtr(normal)[:, None]) / jnp.sqrt(frequencies)
    return jnp.hstack([normal, waves.reshape(len(normal), -1), radius])


def ceiling(num_rows: int) -> float:
    """About the most that the terms of so many test rows can be."""
    return math.log(min(num_rows, _COMPARED))


def fitted_terms(
    linear: Canonical, train: tuple[Array, Array], test: tuple[Array, Array]
) -> tuple[Array, list[Array]]:
    """Each test row's term of the InfoNCE bound, and how much the critic uses each column."""
    # Without the networks, these inputs give the Gaussian critic of `linear`.
    correlation = jnp.minimum(1 - linear.slack, 0.995)
    gain = jnp.sqrt(correlation / (1 - correlation**2))

    def prepared(x: Array, y: Array) -> PyTree:
        u, v = linear.of_x(x), linear.of_y(y)
        bias = matmul(v**2, correlation / (1 + correlation)) / 2
        return _features(x), _features(y), gain * u, gain * v, bias

    # One call, so that both parts have their radius on the same scale.
    data = prepared(*map(jnp.vstack, zip(train, test, strict=True)))
    num_rows = len(train[0])
    seen, scored = [a[:num_rows] for a in data], [a[num_rows:] for a in data]
    # The rows are already in a random order, and random numbers take seconds to compile.
    rng = np.random.default_rng(0)
    size = max(_EMBEDDING, len(gain))
    # One vector, since each leaf of the optimiser's state takes long to compile.
    start, unravel = ravel_pytree([_tower(rng, side, size + 1) for side in seen[:2]])

    def loss(flat: Array, carry: None, key: Array, batch: PyTree) -> tuple[Array, tuple]:
        params = unravel(flat)
        # A group lasso, at the level of the gradient's noise, switches irrelevant inputs off.
        penalty = sum(_usage(tower).sum() for tower in params) * _SPARSITY / num_rows**0.5
        return penalty - _terms(params, batch).mean(), (None, None)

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
        jnp.linalg.norm(_usage(tower)[:-1].reshape(-1, side.shape[1]), axis=0)
        for tower, side in zip(params, train, strict=True)
    ]
    # Two blocks at least, so that held-out rows are compared with each other.
    size = min(_COMPARED, len(test[0]) // 2)
    return map_batches(partial(_terms, params), scored, size), usage


def _batches(rng: np.random.Generator, num_rows: int, num_steps: int) -> Array:
    """The distinct rows of each step."""
    size = min(_BATCH, num_rows)
    rows = [rng.choice(num_rows, size, replace=False) for _ in range(num_steps)]
    return jnp.asarray(np.array(rows, np.int32))


def _tower(rng: np.random.Generator, example: Array, size: int) -> PyTree:
    shapes = (example.shape[1], 2 * _WIDTH), (_WIDTH, 2 * _WIDTH), (_WIDTH, size)
    layers = [
        (rng.normal(0, scale / shape[0] ** 0.5, shape), np.zeros(shape[1]))
        for shape, scale in zip(shapes, (1, 1, 0.3), strict=True)
    ]
    return jax.tree.map(lambda leaf: leaf.astype(example.dtype), layers)


def _usage(tower: PyTree) -> Array:
    return jnp.sqrt(jnp.sum(tower[0][0] ** 2, 1) + 1e-8)


def _embed(tower: PyTree, inputs: Array, start: Array) -> tuple[Array, Array]:
    for weights, bias in tower[:-1]:
        # Gates make products of inputs easy to learn.
        value, gate = jnp.split(matmul(inputs, weights) + bias, 2, -1)
        inputs = value * (1 + jnp.tanh(gate))
    output = matmul(inputs, tower[-1][0]) + tower[-1][1]
    start = jnp.pad(start, ((0, 0), (0, output.shape[1] - 1 - start.shape[1])))
    return output[:, 1:] + start, output[:, 0]


def _terms(params: PyTree, batch: PyTree) -> Array:
    x, y, u, v, bias = batch
    (f, _), (g, learnt) = _embed(params[0], x, u), _embed(params[1], y, v)
    # −½‖f − g‖², without the part in x alone, which InfoNCE ignores.
    bias += learnt - jnp.sum(g**2, 1) / 2
    return jnp.sum(f * g, 1) + bias - jax.nn.logsumexp(matmul(f, g.T) + bias, 1) + jnp.log(len(x))
