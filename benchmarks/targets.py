"""Distributions whose partition function is known, for the sampler's tests and benchmarks."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.nn import logsumexp
from jax.scipy.stats import norm
from scipy import integrate, special


class Known(NamedTuple):
    """A loss of `size` parameters. `shares(samples)` should equal `true_shares`."""

    loss: Callable
    size: int
    log_z: float
    shares: Callable = lambda samples: 0.0
    true_shares: np.ndarray | float = 0.0


def modes(centres, widths, weights):
    centres, weights = np.asarray(centres, "f"), np.asarray(weights, "f")
    widths = np.broadcast_to(np.asarray(widths, "f"), len(centres))[:, None]

    def log_joint(x):
        return np.log(weights) + norm.logpdf(x[..., None, :], centres, widths).sum(-1)

    def shares(samples):
        return np.bincount(log_joint(samples).argmax(-1), minlength=len(centres)) / len(samples)

    return Known(lambda x: -logsumexp(log_joint(x)), centres.shape[1], 0.0, shares, weights)


def many_well(size=32):
    def well(x):
        return x**4 - 6 * x**2 - x / 2

    left, right = (integrate.quad(lambda x: np.exp(-well(x)), *s)[0] for s in ((-5, 0), (0, 5)))
    return Known(
        lambda x: jnp.sum(well(x[::2]) + x[1::2] ** 2 / 2),
        size,
        size / 2 * np.log((left + right) * np.sqrt(2 * np.pi)),
        lambda samples: np.mean(samples[:, ::2] > 0, 0),
        right / (left + right),
    )


def funnel(size=10):
    def loss(x):
        return -norm.logpdf(x[0], 0, 3) - norm.logpdf(x[1:], 0, jnp.exp(x[0] / 2)).sum()

    return Known(loss, size, 0.0, lambda samples: np.mean(samples[:, 0] < -3), special.ndtr(-1))


DESIGNED_ON = {
    "40 modes in 2-D": modes(
        np.random.default_rng(0).uniform(-40, 40, (40, 2)), 1.0, np.full(40, 1 / 40)
    ),
    "two modes in 40-D": modes(np.outer([-1, 1], np.ones(40)), 0.5, [0.3, 0.7]),
    "many-well, 32-D": many_well(),
    "funnel, 10-D": funnel(),
}


def torus(side):
    """The edges of a square lattice that wraps round."""
    sites = np.arange(side * side).reshape(side, side)
    pairs = [np.stack([sites, np.roll(sites, -1, axis)], -1) for axis in (0, 1)]
    return np.concatenate(pairs).reshape(-1, 2)


def ising_log_z(side, temperature):
    """The exact log Z of the Ising model on that lattice (Kaufman, 1949)."""
    k = 1 / np.asarray(temperature, float)[..., None]
    angles = np.pi * np.arange(2 * side) / side
    gamma = np.arccosh(np.maximum(np.cosh(2 * k) / np.tanh(2 * k) - np.cos(angles), 1))
    gamma[..., :1] = 2 * k + np.log(np.tanh(k))
    half, logs, signs = side * gamma / 2, [], []
    for part in (half[..., ::2], half[..., 1::2]):
        for sign in (1, -1):
            logs.append(np.sum(abs(part) + np.log1p(sign * np.exp(-2 * abs(part))), -1))
            signs.append(np.prod(np.sign(part) if sign < 0 else np.ones_like(part), -1))
    total = special.logsumexp(logs, 0, np.array(signs))
    return side**2 / 2 * np.log(2 * np.sinh(2 * k[..., 0])) - np.log(2) + total
