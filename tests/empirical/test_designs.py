"""The estimands, designs and event times of a study, asked of a real table."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import truedag as td
from truedag.empirical.sensitivity import compute_e_values
from truedag.estimation.estimates import Estimate

REFERENCE = Path(__file__).parents[1] / "reference"
E = "normal(0, 1)"
QUESTION = {"exposure": "x", "outcome": "y"}
MODIFIED = {"z": E, "x": "bernoulli(logistic(z))", "y": f"x * (1 + z) + z + {E}"}
COHORT = {
    "z": E,
    "x": "bernoulli(logistic(z))",
    "y": {
        "equation": "weibull_ph(0.1 * exp(-0.5 * x + 0.7 * z), 1.5)",
        "censor": "min(exponential(20), 8)",
    },
}
GRAPH = "dag { x [exposure] y [outcome] z -> x -> y; z -> y }"


def fit_sample(nodes, candidate, *, n=4000, keys=None, **question):
    model = td.Model(nodes, question=QUESTION | question, **(keys or {}))
    return model.fit(model.sample(n, seed=1), candidates={"c": candidate}, seed=1)


def assert_estimates(candidate, truth):
    assert candidate.valid
    assert not candidate.faults
    assert abs(candidate.estimate - truth) < 3.5 * candidate.se


@pytest.mark.parametrize(
    ("candidate", "kind"),
    [
        ("y ~ x * z", None),
        ({"formula": "y ~ x", "method": "ipw", "propensity": "x ~ z"}, "balance"),
        ({"formula": "y ~ x", "method": "matching", "propensity": "x ~ z"}, "balance"),
    ],
)
def test_the_att(candidate, kind):
    result = fit_sample(MODIFIED, candidate, population="x == 1")
    assert_estimates(result["c"], 1.4132)  # 1 + E[z | x = 1], by quadrature
    assert result.record.estimand.name == "ATT"
    assert "ATT" in str(result)
    assert kind is None or result.plot(kind).axes


def test_a_population_without_rows_is_an_error():
    with pytest.raises(td.TruedagError, match="z > 50 has no rows"):
        fit_sample(MODIFIED, "y ~ x * z", n=100, population="z > 50")


def test_a_discontinuity():
    nodes = {"r": "uniform(-1, 1)", "x": "r >= 0", "y": f"r + x * (1 + 2 * r^2) + 0.5 * {E}"}
    result = fit_sample(nodes, {"formula": "y ~ x", "method": "rd"}, population="cutoff(r, 0)")
    assert_estimates(result["c"], 1)
    assert "The designs" in result.report()


def test_a_natural_effect():
    nodes = {"x": "bernoulli(0.5)", "m": f"1 + x + {E}", "y": f"0.5*x + 0.4*m + 0.6*x*m + {E}"}
    candidate = {"formula": "y ~ x * m", "method": "mediation", "mediator_formula": "m ~ x"}
    assert_estimates(fit_sample(nodes, candidate, effect="natural_direct", mediator="m")["c"], 1.1)


def test_difference_in_differences_on_shuffled_rows():
    nodes = {
        "start": {"equation": "categorical([3, 6, 99], [0.34, 0.33, 0.33])", "per": "unit"},
        "x": "time >= start",
        "y": f"0.02 * start + 0.2 * time + 2 * x + {E}",
    }
    groups = {"unit": {"size": 10, "series": True}}
    model = td.Model(nodes, groups=groups, question=QUESTION | {"population": "x == 1"})
    data, candidates = model.sample(2000, seed=1), {"c": {"formula": "y ~ x", "method": "did"}}
    result = model.fit(data.sample(frac=1, random_state=0), candidates=candidates)
    assert abs(result["c"].estimate - 2) < 3.5 * result["c"].se
    assert result["c"].estimate == pytest.approx(
        model.fit(data, candidates=candidates)["c"].estimate
    )
    assert result.plot("event_study").axes


def test_imputation_uses_the_incomplete_rows():
    nodes = {
        "z": {"equation": E, "missing": "bernoulli(logistic(y))"},
        "x": f"z + {E}",
        "y": f"0.5 * x + z + {E}",
    }
    candidate = fit_sample(nodes, {"formula": "y ~ x + z", "missing": "impute"})["c"]
    assert_estimates(candidate, 0.5)
    assert candidate.dropped == 0


@pytest.mark.parametrize(
    ("question", "truth"),
    [({}, -0.5), ({"horizon": 5}, -0.1501), ({"horizon": 5, "summary": "restricted_mean"}, 0.4872)],
)
def test_survival_estimands(question, truth):
    result = fit_sample(COHORT, "y ~ x + z", **question)
    assert_estimates(result["c"], truth)
    assert result["c"].family == "cox"
    assert result.plot("survival").axes


def test_a_bare_graph_takes_an_event_column_as_censoring():
    data = td.Model(COHORT).sample(4000, seed=1)
    assert_estimates(td.loads(GRAPH).fit(data, candidates={"c": "y ~ x + z"})["c"], -0.5)
    assert td.fit("y ~ x + z", data).coef.equals(td.fit("Surv(y, y_event) ~ x + z", data).coef)
    assert td.fit("y ~ x + z", data, family="gaussian").family == "gaussian"
    named = td.loads(GRAPH.replace("}", "; died }")).fit(
        data.rename(columns={"y_event": "died"}), candidates={"c": "Surv(y, died) ~ x + z"}
    )
    assert_estimates(named["c"], -0.5)
    at_horizon = td.loads(GRAPH).fit(data, candidates={"c": "y ~ x + z"}, horizon=5)
    assert_estimates(at_horizon["c"], -0.1501)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [("y", -1, "column y: the time is negative"), ("y_event", 3, "3 is not an event code")],
)
def test_invalid_event_times_name_the_row(column, value, message, tmp_path):
    model = td.Model(COHORT, question=QUESTION)
    data = model.sample(50, seed=1)
    data.loc[7, column] = value
    data.to_csv(path := tmp_path / "cohort.csv", index=False)
    for fit in (model.fit, lambda path: td.fit("Surv(y, y_event) ~ x", path)):
        with pytest.raises(td.TruedagError, match=f"row 9, .*{message}"):
            fit(path)


def test_a_stop_before_its_start_and_r_status_codes_are_refused():
    data = pd.DataFrame({"a": [0, 3, 1], "b": [2, 2, 4], "status": [1, 2, 2], "x": [0, 1, 1]})
    with pytest.raises(td.TruedagError, match="row 1, column b: the time is not after"):
        td.fit("Surv(a, b, status == 2) ~ x", data)
    with pytest.raises(td.TruedagError, match="2 is not an event code"):
        td.fit("Surv(b, status) ~ x", data.assign(status=[0, 1, 2]))
    with pytest.raises(td.TruedagError, match="no column time"):
        td.fit("Surv(time, status == 2) ~ x", data)
    with pytest.raises(td.TruedagError, match=r"Surv\(b, status == 2\)"):
        td.fit("Surv(b, status) ~ x", data)


def test_crossing_hazards_are_detected():
    data = td.Model({"x": "bernoulli(0.5)", "y": "weibull_ph(1, 1 + 2 * x)"}).sample(400, seed=1)
    fit = td.fit("Surv(y) ~ x", data)
    assert fit.proportional_hazards().loc["x", "p"] < 1e-6
    assert "not proportional" in str(fit)
    with pytest.raises(td.TruedagError, match="cox family"):
        fit.predict()


@pytest.mark.parametrize("scale", ["difference", "log_odds"])
def test_aggregated_rows_give_the_estimate_of_individual_rows(scale):
    cells = pd.DataFrame(
        {"x": [0, 1, 0, 1], "z": [0, 0, 1, 1], "y": [200, 220, 20, 10], "no": [800, 780, 80, 90]}
    )
    rows = pd.concat(
        cells.loc[cells.index.repeat(cells[count])].assign(y=value)
        for count, value in (("y", 1), ("no", 0))
    )
    graph = td.loads(GRAPH.replace("}", "; no }"))
    expected = graph.fit(rows, candidates={"c": "y ~ x * z"}, scale=scale)["c"]
    actual = graph.fit(cells, candidates={"c": "cbind(y, no) ~ x * z"}, scale=scale)["c"]
    assert (actual.estimate, actual.se) == pytest.approx((expected.estimate, expected.se), rel=1e-3)


def test_a_misclassified_outcome_is_flagged():
    nodes = {
        "x": "bernoulli(0.5)",
        "y": {"equation": "bernoulli(0.2 + 0.3 * x)", "latent": True},
        "reported": {"equation": "bernoulli(ifelse(y == 1, 0.8, 0.1))", "measures": "y"},
    }
    faults = fit_sample(nodes, "reported ~ x", n=200)["c"].faults
    assert [flag.kind for flag in faults] == ["measurement_error"]


def test_robustness_values_match_r():
    """The values are those of the definition, evaluated on an `lm` fit in R."""
    graph = td.loads("dag { x [exposure] y [outcome] {z age smoker} -> {x y}; x -> y }")
    candidates = {"c": "y ~ x + z + age + smoker"}
    result = graph.fit(REFERENCE / "designs/observational.csv", candidates=candidates)["c"]
    actual = result.partial_r2, result.robustness_value, result.robustness_value_limit
    assert actual == pytest.approx((0.0454906213037339, 0.1957759589759, 0.112362833806628), 1e-8)


@pytest.mark.parametrize(
    ("value", "se", "expected"),
    [
        (0.354032690281978, 0.0966671020312949, (2.2027852464193, 1.63810575692665)),
        (-0.133317868735666, 0.119626801882145, (1.54628584289495, 1)),
    ],
)
def test_e_values_match_r(value, se, expected):
    result = compute_e_values(Estimate(np.array([value]), np.array([se]), None), "risk", 0.5)
    assert (result.e_value, result.e_value_limit) == pytest.approx(expected, 1e-6)


def test_the_e_value_of_a_modified_poisson_fit_matches_r():
    path = REFERENCE / "families/outcomes.csv"
    result = td.fit("relapsed ~ x + z + region", path, family="poisson", se="hc3").sensitivity("x")
    assert result["e_value"] == pytest.approx(2.2027852464193, 1e-6)
    assert result["e_value_limit"] == pytest.approx(1.63810575692665, 0.01)  # R's errors are HC0


def test_a_confounder_at_the_robustness_value_removes_the_estimate():
    """By the omitted-variable formula, bias = se * sqrt(df * r2_y * r2_x / (1 - r2_x))."""
    model = td.Model(MODIFIED, question=QUESTION)
    data = model.sample(300, seed=1)
    reference = smf.ols("y ~ x + z", data).fit()
    value = model.fit(data, candidates={"c": {"formula": "y ~ x + z", "se": "hc3"}})[
        "c"
    ].robustness_value
    bias = reference.bse["x"] * math.sqrt(reference.df_resid * value**2 / (1 - value))
    assert bias == pytest.approx(reference.params["x"])
    assert td.fit("y ~ x + z", data).sensitivity("x")["robustness_value"] == pytest.approx(value)


def test_a_risk_difference_gets_the_e_value_of_its_risk_ratio():
    data = pd.DataFrame(
        {"x": [0] * 100 + [1] * 100, "y": [1] * 20 + [0] * 80 + [1] * 40 + [0] * 60}
    )
    result = td.loads("dag { x [exposure] y [outcome] x -> y }").fit(
        data, candidates={"c": "y ~ x"}
    )
    assert result["c"].e_value == pytest.approx(2 + math.sqrt(2), 1e-4)
    odds_ratio = (40 / 60) / (20 / 80)
    root = math.sqrt(odds_ratio)  # as the outcome is common
    assert td.fit("y ~ x", data).sensitivity("x")["e_value"] == pytest.approx(
        root + math.sqrt(root * (root - 1)), 1e-4
    )


def test_a_glmm_predicts_the_mean_over_groups():
    nodes = {
        "u": {"equation": "normal(0, 0.8)", "per": "g", "latent": True},
        "y": "poisson(exp(1 + u))",
    }
    fit = td.fit(
        "y ~ (1 | g)",
        td.Model(nodes, groups={"g": {"size": 10}}).sample(1000, seed=1),
        family="poisson",
    )
    expected = math.exp(fit.coef["Intercept"] + fit.parameters["sd(Intercept | g)"] ** 2 / 2)
    assert fit.predict()["mean"].iloc[0] == pytest.approx(expected)


@pytest.mark.parametrize(("family", "term"), [("ordinal", "0|1"), ("zip", "zero_Intercept")])
def test_thresholds_and_zero_terms_are_in_the_table(family, term):
    nodes = {"x": E, "y": "bernoulli(0.7) * min(poisson(exp(0.5 + 0.3 * x)), 5)"}
    fit = td.fit("y ~ x", td.Model(nodes).sample(500, seed=1), family=family)
    assert fit.table.loc[term, "se"] > 0
    assert fit.intervals(terms=[term]).loc[term, "low"] == pytest.approx(fit.table.loc[term, "low"])
    assert fit.covariance.loc["x", "x"] == pytest.approx(fit.se["x"] ** 2)


def fit_lesson(name):
    model = td.load(name)
    return model.fit(model.sample(seed=1))


def test_a_mixed_model_without_the_assigned_group_undercovers():
    result = fit_lesson("subjects_and_items")
    faults = {c.name: [(flag.kind, flag.nodes) for flag in c.faults] for c in result.candidates}
    assert faults == {"subjects_only": [("undercoverage", ("item",))], "crossed": []}


@pytest.mark.parametrize(
    ("lesson", "is_staggered"), [("staggered_adoption", True), ("difference_in_differences", False)]
)
def test_two_way_fixed_effects_are_noted_under_staggered_adoption(lesson, is_staggered):
    result = fit_lesson(lesson)
    assert "trends are parallel, two_way estimates" in result.record.advice
    flags = result["two_way"].flags
    assert any("already treated" in flag.message for flag in flags) == is_staggered


@pytest.mark.parametrize("lesson", ["informative_censoring", "competing_risks"])
def test_censoring_is_not_a_missing_edge(lesson):
    model = td.load(lesson)
    result = model.test(model.sample(seed=1))
    assert result.untested
    assert not result.rejected


def test_an_ordinal_response_needs_an_order():
    levels = ["low", "mid", "high"]
    data = pd.DataFrame({"y": levels * 4 + ["high"] * 3, "x": np.arange(15.0)})
    with pytest.raises(td.TruedagError, match="order of the levels of y"):
        td.fit("y ~ x", data, family="ordinal")
    ordered = td.fit("y ~ x", data.assign(y=pd.Categorical(data.y, levels)), family="ordinal")
    coded = td.fit("y ~ x", data.assign(y=data.y.map(levels.index)), family="ordinal")
    assert ordered.coef["x"] == pytest.approx(coded.coef["x"])


def test_the_default_contrast_of_a_rating_stays_on_its_scale():
    data = pd.DataFrame({"x": [1, 2, 3, 4, 5] * 4, "z": np.repeat([0.5, 1, 2, 4], 5)})
    result = td.loads(GRAPH).fit(
        data.assign(y=data.x**2 + data.z**2), candidates={"c": "y ~ C(x) + z"}
    )
    low, high = map(float, result.record.estimand.contrast)
    assert 1 <= low < high <= 5
    assert result["c"].estimate == pytest.approx(high**2 - low**2)
