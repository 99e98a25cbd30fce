"""The estimators of study designs on fixed data, against the records in tests/reference/designs."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from estimators.estimator_tools import build_estimator
from helpers.reference_fits import make_batch_from_dataframe
from helpers.regression import make_batch, make_estimand, make_regression

import truedag as td
from truedag.estimation.estimates import compute_interval
from truedag.estimators.missing.imputation import pool_estimates
from truedag.estimators.weighting.matching import match_nearest

DIRECTORY = Path(__file__).parents[1] / "reference" / "designs"
RECORDS = json.loads((DIRECTORY / "records.json").read_text("utf-8"))
PROPENSITY = "x ~ z + age + smoker"


def load_data(record_id):
    return pd.read_csv(DIRECTORY / RECORDS[record_id]["data"])


def fit_observational(candidate, **question):
    nodes = {
        "z": "normal(0, 1)",
        "age": "normal(45, 10)",
        "smoker": "bernoulli(0.3)",
        "x": "bernoulli(logistic(z + age / 50 + smoker))",
        "m": "normal(x + z + age + smoker, 1)",
        "y": "normal(x * m + z + age + smoker, 1)",
    }
    question = {"exposure": "x", "outcome": "y", **question}
    model = td.Model(nodes, question=question, candidates={"it": candidate})
    return model.fit(load_data("matching_att"))["it"]


def test_matching_agrees_with_matchit():
    expected = RECORDS["matching_att"]
    candidate = {"formula": "y ~ x", "method": "matching", "propensity": PROPENSITY}
    actual = fit_observational(candidate, population="x == 1")
    assert actual.estimate == pytest.approx(expected["effect"]["estimate"], rel=1e-6)
    for stage in ("smd_before", "smd_after"):
        differences = {name: actual.statistics[f"{stage}:{name}"] for name in expected[stage]}
        assert differences == pytest.approx(expected[stage], abs=1e-6)
    # R's error takes the score as known and the variance as constant.
    assert actual.se == pytest.approx(expected["effect"]["se_abadie_imbens"], rel=0.25)


@pytest.mark.parametrize("caliper", [1, 0.01])
def test_matches_agree_with_an_exhaustive_search(caliper):
    rng = np.random.default_rng(1)
    scores = rng.random(40)[rng.integers(40, size=(5, 60))]  # with ties
    is_exposed, is_eligible = rng.random((2, 5, 60)) < np.reshape([0.4, 0.9], (2, 1, 1))
    is_exposed[4] = True  # a replicate without controls
    is_target = is_eligible & (rng.random((5, 60)) < 0.7)
    targets, uses = np.zeros((2, 5, 60))
    for i, j in zip(*np.nonzero(is_target), strict=True):
        is_donor = is_eligible[i] & (is_exposed[i] != is_exposed[i, j])
        distances = np.where(is_donor, np.abs(scores[i] - scores[i, j]), np.inf)
        if distances.min() <= caliper:
            targets[i, j] = 1
            uses[i] += (distances == distances.min()) / np.sum(distances == distances.min())
    actual = match_nearest(scores, is_exposed, is_target, is_eligible, np.full(5, caliper))
    np.testing.assert_allclose(actual, [targets, uses])


def test_att_weights_agree_with_m_estimation():
    expected = RECORDS["weights_att"]["effect"]
    candidate = {"formula": "y ~ x", "method": "ipw", "propensity": PROPENSITY}
    actual = fit_observational(candidate, population="x == 1")
    assert actual.estimate == pytest.approx(expected["estimate"], rel=1e-6)
    assert 1 < actual.se / expected["se_m_estimation"] < 1.12  # HC3 against HC0


@pytest.mark.parametrize(
    ("question", "name"),
    [
        ({"effect": "natural_direct"}, "pure_direct"),
        ({"effect": "natural_indirect"}, "total_indirect"),
        ({"effect": "controlled_direct", "mediator_value": 1}, "controlled_direct"),
    ],
)
def test_mediation_agrees_with_the_closed_form(question, name):
    record = RECORDS["mediation_interaction"]
    candidate = {
        "formula": record["formula"],
        "method": "mediation",
        "mediator_formula": record["options"]["mediator_formula"],
    }
    actual, expected = (
        fit_observational(candidate, mediator="m", **question),
        record["effects"][name],
    )
    assert actual.estimate == pytest.approx(expected["estimate"], rel=1e-6)
    # R takes the covariates' means as fixed, and the mediator's variance as constant.
    assert actual.se == pytest.approx(
        expected["se"], rel=1e-6 if "mediator_value" in question else 0.03
    )


def test_did_agrees_with_callaway_and_santanna():
    expected = RECORDS["callaway_santanna"]
    data = load_data("callaway_santanna").rename(columns={"period": "time", "treated": "x"})
    model = td.Model(
        {"x": "bernoulli(0.5)", "y": "normal(x, 1)"},
        groups={"unit": {"size": 8, "series": True}},
        question={"exposure": "x", "outcome": "y", "population": "x == 1"},
        candidates={"it": {"formula": "y ~ x", "method": "did"}},
    )
    actual = model.fit(data.sample(frac=1, random_state=1))["it"]
    assert {"estimate": actual.estimate, "se": actual.se} == pytest.approx(expected["effect"])
    terms = {term.term: (term.estimate, term.se) for term in actual.terms}
    assert terms == {
        f"event_time({row['event_time']})": pytest.approx((row["estimate"], row["se"]))
        for row in expected["event_time"]
    }


def test_rd_agrees_with_a_kernel_weighted_regression():
    expected = RECORDS["discontinuity_local_linear"]
    data = load_data("discontinuity_local_linear").assign(x=lambda rows: 1 * (rows.score >= 50))
    model = td.Model(
        {"score": "uniform(0, 100)", "x": "score >= 50", "y": "normal(x + score, 1)"},
        question={"exposure": "x", "outcome": "y", "population": "cutoff(score, 50)"},
        candidates={"it": {"formula": "y ~ x", "method": "rd", "bandwidth": 12}},
    )
    actual = model.fit(data)["it"]
    assert actual.estimate == pytest.approx(expected["effect"]["estimate"], rel=1e-8)
    assert actual.se == pytest.approx(expected["effect"]["se_hc3"], rel=1e-8)
    assert actual.rows == expected["n"]


def test_pooling_agrees_with_mice():
    expected, data = RECORDS["rubin_linear"], load_data("rubin_linear")
    data = data.sort_values(["imputation", "id"])
    batch = make_batch(**{name: data[name].to_numpy().reshape(10, -1) for name in "xzy"})
    pooled = pool_estimates(make_regression("y ~ x + z").estimate(batch, None, ["x", "z"]), 10)
    for name, estimate in pooled.terms.items():
        actual = np.ravel([estimate.value, estimate.se, estimate.df, *compute_interval(estimate)])
        numbers = [
            *(expected[key][name] for key in ("coef", "se", "df")),
            *expected["conf_int"][name],
        ]
        assert actual == pytest.approx(numbers, rel=1e-6)


def test_imputation_changes_nothing_in_complete_data():
    batch = make_batch_from_dataframe(load_data("matching_att"))
    plain, imputed = (
        build_estimator("regression", "y ~ x + z", missing=missing).estimate(batch, make_estimand())
        for missing in ("drop", "impute")
    )
    assert imputed.effect.value == pytest.approx(plain.effect.value)
    assert imputed.effect.se == pytest.approx(plain.effect.se)
