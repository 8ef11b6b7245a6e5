import re

import flax.linen as nn
import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import expm
from scipy.special import expit, logit, softmax

import fejax
from fejax import Status, exponentiated_gradient, mirror_descent
from fejax.optim import Box, DensityMatrix, MirrorMap, Unconstrained, centre_gradients
from tests.reference import REFERENCES, central_difference

HALVES = jnp.array([0.5, 0.5])
START = jnp.array([0.2, 0.3, 0.5])
GRADIENTS = np.random.default_rng(0).normal(size=(6, 3)).astype("f")


def step(optimiser, params, state, gradient):
    updates, state = optimiser.update(gradient, state, params)
    return optax.apply_updates(params, updates), state


def path(optimiser, params, gradients):
    def advance(carry, gradient):
        carry = step(optimiser, *carry, gradient)
        return carry, carry[0]

    return jax.lax.scan(advance, (params, optimiser.init(params)), jnp.asarray(gradients))[1]


def hedge(start, total):
    return softmax(np.log(np.asarray(start, float)) - total, -1)


@pytest.mark.parametrize(
    "gradients",
    [[[0, 20], [0, 0], [20, 0]], [[0, 1]] * 200 + [[1, 0]] * 200, [[0, 1e30], [1e30, 0]]],
    ids=["sudden", "long", "huge"],
)
def test_a_weight_that_underflows_recovers(gradients):
    weights = path(exponentiated_gradient(1.0), HALVES, np.array(gradients, "f"))
    assert (weights > 0).all()
    assert_allclose(weights[-1], HALVES, atol=1e-6)


def test_tiny_steps_add_up():
    gradients = np.tile(np.array([0, 1e-8], "f"), (10**5, 1))
    weights = path(exponentiated_gradient(1.0), jnp.array([0.7, 0.3]), gradients)
    assert_allclose(weights[-1], hedge([0.7, 0.3], [0, 1e-3]), atol=2e-7)


def test_a_long_run_with_a_large_shared_gradient_follows_float64():
    gradients = (np.random.default_rng(1).normal(size=(20_000, 3)) + 1e3).astype("f")
    expected = hedge(START, 0.125 * gradients.cumsum(0, float))
    assert_allclose(path(exponentiated_gradient(0.125), START, gradients), expected, atol=2e-6)


def test_wealth_of_an_online_portfolio_matches_float64():
    relatives = np.exp(np.random.default_rng(2).normal(0, 0.03, (2000, 2)))
    optimiser = exponentiated_gradient(0.05, maximize=True)

    def trade(carry, x):
        return step(optimiser, *carry, x / (x @ carry[0])), jnp.log(x @ carry[0])

    _, growth = jax.lax.scan(trade, (HALVES, optimiser.init(HALVES)), relatives)
    weights, expected = np.array([0.5, 0.5]), 0
    for x in relatives:
        expected += np.log(x @ weights)
        weights = hedge(weights, -0.05 * x / (x @ weights))
    assert_allclose(growth.sum(), expected, atol=1e-4)


@pytest.mark.parametrize(
    "edit",
    [
        lambda w: START,
        lambda w: 0.9 * w + 0.1 / 3,
        lambda w: w.at[0].set(0),
        lambda w: w.at[0].set(0) / w[1:].sum(),
        lambda w: w / w.sum(),
    ],
    ids=["reset", "mix", "zero", "zero-and-renormalise", "renormalise"],
)
def test_the_users_changes_are_followed(edit):
    optimiser = exponentiated_gradient(1.0)
    weights, state = step(optimiser, START, optimiser.init(START), GRADIENTS[0])
    weights = edited = edit(weights)
    for gradient in GRADIENTS[1:]:
        weights, state = step(optimiser, weights, state, gradient)
    expected = edited * np.exp(-GRADIENTS[1:].sum(0))
    assert_allclose(weights, expected / expected.sum(), rtol=1e-5)


def test_a_masked_weight_ignores_its_gradient():
    gradients = [[np.nan, 0, 1], [-np.inf, 1, 0]]
    weights = path(exponentiated_gradient(1.0), jnp.array([0, 0.5, 0.5]), gradients)
    assert_allclose(weights[-1], [0, 0.5, 0.5], rtol=1e-6)


@pytest.mark.parametrize("axis", [0, -1])
def test_each_leaf_holds_one_simplex_per_row_along_the_axis(axis):
    params = {"matrix": jnp.full((3, 3), 1 / 3), "vector": jnp.full(3, 1 / 3)}
    gradients = {"matrix": GRADIENTS[:3], "vector": GRADIENTS[3]}
    optimiser = exponentiated_gradient(1.0, axis=axis)
    new, _ = step(optimiser, params, optimiser.init(params), gradients)
    for name, gradient in gradients.items():
        assert_allclose(new[name], softmax(-gradient, axis), rtol=1e-5)


@pytest.mark.parametrize("after", [optax.scale(-50.0), optax.add_decayed_weights(1e-4)])
def test_a_transform_chained_afterwards_is_reported(after):
    optimiser = optax.chain(centre_gradients(), exponentiated_gradient(1.0), after)
    weights, state = step(optimiser, START, optimiser.init(START), GRADIENTS[0])
    weights, state = step(optimiser, weights, state, GRADIENTS[1])
    assert state[1].status == Status.INVALID
    assert np.isnan(weights).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: exponentiated_gradient(0.1).init(jnp.ones(3)), "outside the set of Simplex"),
        (lambda: exponentiated_gradient(0.1).init(jnp.array([1, 0])), "type int32"),
        (lambda: exponentiated_gradient(0.1).init(jnp.array(1.0)), "params has shape"),
        (lambda: exponentiated_gradient(0.1).update(START, None), "params is None"),
        (lambda: exponentiated_gradient(-0.1), "learning_rate = -0.1"),
        (lambda: exponentiated_gradient(0.1, prior=[1, -1]), r"prior\[1\] = -1"),
        (lambda: mirror_descent(0.1, Box(0, 0.4)).init(START), "outside the set of Box"),
        (lambda: mirror_descent(0.1, DensityMatrix()).init(jnp.eye(2)), "outside the set"),
    ],
)
def test_mistakes_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()


recommended = pytest.mark.parametrize(
    "between", [optax.clip(0.5), optax.trace(0.9), optax.scale_by_adam()]
)


@recommended
def test_it_takes_the_direction_of_earlier_transforms(between):
    chain = optax.chain(centre_gradients(), between, exponentiated_gradient(0.3))
    weights = path(chain, START, GRADIENTS)
    centred = GRADIENTS - np.sum(np.vstack([START, weights[:-1]]) * GRADIENTS, 1, keepdims=True)
    assert_allclose(weights, hedge(START, 0.3 * path(between, jnp.zeros(3), centred)), rtol=1e-5)


@pytest.mark.slow
@recommended
@pytest.mark.parametrize("rate", [0.3, None])
def test_a_recommended_chain_ignores_a_constant_in_the_gradient(between, rate):
    chain = optax.chain(centre_gradients(), between, exponentiated_gradient(rate))
    gradients, constants = np.round(GRADIENTS * 64) / 64, np.array([[3], [-1e4], [0]] * 2, "f")
    assert_array_equal(path(chain, START, gradients + constants), path(chain, START, gradients))


@pytest.mark.parametrize(
    ("between", "rate"), [(optax.clip(1.0), 0.5), (optax.scale_by_adam(), 0.1)]
)
def test_a_recommended_chain_learns_beside_a_term_that_is_constant_on_the_simplex(between, rate):
    chain, target = (
        optax.chain(centre_gradients(), between, exponentiated_gradient(rate)),
        np.array([0.7, 0.3, 0]),
    )
    gradient = jax.grad(lambda w: jnp.sum((w - target) ** 2) + 3 * w.sum())
    start = START, chain.init(START)
    weights, _ = jax.lax.fori_loop(0, 2000, lambda _, s: step(chain, *s, gradient(s[0])), start)
    assert_allclose(weights, target, atol=0.01)


def test_clipped_ascent_finds_the_worst_group():
    chain = optax.chain(
        centre_gradients(), optax.clip(2.0), exponentiated_gradient(0.05, maximize=True)
    )
    assert_allclose(path(chain, START, [[2.5, 3, 4]] * 300)[-1], [0, 0, 1], atol=1e-5)


def test_centring_follows_the_axis_and_ignores_what_a_masked_weight_holds():
    centre, weights = centre_gradients(0), jnp.array([[0.25], [0.75], [0.0]])
    centred, _ = centre.update(jnp.array([[4.0], [8.0], [np.nan]]), centre.init(weights), weights)
    assert_array_equal(centred[:2], [[-3], [1]])


@pytest.mark.parametrize(
    "make",
    [
        exponentiated_gradient,
        optax.inject_hyperparams(exponentiated_gradient),
        optax.inject_hyperparams(mirror_descent),
    ],
)
def test_schedules_set_each_step_size(make):
    weights = path(make(lambda count: 1 / (1 + count)), START, GRADIENTS)
    total = (GRADIENTS / np.arange(1, 7)[:, None]).cumsum(0)
    assert_allclose(weights, hedge(START, total), rtol=1e-5)


def test_multi_steps_averages_gradients():
    weights = path(optax.MultiSteps(exponentiated_gradient(1.0), 3), START, GRADIENTS)
    assert_allclose(weights[2::3], hedge(START, GRADIENTS.cumsum(0)[2::3] / 3), rtol=1e-5)


def test_mixture_weights_train_beside_adam_on_a_flax_model():
    class Ensemble(nn.Module):
        @nn.compact
        def __call__(self, x):
            mixture = self.param("mixture", lambda _: jnp.full(3, 1 / 3))
            return x @ mixture + nn.Dense(1)(x[:, :1] ** 2)[:, 0]

    x = np.random.default_rng(0).normal(size=(64, 3)).astype("f")
    y = x @ START + 2 * x[:, 0] ** 2
    params = Ensemble().init(jax.random.key(0), x)["params"]
    optimiser = optax.partition(
        {"simplex": exponentiated_gradient(0.3), "free": optax.adam(0.05)},
        {"mixture": "simplex", "Dense_0": "free"},
    )
    gradient = jax.grad(lambda p: jnp.mean((Ensemble().apply({"params": p}, x) - y) ** 2))
    params, _ = jax.lax.fori_loop(
        0, 2000, lambda _, c: step(optimiser, *c, gradient(c[0])), (params, optimiser.init(params))
    )
    assert_allclose(params["mixture"], START, atol=1e-3)


def test_step_sizes_and_starts_can_be_swept_and_differentiated():
    def final(x):
        return path(exponentiated_gradient(x[3]), jax.nn.softmax(x[:3]), GRADIENTS)[-1]

    points = np.array([[0.1, 0.5, -0.2, 0.3], [0, 0, 0, 1.0]])
    for point, jacobian in zip(points, jax.vmap(jax.jacrev(final))(points), strict=True):
        expected = central_difference(lambda x: softmax(x[:3] - x[3] * GRADIENTS.sum(0)), point)
        assert_allclose(jacobian, expected, atol=2e-6)


def test_one_step_is_differentiable_in_the_parameters_alone():
    optimiser = exponentiated_gradient(1.0)
    state = optimiser.init(START)
    jacobian = jax.jacrev(lambda w: step(optimiser, w, state, GRADIENTS[0])[0])(START)
    assert_allclose(
        jacobian, central_difference(lambda w: hedge(w, GRADIENTS[0]), START), atol=1e-5
    )


def test_bfloat16_weights_accumulate_in_float32():
    gradients = jnp.tile(jnp.array([0, 2**-10], jnp.bfloat16), (1024, 1))
    weights = path(exponentiated_gradient(1.0), HALVES.astype(jnp.bfloat16), gradients)
    assert weights.dtype == jnp.bfloat16
    assert_allclose(weights[-1].astype("f"), softmax([0, -1]), atol=4e-3)


def test_unnormalised_weights_are_multiplied():
    weights = path(exponentiated_gradient(0.5, normalise=False), 7 * START, GRADIENTS)
    assert_allclose(weights, 7 * START * np.exp(-0.5 * GRADIENTS.cumsum(0)), rtol=1e-5)


@pytest.mark.slow
def test_each_penalty_takes_its_own_proximal_step(reference):
    expected = np.asarray(START, float)
    for weights, gradient in zip(
        path(mirror_descent(0.1, reference.penalty), START, GRADIENTS), GRADIENTS, strict=True
    ):
        expected = reference.gibbs(gradient, 10.0, expected)
        assert_allclose(weights, expected, atol=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kl", "euclidean", "chi_square", "tsallis_1.5"])
def test_the_pull_leads_to_the_gibbs_distribution_at_any_step_size(name):
    reference, loss, prior = REFERENCES[name], [0.3, 0.0, 1.5], [8, 1, 4]

    def final(step_size):
        optimiser = mirror_descent(step_size, reference.penalty, temperature=0.2, prior=prior)
        return path(optimiser, START, np.tile(loss, (300, 1)))[-1]

    for weights in jax.vmap(final)(jnp.array([1.0, 1e3])):
        assert_allclose(weights, reference.gibbs(loss, 0.2, prior), atol=1e-5)


def test_the_pull_revives_a_weight_below_the_floor():
    optimiser = exponentiated_gradient(1.0, temperature=lambda count: jnp.where(count > 0, 1.0, 0))
    weights = path(optimiser, HALVES, [[0, 512.0]] + [[0, 0]] * 9)
    assert_allclose(weights[-1], softmax([0, -1]), rtol=1e-5)


def test_euclidean_steps_reach_zero_and_leave_it():
    weights = path(mirror_descent(1.0, fejax.Euclidean()), HALVES, [[0, 5.0], [1.0, 0]])
    assert_array_equal(weights, [[1, 0], [0.5, 0.5]])


def test_the_unconstrained_map_is_sgd():
    ours = path(mirror_descent(0.1, Unconstrained()), START, GRADIENTS)
    assert_allclose(ours, path(optax.sgd(0.1), START, GRADIENTS), atol=1e-7)


def test_the_box_is_never_left_and_its_walls_do_not_trap():
    gradients = np.concatenate([GRADIENTS, 64 * GRADIENTS[:1], -64 * GRADIENTS[:1]])
    weights = path(mirror_descent(2.0, Box(-0.3, 0.7)), START, gradients)
    expected = expit(logit(START + 0.3) - 2 * gradients.cumsum(0, float)) - 0.3
    assert_allclose(weights, expected, atol=1e-5)
    assert Box(-0.3, 0.7).contains(weights).all()


def test_a_users_map_needs_two_methods():
    class Hyperbolic(MirrorMap):
        def mirror(self, x):
            return jnp.arcsinh(x)

        def inverse(self, dual):
            return jnp.sinh(dual)

    weights = path(mirror_descent(1.0, Hyperbolic()), START, GRADIENTS)
    assert_allclose(weights, np.sinh(np.arcsinh(START) - GRADIENTS.cumsum(0)), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("start", [np.eye(3) / 3, np.diag([0.2, 0.3, 0.5]) + 0.1 * (1 - np.eye(3))])
def test_density_matrices_follow_the_matrix_exponential(start):
    gradients = GRADIENTS.reshape(2, 3, 3)

    def final(step_size):
        return path(mirror_descent(step_size, DensityMatrix()), jnp.asarray(start), gradients)[-1]

    def exact(step_size):
        total = gradients.sum(0, float)
        values, vectors = np.linalg.eigh(start)
        power = expm(vectors * np.log(values) @ vectors.T - step_size[0] * (total + total.T) / 2)
        return power / power.trace()

    value, slope = jax.jit(jax.vmap(lambda s: jax.jvp(final, (s,), (1.0,))))(jnp.array([0, 0.7]))
    for i, step_size in enumerate([0, 0.7]):
        assert_allclose(value[i], exact([step_size]), atol=2e-6)
        assert_allclose(slope[i], central_difference(exact, [step_size])[..., 0], atol=2e-5)


def test_the_state_can_be_donated_with_the_parameters():
    optimiser, weights = exponentiated_gradient(1.0), START + 0
    donating = jax.jit(lambda w, s: step(optimiser, w, s, GRADIENTS[0]), donate_argnums=(0, 1))
    weights, _ = donating(*donating(weights, optimiser.init(weights)))
    assert_allclose(weights, hedge(START, 2 * GRADIENTS[0]), rtol=1e-5)


def test_stacked_density_matrices_give_lapack_no_batch_that_could_deadlock(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr("fejax._base.platform.LAPACK_MAY_DEADLOCK", True)
    optimiser = fejax.mirror_descent(0.1, fejax.optim.DensityMatrix())
    step = jax.jit(lambda x: optimiser.update(x, optimiser.init(x), x))
    text = jax.export.export(step, platforms=["cpu"])(np.zeros((5, 7, 7), "f")).mlir_module()
    assert set(re.findall(r'@lapack.*num_batch_dims = "(\d+)"', text)) == {"0"}
