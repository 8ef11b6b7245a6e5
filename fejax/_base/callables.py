"""Users' functions as arguments of jitted solvers.

Keying a compiled solver on a function's identity goes wrong twice: a new lambda compiles again,
and a function that reads a global which has since changed gives a stale answer. So the function
is traced on every call, the solver is keyed on what it computes, and its data become arguments.
"""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

from fejax._base import inputs
from fejax._base.records import Record, static


class _Program:
    """A jaxpr that equals any other which computes the same thing."""

    def __init__(self, closed: core.ClosedJaxpr, outputs: Any) -> None:
        self.jaxpr = closed.jaxpr
        self.outputs = outputs
        self._hidden = list(_hidden_values(closed.jaxpr))
        hidden = tuple(map(_fingerprint, self._hidden))
        self._key = str(closed.jaxpr), hidden, jax.tree.structure(outputs)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Program) and self._key == other._key


def _hidden_values(jaxpr: Any, with_rules: bool = True) -> Iterator[Any]:
    """What a jaxpr's text leaves out: array literals, inner constants and derivative rules."""
    atoms = [*jaxpr.outvars, *(atom for equation in jaxpr.eqns for atom in equation.invars)]
    yield from (atom.val for atom in atoms if isinstance(atom, core.Literal))
    for equation in jaxpr.eqns:
        if with_rules and equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
            rule = _derivative(equation)
            yield from (str(rule.jaxpr), *rule.consts, *_hidden_values(rule.jaxpr, False))
        # JAX itself keeps the rules inside a jitted function, so they never follow a global.
        goes_on = with_rules and equation.primitive.name != "jit"
        for param in jax.tree.leaves(list(equation.params.values())):
            if isinstance(param, (core.ClosedJaxpr, core.Jaxpr)):
                yield from getattr(param, "consts", ())
                yield from _hidden_values(getattr(param, "jaxpr", param), goes_on)


def _derivative(equation: Any) -> core.ClosedJaxpr:
    """A custom rule, traced now: JAX would trace it once, when the solver is first compiled."""
    primitive, num_constants = equation.primitive, equation.params["num_consts"]

    def pull_back(*operands: Any) -> Any:
        def call(*free: Any) -> Any:
            params = primitive.get_bind_params(equation.params)
            results = primitive.bind(*operands[:num_constants], *free, **params)
            return [x for x in results if jax.dtypes.issubdtype(x.dtype, np.inexact)]

        results, backward = jax.vjp(call, *operands[num_constants:])
        return [x for x in backward(results) if x.dtype != jax.dtypes.float0]

    return jax.make_jaxpr(pull_back)(*(atom.aval for atom in equation.invars))


def _fingerprint(value: Any) -> int | bytes:
    # A JAX array is immutable, and the cached program keeps it alive, so its id is never reused.
    if isinstance(value, jax.Array):
        return id(value)
    return hashlib.blake2b(np.asarray(value).tobytes()).digest()


class Traced(Record):
    """A function as a pytree, whose leaves are the arrays it closes over and its ``args``."""

    constants: list[Any]
    data: list[Any]
    program: _Program = static()

    @property
    def outputs(self) -> Any:
        """The shapes and types of what the function returns."""
        return self.program.outputs

    def __call__(self, *values: Any) -> Any:
        arguments = *self.data, *jax.tree.leaves(values)
        flat = jax.core.eval_jaxpr(self.program.jaxpr, self.constants, *arguments)
        return jax.tree.unflatten(jax.tree.structure(self.outputs), flat)


def trace(name: str, fn: Callable[..., Any], *examples: Any, args: tuple = ()) -> Traced:
    """``lambda *inputs: fn(*inputs, *args)``, for inputs with the shapes of ``examples``."""
    if not callable(fn):
        raise ValueError(f"{name} must be a function, but is a {type(fn).__name__}.")
    if not isinstance(args, tuple):
        raise ValueError(f"args must be a tuple, but is a {type(args).__name__}. Pass `(data,)`.")
    leaves, structure = jax.tree.flatten(args, inputs.is_list_of_numbers)
    # Integers, strings and the like stay Python values: they may set a shape or pick a branch.
    data = {
        i: inputs.as_data(f"args[{i}]", leaf) for i, leaf in enumerate(leaves) if _is_data(leaf)
    }

    def call(data: dict[int, Any], *values: Any) -> Any:
        filled = [data.get(i, leaf) for i, leaf in enumerate(leaves)]
        return fn(*values, *jax.tree.unflatten(structure, filled))

    closed, outputs = jax.make_jaxpr(call, return_shape=True)(data, *examples)
    return Traced(list(closed.consts), list(data.values()), _Program(closed, outputs))


def _is_data(leaf: Any) -> bool:
    return isinstance(leaf, (float, list, jax.Array)) or hasattr(leaf, "__array__")


def trace_scalar(name: str, fn: Callable[..., Any], *examples: Any, args: tuple = ()) -> Traced:
    """`trace` for a loss or a log density, which must return one real number."""
    traced = trace(name, fn, *examples, args=args)
    if getattr(traced.outputs, "shape", None) != ():
        found = jax.tree.map(lambda leaf: leaf.shape, traced.outputs)
        raise ValueError(f"{name} must return a scalar, but returns shape {found}. Sum its terms.")
    return traced
