"""The arguments that the core's functions share: their checks on the host, and their kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import inputs, kernels, labels
from fejax._base.inputs import ArrayLike, Numbers
from fejax._base.kernels import Function
from fejax._base.sharding import on_any_mesh, spec_of


class Arguments(NamedTuple):
    """What `gibbs` takes, and ``q`` where there is one. ``offset`` was taken from the loss."""

    loss: Numbers
    temperature: Numbers
    prior: Numbers | None = None
    log_prior: Numbers | None = None
    where: Any = None
    q: Numbers | None = None
    offset: Numbers | None = None


def checked(given: Arguments, axis: int, *, centre: bool = True) -> Arguments:
    """The host's share of the work. With ``centre``, float64 losses keep their differences."""
    if isinstance(given.loss, Array) and all(value is None for value in given[2:]):
        return Arguments(given.loss, inputs.as_non_negative("temperature", given.temperature))
    if given.prior is not None and given.log_prior is not None:
        raise ValueError("prior and log_prior were both given. Pass one of them.")
    loss, temperature, prior, log_prior, where, q, _ = aligned(given, axis)
    temperature = inputs.as_non_negative("temperature", temperature)
    loss = inputs.as_array("loss", loss)
    axis = inputs.states_axis("loss", np.shape(loss), axis)
    where = None if where is None else _as_mask(where, loss.shape, axis)

    def visible(name: str, value: ArrayLike, check: Callable, hidden: float, idle: float) -> Any:
        """A value is checked only where the mask is known to show it."""
        value = inputs.as_array(name, value)
        if where is None or not inputs.on_host(value):
            return check(name, value, axis)
        if not isinstance(where, np.ndarray):
            return value
        value = along(name, np.asarray(value), loss.shape, axis)
        filler = np.where(where.any(axis, keepdims=True), hidden, idle).astype(value.dtype)
        return check(name, np.where(where, value, filler), axis)

    loss = visible("loss", loss, lambda name, value, _: as_loss(name, value), np.inf, np.inf)
    if prior is not None:
        prior = visible("prior", prior, inputs.as_weights, 0, 1)
    if log_prior is not None:
        log_prior = visible("log_prior", log_prior, as_log_weights, -np.inf, 0)
    if q is not None:
        q = inputs.as_array("q", q)
        q = inputs.as_distribution("q", q, -1 if np.ndim(q) == 1 else axis)
    given = Arguments(loss, temperature, prior, log_prior, where, q)
    return _centred(given, axis) if centre and inputs.is_narrowed(loss) else given


def aligned(given: Arguments, axis: int) -> Arguments:
    """Labelled arguments in the order of the loss. A Series of temperatures names its problems."""
    per_state = {k: v for k, v in given._asdict().items() if k not in ("temperature", "offset")}
    given = given._replace(**dict(zip(per_state, labels.alike(axis, **per_state), strict=True)))
    return given._replace(temperature=per_problem("temperature", given.temperature, given, axis))


def per_problem(name: str, value: ArrayLike, given: Arguments, axis: int) -> ArrayLike:
    """A value for each row or column of a data frame of losses, in that frame's order."""
    if axis in (0, -2):
        return labels.in_order(name, value, labels.columns_of(given.loss))
    is_frame = hasattr(given.loss, "columns")
    return labels.on_rows(name, value, labels.rows_of(given.loss) if is_frame else None)


def as_loss(name: str, loss: ArrayLike) -> Numbers:
    """Real numbers, or ``+inf`` for a state that is removed."""
    loss = inputs.as_array(name, loss)
    advice = "is not a valid loss. Pass real numbers, or +inf to remove a state."
    inputs.require(name, loss, lambda values: values > -np.inf, advice)
    return loss


def as_log_weights(name: str, value: ArrayLike, axis: int = -1) -> Numbers:
    """The logarithms of weights, of which only the differences along ``axis`` matter."""
    value = inputs.as_array(name, value)
    if not inputs.on_host(value):
        return value
    advice = "is not allowed. Pass real numbers, or -inf for a weight of 0."
    inputs.require(name, value, lambda v: v < np.inf, advice)
    axis = inputs.states_axis(name, np.shape(value), -1 if np.ndim(value) == 1 else axis)
    largest = value.max(axis, keepdims=True)
    if np.isinf(largest).any():
        raise ValueError(f"{name} is -inf everywhere along an axis. Make some entry finite.")
    return value - largest


def _as_mask(where: ArrayLike, shape: tuple[int, ...], axis: int) -> Any:
    if not isinstance(where, Array):
        where = inputs.as_array("where", where)
        advice = "is neither True nor False. Pass True for each state that counts."
        inputs.require("where", where, lambda w: (w == 0) | (w == 1), advice)
        where = np.asarray(where, bool) if inputs.on_host(where) else where
    if where.ndim == 1:
        where = where.reshape(-1, *(1,) * (-1 - axis))
    inputs.broadcast_shape("Give the mask the axes of the loss.", where=where.shape, loss=shape)
    return where.reshape((1,) * (len(shape) - where.ndim) + where.shape)


def _centred(given: Arguments, axis: int) -> Arguments:
    loss, prior, log_prior = given.loss, given.prior, given.log_prior
    is_real = np.isfinite(loss)
    offset = loss.min(axis, keepdims=True, where=is_real, initial=np.inf)
    is_reached = log_prior is None and not isinstance(given.where, Array)
    if not (is_reached and (prior is None or (inputs.on_host(prior) and prior.all()))):
        # The best state may be one that is removed. This offset enlarges no loss.
        highest = loss.max(axis, keepdims=True, where=is_real, initial=-np.inf)
        offset = np.minimum(np.maximum(offset, 0), highest)
    offset = np.where(np.isfinite(offset), offset, 0)
    _require_range(loss, offset, given.temperature)
    # A difference beyond float32 removes its state, as it should.
    with np.errstate(over="ignore"):
        return given._replace(loss=(loss - offset).astype(np.float32), offset=offset)


def _require_range(loss: np.ndarray, offset: np.ndarray, temperature: Numbers) -> None:
    """Raise if a temperature is outside float32's range, and the losses are on its scale."""
    values = np.ravel(temperature).astype(float) if inputs.on_host(temperature) else np.empty(0)
    for value in values[(values < 1e-34) | (values > 1e34)]:
        gap = loss - offset
        if np.any((gap > value / 1e7) & (gap / 100 < value)):
            raise ValueError(
                f"temperature = {value:g} and the losses are outside the range of float32. Divide "
                "both by one number, or enable float64."
            )


def along(name: str, weights: Numbers, shape: tuple[int, ...], axis: int) -> Numbers:
    """Weights that broadcast against ``shape``; a vector is laid along the (negative) axis."""
    given = weights.shape
    if weights.ndim == 1:
        weights = weights.reshape(-1, *(1,) * (-1 - axis))
    if weights.ndim < -axis or weights.shape[axis] != shape[axis]:
        raise ValueError(
            f"{name} has shape {given}, but there are {shape[axis]} states along axis {axis} of "
            f"shape {shape}. Pass one value for each state."
        )
    advice = "Give both the same batch axes."
    inputs.broadcast_shape(advice, **{name: weights.shape, "the states": shape})
    return weights


def kernel(fn: Function, static: tuple[str, ...] = ()) -> Function:
    """Compile ``fn(arguments, axis, ...)``. Its results are sharded as the arguments are."""
    return kernels.jit(on_any_mesh(fn, layouts=_layouts), static_argnames=("axis", *static))


def _layouts(given: Arguments, axis: int, *_: Any) -> list[tuple]:
    """The mesh axes of a result with one value for each state, and of one for each problem."""
    axis = inputs.states_axis("loss", jnp.shape(given.loss), axis)
    per_state = given.loss, given.prior, given.log_prior, given.where, given.q
    specs = [spec_of(array) for array in per_state if array is not None]
    specs = [spec + (None,) * (-1 - axis) if len(spec) == 1 else spec for spec in specs]
    batch = [None] * (-1 - axis) + list(spec_of(given.temperature))
    batch.insert(len(batch) + 1 + axis, None)
    specs.append(tuple(batch[-max(np.ndim(given.temperature) + 1, -axis) :]))
    rank = max(map(len, specs))
    columns = zip(*((None,) * (rank - len(spec)) + spec for spec in specs), strict=True)
    names = [next(filter(None, column), None) for column in columns]
    return [tuple(names), tuple(name for i, name in enumerate(names) if i != rank + axis)]
