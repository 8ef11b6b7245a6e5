"""What a traced function computes, in a form that can be compared. All use of jaxprs starts here.

Two programs are equal only if their equations match one for one. What cannot be looked into, such
as a callback, must be the same object. A custom derivative rule is traced, and compared likewise.
"""

import hashlib
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Any

import jax
import numpy as np
from jax.extend import core

# A solver takes one derivative of a function, and the Hessian of its answer takes two more.
_HIGHEST_ORDER = 3
_COLLECTIVES = "all_", "pmax", "pmin", "ppermute", "psum", "reduce_scatter"
_JAXPRS = core.Jaxpr, core.ClosedJaxpr


class Program:
    """A jaxpr less its data, which are the arrays that it closes over and its real literals."""

    def __init__(self, jaxpr: Any, outputs: Any) -> None:
        self._given, self.outputs = jaxpr, outputs
        self._key = _form(jaxpr, _HIGHEST_ORDER, is_outermost=True), jax.tree.structure(outputs)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Program) and self._key == other._key)

    @cached_property
    def literals(self) -> list[np.ndarray]:
        """The values that were written into the jaxpr, but are data."""
        atoms = (a for e in self._given.eqns for a in e.invars if _is_data(e, a))
        return [np.asarray(atom.val, atom.aval.dtype) for atom in atoms]

    @cached_property
    def jaxpr(self) -> Any:
        """The jaxpr, which takes `literals` after its own constants."""
        constants = list(self._given.constvars)

        def freed(equation: Any, atom: Any) -> Any:
            if _is_data(equation, atom):
                constants.append(atom := core.Var(atom.aval))
            return atom

        equations = [e.replace(invars=[freed(e, a) for a in e.invars]) for e in self._given.eqns]
        return _jaxpr(self._given, constants, self._given.invars, self._given.outvars, equations)

    @cached_property
    def width(self) -> int:
        """The size of the largest array that it makes, at any depth, or keeps for a gradient."""
        return _width(self._given)

    @cached_property
    def has_collectives(self) -> bool:
        """Whether it exchanges values among the devices of a `jax.shard_map`."""
        return _has_collectives(self._given)


def _jaxpr(like: Any, constants: Any, inputs: Any, outputs: Any, equations: Any) -> Any:
    effects = frozenset().union(*(equation.effects for equation in equations))
    unnamed = like.debug_info._replace(arg_names=None, result_paths=None)
    return core.Jaxpr(constants, inputs, outputs, equations, effects, unnamed)


def evaluate(jaxpr: Any, equation: Any, *operands: Any) -> list[Any]:
    """The results of one equation of a jaxpr."""
    inputs = [core.Var(atom.aval) for atom in equation.invars]
    outputs = [core.Var(var.aval) for var in equation.outvars]
    alone = _jaxpr(jaxpr, [], inputs, outputs, [equation.replace(invars=inputs, outvars=outputs)])
    return jax.core.eval_jaxpr(alone, [], *operands)


def _is_data(equation: Any, atom: Any) -> bool:
    if not isinstance(atom, core.Literal):
        return False
    kind: Any = atom.aval
    if kind.shape:
        return True
    # XLA turns a square or a square root into something far faster, if it can see the exponent.
    is_simple_power = equation.primitive.name == "pow" and atom.val in (0.5, 2, 3)
    return jax.dtypes.issubdtype(kind.dtype, np.inexact) and not is_simple_power


def _form(jaxpr: Any, orders: int | None, is_outermost: bool = False) -> tuple:
    """A jaxpr as nested tuples, with its variables numbered.

    ``orders`` is how many derivatives must agree. With None, rules must be the same objects.
    """
    numbers = {var: i for i, var in enumerate((*jaxpr.constvars, *jaxpr.invars))}

    def name(atom: Any) -> Any:
        return (atom.aval, _value(atom.val)) if isinstance(atom, core.Literal) else numbers[atom]

    def form(equation: Any) -> tuple:
        operands = tuple(
            atom.aval if is_outermost and _is_data(equation, atom) else name(atom)
            for atom in equation.invars
        )
        numbers.update({var: len(numbers) + i for i, var in enumerate(equation.outvars)})
        context = repr(equation.ctx)
        return equation.primitive, operands, context, _settings(jaxpr, equation, orders)

    types = tuple(var.aval for var in numbers)
    equations = tuple(map(form, jaxpr.eqns))
    return len(jaxpr.constvars), types, equations, tuple(map(name, jaxpr.outvars))


def _settings(jaxpr: Any, equation: Any, orders: int | None) -> Any:
    params, name = equation.params, equation.primitive.name
    if name == "jit":
        others = {key: value for key, value in params.items() if key not in ("jaxpr", "name")}
        return _jitted(params["jaxpr"]), _value(others)
    has_rule = name in ("custom_jvp_call", "custom_vjp_call") and not params["symbolic_zeros"]
    if not has_rule or orders is None:
        return _value(params, orders)
    try:
        rule = _rule(jaxpr, equation) if orders else None
    except Exception:  # A rule need not work, where nothing asks for its derivative.
        return _value(params, None)
    return _value(params["call_jaxpr"], 0), _value(rule, orders - 1)


@lru_cache(256)
def _jitted(closed: Any) -> Any:
    """JAX keeps a jitted function's jaxpr, rules included, so those are the same objects again."""
    return _value(closed)


def _rule(jaxpr: Any, equation: Any) -> Any:
    """A custom rule, traced now: JAX would wait until a solver is compiled, and then keep it."""
    types = [atom.aval for atom in equation.invars]
    moving = [i for i in range(equation.params["num_consts"], len(types)) if _real([types[i]])]
    is_forward = equation.primitive.name == "custom_jvp_call"

    def derivative(operands: list, directions: list) -> Any:
        def call(free: dict[int, Any]) -> list[Any]:
            return _real(evaluate(jaxpr, equation, *(dict(enumerate(operands)) | free).values()))

        free = {i: operands[i] for i in moving}
        if is_forward:
            return jax.jvp(call, (free,), (dict(zip(moving, directions, strict=True)),))
        results, backward = jax.vjp(call, free)
        return results, backward(directions)

    results = _real([var.aval for var in equation.outvars])
    return jax.make_jaxpr(derivative)(types, [types[i] for i in moving] if is_forward else results)


def _real(values: list[Any]) -> list[Any]:
    return [x for x in values if jax.dtypes.issubdtype(x.dtype, np.inexact)]


def _value(value: Any, orders: int | None = None) -> Any:
    """Something hashable, which is equal for two settings only if they are the same."""
    if isinstance(value, _JAXPRS):
        constants = _value(list(getattr(value, "consts", ())))
        return _form(getattr(value, "jaxpr", value), orders), constants
    if isinstance(value, dict):
        return tuple((key, _value(value[key], orders)) for key in sorted(value))
    if isinstance(value, (tuple, list)):
        return type(value), *(_value(item, orders) for item in value)
    if isinstance(value, (jax.Array, jax.core.Tracer)):
        return _Same(value)
    if isinstance(value, (float, complex)) or hasattr(value, "__array__"):
        array = np.asarray(value)
        return array.dtype, array.shape, hashlib.blake2b(array.tobytes()).digest()
    try:
        hash(value)
    except TypeError:
        return _Same(value)
    return value


class _Same:
    """Equal for one object only. It keeps that alive, so that its address is not used again."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value is other.value


def _width(jaxpr: Any) -> int:
    def sizes(equation: Any) -> Iterator[int]:
        yield from (getattr(var.aval, "size", 1) for var in equation.outvars)
        steps = equation.params["length"] if equation.primitive.name == "scan" else 1
        yield from (steps * _width(inner) for inner in _inner_jaxprs(equation))

    return max([1, *(size for equation in jaxpr.eqns for size in sizes(equation))])


def _has_collectives(jaxpr: Any) -> bool:
    return any(
        equation.primitive.name.startswith(_COLLECTIVES)
        or any(map(_has_collectives, _inner_jaxprs(equation)))
        for equation in jaxpr.eqns
    )


def _inner_jaxprs(equation: Any) -> Iterator[Any]:
    settings = jax.tree.leaves(equation.params)
    return (getattr(value, "jaxpr", value) for value in settings if isinstance(value, _JAXPRS))
