"""Models in which comparing a coefficient with a number from the equations would mislead.

The expected values come from algebra, quadrature or enumeration.
"""

import math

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

import truedag as td

LOGIT = "x = L(z); y = L(-1 + x + 2*z)"


def test_a_conditional_logit_is_sound_although_its_coefficient_is_not_the_effect():
    result, adjusted, crude = run_study(LOGIT, "y ~ x + z", "y ~ x", n=1000)
    assert_truth(result, 0.1477)
    assert_sound(adjusted)
    assert adjusted.coefficient == pytest.approx(1, abs=0.04)
    assert "noncollapsible" in get_flag_kinds(adjusted)
    assert_converges_to(crude, 0.396, "confounding")


def test_log_odds_are_those_of_the_population():
    result, adjusted = run_study(LOGIT, "y ~ x + z", n=1000, question={"scale": "log_odds"})
    assert_truth(result, 0.609)
    assert_sound(adjusted)


def test_confounding_that_restores_the_coefficient_is_still_bias():
    _, crude = run_study("x = L(0.32*z); y = L(-1 + x + 2*z)", "y ~ x", n=1000)
    assert crude.coefficient == pytest.approx(0.999, abs=0.03)
    assert_converges_to(crude, 0.239, "confounding")


def test_counts_are_compared_by_their_log_ratio():
    result, adjusted, crude = run_study(
        "x = L(z); y = poisson(exp(0.5*x + 0.8*z))", "y ~ x + z", "y ~ x"
    )
    assert (result.truth.value, result.truth.exact, result.truth.scale) == (0.5, True, "log_ratio")
    assert_sound(adjusted)
    assert_converges_to(crude, 1.164, "confounding")


def test_an_interaction_is_averaged_over_the_population():
    text = "m = B(0.5); x = B(0.5 - 0.4*m); y = x + m + 2*x*m + e"
    result, full, additive = run_study(text, "y ~ x * m", "y ~ x + m")
    assert_truth(result, 2)
    assert_sound(full)
    assert_converges_to(additive, 1.529, "misspecified")
    assert additive.valid


def test_a_curve_needs_a_curve():
    result, line, curve = run_study("x = 1 + e; y = x^2 + e", "y ~ x", "y ~ x + I(x^2)")
    assert_truth(result, 3)
    assert_converges_to(line, 2, "misspecified")
    assert_sound(curve)


def test_a_contrast_of_constants_is_exact_through_a_curve():
    effect = build_model("x = 1 + e; y = x^2 + e").effect(contrast=[0, 1])
    assert (effect.value, effect.exact) == (1, True)


def test_a_logarithm_of_the_exposure():
    text = "x = lognormal(0, 1); y = log(x) + e"
    result, logged = run_study(text, "y ~ log(x)")
    assert_truth(result, 0.806)
    assert_sound(logged)
    with pytest.raises(td.TruedagError, match="x set to 0"):
        run_study(text, question={"contrast": [0, 1]})


def test_standardising_in_an_equation_does_not_undo_a_shift():
    text = "x = normal(14, 5); s = standardize(x); y = 1.25*s + e"
    result, raw, scaled = run_study(text, "y ~ x", "y ~ standardize(x)")
    assert result.truth.value == pytest.approx(0.25)
    assert_sound(raw)
    assert_sound(scaled)
    assert raw.estimate == pytest.approx(scaled.estimate)


def test_the_step_stays_within_the_data():
    result, plain = run_study("x = normal(0.04, 0.02); y = L(-2)", "y ~ x", replicates=2000)
    assert (result.truth.value, result.truth.contrast) == (0, ("x", "x + 0.01"))
    assert_sound(plain)
    assert plain.power == pytest.approx(0.05, abs=0.02)


def test_a_small_effect_is_never_shown_as_zero():
    result, plain = run_study("x = normal(50000, 15000); y = L(-2.5 + 0.00005*x)", "y ~ x")
    assert_truth(result, 1.11e-5)
    assert_sound(plain)
    assert "1.11e-05" in repr(result)


def test_a_logged_response_is_predicted_on_the_outcomes_scale():
    result, logged = run_study("x = L(z); y = lognormal(2 + 0.5*x + 0.5*z, 1)", "log(y) ~ x + z")
    assert_truth(result, 8.955)
    assert_sound(logged)
    assert logged.coefficient == pytest.approx(0.5, abs=0.02)


def test_a_transform_of_the_exposure_is_no_mediator():
    text = "x = 1 + e; x2 = x^2; y = x + 0.5*x2 + e"
    result, both = run_study(text, "y ~ x + x2")
    assert_truth(result, 2.5)
    assert_sound(both)
    result, line = run_study(text, "y ~ x")
    assert get_fault_kinds(line) == {"misspecified"}
    assert result.suggestion.formula == "y ~ x + I(x^2)"


def test_heavy_tails_are_judged_by_the_median():
    result, crude = run_study(
        "x = z + e; y = 0.5*x + z + student_t(1, 0, 1)", "y ~ x", replicates=2000
    )
    assert result.truth.value == 0.5
    assert_converges_to(crude, 1, "confounding", "unstable")


@pytest.mark.parametrize(("level", "effect"), [("b", 5), ("c", 1)])
def test_a_factor_is_never_a_slope(level, effect):
    text = 'x = categorical(["a", "b", "c"], [1/3, 1/3, 1/3]); y = 5*(x == "b") + (x == "c") + e'
    result, plain = run_study(text, "y ~ x", question={"contrast": ["a", level]})
    assert (result.truth.value, result.truth.exact) == (effect, True)
    assert_sound(plain)
    with pytest.raises(td.TruedagError, match="must name two"):
        run_study(text, "y ~ x")


def test_trials_that_the_exposure_moves_are_not_held_fixed_by_default():
    result, plain = run_study("x = B(0.5); t = 1 + poisson(5 + 5*x); y = binomial(t, 0.3)", "y ~ x")
    assert_truth(result, math.log(11 / 6))
    assert_sound(plain)


def test_a_rare_path_is_not_lost_behind_a_steady_one():
    """Far in its tail the logistic is exp, and the mean of exp(x) is exp(1/2)."""
    effect = build_model("m = L(-12 + x); y = x + 50000*m + e").effect()
    assert effect.value == pytest.approx(1 + 50000 * math.exp(-11.5) * (math.e - 1), rel=0.01)
    assert not build_model("m = poisson(exp(-20 + x)); y = x + 1e8*m^2 + e").effect().settled


def test_a_fuzzy_cutoff_is_not_given_a_sharp_design():
    nodes = {"r": "normal()", "x": "bernoulli(0.2 + 0.6 * (r > 0))", "y": "x + r + normal()"}
    question = {"exposure": "x", "outcome": "y", "population": "cutoff(r, 0)"}
    result = td.Model(nodes, question=question, seed=1).analyze(replicates=50)
    assert result.truth.value == pytest.approx(1)
    assert "rd" not in {candidate.method for candidate in result.candidates}
    sharp = td.Model(nodes | {"x": "r > 0"}, question=question, seed=1).analyze(replicates=50)
    assert [candidate.method for candidate in sharp.candidates] == ["rd"]
