"""The sampler beside BlackJAX's SMC, a nested sampler and NUTS, and MBAR beside pymbar.

BlackJAX takes its mass matrix from the particles at each stage, and has the cheapest settings on a
grid whose root-mean-square error in log Z over eight keys is at most 0.02, as fejax's is.
dynesty keeps 500 live points, at which its error is 0.2. NUTS has a dense mass matrix and 500
warm-up steps, and is given as many draws as it needs to match fejax's effective sample size.
Searches are not timed, and each JAX peer is inside one `jit`.
"""

import functools
import itertools
import logging

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from scipy import stats
from scipy.special import ndtri

import fejax
from benchmarks import targets
from benchmarks.harness import Case, Contender, close, installed
from benchmarks.suites.variational import breast_cancer, hierarchical, linear_regression
from fejax import sampling, variational

KEY = jax.random.key(0)
_rng = np.random.default_rng(0)
X = (_rng.normal(size=(100, 8)) + _rng.normal(size=(100, 1))).astype("f")
Y = (X @ _rng.normal(size=8) + _rng.normal(size=100)).astype("f")
LOG_Z = stats.multivariate_normal(cov=np.eye(100) + 9 * X.astype(float) @ X.T).logpdf(Y)


def regression(weights):
    return -norm.logpdf(Y, X @ weights).sum()


def our_evidence(key):
    prior = fejax.DiagonalGaussian(0.0, 3.0)
    return sampling.sample(key, regression, np.zeros(8), prior=prior).log_evidence


def blackjax_evidence(blackjax, count, num_moves, num_leaps, key):
    def stage(carry):
        key, state, log_z = carry
        key, other = jax.random.split(key)
        settings = {"step_size": 1.5 / num_leaps, "inverse_mass_matrix": jnp.cov(state.particles.T)}
        kernel = blackjax.adaptive_tempered_smc(
            lambda weights: norm.logpdf(weights, 0, 3).sum(),
            lambda weights: -regression(weights),
            functools.partial(blackjax.hmc.build_kernel(), num_integration_steps=num_leaps),
            blackjax.hmc.init,
            blackjax.smc.extend_params(settings),
            blackjax.smc.resampling.systematic,
            0.6,
            num_mcmc_steps=num_moves,
        )
        state, info = kernel.step(other, state)
        return key, state, log_z + info.log_likelihood_increment

    key, other = jax.random.split(key)
    first = blackjax.smc.tempered.init(3 * jax.random.normal(other, (count, 8)))
    return jax.lax.while_loop(lambda c: c[1].tempering_param < 1, stage, (key, first, 0.0))[2]


def tuned_blackjax(blackjax):
    grid = itertools.product((4096, 8192, 16384, 32768, 65536), (1, 2), (3,))
    for settings in sorted(grid, key=np.prod):
        run = jax.jit(functools.partial(blackjax_evidence, blackjax, *settings))
        if np.mean([(run(key) - LOG_Z) ** 2 for key in jax.random.split(KEY, 8)]) <= 0.02**2:
            break
    return Contender(f"BlackJAX, {settings[0]:,} particles", run, (KEY,))


def dynesty_evidence(dynesty):
    def log_likelihood(weights):
        return -np.sum((Y - X @ weights) ** 2) / 2 - 50 * np.log(2 * np.pi)

    options = {"nlive": 500, "rstate": np.random.default_rng(0)}
    sampler = dynesty.NestedSampler(log_likelihood, lambda u: 3 * ndtri(u), 8, **options)
    sampler.run_nested(print_progress=False)
    return sampler.results.logz[-1]


def evidence_cases():
    ours = Contender("fejax", our_evidence, (KEY,), jittable=False)
    options = {"check": close(0, 0.7), "describe": lambda log_z: f"off by {log_z - LOG_Z:.2f}"}
    if blackjax := installed("blackjax"):
        peers, jitted = (
            [tuned_blackjax(blackjax)],
            Contender("fejax", jax.jit(our_evidence), (KEY,)),
        )
        yield Case("log Z, 8 parameters", ours, peers, 3, **options)
        yield Case("log Z, inside jit", jitted, peers, 3, **options)
    if dynesty := installed("dynesty"):
        peer = Contender("dynesty", dynesty_evidence, (dynesty,), jittable=False)
        yield Case("log Z, nested", ours, [peer], 10, **options)


def nuts(loss, size, num_draws, key):
    from numpyro.infer.hmc import hmc

    init, step = hmc(loss, algo="NUTS")
    state = init(jnp.zeros(size), 500, dense_mass=True, rng_key=key)
    return jax.lax.scan(lambda s, _: (s := step(s), s.z), state, length=500 + num_draws)[1][500:]


def draws_case(name, loss, size, *, from_fit=False):
    from numpyro.diagnostics import effective_sample_size

    def effective(chains):
        """The least over the parameters, of their values and their squared deviations."""
        chains = np.asarray(chains, float)
        both = np.concatenate([chains, (chains - chains.mean((0, 1))) ** 2], -1)
        return min(effective_sample_size(both).min(), both[..., 0].size)

    def ours(key):
        start = variational.fit(key, loss, np.zeros(size)) if from_fit else None
        return sampling.sample(key, loss, np.zeros(size), start=start)

    pilot = jax.jit(functools.partial(nuts, loss, size, 4000))(KEY)
    num_draws = int(4000 * ours(KEY).effective_sample_size / effective(pilot[None]))
    peer = jax.jit(functools.partial(nuts, loss, size, num_draws))
    return Case(
        f"draws, {name}",
        Contender("fejax", ours, (KEY,), False, lambda result: result.samples),
        [Contender("NumPyro's NUTS", peer, (KEY,))],
        2,
        lambda a, b: close(0, 0.1)(a.mean(0) / b.std(0), b.mean(0) / b.std(0)),
    )


def mbar_case(pymbar):
    centres, widths = np.linspace(0, 20, 40), np.linspace(0.5, 1.5, 40)
    x = np.random.default_rng(0).normal(centres, widths, (5000, 40)).T.ravel()
    losses, counts = ((x[:, None] - centres) / widths) ** 2 / 2, np.full(40, 5000)

    def ours(losses):
        result = sampling.mbar(losses, counts)
        return result.free_energies, result.errors

    def theirs(losses):
        found = pymbar.MBAR(losses, counts).compute_free_energy_differences()
        jax.config.update("jax_enable_x64", False)  # pymbar turns it on for the whole process.
        return found["Delta_f"][0], found["dDelta_f"][0]

    peer = Contender("pymbar", theirs, (losses.T.copy(),), False)
    mine = Contender("fejax", ours, (losses,), False)
    return Case("mbar, 200,000 × 40", mine, [peer], 10, close(0, 1e-4))


def ising():
    model = variational.ising(np.zeros(1024), targets.torus(32))
    return sampling.sample_pairwise(KEY, model, 2.0).log_evidence - targets.ising_log_z(32, 2.0)


def cases():
    yield from evidence_cases()
    if installed("numpyro"):
        yield draws_case("hierarchical", *hierarchical())
        yield draws_case("diabetes", *linear_regression())
        yield draws_case("diabetes, start=fit", *linear_regression(), from_fit=True)
        yield draws_case("breast cancer", *breast_cancer())
    alone = Contender("fejax", ising, (), False)
    yield Case("Ising, 32 × 32", alone, describe="off by {:.2f}".format)
    logging.getLogger("pymbar").setLevel(logging.ERROR)
    if pymbar := installed("pymbar"):
        yield mbar_case(pymbar)
