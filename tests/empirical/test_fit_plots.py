"""Each plot draws the numbers that it claims to, and users' text stays text."""

import io

import numpy as np
import pytest

import truedag as td

MARKUP_NAME = "<b>$x^{$ & co"
MODEL = td.Model(
    title=MARKUP_NAME,
    nodes={
        "z": "normal(0, 1)",
        "g": f'categorical(["a", "{MARKUP_NAME}"], [0.5, 0.5])',
        MARKUP_NAME: "normal(z, 1)",
        "y": f"normal(`{MARKUP_NAME}` + sin(2 * z), 1)",
    },
    question={"exposure": MARKUP_NAME, "outcome": "y"},
    candidates={
        MARKUP_NAME: f"y ~ `{MARKUP_NAME}`",
        "bayes": {"formula": f"y ~ `{MARKUP_NAME}` + z + g", "method": "horseshoe", "draws": 100},
    },
)
DATA = MODEL.sample(150, seed=1)
RESULT = MODEL.fit(DATA, seed=1)
FIT = td.fit(f"y ~ `{MARKUP_NAME}` + g + s(z)", DATA)


def render_figure(figure):
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    return figure.axes


def test_intervals():
    (axes,) = render_figure(RESULT.plot())
    segments = [tuple(line.get_xdata()) for line in axes.lines]
    assert all((c.low, c.high) in segments for c in RESULT.candidates)


def test_traces():
    trace, _ = render_figure(RESULT.plot("traces"))
    chains = np.array([line.get_ydata() for line in trace.lines])
    assert chains.shape == (4, 100)
    assert [*np.quantile(chains, [0.025, 0.975])] == pytest.approx(
        [RESULT["bayes"].low, RESULT["bayes"].high]
    )


def test_predictions_hold_the_others_at_typical_values():
    (axes,) = render_figure(FIT.plot("predictions", x="z"))
    z, mean = axes.lines[0].get_data()
    typical = {MARKUP_NAME: DATA[MARKUP_NAME].quantile(0.5, "lower"), "g": DATA.g.mode()[0]}
    assert mean == pytest.approx(FIT.predict({"z": z, **typical})["mean"].to_numpy())


def test_a_smooth_follows_the_true_curve():
    (axes,) = render_figure(FIT.plot("smooths"))
    z, curve = axes.lines[0].get_data()
    assert np.corrcoef(curve, np.sin(2 * z))[0, 1] > 0.9


@pytest.mark.parametrize(
    ("kind", "panels"),
    [
        ("coefficients", 1),
        ("draws", 2),
        ("ellipse", 1),
        ("partial", 3),
        ("residuals", 2),
        ("acf", 1),
    ],
)
def test_the_other_kinds(kind, panels):
    assert len(render_figure(FIT.plot(kind))) == panels


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("pie", {}, "residuals"),
        ("traces", {}, "Bayesian"),
        ("partial", {"terms": "s(zz)"}, "s\\(z\\)"),
    ],
)
def test_a_plot_that_cannot_be_is_refused(kind, options, message):
    with pytest.raises(td.TruedagError, match=message):
        FIT.plot(kind, **options)


def test_pages_escape_what_users_wrote(tmp_path):
    html = RESULT.report(tmp_path / "fit.html")
    assert (tmp_path / "fit.html").read_text("utf-8") == html
    assert f"{RESULT['bayes'].low:.3f}" in html
    assert html.count("<img") == 5  # the intervals, two graphs, the coefficients and the traces
    for page in (html, RESULT._repr_html_(), FIT._repr_html_(), MODEL.test(DATA)._repr_html_()):
        assert "<b>$" not in page
        assert "&lt;b&gt;$" in page
