import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import linen

from fejax.information import vib
from tests._base import modules

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
LABELS = RNG.integers(3, size=1024)
X = np.column_stack([1e4 * (6 * LABELS + RNG.normal(size=1024)), RNG.normal(size=1024)])


@pytest.mark.slow
def test_linear_networks_follow_the_gaussian_bottleneck():
    x = RNG.normal(size=4096)
    y = 100 * (0.9 * x + 0.19**0.5 * RNG.normal(size=4096))
    options = {"likelihood": "gaussian", "encoder": linen.Dense(2), "decoder": linen.Dense(1)}
    temperatures = np.array([0.2, 0.5, 1.5])
    fit = jax.jit(jax.vmap(lambda t: vib.fit(KEY, x, y, 1, t, **options)))
    sweep = jax.device_get(fit(temperatures))
    # At the optimum, the code explains this share of the variance of x.
    squared = np.corrcoef(x, y)[0, 1] ** 2
    explained = np.array([(squared - t) / (squared * (1 - t)) for t in temperatures[:2]] + [0])
    np.testing.assert_allclose(sweep.rate, -np.log1p(-explained) / 2, atol=0.02)
    np.testing.assert_allclose(sweep.relevance, -np.log1p(-squared * explained) / 2, atol=0.02)
    model = jax.tree.map(lambda leaf: leaf[0], sweep)
    on_plane = -np.log1p(-explained[0] * np.array([1, squared])) / 2
    np.testing.assert_allclose(model.evaluate(KEY, x, y), on_plane, atol=0.03)
    slope = np.polyfit(x, model.predict(KEY, x)[:, 0], 1)[0]
    assert slope == pytest.approx(explained[0] * np.polyfit(x, y, 1)[0], rel=0.03)


@pytest.mark.slow
def test_a_code_of_separate_classes_keeps_their_entropy_on_new_data():
    names = np.array(["ant", "bee", "cat"])[LABELS]
    model = vib.fit(KEY, X[:512], names[:512], 2, 0.05, num_steps=1000)
    rate, relevance = model.evaluate(KEY, X[512:], names[512:])
    assert np.log(3) - 0.1 < relevance < np.log(3) < rate < 3
    assert np.mean(model.predict(KEY, X[512:]).argmax(1) == LABELS[512:]) > 0.98
    with pytest.raises(ValueError, match="not a class from 0 to 2"):
        model.evaluate(KEY, X, LABELS + 1)


@pytest.mark.slow
@modules.both_libraries
def test_networks_with_state_keep_the_classes_under_any_key_and_order_of_labelled_rows(library):
    x, y = pd.DataFrame(X), pd.Series(LABELS).sample(frac=1, random_state=0)
    networks = {"encoder": modules.mlp(library, 2, 4), "decoder": modules.mlp(library, 2, 3)}
    with jax.debug_key_reuse(True):
        model = vib.fit(jax.random.key(0, impl="rbg"), x, y, 2, **networks, num_steps=1000)
    assert model.relevance > np.log(3) - 0.1
    assert model.evaluate(KEY, x, y)[1] > np.log(3) - 0.1


@pytest.mark.slow
def test_nnx_modules_train_and_are_left_unchanged():
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
    encoder, decoder = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.Linear(1, 3, rngs=nnx.Rngs(1))
    before = np.array(encoder.kernel[...])
    model = vib.fit(KEY, X, LABELS, 1, encoder=encoder, decoder=decoder)
    assert model.relevance > np.log(3) - 0.1
    np.testing.assert_array_equal(encoder.kernel[...], before)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (LABELS[1:], "1024 rows and y has 1023"),
        (LABELS - 1, "not a class"),
        (LABELS + 0.5, 'likelihood="gaussian"'),
        (np.eye(3)[LABELS], "not one-hot"),
    ],
)
def test_bad_targets_are_named(y, message):
    with pytest.raises(ValueError, match=message):
        vib.fit(KEY, X, y, 2)


def test_beta_in_place_of_the_temperature_is_named():
    with pytest.raises(UserWarning, match="pass `1 / β`"):
        vib.fit(KEY, X, LABELS, 2, 100.0)


def test_traced_labels_need_their_number():
    with pytest.raises(ValueError, match="Pass num_classes"):
        jax.jit(lambda y: vib.fit(KEY, X, y, 2))(jnp.asarray(LABELS))
