"""Categories: ``p(x) = θ[x]`` in each column."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import inputs
from fejax._base.inputs import ArrayLike, Numbers
from fejax._base.numerics import log_or_minus_inf
from fejax._base.records import static
from fejax._base.solver import is_traced
from fejax.latent._engine import probabilities
from fejax.latent._engine.probabilities import Factored
from fejax.latent.families.family import TableFamily, as_table

# Starts tell apart at most this many categories of a column.
_MOST_INDICATORS = 256
_MOST_CATEGORIES = 2**20


class Categorical(TableFamily):
    """Codes from 0 up. The parameters are probabilities, of shape ``(k, columns, categories)``.

    Attributes:
        num_categories: One more than the largest code. Outside ``jit`` it can be left to the data.
    """

    num_categories: int | None = static(default=None)

    support: ClassVar[str] = "whole numbers from 0 to num_categories − 1"

    def log_prob(self, params: Array, data: Array) -> Array:
        table = jnp.moveaxis(log_or_minus_inf(params), 0, -1)
        return table[jnp.arange(data.shape[1]), data.astype(int)].sum(1)

    def _factored(self, params: Array, data: Array) -> Factored:
        table = jnp.moveaxis(params, 0, -1)
        return Factored.of(table[jnp.arange(data.shape[1]), data.astype(int)]).product(1)

    def _parameter_size(self, num_components: int, num_columns: int) -> int:
        return num_components * num_columns * self._size

    def statistics(self, params: Array, data: Array, responsibilities: Array) -> Array:
        columns, k = data.shape[1], responsibilities.shape[1]
        table = jnp.zeros((columns, self._size, k), responsibilities.dtype)
        table = table.at[jnp.arange(columns), data.astype(int)].add(responsibilities[:, None])
        return jnp.moveaxis(table, -1, 0)

    def maximise(self, params: Array | None, statistics: Array, counts: Array) -> Array:
        old = jnp.full_like(statistics, 1 / self._size) if params is None else params
        return probabilities.maximise(statistics, old)

    def sample(self, key: Array, params: Array, labels: Array) -> Array:
        return jax.random.categorical(key, log_or_minus_inf(params)[labels])

    def init(self, key: Array, data: Array, responsibilities: Array) -> Array:
        # Codes have no geometry, so their clusters are poor and may coincide: blur, and add noise.
        shared = jnp.mean(responsibilities, 1, keepdims=True)
        probs = super().init(key, data, responsibilities + shared)
        noise = jax.random.uniform(key, probs.shape, probs.dtype, minval=0.2)
        return probabilities.maximise(probs * noise, probs)

    def num_parameters(self, params: Array) -> int:
        return params.size - params.size // params.shape[-1]

    def is_valid(self, data: Numbers) -> Any:
        is_code = (data >= 0) & (data == data.round())
        return is_code if self.num_categories is None else is_code & (data < self.num_categories)

    def checked(self, data: Numbers) -> Self:
        if self.num_categories is not None:
            return self
        if is_traced(data):
            raise ValueError(
                "num_categories cannot be read from traced data. Pass `Categorical(m)`."
            )
        largest = data.max(where=abs(data) < np.inf, initial=0)
        if largest >= _MOST_CATEGORIES:
            raise ValueError(
                f"data holds the code {largest:.0f}, and every code from 0 up is a category, so "
                f"codes from {_MOST_CATEGORIES:,} are refused. Number them with `pandas.factorize`."
            )
        return self.replace(num_categories=int(largest) + 1)

    def as_params(self, params: ArrayLike, num_columns: int | None) -> Numbers:
        probs = inputs.as_distribution("probs", as_table("probs", params, 3, num_columns))
        if probs.shape[-1] != self._size:
            raise ValueError(
                f"probs has {probs.shape[-1]} categories, but the family has "
                f"{self.num_categories}. Pass `Categorical({probs.shape[-1]})`."
            )
        return probs

    def features(self, data: Array, weights: Array) -> Array:
        size = min(self._size, _MOST_INDICATORS)
        return jax.nn.one_hot(data.astype(int) % size, size, dtype=data.dtype).reshape(
            len(data), -1
        )

    def distance(self, new: Array, old: Array, shares: Array) -> Array:
        return jnp.sum(shares[:, None] * probabilities.distance(new, old))

    def extrapolate(self, new: Array, old: Array, factor: Array) -> Array:
        return probabilities.extrapolate(new, old, factor)

    @property
    def _size(self) -> int:
        if self.num_categories is None:
            raise ValueError("num_categories is not known. Pass `Categorical(m)`.")
        return self.num_categories
