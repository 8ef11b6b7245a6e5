import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp, softmax

from fejax import DiagonalGaussian, FullGaussian, dv_bound, elbo

KEY = jax.random.key(0)
vectors = arrays(float, 5, elements=st.floats(-10, 10))


@given(logits=vectors, log_joint=vectors)
def test_elbo_is_the_evidence_less_the_divergence_to_the_posterior(logits, log_joint):
    q = softmax(logits)
    expected = logsumexp(log_joint) - stats.entropy(q, softmax(log_joint))
    assert_allclose(elbo(q, log_joint), expected, atol=1e-5)


def test_elbo_ignores_impossible_states_and_sweeps_temperatures():
    q, log_joint = [0.5, 0.5, 0], [-1, -3, -np.inf]
    sweep = jax.vmap(lambda t: elbo(q, log_joint, temperature=t))(jnp.array([0.0, 1.0, 2.0]))
    assert_allclose(sweep, -2 + np.log(2) * np.arange(3), rtol=1e-6)


def log_joint(x, observation):
    return jnp.sum(norm.logpdf(x) + norm.logpdf(observation, x))


@pytest.mark.slow
@pytest.mark.parametrize(
    "posterior",
    [
        lambda mean: DiagonalGaussian(mean, 0.5**0.5),
        lambda mean: FullGaussian(mean, jnp.eye(2) * 0.5**0.5),
        lambda mean: dist.Normal(mean, 0.5**0.5),
        lambda mean: dist.MultivariateNormal(mean, jnp.eye(2) / 2),
    ],
)
def test_sampled_elbo_is_the_evidence_at_the_posterior(posterior):
    y = jnp.array([1.0, -2.0])
    value = elbo(posterior(y / 2), log_joint, key=KEY, args=(y,))
    assert_allclose(value, stats.norm.logpdf(y, scale=2**0.5).sum(), rtol=1e-5)


def test_sampled_elbo_and_its_gradient_match_the_closed_form_on_a_pytree():
    def sampled(scale, temperature):
        q = DiagonalGaussian({"a": jnp.ones(2), "b": 1.0}, scale)

        def log_density(x):
            return -(jnp.sum(x["a"] ** 2) + x["b"] ** 2) / 2

        return elbo(q, log_density, key=KEY, num_samples=40_000, temperature=temperature)

    t = jnp.array([0.5, 2.0])
    value, slope = jax.vmap(jax.value_and_grad(sampled), (None, 0))(0.5, t)
    assert_allclose(value, 3 * (-1.25 / 2 + t * stats.norm.entropy(scale=0.5)), atol=0.03)
    assert_allclose(slope, 3 * (-0.5 + t / 0.5), atol=0.04)


def test_sampled_elbo_keeps_the_entropy_of_a_gaussian_narrower_than_rounding():
    q = FullGaussian(jnp.ones(2), jnp.array([[1e-12, 0], [1.0, 1e-12]]))
    value = elbo(q, lambda x: 0 * x[0], key=KEY, num_samples=10_000)
    assert_allclose(value, 2 * stats.norm.entropy(scale=1e-12), atol=0.05)


def test_a_discrete_distribution_has_an_unbiased_gradient():
    table, logits = jnp.array([-1.0, 0.5, -3.0]) - 100, jnp.array([0.3, -0.2, 0.1])

    def sampled(logits):
        return elbo(dist.Categorical(logits=logits), lambda i: table[i], key=KEY, num_samples=10**5)

    q = softmax(logits)
    terms = table - np.log(q)
    assert_allclose(jax.grad(sampled)(logits), q * (terms - q @ terms), atol=0.01)


def test_a_log_joint_that_is_not_a_scalar_is_refused():
    with pytest.raises(ValueError, match=r"log_joint must return a scalar.*\(2,\)"):
        elbo(DiagonalGaussian(jnp.zeros(2)), norm.logpdf, key=KEY)


@pytest.mark.parametrize("offset", [np.float32(0), np.float32(1e6), 1e12])
def test_dv_bound_ignores_a_shared_offset(offset):
    scores_p, scores_q = (
        np.array(s, type(offset)) + offset for s in ([101, 102, 103], [99, 100, 101])
    )
    assert_allclose(dv_bound(scores_p, scores_q), 1.691006, atol=1e-6)


@given(logits_p=vectors, logits_q=vectors, critic=vectors)
def test_dv_bound_is_below_kl_and_tight_at_the_log_ratio(logits_p, logits_q, critic):
    p, q = softmax(logits_p), softmax(logits_q)
    weights, kl = {"weights_p": p, "weights_q": q}, stats.entropy(p, q)
    value = dv_bound(critic, critic, **weights)
    assert_allclose(value, p @ critic - logsumexp(critic, b=q), atol=1e-5)
    assert value <= kl + 1e-5
    assert_allclose(dv_bound(np.log(p / q), np.log(p / q), **weights), kl, atol=1e-5)


def test_dv_bound_sweeps_temperatures_and_batches():
    rng = np.random.default_rng(0)
    scores_p, scores_q, t = rng.normal(size=(2, 7)), rng.normal(size=(2, 9)), np.array([0.1, 1, 9])
    sweep = jax.vmap(lambda t: dv_bound(scores_p, scores_q, temperature=t))(t)
    expected = [scores_p.mean(-1) / s - logsumexp(scores_q / s, -1, b=1 / 9) for s in t]
    assert_allclose(sweep, expected, rtol=1e-5, atol=1e-6)


def test_dv_bound_has_the_gradient_of_its_formula_and_skips_zero_weights():
    scores = jnp.array([0.0, 1.0, 1e30])
    weights = {"weights_p": [1, 3, 0], "weights_q": [1, 1, 0]}
    in_p, in_q = jax.grad(lambda *s: dv_bound(*s, **weights), (0, 1))(scores, scores)
    assert_allclose(in_p, [0.25, 0.75, 0], atol=1e-6)
    assert_allclose(in_q, [*-softmax([0, 1]), 0], atol=1e-6)


def log_normal(x, centre):
    return norm.logpdf(x, centre, 1.0) - 3


@pytest.mark.slow
def test_the_importance_weighted_bound_rises_from_the_elbo_to_the_evidence():
    def bound(count, **options):
        def once(key):
            q = DiagonalGaussian(1.0, 1.5)
            return elbo(q, log_normal, key=key, num_samples=count, args=(0.0,), **options)

        return jax.vmap(once)(jax.random.split(KEY, 2000))

    assert_allclose(bound(1, importance_weighted=True), bound(1), atol=1e-5)
    few, many = (bound(count, importance_weighted=True).mean() for count in (4, 500))
    assert bound(4).mean() < few - 0.3 < many - 0.35
    assert_allclose(many, -3, atol=0.005)


@pytest.mark.slow
@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_path_derivative_has_the_same_mean_and_no_noise_at_the_posterior(is_weighted):
    def bound(x, key, is_by_path):
        options = {"importance_weighted": is_weighted, "path_derivative": is_by_path}
        q = DiagonalGaussian(x[0], x[1])
        return elbo(
            q, log_normal, key=key, num_samples=3, temperature=x[3], args=(x[2],), **options
        )

    def samples(derivative, x, is_by_path):
        keys = jax.random.split(KEY, 100_000)
        return jax.vmap(derivative(bound), (None, 0, None))(jnp.array(x), keys, is_by_path)

    assert_allclose(samples(jax.grad, [0.5, 1, 0.5, 1], True)[:, :2], 0, atol=1e-5)
    for derivative in (jax.grad, jax.hessian):
        plain, by_path = (samples(derivative, [1, 1.3, 0, 0.8], on) for on in (False, True))
        assert_allclose(by_path.mean(0), plain.mean(0), atol=0.03)


def test_the_weighted_bound_on_discrete_draws_has_an_unbiased_gradient():
    log_joint = jnp.log(jnp.array([0.1, 0.3]))

    def exact(logit):
        q = jax.nn.softmax(jnp.array([0, logit]))
        weights = jnp.exp(log_joint) / q
        return q @ jnp.log((weights[:, None] + weights) / 2) @ q

    def ours(logit, key):
        q, options = dist.Bernoulli(logits=logit), {"num_samples": 2, "importance_weighted": True}
        return elbo(q, lambda z: log_joint[z], key=key, **options)

    gradients = jax.vmap(jax.grad(ours), (None, 0))(-0.5, jax.random.split(KEY, 100_000))
    assert_allclose(gradients.mean(), jax.grad(exact)(-0.5), atol=0.005)
