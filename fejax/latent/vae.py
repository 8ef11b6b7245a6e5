"""The variational autoencoder (Kingma and Welling, 2014): EM whose E-step is a network.

It minimises `amortised.negative_elbo`: ``E_q[−log p(x | z)] + T·KL(q(z | x)‖N(0, I))``.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from fejax._base import inputs, labels, training
from fejax._base.inputs import ArrayLike, Numbers
from fejax._base.records import static
from fejax._base.results import per_member
from fejax._base.sharding import fits_on_any_mesh, on_any_mesh
from fejax._base.solver import report
from fejax._base.standard import Units
from fejax.core.bounds import elbo_of_draws
from fejax.core.gaussian import DiagonalGaussian
from fejax.latent import amortised

__all__ = ["Autoencoder", "AutoencoderState", "fit", "init", "result", "step"]

_LIKELIHOODS = "gaussian", "diagonal_gaussian", "bernoulli"


class Autoencoder(amortised.Fit):
    """The result of `fit`, with the fields of `amortised.Fit`. Figures are in the data's units."""

    latent_dim: int = static()

    @property
    @per_member
    def noise(self) -> Array:
        """The standard deviation of a Gaussian likelihood, for each column."""
        return self.codec.noise * self.input_units.scale

    @per_member
    @on_any_mesh
    def decode(self, codes: ArrayLike) -> Array:
        """The mean of the data, given each row of ``codes``."""
        codes = labels.as_new_rows("codes", codes, (self.latent_dim,), None)
        output = amortised.outputs(self.codec.decoder, jnp.asarray(codes))
        output = output.reshape(-1, *self.input_units.origin.shape)
        is_binary = self.codec.likelihood == "bernoulli"
        return jax.nn.sigmoid(output) if is_binary else self.input_units.restore(output)

    @per_member
    def reconstruct(self, x: ArrayLike) -> Array:
        """The decoded mean code of each row."""
        return self.decode(self.encode(x).mean)

    @per_member
    def sample(self, key: Array, num_samples: int) -> Array:
        """New data from the model, with the likelihood's noise."""
        code_key, noise_key = jax.random.split(inputs.as_key(key))
        num_samples = inputs.as_count("num_samples", num_samples)
        mean = self.decode(
            jax.random.normal(code_key, (num_samples, self.latent_dim), self.rate.dtype)
        )
        if self.codec.likelihood == "bernoulli":
            return jax.random.bernoulli(noise_key, mean).astype(mean.dtype)
        return DiagonalGaussian(mean, self.noise).sample(noise_key)

    @per_member
    @on_any_mesh
    def log_likelihood_bound(self, key: Array, x: ArrayLike, num_samples: int = 256) -> Array:
        """The importance-weighted bound on ``log p(x)`` of each row, in nats.

        Its expectation is the ELBO with one draw, and rises to ``log p(x)`` with more.
        """
        num_samples = inputs.as_count("num_samples", num_samples)

        def of_row(key: Array, x: Array) -> Array:
            q = self.codec.encode(x[None])
            codes = q.sample(key, num_samples)
            log_ratio = q.log_prob(codes) - DiagonalGaussian(jnp.zeros_like(q.mean)).log_prob(codes)
            targets = jnp.broadcast_to(x, (num_samples, *x.shape))
            surprise = self.codec.surprise(self.codec.decoder(codes[:, 0]), targets)
            return elbo_of_draws(-surprise, log_ratio, importance_weighted=True)

        bounds = amortised.over_rows(of_row, key, _standardised(self, "x", x))
        return bounds - jnp.log(self.input_units.scale).sum()


class AutoencoderState(amortised.AmortisedState):
    """A fit between steps. It has ``num_steps``, ``steps_left`` and the loss's ``history``."""

    latent_dim: int = static()


@fits_on_any_mesh
def fit(
    key: Array,
    data: ArrayLike,
    latent_dim: int,
    temperature: ArrayLike = 1.0,
    *,
    likelihood: str = "gaussian",
    encoder: Any = None,
    decoder: Any = None,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int = 128,
    num_steps: int = 3000,
) -> Autoencoder:
    """Minimise the mean of ``E_q[−log p(x | z)] + T·KL(q(z | x)‖N(0, I))`` over both networks.

    A network is a Flax linen or NNX module, or a pair ``(apply, params)``, that takes a batch. With
    a Gaussian likelihood it sees the data centred and scaled. Dropout is on only in training, and
    batch statistics are learnt there and then frozen. The fit has no derivative.

    Args:
        key: A PRNG key.
        data: One example, of any shape, in each row.
        latent_dim: The length of the code ``z``.
        temperature: The weight of the KL term. At 1 the free energy is minus the ELBO.
        likelihood: ``"gaussian"`` learns one noise level, and ``"diagonal_gaussian"`` one for each
            column, which suits columns in different units. ``"bernoulli"`` takes data in [0, 1].
        encoder: Returns the code's means and log standard deviations, as a pair or side by side.
            The default has one hidden layer of 128 units.
        decoder: Returns a mean, or a logit, for each entry of an example. Its default is alike.
        optimizer: Any optax optimiser. The default is Adam, with a rate that falls from 0.005 to 0.
        batch_size: The rows in a step.
        num_steps: The number of steps.
    """
    state = init(**locals())
    x = _standardised(state, "data", data)
    return _as_result(state.train((x,), optimizer, num_steps), x)


@fits_on_any_mesh
def init(
    key: Array,
    data: ArrayLike,
    latent_dim: int,
    temperature: ArrayLike = 1.0,
    *,
    likelihood: str = "gaussian",
    encoder: Any = None,
    decoder: Any = None,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int = 128,
    num_steps: int = 3000,
) -> AutoencoderState:
    """The state of `fit` before its first step. ``num_steps`` plans the whole run."""
    if likelihood not in _LIKELIHOODS:
        raise ValueError(f"likelihood = {likelihood!r} is not known. Pass one of {_LIKELIHOODS}.")
    key, columns = inputs.as_key(key), labels.columns_of(data)
    data = _in_support("data", inputs.as_rows("data", data), likelihood)
    is_diagonal = likelihood == "diagonal_gaussian"
    units = (
        Units.none(data, columns)
        if likelihood == "bernoulli"
        else Units.of(data, columns, per_column=is_diagonal)
    )
    build_key, train_key = jax.random.split(key)
    kind, shape = likelihood.removeprefix("diagonal_"), data.shape[1:]
    noise_shape = shape if is_diagonal else ()
    codec = amortised.build(
        build_key, units, latent_dim, math.prod(shape), kind, noise_shape, encoder, decoder
    )
    plan = {"optimizer": optimizer, "num_steps": num_steps, "batch_size": batch_size}
    return AutoencoderState.of(
        "vae.fit", train_key, codec, units, temperature, **plan, latent_dim=latent_dim
    )


@fits_on_any_mesh
def step(
    state: AutoencoderState,
    data: ArrayLike,
    *,
    num_steps: int = 1,
    optimizer: training.Optimizer = None,
) -> AutoencoderState:
    """Take steps on random batches of ``data``, up to the end of the planned run.

    Data of no more than ``batch_size`` rows is the batch. ``optimizer`` is the one given to `init`.
    """
    return state.train((_standardised(state, "data", data),), optimizer, num_steps)


@fits_on_any_mesh
def result(state: AutoencoderState, data: ArrayLike) -> Autoencoder:
    """What `fit` would return at this state, with its figures and batch statistics on ``data``."""
    return _as_result(state, _standardised(state, "data", data))


def _as_result(state: AutoencoderState, x: Array) -> Autoencoder:
    fields = state.fields((x,), jnp.log(state.input_units.scale).sum())
    model = Autoencoder(**fields, latent_dim=state.latent_dim)
    return report("vae.fit", model, training.advice("vae.fit"))


def _standardised(model: Autoencoder | AutoencoderState, name: str, data: ArrayLike) -> Array:
    units = model.input_units
    data = labels.as_new_rows(name, data, units.origin.shape, units.columns)
    return units.standardise(name, _in_support(name, data, model.codec.likelihood))


def _in_support(name: str, data: Numbers, likelihood: str) -> Numbers:
    if likelihood != "bernoulli":
        return data

    def is_probability(x: Array) -> Array:
        return (x >= 0) & (x <= 1)

    inputs.require(name, data, is_probability, "is outside [0, 1]. Scale it, or use a Gaussian.")
    return data if inputs.on_host(data) else jnp.where(is_probability(data), data, jnp.nan)
