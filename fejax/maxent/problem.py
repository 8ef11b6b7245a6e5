"""A maximum-entropy problem, as users state it and as the solver takes it."""

from typing import Any

import numpy as np
import scipy.sparse
from jax import Array
from jax.experimental import sparse

from fejax._base import inputs, labels
from fejax._base.inputs import ArrayLike, Numbers
from fejax._base.records import Record, static
from fejax.core.arguments import as_log_weights
from fejax.core.penalties import KL, CVaR
from fejax.core.penalty import Penalty
from fejax.core.posing import checked_penalty, from_logarithms
from fejax.maxent.features import SAMPLE_ROWS, Features, SparseFeatures

# Smaller weights are kept as logarithms: once normalised, they would underflow float32.
_LEAST_WEIGHT = 1e-25


class Interval(Record):
    """Ranges in place of exact targets. An end may be infinite, and both may be equal.

    Attributes:
        lower: A number, or one for each feature.
        upper: Likewise.
    """

    lower: ArrayLike = -np.inf
    upper: ArrayLike = np.inf


class Problem(Record):
    """The checked arguments of `fit`, with features and targets measured from ``origin``.

    Attributes:
        rounded_about: The size of ``origin``, if the targets were rounded before it was removed.
        is_loose: Whether a mean may end away from its target, through slack or an interval.
        log_prior: The logarithms of the prior's weights, in place of ``prior``.
        leeway: How far below and above them rounded targets may be met, if they conflict.
    """

    features: Features
    origin: Any
    lower: Array
    upper: Array
    rounded_about: Array | None
    prior: Array | None
    penalty: Penalty
    slack: Array | None
    bounds: tuple[Array, Array] | None
    tol: Array | None
    is_loose: bool = static()
    log_prior: Array | None = None
    leeway: tuple[Array, Array] | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"log_prior": None, "leeway": None} | state)

    @property
    def weights(self) -> Array | None:
        """The prior's weights, however they were given. Those that would underflow are raised."""
        if self.log_prior is None:
            return self.prior
        return from_logarithms(self.penalty, self.log_prior, -1)[0]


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


def row_labels(*values: Any) -> Any:
    """The index of the first pandas object among the values, or in a pair of them."""
    pairs = (v if isinstance(v, (tuple, list)) and len(v) == 2 else [v] for v in values)
    indexes = (labels.rows_of(value) for pair in pairs for value in pair)
    return next((index for index in indexes if index is not None), None)


def _as_prior(prior: Any, log_prior: Any, num_states: int, index: Any) -> tuple[Any, Any]:
    """The weights and their logarithms, of which at most one is not None."""
    if log_prior is None:
        if prior is None:
            return None, None
        prior = inputs.as_weights("prior", labels.on_rows("prior", prior, index))
        prior = _sized("prior", prior, num_states, "row", False)
        if not (
            inputs.on_host(prior) and np.any((prior > 0) & (prior < np.float32(_LEAST_WEIGHT)))
        ):
            return prior, None
        with np.errstate(divide="ignore"):
            return None, np.log(prior)
    if prior is not None:
        raise ValueError("prior and log_prior were both given. Pass only one of them.")
    log_prior = as_log_weights("log_prior", labels.on_rows("log_prior", log_prior, index))
    return None, _sized("log_prior", log_prior, num_states, "row", False)


def as_features(features: Any) -> tuple[Features, Any]:
    """The matrix, and the origin that was taken from it if it is float64 on the host."""
    if isinstance(features, Features):
        return features, None
    if scipy.sparse.issparse(features):
        entries = features.tocoo()
        values = inputs.as_array("features", entries.data)
        return _sparse(values, entries.row, entries.col, entries.shape), None
    if isinstance(features, (sparse.BCOO, sparse.BCSR)):
        entries = features.to_bcoo() if isinstance(features, sparse.BCSR) else features
        entries = entries.update_layout(n_batch=0, n_dense=0) if entries.n_sparse < 2 else entries
        rows, columns = entries.indices.T
        return _sparse(entries.data, rows, columns, entries.shape), None
    # Finiteness is checked by the solver, which reads every value anyway.
    values = inputs.as_columns("features", features, check_finite=False)
    if not inputs.is_narrowed(values):
        return Features(values), None
    sample = values[:: -(-len(values) // SAMPLE_ROWS)]
    origin = np.partition(sample, len(sample) // 2, 0)[len(sample) // 2].astype(np.float32)
    origin = np.where(np.isfinite(origin), origin, 0)
    centred = np.empty(values.shape, np.float32)
    return Features(np.subtract(values, origin.astype(np.float64), out=centred)), origin


def is_sparse(features: Any) -> bool:
    """Whether a matrix is stored as its entries that are not zero."""
    return scipy.sparse.issparse(features) or isinstance(features, sparse.JAXSparse)


def _sparse(values: Numbers, rows: Any, columns: Any, shape: tuple[int, ...]) -> SparseFeatures:
    return SparseFeatures(values, rows=rows, columns=columns, size=tuple(shape))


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
        raise ValueError(
            f"{name} must be a pair (lower, upper). Pass None for an end that is free."
        )

    def checked(end: Any, free: float) -> Numbers:
        end = free if end is None else labels.on_rows(name, end, index)
        return _sized(name, inputs.as_non_negative(name, end), num_states, "row", True)

    lower, upper = map(checked, bounds, (0.0, np.inf))
    _require_order(name, lower, upper)
    return lower, upper


def is_probability_bound(end: Numbers) -> Any:
    """A finite bound above 1 would bound nothing, so it was meant in some other unit."""
    return (end <= 1) | (end == np.inf)


def _as_probabilities(bounds: Any, num_states: int, index: Any) -> tuple[Numbers, Numbers]:
    bounds = as_bounds("bounds", bounds, num_states, index)
    advice = (
        "bounds a probability, and no probability exceeds 1. Divide it by the total weight, or "
        "give `rake` weight_bounds or ratio_bounds."
    )
    for name, end in zip(("bounds.lower", "bounds.upper"), bounds, strict=True):
        inputs.require(name, end, is_probability_bound, advice)
    return bounds
