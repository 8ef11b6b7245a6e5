"""Randomness that a solver's state can hold, and that is saved like any other array."""

import jax
import jax.numpy as jnp
from jax import Array

from fejax._base import inputs


def of(key: Array) -> Array:
    """Two raw words from a key of any kind, which this uses up."""
    return jax.random.bits(inputs.as_key(key), (2,), jnp.uint32)


def key(seed: Array, count: Array | int) -> Array:
    """The key of this number in a seed's stream."""
    # Threefry allows consecutive keys, and each `fold_in` would be another loop to compile.
    return jax.random.wrap_key_data(seed + jnp.asarray(count, jnp.uint32), impl="threefry2x32")
