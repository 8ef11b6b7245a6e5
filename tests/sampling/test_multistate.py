import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import logsumexp

from fejax import sampling

COUNTS = np.array([600, 0, 200, 400])
CENTRES, WIDTHS = np.array([0.0, 0.5, 1.0, 3.0]), np.array([1.0, 0.8, 2.0, 0.7])


def oscillators(seed=0, centres=CENTRES):
    x = np.random.default_rng(seed).normal(np.repeat(centres, COUNTS), np.repeat(WIDTHS, COUNTS))
    return x, ((x[:, None] - centres) / WIDTHS) ** 2 / 2


def by_definition(losses):
    """The self-consistent iteration, and Shirts and Chodera's covariance, in float64."""
    f = np.zeros(4)
    for _ in range(300):
        log_weights = -losses - logsumexp(f - losses, 1, COUNTS, keepdims=True)
        f = -logsumexp(log_weights, 0)
    w = np.exp(log_weights + f)
    theta = w.T @ np.linalg.pinv(np.eye(len(w)) - w * COUNTS @ w.T, 1e-9, hermitian=True) @ w
    return f - f[0], np.sqrt(theta.diagonal() + theta[0, 0] - 2 * theta[0]), w.T @ w * COUNTS


def test_free_energies_errors_and_overlap_are_those_of_the_definition():
    _, losses = oscillators()
    result, (f, errors, overlap) = sampling.mbar(losses, COUNTS), by_definition(losses)
    assert_allclose(result.free_energies, f, atol=1e-5)
    assert_allclose(result.errors, errors, rtol=1e-3, atol=1e-7)
    assert_allclose(result.overlap, overlap, atol=1e-5)
    assert result.is_reliable


def test_errors_are_the_spread_of_free_energies_and_means_about_their_exact_values():
    scores = []
    for seed in range(150):
        x, losses = oscillators(seed)
        result = sampling.mbar(losses, COUNTS)
        mean = result.mean(1e9 + x)
        free = (result.free_energies + np.log(WIDTHS))[1:] / result.errors[1:]
        scores.append([*free, *(result.mean(x).value - CENTRES) / mean.standard_error])
    assert_allclose(np.sqrt(np.mean(np.square(scores), 0)), 1, atol=0.18)


@given(st.lists(st.floats(-500, 500), min_size=4, max_size=4), st.floats(0, 1e9))
def test_a_states_offset_moves_its_free_energy_and_a_samples_moves_nothing(offsets, size):
    x, losses = oscillators()
    moved = sampling.mbar(losses + offsets + size * x[:, None], COUNTS).free_energies
    plain = sampling.mbar(losses, COUNTS).free_energies
    assert_allclose(moved - plain, np.subtract(offsets, offsets[0]), atol=2e-3)


def test_a_ladder_whose_free_energies_span_hundreds_of_nats_is_solved():
    # The energy of 600 squared normal variables, over a range of temperatures.
    betas = np.geomspace(1, 8, 40)
    energies = np.random.default_rng(0).gamma(300, 1 / betas, (300, 40)).ravel()
    result = sampling.mbar(energies[:, None] * betas, np.full(40, 300))
    assert np.all(abs(result.free_energies - 300 * np.log(betas)) <= 3 * result.errors)
    assert result.is_reliable


@pytest.mark.parametrize(("state", "centre"), [(3, 14.0), (3, 300.0), (1, 9.0)])
def test_a_state_that_overlaps_no_other_is_named(state, centre):
    _, losses = oscillators(centres=np.where(np.arange(4) == state, centre, CENTRES))
    with pytest.warns(sampling.OverlapWarning, match=rf"States \[{state}\]"):
        assert not sampling.mbar(losses, COUNTS).is_reliable


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda losses: (losses.T, COUNTS), "transpose"),
        (lambda losses: (losses, COUNTS + 1), "number of samples"),
        (lambda losses: (np.where(losses > 9, np.nan, losses), COUNTS), "NaN"),
    ],
)
def test_bad_input_is_explained(change, message):
    with pytest.raises(ValueError, match=message):
        sampling.mbar(*change(oscillators()[1]))


def test_a_sweep_has_each_members_means():
    x, losses = oscillators()
    sweep = jax.vmap(lambda t: sampling.mbar(losses + t * np.arange(4.0), COUNTS))(np.arange(2.0))
    assert_allclose(sweep.free_energies[1] - sweep.free_energies[0], np.arange(4), atol=1e-4)
    assert_allclose(sweep.mean(x).value[1], sampling.mbar(losses, COUNTS).mean(x).value, atol=1e-4)
