import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fejax import Status
from fejax._base import progress, training

KEY = jax.random.key(0)
DATA = np.random.default_rng(0).normal(3.0, 1.0, 100).astype(np.float32)
ADAM = training.default_optimizer(0.1, 300)


def squared_error(params, carry, key, batch):
    return jnp.mean((batch - params) ** 2), (carry + 1, {"params": params})


def run(loss=squared_error, optimizer=ADAM, data=DATA, num_steps=300, state=None):
    state = state or training.init(KEY, 0.0, optimizer, carry=0)
    options = {"num_steps": num_steps, "batch_size": 32, "description": "test"}
    return training.train(state, loss, optimizer, data, **options)


def test_training_finds_the_mean_and_records_every_step():
    result = run()
    assert result.converged
    assert result.state.params == pytest.approx(DATA.mean(), abs=0.03)
    assert result.state.carry == result.num_steps == 300
    assert result.losses.shape == result.metrics["params"].shape == (300,)


def test_a_resumed_run_ends_where_an_unbroken_one_does():
    saved = pickle.dumps(run(num_steps=170).state)
    assert run(num_steps=130, state=pickle.loads(saved)).state.params == run().state.params


def test_the_public_step_is_the_step_of_the_loop():
    def noisy(params, carry, key, batch):
        return squared_error(params + jax.random.normal(key), carry, key, batch)

    state = training.init(KEY, 0.0, ADAM, carry=0)
    step = jax.jit(lambda state: training.step(state, noisy, ADAM, DATA[:20]))
    for _ in range(5):
        state, _ = step(state)
    assert state.params == pytest.approx(run(noisy, data=DATA[:20], num_steps=5).state.params)


def test_a_vmapped_run_equals_a_direct_one():
    both = jax.vmap(lambda data: run(data=data))(np.stack([DATA, -DATA]))
    np.testing.assert_allclose(both.state.params, run().state.params * np.array([1, -1]), 1e-5)


def test_new_data_and_a_new_optimizer_object_do_not_compile_again(compilations):
    run()
    before = compilations()
    run(optimizer=training.default_optimizer(0.1, 300), data=DATA + 1)
    assert compilations() == before


def test_steps_that_are_not_finite_are_skipped():
    data = DATA.copy()
    data[0] = np.nan
    result = run(data=data)
    assert result.state.num_skipped == np.isnan(result.losses).sum() > 0
    assert result.state.params == pytest.approx(DATA.mean(), abs=0.1)
    assert run(data=DATA * np.nan).status == Status.INVALID


def test_a_loss_that_is_still_falling_has_not_converged():
    assert run(data=DATA + 100).status == Status.MAX_STEPS


def test_an_optimizer_with_a_line_search_works():
    result = run(optimizer=optax.lbfgs(), data=DATA[:20], num_steps=5)
    assert result.state.params == pytest.approx(DATA[:20].mean(), abs=1e-4)


def test_batches_hold_distinct_aligned_rows_that_are_equally_likely():
    data = jnp.arange(10), -jnp.arange(10), jnp.arange(7), jnp.arange(3)
    draw = jax.jit(jax.vmap(lambda key: training.draw_batch(key, data, 4)))
    rows, negated, other, short = draw(jax.random.split(KEY, 4000))
    assert (np.diff(np.sort(rows), axis=1) > 0).all()
    assert (rows == -negated).all()
    assert (short == np.arange(3)).all()
    np.testing.assert_allclose(np.bincount(rows.ravel()) / 4000, 4 / 10, atol=0.03)
    np.testing.assert_allclose(np.bincount(other.ravel()) / 4000, 4 / 7, atol=0.03)


@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd, lambda f: jax.grad(jax.jit(f))])
def test_a_derivative_of_training_raises(differentiate):
    with pytest.raises(TypeError, match="test has no derivative"):
        differentiate(lambda shift: run(data=DATA + shift).state.params)(0.0)


def test_a_result_may_be_a_constant_of_a_differentiated_function():
    slope = jax.grad(lambda a: a * run(data=DATA + jax.lax.stop_gradient(a)).state.params)(0.0)
    assert slope == pytest.approx(DATA.mean(), abs=0.03)


def test_an_rbg_key_trains_and_is_not_reused():
    with jax.debug_key_reuse(True):
        state = training.init(jax.random.key(0, impl="rbg"), 0.0, ADAM, carry=0)
        assert run(state=state).state.params == pytest.approx(DATA.mean(), abs=0.03)


def test_slow_steps_are_taken_one_at_a_time_with_the_same_result(monkeypatch):
    expected, counts, run_block = run(num_steps=20), [], training._run_block

    def counted(update, state, data, count, batch_size):
        counts.append(count)
        return run_block(update, state, data, count, batch_size)

    monkeypatch.setattr(training, "_run_block", counted)
    monkeypatch.setattr(progress, "_BLOCK_SECONDS", 0)
    monkeypatch.setattr(progress, "_BLOCK_WORK", 2**10)
    np.testing.assert_array_equal(run(num_steps=20).losses, expected.losses)
    assert counts == [1] * 20


def test_bad_settings_are_named():
    with pytest.raises(ValueError, match="num_steps = 0"):
        run(num_steps=0)
    with pytest.raises(ValueError, match="optimizer is a float"):
        run(optimizer=0.1)
