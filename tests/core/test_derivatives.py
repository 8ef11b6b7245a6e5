import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fejax
from fejax import entropy, fenchel_young_gap, gibbs, min_free_energy
from tests.reference import REFERENCES, central_difference, tsallis

INF = np.inf
# Four losses, a temperature and four prior weights; the sparse penalties drop the last state.
POINT = np.array([0.1, 0.0, 0.25, 4.0, 1.3, 1.0, 2.0, 3.0, 2.0])


def unpack(x):
    return x[:4], x[4], x[5:]


@pytest.mark.slow
def test_first_and_second_derivatives_match_finite_differences(reference, float64):
    def ours(x):
        options = {"penalty": reference.penalty}
        return jnp.append(gibbs(*unpack(x), **options), min_free_energy(*unpack(x), **options))

    def exact(x):
        return np.append(reference.gibbs(*unpack(x)), reference.minimum(*unpack(x)))

    direction = np.linspace(-1, 1, 9)
    jacobian, curvature = jax.jit(lambda x: jax.jvp(jax.jacrev(ours), (x,), (direction,)))(POINT)
    assert_allclose(jacobian, central_difference(exact, POINT), atol=1e-8)
    ahead, behind = (central_difference(exact, POINT + h * direction) for h in (3e-4, -3e-4))
    assert_allclose(curvature, (ahead - behind) / 6e-4, atol=1e-5, rtol=1e-4)


def test_the_minimum_has_the_minimiser_and_its_divergence_as_derivatives(reference):
    gradient = jax.jit(
        jax.grad(lambda *a: min_free_energy(*a, penalty=reference.penalty), argnums=(0, 1))
    )
    loss = np.array([0.5, 0.0, 0.0, INF], "f")
    for temperature in (0.0, 1e-30, 0.7, 1e8, INF):
        q = reference.gibbs(loss, np.clip(temperature, 1e-12, 1e12))
        in_loss, in_temperature = gradient(loss, temperature)
        assert_allclose(in_loss, q, atol=1e-6)
        assert_allclose(in_temperature, reference.total(q), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("alpha", [1.0, 1.5])
def test_tsallis_is_differentiable_in_its_order(alpha):
    problem = unpack(POINT)

    @jax.jit
    @jax.jacrev
    def slope(alpha):
        options = {"penalty": fejax.Tsallis(alpha)}
        minima = [min_free_energy(*p, **options) for p in (problem, problem[:2])]
        return jnp.append(gibbs(*problem, **options), jnp.stack(minima))

    def exact(alpha):
        reference = tsallis(alpha[0])
        minima = [reference.minimum(*p) for p in (problem, problem[:2])]
        return np.append(reference.gibbs(*problem), minima)

    assert_allclose(slope(alpha), central_difference(exact, [alpha], 1e-3)[:, 0], atol=2e-5)


@pytest.mark.parametrize("last", [INF, 200.0, 3e38])
def test_entropy_of_gibbs_has_a_gradient_beside_a_removed_state(last):
    value, gradient = jax.value_and_grad(lambda x: entropy(gibbs(x)))(jnp.array([-1, -2, last]))
    assert_allclose(value, 0.582203, atol=1e-6)
    assert_allclose(gradient, [-0.196612, 0.196612, 0], atol=1e-6)


def test_second_derivatives_are_finite_where_weights_are_tiny():
    hessian = jax.jit(jax.hessian(lambda x: entropy(gibbs(x))))(jnp.array([0, 1, 60, 87, INF]))
    pair = central_difference(
        lambda x: central_difference(lambda y: -REFERENCES["kl"].total(softmin(y)), x), [0, 1], 1e-3
    )
    assert_allclose(hessian, np.pad(pair, (0, 3)), atol=1e-5)


def softmin(loss):
    return np.exp(-loss) / np.exp(-loss).sum()


def test_gradient_in_a_zero_prior_weight():
    gradient = jax.grad(min_free_energy, 2)(jnp.arange(3.0), 1.0, jnp.array([0.25, 0, 0.75]))
    assert_allclose(gradient, [-1.844938, -0.046594, 0.614979], atol=2e-6)


@pytest.mark.parametrize("name", ["kl", "euclidean", "chi_square", "hellinger"])
def test_derivatives_at_a_zero_prior_weight_are_the_one_sided_limits(name):
    reference, loss, prior = REFERENCES[name], np.array([0.2, 0.1, 0.4]), np.array([1.0, 0, 3.0])

    def ours(prior):
        options = {"penalty": reference.penalty}
        return jnp.append(
            gibbs(loss, 1, prior, **options), min_free_energy(loss, 1, prior, **options)
        )

    def exact(prior):
        return np.append(reference.gibbs(loss, 1, prior), reference.minimum(loss, 1, prior))

    limit = central_difference(exact, prior + 2e-7, 1e-7)
    assert_allclose(jax.jit(jax.jacrev(ours))(prior), limit, atol=1e-5)


@pytest.mark.parametrize("temperature", [1e4, 1e8, INF])
def test_gradient_in_the_prior_is_the_centred_loss_when_it_is_hot(temperature):
    loss, prior = jnp.array([0.0, 1.0, 3.0]), jnp.array([0.2, 0.3, 0.5])
    assert_allclose(jax.grad(min_free_energy, 2)(loss, temperature, prior), loss - 1.8, atol=3e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kl", "euclidean", "tsallis_1.5"])
def test_a_row_with_no_state_left_has_no_gradient_and_spares_the_others(name):
    reference = REFERENCES[name]
    loss, prior = jnp.array([[INF, INF, INF], [0, 0.25, 2]]), jnp.ones((2, 3))

    @jax.jit
    def evaluate(*problem):
        options = {"penalty": reference.penalty}
        outputs, pull_back = jax.vjp(
            lambda *a: (gibbs(*a, **options), min_free_energy(*a, **options)), *problem
        )
        return *outputs, pull_back(jax.tree.map(jnp.ones_like, outputs))

    q, minimum, gradients = evaluate(loss, jnp.ones(2), prior)
    assert_array_equal(q[0], 0)
    assert minimum[0] == INF
    for gradient in gradients:
        assert_array_equal(gradient[0], 0)
    assert_allclose(gradients[0][1], reference.gibbs(loss[1]), atol=1e-6)


@pytest.mark.parametrize("temperature", [0.0, 1e-30, 3e-10])
def test_a_frozen_distribution_has_zero_derivatives(temperature):
    problem = jnp.array([7.7, 8.0, INF]), temperature, jnp.array([0.3, 0.6, 0.1])
    for differentiate in (jax.jacfwd, jax.jacrev):
        for jacobian in jax.jit(differentiate(gibbs, (0, 1, 2)))(*problem):
            assert_allclose(jacobian, 0, atol=1e-6)


def test_the_gap_has_the_gradient_of_a_training_loss(reference):
    label, loss = np.array([0, 1, 0], "f"), np.array([0.3, 0.1, 0.2], "f")
    gradient = jax.grad(fenchel_young_gap, 1)(label, loss, penalty=reference.penalty)
    assert_allclose(gradient, label - reference.gibbs(loss), atol=1e-6)


@pytest.mark.parametrize(
    "fn", [lambda *a: fejax.thermodynamics(*a).energy, lambda *a: gibbs(*a)[0], min_free_energy]
)
def test_a_second_derivative_through_a_scan_is_right_or_raises(fn):
    def hessian(sweep):
        def total(loss):
            return jnp.sum(sweep(lambda t: fn(loss, t) ** 2, jnp.array([1.0, 2.0])))

        return jax.jit(jax.hessian(total))(jnp.arange(3.0))

    try:
        found = hessian(jax.lax.map)
    except TypeError:
        assert jax.__version_info__ < (0, 12)
    else:
        assert_allclose(found, hessian(lambda fn, ts: jax.vmap(fn)(ts)), atol=1e-5)
