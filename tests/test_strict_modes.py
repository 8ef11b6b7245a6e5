"""Every kernel under the stricter settings that users turn on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec
from numpy.testing import assert_allclose

from benchmarks.calls import CALLS
from fejax import optim

pytestmark = pytest.mark.slow


def with_gradient(call):
    def total(t, *arrays):
        return jnp.sum(call.fn(t, *arrays) ** 2)

    return jax.value_and_grad(total, (0, 1)) if call.has_derivative else total


@pytest.mark.parametrize("name", CALLS)
def test_no_rank_is_promoted_where_the_user_forbids_it(name):
    arrays, swept = CALLS[name].arrays(100), jax.vmap(with_gradient(CALLS[name]))
    with jax.numpy_rank_promotion("raise"):
        shapes = jax.eval_shape(swept, jnp.ones(2), *(np.stack([a, a]) for a in arrays))
    assert jax.tree.leaves(shapes)[0].shape == (2,)


@pytest.mark.parametrize(
    "name",
    [
        "gibbs, Tsallis",
        "worst_case",
        "optim.minimize",
        "maxent.fit",
        "mixture.fit",
        "variational.fit",
    ],
)
def test_a_solver_inside_shard_map_gives_each_device_its_own_answer(name):
    call, spec = CALLS[name], PartitionSpec("members")
    mesh = jax.make_mesh((2,), ("members",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    members = [(np.float32(1 + seed / 4), *call.arrays(300, seed)) for seed in (0, 1)]

    def of_device(*blocks):
        return jax.tree.map(lambda a: a[None], with_gradient(call)(*(b[0] for b in blocks)))

    sharded = jax.jit(jax.shard_map(of_device, mesh=mesh, in_specs=spec, out_specs=spec))
    found = sharded(*map(np.stack, zip(*members, strict=True)))
    expected = jax.jit(with_gradient(call))(*members[1])
    for ours, alone in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_allclose(ours[1], alone, rtol=1e-3, atol=1e-3 * np.abs(alone).max())


def test_a_loss_that_sums_over_devices_has_the_minimiser_of_all_their_data():
    mesh = jax.make_mesh((2,), ("rows",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    rows = np.array([[0.7, 0.2, 0.1], [0.1, 0.2, 0.7]], "f")

    def solve(rows):
        def loss(weights):
            return jax.lax.psum(jnp.sum((weights - rows) ** 2), "rows")

        return optim.minimize(loss, np.full(3, 1 / 3)).params

    specs = {"in_specs": PartitionSpec("rows"), "out_specs": PartitionSpec()}
    assert_allclose(
        jax.jit(jax.shard_map(solve, mesh=mesh, **specs))(rows), rows.mean(0), atol=1e-4
    )
