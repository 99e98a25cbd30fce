"""Textbook graphs: the kind of each fault, its wording, and the graph's whole answer."""

import json
from itertools import combinations

import pytest

from truedag.api.graph import Graph
from truedag.flags import Remedy
from truedag.graph.adjustment import find_bias_amplifiers
from truedag.graph.coefficients import interpret_coefficient
from truedag.graph.dag import Dag
from truedag.graph.findings import check_set
from truedag.graph.frontdoor import check_frontdoor
from truedag.graph.instruments import Instrument, check_instruments
from truedag.render.graph.text import format_adjustment

MEDIATED = "x -> m -> y  x -> y"
HIDDEN_MEDIATED = f"{MEDIATED}  u [latent]  u -> {{m y}}"
M_BIAS = "x <- a -> m <- b -> y  x -> y"


def parse_graph(text):
    return Graph.parse(f"dag {{ x [exposure] y [outcome] {text} }}")


@pytest.mark.parametrize(
    ("text", "adjust", "effect", "expected"),
    [
        ("z -> {x -> y}", "", "total", {"confounding": "x <- z -> y"}),
        ("x -> y  x <-> y", "", "total", {"confounding": "x <-> y"}),
        ("y -> x", "", "total", {"confounding": "x <- y"}),
        ("{x -> y} -> c", "c", "total", {"collider": "x -> c <- y"}),
        ("{x -> y} -> c", "c", "direct", {"collider": "x -> c <- y"}),
        ("{x -> y} -> {c d}", "cd", "total", {"collider": "x -> c <- y"}),
        ("{x -> y} -> c -> d", "d", "total", {"collider": "x -> c <- y"}),
        ("x -> m -> y  {m y} -> c", "c", "total", {"collider": "x -> m -> c <- y"}),
        (MEDIATED, "m", "total", {"mediator": "x -> m -> y"}),
        (MEDIATED, "m", "direct", {}),
        (MEDIATED, "", "direct", {"mediator": "x -> m -> y"}),
        (HIDDEN_MEDIATED, "m", "total", {"mediator": "x -> m -> y"}),
        (HIDDEN_MEDIATED, "m", "direct", {"collider": "x -> m <- u -> y"}),
        ("x -> m -> {y d}", "d", "total", {"descendant": "x -> m -> d"}),
        ("x -> y -> d", "d", "total", {"descendant": "x -> y -> d"}),
        ("x -> y", "y", "total", {"descendant": "x -> y"}),
        ("x -> {y d}", "d", "total", {}),
        (M_BIAS, "m", "total", {"collider": "x <- a -> m <- b -> y"}),
        (M_BIAS, "ma", "total", {}),
        ("z -> {x -> y}  z -> d", "d", "total", {"confounding": "x <- z -> y"}),
        (
            f"{MEDIATED}  z -> {{x y}}",
            "m",
            "total",
            {"confounding": "x <- z -> y", "mediator": "x -> m -> y"},
        ),
        (
            f"{M_BIAS}  a -> y",
            "m",
            "total",
            {"confounding": "x <- a -> y", "collider": "x <- a -> m <- b -> y"},
        ),
        ("{x y} -> s  s [selected]", "", "total", {"selection": "x -> s <- y"}),
        ("x -> y -> s  s [selected]", "", "total", {"selection": "x -> y -> s"}),
        ("x -> {y s}  s [selected]", "", "total", {}),
        (f"{M_BIAS}  m -> s  s [selected]", "", "total", {"selection": "x <- a -> m <- b -> y"}),
        (f"{M_BIAS}  m -> s  s [selected]", "b", "total", {}),
        ("u -> {x -> y}  u [latent]", "u", "total", {"unobserved": None}),
    ],
)
def test_each_fault_has_its_kind_and_path(text, adjust, effect, expected):
    verdict = parse_graph(text).check(adjust=list(adjust), effect=effect)
    assert {flag.kind: flag.path for flag in verdict.flags} == expected
    assert verdict.valid == bool(verdict) == (not expected)


@pytest.mark.parametrize(
    ("text", "adjust", "remedy"),
    [
        ("{x -> y} -> c", "c", Remedy(drop_terms=("c",))),
        ("z -> {x -> y}", "", Remedy(("z",))),
        ("u [u]  u -> w -> x -> y <- u", "", Remedy(("w",))),
        ("u [u]  u -> {x -> y}", "", None),
        (f"{M_BIAS}  m -> {{x y}}  b [u]", "m", Remedy(("a",))),
    ],
)
def test_the_remedy_gives_a_valid_set(text, adjust, remedy):
    (finding,) = check_set(parse_graph(text).dag, ("x",), "y", list(adjust))
    assert finding.remedies == ((remedy,) if remedy else ())


def test_a_message_names_the_path_and_the_remedy():
    (flag,) = parse_graph("{x -> y} -> c").check(adjust="c").flags
    assert flag.message == "adjusting for c opens x → c ← y. Leave c out."


def test_no_adjustment_needed_differs_from_none_suffices():
    unconfounded, unidentified = parse_graph("x -> y"), parse_graph("z -> x -> m -> y  x <-> y")
    assert (unconfounded.optimal_set(), unidentified.optimal_set()) == (frozenset(), None)
    assert (unconfounded.adjust().to_dict()["sets"], unidentified.adjust().to_dict()["sets"]) == (
        [[]],
        [],
    )
    assert "No adjustment is needed." in format_adjustment(unconfounded.adjust())
    assert format_adjustment(unidentified.adjust())[2:] == [
        "No adjustment suffices: no set of observed variables is valid.",
        "  confounding: the back-door path x ↔ y is open. No adjustment can close it.",
        "An instrument could work: z.",
        "The front door could work, through {m}.",
    ]


def test_the_answer_is_plain_json():
    summary = parse_graph(M_BIAS).adjust(check="m").to_dict()
    assert json.loads(json.dumps(summary)) == summary
    assert (summary["valid"], summary["capped"], summary["optimal"]) == (False, False, ["b"])
    assert summary["flags"][0]["nodes"] == ["m"]
    assert parse_graph(M_BIAS).adjust().valid is None


def test_the_optimal_set_follows_hidden_causes_of_the_outcome():
    # c says something about y's noise, and more once p's part in c is known.
    assert parse_graph("z -> x -> y <-> c <- p").optimal_set() == {"c", "p"}
    assert parse_graph("z -> x -> y <-> c <- x").optimal_set() == set()
    assert parse_graph("u [u]  x -> m -> y  q -> u -> m").optimal_set() == {"q"}


def test_a_conditional_instrument():
    g = parse_graph("z -> x -> y  x <-> y  w -> {z y}")
    assert g.instruments() == [Instrument("z", frozenset("w"))]
    (flag,) = check_instruments(g.dag, ["x"], "y", ["z"])
    assert (flag.kind, str(flag.path)) == ("confounding", "z <- w -> y")
    assert flag.remedies == (Remedy(("w",)),)
    (flag,) = check_instruments(parse_graph("z -> {x -> y}").dag, ["x"], "y", ["z"])
    assert flag.kind == "exclusion"


def test_a_covariate_can_repair_the_front_door():
    dag = parse_graph("x -> m -> y  x <-> y  w -> {m y}").dag
    assert [str(flag.path) for flag in check_frontdoor(dag, ["x"], "y", ["m"])] == ["m <- w -> y"]
    assert not check_frontdoor(dag, ["x"], "y", ["m"], given=["w"])


def test_an_instrument_amplifies_and_a_confounder_does_not():
    dag = parse_graph("z -> x -> y <- p  x <-> y  w -> {x y}").dag
    assert find_bias_amplifiers(dag, ["x"], "y", ["z", "w", "p"]) == ("z",)


def test_the_table_2_fallacy():
    dag = parse_graph("z -> {x -> y}").dag
    assert interpret_coefficient(dag, "x", "y", ["z"]) == "both"
    assert interpret_coefficient(dag, "z", "y", ["x"]) == "direct"
    assert interpret_coefficient(dag, "z", "y", []) == "total"
    assert interpret_coefficient(dag.replace(bidirected=[("z", "y")]), "z", "y", ["x"]) == "neither"


def test_roles():
    g = parse_graph(f"{M_BIAS}  x -> k -> {{y j}}  z -> {{x y w}}  y -> d  x -> e  m -> n  lone")
    assert g.roles() == {
        "x": "exposure",
        "y": "outcome",
        "a": "instrument",
        "m": "collider",
        "b": "precision",
        "k": "mediator",
        "j": "descendant of a mediator",
        "z": "confounder",
        "w": "proxy of a confounder",
        "d": "descendant of the outcome",
        "e": "descendant of the exposure",
        "n": "descendant of a collider",
        "lone": "unrelated",
    }


def test_a_billion_minimal_sets_are_not_listed():
    g = parse_graph("x -> y " + " ".join(f"x <- a{i} -> b{i} -> y" for i in range(30)))
    summary = g.adjust(check=[f"a{i}" for i in range(29)])
    assert summary.capped
    assert {len(members) for members in summary.sets} == {30}
    assert [flag.path for flag in summary.flags] == ["x <- a29 -> b29 -> y"]
    assert any("capped at 20" in line for line in format_adjustment(summary))


def test_the_paths_of_a_complete_graph_are_not_listed():
    names = [f"v{i:02}" for i in range(60)]
    summary = Graph(Dag(names, combinations(names, 2))).adjust("v20", "v40", check=names[45:])
    assert summary.sets == (tuple(names[:20]),)
    assert {flag.kind for flag in summary.flags} == {"confounding", "collider"}


def test_a_long_chain_needs_no_recursion():
    g = parse_graph("x -> y  x <- " + " -> ".join(f"v{i}" for i in range(3000)) + " -> y")
    (flag,) = g.check().flags
    assert len(flag.nodes) == 3000
    assert len(flag.message) < 200


def test_every_listed_set_includes_the_nodes_marked_adjusted():
    assert parse_graph("x -> y <- p  p [adjusted]").adjust().sets == (("p",),)
    assert parse_graph(f"{M_BIAS}  m [adjusted]").adjust().sets == (("a", "m"), ("b", "m"))
    summary = parse_graph("{x -> y} -> c  c [adjusted]").adjust()
    assert (summary.sets, [flag.kind for flag in summary.obstacles]) == ((), ["collider"])


def test_an_instrument_is_listed_with_each_minimal_conditioning_set():
    instruments = parse_graph("h -> y  h -> p -> q -> x -> y").instruments()
    assert {(i.node, *i.given) for i in instruments} == {("p", "h"), ("q", "h"), ("q", "p")}
