"""Conversion and checking of what users pass in.

Host values (Python, NumPy, pandas) are checked here and raise. Device values are never read,
since that would wait for the device: kernels turn a bad one into NaN with `nan_unless`.
"""

import sys
import warnings
from collections.abc import Callable, Sequence
from datetime import date, timedelta
from itertools import takewhile
from traceback import walk_stack
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base.numerics import namespace

type ArrayLike = Any
"""A JAX or NumPy array, a number, a nested list or a pandas object."""

type Numbers = Any
"""What `as_array` returns: a JAX array, a floating NumPy array or a Python float."""

type PyTree = Any

_MOST_LISTED = 10


def on_host(value: Numbers) -> bool:
    """Whether a converted value can be read without waiting for a device."""
    return isinstance(value, (float, np.ndarray))


def as_array(name: str, value: ArrayLike) -> Numbers:
    """Leave a JAX array alone; make anything else floating-point on the host, at full width."""
    if type(value) is float or isinstance(value, Array):
        return value
    if type(value) is int:
        return float(value)
    try:
        array = _with_nan_for_missing(value)
        if value is None or array.dtype.kind in "cSUMm":
            raise TypeError
        is_floating = jnp.issubdtype(array.dtype, jnp.floating)
        return array if is_floating else array.astype(np.float64)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except (TypeError, ValueError):
        raise ValueError(_why_not_numbers(name, value)) from None


def _with_nan_for_missing(value: ArrayLike) -> np.ndarray:
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.filled(value.astype(np.float64), np.nan)
    dtypes = set(value.dtypes) if hasattr(value, "columns") else set()
    if len(dtypes) > 1 and all(getattr(dtype, "kind", "O") in "biuf" for dtype in dtypes):
        # NumPy would make a Python object of each entry.
        return value.to_numpy(np.float64, na_value=np.nan)
    array = np.asarray(value)
    has_gaps = array.dtype == object and hasattr(value, "isna")
    return np.where(value.isna(), np.nan, array) if has_gaps else array


def _why_not_numbers(name: str, value: Any) -> str:
    for label in getattr(value, "columns", ()):
        try:
            if np.ndim(value[label]) == 1:  # A repeated label gives a frame.
                as_array(f"{name}[{label!r}]", value[label])
        except ValueError as error:
            return str(error)
    try:
        items = np.asarray(value, object).flat
    except ValueError:  # Arrays that differ beyond their first axis.
        items = iter(value)
    item = next((x for x in items if not isinstance(x, (int, float, np.floating))), value)
    kind = getattr(getattr(value, "dtype", None), "kind", None)
    if isinstance(item, str):
        reason = f"holds {item!r}. Encode categories with `pandas.get_dummies` or `.cat.codes`"
    elif isinstance(item, (date, timedelta)) or kind in ("M", "m"):
        reason = "holds times. Subtract an origin from dates, and divide by a unit such as a day"
    elif item is not value and isinstance(item, (list, tuple, np.ndarray)):
        reason = "has rows of different lengths. Pad them"
    else:
        verb, noun = "is" if item is value else "holds", type(item).__name__
        reason = f"{verb} a {noun}. Check the order of the arguments, or convert it"
    return f"{name} must be a rectangular array of real numbers, but {reason}."


def as_data(name: str, value: ArrayLike) -> Numbers:
    """`as_array` for a user's own function, which may index with integers and booleans.

    Such data cannot be centred, so this warns if float32 leaves little of a column's variation.
    """
    if type(value) is np.ndarray and _is_whole(value):
        return value
    numbers = as_array(name, value)
    if not isinstance(numbers, np.ndarray):
        return numbers
    is_mixed = hasattr(value, "columns") and len(set(value.dtypes)) > 1
    if not is_mixed and _is_whole(given := np.asarray(value)) and (given == numbers).all():
        return given
    if is_narrowed(numbers) and numbers.ndim in (1, 2) and len(numbers) >= 16:
        _warn_if_rounded_away(name, numbers[:: len(numbers) // 16])
    return numbers


def _is_whole(array: np.ndarray) -> bool:
    """Whether it holds booleans, or integers that JAX's narrower type does not wrap round."""
    is_integral = array.dtype.kind in "biu"
    return is_integral and (array.astype(jax.dtypes.canonicalize_dtype(array.dtype)) == array).all()


def _warn_if_rounded_away(name: str, rows: np.ndarray) -> None:
    low, high = np.atleast_1d(rows.min(0), rows.max(0))
    # Below the first limit, the variation is float64's own rounding of a constant.
    with np.errstate(invalid="ignore"):
        is_lost = (high - low > 1e-13 * abs(low)) & (high - low < 1e-5 * abs(low))
    if np.any(is_lost):
        column = np.argmax(is_lost)
        warn(
            f"{name}{f'[:, {column}]' if rows.ndim == 2 else ''} varies by about "
            f"{high[column] - low[column]:.2g} around {low[column]:.2g}, and float32 rounds much "
            "of that away. Subtract an origin from it, or enable float64.",
            RuntimeWarning,
        )


def is_list_of_numbers(node: Any) -> bool:
    """An ``is_leaf`` for pytrees, in which such a list, nested or not, stands for one array."""
    if not isinstance(node, list) or not node:
        return False
    if isinstance(node[0], (list, tuple)):
        return all(isinstance(row, (list, tuple)) and is_list_of_numbers(list(row)) for row in node)
    return all(isinstance(x, (int, float, np.number, np.bool_)) for x in node)


def as_key(key: Any) -> Array:
    """A typed PRNG key. The raw data of `jax.random.PRNGKey` is wrapped."""
    if isinstance(key, (Array, np.ndarray)):
        if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) and not key.ndim:
            return key  # type: ignore[return-value]
        if key.dtype == np.uint32 and key.ndim == 1:
            return jax.random.wrap_key_data(key)  # type: ignore[arg-type]
    found = f"{type(key).__name__}{f' of shape {key.shape}' if hasattr(key, 'shape') else ''}"
    raise ValueError(
        f"key must be one PRNG key, but found {found}. Pass `jax.random.key(0)` first."
    )


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the line of the user's own code that led here."""
    inside = ("fejax", "jax", "contextlib")
    stack = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe()))
    depth = sum(1 for _ in takewhile(lambda module: module.partition(".")[0] in inside, stack))
    warnings.warn(message, category, stacklevel=depth + 1)


def listed(items: Sequence[Any]) -> str:
    """A list for a message, cut short if it is long."""
    more = f", and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
    return f"[{', '.join(map(repr, items[:_MOST_LISTED]))}{more}]"


def require(name: str, value: Numbers, holds: Callable[[Any], Any], advice: str) -> None:
    """Raise, naming the first entry at fault, if ``holds(value)`` fails anywhere on the host."""
    if not on_host(value):
        return
    good = holds(value)
    if good is True or np.all(good):
        return
    index = np.unravel_index(np.argmin(good), np.shape(good))
    position = f"[{', '.join(map(str, index))}]" if index else ""
    raise ValueError(f"{name}{position} = {np.asarray(value)[index]} {advice}")


def as_non_negative(name: str, value: ArrayLike) -> Numbers:
    """A temperature, step size or tolerance: zero and infinity are allowed."""
    value = as_array(name, value)
    require(name, value, lambda v: v >= 0, "is not allowed. Pass a number that is at least 0.")
    return value


def as_count(name: str, value: Any, least: int = 1) -> int:
    """A whole number that sets a shape."""
    if not isinstance(value, (int, np.integer)) or value < least:
        raise ValueError(f"{name} = {value!r} is not allowed. Pass a Python int, at least {least}.")
    return int(value)


def as_scalar(name: str, value: ArrayLike) -> Numbers:
    """One temperature or tolerance, for a solver that takes no batch of them."""
    value = as_non_negative(name, value)
    if np.ndim(value):
        raise ValueError(f"{name} has shape {value.shape}. Pass one number; `jax.vmap` sweeps it.")
    return float(value) if on_host(value) else value


def as_one_temperature(temperature: ArrayLike, *, finite: bool = True) -> Numbers:
    """`as_scalar` for a temperature, which most solvers need to be finite."""
    temperature = as_scalar("temperature", temperature)
    if finite:
        require("temperature", temperature, np.isfinite, "is not allowed. Pass a finite one.")
    return temperature


def as_weights(name: str, value: ArrayLike, axis: int = -1) -> Numbers:
    """Non-negative weights, of which only the ratios along ``axis`` matter."""
    value = as_array(name, value)
    if not on_host(value):
        return value
    require(
        name,
        value,
        lambda v: (v >= 0) & (v < np.inf),
        "is not a weight. Pass finite, non-negative weights, not logits or log-probabilities.",
    )
    value = np.asarray(value)
    axis = states_axis(name, value.shape, -1 if value.ndim == 1 else axis)
    largest = value.max(axis, keepdims=True)
    if not largest.all():
        raise ValueError(f"{name} is zero everywhere along an axis. Make some weight positive.")
    # Scale first: float64 weights may lie outside the range of float32.
    return value / largest


def as_distribution(name: str, value: ArrayLike, axis: int = -1) -> Numbers:
    """Probabilities that sum to 1 along ``axis``."""
    value = as_array(name, value)
    if on_host(value):
        advice = "Pass probabilities: use `gibbs(-logits)` for logits, and normalise counts."
        require(name, value, lambda v: v >= 0, f"is not a probability. {advice}")
        total = np.sum(value, states_axis(name, np.shape(value), axis), dtype=np.float64)
        require(
            f"{name}.sum({axis})",
            np.asarray(total),
            lambda t: _is_unit_or_empty(t, np.result_type(value)),
            f"is not 1. {advice}",
        )
    return value


def is_distribution(q: Array, axis: int) -> Array:
    """The device's side of `as_distribution`; ``axis`` is kept with length 1."""
    total = jnp.sum(q, axis, float_dtype(q), keepdims=True)
    dtype = q.dtype if jnp.issubdtype(q.dtype, jnp.floating) else float
    return _is_unit_or_empty(total, dtype) & (jnp.min(q, axis, keepdims=True) >= 0)


def _is_unit_or_empty(total: Any, dtype: Any) -> Any:
    # All zeros is what `gibbs` returns when every state is removed.
    return (abs(total - 1) <= max(1e-3, 2 * float(jnp.finfo(dtype).eps))) | (total == 0)


def as_columns(name: str, value: ArrayLike, *, check_finite: bool = True) -> Numbers:
    """Finite data with one row per example; a 1-D array is one column."""
    value = as_array(name, value)
    if np.ndim(value) not in (1, 2) or 0 in np.shape(value):
        raise ValueError(
            f"{name} has shape {np.shape(value)}. Pass (rows, columns), with at least one of each."
        )
    if check_finite:
        require(name, value, np.isfinite, "is not finite. Drop or fill in that row.")
    return value[:, None] if value.ndim == 1 else value


def as_rows(name: str, value: ArrayLike) -> Numbers:
    """`as_columns` for examples of any shape, such as images."""
    value = as_array(name, value)
    if np.ndim(value) <= 2:
        return as_columns(name, value)
    return as_columns(name, value.reshape(len(value), -1)).reshape(value.shape)


def is_narrowed(value: Numbers) -> bool:
    """Whether JAX will cut this host array to float32, so that it should be centred first."""
    return (
        isinstance(value, np.ndarray)
        and value.dtype == np.float64
        and jax.dtypes.canonicalize_dtype(np.float64) != np.float64
    )


def states_axis(name: str, shape: tuple[int, ...], axis: int) -> int:
    """``axis`` counted from the end, where broadcasting cannot move it."""
    if not -len(shape) <= axis < len(shape):
        raise ValueError(
            f"{name} has shape {shape}, which has no axis {axis}. Pass one value for each state."
        )
    if shape[axis] == 0:
        raise ValueError(f"{name} has shape {shape}, with no states. Pass at least one.")
    return axis % len(shape) - len(shape)


def broadcast_shape(advice: str, **shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that the named shapes broadcast to."""
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        found = " and ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(f"The shapes of {found} do not broadcast. {advice}") from None


def float_dtype(*arrays: Any) -> np.dtype:
    """The type to compute in: that of the floating inputs, and at least float32."""
    dtypes = [jnp.result_type(a) for a in arrays if a is not None]
    floating = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]
    return jnp.result_type(jnp.float32, *floating) if floating else jnp.result_type(float)


def nan_unless(valid: Any, dtype: Any) -> Array:
    """A factor that makes a value, and its gradient too, NaN where the input was not valid."""
    return namespace(valid).where(valid, 1, np.nan).astype(dtype)
