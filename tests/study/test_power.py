import pytest
from helpers.models import build_model
from statsmodels.stats.power import TTestIndPower

import truedag as td


@pytest.mark.parametrize(("effect", "target"), [(0.5, 0.8), (0.25, 0.9), (1.2, 0.8)])
def test_sample_sizes_agree_with_the_t_test(effect, target):
    balanced = build_model(f"x = time % 2; y = {effect}*x + e", question={"contrast": [0, 1]})
    (size,) = balanced.power(target, candidates=["y ~ x"]).candidates
    expected = 2 * TTestIndPower().solve_power(effect, alpha=0.05, power=target)
    assert size.n == pytest.approx(expected, rel=0.04, abs=1.5)
    assert size.low <= size.n <= size.high
    assert size.power == pytest.approx(target, abs=0.03)


def test_a_logistic_study_and_a_biased_candidate():
    study = build_model("x = L(z); y = L(-1 + 0.5*x + z)")
    result = study.power(replicates=3000, candidates={"right": "y ~ x + z", "crude": "y ~ x"})
    assert result["right"].n == pytest.approx(770, rel=0.06)
    assert (result["right"].biased, result["crude"].biased) == (False, True)
    assert "crude: this is the power to detect a biased estimate" in repr(result)


@pytest.mark.parametrize(
    ("text", "message"),
    [("y = 0.0001*x + e", "out of reach"), ("x = e; y = e", "every rejection is a type I error")],
)
def test_a_target_out_of_reach_is_reported(text, message):
    result = build_model(text).power(candidates=["y ~ x"])
    assert result.to_dict()["candidates"][0]["n"] is None
    assert message in repr(result)


def test_more_rows_in_a_few_clusters_level_off():
    keys = {"x": {"per": "school"}, "u": {"per": "school"}}
    few = build_model("y = 0.3*x + u + e", "u", keys, groups={"school": {"count": 10}})
    (mixed,) = few.power(max_n=20_000, candidates=["y ~ x + (1 | school)"]).candidates
    assert mixed.n is None


def test_a_percentage_is_refused():
    with pytest.raises(td.TruedagError, match=r"give 0\.8"):
        td.load("collider").power(80)


def build_cluster_trial():
    keys = {"x": {"per": "school"}, "u": {"per": "school"}}
    text = "x = randomize([0, 1]); y = 0.3*x + 0.3*u + e"
    return build_model(text, "u", keys, groups={"school": {"size": 10}}, n=400)


def compute_cluster_mean_sd(size):
    return (0.3**2 + 1 / size) ** 0.5


def test_the_cluster_count_agrees_with_a_t_test_on_cluster_means():
    result = build_cluster_trial().power(
        over="school", replicates=2000, candidates=["y ~ x + (1 | school)"]
    )
    (size,) = result.candidates
    expected = 2 * TTestIndPower().solve_power(
        0.3 / compute_cluster_mean_sd(10), alpha=0.05, power=0.8
    )
    assert size.value == pytest.approx(expected, rel=0.08)
    assert size.n == 10 * size.value


def test_the_cluster_size_agrees_with_a_t_test_on_cluster_means():
    result = build_cluster_trial().power(
        0.7, over="school.size", replicates=2000, candidates=["y ~ x + (1 | school)"]
    )
    (size,) = result.candidates
    power = TTestIndPower().power(0.3 / compute_cluster_mean_sd(size.value), 20, 0.05)
    assert power == pytest.approx(0.7, abs=0.035)
    assert size.n == 40 * size.value


@pytest.mark.parametrize("start", [0, -2])
def test_the_smallest_detectable_effect_agrees_with_the_t_test(start):
    nodes = {"x": "time % 2", "y": "effect * x + normal()"}
    model = td.Model(nodes, params={"effect": start}, n=100, seed=1).ask("x", "y", contrast=[0, 1])
    (size,) = model.power(over="effect", alpha=0.01, candidates=["y ~ x"]).candidates
    expected = TTestIndPower().solve_power(None, 50, 0.01, 0.8)
    assert size.value == pytest.approx(-expected if start else expected, rel=0.02)
    assert size.truth.value == pytest.approx(size.value)


@pytest.mark.parametrize(
    "options", [{"over": "schol"}, {"over": "effect"}, {"alpha": 5}, {"over": 3}]
)
def test_a_bad_search_option_is_refused_by_name(options):
    with pytest.raises(td.TruedagError, match=f"{next(iter(options))} must be"):
        build_cluster_trial().power(**options)
