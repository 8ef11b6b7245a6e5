"""Every factorisation and triangular solve, guarded against a deadlock.

jaxlib 0.10 shares a batch of LAPACK calls among XLA's threads and waits for them, so two batches
at once on two cores wait for each other for ever. Where that can happen, `one_at_a_time` turns a
stack of matrices, or a ``vmap``, into a loop. The derivative rules call only each other, so that
derivatives are guarded too, and take their products at full precision, which JAX's own do not.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from fejax._base import kernels
from fejax._base.numerics import matmul
from fejax._base.platform import one_at_a_time


@partial(kernels.jit, static_argnames="transposed")
def solve_lower(lower: Array, b: Array, *, transposed: bool = False) -> Array:
    """``L⁻¹b``, or ``L⁻ᵀb``, for a lower triangular ``L`` and a vector or matrix ``b``."""
    lower = jnp.tril(lower)

    def solve(transposed: bool, _: Any, b: Array) -> Array:
        options = {"left_side": True, "lower": True, "transpose_a": transposed}
        return one_at_a_time(partial(lax.linalg.triangular_solve, **options), lower, b)

    is_vector = b.ndim < lower.ndim
    solution = lax.custom_linear_solve(
        partial(matmul, lower.mT if transposed else lower),
        b[..., None] if is_vector else b,
        partial(solve, transposed),
        partial(solve, not transposed),
    )
    return solution[..., 0] if is_vector else solution


def solve_cholesky(root: Array, b: Array) -> Array:
    """``(L·Lᵀ)⁻¹b``."""
    return solve_lower(root, solve_lower(root, b), transposed=True)


def _lower_half(square: Array) -> Array:
    """The lower triangle that, added to its transpose, gives a symmetric matrix."""
    return (jnp.tril(square) + jnp.tril(square, -1)) / 2


def _symmetric(square: Array) -> Array:
    return (square + square.mT) / 2


@jax.custom_jvp
def _cholesky(matrix: Array) -> Array:
    """The lower triangular ``L`` with ``L·Lᵀ = matrix``; NaN unless that is positive definite."""
    return one_at_a_time(jnp.linalg.cholesky, matrix)


@_cholesky.defjvp
def _cholesky_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    root = cholesky(*primals)
    whitened = solve_lower(root, solve_lower(root, _symmetric(*tangents)).mT)
    return root, matmul(root, _lower_half(whitened))


@jax.custom_jvp
def _qr(matrix: Array) -> tuple[Array, Array]:
    """The thin factors of a matrix that is at least as tall as it is wide."""
    return tuple(one_at_a_time(jnp.linalg.qr, matrix))


@_qr.defjvp
def _qr_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    q, r = qr(*primals)
    change = solve_lower(r.mT, tangents[0].mT).mT
    upper = 2 * _lower_half(_symmetric(matmul(q.mT, change))).mT
    return (q, r), (change - matmul(q, upper), matmul(upper, r))


@jax.custom_jvp
def _eigh(matrix: Array) -> tuple[Array, Array]:
    """Rising eigenvalues of a symmetric matrix, and eigenvectors as columns."""
    return tuple(one_at_a_time(jnp.linalg.eigh, matrix))


@_eigh.defjvp
def _eigh_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    values, vectors = eigh(*primals)
    rotated = matmul(matmul(vectors.mT, _symmetric(*tangents)), vectors)
    identity = jnp.eye(values.shape[-1], dtype=values.dtype)
    closeness = 1 / (values[..., None, :] - values[..., None] + identity) - identity
    return (values, vectors), (rotated.diagonal(0, -2, -1), matmul(vectors, closeness * rotated))


@jax.custom_jvp
def _eigvalsh(matrix: Array) -> Array:
    """The eigenvalues alone, which have a derivative even where they coincide."""
    return one_at_a_time(jnp.linalg.eigvalsh, matrix)


@_eigvalsh.defjvp
def _eigvalsh_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    values, vectors = eigh(*primals)
    return values, jnp.sum(vectors * matmul(tangents[0], vectors), -2)


@kernels.jit
def svd(matrix: Array) -> tuple[Array, Array, Array]:
    """The thin ``U``, ``s`` and ``Vᵀ``, for searches: ``grad`` cannot pass through it."""
    return tuple(one_at_a_time(partial(jnp.linalg.svd, full_matrices=False), matrix))


# Jitted, so that a user's function that calls them is the same program each time it is traced.
cholesky, qr = kernels.jit(_cholesky), kernels.jit(_qr)
eigh, eigvalsh = kernels.jit(_eigh), kernels.jit(_eigvalsh)
