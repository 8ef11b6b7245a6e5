"""Random streams that compile to one loop, where each use of Threefry compiles a dozen.

A seed is two words, which a state can hold and save like any other array. The numbers of its
stream are the counts 0, 1, 2, ..., put through MurmurHash3's finaliser four times with the seed
added in between. Neighbouring seeds give unrelated streams.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.random import define_prng_impl

from fejax._base import inputs, kernels
from fejax._base.numerics import namespace


def words(seed: Array, shape: tuple[int, ...]) -> Array:
    """The first random words of a seed's stream."""
    state = mixed(namespace(seed).arange(math.prod(shape), dtype=np.uint32))
    for index in (*range(len(seed)), 0):
        state = mixed(state + seed[index])
    return state.reshape(shape)


def mixed(state: Array) -> Array:
    """Each word, with every bit made to depend on all the others."""
    state = (state ^ state >> 16) * np.uint32(0x85EBCA6B)
    state = (state ^ state >> 13) * np.uint32(0xC2B2AE35)
    return state ^ state >> 16


def uniform(seed: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """Numbers strictly between 0 and 1."""
    return ((words(seed, shape) >> 9).astype(dtype) + 0.5) / 2**23


def normal(seed: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """Standard normal numbers by Box and Muller's method, which NumPy can follow too."""
    xp, (radial, angular) = namespace(seed), uniform(seed, (2, *shape), dtype)
    return xp.sqrt(-2 * xp.log(radial)) * xp.cos(2 * math.pi * angular)


def folded(seed: Array, number: Any) -> Array:
    """Another seed for each number."""
    xp = namespace(seed, number)
    return words(xp.append(seed, xp.asarray(number).astype(np.uint32)), (2,))


def _bits(seed: Array, width: int, shape: tuple[int, ...]) -> Array:
    bits = words(seed, shape).astype(f"uint{width}")
    return bits << 32 | words(~seed, shape) if width == 64 else bits


_GENERATOR: Any = define_prng_impl(
    key_shape=(2,),
    seed=lambda number: jnp.full(2, number, jnp.uint32),
    split=lambda seed, shape: words(seed, (*shape, 2)),
    random_bits=_bits,
    fold_in=folded,
    name="fejax",
)


def as_seed(key: Array) -> Array:
    """The seed of a user's key, of any kind."""
    return _seed_of(inputs.as_key(key))


_seed_of = kernels.jit(lambda key: words(jax.random.key_data(key), (2,)))


def nth_key(seed: Array, count: Array | int) -> Array:
    """The key of this number in a seed's series, for the functions of `jax.random`."""
    return jax.random.wrap_key_data(seed + jnp.asarray(count, jnp.uint32), impl=_GENERATOR)
