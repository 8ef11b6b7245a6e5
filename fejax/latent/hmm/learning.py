"""The functions that fit a hidden Markov model: they pose `baum_welch.ChainProblem`."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from fejax._base import host, inputs, kernels
from fejax._base.inputs import ArrayLike
from fejax._base.numerics import is_traced, namespace
from fejax._base.platform import on_cpu
from fejax._base.sharding import fits_on_any_mesh
from fejax.latent._engine import fitting, observed_information, selection
from fejax.latent._engine.finishing import Fit
from fejax.latent._engine.fitting import FitRequest, OnlineState
from fejax.latent._engine.latent_model import names_of, shows_every_column, suits_numpy
from fejax.latent._engine.reading import Known
from fejax.latent._engine.selection import Selection
from fejax.latent.families.family import Family
from fejax.latent.hmm.baum_welch import FORBIDDEN, ChainProblem
from fejax.latent.hmm.inference import checked_chain
from fejax.latent.hmm.model import HMM, asks_for_stationary, joined, time_major
from fejax.latent.hmm.sequences import Sequences, as_sheet, is_padded_table

# Steps × states. A pass holds several arrays of this size.
_LARGEST_PASS = 2**28
# Transitions above this need no exact passes.
_SAFE = 1e-14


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
    covariates: Any = None,
    labels: Any = None,
    init: HMM | None = None,
    initial: ArrayLike | None = None,
    transitions: ArrayLike | None = None,
    fixed: Any = (),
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
        mask: True for each observed cell, or step. The others may hold anything.
        covariates: A row for each step, for `Regression`, which is then the default.
        labels: Each step's state where it is known, and else −1 or NaN; or names.
        init: The start, in place of ``num_starts`` starts from k-means++.
        initial: The first state's distribution in every start. Zeros stay zero. "stationary" ties
            it to the transitions.
        transitions: The transition matrix in every start. Zeros stay zero, and the starts are
            arranged to suit them.
        fixed: What keeps its starting value: "initial", "transitions", or as in `mixture.fit`.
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
    key = inputs.as_key(key)
    given, rules = (data, lengths, Known(mask, covariates, labels)), (initial, transitions, fixed)
    request = _request("hmm.fit", given, num_states, temperature, family, init, rules, parallel)
    return fitting.fit(key, request, num_starts, max_steps, tol)


@fits_on_any_mesh
def select(
    key: Array,
    data: Any,
    candidates: Any,
    temperature: ArrayLike = 1.0,
    *,
    family: Family | None = None,
    lengths: ArrayLike | None = None,
    mask: Any = None,
    covariates: Any = None,
    labels: Any = None,
    initial: str | None = None,
    num_starts: int = 10,
    max_steps: int = 1000,
    tol: ArrayLike = 1e-9,
    parallel: bool | None = None,
) -> Selection:
    """`fit` each number of states in ``candidates``, in one compilation, and compare by BIC."""
    key, sizes = inputs.as_key(key), selection.as_candidates(candidates)
    if initial is not None and not asks_for_stationary(initial):
        raise ValueError("initial suits only one number of states. Pass 'stationary', or None.")
    given, rules = (data, lengths, Known(mask, covariates, labels)), (initial, None, ())
    request = _request("hmm.select", given, max(sizes), temperature, family, None, rules, parallel)
    return selection.select(key, request, sizes, num_starts, max_steps, tol)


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
    covariates: Any = None,
    labels: Any = None,
    init: HMM | None = None,
    initial: ArrayLike | None = None,
    transitions: ArrayLike | None = None,
    fixed: Any = (),
    num_starts: int = 10,
    parallel: bool | None = None,
) -> OnlineState:
    """The state of online EM from a first batch of sequences, with the arguments of `fit`."""
    key = inputs.as_key(key)
    given, rules = (data, lengths, Known(mask, covariates, labels)), (initial, transitions, fixed)
    request = _request("hmm.init", given, num_states, temperature, family, init, rules, parallel)
    return fitting.init(key, request, num_starts)


@fits_on_any_mesh
def step(
    state: OnlineState,
    data: Any,
    *,
    lengths: ArrayLike | None = None,
    mask: Any = None,
    covariates: Any = None,
    labels: Any = None,
    rate: ArrayLike | None = None,
    parallel: bool | None = None,
) -> OnlineState:
    """One step of online EM on a batch of sequences; ``rate`` is as in `mixture.step`."""
    known = {"lengths": lengths, "mask": mask, "covariates": covariates, "labels": labels}
    problem, origin = _batch(state.params, data, state.temperature, parallel, **known)
    return fitting.step(state, problem, origin, rate)


@observed_information.problem_for.register
def _batch(
    model: HMM, data: Any, temperature: Any = 1.0, parallel: Any = None, **options: Any
) -> tuple[ChainProblem, Any]:
    """The problem of further sequences for a model, and the origin taken from them."""
    _, _, table, sequences, _ = model._read(data, "step", **options)
    problem, _ = _problem(table.family, sequences, temperature, None, (None, None), parallel)
    return problem, table.origin


def _request(
    name: str,
    given: tuple,
    k: int,
    temperature: Any,
    family: Any,
    init: Any,
    rules: tuple,
    parallel: Any,
) -> FitRequest:
    (data, lengths, known), (initial, transitions, fixed) = given, rules
    k, is_padded = inputs.as_count("num_states", k), is_padded_table(data, lengths)
    ordered, family = fitting.matched(None if is_padded else data, family, init, known.covariates)
    data, width = (
        data if is_padded else ordered,
        init.width(data) if isinstance(init, HMM) else None,
    )
    sheet, sequences, _ = as_sheet(data, lengths, known, family, pack=True, width=width)
    start = fitting.checked_start(init, HMM, family, k, sheet.cells.shape[-1])
    is_tied = asks_for_stationary(initial)
    rules = _checked_rules(None if is_tied else initial, transitions, k, init)
    is_tied |= init is not None and init.is_stationary
    has_value = dict(zip(("initial", "transitions"), (p is not None for p in rules), strict=True))
    own = ("transitions",) if is_tied else tuple(has_value)
    fixed = fitting.as_fixed(fixed, family, k, own, lambda name: start or has_value.get(name))
    table = sheet.read(family, k, purpose="fit")
    sequences = sequences.holding(table)
    problem, is_small = _problem(table.family, sequences, temperature, k, rules, parallel)
    # Learnt transitions have a floor, which only a temperature below 1 takes out of range.
    is_warm = isinstance(temperature, (int, float)) and temperature >= 1
    first = jax.tree.leaves((rules[1], start and start.transitions))
    is_safe = is_warm and not is_traced(first) and all(np.asarray(p).min() > _SAFE for p in first)
    # Known labels already say which state is which.
    is_constrained = known.labels is None and any(
        is_traced(p) or np.asarray(p).min() < FORBIDDEN for p in jax.tree.leaves(rules)
    )
    problem = problem.replace(
        can_underflow=not is_safe,
        is_constrained=is_constrained,
        starts_stationary=is_tied,
        fixed=fixed,
    )
    names, sizes = (names_of(ordered), table.classes), (sequences.observed.size, is_small)
    return FitRequest(name, problem, table.origin, k, start, *names, *sizes)


def _checked_rules(initial: Any, transitions: Any, k: int, init: Any) -> tuple:
    """The first state's distribution and the transitions of every start, each checked or None."""
    if initial is None and transitions is None:
        return None, None
    if init is not None:
        raise ValueError("init already has initial and transitions. Change them with `replace`.")
    uniform = np.full((k, k), 1 / k)
    first, later = checked_chain(
        uniform[0] if initial is None else initial,
        uniform if transitions is None else transitions,
        k,
    )
    return None if initial is None else first, None if transitions is None else later


def _problem(
    family: Family,
    sequences: Sequences,
    temperature: Any,
    k: int | None,
    start: tuple,
    parallel: Any,
) -> tuple[ChainProblem, bool]:
    """The problem, and whether it is padded. A later batch has no ``k``."""
    observed = sequences.observed
    count = observed.sum() if isinstance(observed, np.ndarray) else observed.size
    if k is not None and k > count:
        raise ValueError(
            f"num_states = {k} is more than the {count} observed steps of data. Fit "
            "fewer, or put time on the axis before the columns."
        )
    if k is not None and observed.size * k > _LARGEST_PASS and on_cpu():
        raise ValueError(
            f"data has {observed.size:,} steps, with padding, and a fit of {k} states is "
            f"refused above {_LARGEST_PASS:,} steps × states. Pass batches to `hmm.step`."
        )
    temperature = inputs.as_scalar("temperature", temperature)
    padded, is_first = sequences.padded(), k is not None
    values = (padded or sequences).values
    is_plain = padded is not None and is_first and not jax.tree.leaves(start)
    is_cheap = is_plain and suits_numpy(family, values.shape[-1], values.size)
    args = family, padded or sequences, temperature, start, is_first, parallel
    return host.run(_prepared, is_cheap, *args), padded is not None


@partial(kernels.jit, static_argnames=("is_first", "parallel"))
def _prepared(
    family: Family,
    sequences: Sequences,
    temperature: Array,
    start: tuple,
    is_first: bool,
    parallel: Any,
) -> ChainProblem:
    dtype = inputs.float_dtype(sequences.values)
    columns, observed, is_valid = time_major(sequences, family, dtype)
    total, position = observed.sum().astype(dtype), sequences.position.T
    weights, is_valid = observed / total, is_valid.all() & (total > 0) & (temperature >= 0)
    if is_first:
        is_valid &= shows_every_column(family, joined(columns), joined(weights))
        family = family.prepare(joined(columns).T, joined(weights))
    family, temperature, (initial, transitions) = jax.tree.map(
        lambda leaf: namespace(columns).asarray(leaf, dtype), (family, temperature, start)
    )
    for probs in jax.tree.leaves((initial, transitions)):
        is_valid &= inputs.is_distribution(probs, -1).all()
    steps = columns, weights, position, position
    return ChainProblem(
        temperature, total, is_valid, family, *steps, initial, transitions, parallel
    )
