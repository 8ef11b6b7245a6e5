import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax

from benchmarks import targets
from fejax import sampling, variational

KEY = jax.random.key(0)


@pytest.mark.slow
def test_an_ising_torus_has_kaufmans_partition_function_at_every_temperature():
    temperatures = np.array([1.5, 2.0, 2.3, 3.0, 10.0])
    result = sampling.sample_pairwise(KEY, variational.ising(np.zeros(64), targets.torus(8)), 1.5)
    curve = result.thermodynamics(temperatures)
    errors = -curve.free_energy / temperatures - targets.ising_log_z(8, temperatures)
    assert np.all(abs(errors) < np.minimum(3 * curve.free_energy_error / temperatures, 0.1))
    assert_allclose(result.samples.mean(), 0.5, atol=0.03)
    assert result.is_reliable


@pytest.mark.slow
@pytest.mark.parametrize("num_states", [2, 3])
def test_any_tables_on_any_graph_give_the_sums_and_slopes_of_enumeration(num_states):
    rng = np.random.default_rng(0)
    edges = np.array([(0, 1), (2, 0), (1, 2), (3, 2), (4, 0), (0, 1)])
    unary, tables = rng.normal(size=(6, num_states)), rng.normal(size=(6, num_states, num_states))
    unary[3, 0] = np.inf
    states = np.array(list(itertools.product(range(num_states), repeat=6)))
    loss = unary[range(6), states].sum(1) + tables[range(6), *states.T[edges.T].mT].sum(1)
    marginals = np.einsum("n,nsk->sk", softmax(-loss / 0.7), np.eye(num_states)[states])

    def free_energy(unary):
        result = sampling.sample_pairwise(KEY, variational.PairwiseModel(unary, edges, tables), 0.7)
        return result.free_energy, result.samples

    (value, samples), slope = jax.value_and_grad(free_energy, has_aux=True)(unary)
    assert_allclose(value, -0.7 * logsumexp(-loss / 0.7), atol=0.04)
    assert_allclose(np.eye(num_states)[samples].mean(0), marginals, atol=0.03)
    assert_allclose(slope, marginals, atol=0.03)


def displacement(order):
    return jnp.sum(abs(order - jnp.arange(7)), dtype=float)


def shuffled(key):
    return jax.random.permutation(key, 7)


def swap(key, order, temperature):
    pick, accept = jax.random.split(key)
    pair = jax.random.randint(pick, (2,), 0, 7)
    trial = order.at[pair].set(order[pair[::-1]])
    gain = (displacement(order) - displacement(trial)) / temperature
    return jnp.where(jnp.log(jax.random.uniform(accept)) < gain, trial, order)


@pytest.mark.slow
def test_a_users_move_samples_permutations():
    loss = abs(np.array(list(itertools.permutations(range(7)))) - np.arange(7)).sum(1)
    result = sampling.sample_with(KEY, displacement, shuffled, swap, 0.8)
    assert_allclose(result.log_evidence, np.log(np.exp(-loss / 0.8).mean()), atol=0.1)
    assert_allclose(result.thermodynamics(2.0).energy, softmax(-loss / 2) @ loss, rtol=0.02)
    assert result.is_reliable
    with pytest.warns(sampling.SamplingWarning):
        sampling.sample_with(KEY, displacement, shuffled, lambda key, order, t: order, 0.8)


def test_a_move_that_changes_the_states_shape_is_refused():
    with pytest.raises(ValueError, match="Return a state like"):
        sampling.sample_with(KEY, displacement, shuffled, lambda key, order, t: order[1:])
