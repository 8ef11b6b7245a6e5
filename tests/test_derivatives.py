"""Every public function's derivatives are right, or loud.

Each case moves all of a function's real inputs with one number ``s``. Every real field of the
result must then have the first two derivatives that float64 differences give.
"""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fejax
from fejax import information, latent, maxent, optim, pac_bayes, sampling, variational
from fejax.latent import em, hmm, mixture, vae

KEY = jax.random.key(0)
STEP = 2e-3
CLASSES = np.arange(40) // 5 % 2
LINEAR = (lambda w, x: x @ w), np.eye(2)


def real(s, *shape, seed=0):
    start, direction = np.random.default_rng(seed).normal(size=(2, *shape))
    return start + s * direction


def probs(s, *shape, seed=1):
    return jax.nn.softmax(real(s, *shape, seed=seed) / 2)


def points(s):
    return real(s, 40, 2) + 3 * CLASSES[:, None]


def problem(s):
    return real(s, 4), 1.5 + s, probs(s, 4)


def chain(s):
    return probs(s, 2), probs(s, 2, 2), real(s, 6, 2)


def parts(s):
    return 0.1 + s / 10, 3 + s, 1000, 0.05 + s / 100


def losses(s):
    return jax.nn.sigmoid(real(s, 200, 3) - 2)


def bowl(x, centre):
    return jnp.sum((x - centre) ** 2 * (1 + centre**2))


def log_joint(means, y):
    return -((y - means) ** 2) / 2


def m_step(means, y, q):
    return y @ q / q.sum(0)


def two_steps(optimiser, s):
    weights = probs(s, 4)
    state = optimiser.init(weights)
    for seed in (2, 3):
        updates, state = optimiser.update(real(s, 4, seed=seed), state, weights)
        weights += updates
    return weights


def spins(s):
    return variational.ising(real(s, 3), np.array([(0, 1), (1, 2)]), 0.3 + s)


def classifier(s):
    return pac_bayes.train(KEY, LINEAR, points(s), CLASSES, num_steps=2, prior_steps=2)


def fields(result, names):
    return [getattr(result, name) for name in names.split()]


def several_states(s):
    found = sampling.mbar(real(s, 40, 3), [10, 0, 30])
    return found.free_energies, found.errors, found.overlap, found.mean(real(s, 40, seed=1))


def of_em(fit):
    # The family holds only the unit in which the solver worked.
    params = fit.params if isinstance(fit.params, jax.Array) else fit.params.replace(family=None)
    bic = None if isinstance(params, jax.Array) else fit.bic
    return params, fit.log_likelihood, fit.free_energy, bic


CASES = {
    fejax.gibbs: lambda s: fejax.gibbs(*problem(s), penalty=fejax.Tsallis(1.3 + s)),
    fejax.log_gibbs: lambda s: fejax.log_gibbs(*problem(s)[:2], log_prior=40 * real(s, 4, seed=1)),
    fejax.min_free_energy: lambda s: fejax.min_free_energy(*problem(s), where=[1, 1, 0, 1]),
    fejax.free_energy: lambda s: fejax.free_energy(probs(s, 4, seed=2), *problem(s)),
    fejax.fenchel_young_gap: lambda s: fejax.fenchel_young_gap(probs(s, 4, seed=2), *problem(s)),
    fejax.fenchel_young_loss: lambda s: fejax.fenchel_young_loss(real(s, 4), 1, *problem(s)[1:]),
    fejax.thermodynamics: lambda s: fejax.thermodynamics(*problem(s)),
    fejax.solve_temperature: lambda s: fejax.solve_temperature(
        real(s, 4), probs(s, 4), energy=s / 10 - 0.05
    ),
    fejax.worst_case: lambda s: [
        fejax.worst_case(real(s, 4), 0.05 + s / 10, probs(s, 4), penalty=penalty)
        for penalty in (fejax.ChiSquare(), fejax.CVaR(0.6 + s))
    ],
    fejax.entropy: lambda s: fejax.entropy(probs(s, 4)),
    fejax.kl_divergence: lambda s: fejax.kl_divergence(probs(s, 4, seed=2), probs(s, 4)),
    fejax.renyi_divergence: lambda s: fejax.renyi_divergence(
        probs(s, 4, seed=2), probs(s, 4), 2 + s
    ),
    fejax.elbo: lambda s: fejax.elbo(
        fejax.LowRankGaussian(real(s, 2), 1 + s, real(s, 2, 1)), bowl, key=KEY, args=(real(s, 2),)
    ),
    fejax.dv_bound: lambda s: fejax.dv_bound(real(s, 4), real(s, 5), temperature=1 + s),
    fejax.exponentiated_gradient: lambda s: two_steps(fejax.exponentiated_gradient(), s),
    fejax.mirror_descent: lambda s: two_steps(fejax.mirror_descent(0.5 + s, temperature=1 + s), s),
    optim.centre_gradients: lambda s: two_steps(optim.centre_gradients(), s),
    optim.minimize: lambda s: optim.minimize(bowl, np.ones(4) / 4, args=(real(s, 4) / 3,)),
    maxent.fit: lambda s: fields(
        maxent.fit(points(s), 2 + real(s, 2), probs(s, 40), slack=0.5 + s),
        "probs multipliers log_partition divergence residual ess",
    ),
    maxent.Distribution.effect: lambda s: maxent.fit(
        points(s), 2 + real(s, 2), probs(s, 40), penalty=fejax.ChiSquare(), slack=0.5 + s
    ).effect(real(s, 40), real(s, 5, 2), real(s, 5), sample_weights=probs(s, 5)),
    maxent.rake: lambda s: maxent.rake(CLASSES, [probs(s, 2)], probs(s, 40)).weights,
    em.fit: lambda s: of_em(
        em.fit(log_joint, [0.0, 3.0], points(s)[:, 0], 1 + s, m_step=m_step, tol=1e-24)
    ),
    mixture.fit: lambda s: of_em(
        mixture.fit(
            KEY, points(s)[:, 0], 2, 1 + s, family=latent.Gaussian("fixed"), num_starts=1, tol=1e-24
        )
    ),
    mixture.anneal: lambda s: of_em(
        mixture.anneal(KEY, points(s)[:, 0], 2, [1 + s], family=latent.Gaussian("fixed"), tol=1e-24)
    ),
    hmm.fit: lambda s: of_em(
        hmm.fit(
            KEY, points(s)[:, 0], 2, 1 + s, family=latent.Gaussian("fixed"), num_starts=1, tol=1e-24
        )
    ),
    mixture.select: lambda s: (
        mixture.select(
            KEY, points(s)[:, 0], [1, 2], family=latent.Gaussian("fixed"), num_starts=1, tol=1e-24
        ).bic
    ),
    hmm.select: lambda s: (
        hmm.select(
            KEY, points(s)[:, 0], [2], family=latent.Gaussian("fixed"), num_starts=1, tol=1e-24
        ).bic
    ),
    hmm.filter: lambda s: hmm.filter(*chain(s), 1 + s),
    hmm.smooth: lambda s: hmm.smooth(*chain(s), 1 + s),
    hmm.viterbi: lambda s: hmm.viterbi(*chain(s)),
    variational.fit: lambda s: fields(
        variational.fit(KEY, bowl, np.zeros(2), 1 + s, args=(real(s, 2),)),
        "q free_energy log_evidence",
    ),
    variational.mean_field: lambda s: variational.mean_field(KEY, spins(s), 1 + s, tol=1e-14),
    sampling.mbar: several_states,
    variational.ising: spins,
    variational.potts: lambda s: variational.potts(real(s, 2, 3), np.array([(0, 1)]), 1 + s),
    variational.density_power_loss: lambda s: variational.density_power_loss(
        real(s, 3), s, 0.5 + s
    ),
    variational.gaussian_power_loss: lambda s: variational.gaussian_power_loss(
        real(s, 3), s, 1 + s, 0.5 + s
    ),
    pac_bayes.kl_inverse: lambda s: pac_bayes.kl_inverse(0.2 + s, 0.1 + s),
    pac_bayes.holdout_bound: lambda s: pac_bayes.holdout_bound(0.1 + s, 1000, 0.05 + s / 10),
    pac_bayes.kl_bound: lambda s: pac_bayes.kl_bound(*parts(s)),
    pac_bayes.mcallester_bound: lambda s: pac_bayes.mcallester_bound(*parts(s)),
    pac_bayes.quadratic_bound: lambda s: pac_bayes.quadratic_bound(*parts(s)),
    pac_bayes.lambda_bound: lambda s: pac_bayes.lambda_bound(*parts(s)),
    pac_bayes.tandem_bound: lambda s: pac_bayes.tandem_bound(*parts(s)),
    pac_bayes.catoni_bound: lambda s: pac_bayes.catoni_bound(*parts(s), 0.01 + s / 100),
    pac_bayes.hoeffding_bound: lambda s: pac_bayes.hoeffding_bound(*parts(s), 0.01 + s / 100),
    pac_bayes.gibbs_posterior: lambda s: pac_bayes.gibbs_posterior(
        losses(s), 0.1 + s / 10, probs(s, 3), delta=0.05 + s / 10
    ),
    pac_bayes.fit: lambda s: pac_bayes.fit(losses(s), probs(s, 3), delta=0.05 + s / 10),
    pac_bayes.fit_majority_vote: lambda s: pac_bayes.fit_majority_vote(
        real(0, 900, 3) > 1.3, probs(s, 3), delta=0.05 + s / 10
    ),
    information.mutual_information: lambda s: information.mutual_information(probs(s, 3, 3)),
    information.channel_capacity: lambda s: information.channel_capacity(probs(s, 2, 3), tol=1e-14),
    information.rate_distortion: lambda s: information.rate_distortion(
        probs(s, 2), 1 - np.eye(2) + real(s, 2, 2) / 10, 0.5 + s, tol=1e-14
    ),
    information.bottleneck: lambda s: information.bottleneck(
        KEY, np.eye(2) + probs(s, 2, 2) / 2, 0.2 + s / 10, num_starts=1, tol=1e-26
    ),
    information.infonce_bound: lambda s: information.infonce_bound(real(s, 3, 3)),
    information.nwj_bound: lambda s: information.nwj_bound(real(s, 3), real(s, 4)),
    information.split_pairs: lambda s: information.split_pairs(real(s, 3, 3)),
}

WITHOUT_DERIVATIVES = {
    variational.fit_particles: lambda s: variational.fit_particles(KEY, bowl, 0.0, args=(s,)),
    variational.fit_minibatch: lambda s: variational.fit_minibatch(
        KEY, lambda mean, rows: (rows - mean) ** 2, 0.0, real(s, 40)
    ),
    vae.fit: lambda s: vae.fit(KEY, points(0), 1, 1 + s),
    information.vib.fit: lambda s: information.vib.fit(KEY, points(s), CLASSES, 1),
    information.mine: lambda s: information.mine(KEY, points(s), points(0)),
    information.estimate_column_information: lambda s: information.estimate_column_information(
        KEY, points(s), CLASSES
    ),
    information.estimate_entropy: lambda s: information.estimate_entropy(KEY, points(s)),
    information.estimate_kl: lambda s: information.estimate_kl(KEY, points(s), points(0)),
    information.estimate_mutual_information: lambda s: information.estimate_mutual_information(
        KEY, points(0), points(s)
    ),
    pac_bayes.train: classifier,
}

# What the walk leaves out, and why.
LEFT_OUT = {
    "init": "a state of its solver's `fit`",
    "step": "likewise",
    "pose": "likewise",
    "result": "likewise",
    "from_numpyro": "it only holds its arguments; derivatives through it have their own test",
    "sample": "its derivatives are Monte Carlo estimates, and have their own tests",
    "sample_pairwise": "likewise",
    "sample_with": "likewise",
    "compare": "it reads its values on the host, which raises under any transformation",
    "mine_bound": "its gradient is by design not its value's; it has its own test",
    "smile_bound": "likewise",
}
CASES[pac_bayes.certify] = lambda s: pac_bayes.certify(KEY, classifier(0.0), delta=0.05 + s / 10)


def name_of(fn):
    return f"{fn.__module__.removeprefix('fejax.')}.{fn.__name__}"


def test_the_walk_reaches_every_public_function():
    modules = fejax, optim, maxent, variational, hmm, mixture, pac_bayes, information, sampling
    public = {getattr(module, name) for module in modules for name in module.__all__}
    missed = {fn for fn in public if inspect.isfunction(fn)} - {*CASES, *WITHOUT_DERIVATIVES}
    assert {fn.__name__ for fn in missed} <= set(LEFT_OUT)


@pytest.mark.slow
@pytest.mark.parametrize("fn", CASES, ids=name_of)
def test_first_and_second_derivatives_match_differences(fn, float64):
    def values(s):
        leaves = map(jnp.asarray, jax.tree.leaves(CASES[fn](s)))
        return jnp.concatenate([leaf.ravel() for leaf in leaves if leaf.dtype.kind == "f"])

    def with_slope(fn):
        return lambda s: jax.jvp(fn, (s,), (1.0,))

    expansion = jax.jit(with_slope(with_slope(values)))
    (value, slope), (_, curvature) = expansion(0.0)
    behind, ahead = (expansion(s)[0][0] for s in (-STEP, STEP))
    # NaN is loud enough for a diagnostic, but not for all that a function returns.
    is_known = np.isfinite(slope)
    assert np.any(slope[is_known] != 0)
    assert_allclose(slope[is_known], ((ahead - behind) / 2 / STEP)[is_known], 1e-3, 1e-5)
    is_known = np.isfinite(curvature)
    assert_allclose(
        curvature[is_known], ((ahead - 2 * value + behind) / STEP**2)[is_known], 3e-3, 1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("fn", WITHOUT_DERIVATIVES, ids=name_of)
def test_a_function_with_no_derivative_raises(fn):
    with pytest.raises(TypeError, match="no derivative"):
        jax.eval_shape(jax.jacfwd(WITHOUT_DERIVATIVES[fn]), 0.0)
