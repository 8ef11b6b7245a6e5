"""Rows that are long and many enough for XLA to fuse, which small tests never reach."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

from fejax import gibbs

LOSS = np.random.default_rng(0).normal(size=(37, 1001)).astype("f")


@pytest.mark.parametrize("temperature", [0, 1e-30, 0.05, 1, 1e30, np.inf])
def test_long_rows_keep_every_limit_and_guard(temperature):
    loss = LOSS.copy()
    loss[0], loss[1, 77], loss[2, 4] = np.inf, np.nan, -np.inf
    loss[3, ::2], loss[4, :3], loss[5] = np.inf, -9, np.finfo("f").max
    q = gibbs(jnp.asarray(loss), temperature)
    assert (q[0] == 0).all()
    assert np.isnan(q[1:3]).all()
    gap = loss[3:].astype(float) - loss[3:].min(1, keepdims=True)
    expected = softmax(-gap / np.clip(temperature, 1e-200, 1e200), 1)
    assert_allclose(q[3:], expected, rtol=3e-5, atol=1e-30)


def test_a_loss_that_is_a_product_has_its_limit_at_zero():
    q = jax.jit(lambda a, b: gibbs(a * b, 0.0))(LOSS, LOSS[::-1])
    assert_allclose(q, np.eye(1001)[np.argmin(LOSS * LOSS[::-1], 1)])


def test_two_derivatives_are_those_of_softmax():
    def slopes(fn):
        def slope(loss, temperature):
            total = jax.grad(lambda *a: jnp.sum(fn(*a) * LOSS[::-1]), (0, 1))(loss, temperature)
            return total[1], total

        return jax.jit(jax.grad(slope, (0, 1), has_aux=True))(LOSS, 0.7)

    pairs = map(jax.tree.leaves, map(slopes, (gibbs, lambda loss, t: jax.nn.softmax(-loss / t))))
    for ours, theirs in zip(*pairs, strict=True):
        assert_allclose(ours, theirs, rtol=1e-3, atol=1e-5)
