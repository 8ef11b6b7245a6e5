"""What can be checked of GPUs and TPUs without having one."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fejax
from fejax import maxent, optim

LOSS = np.random.default_rng(0).normal(size=600).astype("f")
TEMPERATURES = np.geomspace(0.1, 10, 8, dtype="f")


def density_matrix_step(x):
    optimiser, start = fejax.mirror_descent(0.1, optim.DensityMatrix()), jnp.eye(3) / 3
    return optimiser.update(x[:9].reshape(3, 3), optimiser.init(start), start)[0]


KERNELS = {
    "thermodynamics": lambda x: fejax.thermodynamics(x, TEMPERATURES, x**2).heat_capacity,
    "sparsemax": lambda x: fejax.gibbs(x, penalty=fejax.Euclidean()),
    "elbo": lambda x: fejax.elbo(
        fejax.FullGaussian(x[:2], x[:4].reshape(2, 2)), jnp.sum, key=jax.random.key(0)
    ),
    "density matrix": density_matrix_step,
    "minimize": lambda x: optim.minimize(lambda w: jnp.sum((w - x[:2]) ** 2), [0.5, 0.5]).params,
    "maxent": lambda x: maxent.fit(x.reshape(-1, 2), [0.1, 0.2]).probs,
}


@pytest.fixture
def as_if_on_a_gpu(monkeypatch):
    jax.clear_caches()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    yield
    jax.clear_caches()


@pytest.mark.usefixtures("as_if_on_a_gpu")
@pytest.mark.parametrize("name", KERNELS)
def test_values_and_gradients_lower_with_full_precision_products(name):
    fn = jax.jit(jax.value_and_grad(lambda x: jnp.sum(KERNELS[name](x) ** 2)))
    text = jax.export.export(fn, platforms=["cuda", "tpu"])(LOSS).mlir_module()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert [line for line in products if "HIGHEST" not in line] == []
    assert "xf64>" not in text


@pytest.mark.usefixtures("as_if_on_a_gpu")
def test_a_sweep_in_an_accelerators_blocks_has_the_right_energy():
    weights = np.exp(-LOSS.astype(float) / TEMPERATURES[:, None])
    energy = fejax.thermodynamics(LOSS, TEMPERATURES).energy
    assert_allclose(energy, weights @ LOSS / weights.sum(-1), atol=3e-6)
