import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

import fejax
from fejax import variational
from fejax.variational import priors
from fejax.variational.evidence import pareto_k


@pytest.mark.parametrize("shape", [-0.3, 0.3, 0.7, 1.2])
def test_pareto_k_is_the_shape_of_a_pareto_tail(shape):
    weights = stats.genpareto.ppf((np.arange(20_000) + 0.5) / 20_000, shape)
    assert jax.jit(pareto_k)(np.log(weights)) == pytest.approx(shape, abs=0.03)


@pytest.mark.parametrize(
    "transform", [variational.Positive(), variational.Interval(-1.0, 3.0), variational.Simplex()]
)
@given(x=st.lists(st.floats(-3, 3), min_size=3, max_size=3))
def test_a_transform_has_its_inverse_and_its_jacobian(transform, x):
    x = jnp.array(x)
    y, jacobian = transform(x), _jacobian(transform, x)[:3]
    np.testing.assert_allclose(transform.inv(y), x, atol=1e-5)
    log_det = transform.log_abs_det_jacobian(x, y).sum()
    assert log_det == pytest.approx(np.linalg.slogdet(np.float64(jacobian))[1], abs=1e-3)


@jax.jit
def _jacobian(transform, x):
    return jax.jacfwd(transform)(x)


@given(y=st.floats(-50, 50), scale=st.floats(0.1, 10), beta=st.floats(0.01, 1))
def test_the_gaussian_power_loss_matches_quadrature(y, scale, beta):
    density = stats.norm(0, scale).pdf
    grid = np.linspace(-10, 10, 2001) * scale
    integral = integrate.trapezoid(density(grid) ** (1 + beta), grid)
    power = np.exp(beta * stats.norm.logpdf(y, 0, scale))
    expected = (1 - power) / beta + (integral - 1) / (1 + beta)
    found = variational.gaussian_power_loss(y, 0.0, scale, beta)
    assert found == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_the_power_loss_is_the_log_loss_at_zero_and_ignores_an_impossible_point():
    assert variational.density_power_loss(-7.0, 0.0, 0.0) == 7
    assert variational.density_power_loss(-np.inf, 0.0, 0.0) == np.inf
    assert jax.value_and_grad(variational.density_power_loss)(-jnp.inf, 0.0, 0.5) == (2, 0)
    with pytest.raises(ValueError, match="beta = -1"):
        variational.density_power_loss(-7.0, 0.0, -1)


@jax.jit
def _both_log_priors(prior, params):
    return [priors.log_prior(prior, params), priors.as_gaussian(prior, params).log_prob(params)]


def test_a_pytree_of_gaussian_priors_is_one_gaussian():
    params = {"a": jnp.array([1.0, -1.0]), "b": {"c": jnp.array(0.5), "d": jnp.ones(2)}}
    covariance = np.array([[2.0, 1.0], [1.0, 2.0]])
    expected = stats.multivariate_normal.logpdf([1, -1], cov=covariance)
    expected += stats.norm.logpdf([0.5, 1, 1], 1, 3).sum()
    for rest in (dist.Normal(1.0, 3.0), fejax.DiagonalGaussian(1.0, 3.0)):
        prior = {"a": dist.MultivariateNormal(np.zeros(2), covariance), "b": rest}
        assert _both_log_priors(prior, params) == pytest.approx([expected] * 2, rel=1e-5)
    assert priors.as_gaussian({"b": rest}, params) is None
    assert priors.log_prior(lambda p: -p["b"]["d"], params) == -2
