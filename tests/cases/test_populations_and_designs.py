"""Estimands other than the ATE, and the designs that identify them. Truths are by algebra."""

import pytest
from helpers.models import (
    assert_converges_to,
    assert_sound,
    assert_truth,
    build_model,
    get_fault_kinds,
    get_flag_kinds,
    join_messages,
    run_study,
)

import truedag as td

MODIFIED = "x = L(z); y = x*(1 + z) + z + e"
COMPLIANCE = "z = B(0.5); u = uniform(0, 1); x = u < 0.1 + 0.3*z; y = 4*u*x + u + e"
THRESHOLD = "r = uniform(-1, 1); x = r >= 0; y = r + x*(1 + 2*r^2) + 0.5*e"
STAGGERED = (
    "u = uniform(0, 1); start = ifelse(u < 0.34, 3, ifelse(u < 0.67, 6, 99)); a = e; "
    "x = time >= start; y = a + 0.2*time + x*(1 + 0.5*(time - start)) + e"
)
PANEL = {
    "groups": {"unit": {"size": 10, "series": True}},
    "keys": {name: {"per": "unit"} for name in ("u", "start", "a")},
    "question": {"population": "x == 1"},
}
MEDIATED = "x = B(0.5); m = 1 + x + e; y = 0.5*x + 0.4*m + 0.6*x*m + e"
CONFOUNDED = "x = z + e; y = 0.5*x + z + e"
MISSING_BY_OUTCOME = {"missing": "bernoulli(logistic(y))"}
CONDITIONAL = {"scale": "log_odds", "conditional": True}


def make_candidate(method, formula="y ~ x", **keys):
    return {"formula": formula, "method": method, **keys}


def test_the_att():
    result, additive, *others = run_study(
        MODIFIED,
        "y ~ x + z",
        "y ~ x * z",
        make_candidate("ipw", propensity="x ~ z"),
        make_candidate("aipw", "y ~ x + z", propensity="x ~ z"),
        make_candidate("matching", propensity="x ~ z"),
        question={"population": "x == 1"},
    )
    assert_truth(result, 1.4132)
    assert result.truth.name == "ATT"
    assert_converges_to(additive, 1.0, "misspecified")
    for candidate in others:
        assert_sound(candidate)


def test_a_subgroup():
    result, pooled, *others = run_study(
        "g = B(0.5); x = B(0.5); y = 2*x*g + e",
        "y ~ x",
        "y ~ x * g",
        {"formula": "y ~ x", "where": "g == 1"},
        make_candidate("ipw", propensity="x ~ g"),
        make_candidate("matching", propensity="x ~ g"),
        question={"population": "g == 1"},
    )
    assert_truth(result, 2)
    assert pooled.biased
    assert pooled.estimate == pytest.approx(1, abs=0.03)
    for candidate in others:
        assert_sound(candidate)


def test_a_population_that_the_exposure_affects():
    result, *candidates = run_study(
        "x = B(0.5); m = x + e; y = x*m + e",
        "y ~ x",
        make_candidate("ipw", propensity="x ~ 1"),
        question={"population": "m > 0"},
        replicates=50,
    )
    # E[1 + e | m > 0] = 1 + (phi(0) + phi(1)) / (1 / 2 + Phi(1))
    assert_truth(result, 1.4778)
    assert [candidate.valid for candidate in candidates] == [False, False]


def test_the_late():
    iv = make_candidate("iv", instruments="z")
    question = {"population": "compliers(z)"}
    result, candidate = run_study(COMPLIANCE, iv, latent="u", question=question)
    assert_truth(result, 1)
    assert result.truth.name == "LATE"
    assert_sound(candidate)


def test_an_instrument_misses_the_ate_and_is_told_what_it_estimates():
    result, candidate = run_study(COMPLIANCE, make_candidate("iv", instruments="z"), latent="u")
    assert_truth(result, 2)
    assert candidate.biased
    assert candidate.matches == "LATE"


def test_defiers_violate_monotonicity():
    _, candidate = run_study(
        "z = B(0.5); u = uniform(0, 1); x = ifelse(u < 0.8, z, 1 - z); y = 4*u*x + u + e",
        make_candidate("iv", instruments="z"),
        latent="u",
        question={"population": "compliers(z)"},
        replicates=100,
    )
    assert "nonmonotonic" in get_fault_kinds(candidate)


def test_the_effect_at_a_cutoff():
    result, *candidates = run_study(
        THRESHOLD,
        make_candidate("rd"),
        make_candidate("rd", bandwidth=0.2),
        "y ~ x * (r + I(r^2))",
        question={"population": "cutoff(r, 0)"},
    )
    assert_truth(result, 1)
    for candidate in candidates:
        assert_sound(candidate)


def test_a_regression_extrapolates_from_a_cutoff():
    result, candidate = run_study(THRESHOLD, "y ~ x + r", replicates=50)
    assert_truth(result, 5 / 3)
    assert "extrapolation" in get_flag_kinds(candidate)


def test_another_jump_at_the_cutoff_violates_continuity():
    _, candidate = run_study(
        f"{THRESHOLD} + 0.5*(r > 0)",
        make_candidate("rd"),
        question={"population": "cutoff(r, 0)"},
        replicates=100,
    )
    assert "discontinuity" in get_fault_kinds(candidate)


def test_staggered_adoption():
    result, fixed_effects, *others = run_study(
        STAGGERED,
        "y ~ x + C(unit) + C(time)",
        make_candidate("did"),
        make_candidate("did", control="not_yet"),
        **PANEL,
    )
    assert_truth(result, 2.467)
    assert_converges_to(fixed_effects, 1.656, "misspecified")
    assert "already" in join_messages(fixed_effects)
    for candidate in others:
        assert_sound(candidate)


def test_nonparallel_trends():
    equations = f"{STAGGERED} + 0.1*time*(start < 99)"
    result, candidate = run_study(equations, make_candidate("did"), replicates=100, **PANEL)
    assert_truth(result, 2.467)
    assert get_fault_kinds(candidate) == {"nonparallel_trends"}


@pytest.mark.parametrize(
    ("question", "truth", "additive_limit"),
    [
        ({"effect": "natural_direct"}, 1.1, 1.4),
        ({"effect": "natural_indirect"}, 1.0, 0.7),
        ({"effect": "controlled_direct", "mediator_value": 0}, 0.5, 1.4),
    ],
)
def test_mediation(question, truth, additive_limit):
    result, interacted, additive = run_study(
        MEDIATED,
        make_candidate("mediation", "y ~ x * m", mediator_formula="m ~ x"),
        make_candidate("mediation", "y ~ x + m", mediator_formula="m ~ x"),
        question={"mediator": "m", **question},
    )
    assert_truth(result, truth)
    assert_sound(interacted)
    assert_converges_to(additive, additive_limit, "misspecified")


def test_the_direct_effect_says_how_it_differs_from_the_natural_one():
    result, _ = run_study(MEDIATED, "y ~ x * m", question={"effect": "direct"}, replicates=50)
    assert_truth(result, 1.4)
    assert "natural direct" in str(result)


@pytest.mark.parametrize("covariate", ["", " + w"])
def test_an_exposure_induced_confounder_leaves_natural_effects_unidentified(covariate):
    _, candidate = run_study(
        "x = B(0.5); w = x + e; m = 1 + x + w + e; y = 0.5*x + 0.4*m + 0.6*x*m + w + e",
        make_candidate("mediation", f"y ~ x * m{covariate}"),
        question={"effect": "natural_indirect", "mediator": "m"},
        replicates=50,
    )
    assert any(flag.kind == "not_identified" and "w" in flag.nodes for flag in candidate.faults)


def test_a_covariate_that_is_missing_at_random():
    result, complete_cases, *others = run_study(
        CONFOUNDED,
        "y ~ x + z",
        {"formula": "y ~ x + z", "missing": "impute"},
        {"formula": "y ~ x + z", "missing": "weight"},
        keys={"z": MISSING_BY_OUTCOME},
    )
    assert_truth(result, 0.5)
    assert_converges_to(complete_cases, 0.434, "selection")
    for candidate in others:
        assert_sound(candidate)


def test_an_outcome_that_is_not_missing_at_random():
    candidate = {"formula": "y ~ x + z", "missing": "impute"}
    _, imputed = run_study(CONFOUNDED, candidate, keys={"y": MISSING_BY_OUTCOME}, replicates=100)
    assert imputed.valid is False
    assert imputed.biased


def test_the_conditional_odds_ratio():
    result, adjusted, marginal = run_study(
        "x = B(0.5); y = L(-1 + x + 2*z)", "y ~ x + z", "y ~ x", question=CONDITIONAL
    )
    assert_truth(result, 1)
    assert_sound(adjusted)
    assert_converges_to(marginal, 0.609, "noncollapsible")


def test_case_control_sampling_keeps_the_conditional_odds_ratio():
    _, candidate = run_study(
        "x = B(0.5); y = L(-1 + x + 2*z)",
        "y ~ x + z",
        question=CONDITIONAL,
        select="y == 1 or bernoulli(0.1)",
        n=3000,
        replicates=300,
    )
    assert_sound(candidate)


def test_an_empty_population_raises():
    with pytest.raises(td.TruedagError, match=r"z > 99"):
        build_model(MODIFIED, question={"population": "z > 99"}).analyze(100, 10)


@pytest.mark.parametrize(
    "name",
    [
        "att",
        "late",
        "difference_in_differences",
        "staggered_adoption",
        "discontinuity",
        "natural_effects",
        "imputation",
        "case_control",
    ],
)
def test_a_lesson_has_a_faulty_first_candidate_and_a_sound_last_one(name):
    first, *_, last = td.load(name).analyze(replicates=300).candidates
    assert first.biased
    assert first.faults
    assert_sound(last)
