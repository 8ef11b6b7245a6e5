"""The Blahut-Arimoto iteration, the loop that runs it, and the derivatives of its fixed point."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import inputs
from fejax._base.implicit import as_minimum, as_root, solve_positive
from fejax._base.numerics import matmul, positive_or_one
from fejax._base.platform import on_cpu
from fejax._base.solver import (
    Solution,
    Status,
    first_status,
    has_answer,
    is_traced,
    iterate,
    pursue,
)
from fejax.core.free_energy import gibbs

# A multiplicative update could never revive a probability that had underflowed to 0.
FLOOR = 1e-20
_MOST_ENTRIES = 2**28
_MAX_CG_STEPS = 2000
# However small the table, a step costs about as much as this many entries.
_OVERHEAD = 64

Update: TypeAlias = Callable[[Array, Any], tuple[Array, Array]]
"""From an iterate and a problem's arrays, the next iterate and the error of this one."""


class State(Solution):
    """The iterate between steps."""

    iterate: Any


def step(
    marginal: Array, source: Array, distortion: Array, temperature: Array
) -> tuple[Array, Array]:
    """One iteration: the next ``q(z)``, and its encoder ``q(z | x) ∝ q(z)·exp(−d(x, z)/T)``."""
    encoder = gibbs(distortion, temperature, marginal)
    return matmul(source, encoder), encoder


class Outcome(NamedTuple):
    """A result, and the state from which a kernel can go on to improve it."""

    state: State
    result: Any

    @property
    def status(self) -> Array:
        """That of every member."""
        return self.state.status


def run(
    name: str,
    kernel: Callable[..., Outcome],
    arrays: tuple,
    max_steps: int,
    batch: tuple[int, ...],
    like: jax.ShapeDtypeStruct,
    size: int,
) -> Any:
    """The result of ``kernel(*arrays, state, max_steps)``, in blocks if it is called directly.

    ``batch`` is the shape of the sweep. Each member has an iterate ``like`` this, and its steps
    work on a table of this ``size``.
    """
    counts: Any = np.zeros(batch, np.int32)
    blank = State(
        np.broadcast_to(np.zeros((), like.dtype), batch + like.shape),
        status=np.full_like(counts, Status.RUNNING),
        num_steps=counts,
    )
    if is_traced(arrays):
        return kernel(*arrays, blank, max_steps).result

    def advance(outcome: Outcome, limit: int) -> Outcome:
        return kernel(*arrays, outcome.state, limit)

    work = math.prod(batch) * (size + _OVERHEAD)
    return pursue(name, advance, Outcome(blank, None), max_steps, work).result


def require_room(name: str, shape: tuple[int, ...], advice: str) -> None:
    """Refuse encoders that would fill the memory."""
    if math.prod(shape) > _MOST_ENTRIES:
        raise ValueError(
            f"{name} would hold encoders of shape {shape}, which is more than {_MOST_ENTRIES:,} "
            f"entries. {advice}"
        )


def solve(
    update: Update, problem: Any, start: Array, state: State, tol: Array, max_steps: int
) -> State:
    """Go on from ``state``, or from ``start`` if that is blank, to an error within ``tol``."""

    def advance(state: State) -> State:
        new, error = update(state.iterate, problem)
        status = first_status((jnp.isnan(error), Status.INVALID), (error <= tol, Status.CONVERGED))
        return State(new, status=status, num_steps=state.num_steps + 1)

    state = state.replace(iterate=jnp.where(state.num_steps == 0, start, state.iterate))
    return iterate(advance, state, max_steps)


def fixed_point(update: Update, point: Array, problem: Any, weights: Array, error: Array) -> Array:
    """Probabilities that ``update`` leaves as they are, as a function of the problem.

    ``update`` alternates two minimisations, so its Jacobian ``J`` is symmetric in the Fisher
    metric ``weights / point``, with eigenvalues in ``[0, 1]``. Conjugate gradients then solve
    ``(1 − J)·d(point) = ∂update/∂problem·d(problem)``. ``error`` is how far an
    unfinished iteration may have put an eigenvalue above 1.
    """
    return as_root(partial(_unmoved, update), point, problem, (weights, error))


def _unmoved(update: Update, point: Array, problem: Any, given: tuple) -> tuple[Any, Any]:
    known, (weights, error), eps = lax.stop_gradient(point), given, jnp.finfo(point.dtype).eps
    # What has died out, or has no weight, follows the rest and does not act on it.
    is_free = (known > eps**1.5) & (weights > 0)
    scale = jnp.sqrt(jnp.where(is_free, known / positive_or_one(weights), 0))
    inverse = is_free / positive_or_one(scale)

    def response(move: Array) -> Array:
        return jax.jvp(lambda point: update(point, problem)[0], (point,), (scale * move,))[1]

    def times(move: Array) -> Array:
        return (1 + error + 16 * eps) * move - inverse * response(move)

    def invert(push: Array) -> Array:
        move = solve_positive(times, inverse * push, 16 * eps, max_steps=_MAX_CG_STEPS)
        return push + response(move)

    return lambda problem: point - update(point, problem)[0], invert


def optimal_value(objective: Callable[[Array, Any], Array], point: Array, problem: Any) -> Array:
    """``objective`` at its optimal point, which by the envelope theorem may be held fixed."""
    return as_minimum(objective, objective(point, problem), point, problem)


def sweep(fn: Callable[..., State], state: State, *values: Array) -> State:
    """``fn(state, *values)`` for each member, without derivatives.

    They go one at a time on a CPU, where ``vmap`` would make every member wait for the slowest.
    """
    batch = state.status.shape
    members = state, *(jnp.broadcast_to(lax.stop_gradient(value), batch) for value in values)
    flat = jax.tree.map(lambda a: a.reshape(math.prod(batch), *a.shape[len(batch) :]), members)
    states = lax.map(lambda member: fn(*member), flat) if on_cpu() else jax.vmap(fn)(*flat)
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), states)


def for_each(fn: Callable[[State, Array], Any], state: State, temperature: Array) -> Any:
    """``fn`` at every temperature. In a loop, JAX would lose the rules of second derivatives."""
    for _ in temperature.shape:
        fn = jax.vmap(fn)
    return fn(state, temperature)


def finished(kind: Any, state: State, *fields: Array) -> Any:
    """A result of this kind, whose fields are NaN if there is no answer."""
    factor = inputs.nan_unless(has_answer(state.status), fields[0].dtype)
    return kind(*(a * factor for a in fields), status=state.status, num_steps=state.num_steps)
