import pickle
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import deterministic, factor, handlers, param, plate, sample
from numpyro.contrib.control_flow import scan
from scipy import special, stats

from fejax import variational
from fejax.variational import fit, from_numpyro, pose

KEY = jax.random.key(0)
Y = np.random.default_rng(0).normal(0, 0.5, 60)


def spread(y):
    precision = sample("precision", dist.Gamma(2, 1))
    sd = deterministic("sd", precision**-0.5)
    with plate("rows", len(y)):
        sample("y", dist.Normal(0, sd), obs=y)


def exact(y=Y, temperature=1.0):
    """The posterior of the precision, and the log evidence."""
    half = len(y) / 2 / temperature
    shape, rate = 2 + half, 1 + y @ y / 2 / temperature
    log_z = special.gammaln(shape) - shape * np.log(rate) - half * np.log(2 * np.pi)
    return stats.gamma(shape, scale=1 / rate), log_z


@pytest.fixture(scope="module")
def fitted():
    return fit(KEY, from_numpyro(spread, Y))


@pytest.mark.slow
def test_a_result_is_constrained_has_deterministic_sites_and_pickles(fitted):
    result, (posterior, log_z) = pickle.loads(pickle.dumps(fitted)), exact()
    assert result.is_reliable
    assert result.log_evidence == pytest.approx(log_z, abs=0.01)
    assert result.q.mean["precision"] == pytest.approx(posterior.mean(), rel=0.01)
    assert result.q.stddev["precision"] == pytest.approx(posterior.std(), rel=0.03)
    assert result.q.mean["sd"] == pytest.approx(posterior.expect(lambda x: x**-0.5), rel=0.01)
    draws = result.draws(KEY)
    assert_allclose(draws["sd"], draws["precision"] ** -0.5, rtol=1e-5)
    points = np.array([posterior.mean(), -1])
    assert_allclose(result.q.log_prob({"precision": points}), posterior.logpdf(points), atol=0.03)


def test_new_data_another_function_and_a_temperature_share_the_solver(fitted, compilations):
    before = compilations()
    result = fit(KEY, from_numpyro(lambda y: spread(y), y=2 * Y), temperature=2.0)
    assert compilations() == before
    assert result.log_evidence == pytest.approx(exact(2 * Y, 2)[1], abs=0.01)


@pytest.mark.slow
def test_a_sweep_of_temperatures_has_draws_and_derivatives_in_the_data():
    def log_evidence(y, temperature):
        result = fit(KEY, from_numpyro(spread, y), temperature=temperature, num_starts=1)
        return result.log_evidence, result

    temperatures = np.array([0.5, 2.0])
    slopes, sweep = jax.jit(jax.vmap(jax.grad(log_evidence, has_aux=True), (None, 0)))(
        Y, temperatures
    )
    means = np.array([exact(Y, t)[0].mean() for t in temperatures])
    assert_allclose(slopes, -np.outer(means / temperatures, Y), rtol=0.02)
    assert_allclose(sweep.draws(KEY)["precision"].mean((1, 2)), means, rtol=0.03)


@pytest.mark.slow
def test_particles_are_constrained_and_have_deterministic_sites():
    draws = variational.fit_particles(KEY, from_numpyro(spread, Y)).draws()
    assert stats.kstest(draws["precision"][0], exact()[0].cdf).statistic < 0.05
    assert_allclose(draws["sd"], draws["precision"] ** -0.5, rtol=1e-5)


def nested(groups):
    top = sample("top", dist.Exponential(1.0))
    # NumPy can read the data, as it can under NumPyro's own samplers.
    with plate("groups", len(np.unique(groups))), handlers.scale(scale=3.0):
        below = sample("below", dist.Uniform(0, top))
    with handlers.scale(scale=2.0), handlers.mask(mask=np.array([True, True, False])):
        sample("y", dist.Normal(below[groups]), obs=np.array([1.0, 2.0, np.nan]))
    factor("pull", -top)


def test_the_terms_follow_dependent_supports_plates_masks_scales_and_factors():
    top, below = 4.0, np.array([1.0, 3.0])
    target = pose(from_numpyro(nested, np.array([0, 1, 1])), {"top": top, "below": below})
    shown, terms = jax.jit(lambda x: (target.shown(x), target.terms(x)))(target.space.flat_start())
    chex.assert_trees_all_close(shown, {"top": top, "below": below}, rtol=1e-5)
    log_det = np.log(top) + np.log(below * (1 - below / top)).sum()
    expected = top - 2 * stats.norm.logpdf([1, 2], below).sum(), -top - 6 * np.log(top) + log_det
    assert_allclose(terms, expected, rtol=1e-5)


def test_draws_of_the_prior_are_ancestral_and_nan_where_there_is_no_sampler():
    def model():
        sample("below", dist.Uniform(0, sample("top", dist.Exponential(1.0))))
        sample("flat", dist.ImproperUniform(dist.constraints.positive, (), (2,)))
        sample("masked", dist.Normal().mask(False))

    target = pose(from_numpyro(model))
    seeds = np.random.default_rng(0).integers(2**32, size=(2000, 2), dtype=np.uint32)
    draws = jax.jit(jax.vmap(lambda seed: target.shown(target.draw(seed))))(seeds)
    assert stats.kstest(draws["top"], stats.expon.cdf).statistic < 0.04
    assert stats.kstest(draws["below"] / draws["top"], stats.uniform.cdf).statistic < 0.04
    assert np.isnan(draws["flat"]).all()
    assert np.isnan(draws["masked"]).all()


@pytest.mark.filterwarnings("ignore:scan.reverse=True. stacks")
@pytest.mark.parametrize("reverse", [False, True])
def test_sites_in_a_scan_have_their_own_supports(reverse):
    def step(last, y):
        level = sample("level", dist.Uniform(0, last))
        sample("y", dist.Normal(level), obs=y)
        return level, None

    order = slice(None, None, -1 if reverse else 1)
    levels, y = np.array([4.0, 3.0, 1.0]), np.array([3.0, 2.0, 2.5])
    model = from_numpyro(lambda y: scan(step, jnp.float32(5), y, reverse=reverse), y[order])
    # NumPyro's versions stack a reversed scan's sites in different orders.
    stacked = handlers.trace(handlers.seed(model.fn, KEY)).get_trace(y[order])["y"]["value"]
    given = {"level": levels if stacked[0] == y[0] else levels[::-1]}
    target = pose(model, given)
    shown, terms = jax.jit(lambda x: (target.shown(x), target.terms(x)))(target.space.flat_start())
    assert_allclose(shown["level"], given["level"], rtol=1e-5)
    shares = levels / [5, 4, 3]
    expected = -stats.norm.logpdf(y, levels).sum(), np.log(shares * (1 - shares)).sum()
    assert_allclose(terms, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (lambda: sample("z", dist.Bernoulli(0.5)), {}, "'z' is discrete"),
        (lambda: plate("rows", 9, subsample_size=3), {}, "'rows' subsamples"),
        (lambda: param("w", 1.0), {}, "'w' is a `numpyro.param`"),
        (lambda: None, {}, "no latent site"),
        (lambda: spread(Y), {"init": {"tau": 1.0}}, "no site called 'tau'"),
        (lambda: spread(Y), {"init": 2.0}, "temperature by keyword"),
        (lambda: spread(Y), {"prior": dist.Normal()}, "its own prior"),
    ],
)
def test_what_a_model_cannot_have_is_named(fn, options, message):
    with pytest.raises(ValueError, match=message):
        fit(KEY, from_numpyro(fn), **options)


@pytest.fixture(scope="module")
def arviz():
    # Some versions announce their successor on import.
    with warnings.catch_warnings(action="ignore"):
        return pytest.importorskip("arviz")


def test_draws_go_into_arviz(fitted, arviz):
    summary = arviz.summary(arviz.convert_to_dataset(fitted.draws(KEY)), kind="stats")
    assert list(summary.index) == ["precision", "sd"]
    np.testing.assert_allclose(float(summary["mean"]["precision"]), exact()[0].mean(), rtol=0.05)


def test_models_are_ranked_by_evidence(fitted):
    worse = fitted.replace(log_evidence=fitted.log_evidence - np.log(3))
    ranking = variational.compare({"worse": worse, "better": fitted})
    assert ranking.names == ("better", "worse")
    np.testing.assert_allclose(ranking.probability, [0.75, 0.25], atol=1e-5)
    assert repr(ranking).splitlines()[1].split()[-2:] == ["0.750", "yes"]
    weighted = variational.compare({"a": fitted, "b": worse}, {"b": 9, "a": 1})
    assert weighted.names == ("b", "a")
    with pytest.raises(ValueError, match="map names"):
        variational.compare([worse])
