import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import rel_entr, softmax

from fejax import pac_bayes
from tests.pac_bayes import exact

WITH_TEMPERATURE = ["hoeffding", "catoni", "lambda"]
POSTERIOR_BOUNDS = [*WITH_TEMPERATURE, "mcallester", "quadratic", "kl"]
SIZE = 4000


def evaluate(name, risk, kl, n, delta, temperature, **options):
    bound = getattr(pac_bayes, f"{name}_bound")
    if name == "holdout":
        return bound(risk, n, delta, **options)
    if name in ("hoeffding", "catoni"):
        options = {"grid_size": 1} | options
    return bound(risk, kl, n, delta, *[temperature][: name in WITH_TEMPERATURE], **options)


@pytest.fixture(scope="module")
def cases():
    rng = np.random.default_rng(0)
    risk = rng.uniform(size=SIZE) ** 3 * (rng.uniform(size=SIZE) > 0.1)
    n = np.round(10 ** rng.uniform(0, 9, SIZE))
    kl, delta = 10 ** rng.uniform(-3, 4, SIZE), 10 ** rng.uniform(-60, -0.01, SIZE)
    return risk, kl, n, delta, 10 ** rng.uniform(-1, 3, SIZE) / n


@pytest.mark.parametrize("name", [*POSTERIOR_BOUNDS, "tandem", "holdout"])
def test_a_bound_is_just_above_its_formula(name, cases):
    truth = exact.bounds(*cases[:4], 1 / cases[4])[name]
    found = np.float64(evaluate(name, *cases))
    assert (found >= truth).all()
    # The λ bound has a pole at λ = 2.
    is_tame = cases[4] * cases[2] > 0.6
    np.testing.assert_allclose(found[is_tame], truth[is_tame], rtol=1e-5)


@pytest.mark.parametrize("name", [*POSTERIOR_BOUNDS, "holdout"])
def test_a_bound_moves_with_the_range_of_the_loss(name, cases):
    risk, kl, n, delta, temperature = cases
    truth = -7.3 + 10 * exact.bounds(*cases[:4], 1 / temperature)[name]
    moved = 10 * risk - 7.3, kl, n, delta, 10 * temperature
    found = np.float64(evaluate(name, *moved, loss_range=(-7.3, 2.7)))
    assert (found >= truth).all()
    is_tame = temperature * n > 0.6
    np.testing.assert_allclose(found[is_tame], truth[is_tame], rtol=1e-5, atol=5e-5)


def test_bounds_order_as_theory_says(cases):
    value = {name: np.float64(evaluate(name, *cases)) for name in [*POSTERIOR_BOUNDS, "holdout"]}
    for tighter, looser in [
        ("holdout", "kl"),
        ("kl", "mcallester"),
        ("kl", "quadratic"),
        ("quadratic", "lambda"),
        ("catoni", "hoeffding"),
    ]:
        assert (np.minimum(value[tighter], 1) <= value[looser] * (1 + 1e-5)).all(), tighter
    assert (value["holdout"] >= cases[0]).all()


def test_the_best_temperature_gives_the_quadratic_and_the_kl_bound():
    grid, parts = np.geomspace(1e-4, 1, SIZE), (0.1, 5.0, 1000, 0.05)
    truth = exact.bounds(*parts, 1.0)
    for found in (pac_bayes.lambda_bound(*parts, grid).min(), pac_bayes.lambda_bound(*parts)):
        np.testing.assert_allclose(found, truth["quadratic"], rtol=1e-5)
    least = pac_bayes.catoni_bound(*parts, grid, grid_size=2 * 1000**0.5).min()
    np.testing.assert_allclose(least, truth["kl"], rtol=1e-5)


@pytest.mark.parametrize("name", ["hoeffding", "catoni"])
def test_a_grid_of_temperatures_shares_delta(name):
    grid, parts = np.geomspace(1e-3, 1, 5), (0.1, 5.0, 1000, 0.05)
    bound, truth = getattr(pac_bayes, f"{name}_bound"), exact.bounds(*parts, 1 / grid, 5)[name]
    np.testing.assert_allclose(bound(*parts, grid), truth, rtol=1e-5)
    mapped = jax.vmap(lambda t: bound(*parts, t, grid_size=5))(grid)
    np.testing.assert_allclose(mapped, truth, rtol=1e-5)


def test_labelled_arguments_are_matched_by_label():
    risk, kl = pd.Series({"a": 0.1, "b": 0.3}), pd.Series({"b": 50.0, "a": 5.0})
    truth = exact.bounds(risk.to_numpy(), np.array([5, 50]), 1000, 0.05, 1.0)["kl"]
    np.testing.assert_allclose(pac_bayes.kl_bound(risk, kl, 1000, 0.05), truth, rtol=1e-5)
    truth = exact.inverse(risk, [0.05, 0.5])
    np.testing.assert_allclose(pac_bayes.kl_inverse(risk, kl / 100), truth, rtol=1e-5)


def test_a_vacuous_holdout_bound_can_be_the_risk_of_a_kl_bound():
    assert pac_bayes.kl_bound(pac_bayes.holdout_bound(1.0, 10, 0.05), 1.0, 10, 0.05) == 1


@pytest.mark.parametrize("name", WITH_TEMPERATURE)
def test_the_limits_of_temperature_are_never_nan(name):
    values = evaluate(name, 0.0, 1.0, 100, 0.05, np.array([0, np.inf]))
    cold = -np.expm1(-(1 + np.log(20)) / 100) if name == "catoni" else np.inf
    np.testing.assert_allclose(values, [cold, np.inf], rtol=1e-5)


@pytest.mark.parametrize("name", POSTERIOR_BOUNDS)
def test_a_bound_fails_no_more_often_than_delta(name):
    """Every hypothesis has the same true risk, so a posterior can only overfit."""
    true_risk, n, delta, grid = 0.3, 100, 0.1, np.geomspace(0.006, 0.2, 8)
    risks = np.random.default_rng(1).binomial(n, true_risk, (SIZE, 1, 50)) / n
    q = softmax(-risks / grid[:, None], -1)
    risk, kl = (q * risks).sum(-1), rel_entr(q, 1 / 50).sum(-1)
    options = {"grid_size": None} if name in ("hoeffding", "catoni") else {}
    least = evaluate(name, risk, kl, n, delta, grid, **options).min(-1)
    assert np.mean(least < true_risk) <= delta
    # The trial has teeth: a bound that ignored the KL would fail it.
    assert np.mean(pac_bayes.holdout_bound(risk, n, delta).min(-1) < true_risk) > delta


def test_the_holdout_bound_fails_no_more_often_than_delta():
    rng = np.random.default_rng(2)
    true_risks = np.array([[0.03], [0.3], [0.9]])
    risk = rng.binomial(100, true_risks, (3, SIZE)) / 100
    failures = np.mean(pac_bayes.holdout_bound(risk, 100, 0.1) < true_risks, 1)
    assert 0 < failures.max() <= 0.1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"risk": 1.2}, "outside loss_range"),
        ({"risk": -0.1}, "outside loss_range"),
        ({"kl": -1e-3}, "kl = -0.001"),
        ({"delta": 0.0}, "delta = 0"),
        ({"delta": 1.0}, "delta = 1"),
        ({"n": 0.0}, "n = 0"),
        ({"temperature": -1.0}, "temperature = -1"),
        ({"grid_size": 0.0}, "grid_size = 0"),
    ],
)
def test_bad_values_raise_on_the_host_and_give_nan_on_the_device(change, message):
    good = {"risk": 0.1, "kl": 1.0, "n": 9.0, "delta": 0.05, "temperature": 1.0, "grid_size": 1.0}
    with pytest.raises(ValueError, match=message):
        pac_bayes.catoni_bound(**good | change)
    pairs = {name: jnp.array([value, good[name]]) for name, value in (good | change).items()}
    assert np.isnan(pac_bayes.catoni_bound(**pairs)).tolist() == [True, False]


@pytest.mark.parametrize("loss_range", [(1, 0), (0, np.inf), 1.0])
def test_a_range_needs_two_finite_ends_in_order(loss_range):
    with pytest.raises(ValueError, match="low < high"):
        pac_bayes.kl_bound(0.5, 1.0, 10, 0.05, loss_range=loss_range)
