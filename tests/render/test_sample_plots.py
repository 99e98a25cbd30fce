import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.cbook import is_math_text
from matplotlib.collections import LineCollection
from statsmodels.tsa.stattools import acf

import truedag as td
from truedag.render.plots import bins, style
from truedag.render.plots.time_series import compute_autocorrelation

MIXED = td.Model(
    {
        "soil": 'categorical(["clay", "$a^$"], [0.3, 0.7])',
        "wild": "student_t(1, 0, 1)",
        "constant": "3",
        "lost": {"equation": "normal(0, 1)", "missing": "bernoulli(1)"},
    },
    seed=1,
    n=200,
)


@pytest.mark.parametrize("kind", ["pairs", "histograms", "series"])
@pytest.mark.parametrize("n", [2, 200])
@pytest.mark.filterwarnings("error")
def test_awkward_columns_all_draw(kind, n):
    figure = MIXED.plot(kind, n=n)
    figure.savefig(io.BytesIO(), format="png")
    titles = {axes.get_title("left").split("\n")[0] for axes in figure.axes}
    assert {"soil", "wild", "constant", "lost"} <= titles


def test_histograms_count_a_factor_by_level_and_report_missing_rows():
    soil, _, _, lost = MIXED.plot("histograms").axes
    counts = MIXED.sample()["soil"].value_counts(sort=False)
    assert [bar.get_height() for bar in soil.patches] == counts.tolist()
    assert lost.get_title("left") == "lost\n200 missing"


def test_pairs_plot_the_rows_of_the_sample():
    model = td.load("collider")
    data, scatter = model.sample(), model.plot(columns=["temperature", "vegetation"]).axes[1]
    assert np.array_equal(scatter.lines[0].get_xydata(), data[["temperature", "vegetation"]])
    assert scatter.get_title("right") == f"r = {np.corrcoef(data.T)[0, 1]:.2f}"


def test_pairs_colour_by_a_column():
    model = td.load("simpson")
    scatter = model.plot(columns=["surgery", "cured"], by="large_stone").axes[1]
    counts = np.bincount(model.sample()["large_stone"])
    assert [len(line.get_xdata()) for line in scatter.lines] == counts.tolist()


def test_many_columns_become_a_correlation_matrix_that_keeps_the_question():
    nodes = {f"z{i}": "normal(0, 1)" for i in range(45)}
    nodes |= {"x": "normal(0, 1)", "y": "x + normal(0, 1)"}
    figure = td.Model(nodes, question={"exposure": "x", "outcome": "y"}).plot(n=2000, seed=1)
    expected = np.eye(40)
    expected[-1, -2] = expected[-2, -1] = np.sqrt(0.5)
    assert np.allclose(figure.axes[0].images[0].get_array(), expected, atol=0.1)
    assert "Only 40 of 47 columns" in figure.texts[1].get_text()


@pytest.mark.parametrize(
    "keys",
    [{}, {"select": "bernoulli(0.5)"}, {"groups": {"site": {"size": 200, "series": True}}}],
    ids=["whole", "half the rows", "many series"],
)
def test_the_autocorrelation_of_an_ar1_is_a_power_of_rho(keys):
    figure = td.Model({"x": "ar1(0.7)"}, **keys).plot("series", n=40_000, seed=1, lags=4)
    correlations = [top for _, (_, top) in figure.axes[1].findobj(LineCollection)[0].get_segments()]
    assert correlations == pytest.approx(0.7 ** np.arange(1, 5), abs=0.03)


def test_autocorrelation_is_that_of_statsmodels():
    values = np.random.default_rng(1).normal(size=60).cumsum()
    correlations = compute_autocorrelation(values, np.zeros(60, int), np.arange(1, 61), 10)
    assert correlations == pytest.approx(acf(values, nlags=10)[1:])


def test_no_lag_reaches_from_one_series_into_the_next():
    correlations = compute_autocorrelation(
        np.array([1.0, 1, -1, -1]), np.array([0, 0, 1, 1]), np.array([1, 2, 1, 2]), 1
    )
    assert correlations == pytest.approx([2 / 4])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "scatter"}, "pairs, histograms or series"),
        ({"columns": ["sol"]}, "Did you mean soil"),
        ({"by": "wild"}, "has 200 values"),
        ({"kind": "series", "lags": 0}, "lags must be"),
    ],
)
def test_a_wrong_request_is_refused(options, message):
    with pytest.raises(td.TruedagError, match=message):
        MIXED.plot(**options)


@given(st.lists(st.floats(-1e12, 1e12), min_size=1, max_size=80))
def test_a_histogram_loses_no_value_in_its_range(numbers):
    values = np.array(numbers)
    low, high = bins.compute_robust_range(values)
    counts, edges = bins.compute_histogram(values, low, high)
    assert counts.sum() == np.count_nonzero((values >= low) & (values <= high)) > 0
    assert len(counts) == len(edges) - 1 <= 130


@given(st.integers(12, 400), st.sampled_from([1, 0.01, 1 / 3]))
def test_evenly_spaced_proportions_give_a_flat_histogram(points, step):
    values = np.repeat(np.arange(points) * step, 20)
    counts, _ = bins.compute_histogram(values, 0, values.max())
    assert len(set(counts[:-1])) == 1


@given(st.text("$\\^_{a \n\x1b", min_size=1, max_size=12), st.integers(3, 20))
def test_no_label_is_read_as_mathematics(text, max_length):
    for written in (style.format_label(text, max_length), style.wrap_label(text, max_length)):
        assert not is_math_text(written)


def test_tiny_values_are_not_taken_for_a_constant():
    (axes,) = td.Model({"x": "uniform(0, 1e-15)"}).plot("histograms", seed=1).axes
    assert axes.get_xlim() == pytest.approx((0, 1e-15), abs=1e-16)
