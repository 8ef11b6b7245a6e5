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
from jax.tree_util import Partial

from fejax._base import programs, training
from fejax._base.callables import Traced, trace
from fejax._base.networks import Network, over_rows
from fejax._base.numerics import positive_or_one
from fejax.core.gaussian import DiagonalGaussian


def as_logits(output: Any, num_rows: int) -> Array:
    """A network's output, with one column for each class."""
    shape = getattr(output, "shape", None)
    if shape is None or len(shape) not in (1, 2) or shape[0] != num_rows:
        raise ValueError(
            f"network returns shape {jax.tree.map(jnp.shape, output)} for a batch of {num_rows}. "
            "Return logits of shape (rows, classes), or (rows,) for two classes."
        )
    output = output.reshape(num_rows, -1).astype(jnp.promote_types(output.dtype, jnp.float32))
    return output if output.shape[1] > 1 else jnp.pad(output, ((0, 0), (1, 0)))


def trace_one_example(network: Network, x: Array) -> Traced:
    """``(params, key, row) -> logits``. Alone in its batch, an example cannot affect another."""

    def logits(params: Any, key: Array, row: Array) -> Array:
        return as_logits(network.replace(params=params)(row[None], key=key), 1)[0]

    row = jax.ShapeDtypeStruct(x.shape[1:], x.dtype)
    return trace("network", logits, network.params, training.plain_key(jax.random.key(0)), row)


def batch_logits(forward: Traced, key: Array, q: DiagonalGaussian, x: Array) -> Array:
    """Logits to train on. Rows share those weights from ``q`` that must be drawn in full."""
    keys = jax.random.split(key, len(x) + 1)
    return jax.vmap(lambda own, row: _draw(forward, q, keys[0], own, row))(keys[1:], x)


def predict(forward: Traced, key: Array, q: DiagonalGaussian, x: Array) -> Array:
    """The label of each row, under its own draw from ``q``."""
    label = Partial(_label, forward, q)
    return over_rows("predict", label, training.plain_key(key), (x,), _width(forward))


def count_errors(
    forward: Traced, key: Array, q: DiagonalGaussian, fixed: Any, data: tuple, num_passes: int
) -> tuple[Array, Array]:
    """How often each example is mislabelled in so many draws from ``q``, and at fixed weights."""
    errors = Partial(_errors, forward, q, fixed, num_passes)
    # Passes take no memory, but a block of them must still end soon.
    return over_rows("certify", errors, key, data, _width(forward) * num_passes)


def _errors(
    forward: Traced,
    q: DiagonalGaussian,
    fixed: Any,
    num_passes: Array,
    key: Array,
    row: Array,
    label: Array,
) -> tuple[Array, Array]:
    def add_pass(i: Array, count: Array) -> Array:
        return count + (_label(forward, q, jax.random.fold_in(key, i + 1), row) != label)

    is_wrong = _most_likely(forward(fixed, jax.random.fold_in(key, 0), row)) != label
    return lax.fori_loop(0, num_passes, add_pass, jnp.zeros_like(label, jnp.int32)), is_wrong


def _label(forward: Traced, q: DiagonalGaussian, key: Array, row: Array) -> Array:
    return _most_likely(_draw(forward, q, None, key, row))


def _most_likely(logits: Array) -> Array:
    """It is −1, which is always wrong, if a logit is NaN."""
    return jnp.where(jnp.isnan(logits).any(), -1, logits.argmax())


def _width(forward: Traced) -> int:
    """What one example needs: its widest activation, itself, and the noise of its draw."""
    jaxpr = forward.program.jaxpr
    products = _single_products(forward)
    drawn = [var for var in _inputs(forward) if var not in products.values()]
    drawn += [jaxpr.eqns[index].outvars[0] for index in products]
    return forward.program.width + sum(var.aval.size for var in drawn)


def _draw(
    forward: Traced, q: DiagonalGaussian, shared_key: Array | None, key: Array, row: Array
) -> Array:
    """``forward`` on one row, at weights drawn from ``q``."""
    jaxpr = forward.program.jaxpr
    products = _single_products(forward)
    own_key, network_key = jax.random.split(key)
    given = *forward.constants, *jax.tree.leaves(q.mean), network_key, row
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))
    stddevs = dict(zip(_inputs(forward)[:-2], _stddevs(q), strict=True))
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


def _inputs(forward: Traced) -> list[Any]:
    """The weights, the key and the row. Newer JAX lists the constants among the inputs too."""
    jaxpr = forward.program.jaxpr
    return [*jaxpr.constvars, *jaxpr.invars][len(forward.constants) :]


def _stddevs(q: DiagonalGaussian) -> list[Array]:
    # `q.stddev` would copy every leaf into one vector and back, in each training step.
    pairs = zip(*map(jax.tree.leaves, (jax.tree.broadcast(q.scale, q.mean), q.mean)), strict=True)
    return [jnp.broadcast_to(scale, mean.shape).astype(mean.dtype) for scale, mean in pairs]


def _single_products(forward: Traced) -> dict[int, Any]:
    """The weights whose one use is a product with one vector, by the index of that equation."""
    jaxpr = forward.program.jaxpr
    atoms = [*jaxpr.outvars, *(atom for equation in jaxpr.eqns for atom in equation.invars)]
    uses = Counter(atom for atom in atoms if isinstance(atom, core.Var))
    weights = {var for var in _inputs(forward)[:-2] if uses[var] == 1}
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
