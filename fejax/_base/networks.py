"""One form for a Flax linen module, a Flax NNX module and a plain ``apply(params, x)``.

A module is told whether it is training through the flags in `_FLAGS`, as attributes or as arguments
of its methods, at any depth. Outside training, every flag is overruled. In training, those left
open are filled in, and a layer that is fixed in evaluation mode stays so, as a pretrained one may.
"""

import dataclasses
import enum
import inspect
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, wraps
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from jax import Array, lax

from fejax._base import callables, progress, training
from fejax._base.callables import Traced, trace
from fejax._base.inputs import PyTree
from fejax._base.numerics import is_traced
from fejax._base.platform import block_rows
from fejax._base.records import static
from fejax._base.results import Result, per_member
from fejax._base.rows import map_rows
from fejax._base.sharding import is_spread
from fejax._base.stored import by_name

type Variables = dict[str, Array]
"""The variables that a network changes in training, such as batch statistics, by their paths."""

# Each flag's value in training.
_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "update_stats": True,
    "deterministic": False,
    "use_running_average": False,
}
# The batches over which the final statistics are measured.
_MEASURED_BATCHES = 64
# A block of rows holds no larger array than this, unless one row does.
_MOST_VALUES = 2**25
# A product takes about as long over this many weights as other operations do over one value.
_WEIGHTS_PER_VALUE = 32


class Mode(enum.Enum):
    """To ``MEASURE`` is to ``TRAIN`` with batch statistics that forget all earlier batches."""

    EVALUATE = enum.auto()
    TRAIN = enum.auto()
    MEASURE = enum.auto()


class Network(Result):
    """A network as a pytree. Call it on a batch; `replace` its ``params`` to try other weights.

    Attributes:
        params: What is trained by gradients.
        frozen: Its other variables, such as batch statistics. Calling it never changes them.
        definition: The linen module, the NNX graph definition or the function.
    """

    params: PyTree
    frozen: PyTree = dataclasses.field(repr=False)
    definition: Any = static(repr=False)
    # The rank of the first array of weights. In a sweep, that array has further axes in front.
    _ndim: int = static(default=-1, repr=False)

    def __post_init__(self) -> None:
        if self._ndim < 0:
            object.__setattr__(self, "_ndim", len(self._first_shape()))

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)
        self.__post_init__()

    def _first_shape(self) -> tuple[int, ...]:
        return np.shape(next(iter(jax.tree.leaves(self.params)), 0))

    @property
    def sweep_shape(self) -> tuple[int, ...]:
        shape = self._first_shape()
        return shape[: max(len(shape) - self._ndim, 0)]

    @per_member
    def __call__(self, *inputs: Any, key: Array | None = None) -> Any:
        """The output in evaluation mode. ``key`` feeds layers that are random even then."""
        return self._apply(Mode.EVALUATE, key, inputs)[0]

    def run(self, mode: Mode, key: Array | None, *inputs: Any) -> tuple[Any, Variables]:
        """The output, and the state after this batch."""
        output, frozen = self._apply(mode, key, inputs)
        before, after = _by_path(self.frozen), _by_path(frozen)
        return output, {
            path: lax.stop_gradient(after[path].astype(leaf.dtype))
            for path, leaf in before.items()
            if after.get(path, leaf) is not leaf and np.shape(after[path]) == np.shape(leaf)
        }

    def state(self, *examples: Any) -> Variables:
        """The variables that training on batches like these would change."""
        if not (variables := _by_path(self.frozen)):
            return {}
        run = partial(self.run, Mode.TRAIN)
        changed = jax.eval_shape(lambda *batch: run(jax.random.key(0), *batch)[1], *examples)
        return {path: variables[path] for path in changed}

    def with_state(self, state: Variables) -> Self:
        """A copy with these variables in place of its own."""
        frozen = jax.tree.map_with_path(
            lambda path, leaf: state.get(jax.tree_util.keystr(path), leaf), self.frozen
        )
        return self.replace(frozen=frozen)

    def _apply(self, mode: Mode, key: Array | None, inputs: tuple) -> tuple[Any, PyTree]:
        """The output, and what has become of ``frozen``."""
        return self.definition(self.params, *inputs), None


class _Linen(Network):
    def _apply(self, mode: Mode, key: Array | None, inputs: tuple) -> tuple[Any, PyTree]:
        # Any other stream that a layer asks for falls back on "params".
        streams = None if key is None else {"params": key, "dropout": jax.random.fold_in(key, 0)}
        variables = {**self.frozen, "params": self.params}
        # Never empty in training, since `linen.jit` tells the modes apart by it.
        mutable = [] if mode is Mode.EVALUATE else ["batch_stats", *self.frozen]
        with _linen_mode(mode):
            return self.definition.apply(variables, *inputs, rngs=streams, mutable=mutable)


class _NNX(Network):
    def _apply(self, mode: Mode, key: Array | None, inputs: tuple) -> tuple[Any, PyTree]:
        from flax import nnx

        frozen = self.frozen if key is None else _reseeded(self.frozen, key)
        module = nnx.merge(self.definition, self.params, frozen, copy=True)
        for _, layer in list(nnx.iter_graph(module)):
            if isinstance(layer, nnx.Module):
                vars(layer).update(_attributes(mode, layer))
                if callable(layer):
                    object.__setattr__(layer, "__class__", _nnx_class(mode, type(layer)))
        # From Flax 0.12.13, a `Sequential` hands its layers whichever keywords they name.
        names = inspect.signature(module.__call__).parameters
        takes_streams = "rngs" in names or isinstance(module, nnx.Sequential)
        streams = {"rngs": nnx.Rngs(0 if key is None else key)} if takes_streams else {}
        output = module(*inputs, **streams)
        return output, nnx.state(module, nnx.Not(nnx.Any(nnx.Param, nnx.RngState)))


def _by_path(tree: PyTree) -> Variables:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path): leaf for path, leaf in leaves if hasattr(leaf, "dtype")}


def _attributes(mode: Mode, layer: Any) -> dict[str, Any]:
    """The attributes of a layer that ``mode`` overrules, with their new values."""
    own = vars(layer)
    if mode is Mode.EVALUATE:
        return {name: not on for name, on in _FLAGS.items() if own.get(name) is on}
    is_batch_norm = "momentum" in own and "use_running_average" in own
    return {"momentum": 0.0} if is_batch_norm and mode is Mode.MEASURE else {}


def _call(mode: Mode, layer: Any, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A layer's bound method, with the flags among its arguments set for ``mode``."""
    signature = inspect.signature(method)
    if not (names := _FLAGS.keys() & signature.parameters.keys()):
        return method(*args, **kwargs)
    call = signature.bind_partial(*args, **kwargs)
    for name in names:
        if call.arguments.get(name) is not None:
            is_ours = mode is Mode.EVALUATE
        else:  # Flax refuses a flag that is given both to the constructor and to the call.
            default = signature.parameters[name].default
            is_ours = vars(layer).get(name) is None or default is not None
        if is_ours:
            call.arguments[name] = _FLAGS[name] != (mode is Mode.EVALUATE)
    return method(*call.args, **call.kwargs)


def _linen_mode(mode: Mode) -> Any:
    """A context in which every linen module runs in ``mode``."""

    def intercept(method: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
        own, changes = vars(context.module), _attributes(mode, context.module)
        before = {name: own[name] for name in changes}
        own.update(changes)
        try:
            return _call(mode, context.module, method, *args, **kwargs)
        finally:
            own.update(before)

    return linen.intercept_methods(intercept)


@lru_cache(256)
def _nnx_class(mode: Mode, cls: Any) -> type:
    """A class whose calls run in ``mode``. NNX has no interceptors, and `eval` sets no argument."""
    if not _FLAGS.keys() & inspect.signature(cls.__call__).parameters.keys():
        return cls

    @wraps(cls.__call__)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _call(mode, self, partial(cls.__call__, self), *args, **kwargs)

    return type(cls)(cls.__name__, (cls,), {"__call__": call})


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
        # A fresh module has no statistics to protect, so its constructor's `train=False` is lifted.
        own = vars(network)
        flags: Any = {name: on for name, on in _FLAGS.items() if own.get(name) is (not on)}
        module = network.clone(**flags) if flags else network

        def variables_from(key: Array) -> PyTree:
            with _linen_mode(Mode.TRAIN):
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


def measured(
    measure: Callable[[Array, PyTree], PyTree],
    state: PyTree,
    key: Array,
    data: PyTree,
    batch_size: int,
) -> PyTree:
    """The final state: the mean of ``measure(key, batch)``, a run in `Mode.MEASURE`, over batches.

    A running average still remembers its start and earlier weights, above all after a short run.
    """
    if not jax.tree.leaves(state):
        return state

    def of_batch(key: Array, index: Array) -> PyTree:
        rows_key, key = jax.random.split(key)
        return measure(key, training.draw_batch(rows_key, data, batch_size))

    def mean(old: Array, values: Array) -> Array:
        return values.mean(0).astype(old.dtype) if jnp.issubdtype(old.dtype, jnp.inexact) else old

    key, indices = training.plain_key(key), jnp.arange(_MEASURED_BATCHES)
    fn = trace("network", of_batch, key, indices[0])
    # One batch at a time, as in training.
    return jax.tree.map(mean, state, over_rows("statistics", fn, key, (indices,), _MOST_VALUES))


def rows_at_once(width: int) -> int:
    """The rows in one block, for a network whose largest array has ``width`` values for each."""
    return min(block_rows(width), max(min(16 * block_rows(1), _MOST_VALUES) // width, 1))


def over_rows(name: str, fn: Any, key: Array, data: tuple[Array, ...], width: int) -> PyTree:
    """``fn(key, *row)`` for each row, with a key of its own, in blocks that bound the memory.

    Args:
        name: The heading of the progress bar. Ctrl-C stops a direct call between blocks.
        fn: A function that is a pytree, such as a `Traced` one.
        key: From `training.plain_key`.
        data: Arrays with the same rows.
        width: The size of the largest array that ``fn`` makes for one row.
    """
    length, rows = len(data[0]), rows_at_once(width)
    work = width + sum(map(np.size, jax.tree.leaves(fn))) // _WEIGHTS_PER_VALUE
    count = -(-length // max(64 * block_rows(1) // work, rows))
    # Under jit, even a constant that is put on the device is traced.
    if count == 1 or is_spread(data) or is_traced((fn, key, data, jax.device_put(0))):
        return _some_rows(fn, key, data, 0, length, rows)
    size = -(-length // count)
    parts = [
        jax.device_get(_some_rows(fn, key, data, part.start, size, rows))
        for part in progress.blocks(length, size, name)
    ]
    return jax.tree.map(lambda *columns: jnp.asarray(np.concatenate(columns)[:length]), *parts)


@partial(callables.jit, static_argnames=("size", "rows"))
def _some_rows(
    fn: Any, key: Array, data: tuple[Array, ...], start: Array | int, size: int, rows: int
) -> PyTree:
    index = start + jnp.arange(size)
    if size < len(data[0]):
        data = tuple(a.at[index].get(mode="clip") for a in data)
    return map_rows(lambda row: fn(jax.random.fold_in(key, row[0]), *row[1:]), (index, *data), rows)


@by_name
class MLP(linen.Module):
    """The default network: dense layers of the given widths, of which the last is linear."""

    widths: Sequence[int]
    activation: str = "relu"  # Its name in `jax.nn`: those functions cannot be pickled.

    @linen.compact
    def __call__(self, x: Array) -> Array:
        for width in self.widths[:-1]:
            x = getattr(jax.nn, self.activation)(linen.Dense(width)(x))
        return linen.Dense(self.widths[-1])(x)
