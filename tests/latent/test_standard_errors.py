import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from benchmarks.datasets import federal_funds
from fejax import ConvergenceWarning
from fejax.latent import Categorical, Gaussian, Mixture, Regression, hmm, mixture
from tests.latent.test_families import Exponential

KEY = jax.random.key(0)


@pytest.mark.slow
def test_shares_have_binomial_errors_and_an_unseen_category_is_on_the_boundary():
    data = ["a"] * 30 + ["c"] * 70
    fit = mixture.fit(KEY, data, 1, family=Categorical(["a", "b", "c"]), num_starts=1)
    error = np.sqrt(0.3 * 0.7 / 100)
    assert_allclose(fit.standard_errors(data).components, [[[error, np.nan, error]]], rtol=1e-4)
    assert_array_equal(fit.on_boundary(data).components, [[[False, True, False]]])
    with pytest.raises(ValueError, match="the data that was fitted"):
        fit.standard_errors(["a"] * 100)


@pytest.mark.slow
def test_a_users_family_has_errors_only_at_a_maximum_and_no_bic_without_a_count():
    data, start = np.arange(1.0, 101), Mixture(np.ones(1), np.array([0.05]), Exponential())
    fit = mixture.fit(KEY, data, 1, init=start)
    assert_allclose(fit.standard_errors(data).components, [1 / 50.5 / 10], rtol=1e-4)
    with pytest.raises(NotImplementedError, match="num_parameters"):
        _ = fit.bic
    early = fit.replace(params=start, log_likelihood=start.log_prob(data).sum())
    with pytest.warns(ConvergenceWarning, match="no isolated maximum"):
        assert np.isnan(early.standard_errors(data).components).all()


@pytest.mark.slow
@pytest.mark.parametrize("is_lagged", [False, True])
def test_the_federal_funds_rate_is_fitted_as_by_statsmodels(is_lagged):
    peer, rate = pytest.importorskip("statsmodels.tsa.api"), federal_funds()
    y, x = (rate[1:], rate[:-1]) if is_lagged else (rate, None)
    expected = peer.MarkovRegression(y, 2, exog=x).fit()
    fit = hmm.fit(KEY, y, 2, family=Regression("tied"), covariates=x, initial="stationary")
    order = np.argsort(fit.params.components.intercepts[:, 0])[np.argsort(expected.params[2:4])]

    def flat(model):
        parts, first = model.components, model.transitions[order, order[0]]
        lines = parts.intercepts[order], parts.coefficients[order], parts.variances[0]
        return np.concatenate([first, *map(np.ravel, lines)])

    assert_allclose([fit.log_likelihood, fit.bic], [expected.llf, expected.bic], atol=0.01, rtol=0)
    assert_allclose(flat(fit.params), expected.params, rtol=0.02)
    assert_allclose(flat(fit.standard_errors(y, covariates=x)), expected.bse, rtol=0.02)


@pytest.mark.slow
def test_nominal_intervals_cover_the_truth_in_tables_with_gaps():
    rng, means = np.random.default_rng(0), np.array([[0.0, 0], [4, 2]])
    covariance = np.array([[1, 0.5], [0.5, 1]])
    data = means[(rng.random((500, 3000)) < 0.4).astype(int)]
    data += rng.multivariate_normal([0, 0], covariance, (500, 3000))
    truth = Mixture(np.array([0.6, 0.4]), Gaussian().components(means, [covariance] * 2))

    def reported(model):
        return model.weights, model.components.means, model.components.covariances

    def is_covered(data, mask):
        fit = mixture.fit(KEY, data, 2, mask=mask, init=truth)
        found = map(reported, (fit.params, truth, fit.standard_errors(data, mask=mask)))
        return jax.tree.map(lambda value, true, error: abs(value - true) < 1.96 * error, *found)

    masks = rng.random(data.shape) > 0.1
    for covered in jax.jit(jax.vmap(is_covered))(data, masks):
        assert 0.92 <= covered.mean(0).min() <= covered.mean(0).max() <= 0.98


@pytest.mark.slow
def test_errors_with_gaps_are_those_of_a_hessian_in_float64():
    rng = np.random.default_rng(0)
    data = rng.normal(size=(800, 2)) @ [[1, 0.5], [0, 1]] + (rng.random((800, 1)) < 0.4) * [3, 2]
    mask = rng.random(data.shape) > 0.1
    start = Mixture([0.6, 0.4], Gaussian().components([[0, 0], [3, 2]]))
    fit = mixture.fit(KEY, data, 2, mask=mask, init=start)

    def flat(model):
        means, covariances = model.components.means, model.components.covariances
        parts = model.weights[:1], means, covariances[:, [0, 0, 1], [0, 1, 1]]
        return np.concatenate([np.ravel(part) for part in parts]).astype(float)

    def loss(values):
        total = 0
        for seen in np.array([[1, 1], [1, 0], [0, 1]], bool):
            rows, means = data[(mask == seen).all(1)][:, seen], values[1:5].reshape(2, 2)[:, seen]
            covariances = values[5:].reshape(2, 3)[:, [[0, 1], [1, 2]]][:, seen][:, :, seen]
            a, b = map(stats.multivariate_normal.pdf, [rows] * 2, means, covariances)
            total -= np.log(values[0] * a + (1 - values[0]) * b).sum()
        return total

    best, steps = flat(fit.params), 1e-4 * np.eye(11)
    slopes = [[loss(best + b + a) - loss(best + b - a) for a in steps] for b in (*steps, *-steps)]
    bends = np.subtract(*np.split(np.array(slopes), 2))
    expected = np.sqrt(np.linalg.inv(bends / 4e-8).diagonal())
    assert_allclose(flat(fit.standard_errors(data, mask=mask)), expected, rtol=5e-3)
