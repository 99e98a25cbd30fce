"""Plots and reports with long names, many candidates and wide sweeps, and the design plots."""

import base64
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import truedag as td
from truedag.render.plots import style

TERMS = [f"a_long_covariate_name_{index}" for index in range(6)]


def extract_images(html):
    return [base64.b64decode(data).decode() for data in re.findall(r'base64,([^"]+)"', html)]


@given(st.sets(st.frozensets(st.sampled_from(TERMS)), min_size=2, max_size=12), st.integers(16, 60))
def test_distinct_formulas_get_distinct_labels(term_sets, max_length):
    names = [" + ".join(["outcome_variable ~ exposure", *sorted(terms)]) for terms in term_sets]
    labels = style.abbreviate_names(names, max_length)
    assert len({*labels.values()}) == len(names)
    assert max(map(len, labels.values())) <= max_length + len("12: ")


def test_a_long_formula_is_labeled_as_an_edit_of_an_earlier_one():
    first = f"y ~ x + {TERMS[0]} + {TERMS[1]} + {TERMS[2]}"
    labels = style.abbreviate_names([first, f"{first} + w", f"y ~ x + {TERMS[3]}"], 40)
    assert labels[f"{first} + w"] == "2: as 1 + w"


def test_a_snake_case_name_wraps_at_its_underscores():
    assert style.wrap_label("sociodemographic_and_smoking", 20) == "sociodemographic_\nand_smoking"


@given(st.lists(st.booleans(), min_size=1, max_size=7))
def test_a_color_always_means_the_same_verdict(faulty):
    styles = style.assign_status_styles(faulty)
    cool_colors = {style.BLUE, style.GREEN, style.SKY_BLUE}
    assert [line["color"] not in cool_colors for line in styles] == faulty
    assert len({line["marker"] for line in styles}) == len(faulty)


def test_a_wide_sweep_has_several_ticks_and_a_chosen_x_axis():
    sizes = [25, 50, 100, 200, 400, 800]
    sweep = td.load("confounder").sweep({"n": sizes, "effect": [0.1, 0.2, 0.3]}, replicates=20)
    for axes in sweep.plot().axes:
        assert len(axes.get_xticks()) >= 3
        assert {*axes.get_xticks()} <= {*sizes}
    assert any("n = 800" in svg for svg in extract_images(sweep.report(x="effect")))


def test_the_suggestion_is_a_row_of_the_table_the_plot_and_the_report():
    result = td.load("confounder").analyze(replicates=300, candidates=["yield ~ fertiliser"])
    assert re.search(r"✓ +suggested", repr(result))
    assert "suggested" in result.plot().axes[0].get_yticklabels()[-1].get_text()
    assert "<td>suggested</td>" in result.report()
    assert [*result.summary["candidate"]] == [*result.estimates["candidate"].unique()] == [*result]


def test_a_median_in_place_of_a_mean_says_so():
    model = td.Model({"x": "normal(0.2, 1)"}, n=50, seed=1, recover={"inverse": 5})
    candidates = {"ratio": lambda data: {"inverse": (1 / data.x.mean(), None)}}
    result = model.analyze(candidates=candidates, replicates=500)
    assert result.recovery["unstable"].all()
    assert re.search(r"(?s)†\d.*† .*median", repr(result))


def test_cards_draw_weights_apart_from_adjustment_and_need_no_question():
    assert "weighted by" in td.load("treatment_feedback").analyze(replicates=30).report()
    result = td.load("schools").analyze(replicates=20)
    assert result.report().count('alt="The graph, adjusted') == len(result.candidates)


@pytest.mark.parametrize(
    ("lesson", "kind"),
    [
        ("staggered_adoption", "event_study"),
        ("discontinuity", "discontinuity"),
        ("att", "balance"),
        ("informative_censoring", "survival"),
    ],
)
def test_each_design_has_its_plot_after_saving(lesson, kind, tmp_path):
    td.load(lesson).analyze(replicates=40).save(tmp_path / "result.json")
    figure = td.load_result(tmp_path / "result.json").plot(kind)
    assert any(len(line.get_xdata()) for line in figure.axes[0].lines)
    if kind == "event_study":
        # The lesson's effect is 0 before adoption, and 1 + 0.5 * event time after it.
        x, y = figure.axes[0].lines[0].get_data()
        assert y == pytest.approx(np.where(x < 0, 0, 1 + 0.5 * x), abs=0.3)
