"""Tools for writing derivative rules."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from fejax._base.numerics import is_traced


def is_perturbed(tangent: Any) -> bool:
    """Whether a rule with symbolic zeros is being asked for the derivative in this pytree."""
    return any(not isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangent))


def sparse_jvp(fn: Callable[..., Any], primals: tuple, tangents: tuple) -> Any:
    """The tangent of ``fn(*primals)``, skipping symbolic zeros: ``0 * inf`` would be NaN."""
    leaves, structure = jax.tree.flatten(primals)
    moving = {i: t for i, t in enumerate(jax.tree.leaves(tangents)) if is_perturbed(t)}

    def of_moving(values: dict[int, Any]) -> Any:
        filled = [values.get(i, leaf) for i, leaf in enumerate(leaves)]
        return fn(*jax.tree.unflatten(structure, filled))

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))[1]


def value_and_slope(fn: Callable[[Array], Any], x: Array) -> tuple[Any, Any]:
    """An elementwise function and its derivative."""
    return jax.jvp(fn, (x,), (jnp.ones_like(x),))


def with_derivatives_of(fn: Callable[..., Any], value: Any, *args: Any) -> Any:
    """``value``, a faster or more accurate evaluation of ``fn(*args)``, differentiated as that.

    ``fn`` is called later, so it must take every traced value through ``args``.
    """
    if not is_traced((value, args)):
        return value
    return _with_derivatives_of(fn, lax.stop_gradient(value), args)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_derivatives_of(fn: Callable[..., Any], value: Any, args: tuple) -> Any:
    return by_rule_only(value, args)


@partial(_with_derivatives_of.defjvp, symbolic_zeros=True)
def _borrowed_jvp(fn: Callable[..., Any], primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    return _with_derivatives_of(fn, *primals), sparse_jvp(fn, primals[1], tangents[1])


def clip_rounding(x: Array) -> Array:
    """Lift a quantity that only rounding can make negative to 0, keeping its derivatives."""
    return x - lax.stop_gradient(jnp.minimum(x, 0))


def undifferentiated(name: str, tree: Any) -> Any:
    """The inputs of ``name``, which has no derivative: asking for one raises, and is never 0."""
    return jax.tree.map(lambda x: _refused(name, x) if isinstance(x, jax.core.Tracer) else x, tree)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _refused(name: str, x: Array) -> Array:
    return x


@partial(_refused.defjvp, symbolic_zeros=True)
def _refused_jvp(name: str, primals: tuple, tangents: tuple) -> tuple[Array, Any]:
    if is_perturbed(tangents) and jnp.issubdtype(jnp.result_type(*primals), jnp.inexact):
        raise TypeError(
            f"{name} has no derivative. To use its result as a constant, pass its arguments "
            "through `jax.lax.stop_gradient`."
        )
    return primals[0], tangents[0]


def by_rule_only(value: Any, sources: Any) -> Any:
    """``value``, as the body of a custom rule returns it when only that rule knows its derivative.

    Before JAX 0.12, a gradient drops the rules inside a `lax.scan`, and a second derivative then
    goes through their bodies. This makes that an error, where it would lose terms unnoticed.
    """
    traced = [leaf for leaf in jax.tree.leaves(sources) if isinstance(leaf, jax.core.Tracer)]
    return jax.tree.map(lambda leaf: _first.bind(leaf, *traced), value)


def _rule_was_dropped(primals: tuple, tangents: tuple) -> Any:
    raise TypeError(
        "This version of JAX cannot take a second derivative of fejax's function inside `lax.scan` "
        "or `lax.map`. Use `vmap`, take both derivatives in forward mode, or upgrade to JAX 0.12."
    )


_first = Primitive("by_rule_only")
_first.def_impl(lambda value, *_: value)
_first.def_abstract_eval(lambda value, *_: value)
mlir.register_lowering(_first, lambda context, value, *_: [value])
batching.primitive_batchers[_first] = lambda values, axes: (_first.bind(*values), axes[0])
ad.primitive_jvps[_first] = _rule_was_dropped


@jax.custom_jvp
def unknown_slope(x: Array) -> Array:
    """0, with a derivative of NaN wherever ``x`` moves. Add it to a field that has none."""
    return jnp.zeros_like(x)


@unknown_slope.defjvp
def _unknown_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # A plain NaN factor would spoil the gradients of the other fields, where this one's is 0.
    def solve(_: Any, change: Array) -> Array:
        return jnp.where(change == 0, change, jnp.nan)

    change = lax.custom_linear_solve(lambda x: 0 * x, tangents[0], solve, symmetric=True)
    return unknown_slope(*primals), change
