import pickle

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import rel_entr, softmax

import fejax
from fejax import pac_bayes
from fejax.pac_bayes import vote
from tests.pac_bayes import exact

N, SIZE, DELTA = 200, 6, 0.05
RNG = np.random.default_rng(0)
LOSSES = RNG.uniform(size=(N, SIZE)) < np.linspace(0.1, 0.25, SIZE)
PRIOR = np.array([1, 4, 0, 2, 2, 1]) / 10
UNIFORM = np.full(SIZE, 1 / SIZE)


def true_bound(q, losses, prior, name="kl"):
    q = np.float64(q) / np.float64(q).sum(-1, keepdims=True)
    kl = rel_entr(q, prior).sum(-1)
    return exact.bounds(q @ losses.mean(0), kl, len(losses), DELTA, 1.0)[name]


def least_bound(losses, prior, name="kl"):
    risks = losses.mean(0)
    q = prior * softmax(-risks / np.geomspace(1e-4, 10, 3000)[:, None], -1)
    return true_bound(q[q.sum(-1) > 0], losses, prior, name).min()


def assert_just_above(found, truth):
    assert np.all(found >= truth)
    np.testing.assert_allclose(found, truth, rtol=1e-4)


def test_the_gibbs_posterior_and_its_bound_match_float64():
    grid = np.geomspace(1e-3, 1, 5)
    sweep = pac_bayes.gibbs_posterior(LOSSES, grid, PRIOR, delta=DELTA)
    q = PRIOR * softmax(-LOSSES.mean(0) / grid[:, None], -1)
    np.testing.assert_allclose(sweep.posterior, q / q.sum(-1, keepdims=True), atol=1e-5)
    assert_just_above(sweep.bound, true_bound(sweep.posterior, LOSSES, PRIOR))
    lines = {line.get_label(): line for line in fejax.plot.risk_bounds(sweep).lines}
    plt.close()
    truth = exact.bounds(np.float64(sweep.risk), np.float64(sweep.kl), N, DELTA, 1 / grid, 5)
    for label in ("Hoeffding", "Catoni", "McAllester", "quadratic", "kl"):
        assert_just_above(lines[label].get_ydata(), truth[label.lower()])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kl", "mcallester"])
def test_fit_finds_the_least_bound(name):
    result = pac_bayes.fit(LOSSES, PRIOR, delta=DELTA, bound=getattr(pac_bayes, f"{name}_bound"))
    assert result.converged
    assert_just_above(result.bound, true_bound(result.posterior, LOSSES, PRIOR, name))
    np.testing.assert_allclose(result.bound, least_bound(LOSSES, PRIOR, name), rtol=1e-4)


@pytest.mark.parametrize(
    ("risks", "prior"),
    [
        ([0, 0.2, 0.3, 0.3, 0.3, 0.3], UNIFORM),
        ([0] * SIZE, UNIFORM),
        ([1] * SIZE, UNIFORM),
        # Two local minima: stay with the prior, or pay for the one good hypothesis.
        ([0.0] + [0.1] * 5, [1e-20] + [0.2] * 5),
        ([0.0] + [0.2] * 5, [1e-20] + [0.2] * 5),
    ],
)
def test_fit_finds_the_least_bound_in_extreme_classes(risks, prior):
    losses = np.tile(np.float64(risks), (N, 1))
    found = pac_bayes.fit(losses, prior, delta=DELTA).bound
    np.testing.assert_allclose(found, least_bound(losses, np.array(prior)), rtol=1e-4)


def test_fit_is_the_same_in_any_units_and_from_any_container():
    plain = pac_bayes.fit(LOSSES, delta=DELTA)
    for losses in (pd.DataFrame(LOSSES), LOSSES.astype(int).tolist(), jnp.asarray(LOSSES)):
        np.testing.assert_allclose(pac_bayes.fit(losses, delta=DELTA).bound, plain.bound, 1e-5)
    moved = pac_bayes.fit(1e9 + 50.0 * LOSSES, delta=DELTA, loss_range=(1e9, 1e9 + 50))
    np.testing.assert_allclose(moved.posterior, plain.posterior, atol=1e-4)
    np.testing.assert_allclose(moved.temperature, 50 * plain.temperature, rtol=1e-3)
    assert float(moved.bound) >= 1e9 + 50 * float(plain.bound)
    assert pickle.loads(pickle.dumps(plain)).bound == plain.bound


def test_a_long_sum_on_the_device_is_not_below_the_truth():
    losses = jnp.tile(jnp.array([0.1, 0.7]), (2_000_000, 1))
    risk = pac_bayes.gibbs_posterior(losses, 0.0, delta=DELTA).risk
    assert_just_above(np.float64(risk), np.float64(losses[0, 0]))


@pytest.mark.slow
def test_derivatives_of_fit_match_differences(float64):
    direction = np.linspace(-1, 1, SIZE) ** 2

    def outcome(step):
        result = pac_bayes.fit(0.1 + 0.8 * LOSSES + step * direction, delta=DELTA)
        return jnp.stack([result.bound, result.temperature, result.posterior[0]])

    both = jax.jit(jax.jacrev(lambda step: (outcome(step),) * 2, has_aux=True))
    differences = (both(1e-5)[1] - both(-1e-5)[1]) / 2e-5
    np.testing.assert_allclose(both(0.0)[0], differences, rtol=1e-4)


@pytest.mark.slow
def test_the_fitted_bound_fails_no_more_often_than_delta():
    true_risks = np.linspace(0.3, 0.32, 40)
    losses = RNG.uniform(size=(2000, 60, 40)) < true_risks
    result = jax.jit(jax.vmap(lambda table: pac_bayes.fit(table, delta=0.2)))(losses)
    assert result.converged.all()
    assert np.mean(result.bound < result.posterior @ true_risks) <= 0.2


@pytest.mark.slow
@pytest.mark.parametrize("fit", [pac_bayes.fit, pac_bayes.fit_majority_vote])
def test_bad_input_to_a_fit_raises(fit):
    for losses, options, message in [
        (2.0 * LOSSES, {}, r"losses\[.*\] = 2.0"),
        (jnp.asarray(2.0 * LOSSES), {}, "was given"),
        (LOSSES.mean(0) > 0, {}, "Pass .examples"),
        (LOSSES.T, {"prior": PRIOR}, "rows are examples"),
        (LOSSES, {"prior": -PRIOR}, "not a weight"),
        (LOSSES, {"delta": 5}, "delta = 5"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(losses, **{"delta": DELTA} | options)


def true_tandem_bound(q, held_out, prior):
    errors, mask = np.float64(LOSSES & held_out), np.float64(held_out)
    shared, q = mask.T @ mask, np.float64(q) / np.float64(q).sum()
    n = shared[prior > 0][:, prior > 0].min()
    risk = q @ (errors.T @ errors / shared) @ q
    return exact.bounds(risk, rel_entr(q, prior).sum(), n, DELTA, 1.0)["tandem"]


@pytest.mark.parametrize(("prior", "share"), [(UNIFORM, 1), (PRIOR, 1), (PRIOR, 0.7)])
def test_the_vote_has_the_least_tandem_bound(prior, share):
    mask = np.random.default_rng(1).uniform(size=LOSSES.shape) < share
    held_out = None if share == 1 else mask
    result = pac_bayes.fit_majority_vote(LOSSES, prior, delta=DELTA, held_out=held_out)
    assert_just_above(result.bound, true_tandem_bound(result.posterior, mask, prior))
    best = minimize(lambda z: true_tandem_bound(prior * np.exp(z), mask, prior), np.zeros(SIZE))
    np.testing.assert_allclose(result.bound, best.fun, rtol=1e-4)


@pytest.mark.slow
def test_a_vote_that_is_fitted_in_blocks_has_the_same_bound(monkeypatch):
    mask = np.random.default_rng(1).uniform(size=LOSSES.shape) < 0.7
    monkeypatch.setattr(vote, "_KERNEL_WORK", 100 * SIZE**2)
    monkeypatch.delattr(vote, "_fit")
    result = pac_bayes.fit_majority_vote(LOSSES, PRIOR, delta=DELTA, held_out=mask)
    best = minimize(lambda z: true_tandem_bound(PRIOR * np.exp(z), mask, PRIOR), np.zeros(SIZE))
    assert result.converged
    assert_just_above(result.bound, true_tandem_bound(result.posterior, mask, PRIOR))
    np.testing.assert_allclose(result.bound, best.fun, rtol=1e-4)


def test_a_vote_on_one_row_fewer_counts_its_rows_and_compiles_nothing(compilations):
    pac_bayes.fit_majority_vote(LOSSES, delta=DELTA)
    before = compilations()
    assert pac_bayes.fit_majority_vote(LOSSES[1:], delta=DELTA).n.item() == N - 1
    assert compilations() == before


def test_a_labelled_mask_is_matched_by_row_and_column():
    mask = np.random.default_rng(1).uniform(size=LOSSES.shape) < 0.7
    held_out = pd.DataFrame(mask).sample(frac=1, random_state=0).iloc[:, ::-1]
    result = pac_bayes.fit_majority_vote(pd.DataFrame(LOSSES), delta=DELTA, held_out=held_out)
    assert_just_above(result.bound, true_tandem_bound(result.posterior, mask, UNIFORM))


def test_voters_with_no_example_in_common_are_refused():
    held_out = np.arange(N)[:, None] % SIZE == np.arange(SIZE)
    with pytest.raises(ValueError, match="no example in common"):
        pac_bayes.fit_majority_vote(LOSSES, delta=DELTA, held_out=held_out)


@pytest.mark.slow
def test_the_tandem_bound_fails_no_more_often_than_delta():
    """Half of the voters err together, or none does: the case in which the factor 4 is needed."""
    patterns = np.array([[0, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 1], [1, 0, 1, 0], [0, 1, 0, 1]]) > 0
    chances = np.array([0.8, 0.05, 0.05, 0.05, 0.05])
    losses = patterns[RNG.choice(5, (2000, 300), p=chances)]
    result = jax.jit(jax.vmap(lambda table: pac_bayes.fit_majority_vote(table, delta=0.2)))(losses)
    assert result.converged.all()
    wrong_weight = np.asarray(result.posterior) @ patterns.T
    assert np.mean(result.bound < 4 * wrong_weight**2 @ chances) <= 0.2
    assert np.mean(result.bound < (wrong_weight >= 0.5) @ chances) <= 0.2


def test_a_prior_with_names_is_matched_to_the_columns():
    losses = pd.DataFrame(np.zeros((10, 2)), columns=["a", "b"])
    result = pac_bayes.gibbs_posterior(losses, 1.0, pd.Series({"b": 3, "a": 1}), delta=0.05)
    np.testing.assert_allclose(result.posterior, [0.25, 0.75], rtol=1e-6)
