"""Series, clusters and treatments over time."""

import pytest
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

AUTOREGRESSIVE_MODEL = "x = ar1(0.6); y = 0.5*lag(y) + x + e"
SCHOOLS = {"groups": {"school": {"size": 25}}, "latent": "u"}


def test_serial_noise_makes_intervals_too_narrow():
    text = "x = ar1(0.8); y = 0.5*x + ar1(0.8)"
    _, plain, robust = run_study(text, "y ~ x", {"formula": "y ~ x", "se": "hac"}, replicates=2000)
    assert (plain.valid, plain.biased, get_fault_kinds(plain)) == (True, False, {"undercoverage"})
    assert plain.coverage == pytest.approx(0.64, abs=0.04)
    assert robust.coverage > 0.85


def test_confounding_through_the_past():
    _, crude, lagged = run_study(AUTOREGRESSIVE_MODEL, "y ~ x", "y ~ x + lag(y)", n=1000)
    assert_converges_to(crude, 1.429, "confounding")
    assert "lag(" in crude.flags[0].path
    assert_sound(lagged)


@pytest.mark.parametrize(("horizon", "effect"), [(0, 1), (1, 0.5), (2, 0.25)])
def test_an_effect_fades_along_the_horizon(horizon, effect):
    actual = build_model(AUTOREGRESSIVE_MODEL).effect(horizon=horizon)
    assert (actual.value, actual.exact) == (effect, True)


def test_at_a_horizon_the_exposure_is_its_lag():
    formula = "y ~ x + lag(x) + lag(y, 2)"
    _, lagged, now = run_study(
        AUTOREGRESSIVE_MODEL, formula, "y ~ x", n=1000, question={"horizon": 1}
    )
    assert_sound(lagged)
    assert lagged.estimate == pytest.approx(0.5, abs=0.01)
    assert "no_exposure" in get_fault_kinds(now)


def test_a_smooth_of_time_removes_part_of_a_trends_bias():
    text = "z = ar1(0.9, 0.3); x = z + 0.5*e; y = poisson(exp(1 + 0.3*x + z))"
    result, crude, smooth = run_study(
        text, "y ~ x", "y ~ x + s(time)", latent="z", n=1000, replicates=100
    )
    assert result.truth.value == pytest.approx(0.3)
    assert_converges_to(crude, 0.955, "confounding", rel=0.03)
    assert 0 < smooth.bias < crude.bias
    assert (smooth.valid, smooth.biased) == (False, True)
    assert "only part of the bias" in join_messages(smooth)


def test_dummies_and_centering_hold_a_groups_causes_fixed_and_a_random_intercept_does_not():
    formulas = ("y ~ x", "y ~ x + C(school)", "y ~ within(x, school)", "y ~ x + (1 | school)")
    text, keys = "x = u + e; y = 0.5*x + u + e", {"u": {"per": "school"}}
    _, crude, dummies, centred, mixed = run_study(text, *formulas, n=1000, keys=keys, **SCHOOLS)
    assert_converges_to(crude, 1, "confounding", rel=0.03)
    assert_sound(dummies)
    assert (centred.valid, centred.biased) == (True, False)
    assert centred.estimate == pytest.approx(dummies.estimate)
    assert mixed.valid is False


def test_a_clustered_exposure_needs_a_model_of_the_clusters():
    keys = {"x": {"per": "school"}, "u": {"per": "school"}}
    formulas = ("y ~ x", "y ~ x + (1 | school)")
    result, plain, mixed = run_study(
        "y = 0.5*x + u + e", *formulas, replicates=2000, keys=keys, **SCHOOLS
    )
    assert get_fault_kinds(plain) == {"undercoverage"}
    assert plain.coverage == pytest.approx(0.42, abs=0.04)
    assert "cluster(school)" in join_messages(plain)
    assert_sound(mixed)
    assert mixed.rmse == pytest.approx(plain.rmse)
    assert result.recommended == mixed.name


def test_a_site_with_no_events_is_no_failure():
    text = "a = normal(0, 0.7); x = B(0.5); y = poisson(exp(-0.5 + 0.6*x + a))"
    spec = {"groups": {"site": {"size": 6}}, "keys": {"a": {"per": "site"}}, "latent": "a"}
    result, dummies = run_study(text, "y ~ x + C(site)", n=120, **spec)
    assert result.truth.value == pytest.approx(0.6)
    assert (dummies.failed, dummies.valid) == (0, True)


def test_a_weak_instrument_is_never_sound():
    iv = {"formula": "y ~ x", "method": "iv", "instruments": ["z"]}
    result, weak = run_study("x = 0.05*z + u + e; y = u + e", iv, latent="u", replicates=2000)
    assert get_fault_kinds(weak) >= {"weak_instrument", "unstable"}
    assert not result.record.passes


def test_treatments_over_time_need_weighting():
    text = "a0 = B(0.5); l = a0 + u + e; a1 = L(l); y = a0 + a1 + 2*u + e"
    ipw = {"formula": "y ~ a0 + a1", "method": "ipw", "propensity": ["a0 ~ 1", "a1 ~ a0 + l"]}
    spec = {"latent": "u", "question": {"exposure": ["a0", "a1"]}, "n": 5000, "replicates": 200}
    result, crude, adjusted, weighted = run_study(
        text, "y ~ a0 + a1", "y ~ a0 + a1 + l", ipw, **spec
    )
    assert_truth(result, 2)
    assert_converges_to(crude, 3.209, "confounding")
    assert (adjusted.valid, adjusted.biased) == (False, True)
    assert adjusted.estimate == pytest.approx(1, abs=0.03)
    assert weighted.valid
    assert weighted.estimate == pytest.approx(2, abs=0.1)
    assert build_model(text, "u", question=spec["question"]).adjust().to_dict()["sets"] == []


def test_dummies_in_short_panels_ask_for_longer_ones():
    """Nickell's bias, which more units do not mend."""
    spec = {"groups": {"school": {"size": 5, "series": True}}, "keys": {"u": {"per": "school"}}}
    text = "x = u + 0.6*lag(y) + e; y = 0.5*x + u + e"
    _, dummies = run_study(text, "y ~ x + C(school)", n=100, latent="u", **spec)
    assert get_fault_kinds(dummies) == {"small_sample"}
    assert "Add rows to each school" in join_messages(dummies)


def test_centering_adjusts_for_nothing_if_the_exposure_is_the_groups_own():
    keys = {"x": {"per": "school"}, "u": {"per": "school"}}
    formula = "y ~ within(x, school) + between(x, school)"
    _, split = run_study("x = u + e; y = 0.5*x + u + e", formula, keys=keys, **SCHOOLS)
    assert split.valid is False


def test_a_latent_mean_is_not_told_to_be_one():
    few = td.load("schools").analyze(n=30)["latent_mean"]
    assert (few.biased, "measurement_error" in get_fault_kinds(few)) == (True, False)


@pytest.mark.parametrize(
    ("term", "fault"),
    [
        ("within(c, g)", "collider"),
        ("(1 + c | g)", "collider"),
        ("within(m, g)", "mediator"),
        ("I(y > 0)", "descendant"),
    ],
)
def test_a_partial_adjustment_still_opens_or_blocks_a_path(term, fault):
    text = "m = x + e; y = 0.5*x + m + e; c = x + y + e"
    _, partial = run_study(text, f"y ~ x + {term}", replicates=50, groups={"g": {"size": 25}})
    assert (partial.valid, partial.biased, fault in get_fault_kinds(partial)) == (False, True, True)


def test_an_outer_groups_mean_stays_as_it_was():
    groups = {"school": {"size": 50}, "room": {"size": 5, "within": "school"}}
    spec = {"groups": groups, "keys": {"x": {"per": "room"}}}
    result, exact = run_study(
        "y = x + group_mean(x, school) + e", "y ~ x + between(x, school)", **spec
    )
    assert result.truth.value == 1
    assert_sound(exact)


@pytest.mark.parametrize(
    ("text", "formula"),
    [
        ("x = normal(0, 1 - time/600); y = x + x^2 + e", "y ~ x"),
        ("x = 3*exp(-time/100) + e; y = x + 3*exp(-time/100) + e", "y ~ x + time"),
    ],
)
def test_the_limit_keeps_to_the_same_span_of_time(text, formula):
    _, wrong = run_study(text, formula)
    assert get_fault_kinds(wrong) == {"misspecified"}
    assert wrong.limit == pytest.approx(wrong.estimate, abs=0.15 * abs(wrong.bias))


def test_a_verdict_does_not_depend_on_the_other_candidates():
    spec = {"groups": {"school": {"size": 5, "series": True}}, "keys": {"u": {"per": "school"}}}
    text, dummies = "x = u + 0.6*lag(y) + e; y = 0.5*x + u + e", "y ~ x + C(school)"
    alone = run_study(text, dummies, n=100, latent="u", **spec)[1]
    beside = run_study(text, dummies, "y ~ x + between(x, school)", n=100, latent="u", **spec)[1]
    assert (alone.valid, alone.flags) == (beside.valid, beside.flags)


def test_no_set_is_offered_that_only_outlasts_the_unrolled_graph():
    """A moving average depends on all of its past, so no finite set of lags closes every path."""
    moving_average = build_model("x = arma([], [0.5]); y = 0.5*lag(y) + x + arma([], [0.5])")
    assert moving_average.adjust().to_dict()["sets"] == []
    assert "leave noise" not in repr(moving_average.analyze(replicates=50)).lower()


def test_a_half_split_formula_is_told_to_split_the_rest():
    spec = {"groups": {"school": {"size": 5}}, "keys": {"u": {"per": "school"}}, "latent": "u"}
    formulas = ("y ~ within(x, school) + z", "y ~ x + z + between(x, school) + between(z, school)")
    _, half, whole = run_study("x = u + z + e; y = 0.5*x + u + z + e", *formulas, **spec)
    assert "between(z, school)" in join_messages(half)
    assert (whole.valid, whole.biased) == (True, False)


def test_a_varying_slope_needs_more_than_a_varying_intercept():
    spec = {"keys": {"u": {"per": "school"}}, **SCHOOLS}
    formulas = ("y ~ x + (1 | school)", "y ~ x + (1 + x | school)")
    _, intercepts, slopes = run_study("y = (1 + u)*x + e", *formulas, **spec)
    assert "(1 + x | school)" in join_messages(intercepts)
    assert_sound(slopes)


def test_a_models_graph_holds_its_past_as_a_hidden_cause():
    assert not build_model(AUTOREGRESSIVE_MODEL).graph.check().valid
    assert build_model("y = 0.5*lag(y) + x + e").graph.check().valid
    assert build_model(AUTOREGRESSIVE_MODEL).adjust(["lag(y)"]).valid
