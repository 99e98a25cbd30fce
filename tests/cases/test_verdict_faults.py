"""Inputs on which a naive verdict or recommendation is wrong. Expected values are by algebra."""

import math
from pathlib import Path

import pytest
from helpers.models import build_model, get_fault_kinds, join_messages
from scipy import stats

import truedag as td

INPUTS = Path(__file__).parent / "verdict_inputs"
KEPT_EFFECT = stats.norm.pdf(-0.3) / stats.norm.sf(-0.3) - 0.4


def load_input(name):
    return td.load(INPUTS / f"{name}.toml")


def analyze_input(name, replicates=300, **question):
    return load_input(name).analyze(replicates=replicates, **question)


def assert_estimates(candidate, value):
    assert candidate.estimate == pytest.approx(value, abs=4.5 * candidate.bias_mcse + 1e-3)


@pytest.mark.parametrize(
    ("name", "candidate", "truth"),
    [
        ("calendar_term", "c1", 0.5),
        ("case_control_adjust_disagrees", "crude", 1),
        ("cluster_se_fixed_effects", "clustered", 0.15),
        ("contrast_outside_support", "none", 0.5),
        ("difference_in_differences", "none", 0.5),
        ("direct_derived_outcome", "c1", 0.3),
        ("dummy_nodes", "c1", 0.5),
        ("exact_sums", "c1", 0.5),
        ("exposure_as_interaction", "textbook", 1),
        ("ipw_exposure_coded_1_2", "weighted", 1),
        ("select_by_named_condition", "c1", 0.5),
        ("select_fixes_confounder", "c1", 1),
    ],
)
def test_a_sound_candidate_is_called_sound(name, candidate, truth):
    result = analyze_input(name)
    assert result.truth.value == pytest.approx(truth, abs=0.005)
    assert result[candidate].verdict == "sound"
    assert result.suggestion is None


@pytest.mark.parametrize(
    ("name", "candidate", "kind", "estimate"),
    [
        ("averaged_measurements", "average", "measurement_error", 1 / 3),
        ("fit_misclassified_outcome", "none", "measurement_error", 0.21),
        ("fixed_effects_dropout", "c1", "selection", 1 / math.sqrt(math.pi)),
        ("try_more_rows", "c1", "misspecified", 0.41),
    ],
)
def test_a_bias_gets_its_cause(name, candidate, kind, estimate):
    result = analyze_input(name)
    assert get_fault_kinds(result[candidate]) == {kind}
    assert_estimates(result[candidate], estimate)
    assert result.recommended is None
    assert "more rows" not in result.advice


@pytest.mark.parametrize(
    ("name", "keys", "truth"),
    [
        ("unverified_use", {"formula": "y ~ x * z"}, 0.2),
        ("where_not_removed", {"formula": "y ~ x"}, 1),
        (
            "frontdoor_two_mediators",
            {"formula": "Y ~ X", "method": "frontdoor", "mediator": ["A", "B"]},
            3,
        ),
    ],
)
def test_the_suggestion_estimates_the_truth(name, keys, truth):
    result = analyze_input(name)
    assert (result.suggestion.candidate, result.suggestion.verdict) == (keys, "sound")
    assert_estimates(result.suggestion, truth)
    assert result.advice.startswith(f"Use: {keys['formula']}")
    assert result.recommended is None


def test_a_chance_deviation_is_retested():
    result = load_input("chance_bias").analyze()
    assert abs(result["a"].bias) > 3.5 * result["a"].bias_mcse
    assert (result["a"].verdict, result["a"].limit) == ("sound", None)


def test_clustered_errors_ignore_nested_fixed_effects():
    assert analyze_input("cluster_se_fixed_effects")["clustered"].model_se == pytest.approx(
        math.sqrt(2 / 1000), rel=0.02
    )


def test_the_effect_in_the_kept_rows_is_computed():
    result = analyze_input(
        "effect_in_kept_rows", 1000, candidates={"additive": "y ~ x + z", "right": "y ~ x * z"}
    )
    assert get_fault_kinds(result["additive"]) == {"selection", "misspecified"}
    assert get_fault_kinds(result["right"]) == {"selection"}
    assert_estimates(result["right"], KEPT_EFFECT)
    assert f"{KEPT_EFFECT:.3f}"[:4] in join_messages(result["additive"])
    assert result.suggestion is None
    assert 'population = "z > -0.3"' in result.advice


def test_a_remedy_keeps_clustered_errors():
    result = analyze_input("hc3_replaces_cluster", 500)
    assert "weights" in join_messages(result["c1"])
    assert "hc3" not in join_messages(result["c1"])
    keys = result.suggestion.candidate
    assert keys.get("se") == "cluster(g)" or "| g)" in keys["formula"]


def test_confounding_does_not_hide_clustering():
    result = analyze_input("masked_fault", candidates={"c1": "y ~ x"})
    assert get_fault_kinds(result["c1"]) == {"confounding", "undercoverage"}
    assert result.suggestion.adjusted == ("z",)
    assert result.suggestion.coverage > 0.9


def test_a_determined_exposure_gets_no_recommendation():
    result = analyze_input("unverified_use_positivity")
    assert (result.recommended, result.suggestion) == (None, None)
    assert "Positivity" in result.advice


def test_an_offset_estimates_the_rate_ratio():
    assert analyze_input("person_time_offset")["rate"].matches == "direct effect"
    conditional = analyze_input("person_time_offset", conditional=True)
    assert conditional.truth.value == pytest.approx(-0.5, abs=1e-3)
    assert conditional["rate"].verdict == "sound"


def test_an_unused_param_is_reported():
    assert any("unused" in note for note in analyze_input("unused_param").notes)


def test_power_reaches_its_target():
    result = load_input("power_below_target").power(replicates=500)
    assert result["robust"].power >= 0.8
    assert result["robust"].n >= 1_110


def test_power_reports_the_truth_at_its_answer():
    result = load_input("power_truth_at_start").power()
    assert result.record.truth.value == pytest.approx(0.002 * (result["a"].n + 1) / 2)
    assert result["a"].n == pytest.approx(316, rel=0.03)


def test_a_median_is_flagged_for_a_recovered_term():
    model = td.Model({"x": "normal(0.2, 1)"}, n=50, seed=1, recover={"inv": 5})
    result = model.analyze(
        replicates=500, candidates={"f": lambda data: {"inv": (1 / data.x.mean(), None)}}
    )
    assert [(flag.kind, flag.nodes) for flag in result["f"].faults] == [("unstable", ("inv",))]
    assert "median" in repr(result)


def test_a_missing_standard_error_is_counted():
    standard_errors = iter([math.nan, *[10.0] * 1000])
    (result,) = (
        build_model("y = e; x = e")
        .analyze(20, 50, candidates={"f": lambda data: (data.y.mean(), next(standard_errors))})
        .candidates
    )
    assert (result.missing_intervals, result.coverage) == (1, 49 / 50)
    assert get_fault_kinds(result) == {"failed_fits"}


@pytest.mark.parametrize("n", [60, 2000])
@pytest.mark.parametrize(
    ("text", "options", "kind"),
    [
        ("x = B(0.5); y = x*(1 + z) + 40*e", {"select": "z > 0"}, "selection"),
        ("x = z^2 + e; y = 0.2*x + 0.3*z^2 + 40*e", {}, "misspecified"),
    ],
)
def test_a_structural_fault_does_not_depend_on_n(text, options, kind, n):
    formula = "y ~ x" if options else "y ~ x + z"
    (result,) = build_model(text, **options).analyze(n, 200, candidates=[formula]).candidates
    assert get_fault_kinds(result) == {kind}
