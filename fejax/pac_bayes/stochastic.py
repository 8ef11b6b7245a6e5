"""A Gaussian over a network's weights, trained to minimise ``bound(risk, KL(posterior‖prior))``.

The prior's mean is first learnt on examples that the bound does not use (Dziugaite and Roy, 2017;
Pérez-Ortiz and others, 2021).
"""

import dataclasses
import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from fejax._base import inputs, kernels, training
from fejax._base.inputs import ArrayLike, PyTree
from fejax._base.labels import Labels, as_new_rows, columns_of, same_rows
from fejax._base.networks import Mode, Network, as_network, measured, over_rows
from fejax._base.numerics import is_traced
from fejax._base.records import Record, static
from fejax._base.results import per_member
from fejax._base.rows import split_rows
from fejax._base.sharding import on_any_mesh
from fejax._base.solver import Solution, Status, first_status, has_answer, report
from fejax._base.stored import by_name
from fejax._base.training import Optimizer, TrainingRun
from fejax.core.gaussian import DiagonalGaussian
from fejax.pac_bayes import losses
from fejax.pac_bayes.losses import BoundedLoss, ExampleLoss
from fejax.pac_bayes.reparameterise import draw, trace_one_example, width
from fejax.pac_bayes.risk_bounds import Bound, Range, as_delta, kl_bound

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
        history: The bound at each step, from the losses of a batch. It certifies nothing.
        network: The network at the posterior's mean, with the prior's batch statistics.
        data: The inputs and labels at ``rows``, so that `certify` cannot be given others.
        classes: The name of each class, if the labels were names.
        columns: The names of a data frame's columns.
        loss: The loss that it was trained for, or None for the 0-1 loss.
        loss_range: The range of that loss, or None likewise.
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
    loss: ExampleLoss | None = static(default=None, repr=False)
    loss_range: Range | None = static(default=None, repr=False)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update({"loss": None, "loss_range": None} | fields)

    @per_member
    @on_any_mesh
    def predict(self, key: Array, x: ArrayLike) -> Array:
        """The predictor that `certify` bounds: `sample_outputs`, or for the 0-1 loss, their labels.

        A label counts the `classes` from 0, and is −1 where a logit is NaN.
        """
        outputs = self.sample_outputs(key, x)
        return outputs if self.loss_range else _labels_of(outputs)

    @per_member
    @on_any_mesh
    def sample_outputs(self, key: Array, x: ArrayLike) -> Array:
        """The network's output for each row, under that row's own draw of the weights."""
        x = _as_inputs(as_new_rows("x", x, self.data[0].shape[1:], self.columns, inputs.as_data))
        forward = trace_one_example(self.network, x)
        drawn = Partial(draw, forward, self.posterior)
        return over_rows("predict", drawn, training.plain_key(key), (x,), width(forward))


_labels_of = kernels.jit(jax.vmap(losses.label_of))


@by_name
class _Whitened(NamedTuple):
    """The posterior in the prior's units, where one learning rate suits every layer.

    All layers share one vector, so that the KL and the optimiser's update are compiled once.
    """

    shift: Array
    log_ratio: Array
    octaves: PyTree

    def kl(self) -> Array:
        posterior = DiagonalGaussian(self.shift, jnp.exp(self.log_ratio))
        return posterior.kl_divergence(DiagonalGaussian(jnp.zeros_like(self.shift)))

    def log_num_priors(self) -> float:
        return len(jax.tree.leaves(self.octaves)) * math.log(_NUM_SCALES)


class NetworkPosteriorState(Record):
    """`train` between steps: first the prior's, and then the posterior's.

    It keeps the examples as they were split, so that no step can show the prior the bound's.
    """

    prior_run: TrainingRun | None
    run: TrainingRun
    network: Network = dataclasses.field(repr=False)
    prior_data: Any = dataclasses.field(repr=False)
    data: tuple[Array, Array] = dataclasses.field(repr=False)
    rows: Array
    prior_scale: Array | None
    delta: Array
    has_valid_labels: Array = dataclasses.field(repr=False)
    loss: BoundedLoss | None
    bound: Bound | None = static(repr=False)  # None for `kl_bound`, so that a pickle names no file.
    classes: Labels = static(repr=False)
    columns: Labels = static(repr=False)

    @property
    def num_steps(self) -> Array:
        """The number of steps taken, the prior's among them."""
        return self.run.num_steps + (self.prior_run.num_steps if self.prior_run else 0)

    @property
    def steps_left(self) -> Any:
        """The number of planned steps still to take."""
        return self.run.steps_left + (self.prior_run.steps_left if self.prior_run else 0)


def _objective(state: NetworkPosteriorState) -> training.Loss:
    """The bound, as estimated on a batch. It carries a count of steps, and the loss's extremes."""
    network, base = _learnt_prior(state)
    forward, bound = trace_one_example(network, state.data[0]), state.bound or kl_bound

    def objective(q: _Whitened, carry: tuple, key: Array, batch: Any) -> tuple[Array, Any]:
        (x, labels), keys = batch, jax.random.split(key, len(batch[0]) + 1)
        drawn = partial(draw, forward, _gaussians(base, q)[0], shared_key=keys[0])
        outputs = jax.vmap(drawn)(keys[1:], x)
        count, extremes = carry
        if state.loss:
            values, smooth, extremes = state.loss.on_batch(outputs, labels, extremes)
        else:
            # From near cross-entropy, so that a class that starts out wrong is not given up.
            power = jnp.minimum(0.25 + 1.5 * count / len(state.run.history), 1)
            values = jax.vmap(losses.zero_one)(outputs, labels)
            smooth = losses.smooth_errors(outputs, labels, 1.0 if state.prior_run else power)
        # Half an error keeps a lucky batch off 0, where a bound is steep. Near 1 it is flat.
        risk = jnp.minimum((values.sum() + 0.5) / (len(x) + 1), 0.9 if state.loss else 1)
        risk = lax.stop_gradient(risk) + (smooth - lax.stop_gradient(smooth))
        value = bound(risk, q.kl() + q.log_num_priors(), len(state.rows), state.delta)
        return value, ((count + 1, extremes), None)

    return objective


@on_any_mesh
def train(
    key: Array,
    network: Any,
    x: ArrayLike,
    labels: ArrayLike,
    *,
    loss: ExampleLoss | None = None,
    loss_range: Range = (0, 1),
    surrogate: ExampleLoss | None = None,
    prior_fraction: float = 0.7,
    prior_scale: ArrayLike | None = None,
    bound: Bound = kl_bound,
    delta: ArrayLike = 0.05,
    optimizer: Optimizer = None,
    prior_optimizer: Optimizer = None,
    num_steps: int = 2000,
    prior_steps: int = 2000,
    batch_size: int = 256,
) -> NetworkPosterior:
    """Train a Gaussian over a network's weights to have a low bound. Then `certify` it.

    A random share of the examples trains the prior's mean. The rest train the posterior, and they
    alone enter the bound. The default 0-1 loss has no gradient, so the prior follows that of the
    cross-entropy, and the posterior that of the probability of a wrong label under the softmax.

    Only while the prior trains is dropout on, and are batch statistics learnt. So a network that
    has statistics to learn needs a ``prior_fraction`` above 0. The result has no derivative.

    Args:
        key: A PRNG key.
        network: A linen module, an NNX module, or ``(apply, params)``. Its weights must not have
            seen ``x``. For the 0-1 loss it maps a batch to logits: one for each class, or one in
            all for two classes. For another loss, it returns any array with a row for each example.
        x: Inputs, one row for each example.
        labels: Classes, as names or numbers from 0. With a ``loss``, targets of any shape.
        loss: ``loss(output, target)``, one number for one example. The default is the 0-1 loss.
        loss_range: The least and greatest value of ``loss``, on any output and target. A value
            outside it raises a `ValueError`, or under ``jit`` and ``vmap`` makes the result NaN.
        surrogate: A function like ``loss``, in its units, whose gradient training follows. It need
            not be bounded. Pass one if ``loss`` is flat, as a step or a clipped error is.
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
    state = init(**locals())
    total = num_steps + (prior_steps if state.prior_run else 0)
    optimizers = {"optimizer": optimizer, "prior_optimizer": prior_optimizer}
    return result(step(state, num_steps=total, **optimizers))


@on_any_mesh
def init(
    key: Array,
    network: Any,
    x: ArrayLike,
    labels: ArrayLike,
    *,
    loss: ExampleLoss | None = None,
    loss_range: Range = (0, 1),
    surrogate: ExampleLoss | None = None,
    prior_fraction: float = 0.7,
    prior_scale: ArrayLike | None = None,
    bound: Bound = kl_bound,
    delta: ArrayLike = 0.05,
    optimizer: Optimizer = None,
    prior_optimizer: Optimizer = None,
    num_steps: int = 2000,
    prior_steps: int = 2000,
    batch_size: int = 256,
) -> NetworkPosteriorState:
    """The state of `train` before its first step. The numbers of steps plan the whole run."""
    key, columns = training.plain_key(key), columns_of(x)
    x, labels = same_rows(x=x, labels=labels)
    bounded = losses.as_bounded(loss, surrogate, loss_range)
    labels, classes = losses.as_targets(labels, is_class=bounded is None)
    x, labels = training.as_table("x and labels", (_as_inputs(x), labels))
    num_prior = _prior_size(prior_fraction, len(x))
    delta = as_delta(delta)
    if prior_scale is not None:
        prior_scale = inputs.as_array("prior_scale", prior_scale)
        advice = "is not allowed. Pass a finite number above 0."
        inputs.require("prior_scale", prior_scale, lambda s: (s > 0) & (s < np.inf), advice)
    split_key, init_key, prior_key, posterior_key = jax.random.split(key, 4)
    row = jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype)
    model = as_network("network", network, init_key, row)
    model = model.replace(params=_as_weights(model.params))
    statistics = model.state(row)
    if statistics and not num_prior:
        raise ValueError(
            "network learns batch statistics, which may come only from the prior's examples, and "
            "prior_fraction = 0 leaves none. Pass a share above 0, use LayerNorm, or keep "
            "statistics from other data with `use_running_average=True`."
        )
    output = trace_one_example(model, x).outputs
    num_classes = 0 if bounded else jax.eval_shape(losses.as_logits, output).size
    extremes = jnp.full(2, bounded.span[0], output.dtype) if bounded else None
    prior_data, data, rows, has_labels = _split(split_key, x, labels, num_prior, num_classes)
    if not is_traced(has_labels) and not has_labels:
        raise ValueError(
            f"labels run from {labels.min()} to {labels.max()}, but the network has {num_classes} "
            f"classes. Pass whole numbers from 0 to {num_classes - 1}, or a `loss` for regression."
        )
    start, prior_run = partial(TrainingRun.start, "pac_bayes.train", batch_size=batch_size), None
    if num_prior:
        prior_steps = inputs.as_count("prior_steps", prior_steps)
        carry = statistics, extremes
        prior_run = start(prior_key, model.params, carry, prior_optimizer, 3e-3, prior_steps)
    first = _start(model.params, prior_scale, is_learnt=num_prior > 0)[1]
    rate = 0.002 if num_prior else 0.03
    run = start(posterior_key, first, (0.0, extremes), optimizer, rate, num_steps)
    return NetworkPosteriorState(
        *(prior_run, run, model, prior_data if num_prior else None, data, rows, prior_scale, delta),
        *(has_labels, bounded, None if bound is kl_bound else bound, classes, columns),
    )


@on_any_mesh
def step(
    state: NetworkPosteriorState,
    *,
    num_steps: int = 1,
    optimizer: Optimizer = None,
    prior_optimizer: Optimizer = None,
) -> NetworkPosteriorState:
    """Take steps of `train`, up to the end of its plan. The optimisers are those of `init`."""
    left: Any = inputs.as_count("num_steps", num_steps)
    if before := state.prior_run:
        loss = partial(_prior_loss, state)
        after = before.advance(loss, state.prior_data, prior_optimizer, num_steps)
        state, left = state.replace(prior_run=after), left - before.steps_left + after.steps_left
        _check_range(state.loss, after)
    if not is_traced(left) and not left:
        return state
    run = state.run.advance(_objective(state), state.data, optimizer, num_steps, limit=left)
    _check_range(state.loss, run)
    return state.replace(run=run)


@on_any_mesh
def result(state: NetworkPosteriorState) -> NetworkPosterior:
    """What `train` would return at this state. Each that you certify counts as a candidate."""
    network, base = _learnt_prior(state)
    run, prior_run = state.run.outcome(), state.prior_run and state.prior_run.outcome()
    loss, span = (state.loss.fn, state.loss.span) if state.loss else (None, None)
    posterior, prior, history, status = _conclude(
        base, run, prior_run, state.has_valid_labels, span
    )
    trained = NetworkPosterior(
        *(posterior, prior, jnp.asarray(run.state.params.log_num_priors()), state.rows, history),
        *(network.replace(params=posterior.mean), state.data, state.classes, state.columns),
        *(loss, span),
        status=status,
        num_steps=run.num_steps,
    )

    def flat() -> str:
        return (
            "train found no gradient of the loss, which is flat at the network's outputs. Pass a "
            "`surrogate` that has one, such as the error before it is clipped."
        )

    return report("train", trained, training.advice("train") | {Status.STALLED: flat})


def _check_range(loss: BoundedLoss | None, run: TrainingRun) -> None:
    if loss:
        losses.require_inside(run.state.carry[1], loss.span)


def _as_inputs(x: ArrayLike) -> Array:
    x = training.as_table("x", x)
    if not isinstance(x, Array):
        raise ValueError(f"x is a {type(x).__name__} of arrays. Pass one array, with `np.stack`.")
    return x[:, None] if x.ndim == 1 else x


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
    is_valid = jnp.asarray(True)
    if num_classes:
        given, labels = labels, labels.astype(jnp.int32)
        is_valid = jnp.all((labels == given) & (labels >= 0) & (labels < num_classes))
    first, rest = split_rows(key, (x, labels, jnp.arange(len(x))), num_prior)
    return first[:2], rest[:2], rest[2], is_valid


def _prior_loss(
    state: NetworkPosteriorState, params: PyTree, carry: tuple, key: Array, batch: Any
) -> tuple:
    statistics, extremes = carry
    network = state.network.replace(params=params).with_state(statistics)
    outputs, statistics = network.run(Mode.TRAIN, key, batch[0])
    outputs = outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32))
    if state.loss:
        _, value, extremes = state.loss.on_batch(outputs, batch[1], extremes)
    else:
        value = losses.smooth_errors(outputs, batch[1], None)
    return value, ((statistics, extremes), None)


def _learnt_prior(state: NetworkPosteriorState) -> tuple[Network, DiagonalGaussian]:
    """The network at the prior's mean, and the prior before any choice of scale."""
    network, run = state.network, state.prior_run
    if run:
        learnt = network.replace(params=run.state.params).with_state(run.state.carry[0])
        statistics = measured(
            lambda key, x: learnt.run(Mode.MEASURE, key, x)[1],
            *(run.state.carry[0], run.key, state.prior_data[0], run.batch_size),
        )
        network = learnt.with_state(statistics)
    return network, _start(network.params, state.prior_scale, is_learnt=run is not None)[0]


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
    octaves = None if is_learnt else jax.tree.map(jnp.zeros_like, scales)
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


@partial(kernels.jit, static_argnames="span")
def _conclude(
    base: DiagonalGaussian, run: Any, prior_run: Any, is_valid: Array, span: Range | None
) -> tuple[DiagonalGaussian, DiagonalGaussian, Array, Array]:
    """The posterior, the prior, the history in the loss's units, and the status."""
    # Any prior gives a valid bound, so one whose loss is still falling is no fault.
    for part in filter(None, (run, prior_run)):
        is_valid &= has_answer(part.status)
        is_valid &= losses.is_inside(part.state.carry[1], span) if span else True
    low, high = span or (0, 1)
    q, (_, extremes) = run.state.params, run.state.carry
    is_stuck = span is not None and (extremes[1] > low) & ~q.shift.any() & (run.num_steps > 1)
    status = first_status(
        (~is_valid, Status.INVALID), (is_stuck, Status.STALLED), default=run.status
    )
    posterior, prior = _gaussians(base, q)
    posterior = jax.tree.map(lambda x: x * inputs.nan_unless(is_valid, x.dtype), posterior)
    return posterior, prior, low + (high - low) * run.losses, status
