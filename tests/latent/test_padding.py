"""Direct calls are padded, and calls inside `jit` are not: so those are the judge."""

import chex
import jax
import numpy as np
import pytest

from fejax.latent import (
    HMM,
    Bernoulli,
    Categorical,
    Columns,
    Gaussian,
    Mixture,
    Poisson,
    Regression,
    StudentT,
    hmm,
    mixture,
)

KEY = jax.random.key(0)
MIXED = Columns({0: Gaussian(), 1: Categorical(3)})
# A few steps keep what each start was, which convergence would forget.
BRIEFLY = {"max_steps": 3, "tol": 0}
pytestmark = pytest.mark.filterwarnings("ignore::fejax.ConvergenceWarning")


def rows(count):
    rng = np.random.default_rng(count)
    return (3 * (np.arange(count) // 10 % 3)[:, None] + rng.normal(size=(count, 2))).astype("f")


def table(kind, count):
    """Data, and the options that go with it."""
    x = rows(count)
    codes, mask = np.digitize(x, [1.5, 4.5]), np.random.default_rng(0).random(x.shape) > 0.1
    return {
        "gaussian": (x, {}),
        "tied": (x, {"family": Gaussian("tied")}),
        "fixed": (x, {"family": Gaussian("fixed")}),
        "student": (x, {"family": StudentT("diagonal")}),
        "poisson": (np.round(10 * abs(x)), {"family": Poisson()}),
        "bernoulli": (np.c_[x > 1, x > 4], {"family": Bernoulli()}),
        "categorical": (np.c_[codes, codes[::-1]], {"family": Categorical(3)}),
        "regression": (x[:, 0], {"family": Regression(), "covariates": x[:, 1]}),
        "masked": (x, {"mask": mask}),
        "gaps": (np.c_[x[:, 0], codes[:, 1]], {"family": MIXED, "mask": mask}),
        "labels": (x, {"labels": np.where(np.arange(count) % 7, -1, codes[:, 0])}),
    }[kind]


def assert_same(direct, jitted):
    chex.assert_trees_all_equal_shapes_and_dtypes(direct, jitted)
    chex.assert_trees_all_close(direct, jitted, rtol=2e-4, atol=2e-4)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(direct))


def test_groups_of_any_size_and_number_of_components_share_their_kernels(compilations):
    before = compilations()
    for k, count in enumerate(range(520, 1001, 68), 1):
        model = mixture.fit(KEY, rows(count), k, **BRIEFLY).params
        assert model.labels(rows(count)).shape == (count,)
        assert model.responsibilities(rows(count)).shape == (count, k)
        assert compilations() - before <= 3


def test_sequences_of_any_length_and_number_share_their_kernels(compilations):
    before = compilations()
    for k, lengths in [(3, [70, 30, 50]), (4, [128, 90, 40, 100])]:
        data = [rows(length) for length in lengths]
        states = hmm.fit(KEY, data, k, **BRIEFLY).params.viterbi(data).states
        assert np.sum(np.asarray(states) >= 0, 1).tolist() == lengths
        assert compilations() - before <= 2


@pytest.mark.parametrize(
    "kind", ["poisson", "bernoulli", "student", "masked", "regression", "labels"]
)
def test_a_small_fit_compiles_only_its_loop(kind, compilations):
    data, options = table(kind, 200)
    before = compilations()
    mixture.fit(KEY, data, 3, **options, **BRIEFLY)
    assert compilations() - before == 1


@pytest.mark.parametrize("family", [Categorical(3), Poisson(), Bernoulli(), StudentT()])
@pytest.mark.parametrize("value", [-np.inf, np.inf, np.nan])
def test_a_value_outside_the_support_is_refused_when_it_comes_from_a_device(family, value):
    data = jax.numpy.array([0, 1, 1, 0, 1, 0.0]).at[2].set(value)
    with pytest.raises(ValueError, match="not valid"):
        mixture.fit(KEY, data, 2, family=family)


def slowly(*cases):
    return [pytest.param(*case, marks=pytest.mark.slow) for case in cases]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "k"),
    [
        ("gaussian", 5),
        *slowly(("tied", 3), ("fixed", 3), ("student", 5), ("poisson", 3), ("bernoulli", 3)),
        *slowly(("regression", 3), ("gaps", 3), ("labels", 3), ("categorical", 3)),
        *slowly(("masked", 3)),
    ],
)
def test_padding_changes_no_mixture_and_serves_other_sizes(kind, k, compilations):
    def answers(count):
        data, options = table(kind, count)
        fit = mixture.fit(KEY, data, k, **options, **BRIEFLY)
        options.pop("family", None)
        return fit, fit.params.responsibilities(data, **options)

    direct = answers(600)
    before = compilations()
    answers(999)
    assert compilations() == before
    assert_same(direct, jax.jit(answers, static_argnums=0)(600))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "temperature"), [("gaussian", 1), ("gaps", 0.5)])
def test_padding_changes_no_chain_and_serves_other_sizes(kind, temperature, compilations):
    def answers(count, length):
        data, options = table(kind, count * length)
        data = data.reshape(count, length, -1)
        options |= {"mask": options["mask"].reshape(data.shape)} if options else {}
        fit = hmm.fit(KEY, data, 3, temperature, **options, **BRIEFLY)
        options.pop("family", None)
        return fit, fit.params.smooth(data, **options)

    direct = answers(3, 70)
    before = compilations()
    answers(4, 99)
    assert compilations() == before
    assert_same(direct, jax.jit(answers, static_argnums=(0, 1))(3, 70))


@pytest.mark.slow
def test_errors_gaps_and_online_steps_serve_other_sizes(compilations):
    start = Mixture([0.3, 0.7], Gaussian().components([[0, 0], [4, 4]]))
    counts = []
    for data in (rows(300), rows(400)):
        mixture.fit(KEY, data, 2, init=start).standard_errors(data)
        start.impute(np.where(data > 6, np.nan, data))
        mixture.step(mixture.init(KEY, data, 2, init=start), data)
        HMM([1], [[1]], Gaussian().components([[0, 0]])).impute(np.where(data > 6, np.nan, data))
        hmm.filter([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], data)
        counts.append(compilations())
    assert counts[0] == counts[1]
