import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special

from fejax import Status
from fejax.variational import PairwiseModel, ising, mean_field, pairwise, potts

KEY = jax.random.key(0)
EDGES = np.array(list(itertools.combinations(range(5), 2)))
STATES = np.array(list(itertools.product(range(3), repeat=5)))


def random_model(seed, strength=1.0):
    rng = np.random.default_rng(seed)
    return PairwiseModel(rng.normal(size=(5, 3)), EDGES, strength * rng.normal(size=(10, 3, 3)))


def enumerated_losses(model):
    pairs = model.pairwise[np.arange(10), STATES[:, EDGES[:, 0]], STATES[:, EDGES[:, 1]]]
    return model.unary[np.arange(5), STATES].sum(1) + pairs.sum(1)


@given(seed=st.integers(0, 10**6), temperature=st.floats(0.1, 10))
def test_the_bound_is_the_enumerated_elbo_and_stays_below_log_z(seed, temperature):
    model = random_model(seed)
    result, losses = mean_field(KEY, model, temperature), enumerated_losses(model)
    joint = np.float64(result.q)[np.arange(5), STATES].prod(1)
    elbo = special.entr(joint).sum() - joint @ losses / temperature
    assert result.log_partition_bound == pytest.approx(elbo, rel=1e-5, abs=1e-4)
    assert result.log_partition_bound <= special.logsumexp(-losses / temperature) + 1e-4


def test_independent_sites_are_exact_and_a_forbidden_state_stays_empty():
    model = random_model(0, strength=0)
    model.unary[0, 1] = np.inf
    result = mean_field(KEY, model)
    np.testing.assert_allclose(result.q, special.softmax(-model.unary, 1), atol=1e-6)
    assert result.log_partition_bound == pytest.approx(special.logsumexp(-model.unary, 1).sum())


def test_at_zero_temperature_no_single_change_lowers_the_loss():
    model = random_model(1)
    result, losses = mean_field(KEY, model, 0.0), enumerated_losses(model)
    is_near = (np.argmax(result.q, 1) != STATES).sum(1) <= 1
    assert result.free_energy == pytest.approx(losses[is_near].min())


def test_no_sweep_raises_the_free_energy():
    model = random_model(2, strength=3)
    state, step = jax.jit(pairwise.init)(KEY, model), jax.jit(pairwise.step)
    values = []
    for _ in range(10):
        state = step(state, model)
        joint = np.float64(state.q)[np.arange(5), STATES].prod(1)
        values.append(joint @ enumerated_losses(model) - special.entr(joint).sum())
    assert np.diff(values).max() < 1e-5 < values[0] - values[-1]


SITES = np.arange(256).reshape(16, 16)
TORUS = np.concatenate([np.stack([SITES, np.roll(SITES, 1, a)], -1).reshape(-1, 2) for a in (0, 1)])


def test_an_ising_grid_has_the_curie_weiss_magnetisation():
    temperatures = np.array([1.0, 3.0, 5.0, -1.0])
    sweep = jax.vmap(lambda t: mean_field(KEY, ising(np.zeros(256), TORUS), t))
    result = jax.device_get(sweep(temperatures))
    expected = [optimize.brentq(lambda m, t=t: m - np.tanh(4 * m / t), 0.1, 1) for t in (1, 3)]
    np.testing.assert_allclose(abs((2 * result.q[:3, :, 1] - 1).mean(1)), [*expected, 0], atol=1e-3)
    assert result.status[3] == Status.INVALID


@pytest.mark.slow
def test_the_susceptibility_is_that_of_curie_and_weiss():
    def summary(field):
        result = mean_field(KEY, ising(jnp.full(256, field), TORUS), 6.0, num_starts=1)
        return jnp.mean(2 * result.q[:, 1] - 1), result.free_energy / 256

    m = optimize.brentq(lambda m: m - np.tanh((4 * m + 0.5) / 6), 0, 1)
    expected = (1 - m**2) / (6 - 4 * (1 - m**2)), -m
    np.testing.assert_allclose(jax.jit(jax.jacfwd(summary))(0.5), expected, rtol=1e-3)


@pytest.mark.slow
def test_second_derivatives_are_those_of_curie_and_weiss():
    def summary(field):
        result = mean_field(KEY, ising(jnp.full(256, field), TORUS), 6.0, num_starts=1)
        return jnp.stack([jnp.mean(2 * result.q[:, 1] - 1), result.free_energy / 256])

    low, m, high = (
        optimize.brentq(lambda m, h=h: m - np.tanh((4 * m + h) / 6), 0, 1)
        for h in (0.49, 0.5, 0.51)
    )
    expected = (high - 2 * m + low) / 1e-4, -(high - low) / 0.02
    np.testing.assert_allclose(jax.jit(jax.jacfwd(jax.jacrev(summary)))(0.5), expected, rtol=2e-3)


def test_a_forbidden_state_leaves_the_others_their_derivatives():
    def share(loss):
        unary = jnp.array([[loss, 0.0, np.inf]] * 2)
        return mean_field(KEY, potts(unary, [(0, 1)], 0.0), num_starts=1).q[0, 0]

    assert jax.jit(jax.grad(share))(0.0) == pytest.approx(-0.25, abs=1e-4)


def test_sites_edges_and_states_are_matched_by_label():
    model, names = random_model(3), list("abc")
    edges, couplings = pd.DataFrame(EDGES), pd.Series(np.arange(10.0))
    shuffled = ising(pd.Series(model.unary[:, 0])[::-1], edges, couplings[::-1])
    plain = ising(model.unary[:, 0], EDGES, np.arange(10.0))
    np.testing.assert_array_equal(shuffled.unary, plain.unary)
    np.testing.assert_array_equal(shuffled.pairwise, plain.pairwise)
    table = pd.DataFrame(model.pairwise[0], names, names).loc[list("cab"), list("bca")]
    labelled = PairwiseModel(pd.DataFrame(model.unary, columns=names)[::-1], EDGES, table)
    expected = mean_field(KEY, model.replace(pairwise=model.pairwise[0]))
    rounding = 0 if jax.default_backend() == "cpu" else 1e-6  # A GPU scatters in no fixed order.
    np.testing.assert_allclose(mean_field(KEY, labelled).q, expected.q, rtol=0, atol=rounding)


def test_potts_rewards_agreement():
    model = potts(np.zeros((3, 4)), [(0, 1), (1, 2)], [1.0, 2.0])
    np.testing.assert_array_equal(model.pairwise, [-np.eye(4), -2 * np.eye(4)])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (ising([0, 0], [(0, 2)]), r"edges\[0, 1\] = 2"),
        (ising([0, 0], [(1, 1)]), "two different sites"),
        (ising([0, 0], [(0, 1)], [1, 2]), "pairwise has shape"),
        (ising([0, 0], [(0, 1)], np.nan), "not finite"),
        (ising([[0, 0]], [(0, 1)]), r"Pass \(sites, states\)"),
        ((1, 2, 3), "Pass a PairwiseModel"),
    ],
)
def test_bad_input_is_named(model, message):
    with pytest.raises(ValueError, match=message):
        mean_field(KEY, model)


def test_forbidden_states_change_nothing_when_they_make_the_states_many():
    model = random_model(3, strength=0.3)
    unary = np.pad(model.unary, [(0, 0), (0, 7)], constant_values=np.inf)
    many = PairwiseModel(unary, EDGES, np.pad(model.pairwise, [(0, 0), (0, 7), (0, 7)]))
    result, losses = mean_field(KEY, many), enumerated_losses(model)
    np.testing.assert_allclose(result.q[:, :3], mean_field(KEY, model).q, atol=1e-4)
    joint = np.float64(result.q)[np.arange(5), STATES].prod(1)
    assert result.free_energy == pytest.approx(joint @ losses - special.entr(joint).sum(), abs=1e-4)
