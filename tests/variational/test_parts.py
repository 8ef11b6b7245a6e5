import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

import fejax
from fejax import variational
from fejax._base import streams
from fejax.variational import modes
from fejax.variational.checks import rounding_error
from fejax.variational.evidence import pareto_k
from fejax.variational.target import as_gaussian, log_prior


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
    return [log_prior(prior, params), as_gaussian(prior, params).log_prob(params)]


def test_a_pytree_of_gaussian_priors_is_one_gaussian():
    params = {"a": jnp.array([1.0, -1.0]), "b": {"c": jnp.array(0.5), "d": jnp.ones(2)}}
    covariance = np.array([[2.0, 1.0], [1.0, 2.0]])
    expected = stats.multivariate_normal.logpdf([1, -1], cov=covariance)
    expected += stats.norm.logpdf([0.5, 1, 1], 1, 3).sum()
    for rest in (dist.Normal(1.0, 3.0), fejax.DiagonalGaussian(1.0, 3.0)):
        prior = {"a": dist.MultivariateNormal(np.zeros(2), covariance), "b": rest}
        assert _both_log_priors(prior, params) == pytest.approx([expected] * 2, rel=1e-5)
    assert as_gaussian({"b": rest}, params) is None
    assert log_prior(lambda p: -p["b"]["d"], params) == -2


def test_labelled_inputs_are_matched_by_label():
    y, mean = pd.Series([0.0, 3.0, 9.0]), pd.Series([1.0, 2.0, 4.0])
    np.testing.assert_array_equal(
        variational.gaussian_power_loss(y, mean[::-1], 1.0, 0.5),
        variational.gaussian_power_loss(y.to_numpy(), mean.to_numpy(), 1.0, 0.5),
    )
    with pytest.raises(ValueError, match="labels"):
        variational.density_power_loss(y, mean.set_axis([4, 5, 6]), 0.5)
    interval = variational.Interval((y - 1)[::-1], (y + 1)[::-1])
    np.testing.assert_array_equal(variational.pose(jnp.sum, y, transform=interval).space.start, 0)


def test_scouts_set_out_from_the_prior_where_it_can_be_sampled():
    flat = dist.ImproperUniform(dist.constraints.real, (), ())
    prior = {"a": dist.LogNormal(50, 1), "b": fejax.DiagonalGaussian(-900.0), "c": flat}
    target = variational.pose(lambda p: 0.0, dict.fromkeys("abc", 1.0), 1.0, prior)

    @jax.jit
    def first_pair(seed):
        frame = target.around(seed, jnp.zeros(3))
        return modes._new_scouts(seed, target, frame, 2).points(frame)

    np.testing.assert_allclose(first_pair(np.uint32([0, 0])), [[50, -900, 0]] * 2, atol=5)


def test_a_correlation_prior_takes_a_numpy_init_under_jit():
    def start():
        return variational.pose(jnp.sum, np.eye(3), 1.0, dist.LKJCholesky(3)).space.start

    np.testing.assert_array_equal(jax.jit(start)(), np.zeros(3))


def _in_a_loop(fn):
    return lambda x: jax.lax.scan(lambda total, y: (total + fn(x * y), y), 0.0, jnp.ones(1))[0]


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit, jax.checkpoint, _in_a_loop])
def test_the_rounding_error_of_a_cancellation_is_that_of_its_terms(wrap):
    found = jax.jit(lambda x: rounding_error(wrap(lambda x: (x + 3e7) - 3e7), x))(0.7)
    assert 0.5 <= found / np.spacing(np.float32(3e7)) <= 1


def test_the_rounding_errors_of_equal_terms_add_up_and_those_of_others_cancel():
    @jax.jit
    def error(terms):
        return rounding_error(lambda x: jnp.sum((x + terms) - terms), jnp.float32(0.3))

    each = 1e4 * np.finfo(np.float32).eps / 2
    assert error(np.full(10_000, 1e4)) == pytest.approx(10_000 * each, rel=0.01)
    assert error(np.random.default_rng(0).uniform(9e3, 1e4, 10_000)) < 400 * each


def test_the_streams_of_neighbouring_seeds_are_uniform_and_unrelated():
    seeds = np.uint32(np.argwhere(np.ones((16, 16))))
    uniform = np.stack([streams.words(seed, (256,)) for seed in seeds]) / 2**32
    assert stats.kstest(uniform.ravel(), "uniform").pvalue > 0.001
    for rows in (uniform, uniform.T):
        scores = 16 * np.corrcoef(rows)[np.triu_indices(256, 1)]
        assert scores.std() == pytest.approx(1, abs=0.02)
        assert abs(scores).max() < 5.5


@pytest.mark.usefixtures("float64")
def test_a_streams_key_fills_every_bit_of_a_float64():
    uniform = np.asarray(jax.random.uniform(streams.nth_key(np.uint32([0, 0]), 0), (4096,)))
    for digits in (uniform, uniform * 2**32 % 1):
        assert stats.kstest(digits, "uniform").pvalue > 0.001
