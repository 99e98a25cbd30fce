import pickle
import subprocess
import sys

import networkx as nx
import pytest

from truedag.api.graph import Graph
from truedag.errors import TruedagError

GRAPH = Graph.parse(
    'dag { dose [exposure,pos="0,1"] pain [outcome,label="Pain"] gene [latent] age [adjusted]'
    "dose -> pain [beta=0.5]  age -> {dose pain}  gene -> pain  age <-> gene [beta=0.1] }"
)


def test_a_graph_is_immutable_and_pickles():
    assert pickle.loads(pickle.dumps(GRAPH)) == GRAPH
    with pytest.raises(AttributeError):
        GRAPH.dag.nodes = ()
    with pytest.raises(TypeError):
        GRAPH.dag.pos["age"] = (0, 0)


def test_marks_are_the_defaults_and_a_string_is_one_name():
    assert GRAPH.check().valid
    assert GRAPH.check("dose", "pain", "age").valid
    assert not GRAPH.check(adjust=[]).valid
    assert [str(path) for path in GRAPH.paths(directed=True)] == ["dose -> pain"]
    assert not list(GRAPH.adjustment_sets(exclude="age"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: g.adjustment_sets("dos"), "Did you mean dose"),
        (lambda g: g.paths(given=["Age"]), "Did you mean age"),
        (lambda g: g.check(effect="indirect"), "total or the direct"),
        (lambda g: g.check(adjust=["dose"]), "is the exposure"),
        (lambda g: g.check("pain"), "both the exposure and the outcome"),
        (lambda g: g.check(outcome=["pain", "age"]), "only one outcome"),
        (lambda g: g.check(adjust=3), "expected a name"),
        (lambda g: g.adjustment_sets(include="gene"), "it is latent"),
        (lambda g: g.separated("dose", "pain", "dose"), "must not share"),
        (lambda g: g.parse("a -> b").adjust(), "no exposure"),
        (lambda g: g.from_networkx(nx.Graph()), "DiGraph"),
        (lambda g: g.from_networkx(nx.DiGraph([(1, 2), (2, 1)])), "1 -> 2 -> 1"),
        (lambda g: g.draw("graph.bmp"), "End it in"),
        (lambda g: Graph("a -> b"), "Graph.parse"),
    ],
)
def test_invalid_arguments_are_refused_at_the_call(call, message):
    with pytest.raises(TruedagError, match=message):
        call(GRAPH)


def test_networkx_sees_hidden_causes_and_gives_the_graph_back():
    assert Graph.from_networkx(GRAPH.to_networkx()) == GRAPH
    assert not nx.is_d_separator(Graph.parse("x <-> y").to_networkx(), "x", "y", set())


def test_an_answer_in_text_loads_neither_networkx_nor_graphviz():
    code = (
        "import sys, truedag.api.graph, truedag.render.graph.text\n"
        "assert not {'networkx', 'graphviz', 'pygraphviz'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
