"""Two arithmetics for the messages along a chain: a fast one, and one that is always exact.

States lie on the first axis of a message. A step that is *cut* starts a sequence, or is padding,
and hears nothing from the step before.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from fejax._base.numerics import einsum, positive_or_one, two_sum
from fejax._base.records import Record
from fejax.core.free_energy import gibbs, min_free_energy
from fejax.core.problem import score
from fejax.latent import simplex


def relative(energy: Array, axis: Any) -> tuple[Array, Array]:
    """Energies above their least, and that least, which is ``inf`` if nothing is possible."""
    least = lax.stop_gradient(jnp.min(energy, axis, keepdims=True))
    return energy - jnp.where(jnp.isinf(least), 0, least), least.squeeze(axis)


class Messages(Record):
    """Messages as free energies. They cost ``k²`` exponentials a step, and never underflow.

    Attributes:
        cost: Minus the logarithm of the transition matrix.
        temperature: A finite ``T``.
    """

    cost: Array
    temperature: Array

    def evidence(self, gap: Array) -> Array:
        """A step's losses, measured from their least, in the form that `forward` takes."""
        return gap

    def from_energy(self, energy: Array) -> Array:
        """The normalised message."""
        return self._normalised(energy)[0]

    def energy(self, message: Array) -> Array:
        """The free energy of a message, or of a normaliser."""
        return message

    def probs(self, message: Array, axis: int = 0) -> Array:
        """The distribution that a message stands for."""
        return gibbs(message, self.temperature, axis=axis)

    def forward(self, message: Array, evidence: Array, is_cut: Array) -> tuple[Array, Array]:
        """The next filtered message, and its normaliser."""
        predicted = min_free_energy(self._paths(message), self.temperature, axis=0)
        return self._normalised(jnp.where(is_cut, 0, predicted) + evidence)

    def backward(self, last: Array, before: Array, is_cut: Array) -> tuple[Array, Array]:
        """Every step's marginal and the expected transition counts, from the last marginal.

        ``before`` is the filtered message of the step before each. Going back through
        ``q(state | next state)`` keeps to one distribution over paths even where paths tie.
        """

        def step(carry: tuple, item: tuple[Array, Array]) -> tuple[tuple, Array]:
            (marginal, pairs, lost), (message, is_cut) = carry, item
            joint = gibbs(self._paths(message), self.temperature, axis=0) * marginal
            earlier = jnp.where(is_cut, self.probs(message), joint.sum(1))
            pairs, lost = two_sum(pairs, jnp.where(is_cut, 0, joint).sum(2) + lost)
            return (earlier / positive_or_one(earlier.sum(0)), pairs, lost), marginal

        zero = jnp.zeros_like(self.cost)
        carry, marginals = lax.scan(step, (last, zero, zero), (before, is_cut), reverse=True)
        return marginals, carry[1]

    def _paths(self, message: Array) -> Array:
        return message[:, None] + jnp.expand_dims(self.cost, range(2, message.ndim + 1))

    def _normalised(self, energy: Array) -> tuple[Array, Array]:
        total = min_free_energy(energy, self.temperature, axis=0)
        return energy - jnp.where(jnp.isinf(total), 0, total), total


class ScaledMessages(Messages):
    """Messages as probabilities: one matrix product a step.

    Attributes:
        factors: The transition matrix to the power ``1/T``.
    """

    factors: Array

    @classmethod
    def of(cls, exact: Messages) -> "ScaledMessages":
        """The scaled form of the same chain."""
        return cls(exact.cost, exact.temperature, jnp.exp(score(exact.cost, exact.temperature)))

    def is_exact(self) -> Array:
        """Whether every state is so easy to reach that what underflows can never matter again."""
        limits = jnp.finfo(self.factors.dtype)
        return jnp.min(self.factors) > (limits.tiny / limits.eps) ** 0.5

    def evidence(self, gap: Array) -> Array:
        return jnp.exp(score(gap, self.temperature))

    def from_energy(self, energy: Array) -> Array:
        return gibbs(energy, self.temperature, axis=0)

    def energy(self, message: Array) -> Array:
        finite = -self.temperature * simplex.log(positive_or_one(message))
        return jnp.where(message == 0, jnp.inf, finite)

    def probs(self, message: Array, axis: int = 0) -> Array:
        return message

    def forward(self, message: Array, evidence: Array, is_cut: Array) -> tuple[Array, Array]:
        joint = jnp.where(is_cut, 1, einsum("ij,i...->j...", self.factors, message)) * evidence
        total = joint.sum(0)
        return joint / positive_or_one(total), total

    def backward(self, last: Array, before: Array, is_cut: Array) -> tuple[Array, Array]:
        def step(marginal: Array, item: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
            message, is_cut = item
            ratio = marginal / positive_or_one(einsum("ij,in->jn", self.factors, message))
            earlier = message * jnp.where(is_cut, 1, einsum("ij,jn->in", self.factors, ratio))
            earlier /= positive_or_one(earlier.sum(0))
            return earlier, (marginal, jnp.where(is_cut, 0, ratio))

        _, (marginals, ratios) = lax.scan(step, last, (before, is_cut), reverse=True)
        return marginals, self.factors * einsum("tin,tjn->ij", before, ratios)
