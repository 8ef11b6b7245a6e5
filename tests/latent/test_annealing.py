import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize
from sklearn.mixture import GaussianMixture

from fejax.latent import Gaussian, mixture

KEY = jax.random.key(0)


@pytest.mark.slow
def test_merged_components_with_learnt_covariances_split_and_reach_the_optimum():
    rng = np.random.default_rng(0)
    centres = np.repeat([[2.0, 54], [4.3, 80], [7, 60]], [90, 150, 60], 0)
    data = centres + rng.normal(size=(300, 2)) * [0.3, 6]
    result = mixture.anneal(KEY, data, 3, np.geomspace(10, 1, 8))
    assert_allclose(result.path.params.components.means[0], [data.mean(0)] * 3, rtol=1e-3)
    peer = GaussianMixture(3, tol=1e-9, max_iter=10**4, means_init=centres[[0, 90, -1]])
    peer.set_params(
        weights_init=[0.3, 0.5, 0.2], precisions_init=np.array([np.diag([11, 0.03])] * 3)
    )
    peer.fit(data)
    assert_allclose(result.log_likelihood, 300 * peer.score(data), rtol=1e-6)
    assert result.path.converged.all()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_clusters_split_at_twice_their_largest_variance(seed):
    # Two pairs: the whole has variance 17 and splits at T = 34, and each pair at T = 2.
    data = np.repeat([-5.0, -3, 3, 5], 2000)
    schedule = [35, 33, 2.1, 1.9, 0]
    result = mixture.anneal(jax.random.key(seed), data, 4, schedule, family=Gaussian("fixed", 0.5))
    means = np.sort(result.path.params.components.means[..., 0], 1)
    assert [1 + np.sum(np.diff(row) > 0.1) for row in means] == [1, 2, 2, 4, 4]
    half_gap = optimize.brentq(lambda m: np.tanh(2 * m / 1.9) - m, 0.01, 1)
    assert_allclose(means[3], np.add.outer([-4, 4], [-half_gap, half_gap]).ravel(), atol=0.01)
    assert_allclose(means[4], [-5, -3, 3, 5], rtol=1e-6)


def test_a_schedule_is_a_vector():
    with pytest.raises(ValueError, match="Pass a schedule"):
        mixture.anneal(KEY, [1, 2], 1, 1.0)
