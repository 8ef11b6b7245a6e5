"""Roots of scalar equations, many at once."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base.numerics import namespace
from fejax._base.solver import Solution, Status, first_status, iterate


class Root(Solution):
    """An estimate of a root, inside a bracket."""

    value: Array
    lower: Array
    upper: Array
    last_error: Array


def find_root(
    newton: Callable[[Array], tuple[Array, Array]],
    start: Array,
    lower: Array,
    upper: Array,
    tol: Any,
    max_steps: Any = 200,
) -> Root:
    """Newton's method, which bisects whenever it leaves the bracket or makes no progress.

    Args:
        newton: Gives, elementwise, a residual that is positive below the root, and a step.
        start: The first point tried; all arrays have its shape.
        lower: A point at or below the root.
        upper: A point at or above the root.
        tol: The residual at which one last Newton step ends the search.
        max_steps: The step limit.
    """
    xp = namespace(start)
    eps = np.finfo(start.dtype).eps

    def step(root: Root) -> Root:
        x = root.value
        residual, move = newton(x)
        error = xp.abs(residual)
        lower = xp.where(residual > 0, x, root.lower)
        upper = xp.where(residual < 0, x, root.upper)
        # NaN ends the search too: the caller's answer is then NaN.
        done = ~((error > tol) & (upper - lower > 2 * eps * xp.abs(x)))
        # Moving by at least one rounding closes the bracket when the residual cannot get smaller.
        least = xp.where(done, 0, eps * xp.abs(x))
        trial = x + xp.sign(residual) * xp.maximum(xp.abs(move), least)
        trusted = (lower <= trial) & (trial <= upper) & (error < 0.9 * root.last_error)
        trial = xp.where(trusted, trial, xp.where(done, x, (lower + upper) / 2))
        running = root.status == Status.RUNNING.value
        return Root(
            xp.where(running, trial, x),
            lower,
            upper,
            xp.where(trusted, error, np.inf),
            status=first_status((done, Status.CONVERGED), default=root.status),
            num_steps=root.num_steps + 1,
        )

    status = xp.full_like(start, Status.RUNNING.value, np.int32)
    first = Root(
        start, lower, upper, xp.full_like(start, np.inf), status=status, num_steps=xp.int32(0)
    )
    return iterate(step, first, max_steps)


def weighted_quantile(values: Array, weights: Array, share: Array, axis: int) -> Array:
    """The least value with ``share`` of the weight at or below it. ``axis`` is kept.

    It bisects on the floats' own order, which takes a pass for each bit and beats a sort.
    """
    whole = np.dtype(f"int{jnp.finfo(values.dtype).bits}")

    def flipped(bits: Array) -> Array:
        return jnp.where(bits < 0, bits ^ np.iinfo(whole).max, bits)

    def rank(value: Array) -> Array:
        return flipped(lax.bitcast_convert_type(value, whole))

    def is_within(rank: Array) -> Array:
        return values <= lax.bitcast_convert_type(flipped(rank), values.dtype)

    def narrow(bracket: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        low, trial, high = bracket
        is_enough = jnp.sum(jnp.where(is_within(trial), weights, 0), axis, keepdims=True) >= share
        low, high = jnp.where(is_enough, low, trial + 1), jnp.where(is_enough, trial, high)
        return low, (low >> 1) + (high >> 1) + (low & high & 1), high

    values, weights = jnp.broadcast_arrays(values, weights)
    low = rank(jnp.min(values, axis, keepdims=True))
    start = low, low, rank(jnp.full_like(share, jnp.finfo(values.dtype).max))
    *_, high = lax.while_loop(lambda bracket: jnp.any(bracket[0] < bracket[2]), narrow, start)
    return jnp.max(jnp.where(is_within(high), values, -jnp.inf), axis, keepdims=True)
