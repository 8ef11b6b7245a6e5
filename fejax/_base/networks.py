"""One form for a Flax linen module, a Flax NNX module and a plain ``apply(params, x)``."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from jax import Array

from fejax._base import callables
from fejax._base.callables import Traced, trace
from fejax._base.inputs import PyTree
from fejax._base.records import Record, static


class Network(Record):
    """A network as a pytree. Call it on a batch; `replace` its ``params`` to try other weights.

    Attributes:
        params: What is trained.
        frozen: Its other variables, such as batch statistics. They are never updated.
        definition: The linen module, the NNX graph definition or the function.
    """

    params: PyTree
    frozen: PyTree = dataclasses.field(repr=False)
    definition: Any = static(repr=False)

    def __call__(self, *inputs: Any, key: Array | None = None) -> Any:
        """The output. ``key`` feeds layers that are random, such as dropout."""
        return self.definition(self.params, *inputs)


class _Linen(Network):
    def __call__(self, *inputs: Any, key: Array | None = None) -> Any:
        # Any stream that a layer asks for falls back on "params".
        streams = None if key is None else {"params": key}
        return self.definition.apply({**self.frozen, "params": self.params}, *inputs, rngs=streams)


class _NNX(Network):
    def __call__(self, *inputs: Any, key: Array | None = None) -> Any:
        from flax import nnx

        frozen = self.frozen if key is None else _reseeded(self.frozen, key)
        return nnx.merge(self.definition, self.params, frozen, copy=True)(*inputs)


def _reseeded(state: PyTree, key: Array) -> PyTree:
    leaves, structure = jax.tree.flatten(state)
    fresh = [
        jax.random.split(jax.random.fold_in(key, i), leaf.shape)
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        else leaf
        for i, leaf in enumerate(leaves)
    ]
    return jax.tree.unflatten(structure, fresh)


def as_network(name: str, network: Any, key: Array, *examples: Any) -> Network:
    """Adapt what a user passed.

    Args:
        name: The argument's name, for errors.
        network: A linen module, which is initialised here; a pair of a linen module and its
            variables; an NNX module, which is left unchanged; or a pair ``(apply, params)``.
        key: The key of a linen module's initial weights.
        *examples: A batch of each input, or its `jax.ShapeDtypeStruct`.
    """
    if isinstance(network, Network):
        return network
    if isinstance(network, linen.Module):
        module = network

        def variables_from(key: Array) -> PyTree:
            return module.init(key, *(jnp.zeros(x.shape, x.dtype) for x in examples))

        network = module, _run(trace(name, variables_from, key), key)
    # Importing NNX fails beside some versions of JAX, and whoever holds its module has done so.
    nnx = sys.modules.get("flax.nnx")
    if nnx is not None and isinstance(network, nnx.Module):
        definition, params, frozen = nnx.split(network, nnx.Param, ...)
        return _NNX(params, frozen, definition)
    match network:
        case (linen.Module() as module, variables):
            frozen = dict(variables)
            return _Linen(frozen.pop("params", {}), frozen, module)
        case (apply, params) if callable(apply):
            return Network(params, None, apply)
    if isinstance(network, type):
        raise ValueError(f"{name} is the class {network.__name__}. Pass an instance of it.")
    raise ValueError(
        f"{name} is a {type(network).__name__}. Pass a Flax module, or a function with its "
        "weights as the pair `(apply, params)`."
    )


@callables.jit
def _run(fn: Traced, key: Array) -> PyTree:
    return fn(key)


class MLP(linen.Module):
    """The default network: dense layers of the given widths, of which the last is linear."""

    widths: Sequence[int]
    activation: str = "relu"  # Its name in `jax.nn`: those functions cannot be pickled.

    @linen.compact
    def __call__(self, x: Array) -> Array:
        for width in self.widths[:-1]:
            x = getattr(jax.nn, self.activation)(linen.Dense(width)(x))
        return linen.Dense(self.widths[-1])(x)
