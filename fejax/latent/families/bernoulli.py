"""Bits: ``p(x) = θˣ·(1 − θ)¹⁻ˣ`` in each column."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import logit

from fejax._base import inputs
from fejax._base.inputs import ArrayLike, Numbers
from fejax._base.numerics import log_or_minus_inf, matmul
from fejax.latent._engine import charts, probabilities
from fejax.latent._engine.charts import Chart, Held
from fejax.latent._engine.probabilities import Factored
from fejax.latent.families.family import TableFamily, as_table, only

# Stands for log 0 in a product, where 0 × inf would be NaN.
_IMPOSSIBLE = -1e30


class Bernoulli(TableFamily):
    """Bits. The parameters are the probabilities of 1, of shape ``(k, columns)``."""

    support: ClassVar[str] = "0 or 1"

    def log_prob(self, params: Array, data: Array, observed: Array | None = None) -> Array:
        on, off = (jnp.maximum(log_or_minus_inf(p), _IMPOSSIBLE) for p in (params, 1 - params))
        total = matmul(on, data.T) + matmul(off, only(observed, 1 - data).T)
        return jnp.where(total <= _IMPOSSIBLE, -jnp.inf, total).T

    def _vanishing(self, params: Array) -> Array:
        return params * (1 - params)

    def _factors(self, params: Array, data: Array) -> Factored:
        on = params.T[None]
        return Factored.of(jnp.where(data[..., None] == 1, on, 1 - on))

    def maximise(self, params: Array, statistics: Array, counts: Array) -> Array:
        return _uncertain(statistics / counts[:, None])

    def sample(self, key: Array, params: Array, labels: Array) -> Array:
        return jax.random.bernoulli(key, params[labels]).astype(int)

    def is_valid(self, data: Numbers) -> Any:
        return (data == 0) | (data == 1)

    def as_params(self, params: ArrayLike, num_columns: int | None) -> Numbers:
        probs = as_table("probs", params, 2, num_columns)
        inputs.require("probs", probs, lambda p: (p >= 0) & (p <= 1), "is not a probability.")
        return probs

    def features(self, data: Array, weights: Array) -> Array:
        return data

    def distance(self, new: Array, old: Array, shares: Array) -> Array:
        return jnp.sum(
            shares * (probabilities.distance(new, old) + probabilities.distance(1 - new, 1 - old))
        )

    def extrapolate(self, new: Array, old: Array, factor: Array) -> Array:
        return _uncertain(jax.nn.sigmoid(logit(new) + factor * (logit(new) - logit(old))))

    def _chart(self, params: Array, held: Held) -> Chart:
        both = charts.simplex(jnp.stack([params, 1 - params], -1), charts.flags(held))
        return Chart(both.kinds, lambda logs: both.at(logs)[..., 0])

    def scratch(self, num_components: int, num_columns: int) -> int:
        return num_components + num_columns


def _uncertain(probs: Array) -> Array:
    # Nearer to 1 than this, the rounding of a sum would keep EM from settling.
    least = jnp.finfo(probs.dtype).eps ** 0.85
    return probs.clip(least, 1 - least)
