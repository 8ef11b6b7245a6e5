"""The variational information bottleneck (Alemi and others, 2017): a short code to predict ``y``.

It minimises `amortised.negative_elbo`: ``E_q[−log p(y | z)] + T·KL(q(z | x)‖N(0, I))``.
"""

import dataclasses
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from fejax._base import inputs, kernels, labels, training
from fejax._base.inputs import ArrayLike
from fejax._base.records import static
from fejax._base.results import per_member
from fejax._base.sharding import fits_on_any_mesh, on_any_mesh
from fejax._base.solver import report
from fejax._base.standard import Units
from fejax.core.divergences import entropy
from fejax.latent import amortised

__all__ = ["Bottleneck", "BottleneckState", "fit", "init", "result", "step"]

# Labels above this are more likely a measurement than a class.
_MOST_CLASSES = 100_000


class Bottleneck(amortised.Fit):
    """The result of `fit`, with the fields of `amortised.Fit`.

    On data that it was not trained on, ``rate`` is an upper bound on ``I(X; Z)``, and ``relevance``
    a lower bound on ``I(Z; Y)``: see `evaluate`.

    Attributes:
        baseline: The distortion of ignoring ``x``: the entropy of the classes, or that of
            independent Gaussians with the targets' variances.
        target_units: How continuous targets are standardised.
        classes: The name of each class, if the labels were names.
    """

    baseline: Array
    target_units: Units | None = dataclasses.field(repr=False)
    classes: labels.Labels = static(repr=False)

    @property
    def relevance(self) -> Array:
        """``baseline − distortion`` on the training data, in nats."""
        return self.baseline - self.distortion

    @per_member
    @on_any_mesh
    def predict(self, key: Array, x: ArrayLike, num_samples: int = 32) -> Array:
        """Each row's class probabilities, or mean target, averaged over draws of its code."""
        num_samples = inputs.as_count("num_samples", num_samples)

        def of_row(key: Array, x: Array) -> Array:
            output = self.codec.decoder(self.codec.encode(x[None]).sample(key, num_samples)[:, 0])
            if self.target_units is None:
                return jax.nn.softmax(output).mean(0)
            return self.target_units.restore(output.mean(0).reshape(self.target_units.origin.shape))

        return amortised.over_rows(of_row, key, self.input_units.standardise("x", x))

    @per_member
    @fits_on_any_mesh
    def evaluate(self, key: Array, x: ArrayLike, y: ArrayLike) -> tuple[Array, Array]:
        """The rate and the relevance on other data: a point of the information plane, in nats."""
        row = self.input_units.origin[None]
        output = jax.eval_shape(lambda: self.codec.decoder(self.codec.encode(row).mean))
        data = _standardised(self, x, y, output.shape[-1])
        distortion, rate = amortised.evaluate(key, self.codec, data).mean(0)
        return rate, self.baseline - distortion - _log_jacobian(self.target_units)


class BottleneckState(amortised.AmortisedState):
    """A fit between steps. It has ``num_steps``, ``steps_left`` and the loss's ``history``."""

    target_units: Units | None = dataclasses.field(repr=False)
    classes: labels.Labels = static(repr=False)
    num_outputs: int = static(repr=False)


@fits_on_any_mesh
def fit(
    key: Array,
    x: ArrayLike,
    y: ArrayLike,
    latent_dim: int,
    temperature: ArrayLike = 0.01,
    *,
    likelihood: str = "categorical",
    num_classes: int | None = None,
    encoder: Any = None,
    decoder: Any = None,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int = 128,
    num_steps: int = 2000,
) -> Bottleneck:
    """Minimise the mean of ``E_q[−log p(y | z)] + T·KL(q(z | x)‖N(0, I))`` over both networks.

    Up to a constant, this bounds ``T·I(X; Z) − I(Z; Y)`` from above. From ``T = 1`` up, the best
    code is empty. Networks are as in `latent.vae.fit`, and see standardised data.

    Args:
        key: A PRNG key.
        x: One example, of any shape, in each row.
        y: Classes, as names or numbers from 0, or continuous targets.
        latent_dim: The length of the code ``z``.
        temperature: The weight of the rate: ``1/β``.
        likelihood: ``"categorical"`` or ``"gaussian"``.
        num_classes: One more than the largest label by default. Traced labels need it.
        encoder: Returns the code's means and log standard deviations, as a pair or side by side.
        decoder: Returns the classes' logits, or the standardised targets' means.
        optimizer: Any optax optimiser. The default is Adam, with a rate that falls from 0.005 to 0.
        batch_size: The rows in a step.
        num_steps: The number of steps.
    """
    state = init(**locals())
    data = _standardised(state, x, y, state.num_outputs)
    return _as_result(state.train(data, optimizer, num_steps), data)


@fits_on_any_mesh
def init(
    key: Array,
    x: ArrayLike,
    y: ArrayLike,
    latent_dim: int,
    temperature: ArrayLike = 0.01,
    *,
    likelihood: str = "categorical",
    num_classes: int | None = None,
    encoder: Any = None,
    decoder: Any = None,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int = 128,
    num_steps: int = 2000,
) -> BottleneckState:
    """The state of `fit` before its first step. ``num_steps`` plans the whole run."""
    key, temperature = inputs.as_key(key), inputs.as_one_temperature(temperature)
    x, y = labels.same_rows(x=x, y=y)
    columns, x = labels.columns_of(x), inputs.as_rows("x", x)
    # The pixels of an image share a unit, and a rarely lit one should not be magnified.
    input_units, units, classes = Units.of(x, columns, per_column=x.ndim == 2), None, None
    if likelihood == "categorical":
        y, classes = labels.as_codes("y", y)
        y, size = _as_labels(y, len(classes) if classes else num_classes)
    elif likelihood == "gaussian":
        columns, y = labels.columns_of(y), inputs.as_rows("y", y)
        units, size = Units.of(y, columns, per_column=True), math.prod(y.shape[1:])
    else:
        raise ValueError(
            f'likelihood = {likelihood!r} is not known. Pass "categorical" or "gaussian".'
        )
    _check_rows(x, y)
    if inputs.on_host(temperature) and temperature > 1:
        inputs.warn(
            f"temperature = {temperature} is above 1, where the best code is empty. If it is the β "
            "of `I(X; Z) − β·I(Z; Y)`, pass `1 / β`.",
            UserWarning,
        )
    build_key, train_key = jax.random.split(key)
    codec = amortised.build(
        build_key, input_units, latent_dim, size, likelihood, y.shape[1:], encoder, decoder
    )
    plan = {"optimizer": optimizer, "num_steps": num_steps, "batch_size": batch_size}
    targets = {"target_units": units, "classes": classes, "num_outputs": size}
    return BottleneckState.of(
        "vib.fit", train_key, codec, input_units, temperature, **plan, **targets
    )


@fits_on_any_mesh
def step(
    state: BottleneckState,
    x: ArrayLike,
    y: ArrayLike,
    *,
    num_steps: int = 1,
    optimizer: training.Optimizer = None,
) -> BottleneckState:
    """Take steps on random batches of the rows, up to the end of the planned run.

    Data of no more than ``batch_size`` rows is the batch. ``optimizer`` is the one given to `init`.
    """
    return state.train(_standardised(state, x, y, state.num_outputs), optimizer, num_steps)


@fits_on_any_mesh
def result(state: BottleneckState, x: ArrayLike, y: ArrayLike) -> Bottleneck:
    """What `fit` would return at this state, with its figures and statistics on these rows."""
    return _as_result(state, _standardised(state, x, y, state.num_outputs))


def _as_result(state: BottleneckState, data: tuple[Array, Array]) -> Bottleneck:
    units, size = state.target_units, state.num_outputs
    if units is None:
        baseline = _class_entropy(data[1], size).astype(data[0].dtype)
    else:
        baseline = size * math.log(2 * math.pi * math.e) / 2 + _log_jacobian(units)
    fields = state.fields(data, _log_jacobian(units))
    model = Bottleneck(**fields, baseline=baseline, target_units=units, classes=state.classes)
    return report("vib.fit", model, training.advice("vib.fit"))


def _standardised(
    model: Bottleneck | BottleneckState, x: ArrayLike, y: ArrayLike, num_classes: int
) -> tuple[Array, Array]:
    x, y = labels.same_rows(x=x, y=y)
    x = model.input_units.standardise("x", x)
    if model.target_units is None:
        y = _as_labels(labels.as_codes("y", y, model.classes or ())[0], num_classes)[0]
    else:
        y = model.target_units.standardise("y", y)
    _check_rows(x, y)
    return x, y


@partial(kernels.jit, static_argnames="num_classes")
def _class_entropy(y: Array, num_classes: int) -> Array:
    return entropy(jnp.bincount(y, length=num_classes) / len(y))


def _log_jacobian(units: Units | None) -> Any:
    return 0.0 if units is None else jnp.log(units.scale).sum()


def _check_rows(x: Array, y: Array) -> None:
    if len(x) != len(y):
        raise ValueError(f"x has {len(x)} rows and y has {len(y)}. Pass one target for each row.")


def _as_labels(y: ArrayLike, num_classes: int | None) -> tuple[Array, int]:
    y = (
        inputs.as_columns("y", y)
        if isinstance(y, jax.core.Tracer)
        else inputs.as_columns("y", np.asarray(y))
    )
    if y.shape[1] != 1:
        raise ValueError(f"y has shape {y.shape}. Pass one label for each row, not one-hot rows.")
    limit = _MOST_CLASSES if num_classes is None else inputs.as_count("num_classes", num_classes)

    def is_label(y: Array) -> Array:
        return (y >= 0) & (y < limit) & (y % 1 == 0)

    advice = f'is not a class from 0 to {limit - 1}. For a measurement, pass likelihood="gaussian".'
    inputs.require("y", y[:, 0], is_label, advice)
    if num_classes is None and not inputs.on_host(y):
        raise ValueError("y is traced, so its classes cannot be counted. Pass num_classes.")
    # A label past the last class makes the loss NaN, whereas a negative one would wrap round.
    xp: Any = np if inputs.on_host(y) else jnp
    codes = jnp.asarray(xp.where(is_label(y[:, 0]), y[:, 0], limit).astype(np.int32))
    return codes, num_classes or int(y.max()) + 1
