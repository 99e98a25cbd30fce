import base64
import html
import re
import shlex
import subprocess
import sys
from xml.etree import ElementTree

import pytest

import truedag as td
from truedag.flags import Flag
from truedag.graph import dagitty
from truedag.render.document import render_fragment
from truedag.render.graph.candidate import draw_candidate
from truedag.render.tables import Page, Table

QUESTION = {"exposure": "x", "outcome": "y"}
TAG = '<b id="x">&amp; $a^$ {{ 7 * 7 }}</b>'
MARKUP_MODEL = td.Model(
    title=TAG,
    description=TAG,
    nodes={TAG: "normal(0, 1)", "y": {"equation": f"`{TAG}` + normal(0, 1)", "label": TAG}},
    question={"exposure": TAG, "outcome": "y"},
    candidates={TAG: f"y ~ `{TAG}`", "_雨": "y ~ 1"},
    seed=1,
    n=20,
    replicates=20,
)


def extract_images(page):
    edges = re.findall(r'src="data:image/svg\+xml;base64,([^"]*)"', page)
    return [ElementTree.fromstring(base64.b64decode(data)) for data in edges]


def extract_edges(svg):
    """The edges of a drawing, by colour, as pairs of their ends' labels."""
    groups = svg.findall(".//{*}g")
    names = {
        g.findtext("{*}title"): " ".join(line.text for line in g.iterfind("{*}text"))
        for g in groups
        if g.get("class") == "node"
    }
    edges = {"biasing": set(), "causal": set(), "plain": set()}
    for group in (g for g in groups if g.get("class") == "edge"):
        color = group.find("{*}path").get("stroke")
        kind = {"#d55e00": "biasing", "#0072b2": "causal"}.get(color, "plain")
        edges[kind].add(tuple(names[end] for end in group.findtext("{*}title").split("->")))
    return edges


def draw_candidate_edges(model, formula, **question):
    result = model.analyze(n=30, replicates=10, seed=1, candidates=[formula], **question)
    card, *_ = re.findall("<article.*?</article>", result.report(), re.DOTALL)
    return extract_edges(*extract_images(card))


def test_a_candidate_is_drawn_with_its_own_offending_path():
    model = td.load("collider")
    assert draw_candidate_edges(model, "vegetation ~ temperature")["biasing"] == set()
    assert draw_candidate_edges(model, "vegetation ~ temperature + pollinators")["biasing"] == {
        ("temperature", "pollinators"),
        ("vegetation", "pollinators"),
    }


def test_a_path_through_missingness_is_drawn_whole():
    edges = draw_candidate_edges(td.load("missing_data"), "grade ~ study + sleep")
    assert edges["biasing"] == {("study", "grade"), ("grade", "sleep being observed")}


def test_a_question_at_a_horizon_is_drawn_from_the_earlier_exposure():
    nodes = {"x": "normal(0, 1)", "y": "0.5 * lag(y, 1, 0) + x + normal(0, 1)"}
    edges = draw_candidate_edges(td.Model(nodes, question=QUESTION), "y ~ lag(x)", horizon=1)
    assert edges["causal"] == {("lag(x)", "lag(y)"), ("lag(y)", "y")}


def test_a_bare_graph_is_drawn_for_the_question_that_was_asked():
    model = td.loads("dag { a [exposure] x [outcome] a -> x -> y; x <-> y }")
    edges = draw_candidate_edges(model, "y ~ x", **QUESTION)
    assert edges["biasing"] == {("x", "y")}
    assert edges["causal"] == {("x", "y")}


def test_a_large_graph_is_cut_down_to_the_path():
    causes = " ".join(f"z{i}" for i in range(200))
    dag = dagitty.parse_dagitty(
        f"dag {{ x [exposure] y [outcome] x -> y; {{{causes}}} -> {{x y}} }}"
    )
    svg = draw_candidate(dag, ["z1"], [Flag("confounding", "", path="x <- z150 -> y")])
    assert extract_edges(ElementTree.fromstring(svg)) == {
        "biasing": {("z150", "x"), ("z150", "y")},
        "causal": {("x", "y")},
        "plain": {("z1", "x"), ("z1", "y")},
    }


@pytest.mark.parametrize(
    "study",
    [
        lambda model: model.analyze(n=30, replicates=20, seed=7),
        lambda model: model.sweep({"effect": [-0.5, 1 / 3], "n": [20, 30]}, replicates=10, seed=7),
    ],
    ids=["analysis", "sweep"],
)
def test_the_reproduction_steps_make_the_same_report(study, tmp_path, monkeypatch):
    page = study(td.load("collider").set(effect=0.2).do(temperature="normal(0, 2)")).report()
    spec, command, python = map(html.unescape, re.findall("<pre>(.*?)</pre>", page, re.DOTALL)[-3:])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "study.toml").write_text(spec, "utf-8")
    subprocess.run([sys.executable, "-m", *shlex.split(command)], check=True, capture_output=True)
    assert (tmp_path / "report.html").read_text("utf-8") == page
    (tmp_path / "report.html").unlink()
    exec(python, {})
    assert (tmp_path / "report.html").read_text("utf-8") == page


def test_a_model_with_a_python_function_offers_no_spec_file():
    nodes = {"x": "normal(0, 1)", "y": lambda x, rng: rng.normal(x, 1)}
    page = td.Model(nodes, question=QUESTION).analyze(n=20, replicates=10, seed=3).report()
    assert "study.toml" not in page
    assert "model.analyze(n=20, replicates=10, seed=3)" in page


@pytest.mark.parametrize(
    "study",
    [
        lambda: td.load("occupancy").analyze(replicates=10),
        lambda: td.load("collider").sweep({"n": [20]}, replicates=10),
        lambda: td.load("linear").power(replicates=100),
    ],
    ids=["recover", "sweep", "power"],
)
def test_a_saved_result_gives_the_same_report(study, tmp_path):
    result = study()
    result.save(tmp_path / "r.json")
    assert td.load_result(tmp_path / "r.json").report() == result.report()


def test_a_notebook_shows_a_long_table_in_part():
    markup = render_fragment(Page("", "", [Table(["i"], [[str(i)] for i in range(1000)])]))
    assert markup.count("<td") == 200
    assert "first 200 of 1,000 rows" in markup


@pytest.fixture
def tab(browser):
    """A page with no network, that fails the test on any complaint."""
    context = browser.new_context(offline=True)
    page, errors = context.new_page(), []
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda r: r.is_navigation_request() or errors.append(r.url))
    yield page
    context.close()
    assert errors == []


def test_the_report_opens_offline_and_fits_a_phone_and_paper(tab, tmp_path):
    td.load("collider").analyze(replicates=200).report(tmp_path / "r.html")
    tab.goto((tmp_path / "r.html").as_uri())
    text = tab.inner_text("main")
    assert "the total effect of temperature on vegetation?" in text
    assert "= normal(effect * temperature, 1)" in text
    assert "temperature → pollinators ← vegetation" in tab.inner_text("article.faulty")
    assert tab.locator("tbody td:nth-child(3)").all_inner_texts() == ["sound", "collider"]
    # The model's graph, one for each candidate, and two plots.
    assert (
        tab.evaluate("[...document.images].map(i => i.naturalWidth > 0 && !!i.alt)") == [True] * 5
    )
    for width, media in ((1200, "screen"), (340, "screen"), (670, "print")):
        tab.set_viewport_size({"width": width, "height": 800})
        tab.emulate_media(media=media)
        assert tab.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.filterwarnings("error")
def test_users_text_stays_text(tab):
    result = MARKUP_MODEL.analyze()
    page = result.report()
    for markup in (page, result._repr_html_(), MARKUP_MODEL._repr_html_()):
        tab.set_content(markup)
        assert tab.locator("b").count() == 0
        assert tab.inner_text("body").count(TAG) >= 3
        assert tab.evaluate("[...document.images].every(i => i.naturalWidth > 0)")
    for svg in extract_images(page):
        assert not svg.findall(".//{*}b")
    ridges = " ".join(text.text for text in extract_images(page)[1].findall(".//{*}text"))
    assert "$a^$" in ridges
    assert "_雨" in ridges


def test_a_notebook_keeps_its_own_look(tab):
    markup = td.load("collider").analyze(replicates=10)._repr_html_()
    script = "e => getComputedStyle(e).padding"
    host = '<body style="color: white"><table><td id="own">1</table>'
    tab.set_content(host)
    before = tab.eval_on_selector("#own", script)
    tab.set_content(host + markup)
    assert tab.eval_on_selector("#own", script) == before
    assert (
        tab.eval_on_selector(".truedag p", "e => getComputedStyle(e).color") == "rgb(255, 255, 255)"
    )
