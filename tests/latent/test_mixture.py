import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

from fejax import ConvergenceWarning, Status
from fejax.latent import Categorical, CollapseWarning, Gaussian, Mixture, Poisson, mixture
from fejax.latent._engine import seeding

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
# Most tests share this shape and two components, and so one compiled kernel.
NOISE = RNG.normal(size=(400, 2))
SIDES = np.repeat([-1.0, 1.0], 200)[:, None]
APART = NOISE + 5 * SIDES
OVERLAPPING = NOISE @ [[1, 0.5], [0, 1]] * (1 + SIDES / 4) + 1.5 * SIDES
START = np.array([[-1.0, 0.0], [0.5, 0.5]])


def by_mean(fit):
    components = fit.params.components
    order = np.lexsort((components.remainder[:, 0], components.means[:, 0]))
    return jax.tree.map(lambda leaf: leaf[order], (fit.params.weights, fit.params.components))


def log_joint(model, data):
    parts = zip(model.components.means, model.components.covariances, strict=True)
    densities = [stats.multivariate_normal(*map(np.float64, part)).logpdf(data) for part in parts]
    return np.log(np.float64(model.weights)) + np.transpose(densities)


def plain_steps(data, start, steps, temperature=1.0):
    with pytest.warns(ConvergenceWarning, match="max_steps"):
        return mixture.fit(
            KEY, data, len(start.weights), temperature, init=start, max_steps=steps, tol=0
        )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Best performing initialization")
@pytest.mark.parametrize(
    ("kind", "unit"),
    [
        ("full", [np.eye(2)] * 2),
        ("tied", np.eye(2)),
        ("diag", np.ones((2, 2))),
        ("spherical", [1, 1]),
    ],
)
def test_every_step_agrees_with_scikit_learn(kind, unit):
    family = Gaussian(kind)
    fit = plain_steps(OVERLAPPING, Mixture([0.3, 0.7], family.components(START, unit), family), 6)
    peer = GaussianMixture(2, covariance_type=kind, tol=0, reg_covar=0)
    peer.set_params(weights_init=[0.3, 0.7], means_init=START, precisions_init=np.array(unit))
    peer.set_params(warm_start=True, max_iter=1)
    bounds = [peer.fit(OVERLAPPING).lower_bound_ for _ in range(6)]
    assert (fit.status, fit.num_steps) == (Status.MAX_STEPS, 6)
    assert_allclose(-fit.history[:6] / 400, bounds, rtol=1e-6)
    assert_allclose(fit.params.weights, peer.weights_, rtol=1e-5)
    assert_allclose(fit.params.components.means, peer.means_, rtol=1e-5)
    assert_allclose(fit.log_likelihood, 400 * peer.score(OVERLAPPING), rtol=1e-6)
    assert_allclose([fit.bic, fit.aic], [peer.bic(OVERLAPPING), peer.aic(OVERLAPPING)], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Best performing initialization")
@pytest.mark.parametrize("offset", [0, 1e3])
def test_many_wide_rows_agree_with_scikit_learn(offset):
    rng = np.random.default_rng(1)
    means = rng.normal(size=(3, 70)) / 3 + [[0], [0], [offset]]
    data = (means[rng.integers(3, size=5101)] + rng.normal(size=(5101, 70))).astype(np.float32)
    fit = plain_steps(data, Mixture(np.ones(3) / 3, Gaussian().components(means)), 3)
    peer = GaussianMixture(3, max_iter=3, tol=0, reg_covar=0, means_init=means)
    peer.set_params(weights_init=np.ones(3) / 3, precisions_init=np.array([np.eye(70)] * 3))
    peer.fit(np.float64(data))
    assert_allclose(fit.params.components.covariances, peer.covariances_, atol=1e-4)
    assert_allclose(fit.params.log_prob(data), peer.score_samples(np.float64(data)), rtol=1e-5)


@pytest.mark.parametrize("unit", [1, 1e-5, 1e5])
def test_fixed_variance_at_zero_temperature_is_k_means_in_any_units(unit):
    family, data = Gaussian("fixed"), OVERLAPPING * unit
    start = Mixture([0.1, 0.9], family.components(START * unit), family)
    fit = mixture.fit(KEY, data, 2, 0.0, init=start)
    peer = KMeans(2, init=START * unit, n_init=1, tol=0).fit(data)
    assert_allclose(fit.params.components.means, peer.cluster_centers_, rtol=1e-5)
    assert_array_equal(fit.params.labels(data), peer.labels_)
    assert_allclose(fit.free_energy, peer.inertia_ / 2 + 400 * np.log(2 * np.pi), rtol=1e-5)


@pytest.mark.slow
@given(st.sampled_from([0.0, 0.3, 1.0, 1.7, 5.0]), st.integers(0, 1000))
def test_the_free_energy_never_rises_and_ends_at_its_formula(temperature, seed):
    rng = np.random.default_rng(seed)
    data = rng.normal(size=(400, 2)) * (1 + SIDES * rng.random() / 2) + rng.uniform(1, 3) * SIDES
    fit = mixture.fit(jax.random.key(seed), data, 2, temperature)
    assert np.diff(fit.history).max() <= 5e-7 * abs(fit.free_energy) + 1e-4 * temperature
    joint, t = log_joint(fit.params, data), max(temperature, 1e-12)
    assert_allclose(fit.free_energy, -t * special.logsumexp(joint / t, 1).sum(), atol=2e-3)
    assert_allclose(fit.log_likelihood, special.logsumexp(joint, 1).sum(), rtol=1e-6)
    assert fit.history[-1] == fit.free_energy


def test_infinite_temperature_merges_the_components():
    fit = mixture.fit(KEY, APART, 2, np.inf)
    assert_allclose(fit.params.components.means, [APART.mean(0)] * 2, atol=1e-5)
    assert fit.free_energy == -np.inf


def test_the_default_tolerance_crosses_a_plateau():
    nearly_merged = APART.mean(0) + np.array([[-0.05, -0.05], [0.05, 0.05]])
    components = Gaussian().components(nearly_merged, [np.cov(APART.T, bias=True)] * 2)
    fit = mixture.fit(KEY, APART, 2, init=Mixture([0.5, 0.5], components))
    assert fit.history[1] - fit.history[2] < 1e-3
    assert_allclose(by_mean(fit)[1].means, [APART[:200].mean(0), APART[200:].mean(0)], rtol=1e-5)


def test_a_slow_fit_reaches_the_optimum_that_float64_finds():
    data = NOISE + 0.7 * SIDES
    fit = mixture.fit(KEY, data, 2)
    start = fit.params.components
    peer = GaussianMixture(2, tol=1e-13, max_iter=10**5, reg_covar=0, means_init=start.means)
    weights = np.float64(fit.params.weights)
    peer.set_params(weights_init=weights / weights.sum())
    peer.set_params(precisions_init=np.linalg.inv(np.float64(start.covariances))).fit(data)
    assert_allclose(fit.log_likelihood, 400 * peer.score(data), atol=1e-3)


@pytest.mark.parametrize(
    ("scale", "offset", "dtype"),
    [
        (1, 3e4, np.float32),
        (1e-5, 0, np.float32),
        (1e15, 0, float),
        (1, 1e10, float),
        ([1e-4, 1e4], 0, float),
    ],
)
def test_a_fit_does_not_depend_on_units_or_origin(scale, offset, dtype):
    data = (APART * scale + offset).astype(dtype)
    fit = mixture.fit(KEY, data, 2)
    weights, components = by_mean(fit)
    means = np.float64(components.means) + np.float64(components.remainder)
    halves = np.float64(data).reshape(2, 200, 2)
    assert_allclose(weights, 0.5, rtol=1e-6)
    assert_allclose(means - offset, halves.mean(1) - offset, rtol=1e-5)
    assert_allclose(components.variances, halves.var(1), rtol=1e-4)
    assert_allclose(fit.params.log_prob(data).sum(), fit.log_likelihood, rtol=1e-5)


@pytest.mark.parametrize("distance", [1e4, 1e5])
def test_distant_clusters_keep_their_variances(distance):
    data = NOISE + distance / 2 * SIDES
    components = by_mean(mixture.fit(KEY, data, 2))[1]
    assert_allclose(components.variances, data.reshape(2, 200, 2).var(1), rtol=1e-3)


@pytest.mark.parametrize(
    "second", [OVERLAPPING[:, 0], 3 * OVERLAPPING[:, 0] + 1, np.full(400, 7.0)]
)
def test_a_redundant_column_is_reported_and_changes_nothing_else(second):
    with pytest.warns(CollapseWarning, match=r"components \[0, 1\] collapsed in columns \[1\]"):
        fit = mixture.fit(KEY, np.c_[OVERLAPPING[:, 0], second], 2)
    peer = GaussianMixture(2, tol=1e-12, max_iter=10**4, random_state=0).fit(OVERLAPPING[:, :1])
    assert_allclose(by_mean(fit)[1].means[:, 0], np.sort(peer.means_[:, 0]), atol=0.01)
    assert_array_equal(fit.collapsed, [[False, True]] * 2)
    assert np.isfinite(fit.log_likelihood)


@pytest.mark.parametrize("data", [np.ones((400, 2)), SIDES * [1.0, 2.0]], ids=["one", "two"])
def test_too_few_distinct_points_give_a_finite_fit_that_says_so(data):
    with pytest.warns(CollapseWarning):
        fit = mixture.fit(KEY, data, 2)
    assert fit.collapsed.all()
    assert_allclose(by_mean(fit)[1].means, data[[0, -1]], rtol=1e-6)
    assert np.isfinite(fit.log_likelihood)


def test_a_ridge_adds_to_the_variances_and_prevents_collapse():
    data = np.c_[APART[:, 0], np.zeros(400)]
    components = by_mean(mixture.fit(KEY, data, 2, family=Gaussian(ridge=0.25)))[1]
    assert_allclose(components.variances, data.reshape(2, 200, 2).var(1) + 0.25, rtol=1e-5)


def test_a_component_that_no_point_visits_keeps_its_parameters():
    start = Mixture([0.5, 0.5], Gaussian().components([[0.0, 0.0], [1e3, 1e3]]))
    fit = mixture.fit(KEY, APART, 2, init=start)
    assert_allclose(fit.params.components.means, [APART.mean(0), [1e3, 1e3]], atol=1e-5)
    assert_allclose(fit.params.weights, [1, 0], atol=1e-9)


@pytest.mark.parametrize(("ignored", "unit"), [(1e6, 1), (-1e30, 1e-60)])
def test_weights_count_rows(ignored, unit):
    fit = mixture.fit(KEY, [0, 1, 4, ignored], 1, weights=np.array([3, 2, 1, 0]) * unit)
    assert_allclose(
        [fit.params.components.means[0], fit.params.components.variances[0]], [[1], [2]], rtol=1e-5
    )
    expected = stats.norm(1, 2**0.5).logpdf([0, 0, 0, 1, 1, 4]).sum() * unit
    assert_allclose(fit.log_likelihood, expected, rtol=1e-6, atol=1e-30)


@pytest.mark.slow
def test_screening_on_a_sample_finds_a_small_remote_cluster():
    data = np.random.default_rng(2).normal(size=(60_000, 2))
    data[:30_000] += 8
    data[:20] += 300
    fit = mixture.fit(KEY, data, 3)
    assert_allclose(by_mean(fit)[0] * 60_000, [30_000, 29_980, 20], atol=0.1)


@pytest.mark.slow
def test_scratch_memory_does_not_grow_with_rows_times_components():
    def scratch(rows):
        fit = jax.jit(lambda data: mixture.fit(KEY, data, 64, num_starts=1).log_likelihood)
        lowered = fit.lower(jax.ShapeDtypeStruct((rows, 1), jnp.float32))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    rows = 2**26
    assert scratch(rows) < 4 * rows * 64 / 4


def test_lists_frames_integers_and_device_arrays_give_one_fit():
    data = (APART * 100).astype(int)
    forms = [data.tolist(), pd.DataFrame(data), jnp.asarray(data, jnp.float32)]
    expected = np.float64(data).reshape(2, 200, 2).mean(1)
    for form in forms:
        assert_allclose(by_mean(mixture.fit(KEY, form, 2))[1].means, expected, rtol=1e-6)


def test_new_values_do_not_compile_again(compilations):
    mixture.fit(KEY, APART, 2)
    key, before = jax.random.key(1), compilations()
    mixture.fit(key, OVERLAPPING, 2, 0.5, tol=1e-6)
    assert compilations() == before


def test_a_result_pickles():
    fit = mixture.fit(KEY, APART, 2)
    assert_array_equal(
        pickle.loads(pickle.dumps(fit)).params.log_prob(APART), fit.params.log_prob(APART)
    )


@pytest.mark.slow
def test_one_bad_member_of_a_sweep_is_nan_and_leaves_the_rest():
    data = jnp.array([OVERLAPPING, OVERLAPPING, OVERLAPPING * np.nan, OVERLAPPING])
    sweep = jax.jit(jax.vmap(lambda x, t: mixture.fit(KEY, x, 2, t)))
    fits = sweep(data, jnp.array([1, 1.5, 1, -1]))
    assert fits.status.tolist() == [0, 0, Status.INVALID, Status.INVALID]
    assert np.isnan(fits.params.weights[2:]).all()
    for index, temperature in enumerate([1.0, 1.5]):
        alone = mixture.fit(KEY, OVERLAPPING, 2, temperature)
        assert_allclose(fits.bic[index], alone.bic, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
def test_derivatives_of_the_value_and_the_solution_match_differences():
    start = Mixture([0.5, 0.5], Gaussian().components(START))

    def outputs(x):
        data = OVERLAPPING.copy() + x[1] * NOISE**2
        fit = mixture.fit(KEY, data, 2, x[0], init=start, tol=1e-22)
        return jnp.stack([fit.free_energy, fit.log_likelihood, fit.params.components.means[0, 0]])

    x = jnp.array([1.1, 0.0])
    differences = [(outputs(x + h) - outputs(x - h)) / 2e-4 for h in 1e-4 * np.eye(2)]
    assert_allclose(jax.jit(jax.jacrev(outputs))(x), np.transpose(differences), rtol=1e-3)


def test_a_model_answers_as_bayes_rule_does():
    model = Mixture([0.2, 0.8], Gaussian().components(START, [[[2, 1], [1, 1]], np.eye(2)]))
    joint = log_joint(model, OVERLAPPING)
    assert_allclose(model.log_prob(OVERLAPPING), special.logsumexp(joint, 1), rtol=1e-5)
    assert_allclose(
        model.responsibilities(OVERLAPPING, 2), special.softmax(joint / 2, 1), atol=1e-5
    )
    assert_array_equal(model.labels(OVERLAPPING), joint.argmax(1))
    draws, labels = map(np.asarray, model.sample(KEY, 50_000))
    assert_allclose(labels.mean(), 0.8, atol=0.01)
    assert_allclose(draws[labels == 0].mean(0), START[0], atol=0.05)
    assert_allclose(np.cov(draws[labels == 0].T), [[2, 1], [1, 1]], atol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["full", "diagonal"])
def test_online_em_at_falling_rates_is_the_fit_to_all_batches(kind):
    batches = [NOISE * (1 + i) + 3 * i + 50 * SIDES for i in range(4)]
    family = Gaussian(kind)
    start = Mixture([0.5, 0.5], family.components([[-40, -40], [40, 40]]), family)
    state = mixture.init(KEY, batches[0], 2, init=start)
    for count, batch in enumerate(batches[1:], 2):
        state = mixture.step(state, batch, rate=1 / count)
    halves = np.concatenate(np.reshape(batches, (4, 2, 200, 2)), 1)
    assert_allclose(state.params.components.means, halves.mean(1), rtol=1e-5)
    assert_allclose(state.params.components.variances, halves.var(1), rtol=1e-4)


@pytest.mark.slow
def test_online_em_learns_from_a_stream():
    rng = np.random.default_rng(3)
    stream = rng.normal(size=(200, 400, 2)) + np.where(rng.random((200, 400, 1)) < 0.3, -1.5, 1.5)
    state = mixture.init(KEY, stream[0], 2)
    state, _ = jax.lax.scan(lambda s, x: (mixture.step(s, x), None), state, jnp.array(stream[1:]))
    weights, components = by_mean(state)
    assert_allclose(weights, [0.3, 0.7], atol=0.01)
    assert_allclose(components.covariances, [np.eye(2)] * 2, atol=0.05)


@pytest.mark.parametrize(
    ("data", "k", "options", "message"),
    [
        ([1.0, np.nan], 1, {}, r"data\[1\] = nan is not finite"),
        ([1.0, np.inf], 1, {}, r"data\[1\] = inf is not finite"),
        (jnp.array(APART).at[3, 0].set(np.nan), 2, {}, "no NaN or infinity"),
        ([1, -2], 1, {"family": Poisson()}, r"data\[1\] = -2.0 .* whole numbers from 0"),
        ([1, 2.5], 1, {"family": Poisson()}, "whole numbers"),
        ([1, 2], 3, {}, "more than the 2 rows"),
        ([1, 2], 2, {"weights": [1, 0]}, "more than the 1 rows"),
        ([1, 2], 0, {}, "num_components = 0"),
        ([1, 2], 1, {"weights": [1]}, "weights has shape"),
        ([1, 2], 1, {"weights": [1, -1]}, r"weights\[1\]"),
        ([1, 2], 1, {"temperature": [1, 2]}, "vmap"),
        ([1, 2], 1, {"family": Gaussian}, "not a Family"),
        ([1, 2], 1, {"family": Gaussian(variance=2)}, "variance is learnt"),
        (np.ones((2, 5000)), 1, {}, "refused above 4096"),
        ([1, 2], 1, {"init": Mixture([0.5, 0.5], [1, 2], Poisson())}, "init has 2 components"),
        ([1, 2], 2, {"init": Mixture([1, 1], [1, 2], Poisson())}, "is not 1"),
        ([1, 2], 2, {"init": Mixture([0.5, 0.5], Gaussian().components(START))}, "1 columns"),
    ],
)
def test_bad_input_is_named(data, k, options, message):
    with pytest.raises(ValueError, match=message):
        mixture.fit(KEY, data, k, **options)


@pytest.mark.parametrize("seed", range(4))
def test_a_refined_start_gives_each_of_many_clusters_its_own_centre(seed):
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(16), 128)
    features = (5 * np.eye(16)[labels] + rng.normal(size=(2048, 16))).astype("f")
    uniforms, weights = rng.random((32, 4), "f"), np.full(2048, 1 / 2048, "f")
    shares = jax.jit(seeding.cluster, static_argnums=3)(uniforms, features, weights, 16, True)
    assert adjusted_rand_score(labels, shares.argmax(1)) > 0.97


def test_new_rows_are_matched_to_the_fitted_columns_by_name():
    frame = pd.DataFrame(APART * [1, 10], columns=["a", "b"])
    model = mixture.fit(KEY, frame, 2).params
    expected = special.logsumexp(log_joint(model, frame.to_numpy()), 1)
    assert_allclose(model.log_prob(frame[["b", "a"]]), expected, rtol=1e-5)
    assert_allclose(model.log_prob(frame.iloc[0][["b", "a"]]), expected[:1], rtol=1e-5)
    with pytest.raises(ValueError, match="data has 3 columns"):
        model.log_prob(np.ones((5, 3)))
    with pytest.raises(ValueError, match="PRNG key"):
        mixture.fit(frame, 2, 1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::fejax.latent.CollapseWarning")
@pytest.mark.parametrize(
    ("rows", "value", "origin"),
    [
        ([0], 999999999, 0),
        ([5], 9.97e36, 0),
        ((5, 0), 1e9, 0),
        ([0, 1], [[1e9], [2e9]], 0),
        (slice(None, None, 3), 1e7, 0),
        (slice(None, None, 3), 1e7 + NOISE[::3], 0),
        (slice(None, None, 3), 1e9 + 1e8 * NOISE[::3], 0),
        ([3], 0, 1.7e9),
    ],
    ids=["one", "vast", "one_cell", "two", "third", "far_cluster", "scattered", "zero_in_times"],
)
def test_outliers_leave_the_other_components_exact(rows, value, origin):
    data = NOISE + (SIDES + 1) * [6, 0] + origin
    data[rows] = value
    is_healthy = abs(data - origin).max(1) < 100
    halves = [data[is_healthy & (SIDES[:, 0] == side)] - origin for side in (-1, 1)]
    components = by_mean(mixture.fit(KEY, data, 3))[1]
    means = np.float64(components.means) - origin + np.float64(components.remainder)
    is_near = abs(means[:, 0]) < 100
    assert_allclose(means[is_near], [half.mean(0) for half in halves], atol=1e-5)
    assert_allclose(components.variances[is_near], [half.var(0) for half in halves], rtol=1e-4)


@pytest.mark.slow
def test_an_outlier_among_counts_leaves_the_other_rates_exact():
    counts = np.random.default_rng(0).poisson([[3], [60]], (2, 200))
    rates = mixture.fit(KEY, np.append(counts, 999999999), 3, family=Poisson()).params.components
    assert_allclose(np.sort(rates[:, 0]), [*counts.mean(1), 999999999], rtol=1e-5)


@pytest.mark.slow
def test_weights_are_matched_to_rows_by_label():
    frame, weights = pd.DataFrame(APART), pd.Series(np.repeat([1.0, 9.0], 200))
    shuffled = weights.sample(frac=1, random_state=0)
    fit = mixture.fit(KEY, frame, 2, weights=shuffled)
    assert_allclose(by_mean(fit)[0], [0.1, 0.9], rtol=1e-5)
    state = mixture.init(KEY, frame, 2, init=fit.params, weights=shuffled)
    state = mixture.step(state, frame, weights=shuffled, rate=1)
    assert_allclose(by_mean(state)[0], [0.1, 0.9], rtol=1e-5)
    with pytest.raises(ValueError, match="weights has the row labels"):
        mixture.anneal(KEY, frame, 2, [1.0], weights=weights.set_axis(weights.index + 1))


def test_polars_frames_are_matched_by_column_name():
    frame = pl.DataFrame(APART * [1, 10], schema=["a", "b"])
    model = mixture.fit(KEY, frame, 2).params
    expected = special.logsumexp(log_joint(model, frame.to_numpy()), 1)
    assert_allclose(model.log_prob(frame.select("b", "a")), expected, rtol=1e-5)
    with pytest.raises(ValueError, match="data has the labels"):
        model.log_prob(frame.rename({"a": "c"}))


def test_labelled_parameters_are_matched_to_each_other_and_to_the_data():
    rates = pd.DataFrame([[1.0, 2], [5, 9]], ["low", "high"], ["a", "b"])
    model = Mixture(pd.Series({"high": 0.2, "low": 0.8}), rates, Poisson())
    expected = stats.poisson.pmf([3, 0], rates).prod(1) @ [0.8, 0.2]
    assert_allclose(model.log_prob(pd.DataFrame({"b": [0], "a": [3]})), np.log(expected), rtol=1e-5)
    components = Gaussian("diagonal").components(rates, rates.iloc[::-1, ::-1])
    assert_allclose(components.variances, rates, rtol=1e-6)


def test_a_stacked_model_answers_for_each_member():
    means = jnp.array([START, 2 * START])
    stacked = jax.vmap(lambda m, c: Mixture(jnp.ones(2) / 2, Gaussian().components(m, c)))(
        means, jnp.array([[[[2.0, 1], [1, 1]]] * 2] * 2)
    )
    expected = [special.logsumexp(log_joint(model, APART), 1) for model in stacked]
    assert_allclose(stacked.log_prob(APART), expected, rtol=1e-5)
    assert_allclose(stacked.components.covariances[1, 1], [[2, 1], [1, 1]], rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mixture.fit(KEY, [0, 1, 2], 2, family=Categorical(10**8)), "parameters each"),
        (lambda: mixture.fit(KEY, np.arange(20_000), 2000), "refused above 1,024"),
        (lambda: mixture.anneal(KEY, APART, 100, [1.0]), "refused above 64"),
    ],
)
def test_what_would_outgrow_its_data_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.slow
def test_the_most_components_that_are_allowed_need_modest_memory():
    fit = jax.jit(lambda data: mixture.fit(KEY, data, 1024).log_likelihood)
    compiled = fit.lower(jax.ShapeDtypeStruct((20_000, 2), jnp.float32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**29
