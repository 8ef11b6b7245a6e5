import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from fejax import ConvergenceWarning
from fejax.latent import HMM, Categorical, Gaussian, Poisson, hmm
from fejax.latent.hmm import arranging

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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_long_series_far_from_zero_is_recovered():
    states = path(30_000)
    data = 1e9 + 3 * states + np.random.default_rng(0).normal(size=len(states))
    model = hmm.fit(KEY, data, 3).params
    means = np.float64(model.components.means) + np.float64(model.components.remainder) - 1e9
    order = np.argsort(means[:, 0])
    assert_allclose(means[order, 0], [0, 3, 6], atol=0.05)
    assert_allclose(model.transitions[order][:, order], TRANSITIONS, atol=0.015)


@pytest.mark.slow
def test_a_sweep_with_traced_lengths_matches_single_fits():
    def fit(temperature, length):
        return hmm.fit(KEY, COUNTS, 3, temperature, family=Poisson(), lengths=length).free_energy

    swept = jax.vmap(fit)(jnp.array([1.0, 0.5, 1.0]), jnp.array([120, 100, 121]))
    assert_allclose(swept, [fit(1.0, 120), fit(0.5, 100), np.nan], rtol=1e-5)


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("moves", "num_keys"),
    [
        (np.eye(10, k=1), 1),
        (np.eye(10, k=1) + np.eye(10, k=2), 1),
        (np.roll(np.eye(10), 1, 1) + np.roll(np.eye(10), -1, 1), 1),
        (np.eye(10, k=1) + np.eye(10, k=-1), 10),  # Its far states are seldom visited.
    ],
    ids=["onward", "skipping", "ring", "banded"],
)
def test_default_starts_suit_any_pattern_of_zeros(moves, num_keys):
    rng, k = np.random.default_rng(2), 10
    transitions = 0.9 * np.eye(k) + 0.1 * moves / np.maximum(moves.sum(1, keepdims=True), 1)
    transitions /= transitions.sum(1, keepdims=True)
    means, states = 2.5 * rng.normal(size=(k, 3)), [rng.choice(k, 25, p=np.eye(k)[0])]
    for _ in range(119):
        states.append(np.sum(rng.random((25, 1)) > transitions.cumsum(1)[states[-1]], 1))
    data = means[np.transpose(states)] + rng.normal(size=(25, 120, 3))
    # The states are numbered at random, so only the zeros tell their order.
    names = rng.permutation(k)
    rules = {"initial": np.eye(k)[0, names], "transitions": transitions[names][:, names]}
    truth = HMM(**rules, components=Gaussian().components(means[names]))
    optimum = hmm.fit(KEY, data, k, init=truth).log_likelihood
    fits = [hmm.fit(jax.random.key(i), data, k, **rules) for i in range(num_keys)]
    shortfalls = np.array([optimum - fit.log_likelihood for fit in fits])
    assert np.mean(shortfalls < 0.1) >= 0.9, shortfalls


@pytest.mark.parametrize("pattern", [np.eye(6, k=1), np.tri(6).T, np.roll(np.eye(6), 1, 1)])
def test_groups_are_placed_so_that_every_transition_is_allowed(pattern):
    rng, allowed = np.random.default_rng(0), np.float32(pattern + np.eye(6) > 0)
    names, first = rng.permutation(6), np.eye(6, dtype="f")[0]
    counts = (allowed * rng.integers(5, 50, (6, 6)).astype("f"))[names][:, names]
    order = jax.jit(arranging.placed)(first[names], counts, first, allowed, np.arange(6))
    assert_array_equal(names[order], np.arange(6))


def test_lists_of_one_length_are_read_as_the_model_needs_or_refused():
    lists = [[0, 1, 1, 0, 1], [1, 1, 0, 0, 0], [1, 0, 1, 1, 1]]
    with pytest.raises(ValueError, match="may be 3 sequences, or one of 3 steps"):
        hmm.fit(KEY, lists, 2, family=Categorical())
    for rates, axis in [([2.0], 1), ([[2.0] * 5], None)]:
        expected = stats.poisson.logpmf(lists, 2).sum(axis)
        assert_allclose(HMM([1], [[1]], rates, Poisson()).log_prob(lists), expected, rtol=1e-6)


@pytest.mark.slow
def test_masks_lengths_and_columns_are_matched_by_label():
    model = HMM([1], [[1]], [2.0], Poisson())
    table = pd.DataFrame([[1, 2, 3], [4, 5, 6]], ["x", "y"])
    terms, series = stats.poisson.logpmf(table, 2), table.loc["x"]
    for data, mask in [(series, (series > 1)[::-1]), ([series], [(series > 1)[::-1]])]:
        assert_allclose(model.log_prob(data, mask=mask), terms[0, 1:].sum(), rtol=1e-6)
    options = {"lengths": pd.Series({"y": 1, "x": 3}), "mask": (table > 1).iloc[::-1, ::-1]}
    assert_allclose(model.log_prob(table, **options), [terms[0, 1:].sum(), terms[1, 0]], rtol=1e-6)
    frame = pd.DataFrame({"a": [1, 3], "b": [10, 30]})
    start = HMM([1], [[1]], [[1.0, 1.0]], Poisson())
    fit = hmm.fit(KEY, (frame, frame[["b", "a"]]), 1, init=start)
    assert_allclose(fit.params.components, [[2, 20]], rtol=1e-6)
    assert fit.params.columns == ("a", "b")


def test_named_states_are_matched_by_label():
    transitions = pd.DataFrame([[0.9, 0.1], [0.3, 0.7]], ["dry", "wet"], ["dry", "wet"])
    initial, values = pd.Series({"wet": 0.2, "dry": 0.8}), np.log([[0.5, 0.1], [0.2, 0.6]])
    expected = np.array([0.8 * 0.5, 0.2 * 0.1]) @ transitions.to_numpy() @ [0.2, 0.6]
    beliefs = hmm.filter(initial, transitions, pd.DataFrame(values, columns=["dry", "wet"]))
    assert_allclose(beliefs.free_energy, -np.log(expected), rtol=1e-6)


@pytest.mark.parametrize(
    ("data", "k", "message"),
    [
        (np.arange(5000.0), 500, "refused above 128"),
        pytest.param(
            np.zeros(2**22, "f"),
            100,
            "steps × states",
            marks=pytest.mark.skipif(
                jax.default_backend() != "cpu", reason="The limit is a CPU's."
            ),
        ),
    ],
)
def test_what_would_outgrow_its_data_is_refused(data, k, message):
    with pytest.raises(ValueError, match=message):
        hmm.fit(KEY, data, k)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["viterbi", "gradient", "sample"])
def test_memory_grows_as_steps_times_states(name):
    time, k = 2000, 500
    uniform = np.full((k, k), 1 / k)
    model = HMM(uniform[0], uniform, Gaussian().components(np.arange(k)))
    fn = {
        "viterbi": model.viterbi,
        "gradient": jax.grad(model.log_prob),
        "sample": lambda _: model.sample(KEY, time),
    }[name]
    compiled = jax.jit(fn).lower(np.zeros(time, "f")).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 32 * time * k


@pytest.mark.slow
@pytest.mark.parametrize(("time", "k"), [(513, 5), (1090, 7)])
def test_chunks_that_are_all_padding_change_nothing(time, k):
    rng = np.random.default_rng(time)
    chain = rng.dirichlet(np.ones(k)), rng.dirichlet(np.ones(k), k), rng.normal(size=(time, k))
    for query in (hmm.smooth, hmm.viterbi):
        chunked = jax.jit(query)(*chain)
        whole = query(*chain, parallel=False)
        for ours, expected in zip(*map(jax.tree.leaves, (chunked, whole)), strict=True):
            assert_allclose(ours, expected, rtol=2e-5, atol=1e-6)
