"""Filtering, smoothing and decoding, from the log-likelihoods of any emission model."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import inputs, kernels, labels
from fejax._base.inputs import ArrayLike, Numbers
from fejax._base.results import Result
from fejax._base.sharding import on_any_mesh
from fejax._base.solver import is_traced
from fejax.latent import zeros
from fejax.latent.hmm import chain
from fejax.latent.hmm.sequences import Sequences, as_sequences
from fejax.latent.model import as_probs, in_order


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
    return _ask("smoothed", initial, transitions, log_likelihoods, temperature, lengths, parallel)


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
    return _ask("filtered", initial, transitions, log_likelihoods, temperature, lengths, parallel)


def viterbi(
    initial: ArrayLike,
    transitions: ArrayLike,
    log_likelihoods: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    parallel: bool | None = None,
) -> Decoding:
    """The most probable path, with the arguments of `smooth`: its ``T = 0`` case, ties broken."""
    return _ask("path", initial, transitions, log_likelihoods, 0.0, lengths, parallel)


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


def _ask(
    wanted: str,
    initial: Any,
    transitions: Any,
    log_likelihoods: Any,
    temperature: Any,
    lengths: Any,
    parallel: bool | None,
) -> Any:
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
    settings = wanted, is_single, parallel, is_traced((initial, transitions))
    return _answer(initial, transitions, sequences, temperature, *settings)


@partial(kernels.jit, static_argnames=("wanted", "is_single", "parallel", "may_vary"))
@on_any_mesh
def _answer(
    initial: Array,
    transitions: Array,
    sequences: Sequences,
    temperature: Array,
    wanted: str,
    is_single: bool,
    parallel: bool | None,
    may_vary: bool,
) -> Any:
    dtype = inputs.float_dtype(sequences.values, transitions)
    loss = -sequences.values.astype(dtype).T
    layout = chain.Layout.of(loss.shape[1], len(loss), loss.shape[2], parallel)
    steps = layout.fold(loss).swapaxes(0, 1), layout.fold(sequences.position.T, -1)
    path = chain.Chain(initial.astype(dtype), transitions.astype(dtype), *steps)
    has_zeros = jnp.any(initial == 0) | jnp.any(transitions == 0)
    factored = (has_zeros, path.loss, jnp.ones_like(path.loss)) if may_vary else None
    return answer(path, layout, sequences.is_valid, temperature, 0.0, wanted, is_single, factored)


def answer(
    path: chain.Chain,
    layout: chain.Layout,
    is_valid: Any,
    temperature: Array,
    constant: Any,
    wanted: str,
    is_single: bool,
    factored: tuple[Array, Array, Array] | None,
) -> Any:
    """What is ``wanted`` of a chain, in users' shapes. ``constant`` adds to the free energy.

    If probabilities may be differentiated, ``factored`` says whether any is 0, and holds the
    likelihoods as a loss and a factor.
    """
    is_valid &= inputs.is_distribution(path.initial, -1).all() & (temperature >= 0)
    is_valid &= inputs.is_distribution(path.transitions, -1).all()
    is_active = layout.unfold(path.position[:, None])[:, 0] >= 0
    is_real = layout.unfold(jnp.all(path.loss > -jnp.inf, 1, keepdims=True))[:, 0]
    is_valid &= jnp.all(is_real | ~is_active, 0)
    check = inputs.nan_unless(is_valid, path.loss.dtype)
    result: Any
    if wanted == "path":
        states, loss = chain.best_path(path, layout)
        is_known = is_active & (loss * check < jnp.inf)
        result = Decoding(jnp.where(is_known, states, -1).T, -(loss + constant) * check)
    else:
        free_energy, steps, _ = chain.run(path, layout, temperature, wanted)
        steps = None if steps is None else layout.unfold(steps)
        if factored is not None:
            has_zeros, loss, factors = factored
            change = partial(chain.through_zeros, wanted, layout)
            arguments = path._replace(loss=loss), factors, temperature
            free_energy, steps = zeros.restored((free_energy, steps), change, has_zeros, *arguments)
        result = (free_energy + constant) * check
        if steps is not None:
            is_known = is_active & ((free_energy != jnp.inf) | (wanted == "filtered"))
            probs = jnp.where(is_known[:, None], steps, 0) * check
            result = Beliefs(probs.transpose(2, 0, 1), result)
    return jax.tree.map(lambda leaf: leaf[0], result) if is_single else result
