"""Cox, Weibull and product-limit fits: against R's survival package and their definitions."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.r_records import (
    RECORDS,
    assert_terms_match,
    load_batch,
    load_frame,
    parametrize_records,
)
from helpers.regression import make_batch, make_estimand, make_regression
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate

from truedag.errors import TruedagError
from truedag.estimand.scale import Summary
from truedag.estimation.estimates import Failure
from truedag.estimation.inference.standardization import standardize_effect
from truedag.estimation.survival.product_limit import ProductLimit
from truedag.estimation.survival.risk_sets import EventTimes, RiskSets

HAZARD = make_estimand("0", "1", scale="log_ratio", conditional=True, summary=Summary.HAZARD)


def ask_risk(horizon, summary=Summary.RISK, outcome="y"):
    return replace(make_estimand("0", "1", summary=summary, time_horizon=horizon), outcome=outcome)


def simulate_cohort(replicate_count, row_count, seed=1):
    rng = np.random.default_rng(seed)
    z, noise = rng.normal(size=(2, replicate_count, row_count))
    x = (z + noise > 0) * 1.0
    times = (rng.exponential(size=z.shape) / (0.1 * np.exp(-0.5 * x + 0.7 * z))) ** (1 / 1.5)
    limits = np.minimum(rng.exponential(20, z.shape), 8)
    return {"x": x, "z": z, "y": np.minimum(times, limits), "d": times <= limits}


@parametrize_records("coxph")
def test_cox_matches_r(record):
    options, batch = record["options"], load_batch(record)
    keys = {"weights": options["weights"]} if "weights" in options else {}
    for ties, expected in {"efron": record, "breslow": record.get("breslow")}.items():
        if expected is None:
            continue
        fit = make_regression(record["formula"], ties=ties, **keys).fit(batch)
        if "diverging" in record:
            assert np.array(fit.names)[fit.diverging[0]].tolist() == record["diverging"]
            continue
        assert_terms_match(fit, fit.coef, expected["coef"])
        assert_terms_match(fit, fit.se, expected["se"])
        assert fit.loglik[0] == pytest.approx(expected["loglik"], rel=1e-9)
        if options["robust"]:
            se = f"cluster({options['cluster']})" if "cluster" in options else "hc3"
            fit = make_regression(record["formula"], ties=ties, se=se, **keys).fit(batch)
            assert_terms_match(fit, fit.se, expected["se_robust"])


@pytest.mark.parametrize("name", [name for name, record in RECORDS.items() if "zph" in record])
def test_the_proportional_hazards_test_matches_r(name):
    record = RECORDS[name]
    fit = make_regression(record["formula"]).fit(load_batch(record))
    for transform, expected in record["zph"].items():
        actual = fit.check_proportional_hazards(transform)
        assert actual.keys() == expected.keys()
        for term, test in expected.items():
            assert_allclose(np.ravel(actual[term]), [*test.values()], 1e-6, 1e-7)


@parametrize_records("survreg")
def test_parametric_models_match_r(record):
    fit = make_regression(record["formula"], record["options"]["dist"]).fit(load_batch(record))
    assert_terms_match(fit, -fit.coef * record["scale"], record["coef"])
    assert_allclose([fit.loglik[0], fit.aic[0]], [record["loglik"], record["aic"]], 1e-9)
    if shape := fit.parameters.get("shape"):
        assert 1 / shape.value[0] == pytest.approx(record["scale"])
        assert shape.se[0] / shape.value[0] == pytest.approx(record["se"]["Log(scale)"])
        # The delta method for R's coefficients, -beta / shape.
        for index, name in enumerate(record["coef"]):
            gradient = np.c_[-np.eye(1, len(fit.names), index), fit.coef[:, index] / shape.value]
            se = np.sqrt(fit.compute_variance(gradient / shape.value))
            assert se[0] == pytest.approx(record["se"][name])
    else:
        assert_terms_match(fit, fit.se, record["se"])


def test_a_standardized_risk_matches_r():
    record = RECORDS["cox_standardised"]
    fit = make_regression(record["formula"], ties="breslow").fit(load_batch(record))
    effect, _ = standardize_effect(fit, ask_risk(5, outcome="time"))
    assert effect.value[0] == pytest.approx(record["effect"]["estimate"])
    assert effect.se[0] == pytest.approx(record["effect"]["se_jackknife"], rel=0.05)


def assert_product_limit_matches(frame, times, horizon, expected, integrate=False):
    arm = frame["x"].to_numpy()[None]
    estimator = ProductLimit(replace(times, strata=arm))
    contributions, influence = estimator.estimate_risk(horizon, integrate=integrate)
    for level, values in expected["arms"].items():
        risk = horizon - values["rmst"] if integrate else values["risk"]
        assert contributions[arm == int(level)].sum() == pytest.approx(risk, rel=1e-9)
        assert np.linalg.norm(influence[arm == int(level)]) == pytest.approx(values["se"], rel=1e-9)


@pytest.mark.parametrize(
    ("name", "time"), [("kaplan_meier_ties", "year"), ("restricted_mean", "time")]
)
def test_kaplan_meier_matches_r(name, time):
    record = RECORDS[name]
    frame = load_frame(record)
    times = EventTimes(frame[time].to_numpy(float)[None], frame["event"].to_numpy(bool)[None])
    assert_product_limit_matches(frame, times, record["options"]["horizon"], record, time == "time")


@pytest.mark.parametrize(("cause", "other"), [("relapse", "death"), ("death", "relapse")])
def test_aalen_johansen_matches_r(cause, other):
    record = RECORDS["aalen_johansen"]
    frame = load_frame(record)
    status = frame["status"].to_numpy()[None]
    times = EventTimes(
        frame["first_time"].to_numpy()[None], status == cause, competing=status == other
    )
    assert_product_limit_matches(frame, times, 4, record["causes"][cause])


@settings(max_examples=60, derandomize=True)
@given(st.integers(0, 10_000), st.integers(1, 12), st.booleans(), st.booleans())
def test_risk_set_sums_equal_their_definition(seed, row_count, has_entry, has_strata):
    rng, shape = np.random.default_rng(seed), (2, row_count)
    start = rng.integers(0, 3, shape) * 1.0 if has_entry else None
    stop = rng.integers(1, 4, shape) + (start if has_entry else rng.integers(0, 2, shape) * 4e-16)
    strata = rng.integers(0, 3, shape) * has_strata
    event, values = rng.random(shape) < 0.7, rng.normal(size=shape)
    sets = RiskSets.from_event_times(
        EventTimes(stop, event, None, start, strata if has_strata else None)
    )
    at_risk = (
        (stop[:, None] >= stop[..., None])
        & (strata[:, None] == strata[..., None])
        & event[..., None]
    )
    if has_entry:
        at_risk &= start[:, None] < stop[..., None]
    totals = sets.unsort_rows(sets.sum_at_risk(sets.sort_rows(values)))
    assert_allclose(totals * event, np.einsum("rij,rj->ri", at_risk, values), atol=1e-12)
    totals = sets.unsort_rows(sets.sum_over_follow_up(sets.sort_rows(values * event)))
    assert_allclose(totals, np.einsum("rij,ri->rj", at_risk, values), atol=1e-12)


@pytest.mark.parametrize(
    ("family", "strata"),
    [("cox", ""), ("cox", " + strata(g)"), ("weibull", ""), ("exponential", "")],
)
@pytest.mark.parametrize("summary", [Summary.RISK, Summary.RESTRICTED_MEAN])
def test_the_robust_variance_is_the_infinitesimal_jackknife(family, strata, summary):
    columns, size = simulate_cohort(1, 40), 1e-6
    columns |= {"y": np.ceil(2 * columns["y"]), "g": np.arange(40) % 2, "a": np.arange(40) % 3 / 4}
    regression = make_regression(
        f"Surv(a, y, d) ~ x * z{strata}", family, se="hc3", weights="w", ties="breslow"
    )
    estimand = replace(ask_risk(9, summary), weighted=True)
    weights = np.vstack([np.ones(40), 1 + size * np.eye(40)])
    effect = regression.estimate(make_batch(**columns, w=weights), estimand).effect
    assert effect.se[0] == pytest.approx(
        np.linalg.norm(effect.value[1:] - effect.value[0]) / size, 1e-3
    )


@pytest.mark.parametrize(
    ("family", "strata"), [("cox", ""), ("cox", " + strata(g)"), ("weibull", "")]
)
def test_the_restricted_mean_is_the_integral_of_survival(family, strata):
    columns = simulate_cohort(1, 50) | {"g": np.arange(50) % 3}
    fit = make_regression(f"Surv(y, d) ~ x + z{strata}", family).fit(make_batch(**columns))

    def estimate_risk(time):
        return standardize_effect(fit, ask_risk(time))[0].value[0]

    if family == "cox":
        grid = np.unique(np.r_[np.minimum(columns["y"][0], 5), 5])
        expected = np.diff(grid) @ [*map(estimate_risk, grid[:-1])]
    else:
        expected = integrate.quad(estimate_risk, 0, 5, epsabs=1e-7)[0]
    assert standardize_effect(fit, ask_risk(5, Summary.RESTRICTED_MEAN))[0].value[
        0
    ] == pytest.approx(-expected, 1e-5)


@pytest.mark.parametrize("family", ["cox", "weibull"])
def test_after_equals_rows_split_by_hand(family):
    columns = {name: values[0] for name, values in simulate_cohort(1, 80).items()}
    onset = np.random.default_rng(2).exponential(4, 80)
    onset[:3], onset[3], onset[4:9] = 0, columns["y"][3], np.nan
    fit = make_regression("Surv(y, d) ~ after(s) * z", family).fit(make_batch(**columns, s=onset))
    rows = []
    for y, d, z, s in zip(columns["y"], columns["d"], columns["z"], onset, strict=True):
        rows += [(0, s, 0, 0, z), (s, y, d, 1, z)] if s < y else [(0, y, d, 0, z)]
    split = dict(zip("aydxz", np.transpose([row for row in rows if row[0] < row[1]]), strict=True))
    expected = make_regression("Surv(a, y, d) ~ x * z", family).fit(make_batch(**split))
    assert_allclose(fit.coef, expected.coef, 1e-7)
    assert_allclose(fit.se, expected.se, 1e-6)


@pytest.mark.parametrize("family", ["cox", "weibull", "exponential"])
def test_each_bad_replicate_fails_alone(family):
    columns, regression = simulate_cohort(5, 60), make_regression("Surv(y, d) ~ z + x", family)
    expected = regression.estimate(make_batch(**columns), HAZARD).effect.value
    columns["d"][1] = False
    columns["d"][2] &= columns["x"][2] == 0
    columns["x"][3] = 1
    for is_simulated in (False, True):
        actual = regression.estimate(
            replace(make_batch(**columns), is_simulated=is_simulated), HAZARD
        )
        assert [Failure(code).name for code in actual.failure] == [
            "NONE",
            "NO_EVENTS",
            "SEPARATION",
            "COLLINEAR",
            "NONE",
        ]
        assert_allclose(
            actual.effect.value[[0, 4]], expected[[0, 4]], atol=1e-3 * actual.effect.se[0]
        )


@pytest.mark.parametrize("family", ["cox", "weibull"])
def test_units_and_excluded_rows_change_nothing(family):
    columns, regression = simulate_cohort(3, 60), make_regression("Surv(y, d) ~ x + z", family)
    is_kept = np.arange(60) % 4 > 0
    expected = regression.estimate(
        make_batch(**{k: v[:, is_kept] for k, v in columns.items()}), ask_risk(4)
    ).effect
    columns |= {"z": np.where(is_kept, 1e5 + 10 * columns["z"], np.nan), "y": columns["y"] * 365}
    actual = regression.estimate(make_batch(**columns), ask_risk(4 * 365)).effect
    assert_allclose([actual.value, actual.se], [expected.value, expected.se], 1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": [3, -1, 2]}, "row 2, y is -1"),
        ({"a": [0, 0, 2]}, "row 3, y is 2, which is not after a"),
        ({"d": [1, 0, 9]}, "row 3, d is 9"),
        ({"d": [1, 2, 2]}, "1 or 2 in every row"),
    ],
)
def test_invalid_follow_up_is_refused_with_its_row(change, message):
    columns = {"a": [0, 0, 0], "y": [3, 1, 2], "d": [1, 0, 1], "x": [0, 1, 1]} | change
    with pytest.raises(TruedagError, match=message):
        make_regression("Surv(a, y, d) ~ x").fit(make_batch(**columns))
