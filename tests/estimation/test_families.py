"""Ordinal, zero-inflated and log-binomial models and GEE, against R and against known effects."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers.reference_fits import ReferenceCase
from helpers.regression import make_batch, make_estimand, make_regression
from numpy.testing import assert_allclose
from scipy import optimize, special

from truedag.errors import TruedagError
from truedag.estimation.chunking import slice_batch
from truedag.estimation.estimates import Failure, compute_interval
from truedag.estimation.glm.gee import fit_gee

DIRECTORY = Path(__file__).parents[1] / "reference" / "families"
LINES = (DIRECTORY / "fits.jsonl").read_text("utf-8").splitlines()
RECORDS = {record["id"]: record for record in map(json.loads, LINES)}
BINARY = make_estimand("0", "1")
NODES, NODE_WEIGHTS = special.roots_hermitenorm(40)
NODE_WEIGHTS = NODE_WEIGHTS / NODE_WEIGHTS.sum()
THRESHOLDS, SCORES = np.array([-1.0, 0.5, 4.5]), np.array([1.0, 2.0, 4.0, 5.0])


def load_record(record_id):
    record = RECORDS[record_id]
    data = pd.read_csv(DIRECTORY / record["data"])
    for name, levels in record.get("factors", {}).items():
        data[name] = pd.Categorical(data[name], levels)
    return ReferenceCase(record, data)


def assert_matches_record(case, fit, se_field="se"):
    terms = fit.summarize(None, ["*"]).terms
    assert not fit.failure.any()
    for term, expected in case["coef"].items():
        name = term.removeprefix("count_").replace("zero_(Intercept)", "zero_Intercept")
        actual, se = terms[case.translate_term(name)], case[se_field][term]
        assert abs(actual.value[0] - expected) <= case["tolerance"] * max(abs(expected), se)
        assert actual.se[0] == pytest.approx(se, rel=case["tolerance"])
    if "loglik" in case:
        assert fit.loglik[0] == pytest.approx(case["loglik"], rel=1e-8)
    if "aic" in case:
        assert fit.aic[0] == pytest.approx(case["aic"], rel=1e-8)


def assert_unbiased_and_covering(estimates, truth):
    assert not estimates.failure.any()
    effect, count = estimates.effect, len(estimates.failure)
    assert abs(effect.value.mean() - truth) < 4 * effect.value.std() / np.sqrt(count)
    low, high = compute_interval(effect)
    assert abs(np.mean((low < truth) & (truth < high)) - 0.95) < 3.5 * np.sqrt(0.0475 / count)


@pytest.mark.parametrize(
    ("record_id", "family", "link"),
    [
        ("ordinal_logit", "ordinal", None),
        ("zero_inflated_poisson", "zip", None),
        ("zero_inflated_negbin", "zinb", None),
        ("log_binomial", "binomial", "log"),
        ("modified_poisson", "poisson", None),
    ],
)
def test_families_match_r(record_id, family, link):
    case = load_record(record_id)
    fit = make_regression(case["formula"], family, link=link).fit(case.batch)
    assert_matches_record(case, fit)
    if "theta" in case:
        theta = fit.parameters["theta"]
        assert theta.value[0] == pytest.approx(case["theta"], rel=1e-4)
        assert theta.se[0] / theta.value[0] == pytest.approx(case["log_theta_se"], rel=1e-4)
    if "se_robust" in case:
        influence = fit.compute_influence(np.eye(len(fit.names))[None])[0]
        assert_allclose(np.linalg.norm(influence, axis=1), [*case["se_robust"].values()], 1e-6)


@pytest.mark.parametrize("record_id", ["gee_gaussian", "gee_binomial"])
def test_gee_matches_geepack(record_id):
    case = load_record(record_id)
    model = make_regression(case["formula"], case["options"]["family"], se="cluster(clinic)")
    fit = fit_gee(model.fit(case.batch), small_sample=False)
    assert_matches_record(case, fit, "se_robust")
    assert fit.correlation[0] == pytest.approx(case["working_correlation"], abs=1e-6)
    assert fit.dispersion[0] == pytest.approx(case["dispersion"], rel=1e-6)


@pytest.mark.parametrize("terms", [["treated"], ["*"]], ids=["absorbed", "dummies"])
def test_clustered_errors_omit_nested_fixed_effects_as_fixest_does(terms):
    case = load_record("two_way_fixed_effects")
    model = make_regression("y ~ treated + C(unit) + C(period)", se="cluster(unit)")
    actual = model.estimate(case.batch, None, terms).terms["treated"]
    assert actual.se[0] == pytest.approx(case["se_robust"]["treated"], rel=1e-8)


def simulate_outcome(family, shape, seed=1):
    """Return the columns and the average effect of x."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=shape)
    x = rng.logistic(size=shape) < z
    if family == "ordinal":
        y = SCORES[np.searchsorted(THRESHOLDS, 0.6 * x + 0.5 * z + rng.logistic(size=shape))]
        low, high = (
            special.expit(0.6 * value + 0.5 * NODES[:, None] - THRESHOLDS) @ np.diff(SCORES)
            for value in (0, 1)
        )
    else:
        mean = np.exp(1 + 0.4 * x + 0.3 * z)
        y = rng.poisson(mean if family == "zip" else rng.gamma(3, mean / 3))
        y *= rng.logistic(size=shape) > 0.5 * z - 0.5 * x - 0.5
        low, high = (
            np.exp(1 + 0.4 * value + 0.3 * NODES) * special.expit(0.5 + 0.5 * value - 0.5 * NODES)
            for value in (0, 1)
        )
    return {"x": x, "y": y, "z": z, "g": np.arange(shape[1]) // 4}, (high - low) @ NODE_WEIGHTS


@pytest.mark.parametrize("se", ["model", "hc3"])
@pytest.mark.parametrize("family", ["ordinal", "zip", "zinb"])
def test_standardized_means_are_unbiased_and_cover(family, se):
    columns, truth = simulate_outcome(family, (300, 200))
    estimates = make_regression("y ~ x + z", family, se=se).estimate(make_batch(**columns), BINARY)
    assert_unbiased_and_covering(estimates, truth)


@pytest.mark.parametrize(
    ("family", "link"), [("ordinal", "logit"), ("ordinal", "probit"), ("zip", None), ("zinb", None)]
)
def test_a_masked_batch_equals_separate_fits_of_its_rows(family, link):
    columns, _ = simulate_outcome(family, (5, 120))
    mask = (np.random.default_rng(2).random((5, 120)) < 0.8) & (columns["y"] != [[2]] + [[-1]] * 4)
    model = make_regression("y ~ x * z + offset(z / 9)", family, link=link, se="cluster(g)")
    together = model.estimate(make_batch(mask, **columns), BINARY)
    for i, kept in enumerate(mask):
        rows = {name: np.broadcast_to(v, mask.shape)[i, kept] for name, v in columns.items()}
        alone = model.estimate(make_batch(**rows), BINARY)
        assert together.failure[i] == alone.failure[0] == 0
        assert together.effect.value[i] == pytest.approx(alone.effect.value[0], rel=1e-4)
        assert together.effect.se[i] == pytest.approx(alone.effect.se[0], rel=1e-3)


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_an_ordinal_model_of_two_levels_is_binomial(link):
    columns, _ = simulate_outcome("ordinal", (3, 150))
    data = make_batch(**columns | {"y": columns["y"] > 2})
    ordinal, binomial = (
        make_regression("y ~ x + z", family, link=link).estimate(data, BINARY)
        for family in ("ordinal", "binomial")
    )
    assert_allclose(ordinal.effect.value, binomial.effect.value, 1e-4)
    assert_allclose(ordinal.aic, binomial.aic)


@pytest.mark.parametrize("family", ["zip", "zinb"])
def test_no_excess_zeros_and_no_overdispersion_is_a_result(family):
    rng = np.random.default_rng(3)
    x = rng.random((100, 150)) < 0.5
    data = make_batch(x=x, y=rng.poisson(np.exp(0.5 + 0.4 * x)))
    estimates = make_regression("y ~ x | 1", family).estimate(data, BINARY)
    assert_unbiased_and_covering(estimates, np.exp(0.9) - np.exp(0.5))


@pytest.mark.parametrize("family", ["ordinal", "zip", "zinb"])
def test_separation_and_collinearity_are_failures(family):
    columns, _ = simulate_outcome(family, (2, 100))
    separated = make_batch(**columns | {"y": np.where(columns["x"], 0, columns["y"])})
    model = make_regression("y ~ x + z", family)
    assert model.estimate(separated, BINARY).failure.tolist() == [Failure.SEPARATION] * 2
    collinear = make_batch(**columns | {"z": 2.0 * columns["x"]})
    assert model.estimate(collinear, BINARY).failure.tolist() == [Failure.COLLINEAR] * 2
    repeated = make_regression("y ~ x + z + I(2 * z)", family).estimate(
        make_batch(**columns), BINARY
    )
    assert_allclose(
        repeated.effect.se, model.estimate(make_batch(**columns), BINARY).effect.se, 1e-4
    )


def test_a_continuous_response_is_not_ordinal():
    data = make_batch(x=np.arange(99) % 2, y=np.arange(99))
    with pytest.raises(TruedagError, match="50 distinct values"):
        make_regression("y ~ x", "ordinal").fit(data)


def test_log_binomial_reaches_a_maximum_on_the_boundary():
    rng = np.random.default_rng(4)
    x = rng.random((40, 100))
    y = rng.random(x.shape) < np.exp(1.5 * (x - 1))
    fit = make_regression("y ~ x", "binomial", link="log").fit(make_batch(x=x, y=y))
    assert not fit.failure.any()
    assert not fit.diverging.any()
    assert 1 - 1e-4 < fit.mean.max() <= 1
    for i in np.argsort(fit.mean.max(1))[-12:]:
        ends = np.array([x[i].min(), x[i].max()])

        def compute_loss(values, i=i, ends=ends):
            eta = np.interp(x[i], ends, values)
            return -eta[y[i]].sum() - np.log1p(-np.exp(eta[~y[i]])).sum()

        expected = optimize.minimize(compute_loss, [-1, -0.5], bounds=[(-9, -1e-9)] * 2)
        assert fit.loglik[i] == pytest.approx(-expected.fun, abs=1e-4)


@pytest.mark.parametrize("cluster_count", [10, 40])
def test_gee_estimates_the_marginal_effect_and_covers(cluster_count):
    rng, clinic = np.random.default_rng(5), np.arange(25 * cluster_count) // 25
    u = rng.normal(0, 0.8, (600, cluster_count))[:, clinic]
    y = rng.logistic(size=u.shape) < -1 + 0.6 * (clinic % 2) + u
    data = replace(make_batch(x=clinic % 2, y=y, clinic=clinic), is_simulated=True)
    model = make_regression("y ~ x", "binomial", se="cluster(clinic)")
    truth = (special.expit(-0.4 + 0.8 * NODES) - special.expit(-1 + 0.8 * NODES)) @ NODE_WEIGHTS
    assert_unbiased_and_covering(fit_gee(model.fit(data)).summarize(BINARY), truth)


def test_gee_on_a_masked_float32_batch_equals_separate_fits():
    columns, _ = simulate_outcome("zip", (4, 200))
    mask, model = columns["z"] > -1, make_regression("y ~ x + z", "poisson", se="cluster(g)")
    data = make_batch(mask, **columns)
    together = fit_gee(model.fit(replace(data, is_simulated=True))).summarize(BINARY).effect
    for i, kept in enumerate(mask):
        rows = slice_batch(data, i, i + 1).columns
        rows = make_batch(**{name: values[:, kept] for name, values in rows.items()})
        alone = fit_gee(model.fit(rows)).summarize(BINARY).effect
        assert abs(together.value[i] - alone.value[0]) < 1e-3 * alone.se[0]
        assert together.se[i] == pytest.approx(alone.se[0], rel=1e-3)
