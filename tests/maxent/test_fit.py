import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO, BCSR
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import digamma, logsumexp, softmax

import fejax
from fejax import Status, maxent
from tests.reference import REFERENCES, central_difference

X = np.arange(5.0)
MEAN_THREE = [0.047724, 0.084061, 0.148063, 0.260794, 0.459358]
RNG = np.random.default_rng(0)
FEATURES, PRIOR = RNG.normal(size=(40, 3)), RNG.uniform(1, 3, 40)
TARGETS = np.array([0.5, -0.4, 0.1])


def primal(lower, upper, reference=REFERENCES["kl"], slack=None, bounds=(1e-12, 1)):
    """The weights by SciPy's SLSQP in float64, which knows nothing of the dual."""
    is_hard = np.ones(3, bool) if slack is None else slack == 0

    def cost(q):
        miss = (q @ FEATURES - np.clip(q @ FEATURES, lower, upper))[~is_hard]
        soft = 0 if slack is None else np.sum((miss / slack[~is_hard]) ** 2) / 2
        return reference.total(q, PRIOR) + soft

    rows = [np.ones((1, 40)), *FEATURES.T[is_hard, None]]
    ends = zip(rows, [1, *lower[is_hard]], [1, *upper[is_hard]], strict=True)
    constraints = [optimize.LinearConstraint(*end) for end in ends]
    options = {"method": "SLSQP", "options": {"ftol": 1e-15, "maxiter": 500}}
    start = PRIOR / PRIOR.sum()
    return optimize.minimize(
        cost, start, bounds=[bounds] * 40, constraints=constraints, **options
    ).x


def test_the_brandeis_dice():
    dice = maxent.fit(np.arange(1, 7), 4.5)
    expected = [0.05435317, 0.07877155, 0.11415998, 0.16544680, 0.23977444, 0.34749407]
    assert_allclose(dice.probs, expected, atol=3e-7)
    assert_allclose(dice.multipliers, [0.37104894], atol=1e-6)
    assert_allclose(dice.divergence, -1.61358110, atol=1e-6)
    assert_allclose(dice.log_partition, logsumexp(0.37104894 * np.arange(1, 7)), atol=5e-6)
    assert_allclose(dice.ess, 1 / np.sum(np.square(expected)), rtol=1e-6)


@pytest.mark.parametrize(
    ("unit", "origin", "convert"),
    [
        (1e-6, 0, np.asarray),
        (1e-25, 0, np.asarray),
        (1e25, 0, np.asarray),
        (1, 1e12, np.asarray),
        (1, 1e6, jnp.asarray),
    ],
)
def test_units_and_origin_do_not_matter(unit, origin, convert):
    result = maxent.fit(convert(unit * X + origin), unit * 3 + origin)
    assert_allclose(result.probs, MEAN_THREE, atol=1e-6)
    assert_allclose(result.multipliers * unit, [0.566096], rtol=1e-5)


@pytest.mark.parametrize("second", [2 * X, 0 * X, 0 * X + 7], ids=["collinear", "zero", "constant"])
def test_a_redundant_feature_changes_nothing(second):
    result = maxent.fit(np.c_[X, second], [3, second[3]])
    assert_allclose(result.probs, MEAN_THREE, atol=1e-6)


def test_a_target_on_the_boundary_gives_the_boundary_solution():
    assert_allclose(maxent.fit(X, 4).probs, [0, 0, 0, 0, 1], atol=1e-9)
    assert_allclose(maxent.fit(np.c_[X, X**2], [2.5, 6.5]).probs, [0, 0, 0.5, 0.5, 0], atol=2e-6)


@pytest.mark.slow
def test_targets_that_conflict_only_by_rounding_are_met():
    features = jnp.asarray(np.c_[X + 2000, X + 1000])
    assert_allclose(maxent.fit(features, jnp.array([2003.0001, 1003])).probs, MEAN_THREE, atol=2e-4)


def test_an_outlier_does_not_blunt_the_tolerance():
    result = maxent.fit(np.append(X[:4], 1e8), 1.0)
    assert_allclose(np.asarray(result.probs, float) @ np.append(X[:4], 1e8), 1, atol=1e-5)


@pytest.mark.slow
@given(
    seed=st.integers(0, 10**6),
    kind=st.sampled_from(["heavy", "binary", "powers", "collinear"]),
    reach=st.sampled_from([0, 0.3, 1]),
)
def test_it_matches_feasible_targets_and_refuses_the_rest(seed, kind, reach):
    rng = np.random.default_rng(seed)
    features = {
        "heavy": rng.standard_cauchy((40, 3)),
        "binary": rng.random((40, 3)) < 0.3,
        "powers": rng.random((40, 1)) ** [1, 2, 3],
        "collinear": rng.normal(size=(40, 2)) @ rng.normal(size=(2, 3)),
    }[kind] * 10.0 ** rng.integers(-6, 6, 3)
    spread = features.std(0)
    targets = rng.dirichlet(np.full(40, 0.2)) @ features + reach * spread * rng.normal(size=3)
    z = (features - targets) / spread
    if optimize.linprog(np.zeros(40), A_eq=[*z.T, np.ones(40)], b_eq=[0, 0, 0, 1]).success:
        assert_allclose(maxent.fit(features, targets, PRIOR).probs @ z, 0, atol=2e-5)
    else:
        with pytest.raises(ValueError, match="infeasible"):
            maxent.fit(features, targets, PRIOR)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kl", "euclidean", "chi_square", "hellinger"])
def test_every_penalty_gives_the_closest_weights(name):
    reference = REFERENCES[name]
    result = maxent.fit(FEATURES, TARGETS, PRIOR, penalty=reference.penalty)
    expected = primal(TARGETS, TARGETS, reference)
    assert_allclose(result.probs, expected, atol=2e-6)
    assert_allclose(result.divergence, reference.total(expected, PRIOR), rtol=1e-5)
    loss = -FEATURES @ np.asarray(result.multipliers, float)
    assert_allclose(result.log_partition, -reference.minimum(loss, 1, PRIOR), rtol=1e-5)
    assert_allclose(result.weight(FEATURES, PRIOR / PRIOR.sum()), expected, atol=2e-6)


@pytest.mark.slow
def test_intervals_slack_and_bounds_hold_together():
    lower, upper = np.array([0.5, -np.inf, -1]), np.array([0.7, -0.4, 1])
    for slack, bounds in itertools.product([[0, 0, 0], [0.3, 0, 0.1]], [(1e-9, 1), (0.002, 0.07)]):
        options = {"slack": np.array(slack), "bounds": bounds}
        result = maxent.fit(FEATURES, maxent.Interval(lower, upper), PRIOR, **options)
        expected = primal(lower, upper, **options)
        assert_allclose(result.probs, expected, atol=2e-6)
        mean = expected @ FEATURES
        assert_allclose(result.residual, mean - np.clip(mean, lower, upper), atol=2e-6)
        assert (
            np.float32(bounds[0])
            <= result.probs.min()
            <= result.probs.max()
            <= np.float32(bounds[1])
        )
        assert result.multipliers[2] == 0


def test_slack_makes_an_impossible_target_approximate():
    result = maxent.fit(X, 7.0, slack=2.0)
    multiplier = optimize.brentq(lambda m: softmax(m * X) @ X - 7 + 4 * m, 0, 9)
    assert_allclose(result.probs, softmax(multiplier * X), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((X, 4.5), {}, r"targets\[0\] = 4.5 lies outside the range \[0, 4\] of features\[:, 0\]"),
        ((np.c_[X, 2 * X], [3, 5]), {}, r"match features\[:, 0\] and features\[:, 1\]:"),
        (
            (pd.DataFrame({"x": X, "odd": X % 2, "x2": X**2}), {"odd": 0.5, "x": 2, "x2": 3}),
            {},
            r"match features\['x'\] and features\['x2'\]:",
        ),
        ((X, 3), {"bounds": (None, 0.25)}, r"features\[:, 0\]: no distribution within the bounds"),
        ((X, 3), {"bounds": (None, 0.1)}, "No weights within bounds sum to 1"),
        ((np.where(X == 2, np.nan, X), 3), {}, r"features\[2, 0\] = nan"),
        ((X, np.nan), {}, "targets = nan"),
        ((FEATURES.T, TARGETS), {}, r"targets has shape \(3,\), but features has 40 columns"),
        ((X, 3, [1, 1]), {}, r"prior has shape \(2,\), but features has 5 rows"),
        ((X, 3, X), {"log_prior": X}, "both given"),
        ((X, 3), {"log_prior": X + np.inf}, r"log_prior\[0\] = inf"),
        ((X, 3), {"log_prior": X - np.inf}, "-inf everywhere"),
        ((X, 3), {"log_prior": jnp.array([0, 0, np.nan, 0, 0])}, "not valid"),
        ((X, 3), {"log_prior": [0, -900, -500, -np.inf, -np.inf]}, r"range \[0, 2\]"),
        ((pd.Series(X), 3, pd.Series(X, X + 1)), {}, "prior has the row labels"),
        ((X, 3), {"slack": -1}, "slack = -1"),
        ((X, maxent.Interval(3, 2)), {}, "targets.lower = 3.0 is above"),
        ((X, 3), {"bounds": 0.5}, "bounds must be a pair"),
        ((pd.DataFrame({"x": X}), pd.Series({"y": 1})), {}, r"labels \['y'\]"),
    ],
)
def test_errors_name_what_is_at_fault(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        maxent.fit(*arguments, **options)


def test_the_step_limit_is_not_success():
    with pytest.warns(fejax.ConvergenceWarning):
        assert not maxent.fit(X, 3.9, max_steps=1).converged


@pytest.mark.slow
def test_under_vmap_each_member_has_its_own_status():
    result = jax.vmap(lambda t, p: maxent.fit(X, t, p))(
        jnp.array([3, 4.5, np.nan, 3, 3]), jnp.ones((5, 5)).at[3, 0].set(-1).at[4, 3:].set(0)
    )
    expected = [Status.CONVERGED, Status.INFEASIBLE, Status.INVALID, Status.INVALID]
    assert list(result.status) == [*expected, Status.INFEASIBLE]
    assert_allclose(result.probs[0], MEAN_THREE, atol=1e-6)
    assert np.isnan(result.probs[1:]).all()


def test_init_and_step_reach_the_same_answer():
    problem = maxent.pose(X, 3)
    state = maxent.init(problem)
    while state.status == Status.RUNNING:
        state = maxent.step(state, problem)
    assert_allclose(maxent.result(state, problem).probs, MEAN_THREE, atol=1e-6)


def exact_fit(features, targets, prior):
    def probs(multipliers):
        return softmax(np.log(prior) + features @ multipliers)

    start = np.zeros(len(targets))
    multipliers = optimize.root(lambda m: probs(m) @ features - targets, start, tol=1e-14).x
    q, p = probs(multipliers), prior / prior.sum()
    return q, multipliers, logsumexp(features @ multipliers, b=p), stats.entropy(q, p), 1 / (q @ q)


def test_every_field_has_implicit_derivatives_in_features_targets_and_prior():
    def unpack(x):
        return x[:10].reshape(5, 2), x[10:12], x[12:]

    def ours(x):
        r = maxent.fit(*unpack(x))
        return jnp.hstack([r.probs, r.multipliers, r.log_partition, r.divergence, r.ess])

    point = np.r_[np.c_[X, X % 3].ravel(), 2.5, 0.7, PRIOR[:5]]
    expected = central_difference(lambda x: np.hstack(exact_fit(*unpack(x))), point)
    assert_allclose(jax.jit(jax.jacrev(ours))(point), expected, atol=2e-5)


def test_the_divergence_has_the_inverse_variance_as_its_curvature():
    curvature = jax.jit(jax.hessian(lambda t: maxent.fit(X, t).divergence))(3.0)
    assert_allclose(curvature, 1 / (MEAN_THREE @ (X - 3) ** 2), rtol=1e-4)


@pytest.mark.slow
def test_derivatives_respect_intervals_slack_and_bounds():
    def arguments(x):
        return x[:3], x[:3] + 0.5, {"slack": x[3] * np.array([1, 0, 0]), "bounds": (1e-9, x[4])}

    def ours(x):
        lower, upper, options = arguments(x)
        return maxent.fit(FEATURES, maxent.Interval(lower, upper), PRIOR, **options).probs

    def exact(x):
        lower, upper, options = arguments(x)
        return primal(lower, upper, **options)

    point, direction = np.array([0.5, -0.9, -0.3, 0.3, 0.06]), np.array([1, 0.5, 2, -1, 0.1])
    expected = (exact(point + 1e-3 * direction) - exact(point - 1e-3 * direction)) / 2e-3
    slope = jax.jit(lambda x: jax.jvp(ours, (x,), (direction,))[1])(point)
    assert_allclose(slope, expected, atol=2e-4)


def test_two_moments_give_a_gaussian_and_a_mean_and_log_mean_a_gamma():
    levels, grid = (np.arange(20_000) + 0.5) / 20_000, np.linspace(0.5, 3, 6)
    for reference, target, statistics, means in [
        (stats.norm(0, 3), stats.norm(1, 0.8), lambda x: np.c_[x, x**2], [1, 1.64]),
        (stats.expon(0, 3), stats.gamma(3), lambda x: np.c_[x, np.log(x)], [3, digamma(3)]),
    ]:
        result = maxent.fit(statistics(reference.ppf(levels)), means)
        log_density = result.score(statistics(grid)) + reference.logpdf(grid)
        assert_allclose(log_density, target.logpdf(grid), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "convert", [scipy.sparse.csr_array, BCOO.fromdense, BCSR.fromdense, np.asarray]
)
def test_hundreds_of_features_are_fitted_without_a_hessian(convert):
    rng = np.random.default_rng(0)
    features = (rng.random((3000, 600)) < 0.02) * np.geomspace(0.01, 100, 600)
    expected = softmax(features @ (rng.normal(size=600) / features.max(0) / 4))
    assert_allclose(maxent.fit(convert(features), expected @ features).probs, expected, rtol=2e-3)


@pytest.mark.slow
def test_a_tall_matrix_with_a_rare_feature_is_fitted_in_little_scratch():
    rng = np.random.default_rng(0)
    features = np.c_[rng.normal(size=(60_000, 29)), np.arange(60_000) == 1].astype("f")
    for columns in (slice(None), slice(-2, None)):
        x = features[:, columns]
        expected = softmax(x @ np.append(np.full(x.shape[1] - 1, 0.1), 7))
        assert_allclose(maxent.fit(x, expected @ x).probs, expected, rtol=2e-4)
    shapes = jax.ShapeDtypeStruct((10**6, 50), "f"), jax.ShapeDtypeStruct((50,), "f")
    scratch = jax.jit(maxent.fit).lower(*shapes).compile().memory_analysis().temp_size_in_bytes
    assert scratch < 200e6 / 4 or jax.default_backend() != "cpu"


def test_float64_reaches_its_own_precision(float64):
    assert_allclose(
        maxent.fit(FEATURES, TARGETS, PRIOR).probs,
        exact_fit(FEATURES, TARGETS, PRIOR)[0],
        rtol=1e-10,
    )


COVARIATES = ["age", "educ", "black", "hisp", "marr", "nodegree", "re74", "re75"]


def moments(people):
    """Hainmueller's 52: covariates, unemployment, their products and two squares."""
    base = people[COVARIATES].astype(float).assign(u74=people.re74 == 0, u75=people.re75 == 0)
    omitted = {"black*hisp", "educ*nodegree", "re74*re75", "re74*u74", "re75*u75"}
    pairs = [*itertools.combinations(base, 2), ("age", "age"), ("educ", "educ")]
    products = {f"{a}*{b}": base[a] * 1.0 * base[b] for a, b in pairs}
    return base.assign(**{name: x for name, x in products.items() if name not in omitted})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weigh", "effect", "ess"),
    [
        (lambda c, t: maxent.fit(c[COVARIATES], t[COVARIATES].mean()), 1270.735, 417.677),
        (lambda c, t: maxent.fit(moments(c), moments(t).mean()), 1571.368, 103.348),
        (
            lambda c, t: maxent.fit(c[COVARIATES], t[COVARIATES].mean(), penalty=fejax.Euclidean()),
            1146.644,
            526.863,
        ),
        (
            lambda c, t: maxent.rake(
                c, {k: t[k].value_counts() for k in ["black", "marr", "nodegree"]}
            ),
            -3242.529,
            697.359,
        ),
    ],
    ids=["8 means", "52 moments", "euclidean", "raking"],
)
def test_lalonde(weigh, effect, ess):
    data = pytest.importorskip("causaldata")
    controls, treated = (
        data.cps_mixtape.load_pandas().data,
        data.nsw_mixtape.load_pandas().data.query("treat == 1"),
    )
    result = weigh(controls, treated)
    assert_allclose(
        treated.re78.mean() - np.asarray(result.probs, float) @ controls.re78, effect, atol=0.5
    )
    assert_allclose(result.ess, ess, rtol=1e-4)


@pytest.mark.slow
def test_an_infeasible_target_is_reported_under_grad():
    with pytest.raises(ValueError, match="outside the range"):
        jax.grad(lambda target: maxent.fit(X, target).divergence)(4.5)


def test_new_points_are_matched_to_the_fitted_columns_by_name():
    frame = pd.DataFrame(FEATURES).rename(columns=str)
    fit = maxent.fit(frame, TARGETS, PRIOR)
    ratios = np.log(exact_fit(FEATURES, TARGETS, PRIOR)[0] / PRIOR * PRIOR.sum())
    assert_allclose(fit.score(frame.iloc[:, ::-1]), ratios, atol=1e-4)
    assert_allclose(fit.score(frame.iloc[0, ::-1]), ratios[:1], atol=1e-4)


@pytest.mark.slow
def test_a_bootstrap_of_fifty_features_returns():
    rng = np.random.default_rng(0)
    features, counts = rng.normal(size=(1000, 50)), rng.multinomial(1000, np.full(1000, 1e-3), 200)
    fits = jax.vmap(lambda prior: maxent.fit(features, np.full(50, 0.05), prior))(counts)
    assert_allclose(np.asarray(fits.probs, float) @ features, 0.05, atol=1e-5)


@pytest.mark.slow
def test_a_bootstrap_of_both_groups_gives_lalondes_standard_error():
    data = pytest.importorskip("causaldata")
    groups = data.cps_mixtape.load_pandas().data, data.nsw_mixtape.load_pandas().data[:185]
    controls, treated = (group[[*COVARIATES, "re78"]].to_numpy(float) for group in groups)

    def effect(control_counts, treated_counts):
        means = jnp.average(treated, 0, treated_counts)
        balanced = maxent.fit(controls[:, :-1], means[:-1], control_counts)
        return means[-1] - jnp.average(controls[:, -1], 0, balanced.probs)

    rng = np.random.default_rng(0)
    counts = [rng.multinomial(n, np.full(n, 1 / n), 400) for n in map(len, groups)]
    fit = maxent.fit(controls[:, :-1], treated[:, :-1].mean(0))
    linearised = fit.effect(controls[:, -1], treated[:, :-1], treated[:, -1]).standard_error
    assert_allclose(linearised, jax.vmap(effect)(*counts).std(), rtol=0.05)
