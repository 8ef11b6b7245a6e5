import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_less
from scipy.special import logsumexp, softmax

from fejax import Status, solve_temperature, thermodynamics
from tests.reference import central_difference, normalise

INF = np.inf
RNG = np.random.default_rng(0)
SIZE = 40_001
LANDSCAPES = {
    "gaussian": RNG.normal(size=SIZE),
    "offset": RNG.normal(size=SIZE) + 1e4,
    "deep_ground_state": np.append(RNG.normal(size=SIZE - 1), -1e4),
    "three_levels": RNG.normal(size=SIZE) + np.repeat([0, 1e3, 1e7], [1, 20_000, 20_000]),
    "masked": np.append(RNG.normal(size=SIZE - 2), [1e30, INF]),
    "tiny_units": RNG.normal(size=SIZE) * 1e-25,
}


def exact(loss, temperature, prior=None):
    loss = np.asarray(loss, float)
    is_kept = np.isfinite(loss)
    log_prior = 0 if prior is None else np.log(normalise(prior, len(loss)))[is_kept]
    least = loss.min()
    gap = loss[is_kept] - least
    q, log_z = softmax(log_prior - gap / temperature), logsumexp(log_prior - gap / temperature)
    mean = q @ gap
    variance = q @ (gap - mean) ** 2
    entropy = log_z + mean / temperature
    return np.array([least - temperature * log_z, least + mean, entropy, variance / temperature**2])


@pytest.mark.parametrize("name", LANDSCAPES)
@pytest.mark.parametrize(
    "prior", [None, RNG.gamma(2, size=SIZE).astype("f")], ids=["flat", "prior"]
)
def test_a_sweep_matches_float64(name, prior):
    loss, unit = LANDSCAPES[name].astype("f"), 1e-25 if name == "tiny_units" else 1
    temperatures = (unit * np.logspace(-2, 6, 9)).astype("f")
    sweep = jax.vmap(thermodynamics, (None, 0, None))(loss, temperatures, prior)
    expected = np.array([exact(loss, float(t), prior) for t in temperatures]).T
    rounding = 2e-6 * np.abs(loss.min())
    # A logarithm of a sum is good to one rounding, unless every loss is small beside T.
    scale = np.minimum(temperatures, np.ptp(loss[np.isfinite(loss)]))
    error = np.abs(sweep.free_energy - expected[0])
    assert_array_less(error, rounding + 1e-5 * np.abs(expected[0]) + 2e-7 * scale)
    assert_allclose(sweep.energy, expected[1], rtol=1e-5, atol=rounding)
    assert_allclose(sweep.entropy, expected[2], rtol=1e-5, atol=5e-6)
    assert_allclose(sweep.heat_capacity, expected[3], rtol=1e-4, atol=1e-30)


def test_the_limits_are_the_ground_states_and_the_prior():
    flat = thermodynamics([1, 1, 4, INF], [0, INF])
    assert_allclose(jax.tree.leaves(flat), [[1, -INF], [1, 2], np.log([2, 3]), [0, 0]], atol=1e-6)
    weighted = thermodynamics([1, 1, 4], [0, INF], [1, 1, 2])
    assert_allclose(jax.tree.leaves(weighted), [[1, 2.5], [1, 2.5], np.log([0.5, 1]), [0, 0]], 1e-6)


def test_no_state_left_gives_infinite_energies():
    assert jax.tree.leaves(thermodynamics([INF, INF])) == [INF, INF, 0, 0]


@pytest.mark.slow
def test_derivatives_match_finite_differences(float64):
    def ours(x):
        return jnp.stack(jax.tree.leaves(thermodynamics(x[:3], x[3], x[4:])))

    def expected(x):
        return exact(x[:3], x[3], x[4:])

    point = np.array([0.3, 0.0, 1.5, 0.8, 1.0, 2.0, 3.0])
    assert_allclose(jax.jacrev(ours)(point), central_difference(expected, point), atol=1e-8)
    hessian = central_difference(lambda x: central_difference(expected, x), point, 1e-3)
    assert_allclose(jax.jit(jax.hessian(ours))(point), hessian, atol=1e-5)


def test_heat_capacity_is_the_slope_of_the_energy_beside_a_removed_state():
    loss, temperatures = jnp.array([0, 1, 3, INF]), jnp.array([0, 0.1, 1, 30])
    sweep, slopes = jax.jvp(lambda t: thermodynamics(loss, t), (temperatures,), (jnp.ones(4),))
    assert_allclose(slopes.energy, sweep.heat_capacity, rtol=1e-5)
    assert np.isfinite(slopes.heat_capacity).all()


def measure(name, loss, temperature, prior):
    _, energy, entropy, _ = exact(loss, temperature, prior)
    p = normalise(prior, len(loss))
    q = softmax(np.log(p) - loss / temperature)
    return {"energy": energy, "entropy": entropy, "kl": q @ np.log(q / p), "ess": 1 / (q @ q)}[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["entropy", "kl", "ess", "energy"])
@pytest.mark.parametrize("has_prior", [False, True])
def test_solving_recovers_the_temperature_in_any_units(name, has_prior):
    rng = np.random.default_rng(1)
    loss, prior = rng.normal(size=300), rng.uniform(1, 2, 300) if has_prior else None
    for unit, origin in [(1, 0), (1e-12, 0), (1e9, 0), (1, 1e9)]:
        temperatures = np.array([0.1, 0.5, 3.0]) * unit
        targets = [measure(name, loss * unit, t, prior) for t in temperatures]
        targets = np.array(targets) + (origin if name == "energy" else 0)
        result = solve_temperature(loss * unit + origin, prior, **{name: targets})
        assert result.converged.all()
        assert_allclose(result.temperature, temperatures, rtol=2e-4)


@pytest.mark.slow
def test_the_temperature_has_implicit_derivatives():
    def solve(x):
        return solve_temperature(jnp.array([0.0, x[0]]), energy=x[1]).temperature

    def closed_form(x):
        return x[0] / jnp.log(x[0] / x[1] - 1)

    point = jnp.array([2.0, 0.5])
    for differentiate in (jax.grad, jax.hessian):
        assert_allclose(
            jax.jit(differentiate(solve))(point), differentiate(closed_form)(point), rtol=1e-4
        )


def test_targets_at_the_limits_give_zero_and_infinity():
    loss = [0.0, 1.0, 2.0]
    assert list(solve_temperature(loss, entropy=[0, np.log(3)]).temperature) == [0, INF]
    assert list(solve_temperature(loss, ess=[1, 3]).temperature) == [0, INF]
    assert list(solve_temperature(loss, kl=[5, 0]).temperature) == [0, INF]


def test_an_unreachable_target_raises_or_marks_only_its_member():
    with pytest.raises(ValueError, match=r"energy = 1.5: it runs from 0 at T = 0 to 1 at T = inf"):
        solve_temperature([0, 1, 2], energy=1.5)
    targets = jnp.array([0.5, 1.5, np.nan])
    result = jax.vmap(lambda e: solve_temperature([0, 1, 2], energy=e))(targets)
    assert list(result.status) == [Status.CONVERGED, Status.INFEASIBLE, Status.INVALID]
    assert list(np.isnan(result.temperature)) == [False, True, True]


def test_the_step_limit_warns_and_is_not_convergence():
    with pytest.warns(UserWarning, match="max_steps"):
        assert not solve_temperature([0, 1, 2], energy=0.5, max_steps=1).converged


def test_an_empty_sweep_is_empty():
    assert thermodynamics([0, 1], np.zeros(0)).heat_capacity.shape == (0,)
