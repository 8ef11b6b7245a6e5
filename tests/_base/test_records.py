import pickle

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from numpy.testing import assert_array_equal

import fejax
from fejax._base.records import Record, transient


def test_classes_with_the_same_fields_are_different_pytrees():
    assert jax.tree.structure(fejax.Euclidean()) != jax.tree.structure(fejax.ChiSquare())


def test_results_print_briefly():
    result = fejax.optim.Minimum(
        jnp.zeros((4, 5)), jnp.float32(1 / 3), jnp.arange(2.0), status=jnp.int32(2), num_steps=7
    )
    assert repr(result) == (
        "Minimum(status=MAX_STEPS, num_steps=7, params=float32[4, 5], value=0.333333, gap=[0, 1])"
    )


def test_results_are_frozen():
    with pytest.raises(AttributeError):
        fejax.Tsallis(1.5).alpha = 2


# Orbax itself uses a name that newer JAX deprecates.
@pytest.mark.filterwarnings("ignore:jax.sharding.SingleDeviceSharding:DeprecationWarning")
def test_results_and_states_survive_pickle_and_orbax(tmp_path):
    saved = {
        "sweep": fejax.thermodynamics([0, 1], [1, 2]),
        "solution": fejax.solve_temperature([0, 1, 2], energy=0.5),
        "state": fejax.exponentiated_gradient(0.1).init({"w": jnp.array([0.0, 0.25, 0.75])}),
    }
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", saved)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "saved", jax.tree.map(np.zeros_like, saved))
    for copy in (restored, pickle.loads(pickle.dumps(saved))):
        jax.tree.map(assert_array_equal, copy, saved)


def test_a_long_result_prints_a_field_on_each_line():
    model = fejax.variational.PairwiseModel(np.ones((2, 3)) / 3, [(0, 1)] * 1000, None)
    assert repr(model).splitlines()[2:] == [
        f"    edges=[{'(0, 1), ' * 6}...],",
        "    pairwise=None,",
        ")",
    ]


def test_a_transient_field_is_in_the_pytree_only_while_it_is_set():
    class Cached(Record):
        value: float
        cache: float = transient()

    assert jax.tree.structure(Cached(1.0)).num_nodes == 2
    assert jax.tree.map(lambda x: 2 * x, Cached(1.0)) == Cached(2.0)
    assert jax.tree.map(lambda x: 2 * x, Cached(1.0, cache=3.0)) == Cached(2.0, cache=6.0)
