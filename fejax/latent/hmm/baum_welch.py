"""Fitting a hidden Markov model by EM at any temperature; at ``T = 1``, Baum-Welch (Rabiner, 1989).

The loss of a path is ``−log p(path, data)``. The E-step is its Gibbs distribution, whose marginals
come from `chain.smoothed`, and the M-step is `HMM.maximise` of their sums.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import host
from fejax._base.blocks import blocked_sum
from fejax._base.inputs import PyTree
from fejax._base.numerics import einsum, matmul, namespace, positive_or_one
from fejax._base.records import static
from fejax._base.sharding import by_shard, sum_of_shards
from fejax.latent._engine import partly_known, probabilities, seeding
from fejax.latent._engine.latent_model import ModelProblem, Statistics
from fejax.latent.hmm import arranging, chain
from fejax.latent.hmm.chain import Layout
from fejax.latent.hmm.model import HMM, joined

_WINDOW = 64
_STEPS = "total", "columns", "weights", "position", "order"
# A transition that a sample never shows keeps this much of its starting probability.
_UNSEEN = 1e-3
# A starting probability below this forbids its transition, in effect.
FORBIDDEN = 1e-6
_MOST_SPARE_STATES = 16
# Steps × states. A pass holds several arrays of this size.
_LARGEST_SAMPLE = 2**22


class ChainProblem(ModelProblem):
    """Sequences: ``columns`` is ``(d, time, lanes)``, and weights are 0 where nothing is observed.

    Attributes:
        position: Each step's index in its sequence, or −1 for padding.
        order: When each step comes, before any sampling. The states of a start are sorted by it.
        initial: The start that the user gave, or None.
        transitions: Likewise.
        parallel: Whether to scan in parallel.
        can_underflow: Whether the exact messages may be needed, and so must be compiled.
        is_constrained: Whether the start may forbid some transitions, or some first states.
        starts_stationary: Whether the first state's distribution is tied to the transitions.
        folded: Once `packed`, each device's columns, weights and positions, as a `Layout` has them.
    """

    position: Array
    order: Array
    initial: Array | None
    transitions: Array | None
    parallel: bool | None = static()
    can_underflow: bool = static(default=True)
    is_constrained: bool = static(default=False)
    starts_stationary: bool = static(default=False)
    folded: tuple[Array, ...] = ()

    most_components: ClassVar[int] = 128

    def takes_spares(self) -> bool:
        return super().takes_spares() and self.initial is None and self.transitions is None

    def suits_numpy(self, k: int = 1) -> bool:
        return super().suits_numpy(k) and not (self.starts_stationary or self.is_constrained)

    def expect(self, model: HMM) -> tuple[Array, Statistics]:
        return self._sum_over_lanes(partial(self._expect, model), model)

    def _smoothed(
        self, model: HMM, layout: Layout, columns: Array, weights: Array, position: Array
    ) -> Any:
        loss = self.by_shortcut(model, lambda m: m.step_loss(columns))
        path = model.chain(loss, weights > 0, position)
        return chain.run(chain.smoothed, path, layout, self.temperature, self.can_underflow)

    def _expect(
        self, model: HMM, layout: Layout, columns: Array, weights: Array, position: Array
    ) -> tuple[Array, Statistics]:
        free_energy, marginals, pairs = self._smoothed(model, layout, columns, weights, position)
        is_first = (position == 0).astype(weights.dtype)
        flat = [lax.collapse(a, -2) for a in (columns, marginals.swapaxes(0, 1), weights, is_first)]

        def sums_of(model: HMM) -> tuple[Array, Array, Any]:
            def block(columns: Array, marginals: Array, weights: Array, is_first: Array) -> tuple:
                shares = marginals * weights
                sums = model.family.statistics(model.components, columns.T, shares.T)
                return jnp.sum(marginals * is_first, 1), shares.sum(1), sums

            return blocked_sum(block, *flat, rows=model.block_rows(len(columns)), axis=-1)

        initial, counts, sums = self.by_shortcut(model, sums_of)
        latent = {"initial": initial / self.total, "transitions": pairs / self.total}
        return free_energy.sum() / self.total, Statistics(counts, sums, latent)

    def free_energy(self, params: HMM, temperature: Any) -> Array:
        def of_lanes(layout: Layout, columns: Array, weights: Array, position: Array) -> Any:
            model = self.whole(params)
            path = model.chain(model.step_loss(columns), weights > 0, position)
            return chain.run(chain.free_energy, path, layout, temperature, self.can_underflow)[
                0
            ].sum()

        return self._sum_over_lanes(of_lanes, params) / self.total

    def whole(self, params: Any) -> Any:
        return super().whole(params).replace(is_stationary=self.starts_stationary)

    def admissible(self, params: Any) -> Any:
        model = super().admissible(params)
        return model.constrained(model) if self.starts_stationary else model

    def row_work(self, k: int) -> int:
        return super().row_work(k) + k * k

    def packed(self, params: HMM) -> Self:
        def fold(columns: Array, weights: Array, position: Array) -> tuple[Array, Array, Array]:
            layout = self._layout(params, weights.shape[1])
            return layout.fold(columns), layout.fold(weights, 0), layout.fold(position, -1)

        steps = self.columns, self.weights, self.position
        return self.replace(folded=self.folded or by_shard(fold, *steps, axis=-1))

    def _layout(self, model: HMM, lanes: int) -> Layout:
        is_padded = partly_known.num_active(self.family) is not None
        return Layout.of(len(self.weights), model.num_components, lanes, self.parallel, is_padded)

    def _sum_over_lanes(self, fn: Callable[..., Any], model: HMM) -> Any:
        """Add up ``fn(layout, columns, weights, position)`` over the devices."""
        folded = self.packed(model).folded
        layout = self._layout(model, self.weights.shape[1] // len(folded[0]))
        return sum_of_shards(lambda *steps: fn(layout, *(a[0] for a in steps)), *folded)

    def sample_size(self, k: int) -> int:
        return max(4096, min(k * max(256, 4 * len(self.columns), 16 * k), _LARGEST_SAMPLE // k))

    def sample(self, seed: Array, size: int) -> Self:
        # Windows of the lanes joined end to end, each taken as the start of a sequence.
        # An eighth of them favour distant steps, so that a rare, remote state is not missed.
        weights, count = joined(self.weights), size // _WINDOW
        remote = weights * self.family._remoteness(joined(self.columns).T, weights)
        middles = jnp.concatenate(
            [
                seeding.stratified(seed, (weights > 0).astype(int), count - count // 8),
                seeding.stratified(~seed, remote, count // 8),
            ]
        )
        firsts = jnp.clip(middles - _WINDOW // 2, 0, self.weights.size - _WINDOW)
        lane, time = jnp.divmod(firsts + jnp.arange(_WINDOW)[:, None], len(self.weights))
        observed = self.weights[time, lane] > 0
        total = observed.sum(dtype=self.total.dtype)
        return self.replace(
            columns=self.columns[:, time, lane],
            weights=observed / total,
            total=total,
            position=self.position[time, lane].at[0].min(0),
            order=self.order[time, lane],
            initial=None,
        )

    def starts(self, key: Array, k: int, num_starts: int, indices: Array) -> HMM:
        columns, weights = joined(self.columns), joined(self.weights)
        # Fixed transitions cannot adapt to the states' order, so the starts try several.
        order = None if self.fixed else joined(self.order).astype(weights.dtype)
        stacked = seeding.seeded(key, self.family, columns, weights, k, indices, order)
        initial, given = self._start(k)

        def start(components: Any, stay: Array) -> HMM:
            # A spare state moves as the first does, so that it too reaches every other.
            states = np.arange(k) * partly_known.active(self.family, k)
            sticky = (
                stay * (states[:, None] == np.arange(k)).astype(stay.dtype) + (1 - stay) * given
            )
            return HMM(initial, sticky if self.transitions is None else given, components, None)

        stays = namespace(weights).linspace(0.9, 0, num_starts, dtype=weights.dtype)
        return host.each(start, stacked, stays[indices])

    def draft_size(self, k: int) -> int | None:
        return k + min(k, _MOST_SPARE_STATES) if self.is_constrained and k > 1 else None

    def draft(self) -> Self:
        # Each step's progress through its sequence, from 0 to 1.
        times = jnp.arange(len(self.position))[:, None]
        is_last = jnp.roll(self.position, -1, 0) <= 0
        left = lax.cummin(jnp.where(is_last, times, len(times)), 0, reverse=True) - times
        return self.replace(
            temperature=jnp.ones_like(self.temperature),
            order=((self.position + 0.5) / (self.position + left + 1.25)).astype(self.total.dtype),
            initial=None,
            transitions=None,
            can_underflow=False,
            starts_stationary=False,
            fixed=(),
        )

    def from_drafts(
        self, key: Array, sample: Self, drafts: HMM, k: int, indices: Array
    ) -> tuple[Self, HMM]:
        is_whole, dtype = sample.weights.size == self.weights.size, self.weights.dtype
        can_start, can_follow = ((p >= FORBIDDEN).astype(dtype) for p in self._start(k))
        course = arranging.course(can_start, can_follow)
        rules = can_start[course], can_follow[course][:, course]
        weights, order = joined(sample.weights), joined(sample.order)
        steps = {name: getattr(sample, name) for name in _STEPS}
        screened = self.replace(**steps, initial=self.initial if is_whole else None)

        def start(member: tuple[HMM, Array]) -> HMM:
            draft, index = sample.whole(member[0]), member[1]
            shares, firsts, pairs = sample._visits(draft)
            if not is_whole:
                # Windows miss most transitions of a chain that makes each only once.
                counts = self.draft().expect(draft)[1].latent
                firsts, pairs = (counts[name] * self.total for name in ("initial", "transitions"))
            # The data may never reach some states, so some starts leave one or two unused.
            is_by_time = index % 5 == 3
            groups = arranging.merged(pairs, k, jnp.where(is_by_time, 0, index % 3))
            shares = matmul(groups.T, shares)
            sizes = shares.sum(1)
            times = matmul(shares, order) / positive_or_one(sizes)
            by_time = jnp.argsort(jnp.where(sizes > 0, times, jnp.inf))
            grouped = matmul(firsts, groups), matmul(groups.T, matmul(pairs, groups))
            chosen = jnp.where(is_by_time, by_time, arranging.placed(*grouped, *rules, by_time))
            # One start cuts each sequence evenly, which suits data that has no clear regimes.
            even = jax.nn.one_hot((order * k).astype(int), k, dtype=dtype, axis=0) * weights[None]
            shares = jnp.where(index == 1, even, shares[chosen])[jnp.argsort(course)]
            components = sample._components(jax.random.fold_in(key, index), shares)
            return HMM(*screened._start(k), components, self.family)

        return screened, lax.map(start, (drafts, indices))

    def redrafted(self, key: Array, params: HMM, size: int, indices: Array) -> HMM:
        shares = self._visits(self.whole(params))[0]
        features = self.family.features(joined(self.columns).T, joined(self.weights))
        uniform = jnp.full(size, 1 / size, shares.dtype)

        def draft(index: Array) -> HMM:
            keys = jax.random.split(jax.random.fold_in(key, index))
            parts = arranging.split(keys[0], shares, features, size)
            # Two halves start by taking turns, and so look alike unless the data parts them.
            pairs = matmul(parts[:, :-1], (parts * (joined(self.position) > 0))[:, 1:].T)
            seen = pairs / positive_or_one(pairs.sum(1, keepdims=True))
            transitions = probabilities.maximise(seen + _UNSEEN, uniform)
            return HMM(uniform, transitions, self._components(keys[1], parts), self.family)

        return lax.map(draft, indices)

    def _visits(self, model: HMM) -> tuple[Array, Array, Array]:
        """Each state's share of each step, and the counts of first states and of transitions."""
        layout = self._layout(model, self.weights.shape[1])
        steps = layout.fold(self.columns), layout.fold(self.weights, 0)
        _, marginals, pairs = self._smoothed(model, layout, *steps, layout.fold(self.position, -1))
        marginals = layout.unfold(marginals)
        firsts = einsum("tkn,tn->k", marginals, (self.position == 0).astype(pairs.dtype))
        return joined(marginals.swapaxes(0, 1)) * joined(self.weights)[None], firsts, pairs

    def _components(self, key: Array, shares: Array) -> PyTree:
        return partly_known.wrapped(self.family).init(key, joined(self.columns).T, shares.T)

    def resume(self, model: HMM) -> HMM:
        initial, given = self._start(model.num_components)
        transitions = model.transitions + _UNSEEN * (given - model.transitions)
        return model.replace(initial=initial, transitions=transitions)

    def _start(self, k: int) -> tuple[Array, Array]:
        row = partly_known.evenly(self.family, k, self.weights.dtype)
        uniform = namespace(self.weights).broadcast_to(row, (k, k))
        return (
            uniform[0] if self.initial is None else self.initial,
            uniform if self.transitions is None else self.transitions,
        )
