import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy.stats import norm
from scipy import optimize, special, stats

import fejax
from fejax import Status, variational
from fejax.variational import ApproximationWarning, fit, natural

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(20, 3)) + 1
Y = X @ [1.0, -2.0, 0.5] + RNG.normal(size=20)
PRIOR = fejax.DiagonalGaussian(0.0, 2.0)


def regression(w, x=X, y=Y):
    return -norm.logpdf(y, jnp.sum(x * w, 1)).sum()


def conjugate(temperature, x=X, y=Y):
    """The mean, the covariance and the log normaliser of the Gibbs posterior."""
    precision = x.T @ x / temperature + np.eye(3) / 4
    mean = np.linalg.solve(precision, x.T @ y / temperature)
    energy = -stats.norm.logpdf(y, x @ mean).sum() / temperature + mean @ mean / 8
    return mean, np.linalg.inv(precision), -energy - np.linalg.slogdet(4 * precision)[1] / 2


@pytest.mark.slow
def test_a_sweep_of_a_conjugate_model_matches_its_closed_form_in_one_compilation(compilations):
    sweep = jax.jit(jax.vmap(lambda t: fit(KEY, regression, np.zeros(3), t, PRIOR)))
    temperatures = np.array([0.01, 1, 100, np.inf, -1], np.float32)
    result = sweep(temperatures)
    before = compilations()
    sweep(2 * temperatures)
    assert compilations() == before
    result = jax.device_get(result)
    for i, temperature in enumerate(temperatures[:3]):
        mean, covariance, log_z = conjugate(temperature)
        tril = result.q.scale_tril[i]
        np.testing.assert_allclose(result.q.mean[i], mean, atol=1e-4)
        np.testing.assert_allclose(
            tril @ tril.T, covariance, rtol=2e-3, atol=1e-3 * covariance.max()
        )
        assert result.log_evidence[i] == pytest.approx(log_z, abs=2e-3)
        assert result.free_energy[i] / temperature == pytest.approx(-log_z, abs=2e-3)
    assert result.is_reliable.tolist() == [True] * 4 + [False]
    np.testing.assert_allclose(result.q.scale_tril[3], 2 * np.eye(3), atol=2e-3)
    expected_loss = -stats.norm.logpdf(Y).sum() + 2 * np.sum(X**2)
    assert result.free_energy[3] == pytest.approx(expected_loss, rel=0.05)
    assert result.status[4] == Status.INVALID
    assert np.isnan(result.q.mean[4]).all()


def gaussian_or_funnel(u, gaussian, is_funnel, offset=0.0):
    """Two targets behind one compiled solver."""

    def funnel():
        return u[0] ** 2 / 18 + jnp.sum(u[1:] ** 2 * jnp.exp(-u[0]) + u[0]) / 2

    return offset + jax.lax.cond(is_funnel, funnel, lambda: -gaussian.log_prob(u))


@pytest.mark.slow
@given(seed=st.integers(0, 10**6), log_units=st.lists(st.floats(-4, 4), min_size=5, max_size=5))
def test_a_gaussian_is_recovered_in_any_units(seed, log_units):
    rng, units = np.random.default_rng(seed), 10 ** np.array(log_units)
    mean, root = 10 * units * rng.normal(size=5), np.tril(rng.normal(size=(5, 5)), -1) + np.eye(5)
    exact = fejax.FullGaussian(mean, units[:, None] * root)
    result = fit(
        jax.random.key(seed), gaussian_or_funnel, np.zeros(5), args=(exact, np.False_, 0.0)
    )
    assert result.q.kl_divergence(exact) < 1e-3
    assert result.log_evidence == pytest.approx(0, abs=1e-3)


@pytest.mark.slow
def test_derivatives_are_those_of_the_closed_form():
    def summary(y, temperature):
        result = fit(KEY, regression, np.zeros(3), temperature, PRIOR, args=(X, y), num_starts=1)
        return jnp.stack([result.q.mean[0], result.q.covariance[1, 1], result.free_energy])

    def exact(y, temperature):
        mean, covariance, log_z = conjugate(temperature, y=y)
        return np.array([mean[0], covariance[1, 1], -temperature * log_z])

    in_y, in_temperature = jax.jit(jax.jacrev(summary, (0, 1)))(Y, 2.0)
    shift = np.eye(20)[0] * 1e-6
    expected = (exact(Y + shift, 2) - exact(Y, 2)) / 1e-6, (exact(Y, 2 + 1e-6) - exact(Y, 2)) / 1e-6
    for found, wanted in zip((in_y[:, 0], in_temperature), expected, strict=True):
        np.testing.assert_allclose(found[:2], wanted[:2], atol=2e-4)
        np.testing.assert_allclose(found[2], wanted[2], atol=0.1)


@pytest.mark.slow
def test_second_derivatives_are_those_of_the_closed_form_and_diagnostics_have_none():
    def summary(log_precision, kink):
        def loss(x):
            return jnp.exp(log_precision) * (x - 1) ** 2 / 2 + x**2 / 2 + kink * jnp.abs(x)

        result = fit(KEY, loss, 0.0)
        checks = "free_energy_error", "log_evidence_error", "pareto_k", "missed_mass", "outside"
        fields = [getattr(result, name) for name in ("free_energy", "log_evidence", *checks)]
        return jnp.stack([result.q.mean, result.q.stddev, *fields])

    def exact(log_precision):
        share = special.expit(log_precision)
        log_z = (np.log(1 - share) - share) / 2
        return np.array([share, np.sqrt(1 - share), -log_z, log_z])

    expected = (exact(1.001) - 2 * exact(1.0) + exact(0.999)) / 1e-6
    curvature = jax.jit(jax.jacfwd(jax.jacrev(summary)))
    found = curvature(1.0, 0.0)
    np.testing.assert_allclose(found[:2], expected[:2], atol=1e-4)
    np.testing.assert_allclose(found[2:4], expected[2:], atol=0.015)
    assert np.isnan(found[4:]).all()
    assert np.isnan(curvature(1.0, 10.0)).all()


@pytest.mark.slow
def test_the_diagonal_family_matches_the_precision_and_says_that_it_is_far():
    with pytest.warns(ApproximationWarning, match="richer family"):
        result = fit(KEY, regression, np.zeros(3), 1.0, PRIOR, args=(X + 3, Y), family="diagonal")
    mean, covariance, _ = conjugate(1, X + 3)
    np.testing.assert_allclose(result.q.mean, mean, atol=1e-3)
    np.testing.assert_allclose(result.q.scale**-2, np.diag(np.linalg.inv(covariance)), rtol=1e-2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::fejax.variational.ApproximationWarning")
def test_one_stiff_direction_does_not_hide_the_scales_of_300_parameters():
    result = fit(KEY, lambda x: (0.1 * jnp.sum(x**2) + 0.9 * x.sum() ** 2) / 2, np.ones(300))
    assert result.q.kl_divergence(fejax.DiagonalGaussian(np.zeros(300))) < 0.15


@pytest.mark.slow
def test_the_low_rank_family_recovers_a_low_rank_target_in_300_dimensions():
    rng = np.random.default_rng(1)
    exact = fejax.LowRankGaussian(
        rng.normal(size=300), rng.uniform(1, 3, 300), rng.normal(size=(300, 2))
    )
    result = fit(KEY, lambda x: -exact.log_prob(x), np.zeros(300), rank=2)
    assert result.q.kl_divergence(exact) < 0.05


@pytest.mark.slow
def test_renyi_reaches_the_minimum_of_its_own_objective():
    def objective(theta):
        mean, variance = theta[0], np.exp(2 * theta[1])
        blend = (4 + variance) / 2
        renyi = mean**2 / (4 * blend) + np.log(blend / np.sqrt(4 * variance))
        return 2 * ((mean - 3) ** 2 + variance) + 5 * renyi

    best = optimize.minimize(objective, [0, 0])
    penalty = variational.Renyi(0.5)
    result = fit(KEY, lambda x: 2 * (x - 3) ** 2, 0.0, 5.0, dist.Normal(0, 2), penalty=penalty)
    assert objective([float(result.q.mean), np.log(result.q.stddev)]) - best.fun < 2e-3
    assert abs(result.free_energy - best.fun) < 3 * result.free_energy_error


@pytest.mark.slow
def test_ten_times_kl_as_the_users_own_penalty_is_a_temperature_of_ten():
    def penalty(q, prior):
        return 10 * q.kl_divergence(prior)

    prior = fejax.DiagonalGaussian(np.zeros(3), 2.0)
    result = fit(KEY, regression, np.zeros(3), 1.0, prior, penalty=penalty, num_starts=1)
    mean, covariance, _ = conjugate(10)
    assert result.q.kl_divergence(fejax.FullGaussian(mean, np.linalg.cholesky(covariance))) < 2e-3
    # One start looks for no other mode.
    assert np.isnan(result.missed_mass)
    assert not result.is_reliable


@pytest.mark.slow
def test_constrained_parameters_under_numpyro_priors_match_conjugate_forms():
    counts = np.array([30.0, 50.0, 20.0])

    def loss(p):
        coin = 12 * jnp.log(p["coin"] / 4) + 28 * jnp.log1p(-p["coin"] / 4)
        return 10 * p["rate"] - 40 * jnp.log(p["rate"]) - coin - jnp.sum(counts * jnp.log(p["die"]))

    init = {"rate": 1.0, "coin": 1.0, "die": np.ones(3) / 3}
    prior = {
        "rate": dist.Gamma(2, 1),
        "coin": dist.Uniform(0, 4),
        "die": dist.Dirichlet(np.ones(3)),
    }
    # The rate takes its transform from its prior.
    transform = {"coin": variational.Interval(0, 4), "die": variational.Simplex()}
    result = fit(KEY, loss, init, 1.0, prior, transform=transform)
    log_z = special.gammaln(42) - 42 * np.log(11) + special.betaln(13, 29)
    log_z += np.log(2) + special.gammaln(counts + 1).sum() - special.gammaln(103)
    assert result.log_evidence == pytest.approx(log_z, abs=0.01)
    assert result.q.mean["rate"] == pytest.approx(42 / 11, rel=3e-3)
    assert result.q.stddev["rate"] == pytest.approx(42**0.5 / 11, rel=0.03)
    assert result.q.mean["coin"] == pytest.approx(4 * 13 / 42, rel=5e-3)
    np.testing.assert_allclose(result.q.mean["die"], (counts + 1) / 103, atol=2e-3)
    exact = stats.gamma.logpdf(3.8, 42, scale=1 / 11) + stats.beta.logpdf(0.3, 13, 29) - np.log(4)
    exact += stats.dirichlet.logpdf(counts / 100, counts + 1)
    points = {
        "rate": np.array([3.8, -1]),
        "coin": np.full(2, 1.2),
        "die": np.tile(counts / 100, (2, 1)),
    }
    np.testing.assert_allclose(result.q.log_prob(points), [exact, -np.inf], atol=0.06)
    with pytest.raises(ValueError, match="init lies outside"):
        fit(KEY, loss, init | {"coin": 5.0}, 1.0, prior, transform=transform)


def one_dimensional(x, case, observations):
    """Several targets behind one compiled solver."""
    cases = [
        lambda: x - 2 * jnp.log(x),
        lambda: jnp.exp(x) - 3 * x,
        lambda: x**2 / 2 + 0 * jnp.where(x > -1.5, jnp.sqrt(x + 1.5), 0),
        lambda: -jnp.logaddexp(-((x - 5) ** 2) / 2, -((x + 5) ** 2) / 2),
        lambda: -jnp.logaddexp(-((x - 5) ** 2) / 2 - 10, -((x + 5) ** 2) / 2),
        lambda: 0 * x,
        lambda: variational.gaussian_power_loss(observations, x, 1.0, 0.0).sum(),
        lambda: variational.gaussian_power_loss(observations, x, 1.0, 0.5).sum(),
        lambda: -dist.Binomial(4_000_000, logits=x).log_prob(3) - dist.Logistic().log_prob(x),
        lambda: -jnp.logaddexp(norm.logpdf(x), np.log(0.1) + norm.logpdf(x, 4, 2.5)),
        lambda: -jnp.logaddexp(norm.logpdf(x, 0, 0.01), norm.logpdf(x)),
        # Beyond 12 this is chaotic, as a solver of differential equations can be.
        lambda: x**2 / 2 + jnp.where(x > 12, 1e6 * (1.1 + jnp.sin(1e3 * x)), 0),
    ]
    return jax.lax.switch(case, cases)


CONTAMINATED = np.concatenate([RNG.normal(1, 1, 180), RNG.normal(20, 1, 20)])


def fit_case(case, init=1.0, key=KEY, **options):
    return fit(key, one_dimensional, init, args=(np.int32(case), CONTAMINATED), **options)


@pytest.mark.slow
def test_a_positive_parameter_without_its_transform_is_reported():
    for key in jax.random.split(KEY, 5):
        with pytest.raises(ValueError, match="Pass a transform"):
            fit_case(0, key=key)


@pytest.mark.slow
def test_a_gamma_in_log_space_has_the_best_gaussian_and_its_evidence():
    result = fit_case(1)
    assert result.q.mean == pytest.approx(0.931946, abs=0.015)
    assert result.q.stddev == pytest.approx(0.577350, abs=0.015)
    assert result.log_evidence == pytest.approx(np.log(2), abs=0.01)


@pytest.mark.slow
def test_the_standard_errors_are_the_spread_over_keys():
    def free_energy(q):
        mean, scale = float(q.mean), float(q.scale_tril[0, 0])
        return np.exp(mean + scale**2 / 2) - 3 * mean - stats.norm.entropy(mean, scale)

    results = jax.device_get([fit_case(1, key=key) for key in jax.random.split(KEY, 50)])
    scores = [(r.log_evidence - np.log(2)) / r.log_evidence_error for r in results]
    assert 0.7 < np.sqrt(np.mean(np.square(scores))) < 1.5
    scores = [(r.free_energy - free_energy(r.q)) / r.free_energy_error for r in results]
    assert 0.7 < np.sqrt(np.mean(np.square(scores))) < 1.5


def test_a_gradient_that_is_nan_at_some_draws_gives_the_right_fit():
    result = fit_case(2)
    np.testing.assert_allclose([result.q.mean, result.q.stddev], [0, 1], atol=1e-3)


def test_a_second_mode_is_flagged():
    with pytest.warns(ApproximationWarning, match="one mode"):
        assert fit_case(3, 4.0).missed_mass == pytest.approx(0.5, abs=0.01)


def test_a_start_on_a_minor_mode_ends_on_the_major_one():
    assert fit_case(4, 5.0).q.mean == pytest.approx(-5, abs=1e-3)


def test_a_start_that_gets_nowhere_is_dropped():
    for key in jax.random.split(KEY, 5):
        result = fit_case(11, 20.0, key)
        assert result.is_reliable
        assert result.log_evidence == pytest.approx(np.log(2 * np.pi) / 2, abs=0.01)


def test_a_log_density_that_cancels_to_noise_has_an_error_bar_that_admits_it():
    with pytest.warns(ApproximationWarning, match="Rounding"):
        result = fit_case(8, -10.0)
    assert abs(result.log_evidence + np.log(4_000_001)) < 2 * result.log_evidence_error < 20


@pytest.mark.slow
@pytest.mark.parametrize("case", [9, 10], ids=["a shoulder", "a spike in a slab"])
def test_mass_that_q_leaves_out_is_flagged_for_every_key(case):
    for key in jax.random.split(KEY, 10):
        with pytest.warns((ApproximationWarning, fejax.ConvergenceWarning)):
            assert not fit_case(case, key=key).is_reliable


@pytest.mark.slow
def test_two_modes_in_40_dimensions_are_found_wherever_they_lie():
    def loss(x, modes, scale):
        return -jax.nn.logsumexp(norm.logpdf(x, modes, scale).sum(1))

    rng, signs = np.random.default_rng(0), np.outer([1.0, -1.0], np.ones(40))
    for modes, scale in ((signs, 1.0), (signs, 0.1), (5 + rng.normal(size=(2, 40)), 0.3)):
        for key, init in zip(jax.random.split(KEY, 3), (*modes, np.zeros(40)), strict=True):
            with pytest.warns(ApproximationWarning, match="one mode"):
                result = fit(key, loss, init, args=(modes, scale))
            assert result.missed_mass == pytest.approx(0.5, abs=0.02)


def test_an_improper_posterior_is_reported():
    with pytest.raises(ValueError, match="improper"):
        fit_case(5)


def test_the_robust_loss_recovers_a_mean_where_bayes_does_not():
    assert fit_case(6).q.mean == pytest.approx(CONTAMINATED.mean(), abs=1e-3)
    assert fit_case(7).q.mean == pytest.approx(CONTAMINATED[:180].mean(), abs=0.05)


def test_the_step_limit_is_not_convergence():
    with pytest.warns(fejax.ConvergenceWarning, match="max_steps"):
        result = fit_case(1, max_steps=3)
    assert result.status == Status.MAX_STEPS
    assert not result.is_reliable


def test_a_loss_that_is_not_finite_at_init_is_named():
    with pytest.raises(ValueError, match="loss is nan at init"):
        fit_case(0, -1.0)


@pytest.mark.parametrize("offset", [0.0, 1e6])
def test_a_funnel_is_flagged(offset):
    unused = fejax.FullGaussian(np.zeros(5), np.eye(5))
    for key in jax.random.split(KEY, 10):
        with pytest.warns(ApproximationWarning, match="not close"):
            fit(key, gaussian_or_funnel, np.ones(5), args=(unused, np.True_, offset))


def test_a_large_constant_is_harmless_until_it_blinds_the_checks():
    exact = fejax.FullGaussian(np.zeros(5), np.eye(5))
    result = fit(KEY, gaussian_or_funnel, np.ones(5), args=(exact, np.False_, 1e6))
    assert result.is_reliable
    assert abs(float(result.log_evidence) + 1e6) < 3 * result.log_evidence_error < 0.5
    with pytest.warns(ApproximationWarning, match="Rounding"):
        assert not fit(
            KEY, gaussian_or_funnel, np.ones(5), args=(exact, np.False_, 1e8)
        ).is_reliable


@pytest.mark.usefixtures("float64")
def test_the_public_steps_reach_the_posterior_in_float64():
    # Copies: JAX remembers an array that a trace has cut to float32, even once float64 is on.
    target = variational.pose(regression, np.zeros(3), 1.0, PRIOR, args=(X.copy(), Y.copy()))
    state, step = natural.init(KEY, target), jax.jit(natural.step)
    while state.status == Status.RUNNING:
        state = step(state, target)
    np.testing.assert_allclose(state.q.mean, conjugate(1)[0], atol=1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": lambda w: w**2}, r"scalar, but returns shape \(3,\)"),
        ({"loss": 3.0}, "loss must be a function"),
        ({"init": [0.0, np.nan, 0.0]}, r"init\[1\] = nan"),
        ({"init": {}}, "no parameters"),
        ({"temperature": 0}, "temperature = 0"),
        ({"temperature": [1, 2]}, "vmap"),
        ({"family": "meanfield"}, "not known"),
        ({"family": "full", "init": np.zeros(5000)}, "at most 4096"),
        ({"rank": 4}, "rank = 4"),
        ({"prior": np.ones(3)}, "prior has"),
        ({"prior": dist.Normal(np.zeros((2, 3)))}, "prior has shape"),
        ({"prior": fejax.DiagonalGaussian(np.zeros(2))}, r"prior has shape \(2,\)"),
        ({"temperature": PRIOR}, "temperature .* is a DiagonalGaussian"),
        ({"transform": variational.Positive}, "class Positive"),
        ({"transform": {"scale": variational.Positive()}}, "transform has"),
        ({"penalty": fejax.Tsallis(1.5)}, "does not apply"),
        ({"penalty": variational.Renyi(0.5), "prior": dist.Laplace()}, "Gaussian prior"),
        ({"penalty": variational.Renyi(-1), "prior": PRIOR}, "alpha = -1"),
        ({"num_starts": 0}, "num_starts = 0"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        fit(KEY, **{"loss": regression, "init": np.zeros(3)} | options)
