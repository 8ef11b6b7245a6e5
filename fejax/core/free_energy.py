"""The free energy ``J(q) = E_q[L] + T·D(q)``, its minimiser and its minimum."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import inputs, labels
from fejax._base.derivatives import clip_rounding
from fejax._base.inputs import ArrayLike
from fejax._base.numerics import log_or_minus_inf, positive_or_one, weigh
from fejax._base.sharding import on_any_mesh
from fejax.core import duality
from fejax.core.penalties import KL
from fejax.core.penalty import Penalty
from fejax.core.problem import Problem, along, as_loss, checked, pose

_kernel = partial(jax.jit, static_argnames="axis")


def gibbs(
    loss: ArrayLike,
    temperature: ArrayLike = 1.0,
    prior: ArrayLike | None = None,
    *,
    penalty: Penalty = KL(),
    axis: int = -1,
) -> Array:
    """The distribution ``q*`` that minimises ``E_q[L] + T·D(q)``; for KL, ``∝ p·exp(−L/T)``.

    Args:
        loss: One value per state along ``axis``; other axes are a batch. ``+inf`` removes a
            state, and ``q*`` is all zeros if none is left.
        temperature: From 0 to ``inf``. It broadcasts against the batch (the loss's shape without
            ``axis``), so a vector of temperatures sweeps a vector of losses.
        prior: Non-negative weights: a vector with one per state, or an array that broadcasts
            against the loss. They are normalised here.
        penalty: ``D``.
        axis: The axis of the states.

    Example:
        >>> print(gibbs([3.0, 1.0, 1.0], temperature=[0.0, 2.0]))
        [[0.     0.5    0.5   ]
         [0.1554 0.4223 0.4223]]
    """
    loss, temperature, prior, _ = checked(loss, temperature, prior, axis)
    return _gibbs(loss, temperature, prior, _argument(penalty), axis)


def log_gibbs(
    loss: ArrayLike,
    temperature: ArrayLike = 1.0,
    prior: ArrayLike | None = None,
    *,
    penalty: Penalty = KL(),
    axis: int = -1,
) -> Array:
    """``log q*``, with the arguments of `gibbs`. For KL it is exact where ``q*`` underflows.

    Example:
        >>> print(log_gibbs([0.0, 1000.0]))
        [    0. -1000.]
    """
    loss, temperature, prior, _ = checked(loss, temperature, prior, axis)
    return _log_gibbs(loss, temperature, prior, _argument(penalty), axis)


def min_free_energy(
    loss: ArrayLike,
    temperature: ArrayLike = 1.0,
    prior: ArrayLike | None = None,
    *,
    penalty: Penalty = KL(),
    axis: int = -1,
) -> Array:
    """The minimum ``J*``, with the arguments of `gibbs`; for KL, ``−T log E_p[exp(−L/T)]``.

    Its derivative is ``q*`` in the loss and ``D(q*)`` in the temperature.

    Example:
        >>> print(min_free_energy([0.0, 1.0, 2.0], [0.0, 1.0, float("inf")], [1, 1, 1]))
        [0.    0.691 1.   ]
    """
    return _min_free_energy(*checked(loss, temperature, prior, axis), _argument(penalty), axis)


def free_energy(
    q: ArrayLike,
    loss: ArrayLike,
    temperature: ArrayLike = 1.0,
    prior: ArrayLike | None = None,
    *,
    penalty: Penalty = KL(),
    axis: int = -1,
) -> Array:
    """``J(q) = E_q[L] + T·D(q)`` for probabilities ``q``; the rest is as in `gibbs`.

    Example:
        >>> round(float(free_energy([0.5, 0.5], [0.0, 2.0])), 4)  # 1 − log 2
        0.3069
    """
    loss, q, prior = labels.alike(axis, loss=loss, q=q, prior=prior)
    loss = as_loss("loss", loss)
    axis = inputs.states_axis("loss", np.shape(loss), axis)
    return _free_energy(
        _as_q(q, axis),
        loss,
        inputs.as_non_negative("temperature", temperature),
        None if prior is None else inputs.as_weights("prior", prior, axis),
        _argument(penalty),
        axis,
    )


def fenchel_young_gap(
    q: ArrayLike,
    loss: ArrayLike,
    temperature: ArrayLike = 1.0,
    prior: ArrayLike | None = None,
    *,
    penalty: Penalty = KL(),
    axis: int = -1,
) -> Array:
    """``J(q) − J* ≥ 0``, with the arguments of `free_energy`; for KL, ``T·KL(q‖q*)``.

    It is convex in the loss, with gradient ``q − q*``. With labels as ``q`` and minus the logits
    as the loss it is a training loss: cross-entropy for `KL`, the sparsemax loss for `Euclidean`.

    Example:
        >>> round(float(fenchel_young_gap([1.0, 0.0], [0.0, 0.0])), 4)  # log 2
        0.6931
    """
    loss, q, prior = labels.alike(axis, loss=loss, q=q, prior=prior)
    loss, temperature, prior, _ = checked(loss, temperature, prior, axis)
    axis = inputs.states_axis("loss", np.shape(loss), axis)
    return _gap(_as_q(q, axis), loss, temperature, prior, _argument(penalty), axis)


def checked_penalty(penalty: Penalty) -> Penalty:
    """The penalty, unless it is not one or has parameters on the host that it does not allow."""
    if not isinstance(penalty, Penalty):
        raise ValueError(f"penalty = {penalty!r} is not a Penalty. Pass one such as `fejax.KL()`.")
    parameters = vars(penalty).values()
    if any(np.ndim(x) for x in jax.tree.leaves(penalty)):
        raise ValueError(f"The parameters of {penalty!r} must be scalars. Sweep them with `vmap`.")
    if not any(isinstance(x, Array) for x in parameters) and not np.all(penalty.is_valid()):
        name = type(penalty).__name__
        raise ValueError(f"penalty = {penalty!r} is out of range. See `help({name})`.")
    return penalty


def _argument(penalty: Penalty) -> Penalty | None:
    """None stands for KL, which spares a small call a tenth of its time."""
    return None if type(penalty) is KL else checked_penalty(penalty)


def _as_q(q: ArrayLike, axis: int) -> Array:
    q = inputs.as_array("q", q)
    return inputs.as_distribution("q", q, -1 if np.ndim(q) == 1 else axis)


def _pose(
    loss: Array, temperature: Array, prior: Array | None, penalty: Penalty | None, axis: int
) -> tuple[Penalty, Problem]:
    dtype = inputs.float_dtype(loss, prior)
    penalty = jax.tree.map(lambda x: jnp.asarray(x, dtype), penalty or KL())
    problem = pose(loss, temperature, prior, axis, penalty.support)
    return penalty, problem.replace(is_valid=problem.is_valid & penalty.is_valid())


def _pose_with(
    q: Array,
    loss: Array,
    temperature: Array,
    prior: Array | None,
    penalty: Penalty | None,
    axis: int,
) -> tuple[Array, Penalty, Problem]:
    loss = jnp.asarray(loss, inputs.float_dtype(loss, q))
    penalty, problem = _pose(loss, temperature, prior, penalty, axis)
    q = along("q", jnp.asarray(q), problem.loss.shape, problem.axis)
    is_valid = problem.is_valid & inputs.is_distribution(q, problem.axis)
    return q.astype(problem.loss.dtype), penalty, problem.replace(is_valid=is_valid)


@_kernel
@on_any_mesh
def _gibbs(
    loss: Array, temperature: Array, prior: Array | None, penalty: Penalty | None, axis: int
) -> Array:
    penalty, problem = _pose(loss, temperature, prior, penalty, axis)
    # A bad loss spreads NaN by itself. A check of each row would split XLA's one softmax kernel.
    temperature = problem.temperature * inputs.nan_unless(problem.is_valid, problem.loss.dtype)
    return duality.minimiser(penalty, problem.replace(temperature=temperature))[0]


@_kernel
@on_any_mesh
def _log_gibbs(
    loss: Array, temperature: Array, prior: Array | None, penalty: Penalty | None, axis: int
) -> Array:
    penalty, problem = _pose(loss, temperature, prior, penalty, axis)
    if not isinstance(penalty, KL):
        return problem.checked(log_or_minus_inf(duality.minimiser(penalty, problem)[0]))
    # At T = 0 the score of a state that is only a little worse is huge, but finite.
    logits = problem.score + jnp.where((problem.temperature == 0) & (problem.gap > 0), -jnp.inf, 0)
    if problem.prior is not None:
        logits = jnp.where(problem.prior > 0, logits + log_or_minus_inf(problem.prior), -jnp.inf)
    total = positive_or_one(problem.sum(jnp.exp(logits)))
    return problem.checked(logits - jnp.log(total))


@_kernel
@on_any_mesh
def _min_free_energy(
    loss: Array,
    temperature: Array,
    prior: Array | None,
    offset: Array | None,
    penalty: Penalty | None,
    axis: int,
) -> Array:
    penalty, problem = _pose(loss, temperature, prior, penalty, axis)
    value = duality.minimum(penalty, problem)
    return problem.result(value if offset is None else value + offset)


@_kernel
@on_any_mesh
def _free_energy(
    q: Array,
    loss: Array,
    temperature: Array,
    prior: Array | None,
    penalty: Penalty | None,
    axis: int,
) -> Array:
    q, penalty, problem = _pose_with(q, loss, temperature, prior, penalty, axis)
    divergence = penalty.total(q, problem.prior, problem.axis)
    value = problem.sum(weigh(q, problem.loss)) + _times(problem.temperature, divergence)
    return problem.result(value + jnp.where(problem.is_empty, jnp.inf, 0))


def _times(temperature: Array, divergence: Array) -> Array:
    """``T·D``. Leaving the prior's support costs infinitely much at ``T = 0`` too, as its limit."""
    is_outside = jnp.isinf(divergence)
    # At T = inf, a divergence that is only rounding in q must not count.
    is_rounding = jnp.abs(divergence) < 64 * jnp.finfo(divergence.dtype).eps ** 2
    divergence = jnp.where(is_outside | (is_rounding & jnp.isinf(temperature)), 0, divergence)
    return weigh(divergence, temperature) + jnp.where(is_outside, jnp.inf, 0)


@_kernel
@on_any_mesh
def _gap(
    q: Array,
    loss: Array,
    temperature: Array,
    prior: Array | None,
    penalty: Penalty | None,
    axis: int,
) -> Array:
    q, penalty, problem = _pose_with(q, loss, temperature, prior, penalty, axis)
    temperature = problem.finite_temperature
    divergence = penalty.total(q, problem.prior, problem.axis)
    value = problem.sum(weigh(q, problem.gap)) + _times(temperature, divergence)
    gap = clip_rounding(value - duality.excess(penalty, problem))
    rounding = 16 * jnp.finfo(gap.dtype).eps * temperature * (1 + jnp.abs(divergence))
    at_infinity = lax.stop_gradient(jnp.where(gap < rounding, 0, jnp.inf))
    gap = jnp.where(jnp.isinf(problem.temperature), at_infinity, gap)
    # With no state left, `gibbs` returns zeros, and nothing else is as good.
    when_empty = jnp.where(problem.sum(q) == 0, 0, jnp.inf)
    return problem.result(jnp.where(problem.is_empty, when_empty, gap))
