"""A network's output on each example under that example's own draw of Gaussian weights.

Drawing every weight for every example would cost far more than the network does. But if a matrix
is used once, in a product with one vector, then that product is Gaussian with independent entries
of known mean and variance, and can be drawn in its place. Such matrices are found in the jaxpr of
the network on one example, so the outputs have exactly the same distribution for any network.
"""

import math
from collections import Counter
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.flatten_util import ravel_pytree

from fejax._base import callables, programs
from fejax._base.blocks import block_rows
from fejax._base.callables import Traced, trace
from fejax._base.networks import Network
from fejax._base.numerics import positive_or_one
from fejax._base.rows import map_rows
from fejax.core.gaussian import DiagonalGaussian


def trace_one_example(network: Network, x: Array) -> Traced:
    """``(params, key, row) -> logits``. Alone in its batch, an example cannot affect another."""

    def logits(params: Any, key: Array, row: Array) -> Array:
        output = network.replace(params=params)(row[None], key=key)
        shape = getattr(output, "shape", None)
        if shape is None or len(shape) not in (1, 2) or shape[0] != 1:
            raise ValueError(
                f"network returns shape {jax.tree.map(jnp.shape, output)} for a batch of 1 row. "
                "Return logits of shape (rows, classes), or (rows,) for two classes."
            )
        output = output.reshape(-1).astype(jnp.promote_types(output.dtype, jnp.float32))
        return output if output.size > 1 else jnp.pad(output, (1, 0))

    row = jax.ShapeDtypeStruct(x.shape[1:], x.dtype)
    return trace("network", logits, network.params, jax.random.key(0), row)


def fixed_logits(forward: Traced, key: Array, params: Any, x: Array) -> Array:
    """The logits of each row at one value of the weights. ``key`` feeds layers such as dropout."""
    return jax.vmap(forward, (None, 0, 0))(params, jax.random.split(key, len(x)), x)


def batch_logits(forward: Traced, key: Array, q: DiagonalGaussian, x: Array) -> Array:
    """Logits to train on. Rows share those weights from ``q`` that must be drawn in full."""
    keys = jax.random.split(key, len(x) + 1)
    return jax.vmap(lambda own, row: _draw(forward, q, keys[0], own, row))(keys[1:], x)


@callables.jit
def predict(forward: Traced, key: Array, weights: DiagonalGaussian | Any, x: Array) -> Array:
    """The label of each row, under fixed weights or under its own draw from a Gaussian.

    It is −1, which is always wrong, if a logit is NaN.
    """

    def label(example: tuple[Array, Array]) -> Array:
        is_random = isinstance(weights, DiagonalGaussian)
        logits = (
            _draw(forward, weights, None, *example) if is_random else forward(weights, *example)
        )
        return jnp.where(jnp.isnan(logits).any(), -1, logits.argmax())

    jaxpr = forward.program.jaxpr
    products = _single_products(jaxpr)
    rows = block_rows(sum(var.aval.size for var in jaxpr.invars if var not in products.values()))
    return map_rows(label, (jax.random.split(key, len(x)), x), rows)


def _draw(
    forward: Traced, q: DiagonalGaussian, shared_key: Array | None, key: Array, row: Array
) -> Array:
    """``forward`` on one row, at weights drawn from ``q``."""
    jaxpr = forward.program.jaxpr
    products = _single_products(jaxpr)
    own_key, network_key = jax.random.split(key)
    values = dict(zip(jaxpr.constvars, forward.constants, strict=True))
    values.update(zip(jaxpr.invars, [*jax.tree.leaves(q.mean), network_key, row], strict=True))
    stddevs = dict(zip(_weights(jaxpr), _stddevs(q), strict=True))
    whole = [var for var in stddevs if var not in products.values()]
    outputs = [jaxpr.eqns[index].outvars[0] for index in products]
    if shared_key is None:
        noise = _normals(own_key, whole + outputs)
    else:
        noise = _normals(shared_key, whole) | _normals(own_key, outputs)
    for var in whole:
        values[var] += stddevs[var] * noise[var]

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for index, equation in enumerate(jaxpr.eqns):
        operands = [read(atom) for atom in equation.invars]
        results = programs.evaluate(jaxpr, equation, *operands)
        if index in products:
            var = products[index]
            spread = _product_stddev(equation, operands, var, stddevs[var])
            results[0] += spread.astype(results[0].dtype) * noise[equation.outvars[0]]
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars[0])


def _weights(jaxpr: Any) -> list[Any]:
    """Every input but the key and the row."""
    return jaxpr.invars[:-2]


def _stddevs(q: DiagonalGaussian) -> list[Array]:
    # `q.stddev` would copy every leaf into one vector and back, in each training step.
    pairs = zip(*map(jax.tree.leaves, (jax.tree.broadcast(q.scale, q.mean), q.mean)), strict=True)
    return [jnp.broadcast_to(scale, mean.shape).astype(mean.dtype) for scale, mean in pairs]


def _single_products(jaxpr: Any) -> dict[int, Any]:
    """The weights whose one use is a product with one vector, by the index of that equation."""
    atoms = [*jaxpr.outvars, *(atom for equation in jaxpr.eqns for atom in equation.invars)]
    uses = Counter(atom for atom in atoms if isinstance(atom, core.Var))
    weights = {var for var in _weights(jaxpr) if uses[var] == 1}
    products = {}
    for index, equation in enumerate(jaxpr.eqns):
        if equation.primitive is not core.primitives.dot_general_p:
            continue
        contracted, _ = equation.params["dimension_numbers"]
        for side in (1, 0):
            var, other = equation.invars[side], equation.invars[1 - side].aval
            is_vector = other.size == math.prod(other.shape[i] for i in contracted[1 - side])
            is_weight = isinstance(var, core.Var) and var in weights
            if is_weight and is_vector and other.dtype == var.aval.dtype:
                products[index] = var
                break
    return products


def _product_stddev(equation: Any, operands: list, weight: Any, stddev: Array) -> Array:
    left, right = [
        jnp.square(stddev if atom is weight else value)
        for atom, value in zip(equation.invars, operands, strict=True)
    ]
    total = lax.dot_general(left, right, equation.params["dimension_numbers"], precision="highest")
    return jnp.where(total == 0, 0, jnp.sqrt(positive_or_one(total)))


def _normals(key: Array, variables: list[Any]) -> dict[Any, Array]:
    """Noise in the shape of each, from one call: every call to the generator is slow to compile."""
    flat, unravel = ravel_pytree([jnp.zeros(var.aval.shape, var.aval.dtype) for var in variables])
    return dict(
        zip(variables, unravel(jax.random.normal(key, flat.shape, flat.dtype)), strict=True)
    )
