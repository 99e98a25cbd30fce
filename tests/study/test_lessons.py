"""Each bundled example shows the lesson that it describes."""

from functools import cache

import pytest

import truedag as td

VERDICTS = {
    "ar_trend": {"no_time": "undercoverage", "smooth_time": "undercoverage"},
    "berkson": {"everyone": "sound", "patients": "selection"},
    "bias_amplification": {"crude": "confounding", "with_access": "confounding"},
    "birth_weight": {"all_births": "sound", "light_births": "selection"},
    "collider": {"simple": "sound", "everything": "collider"},
    "confounder": {"crude": "confounding", "adjusted": "sound"},
    "effect_modifier": {
        "crude": "confounding",
        "with_height": "sound",
        "with_modifier": "sound",
        "athletes_only": "selection",
    },
    "front_door": {"regression": "confounding", "front_door": "sound"},
    "instrument": {"regression": "confounding", "iv": "sound"},
    "linear": {"raw": "sound", "standardised": "sound"},
    "m_bias": {"crude": "sound", "with_clubs": "collider"},
    "measurement_error": {
        "crude": "confounding",
        "with_recall": "measurement_error",
        "with_diet": "sound (oracle)",
    },
    "mediator": {"simple": "sound", "with_fitness": "mediator"},
    "missing_data": {"simple": "sound", "with_sleep": "selection"},
    "noncollapsibility": {"crude": "sound", "adjusted": "sound"},
    "occupancy": {"share_seen": "misspecified"},
    "orchids": {"line": "sound"},
    "schools": {"group_means": "measurement_error", "latent_mean": "sound"},
    "seasonal_infection": {"age_only": "sound", "with_season": "sound"},
    "simpson": {"pooled": "confounding", "by_size": "sound"},
    "table_2": {"adjusted": "sound"},
    "treatment_feedback": {"crude": "confounding", "adjusted": "collider", "weighted": "sound"},
    "trend_confounding": {"no_time": "confounding", "smooth_time": "confounding"},
    "variable_selection": {"by_graph": "sound"}
    | dict.fromkeys(["stepwise", "screen", "lasso", "bma", "bayes_lasso", "horseshoe"], "collider"),
}


@cache
def analyze_example(name):
    return td.load(name).analyze(replicates=100 if name == "variable_selection" else 500)


def get_recovery_table(name, candidate):
    return analyze_example(name).recovery.query("candidate == @candidate").set_index("term")


@pytest.mark.parametrize("name", VERDICTS)
def test_verdicts(name):
    assert td.load(name).description
    assert {key: analyze_example(name)[key].verdict for key in VERDICTS[name]} == VERDICTS[name]


def test_a_smooth_of_time_improves_coverage_without_reaching_95_percent():
    plain, smooth = analyze_example("ar_trend").candidates
    assert plain.coverage == pytest.approx(0.6, abs=0.08)
    assert plain.coverage + 0.08 < smooth.coverage < 0.92
    assert smooth.crps < plain.crps


def test_a_smooth_of_time_leaves_some_confounding():
    plain, smooth = analyze_example("trend_confounding").candidates
    assert 0.1 * plain.bias < smooth.bias < 0.8 * plain.bias


def test_a_weak_season_sharpens_a_precise_outcome_and_not_a_binary_one():
    sd = analyze_example("seasonal_infection").recovery.set_index("candidate")["empirical_se"]
    assert sd["with_season"] / sd["age_only"] == pytest.approx(2 / 3, abs=0.07)
    assert sd["binary_with_season"] / sd["binary_age_only"] == pytest.approx(1, abs=0.03)


def test_season_alone_is_significant_in_about_a_quarter_of_data_sets():
    alone = td.load("seasonal_infection").ask("season", "prevalence", contrast=["x", "x + 0.01"])
    (season,) = alone.analyze(replicates=500, candidates=["prevalence ~ season"]).candidates
    assert season.power == pytest.approx(0.25, abs=0.06)


def test_small_groups_attenuate_the_between_effect():
    """The between slope is (9 - 0.5 / 2) / (9 + 1 / 2)."""
    assert get_recovery_table("schools", "group_means").estimate[
        "between(x, school)"
    ] == pytest.approx(8.75 / 9.5, abs=0.003)
    assert list(get_recovery_table("schools", "latent_mean").estimate) == pytest.approx(
        [-0.5, 1, 1.5], abs=0.008
    )


def test_repeat_visits_tell_absence_from_oversight():
    seen = get_recovery_table("occupancy", "share_seen").estimate["Intercept"]
    assert seen == pytest.approx(0.75 * (1 - 0.6**3), abs=0.01)
    assert list(get_recovery_table("occupancy", "model").estimate) == pytest.approx(
        [0.75, 0.4], abs=0.02
    )
    once = td.load("occupancy").set(visits=1).analyze(replicates=100)
    assert once["model"].failed == 100
    assert "apart" in repr(once)


def test_orchids_recovers_all_three_parameters():
    assert list(get_recovery_table("orchids", "line").estimate) == pytest.approx(
        [250, 50, 7.5], abs=0.1
    )


def test_the_paradoxes_reverse_the_sign():
    for name, wrong in (("simpson", "pooled"), ("birth_weight", "light_births")):
        assert analyze_example(name)[wrong].estimate < 0 < analyze_example(name).truth.value


def test_each_other_coefficient_is_named():
    meanings = {c.variable: c.meaning for c in analyze_example("table_2")["adjusted"].coefficients}
    assert meanings == {"age": "direct", "income": "neither"}
