"""Data that is spread over several devices.

Kernels are written for one device, and XLA partitions them. That needs automatic mesh axes, which
`on_any_mesh` provides, and loops that each stay within one device's rows, which `by_shard` does.
"""

import math
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from fejax._base.inputs import PyTree, is_list_of_numbers
from fejax._base.kernels import broadcasting


def _arrays(tree: PyTree) -> list[Array]:
    leaves = jax.tree.leaves(tree, is_leaf=is_list_of_numbers)
    return [leaf for leaf in leaves if isinstance(leaf, Array)]


def _mesh(tree: PyTree) -> AbstractMesh:
    meshes = (jax.typeof(array).sharding.mesh for array in _arrays(tree))
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def spec_of(array: Any) -> tuple:
    """The explicit mesh axis, or None, of each axis of an array."""
    return tuple(jax.typeof(array).sharding.spec)


def on_its_device[Function: Callable[..., Any]](fn: Function) -> Function:
    """Make the platform of the arguments the default one while ``fn`` runs, for `on_cpu` to read.

    A tracer does not know its device, so this goes outside ``jit``, whose cache it is part of.
    """

    @wraps(fn)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if jax.default_backend() != "cpu":  # Else there is no other platform.
            arrays = (a for a in _arrays((args, kwargs)) if not isinstance(a, jax.core.Tracer))
            device = next((next(iter(a.devices())) for a in arrays if a.committed), None)
            if device is not None and device.platform != default_platform():
                with jax.default_device(device.platform):
                    return fn(*args, **kwargs)
        return fn(*args, **kwargs)

    return wrapped  # type: ignore[return-value]


def default_platform() -> str:
    """That of `jax.default_device`, or else of the default backend."""
    device = jax.default_device.value
    return getattr(device, "platform", device) or jax.default_backend()


def on_any_mesh[Function: Callable[..., Any]](
    fn: Function, *, replicate: bool = False, layouts: Callable[..., list[tuple]] | None = None
) -> Function:
    """Run ``fn`` with explicit mesh axes made automatic, since few operations accept them.

    ``layouts`` gives, from the arguments, the mesh axes of the results of each rank. Without it, a
    result's rows are sharded like an argument's of the same length, unless ``replicate`` says that
    the results are parameters, which every device needs whole.
    """

    @wraps(fn)
    @on_its_device
    @broadcasting
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        mesh = _mesh((args, kwargs))
        if not mesh.explicit_axes:
            return fn(*args, **kwargs)
        by_rank = {len(spec): spec for spec in layouts(*args, **kwargs)} if layouts else {}
        arrays = [] if replicate or layouts else _arrays((args, kwargs))
        by_rows = {len(a): spec_of(a)[:1] for a in arrays if a.ndim and spec_of(a)[0]}
        automatic = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
        with jax.sharding.use_abstract_mesh(automatic):
            args, kwargs = _moved((args, kwargs), automatic, lambda leaf: ())
            result = fn(*args, **kwargs)
        return _moved(
            result, mesh, lambda a: by_rank.get(a.ndim) or by_rows.get(a.ndim and len(a), ())
        )

    return wrapped  # type: ignore[return-value]


fits_on_any_mesh = partial(on_any_mesh, replicate=True)


def _moved(tree: PyTree, mesh: AbstractMesh, layout: Callable[[Array], tuple]) -> PyTree:
    def move(leaf: Any) -> Any:
        if not (isinstance(leaf, jax.core.Tracer) or is_spread(leaf)):
            return leaf
        if not isinstance(leaf, jax.core.Tracer) and len(leaf.sharding.device_set) == 1:
            return jax.device_get(leaf)  # Made from host data alone, so only its type has the mesh.
        wanted = layout(leaf)
        spec = (None if name in wanted[:i] else name for i, name in enumerate(wanted))
        return jax.sharding.reshard(leaf, NamedSharding(mesh, PartitionSpec(*spec)))

    return jax.tree.map(move, tree, is_leaf=is_list_of_numbers)


def is_spread(tree: PyTree) -> bool:
    """Whether any array lies on several devices, so that the host must not read it."""
    return any(jax.typeof(array).sharding.mesh.size > 1 for array in _arrays(tree))


def num_shards(tree: PyTree, length: int) -> int:
    """Into how many equal parts the devices can divide an axis of this length."""
    mesh = _mesh(tree)
    return math.gcd(length, math.prod(mesh.shape[name] for name in mesh.auto_axes))


def by_shard(fn: Callable[..., Any], *arrays: Any, axis: int = 0) -> Any:
    """``fn`` of each device's part of ``axis``, with the results stacked along a new first axis.

    A loop that slices a sharded axis would have all of it gathered on every device.
    """
    shards = num_shards(arrays, jax.tree.leaves(arrays)[0].shape[axis])
    if shards == 1:
        return jax.tree.map(lambda result: result[None], fn(*arrays))

    def split(a: Array) -> Array:
        at = axis % a.ndim
        return a.reshape(*a.shape[:at], shards, -1, *a.shape[at + 1 :])

    return jax.vmap(fn, axis if axis >= 0 else axis - 1)(*jax.tree.map(split, arrays))


def sum_of_shards(fn: Callable[..., Any], *arrays: Any, axis: int = 0) -> Any:
    """The sum of `by_shard`."""
    return jax.tree.map(lambda parts: parts.sum(0), by_shard(fn, *arrays, axis=axis))


def spread_rows(tree: PyTree, data: PyTree) -> PyTree:
    """``tree`` with its rows divided among the devices that hold ``data``, where they divide."""
    mesh = _mesh(data)
    count = math.prod(mesh.shape[name] for name in mesh.auto_axes)

    def spread(a: Array) -> Array:
        if count == 1 or not a.ndim or len(a) % count:
            return a
        return lax.with_sharding_constraint(a, NamedSharding(mesh, PartitionSpec(mesh.auto_axes)))

    return jax.tree.map(spread, tree)


def heaviest_row(data: Array, weights: Array) -> Array:
    """``data[argmax(weights)]``, for which XLA would gather all the rows on every device."""
    if num_shards(data, len(data)) == 1:
        return data[weights.argmax()]
    return jnp.sum(data, 0, where=(jnp.arange(len(data)) == jnp.argmax(weights))[:, None])


def replicated(tree: PyTree) -> PyTree:
    """``tree`` whole on every device. JAX 0.7 cannot return some layouts that XLA would choose."""
    mesh = _mesh(tree)
    whole = NamedSharding(mesh, PartitionSpec()) if mesh.auto_axes else None
    return lax.with_sharding_constraint(tree, whole) if whole else tree
