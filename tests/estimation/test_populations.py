"""Standardization to subpopulations, conditional effects, change scores and aggregated rows."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.regression import make_batch, make_estimand, make_regression
from numpy.testing import assert_allclose
from scipy import special

from truedag.errors import TruedagError
from truedag.estimand.population import Population, PopulationKind
from truedag.estimation.estimates import Failure, compute_interval
from truedag.language.parser import parse_expression
from truedag.language.values import Factor

SHAPE = (800, 250)
NODES, WEIGHTS = special.roots_hermitenorm(40)
WEIGHTS = WEIGHTS / WEIGHTS.sum()
TREATED_WEIGHTS = 2 * WEIGHTS * special.expit(NODES)
BINARY = make_estimand("0", "1")


def restrict_to(condition, **options):
    population = Population(PopulationKind.CONDITION, condition, parse_expression(condition))
    return make_estimand("0", "1", population=population, **options)


def simulate_confounded(shape=SHAPE):
    rng = np.random.default_rng(1)
    z = rng.normal(size=shape)
    return rng, rng.logistic(size=shape) < z, z


def assert_unbiased_and_covering(estimates, truth, bias=0.0):
    effect = estimates.effect
    assert not estimates.failure.any()
    assert abs(effect.value.mean() - truth) < 4 * effect.value.std() / SHAPE[0] ** 0.5 + bias
    low, high = compute_interval(effect)
    assert np.mean((low < truth) & (truth < high)) == pytest.approx(0.95, abs=0.025)


@pytest.mark.parametrize("se", ["model", "hc3"])
def test_the_att_of_a_linear_model(se):
    rng, x, z = simulate_confounded()
    data = make_batch(x=x, z=z, y=x * (1 + 3 * z) + z + rng.normal(size=SHAPE))
    estimates = make_regression("y ~ x * z", se=se).estimate(data, restrict_to("x == 1"))
    assert_unbiased_and_covering(estimates, 1 + 3 * NODES @ TREATED_WEIGHTS)


def test_the_att_and_conditional_effects_of_a_logistic_model():
    rng, x, z = simulate_confounded()
    data = make_batch(x=x, z=z, y=rng.logistic(size=SHAPE) < x + z - 1)
    model = make_regression("y ~ x + z", "binomial")
    low, high = special.expit(NODES - 1), special.expit(NODES)
    att = model.estimate(data, restrict_to("x == 1"))
    assert_unbiased_and_covering(att, (high - low) @ TREATED_WEIGHTS)
    ratio = model.estimate(data, restrict_to("x == 1", scale="log_ratio", conditional=True))
    assert_unbiased_and_covering(ratio, np.log(high / low) @ TREATED_WEIGHTS, 0.02)
    odds = model.estimate(data, replace(BINARY, scale="log_odds", conditional=True), ["x"])
    assert_allclose(odds.effect.value, odds.terms["x"].value)
    assert_allclose(odds.effect.se, odds.terms["x"].se)


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x * z"])
def test_a_replicate_without_rows_in_the_population_fails(formula):
    rng, x, z = simulate_confounded((50, 40))
    data = make_batch(x=x, z=z, y=rng.normal(size=z.shape))
    failure = make_regression(formula).estimate(data, restrict_to("z > 2")).failure
    assert failure.tolist() == np.where((z > 2).any(1), 0, Failure.TOO_FEW_ROWS).tolist()


@pytest.mark.parametrize("response", ["I(y - z)", "y - z", "I(z - y + 1)", "I((y - z) / 2)"])
def test_a_change_score_estimates_the_effect_on_the_outcome(response):
    rng, x, z = simulate_confounded((3, 90))
    data = make_batch(x=x, z=z, y=5 + x + z + rng.normal(size=z.shape))
    for estimand in (BINARY, replace(BINARY, scale="log_ratio")):
        actual = make_regression(f"{response} ~ x").estimate(data, estimand).effect
        expected = make_regression("y ~ x + offset(z)").estimate(data, estimand).effect
        assert_allclose([actual.value, actual.se], [expected.value, expected.se])


def test_a_response_that_contains_the_exposure_is_refused():
    with pytest.raises(TruedagError, match="changes the response"):
        make_regression("I(y - x) ~ x").plan_contrast(BINARY)


@pytest.mark.parametrize("scale", ["difference", "log_ratio", "log_odds"])
def test_aggregated_rows_equal_individual_rows(scale):
    x, w = np.array([0, 1, 0, 1]), np.array([0, 0, 1, 1])
    counts = np.array([[200, 220, 20, 70], [800, 780, 80, 30]])
    rows = make_batch(
        x=np.tile(x, 2).repeat(counts.ravel()),
        w=np.tile(w, 2).repeat(counts.ravel()),
        y=np.repeat([1, 0], counts.sum(1)),
    )
    estimand = replace(BINARY, scale=scale, per_trial=True)
    expected = make_regression("y ~ x * w", "binomial").estimate(rows, estimand).effect
    table = make_batch(x=x, w=w, y=counts[0], misses=counts[1])
    actual = make_regression("cbind(y, misses) ~ x * w").estimate(table, estimand).effect
    assert_allclose([actual.value, actual.se], [expected.value, expected.se], 1e-5)


def test_a_reference_level_changes_the_contrasts():
    codes = np.arange(30)[None] % 3
    data = make_batch(f=Factor(codes, ("a", "b", "c")), k=codes - 1, y=codes**2)
    fit = make_regression('y ~ C(f, ref="b")').fit(data)
    assert fit.names[1:] == ['C(f, ref="b")[T.a]', 'C(f, ref="b")[T.c]']
    assert_allclose(fit.coef[0], [1, -1, 3])
    assert_allclose(make_regression("y ~ C(k, ref=1)").fit(data).coef[0], [4, -4, -3])
    with pytest.raises(TruedagError, match="no level d"):
        make_regression('y ~ C(f, ref="d")').fit(data)
