"""Time to the answer: whole scripts in fresh processes, imports and compilation included.

Each script prints a figure that shows how good its answer is. fejax's is timed a second time with
JAX's persistent cache filled.
"""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time

from tabulate import tabulate

import fejax
from benchmarks.harness import describe_machine, duration

NUMPY = "import numpy as np; rng = np.random.default_rng(0)\n"
FEJAX = "import jax, jax.numpy as jnp, fejax; key = jax.random.key(0)\n"
TABLE = "x = rng.normal(size=(3000, 4)) + 3 * rng.normal(size=(4, 4))[rng.integers(4, size=3000)]\n"
SERIES = """
states = np.where(rng.random(1500) < 0.1, rng.integers(3, size=1500), 0).cumsum() % 3
x = np.float32(2 * rng.normal(size=(3, 2))[states] + rng.normal(size=(1500, 2)))
"""
REGRESSION = """
x = rng.normal(size=(200, 3)); y = x @ [1, -2, 0.5] + rng.normal(size=200)
def loss(p):
    misfit = jnp.sum((y - x @ p[:3]) ** 2) * jnp.exp(-2 * p[3]) / 2
    return misfit + len(y) * p[3] + jnp.sum(p**2) / 50
"""
NUTS = """
import jax, jax.numpy as jnp
from numpyro.infer import MCMC, NUTS
chain = MCMC(NUTS(potential_fn=loss), num_warmup=500, num_samples=1000, progress_bar=False)
@jax.jit
def draws(key):
    chain.run(key, init_params=jnp.zeros(4))
    return chain.get_samples()
print(f"slope {np.mean(np.asarray(draws(jax.random.key(0)))[:, 0]):.2f}")
"""
GROUPS = "groups = [rng.normal(size=(n, 6)) for n in (520, 590, 660, 730, 800, 870, 940, 1000)]\n"
PAIRS = "x = rng.normal(size=(2000, 2)); y = x**2 + rng.normal(size=(2000, 2))\n"

# The work, its data, fejax's script, and a peer with its script and floor.
JOBS = [
    (
        "Mixtures of 1 to 8 components, 3,000 × 4",
        TABLE,
        """
bics = [float(fejax.latent.mixture.fit(key, x, k).bic) for k in range(1, 9)]
print(f"least BIC {min(bics):,.0f}")
""",
        "scikit-learn, ten starts",
        """
from sklearn.mixture import GaussianMixture
bics = [GaussianMixture(k, n_init=10, random_state=0).fit(x).bic(x) for k in range(1, 9)]
print(f"least BIC {min(bics):,.0f}")
""",
        1,
    ),
    (
        "One HMM, 1,500 steps",
        SERIES,
        'print(f"log L {float(fejax.latent.hmm.fit(key, x, 3).log_likelihood):,.0f}")',
        "dynamax",
        """
import jax
from dynamax.hidden_markov_model import GaussianHMM
model = GaussianHMM(3, 2)
start = model.initialize(jax.random.key(0), method="kmeans", emissions=x)
fit = jax.jit(lambda x: model.marginal_log_prob(model.fit_em(*start, x, verbose=False)[0], x))
print(f"log L {float(fit(x)):,.0f}")
""",
        2,
    ),
    (
        "A posterior of 4 parameters by `variational.fit`",
        REGRESSION,
        'print(f"slope {np.asarray(fejax.variational.fit(key, loss, np.zeros(4)).q.mean)[0]:.2f}")',
        "NumPyro's NUTS",
        NUTS,
        1.5,
    ),
    (
        "The same by `sampling.sample`",
        REGRESSION,
        """
draws = fejax.sampling.sample(key, loss, np.zeros(4)).samples
print(f"slope {np.mean(np.asarray(draws)[:, 0]):.2f}")
""",
        "NumPyro's NUTS",
        NUTS,
        None,
    ),
    (
        "`maxent.fit` of eight groups, 520 to 1,000 rows",
        GROUPS,
        """
sizes = [float(fejax.maxent.fit(x, np.full(6, 0.3)).ess) for x in groups]
print(f"ESS {sum(sizes):,.0f}")
""",
        "SciPy's `trust-exact`",
        """
from scipy import optimize, special
def size(z):
    def dual(m):
        return special.logsumexp(z @ m), special.softmax(z @ m) @ z
    def hessian(m):
        return np.cov(z.T, aweights=special.softmax(z @ m), ddof=0)
    found = optimize.minimize(dual, np.zeros(6), (), "trust-exact", True, hessian, tol=1e-6)
    return 1 / np.sum(special.softmax(z @ found.x) ** 2)
print(f"ESS {sum(size(x - 0.3) for x in groups):,.0f}")
""",
        None,
    ),
    (
        "Mutual information, 2,000 × (2 + 2)",
        PAIRS,
        'print(f"{float(fejax.information.estimate_mutual_information(key, x, y).value):.2f} nat")',
        "KSG, on SciPy's k-d tree",
        """
from scipy.spatial import KDTree
from scipy.special import digamma
x, y = x / x.std(0), y / y.std(0)
reach = KDTree(np.c_[x, y]).query(np.c_[x, y], 4, p=np.inf)[0][:, -1] * (1 - 1e-12)
counts = [KDTree(z).query_ball_point(z, reach, p=np.inf, return_length=True) for z in (x, y)]
print(f"{digamma(3) + digamma(len(x)) - digamma(counts).mean(1).sum():.2f} nat")
""",
        None,
    ),
]


def timed(script, repeats, cache=None):
    """The median time, and what the script printed; None if it needs a missing package."""
    environment = {k: v for k, v in os.environ.items() if "CACHE" not in k or "JAX" not in k}
    if cache:
        environment["JAX_COMPILATION_CACHE_DIR"] = cache
        environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    seconds = []
    for _ in range(repeats + bool(cache)):
        start = time.perf_counter()
        done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
        seconds.append(time.perf_counter() - start)
        if b"ModuleNotFoundError" in done.stderr:
            return None
        if done.returncode:
            raise RuntimeError(done.stderr.decode())
    return statistics.median(seconds[-repeats:]), done.stdout.decode().strip()


def cell(result):
    return f"{duration(result[0])} ({result[1]})" if result else "not installed"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fresh", description=__doc__)
    parser.add_argument("-k", default="", metavar="TEXT", help="only work whose name has this text")
    parser.add_argument("--repeats", type=int, default=3)
    options, table = parser.parse_args(), []
    compileall.compile_dir(fejax.__path__[0], quiet=1)  # As installing it does.
    for name, data, script, peer_name, peer_script, floor in JOBS:
        if options.k not in name:
            continue
        ours = timed(NUMPY + FEJAX + data + script, options.repeats)
        peer = timed(NUMPY + data + peer_script, options.repeats)
        with tempfile.TemporaryDirectory() as cache:
            cached = timed(NUMPY + FEJAX + data + script, options.repeats, cache)
        ratio = peer and peer[0] / ours[0]
        verdict = f"{floor}×{' missed' * (ratio < floor)}" if floor and peer else ""
        times = cell(ours), duration(cached[0]), peer_name, cell(peer)
        table.append([name, *times, f"{ratio:.2g}×" if peer else "", verdict])
    headers = ["Work", "fejax", "Cached", "Peer", "Its time", "Ratio", "Floor"]
    print(f"{describe_machine()}\n\n{tabulate(table, headers, 'github')}")


if __name__ == "__main__":
    main()
