"""Categories: ``p(x) = θ[x]`` in each column."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import host, inputs, streams
from fejax._base.inputs import ArrayLike, Numbers
from fejax._base.numerics import einsum, is_traced, log_or_minus_inf, namespace
from fejax._base.records import static
from fejax.latent._engine import charts, probabilities
from fejax.latent._engine.charts import Chart, Held
from fejax.latent._engine.probabilities import Factored
from fejax.latent.families.family import TableFamily, as_table, only, shared_evenly

# Starts tell apart at most this many categories of a column.
_MOST_INDICATORS = 256
# With more, NumPy would be slower to cluster their indicators than XLA is to compile that.
_MOST_ON_HOST = 16


class Categorical(TableFamily):
    """Names or codes. The parameters are probabilities, of shape ``(k, columns, categories)``.

    With no arguments, each column's categories are those in the data, sorted or in the order that
    pandas gives them. ``Categorical(["low", "high"])`` names them for every column.

    Attributes:
        num_categories: For the codes 0 to ``num_categories − 1``. Traced data needs one of the two.
        categories: For each column, what each place on the parameters' last axis stands for.
    """

    num_categories: Any = static(default=None)
    categories: Any = static(default=None)
    num_free: int | None = static(default=None, repr=False, kw_only=True)

    support: ClassVar[str] = "whole numbers from 0 to num_categories − 1"

    def __post_init__(self) -> None:
        size, named = self.num_categories, self.categories
        if size is not None and not isinstance(size, (int, np.integer)):
            size, named = None, size
        if named is None:
            return
        if isinstance(named, str) or not np.iterable(named) or not list(named):
            raise ValueError(f"Categorical({named!r}) is not allowed. Pass a count, or a list.")
        is_nested = all(np.iterable(item) and not isinstance(item, str) for item in named)
        named = tuple(tuple(map(_plain, own)) for own in (named if is_nested else [named]))
        if any(len(set(own)) < len(own) for own in named):
            raise ValueError("categories holds one of them twice. Name each once.")
        vars(self).update(categories=named, num_categories=max(map(len, named)))

    def log_prob(self, params: Array, data: Array, observed: Array | None = None) -> Array:
        table = jnp.moveaxis(log_or_minus_inf(params), 0, -1)
        cells = table[jnp.arange(data.shape[1]), data.astype(int)]
        return only(None if observed is None else observed[..., None], cells).sum(1)

    def _factors(self, params: Array, data: Array) -> Factored:
        table = jnp.moveaxis(params, 0, -1)
        return Factored.of(table[jnp.arange(data.shape[1]), data.astype(int)])

    def _parameter_size(self, num_components: int, num_columns: int) -> int:
        return num_components * num_columns * self._size

    def statistics(
        self, params: Array, data: Array, responsibilities: Array, observed: Array | None = None
    ) -> Array:
        columns, k = data.shape[1], responsibilities.shape[1]
        xp = namespace(data, responsibilities)
        table = xp.zeros((columns, self._size, k), responsibilities.dtype)
        shares = only(None if observed is None else observed[..., None], responsibilities[:, None])
        # A code that is out of range makes the fit invalid, but NumPy would raise first.
        places = xp.arange(columns), data.astype(int).clip(0, self._size - 1)
        return xp.moveaxis(host.added(table, places, shares), -1, 0)

    def maximise(self, params: Array | None, statistics: Array, counts: Array) -> Array:
        even = namespace(statistics).full_like(statistics, 1 / self._size)
        return probabilities.maximise(statistics, even if params is None else params)

    def sample(self, key: Array, params: Array, labels: Array) -> Array:
        return jax.random.categorical(key, log_or_minus_inf(params)[labels])

    def init(self, key: Array, data: Array, responsibilities: Array) -> Array:
        # Codes have no geometry, so their clusters are poor and may coincide: blur, and add noise.
        probs = super().init(key, data, responsibilities + shared_evenly(responsibilities))
        seed = streams.words(namespace(data).asarray(jax.random.key_data(key)), (2,))
        noise = 0.2 + 0.8 * streams.uniform(seed, probs.shape, probs.dtype)
        return probabilities.maximise(probs * noise, probs)

    def num_parameters(self, params: Array) -> int:
        k, d, size = params.shape
        declared = sum(len(own or range(size)) - 1 for own in self._categories(d))
        return k * (declared if self.num_free is None else self.num_free)

    def impute(self, params: Array, data: Array, responsibilities: Array, observed: Array) -> Array:
        return einsum("rk,kdc->rdc", responsibilities, params).argmax(-1).astype(data.dtype)

    def is_valid(self, data: Numbers) -> Any:
        is_code = (data >= 0) & (data == data.round())
        return is_code if self.num_categories is None else is_code & (data < self.num_categories)

    def _with_categories(self, cells: Any, is_used: Any, declared: list) -> Self:
        if self.num_categories is not None:
            return self
        if is_traced(cells):
            raise ValueError(
                "num_categories cannot be read from traced data. Pass `Categorical(m)`."
            )
        pairs = zip(*(np.moveaxis(np.asarray(a), -1, 0) for a in (cells, is_used)), strict=True)
        seen = [distinct(column[used]) for column, used in pairs]
        pooled, num_free = set().union(*seen), sum(len(own) - 1 for own in seen)
        # Columns that are coded from 0 share their codes, so that a code is its own place.
        codes = range(len(pooled)) if pooled == set(range(len(pooled))) else None
        named = [given or codes or own or (0,) for given, own in zip(declared, seen, strict=True)]
        return self.replace(categories=named, num_free=num_free)

    def _categories(self, num_columns: int) -> list:
        named = self.categories or (None,)
        if len(named) not in (1, num_columns):
            raise ValueError(f"categories is for {len(named)} columns, but data has {num_columns}.")
        return list(named) * (num_columns // len(named))

    def _chart(self, params: Array, held: Held) -> Chart:
        return charts.simplex(params, charts.flags(held))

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
        is_own = (data.astype(int) % size)[..., None] == np.arange(size)
        return is_own.astype(data.dtype).reshape(len(data), -1)

    def distance(self, new: Array, old: Array, shares: Array) -> Array:
        return jnp.sum(shares[:, None] * probabilities.distance(new, old))

    def extrapolate(self, new: Array, old: Array, factor: Array) -> Array:
        return probabilities.extrapolate(new, old, factor)

    @property
    def _suits_numpy(self) -> bool:
        return self._is_built_in and (self.num_categories or 0) <= _MOST_ON_HOST

    @property
    def _starts_at_random(self) -> bool:
        return True

    @property
    def _size(self) -> int:
        if self.num_categories is None:
            raise ValueError("num_categories is not known. Pass `Categorical(m)`.")
        return self.num_categories


def distinct(cells: np.ndarray) -> tuple:
    """The values other than NaN, sorted, with numbers before names."""
    found = set(cells.tolist()) if cells.dtype == object else np.unique(cells).tolist()
    known = (_plain(item) for item in found if item == item and item not in (np.inf, -np.inf))
    return tuple(
        sorted(known, key=lambda x: (0, x) if isinstance(x, (int, float)) else (1, str(x)))
    )


def _plain(item: Any) -> Any:
    item = item.item() if isinstance(item, (np.generic, Array)) else item
    return int(item) if isinstance(item, float) and item.is_integer() else item
