"""Inputs that carry labels, as pandas objects do, and so are matched by name and not by place."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from fejax._base import inputs
from fejax._base.inputs import ArrayLike, Numbers

Labels: TypeAlias = tuple[Any, ...] | None
"""Hashable, so that a result can keep them in a static field."""


def of(value: Any) -> Labels:
    """A data frame's columns, a Series's index or a dict's keys; None if they only count from 0."""
    if not hasattr(value, "keys") or type(value.keys()).__name__ == "RangeIndex":
        return None
    return tuple(value.keys())


def columns_of(data: Any) -> Labels:
    """`of` for data with one row for each example, where a Series's index names only its rows."""
    return of(data) if hasattr(data, "columns") else None


def in_order(name: str, value: Any, labels: Labels) -> Any:
    """``value`` with its last axis in the order of ``labels``, if both have labels."""
    own = of(value)
    if labels is None or own is None or (own == labels and not isinstance(value, dict)):
        return value
    if len(own) != len(labels) or set(own) != set(labels) or len(set(own)) < len(own):
        raise ValueError(
            f"{name} has the labels {inputs.listed(own)}, but needs {inputs.listed(labels)}. Pass "
            "the same labels, or a plain array."
        )
    if isinstance(value, dict):
        return [value[label] for label in labels]
    return value.reindex(list(labels), axis=value.ndim - 1)


def alike(first: Any, **others: Any) -> list[Any]:
    """The others, each with one value for each state, in the order of the first that has labels."""
    order = next(filter(None, map(of, (first, *others.values()))), None)
    return [in_order(name, value, order) for name, value in others.items()]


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
    codes = {label: float(code) for code, label in enumerate(classes)}
    for item in names.flat:
        if item not in codes:
            raise ValueError(
                f"{name} holds {item!r}, which is not among the classes {inputs.listed(classes)}. "
                "Drop or recode those rows."
            )
    return np.reshape([codes[item] for item in names.flat], names.shape), classes
