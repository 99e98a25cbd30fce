"""Matching, did, rd, mediation, missing values and learners beyond their textbook cases."""

import numpy as np
import pytest
from estimators.estimator_tools import (
    analyze_candidate,
    assert_recovers,
    build_estimator,
    build_model,
    get_error_message,
    get_fault_kinds,
    make_candidate,
)
from helpers.regression import make_batch, make_estimand
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression

from truedag.curves import CurveKind

MODIFIED = "z = e; x = L(0.7 * z); y = x * (1 + z) + z + e"
# E[z | x = 1] = 2 * 0.7 * E[logistic'(0.7 z)] by Stein's lemma, and by quadrature 0.3151.
ATT, ATC = 1.3151, 0.6849
PROPENSITY = {"propensity": "x ~ z"}
PANEL_EQUATIONS = (
    "u = e; w = e; start = ifelse(u + w > 0, ifelse(u > 0.5, 3, 4), 99); x = time >= start"
)
PANEL = {
    "groups": {"unit": {"size": 5, "series": True}},
    "nodes": {name: {"per": "unit"} for name in ("u", "w", "start")},
    "question": {"population": "x == 1"},
}
CUTOFF = {"question": {"population": "cutoff(r, 2)"}}
INDIRECT = {"effect": "natural_indirect", "mediator": "m"}
IMPUTE = {"missing": "impute"}


def make_missing(**conditions):
    return {"nodes": {k: {"missing": f"bernoulli(logistic({v}))"} for k, v in conditions.items()}}


RECOVERED = {
    "ipw_atc": (
        MODIFIED,
        make_candidate("ipw", **PROPENSITY),
        ATC,
        {"question": {"population": "x == 0"}},
    ),
    "aipw_att_with_a_wrong_propensity": (
        MODIFIED,
        make_candidate("aipw", "y ~ x * z", propensity="x ~ 1"),
        ATT,
        {"question": {"population": "x == 1"}},
    ),
    "matching_atc": (
        MODIFIED,
        make_candidate("matching", **PROPENSITY),
        ATC,
        {"question": {"population": "x == 0"}},
    ),
    "matching_ate_with_bias_correction": (
        MODIFIED,
        make_candidate("matching", "y ~ x * z", **PROPENSITY),
        1,
        {},
    ),
    "matching_on_a_binary_covariate": (
        "z = B(0.5); x = B(0.3 + 0.4 * z); y = B(0.2 + 0.2 * x + 0.3 * z)",
        make_candidate("matching", **PROPENSITY),
        0.2,
        {},
    ),
    **{
        f"{method}_with_an_exposure_of_2_or_5": (
            "z = e; x = 2 + 3 * bernoulli(logistic(0.5 * z)); y = x + z + e",
            make_candidate(method, **PROPENSITY),
            3,
            {"question": {"contrast": [2, 5]}},
        )
        for method in ("ipw", "aipw", "matching")
    },
    "did_with_conditional_trends": (
        f"{PANEL_EQUATIONS}; y = x + u + 0.5 * w * time + e",
        make_candidate("did", "y ~ x + w + C(unit) + C(time)", control="not_yet"),
        1,
        {**PANEL, "n": 1000},
    ),
    "did_in_an_unbalanced_panel": (
        f"{PANEL_EQUATIONS}; y = x + u + time + e",
        make_candidate("did"),
        1,
        {**PANEL, "nodes": PANEL["nodes"] | make_missing(y=-2)["nodes"]},
    ),
    "rd_below_the_cutoff_with_a_covariate": (
        "r = normal(1.5, 2); z = e; x = r < 2; y = 0.7 * x + sin(r) + 2 * z + 0.5 * e",
        make_candidate("rd", "y ~ x + z"),
        0.7,
        {**CUTOFF, "n": 1000},
    ),
    "rd_risk_ratio": (
        "r = uniform(0, 4); x = r >= 2; y = B(0.3 + 0.3 * x + 0.05 * (r - 2))",
        make_candidate("rd", bandwidth=1.5),
        np.log(2),
        {"question": {"population": "cutoff(r, 2)", "scale": "log_ratio"}, "n": 2000},
    ),
    "a_binary_mediator_and_outcome": (
        "x = B(0.5); m = B(0.2 + 0.5 * x); y = B(0.1 + 0.2 * x + 0.2 * m + 0.3 * x * m)",
        make_candidate("mediation", "y ~ x * m"),
        0.25,
        {"question": INDIRECT},
    ),
    "a_poisson_mediator": (
        # E[exp(b m)] = exp(mean (e^b - 1)), so the log ratio is 4 (e^0.2 - 1) for means 2 and 6.
        "x = B(0.5); m = poisson(2 + 4 * x); y = poisson(exp(0.2 * m))",
        make_candidate("mediation", "y ~ x + m"),
        4 * np.expm1(0.2),
        {"question": INDIRECT},
    ),
    "a_controlled_effect_by_weighting_the_mediator": (
        "x = B(0.5); l = x + e; m = L(0.5 * l); y = x + l + m + x * m + e",
        make_candidate("ipw", "y ~ x * m", propensity=["x ~ 1", "m ~ x + l"]),
        3,
        {"question": {"effect": "controlled_direct", "mediator": "m", "mediator_value": 1}},
    ),
    **{
        f"an_auxiliary_modifier_of_a_{name}_exposure": (
            f"x = {exposure}; a = e; y = x + x * a + a + e",
            {"formula": "y ~ x", "se": "hc3", **IMPUTE, "auxiliary": "a", "imputations": 5},
            1,
            make_missing(y="a - 1"),
        )
        for name, exposure in (("binary", "B(0.5)"), ("continuous", "e"))
    },
    "two_mediators_in_sequence": (
        "z = e; x = z + e; a = x + z + e; b = a + x + e; y = x + a + b + z + e",
        make_candidate(
            "mediation", "y ~ x + a + b + z", mediator_formula=["b ~ x + a + z", "a ~ x + z"]
        ),
        3,
        {"question": {**INDIRECT, "mediator": ["a", "b"]}},
    ),
    "a_front_door_of_two_mediators": (
        "u = e; x = L(u); a = B(0.2 + 0.5 * x); b = x + a + e; y = 2 * a + b + u + e",
        make_candidate("frontdoor", mediator=["a", "b"]),
        2.5,
        {"latent": "u"},
    ),
    "a_controlled_effect_by_regression": (
        "x = B(0.5); m = 1 + x + e; y = 0.5 * x + 0.6 * x * m + e",
        "y ~ x * m",
        1.7,
        {"question": {"effect": "controlled_direct", "mediator": "m", "mediator_value": 2}},
    ),
    "two_incomplete_variables": (
        "z = e; w = z + e; x = z + w + e; y = 0.5 * x + z + w + e",
        {"formula": "y ~ x + z + w", **IMPUTE, "imputations": 5},
        0.5,
        {**make_missing(z="0.3 * y - 1", w="0.3 * x - 1"), "n": 200},
    ),
    "an_incomplete_effect_modifier": (
        MODIFIED,
        {"formula": "y ~ x * z", **IMPUTE, "imputations": 5},
        1,
        make_missing(z="0.5 * y - 1"),
    ),
    "an_incomplete_factor": (
        'g = categorical(["a", "b", "c"], [0.3, 0.3, 0.4]); x = (g == "a") + e; '
        'y = x + (g == "a") - (g == "b") + e',
        {"formula": "y ~ x + g", **IMPUTE, "imputations": 5},
        1,
        {**make_missing(g="0.5 * y - 1"), "n": 300},
    ),
    "an_incomplete_count_with_an_auxiliary_variable": (
        "x = B(0.5); a = B(0.5); y = poisson(exp(1 + 0.5 * x + a))",
        {"formula": "y ~ x", "se": "hc3", **IMPUTE, "auxiliary": "a * x", "imputations": 5},
        0.5,
        {**make_missing(y="2 * a * x - 2"), "n": 300},
    ),
    "iv_with_missingness_weights": (
        "z = e; u = e; a = e; x = z + u + e; y = x + u + a + e",
        make_candidate("iv", instruments="z", missing="weight", auxiliary=["a"]),
        1,
        {**make_missing(y="0.5 * (a + z) - 1"), "latent": "u"},
    ),
}


@pytest.mark.parametrize("case", RECOVERED)
def test_recovers_the_truth(case):
    equations, candidate, truth, keys = RECOVERED[case]
    result = analyze_candidate(equations, candidate, replicates=600, **keys)
    assert result.valid
    assert_recovers(result, truth)


def test_imputing_a_confounder_of_an_event_time():
    """Normal draws given the time and the event indicator alone converge to -0.43."""
    result = analyze_candidate(
        "z = e; x = L(1.5 * z); y = weibull_ph(0.1 * exp(z - 0.5 * x), 1)",
        {"formula": "y ~ x + z", **IMPUTE, "imputations": 2},
        nodes={"z": {"missing": "bernoulli(0.5)"}, "y": {"censor": "uniform(0, 10)"}},
        n=10_000,
        replicates=30,
    )
    assert result.estimate == pytest.approx(-0.5, abs=0.04)


def test_a_caliper_drops_rows_without_a_match():
    loose, tight = (
        analyze_candidate(
            MODIFIED, make_candidate("matching", **PROPENSITY, caliper=caliper), replicates=20
        )
        for caliper in (10, 0.001)
    )
    assert tight.statistics["matched_share"] < 0.5
    assert loose.statistics["matched_share"] == 1


def test_the_att_needs_no_overlap_where_nobody_is_exposed():
    equations = "g = B(0.7); x = B(0.4 * g); y = x + g + e"
    candidate = make_candidate("ipw", propensity="x ~ g")
    ate, att = (
        analyze_candidate(equations, candidate, replicates=50, question=question)
        for question in ({}, {"population": "x == 1"})
    )
    assert "positivity" in get_fault_kinds(ate)
    assert get_fault_kinds(att) == set()


@pytest.mark.parametrize(("rare", "faults"), [(0.2, set()), (0.03, {"positivity"})])
def test_odds_weights_are_flagged_only_when_extreme(rare, faults):
    equations = f"g = B(0.5); x = B({rare} + {1 - 2 * rare} * g); y = x + g + e"
    candidate, question = make_candidate("ipw", propensity="x ~ g"), {"population": "x == 1"}
    result = analyze_candidate(equations, candidate, n=2000, replicates=30, question=question)
    assert get_fault_kinds(result) == faults


def test_the_mediators_model_needs_its_own_confounder():
    result = analyze_candidate(
        "z = e; x = z + e; m = x + z + e; y = x + m + e",
        make_candidate("mediation", "y ~ x + m + z", mediator_formula="m ~ x"),
        question=INDIRECT,
        replicates=50,
    )
    assert [(flag.kind, flag.nodes) for flag in result.faults] == [("confounding", ("z",))]


def test_a_linear_learner_gives_the_regression():
    x, z, noise = np.random.default_rng(1).normal(size=(3, 2, 50))
    batch = make_batch(x=x, z=z, y=x * z + noise)
    plain, learned = (
        build_estimator("regression", "y ~ x * z", learner=learner).estimate(batch, make_estimand())
        for learner in (None, LinearRegression())
    )
    assert learned.effect.value == pytest.approx(plain.effect.value)
    assert np.isnan(learned.effect.se).all()


@pytest.mark.parametrize(
    "learner",
    [LinearRegression(), LogisticRegression(), {"outcome": LinearRegression()}],
    ids=["regressor", "classifier", "outcome"],
)
def test_cross_fitted_aipw(learner):
    candidate = make_candidate("aipw", "y ~ x + z", **PROPENSITY, learner=learner)
    result = analyze_candidate(
        MODIFIED, candidate, replicates=30, question={"population": "x == 1"}
    )
    assert result.estimate == pytest.approx(ATT, abs=4 * result.bias_mcse)
    assert result.model_se == pytest.approx(result.empirical_se, rel=0.4)


def test_a_forest_is_cross_fitted_and_follows_the_seed():
    """A tree that saw its own rows would leave no residuals, and so too small an error."""
    learner = {"outcome": RandomForestRegressor(2, bootstrap=False)}
    candidate = make_candidate("aipw", "y ~ x + z", **PROPENSITY, learner=learner)
    first, second = (
        analyze_candidate("z = e; x = B(0.5); y = x + e", candidate, n=400, replicates=2)
        for _ in range(2)
    )
    assert first.estimate == second.estimate
    assert first.model_se == pytest.approx(np.sqrt(6 / 400), rel=0.25)


def test_a_function_may_return_an_interval():
    def estimate_with_interval(data):
        slope = np.polyfit(data["x"], data["y"], 1)[0]
        return slope, slope - 0.01, slope + 10

    result = analyze_candidate("x = e; y = x + e", estimate_with_interval, n=50, replicates=200)
    assert result.coverage == pytest.approx(0.53, abs=0.12)  # P(error < 0.01)


@pytest.mark.parametrize(
    ("case", "kind"),
    [
        ("ipw_atc", CurveKind.BALANCE),
        ("matching_atc", CurveKind.BALANCE),
        ("did_in_an_unbalanced_panel", CurveKind.EVENT_STUDY),
        ("rd_risk_ratio", CurveKind.DISCONTINUITY),
    ],
)
def test_curves_on_real_data(case, kind):
    equations, candidate, _, keys = RECOVERED[case]
    model = build_model(equations, candidates={"it": candidate}, **keys)
    curves = model.fit(model.sample(1000, seed=1))["it"].curves
    assert {curve.kind for curve in curves} == {kind}
    assert all(len(curve.x) == len(curve.y) > 0 for curve in curves)


@pytest.mark.parametrize(
    ("equations", "candidate", "keys", "message_part"),
    [
        (MODIFIED, make_candidate("rd"), {}, "cutoff"),
        (MODIFIED, make_candidate("did"), {}, "series"),
        (MODIFIED, make_candidate("mediation"), {}, "not the total effect"),
        (MODIFIED, {"formula": "y ~ x", "imputations": 5}, {}, '"impute"'),
        (MODIFIED, {"formula": "y ~ x", "auxiliary": "z"}, {}, '"impute"'),
        (MODIFIED, make_candidate("matching", **PROPENSITY, missing="weight"), {}, '"impute"'),
        (MODIFIED, {"formula": "y ~ x", "learner": LogisticRegression()}, {}, "classifier"),
        ("r = normal(2, 1); x = L(r); y = x + e", make_candidate("rd"), CUTOFF, "sharp"),
        (
            "r = normal(2, 1); x = r > 2; y = x + e",
            make_candidate("ipw", propensity="x ~ r"),
            CUTOFF,
            '"rd"',
        ),
        ("x = e; m = x + e; y = m + e", "y ~ x + m", {"question": INDIRECT}, '"mediation"'),
        (
            "u = e; w = e; start = u; x = B(0.5); y = x + e",
            make_candidate("did"),
            PANEL,
            "switches off",
        ),
    ],
)
def test_unsupported_input_raises(equations, candidate, keys, message_part):
    assert message_part in get_error_message(equations, candidate, **keys)
