"""Users' functions as arguments of jitted solvers.

Keying a compiled solver on a function's identity goes wrong twice: a new lambda compiles again,
and a function that reads a global which has since changed gives a stale answer. So the function
is traced on every call, the solver is keyed on what it computes, and its data become arguments.
"""

from collections.abc import Callable
from functools import lru_cache, partial, wraps
from typing import Any

import jax
from jax import lax

from fejax._base import inputs, kernels, labels
from fejax._base.programs import Program
from fejax._base.records import Record, static

# For each kernel. Compiled code holds hundreds of memory maps, and a process has only so many.
_MOST_PROGRAMS = 24


class Traced(Record):
    """A function as a pytree, whose leaves are the values it closes over and its ``args``."""

    constants: list[Any]
    data: list[Any]
    program: Program = static()

    @property
    def outputs(self) -> Any:
        """The shapes and types of what the function returns."""
        return self.program.outputs

    def __call__(self, *values: Any) -> Any:
        # A rule that gave literals a tangent of 0 could still make NaN of it.
        cut = len(self.constants) - len(self.program.literals)
        constants = self.constants[:cut] + lax.stop_gradient(self.constants[cut:])
        arguments = *self.data, *jax.tree.leaves(values)
        flat = jax.core.eval_jaxpr(self.program.jaxpr, constants, *arguments)
        return jax.tree.unflatten(jax.tree.structure(self.outputs), flat)


def jit(fn: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit` for a kernel that takes `Traced` functions. It keeps only the latest programs."""

    @lru_cache(_MOST_PROGRAMS)
    def compiled_for(*programs: Program) -> Callable[..., Any]:
        # Each is a new function, whose code JAX frees once nothing refers to it.
        # A collective's derivative relies on the checks that `kernels.jit` would turn off.
        is_collective = any(program.has_collectives for program in programs)
        return (
            jax.jit(wraps(fn)(partial(fn)), **options)
            if is_collective
            else kernels.jit(fn, **options)
        )

    @wraps(fn)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        nodes = jax.tree.leaves((args, kwargs), lambda node: isinstance(node, Traced))
        programs = (node.program for node in nodes if isinstance(node, Traced))
        return compiled_for(*programs)(*args, **kwargs)

    return wrapped


@kernels.broadcasting
def trace(name: str, fn: Callable[..., Any], *examples: Any, args: tuple = ()) -> Traced:
    """``lambda *inputs: fn(*inputs, *args)``, for inputs with the shapes of ``examples``."""
    if not callable(fn):
        raise ValueError(f"{name} must be a function, but is a {type(fn).__name__}.")
    if not isinstance(args, tuple):
        raise ValueError(f"args must be a tuple, but is a {type(args).__name__}. Pass `(data,)`.")
    leaves, structure = jax.tree.flatten(args, inputs.is_list_of_numbers)
    leaves = labels.same_rows_where_alike(leaves)
    # Integers, strings and the like stay Python values: they may set a shape or pick a branch.
    data = {
        i: inputs.as_data(f"args[{i}]", leaf) for i, leaf in enumerate(leaves) if _is_data(leaf)
    }

    def call(data: dict[int, Any], *values: Any) -> Any:
        filled = [data.get(i, leaf) for i, leaf in enumerate(leaves)]
        return fn(*values, *jax.tree.unflatten(structure, filled))

    closed, outputs = jax.make_jaxpr(call, return_shape=True)(data, *examples)
    program = Program(closed.jaxpr, outputs)
    if jax.sharding.get_abstract_mesh().manual_axes and not program.has_collectives:
        with kernels.without_device_checks():
            closed = jax.make_jaxpr(partial(call))(data, *examples)
        program = Program(closed.jaxpr, outputs)
    return Traced([*closed.consts, *program.literals], list(data.values()), program)


def _is_data(leaf: Any) -> bool:
    return isinstance(leaf, (float, list, jax.Array)) or hasattr(leaf, "__array__")


def trace_scalar(name: str, fn: Callable[..., Any], *examples: Any, args: tuple = ()) -> Traced:
    """`trace` for a loss or a log density, which must return one real number."""
    traced = trace(name, fn, *examples, args=args)
    if getattr(traced.outputs, "shape", None) != ():
        found = jax.tree.map(lambda leaf: leaf.shape, traced.outputs)
        raise ValueError(f"{name} must return a scalar, but returns shape {found}. Sum its terms.")
    return traced
