import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType

from fejax import maxent, optim, variational
from fejax.latent import mixture
from tests.scaling.work import POINTS, by_rows

KEY = jax.random.key(0)


def distance(x):
    return ((x - np.array([0.9, 0.5, -1], "f")) ** 4).sum()


def newton_steps():
    problem = maxent.pose(by_rows(POINTS, AxisType.Auto), [0.5, 0.6])
    return maxent.init(problem), lambda state: maxent.step(state, problem)


def online_em():
    batches = POINTS.reshape(-1, 400, 2)
    first = mixture.init(KEY, batches[0], 2)
    return first, lambda state: mixture.step(state, batches[state.num_steps + 1])


def mirror_steps():
    return optim.init(distance, np.ones(3) / 3), lambda state: optim.step(state, distance)


def natural_gradients():
    target, step = variational.pose(distance, np.zeros(3)), jax.jit(variational.natural.step)
    return variational.natural.init(KEY, target), lambda state: step(state, target)


@pytest.mark.slow
@pytest.mark.parametrize("solver", [newton_steps, online_em, mirror_steps, natural_gradients])
def test_a_fit_resumed_from_orbax_ends_where_an_unbroken_one_does(solver, tmp_path):
    first, step = solver()
    paused = step(first)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", paused)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", first)
    resumed = step(step(restored))
    assert resumed.num_steps == 3
    chex.assert_trees_all_equal(resumed, step(step(paused)))
