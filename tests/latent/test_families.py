import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from fejax._base import triangular
from fejax.latent import Bernoulli, Categorical, Family, Gaussian, Mixture, Poisson, mixture

KEY = jax.random.key(0)
TABLES = np.array([[[0.8, 0.1, 0.1]] * 4, [[0.1, 0.3, 0.6]] * 4])


class Exponential(Family):
    def log_prob(self, rates, data):
        return jnp.log(rates) - data * rates

    def statistics(self, rates, data, responsibilities):
        return data[:, 0] @ responsibilities

    def maximise(self, rates, statistics, counts):
        return counts / statistics

    def sample(self, key, rates, labels):
        return jax.random.exponential(key, (len(labels), 1)) / rates[labels, None]


class CountedExponential(Exponential):
    def num_parameters(self, rates):
        return rates.size


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "truth", "num_parameters"),
    [
        (Poisson(), np.array([[2.0, 9.0], [7.0, 1.0]]), 4),
        (Bernoulli(), np.array([[0.9] * 5, [0.2] * 5]), 10),
        (Categorical(3), TABLES, 16),
        (CountedExponential(), np.array([1.0, 30.0]), 2),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_family_is_recovered_from_its_samples(family, truth, num_parameters):
    model = Mixture(np.array([0.3, 0.7]), truth, family)
    data, _ = model.sample(KEY, 3000)
    fit = mixture.fit(KEY, data, 2, family=Categorical() if family == Categorical(3) else family)
    order = np.argsort(fit.params.weights)
    assert_allclose(fit.params.weights[order], [0.3, 0.7], atol=0.03)
    assert_allclose(fit.params.components[order], truth, atol=0.04, rtol=0.08)
    assert np.diff(fit.history).max() < 5e-7 * abs(fit.free_energy)
    assert fit.params.num_parameters == 1 + num_parameters


def test_poisson_is_accurate_from_zero_to_millions():
    counts, rates = np.array([[0, 1, 7, 8, 50, 4_000_000]]).T, np.array([[0, 0.5, 9, 4_001_000]])
    found = jax.jit(Poisson().log_prob)(jnp.array(rates.T), jnp.array(counts, float))
    assert_allclose(found, stats.poisson.logpmf(counts, rates), rtol=2e-6)


def test_bernoulli_rules_out_only_what_is_impossible():
    probs, bits = np.array([[0, 0.25], [1, 0.5]]), np.array([[0.0, 1], [1, 0]])
    expected = stats.bernoulli.logpmf(bits[:, None], probs).sum(-1)
    assert_allclose(Bernoulli().log_prob(jnp.array(probs), jnp.array(bits)), expected, rtol=1e-6)


def test_categorical_multiplies_its_columns():
    found = Categorical(3).log_prob(jnp.array(TABLES), jnp.array([[0.0, 1, 2, 2]]))
    assert_allclose(np.exp(found), [[0.8 * 0.1**3, 0.1 * 0.3 * 0.36]], rtol=1e-5)


def test_a_users_family_survives_a_component_that_no_point_visits():
    start = Mixture([0.5, 0.5], np.array([1.0, 1e4]), Exponential())
    assert_allclose(mixture.fit(KEY, [1, 2, 3], 2, init=start).params.components, [0.5, 1e4])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Gaussian("round"), "not known"),
        (lambda: Gaussian().components([[0, 0]], [[[1, 2], [2, 1]]]), "is not a variance"),
        (lambda: Gaussian("diagonal").components([[0, 0]], [1, 2, 3]), r"Pass \(1, 2\)"),
        (lambda: mixture.fit(KEY, [0, 2], 1, family=Bernoulli()), "takes 0 or 1"),
        (lambda: mixture.fit(KEY, [0, 3], 1, family=Categorical(3)), "num_categories − 1"),
        (lambda: Mixture([1], [[1, 2]], Poisson()).log_prob([1]), "1 columns"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("last", [5.0, 0.25], ids=["regular", "singular"])
def test_an_accelerators_factorisation_has_the_same_floor(last, monkeypatch):
    monkeypatch.setattr(triangular, "on_cpu", lambda: False)
    matrix, least = np.array([[[4, 1], [1, last]]], "f"), np.full((1, 2), 0.5, "f")
    root = [[2, 0], [0.5, max(last - 0.25, 0.5) ** 0.5]]
    assert_allclose(triangular.inverse_cholesky(matrix, least)[0], np.linalg.inv(root), atol=1e-6)
