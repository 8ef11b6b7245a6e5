import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

from fejax._base.networks import MLP, as_network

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


def test_linen_dropout_follows_the_key_and_batch_statistics_are_not_trained():
    layers = [linen.BatchNorm(use_running_average=True), linen.Dropout(0.5, deterministic=False)]
    network = as_network("net", linen.Sequential(layers), KEY, X)
    assert list(network.frozen) == ["batch_stats"]
    assert (network(X, key=KEY) != network(X, key=OTHER_KEY)).any()


def test_an_nnx_module_gives_its_own_output_and_its_dropout_follows_the_key():
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
    layer = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    np.testing.assert_allclose(as_network("net", layer, KEY, X)(X), layer(X))
    module = nnx.Sequential(layer, nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    network = as_network("net", module, KEY, X)
    call = jax.jit(lambda params, key: network.replace(params=params)(X, key=key))
    assert len(jax.tree.leaves(network.params)) == 2
    assert (call(network.params, KEY) != call(network.params, OTHER_KEY)).any()


def test_nnx_is_not_imported_for_other_networks():
    code = "import sys, fejax._base.networks; sys.exit('flax.nnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_function_without_weights_is_refused():
    with pytest.raises(ValueError, match=r"critic is a function.*\(apply, params\)"):
        as_network("critic", lambda w, x: x, KEY, X)
