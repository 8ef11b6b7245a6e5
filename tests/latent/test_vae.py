import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import linen
from scipy import special, stats
from sklearn.decomposition import PCA

from fejax.latent import vae
from tests._base import modules

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
DATA = RNG.normal(size=(512, 2)) @ RNG.normal(size=(2, 6)) + 0.5 * RNG.normal(size=(512, 6))
LINEAR = {"encoder": linen.Dense(4), "decoder": linen.Dense(6)}


@pytest.fixture(scope="module")
def linear():
    return vae.fit(KEY, DATA, 2, **LINEAR)


@pytest.mark.slow
def test_a_linear_autoencoder_reaches_the_likelihood_of_probabilistic_pca(linear):
    pca = PCA(2).fit(DATA)
    bound = linear.log_likelihood_bound(KEY, DATA)
    assert linear.converged
    assert bound.mean() == pytest.approx(pca.score(DATA), abs=0.005)
    assert np.abs(bound - pca.score_samples(DATA)).mean() < 0.05
    assert -linear.free_energy == pytest.approx(pca.score(DATA), abs=0.1)
    np.testing.assert_allclose(linear.noise**2, pca.noise_variance_, rtol=0.02)
    np.testing.assert_allclose(
        np.cov(linear.sample(KEY, 20_000).T), pca.get_covariance(), atol=0.15
    )


def test_the_bound_rises_with_its_draws_to_the_exact_likelihood(linear):
    poor = jax.tree.map(lambda leaf: 0.6 * leaf, linear.codec.encoder)
    model = linear.replace(codec=linear.codec.replace(encoder=poor))
    few, many = (model.log_likelihood_bound(KEY, DATA, n).mean() for n in (1, 256))
    assert few + 1 < many
    assert many == pytest.approx(PCA(2).fit(DATA).score(DATA), abs=0.05)


def test_the_fit_does_not_depend_on_units_origin_or_the_order_of_named_columns(linear):
    frame = pd.DataFrame(1e-3 * DATA + 1e9, columns=list("abcdef"))
    moved = vae.fit(KEY, frame, 2, **LINEAR)
    assert moved.free_energy - 6 * np.log(1e-3) == pytest.approx(
        float(linear.free_energy), abs=2e-3
    )
    codes = moved.encode(frame.iloc[:, ::-1]).mean
    np.testing.assert_allclose(codes, linear.encode(DATA).mean, atol=5e-3)


@pytest.mark.slow
def test_a_sweep_trades_rate_for_distortion_on_binary_images():
    prototypes = RNG.random((4, 4, 4)) < 0.5
    images = prototypes[RNG.integers(4, size=512)] ^ (RNG.random((512, 4, 4)) < 0.02)

    def fit(temperature):
        return vae.fit(KEY, images, 2, temperature, likelihood="bernoulli", num_steps=1000)

    sweep = jax.device_get(jax.jit(jax.vmap(fit))(np.array([1.0, 100.0])))
    independent = sum(special.entr(p).sum() for p in (images.mean(0), 1 - images.mean(0)))
    assert sweep.rate[1] < 0.01 < np.log(4) < sweep.rate[0]
    assert sweep.distortion[1] == pytest.approx(independent, abs=0.05)
    model = pickle.loads(pickle.dumps(jax.tree.map(lambda leaf: leaf[0], sweep)))
    assert np.mean((model.reconstruct(images) > 0.5) == images) > 0.97
    assert np.unique(model.sample(KEY, 10)).tolist() == [0, 1]


@pytest.mark.slow
def test_plain_functions_and_a_noise_for_each_column_fit_independent_columns():
    data = RNG.normal(size=(512, 3)) * [1e-3, 1.0, 1e4]
    encoder = lambda w, x: (0 * x[:, :1], w + 0 * x[:, :1]), jnp.ones(1)
    decoder = lambda b, z: b + 0 * z, jnp.ones(3)
    model = vae.fit(KEY, data, 1, likelihood="diagonal_gaussian", encoder=encoder, decoder=decoder)
    exact = -stats.norm.logpdf(data, data.mean(0), data.std(0)).sum(1).mean()
    assert model.free_energy == pytest.approx(exact, abs=1e-3)


@pytest.mark.slow
@modules.both_libraries
def test_networks_with_state_are_evaluated_as_they_were_trained(library):
    encoder, decoder = modules.mlp(library, 6, 4), modules.mlp(library, 2, 6)
    model = vae.fit(KEY, DATA, 2, encoder=encoder, decoder=decoder, num_steps=1000)
    # The data is Gaussian, so probabilistic PCA is all but the best model.
    assert -model.free_energy == pytest.approx(PCA(2).fit(DATA).score(DATA), abs=0.7)
    assert model.free_energy < model.history[-100:].mean()
    np.testing.assert_allclose(model.reconstruct(DATA[:1]), model.reconstruct(DATA)[:1], atol=1e-5)


def test_methods_take_rows_that_are_sharded_on_an_explicit_mesh(linear):
    if jax.device_count() < 2:
        pytest.skip("It needs two devices.")
    mesh = jax.make_mesh((2,), ("rows",), axis_types=(jax.sharding.AxisType.Explicit,))
    rows = jax.device_put(np.float32(DATA), jax.NamedSharding(mesh, jax.P("rows")))
    np.testing.assert_allclose(linear.reconstruct(rows), linear.reconstruct(DATA), atol=1e-4)


@pytest.mark.slow
def test_memory_is_not_that_of_every_row_s_activations():
    wide = linen.Sequential([linen.Dense(2**15), linen.relu, linen.Dense(4)])
    rows = jax.ShapeDtypeStruct((100_000, 6), jnp.float32)

    def uses(x):
        model = vae.fit(KEY, x, 2, encoder=wide, num_steps=1)
        return model.free_energy, model.encode(x).mean

    assert jax.jit(uses).lower(rows).compile().memory_analysis().temp_size_in_bytes < 2**29


def test_a_derivative_of_the_fit_raises():
    with pytest.raises(TypeError, match=r"vae\.fit has no derivative"):
        jax.grad(lambda t: vae.fit(KEY, DATA, 2, t, **LINEAR).free_energy)(1.0)


def test_a_bad_row_on_the_device_is_reported():
    with pytest.raises(ValueError, match="not finite"):
        vae.fit(KEY, jnp.asarray(DATA).at[0, 0].set(jnp.nan), 2, **LINEAR)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"likelihood": "poisson"}, "not known"),
        ({"likelihood": "bernoulli"}, r"outside \[0, 1\]"),
        ({"data": DATA * np.nan}, "not finite"),
        ({"latent_dim": 0}, "latent_dim = 0"),
        ({"latent_dim": 3}, r"encoder returns shape \(1, 4\).*6 numbers"),
        ({"temperature": -1}, "temperature = -1"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        vae.fit(KEY, **{"data": DATA, "latent_dim": 2} | LINEAR | options)
