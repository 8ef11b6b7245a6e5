"""The minibatch training loop that every method with a network runs.

A loss is ``loss(params, carry, key, batch) -> (value, (carry, metrics))``. ``carry`` is whatever
it keeps between steps, such as a moving average, and ``metrics`` is a pytree to record; either may
be ``None``. A step's randomness depends only on the key and the count in the state, so a fit that
is resumed from a saved state ends where an unbroken one does.

`TrainingRun` is the state behind every public ``init``, ``step`` and ``result`` of a network.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from fejax._base import callables, inputs, kernels, labels, progress
from fejax._base.callables import Traced, trace
from fejax._base.derivatives import undifferentiated
from fejax._base.inputs import PyTree
from fejax._base.numerics import is_traced
from fejax._base.records import Record, static
from fejax._base.sharding import spread_rows
from fejax._base.solver import Solution, Status, first_status
from fejax._base.stored import by_name

type Loss = Callable[[PyTree, PyTree, Array, PyTree], tuple[Array, tuple[PyTree, PyTree]]]
type Optimizer = optax.GradientTransformation | None
"""A user's optimiser, or None for `default_optimizer`."""

# The most steps in a call of the compiled kernel: enough to hide its dispatch.
_BLOCK = 128
# A loss has levelled off if the second half of the run made less than this share of its fall.
_LEVEL_SHARE = 0.05
# Under vmap, other generators draw from the first key alone, so blocks would change the result.
_GENERATOR = "threefry2x32"


@by_name
class TrainState(NamedTuple):
    """All that training needs to go on. ``num_skipped`` counts the steps that were not finite."""

    params: PyTree
    optimizer_state: optax.OptState
    carry: PyTree
    key: Array
    num_steps: Array
    num_skipped: Array


class Training(Solution):
    """A run of a set number of steps.

    It has converged if the loss has levelled off, and is invalid if most steps were not finite.

    Attributes:
        state: The last state.
        losses: The minibatch loss at each step.
        metrics: The loss's metrics, with one row for each step.
    """

    state: TrainState = dataclasses.field(repr=False)
    losses: Array
    metrics: PyTree


class TrainingRun(Record):
    """A run of a planned number of steps, which can be saved after any of them and resumed.

    It holds no optimiser, since optax's cannot be pickled: a user passes theirs to each step.

    Attributes:
        state: The weights, the optimiser's state and the key.
        history: The loss at each planned step; NaN for those still to come.
        name: The function that the run belongs to, for the bar and for errors.
        batch_size: The rows in a step.
        learning_rate: That of `default_optimizer`, or None if the optimiser is the user's.
    """

    state: TrainState = dataclasses.field(repr=False)
    history: Array
    name: str = static()
    batch_size: int = static()
    learning_rate: float | None = static(repr=False)

    @classmethod
    def start(
        cls,
        name: str,
        key: Array,
        params: PyTree,
        carry: PyTree,
        optimizer: Optimizer,
        learning_rate: float,
        num_steps: int,
        batch_size: int,
        **fields: Any,
    ) -> Self:
        """The run before its first step. ``fields`` are those that a subclass adds."""
        dtype = inputs.float_dtype(*jax.tree.leaves(params))
        history = jnp.asarray(np.full(inputs.as_count("num_steps", num_steps), np.nan, dtype))
        state = init(key, params, optimizer or default_optimizer(learning_rate, num_steps), carry)
        batch_size = inputs.as_count("batch_size", batch_size)
        return cls(state, history, name, batch_size, None if optimizer else learning_rate, **fields)

    @property
    def num_steps(self) -> Array:
        """The number of steps taken."""
        return self.state.num_steps

    @property
    def steps_left(self) -> Any:
        """The number of planned steps still to take."""
        taken = self.num_steps if is_traced(self.num_steps) else int(self.num_steps)
        return len(self.history) - taken

    @property
    def key(self) -> Array:
        return jax.random.wrap_key_data(self.state.key, impl=_GENERATOR)

    def advance(
        self, loss: Loss, data: PyTree, optimizer: Optimizer, num_steps: int, limit: Any = None
    ) -> Self:
        """The run after ``num_steps`` more steps; fewer at the plan's end or a traced ``limit``."""
        if (optimizer is None) == (self.learning_rate is None):
            given = "an optimizer" if optimizer is None else "no optimizer"
            raise ValueError(f"This {self.name} state was made with {given}. Pass `step` the same.")
        if self.learning_rate is not None:
            optimizer = default_optimizer(self.learning_rate, len(self.history))
        num_steps = min(inputs.as_count("num_steps", num_steps), len(self.history))
        limits = num_steps, self.steps_left, num_steps if limit is None else limit
        count: Any = jnp.min(jnp.asarray(limits)) if is_traced(limits) else min(limits)
        if not is_traced(count) and not (num_steps := count):
            return self
        state, (losses, _) = _take_steps(
            self.state, loss, optimizer, data, num_steps, count, self.batch_size, self.name
        )
        return self.replace(
            state=state, history=_record(self.history, self.num_steps, count, losses)
        )

    def outcome(self) -> Training:
        """The run so far. Its status is RUNNING while steps are left."""
        return _summarise(self.state, self.history, None)


def advice(solver: str) -> dict[Status, Callable[[], str]]:
    """What `report` should say about a `Training`."""
    return {
        Status.MAX_STEPS: lambda: (
            f"{solver} ended with its loss still falling. Raise num_steps, unless held-out data "
            "show that it is overfitting."
        ),
        Status.INVALID: lambda: (
            f"{solver} met a loss or gradient that was not finite in most steps. Check the data "
            "for NaN and infinity, or lower the optimizer's learning rate."
        ),
    }


def default_optimizer(learning_rate: float, num_steps: int) -> optax.GradientTransformation:
    """Adam, at a rate that falls to zero so that the last steps are free of minibatch noise."""
    schedule = optax.cosine_decay_schedule(learning_rate, inputs.as_count("num_steps", num_steps))
    return optax.adam(schedule, b2=0.99)


def as_table(name: str, data: PyTree) -> PyTree:
    """A pytree of finite arrays with the same number of rows. Integers stay integers."""

    def converted(column: Any) -> Any:
        numbers = inputs.as_data(name, column)
        inputs.require(name, numbers, np.isfinite, "is not finite. Drop or fill in that row.")
        return jnp.asarray(numbers)

    (data,) = labels.same_rows(**{name: data})
    data = jax.tree.map(converted, data, is_leaf=inputs.is_list_of_numbers)
    lengths = {column.shape[:1] for column in jax.tree.leaves(data)}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        raise ValueError(
            f"{name} has shapes {jax.tree.map(jnp.shape, data)}. Pass arrays that each have one "
            "row for each example."
        )
    return data


def plain_key(key: Array) -> Array:
    """A key of the one generator that training and evaluation use, from a key of any."""
    key = inputs.as_key(key)
    if jax.random.key_impl(key) == _GENERATOR:
        return key
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl=_GENERATOR)


def init(
    key: Array, params: PyTree, optimizer: optax.GradientTransformation, carry: PyTree = None
) -> TrainState:
    """The state before the first step."""
    if not hasattr(optimizer, "update"):
        raise ValueError(
            f"optimizer is a {type(optimizer).__name__}. Pass one such as `optax.adam(1e-3)`."
        )
    # Weakly typed leaves would change type in the first step, and compile the loop twice.
    params, carry = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), (params, carry))
    # Raw key data can be pickled and saved like any other array.
    key = jax.random.key_data(plain_key(key))
    return TrainState(params, optimizer.init(params), carry, key, jnp.int32(0), jnp.int32(0))


def step(
    state: TrainState, loss: Loss, optimizer: optax.GradientTransformation, batch: PyTree
) -> tuple[TrainState, tuple[Array, PyTree]]:
    """One update on ``batch``: the new state, and the loss and its metrics before the update.

    A step whose loss or gradient is not finite changes nothing but the counts.
    """
    return _update(loss, optimizer, state, _step_keys(state.key, state.num_steps)[1], batch)


def draw_batch(key: Array, data: PyTree, batch_size: int) -> PyTree:
    """Distinct rows, each as likely as any other. Leaves of equal length get the same rows."""
    return _take(data, _draw_rows(key, data, batch_size))


def train(
    state: TrainState,
    loss: Loss,
    optimizer: optax.GradientTransformation,
    data: PyTree,
    *,
    num_steps: int,
    batch_size: int,
    description: str,
) -> Training:
    """Take ``num_steps`` steps on random batches of ``data``, behind a progress bar.

    It works under ``jit`` and ``vmap``. If the data is sharded, so is each batch. Asking for a
    derivative raises an error, which like the bar is headed by ``description``.
    """
    num_steps = inputs.as_count("num_steps", num_steps)
    sizes = num_steps, num_steps, inputs.as_count("batch_size", batch_size)
    state, history = _take_steps(state, loss, optimizer, data, *sizes, description)
    return _summarise(state, *history)


def _take_steps(
    state: TrainState,
    loss: Loss,
    optimizer: optax.GradientTransformation,
    data: PyTree,
    num_steps: int,
    count: Any,
    batch_size: int,
    description: str,
) -> tuple[TrainState, PyTree]:
    """``count`` steps, and a record of ``num_steps``. They differ only if ``count`` is traced."""
    data = jax.tree.map(jnp.asarray, data)
    batch = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct((min(len(a), batch_size), *a.shape[1:]), a.dtype), data
    )
    key = jax.eval_shape(partial(jax.random.wrap_key_data, impl=_GENERATOR), state.key)
    update = trace("loss", partial(_update, loss, optimizer), state, key, batch)
    # Under jit, even a sum of constants is traced.
    if is_traced((update, state, data, count, state.num_steps + 0)):
        update, state, data = undifferentiated(description, (update, state, data))
        return _run_all(update, state, data, count, num_steps, batch_size)
    parts = []
    # In a product, each weight meets each row.
    for block in progress.paced(num_steps, update.program.width * batch_size, description):
        for start in block[::_BLOCK]:
            count = min(block.stop - start, _BLOCK)
            state, part = _run_block(update, state, data, count, batch_size)
            parts.append(jax.tree.map(itemgetter(slice(count)), jax.device_get(part)))
    return state, jax.tree.map(lambda *rows: np.concatenate(rows), *parts)


@kernels.jit
def _record(history: Array, first: Array, count: Array, losses: Array) -> Array:
    index = jnp.arange(len(history)) - first
    new = losses.at[index].get(mode="clip").astype(history.dtype)
    return jnp.where((index >= 0) & (index < count), new, history)


def _update(
    loss: Loss,
    optimizer: optax.GradientTransformation,
    state: TrainState,
    key: Array,
    batch: PyTree,
) -> tuple[TrainState, tuple[Array, PyTree]]:
    def of_params(params: PyTree) -> tuple[Array, tuple[PyTree, PyTree]]:
        # A line search must see the same noise at each point.
        return loss(params, state.carry, jax.random.clone(key), batch)

    (value, (carry, metrics)), grad = jax.value_and_grad(of_params, has_aux=True)(state.params)
    updates, optimizer_state = optax.with_extra_args_support(optimizer).update(
        grad,
        state.optimizer_state,
        state.params,
        value=value,
        grad=grad,
        value_fn=lambda params: of_params(params)[0],
    )
    is_finite = jnp.isfinite(value + optax.tree.sum(grad))
    new = optax.apply_updates(state.params, updates), optimizer_state, carry
    params, optimizer_state, carry = jax.tree.map(
        lambda a, b: lax.select(is_finite, jnp.asarray(a, b.dtype), b), new, state[:3]
    )
    num_steps, num_skipped = state.num_steps + 1, state.num_skipped + ~is_finite
    state = TrainState(params, optimizer_state, carry, state.key, num_steps, num_skipped)
    return state, (value, metrics)


def _step_keys(key: Array, count: Array) -> Array:
    """One key for a step's rows, and one for its loss."""
    key = jax.random.wrap_key_data(key, impl=_GENERATOR)
    return jax.random.split(jax.random.fold_in(key, count))


def _draw_rows(key: Array, data: PyTree, batch_size: int) -> dict[int, Array]:
    def rows(length: int) -> Array:
        # One row from each residue class, turned by a random offset: no sort and no repeat.
        laps = jax.random.randint(jax.random.clone(key), (batch_size + 1,), 0, length, jnp.int32)
        chosen = jnp.arange(batch_size) + batch_size * (laps[1:] % (length // batch_size))
        return (chosen + laps[0]) % length

    return {len(a): rows(len(a)) for a in jax.tree.leaves(data) if len(a) > batch_size}


def _take(data: PyTree, rows: dict[int, Array]) -> PyTree:
    return spread_rows(jax.tree.map(lambda a: a[rows[len(a)]] if len(a) in rows else a, data), data)


@partial(callables.jit, static_argnames="batch_size")
def _run_block(
    update: Traced, state: TrainState, data: PyTree, count: Array | int, batch_size: int
) -> tuple[TrainState, PyTree]:
    """``count`` steps, which is traced so that a short last block does not compile again."""
    keys = jax.vmap(partial(_step_keys, state.key))(state.num_steps + jnp.arange(_BLOCK))
    rows = jax.vmap(lambda key: _draw_rows(key, data, batch_size))(keys[:, 0])

    def advance(i: Array, carry: tuple[TrainState, PyTree]) -> tuple[TrainState, PyTree]:
        state, history = carry
        state, record = update(state, keys[i, 1], _take(data, {n: r[i] for n, r in rows.items()}))
        return state, jax.tree.map(lambda column, value: column.at[i].set(value), history, record)

    empty = jax.tree.map(lambda x: jnp.zeros((_BLOCK, *x.shape), x.dtype), update.outputs[1])
    return lax.fori_loop(0, count, advance, (state, empty))


@partial(callables.jit, static_argnames=("num_steps", "batch_size"))
def _run_all(
    update: Traced, state: TrainState, data: PyTree, count: Array, num_steps: int, batch_size: int
) -> tuple[TrainState, PyTree]:
    counts = jnp.clip(count - jnp.arange(0, num_steps, _BLOCK), 0, _BLOCK)
    state, parts = lax.scan(lambda s, n: _run_block(update, s, data, n, batch_size), state, counts)
    return state, jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[:num_steps], parts)


@kernels.jit
def _summarise(state: TrainState, losses: Array, metrics: PyTree) -> Training:
    window = max(len(losses) // 10, 1)
    finite = jnp.where(jnp.isfinite(losses), losses, jnp.nan)
    first, middle, last = finite[:5], finite[len(losses) // 2 :][:window], finite[-window:]
    noise = jnp.sqrt(jnp.nanmean(jnp.diff(finite[len(losses) // 2 :]) ** 2) / window)
    # A learning rate that decays flattens the end of any run, so the whole second half is judged.
    allowed = 4 * noise + _LEVEL_SHARE * jnp.abs(jnp.nanmean(first) - jnp.nanmean(last))
    is_level = (jnp.nanmean(middle) - jnp.nanmean(last) <= allowed) & (window > 4)
    status = first_status(
        (2 * state.num_skipped > state.num_steps, Status.INVALID),
        (state.num_steps < len(losses), Status.RUNNING),
        (jnp.isnan(last).all(), Status.INVALID),
        (is_level, Status.CONVERGED),
        default=Status.MAX_STEPS,
    )
    return Training(state, losses, metrics, status=status, num_steps=state.num_steps)
