"""A short tour on scikit-learn's breast cancer data: ``python -m fejax.tour``.

Each of 30 measurements gives one weak classifier. Weighting them by their own losses is a Gibbs
distribution; weighting them by the loss of their mixture takes exponentiated gradient.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from jax import Array
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression

import fejax

FIGURE = "tour.png"


def likelihoods() -> tuple[Array, Array, np.ndarray]:
    """The probability that each classifier gives the true label, on training and test patients."""
    data = load_breast_cancer()
    x, y = (data.data - data.data.mean(0)) / data.data.std(0), data.target
    models = [LogisticRegression().fit(column[::2, None], y[::2]) for column in x.T]
    table = [
        m.predict_proba(c[:, None])[np.arange(len(y)), y] for m, c in zip(models, x.T, strict=True)
    ]
    likelihood = jnp.array(table).T
    return likelihood[::2], likelihood[1::2], data.feature_names


def log_loss(weights: Array, likelihood: Array) -> Array:
    """The mixture's mean negative log-likelihood."""
    return -jnp.log(jnp.sum(likelihood * weights, -1)).mean()


def train(likelihood: Array, num_steps: int = 2000) -> Array:
    """An ordinary optax loop, whose parameters stay on the simplex."""
    optimiser = fejax.exponentiated_gradient(1.0)

    @jax.jit
    def step(weights: Array, state: optax.OptState) -> tuple[Array, optax.OptState]:
        updates, state = optimiser.update(jax.grad(log_loss)(weights, likelihood), state, weights)
        return optax.apply_updates(weights, updates), state

    weights = jnp.full(likelihood.shape[1], 1 / likelihood.shape[1])
    state = optimiser.init(weights)
    for _ in range(num_steps):
        weights, state = step(weights, state)
    return weights


def main() -> None:
    """Print the table and save the figure."""
    training, test, names = likelihoods()
    loss = -jnp.log(training).mean(0)
    temperatures = jnp.array([0, 0.01, 0.1, 1, jnp.inf])
    sweep = jax.vmap(fejax.gibbs, (None, 0))(loss, temperatures)
    rows = {f"gibbs, T = {t:g}": q for t, q in zip(temperatures, sweep, strict=True)}
    rows["exponentiated_gradient"] = fitted = train(training)
    rows["optim.minimize"] = fejax.optim.minimize(log_loss, sweep[-1], args=(training,)).params

    print(f"{'weights':24}{'entropy':>8}{'train loss':>12}{'test loss':>11}")
    for name, q in rows.items():
        losses = f"{log_loss(q, training):12.4f}{log_loss(q, test):11.4f}"
        print(f"{name:24}{fejax.entropy(q):8.3f}{losses}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    grid = jnp.geomspace(1e-3, 10, 200)
    fejax.plot.thermodynamics(grid, fejax.thermodynamics(loss, grid), ax=left)
    left.set_title("Gibbs weights of 30 classifiers")
    largest = np.argsort(fitted)[-4:]
    right.barh(names[largest], fitted[largest])
    right.set(xlabel="weight", title="Largest weights by exponentiated gradient")
    figure.savefig(FIGURE, dpi=120)
    plt.close(figure)
    print(f"\nSaved {FIGURE}")


if __name__ == "__main__":
    main()
