"""The graph accounts for nodes and subexpressions that other nodes determine."""

import pytest
from helpers.identification import get_faults, identify, plan_model
from helpers.models import assert_converges_to, assert_sound, build_model, run_study

from truedag.flags import Remedy

SITE = 'site = categorical(["a", "b", "c"], [0.4, 0.3, 0.3]); isb = site == "b"; isc = site == "c"'
BY_SITE = '(site == "b") + 2*(site == "c")'
CODES = "k = categorical([1, 5, 9], [0.4, 0.3, 0.3]); k5 = k == 5; k9 = k == 9"
SUMS = "pp = s - d; mean = (s + 2*d)/3; d = 0.4*s + e; x = s + e; y = x + s + e"
SEASON = "month = time % 12; x = sin(2*pi*time/12) + e; y = x + cos(2*pi*time/12) + e"
SENIOR = "age = uniform(20, 80); senior = age > 60; x = B(0.2 + 0.5*senior)"
PANEL = {"groups": {"school": {"size": 2, "series": True}}, "latent": "u"}
CHANGE = "x = L(u); pre = u + e; post = u + 0.5*x + e"


@pytest.mark.parametrize(
    ("text", "terms", "valid"),
    [
        (f"{SITE}; x = {BY_SITE} + e; y = x + {BY_SITE} + e", "isb + isc", True),
        (f"{SITE}; x = {BY_SITE} + e; y = x + {BY_SITE} + e", "isb", False),
        (f'{SITE}; x = (site == "b") + e; y = x + {BY_SITE} + e', "isb", True),
        (f"{CODES}; x = k + e; y = x + k + e", "k5 + k9", True),
        (f"{CODES}; x = k + e; y = x + k + e", "k9", False),
        ("a = B(0.5); b = B(0.5); k = a + 2*b; x = a + b + e; y = x + a + b + e", "C(k)", True),
        ("a = B(0.5); b = B(0.5); k = a + b; x = a + e; y = x + a + e", "C(k)", False),
        (SUMS, "pp + mean", True),
        (SUMS, "pp", False),
        ("p = a + b + c; q = a - b; r = b - c; x = c + e; y = x + c + e", "p + q + r", True),
        ("p = a + b; q = 2*a + 2*b; x = a + e; y = x + a + e", "p + q", False),
        ("s = a + b; p = s + c; q = s - c; x = s + e; y = x + s + e", "p + q", True),
        ("h = uniform(1, 2); bmi = w/h^2; x = w + e; y = x + w + e", "h + bmi", True),
        ("h = B(0.5); k = w*h; x = w + e; y = x + w + e", "h + k", False),
        ("k = exp(w) + h^2; x = w + e; y = x + w + e", "h + k", True),
        ("k = w^2 + h; x = w + e; y = x + w + e", "h + k", False),
        (SEASON, "C(month)", True),
        (SEASON.replace("% 12", "% 6"), "C(month)", False),
        (SEASON.replace("+ e", "+ 0.01*time + e"), "C(month)", False),
        ("old = z > 1; x = (z > 1) + e; y = x + z + e", "old", True),
        ("old = z > 1; x = (z > 0) + e; y = x + z + e", "old", False),
        ("old = z > 1; x = (z >= 1.5) + e; y = x + z + e", "old", False),
        ("m = x + e; high = m > 0; y = (m > 0) + e", "high", False),
    ],
)
def test_a_set_adjusts_for_what_it_determines(text, terms, valid):
    assert identify(text, f"y ~ x + {terms}").valid is valid


@pytest.mark.parametrize(
    ("text", "select", "valid"),
    [
        (f"{SENIOR}; y = x + 2*senior + e", "age > 60", True),
        (f"{SENIOR}; y = x + 2*senior + e", "age > 70", True),
        (f"{SENIOR}; y = x + 2*senior + e", "age > 50", False),
        ("ok = a > 0 and b > 0; x = a + e; y = x + b + e", "ok", True),
        ("ok = a > 0 and b > 0; x = a + e; y = x + b + e", "ok == 1", True),
        ("ok = a > 0 and b > 0; x = a + e; y = x + b + e", "not ok", False),
        ("ok = a > 0 or b > 0; x = a + e; y = x + b + e", "ok", False),
        ("y = x + e; ok = y > 0 and b > 0", "ok", False),
    ],
)
def test_selection_fixes_what_it_determines(text, select, valid):
    assert identify(text, "y ~ x", select=select).valid is valid
    assert identify(text, {"formula": "y ~ x", "where": select}).valid is valid
    assert (() in build_model(text, select=select).adjust().sets) is valid


def test_a_season_is_adjusted_for_by_its_calendar_factor():
    (finding,) = identify(SEASON, "y ~ x").findings
    assert finding.remedies == (Remedy(("C(month)",)),)
    assert build_model(SEASON).adjust().sets == (("C(month)",),)


@pytest.mark.parametrize("terms", ["treated * post", "treated + post + I(post * treated)"])
def test_a_product_of_terms_contains_the_exposure(terms):
    text = "treated = L(u); post = time == 2; x = treated*post; y = u + 0.5*post + x + e"
    keys = {"u": {"per": "school"}, "treated": {"per": "school"}}
    _, fitted = run_study(text, f"y ~ {terms}", replicates=200, keys=keys, **PANEL)
    assert (fitted.valid, fitted.biased) == (True, False)
    assert fitted.estimate == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("term", ["I((v + w)/2)", "v + w", "mean"])
def test_every_measurement_of_the_exposure_changes_with_it(term):
    text, keys = "v = x + e; w = x + e; mean = (v + w)/2; y = 0.5*x + e", {"measures": "x"}
    options = {"latent": "x", "keys": {"v": keys, "w": keys}, "replicates": 200}
    _, averaged = run_study(text, f"y ~ {term}", **options)
    assert_converges_to(averaged, 0.5 / (1 + 1 / 2), "measurement_error")


@pytest.mark.parametrize(
    ("equation", "scale", "valid"),
    [
        ("B(ifelse(y == 1, 0.8, 0.1))", "difference", False),
        ("B(0.8*y)", "difference", False),
        ("B(0.8*y)", "log_ratio", True),
        ("y + 3 + e", "difference", True),
    ],
)
def test_a_measured_outcome_must_keep_the_scale(equation, scale, valid):
    options = {"latent": "y", "keys": {"w": {"measures": "y"}}, "question": {"scale": scale}}
    result = identify(f"x = B(0.5); y = B(0.2 + 0.3*x); w = {equation}", "w ~ x", **options)
    assert (result.valid, "measurement_error" in get_faults(result)) == (valid, not valid)


@pytest.mark.parametrize(("cause", "valid"), [("lag(y)", False), ("lag(z)", True)])
def test_fixed_effects_condition_on_later_dropout(cause, valid):
    keys = {"u": {"per": "school"}, "y": {"missing": f"time == 2 and {cause} > 0"}}
    text = "z = e; x = time == 2; y = 0.5*x + u + e"
    result = identify(text, "y ~ x + C(school)", keys=keys, **PANEL)
    assert (result.valid, "selection" in get_faults(result)) == (valid, not valid)
    designs = plan_model(text, ["y ~ x"], keys=keys, **PANEL).proposals.iterate_designs()
    assert valid or not any("C(school)" in keys["formula"] for keys in designs)


@pytest.mark.parametrize(
    ("text", "formula", "valid"),
    [
        (f"{CHANGE}; y = post - pre", "y ~ x", True),
        (f"{CHANGE}; y = post - pre", "y ~ x + pre", False),
        (f"{CHANGE}; y = post - 0.5*pre", "y ~ x", False),
        ("pre = u + e; x = L(pre); post = u + x + e; y = post - pre", "y ~ x", False),
        ("pre = u + e; x = L(pre); post = u + x + e; y = post - pre", "y ~ x + pre", True),
        ("pre = u + e; x = L(u); post = pre + x + e; y = post - pre", "y ~ x", True),
        ("pre = u + e; x = L(u); y = u + x + e", "I(y - pre) ~ x", True),
        ("pre = u + e; x = L(u); y = 2*u + x + e", "I(y - pre) ~ x", False),
        ("pre = u + e; x = L(pre); y = 0.5*pre + x + e", "I(y - pre) ~ x", False),
    ],
)
def test_a_cause_can_cancel_in_a_change_score(text, formula, valid):
    _, fitted = run_study(text, formula, latent="u", replicates=200)
    assert (fitted.valid, fitted.biased) == (valid, not valid)


def test_a_direct_effect_passes_through_a_derived_outcome():
    text = "x = B(0.5); m = x + e; post = 0.5*pre + 0.3*x + 0.5*m + e; y = post - pre"
    question = {"effect": "direct"}
    assert_sound(run_study(text, "y ~ x + m + pre", question=question)[1])
    assert identify(text, "y ~ x + m + post", question=question).valid is False
    assert build_model(text, question=question).adjust().sets == (("m",),)


def test_a_set_that_determines_the_exposure_violates_positivity_or_extrapolates():
    text = f'{SITE.split(";")[0]}; x = site == "c"; y = x + {BY_SITE} + e'
    assert set(get_faults(identify(text, "y ~ x + site"))) == {"positivity"}
    assert not list(plan_model(text, ["y ~ x"]).proposals.iterate_designs())
    (note,) = identify("x = r >= 0; y = x + r + e", "y ~ x + r").findings
    assert (note.kind, note.nodes, note.is_fault) == ("extrapolation", ("r",), False)
