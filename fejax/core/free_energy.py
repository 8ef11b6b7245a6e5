"""The free energy ``J(q) = E_q[L] + T·D(q)``, its minimiser ``q*`` and its minimum ``J*``.

``J(q) − J* ≥ 0`` is the Fenchel-Young gap, which is also a training loss (Blondel, Martins and
Niculae 2020). Each function checks its arguments and calls the kernel below it.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import inputs
from fejax._base.derivatives import clip_rounding
from fejax._base.inputs import ArrayLike
from fejax._base.numerics import log_or_minus_inf, positive_or_one, weigh
from fejax._base.platform import flushed
from fejax.core import duality, softmin
from fejax.core.arguments import Arguments, along, as_argument, checked, kernel, per_problem, posed
from fejax.core.penalties import KL, Penalty
from fejax.core.problem import GibbsProblem, for_each_problem


def gibbs(
    loss: ArrayLike,
    temperature: ArrayLike = 1.0,
    prior: ArrayLike | None = None,
    *,
    log_prior: ArrayLike | None = None,
    where: ArrayLike | None = None,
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
        log_prior: In place of ``prior``, its logarithms, such as a language model's logits. They
            may be far below what a float can hold as a weight.
        where: True for each state that counts; it broadcasts against the loss. The rest are as if
            absent: they get exactly 0 and no gradient, whatever their loss and prior hold.
        penalty: ``D``.
        axis: The axis of the states.

    Example:
        >>> print(gibbs([3.0, 1.0, 1.0], temperature=[0.0, 2.0]))
        [[0.     0.5    0.5   ]
         [0.1554 0.4223 0.4223]]
    """
    given = Arguments(loss, temperature, prior, log_prior, where)
    return _gibbs(checked(given, axis), axis, as_argument(penalty))


@kernel
def _gibbs(given: Arguments, axis: int, penalty: Penalty | None) -> Array:
    penalty, problem = softmin.fused(*posed(given, penalty, axis))
    # A bad loss spreads NaN by itself, so the losses need no pass of their own to be checked.
    temperature = problem.temperature * inputs.nan_unless(problem.is_valid, problem.loss.dtype)
    return duality.minimiser(penalty, problem.replace(temperature=temperature))[0]


def log_gibbs(
    loss: ArrayLike,
    temperature: ArrayLike = 1.0,
    prior: ArrayLike | None = None,
    *,
    log_prior: ArrayLike | None = None,
    where: ArrayLike | None = None,
    penalty: Penalty = KL(),
    axis: int = -1,
) -> Array:
    """``log q*``, with the arguments of `gibbs`. For KL it is exact where ``q*`` underflows.

    Example:
        >>> print(log_gibbs([0.0, 1000.0]))
        [    0. -1000.]
    """
    given = Arguments(loss, temperature, prior, log_prior, where)
    return _log_gibbs(checked(given, axis), axis, as_argument(penalty))


@kernel
def _log_gibbs(given: Arguments, axis: int, penalty: Penalty | None) -> Array:
    penalty, problem = posed(given, penalty, axis)
    if not isinstance(penalty, KL):
        return problem.checked(log_or_minus_inf(duality.minimiser(penalty, problem)[0]))
    # At T = 0 the score of a state that is only a little worse is huge, but finite.
    is_removed = ((problem.temperature == 0) & (problem.gap > 0)) | jnp.isinf(problem.gap)
    logits = jnp.where(is_removed, 0, problem.score) + jnp.where(is_removed, -jnp.inf, 0)
    if problem.prior is not None:
        logits = jnp.where(problem.prior > 0, logits + log_or_minus_inf(problem.prior), -jnp.inf)
    total = positive_or_one(problem.sum(jnp.exp(logits)))
    return problem.checked(logits - jnp.log(total))


def min_free_energy(
    loss: ArrayLike,
    temperature: ArrayLike = 1.0,
    prior: ArrayLike | None = None,
    *,
    log_prior: ArrayLike | None = None,
    where: ArrayLike | None = None,
    penalty: Penalty = KL(),
    axis: int = -1,
) -> Array:
    """The minimum ``J*``, with the arguments of `gibbs`; for KL, ``−T log E_p[exp(−L/T)]``.

    Its derivative is ``q*`` in the loss and ``D(q*)`` in the temperature.

    Example:
        >>> print(min_free_energy([0.0, 1.0, 2.0], [0.0, 1.0, float("inf")], [1, 1, 1]))
        [0.    0.691 1.   ]
    """
    given = Arguments(loss, temperature, prior, log_prior, where)
    return _min_free_energy(checked(given, axis), axis, as_argument(penalty))


@kernel
def _min_free_energy(given: Arguments, axis: int, penalty: Penalty | None) -> Array:
    penalty, problem = posed(given, penalty, axis)
    value = duality.minimum(penalty, problem)
    return problem.result(value if given.offset is None else value + given.offset)


def free_energy(
    q: ArrayLike,
    loss: ArrayLike,
    temperature: ArrayLike = 1.0,
    prior: ArrayLike | None = None,
    *,
    log_prior: ArrayLike | None = None,
    where: ArrayLike | None = None,
    penalty: Penalty = KL(),
    axis: int = -1,
) -> Array:
    """``J(q) = E_q[L] + T·D(q)`` for probabilities ``q``; the rest is as in `gibbs`.

    Example:
        >>> round(float(free_energy([0.5, 0.5], [0.0, 2.0])), 4)  # 1 − log 2
        0.3069
    """
    given = Arguments(loss, temperature, prior, log_prior, where, q)
    return _free_energy(checked(given, axis, centre=False), axis, as_argument(penalty))


@kernel
def _free_energy(given: Arguments, axis: int, penalty: Penalty | None) -> Array:
    q, penalty, problem = _posed_with_q(given, penalty, axis)
    divergence = duality.divergence(penalty, q, problem)
    value = problem.sum(weigh(q, problem.loss)) + _times(problem.temperature, divergence)
    return problem.result(value + jnp.where(problem.is_empty, jnp.inf, 0))


def fenchel_young_gap(
    q: ArrayLike,
    loss: ArrayLike,
    temperature: ArrayLike = 1.0,
    prior: ArrayLike | None = None,
    *,
    log_prior: ArrayLike | None = None,
    where: ArrayLike | None = None,
    penalty: Penalty = KL(),
    axis: int = -1,
) -> Array:
    """``J(q) − J* ≥ 0``, with the arguments of `free_energy`; for KL, ``T·KL(q‖q*)``.

    It is convex in the loss, with gradient ``q − q*``. With target probabilities as ``q`` and
    minus the logits as the loss it is a training loss; `fenchel_young_loss` takes classes instead.

    Example:
        >>> round(float(fenchel_young_gap([1.0, 0.0], [0.0, 0.0])), 4)  # log 2
        0.6931
    """
    given = Arguments(loss, temperature, prior, log_prior, where, _no_labels(q, loss, axis))
    return _gap(checked(given, axis), axis, as_argument(penalty))


@kernel
def _gap(given: Arguments, axis: int, penalty: Penalty | None) -> Array:
    return _gap_at(*_posed_with_q(given, penalty, axis))


def fenchel_young_loss(
    loss: ArrayLike,
    labels: ArrayLike,
    temperature: ArrayLike = 1.0,
    prior: ArrayLike | None = None,
    *,
    log_prior: ArrayLike | None = None,
    where: ArrayLike | None = None,
    penalty: Penalty = KL(),
    axis: int = -1,
) -> Array:
    """`fenchel_young_gap` with all of ``q`` on one state: the training loss of a classifier.

    With minus the logits as ``loss``, it is cross-entropy for `KL`, the sparsemax loss for
    `Euclidean` and the entmax loss for `Tsallis`.

    Args:
        loss: Minus the logits, with the classes along ``axis``.
        labels: The class of each problem, from 0, in the loss's shape without ``axis``. A problem
            whose states are all masked costs 0, whatever its label.

    Example:
        >>> print(fenchel_young_loss([[0.0, 0.0], [0.0, 5.0]], [1, 0]))
        [0.6931 0.0067]
    """
    given = Arguments(loss, temperature, prior, log_prior, where)
    labels = inputs.as_array("labels", per_problem("labels", labels, loss, axis))
    given = checked(given, axis)
    axis = inputs.states_axis("loss", np.shape(given.loss), axis)
    batch = list(given.loss.shape)
    count = batch.pop(axis)
    if np.ndim(labels) > len(batch):
        raise ValueError(
            f"labels has shape {np.shape(labels)}, but the batch has {tuple(batch)}. Pass one "
            "class for each problem; for one-hot rows, use `fenchel_young_gap`."
        )
    inputs.broadcast_shape(
        "Pass one for each problem.", labels=np.shape(labels), batch=tuple(batch)
    )
    if not isinstance(given.where, Array):
        is_idle = False if given.where is None else ~given.where.any(axis)
        advice = f"is not a class from 0 to {count - 1}. Recode it, or mask its problem with where."
        inputs.require("labels", labels, lambda x: _is_class(x, count) | is_idle, advice)
    return _label_gap(given, axis, as_argument(penalty), labels)


@kernel
def _label_gap(given: Arguments, axis: int, penalty: Penalty | None, labels: Array) -> Array:
    penalty, problem = posed(given, penalty, axis)
    axis, count = problem.axis, problem.loss.shape[problem.axis]
    labels = for_each_problem(jnp.asarray(labels), problem.loss.ndim - 1, axis)
    is_idle = False if given.where is None else ~jnp.any(given.where, axis, keepdims=True)
    classes = along("labels", jnp.arange(count), problem.loss.shape, axis)
    q = (classes == labels) & ~jnp.bool(is_idle)
    is_valid = problem.is_valid & (_is_class(labels, count) | is_idle)
    return _gap_at(q.astype(problem.loss.dtype), penalty, problem.replace(is_valid=is_valid))


def _is_class(labels: Any, count: int) -> Any:
    return (labels >= 0) & (labels < count) & (labels % 1 == 0)


def _no_labels(q: ArrayLike, loss: ArrayLike, axis: int) -> ArrayLike:
    """``q``, unless it looks like classes, which could pass for one distribution for all rows."""
    batch = list(np.shape(inputs.as_array("loss", loss)))
    batch.pop(inputs.states_axis("loss", tuple(batch), axis))
    if batch and np.shape(inputs.as_array("q", q)) == tuple(batch):
        kind = (q if isinstance(q, Array) else np.asarray(q)).dtype.kind
        if kind in "biu":
            raise ValueError(
                f"q holds one whole number for each of the {tuple(batch)} problems. For classes, "
                "call `fenchel_young_loss(loss, labels)`; for a distribution, pass floats."
            )
    return q


def _posed_with_q(
    given: Arguments, penalty: Penalty | None, axis: int
) -> tuple[Array, Penalty, GibbsProblem]:
    penalty, problem = posed(given, penalty, axis)
    q = along("q", jnp.asarray(given.q), problem.loss.shape, problem.axis)
    is_valid = problem.is_valid & inputs.is_distribution(q, problem.axis)
    return flushed(q.astype(problem.loss.dtype)), penalty, problem.replace(is_valid=is_valid)


def _times(temperature: Array, divergence: Array) -> Array:
    """``T·D``. Leaving the prior's support costs infinitely much at ``T = 0`` too, as its limit."""
    is_outside = jnp.isinf(divergence)
    # At T = inf, a divergence that is only rounding in q must not count.
    is_rounding = jnp.abs(divergence) < 64 * jnp.finfo(divergence.dtype).eps ** 2
    divergence = jnp.where(is_outside | (is_rounding & jnp.isinf(temperature)), 0, divergence)
    return weigh(divergence, temperature) + jnp.where(is_outside, jnp.inf, 0)


def _gap_at(q: Array, penalty: Penalty, problem: GibbsProblem) -> Array:
    temperature = problem.finite_temperature
    divergence = duality.divergence(penalty, q, problem)
    value = problem.sum(weigh(q, problem.gap)) + _times(temperature, divergence)
    gap = clip_rounding(value - duality.excess(penalty, problem))
    rounding = 16 * jnp.finfo(gap.dtype).eps * temperature * (1 + jnp.abs(divergence))
    at_infinity = lax.stop_gradient(jnp.where(gap < rounding, 0, jnp.inf))
    gap = jnp.where(jnp.isinf(problem.temperature), at_infinity, gap)
    # With no state left, `gibbs` returns zeros, and nothing else is as good.
    when_empty = jnp.where(problem.sum(q) == 0, 0, jnp.inf)
    return problem.result(jnp.where(problem.is_empty, when_empty, gap))
