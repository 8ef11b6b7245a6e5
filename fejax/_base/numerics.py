"""Elementary functions that stay accurate, and differentiable, where the obvious formula is not."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# float32 products default to TF32 on recent GPUs, and to bfloat16 on TPUs.
einsum = partial(jnp.einsum, precision="highest")

_HOST_TYPES = frozenset([np.ndarray, np.float32, np.float64, np.int32, np.bool])


def namespace(*trees: Any) -> Any:
    """NumPy, which compiles nothing, if there are arrays and all are its own; else `jax.numpy`."""
    if trees and _HOST_TYPES.issuperset(map(type, trees)):
        return np  # The usual case on the host, where flattening would cost more than the work.
    arrays = [leaf for leaf in jax.tree.leaves(trees) if hasattr(leaf, "dtype")]
    is_own = arrays and all(isinstance(a, (np.ndarray, np.generic)) for a in arrays)
    return np if is_own else jnp


def matmul(a: Any, b: Any) -> Array:
    """``a @ b`` at full precision."""
    return a @ b if namespace(a, b) is np else jnp.matmul(a, b, precision="highest")


def is_traced(tree: Any) -> bool:
    """Whether any leaf belongs to a JAX transformation, and so cannot be read."""
    leaves = () if type(tree) in _HOST_TYPES else jax.tree.leaves(tree)
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)


def without_gradient[Tree](tree: Tree) -> Tree:
    """`jax.lax.stop_gradient`, which leaves NumPy's arrays on the host."""
    return jax.lax.stop_gradient(tree) if is_traced(tree) else tree


def positive_or_one(x: Array) -> Array:
    """``x`` made safe to divide by or take the logarithm of, where zero is handled apart."""
    return namespace(x).where(x == 0, 1, x)


def log_or_minus_inf(x: Array) -> Array:
    """``log x``, with gradient 0 where ``x`` is 0."""
    return jnp.where(x == 0, -jnp.inf, jnp.log(positive_or_one(x)))


def weigh(weight: Array, value: Array) -> Array:
    """``weight * value``, where a zero weight cancels an infinite value."""
    is_infinite = jnp.isinf(value)
    finite = weight * jnp.where(is_infinite, 0, value)
    return jnp.where(is_infinite & (weight != 0), jax.lax.stop_gradient(weight * value), finite)


@jax.custom_jvp
def difference(a: Array, b: Array) -> Array:
    """``a - b``, exactly 0 if ``b`` is a copy of ``a``.

    If ``a`` is a product, XLA may fuse the two into one multiply-add, which skips the rounding
    that ``b`` has had. The maximum changes no finite value, and comes between them.
    """
    return jnp.maximum(a, jnp.minimum(b, jnp.finfo(a.dtype).min)) - b


difference.defjvps(
    lambda da, out, a, b: jnp.broadcast_to(da, out.shape),
    lambda db, out, a, b: jnp.broadcast_to(-db, out.shape),
)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """``a + b`` rounded, and exactly what the rounding lost (0 if the sum is not finite)."""
    total = a + b
    b_kept = total - a
    lost = (a - (total - b_kept)) + (b - b_kept)
    xp = namespace(total)
    return total, without_gradient(xp.where(xp.isfinite(total), lost, 0))


@jax.custom_jvp
def xlogx(x: Array) -> Array:
    """``x log x``. Its slope at 0 is taken as 0, so that a removed state has no gradient."""
    return x * jnp.log(positive_or_one(x))


xlogx.defjvps(lambda dx, _, x: dx * jnp.where(x == 0, 0, jnp.log(positive_or_one(x)) + 1))


@jax.custom_jvp
def log_ratio(a: Array, b: Array) -> Array:
    """``log(a / b)`` for positive numbers, to full relative accuracy when they are close."""
    return jnp.sign(a - b) * jnp.log1p(jnp.abs(a - b) / jnp.minimum(a, b))


log_ratio.defjvps(
    lambda da, out, a, b: jnp.broadcast_to(da / a, out.shape),
    lambda db, out, a, b: jnp.broadcast_to(-db / b, out.shape),
)


def _series_limit(x: Array) -> float:
    # Six terms reach rounding below this; above it, the closed form's derivative is accurate.
    return float(jnp.finfo(x.dtype).eps) ** (1 / 6)


def expm1_over(x: Array) -> Array:
    """``(exp(x) - 1) / x``, smooth through 0."""
    is_small = jnp.abs(x) < _series_limit(x)
    near, far = jnp.where(is_small, x, 0), jnp.where(is_small, 1, x)
    series = 1 + near / 2 * (1 + near / 3 * (1 + near / 4 * (1 + near / 5 * (1 + near / 6))))
    return jnp.where(is_small, series, jnp.expm1(far) / far)


def log1p_over(x: Array) -> Array:
    """``log(1 + x) / x``, smooth through 0."""
    is_small = jnp.abs(x) < _series_limit(x)
    near, far = jnp.where(is_small, x, 0), jnp.where(is_small, 1, x)
    series = 1 - near * (1 / 2 - near * (1 / 3 - near * (1 / 4 - near * (1 / 5 - near / 6))))
    return jnp.where(is_small, series, jnp.log1p(far) / far)
