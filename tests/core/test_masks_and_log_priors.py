import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax, logsumexp, softmax

import fejax
from fejax import gibbs, min_free_energy, solve_temperature, thermodynamics
from tests.reference import central_difference

INF, NAN = np.inf, np.nan
LOSS, PRIOR = np.array([0.3, 0.0, 0.5], "f"), np.array([1.0, 2.0, 3.0], "f")
SHOWN = np.array([True, False, True, False, True])


def padded(values, *junk):
    return np.insert(values, [1, 2], junk).astype("f")


@pytest.mark.slow
@pytest.mark.parametrize("given", ["none", "prior", "log_prior"])
def test_a_masked_state_is_absent_whatever_it_holds(reference, given):
    q, prior = np.array([0.2, 0.3, 0.5]), None if given == "none" else PRIOR
    options = {"where": np.stack([SHOWN, 0 * SHOWN]), "penalty": reference.penalty}

    def answers(loss, weights):
        problem = options | ({} if prior is None else {given: weights})
        value = fejax.free_energy(padded(q, 0, 0), loss, 0.7, **problem)
        return gibbs(loss, 0.7, **problem), min_free_energy(loss, 0.7, **problem), value

    @jax.jit
    def with_gradients(*arrays):
        found, pull_back = jax.vjp(answers, *arrays)
        return found, pull_back((jnp.arange(10.0).reshape(2, 5), jnp.ones(2), jnp.eye(2)[0]))

    weights = padded(np.log(PRIOR) if given == "log_prior" else PRIOR, NAN, -1)
    (found, minimum, value), gradients = with_gradients(padded(LOSS, NAN, -INF), weights)
    assert_allclose(found[0, SHOWN], reference.gibbs(LOSS, 0.7, prior), atol=1e-6)
    assert_allclose(minimum, [reference.minimum(LOSS, 0.7, prior), INF], atol=1e-6)
    assert_allclose(value[0], q @ LOSS + 0.7 * reference.total(q, prior), atol=1e-6)
    assert np.count_nonzero(found[1]) == np.count_nonzero(found[0, ~SHOWN]) == 0
    for gradient in gradients:
        assert np.isfinite(gradient).all()
        assert_array_equal(gradient[~SHOWN], 0)


@pytest.mark.slow
def test_masked_summaries_and_temperatures_are_those_of_the_states_shown():
    loss, prior = padded(LOSS, NAN, -1e9), padded(PRIOR, -1, NAN)
    for ask in (
        lambda *a, **k: thermodynamics(a[0], [0, 0.5, INF], a[1], **k),
        lambda *a, **k: solve_temperature(a[0], kl=0.1, **k).temperature,
        lambda *a, **k: fejax.worst_case(a[0], 0.1, a[1], **k).value,
    ):
        chex.assert_trees_all_close(ask(loss, prior, where=SHOWN), ask(LOSS, PRIOR), atol=1e-5)


def test_a_mask_broadcasts_and_float64_keeps_its_differences_beside_padding():
    loss = 1e9 * SHOWN + padded(LOSS, 0, 0).astype(float)
    assert_allclose(gibbs(loss, where=SHOWN)[SHOWN], softmax(-LOSS), rtol=1e-6)
    q = gibbs(jnp.zeros((2, 3, 3)), where=jnp.tri(3))
    assert_allclose(q[1], np.tri(3) / [[1], [2], [3]], rtol=1e-6)
    assert np.isnan(gibbs(jnp.zeros(2), where=jnp.array([0, -INF]))).all()


@pytest.mark.slow
def test_a_log_prior_is_the_prior_at_every_temperature(reference):
    temperatures, options = np.array([0, 1e-3, 1, 1e6, INF]), {"penalty": reference.penalty}
    log_prior = np.append(np.log(PRIOR, dtype=float) - 1000, [-INF, -1e9])
    loss, prior = np.append(LOSS, [2, 3]), np.append(PRIOR, [0, 0])
    for fn in (gibbs, min_free_energy):
        found = fn(loss, temperatures, log_prior=log_prior, **options)
        assert_allclose(found, fn(loss, temperatures, prior, **options), atol=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("penalty", [fejax.KL(), fejax.Tsallis(1.0)])
def test_a_prior_too_small_for_a_float_can_still_win(penalty):
    loss, log_prior = np.array([0.0, -15.0, -15.1]), np.array([-300.0, -420.0, -423.0])
    problem = {"log_prior": log_prior, "penalty": penalty}

    def exact(x):
        return -x[3] * logsumexp(log_softmax(x[4:]) - x[:3] / x[3])

    def ours(x):
        return min_free_energy(x[:3], x[3], log_prior=x[4:], penalty=penalty)

    q = softmax(log_prior - loss / 0.1)
    assert_allclose(gibbs(loss, 0.1, **problem), q, atol=1e-5)
    assert_allclose(gibbs([1, 0, 0], 0.0, **problem), softmax([-INF, 3, 0]), atol=1e-5)
    point = np.r_[loss, 0.1, log_prior]
    assert_allclose(ours(point), exact(point), rtol=1e-5)
    assert_allclose(fejax.free_energy(q, loss, 0.1, **problem), exact(point), rtol=1e-5)
    assert_allclose(jax.grad(ours)(point), central_difference(exact, point), rtol=1e-4, atol=1e-5)


def test_tsallis_feels_a_prior_too_small_for_a_float():
    alpha, log_prior, q = 1.01, np.array([0.0, -200.0]), np.array([0.4, 0.6])
    loss = (np.exp((alpha - 1) * log_prior) - q ** (alpha - 1)) / (alpha - 1)
    assert_allclose(gibbs(loss, log_prior=log_prior, penalty=fejax.Tsallis(alpha)), q, atol=1e-4)


def test_tilting_log_probabilities_by_a_reward_has_float64s_summaries():
    rng = np.random.default_rng(0)
    loss, log_prior = rng.normal(size=500), log_softmax(60 * rng.normal(size=500))
    temperatures = np.array([0.002, 0.04, 1.0, 1e4])
    log_q = log_softmax(log_prior - loss / temperatures[:, None], 1)
    q, found = np.exp(log_q), thermodynamics(loss, temperatures, log_prior=log_prior)
    kl = np.sum(q * (log_q - log_prior), 1)
    assert_allclose(fejax.log_gibbs(loss, temperatures, log_prior=log_prior), log_q, 1e-5, 1e-4)
    assert_allclose(found.energy, q @ loss, atol=1e-5)
    assert_allclose(found.entropy, -kl, rtol=1e-5, atol=1e-6)
    assert_allclose(found.free_energy, q @ loss + temperatures * kl, atol=1e-5)
    variance = q @ loss**2 - (q @ loss) ** 2
    assert_allclose(found.heat_capacity, variance / temperatures**2, rtol=1e-3, atol=1e-6)
    solved = float(solve_temperature(loss, log_prior=log_prior, kl=50).temperature)
    log_q = log_softmax(log_prior - loss / solved)
    assert_allclose(np.exp(log_q) @ (log_q - log_prior), 50, rtol=1e-3)


@pytest.mark.slow
def test_one_temperature_spends_a_batchs_mean_budget():
    loss = np.random.default_rng(0).normal(size=(5, 7)) * np.arange(1, 6)[:, None]
    where = np.arange(5)[:, None] < 4

    def solve(loss, **target):
        return solve_temperature(loss, where=where, shared=True, **target).temperature

    def mean_kl(loss, temperature):
        log_q = log_softmax(-loss[:4] / temperature, 1)
        return np.sum(np.exp(log_q) * (log_q + np.log(7))) / 4

    assert_allclose([mean_kl(loss, t) for t in solve(loss, kl=[0.1, 0.8])], [0.1, 0.8], rtol=1e-4)
    temperature = solve(loss, kl=0.1)
    assert_allclose(jax.grad(lambda s: solve(s * loss, kl=0.1))(1.0), temperature, rtol=1e-4)
    energy = np.sum(softmax(-loss[:4] / 2, 1) * loss[:4]) / 4
    assert_allclose(solve(loss + 1e9, energy=energy + 1e9), 2, rtol=1e-4)


def test_a_sample_size_that_tied_best_states_exceed_gives_zero_temperature():
    loss = -jnp.array([1.0, 1, 1, 1, 1, 0, 0, 0])
    result = jax.jit(lambda loss: solve_temperature(loss, ess=4))(loss)
    assert (result.temperature, result.converged) == (0, True)


def test_labelled_states_and_problems_are_matched_as_pandas_aligns_them():
    q, p = pd.Series([0.1, 0.9]).sort_values(ascending=False), pd.Series([0.9, 0.1])
    assert_allclose(fejax.kl_divergence(q, p), 0.8 * np.log(9), rtol=1e-6)
    loss = pd.DataFrame([LOSS, 2 * LOSS], ["x", "y"], ["a", "b", "c"])
    prior, temperature = (loss + 1).iloc[::-1, ::-1], pd.Series({"y": 2.0, "x": 1.0})
    expected = softmax(np.log(loss + 1) - LOSS, 1)
    assert_allclose(gibbs(loss, temperature, prior), expected, rtol=1e-6)
    assert_allclose(gibbs(loss.T, temperature, prior.T, axis=0).T, expected, rtol=1e-6)
    frames = [pl.DataFrame(frame.to_dict("list")) for frame in (loss, prior[::-1])]
    assert_allclose(gibbs(frames[0], [1, 2], frames[1]), expected, rtol=1e-6)
    with pytest.raises(ValueError, match="row labels"):
        gibbs(loss, 1.0, prior.rename({"x": "z"}))
