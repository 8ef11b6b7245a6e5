"""Each number of columns compiles a network, so the cases share a few."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from benchmarks import dependence, distributions
from fejax.information import (
    UnreliableEstimateWarning,
    estimate_column_information,
    estimate_entropy,
    estimate_kl,
    estimate_mutual_information,
)

KEY, ROWS = jax.random.key(0), 3001
TASKS = dependence.beyond_normal() | dependence.other_families()


def rng():
    return np.random.default_rng(0)


@pytest.mark.slow
def test_information_ignores_units_offsets_and_containers():
    x, y = dependence.sparse(rng(), ROWS, 1, 0.8)
    plain = estimate_mutual_information(KEY, x, y)
    assert plain.value == pytest.approx(0.5108, abs=0.04)
    # The standard deviation of the Gaussian log ratio is the correlation.
    assert plain.standard_error == pytest.approx(0.8 / ROWS**0.5, rel=0.3)
    for pair in [(1e4 * x, y.tolist()), (pd.Series(x[:, 0] + 1e10), jnp.asarray(y))]:
        assert estimate_mutual_information(KEY, *pair).value == pytest.approx(
            float(plain.value), abs=2e-3
        )


@pytest.mark.parametrize(
    "name", ["sine", "12 symbols", "class and measurement", "Poisson counts", "Student 1, ν=1"]
)
def test_information_is_found_where_correlation_misses_it(name):
    draw, nats = TASKS[name]
    assert estimate_mutual_information(KEY, *draw(rng(), ROWS)).value == pytest.approx(
        nats, abs=0.06
    )


@pytest.mark.parametrize("nats", [11, 12.5])
def test_information_may_exceed_the_logarithm_of_the_sample_size(nats):
    x, noise = rng().normal(size=(2, ROWS))
    with pytest.warns(UnreliableEstimateWarning, match="too strong"):
        result = estimate_mutual_information(KEY, x, x + np.exp(-nats) * noise)
    assert result.value == pytest.approx(nats, abs=0.1)


def test_noise_finer_than_the_gaps_between_rows_is_measured_along_a_curve():
    draw, nats = TASKS["one column, 8 nats"]
    assert estimate_mutual_information(KEY, *draw(rng(), ROWS)).value == pytest.approx(
        nats, rel=0.03
    )


@pytest.mark.slow
def test_sharp_linear_relations_in_several_columns_are_measured():
    x, noise = rng().normal(size=(2, ROWS, 3))
    y = x + noise / np.sqrt(np.expm1(2 * 7 / 3))
    for pair in (x**3, np.exp(y)), (x, y @ (np.eye(3) + 30)):
        assert estimate_mutual_information(KEY, *pair).value == pytest.approx(7, abs=0.1)


def test_the_error_bar_covers_what_a_critic_misses_at_a_hard_edge():
    draw, nats = TASKS["additive 0.1"]
    result = estimate_mutual_information(KEY, *draw(rng(), 10_000))
    assert 0.03 < nats - result.value < 2 * result.standard_error < 0.1


ESTIMATORS = {
    "information": lambda key, x: estimate_mutual_information(key, x[:, 1], x[:, 2]),
    "conditional": lambda key, x: estimate_mutual_information(key, *x.T[1:], given=x[:, 0]),
    "columns": lambda key, x: estimate_column_information(key, x[:, :2], x[:, 2]),
    "kl": lambda key, x: estimate_kl(key, x[1::2], x[::2] * np.array([1, 1.3, 1], "f")),
    "entropy": estimate_entropy,
}


def table(rows):
    """A label, a measurement, and a noisy function of both. Some rows are copies."""
    x, noise, uniform = rng().normal(size=(3, rows))
    label = np.digitize(uniform, [-1, -0.5, 0, 0.5, 1])
    columns = label, x, abs(x) + label % 2 + noise / 2
    return np.column_stack(columns).astype("f")[np.arange(rows) % (rows - 50)]


@pytest.mark.parametrize("name", ["information", "columns", "kl", "entropy"])
def test_a_new_number_of_rows_compiles_nothing(name, compilations):
    ESTIMATORS[name](KEY, table(300))
    before = compilations()
    ESTIMATORS[name](KEY, table(555))
    assert compilations() == before <= (name in ("information", "columns"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_direct_call_and_a_compiled_one_agree(name):
    direct, compiled = (
        fn(KEY, table(1203)) for fn in (ESTIMATORS[name], jax.jit(ESTIMATORS[name]))
    )
    np.testing.assert_allclose(direct.value, compiled.value, atol=1e-3)
    np.testing.assert_allclose(direct.standard_error, compiled.standard_error, atol=1e-3)
    np.testing.assert_array_equal(direct.is_reliable, compiled.is_reliable)
    assert (direct.value != ESTIMATORS[name](jax.random.key(1), table(1203)).value).any()


def test_an_exact_function_has_no_reliable_information():
    x = rng().normal(size=ROWS)
    with pytest.warns(UnreliableEstimateWarning, match="may be infinite"):
        estimate_mutual_information(KEY, np.cos(2 * x), x)


def test_labels_of_any_type_are_discrete_values():
    codes = rng().integers(40, size=ROWS)
    names = pd.Series([f"class {code}" for code in codes], dtype="category")
    assert estimate_mutual_information(KEY, names, codes % 2 == 0).value == pytest.approx(
        np.log(2), abs=0.01
    )


def test_a_label_has_the_same_meaning_in_both_samples():
    p, q = ["a"] * 192 + ["b"] * 64, ["b"] * 128 + ["a"] * 128
    assert estimate_kl(KEY, p, q).value == pytest.approx(stats.entropy([3, 1], [1, 1]), abs=0.03)
    assert estimate_kl(KEY, p, p[::-1]).value < 0.01


@pytest.mark.slow
def test_the_columns_of_two_frames_are_matched_by_name():
    p, q = (
        pd.DataFrame(rng().normal([0, 9], size=(n, 2)), columns=["a", "b"]) for n in (12_000, 7000)
    )
    assert estimate_kl(KEY, p, q[["b", "a"]]).value < 0.01


def test_a_label_tells_its_entropy_about_itself_and_nothing_about_a_constant():
    labels = rng().integers(4, size=ROWS)
    assert estimate_mutual_information(KEY, labels, labels).value == pytest.approx(
        np.log(4), abs=0.01
    )
    assert estimate_mutual_information(KEY, labels, np.ones(ROWS)).value < 1e-3


@pytest.mark.slow
def test_information_in_several_columns_is_estimated_under_vmap():
    names = ["Student 3, ν=2", "warped, then mixed"]
    pairs = [TASKS[name][0](rng(), ROWS) for name in names]
    bits = rng().integers(2, size=(ROWS, 3))
    pairs += [(bits, bits), rng().standard_cauchy((2, ROWS, 3)), np.full((2, ROWS, 3), np.nan)]
    x, y = jnp.asarray(np.stack(pairs, 1))
    result = jax.vmap(estimate_mutual_information, (None, 0, 0))(KEY, x, y)
    np.testing.assert_allclose(result.value[:2], [TASKS[name][1] for name in names], atol=0.06)
    assert result.value[2] == pytest.approx(np.log(8), abs=0.03)
    assert result.value[3] < 0.02
    assert np.isnan(result.value[4])
    assert result.is_reliable.tolist() == [True, True, True, True, False]


def test_a_divergence_between_samples_that_do_not_meet_is_reported():
    p, q = rng().normal(size=(2, 256))
    with pytest.warns(UnreliableEstimateWarning, match="hardly reaches"):
        assert not estimate_kl(KEY, p + 6, q).is_reliable
    near = estimate_kl(KEY, p + 1e10 + 1, q + 1e10)
    assert near.value == pytest.approx(0.5, abs=2 * float(near.standard_error))
    assert near.standard_error < 0.15


@pytest.mark.slow
def test_divergences_of_unequal_samples_are_estimated_under_vmap():
    families = [
        (stats.norm(0.7), stats.norm(), 0.7**2 / 2),
        (stats.cauchy(2), stats.cauchy(), np.log(2)),
        (stats.poisson(3), stats.poisson(2), 3 * np.log(1.5) - 1),
    ]
    p = jnp.array([p.rvs((12_000, 2), 0) for p, _, _ in families], float)
    q = jnp.array([q.rvs((7000, 2), 1) for _, q, _ in families], float)
    result = jax.vmap(estimate_kl, (None, 0, 0))(KEY, p, q)
    np.testing.assert_allclose(result.value, [2 * nats for *_, nats in families], atol=0.05)
    assert result.is_reliable.all()


@pytest.mark.parametrize("name", ["Dirichlet, 3", "banana, 3", "random walk of integers, 3"])
def test_entropy_accounts_for_dependent_columns(name):
    draw, nats = distributions.entropies()[name]
    assert estimate_entropy(KEY, *draw(rng(), 10_000)).value == pytest.approx(nats, abs=0.05)


def test_entropy_finds_hard_edges_that_do_not_follow_the_axes():
    shear = np.array([[1, 0.6, -0.3], [0.4, 1, 0.5], [-0.5, 0.2, 1]])
    result = estimate_entropy(KEY, rng().random((10_000, 3)) @ shear)
    assert result.value == pytest.approx(np.linalg.slogdet(shear)[1], abs=0.015)


def test_a_sample_in_a_plane_has_no_reliable_entropy():
    x = rng().normal(size=(10_000, 2)) @ [[1, 0, 1], [0, 1, 1]]
    with pytest.warns(UnreliableEstimateWarning, match="function of the others"):
        estimate_entropy(KEY, x)


@pytest.mark.parametrize(
    ("change", "nats"),
    [
        (lambda x: 1e-4 * x + 1e6, stats.norm(scale=1e-4).entropy()),
        (lambda x: x.round(2), stats.norm.entropy()),
        (lambda x: 10 * (x > 0), np.log(2)),
        (lambda x: np.maximum(x, 0), np.log(2) + stats.halfnorm.entropy() / 2),
        (np.zeros_like, 0),
    ],
    ids=["units", "rounded", "labels", "point mass", "constant"],
)
def test_the_entropy_of_a_column_follows_its_kind(change, nats):
    assert estimate_entropy(KEY, change(rng().normal(size=10_000))).value == pytest.approx(
        nats, abs=0.03
    )


@pytest.mark.slow
def test_entropy_under_vmap_agrees_with_the_host():
    x = np.stack([rng().normal(size=10_000), rng().poisson(4, 10_000)])
    mapped = jax.vmap(estimate_entropy, (None, 0))(KEY, jnp.asarray(x))
    np.testing.assert_allclose(mapped.value, [estimate_entropy(KEY, c).value for c in x], atol=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: estimate_mutual_information(KEY, x, x[1:]), "50 rows and y has 49"),
        (lambda x: estimate_mutual_information(KEY, x, np.where(x == 7, np.nan, x)), r"y\[7, 0\]"),
        (lambda x: estimate_mutual_information(KEY, x.T, x.T), "too few rows"),
        (lambda x: estimate_entropy(0, x), "PRNG key"),
        (lambda x: estimate_entropy(KEY, np.tile(x, 51)), "transposed"),
        (lambda x: estimate_entropy(KEY, ["a", None] * 25), r"x\[1, 0\] = nan"),
        (lambda x: estimate_kl(KEY, x, np.hstack([x, x])), "1 columns and samples_q has 2"),
        (lambda x: estimate_entropy(KEY, np.tile(x, (40, 2000))), "at most 1024 columns"),
        (lambda x: estimate_entropy(KEY, jnp.full(10_000, jnp.nan)), "not finite"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.arange(50.0)[:, None])


@pytest.mark.usefixtures("float64")
def test_float64_resolves_a_column_that_float32_would_round():
    x = jnp.asarray(1e6 + 1e-4 * rng().normal(size=10_000))
    assert estimate_entropy(KEY, x).value == pytest.approx(stats.norm(0, 1e-4).entropy(), abs=0.03)


def test_the_rows_of_labelled_samples_are_paired_by_label():
    x = pd.Series(np.arange(ROWS) % 4)
    estimate = estimate_mutual_information(KEY, x, (x // 2).sample(frac=1, random_state=0))
    assert estimate.value == pytest.approx(np.log(2), abs=0.01)
    with pytest.raises(ValueError, match="y has the row labels"):
        estimate_mutual_information(KEY, x, x.set_axis(x.index + 1))
