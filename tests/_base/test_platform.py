import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

from fejax._base.platform import in_even_parts, on_cpu
from fejax._base.sharding import on_any_mesh, on_its_device


def test_platform_choices_follow_committed_data_and_the_default_device(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    cpu, kernel = jax.devices("cpu")[0], jax.jit(lambda x: jnp.bool(on_cpu()))
    for wrapper in on_its_device, on_any_mesh:
        assert not wrapper(kernel)(np.ones(2))
        assert wrapper(kernel)(jax.device_put(np.ones(2), cpu))
    assert not on_cpu()
    with jax.default_device(cpu):
        assert kernel(np.ones(2))


def test_a_long_odd_vector_is_split_without_changing_values_or_derivatives():
    x, scales = np.linspace(1, 2, 40_009, dtype="f"), np.array([2, 3], "f")
    fn = in_even_parts(lambda x, scale: scale * jnp.log(x))
    assert_allclose(fn(x, scales[0]), 2 * np.log(x), atol=1e-6)
    assert_allclose(jax.vmap(fn, (None, 0))(x, scales), np.outer(scales, np.log(x)), atol=1e-6)
    assert_allclose(jax.grad(lambda x: fn(x, scales[0]).sum())(x), 2 / x, rtol=1e-6)
    mixed = jax.grad(lambda scale: jax.grad(lambda x: fn(x, scale).sum())(x).sum())
    assert_allclose(jax.vmap(mixed)(scales), np.sum(1 / x), rtol=1e-5)
