import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import linen

import fejax
from benchmarks.dependence import gaussian_information, sparse
from fejax.information import mine
from tests._base import modules

KEY = jax.random.key(0)
X, Y = sparse(np.random.default_rng(0), 8000, 1, 0.6)
TRUTH = gaussian_information(0.6)


def quadratic(params, x, y):
    return jnp.hstack([x * y, x**2, y**2, jnp.ones_like(x)]) @ params


@pytest.mark.slow
@pytest.mark.parametrize("bound", ["dv", "nwj", "infonce", "smile"])
def test_each_bound_trains_a_plain_function_to_the_log_ratio(bound):
    optimizer = optax.adam(optax.cosine_decay_schedule(0.05, 500))
    fit = mine(
        KEY, X, Y, (quadratic, jnp.zeros(4)), bound=bound, optimizer=optimizer, num_steps=500
    )
    assert fit.critic.params[0] == pytest.approx(0.6 / (1 - 0.6**2), abs=0.1)
    assert fit.value == pytest.approx(TRUTH, abs=0.05)


@pytest.mark.slow
def test_the_default_critic_ignores_units_and_its_plot_shows_the_history():
    fit = mine(KEY, 1e10 + X, np.exp(3 * Y), num_steps=300)
    assert fit.value == pytest.approx(TRUTH, abs=0.05)
    assert 0.005 < fit.standard_error < 0.04
    drawn = fejax.plot.critic_training(fit, truth=TRUTH).lines[0].get_ydata()
    np.testing.assert_array_equal(drawn, fit.history)


class Joint(linen.Module):
    @linen.compact
    def __call__(self, x, y, train):
        features = linen.BatchNorm(not train)(jnp.hstack([x * y, x**2, y**2]))
        return linen.Dense(1)(linen.Dropout(0.02)(features, not train))


def nnx_joint():
    nnx = modules.nnx()

    class Joint(nnx.Module):
        def __init__(self, rngs):
            self.norm, self.dense = nnx.BatchNorm(3, rngs=rngs), nnx.Linear(3, 1, rngs=rngs)

        def __call__(self, x, y):
            return self.dense(self.norm(jnp.hstack([x * y, x**2, y**2])))

    return Joint(nnx.Rngs(0))


@pytest.mark.slow
@pytest.mark.parametrize("make", [Joint, pytest.param(nnx_joint, marks=pytest.mark.slow)])
def test_a_critic_with_batch_statistics_finds_the_information_in_labelled_rows(make):
    x, y = pd.DataFrame(30 * X), pd.DataFrame(Y).sample(frac=1, random_state=0)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.05, 300))
    with jax.debug_key_reuse(True):
        key = jax.random.key(0, impl="rbg")
        fit = mine(key, x, y, make(), optimizer=optimizer, num_steps=300, batch_size=64)
    assert fit.value == pytest.approx(TRUTH, abs=0.05)
    np.testing.assert_allclose(fit.critic(X[:1], Y[:1]), fit.critic(X, Y)[:1], rtol=1e-5)


def test_a_derivative_raises_though_the_critic_sees_only_ranks():
    with pytest.raises(TypeError, match="mine has no derivative"):
        jax.grad(lambda shift: mine(KEY, X[:100], Y[:100] + shift * X[:100]).value)(0.0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bound": "js"}, "not known"),
        ({"holdout": 1.0}, "holdout"),
        ({"batch_size": 1}, "mismatched"),
        ({"critic": quadratic}, "apply, params"),
        ({"critic": (lambda w, x, y: x * y * w, jnp.ones(3))}, "one score"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        mine(KEY, X, Y, **options)
