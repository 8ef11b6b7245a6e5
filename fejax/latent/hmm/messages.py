"""Two arithmetics for the messages along a chain: one that is always exact, and a fast one.

Arrays are ``(time, k, lanes)``. ``gap`` is each step's loss above its least. A step that is *cut*
starts a sequence, or is padding, and hears nothing from the step before.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fejax._base.numerics import matmul, positive_or_one, two_sum
from fejax._base.platform import materialised
from fejax._base.records import Record
from fejax.core.free_energy import gibbs
from fejax.core.problem import score
from fejax.latent import simplex


def relative(energy: Array, axis: Any) -> tuple[Array, Array]:
    """Energies above their least, and that least, which is ``inf`` if nothing is possible."""
    least = lax.stop_gradient(jnp.min(energy, axis, keepdims=True))
    return energy - jnp.where(jnp.isinf(least), 0, least), least.squeeze(axis)


# A derivative would otherwise store k² values for each step.
_thrifty = partial(jax.checkpoint, prevent_cse=False)


class Forward(NamedTuple):
    """The normalised message before the first step and after each, and each step's normaliser."""

    first: Array
    filtered: Array
    totals: Array

    @property
    def before(self) -> Array:
        """The message that each step hears."""
        return jnp.concatenate([self.first[None], self.filtered[:-1]])


class Messages(Record):
    """Messages as free energies. They cost ``k²`` exponentials a step, and never underflow.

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

    def forward(self, first: Array, gap: Array, is_cut: Array) -> Forward:
        """Filter, from the free energies ``first`` of the step before."""

        def step(message: Array, item: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
            message, total = self._normalised(self._advanced(message, *item))
            return message, (message, total)

        first, _ = self._normalised(first)
        return Forward(first, *lax.scan(_thrifty(step), first, (gap, is_cut))[1])

    def backward(self, last: Array, known: Forward, gap: Array, is_cut: Array) -> tuple:
        """Every step's marginal and the expected transition counts, from the last marginal."""

        # Going back through q(state | next state) keeps to one distribution where paths tie.
        def step(carry: tuple, item: tuple[Array, Array]) -> tuple[tuple, Array]:
            (marginal, pairs, lost), (message, is_cut) = carry, item
            paths = message[:, None] + jnp.where(is_cut, 0, self.cost[..., None])
            joint = simplex.soft_minimum(paths, self.temperature)[1] * jnp.where(
                is_cut, 1, marginal
            )
            pairs, lost = two_sum(pairs, jnp.where(is_cut, 0, joint).sum(2) + lost)
            earlier = joint.sum(1)
            return (earlier / positive_or_one(earlier.sum(0)), pairs, lost), marginal

        zero = jnp.zeros_like(self.cost)
        items = known.before, is_cut
        carry, marginals = lax.scan(_thrifty(step), (last, zero, zero), items, reverse=True)
        return marginals, carry[1]

    def span(self, gap: Array, is_cut: Array) -> Array:
        """The free energy of ending in ``j`` from ``i``, as ``(j, i, lanes)``, less a constant."""

        def step(message: Array, item: tuple[Array, Array]) -> tuple[Array, None]:
            return relative(self._advanced(message, item[0][:, None], item[1]), (0, 1))[0], None

        return lax.scan(_thrifty(step), -simplex.log(_identities(gap)), (gap, is_cut))[0]

    def _advanced(self, message: Array, gap: Array, is_cut: Array) -> Array:
        cost = jnp.where(is_cut, 0, jnp.expand_dims(self.cost, range(2, message.ndim + 1)))
        return simplex.soft_minimum(message[:, None] + cost, self.temperature)[0] + gap

    def _normalised(self, energy: Array) -> tuple[Array, Array]:
        total, _ = simplex.soft_minimum(energy, self.temperature)
        return energy - jnp.where(jnp.isinf(total), 0, total), total


class ScaledMessages(Messages):
    """Messages as probabilities: one matrix product a step."""

    @property
    def factors(self) -> Array:
        """The transition matrix to the power ``1/T``."""
        return jnp.exp(score(self.cost, self.temperature))

    def is_exact(self) -> Array:
        """Whether every state is so easy to reach that what underflows can never matter again."""
        limits = jnp.finfo(self.cost.dtype)
        return jnp.min(self.factors) > (limits.tiny / limits.eps) ** 0.5

    def energy(self, values: Array) -> Array:
        return jnp.where(values == 0, jnp.inf, -self.temperature * jnp.log(positive_or_one(values)))

    def probs(self, messages: Array) -> Array:
        return messages

    def forward(self, first: Array, gap: Array, is_cut: Array) -> Forward:
        onward, first = _with_total(self.factors.T), gibbs(first, self.temperature, axis=0)

        def step(joint: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
            joint = _predicted(onward, joint, item[1])[0] * item[0]
            return joint, joint

        _, joints = lax.scan(step, first, (self._evidence(gap), is_cut))
        totals = joints.sum(1)
        return Forward(first, joints / positive_or_one(totals)[:, None], totals)

    def backward(self, last: Array, known: Forward, gap: Array, is_cut: Array) -> tuple:
        factors = self.factors

        # Marginals and pairs are found inside the scan, while each step is still in the cache.
        def step(carry: tuple, item: tuple[Array, Array, Array]) -> tuple[tuple, Array]:
            (future, after, pairs, lost), (evidence, is_cut, index) = carry, item
            before = jnp.where(index == 0, known.first, known.filtered[index - 1])
            ratios = future * evidence
            earlier = matmul(factors, ratios)
            cut = is_cut.astype(ratios.dtype)
            scale = (1 - cut) / positive_or_one(jnp.sum(before * earlier, 0))
            pairs, lost = two_sum(pairs, matmul(before, (ratios * scale).T) + lost)
            return (earlier * scale + cut, before, pairs, lost), after * future

        end = jnp.where(known.filtered[-1] == 0, 0, last / positive_or_one(known.filtered[-1]))
        items, zero = (self._evidence(gap), is_cut, jnp.arange(len(gap))), jnp.zeros_like(factors)
        start = end, known.filtered[-1], zero, zero
        (*_, pairs, _), marginals = lax.scan(step, start, items, reverse=True)
        return marginals, factors * pairs

    def span(self, gap: Array, is_cut: Array) -> Array:
        onward = _with_total(self.factors.T)

        # Starts differ only by their first transition, so their ratios stay in range.
        def step(carry: tuple[Array, Array], item: tuple[Array, Array]) -> tuple[tuple, None]:
            predicted, totals = _predicted(onward, carry[0], item[1])
            scale = carry[1] * (totals / positive_or_one(totals[0]))
            return (predicted * item[0][:, None], scale), None

        start = _identities(gap)
        items = self._evidence(gap), is_cut
        (joint, scale), _ = lax.scan(step, (start, jnp.ones_like(start[0])), items)
        return self.energy(joint) + self.energy(scale)

    def _evidence(self, gap: Array) -> Array:
        return jnp.exp(score(gap, self.temperature))


def _identities(gap: Array) -> Array:
    _, k, lanes = gap.shape
    return jnp.broadcast_to(jnp.eye(k, dtype=gap.dtype)[..., None], (k, k, lanes))


def _with_total(matrix: Array) -> Array:
    """A last row of ones, so that one product also gives the sum of a message."""
    return materialised(jnp.concatenate([matrix, jnp.ones_like(matrix[:1])]))


def _predicted(matrix: Array, joint: Array, is_cut: Array) -> tuple[Array, Array]:
    """``matrix·joint`` for the normalised ``joint``, whose states are its first axis; its sum."""
    product = matmul(matrix, joint.reshape(len(joint), -1)).reshape(-1, *joint.shape[1:])
    cut, total = is_cut.astype(joint.dtype), product[-1]
    return product[:-1] * ((1 - cut) / positive_or_one(total)) + cut, total
