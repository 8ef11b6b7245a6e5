"""A user's problem, restated over one flat vector of unconstrained parameters."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from fejax._base import inputs
from fejax._base.callables import Traced, trace, trace_scalar
from fejax._base.inputs import ArrayLike, PyTree
from fejax._base.platform import block_rows
from fejax._base.records import Record, static
from fejax._base.rows import map_rows
from fejax.core.bounds import elbo_of_draws
from fejax.core.penalties import KL, Penalty
from fejax.variational import families, priors, transforms
from fejax.variational.families import Diagonal

# Fewer points than this at once would waste the matrix products in a loss.
_SMALLEST_BATCH = 32


class Space(Record):
    """The parameters' own structure.

    Attributes:
        start: The first guess, unconstrained.
        transforms: The transform, or ``None``, of each leaf.
    """

    start: PyTree
    transforms: list[Any]

    def flat_start(self) -> Array:
        return ravel_pytree(self.start)[0]

    def unravel(self, point: Array) -> PyTree:
        leaves, structure = jax.tree.flatten(self.start)
        parts = lax.split(point, [leaf.size for leaf in leaves]) if leaves[1:] else [point]
        shaped = [x.reshape(y.shape) for x, y in zip(parts, leaves, strict=True)]
        return jax.tree.unflatten(structure, shaped)

    def constrain(self, point: Array) -> tuple[PyTree, Array | float]:
        """The parameters at a flat point, and the logarithm of the Jacobian's determinant."""
        return transforms.constrain(self.transforms, self.unravel(point))

    @property
    def flat(self) -> jax.ShapeDtypeStruct:
        leaves = jax.tree.leaves(self.start)
        return jax.ShapeDtypeStruct((sum(leaf.size for leaf in leaves),), leaves[0].dtype)


def as_space(init: PyTree, prior: Any, transform: PyTree) -> Space:
    """Check a first guess, and take it to the unconstrained space."""
    labelled = jax.tree.leaves(init, inputs.is_list_of_numbers)
    init = jax.tree.map(
        lambda x: inputs.as_array("init", x), init, is_leaf=inputs.is_list_of_numbers
    )
    leaves = jax.tree.leaves(init)
    if not sum(map(np.size, leaves)):
        raise ValueError(f"init = {init!r} has no parameters. Pass a first guess of them.")
    for leaf in leaves:
        inputs.require("init", leaf, np.isfinite, "is not finite. Pass a finite first guess.")
    dtype = inputs.float_dtype(*leaves)
    init = jax.tree.map(lambda x: (np if inputs.on_host(x) else jnp).asarray(x, dtype), init)
    given, implied = transforms.per_leaf(transform, init), priors.implied_transforms(prior, init)
    chosen = [b if a is None else a for a, b in zip(given, implied, strict=True)]
    chosen = [transforms.in_order_of(x, t) for x, t in zip(labelled, chosen, strict=True)]
    return Space(transforms.unconstrain(chosen, init), chosen)


def as_temperature(temperature: ArrayLike) -> Any:
    """One temperature above 0: at 0 the answer is a point, which has no density."""
    temperature = inputs.as_one_temperature(temperature, finite=False)
    advice = "is not allowed. Pass one above 0; for the limit, minimise the loss itself."
    inputs.require("temperature", temperature, lambda t: t > 0, advice)
    return temperature


def trace_penalty(penalty: Any, prior: Any, space: Space, example: Diagonal) -> Traced | None:
    """``D`` as a function of a family's coordinates; ``None`` for KL, which needs none."""
    if isinstance(penalty, KL):
        return None
    if isinstance(penalty, Penalty) or not callable(penalty):
        raise ValueError(
            f"penalty = {penalty!r} does not apply to Gaussians. Pass `fejax.KL()`, "
            "`Renyi(alpha)`, or a function of q and the prior."
        )
    if any(transform is not None for transform in space.transforms):
        raise ValueError(
            "A penalty other than KL needs parameters without constraints. Apply the transform "
            "inside the loss, and put the prior on its argument."
        )
    if isinstance(penalty, priors.Renyi):
        alpha = inputs.as_array("alpha", penalty.alpha)
        advice = "is not allowed. Pass a finite order above 0."
        inputs.require("alpha", alpha, lambda a: (a > 0) & (a < np.inf), advice)

    def divergence(q: Diagonal, penalty: Any) -> Array:
        return penalty(families.structured(q.gaussian(), space.unravel), prior)

    if isinstance(penalty, Record):
        return trace_scalar("penalty", divergence, example, args=(penalty,))
    return trace_scalar("penalty", lambda q: divergence(q, penalty), example)


class Target(Record):
    """What `pose` returns, and the solvers' ``step`` takes.

    Attributes:
        space: The parameters' structure and first guess.
        terms: At a flat point, the loss, and the log prior with the transforms' Jacobian.
        temperature: ``T``.
        penalty: ``D``, or ``None`` for KL.
        draw: A flat point from the prior, for a raw seed; NaN where the prior cannot be sampled.
        family: The class of the family.
        columns: The number of columns of the family's ``mixing``.
    """

    space: Space
    terms: Traced
    temperature: Array
    penalty: Traced | None
    draw: Traced
    family: type[Diagonal] = static()
    columns: int = static()

    def energy(self, point: Array) -> Array:
        """Minus the log density, up to a constant, of the Gibbs posterior ``p·exp(−L/T)``."""
        loss, log_prior = self.terms(point)
        return loss / self.temperature - log_prior

    def integrand(self, point: Array) -> Array:
        """The part of ``J/T`` that is an expectation under ``q``."""
        return (
            self.energy(point) if self.penalty is None else self.terms(point)[0] / self.temperature
        )

    def regulariser(self, q: Diagonal) -> Array:
        """The rest of ``J/T``."""
        return -q.gaussian().entropy() if self.penalty is None else self.penalty(q)

    def objective(self, q: Diagonal, noise: Array) -> Array:
        """``J/T``, with the expectation taken over the draws that ``noise`` gives."""
        values = self.map(self.integrand, q.mean + q.deviations(noise))
        return -elbo_of_draws(-values, self.regulariser(q))

    @property
    def width(self) -> int:
        """The size of the largest array that the loss makes at one point."""
        return self.terms.program.width

    @property
    def work(self) -> int:
        """About how many values a step of a solver computes."""
        size = self.space.flat.size
        points = 32 + (2 * size if self.family is families.Full else 0)
        return points * self.width + size * (32 + self.columns) * (1 + self.columns)

    @property
    def batch_size(self) -> int:
        """How many points at once the loss's scratch memory allows."""
        return 2 * max(block_rows(1) // self.width, _SMALLEST_BATCH)

    def map(self, fn: Callable[[Array], Any], points: Array) -> Any:
        """``vmap(fn)(points)``, in batches small enough for the loss's scratch memory."""
        return map_rows(fn, points, self.batch_size)

    def whitened(self, q: Diagonal, noise: Array) -> tuple[Array, Array]:
        """The energy at each draw that rows of ``noise`` give, and its gradient in that row."""
        deviations, pull_back = jax.vjp(q.gaussian().colour, noise)
        values, gradients = self.map(jax.value_and_grad(self.energy), q.mean + deviations)
        return values, *pull_back(gradients)

    def around(self, key: Array, mean: Array) -> Diagonal:
        """A narrow member of the family, from which the first steps are nearly Newton's."""
        scale = jnp.maximum(0.1, jnp.abs(mean) / 1000)
        return families.around(key, self.family, self.columns, mean, scale)


def pose(
    loss: Callable[..., Array],
    init: PyTree,
    temperature: ArrayLike = 1.0,
    prior: Any = None,
    *,
    args: tuple = (),
    family: str | None = None,
    rank: int | None = None,
    transform: PyTree = None,
    penalty: Any = KL(),
) -> Target:
    """The problem that `fit` solves, with its arguments, for driving a solver step by step."""
    temperature, space = as_temperature(temperature), as_space(init, prior, transform)
    kind, columns = families.choose(family, rank, space.flat.size)
    if not callable(loss):
        raise ValueError(f"loss must be a function, but is a {type(loss).__name__}.")

    def terms(point: Array, *args: Any) -> tuple[Array, Array]:
        params, log_det = space.constrain(point)
        value = loss(params, *args)
        if not isinstance(value, (jax.Array, float, int)) or np.ndim(value):
            found = jax.tree.map(np.shape, value)
            raise ValueError(
                f"loss must return a scalar, but returns shape {found}. Sum its terms."
            )
        log_prior = priors.log_prior(prior, params) + log_det
        return jnp.asarray(value, point.dtype), jnp.asarray(log_prior, point.dtype)

    def draw(seed: Array) -> Array:
        params = priors.draw(seed, prior, space.constrain(space.flat_start())[0])
        return ravel_pytree(transforms.unconstrain(space.transforms, params))[0].astype(flat.dtype)

    flat = space.flat
    mixing = jax.ShapeDtypeStruct((flat.size, columns), flat.dtype) if columns else None
    example = kind(flat, flat, mixing)  # type: ignore[arg-type]
    return Target(
        space,
        trace("loss", terms, flat, args=args),
        (np if inputs.on_host(temperature) else jnp).asarray(temperature, flat.dtype),
        trace_penalty(penalty, prior, space, example),
        trace("prior", draw, jax.ShapeDtypeStruct((2,), np.uint32)),
        kind,
        columns,
    )


def explain_invalid(target: Target) -> str:
    """Why a solver could not start."""
    target = lax.stop_gradient(target)
    start = target.space.flat_start()
    if not target.temperature > 0:
        return f"temperature = {target.temperature} is not allowed. Pass one above 0."
    if not jnp.isfinite(start).all():
        return "init lies outside the range of its transform or prior. Start strictly inside it."
    for name, value in zip(("loss", "log prior"), target.terms(start), strict=True):
        if not jnp.isfinite(value):
            return f"The {name} is {value} at init. Start where it is finite, and check the data."
    return (
        "The loss, its gradient or the penalty is not finite close to init. Start inside the "
        "support, and pass a transform for each constrained parameter."
    )
