"""Conversion and checking of what users pass in.

Host values (Python, NumPy, pandas) are checked here and raise. Device values are never read,
since that would wait for the device: kernels turn a bad one into NaN with `nan_unless`.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

ArrayLike: TypeAlias = Any
"""A JAX or NumPy array, a number, a nested list or a pandas object."""

Numbers: TypeAlias = Any
"""What `as_array` returns: a JAX array, a floating NumPy array or a Python float."""

PyTree: TypeAlias = Any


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
        array = np.asarray(value)
        if value is None or array.dtype.kind in "cSUMm":
            raise TypeError(f"found {'None' if value is None else array.dtype}")
        is_floating = jnp.issubdtype(array.dtype, jnp.floating)
        return array if is_floating else array.astype(np.float64)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must be a rectangular array of real numbers ({error}). Convert it first."
        ) from None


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
    total = jnp.sum(jnp.where(q >= 0, q, jnp.nan), axis, float_dtype(q), keepdims=True)
    return _is_unit_or_empty(total, q.dtype if jnp.issubdtype(q.dtype, jnp.floating) else float)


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
    return jnp.where(valid, 1, jnp.nan).astype(dtype)
