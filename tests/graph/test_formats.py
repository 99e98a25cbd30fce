"""DOT, GML and dagitty's rarer forms. The dagitty expectations are from R's dagitty 0.3."""

import networkx as nx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import truedag as td
from truedag.graph.dag import Dag


def list_sets(text):
    return [*td.Graph.parse(text).adjustment_sets("X", "Y")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("digraph { node [shape=box]; edge [color=red]; X -> Y }", [set()]),
        ("digraph { X -> Y; X -> Y [dir=both, style=dashed] }", []),
        ("digraph { X -> Y; edge [dir=both]; X -> Y }", []),
        ('digraph { U [observed="no"]; U -> X; U -> Y; X -> Y }', []),
        ("digraph { {node [observed=No] U} U -> {X Y}; X -> Y }", []),
        ('digraph { U [label="Unobserved Confounders"]; U -> X; U -> Y; X -> Y }', []),
        ('digraph { U [observed="yes"]; U -> X; U -> Y; X -> Y }', [{"U"}]),
        ("/* x <- y */ strict digraph G {\n X -> Z [dir=back]; Z -> Y; X -> Y }", [{"Z"}]),
        ("digraph { Z -> X [style=invis]; Z -> Y; X -> Y }", [set()]),
        ("digraph { U [latent] X <- U -> Y; X -> Y }", []),
        ('dag { U [observed="no"] X <- U -> Y; X -> Y }', []),
        (
            'graph[directed 1 node[id "X" label "X"] node[id "Y" label "Y"] '
            'node[id "U" label "U" observed "no"] edge[source "X" target "Y"] '
            'edge[source "U" target "X"] edge[source "U" target "Y"]]',
            [],
        ),
    ],
)
def test_each_format_keeps_its_own_meaning(text, expected):
    assert list_sets(text) == expected
    assert {*td.Graph.parse(text).nodes} <= {*"XYZU"}
    assert td.loads(text).adjust(exposure="X", outcome="Y").to_dict()["sets"] == [
        sorted(members) for members in expected
    ]


@given(st.sets(st.tuples(st.integers(0, 6), st.integers(0, 6)).filter(lambda e: e[0] < e[1])))
def test_dot_and_gml_from_networkx_read_back(pairs):
    graph = nx.DiGraph([(f"v {a}", f"v {b}") for a, b in pairs])
    graph.add_node("größe", observed="no")
    for text in (nx.nx_agraph.to_agraph(graph).string(), "\n".join(nx.generate_gml(graph))):
        parsed = td.Graph.parse(text)
        assert ({*parsed.nodes}, {*parsed.edges}) == ({*graph}, {*graph.edges})
        assert parsed.latent == ("größe",)


@pytest.mark.parametrize("name", ["m_bias", "instrument", "berkson"])
def test_our_own_dot_drawing_reads_back(name):
    graph = td.load(name).graph
    parsed = td.Graph.parse(graph.draw(format="dot").decode())
    for attribute in ("nodes", "edges", "latent", "exposure", "outcome", "selected"):
        assert {*getattr(parsed, attribute)} == {*getattr(graph, attribute)}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("digraph { X -> Y [dir=none] }", "dir=none"),
        ("digraph { X -> Y -> X }", "cycle"),
        ("digraph { X -> -> Y }", "not valid DOT"),
        ("digraph { node [shape=box] X [exposure] X -> Y }", "is DOT"),
        ("dag { X -> Y [dir=both] }", "is DOT"),
        ("graph [ node [ id 0 ] node [ id 1 ] edge [ source 0 target 1 ] ]", "undirected"),
        ("graph [ directed 1 node [ id 0 ] edge [ source 0 target 1 ] ]", "not valid GML"),
        ("dag <- dagify(y ~ x + z, x ~ z, exposure = 'x')", r"cat\(ggdag::dagify"),
        ("y ~ x + z\nx ~ z", "lavaanToGraph"),
        ("# model\nf =~ a + b\na ~~ b", "lavaanToGraph"),
        ("dag { x [eps=-1] x -> y }", "variance"),
        ("x E\ny O\n\n0 1 0\n0 0", "2 by 2"),
    ],
)
def test_unsupported_graph_text_is_refused_with_its_cause(text, cause):
    for parse in (td.Graph.parse, td.loads):
        with pytest.raises(td.TruedagError, match=cause):
            parse(text)


def test_legacy_forms_and_graph_attributes_are_read_as_in_dagitty():
    assert td.Graph.parse("x E\ny O\n\n0 1\n0 0\n").edges == (("x", "y"),)
    graph = td.Graph.parse("x E\ny O\nz 1\n\nx y z\nz x\n")
    assert (graph.edges, graph.bidirected) == ((("x", "y"),), (("x", "z"),))
    assert td.Graph.parse('dag { graph [bb="0,0,1,1"] x -> y }').nodes == ("x", "y")
    assert td.loads('bb="0,0,1,1"\nX [exposure]\nY [outcome]\nX -> Y').graph.nodes == ("X", "Y")


def test_names_that_dagitty_reserves_are_escaped_and_read_back():
    names = ["node", "graph", "node ", "edge"]
    dag = Dag(names, [("node", "graph")], node_attributes={n: {"color": "red"} for n in names})
    text = td.Graph(dag).to_dagitty()
    assert '"node " -> "graph "' in text
    assert td.Graph.parse(text).dag == dag
    assert td.Graph.parse('dag { graph [exposure, pos="0,1"] graph -> y }').exposure == ("graph",)


def test_eps_is_the_residual_variance():
    model = td.loads(
        "dag { X [exposure] Y [outcome] Z [eps=4] Y [eps=0.25] "
        "Z -> X [beta=1] Z -> Y [beta=1] X -> Y [beta=1] }"
    )
    # var(X) = 4 + 1, and cov(X, Y) = var(X) + var(Z).
    result = model.analyze(replicates=20, seed=1, candidates={"crude": "Y ~ X"})
    assert result["crude"].limit == pytest.approx(9 / 5)


def test_an_option_overrides_only_its_own_mark():
    model = td.loads("dag { Y [outcome] Z -> X -> Y; Z -> Y }")
    assert model.adjust(exposure="X").to_dict()["sets"] == [["Z"]]
    model = td.loads("dag { X [exposure] Y1 [outcome] Y2 [outcome] Z -> X -> Y1 -> Y2; Z -> Y1 }")
    assert model.adjust(outcome="Y1").to_dict()["sets"] == [["Z"]]
    with pytest.raises(td.TruedagError, match=r"Y1.*Y2"):
        model.adjust()
