"""Factorisations of stacks of small matrices.

On a CPU, LAPACK starts its own threads for each matrix of a stack, and they fight XLA's for the
cores, so there these go row by row with XLA's own products. NumPy and accelerators use their
libraries.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import host, linalg
from fejax._base.batching import for_all
from fejax._base.numerics import is_traced, matmul, namespace, without_gradient
from fejax._base.platform import on_cpu

# Larger matrices are halved, so that most of the work is in matrix products.
_MOST_ROWS = 64


def inverse(lower: Array) -> Array:
    """The inverses of lower triangular matrices, by forward substitution."""
    size = lower.shape[-1]
    if namespace(lower) is np or not on_cpu():
        return host.inverse_lower(lower)
    if size > _MOST_ROWS:
        half = size // 2
        top, bottom = inverse(lower[..., :half, :half]), inverse(lower[..., half:, half:])
        return _joined(top, lower[..., half:, :half], bottom)

    def add_row(i: Array, result: Array) -> Array:
        row = _at(lower, i, -2)
        known = jnp.sum(row.mT * result, -2, keepdims=True)
        return _with_row(result, i, ((jnp.arange(size) == i) - known) / _at(row, i, -1))

    return lax.fori_loop(0, size, add_row, jnp.zeros_like(lower))


def inverse_cholesky(matrices: Array, least: Array) -> Array:
    """``L⁻¹`` for ``L·Lᵀ = matrices``, with the squared diagonal of ``L`` at least ``least``."""
    if namespace(matrices) is jnp and on_cpu():
        return _with_floor(matrices, least)
    # The library cannot raise a pivot, so a singular matrix still has to go row by row.
    root = host.factored("cholesky", without_gradient(matrices))
    is_definite = for_all(root.diagonal(0, -2, -1) ** 2 >= without_gradient(least))
    # Under a derivative, the factor is taken inside the branch, where it has no NaN.
    return host.cond(
        is_definite,
        lambda: inverse(linalg.cholesky(matrices) if is_traced(matrices) else root),
        lambda: _with_floor(matrices, least),
    )


def _with_floor(matrices: Array, least: Array) -> Array:
    xp = namespace(matrices)
    size = matrices.shape[-1]
    if size > _MOST_ROWS:
        half = size // 2
        top = _with_floor(matrices[..., :half, :half], least[..., :half])
        corner = matmul(matrices[..., half:, :half], top.mT)
        rest = matrices[..., half:, half:] - matmul(corner, corner.mT)
        return _joined(top, corner, _with_floor(rest, least[..., half:]))

    def add_row(i: Array, result: Array) -> Array:
        given = _at(matrices, i, -2)
        column = xp.sum(result * given, -1, keepdims=True)
        pivot = _at(given, i, -1) - xp.sum(column**2, -2, keepdims=True)
        pivot = xp.maximum(pivot, _at(least, i, -1)[..., None])
        residual = (xp.arange(size) == i) - xp.sum(column * result, -2, keepdims=True)
        return _with_row(result, i, residual / xp.sqrt(pivot))

    return host.repeat(size, add_row, xp.zeros_like(matrices))


def is_dependent(vectors: Array) -> Array:
    """Which rows are, to rounding, combinations of those above them, by Gram-Schmidt."""
    xp = namespace(vectors)
    roundings = (8 * jnp.finfo(vectors.dtype).eps) ** 2 * xp.sum(vectors**2, 1)

    def project_out(i: Array, left: Array) -> Array:
        pivot = _at(left, i, 0)
        products = xp.sum(left * pivot, 1)
        square = _at(products, i, 0)
        is_projected = (xp.arange(len(left)) > i) & (square > _at(roundings, i, 0))
        return left - xp.where(is_projected, products / square, 0)[:, None] * pivot

    return xp.sum(host.repeat(len(vectors), project_out, vectors) ** 2, 1) <= roundings


def _at(array: Any, i: Any, axis: int) -> Any:
    if isinstance(i, int):
        return array.take([i], axis)
    # Plain indexing would compile several more kernels, to wrap negative indices.
    return lax.dynamic_index_in_dim(array, i, axis % array.ndim, allow_negative_indices=False)


def _with_row(matrices: Array, i: Array, row: Array) -> Array:
    xp = namespace(matrices)
    return xp.where(xp.arange(matrices.shape[-2])[:, None] == i, row, matrices)


def _joined(top: Array, corner: Array, bottom: Array) -> Array:
    """The inverse of a triangle, from its corner and the inverses of its two diagonal blocks."""
    xp = namespace(top)
    return xp.block(
        [[top, xp.zeros_like(corner.mT)], [-matmul(bottom, matmul(corner, top)), bottom]]
    )
