"""The graphical condition of each estimand, and the remedies of its faults."""

import pytest
from helpers.identification import get_faults, identify, plan_model
from helpers.models import build_model

from truedag.flags import Remedy

CONDITIONAL = {"scale": "log_odds", "conditional": True}
CASE_CONTROL = "y == 1 or bernoulli(0.1)"
MEDIATION = "x = L(z); m = x + c + e; y = x + m + z + c + e"
HAZARD = "x = B(0.5); y = weibull_ph(0.1*exp(-0.5*x + z), 1.5)"


@pytest.mark.parametrize(
    ("population", "valid"),
    [("x == 1", True), ("z > 0", True), ("treated_old", True), ("m > 0", False), ("y > 0", False)],
)
def test_the_exposure_must_not_affect_the_population(population, valid):
    text = "x = L(z); treated_old = x*(z > 0); m = x + e; y = x*m + z + e"
    result = identify(text, "y ~ x * z", question={"population": population})
    assert (result.valid, "not_identified" in get_faults(result)) == (valid, not valid)


@pytest.mark.parametrize("select", [{}, {"select": CASE_CONTROL}])
def test_a_conditional_odds_ratio_needs_every_cause_of_the_outcome(select):
    text, options = "x = B(0.5); y = L(-1 + x + 2*z)", {"question": CONDITIONAL, **select}
    assert identify(text, "y ~ x + z", **options).valid
    faults = get_faults(identify(text, "y ~ x", **options))
    assert {kind: fault.remedies for kind, fault in faults.items()} == {
        "noncollapsible": (Remedy(("z",)),)
    }
    assert build_model(text, **options).adjust().sets == (("z",),)


def test_a_confounder_is_not_called_noncollapsible():
    result = identify("x = L(z); y = L(x + z + w)", "y ~ x", question=CONDITIONAL)
    nodes = {kind: fault.nodes for kind, fault in get_faults(result).items()}
    assert nodes == {"confounding": ("z",), "noncollapsible": ("w",)}


def test_a_conditional_odds_ratio_also_conditions_on_mediators_and_modifiers():
    mediated = identify("x = B(0.5); m = x + e; y = L(m)", "y ~ x", question=CONDITIONAL)
    assert [(f.kind, f.nodes, f.remedies) for f in mediated.findings] == [
        ("noncollapsible", ("m",), ())
    ]
    text = "x = B(0.5); d = x*z; y = L(d)"
    assert identify(text, "y ~ x", question=CONDITIONAL).omitted_causes == ("z",)
    assert identify(text, "y ~ x * z", question=CONDITIONAL).valid


def test_adjust_accepts_the_case_control_table_that_analyze_accepts():
    options = {"select": CASE_CONTROL, "question": {"scale": "log_odds"}}
    summary = build_model("x = B(0.5); y = L(-1 + x)", **options).adjust([])
    assert (summary.valid, summary.sets) == (True, ((),))
    assert build_model("x = L(z); y = L(-1 + x + z)", **options).adjust().sets == ()


def test_natural_effects_need_the_confounders_of_the_mediator():
    question = {"effect": "natural_direct", "mediator": "m"}
    model = build_model(MEDIATION, question=question)
    assert model.adjust().sets == (("c", "z"),)
    assert [flag.nodes for flag in model.adjust(["z"]).flags] == [("c",)]


@pytest.mark.parametrize("adjust", [[], ["w"]])
def test_an_intermediate_confounder_rules_out_natural_effects(adjust):
    text = "x = B(0.5); w = x + e; m = x + w + e; y = x + m + w + e"
    question = {"effect": "natural_indirect", "mediator": "m"}
    summary = build_model(text, question=question).adjust(adjust)
    assert [(flag.kind, flag.nodes) for flag in summary.flags] == [("not_identified", ("w",))]
    assert summary.sets == ()


@pytest.mark.parametrize(
    ("incomplete", "cause", "keys"),
    [
        ("z", "y", {"missing": "impute"}),
        ("z", "a", {"missing": "impute", "auxiliary": ["a"]}),
        ("y", "a", {"missing": "impute", "auxiliary": ["a"]}),
        ("y", "y", None),
    ],
)
def test_imputation_is_proposed_if_values_are_missing_at_random(incomplete, cause, keys):
    text = "x = z + e; y = x + z + e; a = y + z + e"
    options = {"keys": {incomplete: {"missing": f"bernoulli(logistic({cause}))"}}}
    designs = plan_model(text, ["y ~ x"], **options).proposals.iterate_designs()
    assert next(designs, None) == (keys and {"formula": "y ~ x + z"} | keys)


def test_a_selection_by_where_is_remedied_by_removing_it():
    (finding,) = identify("y = x + e", {"formula": "y ~ x", "where": "y > 0"}).findings
    assert finding.remedies == (Remedy(remove_keys=("where",)),)


def test_weights_and_a_missing_exposure_hide_no_other_fault():
    text = "x = z + e; m = x + e; y = m + z + w + e"
    weighted = identify(text, {"formula": "y ~ x", "weights": "exp(w)"})
    assert set(get_faults(weighted)) == {"confounding"}
    assert set(get_faults(identify(text, "y ~ m"))) == {"no_exposure", "confounding", "mediator"}


def test_a_hazard_ratio_in_a_trial_is_noncollapsible():
    options = {"keys": {"y": {"censor": "8"}}}
    assert set(get_faults(identify(HAZARD, "y ~ x", **options))) == {"noncollapsible"}
    assert identify(HAZARD, "y ~ x + z", **options).valid
    assert identify(HAZARD, "y ~ x", question={"horizon": 5}, **options).valid


def test_delayed_entry_must_be_modeled_and_selects_the_covariates():
    options = {"keys": {"y": {"entry": "uniform(0, 8)"}}}
    assert identify(HAZARD, "y ~ x + z", **options).valid
    (finding,) = identify(HAZARD, "Surv(y, y_event) ~ x + z", **options).findings
    assert finding.remedies == (Remedy(set_keys={"formula": "y ~ x + z"}),)
    options["question"] = {"horizon": 5}
    assert identify(HAZARD, "y ~ x", **options).valid
    assert get_faults(identify(HAZARD, "y ~ x + z", **options))["selection"].nodes == ("z",)
    options["keys"] = {"y": {"entry": "exponential(exp(z))"}}
    assert get_faults(identify(HAZARD, "y ~ x", **options))["censoring"].nodes == ("z",)


def test_weighting_gives_a_marginal_hazard_ratio():
    weighted = {"formula": "y ~ x", "method": "ipw", "propensity": "x ~ z"}
    result = identify(HAZARD.replace("B(0.5)", "L(z)"), weighted, keys={"y": {"censor": "8"}})
    assert set(get_faults(result)) == {"noncollapsible"}


def test_censoring_must_be_independent_given_the_formula():
    options = {"keys": {"y": {"censor": "exponential(exp(z))"}}, "question": {"horizon": 5}}
    (finding,) = identify(HAZARD, "y ~ x", **options).findings
    assert (finding.kind, finding.nodes, finding.remedies) == (
        "censoring",
        ("z",),
        (Remedy(("z",)),),
    )
    assert identify(HAZARD, "y ~ x + z", **options).valid
    assert build_model(HAZARD, **options).adjust().sets == (("z",),)


def test_least_squares_ignores_censoring():
    options = {"keys": {"y": {"censor": "8"}}, "question": {"horizon": 5}}
    result = identify(HAZARD, {"formula": "y ~ x + z", "family": "gaussian"}, **options)
    assert set(get_faults(result)) == {"censoring"}


def test_ever_treated_has_immortal_time():
    text, keys = "x = weibull_ph(0.3, 1); y = weibull_ph(0.2*exp(0*x), 1)", {"y": {"censor": "10"}}
    onset = {"keys": keys | {"x": {"onset": "y"}}}
    (finding,) = identify(text, "y ~ x", **onset).findings
    assert (finding.kind, finding.remedies) == (
        "immortal_time",
        (Remedy(("after(x_time)",), ("x",)),),
    )
    assert identify(text, "y ~ after(x_time)", **onset).valid
    text = "start = exponential(3); y = weibull_ph(0.2, 1); x = start < y"
    assert set(get_faults(identify(text, "y ~ x", keys=keys))) == {"immortal_time"}


def test_a_random_intercept_represents_a_latent_cause_of_its_group():
    text, per_school = "x = B(0.5); u = e; y = L(x + u)", {"per": "school"}
    options = {"groups": {"school": {"size": 20}}, "latent": "u", "question": CONDITIONAL}
    options["keys"] = {"x": per_school, "u": per_school}
    assert identify(text, "y ~ x", **options).findings[0].remedies == (Remedy(("(1 | school)",)),)
    assert identify(text, "y ~ x + (1 | school)", **options).valid
    summary = build_model(text, **options).adjust(["(1 | school)"])
    assert (summary.sets, summary.valid) == ((("(1 | school)",),), True)


def test_a_set_with_more_members_than_rows_is_not_proposed():
    text = "y = x + e; " + "; ".join(f"v{index} = e" for index in range(210))
    assert list(plan_model(text, n=100).candidates) == ["none"]
