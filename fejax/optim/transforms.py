"""Mirror descent as optax transforms."""

import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from fejax._base import inputs
from fejax._base.derivatives import with_derivatives_of
from fejax._base.inputs import PyTree
from fejax._base.numerics import weigh
from fejax._base.solver import Status, first_status, is_traced
from fejax.core.free_energy import checked_penalty
from fejax.core.penalties import KL
from fejax.core.penalty import Penalty
from fejax.core.problem import along, finite
from fejax.optim.maps import MirrorMap, Orthant, PenalisedSimplex, Simplex

# `optax.inject_hyperparams` traces every Python int, defaults included, but not a NumPy one.
_LAST_AXIS: Any = np.int64(-1)


class MirrorDescentState(NamedTuple):
    """The state of `mirror_descent` and `exponentiated_gradient`.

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


def exponentiated_gradient(
    learning_rate: optax.ScalarOrSchedule,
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
        normalise: Whether weights sum to 1. If not, they only stay non-negative.

    Example:
        >>> optimiser = exponentiated_gradient(1.0)
        >>> weights = jnp.array([0.5, 0.5])
        >>> state = optimiser.init(weights)
        >>> updates, state = optimiser.update(jnp.array([0.0, 1.0]), state, weights)
        >>> print(optax.apply_updates(weights, updates))
        [0.7311 0.2689]
    """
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

    It must come last in an ``optax.chain``, and ``update`` needs the parameters. They may be
    reset, mixed or zeroed between steps. Parameters outside the set raise in ``init``, and later
    give NaN updates and ``state.status == Status.INVALID``.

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
    has_pull = not (isinstance(temperature, (int, float)) and temperature == 0)

    def init(params: PyTree) -> MirrorDescentState:
        state = _init(geometry, jax.tree.map(_as_floating, params))
        if not is_traced(state.status) and state.status == Status.INVALID:
            raise ValueError(
                f"params are outside the set of {geometry!r}. Start inside it: weights must not be "
                "negative, and on a simplex they sum to 1 along `axis`. Use `optax.partition` to "
                "give other parameters another optimiser."
            )
        return state

    def update(
        updates: PyTree, state: MirrorDescentState, params: PyTree = None
    ) -> tuple[PyTree, MirrorDescentState]:
        if params is None:
            raise ValueError("params is None. Call `update(gradients, state, params)`.")
        step_size = step_size_at(state.num_steps)
        strength = temperature_at(state.num_steps) if has_pull else None
        return _update(geometry, updates, state, params, step_size, strength, priors, maximize)

    def as_prior(leaf: Any) -> Any:
        if isinstance(geometry, Simplex):
            return inputs.as_weights("prior", leaf, geometry.axis)
        return inputs.as_array("prior", leaf)

    priors = jax.tree.map(as_prior, prior, is_leaf=inputs.is_list_of_numbers)
    return optax.GradientTransformation(init, update)


def _geometry(penalty: Penalty | MirrorMap, axis: int) -> MirrorMap:
    if isinstance(penalty, MirrorMap):
        return penalty
    if isinstance(axis, Array):
        raise ValueError("axis cannot be traced. Give `inject_hyperparams` `static_args='axis'`.")
    if isinstance(penalty, KL):
        return Simplex(operator.index(axis))
    return PenalisedSimplex(operator.index(axis), penalty=checked_penalty(penalty))


def _as_schedule(name: str, value: optax.ScalarOrSchedule) -> optax.Schedule:
    return (
        value if callable(value) else optax.constant_schedule(inputs.as_non_negative(name, value))
    )


def _as_floating(leaf: Any) -> Any:
    if not jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
        raise ValueError(f"params has a leaf of type {jnp.result_type(leaf)}. Pass real floats.")
    return leaf


def _status(checks: list[Array]) -> Array:
    return first_status(*((~jnp.all(check), Status.INVALID) for check in checks))


def _dual_of(geometry: MirrorMap, x: Array) -> Array:
    return geometry.mirror(x.astype(inputs.float_dtype(x)))


@jax.jit
def _init(geometry: MirrorMap, params: PyTree) -> MirrorDescentState:
    params = jax.tree.map(lambda x: jnp.array(x, x.dtype), params)
    status = _status([geometry.contains(x) for x in jax.tree.leaves(params)])
    dual = jax.tree.map(lambda x: _dual_of(geometry, x), params)
    return MirrorDescentState(jnp.int32(0), dual, optax.tree.zeros_like(dual), params, status)


@jax.jit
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
    status = _status([jnp.isfinite(change) for change in jax.tree.leaves(changes)])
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
