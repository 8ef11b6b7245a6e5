"""Certificates do not lean on the platform's exponentials and logarithms."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy.special import rel_entr

from fejax import DiagonalGaussian, pac_bayes
from fejax.pac_bayes import arguments, elementary
from tests.pac_bayes import exact

# The errors, in ulps, that JAX's own tests allow on TPUs. That of log1p serves for log too.
ULPS = {"exp": 116, "expm1": 1772, "log1p": 4034, "log": 4034}
SIZE = 2000


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ULPS)
def test_each_function_is_within_two_roundings_of_mpmath(name, dtype, float64):
    rng = np.random.default_rng(0)
    x = np.append(10 ** rng.uniform(-30, 30, 300), rng.uniform(0, 3, 700))
    x = dtype(-np.minimum(x, 80) if "exp" in name else x)
    found = np.float64(jax.jit(getattr(elementary, name))(x))
    with mpmath.workprec(100):
        pairs = zip(found, map(getattr(mpmath, name), x.tolist()), strict=True)
        assert max(abs(value / truth - 1) for value, truth in pairs) < 2 * np.finfo(dtype).eps


def test_the_ends_of_each_range_give_the_limits():
    x = jnp.array([0, np.inf, np.nan])
    np.testing.assert_array_equal(jax.jit(elementary.exp)(-x), [1, 0, np.nan])
    np.testing.assert_array_equal(jax.jit(elementary.expm1)(-x), [0, -1, np.nan])
    np.testing.assert_array_equal(jax.jit(elementary.log)(x), [-np.inf, np.inf, np.nan])
    np.testing.assert_array_equal(jax.jit(elementary.log1p)(x), x)


@pytest.fixture(params=[-1, pytest.param(1, marks=pytest.mark.slow)], scope="module")
def _coarse(request):
    def coarsened(fn, ulps):
        return lambda x, **options: fn(x, **options) * (1 + request.param * ulps * 2.0**-23)

    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        for name, ulps in ULPS.items():
            for module in (jnp, jax.lax):
                patch.setattr(module, name, coarsened(getattr(module, name), ulps))
        yield
    jax.clear_caches()


@pytest.mark.usefixtures("_coarse")
def test_bounds_stay_just_outside_with_coarse_functions():
    rng = np.random.default_rng(0)
    risk, n = rng.uniform(size=SIZE) ** 3, np.round(10 ** rng.uniform(1, 7, SIZE))
    kl, delta = 10 ** rng.uniform(-3, 3, SIZE), np.float32(10 ** rng.uniform(-9, -0.1, SIZE))
    temperature = 10 ** rng.uniform(0, 2, SIZE) / n
    truths = exact.bounds(risk, kl, n, np.float64(delta), 1 / temperature, SIZE)
    for name in ("kl", "mcallester", "quadratic", "tandem", "catoni", "hoeffding"):
        grid = [temperature] if name in ("catoni", "hoeffding") else []
        found = getattr(pac_bayes, f"{name}_bound")(risk, kl, n, jnp.asarray(delta), *grid)
        assert (np.float64(found) >= truths[name]).all(), name
        np.testing.assert_allclose(found, truths[name], rtol=1e-5)
    lower = np.float64(pac_bayes.kl_inverse(risk, kl / n, lower=True))
    assert (lower <= exact.inverse(risk, kl / n, lower=True) + 2.0**-59).all()


@pytest.mark.usefixtures("_coarse")
def test_divergences_stay_just_above_with_coarse_functions():
    rng = np.random.default_rng(1)
    losses = rng.uniform(size=(200, 500)) < np.linspace(0.1, 0.6, 500)
    sweep = pac_bayes.gibbs_posterior(losses, np.geomspace(1e-3, 1, 20), delta=0.05)
    q = np.float64(sweep.posterior) / np.float64(sweep.posterior).sum(1, keepdims=True)
    truth = exact.bounds(q @ losses.mean(0), rel_entr(q, 1 / 500).sum(1), 200, 0.05, 1.0)["kl"]
    assert (sweep.bound >= truth).all()
    np.testing.assert_allclose(sweep.bound, truth, rtol=1e-4)
    for spread in (1e-3, 3.0):
        scale = np.float32(np.exp(-spread * rng.uniform(size=SIZE)))
        gaussians = (DiagonalGaussian(jnp.zeros(SIZE), s) for s in (scale, np.ones_like(scale)))
        truth = np.sum((np.float64(scale) ** 2 - 1) / 2 - np.log(np.float64(scale)))
        assert truth <= jax.jit(arguments.safe_gaussian_kl)(*gaussians) < 1.1 * truth
