"""Direct calls on small data are padded."""

import jax
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import fejax
from fejax import maxent

RNG = np.random.default_rng(0)
FEATURES, TARGETS = RNG.normal(size=(1000, 3)).astype("f"), np.float32([0.5, -0.3, 0.8])
PRIOR = np.float32(RNG.random(70) * (np.arange(70) > 0))


def test_only_the_first_of_eight_groups_compiles(compilations):
    def analyse(count):
        rows, codes = FEATURES[:count], (FEATURES[:count] > 0).astype(int)
        fit = maxent.fit(rows, TARGETS)
        assert fit.probs.shape == fit.weight(rows, 1 / count).shape == (count,)
        assert_allclose(np.asarray(fit.probs) @ rows, TARGETS, atol=1e-5)
        fit.estimate(rows[:, 0] ** 2)
        raked = np.asarray(maxent.rake(codes, [[0.3, 0.7]] * 3).probs)
        assert_allclose(raked @ codes, 0.7, atol=1e-5)
        return compilations()

    assert len({analyse(count) for count in [520, 600, 671, 700, 800, 901, 999, 1000]}) == 1


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"penalty": fejax.Euclidean()},
        slow({}),
        slow({"prior": PRIOR, "penalty": fejax.Euclidean(), "bounds": (1e-3, 0.06)}),
        slow({"penalty": fejax.Tsallis(1.5), "slack": 0.2}),
        slow({"penalty": fejax.ChiSquare()}),
        slow({"log_prior": 9 * PRIOR}),
        slow({"bounds": (1e-3, np.full(70, 0.06))}),
    ],
)
def test_padding_changes_no_result(options):
    def answers(rows):
        fit = maxent.fit(rows, TARGETS, **options)
        mean = fit.estimate(FEATURES[-70:, 0], sample=FEATURES[:9])
        fields = fit.probs, fit.multipliers, fit.log_partition, fit.divergence, fit.ess
        return fields, fit.score(FEATURES[-5:]), mean

    padded, whole = answers(FEATURES[:70]), jax.jit(answers)(FEATURES[:70])
    for ours, theirs in zip(*map(jax.tree.leaves, (padded, whole)), strict=True):
        assert_allclose(ours, theirs, rtol=2e-4, atol=2e-6)


@pytest.mark.slow
def test_sparse_matrices_of_like_sizes_compile_once(compilations):
    def fitted(count):
        rows = FEATURES[:count] * (FEATURES[:count] > 0)
        probs = maxent.fit(scipy.sparse.csr_array(rows), np.full(3, 0.5)).probs
        assert_allclose(np.asarray(probs) @ rows, 0.5, atol=1e-5)
        return compilations()

    assert fitted(800) == fitted(950)


@pytest.mark.slow
def test_a_conflict_among_many_targets_names_the_most_suspect_first():
    targets = np.where(np.arange(100) == 70, 0.5, 0.01)
    with pytest.raises(ValueError, match=r"match features\[:, 70\], .* and 88 more"):
        maxent.fit(np.eye(100), targets)
