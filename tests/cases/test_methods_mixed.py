"""The methods beyond one regression, mixed with groups, measurements, selection and each other."""

import numpy as np
import pytest
from helpers.models import (
    assert_converges_to,
    assert_sound,
    build_model,
    get_fault_kinds,
    get_flag_kinds,
    join_messages,
    run_study,
)

import truedag as td

PER = {"per": "school"}
SPLIT = "within(w, school) + between(w, school)"


def build_school_options(size, *names, **keys):
    return {"groups": {"school": {"size": size}}, "keys": dict.fromkeys(names, PER) | keys}


def build_iv_candidate(formula, *instruments):
    return {"formula": formula, "method": "iv", "instruments": list(instruments)}


def build_frontdoor_candidate(mediator, **keys):
    return {"formula": "y ~ x", "method": "frontdoor", "mediator": mediator, **keys}


def analyze_named_candidates(text, *candidates, n=500, replicates=300, **spec):
    entries = {f"c{i}": candidate for i, candidate in enumerate(candidates)}
    result = build_model(text, **spec).analyze(n, replicates, candidates=entries)
    return (result, *result.candidates)


CONFOUNDED_INSTRUMENT = "z = a + e; x = z + u + e; y = x + u + a + e"


def test_dummies_are_advised_only_if_they_leave_the_instrument_some_variation():
    # cov(z, y) / cov(z, x) = 3 / 2
    _, absorbed = analyze_named_candidates(
        CONFOUNDED_INSTRUMENT,
        build_iv_candidate("y ~ x", "z"),
        latent="a u",
        **build_school_options(10, "a", "z"),
    )
    assert_converges_to(absorbed, 1.5, "confounding", rel=0.02)
    assert "C(school)" not in absorbed.flags[0].message
    _, free = analyze_named_candidates(
        CONFOUNDED_INSTRUMENT,
        build_iv_candidate("y ~ x", "z"),
        latent="a u",
        **build_school_options(10, "a"),
    )
    assert "can be held fixed by C(school)" in join_messages(free)


def test_an_instrument_centered_in_its_group_is_free_of_the_groups_confounders():
    candidate = build_iv_candidate("y ~ x", "within(z, school)")
    _, centred = analyze_named_candidates(
        CONFOUNDED_INSTRUMENT, candidate, latent="a u", **build_school_options(10, "a")
    )
    assert (centred.valid, centred.biased, get_fault_kinds(centred)) == (True, False, set())


@pytest.mark.parametrize("direct_effect", [0, 1])
def test_the_group_as_an_instrument_stands_for_all_that_is_drawn_in_it(direct_effect):
    text = "x = 2*a + u + e; y = x + u + e" + " + a" * direct_effect
    result, by_group = analyze_named_candidates(
        text,
        build_iv_candidate("y ~ x", "C(school)"),
        latent="a u",
        **build_school_options(50, "a"),
    )
    assert by_group.valid is not bool(direct_effect)
    assert "weak_instrument" not in get_flag_kinds(by_group)
    if not direct_effect:
        result = run_study(text, latent="a u", replicates=50, **build_school_options(50, "a"))
        assert result.suggestion.candidate["instruments"] == ["C(school)"]


def test_an_instrument_is_not_given_up_if_the_formula_can_be_repaired():
    text = "x = z + w + u + e; c = x + e; y = x + u + 0.5*w + e"
    _, opened, one_bad = analyze_named_candidates(
        text,
        build_iv_candidate("y ~ x + c", "z"),
        build_iv_candidate("y ~ x", "z", "w"),
        latent="u",
    )
    assert join_messages(opened).endswith("Leave c out.")
    assert join_messages(one_bad).endswith("Put it in the formula instead. Adjust for w.")


FRONTDOOR_MODEL = "x = u + e; m = x + e; y = m + u + e"


def test_an_instruments_sigma_allows_for_the_error_in_the_effect():
    recover = {"sigma": 2**0.5}
    text = "x = z + u + e; y = x + u + e"
    result, _ = analyze_named_candidates(
        text, build_iv_candidate("y ~ x", "z"), latent="u", recover=recover, replicates=600
    )
    # sigma^2 / 2n, plus (cov(x, error) / sigma)^2 times the effect's variance, 2 / n
    assert result.recovery.model_se[0] == pytest.approx((2 / 500) ** 0.5, rel=0.05)


def test_an_unobserved_node_is_advised_through_the_term_that_holds_it():
    groups = {"school": {"size": 25, "within": "district"}, "district": {"size": 100}}
    spec = {"groups": groups, "keys": {"a": PER, "d": {"per": "district"}}, "latent": "a d u"}
    text = "x = 2*a + d + u + e; y = x + d + u + e"
    _, by_group = analyze_named_candidates(
        text, build_iv_candidate("y ~ x", "C(school)"), replicates=50, **spec
    )
    assert "d can be held fixed by C(district)" in join_messages(by_group)


def test_weights_for_several_exposures_leave_a_mediator_open():
    text = "a = L(0.5*z); b = L(0.5*z); m = a + b + e; y = a + b + m + z + e"
    weighted = {"formula": "y ~ a + b", "method": "ipw", "propensity": ["a ~ z", "b ~ z"]}
    _, total = analyze_named_candidates(
        text, weighted, question={"exposure": ["a", "b"], "effect": "direct"}
    )
    assert_converges_to(total, 4, "mediator")


def test_the_front_door_survives_selection_that_leaves_the_mediator_alone():
    _, by_x, by_m = analyze_named_candidates(
        FRONTDOOR_MODEL,
        build_frontdoor_candidate("m", where="x > 0"),
        build_frontdoor_candidate("m", where="m > 0"),
        latent="u",
    )
    assert_sound(by_x)
    assert (by_m.valid, get_fault_kinds(by_m)) == (False, {"selection"})
    assert_sound(
        analyze_named_candidates(
            FRONTDOOR_MODEL, build_frontdoor_candidate("m"), latent="u", select="x + u > 0"
        )[1]
    )


def test_a_measurement_of_the_mediator_is_measurement_error():
    # Given x, the reading has a reliability of 1/2.
    keys = {"w": {"measures": "m"}}
    _, noisy = analyze_named_candidates(
        f"{FRONTDOOR_MODEL}; w = m + e", build_frontdoor_candidate("w"), latent="u m", keys=keys
    )
    assert_converges_to(noisy, 0.5, "measurement_error")


def test_a_front_door_that_missing_values_close_is_not_advised():
    keys = {"m": {"missing": "bernoulli(logistic(m))"}}
    result, _ = analyze_named_candidates(
        FRONTDOOR_MODEL, "y ~ x", latent="u", keys=keys, replicates=50
    )
    assert "frontdoor" not in result.advice


def test_propensities_may_factor_simultaneous_exposures_in_either_order():
    text = "a = L(0.5*z); b = L(0.5*z + a); y = a + b + a*b + z + e"
    weighted = {"formula": "y ~ a * b", "method": "ipw", "propensity": ["b ~ z", "a ~ z + b"]}
    _, reverse = analyze_named_candidates(text, weighted, n=1000, question={"exposure": ["a", "b"]})
    assert_sound(reverse)


def test_two_models_that_each_do_an_unrelated_half_are_not_called_invalid():
    # Given x, z is unrelated to w even in the kept rows, so the weights still balance z.
    text = "x = L(0.7*z); y = x + z + w + e"
    keys = {"y": {"missing": "bernoulli(logistic(-1 + 2 * x * w))"}}
    weighted = {"formula": "y ~ x + w", "method": "ipw", "propensity": "x ~ z"}
    _, halves = analyze_named_candidates(text, weighted, keys=keys)
    assert (halves.valid, halves.verdict) == (None, "no bias seen")


@pytest.mark.parametrize(
    ("text", "question", "rest", "plain"),
    [
        ("w = a + e; y = a + e", {"exposure": "a"}, "", 0.8),  # the reliability, 1 / (1 + 1/4)
        ("w = a + e; x = a + e; y = x + a + e", {}, "x + ", 1 + 0.2 / 1.2),
    ],
)
def test_a_latent_mean_stands_for_what_its_rows_read(text, question, rest, plain):
    groups = build_school_options(4, "a", *["x"] * bool(rest), w={"measures": "a"})
    formula = f"y ~ {rest}{SPLIT}"
    corrected = {"formula": formula, "method": "latent_mean"}
    result, latent, noisy = analyze_named_candidates(
        text, corrected, formula, n=2000, latent="a", question=question, **groups
    )
    assert (latent.verdict, result.recommended) == ("no bias seen", "c0")
    assert_converges_to(noisy, plain, "measurement_error")
    assert "latent_mean" in join_messages(noisy)


def test_no_remedy_names_what_the_method_would_refuse():
    robust = {"formula": "y ~ x * z", "method": "aipw", "propensity": "x ~ z"}
    text = "x = L(0.5*z); y = x + u + z + e"
    _, clustered = analyze_named_candidates(
        text, robust, latent="u", **build_school_options(10, "x", "z", "u")
    )
    assert 'se = "cluster(school)"' in join_messages(clustered)
    assert "| school" not in join_messages(clustered)
    _, part = analyze_named_candidates("x = L(0.5*z); y = x + x*z + e", robust | {"where": "z > 0"})
    assert_converges_to(part, 1 + np.sqrt(2 / np.pi), "selection")
    assert "weights" not in join_messages(part)


def test_a_bias_on_which_the_graph_has_no_say_still_gets_a_sentence():
    # Given x, z has a variance of 1/2, so the penalty takes 0.6 off its coefficient.
    lasso = {"formula": "y ~ x + z", "method": "lasso", "penalty": 0.3}
    result, shrunk, _ = analyze_named_candidates(
        "x = z + e; y = x + z + e", lasso, lambda data: (data.z.mean(), 1)
    )
    assert shrunk.limit == pytest.approx(1.3, abs=0.02)
    assert result.notes[0].startswith("c0 ")
    assert result.notes[1].startswith("c1 ")
    assert result.recommended is None


@pytest.mark.parametrize(
    ("levels", "contrast", "returned", "effect", "se"),
    [
        ("ab", "ab", {"x": (2, 1)}, 2, 1),
        ("ab", "ba", {"x": (2, 1)}, -2, 1),
        ("ab", "ba", {"x[T.b]": (2, 1)}, -2, 1),
        ("ab", "ba", {"x[T.a]": (-2, 1)}, -2, 1),
        ("abc", "ac", {"x[T.b]": (2, 1), "x[T.c]": (5, 3)}, 5, 3),
        ("abc", "bc", {"x[T.b]": (2, 1), "x[T.c]": (5, 3)}, 3, None),
    ],
)
def test_a_functions_terms_follow_a_contrast_of_levels(levels, contrast, returned, effect, se):
    fractions = [1 / len(levels)] * len(levels)
    text = f'x = categorical({[*levels]}, {fractions}); y = 2*(x == "b") + e'
    question = {"contrast": [*contrast]}
    result, fixed = analyze_named_candidates(
        text, lambda data: returned, replicates=5, question=question
    )
    assert (fixed.estimate, fixed.model_se) == (effect, se)
    assert "<function" not in result.advice


def analyze_occupancy(psi, p, n, **keys):
    nodes = {"o": f"bernoulli({psi})", "seen": f"binomial(3, {p} * o)"}
    candidate = {"formula": "cbind(seen, 3 - seen) ~ 1", "method": "occupancy", **keys}
    spec = td.Model(nodes, recover={"occupancy": psi}, candidates={"c": candidate})
    return spec.analyze(n, 300, seed=1)


def test_a_parameter_that_selection_moves_is_not_called_misspecified():
    assert get_fault_kinds(analyze_occupancy(0.6, 0.4, 300, where="seen > 0")["c"]) == {"selection"}


def test_a_parameter_that_only_needs_more_rows_is_not_recommended():
    result = analyze_occupancy(0.98, 0.2, 40)
    assert "small_sample" in get_fault_kinds(result["c"])
    assert result.recommended is None


def test_a_sweep_keeps_one_scale():
    nodes = {"x": "bernoulli(0.5)", "y": "binomial(k, 0.2 + 0.2 * x)"}
    spec = td.Model(nodes, params={"k": 1}, question={"exposure": "x", "outcome": "y"})
    cells = spec.sweep({"k": [1, 3]}, replicates=20, seed=1).to_dict()["cells"]
    assert [cell["truth"]["value"] for cell in cells] == pytest.approx([0.2, 0.6])


def test_a_list_cannot_be_swept():
    with pytest.raises(td.TruedagError, match="it is a list"):
        build_model("y = x + e", params={"b": [1, 2]}).sweep({"b": [[1, 2], [3, 4]]})


@pytest.mark.parametrize(("size", "ends", "expected"), [(10, {0}, 460), ([4, 16], {0, 4}, 503)])
def test_a_cluster_trial_is_sized_in_complete_clusters(size, ends, expected):
    text = "x = B(0.5); u = normal(0, 0.5); y = 0.5*x + u + e"
    spec = build_model(
        text, "u", candidates={"c": "y ~ x + (1 | school)"}, **build_school_options(size, "x", "u")
    )
    (sample_size,) = spec.power(replicates=600).candidates
    assert {n % np.sum(size) for n in (sample_size.low, sample_size.n, sample_size.high)} <= ends
    # Clusters of 10: 4 * 2.8^2 * (0.25 + 1/10) / 0.5^2 = 44, and 2 for the t distribution.
    # Clusters of 4 and 16 have a mean precision of 2.6, against 2.857, so they need 10% more.
    assert sample_size.n == pytest.approx(expected, rel=0.15)


def test_a_function_with_no_standard_error_has_no_power():
    spec = build_model("y = x + e", candidates={"c": lambda data: (data.y.mean(), None)})
    assert "no standard error" in spec.power().candidates[0].message
