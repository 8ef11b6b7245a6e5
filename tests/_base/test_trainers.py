"""Every function that trains a network resumes through its `init`, `step` and `result`."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

from fejax import Status, pac_bayes
from fejax.information import critic, vib
from fejax.latent import vae
from tests._base import modules

pytestmark = pytest.mark.filterwarnings("ignore::fejax.ConvergenceWarning")

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(100, 2)).astype("f")
LABELS = X[:, 0] > 0
PLAN = {"num_steps": 8, "batch_size": 16}


def linear(weights, x):
    return x @ weights


def product(weights, x, y):
    return (x * y) @ weights


LINEAR, CRITIC = (linear, np.eye(2, dtype="f")), (product, np.ones(2, "f"))
CODEC = {"encoder": LINEAR, "decoder": (linear, np.ones((1, 2), "f"))}
# The module, its whole fit, that fit's arguments, and the data that its steps take.
TRAINERS = {
    "vae": (vae, vae.fit, (X, 1), CODEC, (X,)),
    "vib": (vib, vib.fit, (X, LABELS, 1), CODEC, (X, LABELS)),
    "mine": (critic, critic.mine, (X, X, CRITIC), {}, ()),
    "pac_bayes": (pac_bayes, pac_bayes.train, (LINEAR, X, LABELS), {"prior_steps": 4}, ()),
}


def through_orbax(state, like, path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path, like)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [n if n == "vae" else pytest.param(n, marks=pytest.mark.slow) for n in TRAINERS]
)
def test_a_run_that_is_saved_twice_ends_exactly_as_the_fit_does(name, tmp_path):
    module, fit, args, options, data = TRAINERS[name]
    first = module.init(KEY, *args, **options, **PLAN)
    state = pickle.loads(pickle.dumps(module.step(first, *data, num_steps=3)))
    assert module.result(state, *data).status == Status.RUNNING
    state = through_orbax(module.step(state, *data, num_steps=3), first, tmp_path / "state")
    assert state.num_steps == 6
    state = module.step(state, *data, num_steps=100)
    assert (state.num_steps, state.steps_left) == (first.steps_left, 0)
    chex.assert_trees_all_equal(module.result(state, *data), fit(KEY, *args, **options, **PLAN))


@pytest.mark.slow
def test_jitted_steps_pass_from_the_prior_to_the_posterior_and_stop_at_the_end():
    sgd = dict.fromkeys(["optimizer", "prior_optimizer"], optax.sgd(0.1))
    first = pac_bayes.init(KEY, modules.mlp("linen", 2, 2), X, LABELS, prior_steps=4, **PLAN, **sgd)
    step, state, counts = jax.jit(lambda s: pac_bayes.step(s, num_steps=5, **sgd)), first, []
    for _ in range(3):
        state = step(state)
        counts.append(int(state.num_steps))
    assert counts == [5, 10, 12]
    chex.assert_trees_all_close(state, pac_bayes.step(first, num_steps=12, **sgd), atol=1e-5)


def test_a_step_needs_the_optimizer_that_the_state_was_made_with():
    state = vae.init(KEY, X, 1, **CODEC, optimizer=optax.sgd(0.1))
    with pytest.raises(ValueError, match="made with an optimizer"):
        vae.step(pickle.loads(pickle.dumps(state)), X)


@pytest.mark.parametrize("name", ["vae", "mine"])
def test_an_accelerator_evaluates_all_rows_of_a_small_network_at_once(name, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    evaluate = {
        "vae": lambda x: vae.result(vae.init(KEY, x, 1, **CODEC), x).rate,
        "mine": lambda x: critic.result(critic.init(KEY, x, x, CRITIC)).value,
    }
    program = str(jax.make_jaxpr(evaluate[name])(jax.ShapeDtypeStruct((50_001, 2), jnp.float32)))
    assert "scan" not in program
    assert "while" not in program
