"""The Gibbs distribution over the paths of a Markov chain, by passes along it.

The forward pass is ``F_t(j) = L_t(j) + min_free_energy_i(F_{t−1}(i) − log A_ij)``: at ``T = 1`` the
forward algorithm (Rabiner, 1989), and at ``T = 0`` Viterbi's.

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
from fejax._base.numerics import einsum, log_or_minus_inf, matmul, positive_or_one, two_sum
from fejax._base.platform import materialised, on_cpu, small_matrix_times
from fejax._base.records import Record
from fejax.core.free_energy import gibbs
from fejax.core.problem import score
from fejax.latent._engine.probabilities import Factored, Paths, soft_minimum

# A temperature at which distributions have reached their limits, and sums over time stay finite.
_HOTTEST = 1e20
_LONGEST_TIGHT = 2**13
# A plain sum of so few terms is accurate enough, and compiles sooner.
_SHORT_SUM = 2**11
# The lanes that a CPU's vectorised loop takes at once.
_VECTOR = 32
# A derivative would otherwise store k² values for each step.
_thrifty = partial(jax.checkpoint, prevent_cse=False)


class Chain(NamedTuple):
    """The loss ``−log p(path, data)``, with its steps folded by a `Layout`.

    Attributes:
        initial: Shape ``(k,)``.
        transitions: Shape ``(k, k)``, with rows that sum to 1.
        loss: Minus the log-likelihoods, shape ``(time, k, lanes)``.
        position: Each step's index in its sequence, or −1 for padding, shape ``(time, lanes)``.
        num_active: How many states are in use, if nothing reaches the rest and their loss is inf.
    """

    initial: Array
    transitions: Array
    loss: Array
    position: Array
    num_active: Array | None = None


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
    def of(
        cls, time: int, k: int, lanes: int, parallel: bool | None, is_direct: bool = False
    ) -> "Layout":
        """Chunks cost ``k`` times the arithmetic, which pays only while vector lanes stand idle."""
        is_parallel, length = not on_cpu() if parallel is None else parallel, time
        if parallel or (is_parallel and time >= 256 and lanes * k**3 <= 2**21):
            # Joining two chunks takes k³ of scratch, so more states mean fewer chunks.
            length = max(32, k * k // 4)
        elif parallel is None and time >= 512 and lanes * k**2 <= 1024:
            # Outside `vmap`, XLA makes one tight loop of a narrow pass, which compiles sooner.
            is_tight = is_direct and lanes == 1 and k <= 4 and time <= _LONGEST_TIGHT
            # A scalar loop over the lanes that fill no vector would take a quarter of the time.
            multiple = _VECTOR // math.gcd(_VECTOR, lanes)
            pieces = -(-math.isqrt(time) // multiple) * multiple
            return cls(time, lanes, 1 if is_tight else pieces, is_parallel)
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
    passes: Callable[..., Passes],
    chain: Chain,
    layout: Layout,
    temperature: Any,
    can_underflow: bool = True,
) -> Passes:
    """`free_energy`, `filtered` or `smoothed`, by the fastest messages that are exact."""
    temperature = jnp.asarray(temperature, chain.loss.dtype)
    exact = Messages(-log_or_minus_inf(chain.transitions), jnp.minimum(temperature, _HOTTEST))
    scaled = ScaledMessages(exact.cost, exact.temperature)
    fast, safe = (partial(passes, messages, chain, layout) for messages in (scaled, exact))
    is_exact = for_all(lax.stop_gradient(scaled).is_exact(chain.num_active))
    result = lax.cond(is_exact, fast, safe) if can_underflow else fast()
    is_unbounded = jnp.isinf(temperature) & (result.free_energy < -math.sqrt(_HOTTEST))
    return result._replace(free_energy=jnp.where(is_unbounded, -jnp.inf, result.free_energy))


def free_energy(messages: "Messages", chain: Chain, layout: Layout) -> Passes:
    """The least free energy of each lane."""
    return Passes(_forward(messages, chain, layout)[0])


def filtered(messages: "Messages", chain: Chain, layout: Layout) -> Passes:
    """Also each state's distribution, given the steps up to it."""
    value, known, _ = _forward(messages, chain, layout)
    return Passes(value, messages.probs(known.filtered))


def smoothed(messages: "Messages", chain: Chain, layout: Layout) -> Passes:
    """Also the marginals of each state and of each pair, which are the E-step."""
    value, known, (evidence, is_cut, chunks) = _forward(messages, chain, layout)
    last = messages.probs(known.last)
    if chunks:
        spans, ends = chunks
        last = _side_by_side(_smoothed_ends(spans, ends, messages.temperature, layout.is_parallel))
    return Passes(value, *messages.backward(last, known, evidence, is_cut))


def best_path(chain: Chain, layout: Layout) -> tuple[Array, Array]:
    """Viterbi's path ``(time, lanes)``, which is the pass at ``T = 0``, and its loss."""
    cost = -log_or_minus_inf(chain.transitions)
    value, known, _ = _forward(Messages(cost, jnp.zeros((), cost.dtype)), chain, layout)
    is_last = jnp.roll(layout.unfold(chain.position[:, None]), -1, 0) <= 0
    onward = jnp.where(is_last[:, None], 0, cost[..., None])
    paths = layout.unfold(known.filtered)[:, :, None] + onward
    pointers = jnp.argmin(lax.stop_gradient(paths), 1)
    return follow(pointers[::-1], layout.is_parallel)[::-1], value


def _forward(messages: "Messages", chain: Chain, layout: Layout) -> tuple[Array, "Forward", tuple]:
    """The free energy, the forward messages, and what a backward pass needs besides."""
    (_, lanes, count, is_parallel), k = layout, len(chain.initial)
    position, loss = chain.position[:, None], chain.loss
    # The initial distribution joins the loss as a logarithm, so that it cannot underflow.
    loss -= jnp.where(position == 0, log_or_minus_inf(chain.initial)[:, None], 0)
    gap, least = relative(materialised(jnp.where(position < 0, 0, loss)), 1)
    is_cut, first, chunks = position[:, 0] <= 0, jnp.zeros_like(gap[0]), None
    evidence = messages.evidence(gap)
    if count > 1:
        spans = messages.span(evidence, is_cut).reshape(k, k, count, lanes).transpose(2, 1, 0, 3)
        ends = _filtered_ends(spans, messages.temperature, is_parallel)
        first, chunks = _side_by_side(jnp.concatenate([ends[:1], ends[:-1]])), (spans, ends)
    known = messages.forward(first, evidence, is_cut)
    terms = least + messages.energy(known.totals), chain.position >= 0
    return _long_sum(*(a.reshape(-1, lanes) for a in terms)), known, (evidence, is_cut, chunks)


class Forward(NamedTuple):
    """The normalised message before each step and after the last, and each step's normaliser."""

    before: Array
    last: Array
    totals: Array

    @property
    def filtered(self) -> Array:
        """The message after each step."""
        return jnp.concatenate([self.before[1:], self.last[None]])


class Messages(Record):
    """Messages as free energies. They cost ``k²`` exponentials a step, and never underflow.

    A step that is *cut* starts a sequence, or is padding, and hears nothing from the step before.

    Attributes:
        cost: Minus the logarithm of the transition matrix.
        temperature: A finite ``T``.
    """

    cost: Array
    temperature: Array

    def energy(self, values: Array) -> Array:
        """The free energy of messages, or of normalisers."""
        return values

    def probs(self, messages: Array) -> Array:
        """The distributions that messages stand for."""
        return gibbs(messages, self.temperature, axis=-2)

    def evidence(self, gap: Array) -> Array:
        """Each step's loss above its least, in the form that the passes take."""
        return gap

    def forward(self, first: Array, evidence: Array, is_cut: Array) -> Forward:
        """Filter, from the free energies ``first`` of the step before."""

        def step(message: Array, item: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
            after, total = self._normalised(self._advanced(message, *item))
            return after, (message, total)

        first, _ = self._normalised(first)
        last, (before, totals) = lax.scan(_thrifty(step), first, (evidence, is_cut))
        return Forward(before, last, totals)

    def backward(self, last: Array, known: Forward, evidence: Array, is_cut: Array) -> tuple:
        """Every step's marginal and the expected transition counts, from the last marginal."""

        # Going back through q(state | next state) keeps to one distribution where paths tie.
        def step(carry: tuple, item: tuple[Array, Array]) -> tuple[tuple, Array]:
            (marginal, pairs, lost), (message, is_cut) = carry, item
            paths = message[:, None] + jnp.where(is_cut, 0, self.cost[..., None])
            joint = soft_minimum(paths, self.temperature)[1] * jnp.where(is_cut, 1, marginal)
            pairs, lost = two_sum(pairs, jnp.where(is_cut, 0, joint).sum(2) + lost)
            earlier = joint.sum(1)
            return (earlier / positive_or_one(earlier.sum(0)), pairs, lost), marginal

        zero = jnp.zeros_like(self.cost)
        items = known.before, is_cut
        carry, marginals = lax.scan(_thrifty(step), (last, zero, zero), items, reverse=True)
        return marginals, carry[1]

    def span(self, evidence: Array, is_cut: Array) -> Array:
        """The free energy of ending in ``j`` from ``i``, as ``(j, i, lanes)``, less a constant."""

        def step(message: Array, item: tuple[Array, Array]) -> tuple[Array, None]:
            return relative(self._advanced(message, item[0][:, None], item[1]), (0, 1))[0], None

        start = -log_or_minus_inf(_identities(evidence))
        return lax.scan(_thrifty(step), start, (evidence, is_cut))[0]

    def _advanced(self, message: Array, gap: Array, is_cut: Array) -> Array:
        cost = jnp.where(is_cut, 0, jnp.expand_dims(self.cost, range(2, message.ndim + 1)))
        return soft_minimum(message[:, None] + cost, self.temperature)[0] + gap

    def _normalised(self, energy: Array) -> tuple[Array, Array]:
        total, _ = soft_minimum(energy, self.temperature)
        return energy - jnp.where(jnp.isinf(total), 0, total), total


class ScaledMessages(Messages):
    """Messages as probabilities: one matrix product a step."""

    @property
    def factors(self) -> Array:
        """The transition matrix to the power ``1/T``."""
        return jnp.exp(score(self.cost, self.temperature))

    def is_exact(self, num_active: Array | None) -> Array:
        """Whether every state is so easy to reach that what underflows can never matter again."""
        limits = jnp.finfo(self.cost.dtype)
        is_active = True if num_active is None else jnp.arange(len(self.cost)) < num_active
        return jnp.all(self.factors > (limits.tiny / limits.eps) ** 0.5, where=is_active)

    def energy(self, values: Array) -> Array:
        return jnp.where(values == 0, jnp.inf, -self.temperature * jnp.log(positive_or_one(values)))

    def probs(self, messages: Array) -> Array:
        return messages

    def evidence(self, gap: Array) -> Array:
        return jnp.exp(score(gap, self.temperature))

    def forward(self, first: Array, evidence: Array, is_cut: Array) -> Forward:
        onward, first = _with_total(self.factors.T), gibbs(first, self.temperature, axis=0)

        # A step's product also sums the message that it hears, so totals come one step late.
        def step(joint: Array, item: tuple[Array, Array]) -> tuple[Array, Any]:
            predicted, total = _predicted(onward, joint, item[1])
            return predicted * item[0], (joint / positive_or_one(total), total)

        last, (before, totals) = lax.scan(step, first, (evidence, is_cut))
        totals = jnp.concatenate([totals[1:], last.sum(0, keepdims=True)])
        return Forward(before, last / positive_or_one(totals[-1]), totals)

    def backward(self, last: Array, known: Forward, evidence: Array, is_cut: Array) -> tuple:
        factors = self.factors

        # Marginals and pairs are found inside the scan, while each step is still in the cache.
        def step(carry: tuple, item: tuple[Array, Array, Array]) -> tuple[tuple, Array]:
            (future, after, pairs, lost), (evidence, is_cut, before) = carry, item
            ratios = future * evidence
            earlier = small_matrix_times(factors, ratios)
            cut = is_cut.astype(ratios.dtype)
            scale = (1 - cut) / positive_or_one(jnp.sum(before * earlier, 0))
            pairs, lost = two_sum(pairs, matmul(before, (ratios * scale).T) + lost)
            return (earlier * scale + cut, before, pairs, lost), after * future

        end = jnp.where(known.last == 0, 0, last / positive_or_one(known.last))
        items, zero = (evidence, is_cut, known.before), jnp.zeros_like(factors)
        start = end, known.last, zero, zero
        (*_, pairs, _), marginals = lax.scan(step, start, items, reverse=True)
        return marginals, factors * pairs

    def span(self, evidence: Array, is_cut: Array) -> Array:
        onward = _with_total(self.factors.T)

        # Starts differ only by their first transition, so their ratios stay in range.
        def step(carry: tuple[Array, Array], item: tuple[Array, Array]) -> tuple[tuple, None]:
            predicted, totals = _predicted(onward, carry[0], item[1])
            scale = carry[1] * (totals / positive_or_one(totals[0]))
            return (predicted * item[0][:, None], scale), None

        start = _identities(evidence)
        items = evidence, is_cut
        (joint, scale), _ = lax.scan(step, (start, jnp.ones_like(start[0])), items)
        return self.energy(joint) + self.energy(scale)


def through_zeros(
    layout: Layout, chain: Chain, factors: Array, temperature: Array
) -> tuple[Array, Array]:
    """What paths through zeros add to the free energy and to the filtered distributions, unfolded.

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

    items = Factored(loss, factors), position
    totals, filtered = lax.scan(jax.checkpoint(step), Paths.start(loss[0]), items)[1]
    return -temperature * totals[-1], filtered


def smoothed_through_zeros(layout: Layout, chain: Chain, *rest: Array) -> tuple[Array, Array]:
    """Likewise for the marginals, which are the gradient of the free energy in the loss."""

    def value(loss: Array) -> Array:
        return through_zeros(layout, chain._replace(loss=loss), *rest)[0]

    return value(chain.loss), layout.unfold(jax.grad(lambda loss: value(loss).sum())(chain.loss))


def follow(pointers: Array, is_parallel: bool) -> Array:
    """The states ``s[t] = pointers[t, s[t − 1]]``, where the first step ignores its state."""
    if is_parallel:
        return lax.associative_scan(lambda a, b: jnp.take_along_axis(b, a, 1), pointers)[:, 0]

    def step(state: Array, pointer: Array) -> tuple[Array, Array]:
        state = jnp.take_along_axis(pointer, state, 0, mode="promise_in_bounds")
        return state, state[0]

    return lax.scan(step, pointers[0, :1], pointers)[1]


def _long_sum(terms: Array, is_used: Array) -> Array:
    """The sum along the first axis, taken about the mean so that a running total stays small."""
    if terms.size <= _SHORT_SUM:
        return jnp.where(is_used, terms, 0).sum(0)
    count = is_used.sum(0, terms.dtype)
    mean = lax.stop_gradient(jnp.where(is_used, terms, 0).sum(0) / count)
    mean = jnp.where(jnp.isfinite(mean), mean, 0)
    return jnp.where(is_used, terms - mean, 0).sum(0) + count * mean


def _side_by_side(chunks: Array) -> Array:
    return chunks.swapaxes(0, 1).reshape(chunks.shape[1], -1)


def _filtered_ends(spans: Array, temperature: Array, is_parallel: bool) -> Array:
    """The filtered free energies at the end of each chunk, shape ``(chunks, k, lanes)``."""

    def join(earlier: Array, later: Array) -> Array:
        paths = earlier[..., None, :] + later[..., None, :, :, :]
        energy, _ = soft_minimum(jnp.moveaxis(paths, -3, 0), temperature)
        return relative(energy, (-3, -2))[0]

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


def relative(energy: Array, axis: Any) -> tuple[Array, Array]:
    """Energies above their least, and that least, which is ``inf`` if nothing is possible."""
    least = lax.stop_gradient(jnp.min(energy, axis, keepdims=True))
    return energy - jnp.where(jnp.isinf(least), 0, least), least.squeeze(axis)


def _identities(evidence: Array) -> Array:
    _, k, lanes = evidence.shape
    return jnp.broadcast_to(jnp.eye(k, dtype=evidence.dtype)[..., None], (k, k, lanes))


def _with_total(matrix: Array) -> Array:
    """A last row of ones, so that one product also gives the sum of a message."""
    return materialised(jnp.concatenate([matrix, jnp.ones_like(matrix[:1])]))


def _predicted(matrix: Array, joint: Array, is_cut: Array) -> tuple[Array, Array]:
    """``matrix·joint`` for the normalised ``joint``, whose states are its first axis; its sum."""
    product = small_matrix_times(matrix, joint)
    cut, total = is_cut.astype(joint.dtype), product[-1]
    return product[:-1] * ((1 - cut) / positive_or_one(total)) + cut, total
