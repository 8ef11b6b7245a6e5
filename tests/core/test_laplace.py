"""Wide sweeps of long vectors, which sum over levels in place of states."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fejax

COUNT = 100_003
TEMPERATURES = np.geomspace(1e-4, 1e4, 48, dtype="f")
RNG = np.random.default_rng(0)
NORMAL = RNG.normal(size=COUNT)
LOSSES = {
    "normal": NORMAL,
    "gapped": np.r_[0, 1 + 1e-3 * NORMAL[1:]],
    "lattice": 0.1 * RNG.binomial(3, 0.9, COUNT),
    "a hundred octaves": np.r_[0, np.exp(RNG.uniform(-40, 30, COUNT - 1))],
    "masked": np.where(NORMAL > 0, np.where(NORMAL > 1, np.inf, 1e30), NORMAL),
}
PRIORS = {
    "none": None,
    "equal": np.full(COUNT, 0.1),
    "one heavy": np.r_[np.full(7, 1e-8), 1, np.full(COUNT - 8, 1e-8)],
    "wild": np.exp(4 * RNG.normal(size=COUNT)) * (RNG.random(COUNT) < 0.8),
}


def narrow(values):
    return None if values is None else jnp.asarray(values, jnp.float32)


def exact(loss, temperatures, prior=None):
    """Free energy, energy, entropy, and the second and third cumulants of L/T, in float64."""
    loss, rows = np.asarray(loss, float), []
    weight = np.ones_like(loss) if prior is None else np.asarray(prior, float)
    weight = weight if prior is None else weight / weight.sum()
    loss, weight = (a[(weight > 0) & (loss < np.inf)] for a in (loss, weight))
    for t in np.asarray(temperatures, float):
        x = (loss - loss.min()) / t
        terms = weight * np.exp(-x)
        q, log_z = terms / terms.sum(), np.log(terms.sum())
        mean = q @ x
        squares = q * (x - mean) ** 2
        cumulants = squares.sum(), squares @ (x - mean)
        rows.append([loss.min() - t * log_z, loss.min() + t * mean, mean + log_z, *cumulants])
    return np.transpose(rows)


def assert_close(found, wanted, unit, tolerance):
    assert_allclose((found - wanted) / np.maximum(abs(wanted), unit), 0, atol=tolerance)


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("loss", LOSSES)
def test_a_wide_sweep_is_as_accurate_as_float32_allows(loss, prior):
    # The minimum is a difference of two logarithms. At log 1e-8 each is rounded to 1.9e-6.
    rounding = 2 * np.spacing(np.float32(18)) if prior == "one heavy" else 2e-6
    loss, prior = narrow(LOSSES[loss]), narrow(PRIORS[prior])
    minimum, energy, entropy, capacity, _ = exact(loss, TEMPERATURES, prior)
    found, unit = fejax.thermodynamics(loss, TEMPERATURES, prior), TEMPERATURES + abs(loss.min())
    assert_close(fejax.min_free_energy(loss, TEMPERATURES, prior), minimum, unit, rounding)
    assert_close(found.free_energy, minimum, unit, rounding)
    assert_close(found.energy, energy, unit, 5e-6)
    assert_close(found.entropy, entropy, 1, 1e-5)
    assert_close(found.heat_capacity, capacity, 1, 1e-5)


@settings(max_examples=10)
@given(st.integers(-60, 60), st.integers(1, 5000))
def test_a_sweep_matches_its_distinct_losses_weighed_by_their_counts(octave, distinct):
    values = np.float32(2.0**octave * NORMAL[:distinct])
    states, temperatures = np.arange(COUNT) % distinct, 2.0**octave * TEMPERATURES
    found = fejax.min_free_energy(values[states], temperatures, PRIORS["equal"].astype("f"))
    minimum = exact(values, temperatures, np.bincount(states))[0]
    assert_close(found, minimum, np.minimum(temperatures, 2.0**octave) + abs(values.min()), 2e-6)


@pytest.mark.parametrize("prior", ["none", "wild"])
def test_gradients_in_temperature_are_cumulants_and_hold_no_distribution(prior):
    loss, prior = narrow(NORMAL), narrow(PRIORS[prior])

    def slopes(loss, t):
        summary = jax.jacrev(fejax.thermodynamics, 1)(loss, t, prior)
        return jax.grad(fejax.min_free_energy, 1)(loss, t, prior), summary

    sweep = jax.jit(jax.vmap(slopes, (None, 0))).lower(loss, TEMPERATURES).compile()
    if jax.default_backend() == "cpu":  # An accelerator takes all of this as one block.
        assert sweep.memory_analysis().temp_size_in_bytes < 4 * COUNT * len(TEMPERATURES) / 3
    of_minimum, found = sweep(loss, TEMPERATURES)
    _, _, entropy, second, third = exact(loss, TEMPERATURES, prior)
    assert_close(of_minimum, -entropy, 1, 1e-5)
    assert_close(found.free_energy, -entropy, 1, 1e-5)
    assert_close(found.energy, second, 1, 1e-5)
    assert_close(found.entropy * TEMPERATURES, second, 1, 1e-5)
    assert_close(found.heat_capacity * TEMPERATURES, third - 2 * second, 1, 1e-4)


def test_each_column_has_its_own_limits_and_a_bad_one_spoils_no_other():
    columns = [NORMAL, 1e6 * NORMAL**2, np.r_[np.nan, NORMAL[1:]], np.full(COUNT, np.inf)]
    loss, temperatures = narrow(np.stack(columns, 1)), np.r_[0, TEMPERATURES, np.inf].astype("f")
    found = fejax.min_free_energy(loss, temperatures[:, None], np.ones(COUNT, "f"), axis=0)
    assert_allclose(found[0, :2], loss[:, :2].min(0))
    assert_allclose(found[-1, :2], np.asarray(loss[:, :2], float).mean(0), rtol=1e-6, atol=2e-6)
    assert np.isnan(found[:, 2]).all()
    assert np.isposinf(found[:, 3]).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["entropy", "energy", "kl", "ess"])
def test_a_temperature_is_found_on_a_long_vector(name):
    loss = narrow(NORMAL)
    _, (energy,), (entropy,), _, _ = exact(loss, [0.4])
    q = np.exp(-NORMAL / 0.4)
    targets = {"entropy": entropy, "energy": energy, "kl": np.log(COUNT) - entropy}
    target = targets.get(name, q.sum() ** 2 / (q @ q))
    assert_allclose(fejax.solve_temperature(loss, **{name: target}).temperature, 0.4, rtol=3e-6)
