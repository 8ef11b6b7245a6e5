import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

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
