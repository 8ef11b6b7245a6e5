"""The dual of maximum entropy: a free energy whose loss is ``−λ·z``, as a function of ``λ``.

    Φ(λ) = −J*(−λ·z) − Σ min(λ·lower, λ·upper) + ½ Σ (slack·λ)²

It is convex, and its gradient is the amount by which ``q* = gibbs(−λ·z)`` misses the targets.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import inputs, padding
from fejax._base.derivatives import clip_rounding
from fejax._base.inputs import ArrayLike, Numbers
from fejax._base.numerics import namespace, positive_or_one, weigh
from fejax._base.records import Record, static, transient
from fejax._base.stored import by_name
from fejax.core import duality
from fejax.core.arguments import from_logarithms, is_relative
from fejax.core.penalties import KL, Penalty
from fejax.core.problem import GibbsProblem, lowest_score
from fejax.maxent.features import Features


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
        num_rows: If it is `padded`, how many rows are real.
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
    num_rows: Any = transient()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"log_prior": None, "leeway": None, "num_rows": None} | state)

    def padded(self) -> "Problem":
        """With further rows that can take no weight, if it is small enough for that."""
        count, width = self.features.shape[0], self.features.width
        length = padding.size(count, width)
        if not padding.applies(count, width):
            return self

        def extended(rows: Any, fill: float) -> Any:
            return padding.extended(rows, length, fill) if np.ndim(rows) else rows

        return self.replace(
            features=self.features.padded(length),
            prior=extended(self.prior, 0),
            log_prior=extended(self.log_prior, -np.inf),
            bounds=self.bounds and tuple(extended(end, 0) for end in self.bounds),
            num_rows=np.int32(count),
        )

    @property
    def weights(self) -> Array | None:
        """The prior's weights, however they were given. Those that would underflow are raised."""
        if self.log_prior is None:
            return self.prior
        return from_logarithms(self.penalty, self.log_prior, -1)[0]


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
        tilt: With KL, a log prior is added to the scores, where it cannot underflow. The prior of
            ``base`` is then uniform on the states that are not removed.
        has_room: Whether the bounds allow weights that sum to 1.
        is_real: Which rows are not padding, if some may be.
    """

    features: Features
    lower: Array
    upper: Array
    rounding: tuple[Array, Array]
    slack: Array | None
    penalty: Penalty
    base: GibbsProblem
    tilt: Array | None
    has_room: Array
    tol: Array | None
    is_real: Array | None

    def scores(self, multipliers: Array) -> Array:
        """``λ·z``: minus the loss."""
        scores = self.features.scores(multipliers)
        return scores if self.tilt is None else scores + self.tilt

    def weights(self, scores: Array) -> Weights:
        """The Gibbs distribution of the loss ``−scores``."""
        problem = self.free_energy(scores)
        probs, tau = duality.minimiser(self.penalty, problem)
        slopes = self.penalty.slopes(probs, problem.score - tau, problem.reference)
        return Weights(probs, (tau - problem.least)[0], slopes)

    def goal(self, multipliers: Array, mean: Array) -> Array:
        """The mean to reach: an interval's lower end if ``λ > 0``, and its upper if ``λ < 0``."""
        xp = namespace(mean)
        nearest = xp.where(
            mean < self.lower, self.lower, xp.where(mean > self.upper, self.upper, mean)
        )
        end = xp.where(multipliers > 0, self.lower, xp.where(multipliers < 0, self.upper, nearest))
        return xp.where(self.lower == self.upper, self.lower, end) - self.stiffness * multipliers

    def curvature_along(self, slopes: Array, change: Array) -> Array:
        """How the weights respond to a change in the scores, keeping their sum."""
        return slopes * (change - (slopes * change).sum() / positive_or_one(slopes.sum()))

    def hessian_times(self, slopes: Array, direction: Array) -> Array:
        """The product of Φ's Hessian with a vector."""
        response = self.curvature_along(slopes, self.features.scores(direction))
        return self.features.sum(response) + self.stiffness * direction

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
        is_real = None if problem.num_rows is None else jnp.arange(num_states) < problem.num_rows
        if is_real is not None and prior is None and is_relative(penalty):
            prior = is_real.astype(dtype)
        base = GibbsProblem.of(jnp.zeros(num_states, dtype), 1, prior, -1, penalty.support)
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
            inside = penalty.support(base.reference) & (True if is_real is None else is_real)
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
            is_real,
        )

    @property
    def stiffness(self) -> Array:
        """The curvature that slack adds to each multiplier."""
        return namespace(self.lower).zeros_like(self.lower) if self.slack is None else self.slack**2

    @property
    def is_valid(self) -> Array:
        """Whether the input other than the features was valid."""
        return self.base.is_valid.all()

    @property
    def is_open(self) -> Array:
        """Which rows can take weight."""
        inside = self.penalty.support(self.base.reference)
        return inside if self.is_real is None else inside & self.is_real

    @property
    def first_scores(self) -> Array:
        """The scores at ``λ = 0``."""
        return self.base.loss if self.tilt is None else self.tilt

    def divergence(self, probs: Array) -> Array:
        """``D(probs)``."""
        total = self.penalty.total(probs, self.base.prior, -1)[0]
        return total if self.tilt is None else clip_rounding(total - jnp.sum(probs * self.tilt))

    def minimum(self, scores: Array) -> Array:
        """``J*`` for the loss ``−scores``."""
        return duality.minimum(self.penalty, self.free_energy(scores))[0]

    def packed(self) -> "Dual":
        """The form that the solver iterates on."""
        return self.replace(features=self.features.packed())

    def exact(self) -> "Dual":
        """With one array for both ends, so that XLA drops whatever tells them apart."""
        return self.replace(upper=self.lower)

    def widened(self, by: Array) -> "Dual":
        """With each target moved outward by ``by`` times its rounding."""
        below, above = self.rounding
        return self.replace(lower=self.lower - by * below, upper=self.upper + by * above)

    def free_energy(self, scores: Array) -> GibbsProblem:
        """The core's problem with the loss ``−scores``."""
        # Only a closed form needs the best score at 0; moving it there would round the others.
        is_closed = isinstance(self.penalty, KL) or self.base.prior is None
        least = -self._best(scores)[None] if is_closed else self.base.least
        loss = -scores if self.is_real is None else jnp.where(self.is_real, -scores, jnp.inf)
        return self.base.replace(loss=loss, least=least)

    def _best(self, scores: Array) -> Array:
        return jnp.max(jnp.where(self.is_open, lax.stop_gradient(scores), -jnp.inf))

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
    is_kept = log_prior > lowest_score(dtype)
    even = is_kept * inputs.nan_unless(~jnp.isnan(log_prior), dtype)
    return even, jnp.where(is_kept, log_prior + jnp.log(even.sum()), 0)


def is_probability_bound(end: Numbers) -> Any:
    """A finite bound above 1 would bound nothing, so it was meant in some other unit."""
    return (end <= 1) | (end == np.inf)


class Bounded(Penalty):
    """``base`` where ``lower ≤ q ≤ upper``, and infinite elsewhere. The states form a vector."""

    base: Penalty
    lower: Array
    upper: Array

    def divergence(self, q: Array, prior: Array) -> Array:
        return self.base.divergence(q, prior)

    def terms(self, q: Array, prior: Array) -> Array:
        return self.base.terms(q, prior)

    def terms_without_prior(self, q: Array, num_states: int) -> Array:
        return self.base.terms_without_prior(q, num_states)

    def mirror(self, q: Array, prior: Array) -> Array:
        return self.base.mirror(q, prior)

    def support(self, prior: Array) -> Array:
        return self.base.support(prior)

    def weight(self, score: Array, prior: Array) -> Array:
        # Well past the upper bound, the base's formula may overflow or have a pole.
        ceiling = lax.stop_gradient(self.mirror(jnp.full_like(prior, 2), prior))
        weight = self.base.weight(jnp.minimum(score, ceiling), prior)
        weight = jnp.where(weight < self.lower, self.lower, weight)
        return jnp.where(weight > self.upper, self.upper, weight)

    def bracket(self, score: Array, prior: Array, axis: int) -> tuple[Array, Array]:
        """``τ`` where all weights are at their upper bounds, and where they sum to at most 1."""
        is_kept = (score > -jnp.inf) & (self.upper > 0)
        share = jnp.maximum(1 - self.lower.sum(), jnp.finfo(score.dtype).eps) / score.size
        full, spare = (score - self.mirror(q, prior) for q in (self.upper, self.lower + share))
        return (
            jnp.min(full, keepdims=True, where=is_kept, initial=jnp.inf),
            jnp.max(spare, keepdims=True, where=is_kept, initial=-jnp.inf),
        )

    def highest_mean(self, score: Array, threshold: Array) -> Array:
        """An upper bound on ``q·score`` within the bounds, tight at the right threshold."""
        excess = score - threshold
        return threshold + jnp.sum(jnp.maximum(self.upper * excess, self.lower * excess))
