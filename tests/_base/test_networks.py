import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

from fejax._base.callables import trace
from fejax._base.networks import MLP, Mode, as_network, measured, over_rows
from tests._base import modules

KEY, OTHER_KEY = jax.random.key(0), jax.random.key(1)
X = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)


def test_a_linen_module_is_initialised_as_flax_would():
    module = MLP((4, 2))
    variables = module.init(KEY, X)
    for given in (module, (module, variables)):
        network = pickle.loads(pickle.dumps(as_network("net", given, KEY, X)))
        np.testing.assert_allclose(network(X), module.apply(variables, X), atol=1e-6)


def test_a_plain_function_is_differentiated_in_its_weights():
    network = as_network("net", (lambda w, x: x @ w, jnp.ones(3)), KEY, X)
    gradient = jax.jit(jax.grad(lambda network: network(X).sum()))(network)
    np.testing.assert_allclose(gradient.params, X.sum(0), rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("style", modules.STYLES)
def test_statistics_and_dropout_act_only_in_training(style):
    network = as_network("net", modules.STYLES[style](3), KEY, X)
    state = network.state(X)
    assert len(state) == 2

    @jax.jit
    def outputs(key):
        trained, after = network.run(Mode.TRAIN, key, X)
        return trained, jax.tree.leaves(after), network.with_state(after)(X, key=key)

    trained, (mean, variance), evaluated = outputs(KEY)
    is_kept = trained != 0
    assert 0 < is_kept.sum() < X.size
    assert (is_kept != (outputs(OTHER_KEY)[0] != 0)).any()
    standard = (X - X.mean(0)) / X.std(0)
    np.testing.assert_allclose(trained, is_kept * standard / (1 - modules.RATE), atol=1e-4)
    np.testing.assert_allclose(mean, 0.01 * X.mean(0), rtol=1e-4)
    np.testing.assert_allclose(variance, 0.99 + 0.01 * X.var(0), rtol=1e-5)
    np.testing.assert_allclose(evaluated, (X - mean) / variance**0.5, rtol=1e-4)
    np.testing.assert_allclose(network(X), X, rtol=1e-4)
    _, exact = jax.jit(lambda: network.run(Mode.MEASURE, KEY, X))()
    np.testing.assert_allclose(jax.tree.leaves(exact), [X.mean(0), X.var(0)], rtol=1e-4)


@pytest.mark.parametrize("make", [modules.frozen_linen, modules.frozen_nnx])
def test_layers_that_are_fixed_in_evaluation_mode_stay_so(make):
    network = as_network("net", make(3), KEY, X)
    output, state = network.run(Mode.TRAIN, KEY, X)
    assert state == network.state(X) == {}
    np.testing.assert_allclose(output, X, rtol=1e-4)


def test_dropout_inside_attention_is_off_outside_training():
    module, x = linen.MultiHeadAttention(1, dropout_rate=0.5), X[None]
    network = as_network("net", module, KEY, x)
    expected = module.apply({"params": network.params}, x, deterministic=True)
    np.testing.assert_allclose(jax.jit(lambda: network(x))(), expected, atol=1e-5)
    assert abs(jax.jit(lambda: network.run(Mode.TRAIN, KEY, x))()[0] - expected).max() > 0.1


def test_sown_values_are_not_state():
    class Sowing(linen.Module):
        @linen.compact
        def __call__(self, x):
            self.sow("losses", "total", x.sum())
            return linen.Dense(1)(x)

    assert as_network("net", Sowing(), KEY, X).state(X) == {}


def test_an_nnx_module_gives_its_own_output_and_is_left_unchanged():
    nnx = modules.nnx()
    layer = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    np.testing.assert_allclose(as_network("net", layer, KEY, X)(X), layer(X))
    module = modules.STYLES["nnx"](3)
    network = as_network("net", module, KEY, X)
    network.run(Mode.MEASURE, KEY, X), network(X)
    norm = module.layers[0]
    assert (type(norm), norm.momentum, norm.use_running_average) == (nnx.BatchNorm, 0.99, False)
    np.testing.assert_array_equal(norm.mean[...], 0)


def test_final_statistics_are_those_of_the_data():
    data = jnp.asarray(np.random.default_rng(1).normal(100, 10, (1000, 3)), jnp.float32)
    network = as_network("net", linen.BatchNorm(), KEY, X)
    state = measured(
        lambda key, x: network.run(Mode.MEASURE, key, x)[1], network.state(X), KEY, data, 128
    )
    np.testing.assert_allclose(jax.tree.leaves(state), [data.mean(0), data.var(0)], rtol=0.04)


def test_a_sweep_of_networks_answers_for_each_member():
    sweep = jax.vmap(lambda key: as_network("net", MLP((3,)), key, X))(jax.random.split(KEY, 3))
    kernels = np.asarray(sweep.params["Dense_0"]["kernel"])
    np.testing.assert_allclose(pickle.loads(pickle.dumps(sweep))(X), X @ kernels, atol=1e-5)
    np.testing.assert_allclose(sweep[1](X), X @ kernels[1], atol=1e-5)


def test_rows_get_the_same_keys_in_a_direct_call_as_in_one_kernel():
    fn = trace("fn", lambda key, x: x + jax.random.uniform(key), KEY, 0.0)

    def noisy(x):
        return over_rows("test", fn, KEY, (x,), 2**21)

    x = jnp.arange(11.0)
    np.testing.assert_array_equal(noisy(x), jax.jit(noisy)(x))
    np.testing.assert_array_equal(np.floor(noisy(x)), x)
    assert len(np.unique(noisy(x) - x)) == 11


def test_nnx_is_not_imported_for_other_networks():
    code = "import sys, fejax._base.networks; sys.exit('flax.nnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_function_without_weights_is_refused():
    with pytest.raises(ValueError, match=r"critic is a function.*\(apply, params\)"):
        as_network("critic", lambda w, x: x, KEY, X)
