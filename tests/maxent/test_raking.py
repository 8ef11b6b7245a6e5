import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from fejax import Status, maxent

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
        (["x", "y"], [{"x": 1}], r"codes\[0\] holds 'y'"),
    ],
)
def test_errors_name_the_margins_at_fault(codes, margins, message):
    with pytest.raises(ValueError, match=message):
        maxent.rake(codes, margins)


def test_margins_can_be_swept_and_differentiated():
    def first_weight(share):
        margins = [jnp.array([share, 1 - share]), [0.2, 0.8]]
        result = maxent.rake(TWINS, dict(zip("ab", margins, strict=True)))
        return result.weights[0], result.status

    slope, status = jax.jit(jax.vmap(jax.grad(first_weight, has_aux=True)))(jnp.array([0.3, 1.5]))
    assert list(status) == [Status.CONVERGED, Status.INFEASIBLE]
    assert_allclose(slope, [0.2, np.nan], rtol=1e-4)
