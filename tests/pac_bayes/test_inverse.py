import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fejax.pac_bayes import kl_inverse
from tests.pac_bayes import exact

RISKS = [0, 1e-40, 1e-20, 1e-7, 0.01, 0.3, 0.5, 0.999, 1 - 1e-7, 1 - 1e-9, 1]
BUDGETS = [0, 1e-40, 1e-15, 1e-8, 1e-5, 0.01, 0.5, 2, 30, 1e30, np.inf]
EDGES = np.array(list(itertools.product(RISKS, BUDGETS))).T
both_sides = pytest.mark.parametrize("lower", [False, True])


def check_against_mpmath(value, risk, budget, lower, tolerance):
    inside, _ = exact.precise_inverse(risk, budget, lower)
    excess = inside - float(value) if lower else float(value) - inside
    assert 0 <= excess < tolerance, (risk, budget)


def test_known_values():
    values = kl_inverse([0, 1, 0.5, 0.3], [0.01, 0.1, 2, 1e-8])
    np.testing.assert_allclose(values, [0.00995017, 1, 0.99539993, 0.30006482], rtol=2e-6)


@both_sides
def test_edges_are_rounded_outward_from_mpmath_in_both_precisions(lower, request):
    single = np.asarray(kl_inverse(*EDGES, lower=lower))
    request.getfixturevalue("float64")
    double = np.asarray(kl_inverse(*EDGES, lower=lower))
    for risk, budget, in_single, in_double in zip(*EDGES, single, double, strict=True):
        check_against_mpmath(in_single, risk, budget, lower, 1e-5)
        check_against_mpmath(in_double, risk, budget, lower, 1e-13)


@given(st.floats(0, 1), st.floats(0, 50), st.booleans())
def test_any_pair_is_rounded_outward_from_mpmath(risk, budget, lower):
    check_against_mpmath(kl_inverse(risk, budget, lower=lower), risk, budget, lower, 1e-5)


@both_sides
def test_many_pairs_are_outside_and_within_1e_5_of_float64(lower):
    rng = np.random.default_rng(0)
    risk = 1 / (1 + np.exp(rng.normal(size=100_000) * 5))
    budget = 10 ** rng.uniform(-10, 1.5, risk.size)
    excess = np.float64(kl_inverse(risk, budget, lower=lower)) - exact.inverse(risk, budget, lower)
    excess *= -1 if lower else 1
    # The reference brackets its root to 2⁻⁶⁰.
    assert excess.min() >= -(2.0**-59)
    assert excess.max() < 1e-5


@both_sides
def test_derivatives_are_those_of_the_implicit_function(lower):
    risk, budget = np.array([0.01, 0.3, 0.3, 0.9]), np.array([0.02, 1e-9, 1.0, 0.01])
    p = exact.inverse(risk, budget, lower)
    per_budget = p * (1 - p) / (p - risk)
    per_risk = per_budget * np.log(p * (1 - risk) / (risk * (1 - p)))
    for derivative in (jax.jacfwd, jax.jacrev):
        slopes = derivative(lambda r, c: kl_inverse(r, c, lower=lower), (0, 1))
        found = jax.jit(jax.vmap(slopes))(risk, budget)
        np.testing.assert_allclose(found, [per_risk, per_budget], rtol=1e-4)


@both_sides
def test_second_derivatives_match_differences(lower):
    point, step = np.array([0.2, 0.05]), 1e-4 * np.eye(2)

    def value(x):
        return exact.inverse(*x, lower)

    differences = [
        [value(point + a + b) - value(point + a - b) - value(point - a + b) + value(point - a - b)]
        for a, b in itertools.product(step, step)
    ]
    found = jax.jit(jax.hessian(lambda x: kl_inverse(x[0], x[1], lower=lower)))(point)
    np.testing.assert_allclose(found, np.reshape(differences, (2, 2)) / 4e-8, rtol=1e-3)


@both_sides
def test_gradients_are_finite_at_the_edges(lower):
    slopes = jax.grad(lambda r, c: kl_inverse(r, c, lower=lower).sum(), (0, 1))
    assert np.isfinite(jax.jit(slopes)(*EDGES)).all()


@pytest.mark.parametrize(
    ("risk", "budget", "message"),
    [(1.5, 1.0, "risk = 1.5"), (np.nan, 1.0, "risk = nan"), (0.5, -1.0, "budget = -1")],
)
def test_bad_values_raise_on_the_host_and_give_nan_on_the_device(risk, budget, message):
    with pytest.raises(ValueError, match=message):
        kl_inverse(risk, budget)
    values = kl_inverse(jnp.array([risk, 0.5]), jnp.array([budget, 1.0]))
    assert np.isnan(values).tolist() == [True, False]
