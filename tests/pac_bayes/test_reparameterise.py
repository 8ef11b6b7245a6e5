"""The draws that certificates rest on, against plain draws of all the weights by NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax
from scipy.stats import ks_2samp

from fejax import DiagonalGaussian
from fejax._base.networks import as_network
from fejax.pac_bayes import reparameterise
from tests._base import modules

KEY, NUM_DRAWS = jax.random.key(0), 20_000
VECTOR, SEQUENCE = np.float32([[1.0, -0.7]]), np.float32([[[1.0, -0.7], [0.9, -0.4], [0.2, 1.0]]])


@jax.custom_jvp
def squared_product(x, w):
    return x @ w**2


@jax.custom_vjp
def rounded_product(x, w):
    return x @ jnp.round(w)


squared_product.defjvp(lambda p, t: (squared_product(*p), p[0] @ t[1]))
rounded_product.defvjp(lambda x, w: (rounded_product(x, w), (x, w)), lambda saved, g: saved)


def function(apply):
    return lambda: (lambda w, x: apply(x, *w), [np.eye(2, dtype="f")] * 2)


def headed(*layers):
    """A dense layer follows, so that both kinds of draw occur in one network."""
    return linen.Sequential([*layers, lambda x: x.reshape(1, -1), linen.Dense(2)])


def nnx_layers():
    nnx = modules.nnx()
    rngs = nnx.Rngs(0)
    tied = nnx.Linear(2, 2, rngs=rngs)
    return nnx.Sequential(tied, nnx.LayerNorm(2, rngs=rngs), tied, nnx.Linear(2, 2, rngs=rngs))


def tied_module():
    layer = linen.Dense(2)
    return headed(layer, jnp.tanh, layer)


def nested(x, a, b):
    gate = lax.cond(x.sum() > 0, lambda: jax.checkpoint(jnp.dot)(x, a), lambda: x)
    return gate * jax.jit(jnp.dot)(x @ a, b)


def scanned(x, a, b):
    return lax.scan(lambda h, _: (h @ a, None), x @ b, length=2)[0]


def norms():
    return headed(linen.BatchNorm(), linen.GroupNorm(1), linen.LayerNorm(), linen.RMSNorm())


def cell():
    return linen.Sequential([lambda x: (x, x), linen.GRUCell(2), lambda carry, y: y])


# Each network, its input, and the number of products that may be drawn in place of their weights.
QUICK = {
    "dense": (lambda: headed(linen.Dense(2), jnp.tanh), VECTOR, 2),
    "reused": (function(lambda x, a, b: jnp.tanh(x @ a) @ a @ b), VECTOR, 1),
    "dense on a sequence": (lambda: linen.Dense(2, use_bias=False), SEQUENCE, 0),
}
SLOW = {
    "conv": (lambda: headed(linen.Conv(2, 2)), SEQUENCE, 1),
    "transposed conv": (lambda: linen.ConvTranspose(1, (2,), (2,)), SEQUENCE, 0),
    "grouped conv": (lambda: linen.Conv(2, 2, feature_group_count=2), SEQUENCE, 0),
    "embedding": (lambda: headed(linen.Embed(3, 2)), np.int32([[2, 0, 2]]), 1),
    "attention": (lambda: linen.MultiHeadAttention(2), SEQUENCE, 0),
    "normalisation": (norms, SEQUENCE, 1),
    "one step of a cell": (cell, VECTOR, 6),
    "recurrent": (lambda: linen.RNN(linen.LSTMCell(2)), SEQUENCE, 0),
    "tied module": (tied_module, VECTOR, 1),
    "nnx": (nnx_layers, VECTOR, 1),
    "transposed": (function(lambda x, a, b: (b @ (x @ a.T)[0])[None]), VECTOR, 1),
    "tied to its transpose": (function(lambda x, a, b: x @ a @ a.T), VECTOR, 0),
    "multiplied": (function(lambda x, a, b: x @ (a @ b)), VECTOR, 0),
    "contracted": (function(lambda x, a, b: x * jnp.tensordot(a, b)), VECTOR, 1),
    "squared": (function(lambda x, a, b: x * jnp.tensordot(a, a)), VECTOR, 0),
    "batched": (function(lambda x, a, b: jnp.einsum("ij,ij->i", a, b + x)[None]), VECTOR, 0),
    "scan": (function(scanned), VECTOR, 1),
    "remat, jit and cond": (function(nested), VECTOR, 0),
    "rules": (function(lambda x, a, b: rounded_product(squared_product(x, a), b)), VECTOR, 0),
    "narrow": (
        function(lambda x, a, b: lax.dot(x, a, preferred_element_type="bfloat16")),
        VECTOR,
        0,
    ),
}


def compare(make, x):
    """The least p-value that outputs, and their sums, differences and products, are alike."""
    rng = np.random.default_rng(0)
    network = as_network("network", make(), KEY, x)
    mean = jax.tree.map(lambda w: np.float32(rng.normal(0, 0.5, w.shape)), network.params)
    scale = jax.tree.map(lambda w: np.float32(rng.uniform(0.1, 1, w.shape)), mean)
    forward = reparameterise.trace_one_example(network, x)
    draw = partial(reparameterise.draw, forward, DiagonalGaussian(mean, scale), row=x[0])
    found = jax.jit(jax.vmap(draw))(jax.random.split(KEY, NUM_DRAWS))
    weights = jax.tree.map(lambda m, s: rng.normal(m, s, (NUM_DRAWS, *m.shape)), mean, scale)
    plain = jax.jit(jax.vmap(lambda w: network.replace(params=w)(x)))(weights)

    def features(outputs):
        a = np.float64(outputs).reshape(NUM_DRAWS, -1)
        return np.hstack([a, *(f(a[:, :1], a[:, 1:]) for f in (np.add, np.subtract, np.multiply))])

    tests = ks_2samp(features(found), features(plain), method="asymp")
    return tests.pvalue.min(), len(reparameterise._plan(forward)[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]
)
def test_outputs_are_distributed_as_under_plain_draws(name):
    make, x, expected = (QUICK | SLOW)[name]
    p_value, num_products = compare(make, x)
    assert p_value > 1e-4
    assert num_products == expected


def test_the_comparison_sees_a_product_that_should_not_have_been_drawn(monkeypatch):
    def every_product(forward):
        products = filter(reparameterise._is_exact_product, forward.program.jaxpr.eqns)
        return [], {equation.outvars[0]: equation.invars[1] for equation in products}

    monkeypatch.setattr(reparameterise, "_plan", every_product)
    assert compare(*QUICK["dense on a sequence"][:2])[0] < 1e-20
