"""The graph editor's changes to a spec's text."""

import random
import tomllib

import pytest

import truedag as td
from truedag.explore.editing.operations import apply_edit
from truedag.explore.requests import Edit

EXAMPLES = td.examples()
COMMENTED = """# A study of sleep
n = 200  # per data set

[params]
effect = 0.50

[nodes]
# The confounder
age = "normal(40,10)"  # in years
coffee = "bernoulli( logistic(-2 + 0.05*age) )"
sleep = 'effect*coffee  -  0.020*age + sqrt(2)*normal()'

[question]
exposure = "coffee"
outcome = "sleep"

[candidates]
crude = "sleep ~ coffee"  # biased
adjusted = { formula = "sleep ~ coffee + age", where = "age > 20" }
"""


def edit_text(text, action, /, node="", **fields):
    edit = Edit(action=action, node=node, **fields)
    return apply_edit(text, edit, lambda source: td.loads(source).spec).text


def edit_equation(equation, action, **fields):
    nodes = "".join(f'{name} = "normal(0, 1)"\n' for name in "abc")
    text = f"params = {{ k = 2 }}\n[nodes]\n{nodes}y = '{equation}'\n"
    return tomllib.loads(edit_text(text, action, "y", **fields))["nodes"]["y"]


def test_a_graph_is_built_from_empty_text():
    text = ""
    for name in ("ice cream", "drowning", "heat"):
        text = edit_text(text, "add_node", name)
    for parent, child in (("heat", "ice cream"), ("heat", "drowning"), ("ice cream", "drowning")):
        text = edit_text(text, "add_edge", child, parent=parent)
    text = edit_text(text, "set_coefficient", "drowning", parent="ice cream", value=-1.5)
    model = td.loads(edit_text(text, "set_question", "drowning", parent="ice cream"))
    assert model.effect().value == pytest.approx(-1.5)
    assert model.adjust().sets == (("heat",),)


def test_an_edit_changes_only_its_own_characters():
    text = edit_text(COMMENTED, "set_coefficient", "coffee", parent="age", value=0.1)
    assert text == COMMENTED.replace("0.05*age", "0.1 * age")
    text = edit_text(COMMENTED, "set_coefficient", "sleep", parent="coffee", value=2)
    assert text == COMMENTED.replace("effect = 0.50", "effect = 2")


def test_renaming_reaches_every_reference_and_keeps_comments_and_order():
    text = edit_text(COMMENTED, "rename_node", "age", text="years")
    expected = COMMENTED.replace("age", "years")
    assert tomllib.loads(text) == tomllib.loads(expected)
    assert [line.partition("#")[2] for line in text.splitlines()] == [
        line.partition("#")[2] for line in COMMENTED.splitlines()
    ]


@pytest.mark.parametrize("name", EXAMPLES)
def test_renaming_each_node_of_an_example_preserves_its_graph(name):
    text, spec = EXAMPLES[name], td.loads(EXAMPLES[name]).spec
    for node in spec.nodes:
        text = edit_text(text, "rename_node", node, text=f"new {node}")
    renamed = td.loads(text).spec
    assert list(renamed.nodes) == [f"new {node}" for node in spec.nodes]
    assert len(renamed.dag.edges) == len(spec.dag.edges)


@pytest.mark.parametrize(
    ("equation", "expected"),
    [
        ("normal(0, 1)", "0.5 * a + normal(0, 1)"),
        ("2*b + normal(0, 1)", "2*b + 0.5 * a + normal(0, 1)"),
        ("b^2", "b^2 + 0.5 * a"),
        ("bernoulli(0.5)", "bernoulli(logistic(0.5 * a))"),
        ("bernoulli(0.2)", "bernoulli(logistic(logit(0.2) + 0.5 * a))"),
        ("binomial(5, logistic(b))", "binomial(5, logistic(b + 0.5 * a))"),
        ("poisson(3 * exp(b))", "poisson(3 * exp(b + 0.5 * a))"),
        ("b + normal() > 1", "b + 0.5 * a + normal() > 1"),
    ],
)
def test_an_arrow_joins_the_linear_predictor(equation, expected):
    assert edit_equation(equation, "add_edge", parent="a") == expected


@pytest.mark.parametrize(
    ("equation", "expected"),
    [
        ("a - b + normal()", "-b + normal()"),
        ("(b + c) - k * log(1 + a^2) + normal()", "(b + c) + normal()"),
        ("normal(k * a, 2)", "normal(0, 2)"),
        ("2 * a * b + a + normal()", "2 * b + normal()"),
        ("bernoulli(logistic(a))", "bernoulli(logistic(0))"),
        ("a + lag(a) + normal()", "lag(a) + normal()"),
        ("a^2", "normal(0, 1)"),
    ],
)
def test_removing_an_arrow_keeps_the_other_terms(equation, expected):
    assert edit_equation(equation, "delete_edge", parent="a") == expected


@pytest.mark.parametrize(
    "equation", ["a + normal()", "b - 3*a + normal()", "normal(-a, 1)", "-2 * a + b", "b - a * 4"]
)
@pytest.mark.parametrize("value", [-0.25, 0.0, 3.0])
def test_a_coefficient_becomes_the_effect(equation, value):
    edited = edit_equation(equation, "set_coefficient", parent="a", value=value)
    model = td.Model({"a": "normal(0, 1)", "b": "normal(0, 1)", "y": edited})
    assert model.effect("a", "y").value == pytest.approx(value)


@pytest.mark.parametrize(
    ("equation", "node_type", "expected"),
    [
        ("a - 2*b + normal(0, 3)", "binary", "bernoulli(logistic(a - 2*b))"),
        ("normal(k * a, 1)", "count", "poisson(exp(k * a))"),
        ("bernoulli(logistic(1 + a))", "continuous", "1 + a + normal(0, 1)"),
        ("bernoulli(0.5)", "continuous", "normal(0, 1)"),
    ],
)
def test_changing_the_type_keeps_the_linear_predictor(equation, node_type, expected):
    assert edit_equation(equation, "set_type", text=node_type) == expected


@pytest.mark.parametrize(
    ("equation", "action", "fields"),
    [
        ("max(a, b) + normal()", "delete_edge", {"parent": "a"}),
        ("a + a^2", "set_coefficient", {"parent": "a", "value": 1}),
        ('categorical(["p", "q"], [0.5, 0.5])', "add_edge", {"parent": "a"}),
        ("a", "rename_node", {"text": "k"}),
        ("a", "rename_node", {"text": " "}),
    ],
)
def test_an_ambiguous_edit_is_refused(equation, action, fields):
    with pytest.raises(td.TruedagError):
        edit_equation(equation, action, **fields)


def test_a_cycle_is_refused_with_its_path():
    with pytest.raises(td.TruedagError) as error:
        edit_text(EXAMPLES["collider"], "add_edge", "temperature", parent="pollinators")
    assert error.value.cycle[0] == error.value.cycle[-1]
    assert {"temperature", "pollinators"} <= set(error.value.cycle)


def test_deleting_a_node_removes_what_depends_on_it():
    document = tomllib.loads(edit_text(COMMENTED, "delete_node", "age"))
    assert document["nodes"]["sleep"] == "effect*coffee + sqrt(2)*normal()"
    assert document["candidates"] == {"crude": "sleep ~ coffee"}
    assert "question" not in tomllib.loads(edit_text(COMMENTED, "delete_node", "coffee"))


def test_selection_marks_accumulate_and_clear():
    text = COMMENTED
    for node, value, expected in (
        ("coffee", 1, "coffee"),
        ("age", 1, "coffee and age > 0"),
        ("coffee", 0, "age > 0"),
        ("age", 0, None),
    ):
        text = edit_text(text, "set_selected", node, value=value)
        assert tomllib.loads(text).get("select") == expected


def test_dagitty_text_keeps_its_model_and_comments():
    original = "dag {\n# from the protocol\nx [exposure] y [outcome] x -> y; x <- z -> y }"
    text = edit_text(original, "set_latent", "z", value=1)
    assert text.startswith("# from the protocol\n")
    assert td.loads(text).effect().value == td.loads(original).effect().value
    assert td.loads(text).spec.dag.latent == {"z"}


def test_random_edits_of_the_examples_give_a_valid_spec_or_a_refusal():
    rng, applied_count = random.Random(1), 0
    for text in EXAMPLES.values():
        text = f"# kept\n{text}"
        for _ in range(8):
            nodes = list(tomllib.loads(text)["nodes"])
            node, parent = rng.choice(nodes), rng.choice(nodes)
            action, fields = rng.choice(
                [
                    ("add_node", {"node": f"n{applied_count}", "positions": {node: [5, 80]}}),
                    ("delete_node" if len(nodes) > 2 else "set_latent", {}),
                    *((name, {}) for name in ("add_edge", "delete_edge", "set_question")),
                    *((name, {"value": 1}) for name in ("set_coefficient", "set_selected")),
                    ("set_type", {"text": rng.choice(["continuous", "binary", "count"])}),
                ]
            )
            try:
                text = edit_text(text, action, **{"node": node, "parent": parent, **fields})
            except td.TruedagError:
                continue
            applied_count += 1
            assert text.startswith("# kept\n")
    assert applied_count > 4 * len(EXAMPLES)
