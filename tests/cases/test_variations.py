"""The ideas of the other cases, mixed with one another. Expected values are by algebra."""

import itertools

import pytest
from helpers.identification import plan_model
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
from scipy.special import expit

PANEL = {"groups": {"school": {"size": 4, "series": True}}}
TRIAL = PANEL | {"keys": {"x": {"per": "school"}}}


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("y = 0.5*lag(y) + x + e", [1, 1.5, 1.75, 1.875]),
        ("y = x + lag(x) + e", [1, 2, 2, 2]),
        ("m = x + e; y = lag(m) + e", [0, 1, 1, 1]),
        ("m = x + y + e; y = 0.5*lag(m) + e", [0, 0.5, 0.75, 0.875]),
        ("y = B(0.1 + 0.4*x + 0.5*lag(y))", [0.4, 0.6, 0.7, 0.75]),
    ],
)
def test_an_exposure_per_series_lasts_and_builds_up(text, steps):
    text = f"x = B(0.5); {text}"
    result, crude = run_study(text, {"formula": "y ~ x", "se": "cluster(school)"}, **TRIAL)
    assert_truth(result, sum(steps) / 4, digits=6)
    assert_sound(crude)
    assert result.notes


def test_a_lasting_change_in_each_row_and_by_each_route():
    trial = build_model("x = B(0.5); y = 0.5*lag(y) + x + e", **TRIAL)
    assert [*trial.potential_outcomes(n=4).y_effect] == pytest.approx([1, 1.5, 1.75, 1.875])
    assert trial.effect(effect="direct").value == 1
    assert trial.effect(effect="indirect").value == pytest.approx(6.125 / 4 - 1)
    apart = build_model("x = B(0.5); z = 0.5*lag(z) + e; y = x + lag(z) + e", **TRIAL).effect()
    assert (apart.value, apart.exact) == (1, True)


def test_a_right_model_that_loses_the_first_step_is_not_misspecified():
    chance, effects = 0.0, []  # that the last outcome was 1
    for _ in range(4):
        low, high = (chance * expit(2 + x) + (1 - chance) * expit(x - 1) for x in (0, 1))
        chance = (low + high) / 2
        effects.append(high - low)
    text = "x = B(0.5); y = L(-1 + x + 3*lag(y))"
    result, lagged = run_study(text, "y ~ x + lag(y)", n=1000, **PANEL)
    assert_truth(result, sum(effects) / 4)
    assert_converges_to(lagged, sum(effects[1:]) / 3, "selection")


@pytest.mark.parametrize(
    "terms", ["within(x, school)", "x + between(x, school)", "x + C(school) + C(time)"]
)
def test_every_way_to_take_out_a_short_series_level_has_nickells_bias(terms):
    text, keys = "x = 0.6*lag(y) + e; y = 0.5*x + u + e", {"u": {"per": "school"}}
    _, fitted = run_study(
        text, f"y ~ {terms}", n=200, replicates=200, latent="u", keys=keys, **PANEL
    )
    assert fitted.bias < 0
    assert get_fault_kinds(fitted) == {"small_sample"}
    assert "Add rows to each school" in join_messages(fitted)


@pytest.mark.parametrize("x", ["categorical([1, 2], [0.5, 0.5])", "1 + B(0.5)"])
def test_an_exposure_coded_1_and_2_is_binary(x):
    result, fitted = run_study(f"x = {x}; y = 2*(x == 2) + e", "y ~ x")
    assert (result.truth.value, result.truth.contrast) == (2, ("1", "2"))
    assert_sound(fitted)


def test_the_default_contrast_stays_within_the_categories():
    text = "x = categorical([1, 2, 3], [0.3, 0.3, 0.4]); y = 2*(x == 2) + e"
    assert {*run_study(text, replicates=20).truth.contrast} < {"1", "2", "3"}


@pytest.mark.parametrize("pair", [*itertools.combinations(["a", "b", "change"], 2)])
def test_any_two_of_before_after_and_change_hold_all_three(pair):
    text = "change = b - a; x = a + b + e; y = x + a + 2*b + e"
    assert_sound(run_study(text, f"y ~ x + {' + '.join(pair)}")[1])


def test_a_sum_alone_holds_neither_part():
    """Given s, a keeps a variance of 0.5."""
    _, fitted = run_study("s = a + b; x = a + e; y = x + a + e", "y ~ x + s")
    assert fitted.valid is False
    assert fitted.limit == pytest.approx(1 + 0.5 / 1.5)


@pytest.mark.parametrize(
    ("text", "others", "kind"),
    [
        ("m = x + e; k = 2*m; y = m + e", "", "mediator"),
        ("m = x + e; k = m + a; y = m + e", " + a", "mediator"),
        ("y = x + e; c = x + y + e; k = exp(c)", "", "collider"),
        ("y = x + e; d = y + e; k = 2*d", "", "descendant"),
        ("y = x + e; k = exp(y)", "", "descendant"),
    ],
)
def test_the_term_to_leave_out_is_one_in_the_formula(text, others, kind):
    _, fitted = run_study(text, f"y ~ x + k{others}", replicates=20)
    (flag,) = (flag for flag in fitted.faults if flag.kind == kind)
    assert flag.nodes == ("k",)
    assert "Leave k out." in flag.message


def test_selection_on_the_outcome_is_no_reason_to_leave_a_confounder_out():
    _, crude = run_study("x = z + e; y = x + z + e", "y ~ x", select="y > 0", replicates=20)
    assert get_fault_kinds(crude) == {"confounding", "selection"}
    assert "Adjust for z." in join_messages(crude)


def test_a_set_that_fixes_the_exposure_is_not_recommended():
    spec = {"groups": {"school": {"size": 10}}, "latent": "u", "replicates": 20}
    keys = {"x": {"per": "school"}, "u": {"per": "school"}}
    result, _ = run_study("x = u + e; y = x + u + e", "y ~ x + C(school)", keys=keys, **spec)
    assert result.recommended is None
    assert "No adjustment can work" in result.advice
    result, _ = run_study("x = 2*z; y = x + z + e", "y ~ x + z", replicates=20)
    assert (result.recommended, "Use" in result.advice) == (None, False)
    proposer = plan_model("x = 2*z; y = x + e", ["y ~ x + z"]).proposals
    assert list(proposer.iterate_designs()) == [{"formula": "y ~ x"}]


def test_a_measurement_that_follows_the_exposure_is_no_alternative():
    spec = {"latent": "y", "keys": {"w": {"measures": "y"}}}
    result, fitted = run_study("y = x + e; w = y + 0.5*x + e", "w ~ x", **spec)
    assert_converges_to(fitted, 1.5, "measurement_error")
    assert "measuring y" in result.advice


@pytest.mark.parametrize(
    ("spec", "offered"),
    [({"select": "z > 0"}, True), ({"keys": {"z": {"missing": "x > 0"}}}, False)],
)
def test_an_instrument_is_offered_if_it_holds_in_the_rows_that_are_kept(spec, offered):
    result = run_study("x = z + u + e; y = x + u + e", latent="u", replicates=20, **spec)
    assert ("instruments" in result.advice) == offered


@pytest.mark.parametrize(
    ("text", "candidate", "advice"),
    [
        ("x = z^2 + e; y = x + z^2 + e", "y ~ x + z", "I(z^2)"),
        ("x = 1 + e; y = 2 + x + e", "y ~ x - 1", "intercept"),
        ("m = B(0.5); x = B(0.5 - 0.4*m); y = 2*x*m + e", "y ~ x + m", "m:x"),
        (
            "x = L(z^2 - 1); y = x + z^2 + e",
            {"formula": "y ~ x", "method": "ipw", "propensity": "x ~ z"},
            "I(z^2) to propensity",
        ),
    ],
)
def test_the_remedy_for_a_misspecification_fits_the_candidate(text, candidate, advice):
    _, fitted = run_study(text, candidate, replicates=200)
    assert get_fault_kinds(fitted) == {"misspecified"}
    assert advice in join_messages(fitted)
    assert not fitted.coefficients


def test_a_coefficient_in_an_interaction_is_not_called_an_effect():
    """That of m is 1, and its effect 1 + 3 * 0.5."""
    _, fitted = run_study("x = B(0.5); y = x + m + 3*x*m + z + e", "y ~ x * m + z", replicates=20)
    assert [coefficient.variable for coefficient in fitted.coefficients] == ["z"]


def test_the_bias_of_a_logit_with_many_dummies_is_not_excused():
    spec = {"groups": {"school": {"size": 4}}, "latent": "u", "keys": {"u": {"per": "school"}}}
    _, fitted = run_study(
        "x = u + e; y = L(x + u)", "y ~ x + C(school)", n=200, replicates=200, **spec
    )
    assert fitted.coefficient > 1.3  # against 1
    assert "noncollapsible" not in get_flag_kinds(fitted)


def test_a_formula_knows_pi():
    wave = "sin(2 * pi * time / 12)"
    text = f"x = {wave} + e; y = x + 2*{wave} + e"
    result, fitted = run_study(text, f"y ~ x + {wave}", n=120, recover={wave: 2})
    assert_sound(fitted)
    assert result.record.recovery[0].estimate == pytest.approx(2, abs=0.03)


def test_an_instrument_is_not_offered_with_dummies_that_would_absorb_it():
    keys = {"z": {"per": "school"}, "a": {"per": "school"}}
    text = "a = z + e; x = z + u + e; y = x + u + a + e"
    result = run_study(
        text, latent="u a", keys=keys, groups={"school": {"size": 10}}, replicates=20
    )
    assert "is an instrument" not in result.advice


def test_pi_is_known_in_offsets_and_conditions():
    candidate = {"formula": "y ~ x + offset(pi * z)", "where": "abs(x) < pi"}
    result, fitted = run_study("y = x + pi*z + e", candidate, n=400)
    assert_truth(result, 1)
    assert_sound(fitted)


def test_the_false_branch_is_the_reference_level():
    text = 'x = ifelse(z > 0, "treated", "control"); y = 2*(x == "treated") + e'
    result, crude = run_study(text, "y ~ x")
    assert_truth(result, 2, digits=6)
    assert_sound(crude)
    assert result.advice == "Use: y ~ x"


def test_a_constant_has_no_coefficient_to_explain():
    intervened = build_model("m = x + e; y = x + m + e").do(m=2)
    result = intervened.analyze(candidates=["y ~ x + m"])
    assert_sound(result["y ~ x + m"])
    assert "coefficient of m" not in str(result)
