"""How far rounding has moved a function's value.

A log density is often a small difference of huge terms, so its own size says little. To first
order the error is ``Σ δ(v)·∂f/∂v`` over the values ``v`` that the function computes, where
``δ(v)`` is about ``ε·v/2`` (Linnainmaa, 1976). One backward pass gives every term.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from fejax._base import programs

# Errors pass only through these, since other operations on constant data may have no derivative.
_ROUNDED = {"add", "add_any", "sub", "mul", "div", "reduce_sum", "dot_general", "cumsum"}
_ROUNDED |= {"exp", "log", "log1p", "lgamma", "logistic", "sqrt", "square", "integer_pow"}
_EXACT = {"neg", "select_n", "max", "min", "convert_element_type", "copy", "broadcast_in_dim"}
_EXACT |= {"reshape", "squeeze", "transpose", "slice", "split", "concatenate", "gather"}
_CALLS = {"jit", "pjit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call"}


def error(fn: Callable[[Array], Array], point: Array) -> Array:
    """The likely size of the rounding error in the scalar ``fn(point)``."""
    closed = jax.make_jaxpr(fn)(point)
    variance = jax.grad(lambda tally: _run(tally, closed, point)[0])(jnp.zeros((), point.dtype))
    return jnp.sqrt(variance)


def _run(tally: Array, closed: Any, *arguments: Any) -> list[Any]:
    """Evaluate a jaxpr, so that the gradient in ``tally`` is the variance of its error."""
    jaxpr = getattr(closed, "jaxpr", closed)
    given = *getattr(closed, "consts", ()), *arguments
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(atom: Any) -> Any:
        is_literal = isinstance(atom, core.Literal)
        return jnp.asarray(atom.val, atom.aval.dtype) if is_literal else values[atom]

    for equation in jaxpr.eqns:
        results = _apply(tally, jaxpr, equation, *map(read, equation.invars))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(tally: Array, jaxpr: Any, equation: Any, *operands: Any) -> list[Any]:
    name, params = equation.primitive.name, equation.params
    if name in _CALLS:
        return _run(tally, params["jaxpr" if "jaxpr" in params else "call_jaxpr"], *operands)
    if name == "cond":
        branches = [lambda *x, b=branch: _run(tally, b, *x) for branch in params["branches"]]
        return lax.switch(operands[0], branches, *operands[1:])
    if name == "scan":
        return _scan(tally, equation, *operands)
    operands = operands if name in _ROUNDED | _EXACT else lax.stop_gradient(operands)
    results = programs.evaluate(jaxpr, equation, *operands)
    is_rounded = name in _ROUNDED and jnp.issubdtype(results[0].dtype, jnp.floating)
    return [_tallied(tally, *results)] if is_rounded else results


def _scan(tally: Array, equation: Any, *operands: Any) -> list[Any]:
    params = equation.params
    body = getattr(params["jaxpr"], "jaxpr", params["jaxpr"])

    def num_whole(outer: list[Any], inner: list[Any]) -> int:
        return sum(a.aval.shape == b.aval.shape for a, b in zip(outer, inner, strict=True))

    # The operands are constants, carried values and rows; the results are the last two.
    num_carried = num_whole(equation.outvars, body.outvars)
    end = num_whole(equation.invars, body.invars)
    constants, first = operands[: end - num_carried], list(operands[end - num_carried : end])

    def step(carry: list[Any], row: tuple) -> tuple[list[Any], list[Any]]:
        results = _run(tally, params["jaxpr"], *constants, *carry, *row)
        return results[:num_carried], results[num_carried:]

    last, rows = lax.scan(step, first, operands[end:], params["length"], params["reverse"])
    return last + rows


@jax.custom_vjp
def _tallied(tally: Array, value: Array) -> Array:
    return value


def _add_variance(saved: tuple[Array, Array], slope: Array) -> tuple[Array, Array]:
    tally, value = saved
    # Equal values have equal errors, which add up; others' cancel. A hash of each gives it a sign.
    bits = lax.bitcast_convert_type(value.astype(jnp.float32), jnp.uint32) * np.uint32(2654435761)
    terms = jnp.where(bits >> 31, value, -value).astype(tally.dtype) * slope.astype(tally.dtype)
    total = jnp.sum(jnp.where(jnp.isfinite(terms), terms, 0))
    return (total * float(jnp.finfo(value.dtype).eps) / 2) ** 2, slope


_tallied.defvjp(lambda tally, value: (value, (tally, value)), _add_variance)
