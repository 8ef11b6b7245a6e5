import gc
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.custom_batching import custom_vmap

from fejax import optim
from fejax._base import callables
from fejax._base.callables import trace

X = jnp.ones(3)
apply = jax.jit(lambda fn, x: fn(x))
differentiate = jax.jit(lambda fn, x: jax.grad(fn)(x))


def run(fn, *args):
    return float(apply(trace("fn", fn, X, args=args), X))


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit, jax.checkpoint])
@pytest.mark.parametrize("make", [float, np.float32, np.ones(3).__mul__, X.__mul__])
def test_a_changed_global_is_never_stale(wrap, make):
    def fn(x):
        return wrap(lambda x: jnp.sum(x * value))(x)

    value = make(2)
    assert run(fn) == 6
    value = make(5)
    assert run(fn) == 15


def test_an_array_changed_in_place_is_never_stale():
    data = np.ones(3, "f")

    def fn(x):
        return jax.lax.cond(x[0] > 0, lambda: x @ data, lambda: 0.0)

    assert run(fn) == 3
    data[0] = 5
    assert run(fn) == 7


def test_new_functions_and_new_data_do_not_compile_again(compilations):
    def closure(data):
        return lambda x, scale: scale * x @ data

    assert run(closure(np.ones(3)), 1.0) == 3
    after_first = compilations()
    assert run(closure(np.arange(3.0)), 2.0) == 6
    assert compilations() == after_first > 0


def test_args_may_be_settings_pandas_objects_and_pytree_functions():
    def fn(x, count, mode, series, scaled):
        return getattr(jnp, mode)(scaled(x * series)[:count])

    assert run(fn, 2, "sum", pd.Series([1, 2, 3]), jax.tree_util.Partial(jnp.multiply, 2.0)) == 6


def test_args_must_be_a_tuple():
    with pytest.raises(ValueError, match="args must be a tuple"):
        trace("fn", jnp.dot, X, args=X)


def test_args_may_be_lists_and_frames_of_mixed_types():
    frame = pd.DataFrame({"count": [1, 2, 3], "flag": [True, False, True]})
    assert run(lambda x, rows, weights: x @ rows @ weights, frame, [1, 10]) == 26


@pytest.mark.parametrize("mode", ["jvp", "vjp"])
@pytest.mark.parametrize("make", [float, np.ones(3).__mul__, X.__mul__])
def test_a_global_that_only_a_derivative_rule_reads_is_never_stale(mode, make, compilations):
    if mode == "jvp":
        identity = jax.custom_jvp(lambda x: 1.0 * x)
        identity.defjvps(lambda dx, _, x: slope * dx)
    else:
        identity = jax.custom_vjp(lambda x: 1.0 * x)
        identity.defvjp(lambda x: (1.0 * x, None), lambda _, dy: (slope * dy,))

    def gradient():
        return differentiate(trace("fn", lambda x: identity(x).sum(), X), X).tolist()

    slope = make(2)
    assert gradient() == [2] * 3
    before = compilations()
    assert gradient() == [2] * 3
    assert compilations() == before
    slope = make(5)
    assert gradient() == [5] * 3


def test_functions_that_differ_only_in_a_callback_get_their_own_minimisers():
    def distance_to(c):
        def on_host(fn, shape, w):
            like = jax.ShapeDtypeStruct(shape, w.dtype)
            return jax.pure_callback(lambda w: np.float32(fn(np.asarray(w))), like, w)

        square = jax.custom_jvp(lambda w: on_host(lambda w: ((w - c) ** 2).sum(), (), w))
        square.defjvps(lambda dw, _, w: on_host(lambda w: 2 * (w - c), (3,), w) @ dw)
        return square

    for c in np.array([[0.7, 0.2, 0.1], [0.1, 0.2, 0.7]]):
        np.testing.assert_allclose(optim.minimize(distance_to(c), X / 3).params, c, atol=1e-4)


def with_slope(slope, inner=lambda x: x):
    identity = jax.custom_jvp(lambda x: 1.0 * x)
    identity.defjvps(lambda dx, _, x: slope * inner(x) * dx)
    return identity


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, lambda fn: partial(jax.lax.map, fn)])
def test_functions_that_differ_only_in_an_inner_rule_get_their_own_gradients(wrap):
    for slope in (2.0, 5.0):
        fn = wrap(with_slope(slope))
        traced = trace("fn", lambda x, fn=fn: fn(x).sum(), X)
        assert differentiate(traced, X).tolist() == [slope] * 3


def test_functions_that_differ_only_in_a_second_derivative_get_their_own():
    curvature = jax.jit(lambda fn: jax.grad(jax.grad(fn))(1.0))
    for slope in (2.0, 5.0):
        assert curvature(trace("fn", with_slope(1.0, with_slope(slope)), 1.0)) == slope


def test_functions_that_differ_only_in_a_batching_rule_get_their_own():
    batched = jax.jit(lambda fn: jax.vmap(fn)(X))
    for scale in (2.0, 5.0):
        identity = custom_vmap(lambda x: 1.0 * x)
        identity.def_vmap(lambda size, is_batched, x, scale=scale: (scale * x, True))
        assert batched(trace("fn", identity, 1.0)).tolist() == [scale] * 3


def test_closed_over_floats_are_data(compilations):
    counts = []
    for value in (0.0, 0.5, 1.0, 2.0, np.float32(3.5), np.float64(-1)):
        assert run(lambda x, value=value: jnp.sum(jax.nn.relu(x) * value + 1)) == 3 * value + 3
        counts.append(compilations())
    assert counts[0] == counts[-1] > 0


def test_a_rule_that_only_works_forward_may_be_applied_to_constant_data():
    @jax.custom_jvp
    def doubled(x):
        return 2 * x

    def by_loop(dx, _, x):
        return jax.lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, 2 * s[1]), (0, dx))[1]

    doubled.defjvps(by_loop)
    traced = trace("fn", lambda x, data: x @ doubled(data), X, args=(X,))
    assert differentiate(traced, X).tolist() == [2] * 3


def test_only_the_latest_programs_stay_compiled():
    kernel, backend = callables.jit(lambda fn, x: fn(x)), X.device.client
    before = len(backend.live_executables())
    for power in range(1, 60):
        traced = trace("fn", lambda x, power=power: jnp.sum((2 * x) ** power), X)
        assert kernel(traced, X) == 3 * 2.0**power
    gc.collect()
    assert 0 < len(backend.live_executables()) - before < 30


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit, jax.checkpoint])
def test_the_width_of_a_program_counts_what_inner_calls_make(wrap):
    assert trace("fn", wrap(lambda x: (x * jnp.ones((500, 1))).sum()), X).program.width == 1500


def test_args_that_label_the_same_rows_are_matched_and_others_are_left():
    first = pd.Series([1.0, 2.0, 3.0], list("abc"))
    other = pd.Series([100.0, 0.0, 0.0], list("zyx"))
    assert run(lambda x, a, b, c: a @ b + a @ c, first, first[::-1], other) == 114
