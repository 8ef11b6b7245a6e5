"""Sequences in any of the forms that users hold them, as one padded array."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from fejax._base import inputs
from fejax._base.inputs import ArrayLike, Numbers
from fejax._base.sharding import is_spread
from fejax._base.solver import is_traced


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
    name: str, data: Any, lengths: ArrayLike | None, mask: Any, *, pack: bool = False
) -> tuple[Sequences, bool]:
    """The sequences, and whether there was only one. With ``pack``, short ones may share a lane."""
    if _is_list_of_sequences(data):
        if lengths is not None:
            raise ValueError(f"lengths is not needed, since {name} is a list of sequences.")
        return _from_list(name, data, mask, pack), False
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


def _is_list_of_sequences(data: Any) -> bool:
    """Nested lists that form a rectangle are an array; a list of arrays never is."""
    if not isinstance(data, (list, tuple)) or not data:
        return False
    if isinstance(data[0], (list, tuple)):
        return len({len(item) if hasattr(item, "__len__") else None for item in data}) > 1
    return np.ndim(data[0]) > 0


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
    index = np.full((slots.max() // time + 1) * time, -1)
    index[np.repeat(slots, lengths) + steps] = np.arange(len(steps))
    index = index.reshape(-1, time)
    observed = index >= 0
    if masks is not None:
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
