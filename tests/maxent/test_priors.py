import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax

import fejax
from fejax import maxent
from tests.maxent.test_fit import FEATURES, PRIOR, TARGETS, X, exact_fit, primal
from tests.reference import REFERENCES, central_difference


@pytest.mark.parametrize(
    "prior",
    [
        {"log_prior": [-300, -420]},
        {"log_prior": jnp.array([-300.0, -420])},
        {"prior": np.exp([-300, -420])},
    ],
)
def test_a_state_whose_prior_underflows_is_used_when_the_target_needs_it(prior):
    result = maxent.fit([0, 1], 0.25, **prior)
    assert_allclose(result.probs, [0.75, 0.25], atol=1e-6)
    assert_allclose(result.multipliers, [120 - np.log(3)], rtol=1e-6)
    assert_allclose(result.divergence, 0.75 * np.log(0.75) + 0.25 * (np.log(0.25) + 120), rtol=3e-6)
    assert_allclose(result.log_partition, -np.log(0.75), atol=2e-5)
    assert_allclose(result.score([0, 1]), np.log([0.75, 0.25]) + np.array([0, 120]), atol=3e-5)


@pytest.mark.slow
@pytest.mark.parametrize("reach", [1, 100, 3000])
@pytest.mark.parametrize("bounds", [None, (0, 0.9)])
def test_a_log_prior_that_is_linear_in_the_features_changes_only_the_multipliers(reach, bounds):
    slope = reach * np.array([1, 2, -1])
    log_prior = np.log(PRIOR) + FEATURES @ slope
    result = maxent.fit(FEATURES, TARGETS, log_prior=log_prior, bounds=bounds)
    probs, multipliers, *_ = exact_fit(FEATURES, TARGETS, PRIOR)
    # float32 rounds the logarithms themselves.
    assert_allclose(result.probs, probs, rtol=1e-5 + 2e-6 * reach)
    assert_allclose(result.multipliers, multipliers - slope, rtol=1e-5)
    divergence = probs @ (np.log(probs) - log_prior + logsumexp(log_prior))
    assert_allclose(result.divergence, divergence, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["euclidean", "chi_square", "hellinger"])
def test_every_penalty_takes_a_log_prior(name):
    reference = REFERENCES[name]
    result = maxent.fit(FEATURES, TARGETS, log_prior=np.log(PRIOR) - 900, penalty=reference.penalty)
    assert_allclose(result.probs, primal(TARGETS, TARGETS, reference), atol=2e-6)


@pytest.mark.slow
def test_a_log_prior_has_derivatives_beside_a_removed_state():
    def ours(log_prior):
        r = maxent.fit(X, 2.0, log_prior=log_prior - 200 * X + np.array([0, 0, 0, 0, -np.inf]))
        return jnp.hstack([r.probs[:4], r.multipliers, r.divergence])

    def exact(log_prior):
        q, multipliers, *_ = exact_fit(X[:4, None], [2.0], softmax(log_prior[:4]))
        log_p = log_prior[:4] - 200 * X[:4]
        return np.hstack([q, multipliers, q @ (np.log(q) - log_p + logsumexp(log_p))])

    point = np.array([0.5, -1, 0.25, 1, 0])
    assert_allclose(jax.jit(jax.jacrev(ours))(point), central_difference(exact, point), atol=1e-4)


@pytest.mark.slow
def test_labelled_priors_and_bounds_are_matched_to_the_rows():
    def shuffled(values):
        return pd.Series(values).sample(frac=1, random_state=0)

    frame, upper = pd.DataFrame(FEATURES), PRIOR / 22
    expected = maxent.fit(FEATURES, TARGETS, PRIOR, bounds=(0, upper))
    assert np.isclose(expected.probs, upper).any()
    for prior in [{"prior": shuffled(PRIOR)}, {"log_prior": shuffled(np.log(PRIOR))}]:
        result = maxent.fit(frame, TARGETS, bounds=(0, shuffled(upper)), **prior)
        assert_allclose(result.probs, expected.probs, atol=1e-6)
    assert_allclose(result.weight(frame, shuffled(PRIOR)), result.weight(FEATURES, PRIOR))


def test_cvar_is_refused_since_it_prefers_no_weights():
    with pytest.raises(ValueError, match="as bounds"):
        maxent.fit([0, 1], 0.5, penalty=fejax.CVaR(0.5))
