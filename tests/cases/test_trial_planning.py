"""Cluster trials end to end: the lessons, solved params in studies, and sample sizes by formula."""

import pytest
from helpers.models import assert_sound, assert_truth, get_fault_kinds
from scipy import stats

import truedag as td

Z_SUM = stats.norm.ppf(0.975) + stats.norm.ppf(0.8)


def build_cluster_trial(**params):
    """A unit-variance outcome with a given ICC, in clinics of `size` patients."""
    return td.Model(
        {
            "u": {"equation": "normal(0, sqrt(icc))", "per": "clinic", "latent": True},
            "x": {"equation": "randomize([0, 1])", "per": "clinic"},
            "y": "effect * x + u + normal(0, sqrt(1 - icc))",
        },
        params={"effect": 0.3, "icc": 0.05, "size": 20} | params,
        groups={"clinic": {"size": "size"}},
        question={"exposure": "x", "outcome": "y"},
        candidates={"mixed": "y ~ x + (1 | clinic)"},
        n=800,
        replicates=600,
        seed=1,
    )


def compute_cluster_count(effect=0.3, icc=0.05, size=20, z_sum=Z_SUM):
    """The design-effect formula, with one more cluster per arm for the t distribution."""
    return 4 * z_sum**2 / effect**2 * (1 + (size - 1) * icc) / size + 2


def test_the_number_of_clusters_agrees_with_the_design_effect():
    (result,) = build_cluster_trial().power(over="clinic").candidates
    assert result.value == pytest.approx(compute_cluster_count(), rel=0.1)
    assert result.n == 20 * result.value


def test_a_smaller_alpha_needs_more_clusters():
    (result,) = build_cluster_trial().power(over="clinic", alpha=0.01).candidates
    z_sum = stats.norm.ppf(0.995) + stats.norm.ppf(0.8)
    assert result.value == pytest.approx(compute_cluster_count(z_sum=z_sum), rel=0.1)


@pytest.mark.parametrize(("over", "key"), [("effect", "effect"), ("clinic.size", "size")])
def test_the_effect_or_cluster_size_for_forty_clusters(over, key):
    (result,) = build_cluster_trial().power(over=over).candidates
    assert compute_cluster_count(**{key: result.value}) == pytest.approx(40, rel=0.12)


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ({}, 0.1202),
        ({"scale": "log_odds"}, 0.5303),
        ({"scale": "log_odds", "conditional": True}, 0.6),
    ],
)
def test_a_binary_trial_with_forty_clinics(question, expected):
    model = td.load("cluster_trial").set(intercept=-1)
    candidates = (
        None if "conditional" not in question else {"mixed": "recovered ~ program + (1 | clinic)"}
    )
    result = model.analyze(replicates=300, candidates=candidates, **question)
    assert_truth(result, expected)
    for candidate in result.candidates:
        if candidate.name == "independent":
            assert get_fault_kinds(candidate) == {"undercoverage"}
        else:
            assert_sound(candidate)


def test_no_fit_fails_with_six_randomized_clusters():
    assert build_cluster_trial().analyze(120, 300).estimates["estimate"].notna().all()


def test_a_param_is_solved_in_each_cell_of_a_sweep():
    """For y = b x + e, a correlation r gives b = r / sqrt(1 - r^2)."""
    model = td.Model(
        {"x": "normal()", "y": "b * x + normal()"},
        params={"r": 0.1, "b": {"solve": "cor(x, y) == r"}},
        question={"exposure": "x", "outcome": "y"},
    )
    table = model.sweep({"r": [0.6, 0.8]}, n=20, replicates=20, seed=1).summary
    assert table["truth"].tolist() == pytest.approx([0.75, 4 / 3])


@pytest.mark.parametrize(
    ("lesson", "expected"),
    [
        ("cluster_trial", {"independent": {"undercoverage"}, "mixed": set(), "gee": set()}),
        ("subjects_and_items", {"subjects_only": {"undercoverage"}, "crossed": set()}),
        ("stepped_wedge", {"without_time": {"confounding"}, "with_time": set()}),
    ],
)
def test_lesson(lesson, expected):
    result = td.load(lesson).analyze(replicates=200)
    assert {one.name: get_fault_kinds(one) for one in result.candidates} == expected
