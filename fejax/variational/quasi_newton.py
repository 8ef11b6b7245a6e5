"""Descent on ``J/T = E_q[L]/T + D(q)`` for any Gaussian family and penalty, with no learning rate.

Each step draws new noise. The mean and the mixing take an L-BFGS step (Liu and Nocedal 1989), with
a line search on that same noise. The scales take a damped natural-gradient step, since a line
search would let them fit the noise. Each epoch's average is scored on draws that no step sees.
The *search* repeats short epochs while that score falls; the *refinement* then doubles their
length and lowers the rate, until one gains less than the tolerance.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from fejax._base import host, kernels, linalg
from fejax._base.host import where
from fejax._base.numerics import matmul, namespace, positive_or_one
from fejax._base.records import Record
from fejax._base.solver import Solution, Status, first_status
from fejax._base.streams import as_seed, nth_key
from fejax.variational.families import Diagonal, matched_noise
from fejax.variational.target import Target

__all__ = ["State", "init", "step"]

_NUM_PAIRS = 16
_MEMORY = 10
_NUM_DIRECTIONS = 4
_FIRST_EPOCH = 8
_SHORTEST_STEP = 1e-10


class Memory(Record):
    """The last steps, newest first, and the changes that they made in the gradient."""

    steps: Array
    changes: Array

    def pushed(self, step: Array, change: Array) -> "Memory":
        xp, newest = namespace(step), Memory(step[None], change[None])
        return jax.tree.map(lambda a, b: xp.concatenate([a, b[:-1]]), newest, self)


class Stiffness(Record):
    """Orthonormal directions, in units of the scales, and the curvature along each.

    A direction far stiffer than the rest, such as uncentred features give a regression, adds noise
    to the gradient of every scale. Power iteration tracks a few, so that it can be subtracted.
    """

    directions: Array
    curvatures: Array

    @classmethod
    def unknown(cls, mean: Array) -> "Stiffness":
        count = min(_NUM_DIRECTIONS, mean.size)
        return cls(jnp.eye(mean.size, count, dtype=mean.dtype), jnp.zeros(count, mean.dtype))

    def error(self, noise: Array) -> Array:
        """What these directions add to the log scales' gradient on this noise: 0 on average."""
        sampled = matmul(noise.T, matmul(noise, self.directions)) / len(noise)
        return jnp.sum((sampled - self.directions) * self.directions * self.curvatures, 1)

    def updated(self, noise: Array, slopes: Array) -> "Stiffness":
        """Learn from the gradients at ``noise``, in the same units, less those at ``−noise``."""
        along, response = matmul(noise, self.directions), matmul(slopes, self.directions)
        curvatures = jnp.sum(along * response, 0) / positive_or_one(jnp.sum(along**2, 0))
        images = matmul(slopes.T, response / jnp.abs(response).max())
        directions, _ = linalg.qr(images)
        # A curvature holds only for the direction on which it was measured.
        overlap = jnp.sum(directions * self.directions, 0) ** 2
        is_finite = jnp.isfinite(directions.sum() + curvatures.sum())
        return Stiffness(
            jnp.where(is_finite, directions, self.directions),
            jnp.where(is_finite & (overlap > 0.5), curvatures, 0),
        )


class State(Solution):
    """The solver between steps.

    Attributes:
        q: The current answer, over the flat unconstrained vector: the last epoch's average.
        value: Its ``J/T``, on draws that depend on the key alone.
        iterate: The last iterate.
        average: The average so far in this epoch.
        memory: What L-BFGS remembers.
        stiffness: The stiffest directions, for the scales' control variate.
        noise: The running mean square of the scales' gradient.
        position: The steps taken in this epoch.
        level: The epochs begun since the search ended.
        key: Raw key data.
    """

    q: Diagonal
    value: Array
    iterate: Diagonal
    average: Diagonal
    memory: Memory
    stiffness: Stiffness
    noise: Array
    position: Array
    level: Array
    key: Array

    @property
    def is_searching(self) -> Array:
        return self.level == 0


@kernels.broadcasting
def init(key: Array, target: Target, mean: Array | None = None) -> State:
    """The first state, at a flat unconstrained ``mean`` or else at the target's first guess."""
    return begin(as_seed(key), target, target.space.flat_start() if mean is None else mean)


def begin(seed: Array, target: Target, mean: Array) -> State:
    """`init` from a seed."""
    q = target.around(seed, mean)
    empty = jnp.zeros((_MEMORY, q.mean.size * (1 + target.columns)), q.mean.dtype)
    one, zero = jnp.ones((), q.mean.dtype), jnp.int32(0)
    return State(
        q=q,
        value=one * jnp.inf,
        iterate=q,
        average=q,
        memory=Memory(empty, empty),
        stiffness=Stiffness.unknown(q.mean),
        noise=one,
        position=zero,
        level=zero,
        key=seed,
        status=first_status(),
        num_steps=zero,
    )


@kernels.broadcasting
def step(state: State, target: Target, tol: float | Array = 5e-4) -> State:
    """One step on new noise; ``tol`` is in nats for each parameter."""
    # The last pass of an epoch scores its average, and shares the compiled loss with the others.
    is_scoring = state.position == _FIRST_EPOCH << jnp.minimum(state.level, 20)
    count = jnp.where(is_scoring, 0, state.num_steps + 1)
    noise = matched_noise(nth_key(state.key, count + 1), state.q, _NUM_PAIRS)
    q = where(is_scoring, state.average, state.iterate)
    value, gradient, slopes = _measure(target, q, noise)
    # With a pair of draws for each dimension, the noise's covariance is exact and needs no repair.
    if len(slopes) < q.noise_size:
        own = noise[: len(slopes), -q.mean.size :]
        gradient = gradient.replace(log_scale=gradient.log_scale - state.stiffness.error(own))
        state = state.replace(stiffness=state.stiffness.updated(own, slopes))
    state = lax.cond(
        is_scoring,
        lambda: _end_epoch(state, value, tol),
        lambda: _descend(state, target, noise, value, gradient),
    )
    return state.replace(num_steps=state.num_steps + 1)


def _measure(target: Target, q: Diagonal, noise: Array) -> tuple[Array, Diagonal, Array]:
    """``J/T`` and its gradient, over the finite pairs; and each pair's own slopes."""
    points, pull_back = jax.vjp(lambda q: q.mean + q.deviations(noise), q)
    values, gradients = target.map(jax.value_and_grad(target.integrand), points)

    def mean_over_pairs(is_finite: Array) -> Array:
        is_kept = jnp.tile(is_finite.reshape(2, -1).all(0), 2)
        return jnp.where(is_kept.mean() > 0.25, is_kept / is_kept.sum(), jnp.nan).astype(
            values.dtype
        )

    weights = mean_over_pairs(jnp.isfinite(values + gradients.sum(1)))[:, None]
    (gradient,) = pull_back(jnp.where(weights == 0, 0, weights * gradients))
    weights = mean_over_pairs(jnp.isfinite(values))
    rest, rest_gradient = jax.value_and_grad(target.regulariser)(q)
    gradient = jax.tree.map(jnp.add, gradient, rest_gradient)
    value = jnp.sum(jnp.where(weights == 0, 0, weights * values)) + rest
    value = jnp.where(jnp.isfinite(value + ravel_pytree(gradient)[0].sum()), value, jnp.inf)
    return value, gradient, jnp.subtract(*jnp.split(gradients, 2)) * jnp.exp(q.log_scale) / 2


def _descend(state: State, target: Target, noise: Array, value: Array, gradient: Diagonal) -> State:
    q, is_finite = state.iterate, jnp.isfinite(value)
    rate = jnp.where(state.is_searching, 1, 2 ** ((1 - state.level) / 2)).astype(value.dtype)
    scale_rate = jnp.where(state.is_searching, 0.7, jnp.minimum(rate, 0.5 / state.noise) / 2)
    # The logarithm of the precision moves by the natural gradient while that is small, and to
    # about its optimum when it is huge. Growth is capped, since it feeds the noise that causes it.
    log_scale = q.log_scale - jnp.arcsinh(jnp.maximum(scale_rate * gradient.log_scale, -1)) / 2

    location, unravel = ravel_pytree((q.mean, q.mixing))

    def placed(q: Diagonal, location: Array) -> Diagonal:
        mean, mixing = unravel(location)
        return q.replace(mean=mean, mixing=mixing)

    def flat(q: Diagonal) -> Array:
        return ravel_pytree((q.mean, q.mixing))[0]

    def precondition(vector: Array) -> Array:
        return flat(q.replace(log_scale=log_scale).precondition(placed(q, vector)))

    direction = -rate * times_inverse_hessian(state.memory, precondition, flat(gradient))
    slope = jnp.sum(direction * flat(gradient))
    rounding = 4 * jnp.finfo(value.dtype).eps * jnp.abs(value)

    def attempt(search: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        length = search[0]
        new_value, new_gradient, _ = _measure(
            target, placed(q, location + length * direction), noise
        )
        is_accepted = new_value <= value + length * slope / 100 + rounding
        # The minimum of the parabola through what is known.
        shrink = -slope * length / (2 * (new_value - value - slope * length))
        shorter = length * jnp.clip(jnp.nan_to_num(shrink), 0.02, 0.5)
        return jnp.where(is_accepted, length, shorter), is_accepted, flat(new_gradient)

    length, is_accepted, new_gradient = lax.while_loop(
        lambda search: is_finite & ~search[1] & (search[0] > _SHORTEST_STEP),
        attempt,
        (jnp.ones_like(value), jnp.bool_(False), flat(gradient)),
    )
    move = jnp.where(is_accepted, length * direction, 0)
    change = new_gradient - flat(gradient)
    pushed = state.memory.pushed(location + move - location, change)
    curvature = jnp.sum(pushed.steps[0] * change)
    is_informative = (curvature > 0) & (curvature < jnp.inf) & (-slope * length > rounding / 1000)
    # Where most draws are not finite, draw in towards the mean.
    narrower = jax.tree.map(lambda a: a / 8, q).replace(mean=q.mean, log_scale=q.log_scale - 2)
    q = where(is_finite, placed(q.replace(log_scale=log_scale), location + move), narrower)
    position = state.position + 1
    square = jnp.mean(jnp.fmin(gradient.log_scale**2, 1e3))
    return state.replace(
        iterate=q,
        average=jax.tree.map(
            lambda a, x: a + (x - a) / position, state.average, q.aligned(state.average)
        ),
        memory=where(is_informative, pushed, state.memory),
        noise=state.noise + (square - state.noise) / 3,
        position=position,
    )


def times_inverse_hessian(memory: Memory, precondition: Any, vector: Array) -> Array:
    """L-BFGS's two loops, from a preconditioner; optax's can only start from the identity."""
    xp = namespace(vector)

    def dot(a: Array, b: Array) -> Any:
        return xp.sum(a * b, -1, keepdims=True) if xp is jnp else np.vecdot(a, b, keepdims=True)

    curvatures = dot(memory.steps, memory.changes)
    rows = memory.steps, memory.changes, xp.where(curvatures > 0, curvatures, 1)

    def peel(vector: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        step, change, curvature = row
        weight = dot(step, vector) / curvature
        return vector - weight * change, weight

    def restore(vector: Array, row: tuple[Array, ...]) -> tuple[Array, None]:
        step, change, curvature, weight = row
        return vector + (weight - dot(change, vector) / curvature) * step, None

    vector, weights = host.scan(peel, vector, rows)
    size = dot(memory.changes[0], precondition(memory.changes[0]))
    gain = xp.where(size > 0, curvatures[0] / size, 1)
    return host.scan(restore, gain * precondition(vector), (*rows, weights), reverse=True)[0]


def _end_epoch(state: State, value: Array, tol: Any) -> State:
    allowed = tol * max(state.q.mean.size, 4) + 4 * jnp.finfo(value.dtype).eps * jnp.abs(value)
    gain = state.value - value
    is_lost = jnp.isinf(value) & jnp.isinf(state.value)
    # The score is noisy along a stiff direction, so the spread must have settled too. Between two
    # epochs it changes by three times the error of the longer one.
    before, after = (q.gaussian().flat_stddev() for q in (state.q, state.average))
    is_settled = jnp.sum(jnp.log(after / before) ** 2) < 3 * allowed
    is_level = (-10 * allowed < gain) & (gain < allowed)
    status = first_status(
        (is_lost & (state.num_steps > 2 * _FIRST_EPOCH), Status.INVALID),
        (~state.is_searching & is_level & is_settled, Status.CONVERGED),
    )
    goes_on_searching = state.is_searching & (is_lost | ~(gain < 10 * allowed))
    return state.replace(
        q=state.average,
        value=value,
        position=0 * state.position,
        level=state.level + ~goes_on_searching,
        status=status,
    )
