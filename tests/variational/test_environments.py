"""Keys, checkpoints, derivatives that do not exist, memory and interruption."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from fejax import variational
from fejax._base import progress
from fejax.variational import quasi_newton, stein

KEY = jax.random.key(0)


def bowl(x, centre=1.0):
    return jnp.sum((x - centre) ** 2) / 2


SOLVERS = {
    "full": lambda key, c: variational.fit(key, bowl, np.zeros(2), args=(c,)).q.mean,
    "low rank": lambda key, c: variational.fit(key, bowl, np.zeros(2), args=(c,), rank=1).q.mean,
    "particles": lambda key, c: variational.fit_particles(key, bowl, np.zeros(2), args=(c,)).mean,
    "minibatch": lambda key, c: (
        variational.fit_minibatch(key, lambda x, y: (x - c * y) ** 2, 0.0, np.ones(500)).q.mean
    ),
    "mean field": lambda key, c: variational.mean_field(key, variational.ising([c], [])).q,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SOLVERS)
def test_an_rbg_key_is_taken_and_used_once(name):
    with jax.debug_key_reuse(True), jax.numpy_rank_promotion("raise"):
        shape = jax.eval_shape(jax.jit(SOLVERS[name]), jax.random.key(0, impl="rbg"), 1.0)
    assert shape.dtype == np.float32


@pytest.mark.parametrize("name", ["particles", "minibatch"])
def test_a_fit_with_no_derivative_says_so(name):
    with pytest.raises(TypeError, match="has no derivative"):
        jax.jacfwd(SOLVERS[name], 1)(KEY, jnp.float32(1))


def test_a_diagonal_state_is_saved_by_orbax_and_its_older_form_unpickles(tmp_path):
    target = variational.pose(bowl, np.zeros(2), family="diagonal")
    state = jax.jit(quasi_newton.init)(jax.random.key(0, impl="rbg"), target)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        chex.assert_trees_all_equal(checkpointer.restore(tmp_path / "state", state), state)
    older = state.q.replace(mixing=np.zeros((2, 0)))
    chex.assert_trees_all_equal(pickle.loads(pickle.dumps(older)), state.q)


def test_an_easy_direct_fit_compiles_only_the_users_functions(compilations):
    jax.clear_caches()
    assert variational.fit(KEY, bowl, np.zeros(2)).is_reliable
    # The prior's draws, the loss, its gradient and its rounding.
    assert compilations() == 4
    result = variational.fit(KEY, lambda x: bowl(x, 3.0), np.ones(2), 2.0)
    assert compilations() == 4
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(result))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::fejax.variational.ApproximationWarning")
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_fit_on_the_host_is_the_one_that_jit_gives(dtype):
    def loss(x, far):  # A skewed mode, which chains must check, and another at `far`.
        return -jnp.logaddexp(jnp.sum(2 * x - jnp.exp(x)), -8 * bowl(x, far) - 2)

    def fit(far):
        return variational.fit(KEY, loss, jnp.zeros(2, dtype), args=(far,))

    direct, jitted = fit(dtype(6)), jax.jit(fit)(dtype(6))
    assert direct.missed_mass == pytest.approx(1 / (1 + 4 / np.pi * np.exp(2)), abs=0.03)
    chex.assert_trees_all_equal_dtypes(direct, jitted)
    chex.assert_trees_all_close(direct, jitted, rtol=1e-3, atol=1e-3)


def regression(w, x, y):
    return jnp.sum((y - x @ w) ** 2) / 2


@pytest.mark.slow
def test_a_jitted_loss_on_large_data_is_taken_in_batches():
    def fit(x, y):
        return variational.fit(KEY, jax.jit(regression), np.zeros(5), args=(x, y))

    data = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((500_000, 5), (500_000,)))
    most = 0.3e9 if jax.default_backend() == "cpu" else 0.6e9  # Two blocks of 2²⁶ values.
    assert jax.jit(fit).lower(*data).compile().memory_analysis().temp_size_in_bytes < most


def test_a_step_of_the_particles_holds_no_array_of_all_their_differences():
    points = jax.ShapeDtypeStruct((2048, 200), np.float32)
    memory = jax.jit(stein._stein_gradient).lower(points, points).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 8 * 4 * 2048**2


@pytest.mark.slow
def test_a_large_fit_runs_in_blocks_that_do_not_change_its_answer(monkeypatch):
    x = np.random.default_rng(0).normal(size=(5000, 2))
    names = []

    def one_at_a_time(total, work, name):
        for start in range(total):
            names.append(name)
            yield range(start, start + 1)

    whole = variational.fit(KEY, regression, np.zeros(2), args=(x, x[:, 0]))
    monkeypatch.setattr(progress, "paced", one_at_a_time)
    parts = variational.fit(KEY, regression, np.zeros(2), args=(x, x[:, 0]))
    chex.assert_trees_all_equal(parts, whole)
    np.testing.assert_allclose(parts.q.mean, [1, 0], atol=1e-4)
    assert names.count("fit") > parts.num_steps
    assert names.count("fit: evidence") > 1
