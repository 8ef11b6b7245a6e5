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
from fejax._base.numerics import is_traced
from fejax._base.results import Result
from fejax._base.sharding import on_any_mesh
from fejax.latent._engine import probabilities, row_queries
from fejax.latent._engine.latent_model import as_probs, in_order
from fejax.latent._engine.probabilities import Factored
from fejax.latent.hmm import chain
from fejax.latent.hmm.chain import Chain, Layout
from fejax.latent.hmm.sequences import Sequences, as_sequences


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
        initial, transitions, loss, *_ = self.path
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
    sequences, lanes = as_sequences("log_likelihoods", log_likelihoods, lengths, width=len(initial))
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
    settings = ask, lanes.is_single, parallel, is_traced((initial, transitions))
    padded = sequences.padded(initial, transitions, temperature)
    answer = _asked(initial, transitions, padded or sequences, temperature, *settings)
    shape = sequences.position.shape[lanes.is_single :]
    return row_queries.trimmed(answer, *shape) if padded else answer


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
