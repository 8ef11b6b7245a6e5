"""Filtering, smoothing and decoding, for sequences in any of the forms that users hold them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import inputs, kernels, labels
from fejax._base.inputs import ArrayLike, Numbers
from fejax._base.results import Result
from fejax._base.sharding import is_spread, on_any_mesh
from fejax._base.solver import is_traced
from fejax.latent._engine import probabilities
from fejax.latent._engine.latent_model import as_probs, centred, in_order, names_of
from fejax.latent._engine.probabilities import Factored
from fejax.latent.hmm import chain
from fejax.latent.hmm.chain import Chain, Layout

_MOST_PADDED_STEPS = 2**27


class Beliefs(Result):
    """Distributions over the states. With several sequences, those are a first axis.

    Attributes:
        probs: Shape ``(time, k)``; zeros in padding, and where the data is impossible.
        free_energy: That of the whole path; at ``T = 1``, minus the log-likelihood.
    """

    probs: Array
    free_energy: Array


class Decoding(Result):
    """The most probable path. With several sequences, those are a first axis.

    Attributes:
        states: Shape ``(time,)``; −1 in padding, and if the data is impossible.
        log_prob: ``log p(path, data)``, which is minus the free energy at ``T = 0``.
    """

    states: Array
    log_prob: Array


class Sequences(NamedTuple):
    """Checked sequences.

    Attributes:
        values: Shape ``(lanes, time, columns)``.
        position: Each step's index in its sequence, or −1 for padding, shape ``(lanes, time)``.
        observed: Whether each step has an observation.
        is_valid: Whether traced lengths were in range.
    """

    values: Numbers
    position: Any
    observed: Any
    is_valid: Any

    def centred(self, family: Any) -> tuple["Sequences", Any]:
        """The sequences checked for a family, and the origin that was taken from them."""
        values, origin = centred(family, self.values, self.observed, self._require)
        return self._replace(values=values), origin

    def _require(self, name: str, values: np.ndarray, holds: Callable, advice: str) -> None:
        """`inputs.require`, which names a step as the user counts it, and not by its lane."""
        good = holds(values)
        if good.all():
            return
        lane, time, column = np.unravel_index(np.argmin(good), good.shape)
        starts = np.ravel(self.position)[: lane * values.shape[1] + time + 1] == 0
        raise ValueError(
            f"{name} has {values[lane, time, column]} in sequence {starts.sum() - 1}, step "
            f"{self.position[lane, time]}, column {column}, which {advice} To skip a step, "
            "pass mask."
        )


class Query(NamedTuple):
    """A chain with its data, and each answer about it in users' shapes.

    Attributes:
        is_valid: Whether each lane's data is.
        constant: A term of the free energy that the loss leaves out.
        factored: The likelihoods, if probabilities may be being differentiated.
        vanishing: The emissions' parameters that rule steps out when they are 0.
    """

    path: Chain
    layout: Layout
    temperature: Array
    is_valid: Any
    constant: Any
    factored: Factored | None
    vanishing: Array | None

    def log_prob(self) -> Array:
        """Minus the free energy."""
        value, _ = self._run(chain.free_energy, lambda *a: (chain.through_zeros(*a)[0], None))
        return -(value + self.constant) * self._check()

    def filtered(self) -> Beliefs:
        """See `filter`."""
        value, probs = self._run(chain.filtered, chain.through_zeros)
        return self._beliefs(value, probs, True)

    def smoothed(self) -> Beliefs:
        """See `smooth`."""
        value, probs = self._run(chain.smoothed, chain.smoothed_through_zeros)
        return self._beliefs(value, probs, value != jnp.inf)

    def decoded(self) -> Decoding:
        """See `viterbi`."""
        (states, loss), check = chain.best_path(self.path, self.layout), self._check()
        is_known = self._is_active() & (loss * check < jnp.inf)
        return Decoding(jnp.where(is_known, states, -1).T, -(loss + self.constant) * check)

    def answer(self, ask: Callable[["Query"], Any], is_single: bool) -> Any:
        """One of those, without the axis of sequences if there is only one."""
        return jax.tree.map(lambda leaf: leaf[0] if is_single else leaf, ask(self))

    def _run(self, passes: Callable[..., Any], through_zeros: Callable[..., Any]) -> tuple:
        value, steps, _ = chain.run(passes, self.path, self.layout, self.temperature)
        results = value, None if steps is None else self.layout.unfold(steps)
        if self.factored is None:
            return results
        probs, (loss, factors) = (self.path[:2], self.vanishing), self.factored
        args = self.path._replace(loss=loss), factors, self.temperature
        return probabilities.restored(results, partial(through_zeros, self.layout), probs, *args)

    def _beliefs(self, value: Array, probs: Array, is_possible: Any) -> Beliefs:
        check = self._check()
        probs = jnp.where((self._is_active() & is_possible)[:, None], probs, 0) * check
        return Beliefs(probs.transpose(2, 0, 1), (value + self.constant) * check)

    def _is_active(self) -> Array:
        return self.layout.unfold(self.path.position[:, None])[:, 0] >= 0

    def _check(self) -> Array:
        """1 for each lane whose input is valid, and NaN for the rest."""
        initial, transitions, loss, _ = self.path
        is_valid = self.is_valid & inputs.is_distribution(initial, -1).all()
        is_valid &= inputs.is_distribution(transitions, -1).all() & (self.temperature >= 0)
        is_real = self.layout.unfold(jnp.all(loss > -jnp.inf, 1, keepdims=True))[:, 0]
        return inputs.nan_unless(is_valid & jnp.all(is_real | ~self._is_active(), 0), loss.dtype)


def smooth(
    initial: ArrayLike,
    transitions: ArrayLike,
    log_likelihoods: ArrayLike,
    temperature: ArrayLike = 1.0,
    *,
    lengths: ArrayLike | None = None,
    parallel: bool | None = None,
) -> Beliefs:
    """Each step's marginal of the Gibbs distribution over paths, with loss ``−log p(path, data)``.

    Args:
        initial: The distribution of the first state, shape ``(k,)``.
        transitions: Shape ``(k, k)``; row ``i`` is the distribution of the state after ``i``.
        log_likelihoods: Shape ``(time, k)`` or ``(sequences, time, k)``, or a list of sequences.
            A missing observation is a row of zeros.
        temperature: 1 gives the posterior, and 0 the best path.
        lengths: The number of steps in each padded sequence.
        parallel: Whether to scan over time in parallel. By default accelerators do.

    Example:
        >>> sticky = [[0.9, 0.1], [0.1, 0.9]]
        >>> print(smooth([0.5, 0.5], sticky, [[0.0, 0.0], [0.0, -50.0]]).probs)
        [[0.9 0.1]
         [1.  0. ]]
    """
    given = initial, transitions, log_likelihoods, lengths
    return _of_likelihoods(Query.smoothed, given, temperature, parallel)


def filter(
    initial: ArrayLike,
    transitions: ArrayLike,
    log_likelihoods: ArrayLike,
    temperature: ArrayLike = 1.0,
    *,
    lengths: ArrayLike | None = None,
    parallel: bool | None = None,
) -> Beliefs:
    """Each state's distribution given the data up to it, with the arguments of `smooth`."""
    given = initial, transitions, log_likelihoods, lengths
    return _of_likelihoods(Query.filtered, given, temperature, parallel)


def viterbi(
    initial: ArrayLike,
    transitions: ArrayLike,
    log_likelihoods: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    parallel: bool | None = None,
) -> Decoding:
    """The most probable path, with the arguments of `smooth`: its ``T = 0`` case, ties broken."""
    given = initial, transitions, log_likelihoods, lengths
    return _of_likelihoods(Query.decoded, given, 0.0, parallel)


def state_labels(initial: Any, transitions: Any) -> labels.Labels:
    """The names of the states, if either argument gives them."""
    rows = labels.rows_of(transitions)
    return labels.of(initial) or (labels.of(transitions) if rows is None else tuple(rows))


def checked_chain(initial: Any, transitions: Any, k: int | None = None) -> tuple[Numbers, Numbers]:
    """The initial distribution and the transition matrix, converted and checked."""
    initial, transitions = labels.same_rows(initial=initial, transitions=transitions)
    transitions = labels.in_order("transitions", transitions, state_labels(initial, transitions))
    initial, transitions = as_probs("initial", initial), as_probs("transitions", transitions)
    k = k or initial.shape[-1]
    if initial.shape != (k,) or transitions.shape != (k, k):
        raise ValueError(
            f"initial has shape {initial.shape} and transitions {transitions.shape}. Pass ({k},) "
            f"and ({k}, {k}) for {k} states."
        )
    return initial, transitions


def _of_likelihoods(ask: Callable, given: tuple, temperature: Any, parallel: bool | None) -> Any:
    initial, transitions, log_likelihoods, lengths = given
    states = state_labels(initial, transitions)
    initial, transitions = checked_chain(initial, transitions)
    log_likelihoods = in_order("log_likelihoods", log_likelihoods, states)
    sequences, is_single = as_sequences(
        "log_likelihoods", log_likelihoods, lengths, None, width=len(initial)
    )
    if sequences.values.shape[-1] != len(initial):
        raise ValueError(
            f"log_likelihoods has {sequences.values.shape[-1]} values for each step, but there are "
            f"{len(initial)} states. Put the states on the last axis."
        )
    if isinstance(sequences.observed, np.ndarray):
        inputs.require(
            "log_likelihoods",
            sequences.values,
            lambda values: (values < np.inf) | ~sequences.observed[..., None],
            "is not allowed. Pass real numbers, or -inf for what is impossible.",
        )
    temperature = inputs.as_scalar("temperature", temperature)
    settings = ask, is_single, parallel, is_traced((initial, transitions))
    return _asked(initial, transitions, sequences, temperature, *settings)


@partial(kernels.jit, static_argnames=("ask", "is_single", "parallel", "may_vary"))
@on_any_mesh
def _asked(
    initial: Array,
    transitions: Array,
    sequences: Sequences,
    temperature: Array,
    ask: Callable[[Query], Any],
    is_single: bool,
    parallel: bool | None,
    may_vary: bool,
) -> Any:
    dtype = inputs.float_dtype(sequences.values, transitions)
    loss = -sequences.values.astype(dtype).T
    layout = Layout.of(loss.shape[1], len(loss), loss.shape[2], parallel)
    steps = layout.fold(loss).swapaxes(0, 1), layout.fold(sequences.position.T, -1)
    path = Chain(initial.astype(dtype), transitions.astype(dtype), *steps)
    factored = Factored(path.loss, jnp.ones_like(path.loss)) if may_vary else None
    query = Query(path, layout, temperature, sequences.is_valid, 0.0, factored, None)
    return query.answer(ask, is_single)


def as_sequences(
    name: str,
    data: Any,
    lengths: ArrayLike | None,
    mask: Any,
    *,
    pack: bool = False,
    width: int | None = None,
) -> tuple[Sequences, bool]:
    """The sequences, and whether there was only one.

    With ``pack``, short ones may share a lane. ``width`` is the number of columns, if it is known.
    """
    if _is_list_of_sequences(name, data, lengths, width):
        if lengths is not None:
            raise ValueError(f"lengths is not needed, since {name} is a list of sequences.")
        return _from_list(name, in_order(name, data, names_of(data)), mask, pack), False
    mask = labels.on_rows("mask", mask, labels.rows_of(data))
    if is_padded_table(data, lengths):
        lengths = labels.on_rows("lengths", lengths, labels.rows_of(data))
        mask = in_order("mask", mask, labels.columns_of(data))
    if labels.rows_of(lengths) is not None and np.ndim(mask) == 2:
        lengths, mask = labels.same_rows(lengths=lengths, mask=mask)
    values = inputs.as_array(name, data)
    given = np.shape(values)
    if len(given) == 2 and lengths is not None and np.ndim(lengths) == 1:
        values = values[..., None]
    if len(given) not in (1, 2, 3) or 0 in given:
        raise ValueError(
            f"{name} has shape {given}. Pass (time, columns), (sequences, time, columns) or a list."
        )
    is_single = values.ndim < 3
    values = values.reshape(1, len(values), -1) if is_single else values
    count, time, _ = values.shape
    lengths = np.full(count, time) if lengths is None else inputs.as_array("lengths", lengths)
    if np.size(lengths) != count or np.ndim(lengths) > 1:
        raise ValueError(
            f"lengths has shape {np.shape(lengths)}, but {name} of shape {given} is not that many "
            "sequences. Pass one length for each, or `np.split` joined sequences into a list."
        )

    def in_range(length: Any) -> Any:
        return (length >= 0) & (length <= time) & (length % 1 == 0)

    xp: Any = jnp if is_traced((lengths, mask)) or is_spread((lengths, mask)) else np
    lengths = xp.reshape(xp.asarray(lengths), count)
    inputs.require("lengths", lengths, in_range, f"is not a whole number from 0 to {time}.")
    position = xp.where(np.arange(time) < lengths[:, None], np.arange(time, dtype=np.int32), -1)
    observed = position >= 0
    if mask is not None:
        observed &= _as_mask(mask, (time,) if is_single else (count, time), xp)
    return Sequences(values, position, observed, in_range(lengths).all()), is_single


def is_padded_table(data: Any, lengths: Any) -> bool:
    """Whether it is a data frame with a sequence in each row, whose columns are then times."""
    return labels.columns_of(data) is not None and np.ndim(lengths) == 1


def _is_list_of_sequences(name: str, data: Any, lengths: Any, width: int | None) -> bool:
    """A list of arrays always is. Nested lists that form a rectangle can be read in two ways."""
    if not isinstance(data, (list, tuple)) or not data:
        return False
    if not isinstance(data[0], (list, tuple)):
        return np.ndim(data[0]) > 0
    if len({len(item) if hasattr(item, "__len__") else None for item in data}) > 1:
        return True
    count = len(data[0])
    if count <= 1 or np.ndim(data[0][0]) or lengths is not None:
        return False
    if width is None:
        raise ValueError(
            f"{name} is {len(data)} lists of {count} numbers, which may be {len(data)} sequences, "
            f"or one of {len(data)} steps with {count} columns. Pass `list(np.array({name}))` for "
            f"the first, or `np.array({name})` for the second."
        )
    return width == 1


def _as_mask(mask: Any, shape: tuple[int, ...], xp: Any) -> Any:
    mask = xp.asarray(inputs.as_array("mask", mask))
    if mask.shape not in (shape, (*shape, 1)):
        raise ValueError(f"mask has shape {mask.shape}. Pass {shape}: True for each observed step.")
    inputs.require("mask", mask, lambda m: (m == 0) | (m == 1), "is neither True nor False.")
    return mask.reshape(shape) != 0


def _from_list(name: str, data: Any, masks: Any, pack: bool) -> Sequences:
    xp: Any = jnp if is_traced((data, masks)) else np
    items = [xp.asarray(inputs.as_array(f"{name}[{i}]", item)) for i, item in enumerate(data)]
    items = [item[:, None] if item.ndim == 1 else item for item in items]
    lengths = np.array([len(item) if item.ndim else 0 for item in items])
    for i, item in enumerate(items):
        if item.ndim != 2 or item.shape[1:] != items[0].shape[1:] or not lengths.any():
            raise ValueError(
                f"{name}[{i}] has shape {item.shape}. Pass sequences of shape (time, columns), "
                "all with the same columns, and not all empty."
            )
    if masks is not None and len(masks) != len(items):
        raise ValueError(
            f"mask has {len(masks)} items. Pass one for each of {len(items)} sequences."
        )
    # The index of each cell's step among all the steps joined, or −1.
    firsts, time = np.cumsum(lengths) - lengths, lengths.max()
    steps = np.arange(lengths.sum()) - np.repeat(firsts, lengths)
    slots = _packed(lengths) if pack and lengths.mean() < time / 4 else time * np.arange(len(items))
    if slots.max() + time > max(_MOST_PADDED_STEPS, 4 * len(steps)):
        raise ValueError(
            f"{name} has {len(items)} sequences, and padding each to the longest, of {time} steps, "
            f"is refused above {_MOST_PADDED_STEPS:,} steps in all. Pass groups of like lengths."
        )
    index = np.full((slots.max() // time + 1) * time, -1)
    index[np.repeat(slots, lengths) + steps] = np.arange(len(steps))
    index = index.reshape(-1, time)
    observed = index >= 0
    if masks is not None:
        masks = [
            labels.on_rows("mask", mask, labels.rows_of(item))
            for mask, item in zip(masks, data, strict=True)
        ]
        joined = [_as_mask(mask, (len(item),), xp) for mask, item in zip(masks, items, strict=True)]
        observed = observed & xp.concatenate(joined)[index]
    position = np.where(index >= 0, steps[index], -1).astype(np.int32)
    return Sequences(xp.concatenate(items)[index], position, observed, np.True_)


def _packed(lengths: np.ndarray) -> np.ndarray:
    """Where each sequence starts if they fill lanes in turn, which wastes at most half."""
    time, slots, free = lengths.max(), [], 0
    for length in lengths:
        if free % time + length > time:
            free += -free % time
        slots.append(free)
        free += length
    return np.array(slots)
