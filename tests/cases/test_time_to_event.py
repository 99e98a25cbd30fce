"""Event times: truths by algebra or quadrature, and limits from a million rows in R."""

import numpy as np
import pytest
from helpers.models import (
    assert_converges_to,
    assert_sound,
    assert_truth,
    build_model,
    get_fault_kinds,
    get_flag_kinds,
    run_study,
)
from helpers.r_records import RECORDS, load_frame
from scipy import stats

import truedag as td

COHORT = "x = L(z); y = weibull_ph(0.1*exp(-0.5*x + 0.7*z), 1.5)"
CENSORED = {"y": {"censor": "min(exponential(20), 8)"}}
KAPLAN_MEIER = {"formula": "y ~ x", "method": "kaplan_meier"}


def analyze_candidates(text, keys, candidates, n=500, **question):
    model = build_model(text, keys=keys, question=question)
    result = model.analyze(n, 500, candidates={f"c{i}": one for i, one in enumerate(candidates)})
    return result, *result.candidates


def test_the_hazard_ratio_needs_the_confounder():
    result, adjusted, crude = run_study(COHORT, "y ~ x + z", "y ~ x", keys=CENSORED)
    assert_truth(result, -0.5)
    assert_sound(adjusted)
    assert crude.estimate == pytest.approx(0.065, abs=0.02)
    assert get_fault_kinds(crude) == {"confounding"}


@pytest.mark.parametrize(("summary", "truth"), [("risk", -0.1501), ("restricted_mean", 0.4872)])
def test_every_survival_estimator_is_standardized(summary, truth):
    candidates = [
        "y ~ x + z",
        {"formula": "y ~ x + z", "family": "weibull"},
        KAPLAN_MEIER | {"propensity": "x ~ z"},
        {"formula": "y ~ x + z", "family": "gaussian"},
    ]
    result, *sound, least_squares = analyze_candidates(
        COHORT, CENSORED, candidates, horizon=5, summary=summary
    )
    assert_truth(result, truth)
    for candidate in sound:
        assert_sound(candidate)
    assert "censoring" in get_fault_kinds(least_squares)


def test_the_risk_ratio_among_the_treated():
    candidates = ["y ~ x + z", KAPLAN_MEIER | {"propensity": "x ~ z"}]
    result, *sound = analyze_candidates(
        COHORT, CENSORED, candidates, horizon=3, scale="log_ratio", population="x == 1"
    )
    z = np.linspace(-7, 7, 1001)
    weights = stats.norm.pdf(z) * stats.logistic.cdf(z)
    low, high = (weights @ -np.expm1(-0.1 * 3**1.5 * np.exp(b + 0.7 * z)) for b in (0, -0.5))
    assert_truth(result, np.log(high / low))
    for candidate in sound:
        assert_sound(candidate)


def test_noncollapsibility_is_not_called_confounding():
    text = "x = B(0.5); y = weibull_ph(0.1*exp(-0.5*x + z), 1.5)"
    result, crude = run_study(text, "y ~ x", keys={"y": {"censor": "8"}})
    assert_truth(result, -0.5)
    assert_converges_to(crude, -0.351, "noncollapsible")


def test_informative_censoring_names_its_path():
    keys = {"y": {"censor": "ifelse(x, weibull_ph(0.3*exp(z), 1), 100)"}}
    text = "x = B(0.5); y = weibull_ph(0.2*exp(z), 1)"
    result, curves, cox = analyze_candidates(text, keys, [KAPLAN_MEIER, "y ~ x + z"], horizon=5)
    assert_truth(result, 0)
    assert_converges_to(curves, -0.112, "censoring", rel=0.03)
    assert "z" in curves.faults[0].path.split()
    assert_sound(cox)


def test_a_competing_event_is_not_censoring():
    text = "x = B(0.5); c = weibull_ph(0.1 + 0.2*x, 1); y = weibull_ph(0.1, 1)"
    censoring = KAPLAN_MEIER | {"formula": "Surv(y, y_event == 1) ~ x"}
    result, incidence, *naive = analyze_candidates(
        text, {"y": {"competing": "c"}}, [KAPLAN_MEIER, censoring, "y ~ x"], horizon=5
    )
    assert_truth(result, -0.0999)
    assert_sound(incidence)
    for candidate in naive:
        assert_converges_to(candidate, 0, "censoring")


def test_immortal_time_is_repaired_by_a_time_varying_exposure():
    text = "x = weibull_ph(0.3, 1); y = weibull_ph(0.2 * exp(0 * x), 1)"
    result, ever = analyze_candidates(text, {"x": {"onset": "y"}, "y": {"censor": "10"}}, ["y ~ x"])
    assert_truth(result, 0)
    assert_converges_to(ever, -1.41, "immortal_time")
    assert "after(x_time)" in result.record.suggestion.candidate["formula"]
    assert_sound(result.record.suggestion)


def test_delayed_entry_is_allowed_for():
    text = "x = B(0.5); y = weibull_ph(0.1*exp(-0.5*x), 1.5)"
    keys = {"y": {"censor": "9", "entry": "max(uniform(-1, 3), 0)"}}
    _, cox, curves, ignored = analyze_candidates(
        text, keys, ["y ~ x", KAPLAN_MEIER, "Surv(y, y_event) ~ x"], horizon=3
    )
    assert_sound(cox)
    assert_sound(curves)
    assert ignored.faults


def test_a_horizon_beyond_the_follow_up_is_flagged():
    candidates = [
        "y ~ x + z",
        KAPLAN_MEIER | {"propensity": "x ~ z"},
        {"formula": "y ~ x + z", "family": "weibull"},
    ]
    _, *carried_forward, weibull = analyze_candidates(
        COHORT, {"y": {"censor": "3"}}, candidates, horizon=12
    )
    for candidate in carried_forward:
        assert "extrapolation" in get_fault_kinds(candidate)
    assert get_flag_kinds(weibull) == {"extrapolation"}
    assert not weibull.faults


def test_the_sample_size_agrees_with_schoenfelds_formula():
    model = build_model(
        "x = B(0.5); y = weibull_ph(0.2*exp(-0.4*x), 1)", keys={"y": {"censor": "5"}}
    )
    (size,) = model.power(n=300, replicates=3000, candidates=["y ~ x"]).candidates
    events = 4 * (stats.norm.ppf(0.975) + stats.norm.ppf(0.8)) ** 2 / 0.4**2
    assert size.events == pytest.approx(events, rel=0.07)
    assert size.n == pytest.approx(events / np.mean(-np.expm1(-np.exp([0, -0.4]))), rel=0.07)


LESSONS = {
    "survival": {"crude": "confounding", "cox": "sound", "weibull": "sound", "weighted": "sound"},
    "informative_censoring": {"kaplan_meier": "censoring", "cox": "sound"},
    "hazard_ratio": {"unadjusted": "noncollapsible", "adjusted": "sound"},
    "competing_risks": {"aalen_johansen": "sound", "death_as_censoring": "censoring"},
    "immortal_time": {"ever_treated": "immortal_time", "time_varying": "sound"},
}


@pytest.mark.parametrize("name", LESSONS)
def test_each_lesson_shows_what_it_describes(name):
    result = td.load(name).analyze(replicates=300)
    assert {candidate.name: candidate.verdict for candidate in result.candidates} == LESSONS[name]


def test_a_risk_before_the_first_entry_is_flagged():
    keys = {"y": {"censor": "12", "entry": "uniform(2, 5)"}}
    text = "x = B(0.5); y = weibull_ph(0.2*exp(-x), 1)"
    _, cox, curves = analyze_candidates(text, keys, ["y ~ x", KAPLAN_MEIER], horizon=4)
    assert get_fault_kinds(cox) == get_fault_kinds(curves) == {"extrapolation"}


@pytest.mark.parametrize(
    "candidate",
    [
        "y ~ x + z",
        {"formula": "y ~ x + z", "family": "weibull"},
        KAPLAN_MEIER | {"propensity": "x ~ z"},
    ],
)
def test_the_curves_follow_the_true_survival(candidate):
    model = build_model(
        COHORT, keys=CENSORED, question={"horizon": 5}, candidates={"it": candidate}
    )
    z = np.linspace(-7, 7, 201)
    simulated = model.analyze(500, 100)["it"].curves
    fitted = model.fit(model.sample(n=30_000))["it"].curves
    for curves in (simulated, fitted):
        for curve, coefficient in zip(curves[:2], (0, -0.5), strict=True):
            cumulative = np.outer(np.power(curve.x, 1.5), 0.1 * np.exp(coefficient + 0.7 * z))
            expected = np.average(np.exp(-cumulative), 1, stats.norm.pdf(z))
            assert curve.y == pytest.approx(expected, abs=0.02)
            assert curve.low[-1] < curve.y[-1] < curve.high[-1]


@pytest.mark.parametrize(
    ("name", "question"),
    [
        ("kaplan_meier_ties", {"outcome": "year"}),
        ("restricted_mean", {"outcome": "time", "summary": "restricted_mean"}),
    ],
)
def test_a_real_table_gives_the_effect_of_r(name, question):
    record, outcome = RECORDS[name], question["outcome"]
    frame = load_frame(record).rename(columns={outcome: "y", "event": "y_event"})
    question = question | {"outcome": "y", "horizon": record["options"]["horizon"]}
    model = build_model(
        "x = B(0.5); y = weibull_ph(exp(x), 1)",
        keys=CENSORED,
        question=question,
        candidates={"it": KAPLAN_MEIER},
    )
    fit = model.fit(frame)["it"]
    assert [fit.estimate, fit.se] == pytest.approx(
        [record["effect"]["estimate"], record["effect"]["se"]]
    )
