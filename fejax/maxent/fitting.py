"""Maximum entropy: the distribution closest to a prior that has given means."""

from functools import partial
from typing import Any

from fejax._base import kernels, labels
from fejax._base.inputs import ArrayLike
from fejax._base.sharding import on_any_mesh
from fejax._base.solver import Status, report
from fejax.core.penalties import KL
from fejax.core.penalty import Penalty
from fejax.maxent import diagnosis, solver
from fejax.maxent.distribution import Distribution, summarise
from fejax.maxent.dual import Dual
from fejax.maxent.problem import Interval, Problem, pose
from fejax.maxent.solver import State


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
    problem = pose(
        features,
        targets,
        prior,
        log_prior=log_prior,
        penalty=penalty,
        slack=slack,
        bounds=bounds,
        tol=tol,
    )
    columns = labels.columns_of(features)
    explain = {
        Status.INVALID: partial(diagnosis.invalid, problem),
        Status.INFEASIBLE: partial(diagnosis.infeasible, problem, columns),
    }
    fitted = report("maxent.fit", solve("maxent.fit", problem, max_steps), explain)
    return fitted if columns is None else fitted.replace(columns=columns)


def solve(name: str, problem: Problem, max_steps: int) -> Distribution:
    """`fit` without its checks and messages."""
    if solver.is_brief(problem, max_steps):
        return _solve(problem, max_steps)
    return result(solver.paced(name, problem, max_steps), problem)


@kernels.jit
@on_any_mesh
def _solve(problem: Problem, max_steps: int) -> Distribution:
    dual = Dual.of(problem)
    return summarise(problem, dual, solver.run(dual, max_steps))


@kernels.jit
@on_any_mesh
def init(problem: Problem) -> State:
    """The first iterate for a problem from `pose`."""
    return solver.init(Dual.of(problem).packed())


@kernels.jit
@on_any_mesh
def step(state: State, problem: Problem) -> State:
    """One step of `fit`. Go on while ``state.status == Status.RUNNING``."""
    return solver.step(Dual.of(problem).packed(), state)


@kernels.jit
@on_any_mesh
def result(state: State, problem: Problem) -> Distribution:
    """The distribution at an iterate."""
    return summarise(problem, Dual.of(problem), state)
