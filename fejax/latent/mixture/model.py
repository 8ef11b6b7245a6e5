"""A mixture, and what can be asked of it."""

import dataclasses
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import inputs, kernels
from fejax._base.blocks import blocked_map
from fejax._base.inputs import ArrayLike
from fejax._base.platform import materialised
from fejax._base.results import per_member
from fejax._base.sharding import on_any_mesh
from fejax.core.free_energy import gibbs, min_free_energy
from fejax.latent import simplex, zeros
from fejax.latent.gaussian import Gaussian
from fejax.latent.model import Model, centred, in_support


class Mixture(Model):
    """``p(x) = Σ_z weights[z]·p(x | z)``.

    Attributes:
        weights: Probabilities, shape ``(k,)``.
        components: The family's parameters.
        family: A `Family`.

    Example:
        >>> model = Mixture([0.5, 0.5], Gaussian().components([-1.0, 1.0]))
        >>> print(model.responsibilities([0.0, 1.0]))
        [[0.5    0.5   ]
         [0.1192 0.8808]]
    """

    weights: Any
    components: Any
    family: Any = dataclasses.field(default=Gaussian())

    @property
    def sweep_shape(self) -> tuple[int, ...]:
        return np.shape(self.weights)[:-1]

    def probabilities(self) -> dict[str, Array]:
        return {"weights": self.weights}

    @property
    @per_member
    def num_parameters(self) -> Array:
        model = self.checked()
        return jnp.sum(model.weights > 0) - 1 + model.family.num_parameters(model.components)

    def checked(self, num_columns: int | None = None) -> Self:
        if np.ndim(self.weights) != 1:
            raise ValueError(
                f"weights has shape {np.shape(self.weights)}. Pass one for each component."
            )
        return super().checked(num_columns)

    def joint_loss(self, columns: Array) -> tuple[Array, Array | None]:
        """The E-step's loss ``−log p(x, z)``, shape ``(k, rows)``, and its prior."""
        if self.family.is_distortion:
            return self.loss(columns), self.weights
        return self.loss(columns) - simplex.log(self.weights)[:, None], None

    @per_member
    def log_prob(self, data: ArrayLike) -> Array:
        """The log density of each row."""
        return self._ask("log_prob", data, 1.0)

    @per_member
    def responsibilities(self, data: ArrayLike, temperature: ArrayLike = 1.0) -> Array:
        """The E-step, shape ``(rows, k)``; at ``T = 1``, the posterior of each row's label."""
        return self._ask("responsibilities", data, temperature)

    @per_member
    def labels(self, data: ArrayLike) -> Array:
        """The E-step at ``T = 0``: each row's best component, or −1 if there is none."""
        return self._ask("labels", data, 0.0)

    @per_member
    def sample(self, key: Array, num_samples: int) -> tuple[Array, Array]:
        """Rows of shape ``(num_samples, columns)``, and the label of each."""
        num_samples = inputs.as_count("num_samples", num_samples)
        return _sample(self.checked(), inputs.as_key(key), num_samples)

    def _ask(self, question: str, data: ArrayLike, temperature: ArrayLike) -> Array:
        data = inputs.as_columns("data", self.matched(data))
        model = self.checked(data.shape[1])
        data, origin = centred(model.family, data)
        temperature = inputs.as_scalar("temperature", temperature)
        may_vary = model.may_vary() and not model.family.is_distortion
        return _answer(model, data, origin, temperature, question, may_vary)


@partial(kernels.jit, static_argnames=("question", "may_vary"))
@on_any_mesh
def _answer(
    model: Mixture, data: Array, origin: Any, temperature: Array, question: str, may_vary: bool
) -> Array:
    dtype = inputs.float_dtype(data, model.weights)
    # XLA would spend seconds folding constant data, and in JAX 0.7 folds its check wrongly.
    data = materialised(data)
    model = model.with_dtype(dtype).shifted(None if origin is None else -origin)

    def block(columns: Array) -> Array:
        loss, prior = model.joint_loss(columns)
        check = inputs.nan_unless(in_support(model.family, columns) & model.is_valid(), dtype)
        loss *= check[None]
        if question == "log_prob":
            value = -min_free_energy(loss, 1.0, prior, axis=0) - model.family.constant(len(columns))
        else:
            value = gibbs(loss, temperature, prior, axis=0)
        if question == "labels":
            return jnp.where(value.max(0) > 0, value.argmax(0), -1)
        if not may_vary:
            return value
        change = partial(_through_zeros, question)
        return zeros.restored(value, change, model.has_zeros(), model, columns, temperature)

    return blocked_map(block, data.T.astype(dtype), model.block_rows(data.shape[1])).T


def _through_zeros(question: str, model: Mixture, columns: Array, temperature: Array) -> Array:
    """What zeros add to an answer: each row is a chain of one step."""
    joint = model.factored(columns).times(zeros.Factored.of(model.weights[:, None]))
    edges = zeros.Factored(*(a[None] for a in joint)).tempered(temperature.astype(columns.dtype))
    log_prob, responsibilities = zeros.Paths.start(columns[:1]).extended(edges).changes()
    return log_prob if question == "log_prob" else responsibilities


@partial(kernels.jit, static_argnames="num_samples")
def _sample(model: Mixture, key: Array, num_samples: int) -> tuple[Array, Array]:
    label_key, data_key = jax.random.split(key)
    labels = jax.random.choice(label_key, model.num_components, (num_samples,), p=model.weights)
    return model.family.sample(data_key, model.components, labels), labels
