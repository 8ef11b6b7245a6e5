import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from flax import linen
from scipy import special, stats

import fejax
from fejax.variational import fit_minibatch

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(1000, 3)) + 0.5
Y = X @ [1.0, -2.0, 0.5] + RNG.normal(size=1000)
PRIOR = fejax.DiagonalGaussian(0.0, 1.0)


def squared_error(w, batch):
    return (batch[1] - jnp.sum(batch[0] * w, 1)) ** 2 / 2


@pytest.mark.slow
def test_a_sweep_of_a_conjugate_model_matches_its_closed_form():
    temperatures = np.array([1.0, 100.0])
    sweep = jax.vmap(lambda t: fit_minibatch(KEY, squared_error, np.zeros(3), (X, Y), t, PRIOR))
    results = jax.device_get(sweep(temperatures))
    for i, temperature in enumerate(temperatures):
        result = jax.tree.map(lambda leaf, i=i: leaf[i], results)
        precision = X.T @ X / temperature + np.eye(3)
        mean = np.linalg.solve(precision, X.T @ Y / temperature)
        exact = fejax.FullGaussian(mean, np.linalg.cholesky(np.linalg.inv(precision)))
        least = np.sum((Y - X @ mean) ** 2) / temperature + mean @ mean
        least += np.linalg.slogdet(precision)[1]
        assert result.converged
        assert result.q.kl_divergence(exact) < 0.1
        assert result.free_energy / temperature == pytest.approx(least / 2, abs=0.1)


@pytest.mark.slow
def test_a_mean_in_the_thousands_is_reached():
    result = fit_minibatch(
        KEY, lambda mean, y: ((y - mean) / 100) ** 2 / 2, 0.0, 5000 + 100 * X[:, 0]
    )
    assert result.q.mean == pytest.approx(5000 + 100 * X[:, 0].mean(), abs=1)
    assert result.q.stddev == pytest.approx(100 / 1000**0.5, rel=0.1)


@pytest.mark.slow
def test_a_positive_rate_under_a_numpyro_prior_has_its_gamma_posterior():
    counts = np.random.default_rng(1).poisson(4.0, 500)

    def loss(rate, counts):
        return rate - counts * jnp.log(rate)

    optimizer = optax.adamax(optax.cosine_decay_schedule(0.05, 3000))
    options = {"optimizer": optimizer, "num_steps": 3000}
    result = fit_minibatch(KEY, loss, 1.0, counts, prior=dist.Gamma(2, 1), **options)
    exact = stats.gamma(2 + counts.sum(), scale=1 / 501)
    assert result.q.mean == pytest.approx(exact.mean(), abs=exact.std() / 4)
    assert result.q.stddev == pytest.approx(exact.std(), rel=0.1)
    log_z = special.gammaln(2 + counts.sum()) - (2 + counts.sum()) * np.log(501)
    assert result.free_energy == pytest.approx(-log_z, abs=0.1)
    assert result.draws(KEY, 5)["params"].shape == (1, 5)


@pytest.mark.slow
def test_a_posterior_over_a_networks_weights_classifies():
    network = linen.Sequential([linen.Dense(64), jnp.tanh, linen.Dense(2)])
    labels = (X[:, 0] * X[:, 1] > 0).astype(int)

    def loss(params, batch):
        logits = network.apply(params, batch["x"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])

    init, data = jax.jit(network.init)(KEY, X), {"x": X, "y": labels}
    result = fit_minibatch(KEY, loss, init, data, 0.1, PRIOR, num_steps=1500)
    assert isinstance(result.q, fejax.DiagonalGaussian)
    assert np.mean(network.apply(result.q.sample(KEY), X).argmax(1) == labels) > 0.93


@pytest.mark.parametrize(
    ("loss", "data", "message"),
    [
        (lambda w, batch: squared_error(w, batch).mean(), (X, Y), "one value for each row"),
        (squared_error, (X, Y[1:]), "one row for each example"),
        (squared_error, (X, Y * np.nan), r"data\[0\] = nan"),
    ],
)
def test_bad_input_is_named(loss, data, message):
    with pytest.raises(ValueError, match=message):
        fit_minibatch(KEY, loss, np.zeros(3), data)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["full", pytest.param("diagonal", marks=pytest.mark.slow)])
def test_features_need_no_centring_or_scaling(family):
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(20_000), rng.normal([2000, 0], [10, 1e-3], (20_000, 2))])
    y = x @ [-400, 0.2, 3000] + rng.normal(size=20_000)
    result = fit_minibatch(KEY, squared_error, np.zeros(3), (x, y), family=family)
    precision = x.T @ x
    error = result.q.mean - np.linalg.solve(precision, x.T @ y)
    assert result.converged
    assert error @ precision @ error < 0.5
    variances = np.diag(np.linalg.inv(precision)) if family == "full" else 1 / np.diag(precision)
    np.testing.assert_allclose(result.q.stddev, variances**0.5, rtol=0.1)


@pytest.mark.slow
def test_a_stall_on_a_ridge_of_300_parameters_is_not_convergence():
    rng = np.random.default_rng(0)
    units = 10 ** rng.uniform(-2, 2, 300)
    x = rng.normal(5, 1, (20_000, 300)) * units
    y = x @ (rng.normal(size=300) / units) + rng.normal(size=20_000)
    with pytest.warns(fejax.ConvergenceWarning, match="centre and scale"):
        assert not fit_minibatch(KEY, squared_error, np.zeros(300), (x, y)).converged
