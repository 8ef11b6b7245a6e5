"""Inputs that carry labels, as data frames do, and so are matched by name and not by place."""

import datetime
import numbers
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from fejax._base import inputs
from fejax._base.inputs import ArrayLike, Numbers, PyTree

type Labels = tuple[Any, ...] | None
"""Hashable, so that a result can keep them in a static field."""

_MISSING = "nan", "None", "<NA>"
_NOT_LABELS = datetime.date, datetime.timedelta, list, np.ndarray


def of(value: Any) -> Labels:
    """A data frame's columns, a Series's index or a dict's keys."""
    if hasattr(value, "columns"):
        return tuple(value.columns)
    return tuple(value.keys()) if hasattr(value, "keys") else None


def columns_of(data: Any) -> Labels:
    """`of` for data with one row for each example, where a Series's index names only its rows."""
    return of(data) if hasattr(data, "columns") else None


def rows_of(data: Any) -> Any:
    """The index of a pandas object, or None. Polars has no labels for rows."""
    return data.index if hasattr(data, "iloc") else None


def in_order(name: str, value: Any, labels: Labels) -> Any:
    """``value`` with its last axis in the order of ``labels``, if both have labels."""
    own = of(value)
    if labels is None or own is None:
        return value
    if not isinstance(value, dict) and (own == labels or _is_by_place(own, labels)):
        return value
    if len(own) != len(labels) or set(own) != set(labels) or len(set(own)) < len(own):
        raise ValueError(_mismatch(name, "labels", own, labels))
    if isinstance(value, dict):
        return [value[label] for label in labels]
    return value[list(labels)] if hasattr(value, "columns") else value.reindex(list(labels))


def _is_by_place(*both: tuple) -> bool:
    """Whether names meet the labels 0, 1, ... that pandas gives to what has no names."""
    is_default = [labels == tuple(range(len(labels))) for labels in both]
    has_names = [all(isinstance(label, (str, tuple)) for label in labels) for labels in both]
    return any(is_default) and any(has_names)


def _mismatch(name: str, kind: str, own: Any, wanted: Any) -> str:
    return (
        f"{name} has the {kind} {inputs.listed(own)}, but needs {inputs.listed(wanted)}. Pass the "
        "same labels, each once, or a plain array to match by place."
    )


def on_rows(name: str, value: Any, index: Any) -> Any:
    """``value`` with its rows in the order of a pandas ``index``, if both have labels."""
    own = rows_of(value)
    if index is None or own is None or own.equals(index):
        return value
    if not _is_reordering(own, index):
        raise ValueError(_mismatch(name, "row labels", list(own[:99]), list(index[:99])))
    return value.reindex(index)


def _is_reordering(own: Any, index: Any) -> bool:
    """Whether two pandas indexes name the same rows, and the first names each once."""
    return own.is_unique and own.nlevels == index.nlevels and own.symmetric_difference(index).empty


def same_rows(**values: PyTree) -> list[Any]:
    """The values, or pytrees of them, with their rows in the order of the first that has labels."""
    leaves = jax.tree.leaves(list(values.values()), inputs.is_list_of_numbers)
    index = next((rows for rows in map(rows_of, leaves) if rows is not None), None)
    if index is None:
        return list(values.values())
    return [
        jax.tree.map(partial(on_rows, name, index=index), value, is_leaf=inputs.is_list_of_numbers)
        for name, value in values.items()
    ]


def same_rows_where_alike(values: list[Any]) -> list[Any]:
    """`same_rows` for values that may be different tables: only those of one set of rows move."""
    indexes = [index for index in map(rows_of, values) if index is not None]

    def moved(value: Any) -> Any:
        own = rows_of(value)
        if own is None:
            return value
        alike = (i for i in indexes if len(i) == len(own) and (i is own or _is_reordering(own, i)))
        return on_rows("args", value, next(alike, None))

    return list(map(moved, values))


def alike(axis: int = -1, /, **values: Any) -> list[Any]:
    """Arrays with one value for each state, in the order of the first that has labels.

    A Series lies along ``axis``. Data frames are matched along their other axis too.
    """
    if all(value is None or isinstance(value, (Array, np.ndarray)) for value in values.values()):
        return list(values.values())
    frames = {name: value for name, value in values.items() if hasattr(value, "columns")}
    if axis in (0, -2) and frames:
        columns = of(next(iter(frames.values())))
        frames = {name: in_order(name, frame, columns) for name, frame in frames.items()}
        return same_rows(**values | frames)
    values |= dict(zip(frames, same_rows(**frames), strict=True))
    order = next(filter(None, map(of, values.values())), None)
    return [in_order(name, value, order) for name, value in values.items()]


def as_new_rows(
    name: str,
    value: ArrayLike,
    shape: tuple[int, ...],
    columns: Labels,
    convert: Callable[[str, ArrayLike], Numbers] = inputs.as_array,
) -> Numbers:
    """Rows for a fitted model, whose own rows had this ``shape`` and these ``columns``.

    One example alone is one row, except that a 1-D array is one column if the model has only one.
    """
    has_row_labels = shape == (1,) and not hasattr(value, "columns")
    value = convert(name, value if has_row_labels else in_order(name, value, columns))
    is_column = shape == (1,) and np.ndim(value) == 1
    rows = value[:, None] if is_column else value[None] if np.shape(value) == shape else value
    if np.shape(rows)[1:] != shape or not len(rows):
        raise ValueError(
            f"{name} has shape {np.shape(value)}. Pass rows of shape {shape}, as in training."
        )
    inputs.require(name, value, np.isfinite, "is not finite. Drop or fill in that row.")
    return rows


def as_codes(name: str, value: ArrayLike, classes: Labels = None) -> tuple[Numbers, Labels]:
    """Named classes as numbers from 0, and the names. Numbers stay as they are, with no names.

    The order is that of ``classes``, or of a pandas column's categories, or else alphabetical.
    """
    try:
        return inputs.as_array(name, value), None
    except ValueError:
        names = np.asarray(value, object)
        if not any(isinstance(item, str) for item in names.flat):
            raise
    if classes is None:
        found = sorted({item for item in names.flat if isinstance(item, str)})
        classes = tuple(getattr(getattr(value, "dtype", None), "categories", found))
    try:
        return positions(names, classes).astype(np.float64), classes
    except KeyError as error:
        raise ValueError(
            f"{name} holds {error}, which is not among the classes {inputs.listed(classes)}. "
            "Drop or recode those rows."
        ) from None


def with_codes(value: ArrayLike, classes: dict[int, tuple[str, ...]]) -> ArrayLike:
    """A table with codes in its columns of labels. `inputs.as_array` names any fault that is left.

    Each column's new labels are appended to ``classes``, so that a later table shares the codes.
    """
    try:
        table = np.asarray(None if isinstance(value, Array) else value)
    except (TypeError, ValueError):
        return value
    if table.dtype.kind not in "OSU" or table.ndim not in (1, 2) or not table.size:
        return value
    # From the value, since NumPy turns the numbers of a mixed list into text.
    table = np.array(value, object).reshape(len(table), -1)
    for index, column in enumerate(table.T):
        if all(isinstance(item, (numbers.Number, np.bool)) for item in column):
            continue
        is_missing = np.array([not isinstance(x, str) and str(x) in _MISSING for x in column])
        is_label = ~is_missing & [not isinstance(item, _NOT_LABELS) for item in column]
        names = list(map(str, column[is_label]))
        classes[index] = tuple(dict.fromkeys([*classes.get(index, ()), *names]))
        column[is_missing], column[is_label] = np.nan, positions(names, classes[index])
    return table


def positions(items: ArrayLike, classes: Sequence[Any]) -> np.ndarray:
    """The place of each item among ``classes``. One that is not there raises a `KeyError`."""
    place, items = {label: i for i, label in enumerate(classes)}, np.asarray(items, object)
    return np.array([place[item] for item in items.ravel().tolist()], np.int32).reshape(items.shape)
