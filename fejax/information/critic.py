"""Mutual information by training a critic ``f`` (MINE: Belghazi and others, 2018).

It maximises ``E_p(x, y)[f] − log E_p(x)p(y)[exp f]``, which is `dv_bound`, or another bound on the
scores of all pairs in a batch.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen
from jax import Array

from fejax._base import callables, inputs, kernels, labels, training
from fejax._base.callables import Traced, trace
from fejax._base.derivatives import undifferentiated
from fejax._base.inputs import ArrayLike, PyTree
from fejax._base.networks import MLP, Mode, Network, Variables, as_network, measured, rows_at_once
from fejax._base.numerics import einsum
from fejax._base.platform import on_cpu
from fejax._base.records import static
from fejax._base.rows import map_batches, split_rows
from fejax._base.sharding import fits_on_any_mesh
from fejax._base.solver import Solution, has_answer, report
from fejax._base.stored import by_name
from fejax.core.bounds import dv_bound
from fejax.information import bounds
from fejax.information.estimators import samples

__all__ = ["CriticFit", "CriticState", "init", "mine", "result", "step"]

_LEARNING_RATE = 2e-3
_BOUNDS: dict[str, Callable[[Array], Array]] = {
    "dv": lambda scores: dv_bound(*bounds.split_pairs(scores)),
    "infonce": bounds.infonce_bound,
    "mine": lambda scores: dv_bound(*bounds.split_pairs(scores)),
    "nwj": lambda scores: bounds.nwj_bound(*bounds.split_pairs(scores)),
    "smile": lambda scores: bounds.smile_bound(*bounds.split_pairs(scores)),
}


class CriticFit(Solution):
    """The result of `mine`.

    Attributes:
        value: The bound on the held-out rows, in nats: its mean over batches.
        standard_error: That of the mean over batches.
        history: The bound on the training batch at each step.
        critic: The trained network. Call it as ``critic(x, y)``.
    """

    value: Array
    standard_error: Array
    history: Array
    critic: Network = dataclasses.field(repr=False)


class CriticState(training.TrainingRun):
    """`mine` between steps. It has ``num_steps`` and ``steps_left``.

    It keeps the rows as they were split, so that no step can see those that are held out.
    """

    network: Network = dataclasses.field(repr=False)
    seen: tuple[Array, Array] = dataclasses.field(repr=False)
    held_out: tuple[Array, Array] = dataclasses.field(repr=False)
    bound: str | Callable[[Array], Array] = static()

    def of_scores(self, scores: Array) -> Array:
        return (self.bound if callable(self.bound) else _BOUNDS[self.bound])(scores)

    def loss(self, params: PyTree, carry: tuple, key: Array, batch: PyTree) -> tuple[Array, tuple]:
        """Minus the bound. ``carry`` holds MINE's moving average, and the batch statistics."""
        average, statistics = carry
        network = self.network.replace(params=params).with_state(statistics)
        if statistics:
            scores, statistics = _as_one_batch(network, Mode.TRAIN, key, batch)
        else:
            scores = _all_pairs(network, Mode.TRAIN, key, batch)
        if average is None:
            return -self.of_scores(scores), ((None, statistics), None)
        value, average = bounds.mine_bound(*bounds.split_pairs(scores), average)
        return -value, ((average, statistics), None)


@by_name
class _Separable(linen.Module):
    """``f(x)·g(y)``."""

    @linen.compact
    def __call__(self, x: Array, y: Array) -> Array:
        return einsum("...i,...i", MLP((64, 64, 16))(x), MLP((64, 64, 16))(y))


@fits_on_any_mesh
def mine(
    key: Array,
    x: ArrayLike,
    y: ArrayLike,
    critic: Any = None,
    *,
    bound: str | Callable[[Array], Array] = "mine",
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int = 128,
    num_steps: int = 1000,
    holdout: float = 0.2,
) -> CriticFit:
    """Train a critic to maximise a bound on ``I(X; Y)``, and evaluate it on rows that it never saw.

    Args:
        key: A PRNG key.
        x: Shape ``(rows, columns)``, or ``(rows,)``.
        y: The same rows of the other variable.
        critic: A Flax module, or a pair ``(apply, params)``. It maps a batch of ``x`` and one of
            ``y`` to a score for each row. The default is the product of two small networks, and
            sees each column's normal scores; yours sees the data as it is. Dropout is on only in
            training, and batch statistics are learnt there, over all pairs, and then frozen.
        bound: "mine", "dv", "nwj", "infonce", "smile", or a function of the matrix ``f(x_i, y_j)``.
        optimizer: Any optax optimiser. The default is Adam, with a rate that falls from 0.002 to 0.
        batch_size: The rows in a step. Each ``x`` is scored with each ``y`` among them.
        num_steps: The number of steps.
        holdout: The share of the rows that is kept for the evaluation.
    """
    return result(step(init(**locals()), num_steps=num_steps, optimizer=optimizer))


@fits_on_any_mesh
def init(
    key: Array,
    x: ArrayLike,
    y: ArrayLike,
    critic: Any = None,
    *,
    bound: str | Callable[[Array], Array] = "mine",
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int = 128,
    num_steps: int = 1000,
    holdout: float = 0.2,
) -> CriticState:
    """The state of `mine` before its first step. ``num_steps`` plans the whole run."""
    key = inputs.as_key(key)
    if not callable(bound) and bound not in _BOUNDS:
        raise ValueError(f"bound = {bound!r} is not known. Pass a function or one of {[*_BOUNDS]}.")
    x, y = samples.as_paired(*labels.same_rows(x=x, y=y), is_wide_allowed=True)
    # Normal scores are ranks, through which a derivative would pass as 0.
    x, y = undifferentiated("mine", (x, y))
    held = round(holdout * len(x))
    if not 4 <= held <= len(x) - 2:
        raise ValueError(
            f"holdout = {holdout} keeps {held} of {len(x)} rows. Keep at least 4, and leave 2."
        )
    if inputs.as_count("batch_size", batch_size) < 2:
        raise ValueError("batch_size = 1 gives no mismatched pairs. Pass at least 2.")
    if critic is None:
        critic, x, y = _Separable(), _normal_scores(x), _normal_scores(y)
    order_key, init_key, train_key = jax.random.split(training.plain_key(key), 3)
    (x, y), seen = split_rows(order_key, (jnp.asarray(x), jnp.asarray(y)), held)
    network = as_network("critic", critic, init_key, x[:2], y[:2])
    carry = bounds.MovingAverage() if bound == "mine" else None, network.state(x[:2], y[:2])
    plan = optimizer, _LEARNING_RATE, num_steps, batch_size
    fields = {"network": network.replace(params=None), "seen": seen, "held_out": (x, y)}
    return CriticState.start("mine", train_key, network.params, carry, *plan, **fields, bound=bound)


@fits_on_any_mesh
def step(
    state: CriticState, *, num_steps: int = 1, optimizer: training.Optimizer = None
) -> CriticState:
    """Take steps, up to the end of the planned run. ``optimizer`` is the one given to `init`."""
    return state.advance(state.loss, state.seen, optimizer, num_steps)


@fits_on_any_mesh
def result(state: CriticState) -> CriticFit:
    """What `mine` would return at this state."""
    run, (x, y), statistics = state.outcome(), state.held_out, state.state.carry[1]
    network = state.network.replace(params=run.state.params).with_state(statistics)

    def measure(key: Array, batch: PyTree) -> Variables:
        return _as_one_batch(network, Mode.MEASURE, key, batch)[1]

    def of_batch(*batch: Array) -> Array:
        return state.of_scores(_all_pairs(network, Mode.EVALUATE, None, batch))

    statistics = measured(measure, statistics, state.key, state.seen, state.batch_size)
    network, size = network.with_state(statistics), min(state.batch_size, len(x) // 2)
    evaluate = trace("bound", of_batch, x[:size], y[:size])
    value, error = _over_batches(evaluate, x, y, run.status, size)
    fit = CriticFit(value, error, -run.losses, network, status=run.status, num_steps=run.num_steps)
    return report("mine", fit, training.advice("mine"))


def _all_pairs(network: Network, mode: Mode, key: Array | None, batch: PyTree) -> Array:
    """``f(x_i, y_j)``. Under ``vmap``, what depends on one side alone is computed once a row."""

    def score(x: Array, y: Array) -> Array:
        return _as_scores(network.run(mode, key, x[None], y[None])[0], 1).reshape(())

    return jax.vmap(jax.vmap(score, (None, 0)), (0, None))(*batch)


def _as_one_batch(
    network: Network, mode: Mode, key: Array, batch: PyTree
) -> tuple[Array, Variables]:
    """`_all_pairs`, and the new state.

    All pairs share their statistics: those of matched pairs alone would give the answer away.
    """
    x, y = batch
    output, state = network.run(mode, key, jnp.repeat(x, len(y), 0), jnp.tile(y, (len(x), 1)))
    return _as_scores(output, len(x)), state


def _as_scores(output: Array, size: int) -> Array:
    if output.size != size**2:
        raise ValueError(
            f"critic returns shape {output.shape} for a batch of {size**2}. Return one score for "
            "each row."
        )
    return output.reshape(size, size)


@partial(callables.jit, static_argnames="size")
def _over_batches(
    bound: Traced, x: Array, y: Array, status: Array, size: int
) -> tuple[Array, Array]:
    count = len(x) // size
    # A batch takes rows from far apart, and so from every device.
    batches = [a[: count * size].reshape(size, count, -1).swapaxes(0, 1) for a in (x, y)]
    at_once = 1 if on_cpu() else rows_at_once(bound.program.width)
    values = map_batches(jax.vmap(lambda batch: bound(*batch)), batches, at_once)
    values *= inputs.nan_unless(has_answer(status), values.dtype)
    return values.mean(), values.std(ddof=1) / count**0.5


def _normal_scores(data: inputs.Numbers) -> Array:
    return samples.prepared(data).views.normal if inputs.on_host(data) else _on_device(data)


_on_device = kernels.jit(samples.normal_scores)
