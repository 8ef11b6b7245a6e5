"""The weighted mean ``Σ q·y`` of an outcome, and its standard error by linearisation.

Regress ``y = α + β·f + e`` on the features whose targets bind, with the weights ``∂q/∂score``.
Matching fixes the mean of ``β·f``, so a sampled row moves the estimate only by ``q·e``, and the
targets move it by ``β``: its variance is ``Σ (q·e)² + βᵀ·Cov(targets)·β``. See Deville and Särndal
(1992). Each ``e²`` is divided by 1 less its row's leverage (MacKinnon and White 1985).
"""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri

from fejax._base import inputs, kernels, labels, padding
from fejax._base.inputs import ArrayLike, Numbers
from fejax._base.numerics import is_traced, positive_or_one
from fejax._base.platform import weighted_sum
from fejax._base.results import Result, per_member
from fejax._base.sharding import fits_on_any_mesh, on_its_device
from fejax._base.solver import has_answer
from fejax.core.penalties import KL
from fejax.core.problem import normalised
from fejax.maxent.dual import Dual, Problem
from fejax.maxent.features import Features, as_features, row_labels
from fejax.maxent.newton import inverse_hessian

# Data is another fit's if a mean is off by this share of its spread, or this much weight moves.
_ROUNDING, _MOST_MOVED = 1e-4, 0.05
# Up to this many rows times features squared, each row's own leverage is found.
_MOST_WORK, _MOST_LEVERAGE = 2**28, 0.999
# Polynomials in z², with their divisors, for the powers of 1 / degrees of freedom.
_FISHER_TERMS = [
    ([1, 1], 4),
    ([5, 16, 3], 96),
    ([3, 19, 17, -15], 384),
    ([79, 776, 1482, -1920, -945], 92160),
]


class WeightedMean(Result):
    """An estimate from weighted rows: one number, or one for each column of the outcome.

    Attributes:
        value: The weighted mean, or the difference of two.
        standard_error: NaN if the targets leave the rows no freedom to show their noise.
        degrees_of_freedom: About how many rows carry the variance (Satterthwaite 1946). With
            uneven weights they may be few, and the standard error is then itself uncertain.
    """

    value: Array
    standard_error: Array
    degrees_of_freedom: Array

    def interval(self, level: ArrayLike = 0.95) -> tuple[Array, Array]:
        """The ends of Student's confidence interval, which covers with probability ``level``."""
        level = inputs.as_scalar("level", level)
        advice = "is not a probability. Pass one such as 0.95."
        inputs.require("level", level, lambda p: (p > 0) & (p < 1), advice)
        reach = _student_quantile((1 + level) / 2, self.degrees_of_freedom) * self.standard_error
        return self.value - reach, self.value + reach


class TargetSample(NamedTuple):
    """The rows whose means are the targets. For a treatment effect, they have an outcome too."""

    features: Features
    weights: Numbers | None
    outcome: Numbers | None


@on_its_device
@per_member
@kernels.jit
@fits_on_any_mesh
def _linearise(
    fit: Any, problem: Problem, outcome: Array, sample: TargetSample | None, num_redundant: int
) -> tuple[WeightedMean, Array]:
    """The estimate for each column of ``outcome``, and whether ``fit`` is this problem's."""
    dual, slopes, drift, is_own = _at_solution(fit, problem)
    q, z = fit.probs, dual.features
    is_active = (dual.lower == dual.upper) | (fit.multipliers != 0)
    num_fitted = 1 + jnp.maximum(jnp.sum(is_active & (dual.stiffness == 0)) - num_redundant, 0)
    is_sampled = jnp.broadcast_to(dual.is_open, q.shape)
    regress = inverse_hessian(dual, slopes, is_active)
    is_small = z.shape[0] * z.shape[1] ** 2 <= _MOST_WORK
    leverage = _leverages(dual, slopes, is_active) if is_small else None

    def of_column(y: Array, sample_y: Array | None) -> WeightedMean:
        # Measured from a typical value and scaled, so that no sum cancels or overflows.
        origin = lax.stop_gradient(jnp.sum(q * y))
        unit = lax.stop_gradient(positive_or_one(jnp.sum(q * jnp.abs(y - origin))))
        y = (y - origin) / unit
        value = jnp.sum(q * y)

        beta = regress(jnp.where(is_active, z.sum(dual.curvature_along(slopes, y)), 0))
        residual = y - z.scores(beta)
        residual -= jnp.sum(slopes * residual) / positive_or_one(slopes.sum())
        # One more row also dilutes the prior of all the others.
        influence = q * residual - dual.base.reference * jnp.sum(drift * residual)
        influence = jnp.where(is_sampled, influence - influence.mean(where=is_sampled), 0)
        parts = [_variance_by_row(influence, q, num_fitted, leverage)]

        if sample is not None:
            shares, rows = _centred(sample, q.dtype)
            own = 0 if sample_y is None else (sample_y - origin) / unit
            terms = own - rows.scores(beta * z.scale)
            parts.append(_variance_by_row(shares * (terms - jnp.sum(shares * terms)), shares, 1))
            if sample_y is not None:
                origin, value = jnp.zeros_like(origin), jnp.sum(shares * own) - value
        variance = sum(part.sum() for part in parts) * inputs.nan_unless(is_own, q.dtype)
        freedom = 1 / sum(jnp.sum((part / positive_or_one(variance)) ** 2) for part in parts)
        return WeightedMean(origin + unit * value, unit * jnp.sqrt(variance), jnp.array(freedom))

    columns = jax.tree.map(lambda y: y.astype(q.dtype), (outcome, sample and sample.outcome))
    found = (jax.vmap(of_column, 1) if outcome.ndim == 2 else of_column)(*columns)
    return found, is_own | ~has_answer(fit.status)


def _variance_by_row(
    influence: Array, weights: Array, num_fitted: Any, leverage: Any = None
) -> Array:
    """``influence²``, enlarged for the pull of each row on the fit; by default all pull alike."""
    count = jnp.sum(weights > 0).astype(influence.dtype)
    # A row that is fitted exactly has only rounding as its residual.
    leverage = num_fitted / count if leverage is None else jnp.minimum(leverage, _MOST_LEVERAGE)
    return influence**2 / jnp.where(count > num_fitted, 1 - leverage, jnp.nan)


def _leverages(dual: Dual, slopes: Array, is_active: Array) -> Array:
    """The diagonal of the regression's hat matrix, by Gram-Schmidt on the features that bind."""
    axes = jnp.diag(is_active.astype(slopes.dtype))
    # Slack acts as one more row for each feature.
    weights = slopes, dual.stiffness
    columns = (
        jnp.pad(jax.vmap(dual.features.scores)(axes), [(1, 0), (0, 0)], constant_values=1),
        jnp.pad(axes, [(1, 0), (0, 0)]),
    )
    least = _ROUNDING**2 * sum(
        weighted_sum(c**2, w, 1) for c, w in zip(columns, weights, strict=True)
    )

    def project_out(i: Array, state: tuple) -> tuple:
        columns, leverages = state
        products: Any = sum(
            weighted_sum(c, w * c[i], 1) for c, w in zip(columns, weights, strict=True)
        )
        scale = (products[i] > least[i]) / positive_or_one(products[i])  # type: ignore[index]
        leverages += scale * slopes * columns[0][i] ** 2
        return tuple(c - (scale * products)[:, None] * c[i] for c in columns), leverages

    return lax.fori_loop(0, len(axes) + 1, project_out, (columns, jnp.zeros_like(slopes)))[1]


@kernels.jit
def _student_quantile(p: Array, freedom: Array) -> Array:
    """By Fisher's expansion about the normal quantile; JAX has no exact one."""
    z = ndtri(p)
    terms = [jnp.polyval(jnp.array(c, z.dtype), z**2) / divisor for c, divisor in _FISHER_TERMS]
    return z * (1 + sum(term / freedom ** (i + 1) for i, term in enumerate(terms)))


def _centred(sample: TargetSample, dtype: Any) -> tuple[Array, Features]:
    """The sample's normalised weights, and its features about their mean."""
    weights = jnp.ones(sample.features.shape[0]) if sample.weights is None else sample.weights
    shares, is_valid = normalised(weights.astype(dtype), -1)
    rows = sample.features.replace(values=sample.features.values.astype(dtype))
    centre = lax.stop_gradient(rows.sum(shares))
    return shares * inputs.nan_unless(is_valid, dtype), rows.replace(centre=centre)


def _at_solution(fit: Any, problem: Problem) -> tuple[Dual, Array, Any, Array]:
    """The dual, ``∂q/∂score``, ``∂q/∂log prior``, and whether the problem has this solution."""
    if problem.lower is None:
        problem = problem.replace(lower=fit.reference[1], upper=fit.reference[1])
    dual = Dual.of(problem.replace(penalty=fit.penalty))
    z, penalty, prior = dual.features, dual.penalty, dual.base.reference
    mean, spread = z.mean_and_spread(fit.probs)
    miss = mean - jnp.clip(mean, dual.lower, dual.upper) - fit.residual * z.scale
    is_own = jnp.all(jnp.abs(miss) <= _ROUNDING * (spread + _ROUNDING))
    if isinstance(penalty, KL):
        return dual, fit.probs, 0, is_own
    scores = dual.scores(fit.multipliers / z.scale)
    probs, threshold, slopes = dual.weights(scores)
    _, drift = jax.jvp(partial(penalty.weights, scores - threshold), (prior,), (prior,))
    drift = jnp.where(dual.is_open, drift, 0)
    return dual, slopes, drift, is_own & (jnp.sum(jnp.abs(probs - fit.probs)) <= _MOST_MOVED)


@dataclasses.dataclass(frozen=True, eq=False)
class FittedData:
    """What a result refers to, and does not own: it is no leaf of the pytree, and is not stored.

    All instances are equal, so that results keep one structure. A result may therefore be handed
    another's, as when Orbax restores into it, and `_at_solution` checks for that.

    Attributes:
        problem: The problem, without its features.
        features: The features. A NumPy array is the caller's own, and not a copy.
        index: The rows' labels, if they had any.
        encode: Gives the features of further rows, in the order of an index.
        num_redundant: How many targets are known to follow from the others.
    """

    problem: Problem
    features: Any
    index: Any
    encode: Callable[[Any, Any], Features]
    num_redundant: int = 0

    def __eq__(self, other: object) -> bool:
        return other is None or isinstance(other, FittedData)

    def __hash__(self) -> int:
        return hash(None)

    def __reduce__(self) -> tuple:
        return type(None), ()

    def __deepcopy__(self, memo: Any) -> "FittedData":
        return self

    def attached_to(self, fit: Any) -> Any:
        """Let a result that was just made `estimate`. Flattening drops ``_traced_data``."""
        if is_traced(fit.probs):
            vars(fit).update(_data=self._untraced(), _traced_data=self)
        else:
            vars(fit).update(_data=self)
        return fit

    def _untraced(self) -> "FittedData | None":
        """What may leave a transformation, if the result's own fields make up for the rest."""
        problem: Any = self.problem
        problem = problem.replace(penalty=None, leeway=None, tol=None)
        if not problem.is_loose and is_traced(problem.lower):
            problem = problem.replace(lower=None, upper=None)
        if isinstance(self.problem.penalty, KL) and problem.bounds is None:
            problem = problem.replace(prior=None, log_prior=None)
        is_lost = is_traced((problem, self.features))
        return None if is_lost else dataclasses.replace(self, problem=problem)


def estimate(
    fit: Any, outcome: Any, sample: Any, sample_outcome: Any, sample_weights: Any
) -> WeightedMean:
    """Check the arguments of `Distribution.estimate` or `Distribution.effect`, and linearise."""
    data = vars(fit).get("_traced_data") or (None if is_traced(fit.probs) else fit._data)
    if data is None:
        raise ValueError(
            "This result has lost the data that it was fitted to, which storing it, `jit` and "
            "`vmap` may not keep. Call `estimate` or `effect` in the function that calls the fit, "
            "or fit again."
        )
    names = labels.columns_of(outcome)
    outcome = _as_outcome("outcome", outcome, data.index, fit.probs.shape[-1])
    if sample is not None:
        parts = sample.values() if isinstance(sample, Mapping) else [sample]
        index = row_labels(*parts, sample_outcome, sample_weights)
        rows = data.encode(sample, index)
        if sample_weights is not None:
            sample_weights = _as_outcome("sample_weights", sample_weights, index, rows.shape[0], ())
            sample_weights = inputs.as_weights("sample_weights", sample_weights)
        if sample_outcome is not None:
            if labels.columns_of(sample_outcome):
                sample_outcome = labels.in_order("sample_outcome", sample_outcome, names)
            sample_outcome = _as_outcome(
                "sample_outcome", sample_outcome, index, rows.shape[0], outcome.shape[1:]
            )
    elif sample_weights is not None:
        raise ValueError("sample_weights was given without sample. Pass the rows that they weigh.")

    # An outcome such as a time would lose its differences in float32.
    origin = outcome.mean(0).astype(np.float32) if inputs.is_narrowed(outcome) else None
    if origin is not None:
        outcome = outcome - origin
        sample_outcome = None if sample_outcome is None else sample_outcome - origin
    target_sample = None if sample is None else TargetSample(rows, sample_weights, sample_outcome)
    problem = data.problem.replace(features=as_features(data.features)[0], tol=None)
    bare = fit.replace(columns=None, _data=None)
    given = bare, problem, outcome, target_sample
    given = _padded(*given) if padding.is_direct(given) else given
    found, is_own = _linearise(*given, data.num_redundant)
    if not is_traced(is_own) and not np.all(is_own):
        raise ValueError(
            "This result does not fit the features that it refers to: they were changed in place, "
            "or it was restored into, or stacked with, a fit of other data. Fit again."
        )
    if origin is None or sample_outcome is not None:
        return found
    return found.replace(value=found.value + np.broadcast_to(origin, found.value.shape))


def _padded(fit: Any, problem: Problem, outcome: Numbers, sample: TargetSample | None) -> tuple:
    """The arguments of `_linearise`, with rows of no weight."""
    problem = problem.padded()
    if problem.num_rows is None:
        return fit, problem, outcome, sample
    length = problem.features.shape[0]
    fit = fit.replace(probs=padding.extended(fit.probs, length, 0, -1))
    if sample is not None and padding.applies(count := sample.features.shape[0]):
        weights, size = (
            np.ones(count) if sample.weights is None else sample.weights,
            padding.size(count),
        )
        sample = TargetSample(
            sample.features.padded(size),
            padding.extended(weights, size, 0),
            padding.extended(sample.outcome, size),
        )
    return fit, problem, padding.extended(outcome, length), sample


def _as_outcome(name: str, value: Any, index: Any, count: int, columns: Any = None) -> Numbers:
    """Finite numbers for ``count`` rows. ``columns`` is a row's shape, if that is known."""
    value = inputs.as_array(name, labels.on_rows(name, value, index))
    shape = np.shape(value)
    wanted = (count, *(shape[1:2] if columns is None else columns))
    if shape != wanted or 0 in shape:
        raise ValueError(f"{name} has shape {shape}, but needs {wanted}. Pass one for each row.")
    advice = "is not finite. Fill it in, or drop that row before the fit."
    inputs.require(name, value, np.isfinite, advice)
    return value
