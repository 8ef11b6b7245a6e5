"""Counts: ``p(x) = λˣ·exp(−λ)/x!`` in each column."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import inputs
from fejax._base.inputs import ArrayLike, Numbers
from fejax._base.numerics import namespace
from fejax.core.penalties import KL
from fejax.latent._engine import charts, probabilities
from fejax.latent._engine.charts import Chart, Held
from fejax.latent._engine.probabilities import LEAST_PROBABILITY, Factored
from fejax.latent.families.family import TableFamily, as_table, only


class Poisson(TableFamily):
    """Counts. The parameters are rates, of shape ``(k, columns)``."""

    support: ClassVar[str] = "whole numbers from 0 up"

    def log_prob(self, params: Array, data: Array, observed: Array | None = None) -> Array:
        # As a deviance: `x log λ − λ − log x!` cancels to nothing for counts in the millions.
        deviance = KL().divergence(data.T, params[..., None])
        deviance = only(None if observed is None else observed.T, deviance).sum(1)
        return -(deviance + _stirling_remainder(data.T).sum(0)).T

    def _factors(self, params: Array, data: Array) -> Factored:
        counts, rates = data[..., None], params.T[None]
        is_zero = (rates == 0) & (counts > 0)
        # `λˣ` is the factor, and the loss at λ = 1 holds the rest but for `exp(−λ)`.
        loss = KL().divergence(counts, jnp.where(is_zero, 1, rates)) + _stirling_remainder(counts)
        base = jnp.where(is_zero, rates, 1)
        # At 0, the second derivative of a general first power would be NaN.
        powers = jnp.where(counts > 1, base ** jnp.maximum(counts, 2).astype(int), base)
        return Factored(loss + jnp.where(is_zero, rates - 1, 0), powers)

    def maximise(self, params: Array, statistics: Array, counts: Array) -> Array:
        return namespace(counts).maximum(statistics / counts[:, None], LEAST_PROBABILITY)

    def sample(self, key: Array, params: Array, labels: Array) -> Array:
        return jax.random.poisson(key, params[labels])

    def is_valid(self, data: Numbers) -> Any:
        return (data >= 0) & (data == data.round())

    def as_params(self, params: ArrayLike, num_columns: int | None) -> Numbers:
        rates = as_table("rates", params, 2, num_columns)
        inputs.require("rates", rates, lambda r: (r >= 0) & (r < np.inf), "is not a rate.")
        return rates

    def features(self, data: Array, weights: Array) -> Array:
        # The square root gives every rate the same spread.
        return namespace(data).sqrt(data)

    def distance(self, new: Array, old: Array, shares: Array) -> Array:
        return jnp.sum(shares * probabilities.distance(new, old))

    def extrapolate(self, new: Array, old: Array, factor: Array) -> Array:
        return jnp.maximum(new * (new / old) ** factor, LEAST_PROBABILITY)

    def _chart(self, params: Array, held: Held) -> Chart:
        kinds = charts.kinds(charts.flags(held), params, charts.LOGARITHM)
        return Chart(kinds, lambda logs: params * jnp.exp(logs))


def _stirling_remainder(x: Array) -> Array:
    """``log x! − x log x + x``."""
    switch = 8 if x.dtype == jnp.float32 else 100
    large = jnp.maximum(x, switch)
    table = [math.lgamma(n + 1) - n * math.log(n or 1) + n for n in range(switch)]
    direct = jnp.asarray(table, x.dtype)[jnp.minimum(x, switch - 1).astype(int)]
    series = (1 / 12 - (1 / 360 - 1 / (1260 * large**2)) / large**2) / large
    return jnp.where(x < switch, direct, jnp.log(2 * jnp.pi * large) / 2 + series)
