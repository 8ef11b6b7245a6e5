"""Sequences in any of the forms that users hold them, as one padded array."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from fejax._base import inputs, labels
from fejax._base.inputs import ArrayLike, Numbers
from fejax._base.sharding import is_spread
from fejax._base.solver import is_traced
from fejax.latent.model import in_order, names_of

_MOST_PADDED_STEPS = 2**27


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

    def require(self, name: str, values: np.ndarray, holds: Callable, advice: str) -> None:
        """`inputs.require`, which names a step as the user counts it, and not by its lane."""
        good = holds(values)
        if good.all():
            return
        lane, time, column = np.unravel_index(np.argmin(good), good.shape)
        starts = np.ravel(self.position)[: lane * values.shape[1] + time + 1] == 0
        raise ValueError(
            f"{name} has {values[lane, time, column]} in sequence {starts.sum() - 1}, step "
            f"{self.position[lane, time]}, column {column}, which {advice} To skip a step, "
            "pass mask."
        )


def as_sequences(
    name: str,
    data: Any,
    lengths: ArrayLike | None,
    mask: Any,
    *,
    pack: bool = False,
    width: int | None = None,
) -> tuple[Sequences, bool]:
    """The sequences, and whether there was only one.

    With ``pack``, short ones may share a lane. ``width`` is the number of columns, if it is known.
    """
    if _is_list_of_sequences(name, data, lengths, width):
        if lengths is not None:
            raise ValueError(f"lengths is not needed, since {name} is a list of sequences.")
        return _from_list(name, in_order(name, data, names_of(data)), mask, pack), False
    mask = labels.on_rows("mask", mask, labels.rows_of(data))
    if is_padded_table(data, lengths):
        lengths = labels.on_rows("lengths", lengths, labels.rows_of(data))
        mask = in_order("mask", mask, labels.columns_of(data))
    if labels.rows_of(lengths) is not None and np.ndim(mask) == 2:
        lengths, mask = labels.same_rows(lengths=lengths, mask=mask)
    values = inputs.as_array(name, data)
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

    xp: Any = jnp if is_traced((lengths, mask)) or is_spread((lengths, mask)) else np
    lengths = xp.reshape(xp.asarray(lengths), count)
    inputs.require("lengths", lengths, in_range, f"is not a whole number from 0 to {time}.")
    position = xp.where(np.arange(time) < lengths[:, None], np.arange(time, dtype=np.int32), -1)
    observed = position >= 0
    if mask is not None:
        observed &= _as_mask(mask, (time,) if is_single else (count, time), xp)
    return Sequences(values, position, observed, in_range(lengths).all()), is_single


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


def _as_mask(mask: Any, shape: tuple[int, ...], xp: Any) -> Any:
    mask = xp.asarray(inputs.as_array("mask", mask))
    if mask.shape not in (shape, (*shape, 1)):
        raise ValueError(f"mask has shape {mask.shape}. Pass {shape}: True for each observed step.")
    inputs.require("mask", mask, lambda m: (m == 0) | (m == 1), "is neither True nor False.")
    return mask.reshape(shape) != 0


def _from_list(name: str, data: Any, masks: Any, pack: bool) -> Sequences:
    xp: Any = jnp if is_traced((data, masks)) else np
    items = [xp.asarray(inputs.as_array(f"{name}[{i}]", item)) for i, item in enumerate(data)]
    items = [item[:, None] if item.ndim == 1 else item for item in items]
    lengths = np.array([len(item) if item.ndim else 0 for item in items])
    for i, item in enumerate(items):
        if item.ndim != 2 or item.shape[1:] != items[0].shape[1:] or not lengths.any():
            raise ValueError(
                f"{name}[{i}] has shape {item.shape}. Pass sequences of shape (time, columns), "
                "all with the same columns, and not all empty."
            )
    if masks is not None and len(masks) != len(items):
        raise ValueError(
            f"mask has {len(masks)} items. Pass one for each of {len(items)} sequences."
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
    observed = index >= 0
    if masks is not None:
        masks = [
            labels.on_rows("mask", mask, labels.rows_of(item))
            for mask, item in zip(masks, data, strict=True)
        ]
        joined = [_as_mask(mask, (len(item),), xp) for mask, item in zip(masks, items, strict=True)]
        observed = observed & xp.concatenate(joined)[index]
    position = np.where(index >= 0, steps[index], -1).astype(np.int32)
    return Sequences(xp.concatenate(items)[index], position, observed, np.True_)


def _packed(lengths: np.ndarray) -> np.ndarray:
    """Where each sequence starts if they fill lanes in turn, which wastes at most half."""
    time, slots, free = lengths.max(), [], 0
    for length in lengths:
        if free % time + length > time:
            free += -free % time
        slots.append(free)
        free += length
    return np.array(slots)
