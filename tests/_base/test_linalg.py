import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose

import fejax
from fejax._base import linalg, platform

FACTORS = np.random.default_rng(0).normal(size=(2, 3, 3))
MATRICES = FACTORS @ FACTORS.mT + np.eye(3)


def test_no_other_file_calls_lapack():
    package = Path(fejax.__file__).parent
    call = re.compile(r"\b(jnp|jax\.numpy|xp|lax|scipy)\.linalg\b(?!\.norm| import block_diag)")
    files = [path for path in package.rglob("*.py") if call.search(path.read_text())]
    assert files == [package / "_base" / "linalg.py"]


def test_factors_and_solutions_are_numpys():
    lower = np.linalg.cholesky(MATRICES)
    assert_allclose(linalg.cholesky(MATRICES), lower, atol=1e-6)
    assert_allclose(linalg.eigvalsh(MATRICES), np.linalg.eigvalsh(MATRICES), rtol=1e-5)
    assert_allclose(linalg.svd(FACTORS)[1], np.linalg.svd(FACTORS)[1], rtol=1e-5)
    expected = np.linalg.solve(MATRICES[0], FACTORS)
    solved = jax.vmap(linalg.solve_cholesky, (None, 0))(lower[0], FACTORS)
    assert_allclose(solved, expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fn",
    [
        linalg.cholesky,
        linalg.eigvalsh,
        lambda a: linalg.eigh(a)[1] ** 2,
        lambda a: linalg.qr(a[:, :2]),
        lambda a: linalg.solve_lower(a, a[0], transposed=True),
    ],
)
def test_derivatives_match_differences_and_give_lapack_no_batch(fn, float64):
    check_grads(jax.jit(fn), (jnp.asarray(MATRICES[0]),), order=2)
    text = jax.jit(jax.vmap(jax.hessian(fn))).lower(MATRICES).as_text()
    operands = re.findall(r"custom_call @lapack.*: \(tensor<([\dx]+)xf64>", text)
    assert operands or jax.default_backend() != "cpu"
    assert {shape.count("x") for shape in operands} <= {1} or not platform.LAPACK_MAY_DEADLOCK
