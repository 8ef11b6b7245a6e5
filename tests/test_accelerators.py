"""What can be checked of GPUs and TPUs without having one."""

import re

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fejax
from benchmarks.calls import CALLS, Call
from fejax import optim
from fejax.latent import Gaussian, Mixture
from fejax.pac_bayes.outward import safe_kl

pytestmark = pytest.mark.slow

LOSS = np.random.default_rng(0).normal(size=600).astype("f")
TEMPERATURES = np.geomspace(0.1, 10, 8, dtype="f")


def density_matrix_step(x):
    optimiser, start = fejax.mirror_descent(0.1, optim.DensityMatrix()), jnp.eye(3) / 3
    return optimiser.update(x[:9].reshape(3, 3), optimiser.init(start), start)[0]


def matrix_elbo(x):
    q = fejax.FullGaussian(x[:2], x[:4].reshape(2, 2))
    return fejax.elbo(q, jnp.sum, key=jax.random.key(0))


KERNELS = CALLS | {
    "density matrix": Call(lambda t, x: density_matrix_step(x), "normal"),
    "elbo, full covariance": Call(lambda t, x: matrix_elbo(x), "normal"),
    "low rank": Call(lambda t, x: fejax.LowRankGaussian(x[:, 0], t, x).entropy(), "points"),
    "sweep": Call(lambda t, x: fejax.thermodynamics(x, TEMPERATURES, x**2).energy, "normal"),
}
# These train a default network, whose products keep the platform's own precision.
NETWORKS = {"mine"}


@pytest.fixture(scope="module", autouse=True)
def _as_if_on_a_gpu():
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        yield


@pytest.mark.parametrize("name", KERNELS)
def test_kernels_and_gradients_lower_at_full_precision_with_no_float64_or_callback(name):
    call = KERNELS[name]

    def total(*arguments):
        return jnp.sum(call.fn(*arguments) ** 2)

    kernel = jax.jit(jax.value_and_grad(total, (0, 1)) if call.has_derivative else total)
    exported = jax.export.export(kernel, platforms=["cuda", "tpu"])(1.0, *call.arrays(600))
    text = exported.mlir_module()
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert name in NETWORKS or [line for line in products if "HIGHEST" not in line] == []
    assert re.findall(r"[x<]f64>|custom_call @\w*callback", text) == []


def test_a_sweep_in_an_accelerators_blocks_has_the_right_energy():
    weights = np.exp(-LOSS.astype(float) / TEMPERATURES[:, None])
    energy = fejax.thermodynamics(LOSS, TEMPERATURES).energy
    assert_allclose(energy, weights @ LOSS / weights.sum(-1), atol=3e-6)


EVEN, GAPS = np.full(4, 0.25, "f"), np.array([0, 1, 2, -0.5], "f")
OF_WEIGHTS = {
    "kl_divergence": lambda q: fejax.kl_divergence(q, EVEN),
    "renyi_divergence": lambda q: fejax.renyi_divergence(q, EVEN, 0.5),
    "free_energy": lambda q: fejax.free_energy(q, GAPS, 1.0, EVEN),
    "prior": lambda q: fejax.min_free_energy(GAPS, 1.0, q, penalty=fejax.Tsallis(1.5)),
    "gibbs": lambda q: fejax.gibbs(jnp.array([0, 0, 0, 87.0]) * (1 + q[3])) @ np.eye(4)[3] * 1e38,
    "the KL of a bound": lambda q: safe_kl(q, jnp.asarray(EVEN)),
    "mixture": lambda q: Mixture(q, Gaussian().components(GAPS)).log_prob(GAPS).sum(),
}


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="It needs the option xla_cpu_ftz.")
@pytest.mark.parametrize("name", OF_WEIGHTS)
def test_a_subnormal_weight_counts_as_zero_where_the_hardware_keeps_it(name):
    q = np.array([0.5, 0.3, 0.2, 1e-41], "f")
    lowered = jax.jit(jax.value_and_grad(OF_WEIGHTS[name])).lower(q)
    value, gradient = lowered.compile({"xla_cpu_ftz": False})(q)
    expected = lowered.compile()(q.round(1))
    assert_allclose(value, expected[0], rtol=1e-5, equal_nan=False)
    assert_allclose(gradient, expected[1], rtol=1e-5, equal_nan=False)
