"""A direct fit with KL and exact targets runs in NumPy. The kernel, inside `jit`, is the judge."""

import chex
import jax
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose

from fejax import Status, maxent
from fejax.maxent import matching

RNG = np.random.default_rng(0)
FEATURES = np.float32(RNG.normal(size=(300, 4)) * (RNG.random((300, 4)) < 0.5) * [1, 1e-9, 1e9, 3])
TARGETS = np.float32([0.2, 1e-10, -2e8, 0])
PRIOR = np.float32(RNG.random(300) * (RNG.random(300) < 0.9))


def fields(fit):
    return fit.probs, fit.multipliers, fit.log_partition, fit.divergence, fit.ess, fit.reference[2]


@pytest.mark.parametrize(
    "options", [{}, {"prior": PRIOR}, {"log_prior": np.where(PRIOR > 0, -300 * PRIOR**9, -np.inf)}]
)
def test_it_compiles_nothing_and_agrees_with_the_kernel(options, compilations):
    before = compilations()
    fits = [maxent.fit(x, TARGETS, **options) for x in (FEATURES, scipy.sparse.csc_array(FEATURES))]
    assert compilations() == before
    expected = jax.jit(maxent.fit)(FEATURES, TARGETS, **options)
    for fit in fits:
        chex.assert_trees_all_equal_shapes_and_dtypes(fields(fit), fields(expected))
        chex.assert_trees_all_close(fields(fit), fields(expected), rtol=5e-5, atol=1e-30)


def test_a_tiny_divergence_keeps_its_digits():
    shift = 2.0**-10
    fit = maxent.fit([-1, 1], shift, [1, 1])
    assert_allclose(fit.divergence, shift**2 / 2, rtol=1e-3)


def test_the_padding_of_a_jax_matrix_is_no_entry():
    padded = BCOO.fromdense(FEATURES, nse=FEATURES.size)
    assert_allclose(maxent.fit(padded, TARGETS).probs, maxent.fit(FEATURES, TARGETS).probs, 2e-5)


def test_raking_compiles_nothing(compilations):
    before = compilations()
    result = maxent.rake(np.array([[0, 0], [0, 1], [1, 0], [1, 1]]), [[0.2, 0.8], [0.6, 0.4]])
    assert compilations() == before
    assert_allclose(result.probs, np.outer([0.2, 0.8], [0.6, 0.4]).ravel(), rtol=1e-5)


@pytest.mark.parametrize("prior", [[1, -1, 1], [0, 0, 0], [1, np.nan, 1], [1, np.inf, 1]])
def test_a_bad_prior_from_a_device_is_refused(prior):
    with pytest.raises(ValueError, match="prior"):
        maxent.fit([1, 2, 3], 2.0, jax.numpy.array(prior, float))


def test_targets_out_of_reach_go_to_the_full_solver_within_a_few_steps():
    problem = maxent.pose(scipy.sparse.csr_array(np.eye(4, 5)), np.full(5, 0.2))
    found = matching._solve_in_numpy(problem, 200)
    assert found.status == Status.STALLED
    assert found.num_steps <= 3


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_a_column_that_is_a_sum_of_others_up_to_rounding_changes_nothing(form):
    x = np.random.default_rng(8).normal(size=(5000, 2))
    expected = jax.jit(maxent.fit)(x, np.r_[0.1, 0.2])
    fit = maxent.fit(form(np.c_[x, x.sum(1)]), [0.1, 0.2, 0.3])
    assert_allclose(fit.probs, expected.probs, rtol=2e-5)
    assert abs(fit.multipliers).max() < 1
