"""Draw the README's figure: ``python docs/figure.py``."""

from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

import fejax

rng, key = np.random.default_rng(0), jax.random.key(0)
figure, axes = plt.subplots(1, 3, figsize=(10.5, 2.9), layout="constrained")

# Each state of 20 spins in a ring has a loss; one bond in four is weak.
spins = 1 - 2 * (np.arange(2**20)[:, None] >> np.arange(20) & 1)
loss = -(spins * np.roll(spins, 1, 1)) @ np.tile([1, 1, 1, 0.05], 5)
temperatures = np.geomspace(0.005, 10, 2000)
axes[0].plot(temperatures, fejax.thermodynamics(loss, temperatures).heat_capacity)
axes[0].set(title="Gibbs: a million states", ylabel="heat capacity")

features = rng.normal(size=(40, 6)) @ (np.eye(6) + 0.4)
response = features @ [2, -1.5, 1, -0.5, 0, 0] + rng.normal(size=40)


def posterior(temperature: float) -> fejax.FullGaussian:
    def misfit(slopes: jax.Array) -> jax.Array:
        return ((response - features @ slopes) ** 2).sum() / 2

    prior = fejax.DiagonalGaussian(np.zeros(6), np.ones(6))
    return fejax.variational.fit(key, misfit, np.zeros(6), temperature, prior).q


temperatures = np.geomspace(0.1, 1000, 40)
q = jax.vmap(posterior)(temperatures)
for mean, spread in zip(q.mean.T[:4], q.stddev.T[:4], strict=True):
    axes[1].plot(temperatures, mean)
    axes[1].fill_between(temperatures, mean - spread, mean + spread, alpha=0.15)
axes[1].set(title="Bayes: from the data to the prior", ylabel="slopes ± sd")

points = rng.normal(size=400) * 0.3 + rng.choice([-4.0, -2.0, 1.5, 4.5], 400)
grid = np.linspace(-6, 6, 121)
temperatures = np.geomspace(0.7, 40, 60)
curve = fejax.information.rate_distortion(np.ones(400), (points[:, None] - grid) ** 2, temperatures)
axes[2].pcolormesh(temperatures, grid, np.mean(np.asarray(curve.encoder), 1).T ** 0.5, cmap="Blues")
axes[2].set(title="Compression: clusters split", ylabel="codewords")

for ax in axes:
    ax.set(xscale="log", xlabel="temperature")
    ax.spines[["top", "right"]].set_visible(False)
figure.savefig(Path(__file__).with_name("sweeps.png"), dpi=100)
