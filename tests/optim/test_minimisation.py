import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import softmax

import fejax
from fejax import Status, optim
from tests.reference import REFERENCES, central_difference

SIZE = 30
UNIFORM = np.full(SIZE, 1 / SIZE)
RNG = np.random.default_rng(0)
VECTOR = RNG.normal(size=SIZE) / 4


def distance(weights, target, scale=1.0):
    return scale * jnp.sum((weights - target) ** 2) / 2


def project(target):
    return REFERENCES["euclidean"].gibbs(-target)


@given(
    seed=st.integers(0, 10**6), exponent=st.integers(-12, 12), vertex=st.none() | st.integers(0, 9)
)
def test_it_projects_from_any_start_in_any_units(seed, exponent, vertex):
    target = np.random.default_rng(seed).normal(size=SIZE) / 4
    start = UNIFORM if vertex is None else np.eye(SIZE)[vertex]
    result = optim.minimize(distance, start, args=(target, 10.0**exponent))
    assert result.converged
    assert_allclose(result.params, project(target), atol=1e-5)


@pytest.mark.parametrize("temperature", [0.003, 0.03, 1.0, 100.0])
def test_it_finds_tiny_weights_under_an_entropy(temperature):
    result = optim.minimize(fejax.free_energy, UNIFORM, args=(VECTOR, temperature))
    assert_allclose(result.params, softmax(-VECTOR / temperature), atol=1e-5)


def test_it_handles_a_barrier():
    counts = RNG.dirichlet(np.full(SIZE, 0.2))
    result = optim.minimize(lambda w: -jnp.sum(counts * jnp.log(w)), UNIFORM)
    assert_allclose(result.params, counts, atol=1e-5)


def test_the_gap_certifies_a_portfolio():
    relatives = np.exp(RNG.normal(0, 0.3, (500, SIZE)))
    result = optim.minimize(
        lambda w, x: -jnp.log(x @ w).mean(), UNIFORM, args=(relatives,), tol=1e-5
    )
    weights = np.asarray(result.params, float)
    gradient = -(relatives / (relatives @ weights)[:, None]).mean(0)
    assert_allclose(result.gap, weights @ gradient - gradient.min(), atol=1e-6)
    assert_allclose(result.value, -np.log(relatives @ weights).mean(), atol=1e-6)
    assert result.gap <= 1e-5


def test_each_row_of_a_matrix_is_a_simplex():
    targets = RNG.normal(size=(2, 4))
    result = optim.minimize(distance, np.full((2, 4), 0.25), args=(targets,))
    assert_allclose(result.params, [project(target) for target in targets], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("differentiate", [jax.jacfwd, jax.jacrev])
def test_minimiser_and_minimum_have_implicit_derivatives(differentiate):
    def solve(target):
        result = optim.minimize(lambda w: distance(w, target), UNIFORM)
        return result.params, result.value

    in_params, in_value = differentiate(solve)(VECTOR)
    assert_allclose(in_params, central_difference(project, VECTOR), atol=1e-5)
    assert_allclose(in_value, VECTOR - project(VECTOR), atol=1e-5)


@pytest.mark.slow
def test_the_minimum_has_a_second_derivative_under_vmap():
    def minimum(temperature):
        return optim.minimize(fejax.free_energy, UNIFORM, args=(VECTOR, temperature)).value

    temperatures = np.array([0.2, 1.0])
    q = softmax(-VECTOR / temperatures[:, None], -1)
    variance = q @ VECTOR**2 - (q @ VECTOR) ** 2
    assert_allclose(jax.vmap(jax.hessian(minimum))(temperatures), -variance / temperatures**3, 1e-3)


def test_init_and_step_reach_the_same_answer():
    state = optim.init(distance, UNIFORM, args=(VECTOR, 1.0))
    while state.status == Status.RUNNING:
        state = optim.step(state, distance, args=(VECTOR, 1.0))
    assert_allclose(state.params, project(VECTOR), atol=1e-5)


def test_unfinished_runs_warn():
    with pytest.warns(fejax.ConvergenceWarning, match="max_steps"):
        assert not optim.minimize(distance, UNIFORM, args=(VECTOR, 1.0), max_steps=0).converged
    loss = np.linspace(0, 3, 3000)  # Among this many gradients, rounding leaves two that differ.
    with pytest.warns(fejax.ConvergenceWarning, match="precision"):
        optim.minimize(fejax.free_energy, np.ones(3000) / 3000, args=(loss, 1.0), tol=0)


def test_a_nan_objective_raises_or_marks_only_its_member():
    with pytest.raises(ValueError, match="not finite at init"):
        optim.minimize(distance, UNIFORM, args=(VECTOR, np.nan))
    result = jax.vmap(lambda s: optim.minimize(distance, UNIFORM, args=(VECTOR, s)))(
        jnp.array([1, np.nan])
    )
    assert list(result.status) == [Status.CONVERGED, Status.INVALID]
    assert list(np.isnan(result.params).any(-1)) == [False, True]
