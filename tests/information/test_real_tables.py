"""Labels, copies, series and conditioning. The shapes are those of `test_estimators`."""

import pickle

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import signal, special, stats
from sklearn.feature_selection import mutual_info_regression

from benchmarks import dependence, families
from fejax import plot
from fejax.information import (
    UnreliableEstimateWarning,
    estimate_column_information,
    estimate_entropy,
    estimate_kl,
    estimate_mutual_information,
)
from fejax.information.estimators import arrays, folds, samples

KEY, ROWS = jax.random.key(0), 3001
NATS = dependence.gaussian_information(0.8)
CODINGS = {
    "strings": lambda codes: pd.Series(codes).map("label {}".format),
    "five digits": lambda codes: 10_000 + codes * 7919 % 90_000,
    "64 bits": lambda codes: np.random.default_rng(1).integers(2**63, size=10**5)[codes],
    "by appearance": lambda codes: pd.factorize(codes)[0],
    "floats": families.effect,
}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def series(rng, coefficient, rows=ROWS):
    """A stationary AR(1) series of variance 1."""
    noise = rng.normal(size=rows + 1000)
    return signal.lfilter([np.sqrt(1 - coefficient**2)], [1, -coefficient], noise)[1000:]


def assert_covers(result, nats, widest):
    assert abs(result.value - nats) < 2.5 * result.standard_error < 2.5 * widest


@pytest.mark.parametrize("coding", CODINGS)
def test_many_labels_tell_a_class_whatever_their_codes(rng, coding):
    codes = rng.integers(300, size=ROWS)
    y = rng.random(ROWS) < np.where(rng.permutation(300)[codes] % 2, 0.1, 0.9)
    result = estimate_mutual_information(KEY, CODINGS[coding](codes), y)
    assert_covers(result, np.log(2) - stats.entropy([1, 9]), 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["300 labels, measurement", "labels set the scale"])
def test_labels_tell_a_measurement(rng, name):
    draw, nats = families.for_design()[name]
    assert estimate_mutual_information(KEY, *draw(rng, ROWS)).value == pytest.approx(nats, abs=0.06)


@pytest.mark.parametrize("coding", CODINGS)
def test_the_entropy_of_undersampled_labels_ignores_their_codes(rng, coding):
    labels = CODINGS[coding](rng.integers(4000, size=10_000))
    assert_covers(estimate_entropy(KEY, labels), np.log(4000), 0.02)


@pytest.mark.slow
def test_the_entropy_of_labels_beside_measurements_counts_their_dependence(rng):
    codes, x = rng.integers(200, size=10_000), rng.normal(size=(10_000, 2))
    table = np.column_stack([37 * codes, x[:, 0] + 2 * families.effect(codes), x[:, 1]])
    nats = np.log(200) + 2 * stats.norm.entropy()
    assert estimate_entropy(KEY, table).value == pytest.approx(nats, abs=0.05)


def test_large_counts_have_an_entropy_though_they_seldom_repeat(rng):
    assert_covers(estimate_entropy(KEY, rng.geometric(3e-5, 10_000)), np.log(np.e / 3e-5), 0.02)


@pytest.mark.parametrize("exponent", [0, 1], ids=["equally likely", "Zipf"])
def test_labels_that_hardly_repeat_are_flagged(rng, exponent):
    chances = special.softmax(-exponent * np.log(np.arange(1, 10**6)))
    words = rng.choice(len(chances), 10_000, p=chances).astype(str)
    with pytest.warns(UnreliableEstimateWarning, match="hardly repeat"):
        estimate_entropy(KEY, words)


@pytest.mark.parametrize("coding", ["strings", "64 bits"])
def test_identifiers_are_flagged(rng, coding):
    names = CODINGS[coding](rng.permutation(400))
    with pytest.warns(UnreliableEstimateWarning, match="hardly repeat"):
        estimate_mutual_information(KEY, names, rng.normal(size=400))


def test_a_whole_measurement_that_never_repeats_is_no_identifier(rng):
    x, y = dependence.sparse(rng, 400, 1, 0.8)
    assert estimate_mutual_information(KEY, np.round(1e9 * x), y).is_reliable


def test_labels_that_set_a_spread_are_measured_unless_they_are_rare(rng):
    common, rare = (
        families.scales(families.symbols(count), lambda x: 0.8 * families.effect(x[0]))
        for count in (60, 400)
    )
    assert_covers(estimate_mutual_information(KEY, *common[0](rng, 1200)), common[1], 0.05)
    with pytest.warns(UnreliableEstimateWarning, match="hardly repeat"):
        estimate_mutual_information(KEY, *rare[0](rng, 1200))


def test_the_divergence_of_many_labels_is_counted(rng):
    p = rng.permutation(np.resize([1, 5], 30)) / 90
    result = estimate_kl(KEY, rng.choice(30, 256, p=p).astype(str), rng.choice(30, 256).astype(str))
    assert_covers(result, stats.entropy(p, np.ones(30)), 0.1)


def test_copies_of_rows_add_no_information_and_no_precision(rng):
    x, noise = rng.normal(size=(2, 750))
    rows = np.resize(np.arange(750), ROWS)
    assert estimate_mutual_information(KEY, x[rows], noise[rows]).value < 0.01
    result = estimate_mutual_information(KEY, x[rows], (0.8 * x + 0.6 * noise)[rows])
    assert result.standard_error == pytest.approx(0.8 / 750**0.5, rel=0.2)
    assert_covers(result, NATS, 0.04)


def test_a_bootstrap_of_rounded_rows_has_no_information(rng):
    x, y = rng.normal(size=(2, ROWS)).round(2)[:, rng.integers(ROWS, size=ROWS)]
    assert estimate_mutual_information(KEY, x, y).value < 0.01


@pytest.mark.parametrize("copies", [2, 5])
def test_copies_leave_an_entropy_as_it_is(rng, copies):
    x = rng.normal(size=(10_000 // copies, 3))
    result = estimate_entropy(KEY, np.tile(x, (copies, 1)))
    assert result.value == pytest.approx(3 * stats.norm.entropy(), abs=0.08)


@pytest.mark.parametrize("most", [3, 8, 15])
def test_copies_share_a_fold_however_unevenly_they_fill_it(rng, most):
    rows = rng.permutation(np.repeat(np.arange(100), rng.integers(1, most, 100)))
    sample = samples.prepared(rng.normal(size=(100, 2))[rows])
    for seed in np.arange(40, dtype=np.uint32).reshape(-1, 2):
        with arrays.on_host():
            split = folds.split(seed, sample)
        held_out = rows[split.order][: len(rows) // 4 * 4].reshape(4, -1)
        assert sum(len(set(fold)) for fold in held_out) == len(set(held_out.flat)) >= 97
        assert split.is_original.sum() == 100


@pytest.mark.parametrize(("labels", "width"), [(200, 1), (25, 1), (6, 3)])
def test_whole_numbers_that_may_be_a_bootstrap_or_dependent_labels_are_flagged(rng, labels, width):
    x = rng.integers(labels, size=(1000, 2 * width))
    with pytest.warns(UnreliableEstimateWarning, match="bootstrap"):
        estimate_mutual_information(KEY, *np.hsplit(x[rng.integers(1000, size=1000)], 2))


def test_independent_labels_are_no_bootstrap(rng):
    assert estimate_mutual_information(KEY, *rng.integers(25, size=(2, 1000))).is_reliable


def test_copies_in_two_samples_add_no_divergence(rng):
    p, q = rng.normal(size=(2, 300, 2))[:, np.repeat(np.arange(300), rng.integers(1, 7, 300))]
    assert estimate_kl(KEY, p, q).value < 0.05


def test_a_series_has_an_error_bar_to_match_and_a_slow_one_is_flagged(rng):
    x = series(rng, 0.8)
    result = estimate_mutual_information(KEY, x, 0.8 * x + 0.6 * series(rng, 0.8))
    # Products of two such series have an autocorrelation of 0.64.
    assert result.standard_error == pytest.approx(0.8 * (1.64 / 0.36 / ROWS) ** 0.5, rel=0.35)
    assert estimate_mutual_information(KEY, series(rng, 0.9), series(rng, 0.9)).value < 0.02
    with pytest.warns(UnreliableEstimateWarning, match="too slowly"):
        estimate_mutual_information(KEY, series(rng, 0.99), series(rng, 0.99))


def test_sorted_rows_are_no_series(rng):
    x = np.sort(rng.normal(size=ROWS))
    result = estimate_mutual_information(KEY, x, 0.8 * x + 0.6 * rng.normal(size=ROWS))
    assert_covers(result, NATS, 0.02)
    draw, nats = dependence.other_families()["class and measurement"]
    label, y = draw(rng, ROWS)
    order = np.argsort(label, kind="stable")
    assert_covers(estimate_mutual_information(KEY, label[order], y[order]), nats, 0.03)


@pytest.mark.slow
def test_conditioning_removes_a_common_cause_and_reveals_a_common_effect(rng):
    z, x, noise = rng.normal(size=(3, ROWS))
    assert estimate_mutual_information(KEY, z + x, z**2 + noise, given=z).value < 0.02
    result = estimate_mutual_information(KEY, x, 3 * z + 0.8 * x + 0.6 * noise, given=z)
    assert_covers(result, NATS, 0.02)
    # The log ratio is that of x and y without z. The two values' own errors would give 0.025.
    assert result.standard_error == pytest.approx(0.8 / ROWS**0.5, rel=0.2)
    a, b = x > 0, z > 0
    assert_covers(estimate_mutual_information(KEY, a, b, given=a ^ b), np.log(2), 0.01)


def test_given_must_have_the_same_rows():
    x = pd.Series(np.arange(50.0))
    with pytest.raises(ValueError, match="given has 49"):
        estimate_mutual_information(KEY, x, x, given=np.arange(49))
    with pytest.raises(ValueError, match="given has the row labels"):
        estimate_mutual_information(KEY, x, x, given=x.set_axis(x.index + 1))


def test_columns_are_ranked_printed_and_plotted_by_name(rng):
    y, noise, other = rng.normal(size=(3, ROWS))
    table = {
        "noise": other,
        "sign": np.where(y > 0, "up", "down"),
        "row": np.arange(ROWS),
        "close": 0.8 * y + 0.6 * noise,
        "constant": np.ones(ROWS, bool),
    }
    with pytest.warns(UnreliableEstimateWarning, match=r"for the columns \['row'\]"):
        result, polars = (
            estimate_column_information(KEY, frame(table), y)
            for frame in (pd.DataFrame, pl.DataFrame)
        )
    np.testing.assert_allclose(result.value, [0, np.log(2), 0, NATS, 0], atol=0.03)
    assert repr(result) == repr(polars) == repr(pickle.loads(pickle.dumps(result)))
    assert [line.split()[0] for line in repr(result).splitlines()[1:3]] == ["sign", "close"]
    assert result["close"].value == result[3].value == result.value[result.ranking[1]]
    ax = plot.column_information(result, top=2)
    assert [text.get_text() for text in ax.get_yticklabels()] == ["sign", "close"]
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], result.value[1::2])
    plt.close(ax.figure)


@pytest.mark.slow
def test_columns_have_half_the_error_of_scikit_learn_inside_jit(rng):
    x, y, nats = families.mixed_table(rng, 10_000)
    ours = jax.jit(estimate_column_information)(KEY, jnp.asarray(x), jnp.asarray(y))
    theirs = mutual_info_regression(x, y, discrete_features=(x % 1 == 0).all(0), random_state=0)
    assert np.mean(abs(ours.value - nats)) < np.mean(abs(theirs - nats)) / 2
    assert np.mean(abs(ours.value - nats) < 2 * ours.standard_error) >= 0.9
