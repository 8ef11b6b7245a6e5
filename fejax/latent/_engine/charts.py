"""Coordinates about a fit, in which its parameters move without constraints."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base.inputs import PyTree
from fejax._base.numerics import positive_or_one

type Held = dict[Any, np.ndarray]
"""For each name that a fit holds fixed, a flag for each component."""

# A coordinate is no parameter; is one; is on a boundary; or is a logarithm, bounded at −∞.
HELD, FREE, STUCK, LOGARITHM = range(4)


class Chart(NamedTuple):
    """The kind of each coordinate, and the parameters at coordinates of the same shapes."""

    kinds: PyTree
    at: Callable[[PyTree], PyTree]


def flags(held: Held, name: Any = "components") -> np.ndarray:
    """Which components have a parameter held, by its name or with all the rest of theirs."""
    return np.atleast_1d(held.get(name, False) | held.get("components", False))


def along(flags: np.ndarray, like: Any) -> np.ndarray:
    """Flags for the leading axes of an array, broadcast to its shape."""
    if flags.all() or not flags.any():
        return np.full(np.shape(like), flags.all())
    aligned = flags.reshape(flags.shape + (1,) * (np.ndim(like) - flags.ndim))
    return np.broadcast_to(aligned, np.shape(like))


def kinds(is_held: np.ndarray, like: Any, kind: Any = FREE) -> Array:
    """``kind`` for each entry of an array, except in the components that are held."""
    return jnp.where(along(is_held, like), HELD, kind)


def simplex(probs: Array, is_held: np.ndarray) -> Chart:
    """The logarithms of probabilities along the last axis, relative to the largest."""
    is_free = (probs > 0) & ~along(is_held, probs)
    free = jnp.where(is_free, probs, 0)
    is_largest = jnp.arange(probs.shape[-1]) == free.argmax(-1, keepdims=True)

    def at(logs: Array) -> Array:
        moved = free * jnp.exp(logs)
        shares = moved / positive_or_one(moved.sum(-1, keepdims=True))
        return jnp.where(is_free, shares * free.sum(-1, keepdims=True), probs)

    return Chart(jnp.where(is_free & ~is_largest, LOGARITHM, HELD), at)
