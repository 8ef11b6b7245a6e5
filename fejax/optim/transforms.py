"""Mirror descent as optax transforms: ``w ← gibbs(gradient, 1/step size, prior=w)``.

With KL this is exponentiated gradient (Kivinen and Warmuth 1997). AdaHedge (de Rooij, van Erven,
Grünwald and Koolen 2014) needs no step size: ``w = gibbs(summed gradients, T, first weights)``
with ``T = Δ / log K`` for ``K`` weights, where ``Δ`` adds up each step's Fenchel-Young gap.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from fejax._base import inputs, kernels
from fejax._base.batching import for_all
from fejax._base.derivatives import with_derivatives_of
from fejax._base.inputs import PyTree
from fejax._base.numerics import is_traced, log_or_minus_inf, two_sum, weigh
from fejax._base.sharding import on_its_device
from fejax._base.solver import Status, first_status
from fejax._base.stored import by_name
from fejax.core.arguments import along, checked_penalty
from fejax.core.free_energy import gibbs, log_gibbs, min_free_energy
from fejax.core.penalties import KL, Penalty
from fejax.core.problem import finite
from fejax.optim.maps import MirrorMap, Orthant, PenalisedSimplex, Simplex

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


@by_name
class AdaHedgeState(NamedTuple):
    """The state of `exponentiated_gradient` with no learning rate.

    Attributes:
        num_steps: The number of updates so far.
        log_start: The logarithms of the first weights, or of those that the user last set.
        total: The gradients' sum since then, less its least entry.
        lost: What rounding has taken from ``total``.
        gap: ``Δ``, for each distribution. From equal weights, the regret is at most ``2Δ``.
        expected: As in `MirrorDescentState`, like ``status``.
    """

    num_steps: Array
    log_start: PyTree
    total: PyTree
    lost: PyTree
    gap: PyTree
    expected: PyTree
    status: Array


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


@on_its_device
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
        dual, lost, is_accepted = _follow(geometry, x, expected, dual, lost)
        step = finite(jnp.asarray(step_size, dual.dtype))
        move = gradient.astype(dual.dtype) * jnp.where(maximize, -step, step)
        is_valid = is_accepted & (step >= 0)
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
    per_leaf = params, gradients, state.dual, state.lost, state.expected, priors
    return _for_each_leaf(update_leaf, state, *per_leaf)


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
        return _adahedge(Simplex(_static_axis(axis)), maximize)
    penalty = KL() if normalise else Orthant()
    return mirror_descent(
        learning_rate, penalty, axis=axis, maximize=maximize, temperature=temperature, prior=prior
    )


def _adahedge(geometry: Simplex, maximize: bool) -> optax.GradientTransformation:
    def init(params: PyTree) -> AdaHedgeState:
        num_steps, log_start, lost, expected, status = _checked_start(geometry, params)
        total = optax.tree.zeros_like(log_start)
        gap = jax.tree.map(lambda zeros: zeros.sum(geometry.axis), total)
        return AdaHedgeState(num_steps, log_start, total, lost, gap, expected, status)

    def update(updates: PyTree, state: AdaHedgeState, params: PyTree = None) -> tuple:
        return _adahedge_update(geometry, updates, state, _required(params), maximize)

    return optax.GradientTransformation(init, update)


@kernels.jit
def _adahedge_update(
    geometry: Simplex, gradients: PyTree, state: AdaHedgeState, params: PyTree, maximize: Array
) -> tuple[PyTree, AdaHedgeState]:
    axis = geometry.axis

    def above_least(loss: Array, is_kept: Array) -> Array:
        least = jnp.min(jnp.where(is_kept, loss, jnp.inf), axis, keepdims=True)
        return jnp.where(is_kept, loss - lax.stop_gradient(least), 0)

    def update_leaf(x: Array, gradient: Array, *fields: Array) -> tuple[Array, ...]:
        log_start, total, lost, gap, expected = fields
        has_moved = jnp.any(geometry.has_moved(x, expected), axis, keepdims=True)
        log_start = jnp.where(has_moved, log_or_minus_inf(x.astype(total.dtype)), log_start)
        total, lost = (jnp.where(has_moved, 0, part) for part in (total, lost))
        loss = jnp.where(maximize, -gradient, gradient).astype(total.dtype)
        is_kept = (log_start > -jnp.inf) & (loss != jnp.inf)
        log_start, loss = jnp.where(is_kept, log_start, -jnp.inf), above_least(loss, is_kept)
        log_count = jnp.log(jnp.maximum(is_kept.sum(axis), 2).astype(total.dtype))

        log_weights = log_gibbs(total, gap / log_count, log_prior=log_start, axis=axis)
        mix = min_free_energy(loss, gap / log_count, log_prior=log_weights, axis=axis)
        gap += jnp.maximum(jnp.sum(jnp.exp(log_weights) * loss, axis) - mix, 0)
        total, lost = two_sum(total, loss + lost)
        total = above_least(total, is_kept)
        point = gibbs(total, gap / log_count, log_prior=log_start, axis=axis)

        change = geometry.approach(x, point, log_start) - x
        change *= inputs.nan_unless(geometry.accepts(x, expected), point.dtype)
        change = change.astype(x.dtype)
        return change, log_start, total, lost, gap, x + change

    return _for_each_leaf(update_leaf, state, params, gradients, *state[1:-1])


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


def _for_each_leaf(update_leaf: Callable, state: Any, params: PyTree, *trees: PyTree) -> tuple:
    """The updates and the next state. ``update_leaf`` gives a change, then the state's pytrees."""
    results = jax.tree.map(update_leaf, params, *trees)
    inner = jax.tree.structure((0,) * (len(state) - 1))
    changes, *fields = jax.tree.transpose(jax.tree.structure(params), inner, results)
    status = _status([jnp.isfinite(change) for change in jax.tree.leaves(changes)])
    return changes, state._make((optax.safe_increment(state.num_steps), *fields, status))


def _status(checks: list[Array]) -> Array:
    """That of a transform's state: invalid unless every check holds everywhere."""
    return first_status(*((~jnp.all(check), Status.INVALID) for check in checks))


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
    if callable(value):
        return value
    return optax.constant_schedule(inputs.as_non_negative(name, value))


def _as_floating(leaf: Any) -> Any:
    if not jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
        raise ValueError(f"params has a leaf of type {jnp.result_type(leaf)}. Pass real floats.")
    return leaf


def _dual_of(geometry: MirrorMap, x: Array) -> Array:
    return geometry.mirror(x.astype(inputs.float_dtype(x)))


@on_its_device
@kernels.jit
def _init(geometry: MirrorMap, params: PyTree) -> MirrorDescentState:
    params = jax.tree.map(lambda x: jnp.array(x, x.dtype), params)
    status = _status([geometry.contains(x) for x in jax.tree.leaves(params)])
    dual = jax.tree.map(lambda x: _dual_of(geometry, x), params)
    # An update checks only what it does not expect.
    expected = jax.tree.map(lambda x: jnp.where(geometry.contains(x), x, jnp.nan), params)
    return MirrorDescentState(jnp.int32(0), dual, optax.tree.zeros_like(dual), expected, status)


def _follow(
    geometry: MirrorMap, x: Array, expected: Array, dual: Array, lost: Array
) -> tuple[Array, Array, Array]:
    """The dual coordinates, read anew wherever the user has changed ``x``, and if that is valid."""
    has_moved = geometry.has_moved(x, expected)

    def read(x: Array, expected: Array, dual: Array, lost: Array) -> tuple[Array, Array, Array]:
        has_moved = geometry.has_moved(x, expected)  # Again, so that the first is never stored.
        dual = jnp.where(has_moved, _dual_of(geometry, x), dual)
        return dual, jnp.where(has_moved, 0, lost), geometry.accepts(x, expected)

    def keep(x: Array, expected: Array, dual: Array, lost: Array) -> tuple[Array, Array, Array]:
        return dual, lost, jnp.ones(jax.eval_shape(geometry.accepts, x, expected).shape, bool)

    constants = lax.stop_gradient((x, expected, dual, lost))
    value, lost, is_accepted = lax.cond(for_all(~has_moved), keep, read, *constants)
    dual = with_derivatives_of(_with_drift, value, geometry, x, expected, dual, has_moved)
    return dual, lost, is_accepted


def _with_drift(
    geometry: MirrorMap, x: Array, expected: Array, dual: Array, has_moved: Array
) -> Array:
    """A change in ``x`` that is too small to be followed still has a derivative."""
    return _dual_of(geometry, x) + jnp.where(has_moved, 0, dual - _dual_of(geometry, expected))
