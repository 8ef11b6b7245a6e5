import functools
import pickle

import arviz
import chex
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.sharding import AxisType
from numpy.testing import assert_allclose
from scipy import integrate, stats

import fejax
from benchmarks import targets
from fejax import plot, sampling, variational

KEY = jax.random.key(0)
Y = np.array([1.5, -2.0], "f")


def squares(params, y):
    return 8 * jnp.sum((params["mean"] - y) ** 2)


def conjugate(temperature=1.0, scale=2.0):
    return squares, {"mean": np.zeros(2)}, temperature, fejax.DiagonalGaussian(0.0, scale)


def run(key=KEY, y=Y, temperature=1.0, scale=2.0, **options):
    return sampling.sample(key, *conjugate(temperature, scale), args=(y,), **options)


def exact_free_energy(temperature, y=Y, scale=2.0):
    spread = 1 + 16 * scale**2 / temperature
    return temperature * jnp.log(spread) + 8 * jnp.sum(y**2) / spread


first = functools.cache(run)


@pytest.mark.slow
def test_draws_and_evidence_are_the_conjugate_posteriors():
    result = first()
    chex.assert_shape(result.samples["mean"], (8192, 2))
    assert_allclose(result.samples["mean"].mean(0), Y * 16 / 16.25, atol=0.015)
    assert_allclose(result.samples["mean"].std(0), 16.25**-0.5, rtol=0.04)
    assert_allclose(result.log_evidence, -exact_free_energy(1.0), atol=0.02)
    assert result.is_reliable


@pytest.mark.slow
def test_one_run_gives_every_higher_temperature_within_its_error_bars():
    temperatures = np.array([1, 3, 20, 300, 1e4], "f")
    energy = jax.grad(lambda beta: beta * exact_free_energy(1 / beta))
    expected = {
        "free_energy": exact_free_energy(temperatures),
        "energy": jax.vmap(energy)(1 / temperatures),
        "entropy": -jax.vmap(jax.grad(exact_free_energy))(temperatures),
        "heat_capacity": jax.vmap(jax.grad(lambda t: energy(1 / t)))(temperatures),
    }
    curves = [run(jax.random.key(seed)).thermodynamics(temperatures) for seed in range(12)]
    for name, exact in expected.items():
        values, errors = (np.array([vars(c)[n] for c in curves]) for n in (name, f"{name}_error"))
        assert np.mean(abs(values - exact) < 2 * errors) > 0.85
        assert_allclose(values.mean(0)[:4], exact[:4], rtol=0.05)
    band = plot.thermodynamics(temperatures, curves[0]).collections[0].get_paths()[0].vertices
    assert_allclose(band[:, 1].max(), max(curves[0].entropy + 2 * curves[0].entropy_error), 1e-5)


def test_draws_can_be_had_at_a_higher_temperature_and_not_at_a_lower():
    draws = first().resample(KEY, 16.0, 4000)["mean"]
    assert_allclose(draws.mean(0), Y / 1.25, atol=0.1)
    assert_allclose(draws.std(0), 1.25**-0.5, rtol=0.08)
    with pytest.raises(ValueError, match="below the run's"):
        first().thermodynamics([0.5, 2.0])


def test_a_result_is_read_by_arviz_compare_pickle_and_print(capsys):
    result = pickle.loads(pickle.dumps(first()))
    assert arviz.ess(result.draws()["mean"][..., 0]) > 2000
    assert variational.compare({"far": run(y=3 * Y), "near": result}).names == ("near", "far")
    result.summary()
    lines = capsys.readouterr().out.splitlines()
    assert_allclose(float(lines[2].split()[1]), -1.97, atol=0.02)
    assert lines[-1].endswith("; reliable")


@pytest.mark.slow
def test_steps_resume_from_a_pickle_to_the_same_result_with_no_new_compilation(compilations):
    expected = first()
    target = variational.pose(*conjugate(), args=(Y,), family="diagonal")
    state = sampling.init(KEY, target)
    while not state.converged:
        state = pickle.loads(pickle.dumps(sampling.step(state, target)))
    chex.assert_trees_all_equal(sampling.result(state, target).samples, expected.samples)
    before = compilations()
    run(y=Y + 1, temperature=2.0, scale=3.0)
    assert compilations() == before


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_direct_run_has_the_types_of_a_jitted_one(dtype, float64):
    def whole(key):
        target = variational.pose(lambda x: jnp.sum((x - 3) ** 2), np.zeros(2, dtype))
        state = sampling.init(key, target)
        draws = sampling.sample(key, lambda x: jnp.sum((x - 3) ** 2), np.zeros(2, dtype))
        return state, sampling.step(state, target), draws

    direct = whole(KEY)
    chex.assert_trees_all_equal_shapes_and_dtypes(direct, jax.eval_shape(whole, KEY))
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(direct))
    assert_allclose(direct[2].log_evidence, np.log(np.pi), atol=0.03)


@pytest.mark.slow
def test_a_direct_stage_is_the_jitted_one():
    target = variational.pose(*conjugate(), args=(Y,))
    state = sampling.init(KEY, target)
    chex.assert_trees_all_close(state, jax.jit(sampling.init)(KEY, target), rtol=1e-4, atol=1e-4)
    direct, jitted = (step(state, target) for step in (sampling.step, jax.jit(sampling.step)))
    assert_allclose(direct.beta, jitted.beta, rtol=1e-4)
    assert_allclose(direct.log_z, jitted.log_z, atol=1e-4)
    chex.assert_trees_all_close(
        direct.tuning.moves.proposal, jitted.tuning.moves.proposal, atol=0.02
    )


def test_a_loss_that_is_nan_at_the_start_is_named():
    with pytest.raises(ValueError, match="loss is nan at init"):
        run(y=jnp.array([np.nan, 0]))


def test_a_guess_outside_its_transform_is_named():
    with pytest.raises(ValueError, match="init lies outside"):
        sampling.sample(KEY, jnp.square, jnp.array(-1.0), transform=variational.Positive())


def test_rounding_that_hides_the_loss_is_admitted():
    with pytest.warns(sampling.SamplingWarning, match="log Z has an error"):
        assert not run(y=np.array([1e5, 0], "f"), scale=0.001).is_reliable


UNEQUAL = targets.modes([[-20.0] * 4, [5.0] * 4], [2.0, 0.7], [0.6, 0.4])
FUNNEL = targets.funnel(4)


def any_of(x, which):
    """Several losses in one program, which is compiled once."""

    def far(x):
        return jnp.sum(((x - np.array([300, -40, 0, 5])) / np.array([10, 1, 0.001, 0.1])) ** 2) / 2

    def box(x):
        return jnp.where(jnp.all(abs(x) < 1), 0, jnp.inf)

    improper = (lambda x: x[1:] @ x[1:]), (lambda x: -x @ x)
    return jax.lax.switch(which, [UNEQUAL.loss, FUNNEL.loss, far, box, *improper], x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("which", "known"),
    [
        (0, UNEQUAL),
        (1, FUNNEL),
        (2, targets.Known(None, 4, np.log((2 * np.pi) ** 2 / 1000))),
        (3, targets.Known(None, 4, np.log(16), lambda x: np.mean(x > 0.5), 0.25)),
    ],
    ids=["modes of unequal width", "funnel", "far from the guess", "box"],
)
def test_with_no_prior_the_integral_and_the_shares_are_found(which, known):
    result = sampling.sample(KEY, any_of, np.zeros(4), args=(np.array(which),))
    assert_allclose(result.log_evidence, known.log_z, atol=0.08)
    assert_allclose(known.shares(np.asarray(result.samples)), known.true_shares, atol=0.04)
    assert result.is_reliable


@pytest.mark.slow
def test_a_direct_run_and_a_jitted_one_both_take_a_second_pass_and_agree():
    def sample(which):
        return sampling.sample(KEY, any_of, np.zeros(4), args=(which,))

    direct, jitted = sample(np.array(2)), jax.jit(sample)(np.array(2))
    for result in direct, jitted:
        assert result.num_steps > np.count_nonzero(result.path.betas)
    error = np.hypot(direct.log_evidence_error, jitted.log_evidence_error)
    assert abs(direct.log_evidence - jitted.log_evidence) < 3 * error < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("which", [4, 5], ids=["flat", "negated"])
def test_an_improper_target_is_called_so(which):
    with pytest.raises(ValueError, match="improper"):
        sampling.sample(KEY, any_of, np.zeros(4), args=(np.array(which),))


@pytest.mark.slow
def test_a_narrow_mode_that_holds_no_particle_is_found_from_the_hot_ones():
    target = variational.pose(any_of, np.zeros(4), args=(np.array(0),), family="diagonal")
    state = sampling.init(KEY, target)
    while state.beta < 1:
        state = sampling.step(state, target)
    # Lose the narrow mode: its particles become copies of others, and its components go.
    broad = np.flatnonzero(state.cloud.states[0] < -5)
    cloud = jax.tree.map(lambda a: a[..., np.resize(broad, 1024)], state.cloud)
    moves = type(state.tuning.moves).around(cloud.states)
    state = state.replace(cloud=cloud, tuning=state.tuning.replace(moves=moves))
    while not state.converged:
        state = sampling.step(state, target)
    assert state.tuning.num_finds > 0
    samples = np.asarray(sampling.result(state, target).samples)
    assert_allclose(UNEQUAL.shares(samples), UNEQUAL.true_shares, atol=0.04)


@pytest.mark.slow
def test_a_loss_with_no_gradient_is_sampled():
    def loss(x):
        on_host = functools.partial(jax.pure_callback, vmap_method="expand_dims")
        return on_host(lambda x: np.abs(x - 1).sum(-1), jax.ShapeDtypeStruct((), x.dtype), x)

    result = sampling.sample(KEY, loss, np.zeros(3))
    assert_allclose(result.log_evidence, 3 * np.log(2), atol=0.05)
    assert_allclose(result.samples.std(0), 2**0.5, rtol=0.08)


@pytest.mark.slow
def test_a_centred_numpyro_model_has_the_evidence_and_mean_of_quadrature():
    y = np.array([-1.0, 0.5, 2.0, 0.0, 1.0])

    def model(y):
        tau = numpyro.sample("tau", dist.HalfNormal(2))
        theta = numpyro.sample("theta", dist.Normal(0, tau).expand([5]))
        numpyro.deterministic("variance", tau**2)
        numpyro.sample("y", dist.Normal(theta, 1), obs=y)

    def joint(tau):
        return stats.halfnorm.pdf(tau, 0, 2) * stats.norm.pdf(y, 0, np.hypot(1, tau)).prod()

    evidence, moment = (integrate.quad(lambda t, p=p: joint(t) * t**p, 0, 20)[0] for p in (0, 1))
    result = sampling.sample(KEY, variational.from_numpyro(model, y))
    assert_allclose(result.log_evidence, np.log(evidence), atol=0.05)
    assert_allclose(result.samples["tau"].mean(), moment / evidence, atol=0.05)
    assert_allclose(result.samples["variance"], result.samples["tau"] ** 2, rtol=1e-5)


@pytest.mark.slow
def test_a_variational_fit_is_a_start():
    fit = variational.fit(KEY, *conjugate(), args=(Y,))
    result = run(start=fit)
    assert_allclose(result.log_evidence, -exact_free_energy(1.0), atol=0.02)
    assert result.is_reliable
    with pytest.warns(sampling.SamplingWarning, match="other modes"):
        run(start=fit.replace(missed_mass=jnp.nan))


@pytest.mark.slow
def test_a_sweep_has_the_derivatives_in_data_prior_and_temperature_and_none_that_is_silent():
    def fields(temperature, y, scale):
        result = run(KEY, y, temperature, scale)
        hotter = result.thermodynamics(4 * temperature).free_energy
        return jnp.stack([result.free_energy, hotter, result.samples["mean"].mean()])

    def exact(temperature, y, scale):
        return jnp.stack([exact_free_energy(k * temperature, y, scale) for k in (1, 4)])

    found, expected = (
        jax.jit(jax.vmap(jax.jacfwd(fn, (0, 1, 2)), (0, None, None)))(jnp.array([1.0, 2]), Y, 0.5)
        for fn in (fields, exact)
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours[:, :2], theirs, rtol=0.08)
        assert np.isnan(ours[:, 2]).all()


@pytest.mark.slow
def test_particles_are_divided_among_the_devices_of_a_mesh():
    with jax.set_mesh(jax.make_mesh((4,), ("particles",), (AxisType.Auto,))):
        target = variational.pose(*conjugate(), args=(Y,))
        state = sampling.init(KEY, target)
        while not state.converged:
            state = sampling.step(state, target)
        result = sampling.result(state, target)
    assert state.cloud.states.addressable_shards[0].data.shape == (2, 256)
    assert_allclose(result.log_evidence, -exact_free_energy(1.0), atol=0.02)
