"""The Blahut-Arimoto iteration, and the loop that runs it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from fejax._base import inputs
from fejax._base.blocks import on_cpu
from fejax._base.numerics import matmul
from fejax._base.solver import Solution, Status, first_status, has_answer, iterate
from fejax.core.free_energy import gibbs

# A multiplicative update could never revive a probability that had underflowed to 0.
FLOOR = 1e-20


class State(Solution):
    """The iterate between steps."""

    iterate: Any


def step(
    marginal: Array, source: Array, distortion: Array, temperature: Array
) -> tuple[Array, Array]:
    """One iteration: the next ``q(z)``, and its encoder ``q(z | x) ∝ q(z)·exp(−d(x, z)/T)``."""
    encoder = gibbs(distortion, temperature, marginal)
    return matmul(source, encoder), encoder


def solve(
    update: Callable[[Any], tuple[Any, Array]], start: Any, tol: Array, max_steps: int
) -> State:
    """Apply ``update``, which also returns an error, until that is within ``tol``."""

    def advance(state: State) -> State:
        new, error = update(state.iterate)
        status = first_status((jnp.isnan(error), Status.INVALID), (error <= tol, Status.CONVERGED))
        return State(new, status=status, num_steps=state.num_steps + 1)

    return iterate(advance, State(start, status=first_status(), num_steps=jnp.int32(0)), max_steps)


def sweep(fn: Callable[[Array], Any], values: Array) -> Any:
    """One at a time on a CPU, where ``vmap`` would make every member wait for the slowest."""
    results = lax.map(fn, values.ravel()) if on_cpu() else jax.vmap(fn)(values.ravel())
    return jax.tree.map(lambda a: a.reshape(values.shape + a.shape[1:]), results)


def finished(kind: Any, state: State, *fields: Array) -> Any:
    """A result of this kind, whose fields are NaN if there is no answer."""
    factor = inputs.nan_unless(has_answer(state.status), fields[0].dtype)
    return kind(*(a * factor for a in fields), status=state.status, num_steps=state.num_steps)
