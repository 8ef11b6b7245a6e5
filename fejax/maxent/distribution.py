"""The fitted distribution in the user's units, with implicit derivatives."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from fejax._base import inputs, kernels, labels
from fejax._base.derivatives import with_derivatives_of
from fejax._base.implicit import as_root
from fejax._base.inputs import ArrayLike
from fejax._base.records import static
from fejax._base.results import per_member
from fejax._base.sharding import on_any_mesh
from fejax._base.solver import Solution, has_answer
from fejax.core import duality
from fejax.core.penalty import Penalty
from fejax.maxent import newton, solver
from fejax.maxent.bounded import Bounded
from fejax.maxent.dual import Dual
from fejax.maxent.features import Features
from fejax.maxent.problem import Problem, as_features, is_sparse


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

    @per_member
    def score(self, features: Any) -> Array:
        """``λ·f − τ`` at any points, one per row. For KL it is the log density ratio of q to p."""
        origin, centre, threshold = self.reference
        if not is_sparse(features):
            features = labels.as_new_rows(
                "features", features, self.multipliers.shape, self.columns
            )
        matrix, own_origin = as_features(features)
        if matrix.shape[1:] != self.multipliers.shape:
            raise ValueError(
                f"features has shape {matrix.shape}, but the multipliers have shape "
                f"{self.multipliers.shape}. Pass one row for each point."
            )
        centre += (0 if origin is None else origin) - (0 if own_origin is None else own_origin)
        return _score(matrix.replace(centre=centre), self.multipliers, threshold)

    @per_member
    def weight(self, features: Any, prior: ArrayLike) -> Array:
        """The weights that new states would get beside the old ones, before any bounds.

        ``prior`` is on the scale of the normalised prior: ``1/n`` if that was uniform.
        """
        prior = labels.on_rows("prior", prior, labels.rows_of(features))
        return _weight(self.penalty, self.score(features), inputs.as_non_negative("prior", prior))


@kernels.jit
@on_any_mesh
def _score(features: Features, multipliers: Array, threshold: Array) -> Array:
    return features.scores(multipliers) - threshold


@kernels.jit
@on_any_mesh
def _weight(penalty: Penalty, score: Array, prior: Array) -> Array:
    return penalty.weight(score, jnp.asarray(prior, score.dtype))


def summarise(problem: Problem, dual: Dual, state: solver.State) -> Distribution:
    """Read a state, which was found without derivatives, as a function of the problem."""
    state = lax.stop_gradient(state)
    widened = dual.widened(state.is_widened)
    multipliers = as_root(_matched_targets, state.multipliers, widened, state)
    scores = _scores(dual, multipliers, state.scores)
    probs, threshold, _ = with_derivatives_of(Dual.weights, state.weights, dual, scores)
    mean = with_derivatives_of(_mean, state.mean, dual, probs)
    nearest = jnp.where(
        dual.lower == dual.upper, dual.lower, jnp.clip(mean, dual.lower, dual.upper)
    )

    penalty = dual.penalty
    if isinstance(penalty, Bounded):
        # Normalising the weights has moved those on a bound by a rounding.
        probs += lax.stop_gradient(jnp.clip(probs, penalty.lower, penalty.upper) - probs)
    centre, scale = dual.features.centre, dual.features.scale
    multipliers *= scale
    origin = 0 if problem.origin is None else problem.origin
    minimum = duality.minimum(penalty, dual.free_energy(scores))[0]
    answers = {
        "probs": probs,
        "multipliers": multipliers,
        "log_partition": jnp.sum(multipliers * (origin + centre)) + state.offset - minimum,
        "divergence": dual.divergence(probs),
        "residual": (mean - nearest) / scale,
        "ess": 1 / jnp.sum(probs**2),
    }
    factor = inputs.nan_unless(has_answer(state.status), probs.dtype)
    return Distribution(
        **{name: answer * factor for name, answer in answers.items()},
        reference=(problem.origin, centre, threshold + state.offset),
        penalty=problem.penalty,
        status=state.status,
        num_steps=state.num_steps,
    )


def _scores(dual: Dual, multipliers: Array, known: Array) -> Array:
    return with_derivatives_of(Dual.scores, known, dual, multipliers)


def _mean(dual: Dual, probs: Array) -> Array:
    return dual.features.sum(probs)


def _matched_targets(multipliers: Array, dual: Dual, state: solver.State) -> tuple[Any, Any]:
    """For `as_root`: the multipliers of the targets that bind keep Φ's gradient at zero."""
    is_active = (dual.lower == dual.upper) | (state.multipliers != 0)

    def gradient(dual: Dual) -> Array:
        mean = _mean(dual, dual.weights(_scores(dual, multipliers, state.scores)).probs)
        return jnp.where(is_active, mean - dual.goal(multipliers, mean), 0)

    slopes = dual.weights(_scores(dual, multipliers, state.scores)).slopes

    def hessian(v: Array) -> Array:
        return jnp.where(is_active, dual.hessian_times(slopes, jnp.where(is_active, v, 0)), 0)

    constant = lax.stop_gradient(dual)
    zeros, tol = jnp.zeros_like(state.mean), solver.tolerance(constant)
    damping = jnp.finfo(zeros.dtype).eps ** 1.25
    model = newton.model(constant, state.weights.slopes, zeros, damping, tol, is_hard=True)

    def solve(times: Any, b: Array) -> Array:
        return model.solve(b, is_active)

    return gradient, lambda push: lax.custom_linear_solve(hessian, push, solve, symmetric=True)
