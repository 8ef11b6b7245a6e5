"""The Gibbs distribution over the paths of a Markov chain, by passes along it.

Arrays are ``(time, k, lanes)``, where a lane holds one sequence or several end to end. A long
lane is cut into chunks that run side by side. A first pass gives each chunk's free energy from
every state to every state, and a scan over those tells each chunk what came before and after it.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fejax._base.batching import for_all
from fejax._base.numerics import einsum
from fejax._base.platform import on_cpu
from fejax.core.free_energy import gibbs
from fejax.latent import simplex
from fejax.latent.hmm.messages import Messages, ScaledMessages, relative
from fejax.latent.zeros import Factored, Paths

# A temperature at which distributions have reached their limits, and sums over time stay finite.
_HOTTEST = 1e20


class Chain(NamedTuple):
    """The loss ``−log p(path, data)``, with its steps folded by a `Layout`.

    Attributes:
        initial: Shape ``(k,)``.
        transitions: Shape ``(k, k)``, with rows that sum to 1.
        loss: Minus the log-likelihoods, shape ``(time, k, lanes)``.
        position: Each step's index in its sequence, or −1 for padding, shape ``(time, lanes)``.
    """

    initial: Array
    transitions: Array
    loss: Array
    position: Array


class Passes(NamedTuple):
    """The free energy of each lane, a message for each step, and expected transition counts."""

    free_energy: Array
    steps: Array | None = None
    pairs: Array | None = None


class Layout(NamedTuple):
    """How ``lanes`` lanes of ``time`` steps become ``pieces`` chunks each, side by side."""

    time: int
    lanes: int
    pieces: int
    is_parallel: bool

    @classmethod
    def of(cls, time: int, k: int, lanes: int, parallel: bool | None) -> "Layout":
        """Chunks cost ``k`` times the arithmetic, which pays only while vector lanes stand idle."""
        is_parallel, length = not on_cpu() if parallel is None else parallel, time
        if parallel or (is_parallel and time >= 256 and lanes * k**3 <= 2**21):
            # Joining two chunks takes k³ of scratch, so more states mean fewer chunks.
            length = max(32, k * k // 4)
        elif parallel is None and time >= 512 and lanes * k**2 <= 1024:
            length = math.isqrt(time)
        return cls(time, lanes, -(-time // length), is_parallel)

    def fold(self, steps: Array, padding: Any = None) -> Array:
        """``(..., time, lanes)`` to ``(..., length, chunks)``. By default the last step pads."""
        widths = [(0, 0)] * (steps.ndim - 2) + [(0, -self.time % self.pieces), (0, 0)]
        fill: Any = {"mode": "edge"} if padding is None else {"constant_values": padding}
        steps = jnp.pad(steps, widths, **fill).reshape(
            *steps.shape[:-2], self.pieces, -1, self.lanes
        )
        return lax.collapse(steps.swapaxes(-3, -2), -2)

    def unfold(self, steps: Array) -> Array:
        """``(length, k, chunks)`` to ``(time, k, lanes)``."""
        steps = steps.reshape(*steps.shape[:2], self.pieces, self.lanes).transpose(2, 0, 1, 3)
        return lax.collapse(steps, 0, 2)[: self.time]


def run(
    chain: Chain, layout: Layout, temperature: Any, wanted: str, *, can_underflow: bool = True
) -> Passes:
    """The passes that give what is ``wanted``: "free_energy", "filtered" or "smoothed"."""
    temperature = jnp.asarray(temperature, chain.loss.dtype)
    exact = Messages(-simplex.log(chain.transitions), jnp.minimum(temperature, _HOTTEST))
    scaled = ScaledMessages(exact.cost, exact.temperature)
    fast, safe = (partial(_run, messages, chain, layout, wanted) for messages in (scaled, exact))
    is_exact = for_all(lax.stop_gradient(scaled).is_exact())
    passes = lax.cond(is_exact, fast, safe) if can_underflow else fast()
    is_unbounded = jnp.isinf(temperature) & (passes.free_energy < -math.sqrt(_HOTTEST))
    return passes._replace(free_energy=jnp.where(is_unbounded, -jnp.inf, passes.free_energy))


def through_zeros(
    wanted: str, layout: Layout, chain: Chain, factors: Array, temperature: Array
) -> tuple[Array, Array | None]:
    """What paths through zeros add to the free energy and the steps of `run`, unfolded.

    The likelihoods are ``exp(−chain.loss)·factors``.
    """
    temperature = jnp.minimum(temperature, _HOTTEST).astype(chain.loss.dtype)
    loss, factors, position = map(layout.unfold, (chain.loss, factors, chain.position[:, None]))
    initial, transitions = (Factored.of(p[..., None]) for p in (chain.initial, chain.transitions))

    def step(paths: Paths, item: tuple[Factored, Array]) -> tuple[Paths, tuple[Array, Array]]:
        emitted, position = item
        emitted = emitted.times(initial.where(position == 0)).where(position >= 0)
        edges = transitions.where(position[None] > 0).times(Factored(*(a[None] for a in emitted)))
        paths = paths.extended(edges.tempered(temperature))
        return paths, paths.changes()

    def forward(loss: Array) -> tuple[Array, Array]:
        items = Factored(loss, factors), position
        totals, filtered = lax.scan(jax.checkpoint(step), Paths.start(loss[0]), items)[1]
        return -temperature * totals[-1], filtered

    free_energy, filtered = forward(loss)
    if wanted == "smoothed":
        # Marginals are the gradient of the free energy in the loss.
        return free_energy, jax.grad(lambda loss: forward(loss)[0].sum())(loss)
    return free_energy, filtered if wanted == "filtered" else None


def best_path(chain: Chain, layout: Layout) -> tuple[Array, Array]:
    """Viterbi's path ``(time, lanes)``, which is the pass at ``T = 0``, and its loss."""
    cost = -simplex.log(chain.transitions)
    passes = _run(Messages(cost, jnp.zeros((), cost.dtype)), chain, layout, "energies")
    is_last = jnp.roll(layout.unfold(chain.position[:, None]), -1, 0) <= 0
    assert passes.steps is not None
    paths = layout.unfold(passes.steps)[:, :, None] + jnp.where(
        is_last[:, None], 0, cost[..., None]
    )
    pointers = jnp.argmin(lax.stop_gradient(paths), 1)
    return follow(pointers[::-1], layout.is_parallel)[::-1], passes.free_energy


def follow(pointers: Array, is_parallel: bool) -> Array:
    """The states ``s[t] = pointers[t, s[t − 1]]``, where the first step ignores its state."""
    if is_parallel:
        return lax.associative_scan(lambda a, b: jnp.take_along_axis(b, a, 1), pointers)[:, 0]

    def step(state: Array, pointer: Array) -> tuple[Array, Array]:
        state = jnp.take_along_axis(pointer, state, 0, mode="promise_in_bounds")
        return state, state[0]

    return lax.scan(step, pointers[0, :1], pointers)[1]


def _run(messages: Messages, chain: Chain, layout: Layout, wanted: str) -> Passes:
    (_, lanes, count, is_parallel), k = layout, len(chain.initial)
    position, loss = chain.position[:, None], chain.loss
    # The initial distribution joins the loss as a logarithm, so that it cannot underflow.
    loss -= jnp.where(position == 0, simplex.log(chain.initial)[:, None], 0)
    gap, least = relative(jnp.where(position < 0, 0, loss), 1)
    is_cut, first = position[:, 0] <= 0, jnp.zeros_like(gap[0])
    if count > 1:
        spans = messages.span(gap, is_cut).reshape(k, k, count, lanes).transpose(2, 1, 0, 3)
        ends = _filtered_ends(spans, messages.temperature, is_parallel)
        first = _side_by_side(jnp.concatenate([ends[:1], ends[:-1]]))
    known = messages.forward(first, gap, is_cut)
    increments = jnp.where(position[:, 0] < 0, 0, least + messages.energy(known.totals))
    free_energy = _long_sum(increments.reshape(-1, lanes))
    if wanted == "free_energy":
        return Passes(free_energy)
    if wanted != "smoothed":
        convert = messages.energy if wanted == "energies" else messages.probs
        return Passes(free_energy, convert(known.filtered))
    last = messages.probs(known.filtered[-1])
    if count > 1:
        last = _side_by_side(_smoothed_ends(spans, ends, messages.temperature, is_parallel))
    marginals, pairs = messages.backward(last, known, gap, is_cut)
    return Passes(free_energy, marginals, pairs)


def _long_sum(terms: Array) -> Array:
    """The sum along the first axis, taken about the mean so that a running total stays small."""
    mean = lax.stop_gradient(terms.mean(0, keepdims=True))
    mean = jnp.where(jnp.isfinite(mean), mean, 0)
    return (terms - mean).sum(0) + len(terms) * mean[0]


def _side_by_side(chunks: Array) -> Array:
    return chunks.swapaxes(0, 1).reshape(chunks.shape[1], -1)


def _filtered_ends(spans: Array, temperature: Array, is_parallel: bool) -> Array:
    """The filtered free energies at the end of each chunk, shape ``(chunks, k, lanes)``."""

    def join(earlier: Array, later: Array) -> Array:
        paths = earlier[..., None, :] + later[..., None, :, :, :]
        return relative(simplex.soft_minimum(jnp.moveaxis(paths, -3, 0), temperature)[0], (-3, -2))[
            0
        ]

    # The first chunk starts with a cut, so all of its rows are the same.
    return _accumulate(join, spans, is_parallel)


def _smoothed_ends(spans: Array, ends: Array, temperature: Array, is_parallel: bool) -> Array:
    """The marginals at the end of each chunk."""
    paths = ends[:, :, None] + jnp.concatenate([spans[1:], jnp.zeros_like(spans[:1])])
    # Row j is the distribution at a chunk's end, given state j at the end of the next.
    kernels = gibbs(paths, temperature, axis=1).swapaxes(1, 2)

    def join(later: Array, earlier: Array) -> Array:
        return einsum("...ijn,...jln->...iln", later, earlier)

    marginals = _accumulate(join, kernels[::-1], is_parallel)[::-1]
    return marginals / jnp.maximum(marginals.sum(1, keepdims=True), 0.5)


def _accumulate(join: Callable[[Array, Array], Array], items: Array, is_parallel: bool) -> Array:
    """The first row of each running product of matrices, which ``join`` multiplies."""
    if is_parallel:
        return lax.associative_scan(join, items)[:, 0]
    _, rows = lax.scan(lambda row, item: (join(row, item),) * 2, items[0, :1], items[1:])
    return jnp.concatenate([items[:1, 0], rows[:, 0]])
