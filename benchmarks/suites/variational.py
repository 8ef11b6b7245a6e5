"""Variational inference beside NumPyro and BlackJAX, and a VAE beside a hand-written Flax loop.

Every Gaussian is scored by one ELBO estimator on the same draws. On the small models NumPyro takes
10,000 steps of Adam at 0.01. In the rows "to the same ELBO", each peer has a cosine schedule with
the peak rate and the fewest steps, from a grid, that bring it within the stated margin of fejax;
that search is not timed, and a peer marked "short" did not get there. fejax runs with its defaults,
and its time includes tracing the loss, the evidence and the diagnostics.
"""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen
from jax.scipy.stats import norm
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits

import fejax
from benchmarks.harness import Case, Contender, installed
from fejax import latent, variational

KEY = jax.random.key(0)
RATES = 0.1, 0.03, 0.01, 0.003
STEPS = 250, 350, 500, 700, 1000, 1400, 2000, 4000, 8000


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


def numpyro_svi(loss, size, is_full):
    """A function of a learning rate, or schedule, and a number of steps that gives a Gaussian."""
    import numpyro
    from numpyro.infer import SVI, Trace_ELBO, autoguide, init_to_value

    def model():
        flat = numpyro.distributions.ImproperUniform(
            numpyro.distributions.constraints.real, (), (size,)
        )
        numpyro.factor("loss", -loss(numpyro.sample("u", flat)))

    def run(rate, num_steps, through_run=False):
        kind = autoguide.AutoMultivariateNormal if is_full else autoguide.AutoDiagonalNormal
        guide = kind(model, init_loc_fn=init_to_value(values={"u": jnp.zeros(size)}))
        svi = SVI(model, guide, optax.adam(rate), Trace_ELBO())
        if through_run:
            params = svi.run(KEY, num_steps, progress_bar=False).params
        else:
            state = jax.lax.fori_loop(0, num_steps, lambda _, s: svi.update(s)[0], svi.init(KEY))
            params = svi.get_params(state)
        if is_full:
            return fejax.FullGaussian(params["auto_loc"], params["auto_scale_tril"])
        return fejax.DiagonalGaussian(params["auto_loc"], params["auto_scale"])

    return run


def blackjax_vi(loss, size, is_full):
    import blackjax

    def run(rate, num_steps):
        kind = blackjax.fullrank_vi if is_full else blackjax.meanfield_vi
        vi = kind(lambda u: -loss(u), optax.adam(rate), num_samples=4)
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


def tuned(name, run, score, goal):
    """The peer at the first setting on the grid that reaches the goal, or else at its best."""

    @jax.jit
    def annealed(peak, num_steps):
        return run(lambda step: peak * (1 + jnp.cos(jnp.pi * step / num_steps)) / 2, num_steps)

    rates = RATES
    for num_steps in STEPS:
        scores = [np.nan_to_num(score(annealed(rate, num_steps)), nan=-np.inf) for rate in rates]
        best = rates[np.argmax(scores)]
        if max(scores) >= goal:
            break
        rates = (best, best / 3) if num_steps > 1000 else RATES
    label = f"{name}, {num_steps:,} steps from {best:.2g}"
    label += "" if max(scores) >= goal else ", short"
    return Contender(label, annealed, (best, num_steps), answer=score)


class ToTheSameElbo:
    """A `Case` whose peers are tuned only if it is run."""

    floor, describe = 2, "ELBO {:.2f}".format

    def __init__(self, name, model, is_full, margin):
        self.name, self.is_full, self.margin = (
            f"{name}, to the same ELBO ± {margin}",
            is_full,
            margin,
        )
        self.loss, self.size = model()
        self.ours, self.check = ours(self.loss, self.size), within(margin)

    @functools.cached_property
    def peers(self):
        goal = self.ours.answer(self.ours.fn()) - self.margin
        libraries = ("NumPyro", numpyro_svi), ("BlackJAX", blackjax_vi)
        peers = [
            tuned(name, peer(self.loss, self.size, self.is_full), scorer(self.loss), goal)
            for name, peer in libraries
            if installed(name.lower())
        ]
        jax.clear_caches()  # Or the first calls would find the search's kernels.
        return peers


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
    for name, model in (
        ("Hierarchical means, 10 parameters", hierarchical),
        ("Diabetes regression, 12 parameters", linear_regression),
        ("Breast cancer logistic, 30 parameters", breast_cancer),
    ):
        loss, size = model()
        peers = []
        if installed("numpyro"):
            run = functools.partial(numpyro_svi(loss, size, True), 0.01, 10_000)
            peers = [
                Contender("NumPyro, one jitted loop", jax.jit(run), answer=scorer(loss)),
                Contender("NumPyro, SVI.run", run, (True,), jittable=False, answer=scorer(loss)),
            ]
        yield Case(name, ours(loss, size), peers, 5, within(0.02), "ELBO {:.2f}".format)
    yield ToTheSameElbo("Logistic, 2,000 × 100", generated_logistic, True, 1)
    yield ToTheSameElbo("Count field, 10,000 parameters", count_field, False, 1)
    yield autoencoders("digits, 64 pixels", load_digits().data / 16, 3000)
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(10_000, 8)) @ rng.normal(size=(8, 784))
    yield autoencoders("784 pixels", 1.0 * (rng.logistic(size=logits.shape) < logits), 1000)
