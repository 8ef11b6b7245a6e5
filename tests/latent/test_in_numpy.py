"""A direct fit of a small Gaussian mixture takes its steps in NumPy."""

import chex
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.mixture import GaussianMixture

from fejax._base import progress
from fejax.latent import CollapseWarning, Gaussian, Mixture, mixture

KEY = jax.random.key(0)


def clusters(count, d=3, k=3, separation=3):
    rng = np.random.default_rng(count)
    means = separation * rng.normal(size=(k, d))
    return means[rng.integers(k, size=count)] + rng.normal(size=(count, d)) * (1 + np.arange(d))


@pytest.mark.parametrize(("count", "kind"), [(50, "tied"), (3000, "full"), (20_000, "diagonal")])
def test_nothing_compiles(count, kind, compilations):
    before, family = compilations(), Gaussian(kind)
    fit = mixture.fit(KEY, clusters(count), 3, family=family)
    assert compilations() == before
    assert fit.converged
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(fit))


@pytest.mark.filterwarnings("ignore::fejax.ConvergenceWarning", "ignore:Best performing")
@pytest.mark.parametrize("kind", ["full", "diag", "spherical"])
@pytest.mark.parametrize("offset", [0, 3e3, 1e5])
def test_steps_are_those_of_float64_however_far_a_cluster_lies(kind, offset):
    data = np.float32(np.r_[clusters(25_000, k=2), clusters(9000, k=1) + offset])
    weights, means = np.full(3, 1 / 3), np.float64(data[[0, 1, -1]])
    ones = {"full": np.tile(np.eye(3), (3, 1, 1)), "diag": np.ones((3, 3)), "spherical": np.ones(3)}
    peer = GaussianMixture(3, covariance_type=kind, tol=0, max_iter=4, reg_covar=0)
    peer.set_params(weights_init=weights, means_init=means, precisions_init=ones[kind])
    peer.set_params(init_params="random_from_data").fit(np.float64(data))
    start = Mixture(weights, Gaussian(kind).components(means), Gaussian(kind))
    fit = mixture.fit(KEY, data, 3, init=start, max_steps=4, tol=0)
    assert_allclose(fit.params.components.means, peer.means_, rtol=1e-7, atol=2e-5)
    assert_allclose(fit.params.weights, peer.weights_, rtol=1e-5)
    assert_allclose(fit.log_likelihood, peer.score(np.float64(data)) * len(data), rtol=2e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::fejax.ConvergenceWarning")
def test_each_start_pools_a_tied_covariance_by_itself():
    def fit(data):
        return mixture.fit(KEY, data, 4, family=Gaussian("tied"), max_steps=5, tol=0)

    data = np.float32(clusters(400, separation=1))
    chex.assert_trees_all_close(fit(data), jax.jit(fit)(data), rtol=2e-4, atol=2e-4)


def test_a_fit_does_not_depend_on_when_its_bar_is_drawn(monkeypatch):
    data = clusters(5000, separation=1)
    expected = mixture.fit(KEY, data, 3)
    monkeypatch.setattr(progress, "paced", lambda total, _, name: progress.blocks(total, 7, name))
    chex.assert_trees_all_equal(mixture.fit(KEY, data, 3), expected)


def test_a_component_on_one_value_is_reported_and_spoils_no_other():
    data = np.r_[np.random.default_rng(0).normal(size=300), np.full(100, 50.0)]
    with pytest.warns(CollapseWarning):
        components = mixture.fit(KEY, data, 2).params.components
    order = np.argsort(components.means[:, 0])
    assert_allclose(components.means[order, 0], [data[:300].mean(), 50], atol=1e-5)
    assert_allclose(components.variances[order[0], 0], data[:300].var(), rtol=1e-5)
