"""A mixture's E-step, in one pass over blocks of rows."""

from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import inputs, kernels, standard
from fejax._base.blocks import blocked_map, blocked_sum
from fejax._base.inputs import ArrayLike, Numbers
from fejax._base.numerics import weigh
from fejax._base.platform import materialised
from fejax._base.sharding import spread_rows
from fejax._base.solver import is_traced
from fejax.core.free_energy import min_free_energy
from fejax.core.problem import normalised
from fejax.latent import starts
from fejax.latent.family import Family
from fejax.latent.fitting import ModelProblem
from fejax.latent.loop import e_step
from fejax.latent.mixture.model import Mixture
from fejax.latent.model import Statistics, as_row_weights, centred, in_support, without_unused

# Rows × components, an array that each start holds.
_LARGEST_SAMPLE = 2**23


class MixtureProblem(ModelProblem):
    """Independent rows: ``columns`` is ``(d, rows)``.

    Attributes:
        given: The columns with the rows of no weight still in place, if weights are traced.
    """

    given: Array | None = None

    def differentiable(self, params: Mixture) -> Self:
        if self.given is None:
            return self
        model = lax.stop_gradient(self.whole(params))

        def is_usable(columns: Array) -> Array:
            is_near = jnp.abs(model.loss(columns).min(0)) < jnp.finfo(columns.dtype).max ** 0.5
            return in_support(self.family, columns) & is_near

        rows = model.block_rows(len(self.columns))
        is_kept = blocked_map(is_usable, lax.stop_gradient(self.given), rows)
        return self.replace(columns=jnp.where(is_kept[None], self.given, self.columns), given=None)

    def expect(self, model: Mixture) -> tuple[Array, Statistics]:
        return self.by_shortcut(model, self._expect)

    def _expect(self, model: Mixture) -> tuple[Array, Statistics]:
        def block(columns: Array, weights: Array) -> tuple[Array, Array, Any]:
            loss, prior = model.joint_loss(columns)
            q, free_energy = e_step(loss, self.temperature, prior)
            shares = q * weights
            statistics = model.family.statistics(model.components, columns.T, shares.T)
            return weigh(weights, free_energy).sum(), shares.sum(1), statistics

        free_energy, counts, statistics = self._sum(block, model)
        return free_energy, Statistics(counts, statistics, {"weights": counts})

    def free_energy(self, params: Mixture, temperature: Any) -> Array:
        model = self.whole(params)

        def block(columns: Array, weights: Array) -> Array:
            loss, prior = model.joint_loss(columns)
            return weigh(weights, min_free_energy(loss, temperature, prior, axis=0)).sum()

        return self._sum(block, model)

    def _sum(self, block: Any, model: Mixture) -> Any:
        rows = model.block_rows(len(self.columns))
        return blocked_sum(block, self.columns, self.weights, rows=rows, axis=-1)

    def sample_size(self, k: int) -> int:
        size = max(2048, min(k * max(128, 4 * len(self.columns)), _LARGEST_SAMPLE // k))
        return size if len(self.weights) > 2 * size else len(self.weights)

    def sample(self, key: Array, k: int) -> Self:
        size = self.sample_size(k)
        if size == len(self.weights):
            return self
        # Half of the draws favour distant rows, so that a small, remote cluster is not missed.
        boost = 1 + standard.remoteness(self.columns.T, self.weights)
        rows = starts.stratified(key, self.weights * boost, size)
        return self.replace(
            columns=self.columns[:, rows], weights=normalised(1 / boost[rows], 0)[0], given=None
        )

    def starts(self, key: Array, k: int, num_starts: int, indices: Array) -> Mixture:
        stacked = starts.components(
            key, self.family, self.columns.T, self.weights, k, num_starts, indices
        )
        weights = jnp.full(k, 1 / k, self.weights.dtype)
        return jax.vmap(lambda components: Mixture(weights, components, self.family))(stacked)


def pose(
    family: Family,
    data: Numbers,
    weights: ArrayLike,
    temperature: ArrayLike,
    num_components: int | None,
) -> tuple[MixtureProblem, Numbers | None]:
    """The problem, and the origin taken from the data. A later batch has no ``num_components``."""
    weights, unit = as_row_weights(weights, len(data))
    num_rows = np.count_nonzero(weights) if inputs.on_host(weights) else len(data)
    if num_components is not None and num_components > num_rows:
        raise ValueError(
            f"num_components = {num_components} is more than the {num_rows} rows that count in "
            f"data of shape {data.shape}. Fit fewer, or put one example in each row."
        )
    data, origin = centred(family, data, weights)
    temperature = inputs.as_scalar("temperature", temperature)
    settings = num_components is not None, is_traced(weights)
    return _pose(family, data, weights, unit, temperature, *settings), origin


@partial(kernels.jit, static_argnames=("is_first", "may_vary"))
def _pose(
    family: Family,
    data: Array,
    given: Any,
    unit: float,
    temperature: Array,
    is_first: bool,
    may_vary: bool,
) -> MixtureProblem:
    dtype = inputs.float_dtype(data)
    columns, temperature = data.T.astype(dtype), jnp.asarray(temperature, dtype)
    weights = jnp.ones(len(data), dtype) if given is None else given.astype(dtype)
    total = jnp.asarray(len(data) if given is None else weights.sum() * unit, dtype)
    # XLA would spend seconds folding sums of constants.
    columns, weights = materialised((columns, spread_rows(weights, data)))
    weights, has_weights = normalised(weights, 0)
    is_valid = jnp.all(in_support(family, columns) | (weights == 0)) & has_weights[0]
    kept = columns if may_vary else None
    columns = columns if given is None else without_unused(columns, weights)
    family = family.prepare(columns.T, weights) if is_first else family
    family = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), family)
    return MixtureProblem(
        temperature, total, is_valid & (temperature >= 0), family, columns, weights, kept
    )
