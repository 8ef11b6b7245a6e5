"""`benchmark-mi` needs an older JAX: set BMI_PYTHON to the Python of an environment that has it."""

import os
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np
from scipy.spatial import KDTree
from scipy.special import digamma
from sklearn.feature_selection import mutual_info_regression

from benchmarks import dependence, families
from benchmarks.harness import Case, Contender, installed
from fejax import information

KEY = jax.random.key(0)


def with_cpu_time(estimator):
    def run(x, y):
        start = time.process_time()
        return float(estimator(x, y)), time.process_time() - start

    return run


def default_estimate(x, y):
    return information.estimate_mutual_information(KEY, x, y).value


def ksg(x, y, k=10):
    """Kraskov, Stögbauer and Grassberger's first estimator."""
    x, y = x / x.std(0), y / y.std(0)
    joint = np.hstack([x, y])
    radii = np.nextafter(KDTree(joint).query(joint, [k + 1], p=np.inf, workers=-1)[0][:, 0], 0)
    counts = [
        KDTree(a).query_ball_point(a, radii, np.inf, return_length=True, workers=-1) for a in (x, y)
    ]
    return digamma(k) + digamma(len(x)) - digamma(counts).sum(0).mean()


def served(name, process, path):
    def run(x, y):
        np.savez(path, x=x, y=y)
        print(name, path, file=process.stdin, flush=True)
        return tuple(map(float, process.stdout.readline().split()))

    return run


def estimate_case(name, peers, floor=None):
    """CPU time stands beside each error; the table's times are elapsed."""
    draw, nats = dependence.beyond_normal()["sparse 5, spiral"]
    data = draw(np.random.default_rng(0), 10_000)

    def contender(name, estimator):
        record = []

        def run(*data):
            record[:] = estimator(*data)

        return Contender(name, run, data, jittable=False, answer=lambda _: record)

    def check(ours, theirs):
        assert abs(ours[0] - nats) <= abs(theirs[0] - nats) + 0.02

    return Case(
        f"Mutual information, 10,000 × (5 + 5), {name}",
        contender("fejax", with_cpu_time(default_estimate)),
        [contender(*peer) for peer in peers],
        floor,
        check,
        lambda record: f"error {record[0] - nats:+.3f}, {record[1]:.1f} CPU s",
    )


def bottleneck_case():
    joint = np.random.default_rng(0).dirichlet(np.full(16, 0.5), 64) / 64
    beta = np.linspace(1, 20, 32)

    def with_embo(embo):
        source = joint.sum(1)
        tables = source, joint.sum(0), (joint / source[:, None]).T
        # Its curve forks a pool around this call. Its divergence is in bits, which scales its β.
        solve = embo.InformationBottleneck.beta_iter
        rate, relevance, *_ = np.transpose(
            [solve(1, b * np.log(2), *tables, 64, 3, 100) for b in beta]
        )
        return (rate / beta - relevance) * np.log(2)

    embo = installed("embo")
    return Case(
        "Bottleneck curve, 64 × 16, 32 β × 3 starts",
        Contender(
            "fejax", lambda p: information.bottleneck(KEY, p, 1 / beta).free_energy, (joint,)
        ),
        [Contender("embo", with_embo, (embo,), jittable=False)] if embo else [],
        floor=10,
        check=lambda ours, theirs: np.testing.assert_array_less(ours, theirs + 1e-5),
        describe=lambda free_energy: f"mean objective {np.mean(free_energy):.5f}",
    )


def columns_case():
    x, y, nats = families.mixed_table(np.random.default_rng(0), 10_000)
    # The peer is told which columns are discrete.
    options = {"discrete_features": (x % 1 == 0).all(0), "random_state": 0}
    peer = partial(mutual_info_regression, **options)

    def ours(x, y):
        return information.estimate_column_information(KEY, x, y).value

    def error(values):
        return np.mean(abs(np.asarray(values) - nats))

    return Case(
        "Information of each column, 10,000 × 50",
        Contender("fejax", ours, (x, y), jittable=False),
        [Contender("scikit-learn", peer, (x, y), jittable=False)],
        floor=1,
        check=lambda ours, theirs: np.testing.assert_array_less(error(ours), error(theirs) / 2),
        describe=lambda values: f"mean error {error(values):.4f}",
    )


def scaling_case(rows):
    draw, nats = dependence.beyond_normal()["sparse 5, spiral"]
    return Case(
        f"Mutual information, {rows:,} × (5 + 5)",
        Contender("fejax", default_estimate, tuple(draw(np.random.default_rng(0), rows))),
        describe=lambda value: f"error {value - nats:+.3f}",
    )


def cases():
    yield bottleneck_case()
    yield columns_case()
    yield estimate_case("KSG", [("KSG, SciPy's k-d tree", with_cpu_time(ksg))])
    if python := os.environ.get("BMI_PYTHON"):
        command = [python, Path(__file__).parent.parent / "bmi_peer.py"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, **pipes) as process, tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "sample.npz"
            peers = [(f"benchmark-mi {n}", served(n, process, path)) for n in ("InfoNCE", "MINE")]
            yield estimate_case("networks", peers, floor=2)
    yield from map(scaling_case, (100_000, 1_000_000))
