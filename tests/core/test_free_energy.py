import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax, logsumexp

import fejax
from fejax import fenchel_young_gap, free_energy, gibbs, log_gibbs, min_free_energy
from tests.reference import REFERENCES, tsallis

INF = np.inf
losses = arrays(np.float32, 5, elements=st.integers(-640, 640).map(lambda i: i / 64))
weights = arrays(np.float32, 5, elements=st.floats(2**-7, 1, width=32))
temperatures = st.floats(-3, 3).map(lambda exponent: 10**exponent)


def vector(*values):
    return np.array(values, np.float32)


@pytest.mark.slow
@given(loss=losses, temperature=temperatures, prior=st.none() | weights)
def test_minimiser_and_minimum_match_float64(reference, loss, temperature, prior):
    problem, options = (loss, temperature, prior), {"penalty": reference.penalty}
    assert_allclose(gibbs(*problem, **options), reference.gibbs(*problem), atol=2e-5)
    assert_allclose(
        min_free_energy(*problem, **options), reference.minimum(*problem), rtol=1e-5, atol=1e-5
    )


@pytest.mark.slow
@given(q=weights, loss=losses, temperature=temperatures, prior=st.none() | weights)
def test_gap_is_the_excess_free_energy_and_zero_at_the_minimiser(
    reference, q, loss, temperature, prior
):
    q, problem, options = q / q.sum(), (loss, temperature, prior), {"penalty": reference.penalty}
    exact = q.astype(float) / q.sum(dtype=float)
    value = exact @ loss + temperature * reference.total(exact, prior)
    tolerance = {"rtol": 1e-5, "atol": 1e-5 + 1e-6 * temperature}
    assert_allclose(free_energy(q, *problem, **options), value, **tolerance)
    gap = fenchel_young_gap(q, *problem, **options)
    assert_allclose(gap, value - reference.minimum(*problem), **tolerance)
    at_minimiser = fenchel_young_gap(gibbs(*problem, **options), *problem, **options)
    assert 0 <= at_minimiser <= tolerance["atol"]


def test_zero_temperature_shares_mass_among_the_best_states(reference):
    loss, prior = vector(3, 1, 1, INF, 1.001), vector(1, 1, 3, 1, 1)
    options = {"penalty": reference.penalty}
    assert_allclose(gibbs(loss, 0.0, **options), [0, 0.5, 0.5, 0, 0], atol=1e-6)
    tied = reference.gibbs([INF, 1, 1, INF, INF], 1.0, prior)
    assert_allclose(gibbs(loss, 0.0, prior, **options), tied, atol=1e-6)
    assert min_free_energy(loss, 0.0, prior, **options) == 1


@pytest.mark.parametrize("temperature", [1e6, 1e8, 1e20, 1e38, INF])
def test_high_temperature_gives_the_prior_and_its_mean_loss(reference, temperature):
    loss, prior = vector(0, 1, 2, 3, 4), vector(1, 2, 3, 4, 5) / 15
    problem, options = (loss, temperature, prior), {"penalty": reference.penalty}
    assert_allclose(gibbs(*problem, **options), prior, atol=3e-5)
    assert_allclose(min_free_energy(*problem, **options), 8 / 3, rtol=2e-5)


def test_infinite_temperature_makes_any_other_distribution_infinitely_costly(reference):
    loss, prior, options = (
        vector(0, 1, 2, 3, 4),
        vector(1, 2, 3, 4, 5),
        {"penalty": reference.penalty},
    )
    assert_allclose(free_energy(prior / 15, loss, INF, prior, **options), 8 / 3, rtol=1e-6)
    assert fenchel_young_gap(prior / 15, loss, INF, prior, **options) == 0
    assert fenchel_young_gap(prior[::-1] / 15, loss, INF, prior, **options) == INF
    assert min_free_energy(vector(0, 1, 2, 3, INF), INF, prior, **options) == INF


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_units_do_not_matter(reference, scale):
    loss, prior = vector(0.5, 1, 0, 3, INF), vector(1, 2, 3, 4, 5)
    problem, options = (loss * scale, 2 * scale, prior), {"penalty": reference.penalty}
    assert_allclose(gibbs(*problem, **options), reference.gibbs(loss, 2, prior), atol=1e-6)
    assert_allclose(
        min_free_energy(*problem, **options) / scale, reference.minimum(loss, 2, prior), rtol=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [1e-3, 1.0, 1e4])
def test_many_states_keep_their_relative_accuracy(reference, temperature):
    rng = np.random.default_rng(0)
    loss, prior = rng.normal(size=40_001).astype("f"), rng.gamma(2, size=40_001).astype("f")
    problem, options = (loss, temperature, prior), {"penalty": reference.penalty}
    assert np.abs(gibbs(*problem, **options) - reference.gibbs(*problem)).sum() < 2e-5
    assert_allclose(min_free_energy(*problem, **options), reference.minimum(*problem), atol=5e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kl", "euclidean"])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_any_axis_and_broadcast_temperatures_solve_each_problem(name, axis):
    reference, rng = REFERENCES[name], np.random.default_rng(0)
    rows, prior, temperature = (
        rng.normal(size=(2, 3, 4)),
        rng.random(4),
        0.1 + rng.random((5, 1, 3)),
    )
    problem = np.moveaxis(rows, -1, axis), temperature, prior
    options = {"penalty": reference.penalty, "axis": axis}
    q, minimum = gibbs(*problem, **options), min_free_energy(*problem, **options)
    assert_allclose(free_energy(q, *problem, **options), minimum, atol=1e-5)
    q = np.moveaxis(q, axis % 3 - 3, -1)
    for t, i, j in np.ndindex(5, 2, 3):
        single = rows[i, j], temperature[t, 0, j], prior
        assert_allclose(q[t, i, j], reference.gibbs(*single), atol=1e-5)
        assert_allclose(minimum[t, i, j], reference.minimum(*single), atol=1e-5)


@pytest.mark.parametrize("alpha", [0.99, 0.9999, 1.0001, 1.01, 1.25, 2.0, 6.0])
def test_tsallis_is_accurate_at_every_order(alpha):
    reference, problem = tsallis(alpha), (vector(0, 0.1, 0.2, 3, 8), 2.0, vector(1, 2, 3, 4, 5))
    assert_allclose(
        gibbs(*problem, penalty=reference.penalty), reference.gibbs(*problem), atol=1e-6
    )
    assert_allclose(
        min_free_energy(*problem, penalty=reference.penalty), reference.minimum(*problem), rtol=1e-5
    )


@pytest.mark.parametrize(("alpha", "name"), [(1.0, "kl"), (2.0, "euclidean")])
def test_tsallis_includes_kl_and_euclidean_with_a_zero_prior(alpha, name):
    problem, penalty = (
        (vector(0, 0.1, -0.2, 3, 8), 2.0, vector(1, 2, 0, 4, 5)),
        fejax.Tsallis(alpha),
    )
    assert_allclose(gibbs(*problem, penalty=penalty), REFERENCES[name].gibbs(*problem), atol=1e-6)
    assert_allclose(
        min_free_energy(*problem, penalty=penalty), REFERENCES[name].minimum(*problem), rtol=1e-5
    )


def test_a_tiny_temperature_is_safe_under_jit():
    assert_array_equal(jax.jit(gibbs)(vector(7.7, 8, 9), 3e-10), [1, 0, 0])


def test_a_loss_computed_in_the_same_kernel_keeps_its_exact_minimum():
    x = np.random.default_rng(0).normal(size=(200, 7)).astype("f")
    q = jax.jit(lambda x, scale: gibbs(x * scale, 0.0))(x, 3.3)
    assert_array_equal(q, np.eye(7)[x.argmin(-1)])


def test_the_minimum_keeps_its_digits_when_it_is_hot():
    assert_allclose(min_free_energy([0, 1, 2], [1e6, 1e8], [1, 1, 1]), [0.9999997, 1], atol=1.5e-7)


@pytest.mark.parametrize("temperature", [1e-3, 1.0, 1e3, 1e7])
@pytest.mark.parametrize("prior", [[1e-30, 1, 1, 0], [1, 1, 1e-7, 1], [1e-9, 1e-9, 1, 0]])
def test_the_minimum_is_accurate_with_lopsided_priors_and_removed_states(temperature, prior):
    loss, prior = vector(0, 1, INF, 2), np.array(prior)
    exact = -temperature * logsumexp(-loss.astype(float) / temperature, b=prior / prior.sum())
    assert_allclose(min_free_energy(loss, temperature, prior), exact, rtol=2e-6, atol=1e-7)


def test_sparsemax_ignores_a_large_offset():
    loss = -(vector(0, 0.25, 0.5, 0.25, 0.5, 0.5, 0.25) + np.float32(1e6))
    expected = np.array([0, 1, 7, 1, 7, 7, 1]) / 24
    assert_allclose(gibbs(loss, penalty=fejax.Euclidean()), expected, atol=1e-7)


def test_a_state_without_prior_does_not_count_however_good_its_loss():
    loss, prior = np.array([-1e10, 0.0, 1.0]), [0, 1, 1]
    assert_allclose(gibbs(loss, 1.0, prior), [0, 0.7310586, 0.2689414], rtol=1e-6)
    assert free_energy([1, 0, 0], loss, 1.0, prior) == INF


def test_log_gibbs_is_exact_where_gibbs_underflows():
    loss, prior = vector(0, 500, INF, 1, -9), vector(1, 2, 1, 1e-30, 0)
    with np.errstate(divide="ignore"):
        expected = log_softmax(np.log(prior.astype(float)) - loss / 2)
    assert_allclose(log_gibbs(loss, 2.0, prior), expected, rtol=1e-6)
    assert_array_equal(log_gibbs([1, 1.5], 0.0), [0, -INF])
    assert_array_equal(log_gibbs([0, 5], penalty=fejax.Euclidean()), [0, -INF])


def test_the_gap_with_labels_is_cross_entropy():
    logits = np.random.default_rng(0).normal(size=(4, 3))
    labels = np.eye(3)[[0, 2, 1, 1]]
    expected = -(labels * log_softmax(logits, -1)).sum(-1)
    assert_allclose(fenchel_young_gap(labels, -logits), expected, rtol=1e-5)


def test_a_sweep_compiles_once(compilations):
    def sweep(temperature, alpha):
        return min_free_energy(vector(*range(11)), temperature, penalty=fejax.Tsallis(alpha))

    sweep(1.0, 1.5)
    after_first = compilations()
    sweep(2, 1.2)
    assert compilations() == after_first > 0


def test_a_sweep_over_many_states_needs_little_scratch():
    shapes = jax.ShapeDtypeStruct((10**6,), "f"), jax.ShapeDtypeStruct((256,), "f")
    for fn in (min_free_energy, fejax.thermodynamics):
        compiled = jax.jit(jax.vmap(fn, (None, 0))).lower(*shapes).compile()
        limit = 50e6 if jax.default_backend() == "cpu" else 4 * 256e6 * 1.1
        assert compiled.memory_analysis().temp_size_in_bytes < limit


def test_float64_is_kept_and_float32_is_not_widened(float64):
    q = gibbs([0.0, 0.3, 0.7], 1.0, penalty=fejax.Tsallis(1.5))
    assert_allclose(q, tsallis(1.5).gibbs([0.0, 0.3, 0.7]), rtol=1e-12)
    assert gibbs(jnp.zeros(3, "float32"), np.float64(2)).dtype == "float32"
