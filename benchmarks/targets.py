"""Distributions whose partition function is known, for the sampler's tests and benchmarks."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import logsumexp
from jax.scipy.stats import norm
from scipy import integrate, special

from fejax import sampling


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


def _others():
    """Targets that played no part in the design. Each density is normalised, so log Z is 0."""
    rng = np.random.default_rng(1)
    rotation = np.linalg.qr(rng.normal(size=(50, 50)))[0].astype("f")
    spreads = np.geomspace(0.01, 10, 50).astype("f")

    def banana(x):
        return -norm.logpdf(x[::2], 0, 2).sum() - norm.logpdf(x[1::2], x[::2] ** 2, 0.5).sum()

    def shell(x):
        radius = jnp.linalg.norm(x)
        return -norm.logpdf(radius, 5, 0.1) + jnp.log(8 * np.pi**2 / 3 * radius**4)

    def spike_and_slab(x):
        parts = jnp.stack([norm.logpdf(x, 0, 0.05), norm.logpdf(x, 0, 2)])
        return -jnp.sum(logsumexp(parts, 0) - np.log(2))

    def random_walk(x):
        scale, steps = jnp.exp(x[0]), jnp.diff(x[1:], prepend=0)
        return -norm.logpdf(x[0], -1, 0.7) - norm.logpdf(steps, 0, scale).sum()

    def ordered(x):
        is_inside = jnp.all(jnp.diff(x) >= 0)
        return jnp.where(is_inside, -norm.logpdf(x).sum() - special.gammaln(6), jnp.inf)

    losses = {
        "rotated Gaussian, 50-D": (lambda x: -norm.logpdf(rotation @ x, 1, spreads).sum(), 50),
        "bananas, 8-D": (banana, 8),
        "Cauchy, 6-D": (lambda x: jnp.sum(jnp.log(np.pi * (1 + (x - 3) ** 2))), 6),
        "thin shell, 5-D": (shell, 5),
        "spike and slab, 6-D": (spike_and_slab, 6),
        "random walk of unknown scale, 21-D": (random_walk, 21),
        "ordered normals, 5-D": (ordered, 5),
        "logarithms of sparse gammas, 12-D": (
            lambda x: jnp.sum(jnp.exp(x) - 0.2 * x + special.gammaln(0.2)),
            12,
        ),
    }
    return {name: Known(loss, size, 0.0) for name, (loss, size) in losses.items()} | {
        "five modes of unequal width, 8-D": modes(
            rng.normal(0, 4, (5, 8)), [0.5, 0.7, 1, 1.4, 2], [0.3, 0.1, 0.2, 0.25, 0.15]
        ),
        "a needle beside a broad mode, 3-D": modes([[0, 0, 0], [4, 4, 4]], [2, 0.05], [0.5, 0.5]),
    }


HELD_OUT = _others()


def main(num_keys=10):
    """Print how far `sample` is from each target, over some keys."""
    print("| Target | Worst log Z | Worst share | Within 2 errors | Reliable |\n|" + " --- |" * 5)
    warnings.simplefilter("ignore")
    for name, known in (DESIGNED_ON | HELD_OUT).items():
        keys = map(jax.random.key, range(num_keys))
        runs = [sampling.sample(key, known.loss, np.zeros(known.size)) for key in keys]
        errors = np.array([abs(run.log_evidence - known.log_z) for run in runs])
        shares = [abs(known.shares(np.asarray(run.samples)) - known.true_shares) for run in runs]
        covered = sum(errors <= [2 * run.log_evidence_error for run in runs])
        reliable = sum(bool(run.is_reliable) for run in runs)
        print(f"| {name} | {errors.max():.2f} | {np.max(shares):.2f} | {covered} | {reliable} |")


if __name__ == "__main__":
    main()
