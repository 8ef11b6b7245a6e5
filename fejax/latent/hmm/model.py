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
from fejax._base.platform import materialised, on_cpu
from fejax._base.results import per_member
from fejax._base.sharding import on_any_mesh, spread_rows
from fejax.latent._engine import probabilities
from fejax.latent._engine.latent_model import (
    LatentModel,
    Statistics,
    checked_family,
    in_support,
    without_unused,
)
from fejax.latent._engine.probabilities import Factored
from fejax.latent.families.gaussian import Gaussian
from fejax.latent.hmm import chain
from fejax.latent.hmm.chain import Chain, Layout
from fejax.latent.hmm.inference import (
    Beliefs,
    Decoding,
    Query,
    Sequences,
    as_sequences,
    checked_chain,
    is_padded_table,
)


class HMM(LatentModel):
    """A Markov chain of states, each of which emits a row from its own component.

    Methods take ``data``, ``lengths``, ``mask`` and ``parallel`` as `fit` does.

    Attributes:
        initial: The distribution of the first state, shape ``(k,)``.
        transitions: Shape ``(k, k)``; row ``i`` is the distribution of the state after ``i``.
        components: The family's parameters.
        family: A `Family`.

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

    @property
    def sweep_shape(self) -> tuple[int, ...]:
        return np.shape(self.initial)[:-1]

    def probabilities(self) -> dict[str, Array]:
        return {"initial": self.initial, "transitions": self.transitions}

    @property
    @per_member
    def num_parameters(self) -> Array:
        model = self.checked()
        entries = jnp.sum(model.initial > 0) + jnp.sum(model.transitions > 0)
        return entries - 1 - self.num_components + model.family.num_parameters(model.components)

    def checked(self, num_columns: int | None = None) -> Self:
        initial, transitions = checked_chain(self.initial, self.transitions)
        states = (labels.rows_of(probs) for probs in self.probabilities().values())
        index = next((rows for rows in states if rows is not None), None)
        components = labels.on_rows("components", self.components, index)
        model = self.replace(initial=initial, transitions=transitions, components=components)
        return LatentModel.checked(model, num_columns)

    def sequences(self, data: Any, lengths: Any, mask: Any) -> tuple[Sequences, bool]:
        """`as_sequences` of data for this model."""
        data = data if is_padded_table(data, lengths) else self.matched(data)
        return as_sequences("data", data, lengths, mask, width=self.width(data))

    def width(self, data: Any) -> int | None:
        """How many columns a step has, if the family says and nested lists leave it in doubt."""
        if not isinstance(data, (list, tuple)):
            return None
        return checked_family(self.family)._columns_in(self.checked().components)

    def chain(self, columns: Array, observed: Array, position: Array) -> Chain:
        """The loss of each path, for ``columns`` of shape ``(d, time, lanes)``."""
        flat = columns.reshape(len(columns), -1)
        loss = blocked_map(self.loss, flat, self.block_rows(len(columns)))
        loss = jnp.where(observed, loss.reshape(-1, *position.shape), 0)
        return Chain(self.initial, self.transitions, loss.swapaxes(0, 1), position)

    def maximise(self, statistics: Statistics) -> Self:
        """The M-step: probabilities in proportion to their counts, and the family's own."""
        probs = jax.tree.map(probabilities.maximise, statistics.latent, self.probabilities())
        return self.replace(components=self._fitted_components(statistics), **probs)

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
    def sample(self, key: Array, length: int) -> tuple[Array, Array]:
        """One sequence of shape ``(length, columns)``, and its states."""
        return _sample(self.checked(), inputs.as_key(key), inputs.as_count("length", length))

    def _of_sequences(
        self,
        ask: Callable[[Query], Any],
        data: Any,
        temperature: ArrayLike,
        *,
        lengths: ArrayLike | None = None,
        mask: Any = None,
        parallel: bool | None = None,
    ) -> Any:
        sequences, is_single = self.sequences(data, lengths, mask)
        model = self.checked(sequences.values.shape[-1])
        temperature = inputs.as_scalar("temperature", temperature)
        settings = ask, is_single, parallel, model.may_vary()
        return _asked(model, *sequences.centred(model.family), temperature, *settings)


def time_major(sequences: Sequences, family: Any, dtype: Any) -> tuple[Array, Array, Array]:
    """Columns ``(d, time, lanes)`` with gaps filled, what is observed, and each lane's validity."""
    # XLA would spend seconds folding sums of constants.
    sequences = materialised(spread_rows(sequences, sequences.values))
    columns, observed = sequences.values.astype(dtype).T, sequences.observed.T
    is_valid = jnp.all(in_support(family, columns) | ~observed, 0) & sequences.is_valid
    filled = without_unused(joined(columns), joined(observed))
    return filled.reshape(columns.mT.shape).mT, observed, is_valid


def joined(steps: Array) -> Array:
    """``(..., time, lanes)`` with the lanes end to end, which keeps each on its own device."""
    return jax.lax.collapse(steps.mT, -2)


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
    layout = Layout.of(len(observed), model.num_components, observed.shape[1], parallel)
    position = layout.fold(sequences.position.T, -1)
    constant = model.family.constant(len(columns)) * observed.sum(0, dtype)
    columns, observed, factored = layout.fold(columns), layout.fold(observed, False), None
    path = model.chain(columns, observed, position)
    vanishing = model.family._vanishing(model.components)
    if may_vary and vanishing is None:
        factored = Factored(path.loss, jnp.ones_like(path.loss))
    elif may_vary:
        flat = model.factored(columns.reshape(len(columns), -1)).where(observed.reshape(1, -1))
        factored = Factored(*(a.reshape(-1, *position.shape).swapaxes(0, 1) for a in flat))
    query = Query(path, layout, temperature, is_valid, constant, factored, vanishing)
    return query.answer(ask, is_single)


@partial(kernels.jit, static_argnames="length")
def _sample(model: HMM, key: Array, length: int) -> tuple[Array, Array]:
    state_key, data_key = jax.random.split(key)
    uniforms = jax.random.uniform(state_key, (length,))
    # Each step draws a successor for every state, so that the steps are independent.
    first, later = (p.cumsum(-1) / p.sum(-1, keepdims=True) for p in model.probabilities().values())
    successors = jax.vmap(lambda bounds: jnp.searchsorted(bounds[:-1], uniforms, "right"), 0, 1)
    pointers = (
        successors(later).at[0].set(jnp.sum(uniforms[0] >= first[:-1], dtype=jnp.int32))[..., None]
    )
    states = chain.follow(pointers, not on_cpu())[:, 0]
    return model.family.sample(data_key, model.components, states), states
