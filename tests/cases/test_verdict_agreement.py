"""`analyze`, `adjust` and `fit` agree on what the graph allows."""

import math
from pathlib import Path

import pytest

import truedag as td

INPUTS = Path(__file__).parent / "verdict_inputs"


@pytest.mark.parametrize(
    ("name", "candidate", "faults"),
    [
        ("calendar_term", "c1", set()),
        ("case_control_adjust_disagrees", "crude", set()),
        ("cluster_se_fixed_effects", "plain", set()),
        ("dummy_nodes", "c1", set()),
        ("exact_sums", "c1", set()),
        ("fit_misclassified_outcome", "none", {"measurement_error"}),
        ("fixed_effects_dropout", "c1", {"selection"}),
        ("select_by_named_condition", "c1", set()),
        ("select_fixes_confounder", "c1", set()),
    ],
)
def test_a_fit_to_one_sample_has_the_graphs_verdict(name, candidate, faults):
    model = td.load(INPUTS / f"{name}.toml")
    fit = model.fit(model.sample())[candidate]
    assert fit.valid == (not faults)
    assert {flag.kind for flag in fit.flags if flag.is_fault} == faults


def test_adjust_accepts_a_case_control_table_for_its_odds_ratio():
    model = td.load(INPUTS / "case_control_adjust_disagrees.toml")
    assert model.adjust(check=[]).valid
    assert not model.adjust(check=[], scale="difference").valid


def test_clustering_does_not_inflate_the_error_of_fixed_effects():
    model = td.load(INPUTS / "cluster_se_fixed_effects.toml")
    fits = model.fit(model.sample())
    # 500 differences within pairs, in which both x and the error have the variance 2.
    for candidate in fits.candidates:
        assert candidate.se == pytest.approx(math.sqrt(1 / 500), rel=0.12)
