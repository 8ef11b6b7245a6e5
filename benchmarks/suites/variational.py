"""Variational inference beside NumPyro and BlackJAX, and a VAE beside a hand-written Flax loop.

The time is that to reach fejax's ELBO, less a margin; one estimator scores every Gaussian on the
same draws. Each peer is one jitted program, at the fastest setting on a grid of particles, learning
rates, schedules and steps. That search is not timed, and a peer marked "short" had not got there in
twice fejax's time. fejax is called directly with its defaults, and its time includes tracing the
loss, the evidence and the checks.
"""

import functools
import itertools
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen
from jax.scipy.stats import norm
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits

import fejax
from benchmarks.harness import Case, Contender, installed, timed
from fejax import latent, variational

KEY = jax.random.key(0)
PARTICLES = {"NumPyro": (1, 8), "BlackJAX": (4,)}
RATES = (0.3, 0.1, 0.03, 0.01, 0.003)
SCHEDULES = {
    "constant": jnp.ones_like,
    "cosine": lambda share: (1 + jnp.cos(jnp.pi * share)) / 2,
    "exponential": lambda share: 0.01**share,
}
STEPS = [round(100 * 2 ** (i / 2)) for i in range(22)]
# Every setting is tried at the first length. Each later one has these seconds, for the settings
# that did best so far.
SECONDS_PER_LENGTH = 0.25
# A peer has fallen short only when a run takes this long, and longer than the floor asks.
LONG_RUN = 0.4


def linear_regression():
    """The diabetes data in its own units, with an unknown noise level."""
    x, y = load_diabetes(return_X_y=True, scaled=False)
    x, y = jnp.asarray(np.column_stack([np.ones(len(x)), x])), jnp.asarray(y)

    def loss(u):
        prior = norm.logpdf(u[:-1], 0, 100).sum() + norm.logpdf(u[-1], 0, 5)
        return -norm.logpdf(y, x @ u[:-1], jnp.exp(u[-1])).sum() - prior

    return loss, x.shape[1] + 1


def hierarchical():
    """Eight noisy group means with an unknown centre and spread, not centred."""
    rng = np.random.default_rng(0)
    noise = rng.uniform(8, 18, 8)
    y, noise = jnp.asarray(rng.normal(rng.normal(5, 6, 8), noise)), jnp.asarray(noise)

    def loss(u):
        prior = norm.logpdf(u[:8]).sum() + norm.logpdf(u[8], 0, 5) + norm.logpdf(u[9], 1, 1)
        return -norm.logpdf(y, u[8] + jnp.exp(u[9]) * u[:8], noise).sum() - prior

    return loss, 10


def logistic(x, y):
    x, y = jnp.asarray(x), jnp.asarray(y, float)

    def loss(w):
        return optax.sigmoid_binary_cross_entropy(x @ w, y).sum() - norm.logpdf(w).sum()

    return loss, x.shape[1]


def breast_cancer():
    x, y = load_breast_cancer(return_X_y=True)
    return logistic((x - x.mean(0)) / x.std(0), y)


def generated_logistic():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 100))
    return logistic(x, rng.logistic(size=2000) < x @ rng.normal(0, 0.3, 100))


def count_field():
    """Poisson counts on a 100 × 100 grid, whose log rates are tied to their neighbours'."""
    wave = np.sin(np.linspace(0, 12, 100))
    counts = jnp.asarray(np.random.default_rng(0).poisson(np.exp(1 + np.outer(wave, wave))), float)

    def loss(u):
        u = u.reshape(100, 100)
        roughness = sum(jnp.sum(jnp.diff(u, axis=axis) ** 2) for axis in (0, 1))
        return jnp.sum(jnp.exp(u) - counts * u + u**2 / 20) + 2 * roughness

    return loss, 10_000


def scorer(loss):
    """The ELBO, with log q from the noise itself, so that a diverged Gaussian scores badly."""

    @jax.jit
    def elbo(q):
        noise = jax.random.normal(KEY, (min(4096, 2**22 // q.mean.size), q.mean.size))
        losses = jax.vmap(loss)(q.mean + q.colour(noise))
        return q.entropy() + jnp.mean(jnp.sum(noise**2 - 1, 1) / 2 - losses)

    return lambda q: float(elbo(q))


def ours(loss, size):
    def fit():
        with warnings.catch_warnings(action="ignore", category=variational.ApproximationWarning):
            return variational.fit(KEY, loss, np.zeros(size))

    return Contender("fejax", fit, answer=lambda result: scorer(loss)(result.q))


def numpyro_svi(loss, size, is_full, particles):
    """A function of a schedule and a number of steps that gives a Gaussian."""
    import numpyro
    from numpyro.infer import SVI, Trace_ELBO, autoguide, init_to_value

    def model():
        flat = numpyro.distributions.ImproperUniform(
            numpyro.distributions.constraints.real, (), (size,)
        )
        numpyro.factor("loss", -loss(numpyro.sample("u", flat)))

    def run(rate, num_steps):
        kind = autoguide.AutoMultivariateNormal if is_full else autoguide.AutoDiagonalNormal
        guide = kind(model, init_loc_fn=init_to_value(values={"u": jnp.zeros(size)}))
        svi = SVI(model, guide, optax.adam(rate), Trace_ELBO(particles))
        state = jax.lax.fori_loop(0, num_steps, lambda _, s: svi.update(s)[0], svi.init(KEY))
        params = svi.get_params(state)
        if is_full:
            return fejax.FullGaussian(params["auto_loc"], params["auto_scale_tril"])
        return fejax.DiagonalGaussian(params["auto_loc"], params["auto_scale"])

    return run


def blackjax_vi(loss, size, is_full, particles):
    import blackjax

    def run(rate, num_steps):
        kind = blackjax.fullrank_vi if is_full else blackjax.meanfield_vi
        vi = kind(lambda u: -loss(u), optax.adam(rate), num_samples=particles)
        state = jax.lax.fori_loop(
            0,
            num_steps,
            lambda i, s: vi.step(jax.random.fold_in(KEY, i), s)[0],
            vi.init(jnp.zeros(size)),
        )
        if not is_full:
            return fejax.DiagonalGaussian(state.mu, jnp.exp(state.rho))
        log_diagonal, below = jnp.split(state.chol_params, [size])
        tril = jnp.diag(jnp.exp(log_diagonal)).at[np.tril_indices(size, -1)].set(below)
        return fejax.FullGaussian(state.mu, tril)

    return run


def within(margin):
    def check(mine, theirs):
        assert not theirs > mine + margin, f"a peer's ELBO is better: {theirs} against {mine}"

    return check


def shortest_run(name, run, score, goal, most_seconds):
    """How far short of the goal the peer falls, in how many seconds, and the peer so set."""

    @jax.jit
    def fit(rate, schedule, num_steps):
        def rate_at(step):
            return rate * jnp.stack([f(step / num_steps) for f in SCHEDULES.values()])[schedule]

        return run(rate_at, num_steps)

    settings, trials = list(itertools.product(RATES, range(len(SCHEDULES)))), []
    fit(*settings[0], 1)
    for num_steps in STEPS:
        latest, deadline = [], time.perf_counter() + SECONDS_PER_LENGTH
        for setting in settings:
            q, seconds = timed(Contender(name, fit, (*setting, num_steps)))
            shortfall = max(np.nan_to_num(goal - score(q), nan=np.inf), 0)
            latest.append((shortfall, seconds, setting, num_steps))
            is_late = trials and len(latest) > 1 and time.perf_counter() > deadline
            if not shortfall or is_late:
                break
        trials += latest
        if not shortfall or min(trial[1] for trial in latest) > most_seconds:
            break
        tried = [trial[2] for trial in sorted(latest)]
        kept = sum(trial[0] < np.inf for trial in latest)
        settings = tried[:kept] + settings[len(tried) :] + tried[kept:]
    shortfall, seconds, (rate, schedule), num_steps = min(trials)
    label = f"{name}, {num_steps:,} steps, {list(SCHEDULES)[schedule]} from {rate:g}"
    label += ", short" if shortfall else ""
    return shortfall, seconds, Contender(label, fit, (rate, schedule, num_steps), answer=score)


def tuned(name, peer, score, goal, longest):
    """The peer at its fastest setting that reaches the goal, or else at its best."""
    runs = []
    for count in PARTICLES[name]:
        most = min([longest, *(seconds for shortfall, seconds, _ in runs if not shortfall)])
        label = f"{name}, {count} particle{'s' * (count > 1)}"
        runs.append(shortest_run(label, peer(count), score, goal, most))
    return min(runs, key=lambda run: run[:2])[2]


class ToTheSameElbo:
    """A `Case` whose peers are tuned only if it is run."""

    floor, describe = 2, "ELBO {:.2f}".format

    def __init__(self, name, model, margin, libraries):
        self.name = f"{name}, to the same ELBO ± {margin}"
        (self.loss, self.size), self.margin, self.libraries = model(), margin, libraries
        self.ours, self.check = ours(self.loss, self.size), within(margin)

    @functools.cached_property
    def peers(self):
        self.ours.fn()
        score, (result, seconds) = scorer(self.loss), timed(self.ours)
        problem = self.loss, self.size, isinstance(result.q, fejax.FullGaussian)
        limits = score(result.q) - self.margin, max(LONG_RUN, self.floor * seconds)
        return [
            tuned(name, functools.partial(peer, *problem), score, *limits)
            for name, peer in self.libraries.items()
            if installed(name.lower())
        ]


class Dense(linen.Module):
    size: int

    @linen.compact
    def __call__(self, x):
        hidden = linen.relu(linen.Dense(128)(x))
        return linen.Dense(self.size)(hidden)


def autoencoders(name, data, num_steps, latent_dim=8, batch_size=128):
    data = jnp.asarray(data)
    encoder, decoder = Dense(2 * latent_dim), Dense(data.shape[1])
    optimizer = optax.adam(optax.cosine_decay_schedule(5e-3, num_steps), b2=0.99)

    def loss(params, key, x):
        mean, log_scale = jnp.split(encoder.apply(params[0], x), 2, -1)
        z = mean + jnp.exp(log_scale) * jax.random.normal(key, mean.shape)
        misfit = optax.sigmoid_binary_cross_entropy(decoder.apply(params[1], z), x).sum()
        return (misfit + jnp.sum(mean**2 + jnp.exp(2 * log_scale) - 1 - 2 * log_scale) / 2) / len(x)

    @jax.jit
    def start(key):
        first, second = jax.random.split(key)
        params = encoder.init(first, data[:1]), decoder.init(second, jnp.zeros((1, latent_dim)))
        return params, optimizer.init(params), key

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, data):
        params, moments, key = state
        key, row_key, draw_key = jax.random.split(key, 3)
        batch = data[jax.random.randint(row_key, (batch_size,), 0, len(data))]
        updates, moments = optimizer.update(jax.grad(loss)(params, draw_key, batch), moments)
        return optax.apply_updates(params, updates), moments, key

    def by_hand():
        state = start(KEY)
        for _ in range(num_steps):
            state = step(state, data)
        return state[0]

    def fit():
        options = {"encoder": encoder, "decoder": decoder, "optimizer": optimizer}
        options |= {"likelihood": "bernoulli", "num_steps": num_steps, "batch_size": batch_size}
        return latent.vae.fit(KEY, data, latent_dim, **options)

    def score(params):
        return -float(loss(params, KEY, data))

    def score_fit(result):
        return score([{"params": params} for params in result.codec.params[:2]])

    return Case(
        f"VAE, {name}, {num_steps:,} steps",
        Contender("fejax", fit, jittable=False, answer=score_fit),
        [Contender("Flax, jitted step", by_hand, jittable=False, answer=score)],
        floor=1,
        check=lambda mine, theirs: np.testing.assert_allclose(mine, theirs, rtol=0.02),
        describe="ELBO {:.2f}".format,
    )


def cases():
    numpyro = {"NumPyro": numpyro_svi}
    both = numpyro | {"BlackJAX": blackjax_vi}
    yield ToTheSameElbo("Hierarchical means, 10 parameters", hierarchical, 0.1, numpyro)
    yield ToTheSameElbo("Diabetes regression, 12 parameters", linear_regression, 0.1, numpyro)
    yield ToTheSameElbo("Breast cancer logistic, 30 parameters", breast_cancer, 0.3, numpyro)
    yield ToTheSameElbo("Logistic, 2,000 × 100", generated_logistic, 1, both)
    yield ToTheSameElbo("Count field, 10,000 parameters", count_field, 1, both)
    yield autoencoders("digits, 64 pixels", load_digits().data / 16, 3000)
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(10_000, 8)) @ rng.normal(size=(8, 784))
    yield autoencoders("784 pixels", 1.0 * (rng.logistic(size=logits.shape) < logits), 1000)
