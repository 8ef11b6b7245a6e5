import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from fejax._base.batching import sees_batch
from fejax._base.blocks import blocked_sum, fused_sums


@pytest.mark.parametrize("length", [5, 8, 16, 29])
def test_a_blocked_sum_counts_every_row_once(length):
    x = np.arange(2.0 * length).reshape(length, 2)
    total = blocked_sum(
        lambda x, _: {"sum": x.sum(0), "count": len(x) + 0.0 * x[0, 0]}, x, None, rows=8
    )
    assert_allclose(total["sum"], x.sum(0))
    assert total["count"] == length


def test_a_blocked_sum_does_not_drift():
    assert_allclose(blocked_sum(jnp.sum, jnp.full(10**5, 0.1), rows=1), 1e4, rtol=2e-7)


@pytest.mark.parametrize("length", [3, 64, 100_003])
def test_fused_sums_are_accurate(length):
    x = np.random.default_rng(0).random((length, 2)).astype("f")
    first, second = jax.jit(lambda x: fused_sums((x, x**2), 0))(x)
    assert_allclose(first, x.sum(0, float, keepdims=True), rtol=1e-6)
    assert_allclose(second, (x**2).sum(0, float, keepdims=True), rtol=1e-6)


def test_nested_vmaps_become_broadcasting():
    shapes = []

    @sees_batch
    def product(pair):
        shapes.append([a.shape for a in pair])
        return pair[0] * pair[1]

    rows, scales = np.arange(6.0).reshape(2, 3), np.arange(4.0)
    result = jax.vmap(lambda row: jax.vmap(lambda scale: product((row, scale)))(scales))(rows)
    assert_allclose(result, rows[:, None] * scales[:, None])
    assert shapes[-1] == [(2, 1, 3), (1, 4, 1)]
