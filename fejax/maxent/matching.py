"""Moment matching: the least ``D(q)`` with ``E_q[f] = targets`` (Jaynes 1957).

With a multiplier for each target, the Lagrangian is a free energy at ``T = 1`` whose loss is
``−λ·f``. So ``q = gibbs(−λ·f, 1, prior)``, and `newton` finds the ``λ`` that minimises the `Dual`.
"""

import dataclasses
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import host, inputs, kernels, labels, padding
from fejax._base.derivatives import with_derivatives_of
from fejax._base.implicit import as_root
from fejax._base.inputs import ArrayLike, Numbers
from fejax._base.numerics import namespace, without_gradient
from fejax._base.records import static
from fejax._base.results import per_member
from fejax._base.sharding import (
    on_any_mesh,
    on_its_device,
)
from fejax._base.solver import (
    Solution,
    Status,
    awaited,
    has_answer,
    report,
)
from fejax.core.arguments import as_log_weights, checked_penalty
from fejax.core.penalties import KL, CVaR, Penalty
from fejax.maxent import diagnosis, in_numpy, newton, weighted_means
from fejax.maxent.dual import Bounded, Dual, Interval, Problem, is_probability_bound
from fejax.maxent.features import Features, as_features, as_new_features, row_labels
from fejax.maxent.newton import State
from fejax.maxent.weighted_means import FittedData, WeightedMean

# Smaller weights are kept as logarithms: once normalised, they would underflow float32.
_LEAST_WEIGHT = np.float32(1e-25)


class Distribution(Solution):
    """The result of `fit`.

    Attributes:
        probs: One probability for each state.
        multipliers: ``λ``, per unit of each feature. Collinear features share theirs.
        log_partition: ``−min_free_energy(−features @ λ, 1, prior)``: for KL,
            ``log E_p[exp(λ·f)]``, or the logarithm of the sum if there is no prior.
        divergence: ``D(probs)``: for KL, the divergence from the prior, or without one
            minus the entropy.
        residual: Each mean less its target, or less the nearest point of its interval.
        ess: The effective sample size ``1 / Σ probs²``.
        reference: The origin, centre and threshold from which `score` measures.
        penalty: The penalty that was used.
        columns: The features' names, if they had any. New points are matched to them.
    """

    probs: Array
    multipliers: Array
    log_partition: Array
    divergence: Array
    residual: Array
    ess: Array
    reference: tuple[Any, Array, Array] = dataclasses.field(repr=False)
    penalty: Penalty = dataclasses.field(repr=False)
    columns: labels.Labels = static(default=None, repr=False, kw_only=True)
    _data: FittedData | None = static(default=None, repr=False, kw_only=True)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update({"_data": None} | fields)

    def estimate(
        self, outcome: ArrayLike, *, sample: Any = None, sample_weights: ArrayLike | None = None
    ) -> WeightedMean:
        """The weighted mean of an outcome, and its standard error by linearisation.

        The rows are taken to be an independent sample, with the prior as their design weights.
        What the features explain of the outcome adds no error, unless the targets have some.

        Args:
            outcome: One value for each row, shape ``(n,)``, or several, ``(n, k)``.
            sample: If the targets are the means of another sample, its rows, in the form of the
                fit's features or codes. Without it the targets count as exact.
            sample_weights: The weights of those rows; equal by default.

        Example:
            >>> fitted = fit([0, 0, 0, 1, 1, 1], targets=0.25)
            >>> mean = fitted.estimate([1, 2, 3, 5, 6, 7])
            >>> print(f"{mean.value:.2f} ± {mean.standard_error:.2f}")
            3.00 ± 0.46
        """
        return weighted_means.estimate(self, outcome, sample, None, sample_weights)

    def effect(
        self,
        outcome: ArrayLike,
        sample: Any,
        sample_outcome: ArrayLike,
        *,
        sample_weights: ArrayLike | None = None,
    ) -> WeightedMean:
        """The mean outcome of the sample that gave the targets, less `estimate` of ``outcome``.

        With controls as the rows and the treated as the sample, it is the effect of treatment on
        the treated. Its standard error counts the noise of both groups.

        Args:
            outcome: As in `estimate`, like ``sample`` and ``sample_weights``.
            sample_outcome: The same outcomes, for each row of the sample.
        """
        if sample is None or sample_outcome is None:
            raise ValueError("sample or sample_outcome is None. Pass both, or call `estimate`.")
        return weighted_means.estimate(self, outcome, sample, sample_outcome, sample_weights)

    @per_member
    def score(self, features: Any) -> Array:
        """``λ·f − τ`` at any points, one per row. For KL it is the log density ratio of q to p."""
        origin, centre, threshold = self.reference
        count = len(self.multipliers)
        matrix, own_origin = as_new_features("features", features, count, self.columns)
        centre += (0 if origin is None else origin) - (0 if own_origin is None else own_origin)
        num_rows = matrix.shape[0]
        if size := padding.rows_for(num_rows, matrix.width, matrix, self):
            matrix = matrix.padded(size)
        scores = _score(matrix.replace(centre=centre), self.multipliers, threshold)
        return padding.trimmed(scores, num_rows)

    @per_member
    def weight(self, features: Any, prior: ArrayLike) -> Array:
        """The weights that new states would get beside the old ones, before any bounds.

        ``prior`` is on the scale of the normalised prior: ``1/n`` if that was uniform.
        """
        prior = labels.on_rows("prior", prior, labels.rows_of(features))
        rows = self.score(features), inputs.as_non_negative("prior", prior)
        count = len(rows[0])
        if padding.is_direct(rows) and np.shape(rows[1]) in [(), (count,)]:
            rows = padding.extended(tuple(np.broadcast_arrays(*rows)), padding.size(count))
        return padding.trimmed(_weight(self.penalty, *rows), count, -1)


def fit(
    features: Any,
    targets: ArrayLike | Interval,
    prior: ArrayLike | None = None,
    *,
    log_prior: ArrayLike | None = None,
    penalty: Penalty = KL(),
    slack: ArrayLike | None = None,
    bounds: tuple[ArrayLike | None, ArrayLike | None] | None = None,
    tol: ArrayLike | None = None,
    max_steps: int = 200,
) -> Distribution:
    """The ``q`` that minimises ``D(q)`` subject to ``E_q[features] = targets``.

    It is ``gibbs(−features @ λ, 1, prior)`` for some multipliers ``λ``: for KL,
    ``q ∝ p·exp(λ·f)``. Features may have any units and origin, and may be collinear. Every field
    of the result is differentiable in the features, targets, prior, slack and bounds.

    Args:
        features: One row per state, shape ``(n, d)`` or ``(n,)``. A SciPy or JAX sparse matrix is
            never made dense.
        targets: The ``d`` means, or an `Interval` for each.
        prior: Non-negative weights of the states; uniform by default.
        log_prior: Their logarithms, in place of ``prior``; ``-inf`` is a weight of zero. With KL
            they may span any range.
        penalty: ``D``. `Euclidean` and `ChiSquare` give linear calibration weights.
        slack: In each feature's units. Where it is positive, the constraint gives way to the cost
            ``½ (residual / slack)²``.
        bounds: The least and the greatest probability: numbers up to 1, one per state, or None.
        tol: The residual to reach, relative to the mean distance of each feature from its target.
            By default it is at most 1e-5 in float32, and usually under 1e-6.
        max_steps: The limit on Newton steps.

    Raises:
        ValueError: If no distribution meets the targets. It names the features at fault.

    Example:
        >>> dice = fit([1, 2, 3, 4, 5, 6], targets=4.5)
        >>> print(dice.probs)
        [0.0544 0.0788 0.1142 0.1654 0.2398 0.3475]
    """
    options: Any = {"log_prior": log_prior, "penalty": penalty, "slack": slack, "tol": tol}
    problem = pose(features, targets, prior, bounds=bounds, **options)
    columns = labels.columns_of(features)
    explain = {
        Status.INVALID: partial(diagnosis.invalid, problem),
        Status.INFEASIBLE: partial(diagnosis.infeasible, problem, columns),
    }
    fitted = report("maxent.fit", solve("maxent.fit", problem, max_steps), explain)
    index = row_labels(features, prior, log_prior, bounds)
    data = _fitted_data(problem, features, index, columns)
    return data.attached_to(fitted if columns is None else fitted.replace(columns=columns))


def _fitted_data(problem: Problem, given: Any, index: Any, columns: labels.Labels) -> FittedData:
    count = problem.features.shape[1]

    def encode(rows: Any, index: Any) -> Features:
        return as_new_features("sample", rows, count, columns)[0]

    # The problem has a centred copy of a float64 array, which many results should not each hold.
    features = given if type(given) is np.ndarray else problem.features
    return FittedData(problem.replace(features=None), features, index, encode)


@on_its_device
def solve(name: str, problem: Problem, max_steps: int) -> Distribution:
    """`fit` without its checks and messages."""
    count, is_direct = problem.features.shape[0], padding.is_direct(problem, max_steps)
    is_plain = is_direct and not problem.is_loose
    if is_direct and in_numpy.suits(problem):
        found, is_plain = _solve_in_numpy(host.fetched(problem), int(max_steps)), False
        if found.converged:  # Else only the full solver can say why not.
            return host.placed(found)
    problem = problem.padded() if is_direct else problem
    if not newton.is_brief(problem, max_steps):
        found = _result(newton.paced(name, problem, max_steps), problem)
    else:
        found = _solve(problem, max_steps, is_plain=is_plain)
        if is_plain and awaited(found.status) in (Status.STALLED, Status.MAX_STEPS):
            found = _solve(problem, max_steps, is_plain=False)
    return found.replace(probs=padding.trimmed(found.probs, count))


def _solve_in_numpy(problem: Problem, max_steps: int) -> Distribution:
    with np.errstate(all="ignore"), host.one_thread():
        dual = in_numpy.HostDual.of(problem)
        return _summarise(problem, dual, newton.run(dual, max_steps, is_plain=True))


@partial(kernels.jit, static_argnames="is_plain")
@on_any_mesh
def _solve(problem: Problem, max_steps: int, is_plain: bool) -> Distribution:
    dual = Dual.of(problem)
    return _summarise(problem, dual, newton.run(dual, max_steps, is_plain=is_plain))


@on_its_device
def result(state: State, problem: Problem) -> Distribution:
    """The distribution at an iterate."""
    return _fitted_data(problem, None, None, None).attached_to(_result(state, problem))


@kernels.jit
@on_any_mesh
def _result(state: State, problem: Problem) -> Distribution:
    return _summarise(problem, Dual.of(problem), state)


def _summarise(problem: Problem, dual: Dual, state: State) -> Distribution:
    """Read a state, which was found without derivatives, as a function of the problem."""
    xp, state = namespace(state.mean), without_gradient(state)
    multipliers, widened = state.multipliers, dual.widened(state.is_widened)
    if xp is jnp:
        multipliers = as_root(newton.matched_targets, multipliers, widened, state)
    scores = with_derivatives_of(Dual.scores, state.scores, dual, multipliers)
    probs, threshold, _ = with_derivatives_of(Dual.weights, state.weights, dual, scores)
    mean = with_derivatives_of(lambda z, q: z.sum(q), state.mean, dual.features, probs)
    is_exact = dual.lower == dual.upper
    nearest = xp.where(is_exact, dual.lower, xp.clip(mean, dual.lower, dual.upper))

    penalty = dual.penalty
    if isinstance(penalty, Bounded):
        # Normalising the weights has moved those on a bound by a rounding.
        probs += lax.stop_gradient(jnp.clip(probs, penalty.lower, penalty.upper) - probs)
    centre, scale = dual.features.centre, dual.features.scale
    multipliers = multipliers * scale
    origin = 0 if problem.origin is None else problem.origin
    minimum = dual.minimum(scores)
    if problem.num_rows is not None and dual.base.prior is None:
        # The uniform prior that the threshold is measured from has no part in the padding.
        uniform = 1 / problem.num_rows.astype(probs.dtype)
        threshold += penalty.mirror(uniform, dual.base.reference)
    answers = {
        "probs": probs,
        "multipliers": multipliers,
        "log_partition": xp.sum(multipliers * (origin + centre)) + state.offset - minimum,
        "divergence": dual.divergence(probs),
        "residual": (mean - nearest) / scale,
        "ess": 1 / xp.sum(probs**2),
    }
    factor = inputs.nan_unless(has_answer(state.status), probs.dtype)
    return Distribution(
        **{name: answer * factor for name, answer in answers.items()},
        reference=(problem.origin, centre, threshold + state.offset),
        penalty=problem.penalty,
        status=state.status,
        num_steps=state.num_steps,
    )


@kernels.jit
@on_any_mesh
def _score(features: Features, multipliers: Array, threshold: Array) -> Array:
    return features.scores(multipliers) - threshold


@kernels.jit
@on_any_mesh
def _weight(penalty: Penalty, score: Array, prior: Array) -> Array:
    return penalty.weight(score, jnp.asarray(prior, score.dtype))


def pose(
    features: Any,
    targets: ArrayLike | Interval,
    prior: ArrayLike | None = None,
    *,
    log_prior: ArrayLike | None = None,
    penalty: Penalty = KL(),
    slack: ArrayLike | None = None,
    bounds: tuple[ArrayLike | None, ArrayLike | None] | None = None,
    tol: ArrayLike | None = None,
) -> Problem:
    """Check the arguments of `fit`, for your own loop over `init` and `step`."""
    if isinstance(penalty, CVaR):
        raise ValueError("CVaR prefers no weights to others. Pass its cap as bounds instead.")
    columns = labels.columns_of(features)
    matrix, origin = as_features(features)
    num_states, num_features = matrix.shape
    index = row_labels(features, prior, log_prior, bounds)

    def per_feature(name: str, value: ArrayLike, may_be_scalar: bool = True) -> Numbers:
        value = inputs.as_array(name, labels.in_order(name, value, columns))
        inputs.require(name, value, lambda v: v == v, "is not a number.")
        return _sized(name, value, num_features, "column", may_be_scalar)

    if isinstance(targets, Interval):
        lower = per_feature("targets.lower", targets.lower)
        upper = per_feature("targets.upper", targets.upper)
        _require_order("targets", lower, upper)
    else:
        lower = upper = per_feature("targets", targets, may_be_scalar=num_features == 1)
        inputs.require("targets", lower, np.isfinite, "is not finite. Use an Interval for a bound.")
    prior, log_prior = _as_prior(prior, log_prior, num_states, index)
    if slack is not None:
        slack = per_feature("slack", slack)
        advice = "is not allowed. Pass finite numbers that are at least 0."
        inputs.require("slack", slack, lambda s: (s >= 0) & (s < np.inf), advice)
    # Targets that arrive in float32 were rounded about zero, not about the origin.
    was_rounded = not inputs.is_narrowed(lower)
    return Problem(
        matrix,
        origin,
        *((lower, upper) if origin is None else (lower - origin, upper - origin)),
        np.abs(origin) if origin is not None and was_rounded else None,
        prior,
        checked_penalty(penalty),
        slack,
        None if bounds is None else _as_probabilities(bounds, num_states, index),
        None if tol is None else inputs.as_non_negative("tol", tol),
        is_loose=isinstance(targets, Interval) or slack is not None,
        log_prior=log_prior,
    )


def _as_prior(prior: Any, log_prior: Any, num_states: int, index: Any) -> tuple[Any, Any]:
    """The weights and their logarithms, of which at most one is not None."""
    if log_prior is None:
        if prior is None:
            return None, None
        prior = inputs.as_weights("prior", labels.on_rows("prior", prior, index))
        prior = _sized("prior", prior, num_states, "row", False)
        if not (inputs.on_host(prior) and np.any((prior > 0) & (prior < _LEAST_WEIGHT))):
            return prior, None
        with np.errstate(divide="ignore"):
            return None, np.log(prior)
    if prior is not None:
        raise ValueError("prior and log_prior were both given. Pass only one of them.")
    log_prior = as_log_weights("log_prior", labels.on_rows("log_prior", log_prior, index))
    return None, _sized("log_prior", log_prior, num_states, "row", False)


def _sized(name: str, value: Numbers, size: int, unit: str, may_be_scalar: bool) -> Numbers:
    if np.shape(value) != (size,) and not (may_be_scalar and np.ndim(value) == 0):
        raise ValueError(
            f"{name} has shape {np.shape(value)}, but features has {size} {unit}s. Pass one value "
            f"for each {unit}, with the states in rows; use `jax.vmap` for several fits."
        )
    return np.asarray(value) if inputs.on_host(value) else value


def _require_order(name: str, lower: Numbers, upper: Numbers) -> None:
    if inputs.on_host(upper):
        advice = "is above its upper end, or is +inf. Pass the lower end first."
        lower = np.broadcast_arrays(lower, upper)[0] if inputs.on_host(lower) else lower
        inputs.require(f"{name}.lower", lower, lambda v: (v <= upper) & (v < np.inf), advice)


def as_bounds(name: str, bounds: Any, num_states: int, index: Any) -> tuple[Numbers, Numbers]:
    """A lower and an upper end, each a number or one for each state."""
    if not isinstance(bounds, (tuple, list)) or len(bounds) != 2:
        raise ValueError(f"{name} must be a pair (lower, upper). Pass None for a free end.")

    def checked(end: Any, free: float) -> Numbers:
        end = free if end is None else labels.on_rows(name, end, index)
        return _sized(name, inputs.as_non_negative(name, end), num_states, "row", True)

    lower, upper = map(checked, bounds, (0.0, np.inf))
    _require_order(name, lower, upper)
    return lower, upper


def _as_probabilities(bounds: Any, num_states: int, index: Any) -> tuple[Numbers, Numbers]:
    bounds = as_bounds("bounds", bounds, num_states, index)
    advice = (
        "bounds a probability, and no probability exceeds 1. Divide it by the total weight, or "
        "give `rake` weight_bounds or ratio_bounds."
    )
    for name, end in zip(("bounds.lower", "bounds.upper"), bounds, strict=True):
        inputs.require(name, end, is_probability_bound, advice)
    return bounds
