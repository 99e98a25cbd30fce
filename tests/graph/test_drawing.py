import random
import re
import xml.etree.ElementTree as ET
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations, pairwise
from pathlib import Path

import pygraphviz
import pytest

from truedag.api.graph import Graph
from truedag.api.model import Model
from truedag.graph import biasing_edges
from truedag.graph.biasing_edges import find_biasing_edges
from truedag.graph.dag import Dag
from truedag.graph.dagitty import parse_dagitty
from truedag.render.graph import FORMATS, draw_graph
from truedag.render.graph.candidate import draw_candidate
from truedag.render.graph.diagram import INCOMPLETE_SEARCH_NOTE
from truedag.render.graph.mechanisms import prepare_model_graph

SVG = "{http://www.w3.org/2000/svg}"
BLUE, VERMILION = "#0072b2", "#d55e00"
EVERY_ROLE = "x [e] y [o] u [u] s [s] m [a]  x <- u -> m <- b -> y  x -> {y s}  b <-> s"
HOSTILE = [
    'A<B & "C"', "back\\slash\\", "\\N", 'q\\"', "node", "a:b", "<b>bold</b>", "&amp;", "&#60;",
    "a -> b", "größe 年齢", "</svg><script>", "50% $x_1$ #{~^}", "end", "-->", "-1.5",
]  # fmt: skip


def find_groups(svg, kind):
    matches = (g for g in ET.fromstring(svg).iter(f"{SVG}g") if g.get("class") == kind)
    return {g.get("id"): g for g in matches}


def collect_texts(element):
    return [text.text for text in element.iter(f"{SVG}text")]


def measure_printed_font_size(svg):
    """Return the smallest font size, in points, when the drawing is 180 mm wide."""
    root = ET.fromstring(svg)
    scale = 180 / 25.4 * 72 / float(root.get("width").removesuffix("pt"))
    return scale * min(float(text.get("font-size")) for text in root.iter(f"{SVG}text"))


def collect_edge_colors(svg):
    edges = find_groups(svg, "edge")
    return [edges[f"edge-{i}"].find(f"{SVG}path").get("stroke") for i in range(len(edges))]


@pytest.mark.parametrize("extension", FORMATS)
def test_each_format_is_written_with_no_programs_on_the_path(extension, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    Graph.parse(EVERY_ROLE).draw(path := tmp_path / f"dag.{extension}")
    start = {"svg": b"<?xml", "png": b"\x89PNG", "pdf": b"%PDF", "dot": b"digraph"}
    start |= {"mermaid": b"flowchart", "tikz": b"% Needs"}
    assert path.read_bytes().startswith(start[FORMATS[extension]])


@pytest.mark.parametrize("labelled", [False, True])
def test_any_name_or_label_stays_text(labelled):
    names = [f"v{i}" for i in range(len(HOSTILE))] if labelled else HOSTILE
    labels = dict(zip(names, HOSTILE, strict=True)) if labelled else {}
    dag = Dag(names, [(names[0], name) for name in names[1:]], labels=labels)
    svg = draw_graph(dag, title=HOSTILE[6])
    from_dot = pygraphviz.AGraph(string=draw_graph(dag, "dot").decode()).draw(
        format="svg", prog="dot"
    )
    for drawing in (svg, from_dot):
        nodes = find_groups(drawing, "node")
        assert [collect_texts(nodes[f"node-{i}"]) for i in range(len(nodes))] == [
            [t] for t in HOSTILE
        ]
    assert collect_texts(ET.fromstring(svg))[0] == HOSTILE[6]

    coded = re.findall(r'n\d+\("([^"<&`]*)"\)', draw_graph(dag, "mmd").decode())
    assert [re.sub(r"#(\d+);", lambda m: chr(int(m[1])), text) for text in coded] == HOSTILE
    tikz = draw_graph(dag, "tex").decode()
    assert r"{50\% \$x\_1\$ \#\{\textasciitilde{}\textasciicircum{}\}}" in tikz
    assert r"{\textbackslash{}N}" in tikz


def test_control_characters_leave_the_svg_well_formed():
    svg = draw_graph(Dag(["a\x00\x1b\uffff\ud800", "b"], labels={"b": "two\nlines"}))
    assert collect_texts(find_groups(svg, "node")["node-1"]) == ["two", "lines"]


def test_roles_differ_without_colour():
    dag = parse_dagitty(EVERY_ROLE)
    source = pygraphviz.AGraph(string=draw_graph(dag, "dot", adjusted=["m"]).decode())
    attributes = [source.get_node(name).attr for name in dag.nodes]
    assert len({(a["shape"], a["peripheries"], a["style"]) for a in attributes}) == len(dag.nodes)


def test_paths_are_marked_whatever_their_names_hold():
    z = "a -> b"
    dag = Dag(edges=[("x", "y"), (z, "x"), (z, "y"), ("x", "yy"), ("xx", "y")])
    biasing = [f"x <- {z} -> y", "x[t-1] -> y", "xxx -> y"]
    marked = collect_edge_colors(draw_graph(dag, exposures=["x"], outcome="y", biasing=biasing))
    assert marked[:3] == [BLUE, VERMILION, VERMILION]
    assert VERMILION not in marked[3:]


def test_every_open_back_door_is_marked_and_no_closed_one():
    graph = Graph.parse("x [e] y [o] x -> y  a -> {x y}  b -> {x y}  c -> {x y}")
    assert [stroke == VERMILION for stroke in collect_edge_colors(graph.draw(adjust="b"))] == [
        tail in "ac" for tail, _ in graph.edges
    ]


def test_the_legend_holds_only_what_appears():
    graph = Graph.parse("x [e] y [o] z -> {x -> y}")
    words = set(collect_texts(ET.fromstring(graph.draw(adjust="z")))) - set("xyz")
    assert words == {"exposure", "outcome", "adjusted", "causal path"}
    assert "biasing path" in collect_texts(ET.fromstring(graph._repr_svg_()))
    assert set(collect_texts(ET.fromstring(graph.draw(legend=False)))) == set("xyz")


def test_coefficients_and_lags_label_their_edges():
    lagged = [("y", "y", 2), ("y", "y", 1), ("y", "x", 1)]
    for text in ("x -> y", 'x [pos="0,0"] y [pos="1,0"] x -> y'):
        svg = draw_graph(parse_dagitty(text), coefficients={("x", "y"): 0.75}, lagged=lagged)
        labels = {collect_texts(edge)[0].strip() for edge in find_groups(svg, "edge").values()}
        assert labels == {"0.75", "lag 1, 2", "lag 1"}


@pytest.mark.parametrize("rest", ["", "c -> free"])
def test_positions_are_honoured_with_y_downwards(rest):
    dag = parse_dagitty(f'a [pos="2,0"] b [pos="0,0"] c [pos="0,1"] a -> b -> c {rest}')
    nodes = find_groups(draw_graph(dag), "node")
    text_elements = (nodes[f"node-{i}"].find(f"{SVG}text") for i in range(3))
    a, b, c = (complex(float(text.get("x")), float(text.get("y"))) for text in text_elements)
    assert a.real > b.real
    assert (c - b) / (a - b) == pytest.approx(0.5j, abs=0.02)


@pytest.mark.parametrize(
    "text",
    [
        "dag { }",
        'a [pos="0,0"] b [pos="0,0"] a -> b  a <-> b',
        'a [pos="-1e308,0"] b [pos="1e308,1e-300"] c [pos="0,0"] a -> b [pos="1e308,1e308"]',
        'a [pos="1,1"] a -> b -> c',
    ],
)
def test_awkward_layouts_still_draw(text, capfd):
    dag = parse_dagitty(text)
    assert len(find_groups(draw_graph(dag), "node")) == len(dag.nodes)
    assert draw_graph(dag, "png")
    assert draw_graph(dag, "tikz")
    assert not capfd.readouterr().err


def test_a_large_graph_draws():
    rng = random.Random(1)
    edges = [(f"v{rng.randrange(i)}", f"v{i}") for i in range(1, 500) for _ in range(3)]
    assert len(find_groups(draw_graph(Dag(edges=edges)), "node")) == 500


def test_threads_draw_alike():
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(draw_graph, [parse_dagitty(EVERY_ROLE)] * 12))) == 1


@pytest.mark.parametrize("seed", range(12))
def test_a_candidate_and_the_graph_mark_the_same_edges(seed):
    rng = random.Random(seed)
    nodes = [f"v{i}" for i in range(25)]
    graph = Graph(
        Dag(nodes, rng.sample(list(combinations(nodes, 2)), 60), exposure="v15", outcome="v24")
    )
    adjusted = rng.sample(nodes[:15], 2) + rng.sample(nodes[16:24], seed % 3)
    expected = collect_edge_colors(graph.draw(adjust=adjusted))
    flags = graph.adjust(check=adjusted).checked.flags
    assert collect_edge_colors(draw_candidate(graph.dag, adjusted, flags)) == expected
    open_edges = find_biasing_edges(graph.dag, ["v15"], "v24", adjusted).edges
    assert expected.count(VERMILION) == len(open_edges)


def test_an_incomplete_search_is_stated_in_the_drawing(monkeypatch):
    monkeypatch.setattr(biasing_edges, "MAX_SEARCH_STATES", 1)
    svg = Graph.parse("p [e] q [o] p <- r <- s -> t -> q").draw()
    assert INCOMPLETE_SEARCH_NOTE in collect_texts(ET.fromstring(svg))


def test_a_chain_of_long_names_is_legible_at_180_mm():
    names = [f"Hospital admission in year {year}" for year in range(10)]
    svg = draw_graph(Dag(edges=pairwise(names), exposure=names[0]))
    assert measure_printed_font_size(svg) >= 7
    assert " ".join(collect_texts(ET.fromstring(svg))).startswith(" ".join(names))


@pytest.mark.parametrize(
    ("adjusted", "edge_count"), [([], 37), (["Age at cohort entry", "Sex", "Smoking status"], 25)]
)
def test_a_cohort_graph_marks_every_open_edge_and_is_legible_at_180_mm(adjusted, edge_count):
    graph = Graph.parse(Path(__file__).with_name("cohort_24_nodes.dagitty").read_text("utf-8"))
    svg = graph.draw(adjust=adjusted)
    assert collect_edge_colors(svg).count(VERMILION) == edge_count
    assert measure_printed_font_size(svg) >= 7


def test_a_direct_effect_marks_every_path_through_a_mediator():
    graph = Graph.parse("x [e] y [o] x -> y  x -> {a b} -> y")
    assert collect_edge_colors(graph.draw(effect="direct")) == [BLUE, *[VERMILION] * 4]


@pytest.mark.parametrize(
    ("outcome", "mechanism"),
    [
        (
            {"equation": "weibull_ph(exp(x + a + b), 1)", "censor": "exponential(exp(a + b))"},
            "censoring of y",
        ),
        (
            {"equation": "x + a + b + normal()", "missing": "bernoulli(logistic(x + a + b))"},
            "y being observed",
        ),
    ],
)
def test_every_open_path_through_a_mechanism_is_marked(outcome, mechanism):
    nodes = {"x": "bernoulli(0.5)", "a": "normal()", "b": "normal()", "y": outcome}
    spec = Model(nodes, question={"exposure": "x", "outcome": "y"}).spec
    dag, edges = prepare_model_graph(spec, ())
    assert dag.selected == {mechanism}
    assert {(tail, "->", head) for tail in "ab" for head in (mechanism, "y")} <= edges
    assert not prepare_model_graph(spec, ("a", "b"))[1]
