import io
import subprocess
import sys
from dataclasses import replace

import matplotlib
import numpy as np
import pytest
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import to_hex
from matplotlib.patches import StepPatch
from matplotlib.text import Text
from scipy import stats

import truedag as td
from truedag.render.plots import style

QUESTION = {"exposure": "x", "outcome": "y"}
# With a = 1, leaving z out adds cov(x, z) / var(x) = 1 / 2 to the slope.
CONFOUNDED = td.Model(
    params={"a": 1, "b": 0.5},
    nodes={"z": "normal(0, 1)", "x": "a * z + normal(0, 1)", "y": "b * x + z + normal(0, 1)"},
    question=QUESTION,
    candidates={"crude": "y ~ x", "adjusted": "y ~ x + z"},
    seed=1,
    n=100,
    replicates=400,
)


def extract_text(figure):
    """Draws the figure, and returns all that it says."""
    figure.savefig(io.BytesIO(), format="svg")
    return " ".join(" ".join(text.get_text().split()) for text in figure.findobj(Text))


def get_curves_by_color(axes):
    return {
        to_hex(line.get_color()).upper(): line
        for line in axes.lines
        if line.get_lw() == 2 and line.get_ls() == "-"
    }


@pytest.fixture(scope="module")
def analysis():
    return CONFOUNDED.analyze()


@pytest.fixture(scope="module")
def sweep():
    return CONFOUNDED.sweep({"n": [50, 200], "b": [0, 0.5, 1], "a": [0, 1]}, replicates=100)


def test_each_histogram_is_centered_on_its_candidates_limit(analysis):
    (axes,) = analysis.plot().axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["✗ crude", "✓ adjusted"]
    histograms = axes.findobj(StepPatch)
    for histogram, center, color in zip(
        histograms, (1, 0.5), (style.VERMILION, style.BLUE), strict=True
    ):
        heights, edges, floor = histogram.get_data()
        middles = (edges[1:] + edges[:-1]) / 2
        assert np.average(middles, weights=heights - floor) == pytest.approx(center, abs=0.02)
        assert to_hex(histogram.get_facecolor()).upper() == color
    assert list(axes.lines[-1].get_xdata()) == [0.5, 0.5]


def test_an_interval_is_orange_just_when_it_misses(analysis):
    for axes, candidate in zip(analysis.plot("coverage").axes, analysis.candidates, strict=True):
        (lines,) = axes.findobj(LineCollection)
        covers = [low <= 0.5 <= high for (low, _), (high, _) in lines.get_segments()]
        assert covers == [to_hex(color).upper() == style.SKY_BLUE for color in lines.get_colors()]
        assert covers == sorted(covers, reverse=True)
        assert np.mean(covers) == pytest.approx(candidate.coverage, abs=0.01)


def test_outlying_estimates_are_counted_and_do_not_set_the_scale():
    cauchy = td.Model(nodes={"x": "normal(0, 1)", "y": "x + student_t(1, 0, 1)"}, question=QUESTION)
    result = cauchy.analyze(n=20, replicates=2000, seed=1, candidates=["y ~ x"])
    figure, estimates = result.plot(), result.estimates["estimate"]
    low, high = figure.axes[0].get_xlim()
    assert high - low < estimates.abs().max() / 10
    assert f"{(~estimates.between(low, high)).sum()} off scale" in extract_text(figure)
    assert "median" in extract_text(figure)


def test_failed_fits_and_constant_estimates_are_shown_for_what_they_are():
    nodes = {"x": "normal(0, 1)", "twin": "x + normal(0, 0)", "y": "x + normal(0, 1)"}
    model = td.Model(nodes, question=QUESTION, candidates={"a": "y ~ x + twin", "b": "y ~ 1"})
    result = model.analyze(n=20, replicates=20, seed=1)
    text = extract_text(result.plot())
    assert "every fit failed" in text
    assert "bias -1.000" in text
    assert "no intervals" in extract_text(result.plot("coverage"))


def test_each_recovered_term_has_a_panel_with_its_own_truth():
    result = td.load("occupancy").analyze(replicates=30)
    truths = {a.get_xlabel(): a.lines[-1].get_xdata()[0] for a in result.plot().axes}
    assert truths == {
        "estimated Intercept": 0.75,
        "estimated occupancy": 0.75,
        "estimated detection": 0.4,
    }
    assert len(result.plot("coverage", terms="detection").axes) == 1


def test_a_plot_that_cannot_hold_every_candidate_says_so():
    many = {f"c{i}": "y ~ x" for i in range(45)}
    result = CONFOUNDED.analyze(n=10, replicates=10, candidates=many)
    assert f"The first 40 of {len(result.record.results)}" in result.plot().texts[1].get_text()
    labels = result.plot(candidates=["c44", "c3"]).axes[0].get_yticklabels()
    assert [label.get_text()[2:] for label in labels] == ["c44", "c3"]


def test_a_sweep_runs_along_its_longest_setting_with_a_panel_for_the_rest(sweep):
    figure = sweep.plot("bias")
    titles = [axes.get_title("left") for axes in figure.axes]
    assert titles == ["n = 50, a = 0", "n = 50, a = 1", "n = 200, a = 0", "n = 200, a = 1"]
    for axes, bias in zip(figure.axes, (0, 0.5, 0, 0.5), strict=True):
        crude = next(iter(get_curves_by_color(axes).values()))
        assert list(crude.get_xdata()) == [0, 0.5, 1]
        assert crude.get_ydata() == pytest.approx([bias] * 3, abs=0.06)


def test_a_power_band_is_the_binomial_error(sweep):
    (axes,) = sweep.plot("power", x="b", at={"n": 50, "a": 1}, candidates="adjusted").axes
    power = get_curves_by_color(axes)[style.BLUE].get_ydata()[1]
    outline = axes.findobj(PolyCollection)[0].get_paths()[0].vertices
    low = outline[outline[:, 0] == 0.5, 1].min()
    assert low == pytest.approx(power - 1.96 * np.sqrt(power * (1 - power) / 100))


@pytest.mark.parametrize("kind", ["estimates", "coverage", "rmse", "sd"])
def test_a_sweep_names_its_candidates_and_fixed_settings(sweep, kind):
    text = extract_text(sweep.plot(kind, x="n", at={"a": 1, "b": 0.5}))
    assert all(part in text for part in ("crude", "adjusted", "b = 0.5", "Monte Carlo"))


def test_too_many_panels_are_thinned_evenly(sweep):
    first = sweep.record.cells[0]
    cells = [replace(first, settings={"a": a, "b": b}) for a in range(3) for b in range(70)]
    figure = type(sweep)(replace(sweep.record, cells=tuple(cells))).plot(x="a")
    titles = [axes.get_title("left") for axes in figure.axes]
    assert (len(titles), titles[0], titles[-1]) == (32, "b = 0", "b = 69")
    assert "Only some values of b" in figure.texts[1].get_text()


def test_a_power_curve_follows_the_t_test():
    model = td.Model({"x": "normal(0, 1)", "y": "0.2 * x + normal(0, 1)"}, question=QUESTION)
    result = model.power(n=50, replicates=1000, seed=1, candidates={"line": "y ~ x"})
    figure = result.plot()
    n, power = get_curves_by_color(figure.axes[0])[style.BLUE].get_data()
    assert power == pytest.approx(stats.norm.cdf(0.2 * np.sqrt(n - 3) - 1.96), abs=0.06)
    assert f"line: n = {result['line'].n}" in extract_text(figure)


@pytest.mark.parametrize(("b", "text"), [(0.001, "out of reach"), (0, "the true effect is 0")])
def test_power_that_no_size_gives_is_explained(b, text):
    result = CONFOUNDED.set(b=b).power(max_n=200, replicates=100, candidates=["y ~ x + z"])
    assert text in extract_text(result.plot())


def test_a_saved_result_draws_the_same_picture(analysis, tmp_path):
    analysis.save(tmp_path / "r.json")
    again = td.load_result(tmp_path / "r.json")
    assert again.plot()._repr_png_() == analysis.plot()._repr_png_()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "zip"}, "Choose from estimates or coverage"),
        ({"candidate": "crude"}, "Did you mean candidates"),
        ({"candidates": ["crud"]}, "Did you mean crude"),
        ({"candidates": []}, "at least one candidate"),
        ({"terms": "sigma"}, "no term sigma"),
    ],
)
def test_a_wrong_request_names_the_right_ones(analysis, options, message):
    with pytest.raises(td.TruedagError, match=message):
        analysis.plot(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"x": "c"}, "no setting c"), ({"at": {"n": 70}}, "no cell with n = 70"), ({"at": 3}, "map")],
)
def test_a_wrong_setting_is_refused(sweep, options, message):
    with pytest.raises(td.TruedagError, match=message):
        sweep.plot(**options)


def test_plotting_leaves_matplotlib_as_it_was(analysis):
    before = dict(matplotlib.rcParams)
    analysis.report()
    assert dict(matplotlib.rcParams) == before


def test_plotting_needs_no_pyplot():
    script = (
        "import sys, truedag as td; r = td.load('collider').analyze(replicates=10); r.report();"
        "assert r.plot()._repr_png_()[0][1:4] == b'PNG';"
        "assert 'matplotlib.pyplot' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
