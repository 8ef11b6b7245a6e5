"""EM for the user's own model with a discrete latent variable (Dempster, Laird and Rubin, 1977).

With the loss ``L = −log p(z, y)``, each row's E-step is ``q = gibbs(L, T)``. The M-step lowers
``Σ_rows E_q[L]``, in closed form or by an optimiser's update.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from fejax._base import callables, inputs, kernels, labels
from fejax._base.callables import Traced, trace
from fejax._base.derivatives import with_derivatives_of
from fejax._base.inputs import ArrayLike, PyTree
from fejax._base.numerics import is_traced, weigh
from fejax._base.results import Result
from fejax._base.sharding import fits_on_any_mesh
from fejax._base.solver import Status, report
from fejax.core.free_energy import gibbs, min_free_energy
from fejax.core.problem import normalised
from fejax.latent._engine import finishing, loop
from fejax.latent._engine.finishing import Fit, nan_unless
from fejax.latent._engine.latent_model import as_row_weights
from fejax.latent._engine.loop import EMProblem, EMRun, EMStep
from fejax.latent.families.family import relative_change

__all__ = ["State", "fit", "init", "step"]

_MOST_HALVINGS = 24


class _UserProblem(EMProblem):
    """Its parameters are the user's and the optimiser's state."""

    log_joint: Traced
    data: PyTree
    weights: Array

    def work(self, params: PyTree) -> int:
        return len(self.weights) * self.log_joint.program.width

    def loss(self, params: PyTree) -> Array:
        loss = -jax.vmap(self.log_joint, (None, 0), 1)(params, self.data)
        # A row of no weight may be invalid. If it is not, its weight has a derivative.
        is_kept = (self.weights > 0) | jnp.isfinite(loss.min(0))
        return jnp.where(is_kept[None], loss, 0).astype(self.weights.dtype)

    def free_energy(self, params: PyTree, temperature: Any) -> Array:
        return weigh(self.weights, min_free_energy(self.loss(params[0]), temperature, axis=0)).sum()


class _ClosedForm(_UserProblem):
    m_step: Traced

    def step(self, params: PyTree) -> EMStep:
        old = params[0]
        loss = self.loss(old)
        q = gibbs(loss, self.temperature, axis=0)
        new = self.m_step(old, self.data, (q * (self.weights * self.total)).T)
        new = optax.tree.cast_like(new, old)
        free_energy = weigh(self.weights, loop.minimum_at(q, loss, self.temperature)).sum()
        return EMStep(free_energy, (new, None), relative_change(new, old))


class _Gradient(_UserProblem):
    """Its M-step is an optimiser's update. ``start`` is set for the sake of its derivative."""

    update: Traced
    start: PyTree = None

    def loss(self, params: PyTree) -> Array:
        def held(leaf: Array, start: Array) -> Array:
            # What the optimiser has never moved follows the start.
            return leaf + jnp.where(leaf == start, loop.motion(start), 0)

        return super().loss(
            params if self.start is None else jax.tree.map(held, params, self.start)
        )

    def is_stationary(self) -> Any:
        return True

    def step(self, params: PyTree) -> EMStep:
        old, opt_state = params
        value = self.free_energy(params, self.temperature)
        shares = gibbs(self.loss(old), self.temperature, axis=0) * self.weights
        updates, opt_state = self.update(old, opt_state, self.data, shares)

        def moved(halvings: Array) -> PyTree:
            return optax.apply_updates(old, optax.tree.scale(0.5**halvings, updates))

        def is_too_far(halvings: Array) -> Array:
            allowed = value + 2 * jnp.finfo(value.dtype).eps * jnp.abs(value)
            is_lower = self.free_energy((moved(halvings), None), self.temperature) <= allowed
            return ~is_lower & (halvings < _MOST_HALVINGS)

        halvings = lax.while_loop(is_too_far, lambda count: count + 1, jnp.zeros_like(value))
        new = optax.tree.where(halvings < _MOST_HALVINGS, moved(halvings), old)
        # The whole update, so that a refused one does not pass for convergence.
        distance = relative_change(optax.apply_updates(old, updates), old)
        return EMStep(value, (new, opt_state), distance)

    def with_derivatives(self, params: PyTree, start: PyTree = None) -> PyTree:
        # The optimiser may impose constraints that cannot be seen from here.
        def unknown(problem: _Gradient, params: PyTree) -> PyTree:
            value = problem.free_energy((params, None), problem.temperature)
            return jax.tree.map(lambda leaf: leaf + (jnp.nan * value).astype(leaf.dtype), params)

        return with_derivatives_of(unknown, params[0], self, params[0]), params[1]


class State(Result):
    """The state between steps.

    Attributes:
        params: The parameters so far.
        opt_state: The optimiser's state, or None.
        free_energy: The last batch's free energy per row, before the step.
        num_steps: The number of steps taken.
    """

    params: PyTree
    opt_state: PyTree
    free_energy: Array
    num_steps: Array


@fits_on_any_mesh
def fit(
    log_joint: Callable[..., Array],
    init: PyTree,
    data: PyTree,
    temperature: ArrayLike = 1.0,
    *,
    m_step: Callable[..., PyTree] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    weights: ArrayLike | None = None,
    args: tuple = (),
    max_steps: int = 1000,
    tol: ArrayLike = 1e-9,
) -> Fit:
    """Minimise ``Σ_rows min_q E_q[−log p(z, y)] − T·H(q)`` over any pytree of parameters.

    Args:
        log_joint: ``log_joint(params, y, *args)`` for one row ``y``: ``log p(z, y)`` for each value
            of the latent variable, shape ``(k,)``.
        init: The parameters to start from.
        data: An array with one row per example, or a tuple or dict of them.
        temperature: 1 is EM, 0 is hard EM, and higher ones anneal.
        m_step: ``m_step(params, data, responsibilities, *args)`` returns the new parameters. The
            responsibilities have shape ``(rows, k)``, and are already multiplied by the weights.
        optimizer: In place of ``m_step``, an optax transform. Each M-step is one of its updates on
            the mean loss, halved until the free energy does not rise.
        weights: How many times each row counts.
        args: Further arguments of both functions.
        max_steps: The step limit.
        tol: The fit ends when the squared relative change of the parameters, and the fall in the
            free energy per row, are less than this.

    Example:
        >>> def log_joint(bias, heads):  # Ten tosses of a fair coin, or of a biased one.
        ...     p = jnp.array([0.5, bias])
        ...     return jnp.log(0.5) + heads * jnp.log(p) + (10 - heads) * jnp.log1p(-p)
        >>> def m_step(bias, heads, q):
        ...     return q[:, 1] @ heads / (10 * q[:, 1].sum())
        >>> round(float(fit(log_joint, 0.6, [5, 9, 4, 10, 9], m_step=m_step).params), 2)
        0.93
    """
    max_steps, tol = inputs.as_count("max_steps", max_steps, 0), inputs.as_scalar("tol", tol)
    state = _init(init, optimizer)
    problem = _problem(state, log_joint, data, temperature, m_step, optimizer, weights, args)
    if isinstance(problem, _Gradient) and is_traced(state.params):
        problem = problem.replace(start=state.params)
    run = _begin(problem, state, max_steps)
    result = finishing.conclude("em.fit", problem, run, None, max_steps, tol)
    message = (
        "em.fit met NaN, or a row that is impossible under every value of the latent variable. "
        "Check the data and weights, and that the M-step keeps the parameters valid."
    )
    return report(
        "em.fit", result.replace(params=result.params[0]), {Status.INVALID: lambda: message}
    )


def init(params: PyTree, optimizer: optax.GradientTransformation | None = None) -> State:
    """The state from which `step` starts."""
    params = jax.tree.map(_as_float, params, is_leaf=inputs.is_list_of_numbers)
    nan = jnp.full((), jnp.nan, inputs.float_dtype(*jax.tree.leaves(params)))
    return State(params, None if optimizer is None else optimizer.init(params), nan, jnp.int32(0))


_init = init


@fits_on_any_mesh
def step(
    state: State,
    log_joint: Callable[..., Array],
    data: PyTree,
    temperature: ArrayLike = 1.0,
    *,
    m_step: Callable[..., PyTree] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    weights: ArrayLike | None = None,
    args: tuple = (),
) -> State:
    """An E-step and an M-step, with the arguments of `fit`. Data may be a new batch each time."""
    return _step(
        _problem(state, log_joint, data, temperature, m_step, optimizer, weights, args), state
    )


def _as_float(leaf: Any) -> Array:
    leaf = inputs.as_array("init", leaf)
    return jnp.asarray(leaf, inputs.float_dtype(leaf))


def _as_rows(leaf: Any) -> Any:
    values = inputs.as_data("data", leaf)
    inputs.require("data", values, np.isfinite, "is not finite. Drop or fill in that row.")
    return values


def _beside(args: tuple, data: PyTree) -> tuple:
    """``args``, with those that label the same rows as the data in its order."""
    rows = jax.tree.leaves(data, inputs.is_list_of_numbers)
    leaves, structure = jax.tree.flatten(args, inputs.is_list_of_numbers)
    return jax.tree.unflatten(structure, labels.same_rows_where_alike(rows + leaves)[len(rows) :])


def _problem(
    state: State,
    log_joint: Callable[..., Array],
    data: PyTree,
    temperature: ArrayLike,
    m_step: Callable[..., PyTree] | None,
    optimizer: Any,
    weights: ArrayLike | None,
    args: tuple,
) -> _UserProblem:
    if (m_step is None) == (optimizer is None):
        raise ValueError("Pass exactly one of m_step and optimizer, such as `optax.adam(0.05)`.")
    data, weights = labels.same_rows(data=data, weights=weights)
    args = _beside(args, (data, weights))
    data = jax.tree.map(_as_rows, data, is_leaf=inputs.is_list_of_numbers)
    sizes = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(data)}
    if len(sizes) != 1 or sizes & {(), (0,)}:
        shapes = jax.tree.map(np.shape, data)
        raise ValueError(f"data has shapes {shapes}. Give each array the same rows, at least one.")
    ((num_rows,),), params = sizes, state.params
    row = jax.eval_shape(lambda data: jax.tree.map(lambda leaf: leaf[0], data), data)
    traced = trace("log_joint", log_joint, params, row, args=args)
    if len(getattr(traced.outputs, "shape", ())) != 1:
        found = jax.tree.map(lambda leaf: leaf.shape, traced.outputs)
        raise ValueError(
            f"log_joint returns shape {found}. For one row, return one value for each latent state."
        )
    weights, unit = as_row_weights(weights, num_rows)
    weights = np.ones(num_rows) if weights is None else weights
    like = jnp.zeros((), inputs.float_dtype(traced.outputs.dtype))
    temperature, total, is_valid, shares = _totals(
        inputs.as_scalar("temperature", temperature), weights, unit, like
    )
    shared = temperature, total, is_valid, traced, data, shares
    (k,) = traced.outputs.shape
    if m_step is None:
        q = jax.ShapeDtypeStruct((k, num_rows), like.dtype)
        update = trace("optimizer", _updater(optimizer, traced), params, state.opt_state, data, q)
        return _Gradient(*shared, update)
    responsibilities = jax.ShapeDtypeStruct((num_rows, k), like.dtype)
    closed = trace("m_step", m_step, params, data, responsibilities, args=args)
    returned, expected = (jax.tree.map(jnp.shape, tree) for tree in (closed.outputs, params))
    if returned != expected:
        raise ValueError(f"m_step returns shapes {returned}, but the parameters have {expected}.")
    return _ClosedForm(*shared, closed)


def _updater(optimizer: Any, log_joint: Traced) -> Callable[..., tuple[PyTree, PyTree]]:
    def update(params: PyTree, opt_state: PyTree, data: PyTree, shares: Array) -> tuple:
        def expected_loss(params: PyTree) -> Array:
            loss = -jax.vmap(log_joint, (None, 0), 1)(params, data)
            return weigh(shares, loss).sum()

        value, grad = jax.value_and_grad(expected_loss)(params)
        return optax.with_extra_args_support(optimizer).update(
            grad, opt_state, params, value=value, grad=grad, value_fn=expected_loss
        )

    return update


@kernels.jit
def _totals(temperature: Array, weights: Array, unit: float, like: Array) -> tuple:
    temperature, weights = jnp.asarray(temperature, like.dtype), weights.astype(like.dtype)
    shares, has_weights = normalised(weights, 0)
    return temperature, weights.sum() * unit, has_weights[0] & (temperature >= 0), shares


@partial(callables.jit, static_argnames="max_steps")
def _begin(problem: _UserProblem, state: State, max_steps: int) -> EMRun:
    return loop.begin(problem, (state.params, state.opt_state), max_steps)


@callables.jit
def _step(problem: _UserProblem, state: State) -> State:
    value, (params, opt_state), _ = problem.step((state.params, state.opt_state))
    params, value = nan_unless(problem.is_valid, (params, value))
    return State(params, opt_state, value.astype(state.free_energy.dtype), state.num_steps + 1)
