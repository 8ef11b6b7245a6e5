"""Amortised inference: a network maps each example to its own Gaussian over a code.

The autoencoder (Kingma and Welling, 2014) and the information bottleneck (Alemi and others, 2017)
minimise the same free energy, which is minus the ELBO, averaged over examples:

    distortion + T·rate = E_q[−log p(target | code)] + T·KL(q(code | x)‖N(0, I))
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array

from fejax._base import inputs, kernels, networks, training
from fejax._base.callables import trace
from fejax._base.inputs import ArrayLike, PyTree
from fejax._base.networks import MLP, Mode, Network, Variables, as_network
from fejax._base.records import Record, static
from fejax._base.results import per_member
from fejax._base.sharding import on_any_mesh
from fejax._base.solver import Solution, Status, first_status, has_answer
from fejax._base.standard import Units
from fejax.core.bounds import elbo_of_draws
from fejax.core.gaussian import DiagonalGaussian

_HIDDEN_WIDTH = 128
_LEARNING_RATE = 5e-3
# Relative to the data's own spread. A column that is constant would drive the noise to zero.
_LEAST_LOG_NOISE = math.log(1e-3)
# Up to this many rows skip the compiled evaluation, and go through a network directly.
_FEW_ROWS = 256


def negative_elbo(
    codec: "Codec", temperature: ArrayLike, mode: Mode, key: Array, batch: tuple[Array, ...]
) -> tuple[Array, Array, PyTree]:
    """A batch's mean free energy, its ``[distortion, rate]``, and the new batch statistics.

    The encoder's input is ``batch[0]``, and the target is ``batch[-1]``.
    """
    # Folded, not split, so that the keys cost nothing unless a network uses them.
    encoder_key, decoder_key = jax.random.fold_in(key, 0), jax.random.fold_in(key, 1)
    output, encoder_state = codec.encoder.run(mode, encoder_key, batch[0])
    q = _as_gaussian(output)
    rate = q.kl_divergence(DiagonalGaussian(jnp.zeros_like(q.mean))) / len(batch[0])
    output, decoder_state = codec.decoder.run(mode, decoder_key, q.sample(key))
    log_likelihood = -codec.surprise(output, batch[-1])
    elbo = elbo_of_draws(log_likelihood, rate, temperature)
    return -elbo, jnp.stack([-log_likelihood.mean(), rate]), (encoder_state, decoder_state)


class Codec(Record):
    """An encoder and a decoder, which work on standardised data.

    Attributes:
        encoder: Gives the code's means and log standard deviations, side by side.
        decoder: Gives logits, or the means of a Gaussian.
        log_noise: The Gaussian's log standard deviation.
        likelihood: ``"gaussian"``, ``"bernoulli"`` or ``"categorical"``.
    """

    encoder: Network
    decoder: Network
    log_noise: Array
    likelihood: str = static()

    @property
    def params(self) -> PyTree:
        return self.encoder.params, self.decoder.params, self.log_noise

    def with_variables(self, params: PyTree, state: tuple[Variables, Variables]) -> Self:
        encoder = self.encoder.replace(params=params[0]).with_state(state[0])
        decoder = self.decoder.replace(params=params[1]).with_state(state[1])
        return self.replace(encoder=encoder, decoder=decoder, log_noise=params[2])

    def state(self, x: jax.ShapeDtypeStruct) -> tuple[Variables, Variables]:
        """What each network changes when it trains on a batch like ``x``."""
        if not jax.tree.leaves((self.encoder.frozen, self.decoder.frozen)):
            return {}, {}
        codes = jax.eval_shape(lambda x: self.encode(x, jax.random.key(0)).mean, x)
        return self.encoder.state(x), self.decoder.state(codes)

    @property
    def noise(self) -> Array:
        return jnp.exp(jnp.maximum(self.log_noise, _LEAST_LOG_NOISE))

    def encode(self, x: Array, key: Array | None = None) -> DiagonalGaussian:
        """The Gaussian over the codes of a batch."""
        return _as_gaussian(self.encoder(x, key=key))

    def surprise(self, output: Array, y: Array) -> Array:
        """``−log p(y | code)`` for each row, from the decoder's output."""
        output = output.astype(self.log_noise.dtype)
        if self.likelihood == "categorical":
            return optax.softmax_cross_entropy_with_integer_labels(output, y)
        output = output.reshape(y.shape)
        if self.likelihood == "bernoulli":
            terms = jax.nn.softplus(output) - y * output
        else:
            terms = ((y - output) / self.noise) ** 2 / 2 + jnp.log(
                math.sqrt(2 * math.pi) * self.noise
            )
        return terms.reshape(len(y), -1).sum(1)


def _as_gaussian(output: Any) -> DiagonalGaussian:
    mean, log_scale = output if isinstance(output, tuple) else jnp.split(output, 2, -1)
    return DiagonalGaussian(mean, jnp.exp(log_scale))


class _Flattened(MLP):
    def __call__(self, x: Array) -> Array:
        return super().__call__(x.reshape(len(x), -1))


def build(
    key: Array,
    units: Units,
    latent_dim: int,
    output_size: int,
    likelihood: str,
    noise_shape: tuple[int, ...],
    encoder: Any,
    decoder: Any,
) -> Codec:
    """The user's networks or the default ones, checked against the shapes that they must have."""
    latent_dim = inputs.as_count("latent_dim", latent_dim)
    encoder = _Flattened((_HIDDEN_WIDTH, 2 * latent_dim)) if encoder is None else encoder
    decoder = MLP((_HIDDEN_WIDTH, output_size)) if decoder is None else decoder
    row = _one_row(units)
    code = jax.ShapeDtypeStruct((1, latent_dim), row.dtype)
    built = []
    for name, given, example, size, network_key in zip(
        ("encoder", "decoder"),
        (encoder, decoder),
        (row, code),
        (2 * latent_dim, output_size),
        jax.random.split(key),
        strict=True,
    ):
        network = as_network(name, given, network_key, example)
        output = jax.eval_shape(lambda net, x: net(x, key=jax.random.key(0)), network, example)
        if sum(leaf.size for leaf in jax.tree.leaves(output)) != size:
            raise ValueError(
                f"{name} returns shape {jax.tree.map(jnp.shape, output)} for one row. It must "
                f"return {size} numbers for each row: see the function's documentation."
            )
        built.append(network)
    return Codec(built[0], built[1], jnp.zeros(noise_shape, row.dtype), likelihood)


def _one_row(units: Units) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((1, *units.origin.shape), units.origin.dtype)


class Fit(Solution):
    """A trained encoder and decoder. It has converged if the free energy has levelled off.

    Attributes:
        codec: The networks.
        input_units: How the encoder's input is standardised.
        free_energy: ``distortion + T·rate``, in nats for each training example.
        distortion: The mean of ``−log p(target | code)``.
        rate: The mean of ``KL(q(code | x)‖N(0, I))``.
        history: The free energy of each step's batch.
    """

    codec: Codec = dataclasses.field(repr=False)
    input_units: Units = dataclasses.field(repr=False)
    free_energy: Array
    distortion: Array
    rate: Array
    history: Array

    @per_member
    @on_any_mesh
    def encode(self, x: ArrayLike) -> DiagonalGaussian:
        """The Gaussian over the codes of the rows of ``x``; its ``mean`` is an embedding."""
        return _as_gaussian(outputs(self.codec.encoder, self.input_units.standardise("x", x)))


class AmortisedState(training.TrainingRun):
    """What the states of the autoencoder and the bottleneck share. It trains on standardised data.

    Attributes:
        codec: The networks, without the weights, which are in ``state``.
        input_units: How the encoder's input is standardised.
        temperature: The weight of the rate.
    """

    codec: Codec = dataclasses.field(repr=False)
    input_units: Units = dataclasses.field(repr=False)
    temperature: Array

    @classmethod
    def of(
        cls,
        name: str,
        key: Array,
        codec: Codec,
        units: Units,
        temperature: ArrayLike,
        **fields: Any,
    ) -> Self:
        """The first state. ``fields`` are the other arguments of `start`."""
        temperature = jnp.asarray(inputs.as_one_temperature(temperature), codec.log_noise.dtype)
        return cls.start(
            *(name, key, codec.params, codec.state(_one_row(units))),
            learning_rate=_LEARNING_RATE,
            codec=codec.with_variables((None, None, None), ({}, {})),
            input_units=units,
            temperature=temperature,
            **fields,
        )

    def train(self, data: tuple, optimizer: training.Optimizer, num_steps: int) -> Self:
        """The state after more steps down `negative_elbo`."""

        def loss(params: PyTree, state: PyTree, key: Array, batch: PyTree) -> tuple[Array, Any]:
            codec = self.codec.with_variables(params, state)
            factor = inputs.nan_unless(self.temperature >= 0, self.temperature.dtype)
            value, _, state = negative_elbo(
                codec, self.temperature * factor, Mode.TRAIN, key, batch
            )
            return value, (state, None)

        return self.advance(loss, data, optimizer, num_steps)

    def fields(self, data: tuple, log_jacobian: Array | float) -> dict[str, Any]:
        """The fields of a `Fit`. ``log_jacobian`` takes the distortion to the target's units."""
        params, state = self.state.params, self.state.carry
        codec = self.codec.with_variables(params, state)

        def measure(key: Array, batch: PyTree) -> PyTree:
            return negative_elbo(codec, 1.0, Mode.MEASURE, key, batch)[2]

        state = networks.measured(measure, state, self.key, data, self.batch_size)
        figures = evaluate(self.key, codec.with_variables(params, state), data)
        fields = _conclude(self.outcome(), figures, self.temperature, log_jacobian)
        codec = codec.with_variables(fields["codec"], state)
        return fields | {"codec": codec, "input_units": self.input_units}


@kernels.jit
def _conclude(
    run: training.Training, figures: Array, temperature: Array, log_jacobian: Array
) -> dict[str, Any]:
    """The fields of a `Fit`, with only the parameters of its codec."""
    distortion, rate = figures.mean(0)
    # A bad row on the device would otherwise only cost the steps that drew it.
    status = first_status((jnp.isnan(distortion + rate), Status.INVALID), default=run.status)
    factor = inputs.nan_unless(has_answer(status), temperature.dtype)
    distortion, rate = (distortion + log_jacobian) * factor, rate * factor
    return {
        "codec": jax.tree.map(lambda leaf: leaf * factor.astype(leaf.dtype), run.state.params),
        "free_energy": distortion + temperature * rate,
        "distortion": distortion,
        "rate": rate,
        "history": run.losses + log_jacobian,
        "status": status,
        "num_steps": run.num_steps,
    }


def evaluate(key: Array, codec: Codec, data: tuple[Array, ...]) -> Array:
    """Each row's distortion, in standard units, and its rate."""

    def of_row(key: Array, *row: Array) -> Array:
        return negative_elbo(codec, 1.0, Mode.EVALUATE, key, tuple(a[None] for a in row))[1]

    return over_rows(of_row, key, *data)


def outputs(network: Network, x: Array) -> PyTree:
    """``network(x)``, for any number of rows."""
    if len(x) <= _FEW_ROWS:
        return network(x)
    rows = over_rows(lambda key, row: network(row[None]), jax.random.key(0), x)
    return jax.tree.map(lambda a: a.reshape(len(x), *a.shape[2:]), rows)


def over_rows(fn: Callable[..., PyTree], key: Array, *data: Array) -> PyTree:
    """``fn(key, *row)`` for each row, with a key of its own, in blocks that bound the memory."""
    shapes = (jax.ShapeDtypeStruct(a.shape[1:], a.dtype) for a in data)
    key = training.plain_key(key)
    traced = trace("network", fn, key, *shapes)
    return networks.over_rows("evaluate", traced, key, data, traced.program.width)
