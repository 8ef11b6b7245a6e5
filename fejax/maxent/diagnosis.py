"""Why a fit has no answer, in the user's terms. This runs on the host, and only after a failure."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import kernels
from fejax._base.sharding import fits_on_any_mesh, heaviest_row
from fejax._base.solver import Status
from fejax.maxent import newton
from fejax.maxent.dual import Dual, Problem
from fejax.maxent.features import SparseFeatures

_MAX_STEPS = 200
# A conflict among more targets than this is not listed in full, nor sought beyond a few times more.
_LONGEST_LIST = 12

NO_ROOM = (
    "No weights within bounds sum to 1. They bound probabilities: the lower ones must sum to at "
    "most 1 and the upper ones to at least 1."
)
OTHER_ARGUMENTS = (
    "a target, prior weight, slack or bound is NaN, negative where it may not be, or out of order, "
    "or a bound on a probability exceeds 1."
)


def conflict(problem: Problem, groups: np.ndarray) -> list[int]:
    """A few groups of features whose targets cannot all be met; none if the bounds are at fault.

    If no few are enough, it gives them all, with the most suspect first.

    Args:
        problem: An infeasible problem.
        groups: The group of each feature.
    """
    problem = lax.stop_gradient(problem)

    def attempt(kept: Any) -> newton.State:
        is_kept = np.isin(groups, kept)
        lower = np.where(is_kept, problem.lower, -np.inf)
        upper = np.where(is_kept, problem.upper, np.inf)
        relaxed = problem.replace(lower=lower, upper=upper, is_loose=True)
        return newton.paced("finding the conflict", relaxed, _MAX_STEPS)

    def is_infeasible(kept: Sequence[int]) -> bool:
        return int(attempt(kept).status) == Status.INFEASIBLE

    # The multipliers prove that there is no solution, and the largest ones are the suspects.
    proof = attempt(groups)
    blame = np.abs(proof.multipliers) * np.asarray(proof.first_spread)
    suspects = list(np.argsort(-np.bincount(groups, blame), kind="stable"))
    count = 0
    while count < len(suspects) and not is_infeasible(suspects[:count]):
        count = max(1, 2 * count)
        if min(count, len(suspects)) > 4 * _LONGEST_LIST:
            return list(map(int, suspects))
    suspects = suspects[:count]
    for suspect in suspects[::-1]:
        others = [other for other in suspects if other != suspect]
        suspects = others if is_infeasible(others) else suspects
    return sorted(map(int, suspects))


def listed(names: Sequence[str]) -> str:
    """``a, b and c``, cut short if it is long."""
    if len(names) > _LONGEST_LIST:
        names = [*names[:_LONGEST_LIST], f"{len(names) - _LONGEST_LIST} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def infeasible(problem: Problem, labels: Any) -> str:
    """Name the features whose targets conflict."""
    problem, num_features = lax.stop_gradient(problem), problem.features.shape[1]
    at_fault = conflict(problem, np.arange(num_features))
    if not at_fault:
        return NO_ROOM
    names = [
        f"features[:, {j}]" if labels is None else f"features[{labels[j]!r}]" for j in at_fault
    ]
    advice = "Correct the targets, or pass slack to match them approximately."
    if len(at_fault) == 1:
        (j,) = at_fault
        origin = 0.0 if problem.origin is None else float(problem.origin[j])
        lower, upper = (
            np.broadcast_to(end, num_features)[j] for end in (problem.lower, problem.upper)
        )
        least, most = map(float, _span(problem, j))
        if lower > most or upper < least:
            target = origin + float(lower if lower > most else upper)
            span = f"[{origin + least:.8g}, {origin + most:.8g}]"
            return (
                f"targets[{j if labels is None else labels[j]!r}] = {target:.8g} lies outside the "
                f"range {span} of {names[0]}, so the problem is infeasible. {advice}"
            )
    kind = "distribution" if problem.bounds is None else "distribution within the bounds"
    return f"It is infeasible to match {listed(names)}: no {kind} has such means. {advice}"


@kernels.jit
@fits_on_any_mesh
def _span(problem: Problem, j: int) -> tuple[Array, Array]:
    """The least and the greatest value of a feature, over the states that can have weight."""
    column = problem.features.scores(1.0 * (jnp.arange(problem.features.shape[1]) == j))
    dual = Dual.of(problem)
    inside = dual.penalty.support(dual.base.reference)
    return column.min(where=inside, initial=jnp.inf), column.max(where=inside, initial=-jnp.inf)


@kernels.jit
@fits_on_any_mesh
def is_absent(problem: Problem) -> Array:
    """Which indicators have a positive target, no slack, and no state that can have weight."""
    dual, features = Dual.of(problem), problem.features
    inside = jnp.broadcast_to(dual.penalty.support(dual.base.reference), features.shape[0])
    is_needed = (problem.lower > 0) & (dual.stiffness == 0)
    return is_needed & (features.sum(inside.astype(dual.lower.dtype)) == 0)


@kernels.jit
@fits_on_any_mesh
def _first_not_finite(values: Array) -> tuple[Array, Array]:
    """Its flat index and itself, found on the device, since the host may not hold the data."""
    is_bad = ~jnp.isfinite(values.ravel())
    return jnp.argmax(is_bad), heaviest_row(values.reshape(-1, 1), is_bad)[0]


def invalid(problem: Problem) -> str:
    """Name the first feature that is not finite, or else the rules for the other arguments."""
    features = lax.stop_gradient(problem.features)
    flat, value = _first_not_finite(features.values)
    if np.isfinite(value):
        return f"An argument is not valid: {OTHER_ARGUMENTS}"
    index = np.unravel_index(int(flat), features.values.shape)
    if isinstance(features, SparseFeatures):
        row, column = features.rows[index], features.columns[index]
    else:
        row, column = index
    return f"features[{row}, {column}] = {value} is not finite. Drop or fill in that row."
