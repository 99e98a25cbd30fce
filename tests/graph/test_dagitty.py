import contextlib
import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from truedag.errors import TruedagError
from truedag.graph.dag import Dag
from truedag.graph.dagitty import format_dagitty
from truedag.graph.formats import parse_graph


def test_what_we_do_not_use_is_written_back():
    text = (
        'dag study {\nbb="0,0,1,1"\nx [exposure,label="Dose",color="red",pinned]\ny\n'
        'x -> y [beta="0.5",pos="0.1,-2"]\nx <-> y [style="bold"]\n}\n'
    )
    assert format_dagitty(parse_graph(text)) == text


def test_conveniences_beyond_dagitty():
    dag = parse_graph("\ufeffDAG { # why\n {größe, node} -> y [beta=-1e-3] // note\n }")
    assert dict(dag.beta) == {("größe", "y"): -0.001, ("node", "y"): -0.001}


def test_an_error_shows_its_line_and_a_caret():
    with pytest.raises(TruedagError) as caught:
        parse_graph("dag {\n  x -> y\n  x => z\n}", "study.dagitty")
    assert str(caught.value).splitlines()[:3] == [
        "study.dagitty, line 3: expected a value, found >",
        "      x => z",
        "         ^",
    ]


def format_group(letter, size):
    return "{" + " ".join(f"{letter}{i}" for i in range(size)) + "}"


INVALID_TEXTS = {
    "this is a pdag": "pdag { a -- b }",
    "this is a mag": "mag { a -> b }",
    "this is a pag": "pag { a @-> b }",
    "belongs to a pdag": "dag { a -- b }",
    "Did you mean dag": "dagg { a -> b }",
    "no graph here": " \n",
    "{ is never closed": "dag { a -> b",
    "quote is never closed": 'dag { "a -> b }',
    "not closed on its line": 'dag { "a -> b\n"c" }',
    "expected a node, found }": "dag { a -> }",
    "expected the end": "dag { a } b",
    "in .quotes.": "dag { birth-weight -> y }",
    "needs a name": 'dag { "" }',
    "line 3: the graph has a cycle: x -> a -> b -> x": "x -> a\na -> b\nb -> x",
    "use lag": "y -> y",
    "(?s)2 errors.*mean exposure.*mean latent": "x [exposre] u [Latent]",
    "Did you mean beta": "a -> b [betta=1]",
    "takes no value": "u [latent=false]",
    "edge cannot be marked outcome": "x -> y [outcome]",
    "beta must be a number": "a -> b [beta=nan]",
    "pos must be two numbers": 'a [pos="1"]',
    "expected a status": "a E\nb O\na b",
    "nested over the limit": "{" * 10_000,
    "limit of 200,000 edges": f"{format_group('a', 5000)} -> {format_group('b', 5000)}",
    "limit of 20,000 nodes": format_group("a", 20_001),
    "limit of 5,000,000 characters": " " * 5_000_001,
}


@pytest.mark.parametrize("message", INVALID_TEXTS)
def test_bad_text_is_refused(message):
    with pytest.raises(TruedagError, match=message):
        parse_graph(INVALID_TEXTS[message])


UNUSUAL_NAMES = st.text(st.sampled_from('\\"ab -><{}[]=;,#/é'), min_size=1).filter(str.strip)


@given(st.lists(UNUSUAL_NAMES, min_size=2, max_size=2, unique=True), st.text(), UNUSUAL_NAMES)
def test_any_name_or_label_comes_back(names, label, value):
    a, b = names
    dag = Dag(names, [(a, b)], [(a, b)], labels={a: label, b: value}, name=value)
    assert parse_graph(format_dagitty(dag)) == dag


def test_damaged_text_is_read_or_refused_and_nothing_else():
    rng = random.Random(1)
    files = sorted((Path(__file__).parent / "data/dagitty_text").glob("*.txt"))
    samples = [file.read_text(encoding="utf-8") for file in files]
    pieces = [*'{}[]"\\=;,@%#-\n \x00é', "", "->", "<->", "pos", "beta", "1e999", "dag", "strict"]
    for _ in range(5000):
        text = rng.choice(samples)
        for _ in range(rng.randint(1, 3)):
            at = rng.randint(0, len(text))
            text = text[:at] + rng.choice(pieces) + text[at + rng.choice([0, 0, 1, 5, 200]) :]
        dag = None
        with contextlib.suppress(TruedagError):
            dag = parse_graph(text)
        if dag and not any("\n" in node for node in dag.nodes):
            assert parse_graph(format_dagitty(dag)) == dag
