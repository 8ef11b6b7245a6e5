"""The kernels that answer a mixture's methods, a block of rows at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import inputs, kernels, padding
from fejax._base.blocks import blocked_map
from fejax._base.platform import materialised
from fejax._base.sharding import on_any_mesh
from fejax.core.free_energy import gibbs, min_free_energy
from fejax.latent._engine import probabilities
from fejax.latent._engine.latent_model import in_support
from fejax.latent._engine.probabilities import Factored, Paths

if TYPE_CHECKING:
    from fejax.latent.mixture import Mixture


def trimmed(tree: Any, *shape: int) -> Any:
    """Each array with its leading axes cut to ``shape``, on the host."""
    cut = tuple(map(slice, shape))
    return jax.device_put(jax.tree.map(lambda a: np.asarray(a)[cut[: a.ndim]], tree))


@partial(kernels.jit, static_argnames=("fn", "may_vary"))
@on_any_mesh
def in_blocks(
    fn: Callable[..., Array], may_vary: bool, model: Mixture, data: Array, origin: Any, t: Array
) -> Array:
    """``fn`` of each block of rows, at the temperature ``t``."""
    dtype = inputs.float_dtype(data, model.weights)
    # XLA would spend seconds folding constant data, and in JAX 0.7 folds its check wrongly.
    data, model = materialised(data), model.with_dtype(dtype).shifted(origin, -1)

    def block(columns: Array) -> Array:
        def restore(value: Array, part: int) -> Array:
            change, args = partial(_through_zeros, part), (model, columns, t)
            return (
                probabilities.restored(value, change, model.vanishing(), *args)
                if may_vary
                else value
            )

        loss, prior = model.joint_loss(columns)
        loss *= inputs.nan_unless(in_support(model.family, columns) & model.is_valid(), dtype)[None]
        return fn(loss, t, prior, model.family._constants(columns.T), restore)

    return blocked_map(block, data.T.astype(dtype), model.block_rows(data.shape[1])).T


def log_prob(loss: Array, _: Array, prior: Any, constant: Any, restore: Callable) -> Array:
    return restore(-min_free_energy(loss, 1.0, prior, axis=0) - constant, 0)


def responsibilities(loss: Array, t: Array, prior: Any, _: Any, restore: Callable) -> Array:
    return restore(gibbs(loss, t, prior, axis=0), 1)


def best_labels(loss: Array, t: Array, prior: Any, *_: Any) -> Array:
    q = gibbs(loss, t, prior, axis=0)
    return jnp.where(q.max(0) > 0, q.argmax(0), -1)


def _through_zeros(part: int, model: Mixture, columns: Array, temperature: Array) -> Array:
    """What zeros add to the log density (part 0) or to ``q`` (1): a row is a chain of one step."""
    joint = model.factored(columns).times(Factored.of(model.weights[:, None]))
    edges = Factored(*(a[None] for a in joint)).tempered(temperature.astype(columns.dtype))
    return Paths.start(columns[:1]).extended(edges).changes()[part]


@partial(kernels.jit, static_argnames="num_samples")
def sample(model: Mixture, key: Array, num_samples: int, covariates: Array) -> tuple[Array, Array]:
    """Rows and their labels."""
    label_key, data_key = jax.random.split(key)
    labels = jax.random.choice(label_key, model.num_components, (num_samples,), p=model.weights)
    return model.family._sample_given(data_key, model.components, labels, covariates), labels


def imputed(model: Any, data: Any, origin: Any, shares: Any) -> Any:
    """Each cell's mean given its row, less the origin, for the components' shares ``(..., k)``."""
    count = math.prod(data.shape[:-1])
    if not (size := padding.rows_for(count, data.shape[-1], model, data, shares)):
        return _imputed(model, data, origin, shares)
    cells, shares = (
        padding.extended(np.asarray(a).reshape(count, -1), size) for a in (data, shares)
    )
    means = np.asarray(_imputed(model, cells, origin, shares))[:count]
    return jax.device_put(means.reshape(*data.shape[:-1], -1))


@kernels.jit
@on_any_mesh
def _imputed(model: Any, data: Array, origin: Any, shares: Array) -> Array:
    model, d = model.with_dtype(shares.dtype).shifted(origin, -1), data.shape[-1]
    both = jnp.concatenate([data.astype(shares.dtype), shares.reshape(*data.shape[:-1], -1)], -1)

    def block(columns: Array) -> Array:
        return model.family.impute(model.components, columns[:d].T, columns[d:].T).T

    means = blocked_map(block, both.reshape(-1, both.shape[-1]).T, model.block_rows(d))
    return means.T.reshape(*data.shape[:-1], -1)
