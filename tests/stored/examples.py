"""One of every kind of result and solver state. `store` writes them to a folder.

Every release's code must be able to run this file, so it uses only the first release's names.
"""

import pickle
import warnings
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp

import fejax
from fejax import information, latent, maxent, optim, pac_bayes, variational
from fejax.latent import em, hmm, mixture, vae

KEY = jax.random.key(0)
CLASSES = np.arange(60) // 10 % 2
POINTS = (np.random.default_rng(0).normal(size=(60, 2)) + 5 * CLASSES[:, None]).astype("f")
ERRORS = (POINTS > 5).astype("f")
UNIFORM, STICKY = np.full(2, 0.5, "f"), np.array([[0.9, 0.1], [0.1, 0.9]], "f")
SPINS = variational.ising([0.1, 0.0], np.array([(0, 1)]))
BRIEFLY = {"num_steps": 3}


def bowl(x):
    return ((x - 0.4) ** 2).sum()


def row_losses(mean, rows):
    return ((rows - mean) ** 2).sum(1)


def log_joint(means, y):
    return -((y - means) ** 2) / 2


def target(**options):
    return variational.pose(bowl, UNIFORM, **options)


def linear(weights, x):
    return x @ weights


def classifier():
    return pac_bayes.train(KEY, (linear, STICKY), POINTS, CLASSES, prior_steps=3, **BRIEFLY)


# Each state comes with its solver's step.
STATES = {
    "mirror descent": (
        lambda: fejax.exponentiated_gradient(0.1).init(UNIFORM),
        lambda state: fejax.exponentiated_gradient(0.1).update(STICKY[0], state, UNIFORM)[1],
    ),
    "minimize": (lambda: optim.init(bowl, STICKY[0]), lambda state: optim.step(state, bowl)),
    "newton": (
        lambda: maxent.init(maxent.pose(POINTS, [2, 2])),
        lambda state: maxent.step(state, maxent.pose(POINTS, [2, 2])),
    ),
    "online mixture": (lambda: mixture.init(KEY, POINTS, 2), partial(mixture.step, data=POINTS)),
    "online hmm": (lambda: hmm.init(KEY, POINTS, 2), partial(hmm.step, data=POINTS)),
    "em": (
        lambda: em.init(STICKY[0], optax.adam(0.1)),
        lambda state: em.step(state, log_joint, POINTS[:, 0], optimizer=optax.adam(0.1)),
    ),
    "natural": (
        lambda: variational.natural.init(KEY, target()),
        lambda state: jax.jit(variational.natural.step)(state, target()),
    ),
    "quasi-Newton": (
        lambda: variational.quasi_newton.init(KEY, target(rank=1)),
        lambda state: jax.jit(variational.quasi_newton.step)(state, target(rank=1)),
    ),
    "stein": (
        lambda: jax.jit(lambda: variational.stein.init(KEY, target(), 8, 1))(),
        lambda state: jax.jit(variational.stein.step)(state, target()),
    ),
    "pairwise": (
        lambda: variational.pairwise.init(KEY, SPINS),
        lambda state: variational.pairwise.step(state, SPINS),
    ),
}

RESULTS = {
    "thermodynamics": lambda: fejax.thermodynamics([0, 1], [1, 2]),
    "temperature": lambda: fejax.solve_temperature([0, 1, 2], energy=0.5),
    "minimum": lambda: optim.minimize(bowl, UNIFORM),
    "maxent": lambda: maxent.fit(POINTS, [2, 2], penalty=fejax.Tsallis(1.5)),
    "raking": lambda: maxent.rake(CLASSES, [[30, 70]]),
    "mixture": lambda: mixture.fit(KEY, POINTS, 2),
    "categories": lambda: mixture.fit(KEY, ERRORS, 2, family=latent.Categorical(2)),
    "annealing": lambda: mixture.anneal(KEY, POINTS, 2, [2.0, 1.0]),
    "hmm": lambda: hmm.fit(KEY, CLASSES, 2, family=latent.Poisson()),
    "beliefs": lambda: hmm.smooth(UNIFORM, STICKY, POINTS),
    "decoding": lambda: hmm.viterbi(UNIFORM, STICKY, POINTS),
    "autoencoder": lambda: vae.fit(KEY, POINTS, 1, **BRIEFLY),
    "posterior": lambda: variational.fit(KEY, bowl, UNIFORM, transform=variational.Positive()),
    "minibatch": lambda: variational.fit_minibatch(
        KEY, row_losses, UNIFORM, POINTS, family="diagonal", **BRIEFLY
    ),
    "particles": lambda: variational.fit_particles(KEY, bowl, UNIFORM, num_particles=8),
    "mean field": lambda: variational.mean_field(KEY, SPINS),
    "gibbs posterior": lambda: pac_bayes.gibbs_posterior(ERRORS, [0.1, 1], delta=0.05),
    "fitted posterior": lambda: pac_bayes.fit(ERRORS, delta=0.05),
    "vote": lambda: pac_bayes.fit_majority_vote(ERRORS, delta=0.05),
    "classifier": classifier,
    "certificate": lambda: pac_bayes.certify(KEY, classifier(), delta=0.05),
    "estimate": lambda: information.estimate_entropy(KEY, POINTS),
    "critic": lambda: information.mine(KEY, POINTS, POINTS, **BRIEFLY),
    "vib": lambda: information.vib.fit(KEY, POINTS, CLASSES, 1, **BRIEFLY),
    "capacity": lambda: information.channel_capacity(STICKY),
    "rate-distortion": lambda: information.rate_distortion(UNIFORM, STICKY),
    "bottleneck": lambda: information.bottleneck(KEY, STICKY, 0.1),
}
EXAMPLES = RESULTS | {name: first for name, (first, _) in STATES.items()}

# What a stored result must still be able to do.
USES = {
    "maxent": lambda result: result.weight(POINTS, 1 / 60),
    "raking": lambda result: result.weights,
    "mixture": lambda result: (result.params.log_prob(POINTS), result.bic),
    "categories": lambda result: result.params.responsibilities(ERRORS),
    "hmm": lambda result: result.params.smooth(CLASSES).probs,
    "autoencoder": lambda result: result.reconstruct(POINTS),
    "posterior": lambda result: result.q.log_prob(UNIFORM),
    "minibatch": lambda result: result.q.entropy(),
    "classifier": lambda result: result.network(POINTS),
    "critic": lambda result: result.critic(POINTS, POINTS),
    "vib": lambda result: result.encode(POINTS).mean,
}


def arrays(tree):
    """Each leaf by its path."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path): np.asarray(leaf) for path, leaf in leaves}


def store(folder):
    warnings.simplefilter("ignore")
    stored = {name: make() for name, make in EXAMPLES.items()}
    expected = {name: arrays(value) for name, value in stored.items()}
    answers = {name: jax.device_get(use(stored[name])) for name, use in USES.items()}
    Path(folder, "expected").write_bytes(pickle.dumps((fejax.__file__, expected, answers)))
    packages = fejax, information, latent, maxent, optim, pac_bayes, variational, hmm, mixture
    public = {(p.__name__, name): getattr(p, name) for p in packages for name in p.__all__}
    classes = {name: pickle.dumps(kind) for name, kind in public.items() if isinstance(kind, type)}
    Path(folder, "classes").write_bytes(pickle.dumps(classes))
    with ocp.StandardCheckpointer() as checkpointer:
        for name, value in stored.items():
            Path(folder, f"{name}.pickle").write_bytes(pickle.dumps(value))
            checkpointer.save(Path(folder, name).resolve(), value)
