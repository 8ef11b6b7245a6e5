"""The base of every result, penalty and distribution: a frozen dataclass that is a pytree."""

import dataclasses
import textwrap
from itertools import zip_longest
from typing import Any, Self, dataclass_transform

import jax
import numpy as np

from fejax._base.stored import by_name

_LONGEST_ARRAY_SHOWN = 6
_LONGEST_LINE = 100


def static(**options: Any) -> Any:
    """Declare a field that is part of the pytree's structure, and so is never traced."""
    return dataclasses.field(metadata={"static": True}, **options)


def transient() -> Any:
    """Declare a field that is in the pytree only while it is not None, and so in no checkpoint."""
    return dataclasses.field(default=None, repr=False, kw_only=True, metadata={"transient": True})


@by_name
@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
class Record:
    """Subclasses become frozen dataclasses, registered with JAX, with a short ``repr``."""

    def __init_subclass__(cls) -> None:
        _register(dataclasses.dataclass(frozen=True, repr=False)(cls))

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A field that is newer than the pickle takes its default.
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        defaults = {f.name: f.default for f in fields if f.default is not dataclasses.MISSING}
        vars(self).update(defaults | state)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def __repr__(self) -> str:
        names = [field.name for field in dataclasses.fields(self) if field.repr]  # type: ignore[arg-type]
        fields = [f"{name}={self._describe(name, getattr(self, name))}" for name in names]
        line = f"{type(self).__name__}({', '.join(fields)})"
        if len(line) <= _LONGEST_LINE:
            return line
        lines = textwrap.indent("".join(f"{field},\n" for field in fields), "    ")
        return f"{type(self).__name__}(\n{lines})"

    def _describe(self, name: str, value: Any) -> str:
        return _brief(value)


def _register(cls: Any) -> None:
    """Like ``register_dataclass``, which cannot be used here.

    Its structures compare equal whenever the fields match, whatever the class, so now and then
    ``jit`` would run the kernel that it compiled for one penalty on another.
    """
    kinds = {field.name: field.metadata for field in dataclasses.fields(cls)}
    fixed = [name for name in kinds if kinds[name].get("static")]
    spare = [name for name in kinds if kinds[name].get("transient")]
    traced = [name for name in kinds if name not in fixed + spare]

    def names_of(values: dict[str, Any]) -> list[str]:
        return traced + spare if spare and any(values[n] is not None for n in spare) else traced

    def flatten(record: Record) -> tuple[list[Any], tuple]:
        values = vars(record)
        return [values[name] for name in names_of(values)], tuple([values[n] for n in fixed])

    def flatten_with_keys(record: Record) -> tuple[list[Any], tuple]:
        children, settings = flatten(record)
        keys = map(jax.tree_util.GetAttrKey, names_of(vars(record)))
        return list(zip(keys, children, strict=True)), settings

    def unflatten(settings: tuple, children: Any) -> Record:
        record = object.__new__(cls)
        vars(record).update(zip_longest(fixed + traced + spare, (*settings, *children)))
        return record

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)


def _brief(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_brief(item)}" for key, item in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        items = [*map(_brief, value[:_LONGEST_ARRAY_SHOWN]), "..."][: len(value)]
        return ("[{}]" if isinstance(value, list) else "({})").format(", ".join(items))
    if not isinstance(value, (jax.Array, np.ndarray)):
        return Record.__repr__(value) if isinstance(value, Record) else repr(value)
    is_opaque = isinstance(value, jax.core.Tracer) or jax.dtypes.issubdtype(
        value.dtype, jax.dtypes.prng_key
    )
    if is_opaque or value.size > _LONGEST_ARRAY_SHOWN:
        return f"{value.dtype}{list(value.shape)}"
    text = np.array2string(
        np.asarray(value), separator=", ", formatter={"float_kind": "{:.6g}".format}
    )
    return " ".join(text.split())
