"""`tempering` for Ising's, Potts's and other pairwise models, with sweeps of single-site moves.

A site takes the Gibbs distribution, given its neighbours, of two candidate states: its own and one
other (Barker, 1965). With two states that is the heat bath. Sites of one colour share no edge, so
they move together.
"""

from functools import partial, reduce
from itertools import count as counting
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import inputs
from fejax._base.inputs import ArrayLike
from fejax._base.numerics import is_traced
from fejax._base.platform import materialised
from fejax._base.streams import mixed, nth_key
from fejax.sampling import tempering, user_moves
from fejax.sampling.tempering import Cloud, Turn, Walk
from fejax.sampling.verdict import Samples
from fejax.variational.pairwise import PairwiseModel, checked_model
from fejax.variational.target import as_temperature

_MOST_VALUES = 2**30


def sample_pairwise(
    key: Array,
    model: PairwiseModel,
    temperature: ArrayLike = 1.0,
    *,
    num_samples: int = 4096,
    num_particles: int = 4096,
    max_steps: int = 511,
) -> Samples:
    """Draws of every site's state from ``exp(−loss/T)``, with ``log Z`` and all higher ``T``.

    The samples are integers of shape ``(num_samples, sites)``. ``log_evidence`` is the logarithm
    of the sum over all configurations, which `variational.mean_field` bounds from below.

    Args:
        key: A PRNG key.
        model: From `variational.ising` or `variational.potts`. Its edges must not be traced.
        temperature: One number above 0.
        num_samples: As in `sample`, like ``num_particles`` and ``max_steps``.
    """
    sizes = tempering.as_sizes(num_particles, num_samples, max_steps)
    if is_traced(getattr(model, "edges", None)):
        raise ValueError("The edges decide the order of the moves. Close over them, untraced.")
    edges = np.asarray(getattr(model, "edges", ()))
    model = checked_model(model.replace(edges=edges) if isinstance(model, PairwiseModel) else model)
    layout = _layout(len(model.unary), np.asarray(model.edges))
    if layout[2].size * sizes[0] > _MOST_VALUES:
        raise ValueError(
            f"{sizes[0]} particles would each look up {layout[2].size} neighbours, which is more "
            f"than {_MOST_VALUES:,} in all. Lower num_particles."
        )
    dtype = inputs.float_dtype(model.unary, model.pairwise)
    pairwise = jnp.broadcast_to(model.pairwise, (len(edges), *np.shape(model.pairwise)[-2:]))
    arrays = model.unary, pairwise, as_temperature(temperature)
    walk = _Spins(*(jnp.asarray(a, dtype) for a in arrays), *layout)
    return user_moves.solve("sample_pairwise", inputs.as_key(key), walk, *sizes)


def _layout(num_sites: int, edges: np.ndarray) -> tuple[np.ndarray, ...]:
    """The fields of `_Spins` that follow from the graph, by greedy colouring."""
    ends, others = np.concatenate([edges, edges[:, ::-1]]).T
    order = np.argsort(ends, kind="stable")
    bounds = np.searchsorted(ends[order], np.arange(num_sites + 1))
    colours = np.full(num_sites, -1)
    for site in range(num_sites):
        taken = set(colours[others[order[bounds[site] : bounds[site + 1]]]])
        colours[site] = next(colour for colour in counting() if colour not in taken)
    sizes = np.bincount(colours)
    width, by_colour = sizes.max(), np.argsort(colours, kind="stable")
    slots = np.empty(num_sites, np.int32)
    slots[by_colour] = np.concatenate([i * width + np.arange(n) for i, n in enumerate(sizes)])
    sites = np.full(len(sizes) * width, num_sites, np.int32)
    sites[slots] = np.arange(num_sites)
    shape = len(sites), int(np.diff(bounds).max(initial=1))
    if np.prod(shape) > _MOST_VALUES // 256:
        raise ValueError(f"The graph needs a table of {shape} neighbours, which is too large.")
    links, neighbours = np.full(shape, len(ends), np.int32), np.zeros(shape, np.int32)
    places = slots[ends[order]], np.arange(len(ends)) - bounds[ends[order]]
    links[places], neighbours[places] = order, slots[others[order]]
    return slots, *(a.reshape(len(sizes), width, *a.shape[1:]) for a in (sites, neighbours, links))


class _Spins(Walk):
    """A particle's sites lie in slots, with an equal run of slots for each colour.

    Attributes:
        slots: The slot of each site.
        sites: The site in each slot, by colour; one past the last for a spare slot.
        neighbours: The slots of its neighbours.
        links: Its edges, counted on a second time for those that it ends; likewise padded.
    """

    kept_share: ClassVar[float] = 0.8
    correlation: ClassVar[float] = 0.1

    unary: Array
    pairwise: Array
    coldest: Array
    slots: Array
    sites: Array
    neighbours: Array
    links: Array

    def temperature(self) -> Array:
        return self.coldest

    def work(self) -> int:
        return self.neighbours.size

    def shown(self, states: Array) -> Array:
        return states[self.slots].T

    def _tables(self) -> tuple[Array, Array]:
        """Each slot's unary losses, and a table for each of its neighbours."""
        unary = self.unary.at[self.sites].get(mode="fill", fill_value=0)
        none = jnp.zeros((1, *self.pairwise.shape[1:]), unary.dtype)
        pairwise = jnp.concatenate([self.pairwise, self.pairwise.mT, none])
        return unary, pairwise[self.links]

    def _local(self, tables: tuple[Array, Array], own: Any, near: Array) -> tuple[Array, Array]:
        """For one colour's slots in the states ``own``: the unary loss, and the pairwise."""
        unary, pairwise = tables
        if unary.shape[1] == 2:
            # Selections vectorise, and look-ups do not.
            unary = jnp.where(own == 1, unary[:, 1:], unary[:, :1])
            own = own if jnp.ndim(own) == 0 else own[:, None]
            rows = [
                jnp.where(own == 1, pairwise[..., 1, s, None], pairwise[..., 0, s, None])
                for s in (0, 1)
            ]
            terms = jnp.where(near == 1, rows[1], rows[0])
        else:
            own, near = own.astype(jnp.int32), near.astype(jnp.int32)
            entries = own[:, None] * unary.shape[1] + near
            unary = jnp.take_along_axis(unary, own, 1, mode="promise_in_bounds")
            terms = jnp.take_along_axis(
                lax.collapse(pairwise, 2), entries, 2, mode="promise_in_bounds"
            )
        degree = terms.shape[1]
        return unary, reduce(jnp.add, jnp.unstack(terms, axis=1)) if degree <= 8 else terms.sum(1)

    def terms(self, states: Array) -> tuple[Array, Array]:
        def of_colour(given: tuple) -> Array:
            tables, own, neighbours = given
            unary, pairwise = self._local(tables, own, materialised(states[neighbours]))
            # Each edge is seen from both of its ends.
            return jnp.sum(materialised(unary + pairwise / 2), 0)

        given = self._tables(), states.reshape(*self.sites.shape, -1), self.neighbours
        loss = lax.map(jax.checkpoint(of_colour), given).sum(0)
        return loss, jnp.zeros_like(loss)

    def begin(self, seed: Array, count: int) -> tuple[Cloud, None]:
        """The start is uniform on the states that are allowed."""
        ranks = jnp.cumsum(lax.collapse(self._tables()[0], 0, 2) < jnp.inf, 1)
        picks = _uniforms(nth_key(seed, 0), len(ranks), count) * ranks[:, -1:]
        kind = jnp.int8 if ranks.shape[1] <= 64 else jnp.int32
        states = jnp.sum(ranks[:, :-1, None] <= picks[:, None], 1, kind)
        loss, zeros = self.terms(states)
        log_count = jnp.log(ranks[self.slots, -1].astype(loss.dtype)).sum()
        return Cloud(states, loss, zeros - log_count, zeros + log_count), None

    def move(self, key: Array, cloud: Cloud, tuning: None, turn: Turn) -> tuple:
        (num_colours, width), num_states = self.sites.shape, self.unary.shape[1]
        tables = self._tables()

        def update(index: Array, states: Array) -> Array:
            colour = index % num_colours
            local = jax.tree.map(lambda a: a[colour], tables)
            near = materialised(states[self.neighbours[colour]])
            uniforms = _uniforms(jax.random.fold_in(key, index), width, states.shape[1])
            first: Any = 0
            second: Any = 1
            if num_states != 2:
                first = lax.dynamic_slice_in_dim(states, colour * width, width)
                offset, uniforms = jnp.divmod(uniforms * (num_states - 1), 1)
                second = (first + 1 + offset.astype(states.dtype)) % num_states
            gap = sum(self._local(local, second, near)) - sum(self._local(local, first, near))
            is_second = uniforms * (1 + jnp.exp(gap * (turn.beta / self.coldest))) < 1
            new = jnp.where(is_second, second, first).astype(states.dtype)
            return lax.dynamic_update_slice_in_dim(states, materialised(new), colour * width, 0)

        # The loss costs a few sweeps, so a stage that is slow to mix asks for it less and less.
        num_sweeps = jnp.minimum(3 + 3 * turn.num_moves, 32)
        states = lax.fori_loop(0, num_sweeps * num_colours, update, cloud.states)
        cloud = cloud._replace(states=states, loss=self.terms(states)[0])
        relabelled = partial(self._relabelled, jax.random.fold_in(key, 2**30), turn.beta)
        is_due = (turn.num_moves == 0) & (turn.beta == 1)
        return lax.cond(is_due, relabelled, lambda cloud: cloud, cloud), None

    def _relabelled(self, key: Array, beta: Array, cloud: Cloud) -> Cloud:
        """A Metropolis move of all sites at once, between phases that single sites cannot cross."""
        num_states, uniforms = self.unary.shape[1], _uniforms(key, 2, cloud.loss.size)
        states = (cloud.states + (uniforms[0] * num_states).astype(cloud.states.dtype)) % num_states
        trial = cloud._replace(states=states, loss=self.terms(states)[0])
        is_accepted = jnp.log(uniforms[1]) < (cloud.loss - trial.loss) * (beta / self.coldest)
        return jax.tree.map(partial(jnp.where, is_accepted), trial, cloud)


def _uniforms(key: Array, rows: int, columns: int) -> Array:
    """A table of numbers in (0, 1): MurmurHash3's finaliser of a word for each row and column.

    Threefry for every entry would take several times as long as the rest of a sweep.
    """
    words = materialised(jax.random.bits(key, (2, rows + columns), jnp.uint32))
    bits = mixed(words[0, :rows, None] * (words[1, rows:] | 1) + words[0, rows:])
    return ((bits >> 9).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-23
