import itertools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import rel_entr

from fejax import DiagonalGaussian, pac_bayes
from fejax.pac_bayes import kl_inverse, outward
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


# The errors, in ulps, that JAX's own tests allow on TPUs. That of log1p serves for log too.
ULPS = {"exp": 116, "expm1": 1772, "log1p": 4034, "log": 4034}
NUM_COARSE = 2000


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ULPS)
def test_each_function_is_within_two_roundings_of_mpmath(name, dtype, float64):
    rng = np.random.default_rng(0)
    x = np.append(10 ** rng.uniform(-30, 30, 300), rng.uniform(0, 3, 700))
    x = dtype(-np.minimum(x, 80) if "exp" in name else x)
    found = np.float64(jax.jit(getattr(outward, name))(x))
    with mpmath.workprec(100):
        pairs = zip(found, map(getattr(mpmath, name), x.tolist()), strict=True)
        assert max(abs(value / truth - 1) for value, truth in pairs) < 2 * np.finfo(dtype).eps


def test_the_ends_of_each_range_give_the_limits():
    x = jnp.array([0, np.inf, np.nan])
    np.testing.assert_array_equal(jax.jit(outward.exp)(-x), [1, 0, np.nan])
    np.testing.assert_array_equal(jax.jit(outward.expm1)(-x), [0, -1, np.nan])
    np.testing.assert_array_equal(jax.jit(outward.log)(x), [-np.inf, np.inf, np.nan])
    np.testing.assert_array_equal(jax.jit(outward.log1p)(x), x)


@pytest.fixture(params=[-1, pytest.param(1, marks=pytest.mark.slow)], scope="module")
def _coarse(request):
    def coarsened(fn, ulps):
        return lambda x, **options: fn(x, **options) * (1 + request.param * ulps * 2.0**-23)

    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        for name, ulps in ULPS.items():
            for module in (jnp, jax.lax):
                patch.setattr(module, name, coarsened(getattr(module, name), ulps))
        yield
    jax.clear_caches()


@pytest.mark.usefixtures("_coarse")
def test_bounds_stay_just_outside_with_coarse_functions():
    rng = np.random.default_rng(0)
    risk, n = rng.uniform(size=NUM_COARSE) ** 3, np.round(10 ** rng.uniform(1, 7, NUM_COARSE))
    kl, delta = (
        10 ** rng.uniform(-3, 3, NUM_COARSE),
        np.float32(10 ** rng.uniform(-9, -0.1, NUM_COARSE)),
    )
    temperature = 10 ** rng.uniform(0, 2, NUM_COARSE) / n
    truths = exact.bounds(risk, kl, n, np.float64(delta), 1 / temperature, NUM_COARSE)
    for name in ("kl", "mcallester", "quadratic", "tandem", "catoni", "hoeffding"):
        grid = [temperature] if name in ("catoni", "hoeffding") else []
        found = getattr(pac_bayes, f"{name}_bound")(risk, kl, n, jnp.asarray(delta), *grid)
        assert (np.float64(found) >= truths[name]).all(), name
        np.testing.assert_allclose(found, truths[name], rtol=1e-5)
    lower = np.float64(pac_bayes.kl_inverse(risk, kl / n, lower=True))
    assert (lower <= exact.inverse(risk, kl / n, lower=True) + 2.0**-59).all()


@pytest.mark.usefixtures("_coarse")
def test_divergences_stay_just_above_with_coarse_functions():
    rng = np.random.default_rng(1)
    losses = rng.uniform(size=(200, 500)) < np.linspace(0.1, 0.6, 500)
    sweep = pac_bayes.gibbs_posterior(losses, np.geomspace(1e-3, 1, 20), delta=0.05)
    q = np.float64(sweep.posterior) / np.float64(sweep.posterior).sum(1, keepdims=True)
    truth = exact.bounds(q @ losses.mean(0), rel_entr(q, 1 / 500).sum(1), 200, 0.05, 1.0)["kl"]
    assert (sweep.bound >= truth).all()
    np.testing.assert_allclose(sweep.bound, truth, rtol=1e-4)
    for spread in (1e-3, 3.0):
        scale = np.float32(np.exp(-spread * rng.uniform(size=NUM_COARSE)))
        gaussians = (
            DiagonalGaussian(jnp.zeros(NUM_COARSE), s) for s in (scale, np.ones_like(scale))
        )
        truth = np.sum((np.float64(scale) ** 2 - 1) / 2 - np.log(np.float64(scale)))
        assert truth <= jax.jit(outward.safe_gaussian_kl)(*gaussians) < 1.1 * truth
