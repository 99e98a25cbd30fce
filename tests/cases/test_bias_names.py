"""Each bias of the graph, with its size by path tracing."""

import json
from pathlib import Path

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

CONTROLS = (Path(__file__).parents[1] / "graph/data/controls.jsonl").read_text().splitlines()
MEDIATION = "m = 0.8*x + e; y = 0.3*x + 0.5*m + e"


def test_a_collider_fits_best_and_is_wrong():
    text = "x = e; y = 0.75*x + e; c = 0.75*x + 0.75*y + e"
    result, simple, both, without = run_study(text, "y ~ x", "y ~ x + c", "y ~ c", n=100)
    assert_sound(simple)
    assert_converges_to(both, 0.12, "collider")
    assert both.flags[0].path == "x -> c <- y"
    assert both.aic_best > simple.aic_best == 0
    assert (without.valid, "no_exposure" in get_fault_kinds(without)) == (False, True)
    assert result.recommended == "y ~ x"


def test_a_mediator_is_wrong_for_the_total_effect_and_right_for_the_direct():
    result, adjusted = run_study(MEDIATION, "y ~ x + m")
    assert result.truth.value == pytest.approx(0.7)
    assert_converges_to(adjusted, 0.3, "mediator")
    result, adjusted, open_ = run_study(
        MEDIATION, "y ~ x + m", "y ~ x", question={"effect": "direct"}
    )
    assert result.truth.value == pytest.approx(0.3)
    assert_sound(adjusted)
    assert_converges_to(open_, 0.7, "mediator")
    assert build_model(MEDIATION).effect(effect="indirect").value == pytest.approx(0.4)
    with pytest.raises(td.TruedagError, match="indirect"):
        run_study(MEDIATION, question={"effect": "indirect"})


@pytest.mark.parametrize("effect", ["total", "direct"])
def test_a_confounded_mediator_is_wrong_for_both(effect):
    text = "m = 0.8*x + u + e; y = 0.3*x + 0.5*m + u + e"
    result, adjusted = run_study(text, "y ~ x + m", latent="u", question={"effect": effect})
    assert (adjusted.valid, adjusted.biased) == (False, True)
    assert adjusted.limit == pytest.approx(-0.1)
    assert ("No adjustment can work" in result.advice) == (effect == "direct")


def test_a_descendant_of_a_mediator():
    _, adjusted = run_study("m = x + e; y = m + e; d = m + e", "y ~ x + d")
    assert_converges_to(adjusted, 0.5, "descendant")


def test_m_bias():
    text = "x = a + e; m = a + b + e; y = 0.5*x + b + e"
    _, opened, none, closed = run_study(text, "y ~ x + m", "y ~ x", "y ~ x + m + a")
    assert_converges_to(opened, 0.3, "collider")
    assert_sound(none)
    assert_sound(closed)


def test_an_instrument_amplifies_bias():
    text = "x = 2*z + u + e; y = 0.5*x + u + e"
    result, crude, adjusted = run_study(text, "y ~ x", "y ~ x + z", latent="u")
    assert_converges_to(crude, 0.667, "confounding")
    assert_converges_to(adjusted, 1, "confounding")
    assert "amplification" in get_flag_kinds(adjusted)
    assert result.recommended is None
    assert result.suggestion.candidate["instruments"] == ["z"]


def test_only_observed_sets_are_offered():
    hidden = build_model("w = u + e; x = w + e; y = x + u + e", "u")
    assert hidden.adjust().to_dict()["sets"] == [["w"]]
    result = hidden.analyze(replicates=600)
    assert {c.formula for c in result.candidates} == {"y ~ x", "y ~ x + w"}
    assert_converges_to(result["none"], 1.333, "confounding")
    assert result[result.recommended].formula == "y ~ x + w"


def test_a_latent_covariate_makes_an_oracle_which_is_not_recommended():
    result, oracle, _ = run_study("x = u + e; y = x + u + e", "y ~ x + u", "y ~ x", latent="u")
    assert (oracle.oracle, oracle.biased, result.recommended) == (True, False, None)


def test_paths_that_cancel_are_not_called_sound():
    _, crude, half = run_study("x = a + b + e; y = 0.5*x + a - b + e", "y ~ x", "y ~ x + a")
    assert (crude.valid, crude.biased) == (False, False)
    assert get_flag_kinds(crude) == {"confounding", "no_visible_bias"}
    assert_converges_to(half, 0, "confounding")


def test_a_one_to_one_transform_blocks_as_its_parent_does():
    _, adjusted = run_study("f = 1.8*z + 32; x = z + e; y = 0.5*x + z + e", "y ~ x + f")
    assert_sound(adjusted)


def test_a_transform_that_loses_information_does_not():
    _, adjusted = run_study("f = z > 0; x = z + e; y = 0.5*x + z + e", "y ~ x + f")
    assert (adjusted.valid, adjusted.biased) == (False, True)


def test_power_under_no_effect_is_called_type_i_error():
    result, crude = run_study("x = z + e; y = 0.2*z + e", "y ~ x")
    assert_converges_to(crude, 0.1, "confounding")
    assert "type I error" in repr(result)


def test_a_valid_set_in_the_misspecification():
    text = "x = z^2 + e; y = 0.5*x + z^2 + e"
    _, line, curve = run_study(text, "y ~ x + z", "y ~ x + I(z^2)")
    assert line.valid
    assert_converges_to(line, 1.167, "misspecified")
    assert line.limit == pytest.approx(1.167, abs=0.03)
    assert_sound(curve)


@pytest.mark.parametrize("square", ["z^2", "z**2"])
def test_a_bare_square_is_never_dropped_silently(square):
    with pytest.raises(td.TruedagError, match=r"I\(z"):
        run_study("x = z^2 + e; y = 0.5*x + z^2 + e", f"y ~ x + {square}")


def test_the_table_2_fallacy():
    text = "z = u + e; x = 0.5*z + e; y = x + 0.3*z + u + e"
    result, adjusted = run_study(text, "y ~ x + z", latent="u")
    assert_sound(adjusted)
    assert [(c.variable, c.meaning) for c in adjusted.coefficients] == [("z", "neither")]
    assert "neither its total nor its direct effect" in repr(result)


def test_precision_is_a_note():
    result, none, good, bad = run_study(
        "x = 2*i + e; y = x + 2*p + e", "y ~ x", "y ~ x + p", "y ~ x + i"
    )
    for candidate in (none, good, bad):
        assert_sound(candidate)
    assert "narrower" in join_messages(good)
    assert "wider" in join_messages(bad)
    assert result.recommended == "y ~ x + p"


def test_no_adjustment_needed_and_none_sufficing_are_different_answers():
    unconfounded = build_model("y = x + e").adjust().to_dict()
    unidentified = build_model("x = u + e; y = x + u + e", "u").adjust().to_dict()
    assert (unconfounded["sets"], unidentified["sets"]) == ([[]], [])


@pytest.mark.parametrize("case", [*map(json.loads, CONTROLS)], ids=lambda case: case["id"])
def test_good_and_bad_controls_have_their_slopes_and_variances(case):
    edges = " ".join(f"{a} -> {b} [beta={beta}]" for a, b, beta in case["edges"])
    latent = " ".join(f"{name} [latent]" for name in case["latent"])
    graph = td.loads(f"dag {{ X [exposure] Y [outcome] {latent} {edges} }}")
    result = graph.analyze(400, 1500, seed=1, candidates={"without": "Y ~ X", "with": "Y ~ X + Z"})
    assert result.truth.value == pytest.approx(case["true_total"])
    for candidate in result.candidates:
        slope, variance = case[f"slope_{candidate.name}"], case[f"nvar_{candidate.name}"]
        assert candidate.valid == case[f"valid_{candidate.name}"]
        assert candidate.limit == pytest.approx(slope)
        assert candidate.estimate == pytest.approx(slope, abs=4.5 * candidate.bias_mcse)
        assert 400 * candidate.model_se**2 == pytest.approx(variance, rel=0.03)
        assert 400 * candidate.empirical_se**2 == pytest.approx(variance, rel=0.15)


def test_no_path_runs_through_a_constant():
    confounded = build_model("x = z + e; y = x + z + e")
    assert_sound(confounded.do(z=1).analyze(candidates=["y ~ x"]).candidates[0])
    _, constant = run_study("z = B(0.5); k = 0*z; x = z + e; y = x + z + e", "y ~ x + k")
    assert get_fault_kinds(constant) == {"confounding"}


def test_a_confounded_term_of_recover_is_named_for_what_it_is():
    text = "z = u + e; x = 0.5*z + e; y = x + 0.3*z + u + e"
    _, adjusted = run_study(text, "y ~ x + z", latent="u", recover={"z": 0.3})
    assert [(flag.kind, flag.nodes) for flag in adjusted.faults] == [("confounding", ("z",))]


def test_the_alternative_design_names_only_what_could_work():
    result = run_study("x = z + u + e; x2 = x^2; y = x + u + e", latent="u", replicates=20)
    assert result.suggestion.candidate["instruments"] == ["z"]
    pair = {"exposure": ["x", "w"]}
    result = run_study("x = u + e; y = x + w + u + e", latent="u", question=pair, replicates=20)
    assert "ipw" not in result.advice
