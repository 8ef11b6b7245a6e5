import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fejax
from fejax import free_energy, gibbs, min_free_energy

EXPECTED = np.exp([0, -1, -1]) / np.exp([0, -1, -1]).sum()


@pytest.mark.parametrize(
    "loss",
    [
        [0, 1, 1],
        (False, True, True),
        np.array([0, 1, 1], np.uint8),
        np.array([0, 1, 1]) + 10**15,
        np.array([0, 1, 1]) - 1e12,
        np.array([0, 1, 1], np.float16),
        np.array([0, 1, 1], jnp.bfloat16),
        pd.Series([0, 1, 1], index=list("abc")),
        pd.Series([0, 1, 1], dtype="Int64"),
        jnp.array([0, 1, 1]),
        jnp.array([False, True, True]),
        jnp.array([0, 1, 1], jnp.bfloat16),
    ],
    ids=lambda loss: f"{type(loss).__name__}-{getattr(loss, 'dtype', '')}",
)
def test_every_kind_of_array_gives_the_same_float32_result(loss):
    q = gibbs(loss)
    assert q.dtype == jnp.float32
    assert_allclose(q, EXPECTED, rtol=1e-6)


def test_a_list_may_hold_traced_values():
    assert_allclose(jax.jit(lambda x: gibbs([0.0, x, x]))(1.0), EXPECTED, rtol=1e-6)


def test_the_offset_of_a_float64_loss_returns_in_the_minimum():
    assert_allclose(min_free_energy(np.array([[5.0, 6, 6]])), [5 + np.log(EXPECTED[0])], rtol=1e-6)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_a_float64_prior_may_lie_outside_float32(scale):
    assert_allclose(gibbs([0, 0, 0], 1, EXPECTED * scale), EXPECTED, rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gibbs([0, np.nan]), r"loss\[1\] = nan"),
        (lambda: gibbs([0, -np.inf]), r"loss\[1\] = -inf"),
        (lambda: gibbs(1.0), r"loss has shape \(\)"),
        (lambda: gibbs([]), "no states"),
        (lambda: gibbs(["a", "b"]), "loss must be .* real numbers"),
        (lambda: gibbs([[0, 1], [2]]), "loss must be a rectangular"),
        (lambda: gibbs(jnp.zeros(2), axis=1), "no axis 1"),
        (lambda: gibbs([0, 1], -1), "temperature = -1"),
        (lambda: gibbs([0, 1], None), "temperature must be"),
        (lambda: gibbs([0, 1], [1, np.nan]), r"temperature\[1\] = nan"),
        (lambda: gibbs(np.zeros((3, 2)), [1, 2]), r"temperature \(2,\) and the batch"),
        (lambda: gibbs([0, 1], 1, [-0.1, 1]), r"prior\[0\] = -0.1 .* not logits"),
        (lambda: gibbs([0, 1], 1, [0, 0]), "prior is zero everywhere"),
        (lambda: gibbs([0, 1], 1, [1, 1, 1]), r"prior has shape \(3,\), but there are 2"),
        (lambda: gibbs([0, 1], penalty=fejax.KL), "not a Penalty"),
        (lambda: gibbs([0, 1], penalty=fejax.Tsallis(-1)), r"alpha=-1\) is out of range"),
        (lambda: gibbs([0, 1], penalty=fejax.Tsallis(10.5)), "out of range"),
        (lambda: gibbs(np.eye(3), penalty=fejax.Tsallis([1, 2])), "do not broadcast"),
        (lambda: fejax.mirror_descent(1, fejax.Tsallis([1, 2])), "must be scalars"),
        (lambda: gibbs([0, 1], 1, [1, 1], log_prior=[0, 0]), "both given"),
        (lambda: gibbs([0, 1], log_prior=[0, np.nan]), r"log_prior\[1\] = nan"),
        (lambda: gibbs([0, 1], where=[0, -np.inf]), "neither True nor False"),
        (lambda: gibbs([0, 1], where=[True] * 3), "do not broadcast"),
        (lambda: gibbs([np.nan, 1], where=[True, False]), r"loss\[0\] = nan"),
        (lambda: fejax.fenchel_young_gap([0, 1, 0], -2 * np.eye(3)), "fenchel_young_loss"),
        (lambda: fejax.fenchel_young_loss(np.eye(2), [0, 2]), r"labels\[1\] = 2.0 is not a class"),
        (lambda: fejax.fenchel_young_loss(np.eye(2), np.eye(2)), "one-hot"),
        (lambda: fejax.worst_case([0, 1], -1), "budget = -1"),
        (lambda: fejax.worst_case([0, np.inf], 1), "not finite"),
        (lambda: fejax.worst_case([0, 1], 1, penalty=fejax.CVaR(0)), "out of range"),
        (lambda: free_energy([2, 1], [0, 1]), r"q.sum\(-1\) = 3.0 is not 1"),
        (lambda: fejax.entropy([-1, 2]), r"q\[0\] = -1.0 is not a probability"),
        (lambda: fejax.kl_divergence([0.5, 0.5], [1, 1, 1]), r"p has shape \(3,\)"),
        (lambda: fejax.dv_bound([0, np.nan], [0]), r"scores_p\[1\] = nan"),
        (lambda: fejax.dv_bound(np.zeros((3, 2)), np.zeros((4, 2))), "samples on the last axis"),
        (lambda: fejax.elbo([0.5, 0.5], lambda x: x), "two arrays, or a distribution"),
        (lambda: fejax.elbo(fejax.DiagonalGaussian(0.0), jnp.sum), "key is needed"),
        (lambda: fejax.solve_temperature([0, 1]), "exactly one of"),
    ],
)
def test_bad_host_input_raises_an_error_that_names_it(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("penalty", [fejax.KL(), fejax.Euclidean()], ids=repr)
def test_bad_device_values_give_nan_values_and_gradients_for_their_member_only(penalty):
    loss = jnp.tile(jnp.array([0.0, 0.5, 0.25]), (6, 1)).at[1, 1].set(np.nan).at[2, 2].set(-np.inf)
    temperature = jnp.ones(6).at[3].set(-1)
    prior = jnp.ones((6, 3)).at[4, 0].set(-1).at[5].set(0)
    value, gradient = jax.vmap(jax.value_and_grad(lambda *a: min_free_energy(*a, penalty=penalty)))(
        loss, temperature, prior
    )
    for result in (value, gradient, gibbs(loss, temperature, prior, penalty=penalty)):
        assert np.isfinite(result[0]).all()
        assert np.isnan(result[1:]).all()


@pytest.mark.parametrize("penalty", [fejax.KL(), fejax.Euclidean()], ids=repr)
def test_one_nan_in_a_large_array_is_not_lost(penalty):
    loss = jnp.zeros((40, 3000)).at[7, 1234].set(np.nan)
    is_nan = np.isnan(gibbs(loss, penalty=penalty))
    assert is_nan[7].all()
    assert is_nan.sum() == 3000


def test_logits_on_the_device_are_not_taken_for_probabilities():
    q = jnp.array([[0.5, 0.5], [2.0, 1.0], [1.5, -0.5]])
    for value in (fejax.entropy(q), free_energy(q, jnp.zeros(2)), fejax.kl_divergence(q, q[0])):
        assert list(np.isnan(value)) == [False, True, True]


def test_labelled_states_are_matched_by_name():
    q = pd.Series([0.9, 0.1], ["a", "b"])
    loss, reversed_q = pd.Series([0.0, 1.0], ["a", "b"]), q[["b", "a"]]
    assert fejax.kl_divergence(q, reversed_q) == pytest.approx(0, abs=1e-7)
    assert gibbs(loss, 1, reversed_q)[0] == pytest.approx(0.9 / (0.9 + 0.1 / np.e))
    assert free_energy(reversed_q, loss, 0) == pytest.approx(0.1)
    assert fejax.elbo(reversed_q, loss, temperature=0) == pytest.approx(0.1)


@pytest.mark.parametrize("unit", [1e-50, 1e50])
def test_units_beyond_float32_are_refused_but_the_limits_are_not(unit):
    with pytest.raises(ValueError, match="range of float32"):
        gibbs([unit, 2 * unit], unit)
    assert_allclose(gibbs([0.0, 1.0], [0, 1e-50, np.inf]), [[1, 0], [1, 0], [0.5, 0.5]])
