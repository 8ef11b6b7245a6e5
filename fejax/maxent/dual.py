"""The dual of maximum entropy: a free energy whose loss is ``−λ·z``, as a function of ``λ``.

    Φ(λ) = −J*(−λ·z) − Σ min(λ·lower, λ·upper) + ½ Σ (slack·λ)²

It is convex, and its gradient is the amount by which ``q* = gibbs(−λ·z)`` misses the targets.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fejax._base import inputs
from fejax._base.derivatives import clip_rounding
from fejax._base.numerics import positive_or_one, weigh
from fejax._base.records import Record
from fejax._base.stored import by_name
from fejax.core import duality
from fejax.core import problem as core
from fejax.core.penalties import KL
from fejax.core.penalty import Penalty
from fejax.maxent.bounded import Bounded
from fejax.maxent.features import Features
from fejax.maxent.problem import Problem, is_probability_bound


@by_name
class Weights(NamedTuple):
    """``q*`` for some scores, the threshold that is taken from them, and ``∂q/∂score``."""

    probs: Array
    threshold: Array
    slopes: Array


class Dual(Record):
    """A `Problem` in the units of ``z``, with every optional part filled in.

    Attributes:
        rounding: How far below and above them the targets may be met, if they conflict.
        base: The core's problem with a loss of zero; it holds the normalised prior.
        tilt: For KL, a prior that came as logarithms is this term of every score, where it cannot
            underflow. That of ``base`` is then even, on the states that are not removed.
        has_room: Whether the bounds allow weights that sum to 1.
    """

    features: Features
    lower: Array
    upper: Array
    rounding: tuple[Array, Array]
    slack: Array | None
    penalty: Penalty
    base: core.Problem
    tilt: Array | None
    has_room: Array
    tol: Array | None

    @classmethod
    def of(cls, problem: Problem) -> "Dual":
        """Centre the features on their targets, where the weights will have their mean."""
        dtype = inputs.float_dtype(problem.features.values, problem.lower, problem.upper)
        features = problem.features.replace(values=jnp.asarray(problem.features.values, dtype))
        num_states, num_features = features.shape

        def vector(values: Any, size: int = num_features) -> Array:
            return jnp.broadcast_to(jnp.asarray(values, dtype), size)

        lower, upper = vector(problem.lower), vector(problem.upper)
        penalty = jax.tree.map(lambda x: jnp.asarray(x, dtype), problem.penalty)
        prior, tilt = _prior_and_tilt(problem, dtype)
        base = core.pose(jnp.zeros(num_states, dtype), jnp.ones(()), prior, -1, penalty.support)
        is_valid = penalty.is_valid() & jnp.all((lower <= upper) & (lower < jnp.inf))

        centre = lower
        if problem.is_loose:
            start = base.reference if tilt is None else problem.weights
            mean = features.sum(vector(start, num_states))
            centre = jnp.clip(mean, lower, upper)
            if problem.slack is not None:
                centre = jnp.where(problem.slack > 0, mean, centre)
                is_valid &= jnp.all((problem.slack >= 0) & (problem.slack < jnp.inf))
        centre = lax.stop_gradient(centre)
        features = features.centred_on(centre)

        has_room = jnp.bool(True)
        if problem.bounds is not None:
            inside = penalty.support(base.reference)
            low, high = (vector(end, num_states) for end in problem.bounds)
            is_valid &= is_probability_bound(high).all()
            low, high = low * inside, jnp.where(high > 1, 1, high) * inside
            penalty = Bounded(penalty, low, high)
            margin = 16 * jnp.finfo(dtype).eps
            has_room = (low.sum() <= 1 + margin) & (high.sum() >= 1 - margin)
            is_valid &= jnp.all((low >= 0) & ((low <= high) | (low > 1)))

        def scaled(end: Array) -> Array:
            return weigh(features.scale, end - centre)

        size = jnp.abs(centre) + (0 if problem.rounded_about is None else problem.rounded_about)
        rounding = 2 * jnp.finfo(dtype).eps * size
        below, above = (rounding + vector(more) for more in problem.leeway or (0, 0))
        return cls(
            features,
            scaled(lower),
            scaled(upper),
            lax.stop_gradient((below * features.scale, above * features.scale)),
            None if problem.slack is None else vector(problem.slack) * features.scale,
            penalty,
            base.replace(is_valid=base.is_valid & is_valid),
            tilt,
            has_room,
            problem.tol,
        )

    @property
    def stiffness(self) -> Array:
        """The curvature that slack adds to each multiplier."""
        return jnp.zeros_like(self.lower) if self.slack is None else self.slack**2

    @property
    def first_scores(self) -> Array:
        """The scores at ``λ = 0``."""
        return self.base.loss if self.tilt is None else self.tilt

    def scores(self, multipliers: Array) -> Array:
        """The scores at any ``λ``."""
        scores = self.features.scores(multipliers)
        return scores if self.tilt is None else scores + self.tilt

    def divergence(self, probs: Array) -> Array:
        """``D(probs)``."""
        total = self.penalty.total(probs, self.base.prior, -1)[0]
        return total if self.tilt is None else clip_rounding(total - jnp.sum(probs * self.tilt))

    def packed(self) -> "Dual":
        """The form that the solver iterates on."""
        return self.replace(features=self.features.packed())

    def widened(self, by: Array) -> "Dual":
        """With each target moved outward by ``by`` times its rounding."""
        below, above = self.rounding
        return self.replace(lower=self.lower - by * below, upper=self.upper + by * above)

    def free_energy(self, scores: Array) -> core.Problem:
        """The core's problem with the loss ``−scores``."""
        # Only a closed form needs the best score at 0; moving it there would round the others.
        is_closed = isinstance(self.penalty, KL) or self.base.prior is None
        least = -self._best(scores)[None] if is_closed else self.base.least
        return self.base.replace(loss=-scores, least=least)

    def _best(self, scores: Array) -> Array:
        inside = self.penalty.support(self.base.reference)
        return jnp.max(jnp.where(inside, lax.stop_gradient(scores), -jnp.inf))

    def weights(self, scores: Array) -> Weights:
        """The Gibbs distribution of the loss ``−scores``."""
        problem = self.free_energy(scores)
        probs, tau = duality.minimiser(self.penalty, problem)
        slopes = self.penalty.slopes(probs, problem.score - tau, problem.reference)
        return Weights(probs, (tau - problem.least)[0], slopes)

    def goal(self, multipliers: Array, mean: Array) -> Array:
        """The mean to reach: a multiplier's sign tells which end of an interval holds it."""
        nearest = jnp.where(
            mean < self.lower, self.lower, jnp.where(mean > self.upper, self.upper, mean)
        )
        end = jnp.where(
            multipliers > 0, self.lower, jnp.where(multipliers < 0, self.upper, nearest)
        )
        return jnp.where(self.lower == self.upper, self.lower, end) - self.stiffness * multipliers

    def curvature_along(self, slopes: Array, change: Array) -> Array:
        """How the weights respond to a change in the scores, keeping their sum."""
        return slopes * (change - jnp.sum(slopes * change) / positive_or_one(slopes.sum()))

    def hessian_times(self, slopes: Array, direction: Array) -> Array:
        """The product of Φ's Hessian with a vector."""
        response = self.curvature_along(slopes, self.features.scores(direction))
        return self.features.sum(response) + self.stiffness * direction

    def shortfall(self, multipliers: Array, scores: Array, threshold: Array) -> Array:
        """By how much the best of all weights fall short of the targets along the multipliers.

        If it is positive, it proves that there is no solution. Features with slack take no part.
        """
        if self.slack is not None:
            multipliers = jnp.where(self.slack > 0, 0, multipliers)
            soft_scores, scores = scores, self.features.scores(multipliers)
            threshold += jnp.mean(scores - soft_scores)
        needed = jnp.sum(weigh(multipliers, jnp.where(multipliers > 0, self.lower, self.upper)))
        highest = self._best(scores)
        if isinstance(self.penalty, Bounded):
            highest = jnp.minimum(highest, self.penalty.highest_mean(scores, threshold))
        return needed - highest


def _prior_and_tilt(problem: Problem, dtype: Any) -> tuple[Array | None, Array | None]:
    if problem.log_prior is None or not isinstance(problem.penalty, KL):
        return None if problem.weights is None else jnp.asarray(problem.weights, dtype), None
    log_prior = jax.nn.log_softmax(jnp.asarray(problem.log_prior, dtype))
    is_kept = log_prior > core.lowest_score(dtype)
    even = is_kept * inputs.nan_unless(~jnp.isnan(log_prior), dtype)
    return even, jnp.where(is_kept, log_prior + jnp.log(even.sum()), 0)
