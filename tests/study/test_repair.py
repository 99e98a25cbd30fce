"""Formula edits, derived terms and the repair search."""

import json
import math

import pytest
from helpers.models import build_model, get_fault_kinds
from helpers.random_studies import RandomStudy, check_advice
from scipy import stats

import truedag as td
from truedag.flags import Remedy
from truedag.study.evaluation import CERTAIN_Z, RETEST_Z_THRESHOLD
from truedag.study.formula_edits import apply_remedy, edit_formula
from truedag.study.measures import BIAS_Z_THRESHOLD


@pytest.mark.parametrize(
    ("text", "added", "dropped", "expected"),
    [
        ("y ~ x", ["z", "x:z"], [], "y ~ x * z"),
        ("y ~ x * z + w", ["z"], [], "y ~ x * z + w"),
        ("y ~ x * m + s(m) + z", [], ["m"], "y ~ x + z"),
        ("y ~ x + lag(y) + (1 | g)", ["z"], ["lag(y, 1)"], "y ~ x + (1 | g) + z"),
        ("y ~ x + (1 | g)", ["C(g)"], [], "y ~ x + C(g)"),
        ("y ~ x + lag(y)", ["lag(y, 1)"], [], "y ~ x + lag(y)"),
        ("y ~ x - 1", ["z"], [], "y ~ x + z - 1"),
        ("y ~ 0 + x", ["1"], [], "y ~ x"),
        ("y ~ x | w", ["z"], [], "y ~ x + z | w"),
        ("`a b` ~ x + `c d`", [], ["`c d`"], "`a b` ~ x"),
    ],
)
def test_a_formula_edit_changes_only_what_it_names(text, added, dropped, expected):
    assert edit_formula(text, added, dropped) == expected


def test_a_remedy_preserves_the_other_keys():
    keys = {"formula": "y ~ x", "se": "cluster(g)", "where": "a > 0"}
    assert apply_remedy(keys, Remedy(("z",), remove_keys=("where",))) == {
        "formula": "y ~ x + z",
        "se": "cluster(g)",
    }


@pytest.mark.parametrize(
    ("text", "candidate", "expected"),
    [
        ("x = z^2 + e; y = x + z^2 + e", "y ~ x + z", "y ~ x + z + I(z^2)"),
        ("x = L(z); m = x + e; y = m*(1 + z) + 2*z + e; k = x + y + e", "y ~ x + k", "y ~ x * z"),
        ("x = L(2*abs(z) - 1); y = L(x - 2*abs(z))", "y ~ x + z", "y ~ x + z + abs(z)"),
    ],
)
def test_the_functional_form_comes_from_the_equations(text, candidate, expected):
    result = build_model(text).analyze(500, 300, candidates=[candidate])
    assert result.suggestion.candidate == {"formula": expected}


def test_a_suggestion_is_the_result_of_listing_its_keys(tmp_path):
    model = build_model("x = L(z); y = x*z + z + e")
    result = model.analyze(200, 200, candidates=["y ~ x"])
    listed = model.analyze(200, 200, candidates={"again": result.suggestion.candidate})
    assert listed["again"].estimate == pytest.approx(result.suggestion.estimate)
    saved = json.loads(json.dumps(result.to_dict()))
    assert (saved["suggestion"]["verdict"], saved["recommended"], len(saved["candidates"])) == (
        "sound",
        None,
        1,
    )
    result.save(tmp_path / "result.json")
    assert td.load_result(tmp_path / "result.json") == result


def test_case_control_sampling_is_repaired_by_weights():
    model = build_model("x = B(0.5); y = L(-2 + x)", select="y == 1 or bernoulli(0.2)")
    result = model.analyze(2000, 300, candidates=["y ~ x"])
    assert result.suggestion.candidate["weights"] == "1 / ifelse(y == 1, 1, 0.2)"
    wrong = model.analyze(
        2000, 300, candidates=[{"formula": "y ~ x", "weights": "1 + y", "se": "hc3"}]
    )
    assert not wrong.candidates[0].valid


def test_an_instrument_is_told_that_it_estimates_the_late():
    text = "u = uniform(0, 1); z = B(0.5); x = u < 0.1 + 0.3*z; y = 4*u*x + u + e"
    iv = {"formula": "y ~ x", "method": "iv", "instruments": "z"}
    (result,) = build_model(text, "u").analyze(2000, 300, candidates=[iv]).candidates
    assert (get_fault_kinds(result), result.matches) == ({"misspecified"}, "LATE")


def test_a_sound_candidate_is_flagged_less_than_once_in_100_000_by_calculation():
    confirmed = 2 * stats.norm.sf(BIAS_Z_THRESHOLD) * stats.norm.sf(RETEST_Z_THRESHOLD)
    assert confirmed + 2 * stats.norm.sf(CERTAIN_Z) < 3e-6


@pytest.mark.parametrize("seed", range(12))
def test_advice_on_random_studies_holds_on_another_seed(seed):
    outcome = check_advice(seed, 400)
    assert outcome["is_confirmed"] or not outcome["has_use"]
    assert outcome["has_suggestion"] or not (outcome["needs_repair"] and outcome["is_confirmed"])
    truth, (expected, error) = outcome["record"].truth, RandomStudy(seed).compute_truth(36_000)
    assert truth.value == pytest.approx(expected, abs=4.5 * math.hypot(error, truth.mcse) + 1e-9)


def test_nonproportional_hazards_are_repaired_by_kaplan_meier():
    nodes = {"x": "bernoulli(0.5)", "y": {"equation": "weibull_ph(0.2, 0.7 + x)", "censor": "8"}}
    model = td.Model(nodes, question={"exposure": "x", "outcome": "y", "horizon": 1.2}, seed=1)
    suggestion = model.analyze(300, 200, candidates=["y ~ x"]).suggestion
    assert suggestion.method == "kaplan_meier"
    expected = math.exp(-0.2 * 1.2**0.7) - math.exp(-0.2 * 1.2**1.7)
    assert suggestion.estimate == pytest.approx(expected, abs=4 * suggestion.bias_mcse)


def test_the_result_does_not_depend_on_the_thread_count():
    model = build_model("x = L(z); y = L(x*z + z)")
    first, second = (
        model.analyze(200, 300, candidates=["y ~ x"], workers=count) for count in (1, 2)
    )
    assert first == second


def test_a_coincidence_is_not_called_another_estimand():
    model = build_model("x = L(z + 0.3); y = x*(1 + z) + z + e")
    (result,) = model.analyze(500, 150, candidates=["y ~ x + z"], population="z > 0.5").candidates
    assert (result.verdict, result.matches) == ("misspecified", None)


def test_a_hint_that_failed_as_a_repair_is_withdrawn():
    model = build_model("x = z + e; y = exp(0.4*x + 0.6*z) + 0.1*e")
    result = model.analyze(2000, 300, candidates=["y ~ x + z"])
    assert result.record.attempts[0].call == "y ~ x * z + I(x^2) + I(z^2)"
    assert "Add I(x^2) + x:z + I(z^2);" not in result["y ~ x + z"].faults[0].message


def test_a_regression_with_unit_and_period_terms_is_checked_for_parallel_trends():
    text = "g = B(0.5); post = time > 4; x = g*post; y = g + 0.15*g*time + x + e"
    model = build_model(
        text, keys={"g": {"per": "school"}}, groups={"school": {"size": 8, "series": True}}
    )
    (result,) = model.analyze(400, 150, candidates=["y ~ g * post"], population="x == 1").candidates
    assert get_fault_kinds(result) == {"nonparallel_trends"}


def test_a_key_that_makes_every_fit_fail_is_removed():
    model = build_model("z = B(0.5); x = B(0.5); y = x*z + e", question={"population": "z == 1"})
    result = model.analyze(200, 150, candidates={"c": {"formula": "y ~ x * z", "where": "z == 0"}})
    assert result["c"].failed == 150
    assert result.suggestion.candidate == {"formula": "y ~ x * z"}


def test_standard_errors_that_ignore_the_design_get_a_note():
    nodes = {"s": "bernoulli(0.5)", "x": "randomize([0, 1], block=s)", "y": "x + 4*s + normal()"}
    result = td.Model(nodes, seed=1).analyze(
        200, 200, exposure="x", outcome="y", candidates={"crude": "y ~ x", "blocked": "y ~ x + s"}
    )
    assert [note.partition("'")[0] for note in result.notes] == ["crude"]


@pytest.mark.parametrize(
    ("function", "kind"),
    [(lambda data: (data.y.mean(), 0.001), "undercoverage"), (lambda data: 1 / 0, "failed_fits")],
)
def test_a_faulty_python_function_is_flagged_and_never_edited(function, kind):
    result = build_model("x = e; y = e").analyze(30, 60, candidates={"own": function})
    assert kind in get_fault_kinds(result["own"])
    assert result.suggestion.repairs is None


def test_a_repair_keeps_a_learner():
    from sklearn.linear_model import LinearRegression

    candidate = {"formula": "y ~ x", "learner": LinearRegression()}
    result = build_model("x = L(z); y = x + z + e").analyze(100, 30, candidates={"own": candidate})
    assert get_fault_kinds(result["own"]) == {"confounding"}
    assert result.to_dict()["suggestion"]["adjusted"] == ["z"]
