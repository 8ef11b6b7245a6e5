import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fejax import DiagonalGaussian, FullGaussian, LowRankGaussian

KEY = jax.random.key(0)
KINDS = ["diagonal", "full", "low_rank"]


def example(kind, seed=0):
    """A Gaussian over four numbers, with its mean and covariance in float64."""
    rng = np.random.default_rng(seed)
    mean, scale, factor = rng.normal(size=4), rng.uniform(0.5, 2, 4), rng.normal(size=(4, 2))
    covariance = np.diag(scale**2) + (kind != "diagonal") * factor @ factor.T
    q = {
        "diagonal": DiagonalGaussian(mean, scale),
        "full": FullGaussian(mean, np.linalg.cholesky(covariance)),
        "low_rank": LowRankGaussian(mean, scale, factor),
    }[kind]
    return q, mean, covariance


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_density_entropy_and_moments_match_scipy(kind):
    q, mean, covariance = example(kind)
    reference, points = stats.multivariate_normal(mean, covariance), np.arange(12.0).reshape(3, 4)
    np.testing.assert_allclose(q.log_prob(points), reference.logpdf(points), rtol=1e-5)
    np.testing.assert_allclose(q.entropy(), reference.entropy(), rtol=1e-6)
    np.testing.assert_allclose(q.covariance, covariance, atol=1e-5)
    np.testing.assert_allclose(q.stddev, np.sqrt(np.diag(covariance)), rtol=1e-6)
    draws = q.sample(KEY, 40_000)
    np.testing.assert_allclose(draws.mean(0), mean, atol=0.05)
    np.testing.assert_allclose(np.cov(draws.T), covariance, atol=0.15)


@pytest.mark.parametrize(
    ("first", "second"), [*((k, "diagonal") for k in KINDS), ("diagonal", "low_rank")]
)
@given(seed=st.integers(0, 1000), alpha=st.floats(0.05, 0.95))
def test_divergences_match_their_closed_forms(first, second, seed, alpha):
    (q, m, s), (p, n, t) = example(first, seed), example(second, seed + 1)
    blend = alpha * t + (1 - alpha) * s
    log_s, log_t, log_blend = (np.linalg.slogdet(a)[1] for a in (s, t, blend))
    kl = np.trace(np.linalg.solve(t, s + np.outer(m - n, m - n))) - 4 + log_t - log_s
    renyi = alpha * (m - n) @ np.linalg.solve(blend, m - n)
    renyi += (log_blend - (1 - alpha) * log_s - alpha * log_t) / (1 - alpha)
    np.testing.assert_allclose(q.kl_divergence(p), kl / 2, rtol=1e-4)
    np.testing.assert_allclose(q.renyi_divergence(p, alpha), renyi / 2, rtol=1e-4)
    np.testing.assert_allclose(q.renyi_divergence(p, 1.0), kl / 2, rtol=1e-4)


def test_renyi_above_one_is_infinite_for_a_gaussian_that_is_too_wide():
    narrow = DiagonalGaussian(np.zeros(4), 0.1)
    for kind in ("diagonal", "full"):
        assert example(kind)[0].renyi_divergence(narrow, 2.0) == np.inf
        assert np.isnan(example(kind)[0].renyi_divergence(narrow, -1.0))


def test_a_small_divergence_over_many_weights_does_not_cancel():
    scale = np.float32(0.03 * 1.001)
    q, p = (DiagonalGaussian(jnp.zeros(100_000), s) for s in (scale, np.float32(0.03)))
    ratio = float(scale) / float(np.float32(0.03))
    assert q.kl_divergence(p) == pytest.approx(1e5 * ((ratio**2 - 1) / 2 - np.log(ratio)), rel=1e-3)


def test_low_rank_gradients_are_finite_at_a_factor_of_zero():
    def value(factor):
        q = LowRankGaussian(jnp.zeros(3), 1.0, factor)
        return q.log_prob(q.sample(KEY) + 1)

    np.testing.assert_array_equal(jax.jit(jax.grad(value))(jnp.zeros((3, 2))), 0)


def test_a_pytree_keeps_its_structure():
    q = DiagonalGaussian({"w": jnp.zeros((2, 3)), "b": 1.0}, {"w": 0.5, "b": 2.0})
    draws = q.sample(KEY, (5, 7))
    assert jax.tree.map(jnp.shape, draws) == {"w": (5, 7, 2, 3), "b": (5, 7)}
    expected = stats.norm.logpdf(draws["w"], 0, 0.5).sum((2, 3)) + stats.norm.logpdf(
        draws["b"], 1, 2
    )
    np.testing.assert_allclose(q.log_prob(draws), expected, rtol=1e-5)
    assert q.stddev["b"] == 2


def test_bad_shapes_and_sizes_are_named():
    with pytest.raises(ValueError, match="factor has shape"):
        LowRankGaussian(jnp.zeros(3), 1.0, jnp.ones(3)).entropy()
    with pytest.raises(ValueError, match="scale_tril has shape"):
        FullGaussian(jnp.zeros(3), jnp.eye(2)).entropy()
    with pytest.raises(ValueError, match="batch axes first"):
        DiagonalGaussian(jnp.zeros(3)).log_prob(jnp.zeros((3, 2)))
    with pytest.raises(ValueError, match="same pytree"):
        DiagonalGaussian(jnp.zeros(3)).kl_divergence(DiagonalGaussian(0.0))
    with pytest.raises(ValueError, match="too large"):
        _ = DiagonalGaussian(jnp.zeros(5000)).covariance
    with pytest.raises(ValueError, match="not a standard deviation"):
        DiagonalGaussian(jnp.zeros(3), -1.0)
    with pytest.raises(ValueError, match="cholesky"):
        FullGaussian([0, 1], [[2, 1], [1, 2]])
    assert np.isnan(DiagonalGaussian(jnp.zeros(3), jnp.array(-1.0)).entropy())


def test_a_list_of_numbers_is_one_array():
    assert DiagonalGaussian([0, 1], [1, 2]).sample(jax.random.key(0), 3).shape == (3, 2)


def test_a_low_rank_entropy_has_the_gradient_of_a_log_determinant():
    factor = np.random.default_rng(0).normal(size=(5, 2))
    gradient = jax.grad(lambda w: LowRankGaussian(jnp.zeros(5), 1.0, w).entropy())(factor)
    expected = np.linalg.solve(np.eye(5) + factor @ factor.T, factor)
    np.testing.assert_allclose(gradient, expected, atol=1e-6)
