"""A hidden Markov model's E-step, and where its fits start."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import inputs
from fejax._base.blocks import blocked_sum
from fejax._base.inputs import ArrayLike, Numbers
from fejax._base.records import static
from fejax._base.sharding import by_shard, sum_of_shards
from fejax.latent import spreads, starts
from fejax.latent.family import Family
from fejax.latent.fitting import ModelProblem
from fejax.latent.hmm import chain
from fejax.latent.hmm.model import HMM, joined, time_major
from fejax.latent.hmm.sequences import Sequences
from fejax.latent.model import Statistics, centred

_WINDOW = 64
# A transition that a sample never shows keeps this much of its starting probability.
_UNSEEN = 1e-3


class ChainProblem(ModelProblem):
    """Sequences: ``columns`` is ``(d, time, lanes)``, and weights are 0 where nothing is observed.

    Attributes:
        position: Each step's index in its sequence, or −1 for padding.
        order: The same before any sampling, by which the states of a start are sorted.
        initial: The start that the user gave, or None.
        transitions: Likewise.
        parallel: Whether to scan in parallel.
        can_underflow: Whether the exact messages may be needed, and so must be compiled.
        folded: Once `packed`, each device's columns, weights and positions, as a `Layout` has them.
    """

    position: Array
    order: Array
    initial: Array | None
    transitions: Array | None
    parallel: bool | None = static()
    can_underflow: bool = static(default=True)
    folded: tuple[Array, ...] = ()

    def packed(self, params: HMM) -> Self:
        def fold(columns: Array, weights: Array, position: Array) -> tuple[Array, Array, Array]:
            layout = self._layout(params, weights.shape[1])
            return layout.fold(columns), layout.fold(weights, 0), layout.fold(position, -1)

        steps = self.columns, self.weights, self.position
        return self.replace(folded=self.folded or by_shard(fold, *steps, axis=-1))

    def _layout(self, model: HMM, lanes: int) -> chain.Layout:
        return chain.Layout.of(len(self.weights), model.num_components, lanes, self.parallel)

    def _sum_over_lanes(self, fn: Callable[..., Any], model: HMM) -> Any:
        """Add up ``fn(layout, columns, weights, position)`` over the devices."""
        folded = self.packed(model).folded
        layout = self._layout(model, self.weights.shape[1] // len(folded[0]))
        return sum_of_shards(lambda *steps: fn(layout, *(a[0] for a in steps)), *folded)

    def expect(self, model: HMM) -> tuple[Array, Statistics]:
        return self._sum_over_lanes(partial(self._expect, model), model)

    def _expect(
        self, model: HMM, layout: chain.Layout, columns: Array, weights: Array, position: Array
    ) -> tuple[Array, Statistics]:
        loss = self.by_shortcut(model, lambda m: m.chain(columns, weights > 0, position).loss)
        path = chain.Chain(model.initial, model.transitions, loss, position)
        free_energy, marginals, pairs = chain.run(
            path, layout, self.temperature, "smoothed", can_underflow=self.can_underflow
        )
        assert marginals is not None
        assert pairs is not None
        flat = [a.reshape(len(a), -1) for a in (columns, marginals.swapaxes(0, 1) * weights)]

        def emission_sums(model: HMM) -> tuple[Array, Any]:
            def block(columns: Array, shares: Array) -> tuple[Array, Any]:
                return shares.sum(1), model.family.statistics(model.components, columns.T, shares.T)

            return blocked_sum(block, *flat, rows=model.block_rows(len(columns)), axis=-1)

        initial = jnp.sum(marginals * (position == 0).astype(weights.dtype)[:, None], (0, 2))
        latent = {"initial": initial / self.total, "transitions": pairs / self.total}
        counts, sums = self.by_shortcut(model, emission_sums)
        return free_energy.sum() / self.total, Statistics(counts, sums, latent)

    def free_energy(self, params: HMM, temperature: Any) -> Array:
        def of_lanes(layout: chain.Layout, columns: Array, weights: Array, position: Array) -> Any:
            path = self.whole(params).chain(columns, weights > 0, position)
            return chain.run(
                path, layout, temperature, "free_energy", can_underflow=self.can_underflow
            ).free_energy.sum()

        return self._sum_over_lanes(of_lanes, params) / self.total

    def sample(self, key: Array, k: int) -> Self:
        size = max(4096, k * max(256, 4 * len(self.columns), 16 * k))
        if self.weights.size <= 2 * size:
            return self
        # Windows of the lanes joined end to end, each taken as the start of a sequence.
        # An eighth of them favour distant steps, so that a rare, remote state is not missed.
        weights, count = joined(self.weights), size // _WINDOW
        remote = weights * spreads.remoteness(joined(self.columns).T, weights)
        keys = jax.random.split(key)
        middles = jnp.concatenate(
            [
                starts.stratified(keys[0], (weights > 0).astype(int), count - count // 8),
                starts.stratified(keys[1], remote, count // 8),
            ]
        )
        firsts = jnp.clip(middles - _WINDOW // 2, 0, self.weights.size - _WINDOW)
        lane, time = jnp.divmod(firsts + jnp.arange(_WINDOW)[:, None], len(self.weights))
        observed, order = self.weights[time, lane] > 0, self.position[time, lane]
        total = observed.sum(dtype=self.total.dtype)
        return self.replace(
            columns=self.columns[:, time, lane],
            weights=observed / total,
            total=total,
            position=order.at[0].min(0),
            order=order,
            initial=None,
        )

    def starts(self, key: Array, k: int, num_starts: int) -> HMM:
        data, weights = joined(self.columns).T, joined(self.weights)
        # States in order of their mean time suit a chain that runs from left to right.
        order = joined(self.order).astype(weights.dtype)
        stacked = starts.components(key, self.family, data, weights, k, num_starts, order)
        initial, given = self._start(k)

        def start(components: Any, stay: Array) -> HMM:
            sticky = stay * jnp.eye(k, dtype=weights.dtype) + (1 - stay) * given
            transitions = sticky if self.transitions is None else given
            return HMM(initial, transitions, components, self.family)

        return jax.vmap(start)(stacked, jnp.linspace(0.9, 0, num_starts, dtype=weights.dtype))

    def resume(self, model: HMM) -> HMM:
        initial, given = self._start(model.num_components)
        transitions = model.transitions + _UNSEEN * (given - model.transitions)
        return model.replace(initial=initial, transitions=transitions)

    def _start(self, k: int) -> tuple[Array, Array]:
        uniform = jnp.full((k, k), 1 / k, self.weights.dtype)
        return (
            uniform[0] if self.initial is None else self.initial,
            uniform if self.transitions is None else self.transitions,
        )


def pose(
    family: Family,
    sequences: Sequences,
    temperature: ArrayLike,
    num_states: int | None,
    start: tuple[Numbers | None, Numbers | None],
    parallel: bool | None,
) -> tuple[ChainProblem, Numbers | None]:
    """The problem, and the origin taken from the data. A later batch has no ``num_states``."""
    observed = sequences.observed
    count = observed.sum() if isinstance(observed, np.ndarray) else observed.size
    if num_states is not None and num_states > count:
        raise ValueError(
            f"num_states = {num_states} is more than the {count} observed steps of data. Fit "
            "fewer, or put time on the axis before the columns."
        )
    values, origin = centred(family, sequences.values, observed, sequences.require)
    sequences, temperature = (
        sequences._replace(values=values),
        inputs.as_scalar("temperature", temperature),
    )
    return _pose(family, sequences, temperature, start, num_states is not None, parallel), origin


@partial(jax.jit, static_argnames=("is_first", "parallel"))
def _pose(
    family: Family,
    sequences: Sequences,
    temperature: Array,
    start: tuple,
    is_first: bool,
    parallel: bool | None,
) -> ChainProblem:
    dtype = inputs.float_dtype(sequences.values)
    columns, observed, is_valid = time_major(sequences, family, dtype)
    total, position = observed.sum().astype(dtype), sequences.position.T
    weights, is_valid = observed / total, is_valid.all() & (total > 0) & (temperature >= 0)
    if is_first:
        family = family.prepare(joined(columns).T, joined(weights))
    family, temperature, (initial, transitions) = jax.tree.map(
        lambda leaf: jnp.asarray(leaf, dtype), (family, temperature, start)
    )
    for probs in jax.tree.leaves((initial, transitions)):
        is_valid &= inputs.is_distribution(probs, -1).all()
    return ChainProblem(
        temperature,
        total,
        is_valid,
        family,
        columns,
        weights,
        position,
        position,
        initial,
        transitions,
        parallel,
    )
