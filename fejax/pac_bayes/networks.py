"""A Gaussian posterior over a classifier's weights, trained by minimising a bound."""

import dataclasses
import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from fejax._base import inputs, kernels, training
from fejax._base.inputs import ArrayLike, PyTree
from fejax._base.labels import Labels, as_codes, as_new_rows, columns_of, same_rows
from fejax._base.networks import Mode, Network, State, as_network, measured
from fejax._base.records import static
from fejax._base.results import per_member
from fejax._base.rows import split_rows
from fejax._base.sharding import on_any_mesh
from fejax._base.solver import Solution, Status, first_status, has_answer, report
from fejax.core.gaussian import DiagonalGaussian
from fejax.pac_bayes import sampling
from fejax.pac_bayes.arguments import Bound, as_one_delta
from fejax.pac_bayes.bounds import kl_bound

# A prior free of data scales each array of weights by one of 2^(j/8), for j from −64 to 63.
_NUM_SCALES, _SCALES_PER_OCTAVE = 128, 8
# The default scale of a learnt prior, as a share of the size of its weights.
_LEARNT_SCALE = 0.05


class NetworkPosterior(Solution):
    """The result of `train`. It has converged if the bound has levelled off.

    Attributes:
        posterior: A `DiagonalGaussian` over the weights.
        prior: Another, which has not seen ``data``, but for a choice among scales.
        log_num_priors: The logarithm of the number of priors in that choice. The bound pays it.
        rows: The indices of the examples that the bound is on.
        history: The bound at each step, from the errors in a batch. It certifies nothing.
        network: The network at the posterior's mean, with the prior's batch statistics.
        data: The inputs and labels at ``rows``, so that `certify` cannot be given others.
        classes: The name of each class, if the labels were names.
        columns: The names of a data frame's columns.
    """

    posterior: DiagonalGaussian = dataclasses.field(repr=False)
    prior: DiagonalGaussian = dataclasses.field(repr=False)
    log_num_priors: Array
    rows: Array
    history: Array
    network: Network = dataclasses.field(repr=False)
    data: tuple[Array, Array] = dataclasses.field(repr=False)
    classes: Labels = static(repr=False)
    columns: Labels = static(repr=False)

    @per_member
    @on_any_mesh
    def predict(self, key: Array, x: ArrayLike) -> Array:
        """The classifier that `certify` bounds: each row's label under its own draw of weights.

        The label counts the `classes` from 0, and is −1 where a logit is NaN.
        """
        x = _as_inputs(as_new_rows("x", x, self.data[0].shape[1:], self.columns, inputs.as_data))
        forward = sampling.trace_one_example(self.network, x)
        return sampling.predict(forward, key, self.posterior, x)


class _Whitened(NamedTuple):
    """The posterior in the prior's units, where one learning rate suits every layer.

    All layers share one vector, so that the KL and the optimiser's update are compiled once.
    """

    shift: Array
    log_ratio: Array
    octaves: PyTree


@on_any_mesh
def train(
    key: Array,
    network: Any,
    x: ArrayLike,
    labels: ArrayLike,
    *,
    prior_fraction: float = 0.7,
    prior_scale: ArrayLike | None = None,
    bound: Bound = kl_bound,
    delta: ArrayLike = 0.05,
    optimizer: optax.GradientTransformation | None = None,
    prior_optimizer: optax.GradientTransformation | None = None,
    num_steps: int = 2000,
    prior_steps: int = 2000,
    batch_size: int = 256,
) -> NetworkPosterior:
    """Train a Gaussian over a classifier's weights to have a low bound. Then `certify` it.

    A random share of the examples trains the prior's mean, by cross-entropy. The rest train the
    posterior, and they alone enter the bound. The 0-1 loss has no gradient, so the steps follow
    that of the probability of a wrong label under the softmax.

    Only while the prior trains is dropout on, and are batch statistics learnt. So a network that
    has statistics to learn needs a ``prior_fraction`` above 0. The result has no derivative.

    Args:
        key: A PRNG key.
        network: A linen module, an NNX module, or ``(apply, params)``. It maps a batch to logits,
            one for each class or one in all for two classes. Its weights must not have seen ``x``.
        x: Inputs, one row for each example.
        labels: Classes: names, or numbers from 0.
        prior_fraction: The share that trains the prior. At 0 the prior is free of data: it is
            centred on the first weights, and each array's scale is chosen from a grid.
        prior_scale: The prior's standard deviation, or the middle of that grid. By default it
            follows the size of each array of weights.
        bound: What to minimise: `kl_bound`, `quadratic_bound`, `mcallester_bound` or the like.
        delta: The δ in it.
        optimizer: The posterior's. It sees weights in units of the prior's standard deviation.
            The default is Adam, at a rate that falls to 0.
        prior_optimizer: The prior's. The default is Adam, at a rate that falls from 0.003 to 0.
        num_steps: The posterior's steps.
        prior_steps: The prior's steps.
        batch_size: The rows in a step.
    """
    key, columns = training.plain_key(key), columns_of(x)
    x, labels = same_rows(x=x, labels=labels)
    labels, classes = as_codes("labels", labels)
    x, labels = training.as_table("x and labels", (_as_inputs(x), _as_labels(labels)))
    num_prior = _prior_size(prior_fraction, len(x))
    delta = as_one_delta(delta)
    if prior_scale is not None:
        prior_scale = inputs.as_array("prior_scale", prior_scale)
        advice = "is not allowed. Pass a finite number above 0."
        inputs.require("prior_scale", prior_scale, lambda s: (s > 0) & (s < np.inf), advice)
    split_key, init_key, prior_key, posterior_key = jax.random.split(key, 4)
    row = jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype)
    model = as_network("network", network, init_key, row)
    model = model.replace(params=_as_weights(model.params))
    state = model.state(row)
    if state and not num_prior:
        raise ValueError(
            "network learns batch statistics, which may come only from the prior's examples, and "
            "prior_fraction = 0 leaves none. Pass a share above 0, use LayerNorm, or keep "
            "statistics from other data with `use_running_average=True`."
        )
    forward = sampling.trace_one_example(model, x)
    (num_classes,) = forward.outputs.shape
    prior_data, data, rows, has_labels = _split(split_key, x, labels, num_prior, num_classes)

    def bad_labels() -> str:
        return (
            f"labels run from {labels.min()} to {labels.max()}, but the network has {num_classes} "
            f"classes. Pass whole numbers from 0 to {num_classes - 1}."
        )

    status = first_status((~has_labels, Status.INVALID), default=Status.CONVERGED)
    report("train", Solution(status=status, num_steps=status), {Status.INVALID: bad_labels})

    run = partial(training.train, batch_size=batch_size, description="pac_bayes.train")
    centre = model.params
    if num_prior:
        prior_steps = inputs.as_count("prior_steps", prior_steps)
        prior_optimizer = prior_optimizer or training.default_optimizer(3e-3, prior_steps)
        start = training.init(prior_key, centre, prior_optimizer, state)
        loss = partial(_cross_entropy, model)
        learnt = run(start, loss, prior_optimizer, prior_data, num_steps=prior_steps)
        centre = learnt.state.params
        if state:
            model = model.replace(params=centre).with_state(learnt.state.carry)
            measure = partial(_measure, model)
            state = measured(measure, learnt.state.carry, prior_key, prior_data[0], batch_size)
            model = model.with_state(state)
            forward = sampling.trace_one_example(model, x)
        # Any prior gives a valid bound, so one whose loss is still falling is no fault.
        status = jnp.where(has_answer(learnt.status), status, learnt.status)
    base, first = _start(centre, prior_scale, is_learnt=num_prior > 0)
    log_num_priors = len(jax.tree.leaves(first.octaves)) * math.log(_NUM_SCALES)

    def objective(whitened: _Whitened, count: Array, key: Array, batch: Any) -> tuple[Array, Any]:
        posterior, _ = _gaussians(base, whitened)
        logits = sampling.batch_logits(forward, key, posterior, batch[0])
        # From near cross-entropy, so that a class that starts out wrong is not given up.
        power = 1.0 if num_prior else jnp.minimum(0.25 + 1.5 * count / num_steps, 1)
        risk = _error_rate(logits, batch[1], power)
        value = bound(risk, _kl(whitened) + log_num_priors, len(rows), delta)
        return value, (count + 1, None)

    optimizer = optimizer or training.default_optimizer(0.002 if num_prior else 0.03, num_steps)
    start = training.init(posterior_key, first, optimizer, carry=0.0)
    result = run(start, objective, optimizer, data, num_steps=num_steps)
    result = result.replace(status=jnp.maximum(result.status, status))
    report("train", result, training.advice("train"))
    posterior, prior = _conclude(base, result)
    return NetworkPosterior(
        posterior,
        prior,
        jnp.asarray(log_num_priors),
        rows,
        result.losses,
        model.replace(params=posterior.mean),
        data,
        classes,
        columns,
        status=result.status,
        num_steps=result.num_steps,
    )


def _as_inputs(x: ArrayLike) -> Array:
    x = training.as_table("x", x)
    if not isinstance(x, Array):
        raise ValueError(f"x is a {type(x).__name__} of arrays. Pass one array, with `np.stack`.")
    return x[:, None] if x.ndim == 1 else x


def _as_labels(labels: ArrayLike) -> ArrayLike:
    if np.ndim(labels) == 0 or np.shape(labels)[1:] not in ((), (1,)):
        raise ValueError(
            f"labels has shape {np.shape(labels)}. Pass one class for each example; use `argmax` "
            "on one-hot labels."
        )
    return labels.reshape(-1)


def _as_weights(params: PyTree) -> PyTree:
    if not jax.tree.leaves(params):
        raise ValueError("network has no weights. Pass one with parameters to train.")
    dtype = inputs.float_dtype(*jax.tree.leaves(params))
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), params)


def _prior_size(fraction: float, size: int) -> int:
    count = round(fraction * size) if 0 <= fraction < 1 else size
    if count == size or (fraction and not count):
        raise ValueError(
            f"prior_fraction = {fraction} does not split {size} examples. Pass a share that leaves "
            "some on each side, or 0 for a prior that is free of data."
        )
    return count


@partial(kernels.jit, static_argnames=("num_prior", "num_classes"))
def _split(key: Array, x: Array, labels: Array, num_prior: int, num_classes: int) -> tuple:
    """The prior's examples, the bound's examples and their rows, and whether labels are valid."""
    classes = labels.astype(jnp.int32)
    is_valid = jnp.all((classes == labels) & (classes >= 0) & (classes < num_classes))
    first, rest = split_rows(key, (x, classes, jnp.arange(len(x))), num_prior)
    return first[:2], rest[:2], rest[2], is_valid


def _cross_entropy(model: Network, params: PyTree, state: State, key: Array, batch: Any) -> tuple:
    x, labels = batch
    output, state = model.replace(params=params).with_state(state).run(Mode.TRAIN, key, x)
    logits = sampling.as_logits(output, len(x))
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), (state, None)


def _measure(model: Network, key: Array, x: Array) -> State:
    return model.run(Mode.MEASURE, key, x)[1]


def _error_rate(logits: Array, labels: Array, power: ArrayLike) -> Array:
    """The 0-1 risk, with the gradient of ``(1 − p^power) / power`` for the label's probability."""
    surprise = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    smooth = jnp.mean(-jnp.expm1(-power * surprise) / power)
    # Half an error keeps a lucky batch off 0, where a bound is steep.
    rate = (jnp.sum(logits.argmax(-1) != labels) + 0.5) / (len(labels) + 1)
    return rate.astype(smooth.dtype) + (smooth - lax.stop_gradient(smooth))


@partial(kernels.jit, static_argnames="is_learnt")
def _start(
    centre: PyTree, scale: Array | None, is_learnt: bool
) -> tuple[DiagonalGaussian, _Whitened]:
    """The prior before any choice of scale, and a posterior that equals it."""

    def scale_of(leaf: Array) -> Array:
        size = jnp.sqrt(jnp.mean(leaf**2))
        # An array that starts at 0, such as a bias, has no size to follow.
        default = jnp.where(size > 0, size, 0.1) * (_LEARNT_SCALE if is_learnt else 1)
        return jnp.asarray(default if scale is None else scale, leaf.dtype)

    scales, zeros = jax.tree.map(scale_of, centre), jnp.zeros_like(ravel_pytree(centre)[0])
    octaves = None if is_learnt else optax.tree.zeros_like(scales)
    return DiagonalGaussian(centre, scales), _Whitened(zeros, zeros, octaves)


def _on_grid(scale: Array, octaves: Array) -> Array:
    reach = _NUM_SCALES // 2
    index = jnp.clip(octaves * _SCALES_PER_OCTAVE, -reach, reach - 1)
    # Exactly a point of the grid, with the gradient of the number that was rounded to it.
    index = jnp.round(index) + (index - lax.stop_gradient(index))
    return scale * jnp.exp2(index / _SCALES_PER_OCTAVE)


def _gaussians(base: DiagonalGaussian, q: _Whitened) -> tuple[DiagonalGaussian, DiagonalGaussian]:
    """The posterior and the prior."""
    scale = base.scale if q.octaves is None else jax.tree.map(_on_grid, base.scale, q.octaves)
    shift, ratio = map(ravel_pytree(base.mean)[1], (q.shift, jnp.exp(q.log_ratio)))
    posterior = DiagonalGaussian(
        jax.tree.map(lambda mean, s, shift: mean + s * shift, base.mean, scale, shift),
        jax.tree.map(jnp.multiply, scale, ratio),
    )
    return posterior, base.replace(scale=scale)


def _kl(q: _Whitened) -> Array:
    """The KL to the prior, for training. In these units it needs no logarithm."""
    return jnp.sum(q.shift**2 + jnp.expm1(2 * q.log_ratio) - 2 * q.log_ratio) / 2


@kernels.jit
def _conclude(base: DiagonalGaussian, run: training.Training) -> tuple[DiagonalGaussian, ...]:
    posterior, prior = _gaussians(base, run.state.params)
    is_valid = has_answer(run.status)
    return jax.tree.map(lambda x: x * inputs.nan_unless(is_valid, x.dtype), posterior), prior
