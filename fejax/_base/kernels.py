"""The library's ``jit``, which shields a kernel from two of JAX's stricter modes.

Kernels broadcast arrays of different ranks, which ``jax_numpy_rank_promotion`` can forbid. And
their loops start from constants, which `jax.shard_map` refuses to mix with each device's values.
Both are looked at while a kernel is traced, so a call costs nothing more.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import jax
from jax import lax

from fejax._base.derivatives import is_perturbed, sparse_jvp


def jit(fn: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit`."""

    @wraps(fn)
    def shielded(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        traced = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}
        axes = differs_by_device(traced)
        if not axes and jax.numpy_rank_promotion.value == "allow":
            return fn(*args, **kwargs)
        settings = [None if i in traced else leaf for i, leaf in enumerate(leaves)]

        @broadcasting
        def call(arrays: dict[int, Any]) -> Any:
            filled = [arrays.get(i, setting) for i, setting in enumerate(settings)]
            args, kwargs = jax.tree.unflatten(structure, filled)
            return fn(*args, **kwargs)

        return _per_device(call, traced, axes) if axes else _with_rules_broadcasting(call, traced)

    return jax.jit(shielded, **options)


def broadcasting[Function: Callable[..., Any]](fn: Function) -> Function:
    """For code that broadcasts outside any kernel."""

    @wraps(fn)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with jax.numpy_rank_promotion("allow"):
            return fn(*args, **kwargs)

    return wrapped  # type: ignore[return-value]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_rules_broadcasting(fn: Callable[[Any], Any], arrays: Any) -> Any:
    """JAX traces the derivative rules inside ``fn`` later, and under the user's setting."""
    return fn(arrays)


@partial(_with_rules_broadcasting.defjvp, symbolic_zeros=True)
def _rules_jvp(fn: Callable[[Any], Any], primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    return _with_rules_broadcasting(fn, *primals), broadcasting(sparse_jvp)(fn, primals, tangents)


def _varying_axes(array: Any) -> frozenset:
    kind: Any = jax.typeof(array)
    return kind.mat.varying if hasattr(kind, "mat") else getattr(kind, "vma", frozenset())


def without_device_checks() -> Any:
    """A context in which `jax.shard_map` does not follow what differs by device."""
    # There is no public switch for a part of a `shard_map`.
    from jax._src.config import _check_vma

    return _check_vma(False)


def differs_by_device(tree: Any) -> frozenset:
    """The axes of a `jax.shard_map` along which some leaf varies."""
    leaves = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer))
    return frozenset().union(*map(_varying_axes, leaves))


def _per_device(fn: Callable[[Any], Any], arrays: Any, axes: frozenset) -> Any:
    """``fn`` with no check of what differs by device. No kernel has a collective that needs one."""
    vary = partial(lax.pcast, to="varying") if hasattr(lax, "pcast") else lax.pvary  # type: ignore[attr-defined]

    def varying(leaf: Any) -> Any:
        missing = () if leaf.dtype == jax.dtypes.float0 else tuple(axes - _varying_axes(leaf))
        return vary(leaf, missing) if missing else leaf

    def unchecked(fn: Callable[..., Any], *args: Any) -> Any:
        @jax.jit
        def run(*args: Any) -> Any:
            with without_device_checks():
                return fn(*jax.tree.map(lambda leaf: lax.reshape(leaf, (1, *leaf.shape))[0], args))

        return jax.tree.map(varying, run(*args))

    def forward(given: dict[int, Any]) -> tuple[Any, tuple]:
        values = {i: primal.value for i, primal in given.items()}
        return unchecked(fn, values), (values, {i: None for i in given if given[i].perturbed})

    def backward(saved: tuple, cotangents: Any) -> tuple:
        # Only the results that are used, since another's derivative may be NaN.
        used = {i: c for i, c in enumerate(jax.tree.leaves(cotangents)) if is_perturbed(c)}

        def pull_back(values: dict[int, Any], used: dict[int, Any]) -> dict[int, Any]:
            def results(moving: dict[int, Any]) -> dict[int, Any]:
                leaves = jax.tree.leaves(fn(values | moving))
                return {i: leaves[i] for i in used}

            return jax.vjp(results, {i: values[i] for i in saved[1]})[1](used)[0]

        return (dict.fromkeys(saved[0]) | unchecked(broadcasting(pull_back), saved[0], used),)

    whole = jax.custom_vjp(partial(unchecked, fn))
    whole.defvjp(forward, backward, symbolic_zeros=True)
    return whole(jax.tree.map(varying, arrays))
