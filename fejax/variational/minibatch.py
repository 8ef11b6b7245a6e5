"""Variational inference by stochastic gradients, for large data and for network weights.

``J(q) = E_q[Σ_rows L] + T·D(q)`` is estimated on a random batch of rows and a mirrored pair of
reparameterised draws (Titsias and Lázaro-Gredilla 2014; Blundell et al. 2015).
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from fejax._base import callables, inputs, training
from fejax._base.blocks import blocked_sum
from fejax._base.callables import Traced, trace
from fejax._base.derivatives import undifferentiated
from fejax._base.inputs import ArrayLike, PyTree
from fejax._base.sharding import fits_on_any_mesh, num_shards
from fejax._base.solver import has_answer, report
from fejax.core.bounds import elbo_of_draws
from fejax.core.gaussian import Gaussian
from fejax.core.penalties import KL
from fejax.variational import families
from fejax.variational.families import Diagonal
from fejax.variational.posterior import Approximation
from fejax.variational.target import Target, as_gaussian, pose

_PAIRS_FOR_RESULT = 16
_PAIRS_FOR_MOMENTS = 256


class MinibatchPosterior(Approximation):
    """The result of `fit_minibatch`. It has converged if the free energy has levelled off.

    Attributes:
        q: The distribution of the parameters, as in `Posterior`.
        free_energy: ``E_q[L] + T·D(q)`` on all the data, from a few draws.
        free_energy_error: The standard error of the loss's part, at most.
        history: Its minibatch estimate at each step.
    """

    free_energy: Array
    free_energy_error: Array
    history: Array


@fits_on_any_mesh
def fit_minibatch(
    key: Array,
    loss: Callable[..., Array],
    init: PyTree,
    data: PyTree,
    temperature: ArrayLike = 1.0,
    prior: Any = None,
    *,
    args: tuple = (),
    family: str | None = None,
    rank: int | None = None,
    transform: PyTree = None,
    penalty: Any = KL(),
    optimizer: optax.GradientTransformation | None = None,
    init_scale: float = 0.01,
    batch_size: int = 256,
    num_steps: int = 5000,
) -> MinibatchPosterior:
    """`fit`, for a loss that is a sum over the rows of ``data``, by steps on random batches.

    Each step takes a mirrored pair of draws. Unlike `fit`, it is slow to follow strong
    correlations, so centre and scale the features.

    Args:
        key: A PRNG key.
        loss: ``loss(params, batch, *args)``: a vector with the loss of each row.
        init: A first guess of the parameters, such as a Flax module's.
        data: A pytree of arrays that have one row for each example.
        temperature: One finite number above 0.
        prior: As in `fit`.
        args: Further arguments of ``loss``.
        family: As in `fit`.
        rank: As in `fit`.
        transform: As in `fit`.
        penalty: As in `fit`.
        optimizer: Any optax optimiser. The default is Adam, with a rate that falls from 0.02 to 0,
            and steps in proportion to any mean above 1.
        init_scale: The standard deviation of the first Gaussian.
        batch_size: The rows in a step.
        num_steps: The number of steps.
    """
    key, temperature = inputs.as_key(key), inputs.as_one_temperature(temperature)
    data = training.as_table("data", data)
    num_rows = len(jax.tree.leaves(data)[0])
    batch_size = min(inputs.as_count("batch_size", batch_size), num_rows)
    init_scale = inputs.as_array("init_scale", init_scale)
    inputs.require("init_scale", init_scale, lambda s: s > 0, "is not allowed. Pass one above 0.")
    options = {"family": family, "rank": rank, "transform": transform, "penalty": penalty}
    # Everything but the data: the space, the family and the penalty.
    target = pose(lambda params: jnp.zeros(()), init, temperature, prior, **options)
    # A number on the host would become part of the compiled step.
    target, space = target.replace(temperature=jnp.asarray(target.temperature)), target.space

    def total_loss(point: Array, batch: PyTree, *args: Any) -> Array:
        rows, values = len(jax.tree.leaves(batch)[0]), loss(space.constrain(point)[0], batch, *args)
        if jnp.shape(values) != (rows,):
            raise ValueError(
                f"loss returns shape {jnp.shape(values)} for a batch of {rows} rows. Return one "
                "value for each row, with no sum or mean over them."
            )
        return jnp.sum(values, dtype=point.dtype)

    def traced_for(rows: int) -> Traced:
        batch = jax.tree.map(lambda a: jax.ShapeDtypeStruct((rows, *a.shape[1:]), a.dtype), data)
        return trace("loss", total_loss, space.flat, batch, args=args)

    left_over = (num_rows // num_shards(data, num_rows) - 1) % batch_size + 1
    losses = {rows: traced_for(rows) for rows in {batch_size, left_over}}
    target, losses, data = undifferentiated("fit_minibatch", (target, losses, data))
    is_plain = target.penalty is None and all(t is None for t in space.transforms)
    gaussian = as_gaussian(prior, space.start) if is_plain else None

    def objective(q: Diagonal, carry: None, key: Array, batch: PyTree) -> tuple[Array, Any]:
        deviation = q.deviations(jax.random.normal(key, (1, q.noise_size), q.mean.dtype))
        points = q.mean + jnp.concatenate([deviation, -deviation])
        # Per row, so that an optimiser's rate means the same for any amount of data.
        row_loss = jax.vmap(losses[batch_size], (0, None))(points, batch) / batch_size
        divergence = _divergence(target, gaussian, q, points) / num_rows
        return -elbo_of_draws(-row_loss, divergence, target.temperature), (None, None)

    init_key, train_key, result_key = jax.random.split(key, 3)
    optimizer = optimizer or _default_optimizer(num_steps)
    first = families.around(init_key, target.family, target.columns, space.flat_start(), init_scale)
    run = training.train(
        training.init(train_key, first, optimizer),
        objective,
        optimizer,
        data,
        num_steps=num_steps,
        batch_size=batch_size,
        description="fit_minibatch",
    )
    report("fit_minibatch", run, training.advice("fit_minibatch"))
    return _conclude(result_key, run, target, gaussian, losses, data, batch_size)


def _default_optimizer(num_steps: int) -> optax.GradientTransformation:
    def in_proportion(updates: Any, q: Any) -> Diagonal:
        # Adam's steps have a fixed length, and would never reach a mean in the thousands.
        mean = updates.mean * jnp.maximum(jnp.abs(q.mean), 1)
        # A row of the mixing moves as a whole by about as much as its scale does.
        unit = 1 if isinstance(q, families.Full) else q.gaussian().flat_stddev()[:, None]
        mixing = jax.tree.map(lambda change: change * unit / q.columns**0.5, updates.mixing)
        return updates.replace(mean=mean, mixing=mixing)

    return optax.chain(training.default_optimizer(0.02, num_steps), optax.stateless(in_proportion))


def _divergence(target: Target, prior: Gaussian | None, q: Diagonal, points: Array) -> Array:
    """``D(q)``: exact for a Gaussian prior, and otherwise with the log prior sampled."""
    if prior is not None:
        return families.structured(q.gaussian(), target.space.unravel).kl_divergence(prior)
    return jnp.mean(jax.vmap(target.integrand)(points)) + target.regulariser(q)


@partial(callables.jit, static_argnames="batch_size")
def _conclude(
    key: Array,
    run: training.Training,
    target: Target,
    prior: Gaussian | None,
    losses: dict[int, Traced],
    data: PyTree,
    batch_size: int,
) -> MinibatchPosterior:
    factor = inputs.nan_unless(has_answer(run.status) & (target.temperature > 0), run.losses.dtype)
    q = jax.tree.map(lambda leaf: lax.stop_gradient(leaf) * factor, run.state.params)
    points_key, moments_key = jax.random.split(key)
    points = q.mean + q.deviations(families.matched_noise(points_key, q, _PAIRS_FOR_RESULT))

    def loss_of_each_draw(batch: PyTree) -> Array:
        loss = losses[len(jax.tree.leaves(batch)[0])]
        return jax.vmap(loss, (0, None))(points, batch)

    totals = blocked_sum(loss_of_each_draw, data, rows=batch_size).reshape(2, -1).mean(0)
    divergence = _divergence(target, prior, q, points)
    noise = jax.random.normal(moments_key, (_PAIRS_FOR_MOMENTS, q.mean.size), q.mean.dtype)
    return MinibatchPosterior(
        target.space.distribution(q.gaussian(), noise),
        -elbo_of_draws(-totals, divergence, target.temperature),
        totals.std(ddof=1) / len(totals) ** 0.5,
        run.losses * len(jax.tree.leaves(data)[0]),
        status=run.status,
        num_steps=run.num_steps,
    )
