import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from fejax.latent import HMM, Gaussian, hmm

STICKY = np.array([[0.9, 0.1], [0.1, 0.9]])


def random_chain(seed, time, k=3, has_zeros=False, scale=3.0):
    rng = np.random.default_rng(seed)
    transitions = rng.dirichlet(np.ones(k), k) + 5 * np.eye(k)
    transitions = np.triu(transitions) if has_zeros else transitions
    initial, values = rng.dirichlet(np.ones(k)), scale * rng.normal(size=(time, k))
    return initial, transitions / transitions.sum(1, keepdims=True), np.float32(values)


def all_paths(initial, transitions, values):
    time, k = values.shape
    paths = np.array(list(itertools.product(range(k), repeat=time)))
    with np.errstate(divide="ignore"):
        prior = np.log(initial[paths[:, 0]]) + np.log(transitions[paths[:, :-1], paths[:, 1:]]).sum(
            1
        )
    return paths, prior + np.float64(values)[np.arange(time), paths].sum(1)


def forward_backward(initial, transitions, values):
    with np.errstate(divide="ignore"):
        log_a, past, future = np.log(transitions), [np.log(initial) + values[0]], [0 * initial]
    for row, mirrored in zip(values[1:], values[:0:-1], strict=True):
        past.append(np.logaddexp.reduce(past[-1][:, None] + log_a, 0) + row)
        future.append(np.logaddexp.reduce(log_a + future[-1] + mirrored, 1))
    past, total = np.array(past), special.logsumexp(past[-1])
    return special.softmax(past, 1), special.softmax(past + future[::-1], 1), total


@given(
    st.integers(0, 1000),
    st.sampled_from([0, 0.05, 0.5, 1, 3]),
    st.booleans(),
    st.sampled_from([1, 100]),
)
def test_smoothing_is_the_gibbs_distribution_over_paths(seed, temperature, has_zeros, scale):
    chain = random_chain(seed, 5, has_zeros=has_zeros, scale=scale)
    (paths, log_probs), t = all_paths(*chain), max(temperature, 1e-9)
    beliefs = hmm.smooth(*chain, temperature)
    marginals = np.tensordot(special.softmax(log_probs / t), np.eye(3)[paths], 1)
    assert_allclose(beliefs.probs, marginals, atol=1e-4)
    assert_allclose(
        beliefs.free_energy, -t * special.logsumexp(log_probs / t), rtol=1e-6, atol=1e-4
    )
    decoding = hmm.viterbi(*chain)
    assert_array_equal(decoding.states, paths[log_probs.argmax()])
    assert_allclose(decoding.log_prob, log_probs.max(), rtol=1e-6, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("parallel", "time"), [(False, 2500), (None, 2500), (True, 130)])
def test_every_scan_agrees_with_float64(parallel, time):
    for has_zeros in (False, True):
        chain = random_chain(0, time, has_zeros=has_zeros, scale=0.5)
        filtered, smoothed, total = forward_backward(*chain)
        beliefs = hmm.smooth(*chain, parallel=parallel)
        assert_allclose(beliefs.probs, smoothed, atol=2e-4)
        assert_allclose(-beliefs.free_energy, total, rtol=1e-5)
        if parallel is None:
            assert_allclose(hmm.filter(*chain).probs, filtered, atol=2e-4)
        initial, transitions, values = chain
        states = np.asarray(hmm.viterbi(*chain, parallel=parallel).states)
        assert_array_equal(states, hmm.smooth(*chain, 0, parallel=parallel).probs.argmax(1))
        with np.errstate(divide="ignore"):
            best, log_a = np.log(initial) + values[0], np.log(transitions)
        for row in values[1:]:
            best = (best[:, None] + log_a).max(0) + row
        found = log_a[states[:-1], states[1:]].sum() + np.float64(values)[range(time), states].sum()
        assert_allclose(found + np.log(initial[states[0]]), best.max(), atol=1e-3)


def test_many_states_agree_with_float64():
    chain = random_chain(0, 30, k=20)
    assert_allclose(hmm.smooth(*chain).probs, forward_backward(*chain)[1], atol=1e-5)


@pytest.mark.parametrize("gap", [50.0, 200.0])
@pytest.mark.parametrize("transitions", [[[0.9, 0.1], [0, 1]], STICKY])
def test_a_certain_start_with_an_unlikely_observation_does_not_underflow(gap, transitions):
    assert_allclose(hmm.smooth([1, 0], transitions, [[-gap, 0], [0, 0]]).free_energy, gap)


def test_a_state_that_underflows_can_win_later():
    beliefs = hmm.smooth([0.5, 0.5], np.eye(2), [[-200.0, 0], [0, -300]])
    assert_allclose(beliefs.probs, [[1, 0], [1, 0]], atol=1e-30)
    assert_allclose(beliefs.free_energy, 200 + np.log(2))


@pytest.mark.parametrize("transitions", [np.eye(2), STICKY])
def test_impossible_data_has_infinite_free_energy_and_no_beliefs(transitions):
    beliefs = hmm.smooth([1, 0], transitions, [[-np.inf, 0], [0, 0]])
    assert beliefs.free_energy == np.inf
    assert_array_equal(beliefs.probs, 0)


def test_a_long_sum_keeps_its_digits():
    total = -hmm.filter([0.5, 0.5], STICKY, np.full((10**5, 2), -1.3)).free_energy
    assert_allclose(total, -130_000, atol=0.05)


def test_viterbi_gives_one_valid_path_when_paths_tie():
    states = hmm.viterbi([0.5, 0.5], [[0, 1], [1, 0]], np.zeros((4, 2))).states
    assert states.tolist() in ([0, 1, 0, 1], [1, 0, 1, 0])


def test_padding_changes_nothing():
    model = HMM([0.5, 0.5], STICKY, Gaussian().components([-1, 1]))
    padded = model.smooth([[-1, 0.5, np.nan, 1e30], [0, 0, 0, 0]], lengths=[2, 4])
    listed = model.smooth([np.array([-1, 0.5]), np.zeros(4)])
    for beliefs in (padded, listed):
        assert_allclose(beliefs.free_energy[0], 3.239650, rtol=1e-6)
        assert_allclose(beliefs.probs[0, 0], [0.772743, 0.227257], atol=1e-6)
        assert_array_equal(beliefs.probs[0, 2:], 0)
    assert model.viterbi([-1, 3, 9, 9], lengths=2).states.tolist() == [1, 1, -1, -1]


def test_a_missing_observation_is_summed_out():
    model = HMM([0.5, 0.5], STICKY, Gaussian().components([-1, 1]))
    likelihoods = np.exp(-((np.array([[-1.0], [2.0]]) - [-1, 1]) ** 2) / 2) / np.sqrt(2 * np.pi)
    expected = np.log(0.5 * likelihoods[0] @ STICKY @ STICKY @ likelihoods[1])
    assert_allclose(model.log_prob([-1, np.nan, 2], mask=[True, False, True]), expected, rtol=1e-6)


@pytest.mark.slow
def test_the_gradient_of_the_log_likelihood_is_the_posterior():
    gradient = jax.jit(jax.grad(lambda values, *rest: -hmm.filter(*rest, values).free_energy))
    for has_zeros in (False, True):
        *rest, values = random_chain(1, 5, has_zeros=has_zeros)
        assert_allclose(gradient(values, *rest), forward_backward(*rest, values)[1], atol=1e-5)


def test_a_bad_device_value_is_nan_in_its_own_sequence_only():
    values = jnp.zeros((2, 3, 2)).at[1, 1, 0].set(np.nan)
    assert_allclose(hmm.smooth([0.5, 0.5], STICKY, values).free_energy, [0, np.nan], atol=1e-6)


def test_samples_follow_the_chain():
    transitions = np.array([[0.7, 0.3, 0], [0, 0.5, 0.5], [0.2, 0, 0.8]])
    model = HMM([0, 0, 1], transitions, Gaussian().components([0, 10, 20]))
    data, states = map(np.asarray, model.sample(jax.random.key(0), 20_000))
    counts = np.histogram2d(states[:-1], states[1:], 3)[0]
    assert states[0] == 2
    assert_array_equal(counts == 0, transitions == 0)
    assert_allclose(counts / counts.sum(1, keepdims=True), transitions, atol=0.02)
    assert_allclose(np.std(data[:, 0] - 10 * states), 1, atol=0.02)
