"""Families of counts, bits and categories. Columns are independent given the component."""

import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logit

from fejax._base import inputs
from fejax._base.inputs import ArrayLike, Numbers
from fejax._base.numerics import matmul
from fejax._base.records import static
from fejax._base.solver import is_traced
from fejax.core.penalties import KL
from fejax.latent import simplex
from fejax.latent.family import Family, columns_differ
from fejax.latent.zeros import Factored

# Stands for log 0 in a product, where 0 × inf would be NaN.
_IMPOSSIBLE = -1e30
# Starts tell apart at most this many categories of a column.
_MOST_INDICATORS = 256
_MOST_CATEGORIES = 2**20


def _as_table(name: str, params: ArrayLike, ndim: int, num_columns: int | None) -> Numbers:
    """Parameters with components on axis 0 and columns on axis 1, which one column may omit."""
    table = inputs.as_array(name, params)
    if np.ndim(table) == ndim - 1:
        table = table[:, None]
    if np.ndim(table) != ndim:
        raise ValueError(
            f"{name} has shape {np.shape(params)}. Put components on axis 0 and columns on axis 1."
        )
    if num_columns is not None and num_columns != table.shape[1]:
        raise ValueError(columns_differ(num_columns, table.shape[1]))
    return table


def _over_columns(entries: Factored) -> tuple[Array, Array]:
    """Each row's product, for entries of shape ``(rows, columns, k)``."""
    return entries.loss.sum(1), entries.factor.prod(1)


class _Tables(Family):
    """Families whose parameters have components on axis 0 and columns on axis 1."""

    @property
    def is_maximum_likelihood(self) -> Any:
        return True

    def columns_in(self, params: Array) -> int:
        return params.shape[1]

    def has_zeros(self, params: Array) -> Array:
        return jnp.any(params == 0)


class _Means(_Tables):
    """Families whose parameters, of shape ``(k, columns)``, are the means of the columns."""

    def statistics(self, params: Array, data: Array, responsibilities: Array) -> Array:
        return matmul(responsibilities.T, data)


class Poisson(_Means):
    """Counts. The parameters are rates, of shape ``(k, columns)``."""

    support: ClassVar[str] = "whole numbers from 0 up"

    def log_prob(self, params: Array, data: Array) -> Array:
        # As a deviance: `x log λ − λ − log x!` cancels to nothing for counts in the millions.
        deviance = KL().divergence(data.T, params[..., None]).sum(1)
        return -(deviance + _stirling_remainder(data.T).sum(0)).T

    def factored(self, params: Array, data: Array) -> tuple[Array, Array]:
        counts, rates = data[..., None], params.T[None]
        is_zero = (rates == 0) & (counts > 0)
        # `λˣ` is the factor, and the loss at λ = 1 holds the rest but for `exp(−λ)`.
        loss = KL().divergence(counts, jnp.where(is_zero, 1, rates)) + _stirling_remainder(counts)
        base = jnp.where(is_zero, rates, 1)
        # At 0, the second derivative of a general first power would be NaN.
        powers = jnp.where(counts > 1, base ** jnp.maximum(counts, 2).astype(int), base)
        return _over_columns(Factored(loss + jnp.where(is_zero, rates - 1, 0), powers))

    def maximise(self, params: Array, statistics: Array, counts: Array) -> Array:
        return jnp.maximum(statistics / counts[:, None], simplex.LEAST_PROBABILITY)

    def sample(self, key: Array, params: Array, labels: Array) -> Array:
        return jax.random.poisson(key, params[labels])

    def is_valid(self, data: Numbers) -> Any:
        return (data >= 0) & (data == data.round())

    def as_params(self, params: ArrayLike, num_columns: int | None) -> Numbers:
        rates = _as_table("rates", params, 2, num_columns)
        inputs.require("rates", rates, lambda r: (r >= 0) & (r < np.inf), "is not a rate.")
        return rates

    def features(self, data: Array, weights: Array) -> Array:
        # The square root gives every rate the same spread.
        return jnp.sqrt(data)

    def distance(self, new: Array, old: Array, shares: Array) -> Array:
        return jnp.sum(shares * simplex.distance(new, old))

    def extrapolate(self, new: Array, old: Array, factor: Array) -> Array:
        return jnp.maximum(new * (new / old) ** factor, simplex.LEAST_PROBABILITY)


def _stirling_remainder(x: Array) -> Array:
    """``log x! − x log x + x``."""
    switch = 8 if x.dtype == jnp.float32 else 100
    large = jnp.maximum(x, switch)
    table = [math.lgamma(n + 1) - n * math.log(n or 1) + n for n in range(switch)]
    direct = jnp.asarray(table, x.dtype)[jnp.minimum(x, switch - 1).astype(int)]
    series = (1 / 12 - (1 / 360 - 1 / (1260 * large**2)) / large**2) / large
    return jnp.where(x < switch, direct, jnp.log(2 * jnp.pi * large) / 2 + series)


class Bernoulli(_Means):
    """Bits. The parameters are the probabilities of 1, of shape ``(k, columns)``."""

    support: ClassVar[str] = "0 or 1"

    def log_prob(self, params: Array, data: Array) -> Array:
        on, off = (jnp.maximum(simplex.log(p), _IMPOSSIBLE) for p in (params, 1 - params))
        total = matmul(on, data.T) + matmul(off, 1 - data.T)
        return jnp.where(total <= _IMPOSSIBLE, -jnp.inf, total).T

    def has_zeros(self, params: Array) -> Array:
        return jnp.any((params == 0) | (params == 1))

    def factored(self, params: Array, data: Array) -> tuple[Array, Array]:
        on = params.T[None]
        return _over_columns(Factored.of(jnp.where(data[..., None] == 1, on, 1 - on)))

    def maximise(self, params: Array, statistics: Array, counts: Array) -> Array:
        return _uncertain(statistics / counts[:, None])

    def sample(self, key: Array, params: Array, labels: Array) -> Array:
        return jax.random.bernoulli(key, params[labels]).astype(int)

    def is_valid(self, data: Numbers) -> Any:
        return (data == 0) | (data == 1)

    def as_params(self, params: ArrayLike, num_columns: int | None) -> Numbers:
        probs = _as_table("probs", params, 2, num_columns)
        inputs.require("probs", probs, lambda p: (p >= 0) & (p <= 1), "is not a probability.")
        return probs

    def features(self, data: Array, weights: Array) -> Array:
        return data

    def distance(self, new: Array, old: Array, shares: Array) -> Array:
        return jnp.sum(shares * (simplex.distance(new, old) + simplex.distance(1 - new, 1 - old)))

    def extrapolate(self, new: Array, old: Array, factor: Array) -> Array:
        return _uncertain(jax.nn.sigmoid(logit(new) + factor * (logit(new) - logit(old))))

    def scratch(self, num_components: int, num_columns: int) -> int:
        return num_components + num_columns


def _uncertain(probs: Array) -> Array:
    # Nearer to 1 than this, the rounding of a sum would keep EM from settling.
    least = jnp.finfo(probs.dtype).eps ** 0.85
    return jnp.clip(probs, least, 1 - least)


class Categorical(_Tables):
    """Codes from 0 up. The parameters are probabilities, of shape ``(k, columns, categories)``.

    Attributes:
        num_categories: One more than the largest code. Outside ``jit`` it can be left to the data.
    """

    num_categories: int | None = static(default=None)

    support: ClassVar[str] = "whole numbers from 0 to num_categories − 1"

    def log_prob(self, params: Array, data: Array) -> Array:
        table = jnp.moveaxis(simplex.log(params), 0, -1)
        return table[jnp.arange(data.shape[1]), data.astype(int)].sum(1)

    def factored(self, params: Array, data: Array) -> tuple[Array, Array]:
        table = jnp.moveaxis(params, 0, -1)
        return _over_columns(Factored.of(table[jnp.arange(data.shape[1]), data.astype(int)]))

    def parameter_size(self, num_components: int, num_columns: int) -> int:
        return num_components * num_columns * self._size

    def statistics(self, params: Array, data: Array, responsibilities: Array) -> Array:
        columns, k = data.shape[1], responsibilities.shape[1]
        table = jnp.zeros((columns, self._size, k), responsibilities.dtype)
        table = table.at[jnp.arange(columns), data.astype(int)].add(responsibilities[:, None])
        return jnp.moveaxis(table, -1, 0)

    def maximise(self, params: Array | None, statistics: Array, counts: Array) -> Array:
        old = jnp.full_like(statistics, 1 / self._size) if params is None else params
        return simplex.maximise(statistics, old)

    def sample(self, key: Array, params: Array, labels: Array) -> Array:
        return jax.random.categorical(key, simplex.log(params)[labels])

    def init(self, key: Array, data: Array, responsibilities: Array) -> Array:
        # Codes have no geometry, so their clusters are poor and may coincide: blur, and add noise.
        shared = jnp.mean(responsibilities, 1, keepdims=True)
        probs = super().init(key, data, responsibilities + shared)
        noise = jax.random.uniform(key, probs.shape, probs.dtype, minval=0.2)
        return simplex.maximise(probs * noise, probs)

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
        probs = inputs.as_distribution("probs", _as_table("probs", params, 3, num_columns))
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
        return jnp.sum(shares[:, None] * simplex.distance(new, old))

    def extrapolate(self, new: Array, old: Array, factor: Array) -> Array:
        return simplex.extrapolate(new, old, factor)

    @property
    def _size(self) -> int:
        if self.num_categories is None:
            raise ValueError("num_categories is not known. Pass `Categorical(m)`.")
        return self.num_categories
