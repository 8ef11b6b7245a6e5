"""Maps from the real numbers, where the Gaussian lives, onto constrained parameters.

A transform has NumPyro's three methods, so NumPyro's own work too: calling it, ``inv(y)`` and
``log_abs_det_jacobian(x, y)``.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fejax._base import callables, inputs, labels
from fejax._base.blocks import blocked_sum
from fejax._base.callables import Traced, trace
from fejax._base.inputs import ArrayLike, PyTree
from fejax._base.platform import block_rows
from fejax._base.records import Record
from fejax._base.results import Result, per_member
from fejax.core.gaussian import Gaussian
from fejax.variational.numpyro_model import NumPyroModel


class Positive(Record):
    """``exp(x)``, for scales and rates."""

    def __call__(self, x: Array) -> Array:
        return jnp.exp(x)

    def inv(self, y: Array) -> Array:
        return jnp.log(y)

    def log_abs_det_jacobian(self, x: Array, y: Array) -> Array:
        return x


class Interval(Record):
    """``lower + (upper − lower)·sigmoid(x)``, for parameters between two finite bounds."""

    lower: ArrayLike = 0.0
    upper: ArrayLike = 1.0

    def __call__(self, x: Array) -> Array:
        return self.lower + (self.upper - self.lower) * jax.nn.sigmoid(x)

    def inv(self, y: Array) -> Array:
        return jnp.log(y - self.lower) - jnp.log(self.upper - y)

    def log_abs_det_jacobian(self, x: Array, y: Array) -> Array:
        return jnp.log(self.upper - self.lower) + jax.nn.log_sigmoid(x) + jax.nn.log_sigmoid(-x)


class Simplex(Record):
    """``softmax([x, 0])``, for probabilities along the last axis. ``x`` is one entry shorter."""

    def __call__(self, x: Array) -> Array:
        return jax.nn.softmax(self._logits(x))

    def inv(self, y: Array) -> Array:
        log = jnp.log(y) * inputs.nan_unless(inputs.is_distribution(y, -1), y.dtype)
        return log[..., :-1] - log[..., -1:]

    def log_abs_det_jacobian(self, x: Array, y: Array) -> Array:
        return jax.nn.log_softmax(self._logits(x)).sum(-1)

    def _logits(self, x: Array) -> Array:
        return jnp.concatenate([x, jnp.zeros((*x.shape[:-1], 1), x.dtype)], -1)


def spread_over(name: str, given: PyTree, params: PyTree, method: str) -> list[tuple[Any, PyTree]]:
    """Pair each object in ``given`` that has ``method`` with the part of ``params`` below it.

    A dictionary may leave keys out; what it leaves out is paired with ``None``.
    """
    if isinstance(given, type):
        raise ValueError(f"{name} has the class {given.__name__}. Pass an instance of it.")
    if given is None or hasattr(given, method):
        return [(given, params)]
    if isinstance(given, dict) and isinstance(params, dict):
        given = dict.fromkeys(params) | given
    structure: Any
    children, structure = jax.tree.flatten(given, lambda node: node is not given)
    parts, expected = jax.tree.flatten(params, lambda node: node is not params)
    if structure != expected or jax.tree_util.treedef_is_leaf(structure):
        raise ValueError(
            f"{name} has {given!r} where the parameters have {jax.tree.map(jnp.shape, params)}. "
            f"Pass an object that has `{method}`, or a pytree of them with the parameters' keys."
        )
    pairs = zip(children, parts, strict=True)
    return [pair for child, part in pairs for pair in spread_over(name, child, part, method)]


def per_leaf(transform: PyTree, params: PyTree) -> list[Any]:
    """The transform, or ``None``, of each leaf of ``params``."""
    pairs = spread_over("transform", transform, params, "log_abs_det_jacobian")
    return [t for t, part in pairs for _ in jax.tree.leaves(part)]


def in_order_of(leaf: Any, transform: Any) -> Any:
    """The transform, with any bounds as arrays whose entries follow the labels of ``leaf``."""
    if not isinstance(transform, Interval):
        return transform
    _, lower, upper = labels.alike(init=leaf, lower=transform.lower, upper=transform.upper)
    return Interval(inputs.as_array("lower", lower), inputs.as_array("upper", upper))


def constrain(transforms: Any, free: PyTree) -> tuple[PyTree, Array | float]:
    """The parameters, and the logarithm of the Jacobian's determinant.

    ``transforms`` is a list with one, or ``None``, for each leaf; or one function of all of them.
    """
    if callable(transforms):
        return transforms(free)
    leaves, structure = jax.tree.flatten(free)
    log_det: Array | float = 0.0
    for i, (transform, x) in enumerate(zip(transforms, leaves, strict=True)):
        if transform is not None:
            leaves[i] = transform(x)
            log_det += jnp.sum(transform.log_abs_det_jacobian(x, leaves[i]))
    return jax.tree.unflatten(structure, leaves), log_det


def unconstrain(transforms: Any, params: PyTree) -> PyTree:
    """The inverse of `constrain`, from the list or an inverse function; NaN off the support."""
    if callable(transforms):
        return transforms(params)
    leaves, structure = jax.tree.flatten(params)
    # NumPyro indexes with JAX arrays, which a NumPy array cannot take under jit.
    free = [
        y if t is None else t.inv(jnp.asarray(y)) for t, y in zip(transforms, leaves, strict=True)
    ]
    return jax.tree.unflatten(structure, free)


class Transformed(Result):
    """A Gaussian pushed through transforms.

    Attributes:
        mean: The mean of the constrained parameters, estimated from draws.
        stddev: Their standard deviations, likewise.
        base: The Gaussian over the unconstrained parameters.
        transforms: The transform, or ``None``, of each leaf; or the `NumPyroModel` that has them.
    """

    mean: PyTree
    stddev: PyTree
    base: Gaussian
    transforms: list[Any] | NumPyroModel

    @property
    def sweep_shape(self) -> tuple[int, ...]:
        return self.base.sweep_shape

    @per_member
    def sample(self, key: Array, shape: int | tuple[int, ...] = ()) -> PyTree:
        """Draws of the constrained parameters; each leaf gains ``shape`` in front."""
        return _sample(self.base, self._forward(), key, shape)

    @per_member
    def log_prob(self, value: PyTree) -> Array:
        """The log density of constrained parameters, which may have batch axes in front.

        A NumPyro model's deterministic sites are ignored, and may be left out.
        """
        inverse: Any = self.transforms
        like = self.mean
        if isinstance(inverse, NumPyroModel):
            value, like = ({name: tree[name] for name in self.base.mean} for tree in (value, like))
            inverse = trace("model", inverse.unconstrain, like)
        return _log_prob(self.base, self._forward(), inverse, like, value)

    def _forward(self) -> Any:
        if isinstance(self.transforms, NumPyroModel):
            return trace("model", self.transforms.constrain, self.base.mean)
        return self.transforms


@partial(callables.jit, static_argnames="shape")
def _sample(base: Gaussian, forward: Any, key: Array, shape: int | tuple[int, ...]) -> PyTree:
    return _each(lambda free: constrain(forward, free)[0], base.sample(key, shape), base.mean)


@callables.jit
def _log_prob(base: Gaussian, forward: Any, inverse: Any, mean: PyTree, value: PyTree) -> Array:
    def single(params: PyTree) -> Array:
        free = unconstrain(inverse, params)
        log_prob = base.log_prob(free) - constrain(forward, free)[1]
        is_outside = jnp.isnan(log_prob) & ~jnp.isnan(_total(params) + _total(mean))
        return jnp.where(is_outside, -jnp.inf, log_prob)

    return _each(single, jax.tree.map(lambda y, m: y.astype(m.dtype), value, mean), mean)


def _each(fn: Any, values: PyTree, one: PyTree) -> PyTree:
    """``fn`` over the axes that ``values`` has in front of those of ``one``."""
    for _ in range(jax.tree.leaves(values)[0].ndim - jax.tree.leaves(one)[0].ndim):
        fn = jax.vmap(fn)
    return fn(values)


def _total(tree: PyTree) -> Array:
    return sum(map(jnp.sum, jax.tree.leaves(tree)), jnp.zeros(()))


def is_constrained(transforms: Any) -> bool:
    """Whether users see anything but the Gaussian's own coordinates."""
    return callable(transforms) or any(transform is not None for transform in transforms)


def push_forward(base: Gaussian, transforms: Any, noise: Array) -> Gaussian | Transformed:
    """The distribution of the constrained parameters, with moments from rows of normal noise."""
    return _transformed(base, transforms, noise) if is_constrained(transforms) else base


@callables.jit
def _transformed(base: Gaussian, transforms: Any, noise: Array) -> Transformed:
    centre, unravel = base.flat_mean()
    # Mirrored and rescaled draws leave only the transforms' curvature to chance.
    deviations = base.colour(noise)
    deviations *= base.flat_stddev() / jnp.sqrt(jnp.mean(deviations**2, 0))
    points = centre + jnp.concatenate([deviations, -deviations])

    def shown(point: Array) -> PyTree:
        params = constrain(transforms, unravel(point))[0]
        return jax.tree.map(lambda leaf: leaf.astype(centre.dtype), params)

    def sums(block: Array) -> list[PyTree]:
        offsets = jax.tree.map(jnp.subtract, jax.vmap(shown)(block), middle)
        powers = [offsets, jax.tree.map(jnp.square, offsets)]
        return jax.tree.map(lambda x: x.sum(0) / len(points), powers)

    # A deterministic site may be as large as the data, so the draws are not all held at once.
    rows = block_rows(transforms.program.width) if isinstance(transforms, Traced) else len(points)
    middle = shown(centre)
    shift, square = blocked_sum(sums, points, rows=rows)
    stddev = jax.tree.map(lambda m, s: jnp.sqrt(jnp.maximum(s - m**2, 0)), shift, square)
    return Transformed(jax.tree.map(jnp.add, middle, shift), stddev, base, transforms)
