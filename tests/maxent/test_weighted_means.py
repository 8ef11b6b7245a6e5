import copy
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy import optimize, stats

import fejax
from fejax import maxent
from tests.maxent.test_fit import FEATURES, PRIOR, TARGETS, exact_fit, moments

RNG = np.random.default_rng(1)
OUTCOME = FEATURES @ [2, 0, -1] + FEATURES[:, 1] ** 2 + RNG.normal(size=40)
SAMPLE = RNG.normal(size=(12, 3))
SAMPLE += TARGETS - SAMPLE.mean(0)
SAMPLE_OUTCOME = SAMPLE @ [2, 1, -1] + RNG.normal(size=12)


def by_regression(outcome=OUTCOME, targets=TARGETS):
    """For KL in float64: the mean, its variance for exact targets, and the coefficients."""
    q, design = exact_fit(FEATURES, targets, PRIOR)[0], np.c_[np.ones(40), FEATURES]
    beta = np.linalg.solve(design.T * q @ design, design.T * q @ outcome)
    parts = (q * (outcome - design @ beta)) ** 2 / (1 - leverages(design, q))
    return q @ outcome, parts.sum(), beta[1:]


def leverages(design, weights, ridge=0):
    return np.diag(
        design @ np.linalg.solve(design.T * weights @ design + ridge, design.T * weights)
    )


def assert_estimates(found, value, variance):
    assert_allclose([found.value, found.standard_error], [value, np.sqrt(variance)], rtol=1e-4)


@pytest.mark.slow
def test_the_error_is_that_of_the_residuals_and_of_the_targets_sample():
    fit, (mean, variance, beta) = maxent.fit(FEATURES, TARGETS, PRIOR), by_regression()
    assert_estimates(fit.estimate(OUTCOME), mean, variance)
    assert fit.estimate(FEATURES[:, 0]).standard_error < 1e-5
    noise = np.var(SAMPLE @ beta, ddof=1) / 12
    assert_estimates(fit.estimate(OUTCOME, sample=SAMPLE), mean, variance + noise)
    noise = np.var(SAMPLE_OUTCOME - SAMPLE @ beta, ddof=1) / 12
    # Neither a large origin nor a row of no weight changes an effect.
    rows, outcome = np.r_[SAMPLE[:11], [[9, 9, 9]]], np.r_[SAMPLE_OUTCOME[:11], 99]
    fewer = fit.effect(OUTCOME + 1e9, rows, outcome + 1e9, sample_weights=np.arange(12) < 11)
    rest = SAMPLE_OUTCOME[:11] - SAMPLE[:11] @ beta
    assert_estimates(fewer, outcome[:11].mean() - mean, variance + rest.var(ddof=1) / 11)
    effect = fit.effect(OUTCOME, SAMPLE, SAMPLE_OUTCOME)
    assert_estimates(effect, SAMPLE_OUTCOME.mean() - mean, variance + noise)


def test_an_interval_is_students_with_a_degree_of_freedom_for_each_equal_part_of_the_variance():
    found = maxent.fit([0, 0, 0, 1, 1, 1], 0.5).estimate([1, 2, 3, 5, 6, 7])
    assert_allclose(found.degrees_of_freedom, 4, rtol=1e-5)
    freedom = np.array([3, 8, 1e6, np.inf])
    ends = maxent.WeightedMean(1.0, 2.0, freedom).interval(0.9)
    assert_allclose(ends, stats.t.interval(0.9, freedom, 1, 2), rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weight", "options", "targets", "slopes"),
    [
        (
            lambda s, p: np.maximum(p + s, 0),
            {"penalty": fejax.Euclidean()},
            TARGETS,
            lambda q: 1.0 * (q > 0),
        ),
        (
            lambda s, p: np.clip(p * np.exp(s), 1e-9, 0.06),
            {"bounds": (1e-9, 0.06), "slack": np.array([0.3, 0, 0])},
            maxent.Interval(np.array([0.5, -np.inf, -1]), np.array([0.7, -0.4, 1])),
            lambda q: q * (q < 0.06 - 1e-7),
        ),
    ],
    ids=["euclidean", "bounds, slack and intervals"],
)
def test_the_error_is_the_infinitesimal_jackknifes(weight, options, targets, slopes):
    is_active = np.array([True, True, targets is TARGETS])
    z, stiffness = (FEATURES - TARGETS)[:, is_active], options.get("slack", 0 * TARGETS) ** 2

    def mean(copies):
        def probs(x):
            return copies * weight(z @ x[1:] - x[0], PRIOR / (copies @ PRIOR))

        def equations(x):
            return np.r_[probs(x).sum() - 1, probs(x) @ z + stiffness[is_active] * x[1:]]

        start = np.zeros(1 + is_active.sum())
        return probs(optimize.root(equations, start, tol=1e-14).x) @ OUTCOME

    fit = maxent.fit(FEATURES, targets, PRIOR, **options)
    influence = [(mean(1 + step) - mean(1 - step)) / 2e-5 for step in 1e-5 * np.eye(40)]
    ridge, q = np.diag(np.r_[0, stiffness[is_active]]), np.asarray(fit.probs, float)
    pulls = leverages(np.c_[np.ones(40), z], slopes(q), ridge)
    variance = np.sum((influence - np.mean(influence)) ** 2 / (1 - pulls))
    assert_estimates(fit.estimate(OUTCOME), mean(np.ones(40)), variance)


def test_columns_are_estimated_together_and_labels_are_matched():
    def shuffled(values):
        return pd.DataFrame(values).rename(columns=str).sample(frac=1, random_state=0).iloc[:, ::-1]

    fit = maxent.fit(pd.DataFrame(FEATURES).rename(columns=str), TARGETS, PRIOR)
    theirs = pd.DataFrame({"1": 1e20 * SAMPLE_OUTCOME, "0": SAMPLE_OUTCOME}).iloc[:, ::-1]
    effects = fit.effect(shuffled(np.c_[OUTCOME, 1e20 * OUTCOME]), shuffled(SAMPLE), theirs)
    mean, variance, beta = by_regression()
    variance += np.var(SAMPLE_OUTCOME - SAMPLE @ beta, ddof=1) / 12
    for effect, unit in zip(effects, [1e20, 1], strict=True):
        assert_estimates(effect, unit * (SAMPLE_OUTCOME.mean() - mean), unit**2 * variance)


@pytest.mark.slow
def test_sparse_features_give_the_same_error():
    fit = maxent.fit(scipy.sparse.csr_array(FEATURES), TARGETS, PRIOR)
    mean, variance, beta = by_regression()
    found = fit.estimate(OUTCOME, sample=scipy.sparse.csr_array(SAMPLE))
    assert_estimates(found, mean, variance + np.var(SAMPLE @ beta, ddof=1) / 12)


@pytest.mark.slow
def test_raking_one_variable_has_the_error_of_post_stratification():
    groups, sample = np.array(list("aabb") * 10), np.array(list("abbb") * 3)
    raked = maxent.rake({"g": groups}, {"g": {"b": 900, "a": 300}})
    a, b = OUTCOME[groups == "a"], OUTCOME[groups == "b"]
    variance = (a.var(ddof=1) / 16 + b.var(ddof=1) * 9 / 16) / 20
    noise = (a.mean() - b.mean()) ** 2 * 3 / 16 / 11
    found = raked.estimate(OUTCOME, sample={"g": sample})
    assert_estimates(found, a.mean() / 4 + b.mean() * 3 / 4, variance + noise)


@pytest.mark.slow
def test_a_sweep_over_targets_and_priors_estimates_for_each_member_and_holds_no_features():
    targets = jnp.array([TARGETS, TARGETS / 2, TARGETS + 9])
    sweep = jax.vmap(lambda t, p: maxent.fit(FEATURES, t, p))(targets, jnp.array([PRIOR] * 3))
    assert max(leaf.size for leaf in jax.tree.leaves(sweep)) == 3 * 40
    found = sweep.estimate(OUTCOME)
    assert_estimates(found[0], *by_regression()[:2])
    for member in found[1], sweep[1].estimate(OUTCOME):
        assert_estimates(member, *by_regression(targets=TARGETS / 2)[:2])
    assert np.isnan([found.value[2], found.standard_error[2]]).all()


def test_a_result_stores_no_features_and_never_uses_anothers():
    features = FEATURES.copy()
    fit, other = maxent.fit(features, TARGETS, PRIOR), maxent.fit(FEATURES[::-1], TARGETS, PRIOR)
    assert_estimates(copy.deepcopy(fit).estimate(OUTCOME), *by_regression()[:2])
    stored = pickle.dumps(fit)
    assert len(stored) < len(pickle.dumps(fit.replace(_data=None))) + 100
    chex.assert_trees_all_equal(pickle.loads(stored), fit)
    for call in pickle.loads(stored).estimate, lambda y: jax.jit(type(fit).estimate)(fit, y):
        with pytest.raises(ValueError, match="lost the data"):
            call(OUTCOME)
    features[0] += 1
    for result in fit, jax.tree.map(lambda _, leaf: leaf, other, fit):
        with pytest.raises(ValueError, match="changed in place"):
            result.estimate(OUTCOME)


@pytest.mark.parametrize(
    ("outcome", "options", "message"),
    [
        (OUTCOME[1:], {}, r"outcome has shape \(39,\), but needs \(40,\)"),
        (np.r_[np.nan, OUTCOME[1:]], {}, r"outcome\[0\] = nan"),
        (OUTCOME, {"sample": SAMPLE.T}, r"sample has shape \(3, 12\)"),
        (OUTCOME, {"sample_weights": PRIOR}, "without sample"),
        (OUTCOME, {"sample": SAMPLE, "sample_weights": SAMPLE_OUTCOME}, "is not a weight"),
    ],
)
def test_errors_name_the_argument(outcome, options, message):
    with pytest.raises(ValueError, match=message):
        maxent.fit(FEATURES, TARGETS, PRIOR).estimate(outcome, **options)


@pytest.mark.slow
def test_intervals_cover_the_truth_95_times_in_100():
    # The fixed targets are far enough from the controls to leave a fifth of their sample size.
    def outcome(x):
        return x @ [2, 1] + np.sin(x[..., 0] - 0.9) + rng.normal(size=x.shape[:-1])

    @jax.jit
    @jax.vmap
    def intervals(x, y, treated, treated_y):
        effect = maxent.fit(x, treated.mean(0)).effect(y, treated, treated_y)
        return effect.interval(), maxent.fit(x, np.full(2, 0.9)).estimate(y).interval()

    rng = np.random.default_rng(0)
    controls, treated = rng.normal(size=(2000, 400, 2)), rng.normal(0.3, 1, (2000, 100, 2))
    found = intervals(controls, outcome(controls), treated, outcome(treated) + 1)
    for (low, high), truth in zip(found, [1, 2.7], strict=True):
        assert 0.93 <= np.mean((low < truth) & (truth < high)) <= 0.97


@pytest.mark.slow
def test_intervals_cover_with_many_features_and_uneven_weights():
    def interval(rows):
        x, y = rows[:, 1:], rows[:, 0] + rows[:, 1:].mean(1)
        return maxent.fit(x, np.full(30, 0.2)).estimate(y).interval()

    low, high = jax.lax.map(interval, np.random.default_rng(0).normal(size=(1500, 700, 31)))
    assert 0.93 <= np.mean((low < 0.2) & (high > 0.2)) <= 0.97


@pytest.mark.slow
def test_lalondes_52_moments_have_the_error_of_a_float64_bootstrap_of_both_groups():
    data = pytest.importorskip("causaldata")
    controls = data.cps_mixtape.load_pandas().data
    treated = data.nsw_mixtape.load_pandas().data.query("treat == 1")
    fit = maxent.fit(moments(controls), moments(treated).mean())
    effect = fit.effect(controls.re78, moments(treated), treated.re78)
    assert_allclose(effect.standard_error, 754, rtol=0.05)
