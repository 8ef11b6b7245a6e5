"""From a user's arguments to a problem: `checked` on the host, then `posed` inside a `kernel`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import inputs, kernels, labels
from fejax._base.inputs import ArrayLike, Numbers
from fejax._base.sharding import on_any_mesh, on_its_device, spec_of
from fejax.core.penalties import KL, Penalty
from fejax.core.problem import GibbsProblem, for_each_problem, least_prior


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
    """Converted, aligned and checked. ``centre`` takes an offset from float64 losses."""
    if isinstance(given.loss, Array) and all(value is None for value in given[2:]):
        return Arguments(given.loss, inputs.as_non_negative("temperature", given.temperature))
    if given.prior is not None and given.log_prior is not None:
        raise ValueError("prior and log_prior were both given. Pass one of them.")
    per_state = {k: v for k, v in given._asdict().items() if k not in ("temperature", "offset")}
    loss, prior, log_prior, where, q = labels.alike(axis, **per_state)
    temperature = per_problem("temperature", given.temperature, loss, axis)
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


def posed(given: Arguments, penalty: Penalty | None, axis: int) -> tuple[Penalty, GibbsProblem]:
    """The penalty and the problem, from arguments that were `checked`."""
    axis = inputs.states_axis("loss", jnp.shape(given.loss), axis)
    dtype = inputs.float_dtype(given.loss, given.prior, given.log_prior, given.q)
    loss, prior, log_prior = jnp.asarray(given.loss, dtype), given.prior, given.log_prior
    penalty, temperature = _for_batch(penalty or KL(), given.temperature, loss, axis)
    if prior is not None:
        prior = along("prior", jnp.asarray(prior, dtype), loss.shape, axis)
    if log_prior is not None:
        log_prior = along("log_prior", jnp.asarray(log_prior, dtype), loss.shape, axis)

    is_valid, handicap = penalty.is_valid(), None
    if given.where is not None:
        where = given.where != 0
        is_valid &= jnp.all(~where | (given.where == 1), axis, keepdims=True)
        loss = jnp.where(where, loss, jnp.inf)
        # A problem with no state left keeps a prior, so that it is empty and not invalid.
        is_idle = ~jnp.any(where, axis, keepdims=True)
        if log_prior is not None:
            log_prior = jnp.where(where, log_prior, jnp.where(is_idle, 0, -jnp.inf))
        elif prior is not None or is_relative(penalty):
            prior = uniform(loss, axis) if prior is None else prior
            prior = jnp.where(where, prior, is_idle)
    if log_prior is not None:
        prior, handicap = from_logarithms(penalty, log_prior, axis)
    problem = GibbsProblem.of(loss, temperature, prior, axis, penalty.support)
    problem = problem.replace(is_valid=problem.is_valid & is_valid, handicap=handicap)
    return penalty, penalty._pivoted(problem)


def per_problem(name: str, value: ArrayLike, loss: ArrayLike, axis: int) -> ArrayLike:
    """A value for each row or column of a data frame of losses, in that frame's order."""
    if axis in (0, -2):
        return labels.in_order(name, value, labels.columns_of(loss))
    return labels.on_rows(name, value, labels.rows_of(loss) if hasattr(loss, "columns") else None)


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


def kernel[Function: Callable[..., Any]](fn: Function, static: tuple[str, ...] = ()) -> Function:
    """Compile ``fn(arguments, axis, ...)``. Its results are sharded as the arguments are."""
    fn = on_any_mesh(fn, layouts=_layouts)
    return on_its_device(kernels.jit(fn, static_argnames=("axis", *static)))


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


def checked_penalty(penalty: Penalty, *, may_be_batch: bool = False) -> Penalty:
    """The penalty, unless it is not one or has parameters on the host that it does not allow."""
    if not isinstance(penalty, Penalty):
        raise ValueError(f"penalty = {penalty!r} is not a Penalty. Pass one such as `fejax.KL()`.")
    penalty = jax.tree.map(
        lambda leaf: inputs.as_array("penalty", leaf) if np.ndim(leaf) else leaf,
        penalty,
        is_leaf=inputs.is_list_of_numbers,
    )
    parameters = jax.tree.leaves(penalty)
    if not may_be_batch and any(map(np.ndim, parameters)):
        raise ValueError(f"The parameters of {penalty!r} must be scalars. Sweep them with `vmap`.")
    if not any(isinstance(x, Array) for x in parameters) and not np.all(penalty.is_valid()):
        name = type(penalty).__name__
        raise ValueError(f"penalty = {penalty!r} is out of range. See `help({name})`.")
    return penalty


def as_argument(penalty: Penalty) -> Penalty | None:
    """The penalty for a kernel. None stands for KL, and is quicker for ``jit`` to dispatch."""
    return None if type(penalty) is KL else checked_penalty(penalty, may_be_batch=True)


def uniform(loss: Array, axis: int) -> Array:
    """Equal weights along the negative ``axis``."""
    return jnp.ones((loss.shape[axis],) + (1,) * (-1 - axis), inputs.float_dtype(loss))


def is_relative(penalty: Penalty) -> bool:
    """Whether ``D`` without a prior is that from a uniform one, and so counts the states."""
    return type(penalty).terms_without_prior is Penalty.terms_without_prior


def _for_batch(
    penalty: Penalty, temperature: Array, loss: Array, axis: int
) -> tuple[Penalty, Array]:
    """Shape the penalty's parameters like the temperature, and broadcast that against them."""
    penalty = jax.tree.map(lambda x: jnp.asarray(x, loss.dtype), penalty)
    shapes = {
        f"the penalty's parameter {i}": x.shape for i, x in enumerate(jax.tree.leaves(penalty))
    }
    if not any(shapes.values()):
        return penalty, temperature
    batch = tuple(np.delete(loss.shape, axis).tolist())
    advice = "Like a temperature, a parameter broadcasts against the loss's shape without axis."
    shapes["temperature"] = jnp.shape(temperature)
    rank = len(inputs.broadcast_shape(advice, **shapes, **{"the batch of losses": batch}))
    temperature = jnp.broadcast_to(temperature, np.broadcast_shapes(*shapes.values()))
    return jax.tree.map(lambda x: for_each_problem(x, rank, axis), penalty), temperature


def from_logarithms(penalty: Penalty, log_prior: Array, axis: int) -> tuple[Array, Array | None]:
    """A prior that has not underflowed, and the handicap that makes up for raising it."""
    log_prior = jax.nn.log_softmax(log_prior, axis)
    floor = jnp.asarray(math.log(least_prior(log_prior.dtype)), log_prior.dtype)
    is_raised = (log_prior < floor) & (log_prior > -jnp.inf)
    shortfall = jnp.where(is_raised, floor - log_prior, 0)
    return jnp.exp(jnp.where(is_raised, floor, log_prior)), penalty._handicap(floor, shortfall)
