"""Fitting a hidden Markov model, to all of the sequences at once or a batch at a time."""

from typing import Any

import jax
import numpy as np
from jax import Array

from fejax._base import inputs
from fejax._base.inputs import ArrayLike
from fejax._base.sharding import fits_on_any_mesh
from fejax._base.solver import is_traced, report
from fejax.latent import fitting, online
from fejax.latent.family import Family
from fejax.latent.fitting import Fit
from fejax.latent.hmm.inference import checked_chain
from fejax.latent.hmm.model import HMM
from fejax.latent.hmm.problem import FORBIDDEN, pose
from fejax.latent.hmm.sequences import as_sequences, is_padded_table
from fejax.latent.model import matched, named


@fits_on_any_mesh
def fit(
    key: Array,
    data: Any,
    num_states: int,
    temperature: ArrayLike = 1.0,
    *,
    family: Family | None = None,
    lengths: ArrayLike | None = None,
    mask: Any = None,
    init: HMM | None = None,
    initial: ArrayLike | None = None,
    transitions: ArrayLike | None = None,
    num_starts: int = 10,
    max_steps: int = 1000,
    tol: ArrayLike = 1e-9,
    parallel: bool | None = None,
) -> Fit:
    """Minimise ``min_q E_q[−log p(path, data)] − T·H(q)`` over an `HMM`, by EM (Baum-Welch).

    Args:
        key: A PRNG key, for the starts.
        data: One sequence, ``(time, columns)`` or ``(time,)``; several, padded to
            ``(sequences, time, columns)``; or a list of arrays. Lists of numbers, all of one
            length, could be sequences or steps: they are refused unless ``init`` or ``lengths``
            tells which.
        num_states: ``k``.
        temperature: 1 is EM, and 0 is Viterbi training.
        family: The kind of emission. The default is that of ``init``, or else `Gaussian()`.
        lengths: The number of steps in each padded sequence.
        mask: False for each step whose observation is missing; its data may then be NaN.
        init: The start, in place of ``num_starts`` starts from k-means++.
        initial: The first state's distribution in every start. Zeros stay zero.
        transitions: The transition matrix in every start. Zeros stay zero, and the starts are
            arranged to suit them.
        num_starts: As in `mixture.fit`.
        max_steps: The step limit.
        tol: As in `mixture.fit`.
        parallel: Whether to scan over time in parallel. By default accelerators do.

    Example:
        >>> import jax
        >>> from fejax.latent import Poisson
        >>> result = fit(jax.random.key(0), [1, 2, 0, 1, 30, 28, 32, 30], 2, family=Poisson())
        >>> print(result.params.components[:, 0].round(2))
        [ 1. 30.]
    """
    key, (data, family, columns) = inputs.as_key(key), _matched(data, lengths, family, init)
    problem, start, origin, k = _pose(
        data, num_states, temperature, family, lengths, mask, init, initial, transitions, parallel
    )
    result = fitting.search("hmm.fit", key, problem, start, origin, k, num_starts, max_steps, tol)
    report("hmm.fit", result, fitting.explanations("hmm.fit", problem.family))
    fitting.warn_of_collapse("hmm.fit", result)
    return named(result, columns)


@fits_on_any_mesh
def init(
    key: Array,
    data: Any,
    num_states: int,
    temperature: ArrayLike = 1.0,
    *,
    family: Family | None = None,
    lengths: ArrayLike | None = None,
    mask: Any = None,
    init: HMM | None = None,
    initial: ArrayLike | None = None,
    transitions: ArrayLike | None = None,
    num_starts: int = 10,
    parallel: bool | None = None,
) -> online.State:
    """The state of online EM from a first batch of sequences, with the arguments of `fit`."""
    key, (data, family, columns) = inputs.as_key(key), _matched(data, lengths, family, init)
    problem, start, origin, k = _pose(
        data, num_states, temperature, family, lengths, mask, init, initial, transitions, parallel
    )
    state = online.init("hmm.init", key, problem, start, origin, k, num_starts)
    return named(state, columns)


@fits_on_any_mesh
def step(
    state: online.State,
    data: Any,
    *,
    lengths: ArrayLike | None = None,
    mask: Any = None,
    rate: ArrayLike | None = None,
    parallel: bool | None = None,
) -> online.State:
    """One step of online EM on a batch of sequences; ``rate`` is as in `mixture.step`."""
    sequences, _ = state.params.sequences(data, lengths, mask)
    family = state.params.checked(sequences.values.shape[-1]).family
    problem, origin = pose(family, sequences, state.temperature, None, (None, None), parallel)
    return online.step(state, problem, origin, online.as_rate(rate))


def _matched(data: Any, lengths: Any, family: Any, init: Any) -> tuple:
    return (data, family, None) if is_padded_table(data, lengths) else matched(data, family, init)


def _pose(
    data: Any,
    num_states: int,
    temperature: Any,
    family: Any,
    lengths: Any,
    mask: Any,
    init: Any,
    initial: Any,
    transitions: Any,
    parallel: bool | None,
) -> tuple:
    width = init.width(data) if isinstance(init, HMM) else None
    sequences, _ = as_sequences("data", data, lengths, mask, pack=True, width=width)
    k, given = inputs.as_count("num_states", num_states), (initial, transitions)
    if init is not None and (initial is not None or transitions is not None):
        raise ValueError("init already has initial and transitions. Change them with `replace`.")
    if initial is not None or transitions is not None:
        uniform = np.full((k, k), 1 / k)
        filled = (a if b is None else b for a, b in zip((uniform[0], uniform), given, strict=True))
        initial, transitions = (
            None if b is None else a
            for a, b in zip(checked_chain(next(filled), next(filled), k), given, strict=True)
        )
    family, start = fitting.family_and_start(
        family, init, HMM, k, sequences.values, sequences.observed
    )
    problem, origin = pose(family, sequences, temperature, k, (initial, transitions), parallel)
    # Learnt transitions have a floor, which only a temperature below 1 takes out of range.
    is_warm = isinstance(temperature, (int, float)) and temperature >= 1
    is_safe = is_warm and init is None and transitions is None
    rules = jax.tree.leaves((initial, transitions))
    is_constrained = any(is_traced(p) or np.asarray(p).min() < FORBIDDEN for p in rules)
    return (
        problem.replace(can_underflow=not is_safe, is_constrained=is_constrained),
        start,
        origin,
        k,
    )
