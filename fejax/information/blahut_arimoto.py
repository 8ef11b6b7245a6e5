"""The Blahut-Arimoto iteration (Blahut 1972; Arimoto 1972).

``E[d(X, Z)] + T·KL(q(z | x)‖q(z))`` is minimised in turn over the encoder, a Gibbs distribution
with the distortion as loss and ``q(z)`` as prior, and over ``q(z)``, the encoder's marginal.
`distortion`, `capacity` and `relevance` each pose one problem of this form as an `Alternation`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import inputs, kernels
from fejax._base.implicit import as_minimum, as_root, solve_positive
from fejax._base.inputs import ArrayLike
from fejax._base.numerics import is_traced, matmul, positive_or_one
from fejax._base.platform import members_in_turn
from fejax._base.records import Record, static
from fejax._base.solver import Solution, Status, first_status, has_answer, iterate, pursue
from fejax.core.free_energy import gibbs
from fejax.information.tables import without_slopes_at_zeros

__all__ = ["Iterate", "step"]

# A multiplicative update could never revive a probability that had underflowed to 0.
FLOOR = 1e-20
_MOST_ENTRIES = 2**28
_MAX_CG_STEPS = 2000
# However small the table, a step costs about as much as this many entries.
_OVERHEAD = 64


def step(
    marginal: Array, source: Array, distortion: Array, temperature: Array
) -> tuple[Array, Array]:
    """One iteration: the next ``q(z)``, and its encoder ``q(z | x) ∝ q(z)·exp(−d(x, z)/T)``."""
    encoder = gibbs(distortion, temperature, marginal)
    return matmul(source, encoder), encoder


class Iterate(Solution):
    """The state between steps. Every field has the temperature's shape in front.

    Attributes:
        point: The marginal ``q(z)`` for rate-distortion, the source for capacity, and each
            start's encoder for the bottleneck.
    """

    point: Array


class Alternation(Record):
    """A problem for the iteration. `update`, `advance` and `result` see one temperature.

    Attributes:
        table: The probabilities that define it.
        temperature: One, or a sweep.
        point_shape: The shape of what is iterated.
        starts_shape: ``(num_starts,)`` if there are several starts at each temperature.
    """

    table: Array
    temperature: Any
    point_shape: tuple[int, ...] = static()
    starts_shape: tuple[int, ...] = static(default=(), kw_only=True)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return np.shape(self.temperature) + self.starts_shape

    @property
    def dtype(self) -> np.dtype:
        return inputs.float_dtype(self.table)

    def start(self) -> Array:
        """The first point of each start."""
        return jnp.full(self.point_shape, 1 / self.point_shape[-1], self.dtype)

    def normalised(self) -> Self:
        """The form that `update` takes, whose table is NaN if it is not valid."""
        raise NotImplementedError

    def update(self, point: Array) -> tuple[Array, Array]:
        """The next point, and the error of this one."""
        raise NotImplementedError

    def result(self, state: Iterate) -> Solution:
        """What the solver returns."""
        raise NotImplementedError

    def advance(self, tol: Array, state: Iterate) -> Iterate:
        """`update`, counted and judged."""
        new, error = self.update(state.point)
        status = first_status((jnp.isnan(error), Status.INVALID), (error <= tol, Status.CONVERGED))
        return Iterate(new, status=status, num_steps=state.num_steps + 1)


def solve(name: str, problem: Alternation, tol: ArrayLike, max_steps: int, step_size: int) -> Any:
    """The result within ``tol``. Each member's step computes about ``step_size`` values."""
    tol, batch = inputs.as_non_negative("tol", tol), problem.batch_shape
    # The kernel fills in the start, which saves compiling and calling another.
    counts: Any = np.zeros(batch, np.int32)
    blank = Iterate(
        np.broadcast_to(np.zeros((), problem.dtype), batch + problem.point_shape),  # type: ignore[arg-type]
        status=np.full_like(counts, Status.RUNNING),
        num_steps=counts,
    )
    if is_traced((problem, tol)):
        return _solve(problem, blank, tol, max_steps).result

    def go_on(progress: _Progress, limit: int) -> _Progress:
        return _solve(problem, progress.state, tol, limit)

    work = math.prod(batch) * (step_size + _OVERHEAD)
    return pursue(name, go_on, _Progress(blank, None), max_steps, work).result


class _Progress(NamedTuple):
    """A result, and the state from which to improve it."""

    state: Iterate
    result: Any

    @property
    def status(self) -> Array:
        return self.state.status


@kernels.jit
def _solve(problem: Alternation, state: Iterate, tol: Array, max_steps: int) -> _Progress:
    def converge(problem: Alternation, state: Iterate, tol: Array, max_steps: int) -> Iterate:
        return iterate(partial(problem.advance, tol), state, max_steps)

    is_blank = jnp.expand_dims(state.num_steps == 0, range(-len(problem.point_shape), 0))
    state = state.replace(point=jnp.where(is_blank, problem.start(), state.point))
    constants = lax.stop_gradient((problem.normalised(), state, tol, max_steps))
    state = _for_each(members_in_turn(converge), problem.batch_shape, *constants)
    return _Progress(state, result_of(problem, state))


@kernels.jit
def first_state(problem: Alternation) -> Iterate:
    """A problem's ``init``."""
    counts = jnp.zeros(problem.batch_shape, jnp.int32)
    point = jnp.broadcast_to(problem.start(), counts.shape + problem.point_shape)
    return Iterate(point, status=counts + Status.RUNNING.value, num_steps=counts)


@kernels.jit
def next_state(problem: Alternation, state: Iterate, tol: Array) -> Iterate:
    """A problem's ``step``."""

    def advance(problem: Alternation, state: Iterate) -> Iterate:
        return problem.advance(tol, state)

    state = _for_each(advance, problem.batch_shape, problem.normalised(), state)
    return state.replace(
        point=without_slopes_at_zeros(state.point, problem.table.astype(problem.dtype))
    )


@kernels.jit
def result_of(problem: Alternation, state: Iterate) -> Any:
    """A problem's ``result``, whose fields are NaN where there is no answer."""
    table = problem.table.astype(problem.dtype)

    def of_temperature(problem: Alternation, state: Iterate) -> Solution:
        result = problem.result(state)
        factor = inputs.nan_unless(has_answer(result.status), table.dtype)

        def finished(field: Array) -> Array:
            is_real = jnp.issubdtype(field.dtype, jnp.floating)
            return without_slopes_at_zeros(field * factor, table) if is_real else field

        return jax.tree.map(finished, result)

    # Not in a loop, in which JAX would lose the rules of second derivatives.
    shape = np.shape(problem.temperature)
    return _for_each(of_temperature, shape, problem.normalised(), lax.stop_gradient(state))


def _for_each(
    fn: Callable[..., Any], shape: tuple[int, ...], problem: Alternation, state: Iterate, *rest: Any
) -> Any:
    """``fn(problem, state, *rest)`` at each place in ``shape``, the leading axes of the state."""
    if state.point.shape != (needed := problem.batch_shape + problem.point_shape):
        raise ValueError(
            f"state.point has shape {state.point.shape}, but these arguments need {needed}. Pass "
            "tables and temperatures with the shapes that `init` was given."
        )
    temperature = jnp.asarray(problem.temperature, problem.dtype)
    temperature = jnp.broadcast_to(temperature.T, shape[::-1]).T
    axes = jax.tree.map(lambda _: None, problem).replace(temperature=0)
    for _ in shape:
        fn = jax.vmap(fn, (axes, 0, *[None] * len(rest)))
    return fn(problem.replace(temperature=temperature), state, *rest)


def require_room(name: str, shape: tuple[int, ...], advice: str) -> None:
    """Refuse encoders that would fill the memory."""
    if math.prod(shape) > _MOST_ENTRIES:
        raise ValueError(
            f"{name} would hold encoders of shape {shape}, which is more than {_MOST_ENTRIES:,} "
            f"entries. {advice}"
        )


def optimal_value(objective: Callable[[Array, Any], Array], point: Array, problem: Any) -> Array:
    """``objective`` at its optimal point, which by the envelope theorem may be held fixed."""
    return as_minimum(objective, objective(point, problem), point, problem)


def fixed_point(point: Array, problem: Alternation, error: Array, weights: Any = 1.0) -> Array:
    """Probabilities that ``problem.update`` leaves as they are, as a function of the problem.

    ``update`` alternates two minimisations, so its Jacobian ``J`` is symmetric in the Fisher
    metric ``weights / point``, with eigenvalues in ``[0, 1]``. Conjugate gradients then solve
    ``(1 − J)·d(point) = ∂update/∂problem·d(problem)``. ``error`` is how far an
    unfinished iteration may have put an eigenvalue above 1.
    """
    return as_root(
        _fixed_point_equations, point, problem, (jnp.asarray(weights, point.dtype), error)
    )


def _fixed_point_equations(point: Array, problem: Alternation, given: tuple) -> tuple[Any, Any]:
    known, (weights, error), eps = lax.stop_gradient(point), given, jnp.finfo(point.dtype).eps
    # What has died out, or has no weight, follows the rest and does not act on it.
    is_free = (known > eps**1.5) & (weights > 0)
    scale = jnp.sqrt(jnp.where(is_free, known / positive_or_one(weights), 0))
    inverse = is_free / positive_or_one(scale)

    def update(problem: Alternation, point: Array) -> Array:
        # The Jacobian is symmetric only if it ignores a change in the sum of the probabilities.
        return problem.update(point / point.sum(-1, keepdims=True))[0]

    def response(move: Array) -> Array:
        return jax.jvp(partial(update, problem), (point,), (scale * move,))[1]

    def times(move: Array) -> Array:
        return (1 + error + 16 * eps) * move - inverse * response(move)

    def invert(push: Array) -> Array:
        move = solve_positive(times, inverse * push, 16 * eps, max_steps=_MAX_CG_STEPS)
        return push + response(move)

    return lambda problem: point - update(problem, point), invert
