"""Results, which may be sweeps: one result whose arrays have a member in each leading position."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from fejax._base.kernels import broadcasting
from fejax._base.records import Record

_MOST_ROWS_SHOWN = 12


class Result(Record):
    """A sweep has ``len``, ``result[i]`` and iteration, and prints as a table."""

    @property
    def sweep_shape(self) -> tuple[int, ...]:
        """The axes that ``vmap`` or broadcasting has added; ``()`` for a single result."""
        return min(map(np.shape, jax.tree.leaves(self)), key=len)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        if not self.sweep_shape:
            raise TypeError(f"This {type(self).__name__} is a single result, and not a sweep.")
        return self.sweep_shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Self:
        len(self)
        parts = index if isinstance(index, tuple) else (index,)
        parts = tuple(np.asarray(part) if isinstance(part, list) else part for part in parts)
        # JAX would clamp an index that is out of range, and go on into a member's own axes.
        np.broadcast_to(0, self.sweep_shape)[
            tuple(slice(None) if isinstance(part, jax.core.Tracer) else part for part in parts)
        ]
        rank = len(self.sweep_shape)
        return jax.tree.map(lambda a: a[(*parts, *[slice(None)] * (a.ndim - rank))], _full(self))

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self)
        is_readable = all(isinstance(leaf, (jax.Array, np.ndarray, float, int)) for leaf in leaves)
        is_readable &= not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
        return _table(self) if is_readable and self.sweep_shape else super().__repr__()


def per_member[Function: Callable[..., Any]](method: Function) -> Function:
    """Make a method give a sweep one answer for each member, as ``result[i]`` would.

    Members share the arguments, a key too, except that one which is itself a sweep is paired up.
    """

    @wraps(method)
    @broadcasting
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.sweep_shape:
            return method(self, *args, **kwargs)
        given: dict[Any, Any] = dict(enumerate((self, *args))) | kwargs
        names = [name for name, a in given.items() if isinstance(a, Result) and a.sweep_shape]

        def of_member(*members: Result) -> Any:
            own = given | dict(zip(names, members, strict=True))
            positional = [own.pop(i) for i in range(len(args) + 1)]
            return wrapped(*positional, **own)

        return jax.vmap(of_member)(*(_full(given[name]) for name in names))

    return wrapped  # type: ignore[return-value]


def members(result: Result) -> list[tuple[str, Any]]:
    """Each member with its index as text; for a single result, itself with no text."""
    shape = result.sweep_shape
    return [(str(list(i)), result[i]) for i in np.ndindex(shape)] if shape else [("", result)]


def _full(sweep: Any) -> Any:
    """The sweep with a copy for each member of what broadcasting left shared."""
    shape = sweep.sweep_shape

    def spread(leaf: Any) -> Any:
        missing = len(shape) - np.ndim(leaf)
        if missing <= 0:
            return jnp.asarray(leaf)
        return jnp.broadcast_to(jnp.reshape(leaf, np.shape(leaf) + (1,) * missing), shape)

    return jax.tree.map(spread, sweep)


def _table(sweep: Result) -> str:
    """A row for each member, with a column for each field that holds one number."""
    shape, full = sweep.sweep_shape, _full(sweep)
    shown = [field.name for field in dataclasses.fields(sweep) if field.repr]
    numbers = {
        name: np.asarray(value)
        for name in shown
        if isinstance(value := getattr(full, name), jax.Array) and value.shape == shape
    }
    if not numbers:
        return Record.__repr__(sweep)
    count, half = int(np.prod(shape)), _MOST_ROWS_SHOWN // 2
    places = range(count) if count <= 2 * half else [*range(half), *range(count - half, count)]
    rows = [["", *numbers]]
    for index in (np.unravel_index(place, shape) for place in places):
        cells = (sweep._describe(name, np.asarray(a[index])) for name, a in numbers.items())
        rows.append([",".join(map(str, index)), *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
    if count > 2 * half:
        lines.insert(half + 1, "...")
    others = [name for name in shown if name not in numbers and getattr(sweep, name) is not None]
    title = f"{type(sweep).__name__}, a sweep of {' × '.join(map(str, shape))}"
    return "\n".join([title + (f", also with {', '.join(others)}" if others else ""), *lines])
