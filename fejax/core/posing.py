"""From a user's arguments and penalty to a `Problem`: masks, log priors and batches of orders."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import inputs
from fejax.core.arguments import Arguments, along
from fejax.core.penalties import KL
from fejax.core.penalty import Penalty
from fejax.core.problem import Problem, for_each_problem, least_prior, pose


def checked_penalty(penalty: Penalty, *, may_be_batch: bool = False) -> Penalty:
    """The penalty, unless it is not one or has parameters on the host that it does not allow."""
    if not isinstance(penalty, Penalty):
        raise ValueError(f"penalty = {penalty!r} is not a Penalty. Pass one such as `fejax.KL()`.")
    penalty = jax.tree.map(_as_parameter, penalty, is_leaf=inputs.is_list_of_numbers)
    parameters = jax.tree.leaves(penalty)
    if not may_be_batch and any(map(np.ndim, parameters)):
        raise ValueError(f"The parameters of {penalty!r} must be scalars. Sweep them with `vmap`.")
    if not any(isinstance(x, Array) for x in parameters) and not np.all(penalty.is_valid()):
        name = type(penalty).__name__
        raise ValueError(f"penalty = {penalty!r} is out of range. See `help({name})`.")
    return penalty


def _as_parameter(leaf: Any) -> Any:
    return inputs.as_array("penalty", leaf) if np.ndim(leaf) else leaf


def as_argument(penalty: Penalty) -> Penalty | None:
    """None stands for KL, which spares a small call a tenth of its time."""
    return None if type(penalty) is KL else checked_penalty(penalty, may_be_batch=True)


def posed(given: Arguments, penalty: Penalty | None, axis: int) -> tuple[Penalty, Problem]:
    """The kernel's share of the work, for arguments that were `checked`."""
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
        elif prior is not None or _is_relative(penalty):
            prior = uniform(loss, axis) if prior is None else prior
            prior = jnp.where(where, prior, is_idle)
    if log_prior is not None:
        prior, handicap = from_logarithms(penalty, log_prior, axis)
    problem = pose(loss, temperature, prior, axis, penalty.support)
    problem = problem.replace(is_valid=problem.is_valid & is_valid, handicap=handicap)
    return penalty, penalty.pivoted(problem)


def uniform(loss: Array, axis: int) -> Array:
    """Equal weights along the negative ``axis``."""
    return jnp.ones((loss.shape[axis],) + (1,) * (-1 - axis), inputs.float_dtype(loss))


def _is_relative(penalty: Penalty) -> bool:
    """Whether ``D`` without a prior is that from a uniform one, and so counts the states."""
    return type(penalty).terms_without_prior is Penalty.terms_without_prior


def _for_batch(
    penalty: Penalty, temperature: Array, loss: Array, axis: int
) -> tuple[Penalty, Array]:
    """The penalty with its parameters laid out as temperatures are, and one for each of them."""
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
    return jnp.exp(jnp.where(is_raised, floor, log_prior)), penalty.handicap(floor, shortfall)
