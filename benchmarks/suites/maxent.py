import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental.sparse import BCOO
from scipy import optimize

from benchmarks.harness import Case, Contender, close, installed
from fejax import maxent

RESIDUAL = 1e-5
"""Every contender must match each mean to this many standard deviations of its feature."""


def scipy_fit(features, targets, unit, method):
    """The dual in float64, with features centred on their targets and each evaluation shared."""
    z = (features - targets) / unit if not scipy.sparse.issparse(features) else features / unit
    shift = targets / unit if scipy.sparse.issparse(features) else 0 * targets
    last = {}

    def evaluate(multipliers):
        if not np.array_equal(last.get("at"), multipliers):
            scores = z @ multipliers
            weights = np.exp(scores - scores.max())
            value = np.log(weights.sum()) + scores.max() - shift @ multipliers
            weights /= weights.sum()
            last.update(at=multipliers.copy(), weights=weights, value=value, mean=weights @ z)
        return last["value"], last["mean"] - shift

    def hessian(multipliers):
        evaluate(multipliers)
        rows = z * np.sqrt(last["weights"])[:, None]
        return rows.T @ rows - np.outer(last["mean"], last["mean"])

    options = {"gtol": RESIDUAL} | ({"ftol": 0} if method == "L-BFGS-B" else {})
    curvature = hessian if method == "trust-exact" else None
    start = np.zeros(len(targets))
    evaluate(optimize.minimize(evaluate, start, (), method, True, curvature, options=options).x)
    return last["weights"]


def matches(features, targets, unit):
    def check(*answers):
        for weights in answers:
            weights = np.asarray(weights, float)
            assert np.abs((weights @ features / weights.sum() - targets) / unit).max() < RESIDUAL

    return check


def probs(features, targets):
    return maxent.fit(features, targets).probs


def dense(num_states, num_features):
    """Correlated features with units from 1 to 1,000, tilted to about half the sample size."""
    rng = np.random.default_rng(0)
    lags = np.abs(np.subtract.outer(*[np.arange(num_features)] * 2))
    mixing = np.linalg.cholesky(0.9**lags).T * np.geomspace(1, 1000, num_features)
    noise = rng.normal(size=(num_states, num_features))
    features = (noise @ mixing).astype("f").astype(float)
    targets = (rng.normal(size=num_features) * 0.8 / num_features**0.5 @ mixing).astype("f")
    ours = Contender("fejax", probs, (jnp.asarray(features), jnp.asarray(targets)))
    problem = features, targets, features.std(0)
    for method, floor in [("trust-exact", 3), ("L-BFGS-B", 20)]:
        peer = Contender(f"SciPy {method}", scipy_fit, (*problem, method), jittable=False)
        name = f"fit, {num_states:,} × {num_features}, against {method}"
        yield Case(name, ours, [peer], floor, matches(*problem))


def lalonde():
    if not (causaldata := installed("causaldata")) or not (
        peer := installed("empirical_calibration")
    ):
        return
    columns = ["age", "educ", "black", "hisp", "marr", "nodegree", "re74", "re75"]
    controls = causaldata.cps_mixtape.load_pandas().data[columns].to_numpy(float)
    treated = causaldata.nsw_mixtape.load_pandas().data.query("treat == 1")[columns].to_numpy(float)

    def calibrate(controls, treated):
        return peer.calibrate(controls, treated, autoscale=True, objective=peer.Objective.ENTROPY)[
            0
        ]

    def balance(controls, treated):
        return probs(controls, treated.mean(0))

    for name, fn in {"from NumPy": balance, "inside jit": jax.jit(balance)}.items():
        yield Case(
            f"fit, LaLonde, 15,992 × 8, {name}",
            Contender("fejax", fn, (controls, treated)),
            [Contender("empirical-calibration", calibrate, (controls, treated), jittable=False)],
            floor=5,
            check=matches(controls, treated.mean(0), controls.std(0)),
        )


def sparse():
    """Five categorical variables of 1,000 levels each, with Zipf-like frequencies."""
    rng = np.random.default_rng(0)
    frequencies = 1 / np.arange(1, 1001) ** 0.7
    codes = rng.choice(1000, (200_000, 5), p=frequencies / frequencies.sum()) + 1000 * np.arange(5)
    rows = np.repeat(np.arange(len(codes)), 5)
    features = scipy.sparse.csr_array((np.ones(codes.size), (rows, codes.ravel())))
    weights = np.exp(rng.normal(size=5000)[codes].sum(1) / 3)
    targets = weights @ features / weights.sum()
    problem = features, targets, np.sqrt(features.mean(0))
    return Case(
        "fit, 200,000 × 5,000 sparse",
        Contender("fejax", probs, (BCOO.from_scipy_sparse(features), jnp.asarray(targets))),
        [Contender("SciPy L-BFGS-B", scipy_fit, (*problem, "L-BFGS-B"), jittable=False)],
        floor=2,
        check=matches(*problem),
    )


def bootstrap():
    rng = np.random.default_rng(0)
    features, targets = rng.normal(size=(5000, 7)), np.full(7, 0.3)
    counts = rng.multinomial(5000, np.full(5000, 1 / 5000), 100)

    def loop():
        rows = (np.repeat(features, count, 0) for count in counts)
        return np.array([scipy_fit(x, targets, 1.0, "trust-exact") @ x[:, 0] ** 2 for x in rows])

    def statistic(prior):
        return jnp.sum(maxent.fit(features, targets, prior).probs * features[:, 0] ** 2)

    return Case(
        "vmap of fit over 100 priors, 5,000 × 7",
        Contender("fejax", jax.jit(jax.vmap(statistic)), (jnp.asarray(counts),)),
        [Contender("a loop over trust-exact", loop, jittable=False)],
    )


def standard_error():
    if not (causaldata := installed("causaldata")):
        return
    columns = ["age", "educ", "black", "hisp", "marr", "nodegree", "re74", "re75", "re78"]
    controls = causaldata.cps_mixtape.load_pandas().data
    treated = causaldata.nsw_mixtape.load_pandas().data.query("treat == 1")
    data = [jnp.asarray(group[columns].to_numpy(float)) for group in (controls, treated)]
    rng = np.random.default_rng(0)
    counts = [jnp.asarray(rng.multinomial(n, np.full(n, 1 / n), 400)) for n in map(len, data)]

    def linearised(controls, treated):
        fit = maxent.fit(controls[:, :-1], treated[:, :-1].mean(0))
        return fit.effect(controls[:, -1], treated[:, :-1], treated[:, -1]).standard_error

    def resampled(controls, treated, *counts):
        def effect(control_counts, treated_counts):
            means = jnp.average(treated, 0, treated_counts)
            weights = maxent.fit(controls[:, :-1], means[:-1], control_counts).probs
            return means[-1] - jnp.average(controls[:, -1], 0, weights)

        return jax.vmap(effect)(*counts).std()

    yield Case(
        "fit and effect, LaLonde's standard error",
        Contender("fejax", jax.jit(linearised), tuple(data)),
        [Contender("vmap of 400 bootstrap fits", jax.jit(resampled), (*data, *counts))],
        floor=20,
        check=close(rtol=0.05),
        describe="{:.0f} dollars".format,
    )


def cases():
    yield from dense(10**6, 50)
    yield from dense(20_000, 10)
    yield from lalonde()
    yield sparse()
    yield bootstrap()
    yield from standard_error()
