"""Free-form mean field for discrete pairwise models, such as Ising's and Potts's.

Over products ``q = Π q_i``, the free energy ``E_q[L] − T·H(q)`` is least in one factor at
``q_i = gibbs(E[L | x_i], T)``. `step` makes that update at each site in turn.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import inputs, kernels, labels
from fejax._base.implicit import as_minimiser, as_minimum
from fejax._base.inputs import ArrayLike
from fejax._base.records import Record
from fejax._base.solver import Solution, Status, first_status, has_answer, iterate, pursue, report
from fejax._base.streams import as_seed, nth_key
from fejax.core.arguments import as_loss
from fejax.core.free_energy import free_energy, gibbs

__all__ = ["State", "init", "step"]

# Sweeps that compute fewer values than this end too soon to need interrupting.
_MOST_WORK_AT_ONCE = 2**15
_FEW_STATES = 8


class PairwiseModel(Record):
    """The loss ``Σ_i unary[i, x_i] + Σ_e pairwise[e, x_i, x_j]``, where ``edges[e] = (i, j)``.

    Attributes:
        unary: Shape ``(sites, states)``. ``+inf`` forbids a state.
        edges: Pairs of different sites, of shape ``(edges, 2)``.
        pairwise: Finite losses of shape ``(edges, states, states)``, or one table for all edges.
    """

    unary: ArrayLike
    edges: ArrayLike
    pairwise: ArrayLike


def ising(fields: ArrayLike, edges: ArrayLike, couplings: ArrayLike = 1.0) -> PairwiseModel:
    """The loss ``−Σ h_i s_i − Σ J_e s_i s_j``. States 0 and 1 are the spins −1 and +1."""
    spins = np.array([-1, 1], np.int8)
    fields, couplings = _by_site(fields), _by_edge("couplings", couplings, edges)
    fields, couplings = inputs.as_array("fields", fields), inputs.as_array("couplings", couplings)
    return PairwiseModel(_outer(-fields, spins), edges, _outer(-couplings, np.outer(spins, spins)))


def potts(unary: ArrayLike, edges: ArrayLike, couplings: ArrayLike = 1.0) -> PairwiseModel:
    """The loss ``Σ unary[i, x_i] − Σ J_e [x_i = x_j]``."""
    unary, couplings = _by_site(unary), _by_edge("couplings", couplings, edges)
    unary, couplings = inputs.as_array("unary", unary), inputs.as_array("couplings", couplings)
    agreement = np.eye(np.atleast_1d(np.shape(unary))[-1], dtype=np.int8)
    return PairwiseModel(unary, edges, _outer(-couplings, agreement))


def _by_site(values: Any) -> Any:
    """Rows in the order of their labels, if those are the numbers by which edges name sites."""
    index = labels.rows_of(values)
    is_numbered = index is not None and set(index) == set(range(len(index)))
    return values.sort_index() if is_numbered else values


def _by_edge(name: str, values: Any, edges: Any) -> Any:
    return labels.on_rows(name, values, labels.rows_of(edges))


@kernels.broadcasting
def _outer(values: ArrayLike, table: np.ndarray) -> Array:
    values = np.asarray(values) if inputs.on_host(values) else values
    return values.reshape(values.shape + (1,) * table.ndim) * table


class MeanField(Solution):
    """The result of `mean_field`.

    Attributes:
        q: Each site's probabilities, of shape ``(sites, states)``.
        free_energy: ``E_q[L] − T·H(q)``, which is at least the true ``−T log Z``.
        log_partition_bound: ``−free_energy / T``, which is at most ``log Z``.
    """

    q: Array
    free_energy: Array
    log_partition_bound: Array


class State(Solution):
    """The probabilities between sweeps, and a colour for each site that no neighbour shares."""

    q: Array
    colours: Array


@kernels.broadcasting
def step(
    state: State, model: PairwiseModel, temperature: ArrayLike = 1.0, tol: float | Array = 1e-5
) -> State:
    """One sweep: each colour's sites in turn take the Gibbs distribution of their expected loss."""
    model, axis = _cast(model, state.q.dtype), _states_axis(state.q)

    def update(colour: Array, q: Array) -> Array:
        loss = jnp.moveaxis(model.unary, 1, axis) + _field(q, model)
        is_due = jnp.expand_dims(state.colours == colour, axis)
        return jnp.where(is_due, gibbs(loss, temperature, axis=axis), q)

    q = lax.fori_loop(0, state.colours.max() + 1, update, jnp.moveaxis(state.q, 1, axis))
    q = jnp.moveaxis(q, axis, 1)
    is_done = ~(jnp.abs(q - state.q).max() > tol)
    status = first_status((is_done, Status.CONVERGED))
    return state.replace(q=q, status=status, num_steps=state.num_steps + 1)


def _states_axis(by_site: Array) -> int:
    """Where sweeps keep the states. A CPU vectorises the last axis, so few of them go first."""
    return 0 if by_site.shape[1] <= _FEW_STATES else 1


def _field(q: Array, model: PairwiseModel) -> Array:
    """The pairwise loss that each state of each site expects from its neighbours."""
    (i, j), tables = model.edges.T, model.pairwise
    if _states_axis(model.unary):
        from_second = jnp.sum(tables * q[j][:, None, :], 2)
        from_first = jnp.sum(tables * q[i][:, :, None], 1)
        return jnp.zeros_like(q).at[i].add(from_second).at[j].add(from_first)
    tables = jnp.moveaxis(tables.reshape(-1, len(q), len(q)), 0, 2)
    to_first = sum(tables[:, k] * q[k, j] for k in range(len(q)))
    to_second = sum(tables[k] * q[k, i] for k in range(len(q)))
    return jnp.zeros_like(q).at[:, i].add(to_first).at[:, j].add(to_second)


def _free_energy(q: Array, problem: tuple[PairwiseModel, Array]) -> Array:
    (model, temperature), axis = problem, _states_axis(q)
    q, unary = (jnp.moveaxis(a, 1, axis) for a in (q, model.unary))
    # Each edge is seen from both of its ends.
    return jnp.sum(free_energy(q, unary + _field(q, model) / 2, temperature, axis=axis))


def mean_field(
    key: Array,
    model: PairwiseModel,
    temperature: ArrayLike = 1.0,
    *,
    num_starts: int = 6,
    max_steps: int = 5000,
    tol: float = 1e-5,
) -> MeanField:
    """The product of independent sites with the least free energy that the starts reach.

    Each site in turn takes the `gibbs` distribution of its expected loss, so the free energy never
    rises. Sites that are not neighbours move together.

    Args:
        key: A PRNG key, for the starts.
        model: A `PairwiseModel`, such as `ising` and `potts` give.
        temperature: One finite number. At 0, this is the method of iterated conditional modes.
        num_starts: The first leans to no state, the next two each to one, and the rest at random.
        max_steps: The limit on sweeps over all sites.
        tol: The largest change of a probability in a sweep at which to stop.

    Example:
        >>> result = mean_field(jax.random.key(0), ising([0.1, 0.0], [(0, 1)]), temperature=0.5)
        >>> print(result.q[:, 1])
        [0.9858 0.9799]
    """
    key, temperature = inputs.as_key(key), inputs.as_one_temperature(temperature)
    tol, num_starts = inputs.as_non_negative("tol", tol), inputs.as_count("num_starts", num_starts)
    model = checked_model(model)
    work = num_starts * (np.size(model.unary) + len(model.edges) * np.shape(model.unary)[1] ** 2)
    solve = _solve_at_once if work <= _MOST_WORK_AT_ONCE else _solve
    result = solve(key, model, temperature, max_steps, tol, num_starts, work)
    return report("mean_field", result)


def checked_model(model: PairwiseModel) -> PairwiseModel:
    """The model as arrays, in the order of any labels."""
    if not isinstance(model, PairwiseModel):
        raise ValueError(f"model is a {type(model).__name__}. Pass a PairwiseModel.")
    unary, pairwise = _by_site(model.unary), model.pairwise
    states = labels.columns_of(unary) or labels.columns_of(pairwise)
    pairwise = labels.in_order("pairwise", pairwise, states)
    if labels.rows_of(pairwise) is not None:
        pairwise = labels.in_order("pairwise", pairwise.T, states).T
    unary, pairwise = as_loss("unary", unary), inputs.as_array("pairwise", pairwise)
    edges = inputs.as_array("edges", model.edges)
    edges = edges if np.size(edges) else np.zeros((0, 2))
    if np.ndim(unary) != 2 or np.shape(edges)[1:] != (2,):
        raise ValueError(
            f"unary has shape {np.shape(unary)} and edges {np.shape(edges)}. Pass (sites, states) "
            "and (edges, 2)."
        )
    num_sites, num_states = unary.shape
    if np.shape(pairwise) not in ((num_states,) * 2, (len(edges), num_states, num_states)):
        raise ValueError(
            f"pairwise has shape {np.shape(pairwise)}. Pass one {num_states} × {num_states} table "
            f"or coupling, or one for each of the {len(edges)} edges."
        )
    advice = (
        f"is not allowed. An edge joins two different sites, numbered from 0 to {num_sites - 1}."
    )
    inputs.require("edges", edges, partial(_is_edge, num_sites), advice)
    inputs.require("pairwise", pairwise, np.isfinite, "is not finite. Pass a large number.")
    return PairwiseModel(unary, edges.astype(np.int32), pairwise)


def _is_edge(num_sites: int, edges: Array) -> Array:
    return (edges >= 0) & (edges < num_sites) & (edges % 1 == 0) & (edges != edges[:, ::-1])


def _solve(
    key: Array,
    model: PairwiseModel,
    temperature: Any,
    max_steps: int,
    tol: float,
    num_starts: int,
    work: int,
) -> MeanField:
    dtype = inputs.float_dtype(model.unary, model.pairwise)
    problem = _cast(model, dtype), jnp.asarray(temperature, dtype)
    fixed = lax.stop_gradient(problem)
    states = _begin(key, fixed[0], num_starts)
    states = pursue("mean_field", partial(_advance, *fixed, tol), states, max_steps, work)
    return _conclude(states, problem)


_solve_at_once = kernels.jit(_solve, static_argnames=("num_starts", "work"))


@partial(kernels.jit, static_argnames="num_starts")
def _begin(key: Array, model: PairwiseModel, num_starts: int) -> State:
    colour_key, start_key = jax.random.split(nth_key(as_seed(key), 0))
    first = init(colour_key, model)
    # Uniform sites are a saddle of a symmetric model, and random ones leave walls between domains.
    order = jnp.arange(num_starts)[:, None, None]
    leaning = jnp.where(order == 0, 0, 4 * (jnp.arange(first.q.shape[1]) == order - 1))
    noise = jax.random.normal(start_key, (num_starts, *first.q.shape), first.q.dtype)
    guesses = gibbs(jnp.where(order < 3, noise / 10 - leaning, 2 * noise))
    return first.replace(
        q=guesses,
        status=jnp.tile(first.status, num_starts),
        num_steps=jnp.zeros(num_starts, jnp.int32),
    )


@kernels.jit
def _advance(
    model: PairwiseModel, temperature: Array, tol: Any, states: State, limit: Any
) -> State:
    sweep = partial(step, model=model, temperature=temperature, tol=tol)

    def run(state: State) -> State:
        # The starts share their colours, which a batched loop would otherwise copy for each.
        return iterate(
            lambda s: sweep(s.replace(colours=states.colours)).replace(colours=None), state, limit
        )

    return jax.vmap(run)(states.replace(colours=None)).replace(colours=states.colours)


@kernels.jit
def _conclude(states: State, problem: tuple[PairwiseModel, Array]) -> MeanField:
    (model, temperature), fixed = problem, lax.stop_gradient(problem)
    values = jax.vmap(_free_energy, (0, None))(states.q, fixed)
    best = jax.tree.map(lambda leaf: leaf[jnp.argmin(values)], states.replace(colours=None))
    is_valid = _is_edge(len(model.unary), model.edges).all() & ~jnp.isnan(values).any()
    status = first_status(
        (~is_valid, Status.INVALID),
        (jnp.isinf(values).all(), Status.INFEASIBLE),
        default=best.status,
    )
    factor = inputs.nan_unless(has_answer(status), values.dtype)
    shift = as_minimiser(_shifted_free_energy, lambda _, v: v, 0 * best.q, (best.q, problem))
    q = _shifted(shift, best.q)
    value = as_minimum(_free_energy, values.min(), q, problem) * factor
    return MeanField(
        q * factor, value, -value / temperature, status=status, num_steps=best.num_steps
    )


def _cast(model: PairwiseModel, dtype: np.dtype) -> PairwiseModel:
    unary, pairwise = jnp.asarray(model.unary, dtype), jnp.asarray(model.pairwise, dtype)
    return PairwiseModel(unary, jnp.asarray(model.edges), pairwise)


def _shifted(shift: Array, q: Array) -> Array:
    """``q`` moved along the simplex, in coordinates where the entropy's curvature is 1."""
    change = jnp.sqrt(q) * shift
    return q + change - q * change.sum(1, keepdims=True)


def _shifted_free_energy(shift: Array, given: tuple[Array, tuple[PairwiseModel, Array]]) -> Array:
    q, problem = given
    # The last term pins the one direction at each site that does not move q.
    return _free_energy(_shifted(shift, q), problem) + jnp.sum((jnp.sqrt(q) * shift).sum(1) ** 2)


@kernels.broadcasting
def init(key: Array, model: PairwiseModel) -> State:
    """Uniform probabilities, which you may replace, and a colouring of the sites."""
    unary, (i, j) = jnp.asarray(model.unary), jnp.asarray(model.edges).T
    ends, others = jnp.concatenate([i, j]), jnp.concatenate([j, i])
    priority = jax.random.permutation(key, len(unary))

    def largest_neighbour(values: Array) -> Array:
        return jnp.full_like(values, -1).at[ends].max(values[others])

    def paint(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        # Luby's rule: of the sites that could take this colour, those that outrank their rivals do.
        colours, colour = carry
        is_free = (colours < 0) & (largest_neighbour(colours) < colour)
        ranks = jnp.where(is_free, priority, -1)
        is_painted = is_free & (ranks >= largest_neighbour(ranks))
        return jnp.where(is_painted, colour, colours), colour + ~is_free.any()

    blank = jnp.full(len(unary), -1, jnp.int32), jnp.int32(0)
    colours, _ = lax.while_loop(lambda carry: jnp.any(carry[0] < 0), paint, blank)
    q = jnp.full(unary.shape, 1 / unary.shape[1], inputs.float_dtype(unary, model.pairwise))
    return State(q, colours, status=first_status(), num_steps=jnp.int32(0))
