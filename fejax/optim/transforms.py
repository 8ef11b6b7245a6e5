"""Mirror descent as optax transforms."""

import operator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from fejax._base import inputs, kernels
from fejax._base.derivatives import with_derivatives_of
from fejax._base.inputs import PyTree
from fejax._base.numerics import weigh
from fejax._base.solver import Status, is_traced
from fejax._base.stored import by_name
from fejax.core.arguments import along
from fejax.core.penalties import KL
from fejax.core.penalty import Penalty
from fejax.core.posing import checked_penalty
from fejax.core.problem import finite
from fejax.optim import adahedge
from fejax.optim.maps import MirrorMap, Orthant, PenalisedSimplex, Simplex, status_of

# `optax.inject_hyperparams` traces every Python int, defaults included, but not a NumPy one.
_LAST_AXIS: Any = np.int64(-1)


@by_name
class MirrorDescentState(NamedTuple):
    """The state of `mirror_descent`, and of `exponentiated_gradient` with a learning rate.

    Attributes:
        num_steps: The number of updates so far.
        dual: The iterate in the mirror's coordinates, such as log-weights, which do not underflow.
        lost: What rounding has taken from ``dual``; it is added back in the next step.
        expected: The parameters that the last update leads to, to notice the user's changes.
        status: ``Status.INVALID`` if the last update met parameters outside the set, or a NaN
            gradient, and so holds NaN; otherwise ``Status.RUNNING``.
    """

    num_steps: Array
    dual: PyTree
    lost: PyTree
    expected: PyTree
    status: Array


def centre_gradients(axis: int = _LAST_AXIS) -> optax.GradientTransformation:
    """``g − Σ w·g``. Put it first in any chain that ends in a step on the simplex.

    There a gradient is defined only up to a constant. The step ignores that constant, but
    clipping, Adam and the like do not, and it can stop them from learning.

    Args:
        axis: The axis along which the weights sum to 1.

    Example:
        >>> centre, weights = centre_gradients(), jnp.array([0.5, 0.5])
        >>> print(centre.update(jnp.array([100.0, 102.0]), centre.init(weights), weights)[0])
        [-1.  1.]
    """
    axis = _static_axis(axis)
    return optax.stateless(lambda updates, params: _centred(updates, _required(params), axis))


@partial(kernels.jit, static_argnames="axis")
def _centred(gradients: PyTree, params: PyTree, axis: int) -> PyTree:
    def centred(gradient: Array, weights: Array) -> Array:
        inputs.states_axis("params", jnp.shape(weights), axis)
        g, w = (x.astype(inputs.float_dtype(gradient, weights)) for x in (gradient, weights))
        # From the heaviest weight's gradient, so that a large constant leaves no rounding.
        g -= jnp.take_along_axis(g, jnp.argmax(w, axis, keepdims=True), axis)
        mean = jnp.sum(w * jnp.where(jnp.isfinite(g), g, 0), axis, keepdims=True)
        return (g - mean / jnp.sum(w, axis, keepdims=True)).astype(jnp.result_type(gradient, 1.0))

    return jax.tree.map(centred, gradients, params)


def exponentiated_gradient(
    learning_rate: optax.ScalarOrSchedule | None = None,
    *,
    axis: int = _LAST_AXIS,
    normalise: bool = True,
    maximize: bool = False,
    temperature: optax.ScalarOrSchedule = 0.0,
    prior: PyTree = None,
) -> optax.GradientTransformation:
    """The multiplicative update ``w ← w·exp(−learning_rate·gradient)``, normalised along ``axis``.

    This is `mirror_descent` with `KL`; see it for the other arguments. A weight that becomes tiny
    can recover, and one that is exactly 0 stays so.

    Args:
        learning_rate: Without one it is AdaHedge (de Rooij et al. 2014), which needs neither the
            gradients' scale nor the number of steps. Its state is an `AdaHedgeState`.
        normalise: Whether weights sum to 1. If not, they only stay non-negative.

    Example:
        >>> optimiser = exponentiated_gradient(1.0)
        >>> weights = jnp.array([0.5, 0.5])
        >>> state = optimiser.init(weights)
        >>> updates, state = optimiser.update(jnp.array([0.0, 1.0]), state, weights)
        >>> print(optax.apply_updates(weights, updates))
        [0.7311 0.2689]
    """
    if learning_rate is None:
        if not normalise or prior is not None or not _is_zero(temperature):
            raise ValueError(
                "Without a learning_rate, weights are normalised and have no temperature or prior. "
                "Pass a learning_rate, or start the weights at the prior."
            )
        geometry = Simplex(_static_axis(axis))
        return optax.GradientTransformation(
            lambda params: adahedge.init(geometry, _checked_start(geometry, params)),
            lambda updates, state, params=None: adahedge.update(
                geometry, updates, state, _required(params), maximize
            ),
        )
    penalty = KL() if normalise else Orthant()
    return mirror_descent(
        learning_rate, penalty, axis=axis, maximize=maximize, temperature=temperature, prior=prior
    )


def mirror_descent(
    learning_rate: optax.ScalarOrSchedule,
    penalty: Penalty | MirrorMap = KL(),
    *,
    axis: int = _LAST_AXIS,
    maximize: bool = False,
    temperature: optax.ScalarOrSchedule = 0.0,
    prior: PyTree = None,
) -> optax.GradientTransformation:
    """The step ``w ← gibbs(gradient, 1 / learning_rate, prior=w, penalty=penalty)``.

    It must come last in an ``optax.chain``, which on a simplex must begin with `centre_gradients`.
    ``update`` needs the parameters. They may be reset, mixed or zeroed between steps. Parameters
    outside the set raise in ``init``, and later give NaN and ``state.status == Status.INVALID``.

    Args:
        learning_rate: A step size, which may be traced, or a schedule.
        penalty: A `Penalty`, for distributions along ``axis`` of each leaf; or a `MirrorMap`,
            for its own set.
        axis: The axis along which weights sum to 1.
        maximize: Whether to ascend.
        temperature: Adds ``temperature·D(w‖prior)`` to the objective, so that a constant gradient
            leads to ``gibbs(gradient, temperature, prior)``. It may be a schedule.
        prior: A pytree like the parameters, or a prefix of one. By default it is uniform weights,
            or the point whose dual coordinates are 0.

    Example:
        >>> import fejax
        >>> optimiser = mirror_descent(1.0, fejax.Euclidean())
        >>> weights = jnp.array([0.5, 0.5])
        >>> state = optimiser.init(weights)
        >>> updates, state = optimiser.update(jnp.array([0.0, 2.0]), state, weights)
        >>> print(optax.apply_updates(weights, updates))
        [1. 0.]
    """
    geometry = _geometry(penalty, axis)
    step_size_at = _as_schedule("learning_rate", learning_rate)
    temperature_at = _as_schedule("temperature", temperature)
    has_pull = not _is_zero(temperature)

    def update(
        updates: PyTree, state: MirrorDescentState, params: PyTree = None
    ) -> tuple[PyTree, MirrorDescentState]:
        params = _required(params)
        step_size = step_size_at(state.num_steps)
        strength = temperature_at(state.num_steps) if has_pull else None
        return _update(geometry, updates, state, params, step_size, strength, priors, maximize)

    def as_prior(leaf: Any) -> Any:
        if isinstance(geometry, Simplex):
            return inputs.as_weights("prior", leaf, geometry.axis)
        return inputs.as_array("prior", leaf)

    priors = jax.tree.map(as_prior, prior, is_leaf=inputs.is_list_of_numbers)
    return optax.GradientTransformation(partial(_checked_start, geometry), update)


def _checked_start(geometry: MirrorMap, params: PyTree) -> MirrorDescentState:
    state = _init(geometry, jax.tree.map(_as_floating, params))
    if not is_traced(state.status) and state.status == Status.INVALID:
        raise ValueError(
            f"params are outside the set of {geometry!r}. Start inside it: weights must not be "
            "negative, and on a simplex they sum to 1 along `axis`. Use `optax.partition` to "
            "give other parameters another optimiser."
        )
    return state


def _required(params: PyTree) -> PyTree:
    if params is None:
        raise ValueError("params is None. Call `update(gradients, state, params)`.")
    return params


def _is_zero(setting: Any) -> bool:
    return isinstance(setting, (int, float)) and setting == 0


def _static_axis(axis: int) -> int:
    if isinstance(axis, Array):
        raise ValueError("axis cannot be traced. Give `inject_hyperparams` `static_args='axis'`.")
    return operator.index(axis)


def _geometry(penalty: Penalty | MirrorMap, axis: int) -> MirrorMap:
    if isinstance(penalty, MirrorMap):
        return penalty
    if isinstance(penalty, KL):
        return Simplex(_static_axis(axis))
    return PenalisedSimplex(_static_axis(axis), penalty=checked_penalty(penalty))


def _as_schedule(name: str, value: optax.ScalarOrSchedule) -> optax.Schedule:
    return (
        value if callable(value) else optax.constant_schedule(inputs.as_non_negative(name, value))
    )


def _as_floating(leaf: Any) -> Any:
    if not jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
        raise ValueError(f"params has a leaf of type {jnp.result_type(leaf)}. Pass real floats.")
    return leaf


def _dual_of(geometry: MirrorMap, x: Array) -> Array:
    return geometry.mirror(x.astype(inputs.float_dtype(x)))


@kernels.jit
def _init(geometry: MirrorMap, params: PyTree) -> MirrorDescentState:
    params = jax.tree.map(lambda x: jnp.array(x, x.dtype), params)
    status = status_of([geometry.contains(x) for x in jax.tree.leaves(params)])
    dual = jax.tree.map(lambda x: _dual_of(geometry, x), params)
    return MirrorDescentState(jnp.int32(0), dual, optax.tree.zeros_like(dual), params, status)


@kernels.jit
def _update(
    geometry: MirrorMap,
    gradients: PyTree,
    state: MirrorDescentState,
    params: PyTree,
    step_size: Array,
    temperature: Array | None,
    prior: PyTree,
    maximize: Array,
) -> tuple[PyTree, MirrorDescentState]:
    def update_leaf(
        x: Array, gradient: Array, dual: Array, lost: Array, expected: Array, prior: Array | None
    ) -> tuple[Array, Array, Array, Array]:
        dual, lost = _follow(geometry, x, expected, dual, lost)
        step = finite(jnp.asarray(step_size, dual.dtype))
        move = gradient.astype(dual.dtype) * jnp.where(maximize, -step, step)
        is_valid = geometry.accepts(x, expected) & (step >= 0)
        if temperature is not None:
            if prior is not None and isinstance(geometry, Simplex):
                axis = inputs.states_axis("params", x.shape, geometry.axis)
                prior = along("prior", prior, x.shape, axis)
            prior = None if prior is None else jnp.broadcast_to(prior.astype(dual.dtype), x.shape)
            # The pull is taken at the end of the step, so no step size can make it overshoot.
            strength = step * finite(jnp.asarray(temperature, dual.dtype))
            pull, stiffness = geometry.pull(dual, prior)
            damping = 1 + strength * stiffness
            move = move / damping + weigh(strength / damping, pull)
            is_valid &= temperature >= 0
        dual, lost, point = geometry.advance(dual, lost, move)
        change = (geometry.approach(x, point, dual) - x) * inputs.nan_unless(is_valid, dual.dtype)
        change = change.astype(x.dtype)
        return change, dual, lost, x + change

    priors = jax.tree.broadcast(prior, params, is_leaf=lambda node: node is None)
    results = jax.tree.map(
        update_leaf, params, gradients, state.dual, state.lost, state.expected, priors
    )
    changes, dual, lost, expected = jax.tree.transpose(
        jax.tree.structure(params), jax.tree.structure((0, 0, 0, 0)), results
    )
    status = status_of([jnp.isfinite(change) for change in jax.tree.leaves(changes)])
    num_steps = optax.safe_increment(state.num_steps)
    return changes, MirrorDescentState(num_steps, dual, lost, expected, status)


def _follow(
    geometry: MirrorMap, x: Array, expected: Array, dual: Array, lost: Array
) -> tuple[Array, Array]:
    """The dual coordinates, read anew wherever the user has changed the parameters."""
    has_moved = geometry.has_moved(x, expected)

    value = jnp.where(has_moved, _dual_of(geometry, x), dual)
    dual = with_derivatives_of(_with_drift, value, geometry, x, expected, dual, has_moved)
    return dual, jnp.where(has_moved, 0, lost)


def _with_drift(
    geometry: MirrorMap, x: Array, expected: Array, dual: Array, has_moved: Array
) -> Array:
    """A change in ``x`` that is too small to be followed still has a derivative."""
    return _dual_of(geometry, x) + jnp.where(has_moved, 0, dual - _dual_of(geometry, expected))
