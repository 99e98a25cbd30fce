"""Measurement error, selection, missing values and failed fits."""

import pytest
from helpers.identification import plan_model
from helpers.models import (
    assert_converges_to,
    assert_sound,
    assert_truth,
    build_model,
    get_fault_kinds,
    join_messages,
    run_study,
)

import truedag as td
from truedag.identification.reasons import DesignReason


def test_a_measurement_of_the_exposure_attenuates():
    result, measured = run_study(
        "w = x + e; y = x + e", "y ~ w", latent="x", keys={"w": {"measures": "x"}}
    )
    assert result.truth.value == 1
    assert_converges_to(measured, 0.5, "measurement_error")


def test_a_measurement_of_a_confounder_leaves_some_confounding():
    text = "x = z + e; y = 0.5*x + z + e; w = z + e"
    _, measured, crude = run_study(
        text, "y ~ x + w", "y ~ x", latent="z", keys={"w": {"measures": "z"}}
    )
    assert_converges_to(measured, 0.833, "measurement_error")
    assert_converges_to(crude, 1, "confounding")


def test_a_measurement_of_the_outcome_does_no_harm():
    _, measured = run_study(
        "y = x + e; w = y + e", "w ~ x", latent="y", keys={"w": {"measures": "y"}}
    )
    assert_sound(measured)


def test_an_instrument_sees_through_a_measurement():
    iv = {"formula": "y ~ w", "method": "iv", "instruments": ["z"]}
    _, measured = run_study(
        "x = z + e; w = x + e; y = x + e", iv, latent="x", keys={"w": {"measures": "x"}}
    )
    assert (measured.biased, get_fault_kinds(measured)) == (False, set())


def test_selection_on_a_collider():
    result, crude = run_study("y = e; c = x + y + e", "y ~ x", select="c > 0")
    assert_converges_to(crude, -0.269, "selection")
    assert crude.rows == pytest.approx(250, abs=3)
    assert "(50%) of the 500 rows are kept" in repr(result)


def test_selection_on_the_outcome():
    _, crude = run_study("y = x + e", "y ~ x", select="y > 0")
    assert_converges_to(crude, 0.533, "selection")


def test_selection_on_the_exposure_does_no_harm():
    _, crude = run_study("y = x + e", "y ~ x", select="x > 0")
    assert_sound(crude)


def test_selection_on_a_modifier_changes_the_mix():
    """Rows with m = 1 have an effect of 3, against 2 in the population."""
    result, kept = run_study(
        "m = B(0.5); y = x + 2*x*m + e", {"formula": "y ~ x", "where": "m == 1"}
    )
    assert_truth(result, 2)
    assert_converges_to(kept, 3, "selection")


def test_missing_values_bias_only_if_they_depend_on_the_outcome():
    _, by_x = run_study("y = x + e", "y ~ x", keys={"x": {"missing": "bernoulli(logistic(-2*x))"}})
    assert_sound(by_x)
    _, by_y = run_study("y = x + e", "y ~ x", keys={"x": {"missing": "bernoulli(logistic(-2*y))"}})
    assert_converges_to(by_y, 0.701, "selection")


def test_a_case_control_sample_keeps_its_odds_ratio():
    text = "x = B(0.5); y = L(-3 + x)"
    result, crude = run_study(text, "y ~ x", n=4000, select="y == 1 or bernoulli(0.1)")
    assert_truth(result, 0.0718)
    assert (get_fault_kinds(crude), crude.biased) == ({"selection"}, True)
    assert crude.coefficient == pytest.approx(1, abs=0.04)
    assert "survives" in join_messages(crude)


def test_a_case_control_table_is_sound_for_the_odds_ratio_unless_confounded():
    keys = {"n": 4000, "select": "y == 1 or bernoulli(0.1)", "question": {"scale": "log_odds"}}
    result, crude = run_study("x = B(0.5); y = L(-3 + x)", "y ~ x", **keys)
    assert_truth(result, 1)
    assert_sound(crude)
    _, crude, adjusted = run_study("x = L(z); y = L(-3 + x + z)", "y ~ x", "y ~ x + z", **keys)
    assert (crude.valid, adjusted.valid) == (False, False)


def test_the_birth_weight_paradox():
    text = "u = B(0.05); x = B(0.5); low = L(-3 + 1.5*x + 4*u); y = L(-5 + 0.3*x + low + 3.5*u)"
    result, low = run_study(text, {"formula": "y ~ x", "where": "low"}, n=5000, replicates=300)
    assert_truth(result, 0.0097, digits=2)
    assert_converges_to(low, -0.0652, "selection")


def test_separated_fits_are_counted_and_not_averaged_in():
    result, plain = run_study("x = B(0.5); y = L(-2 + 1.5*x)", "y ~ x", n=30, replicates=2000)
    assert_truth(result, 0.258)
    assert plain.failed / 2000 == pytest.approx(1 / 6, abs=0.035)
    assert get_fault_kinds(plain) == {"failed_fits"}
    assert result.estimates["failed"].sum() == plain.failed
    assert plain.power <= 1 - plain.failed / 2000
    assert "among the rest" in join_messages(plain)


def test_an_outcome_that_hardly_varies_claims_no_bias():
    result, plain = run_study("age = normal(50, 4); y = L(0.3*age + x)", "y ~ x + age")
    assert abs(result.truth.value) < 1e-5
    assert not plain.biased
    assert "y is almost always 1" in repr(result)


@pytest.mark.parametrize(
    ("text", "probability"),
    [
        ("x = L(z); y = L(x + 2*z)", "logistic(z/2 - 0.5)"),
        ("x = L(z); y = L(-3 + x + z)", "(0.1 + 0.9*y)"),
        ("x = L(z); y = lognormal(0.5*x + 0.5*z, 0.5)", "logistic(z/2)"),
        ("x = L(z); y = x + x*z + e", "logistic(z/2)"),
    ],
)
def test_weights_undo_a_known_selection(text, probability):
    formula = "log(y) ~ x + z" if "lognormal" in text else "y ~ x * z"
    weighted = {"formula": formula, "weights": f"1 / {probability}", "se": "hc3"}
    _, plain, weighted_result = run_study(
        text, formula, weighted, n=3000, select=f"bernoulli({probability})"
    )
    assert get_fault_kinds(plain) == {"selection"}
    assert (weighted_result.biased, get_fault_kinds(weighted_result)) == (False, set())
    assert weighted_result.model_se == pytest.approx(weighted_result.empirical_se, rel=0.1)


def test_weights_for_precision_leave_the_population_as_it_is():
    weighted = {"formula": "y ~ x * m", "weights": "1 / (1 + 2*m)^2"}
    assert_sound(run_study("m = B(0.5); y = normal(x + 2*x*m, 1 + 2*m)", weighted)[1])


@pytest.mark.parametrize(("where", "valid"), [("z >= 0", False), ("z > 0", True), ("not z", True)])
def test_a_condition_holds_a_node_fixed_only_if_it_keeps_one_value(where, valid):
    _, kept = run_study("z = B(0.5); x = L(z); y = x + z + e", {"formula": "y ~ x", "where": where})
    assert (kept.valid, kept.biased) == (valid, not valid)


def test_selection_is_in_the_models_graph_and_its_dagitty_text():
    graph = build_model("y = x + e", select="y > 0").graph
    assert td.Graph.parse(graph.to_dagitty()).optimal_set() is None


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"y": {"missing": "bernoulli(logistic(2*z + x))"}}, DesignReason.VALID_SET),
        ({"y": {"missing": "y > 1"}}, DesignReason.SELECTION),
        ({"z": {"missing": "y + z > 1"}}, DesignReason.INCOMPLETE_SET),
    ],
)
def test_the_alternative_design_allows_for_missing_values(keys, reason):
    proposer = plan_model("x = z + e; y = x + z + e", ["y ~ x"], keys=keys).proposals
    assert proposer.suggest_alternative_design().reason is reason


@pytest.mark.parametrize(("mean", "designs"), [("y", [{"formula": "w ~ x + z"}]), ("0.5*y", [])])
def test_a_latent_outcome_is_replaced_only_by_an_unbiased_measurement(mean, designs):
    spec = {"latent": "y", "keys": {"w": {"measures": "y"}}}
    plan = plan_model(f"x = z + e; y = x + z + e; w = {mean} + e", ["w ~ x"], **spec)
    assert list(plan.proposals.iterate_designs()) == designs


def test_case_control_sampling_keeps_the_meaning_of_a_covariates_coefficient():
    (meaning,) = td.load("case_control").analyze(replicates=20)["adjusted"].coefficients
    assert (meaning.variable, meaning.meaning) == ("age", "both")
