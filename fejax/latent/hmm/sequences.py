"""Sequences in any of the forms that users hold them, laid side by side in lanes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from fejax._base import inputs, labels, padding
from fejax._base.inputs import ArrayLike, Numbers
from fejax._base.numerics import is_traced
from fejax._base.sharding import is_spread
from fejax.latent._engine import reading
from fejax.latent._engine.latent_model import in_order, names_of
from fejax.latent._engine.reading import Known, Sheet, Table

_MOST_PADDED_STEPS = 2**27
# Longer data may be sampled, in windows that padding would move.
_MOST_SMALL_STEPS = 2**13


class Sequences(NamedTuple):
    """Checked sequences.

    Attributes:
        values: Shape ``(lanes, time, columns)``.
        position: Each step's index in its sequence, or −1 for padding, shape ``(lanes, time)``.
        observed: Whether each step has an observation.
        is_valid: Whether traced lengths were in range.
    """

    values: Numbers
    position: Any
    observed: Any
    is_valid: Any

    def holding(self, table: Table) -> "Sequences":
        """The same lanes, with a table's numbers."""
        return self._replace(values=table.values, observed=table.counts)

    def padded(self, *others: Any) -> "Sequences | None":
        """Small data in a direct call, with lanes and time each padded to a power of two."""
        count, time, d = self.values.shape
        lanes = padding.size(count, least=1)
        length = padding.size(time, least=max(padding.FEWEST_ROWS // lanes, 1))
        is_short = count * time <= _MOST_SMALL_STEPS
        if not (is_short and padding.rows_for(lanes * length, d, self, others)):
            return None

        def pad(steps: Any, fill: Any) -> Any:
            return padding.extended(padding.extended(steps, length, fill, 1), lanes, fill)

        steps = pad(self.values, None), pad(self.position, -1), pad(self.observed, False)
        return Sequences(*steps, self.is_valid)

    def _require(self, name: str, values: np.ndarray, holds: Callable, advice: str) -> None:
        """`inputs.require`, which names a step as the user counts it, and not by its lane."""
        if not inputs.on_host(values) or (good := holds(values)).all():
            return
        lane, time, column = np.unravel_index(np.argmin(good), good.shape)
        starts = np.ravel(self.position)[: lane * values.shape[1] + time + 1] == 0
        raise ValueError(
            f"{name} has {values[lane, time, column]} in sequence {starts.sum() - 1}, step "
            f"{self.position[lane, time]}, column {column}, which {advice}"
        )


class Lanes(NamedTuple):
    """Where the steps of the user's data went.

    Attributes:
        data: As it was given.
        shape: That of an array's steps, or the length of each sequence in a list.
        index: For a list, the index of each place's step among all the steps joined, or −1.
    """

    data: Any
    shape: tuple[int, ...]
    index: np.ndarray | None = None  # type: ignore[assignment]

    @property
    def is_single(self) -> bool:
        """Whether there was one sequence, with no axis for it."""
        return self.index is None and len(self.shape) == 1

    def placed(self, name: str, value: Any, convert: Callable[..., Any]) -> Any:
        """Something with an entry for each step, as ``(lanes, time, columns)``."""
        if self.index is None:
            return _steps(name, convert(name, value), self.shape)[None if self.is_single else ...]
        pairs = enumerate(zip(value, self.shape, strict=True))
        items = [_steps(f"{name}[{i}]", convert(f"{name}[{i}]", a), (n,)) for i, (a, n) in pairs]
        if name == "mask":
            width = max(item.shape[1] for item in items)
            items = [item.repeat(width, 1) if item.shape[1] == 1 else item for item in items]
        if len({item.shape[1] for item in items}) > 1:
            raise ValueError(f"{name} has different columns in different sequences.")
        return (jnp if is_traced(items) else np).concatenate(items)[self.index]

    def restored(self, cells: Any, source: Any) -> Any:
        """Lanes of cells, which are not packed, in the form of ``source``."""
        if self.index is None:
            return reading.like(source, cells, names_of(self.data))
        items = zip(source, cells, self.shape, strict=True)
        return [reading.like(item, lane[:n], names_of(self.data)) for item, lane, n in items]


def as_sheet(
    data: Any,
    lengths: Any,
    known: Known,
    family: Any,
    *,
    pack: bool = False,
    width: int | None = None,
) -> tuple[Sheet, Sequences, Lanes]:
    """Sequences of data, with their masks, covariates and labels."""
    sequences, lanes = as_sequences("data", data, lengths, reading.as_cells, pack=pack, width=width)
    source = lanes.data
    if lanes.index is None:
        if labels.rows_of(lengths) is not None and labels.rows_of(data) is None:
            rows = lengths.index
            known = Known(*(labels.on_rows(n, a, rows) for n, a in known._asdict().items()))
        first = known = reading.aligned(known, data, family)
    else:
        for name, value in known._asdict().items():
            if value is not None and len(value) != len(source):
                raise ValueError(
                    f"{name} has {len(value)} items. Pass one for each of {len(source)} sequences."
                )
        orders = names_of(source), family._covariate_names() or names_of(known.covariates), None
        known = Known(*map(_each_aligned, Known._fields, known, [source] * 3, orders))
        source, first = source[0], Known(*(None if a is None else a[0] for a in known))
    items = zip(Known._fields, known, reading.CONVERTERS, strict=True)
    arrays = Known(*(None if item[1] is None else lanes.placed(*item) for item in items))
    source = None if is_padded_table(data, lengths) else source
    sheet = Sheet(sequences.values, arrays, source, first, sequences.observed, sequences._require)
    return sheet, sequences, lanes


def _each_aligned(name: str, items: Any, data: Any, columns: labels.Labels) -> Any:
    if items is None:
        return None
    pairs = zip(items, map(labels.rows_of, data), strict=True)
    return [in_order(name, labels.on_rows(name, item, rows), columns) for item, rows in pairs]


def as_sequences(
    name: str,
    data: Any,
    lengths: ArrayLike | None,
    convert: Callable[..., Any] = inputs.as_array,
    *,
    pack: bool = False,
    width: int | None = None,
) -> tuple[Sequences, Lanes]:
    """The sequences, and where their steps went.

    With ``pack``, short ones may share a lane. ``width`` is the number of columns, if it is known.
    """
    if _is_list_of_sequences(name, data, lengths, width):
        if lengths is not None:
            raise ValueError(f"lengths is not needed, since {name} is a list of sequences.")
        return _from_list(name, in_order(name, data, names_of(data)), convert, pack)
    if is_padded_table(data, lengths):
        lengths = labels.on_rows("lengths", lengths, labels.rows_of(data))
    values = convert(name, data)
    given = np.shape(values)
    if len(given) == 2 and lengths is not None and np.ndim(lengths) == 1:
        values = values[..., None]
    if len(given) not in (1, 2, 3) or 0 in given:
        raise ValueError(
            f"{name} has shape {given}. Pass (time, columns), (sequences, time, columns) or a list."
        )
    is_single = values.ndim < 3
    values = values.reshape(1, len(values), -1) if is_single else values
    count, time, _ = values.shape
    lengths = np.full(count, time) if lengths is None else inputs.as_array("lengths", lengths)
    if np.size(lengths) != count or np.ndim(lengths) > 1:
        raise ValueError(
            f"lengths has shape {np.shape(lengths)}, but {name} of shape {given} is not that many "
            "sequences. Pass one length for each, or `np.split` joined sequences into a list."
        )

    def in_range(length: Any) -> Any:
        return (length >= 0) & (length <= time) & (length % 1 == 0)

    xp: Any = jnp if is_traced(lengths) or is_spread(lengths) else np
    lengths = xp.reshape(xp.asarray(lengths), count)
    inputs.require("lengths", lengths, in_range, f"is not a whole number from 0 to {time}.")
    position = xp.where(np.arange(time) < lengths[:, None], np.arange(time, dtype=np.int32), -1)
    lanes = Lanes(data, (time,) if is_single else (count, time))
    return Sequences(values, position, position >= 0, in_range(lengths).all()), lanes


def is_padded_table(data: Any, lengths: Any) -> bool:
    """Whether it is a data frame with a sequence in each row, whose columns are then times."""
    return labels.columns_of(data) is not None and np.ndim(lengths) == 1


def _is_list_of_sequences(name: str, data: Any, lengths: Any, width: int | None) -> bool:
    """A list of arrays always is. Nested lists that form a rectangle can be read in two ways."""
    if not isinstance(data, (list, tuple)) or not data:
        return False
    if not isinstance(data[0], (list, tuple)):
        return np.ndim(data[0]) > 0
    if len({len(item) if hasattr(item, "__len__") else None for item in data}) > 1:
        return True
    count = len(data[0])
    if count <= 1 or np.ndim(data[0][0]) or lengths is not None:
        return False
    if width is None:
        raise ValueError(
            f"{name} is {len(data)} lists of {count} numbers, which may be {len(data)} sequences, "
            f"or one of {len(data)} steps with {count} columns. Pass `list(np.array({name}))` for "
            f"the first, or `np.array({name})` for the second."
        )
    return width == 1


def _steps(name: str, value: Any, shape: tuple[int, ...]) -> Any:
    """``value``, which has an entry or a row for each step, with an axis of columns."""
    if np.shape(value) != shape and np.shape(value)[:-1] != shape:
        raise ValueError(
            f"{name} has shape {np.shape(value)}. Pass {shape}, with or without an axis of columns."
        )
    return value[..., None] if value.shape == shape else value


def _from_list(name: str, data: Any, convert: Callable, pack: bool) -> tuple[Sequences, Lanes]:
    xp: Any = jnp if is_traced(data) else np
    items = [xp.asarray(convert(f"{name}[{i}]", item)) for i, item in enumerate(data)]
    items = [item[:, None] if item.ndim == 1 else item for item in items]
    lengths = np.array([len(item) if item.ndim else 0 for item in items])
    for i, item in enumerate(items):
        if item.ndim != 2 or item.shape[1:] != items[0].shape[1:] or not lengths.any():
            raise ValueError(
                f"{name}[{i}] has shape {item.shape}. Pass sequences of shape (time, columns), "
                "all with the same columns, and not all empty."
            )
    # The index of each cell's step among all the steps joined, or −1.
    firsts, time = np.cumsum(lengths) - lengths, lengths.max()
    steps = np.arange(lengths.sum()) - np.repeat(firsts, lengths)
    slots = _packed(lengths) if pack and lengths.mean() < time / 4 else time * np.arange(len(items))
    if slots.max() + time > max(_MOST_PADDED_STEPS, 4 * len(steps)):
        raise ValueError(
            f"{name} has {len(items)} sequences, and padding each to the longest, of {time} steps, "
            f"is refused above {_MOST_PADDED_STEPS:,} steps in all. Pass groups of like lengths."
        )
    index = np.full((slots.max() // time + 1) * time, -1)
    index[np.repeat(slots, lengths) + steps] = np.arange(len(steps))
    index = index.reshape(-1, time)
    position = np.where(index >= 0, steps[index], -1).astype(np.int32)
    values = xp.concatenate(items)[index]
    values = values.astype(float) if xp is np and values.dtype.kind in "biu" else values
    return Sequences(values, position, index >= 0, np.True_), Lanes(
        data, tuple(lengths.tolist()), index
    )


def _packed(lengths: np.ndarray) -> np.ndarray:
    """Where each sequence starts if they fill lanes in turn, which wastes at most half."""
    time, slots, free = lengths.max(), [], 0
    for length in lengths:
        if free % time + length > time:
            free += -free % time
        slots.append(free)
        free += length
    return np.array(slots)
