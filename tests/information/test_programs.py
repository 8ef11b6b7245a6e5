"""What can be read from the programs without compiling them."""

import re

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest

from fejax import information

KEY = jax.random.key(0)
ESTIMATORS = {
    "information": lambda x: information.estimate_mutual_information(KEY, x[:, :2], x[:, 2:]),
    "columns": lambda x: information.estimate_column_information(KEY, x[:, 1:], x[:, 0]),
    "kl": lambda x: information.estimate_kl(KEY, x, x + 1),
    "entropy": lambda x: information.estimate_entropy(KEY, x),
}


def lowered(fn, like, platform):
    return jax.export.export(jax.jit(fn), platforms=[platform])(like).mlir_module()


def inexact_products(text):
    return [line for line in re.findall(r"stablehlo\.dot_general.*", text) if "HIGHEST" not in line]


@pytest.mark.slow
@pytest.mark.parametrize("name", ESTIMATORS)
def test_vmap_gives_lapack_no_batch_that_could_deadlock_and_products_are_exact(name, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr("fejax._base.platform.LAPACK_MAY_DEADLOCK", True)
    twice = jax.vmap(jax.vmap(lambda x: ESTIMATORS[name](x).value))
    text = lowered(twice, np.zeros((2, 3, 600, 4), "f"), "cpu")
    assert set(re.findall(r'@lapack.*num_batch_dims = "(\d+)"', text)) == {"0"}
    assert inexact_products(text) == []
    assert "callback" not in text


def test_the_solvers_and_their_gradients_have_exact_products_on_a_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")

    def total(table):
        return (
            information.bottleneck(KEY, table, 0.5).free_energy
            + information.rate_distortion(table[:, 0], table).free_energy
            + information.channel_capacity(table).lower
        )

    assert inexact_products(lowered(jax.grad(total), np.zeros((7, 5), "f"), "cuda")) == []


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", ESTIMATORS)
def test_float64_is_kept(name):
    result = jax.eval_shape(ESTIMATORS[name], jnp.zeros((600, 4)))
    assert result.value.dtype == result.standard_error.dtype == np.float64


@pytest.mark.parametrize("name", ESTIMATORS)
def test_an_estimate_refuses_to_be_differentiated(name):
    with pytest.raises(TypeError, match=r"estimate_\w+ has no derivative"):
        jax.grad(lambda x: ESTIMATORS[name](x).value.sum())(jnp.zeros((600, 4)))


@pytest.mark.parametrize("name", ["information", "kl", "entropy"])
def test_rbg_keys_work_and_no_key_is_used_twice(name):
    estimator = getattr(information, f"estimate_{name.replace('info', 'mutual_info')}")
    samples = [jnp.zeros((600, 2))] * (1 if name == "entropy" else 2)
    with jax.debug_key_reuse(True):
        result = jax.eval_shape(estimator, jax.random.key(0, impl="rbg"), *samples)
    assert result.value.shape == ()
