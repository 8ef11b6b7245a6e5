"""One call of every public kernel, at any size, beside the plain JAX expression if there is one.

The survey times them, and a test lowers them for accelerators.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_softmax, logsumexp, softmax
from jax.scipy.special import entr, rel_entr

import fejax
from fejax import information, latent, maxent, optim, pac_bayes, sampling, variational
from fejax.latent import em, hmm, mixture, vae

KEY = jax.random.key(0)
STICKY = (0.7 * np.eye(3) + 0.1).astype("f")
START = STICKY[0]


@dataclass(frozen=True)
class Call:
    """`fn(t, *arrays)`, where `t` is a temperature, or else some number near 1 to sweep.

    `kinds` names each array's maker in `ARRAYS`. `rows` is a usual size. Derivatives are taken in
    the first array.
    """

    fn: Callable
    kinds: str
    plain: Callable | None = None
    rows: int = 100_003
    has_derivative: bool = True
    trains: bool = False

    def arrays(self, rows, seed=0, dtype=np.float32):
        rng = np.random.default_rng(seed)
        made = (ARRAYS[kind](rng, rows) for kind in self.kinds.split())
        return [a.astype(dtype) if a.dtype.kind == "f" else a for a in made]


def _points(rng, n):
    return rng.normal(size=(n, 3)) + 4 * np.eye(3)[np.cumsum(rng.random(n) < 0.2) % 3]


ARRAYS = {
    "normal": lambda rng, n: rng.normal(size=n),
    "probs": lambda rng, n: rng.dirichlet(np.full(n, 3.0)),
    "unit": lambda rng, n: rng.uniform(0.01, 0.5, n),
    "points": _points,
    "matrix": lambda rng, n: rng.normal(size=(n, 37)),
    "square": lambda rng, n: rng.normal(size=(int(n**0.5),) * 2),
    "errors": lambda rng, n: 1.0 * (rng.random((n, 13)) < np.linspace(0.1, 0.3, 13)),
    "channel": lambda rng, n: rng.dirichlet(np.ones(7), n),
    "codes": lambda rng, n: rng.permutation(n) % 2,
}


def _minimum(t, loss):
    return -t * logsumexp(-loss / t)


def _free_energy(t, loss, q):
    return jnp.sum(q * loss) - t * jnp.sum(entr(q))


def _variance(t, loss):
    q = softmax(-loss / t)
    return jnp.sum(q * (loss - jnp.sum(q * loss)) ** 2) / t**2


def _mirror_step(optimizer, gradient, params):
    return optimizer.update(gradient, optimizer.init(params), params)[0]


CORE = {
    "gibbs": Call(lambda t, x: fejax.gibbs(x, t), "normal", lambda t, x: softmax(-x / t)),
    "log_gibbs": Call(
        lambda t, x: fejax.log_gibbs(x, t), "normal", lambda t, x: log_softmax(-x / t)
    ),
    "gibbs, Tsallis": Call(lambda t, x: fejax.gibbs(x, t, penalty=fejax.Tsallis(1.5)), "normal"),
    "gibbs, ChiSquare": Call(lambda t, x: fejax.gibbs(x, t, penalty=fejax.ChiSquare()), "normal"),
    "min_free_energy": Call(lambda t, x: fejax.min_free_energy(x, t), "normal", _minimum),
    "free_energy": Call(lambda t, x, q: fejax.free_energy(q, x, t), "normal probs", _free_energy),
    "fenchel_young_gap": Call(
        lambda t, x, q: fejax.fenchel_young_gap(q, x, t),
        "normal probs",
        lambda t, x, q: _free_energy(t, x, q) - _minimum(t, x),
    ),
    "thermodynamics": Call(
        lambda t, x: fejax.thermodynamics(x, t).heat_capacity, "normal", _variance
    ),
    "solve_temperature": Call(lambda t, x: fejax.solve_temperature(x, kl=t).temperature, "normal"),
    "worst_case": Call(lambda t, x: fejax.worst_case(x, t).value, "normal"),
    "worst_case, CVaR": Call(
        lambda t, x: fejax.worst_case(x, 0.0, penalty=fejax.CVaR(t / 10)).value, "normal"
    ),
    "entropy": Call(lambda t, q: fejax.entropy(q), "probs", lambda t, q: entr(q).sum()),
    "kl_divergence": Call(
        lambda t, q, p: fejax.kl_divergence(q, p),
        "probs probs",
        lambda t, q, p: rel_entr(q, p).sum(),
    ),
    "renyi_divergence": Call(
        lambda t, q, p: fejax.renyi_divergence(q, p, t + 1),
        "probs probs",
        lambda t, q, p: jnp.log(jnp.sum(q * (q / p) ** t)) / t,
    ),
    "elbo": Call(
        lambda t, x, q: fejax.elbo(q, x, temperature=t),
        "normal probs",
        lambda t, x, q: -_free_energy(t, -x, q),
    ),
    "elbo, sampled": Call(
        lambda t, x: fejax.elbo(fejax.DiagonalGaussian(x), _log_normal, key=KEY, temperature=t),
        "normal",
        rows=1_003,
    ),
    "dv_bound": Call(
        lambda t, p, q: fejax.dv_bound(p, q, temperature=t),
        "normal normal",
        lambda t, p, q: (p.mean() + _minimum(t, -q)) / t + jnp.log(len(q)),
    ),
    "exponentiated_gradient": Call(
        lambda t, g, p: _mirror_step(fejax.exponentiated_gradient(t), g, p), "normal probs"
    ),
    "mirror_descent, Euclidean": Call(
        lambda t, g, p: _mirror_step(fejax.mirror_descent(t, fejax.Euclidean()), g, p),
        "normal probs",
    ),
    "nwj_bound": Call(
        lambda t, p, q: information.nwj_bound(p, q),
        "normal normal",
        lambda t, p, q: p.mean() - jnp.exp(q - 1).mean(),
    ),
    "smile_bound": Call(lambda t, p, q: information.smile_bound(p, q, 5 * t), "normal normal"),
    "infonce_bound": Call(
        lambda t, x: information.infonce_bound(x),
        "square",
        lambda t, x: jnp.mean(jnp.diagonal(x) - logsumexp(x, 1)) + jnp.log(len(x)),
    ),
    "kl_inverse": Call(lambda t, risk: pac_bayes.kl_inverse(risk, t), "unit"),
    "kl_bound": Call(lambda t, risk: pac_bayes.kl_bound(risk, t, 1000, 0.05), "unit"),
    "catoni_bound": Call(lambda t, risk: pac_bayes.catoni_bound(risk, 1, 1000, 0.05, t), "unit"),
    "hmm.smooth": Call(lambda t, x: hmm.smooth(START, STICKY, x, t).probs, "points", rows=10_007),
    "hmm.viterbi": Call(lambda t, x: hmm.viterbi(START, STICKY, x).log_prob, "points", rows=10_007),
}


def _log_normal(x):
    return -jnp.sum(x**2) / 2


def _robust_loss(centre, x):
    return jnp.sum(jnp.sqrt(1 + (x - centre) ** 2), -1)


def _total_loss(centre, x):
    return _robust_loss(centre, x).sum()


def _regret(weights, returns):
    return -jnp.log(jnp.sum(jnp.exp(returns / 4) * weights, 1)).mean()


def _log_joint(means, y):
    return -((y - means) ** 2) / 2


def _m_step(means, y, q):
    return jnp.sum(q * y[:, None], 0) / q.sum(0)


def _chain(t, x):
    edges = np.arange(len(x) - 1)[:, None] + np.arange(2)
    return variational.mean_field(KEY, variational.ising(x, edges, 0.3), t).free_energy


def _bridge(t, x):
    return sampling.mbar(jnp.stack([0 * x, t * jnp.sin(x)], 1), [len(x) - 9, 9]).free_energies


def _scale(params, x):
    """A network with no matrix product, so that every product in a kernel is fejax's own."""
    return x[:, :1] * params


def _network(width):
    return _scale, np.linspace(-0.1, 0.1, width, dtype="f")


def _certificate(t, x, labels):
    trained = pac_bayes.train(KEY, _network(2), x, labels, num_steps=500, prior_steps=500)
    return pac_bayes.certify(KEY, trained, delta=0.05).bound


def _regression_certificate(t, x):
    def loss(output, target):
        return jnp.minimum(jnp.abs(output - target), 1)

    options = {"loss": loss, "num_steps": 500, "prior_steps": 500}
    trained = pac_bayes.train(KEY, _network(1), x, x[:, 1], **options)
    return pac_bayes.certify(KEY, trained, delta=0.05).bound


def solver(fn, kinds, rows=10_007, **options):
    return Call(fn, kinds, rows=rows, **options)


def estimator(fn, kinds, rows=2_003):
    return Call(fn, kinds, rows=rows, has_derivative=False, trains=True)


SOLVERS = {
    "optim.minimize": solver(
        lambda t, x: optim.minimize(_regret, np.full(37, 1 / 37), args=(x,), tol=t / 1e4).value,
        "matrix",
    ),
    "maxent.fit": solver(lambda t, x: maxent.fit(x, t * jnp.full(37, 0.02)).ess, "matrix"),
    "maxent.fit, estimate": solver(
        lambda t, x, y: maxent.fit(x, t * jnp.full(37, 0.02)).estimate(y**2).standard_error,
        "matrix normal",
    ),
    "mixture.fit": solver(lambda t, x: mixture.fit(KEY, x, 3, t).free_energy, "points"),
    "mixture.anneal": solver(
        lambda t, x: mixture.anneal(KEY, x, 3, t * jnp.array([4.0, 2, 1])).free_energy, "points"
    ),
    "mixture.select": solver(lambda t, x: mixture.select(KEY, x, [3], t).bic.sum(), "points"),
    "hmm.select": solver(lambda t, x: hmm.select(KEY, x, [3], t).bic.sum(), "points"),
    "hmm.fit": solver(lambda t, x: hmm.fit(KEY, x, 3, t).free_energy, "points"),
    "hmm.fit, Bernoulli": solver(
        lambda t, x: hmm.fit(KEY, x, 2, t, family=latent.Bernoulli(), tol=1e-6).free_energy,
        "errors",
        has_derivative=False,
    ),
    "em.fit": solver(
        lambda t, x: em.fit(_log_joint, [-1.0, 1.0], 3 * x, t, m_step=_m_step).free_energy, "normal"
    ),
    "variational.fit": solver(
        lambda t, x: variational.fit(KEY, _total_loss, np.zeros(3), t, args=(x,)).free_energy,
        "points",
    ),
    "fit_particles": solver(
        lambda t, x: variational.fit_particles(KEY, _total_loss, np.zeros(3), t, args=(x,)).mean,
        "points",
        rows=1_003,
        has_derivative=False,
    ),
    "sampling.sample": solver(
        lambda t, x: sampling.sample(KEY, _total_loss, np.zeros(3), t, args=(x,)).free_energy,
        "points",
        rows=1_003,
    ),
    "mbar": solver(_bridge, "normal"),
    "mean_field": solver(_chain, "normal"),
    "pac_bayes.fit": solver(lambda t, x: pac_bayes.fit(x, delta=t / 20).bound, "errors"),
    "gibbs_posterior": solver(
        lambda t, x: pac_bayes.gibbs_posterior(x, t / 100, delta=0.05).bound, "errors"
    ),
    "fit_majority_vote": solver(
        lambda t, x: pac_bayes.fit_majority_vote(x, delta=t / 20).bound,
        "errors",
        has_derivative=False,
    ),
    "channel_capacity": solver(
        lambda t, x: information.channel_capacity(x, tol=t / 1e3).value, "channel", rows=103
    ),
    "rate_distortion": solver(
        lambda t, x, p: information.rate_distortion(p, x, t / 10).free_energy,
        "channel probs",
        rows=103,
    ),
    "bottleneck": solver(
        lambda t, x: information.bottleneck(KEY, x, t / 20, num_codes=4).free_energy,
        "channel",
        rows=103,
    ),
    "fit_minibatch": estimator(
        lambda t, x: variational.fit_minibatch(KEY, _robust_loss, np.zeros(3), x, t).free_energy,
        "points",
    ),
    "vae.fit": estimator(
        lambda t, x: vae.fit(KEY, x, 1, t, encoder=_network(2), decoder=_network(3)).free_energy,
        "points",
    ),
    "vib.fit": estimator(
        lambda t, x, y: (
            information.vib.fit(
                KEY, x, y, 1, t, num_classes=2, encoder=_network(2), decoder=_network(2)
            ).free_energy
        ),
        "points codes",
    ),
    "pac_bayes.train, certify": estimator(_certificate, "points codes"),
    "pac_bayes.train, certify a loss": estimator(_regression_certificate, "points"),
    "mine": estimator(lambda t, x, y: information.mine(KEY, x, y).value, "points points"),
    "estimate_mutual_information": estimator(
        lambda t, x, y: information.estimate_mutual_information(KEY, x, x + y).value,
        "points points",
    ),
    "estimate_column_information": estimator(
        lambda t, x, y: information.estimate_column_information(KEY, x, y).value, "points codes"
    ),
    "estimate_kl": estimator(
        lambda t, x, y: information.estimate_kl(KEY, x, y + 0.5).value, "points points"
    ),
    "estimate_entropy": estimator(
        lambda t, x: information.estimate_entropy(KEY, x).value, "points"
    ),
}

CALLS = CORE | SOLVERS
