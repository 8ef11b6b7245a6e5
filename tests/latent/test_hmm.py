import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fejax import ConvergenceWarning
from fejax.latent import HMM, Categorical, Gaussian, Poisson, hmm

KEY = jax.random.key(0)
TRANSITIONS = np.array([[0.9, 0.05, 0.05], [0.1, 0.8, 0.1], [0.05, 0.15, 0.8]])
UNIFORM = np.ones(3) / 3
RATES = np.array([13.0, 20, 30])


def path(length, seed=0):
    rng, states = np.random.default_rng(seed), [0]
    for uniform in rng.random(length - 1):
        states.append(np.searchsorted(TRANSITIONS[states[-1]].cumsum(), uniform))
    return np.array(states)


COUNTS = np.random.default_rng(0).poisson(RATES[path(120)])


@pytest.mark.parametrize(
    ("kind", "lengths", "parallel"),
    [
        ("gaussian", [40, 7, 1, 25], None),
        ("categorical", [300] + [3] * 30, None),
        ("poisson", [100], True),
    ],
)
def test_every_step_agrees_with_hmmlearn(kind, lengths, parallel):
    peers = pytest.importorskip("hmmlearn.hmm")
    rng, states = np.random.default_rng(1), path(sum(lengths))
    options = {"n_iter": 4, "tol": -np.inf, "init_params": ""}
    if kind == "gaussian":
        data, means = 3 * states[:, None] + rng.normal(size=(len(states), 2)), np.eye(3, 2) * 4
        family, components = Gaussian(), Gaussian().components(means, 9.0)
        peer = peers.GaussianHMM(3, "full", covars_prior=0, **options)
        peer.means_, peer.covars_ = means, np.array([9 * np.eye(2)] * 3)
    elif kind == "poisson":
        data, family, components = rng.poisson(RATES[states, None]), Poisson(), RATES[:, None] + 2
        peer = peers.PoissonHMM(3, **options)
        peer.lambdas_ = components
    else:
        data, family = states[:, None] + rng.integers(2, size=(len(states), 1)), Categorical(4)
        peer = peers.CategoricalHMM(3, **options)
        peer.emissionprob_ = components = rng.dirichlet(np.ones(4), 3)
    peer.startprob_, peer.transmat_ = UNIFORM, TRANSITIONS
    start, listed = (
        HMM(UNIFORM, TRANSITIONS, components, family),
        np.split(data, np.cumsum(lengths)[:-1]),
    )
    with pytest.warns(ConvergenceWarning):
        fit = hmm.fit(KEY, listed, 3, init=start, max_steps=4, tol=0, parallel=parallel)
    peer.fit(data, lengths)
    assert_allclose(-fit.history, [*peer.monitor_.history, peer.score(data, lengths)], rtol=1e-5)
    assert_allclose(fit.params.transitions, peer.transmat_, atol=1e-5)
    assert_allclose(fit.params.initial, peer.startprob_, atol=1e-5)
    assert_allclose(fit.bic, peer.bic(data, lengths), rtol=1e-5)


def test_nearly_every_key_reaches_the_optimum_near_the_truth():
    peers = pytest.importorskip("hmmlearn.hmm")
    peer = peers.PoissonHMM(3, n_iter=1000, tol=1e-9, init_params="")
    peer.startprob_, peer.transmat_, peer.lambdas_ = UNIFORM, TRANSITIONS, RATES[:, None]
    optimum = peer.fit(COUNTS[:, None]).score(COUNTS[:, None])
    fits = [hmm.fit(jax.random.key(i), COUNTS, 3, family=Poisson()) for i in range(20)]
    assert sum(fit.log_likelihood > optimum - 1e-3 for fit in fits) >= 19


@pytest.mark.parametrize("temperature", [0, 0.3, 1, 2, 10])
def test_the_free_energy_never_rises(temperature):
    fit = hmm.fit(KEY, COUNTS, 3, temperature, family=Poisson())
    assert np.diff(fit.history).max() < 1e-6 * abs(fit.free_energy)
    assert_allclose(fit.free_energy, fit.params.smooth(COUNTS, temperature).free_energy, rtol=1e-5)
    assert_allclose(fit.log_likelihood, fit.params.log_prob(COUNTS), rtol=1e-6)


def test_zero_temperature_fits_the_viterbi_path():
    model = hmm.fit(KEY, COUNTS, 3, 0, family=Poisson()).params
    states = model.viterbi(COUNTS).states
    assert_allclose(
        model.components[:, 0], [COUNTS[states == j].mean() for j in range(3)], rtol=1e-6
    )


def test_masked_steps_are_ignored_whatever_they_hold():
    mask = np.arange(120) % 4 > 0
    fits = [
        hmm.fit(KEY, np.where(mask, COUNTS, filler), 3, family=Poisson(), mask=mask)
        for filler in (np.nan, -5)
    ]
    assert fits[0].log_likelihood == fits[1].log_likelihood
    shares = np.asarray(fits[0].params.smooth(COUNTS, mask=mask).probs)[mask]
    assert_allclose(
        fits[0].params.components[:, 0], COUNTS[mask] @ shares / shares.sum(0), rtol=1e-4
    )


def test_zeros_in_given_transitions_stay_zero():
    counts = np.random.default_rng(0).poisson(np.repeat([40, 5, 100], 40))
    given = np.array([[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]])
    fit = hmm.fit(KEY, counts, 3, family=Poisson(), initial=[1, 0, 0], transitions=given)
    assert_array_equal(fit.params.transitions == 0, given == 0)
    assert_allclose(fit.params.transitions.diagonal(), [39 / 40, 39 / 40, 1], rtol=1e-4)
    assert_allclose(fit.params.components[:, 0], counts.reshape(3, 40).mean(1), rtol=1e-4)
    assert fit.params.num_parameters == 5


def test_a_state_that_is_never_visited_keeps_its_parameters():
    fit = hmm.fit(KEY, COUNTS, 3, init=HMM(UNIFORM, TRANSITIONS, [13, 25, 1e5], Poisson()))
    assert fit.params.components[2] == 1e5
    assert_allclose(fit.params.transitions[2], TRANSITIONS[2])


def test_a_long_series_far_from_zero_is_recovered():
    states = path(30_000)
    data = 1e9 + 3 * states + np.random.default_rng(0).normal(size=len(states))
    model = hmm.fit(KEY, data, 3).params
    means = np.float64(model.components.means) + np.float64(model.components.remainder) - 1e9
    order = np.argsort(means[:, 0])
    assert_allclose(means[order, 0], [0, 3, 6], atol=0.05)
    assert_allclose(model.transitions[order][:, order], TRANSITIONS, atol=0.015)


def test_a_sweep_with_traced_lengths_matches_single_fits():
    def fit(temperature, length):
        return hmm.fit(KEY, COUNTS, 3, temperature, family=Poisson(), lengths=length).free_energy

    swept = jax.vmap(fit)(jnp.array([1.0, 0.5, 1.0]), jnp.array([120, 100, 121]))
    assert_allclose(swept, [fit(1.0, 120), fit(0.5, 100), np.nan], rtol=1e-5)


def test_steps_at_rate_one_are_em():
    start = HMM(UNIFORM, TRANSITIONS, RATES, Poisson())
    state = hmm.init(KEY, COUNTS, 3, init=start)
    history = hmm.fit(KEY, COUNTS, 3, init=start).history
    for expected in history[:3]:
        state = hmm.step(state, COUNTS, rate=1)
        assert_allclose(120 * state.free_energy, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([1.0, np.nan, 2], {}, r"nan in sequence 0, step 1"),
        ([1, -1, 2], {"family": Poisson()}, "whole numbers from 0"),
        ([1.0], {}, "more than the 1 observed"),
        (np.ones((2, 3, 1)), {"lengths": [3, 4]}, r"lengths\[1\] = 4"),
        (np.ones((6, 2)), {"lengths": [3, 3]}, "np.split"),
        ([1.0, 2, 3], {"mask": [True]}, "mask has shape"),
        ([np.ones((3, 2)), np.ones((4, 1))], {}, "same columns"),
        ([1.0, 2, 3], {"transitions": [[0.5, 0.9], [0.5, 0.1]]}, "is not 1"),
        ([1.0, 2, 3], {"transitions": TRANSITIONS}, "for 2 states"),
    ],
)
def test_bad_input_is_named(data, options, message):
    with pytest.raises(ValueError, match=message):
        hmm.fit(KEY, data, 2, **options)


def test_a_bad_step_is_named_by_its_sequence_even_if_sequences_share_a_lane():
    data = [np.arange(40.0), *np.ones((9, 3))]
    data[5][2] = np.nan
    with pytest.raises(ValueError, match=r"nan in sequence 5, step 2, column 0.*mask"):
        hmm.fit(KEY, data, 2)
