import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

from fejax import ChiSquare, Status, maxent
from fejax._base import progress
from fejax.maxent import newton
from tests.reference import central_difference

RNG = np.random.default_rng(0)
CODES = np.c_[RNG.integers(3, size=100_000), RNG.random(100_000) < 0.9]
MARGINS = [np.array([200.0, 300, 500]), np.array([400.0, 600])]
DESIGN = RNG.integers(1, 4, 100_000)


def proportional_fitting(weights):
    weights = np.array(weights, float)
    for _ in range(30):
        for codes, margin in zip(CODES.T, MARGINS, strict=True):
            weights *= (margin / np.bincount(codes, weights))[codes]
    return weights


@pytest.mark.slow
def test_it_equals_iterative_proportional_fitting_from_the_design_weights():
    assert_allclose(
        maxent.rake(CODES, MARGINS, DESIGN, tol=1e-6).weights, proportional_fitting(DESIGN), 1e-5
    )


def test_labels_are_matched_by_name_not_position():
    frame = pd.DataFrame({"urban": CODES[:, 1] == 1, "unused": 0})
    frame["region"] = pd.Categorical.from_codes(CODES[:, 0], ["n", "s", "w"])
    margins = {
        "region": pd.Series({"w": 500, "n": 200, "s": 300}),
        "urban": {True: 600, False: 400},
    }
    assert_allclose(
        maxent.rake(frame, margins, DESIGN, tol=1e-6).weights, proportional_fitting(DESIGN), 1e-5
    )


def test_a_margin_of_zero_removes_its_category():
    assert_allclose(maxent.rake([0, 1, 1, 2], [[0, 6, 4]]).weights, [0, 3, 3, 4], atol=1e-5)


TWINS = {"a": [0, 0, 1, 1], "b": [0, 1, 0, 1], "c": [0, 0, 1, 1]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("codes", "margins", "message"),
    [
        (
            TWINS,
            [[5, 5], [2, 8], [3, 7]],
            r"infeasible to match margins\['a'\] and margins\['c'\]:",
        ),
        (TWINS, [[5, 5], [2, 8], [6, 6]], "totals .* infeasible"),
        (TWINS, [[5, 5], [2, 8]], "margins is for 2 variables"),
        (TWINS, {"d": [1, 1]}, r"margins is for \['d'\]"),
        ([1, 2], [[1, 1]], r"codes\[0\]\[1\] = 2.0 is not a code from 0 to 1"),
        (TWINS, [[0.5, 0.5], [0.2, 0.8], [0.5, 0.53]], "totals .* infeasible"),
        (TWINS, [[500, 500], [200, 800], [500, 510]], "totals .* infeasible"),
        (
            ["x", "y"],
            [{"x": 5, "z": 1, "y": 4, "w": 0}],
            r"margins\[0\]: no respondent .* in 'z'\.",
        ),
        ([0, 3], [[5, 1, 1, 4]], "is in 1 and 2"),
        (["x", "y"], [pd.Series([1, 1, 1], ["x", "y", "x"])], "each category once"),
        (["x", "y"], [{"x": 1}], r"codes\[0\] holds 'y'"),
    ],
)
def test_errors_name_the_margins_at_fault(codes, margins, message):
    with pytest.raises(ValueError, match=message):
        maxent.rake(codes, margins)


@pytest.mark.slow
def test_margins_can_be_swept_and_differentiated():
    def first_weight(share):
        margins = [jnp.array([share, 1 - share]), [0.2, 0.8]]
        result = maxent.rake(TWINS, dict(zip("ab", margins, strict=True)))
        return result.weights[0], result.status

    slope, status = jax.jit(jax.vmap(jax.grad(first_weight, has_aux=True)))(jnp.array([0.3, 1.5]))
    assert list(status) == [Status.CONVERGED, Status.INFEASIBLE]
    assert_allclose(slope, [0.2, np.nan], rtol=1e-4)


def sums(result, codes):
    return [
        np.bincount(column, np.asarray(result.weights, float)) for column in np.transpose(codes)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("size", [10**5, 10**7])
@pytest.mark.parametrize("called", [lambda fn: fn, jax.jit], ids=["directly", "jitted"])
def test_many_equal_weights_are_summed_without_losing_digits(size, called):
    result = called(lambda codes: maxent.rake(codes, [[0.2, 0.8]]))(np.arange(size) >= size // 10)
    assert result.num_steps <= 6
    assert_allclose(result.weights[np.array([0, -1])] * size, [2, 8 / 9], rtol=2e-6)


@pytest.mark.slow
def test_a_gradient_over_many_rows_keeps_its_digits():
    def mean(share, codes):
        return jnp.sum(maxent.rake(codes, [jnp.array([1 - share, share])]).probs * (1 + codes))

    codes = 1 * (np.arange(10**6) >= 10**5)
    slope = jax.jit(jax.grad(mean))
    assert_allclose([slope(share, codes) for share in (0.3, 0.7, 0.8)], 1, rtol=2e-4)


@pytest.mark.parametrize("called", [lambda fn: fn, jax.jit], ids=["directly", "jitted"])
def test_a_sparse_matrix_keeps_its_digits_too(called):
    size = 500_000
    entries = np.ones(size), (np.arange(size), 1 * (np.arange(size) >= size // 10))
    result = called(lambda goal: maxent.fit(scipy.sparse.coo_array(entries), goal))(np.r_[0.2, 0.8])
    assert result.num_steps <= 6
    assert_allclose(result.probs[np.array([0, -1])] * size, [2, 8 / 9], rtol=2e-6)


@pytest.mark.slow
def test_variables_that_fill_several_tables_give_the_weights_that_made_their_margins():
    rng = np.random.default_rng(1)
    sizes = 5, 600, 7, 30, 4
    codes = np.stack([rng.integers(size, size=20_000) for size in sizes], 1)
    weights = np.exp(sum(rng.normal(0, 0.3, n)[c] for n, c in zip(sizes, codes.T, strict=True)))
    result = maxent.rake(codes, [np.bincount(column, weights) for column in codes.T])
    assert_allclose(result.weights, weights, rtol=5e-5)


def test_ten_million_respondents_need_little_scratch():
    codes = jax.ShapeDtypeStruct((10**7, 8), "i")
    program = jax.jit(lambda codes: maxent.rake(codes, [np.ones(4)] * 8).probs).lower(codes)
    assert program.compile().memory_analysis().temp_size_in_bytes < 1e9


@pytest.mark.parametrize("convert", [np.array, jnp.array])
@pytest.mark.parametrize(
    ("margins", "total", "rounding"),
    [
        ([[0.3333] * 3, [0.48, 0.52]], 1, 5e-5),
        ([[33, 33, 33], [48, 52]], 100, 0.5),
        ([[9001, 500, 501], [4800, 5201]], 10_001.5, 0.5),
        ([[8e5, 101e3, 1e5], [480_123, 520_111]], 1_000_234, 500),
    ],
)
def test_rounded_margins_are_matched_to_their_rounding(margins, total, rounding, convert):
    result = maxent.rake(CODES[:500], [convert(margin) for margin in margins])
    assert_allclose(result.total, total, rtol=2e-6)
    assert_allclose(np.hstack(sums(result, CODES[:500])), np.hstack(margins), 0, rounding)


@pytest.mark.slow
def test_rounded_margins_of_nested_variables_are_matched_to_their_rounding():
    codes = np.c_[CODES[:500, 0], CODES[:500, 0] == 2]
    margins = [[0.333, 0.333, 0.333], [0.667, 0.333]]
    assert_allclose(
        np.hstack(sums(maxent.rake(codes, margins), codes)), np.hstack(margins), 0, 5e-4
    )
    with pytest.raises(ValueError, match="infeasible to match"):
        maxent.rake(codes, [margins[0], [0.669, 0.331]])


GROUPS, BASE = [0, 0, 0, 1, 1], np.array([1.0, 2, 3, 1, 3])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"weight_bounds": (None, 26)}, [34 / 3, 68 / 3, 26, 14, 26]),
        ({"weight_bounds": (12, None)}, [12, 19.2, 28.8, 12, 28]),
        ({"weight_bounds": (12, None), "bounds": (0, 0.28)}, [12, 20, 28, 12, 28]),
        (
            {"weight_bounds": (None, 26), "ratio_bounds": (0, [1.1, 2, 2, 2, 2])},
            [11, 23, 26, 14, 26],
        ),
    ],
)
def test_weights_are_trimmed_and_the_rest_make_up_the_margin(options, expected):
    assert_allclose(maxent.rake(GROUPS, [[60, 40]], BASE, **options).weights, expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"penalty": ChiSquare()}])
def test_a_ratio_bound_fixes_the_weight_of_a_cell(options):
    margins, design = {"a": [70, 30], "b": [70, 30]}, {"log_prior": np.full(4, -500.0)}
    result = maxent.rake(TWINS, margins, ratio_bounds=(0.1, 1.7), **design, **options)
    assert_allclose(result.weights, [42.5, 27.5, 27.5, 2.5], atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": (0, 3000)}, "no probability exceeds 1"),
        ({"bounds": (0, jnp.array(3000.0))}, "probability exceeds 1"),
        ({"weight_bounds": (0, 19)}, "must allow the mean weight"),
        ({"weight_bounds": (0, 25), "ratio_bounds": (0.9, 5)}, "that all bounds allow"),
        ({"ratio_bounds": (2, 1)}, "ratio_bounds.lower = 2.0 is above"),
        ({"ratio_bounds": (0, jnp.array(np.nan))}, "NaN"),
        ({"ratio_bounds": (0.9, 1.1)}, r"margins\[0\] within the bounds"),
    ],
)
def test_bounds_that_cannot_hold_are_errors(options, message):
    with pytest.raises(ValueError, match=message):
        maxent.rake(GROUPS, [[70, 30]], BASE, **options)


@pytest.mark.slow
def test_trimmed_weights_have_two_derivatives_in_bounds_margins_and_design(float64):
    def weights(x):
        options = {"weight_bounds": (0, x[0]), "ratio_bounds": (x[1] * np.eye(5)[4], None)}
        margins, design = [jnp.array([x[2], 40])], jnp.array([x[3], 2, 3, 1, 3])
        return maxent.rake(GROUPS, margins, design, **options).weights

    def exact(x):
        least = x[1] * (x[2] + 40) / (x[3] + 9) * 3
        return np.r_[(x[2] - x[0]) * np.array([x[3], 2]) / (x[3] + 2), x[0], 40 - least, least]

    point = np.array([33, 0.95, 70, 1.1])
    slopes = jax.jit(jax.jacrev(weights))
    assert_allclose(slopes(point), central_difference(exact, point), atol=1e-6)
    assert_allclose(
        jax.jit(jax.jacfwd(slopes))(point), central_difference(slopes, point), atol=1e-5
    )


@pytest.mark.slow
def test_shuffled_series_are_matched_to_the_rows():
    def shuffled(values, seed):
        return pd.Series(values).sample(frac=1, random_state=seed)

    codes = {"a": pd.Series(GROUPS), "b": shuffled(GROUPS, 3)}
    options = {"weight_bounds": (0, 26), "ratio_bounds": (0, shuffled([1.1, 2, 2, 2, 2], 1))}
    result = maxent.rake(codes, [[60, 40]] * 2, shuffled(BASE, 0), **options)
    assert_allclose(result.weights, [11, 23, 26, 14, 26], rtol=1e-5)


def test_polars_frames_are_matched_by_name():
    pl = pytest.importorskip("polars")
    survey = pl.DataFrame({"urban": [1, 0, 1, 1], "sex": ["f", "m", "m", "m"]})
    margins = {"sex": pl.DataFrame({"sex": ["m", "f"], "count": [50, 50]}), "urban": [20, 80]}
    assert_allclose(maxent.rake(survey, margins).weights, [50, 20, 15, 15], rtol=1e-5)


def test_a_large_fit_returns_to_python_between_steps(monkeypatch):
    blocks = []

    def one_step_at_a_time(total, work, name):
        for start in range(total):
            blocks.append(start)
            yield range(start, start + 1)

    monkeypatch.setattr("fejax.maxent.in_numpy.suits", lambda problem: False)
    monkeypatch.setattr(progress, "paced", one_step_at_a_time)
    monkeypatch.setattr(newton, "_MOST_WORK", 0)
    result = maxent.rake(CODES, MARGINS, DESIGN, tol=1e-6)
    assert len(blocks) == result.num_steps > 1
    assert_allclose(result.weights, proportional_fitting(DESIGN), 1e-5)
