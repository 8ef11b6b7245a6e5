import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, logsumexp

import fejax
from fejax.information import (
    MovingAverage,
    infonce_bound,
    mine_bound,
    nwj_bound,
    smile_bound,
    split_pairs,
)

P, Q = np.random.default_rng(0).normal(size=(2, 6)) * 2
MATRIX = np.random.default_rng(1).normal(size=(2, 4, 4))


def test_nwj_is_tight_at_one_plus_the_log_ratio():
    # Samples in exact proportion: p = [3/4, 1/4] and q = [1/2, 1/2].
    log_ratio = np.log([1.5, 0.5])
    truth = log_ratio @ [0.75, 0.25]
    values = [nwj_bound(f[[0, 0, 0, 1]], f) for f in log_ratio + np.c_[[1, 0.5, 2]]]
    assert values[0] == pytest.approx(truth, abs=1e-6)
    assert max(values[1:]) < truth - 0.05


@pytest.mark.parametrize("offset", [0, 500])
def test_infonce_matches_its_formula_at_any_offset(offset):
    expected = (np.diagonal(MATRIX, 0, 1, 2) - logsumexp(MATRIX, -1)).mean(-1) + np.log(4)
    np.testing.assert_allclose(infonce_bound(MATRIX + offset), expected, atol=1e-4)


def test_split_pairs_keeps_every_score_once():
    matched, mismatched = split_pairs(MATRIX)
    np.testing.assert_allclose(matched, MATRIX[:, np.eye(4, dtype=bool)], rtol=1e-6)
    np.testing.assert_allclose(mismatched, MATRIX[:, ~np.eye(4, dtype=bool)], rtol=1e-6)


def test_smile_has_the_clipped_value_and_the_jensen_shannon_gradient():
    value, (of_p, of_q) = jax.value_and_grad(smile_bound, (0, 1))(P, Q, 1.0)
    assert value == pytest.approx(P.mean() - np.log(np.exp(Q.clip(-1, 1)).mean()), abs=1e-6)
    np.testing.assert_allclose([of_p, of_q], [expit(-P) / 6, -expit(Q) / 6], rtol=1e-5)


def test_mine_divides_its_gradient_by_the_moving_average():
    _, state = mine_bound(P, Q + 1, MovingAverage(), 0.9)
    (value, state), gradient = jax.value_and_grad(mine_bound, 1, has_aux=True)(P, Q, state, 0.9)
    average = (0.9 * np.e + 1) / 1.9 * np.exp(Q).mean()
    assert value == pytest.approx(fejax.dv_bound(P, Q))
    assert state.log_mean == pytest.approx(np.log(average), rel=1e-5)
    np.testing.assert_allclose(gradient, -np.exp(Q) / 6 / average, rtol=1e-4)


def test_mine_survives_scores_whose_exponential_overflows():
    gradient, _ = jax.grad(mine_bound, 1, has_aux=True)(P + 200, Q + 200, MovingAverage())
    np.testing.assert_allclose(gradient, -np.exp(Q) / np.exp(Q).sum(), rtol=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nwj_bound([np.nan], [0]), "scores_p"),
        (lambda: nwj_bound([0], []), "scores_q has shape"),
        (lambda: infonce_bound(jnp.zeros((2, 3))), r"\(\.\.\., n, n\)"),
        (lambda: smile_bound(P, Q, -1), "clip"),
        (lambda: mine_bound(P, Q, MovingAverage(), 1.0), "decay"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
