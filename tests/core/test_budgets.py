import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog, minimize_scalar
from scipy.special import logsumexp

import fejax
from fejax import CVaR, Status, worst_case
from tests.reference import central_difference, normalise

_rng = np.random.default_rng(0)
LOSS, PRIOR = _rng.standard_t(3, 50), normalise(_rng.gamma(2, size=50), 50)
BUDGETS = [1e-6, 0.01, 0.5, 3.0]


def least(fn, low, high):
    return minimize_scalar(fn, bounds=(low, high), options={"xatol": 1e-12}).fun


def kl_dual(loss, budget, prior):
    def dual(t):
        return t * budget + t * logsumexp(loss / t, b=prior / prior.sum())

    return least(lambda log_t: dual(np.exp(log_t)), -25, 15)


def chi_square_dual(loss, budget, prior):
    def dual(eta):
        return np.sqrt((1 + 2 * budget) * prior @ np.maximum(loss - eta, 0) ** 2) + eta

    return least(dual, -1e4, loss.max())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("penalty", "dual"), [(fejax.KL(), kl_dual), (fejax.ChiSquare(), chi_square_dual)]
)
def test_the_worst_case_is_the_value_of_the_dual(penalty, dual):
    found = worst_case(LOSS, [0, *BUDGETS, 1e4, np.inf], PRIOR, penalty=penalty)
    expected = [PRIOR @ LOSS, *(dual(LOSS, b, PRIOR) for b in BUDGETS), LOSS.max(), LOSS.max()]
    assert_allclose(found.value, expected, atol=2e-6, rtol=2e-6)
    assert_allclose(found.q @ LOSS, expected, atol=3e-5)
    assert found.temperature[np.array([0, -2, -1])].tolist() == [np.inf, 0, 0]


@pytest.mark.slow
def test_any_penalty_spends_its_budget_on_a_gibbs_distribution(reference):
    found = worst_case(1e3 * LOSS, 0.003, penalty=reference.penalty)
    q = reference.gibbs(-1e3 * LOSS, float(found.temperature))
    assert_allclose(reference.total(q, np.ones(50)), 0.003, rtol=1e-4)
    assert_allclose(found.q, q, atol=1e-5)
    assert_allclose(found.value, 1e3 * q @ LOSS, rtol=1e-4)


def test_derivatives_are_those_of_the_dual(float64):
    point, direction = np.r_[LOSS[:4], 0.2, PRIOR[:4] * 30], np.linspace(-1, 1, 9) / 10

    def exact(x):
        return kl_dual(x[:4], x[4], x[5:])

    gradient = jax.grad(lambda x: worst_case(x[:4], x[4], x[5:]).value)
    slope, curvature = jax.jit(lambda x: jax.jvp(gradient, (x,), (direction,)))(point)
    assert_allclose(slope, central_difference(exact, point), atol=1e-7)
    ahead, behind = (central_difference(exact, point + h * direction) for h in (1e-3, -1e-3))
    assert_allclose(curvature, (ahead - behind) / 2e-3, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("penalty", [fejax.KL(), fejax.ChiSquare(), CVaR(0.3)])
def test_the_gradient_is_the_worst_distribution_at_every_budget(penalty):
    def value(loss, budget):
        result = worst_case(loss, budget, penalty=penalty)
        return result.value, result.q

    sweep = jax.jit(jax.vmap(jax.grad(value, has_aux=True), (None, 0)))
    for loss in (LOSS, 0 * LOSS):
        assert_allclose(*sweep(loss, jnp.array([0, 0.1, 1e4, np.inf])), atol=1e-5)


def test_cvar_is_the_linear_programs_value_and_has_its_derivatives():
    def exact(x):
        caps = [(0, cap) for cap in normalise(x[51:], 50) / x[50]]
        return -linprog(-x[:50], A_eq=np.ones((1, 50)), b_eq=[1], bounds=caps).fun

    def ours(x):
        return worst_case(x[:50], 0.0, x[51:], penalty=CVaR(x[50])).value

    levels, point = [1e-4, 0.05, 0.5, 1.0], np.r_[LOSS, 0.2, PRIOR]
    expected = [exact(np.r_[LOSS, level, PRIOR]) for level in levels]
    assert_allclose(worst_case(LOSS, 1, PRIOR, penalty=CVaR(levels)).value, expected, atol=2e-6)
    assert_allclose(jax.grad(ours)(point), central_difference(exact, point), atol=2e-4)


def test_cvar_shares_a_tie_at_any_temperature_and_needs_enough_states():
    q = fejax.gibbs([0, 1, 1, 3], [0, 1, np.inf], [1, 1, 3, 5], penalty=CVaR(0.2))
    assert_allclose(q, [[0.5, 0.125, 0.375, 0]] * 3, atol=1e-6)
    assert fejax.min_free_energy([0, np.inf, np.inf], penalty=CVaR(0.5)) == np.inf
    assert fejax.free_energy([1, 0, 0], [0, 1, 2], penalty=CVaR(0.5)) == np.inf


@pytest.mark.parametrize("penalty", [fejax.KL(), CVaR(0.5)])
def test_only_the_member_with_bad_input_has_no_answer(penalty):
    losses, budgets = (
        jnp.array([[0, 1], [np.nan, 1], [np.inf, 1], [0, 1]]),
        jnp.array([9, 1, 1, -1]),
    )
    result = jax.jit(lambda *a: worst_case(*a, penalty=penalty))(losses, budgets)
    assert result.status.tolist() == [Status.CONVERGED] + [Status.INVALID] * 3
    assert_allclose(result.value, [1, np.nan, np.nan, np.nan])
