"""A hidden Markov model, and what can be asked of it."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import inputs, kernels, labels
from fejax._base.blocks import blocked_map
from fejax._base.inputs import ArrayLike
from fejax._base.numerics import namespace
from fejax._base.platform import materialised, on_cpu
from fejax._base.records import static
from fejax._base.results import per_member
from fejax._base.sharding import on_any_mesh, spread_rows
from fejax.latent._engine import partly_known, probabilities, reading, row_queries
from fejax.latent._engine.latent_model import (
    LatentModel,
    Statistics,
    in_support,
    padded_components,
    with_active,
)
from fejax.latent._engine.probabilities import Factored
from fejax.latent._engine.reading import Known, Sheet, Table
from fejax.latent.families.family import checked_family
from fejax.latent.families.gaussian import Gaussian
from fejax.latent.families.hooks import without_unused
from fejax.latent.hmm import chain, stationary
from fejax.latent.hmm.chain import Chain, Layout
from fejax.latent.hmm.inference import Beliefs, Decoding, Query, checked_chain
from fejax.latent.hmm.sequences import Lanes, Sequences, as_sheet, is_padded_table


class HMM(LatentModel):
    """A Markov chain of states, each of which emits a row from its own component.

    Methods take ``data``, ``lengths``, ``mask``, ``covariates``, ``labels`` and ``parallel`` as
    `fit` does.

    Attributes:
        initial: The distribution of the first state, shape ``(k,)``, or "stationary".
        transitions: Shape ``(k, k)``; row ``i`` is the distribution of the state after ``i``.
        components: The family's parameters.
        family: A `Family`.
        is_stationary: Whether a fit ties ``initial`` to the transitions.

    Example:
        >>> from fejax.latent import Poisson
        >>> model = HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], [1.0, 10.0], Poisson())
        >>> print(model.viterbi([0, 2, 1, 12, 4, 9]).states)
        [0 0 0 1 1 1]
    """

    initial: Any
    transitions: Any
    components: Any
    family: Any = dataclasses.field(default=Gaussian())
    is_stationary: bool = static(default=False, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        if asks_for_stationary(self.initial):
            k = np.shape(self.transitions)[-1]
            _, transitions = checked_chain(np.full(k, 1 / k), self.transitions)
            vars(self).update(initial=stationary.distribution(transitions), is_stationary=True)

    @property
    def sweep_shape(self) -> tuple[int, ...]:
        return np.shape(self.initial)[:-1]

    def probabilities(self) -> dict[str, Array]:
        return {"initial": self.initial, "transitions": self.transitions}

    def _learnt_probabilities(self) -> dict[str, Array]:
        return {"transitions": self.transitions} if self.is_stationary else self.probabilities()

    def constrained(self, old: Self) -> Self:
        model = LatentModel.constrained(self, old)
        if not self.is_stationary:
            return model
        return model.replace(initial=stationary.distribution(model.transitions))

    def checked(self, num_columns: int | None = None) -> Self:
        initial, transitions = checked_chain(self.initial, self.transitions)
        states = (labels.rows_of(probs) for probs in self.probabilities().values())
        index = next((rows for rows in states if rows is not None), None)
        components = labels.on_rows("components", self.components, index)
        model = self.replace(initial=initial, transitions=transitions, components=components)
        return LatentModel.checked(model, num_columns)

    def _read(
        self, data: Any, purpose: str, lengths: Any = None, **known: Any
    ) -> tuple[Self, Sheet, Table, Sequences, Lanes]:
        """The checked model, and data for it."""
        model = self
        if not is_padded_table(data, lengths):
            data = self.matched(data)
            model = self.for_columns(data)
        given = data, lengths, Known(**known), checked_family(model.family)
        sheet, sequences, lanes = as_sheet(*given, width=model.width(data))
        model = model.checked(sheet.cells.shape[-1])
        table = sheet.read(model.family, model.num_components, self.classes, purpose=purpose)
        return model.replace(family=table.family), sheet, table, sequences.holding(table), lanes

    def width(self, data: Any) -> int | None:
        """How many columns a step has, if the family says and nested lists leave it in doubt."""
        if not isinstance(data, (list, tuple)):
            return None
        return checked_family(self.family)._columns_in(self.checked().components)

    def step_loss(self, columns: Array) -> Array:
        """`loss`, a block at a time, for ``columns`` of shape ``(d, time, lanes)``."""
        flat = columns.reshape(len(columns), -1)
        return blocked_map(self.loss, flat, self.block_rows(len(columns)))

    def chain(self, loss: Array, observed: Array, position: Array) -> Chain:
        """The loss of each path, from the `step_loss`."""
        num_active = partly_known.num_active(self.family)
        if num_active is not None:  # A spare state stays impossible where nothing is observed.
            observed |= ~partly_known.active(self.family, len(loss))[:, None, None]
        loss = jnp.where(observed, loss.reshape(-1, *position.shape), 0)
        return Chain(self.initial, self.transitions, loss.swapaxes(0, 1), position, num_active)

    def maximise(self, statistics: Statistics) -> Self:
        """The M-step: probabilities in proportion to their counts, and the family's own."""
        probs = jax.tree.map(probabilities.maximise, statistics.latent, self.probabilities())
        if self.is_stationary:
            counts = statistics.latent["initial"], statistics.latent["transitions"]
            is_held = self._is_held("transitions")
            probs["transitions"] = stationary.improved(self.transitions, *counts, is_held)
        components = self._fitted_components(statistics)
        return self.replace(components=components, **probs).constrained(self)

    @per_member
    def log_prob(self, data: Any, **options: Any) -> Array:
        """The log-likelihood of each sequence."""
        return self._of_sequences(Query.log_prob, data, 1.0, **options)

    @per_member
    def filter(self, data: Any, temperature: ArrayLike = 1.0, **options: Any) -> Beliefs:
        """Each state's distribution, given the data up to it."""
        return self._of_sequences(Query.filtered, data, temperature, **options)

    @per_member
    def smooth(self, data: Any, temperature: ArrayLike = 1.0, **options: Any) -> Beliefs:
        """Each state's distribution, given the whole sequence."""
        return self._of_sequences(Query.smoothed, data, temperature, **options)

    @per_member
    def viterbi(self, data: Any, **options: Any) -> Decoding:
        """The most probable path."""
        return self._of_sequences(Query.decoded, data, 0.0, **options)

    @per_member
    def impute(self, data: Any, mask: Any = None, *, parallel: Any = None, **options: Any) -> Any:
        """The data, in its own form, with each missing cell's mean given its whole sequence.

        A category is filled with the most probable. Without ``mask``, NaN marks what is missing.
        """
        if mask is None:
            ordered = data if is_padded_table(data, options.get("lengths")) else self.matched(data)
            is_list = isinstance(ordered, (list, tuple)) and np.ndim(ordered[0])
            mask = (
                list(map(reading.observed_in, ordered)) if is_list else reading.observed_in(ordered)
            )
        model, sheet, table, _, lanes = self._read(data, "impute", mask=mask, **options)
        shares = self.smooth(data, mask=mask, parallel=parallel, **options).probs
        means = row_queries.imputed(model, table.values, table.origin, shares)
        return lanes.restored(sheet._replace(rows=None).filled(table, means), data)

    @per_member
    def sample(self, key: Array, length: int, *, covariates: Any = None) -> tuple[Any, Array]:
        """One sequence of shape ``(length, columns)``, and its states."""
        length, model = inputs.as_count("length", length), self.checked()
        covariates = reading.as_covariates(covariates, length, model.family)
        rows, states = _sample(model, inputs.as_key(key), length, covariates)
        return reading.decoded(model.family, rows), states

    def _of_sequences(
        self,
        ask: Callable[[Query], Any],
        data: Any,
        temperature: ArrayLike,
        *,
        parallel: bool | None = None,
        **options: Any,
    ) -> Any:
        model, _, table, sequences, lanes = self._read(data, "query", **options)
        temperature = inputs.as_scalar("temperature", temperature)
        settings = ask, lanes.is_single, parallel, model.may_vary()
        if not (padded := sequences.padded(model, temperature)):
            return _asked(model, sequences, table.origin, temperature, *settings)
        k, shape = model.num_components, padded.values.shape[::-1]
        if model.family._is_built_in:
            slots = padded_components(model.family, k, shape)
            model = model.resized(slots).replace(family=with_active(model.family, k))
        answer = _asked(model, padded, table.origin, temperature, *settings)
        return row_queries.trimmed(answer, *sequences.position.shape[lanes.is_single :], k)


def asks_for_stationary(initial: Any) -> bool:
    """Whether ``initial`` is the word "stationary"."""
    if isinstance(initial, str) and initial != "stationary":
        raise ValueError(
            f"initial = {initial!r} is not known. Pass 'stationary', or probabilities."
        )
    return isinstance(initial, str)


def time_major(sequences: Sequences, family: Any, dtype: Any) -> tuple[Array, Array, Array]:
    """Columns ``(d, time, lanes)`` with gaps filled, what is observed, and each lane's validity."""
    if namespace(sequences.values) is jnp:  # XLA would spend seconds folding sums of constants.
        sequences = materialised(spread_rows(sequences, sequences.values))
    columns, observed = sequences.values.astype(dtype).T, sequences.observed.T
    is_valid = (in_support(family, columns) | ~observed).all(0) & sequences.is_valid
    filled = without_unused(joined(columns), joined(observed), partly_known.has_gaps(family))
    return filled.reshape(columns.mT.shape).mT, observed, is_valid


def joined(steps: Array) -> Array:
    """``(..., time, lanes)`` with the lanes end to end, which keeps each on its own device."""
    return steps.mT.reshape(*steps.shape[:-2], -1)


@partial(kernels.jit, static_argnames=("ask", "is_single", "parallel", "may_vary"))
@on_any_mesh
def _asked(
    model: HMM,
    sequences: Sequences,
    origin: Array | None,
    temperature: Array,
    ask: Callable[[Query], Any],
    is_single: bool,
    parallel: bool | None,
    may_vary: bool,
) -> Any:
    dtype = inputs.float_dtype(sequences.values, model.transitions)
    model = model.with_dtype(dtype).shifted(origin, -1)
    columns, observed, is_valid = time_major(sequences, model.family, dtype)
    is_padded = partly_known.num_active(model.family) is not None
    layout = Layout.of(len(observed), model.num_components, observed.shape[1], parallel, is_padded)
    position = layout.fold(sequences.position.T, -1)
    each = model.family._constants(jnp.moveaxis(columns, 0, -1))
    constant = jnp.sum(each * observed, 0) if each.ndim else each * observed.sum(0, dtype)
    columns, observed, factored = layout.fold(columns), layout.fold(observed, False), None
    path = model.chain(model.step_loss(columns), observed, position)
    vanishing = model.family._vanishing(model.components)
    if may_vary and vanishing is None:
        factored = Factored(path.loss, jnp.ones_like(path.loss))
    elif may_vary:
        flat = model.factored(columns.reshape(len(columns), -1)).where(observed.reshape(1, -1))
        factored = Factored(*(a.reshape(-1, *position.shape).swapaxes(0, 1) for a in flat))
    query = Query(path, layout, temperature, is_valid, constant, factored, vanishing)
    return query.answer(ask, is_single)


@partial(kernels.jit, static_argnames="length")
def _sample(model: HMM, key: Array, length: int, covariates: Array) -> tuple[Array, Array]:
    state_key, data_key = jax.random.split(key)
    uniforms = jax.random.uniform(state_key, (length,))
    # Each step draws a successor for every state, so that the steps are independent.
    first, later = (p.cumsum(-1) / p.sum(-1, keepdims=True) for p in model.probabilities().values())
    successors = jax.vmap(lambda bounds: jnp.searchsorted(bounds[:-1], uniforms, "right"), 0, 1)
    pointers = (
        successors(later).at[0].set(jnp.sum(uniforms[0] >= first[:-1], dtype=jnp.int32))[..., None]
    )
    states = chain.follow(pointers, not on_cpu())[:, 0]
    return model.family._sample_given(data_key, model.components, states, covariates), states
