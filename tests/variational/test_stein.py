import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from fejax import variational
from fejax.variational import fit_particles

KEY = jax.random.key(0)


@pytest.mark.slow
def test_a_correlated_gaussian_in_20_dimensions_keeps_its_covariance():
    root = np.tril(np.random.default_rng(0).normal(size=(20, 20)), -1) / 3 + np.eye(20)
    whitening = np.linalg.inv(root)
    result = fit_particles(
        KEY, lambda x: jnp.sum((whitening * (x - 5)).sum(1) ** 2) / 2, np.zeros(20)
    )
    whitened = (np.asarray(result.particles) - 5) @ whitening.T
    np.testing.assert_allclose(whitened.mean(0), 0, atol=0.02)
    np.testing.assert_allclose(np.cov(whitened.T, ddof=0), np.eye(20), atol=0.05)


@pytest.mark.slow
def test_particles_follow_two_modes_and_a_skew():
    def loss(p):
        modes = jnp.logaddexp(np.log(3) - (p["x"] - 5) ** 2 / 2, -((p["x"] + 5) ** 2) / 2)
        return p["rate"] - jnp.log(p["rate"]) - modes

    init, transform = {"x": 4.0, "rate": 1.0}, {"rate": variational.Positive()}
    result = fit_particles(KEY, loss, init, transform=transform)
    x = np.asarray(result.particles["x"])
    assert np.mean(x > 0) == pytest.approx(0.75, abs=0.03)
    assert x[x > 0].std() == pytest.approx(1, abs=0.1)
    assert stats.kstest(result.particles["rate"], stats.gamma(2).cdf).statistic < 0.05
    assert result.mean["rate"] == pytest.approx(2, abs=0.05)
    assert result.draws()["x"].shape == (1, 128)
    with pytest.raises(ValueError, match="init lies outside"):
        fit_particles(KEY, loss, init | {"rate": -1.0}, transform=transform)


def test_too_few_particles_are_refused():
    with pytest.raises(ValueError, match="must exceed the 200 parameters"):
        fit_particles(KEY, jnp.sum, np.zeros(200))
