import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp, softmax

from fejax import entropy, kl_divergence, renyi_divergence
from tests.reference import central_difference

distributions = arrays(float, 6, elements=st.floats(-20, 20)).map(softmax)


def renyi(q, p, alpha):
    return logsumexp(alpha * np.log(q) + (1 - alpha) * np.log(p)) / (alpha - 1)


@given(q=distributions, p=distributions)
def test_entropy_and_divergences_match_float64(q, p):
    assert_allclose(entropy(q), stats.entropy(q), atol=1e-6)
    assert_allclose(kl_divergence(q, p), stats.entropy(q, p), rtol=1e-5, atol=1e-7)
    orders = [0.3, 0.999, 1.001, 2, 50]
    expected = [renyi(q, p, alpha) for alpha in orders]
    assert_allclose(renyi_divergence(q, p, orders), expected, rtol=2e-5, atol=2e-6)


def test_shared_zeros_do_not_count_and_missing_support_is_infinite():
    assert_allclose(kl_divergence([0.5, 0.5, 0], [0.25, 0.75, 0]), 0.143841, atol=1e-6)
    assert kl_divergence([0.5, 0.5, 0], [1, 0, 0]) == np.inf
    divergences = renyi_divergence([0.5, 0.5, 0], [0.5, 0, 0.5], [0, 0.5, 1, 2])
    assert_allclose(divergences, [np.log(2), 2 * np.log(2), np.inf, np.inf], rtol=1e-6)


def test_renyi_has_its_limits():
    q, p = [0.5, 0.5, 0], [0.1, 0.6, 0.3]
    expected = [-np.log(0.7), stats.entropy(q, p), np.log(5)]
    assert_allclose(renyi_divergence(q, p, [0, 1, np.inf]), expected, rtol=1e-6)


def test_close_distributions_have_a_small_accurate_divergence():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(200, 20))
    q, p = softmax(logits, -1), softmax(logits + 1e-4 * rng.normal(size=logits.shape), -1)
    expected = stats.entropy(q, p, axis=-1)
    assert_allclose(kl_divergence(q, p), expected, rtol=2e-3)
    assert_allclose(renyi_divergence(q, p, 2.0), 2 * expected, rtol=2e-2)


def test_any_axis_may_hold_the_states():
    q, p = softmax(np.arange(6.0).reshape(3, 2) ** 2 / 9, 0), np.array([1.0, 2, 3]) / 6
    assert_allclose(entropy(q, axis=0), stats.entropy(q), rtol=1e-6)
    assert_allclose(kl_divergence(q, p, axis=0), stats.entropy(q, p[:, None]), rtol=1e-5)
    assert_allclose(renyi_divergence(q, p, 2, axis=0), [renyi(c, p, 2) for c in q.T], rtol=1e-5)


@pytest.mark.parametrize("alpha", [0.5, 1.0, 3.0])
def test_renyi_is_differentiable_in_both_distributions_and_its_order(alpha):
    point = np.array([0.1, 0.9, -0.3, 0.4, 0.2, 0.0, alpha])

    def ours(x):
        return renyi_divergence(jax.nn.softmax(x[:3]), jax.nn.softmax(x[3:6]), x[6])

    def exact(x):
        return renyi(softmax(x[:3]), softmax(x[3:6]), x[6] + 1e-6)

    assert_allclose(jax.grad(ours)(point), central_difference(exact, point, 1e-3), atol=1e-5)


def test_kl_has_finite_gradients_beside_zeros():
    q, p = jnp.array([0.5, 0.5, 0, 0]), jnp.array([0.25, 0.5, 0.25, 0])
    in_q, in_p = jax.grad(kl_divergence, (0, 1))(q, p)
    assert_allclose(in_q, [np.log(2), 0, 0, 0], atol=1e-6)
    assert_allclose(in_p, [-1, 0, 1, 1], atol=1e-6)


@pytest.mark.parametrize("alpha", [0.0, 0.3, 1 + 2**-10, 2.0, 10.0, 40.0])
def test_renyis_two_derivatives_are_those_of_its_formula(alpha, float64):
    def formula(q, p, alpha):
        return jnp.log(jnp.sum(q**alpha * (p / p.sum()) ** (1 - alpha)) / q.sum()) / (alpha - 1)

    def derivatives(fn, q, p):
        return jax.jit(jax.grad(fn, (0, 1)))(q, p, alpha), jax.jit(jax.hessian(fn))(q, p, alpha)

    pair = np.array([0.125, 0.25, 0.625]), np.array([0.25, 0.5, 0.25])
    ours = derivatives(renyi_divergence, *(x.astype("f") for x in pair))
    for found, exact in zip(
        *map(jax.tree.leaves, (ours, derivatives(formula, *pair))), strict=True
    ):
        assert_allclose(found, exact, rtol=2e-3, atol=2e-3)
