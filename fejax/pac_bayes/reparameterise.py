"""A network's output on each example under that example's own draw of Gaussian weights.

Drawing every weight for every example would cost far more than the network does. But if ``W`` is
used once, in a product with one vector ``x``, the product is ``x·mean + √(x²·stddev²)·ε`` and can
be drawn in its place (local reparameterisation: Kingma, Salimans and Welling, 2015).

Such products are found at the top level of the jaxpr. Every other weight is drawn plainly, and
every other equation runs as it is, so the outputs have the same distribution for any network.
"""

import math
from collections import Counter
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.flatten_util import ravel_pytree

from fejax._base import programs, training
from fejax._base.callables import Traced, trace
from fejax._base.networks import Network
from fejax._base.numerics import positive_or_one
from fejax.core.gaussian import DiagonalGaussian


def trace_one_example(network: Network, x: Array) -> Traced:
    """``(params, key, row) -> output``. Alone in its batch, an example cannot affect another."""

    def output_of(params: Any, key: Array, row: Array) -> Array:
        output = network.replace(params=params)(row[None], key=key)
        if getattr(output, "shape", ())[:1] != (1,):
            raise ValueError(
                f"network returns shape {jax.tree.map(jnp.shape, output)} for a batch of 1. "
                "Return logits, or other predictions, as one array with a row for each example."
            )
        return output[0].astype(jnp.promote_types(output.dtype, jnp.float32))

    row = jax.ShapeDtypeStruct(x.shape[1:], x.dtype)
    return trace("network", output_of, network.params, training.plain_key(jax.random.key(0)), row)


def draw(
    forward: Traced,
    q: DiagonalGaussian,
    key: Array,
    row: Array,
    shared_key: Array | None = None,
    stretch: Array | None = None,
) -> Array:
    """``forward`` on one row, at weights from ``q``, or from one that is ``stretch`` times as wide.

    Rows with the same ``shared_key`` share the weights that are drawn plainly.
    """
    jaxpr, (plain, products) = forward.program.jaxpr, _plan(forward)
    own_key, network_key = jax.random.split(key)
    means = jax.tree.leaves(q.mean)
    given = *forward.constants, *means, network_key, row
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))
    # `q.stddev` would copy every leaf into one vector and back, in each training step.
    scales = jax.tree.leaves(jax.tree.broadcast(q.scale, q.mean))
    stddevs = {
        var: jnp.broadcast_to(scale, mean.shape).astype(mean.dtype)
        for var, scale, mean in zip(_weights(forward), scales, means, strict=True)
    }
    if shared_key is None:
        noise = _normals(own_key, [*plain, *products])
    else:
        noise = _normals(shared_key, plain) | _normals(own_key, [*products])
    if stretch is not None:
        noise = {var: stretch.astype(value.dtype) * value for var, value in noise.items()}
    for var in plain:
        values[var] += stddevs[var] * noise[var]

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        results = programs.evaluate(jaxpr, equation, *map(read, equation.invars))
        values.update(zip(equation.outvars, results, strict=True))
        for var in products.keys() & equation.outvars:
            a, b = (stddevs[v] if v is products[var] else read(v) for v in equation.invars)
            axes = equation.params["dimension_numbers"]
            variance = lax.dot_general(jnp.square(a), jnp.square(b), axes, precision="highest")
            stddev = jnp.where(variance == 0, 0, jnp.sqrt(positive_or_one(variance)))
            values[var] += stddev * noise[var]
    return read(jaxpr.outvars[0])


def width(forward: Traced) -> int:
    """The values that one example needs: its widest activation, and the noise of its draw."""
    plain, products = _plan(forward)
    inputs = forward.program.jaxpr.invars[-2:]
    return forward.program.width + sum(var.aval.size for var in (*inputs, *plain, *products))


def _weights(forward: Traced) -> list[Any]:
    """The inputs between the constants, which newer JAX lists too, and the key and the row."""
    jaxpr = forward.program.jaxpr
    return [*jaxpr.constvars, *jaxpr.invars][len(forward.constants) : -2]


def _plan(forward: Traced) -> tuple[list[Any], dict[Any, Any]]:
    """The weights to draw plainly; and each product to draw, with the weight that it stands for."""
    jaxpr, weights = forward.program.jaxpr, _weights(forward)
    atoms = [*jaxpr.outvars, *(atom for equation in jaxpr.eqns for atom in equation.invars)]
    uses = Counter(atom for atom in atoms if isinstance(atom, core.Var))
    products = {}
    for equation in filter(_is_exact_product, jaxpr.eqns):
        contracted, _ = equation.params["dimension_numbers"]
        for side in (0, 1):
            var, other = equation.invars[side], equation.invars[1 - side].aval
            is_vector = other.size == math.prod(other.shape[i] for i in contracted[1 - side])
            if is_vector and any(var is weight for weight in weights) and uses[var] == 1:
                products[equation.outvars[0]] = var
    return [var for var in weights if var not in products.values()], products


def _is_exact_product(equation: Any) -> bool:
    """Whether it is a matrix product that is not told to round its operands or its result."""
    return (
        equation.primitive is core.primitives.dot_general_p
        and len({atom.aval.dtype for atom in (*equation.invars, *equation.outvars)}) == 1
        and isinstance(equation.params["precision"], tuple | None)
    )


def _normals(key: Array, variables: list[Any]) -> dict[Any, Array]:
    """Noise in the shape of each, from one call: every call to the generator is slow to compile."""
    flat, unravel = ravel_pytree([jnp.zeros(var.aval.shape, var.aval.dtype) for var in variables])
    return dict(
        zip(variables, unravel(jax.random.normal(key, flat.shape, flat.dtype)), strict=True)
    )
