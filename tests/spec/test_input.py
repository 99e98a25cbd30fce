"""Specs as users write them, and the errors for invalid ones."""

import json
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import numpy as np
import pytest
from helpers.reference_simulator import RandomModel
from hypothesis import given, settings
from hypothesis import strategies as st

import truedag as td
from truedag.language.syntax import quote_name
from truedag.spec.schema import build_json_schema

COLLIDER = td.examples()["collider"]
NAMES = [
    "blood pressure", "größe", "2nd dose", "\u00b5", "C", "I", "e", "exp", "lambda", "yield",
    "Intercept", "node", "birth.weight", "time", "pi", "and", "a:b", "A<B & 'C'",
]  # fmt: skip


def capture_error_message(text):
    with pytest.raises(td.TruedagError) as caught:
        td.loads(text).analyze(replicates=5)
    return str(caught.value)


@pytest.mark.parametrize("role", range(3))
@pytest.mark.parametrize("name", NAMES)
def test_any_name_works_in_any_role(name, role):
    x, y, z = names = [name if i == role else default_name for i, default_name in enumerate("xyz")]
    equations = {
        z: "normal()",
        x: f"{quote_name(z)} + normal()",
        y: f"0.5 * {quote_name(x)} + {quote_name(z)} + normal()",
    }
    model = td.Model(equations, question={"exposure": x, "outcome": y}, seed=1)
    result = td.loads(model.to_toml()).analyze(replicates=50)
    assert [c.limit for c in result.candidates] == pytest.approx([1, 0.5])
    assert [c.estimate for c in result.candidates] == pytest.approx([1, 0.5], abs=0.03)
    assert result.candidates[1].adjusted == (z,)
    assert set(model.sample()) == set(names)
    if role == 0:
        assert name in "".join(ElementTree.fromstring(model.draw()).itertext())


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n[", "\n\n\n\t[").replace(" = ", "\t=\t").encode(),
        lambda text: text.replace("[nodes]", "[Nodes]").replace("exposure", "Exposure").encode(),
        lambda text: text.replace("n = 100", "N = 1e2").rstrip().encode(),
    ],
    ids=["bom", "crlf", "tabs", "case", "float"],
)
def test_a_file_as_people_save_it_gives_the_same_result(tmp_path, encode):
    (tmp_path / "spec.toml").write_bytes(encode(COLLIDER))
    assert td.load(tmp_path / "spec.toml").analyze() == td.load("collider").analyze()


def test_another_encoding_is_named(tmp_path):
    (tmp_path / "spec.toml").write_bytes(COLLIDER.encode("utf-16"))
    with pytest.raises(td.TruedagError, match="Save it as UTF-8"):
        td.load(tmp_path / "spec.toml")


def test_a_dotted_key_is_one_name():
    model = td.loads('[nodes]\nbirth.weight = "normal()"\ny = "birth.weight"')
    assert list(model.sample()) == ["birth.weight", "y"]


@pytest.mark.parametrize(
    ("old", "new", "expected_text"),
    [
        ("n = 100", "replicate = 5", "Did you mean replicates?"),
        ("n = 100", "n = 0", "line 6"),
        ("n = 100", "n = 1e12", "50000000"),
        ("[question]", "[questoin]", "Did you mean question?"),
        ("effect * temperature", "efect * temperature", "Did you mean effect?"),
        ("0.75 * vegetation", "0.75 * Vegetation", "Did you mean vegetation?"),
        ('"normal(0, 1)"', '"rnorm(0, 1)"', "Did you mean normal?"),
        ('"normal(0, 1)"', '{ equation = "normal()", latnet = true }', "Did you mean latent?"),
        ('"normal(0, 1)"', '"normal(0, sigma=1)"', "Write normal(mean=0, sd=1)"),
        ('"normal(0, 1)"', '"uniform(5, 2)"', "node temperature: uniform: low is above high"),
        ('"normal(0, 1)"', '"normal(0, -1)"', "sd must be 0 or more, but is -1"),
        ('"normal(0, 1)"', "\"categorical(['a', 'b'], [0.2, 0.5])\"", "must sum to 1"),
        ('"normal(0, 1)"', '"log(normal())"', "temperature is not a number in"),
        ('"normal(0, 1)"', '"exp(exp(normal(9, 1)))"', "temperature overflows"),
        ('"normal(0, 1)"', '"pollinators"', "cycle: temperature -> "),
        ('"normal(0, 1)"', '"0.5 * temperature"', "lag(temperature)"),
        ('"normal(0, 1)"', "\"__import__('os')\"", "there is no function __import__"),
        ('"normal(0, 1)"', "“normal(0, 1)”", "straight quotes"),
        ("effect = 0.75", "effect = 0,75", "decimal point"),
        ("effect = 0.75", "effect = 0.75\nseed = 3\ntemperature = 1", "also under [nodes]"),
        ('outcome = "vegetation"', 'outcome = "vegetation"\nn = 5', "Move n to the top"),
        ('exposure = "temperature"', 'exposure = "temp"', "temp is not a node"),
        ("+ pollinators", "+ polinators", "Did you mean pollinators?"),
        ('"vegetation ~ temperature"', '"pollinators ~ temperature"', "not the question's outcome"),
        ("[candidates]", "[recover]\ntemperatur = 1\n[candidates]", "Did you mean temperature?"),
    ],
)
def test_an_error_has_a_line_a_caret_and_a_hint(old, new, expected_text):
    message = capture_error_message(COLLIDER.replace(old, new))
    assert expected_text in message
    assert "line " in message
    assert "^" in message


def test_an_impossible_probability_reports_the_fraction_of_rows():
    """Twice the normal tail beyond 0.5 / 0.3 is 9.6%."""
    with pytest.raises(td.TruedagError, match=r"(?s)node y: bernoulli's p.* 9\.\d% .*logistic"):
        td.Model({"z": "normal()", "y": "bernoulli(0.5 + 0.3 * z)"}).sample(200_000, seed=1)


def test_all_errors_in_a_file_are_reported_together():
    text = COLLIDER.replace("title", "titel").replace("effect *", "efect *")
    with pytest.raises(td.TruedagError) as caught:
        td.loads(text.replace("+ pollinators", "+ bees"))
    assert [error.span.text for error in caught.value.errors] == ["titel", "efect", "bees"]


def test_a_term_that_other_candidates_lack_is_a_note():
    result = td.load("schools").analyze(200, 20, candidates=["y ~ within(x, school)"])
    assert any("between(x, school)" in note for note in result.notes)


@settings(max_examples=25)
@given(st.integers(0, 10**6))
def test_a_saved_model_is_the_same_model(seed):
    model = RandomModel(seed).build_model()
    assert td.loads(model.to_toml()).to_dict() == model.to_dict()


def test_a_bare_graph_gets_equations_and_says_so():
    text = "dag { x [exposure] y [outcome] z [adjusted] z -> x z -> y x -> y [beta=0.25] }"
    result = td.loads(text).analyze(seed=1, replicates=200)
    assert result.truth.value == 0.25
    assert (result["adjusted"].verdict, result["none"].verdict) == ("sound", "confounding")
    assert "The graph has no equations" in repr(result)


def test_a_bidirected_edge_is_a_latent_common_cause():
    result = td.loads("dag { x -> y x <-> y }").analyze(exposure="x", outcome="y", replicates=200)
    assert (result["none"].verdict, result.recommended) == ("confounding", None)
    assert result["none"].flags[0].path == "x <-> y"
    assert not result["none"].valid


def test_a_bare_graph_is_marked_for_the_question_that_is_asked():
    graph = td.loads("dag { a [exposure] b [outcome] a -> b -> c }").ask("b", "c").graph
    assert ([*graph.exposure], [*graph.outcome]) == (["b"], ["c"])


def test_a_keyword_overrides_only_its_own_mark():
    model = td.loads("dag { y [outcome] z [adjusted] z -> x -> y z -> y }").ask(exposure="x")
    assert model.to_dict()["candidates"] == {"adjusted": "y ~ x + z"}
    model = td.loads("dag { x [exposure] a [outcome] b [outcome] x -> a -> b }")
    with pytest.raises(td.TruedagError, match="a and b"):
        model.effect()
    assert model.ask(outcome="b").to_dict()["question"] == {"exposure": "x", "outcome": "b"}


@pytest.mark.parametrize(
    ("question", "changes", "expected"),
    [
        ({"population": "x == 1"}, {"exposure": "z"}, {}),
        ({"population": "z > 0"}, {"exposure": "m"}, {"population": "z > 0"}),
        ({"effect": "natural_direct", "mediator": "m"}, {"exposure": "z"}, {}),
        ({"outcome": "t", "horizon": 2.5}, {"outcome": "y"}, {}),
        ({"outcome": "t", "horizon": 2, "scale": "difference"}, {"summary": "hazard"}, {}),
        ({"outcome": "t", "summary": "hazard"}, {"horizon": 2}, {}),
    ],
)
def test_ask_drops_the_keys_of_what_it_replaces(question, changes, expected):
    nodes = {"z": "normal()", "x": "z > 0", "m": "normal(x)", "y": "m", "t": "weibull_ph(1 + x)"}
    roles = {"exposure": "x", "outcome": "y"}
    model = td.Model(nodes, question=roles | question).ask(**changes)
    roles["outcome"] = question.get("outcome", "y")
    assert model.to_dict()["question"] == roles | changes | expected


def test_the_population_all_is_no_population():
    assert td.load("collider").ask(population="All").spec.question.population is None


@pytest.mark.parametrize(
    "keys", [{"horizon": 1.5}, {"summary": "hazard"}, {"candidates": ["Surv(t, t_event) ~ x"]}]
)
def test_a_survival_question_makes_a_graphs_outcome_an_event_time(keys):
    model = td.loads("dag { x [exposure] t [outcome] x -> t }").ask(**keys).ask(effect="total")
    assert list(model.sample(3)) == ["x", "t", "t_event"]


def test_an_invalid_start_is_named():
    with pytest.raises(td.TruedagError, match="another start"):
        td.Model({"y": "uniform(1, p)"}, params={"p": {"solve": "mean(y) == 3"}})
    params = {"p": {"solve": "mean(y) == 3", "start": 2}}
    assert td.Model({"y": "uniform(1, p)"}, params=params).params["p"] == pytest.approx(5)


def test_the_node_limit_is_named():
    with pytest.raises(td.TruedagError, match="5,001 nodes are over the limit of 5,000"):
        td.Model({f"v{i}": "1" for i in range(5001)})


@given(st.text(st.sampled_from(" a\n\r\t\"'\\\x1bé")))
def test_any_description_is_saved_as_it_is(text):
    model = td.Model({"x": "normal()"}, description=text)
    assert td.loads(model.to_toml()).to_dict() == model.to_dict()


def test_the_published_schema_is_current_and_fits_the_examples():

    published = json.loads((Path(__file__).parents[2] / "docs/spec.schema.json").read_text())
    assert published["properties"].keys() == build_json_schema()["properties"].keys()
    for text in td.examples().values():
        jsonschema.validate(tomllib.loads(text), published)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(tomllib.loads(COLLIDER.replace("title", "titel")), published)


@pytest.mark.parametrize(
    "setting",
    ["n = 0", "n = 1e12", "replicates = 0", "seed = -1", "[groups]\nschool = { size = 0 }"],
)
def test_the_json_schema_refuses_a_number_out_of_range(setting):
    with pytest.raises(jsonschema.ValidationError, match=r"minimum|maximum"):
        jsonschema.validate(
            tomllib.loads(f'{setting}\n[nodes]\nx = "normal()"'), build_json_schema()
        )


def test_an_inline_table_may_span_lines():
    model = td.loads('[nodes]\nx = "normal()"\nu = {\n equation = "x",\n latent = true,\n}')
    assert list(model.sample(n=3).columns) == ["x"]


@pytest.mark.parametrize(
    ("equation", "expected_text"),
    [
        ("rnorm(100)", "normal(mean=0, sd=1), with no count of rows"),
        ("np.random.normal(0, 1)", "Did you mean normal?"),
        ("y <- x", "no left-hand side"),
        ("~ normal(x, 1)", "no left-hand side"),
        ("x(1 + x)", "To multiply"),
        ("x if x > 0 else 0", "ifelse"),
        ("x %/% 2", "floor"),
        ("x + error", "For noise"),
        ("x²", "x^2"),
        ("normal", "To call it"),
        ("clip(x, 1, 0)", "low is above high"),
        ("x +\u200b1", "x +\\u200b1\n       ^^^^^^\nDelete this invisible"),
        ("`体重` 2", "`体重` 2\n           ^\n"),
    ],
)
def test_an_r_or_python_idiom_has_a_specific_hint(equation, expected_text):
    with pytest.raises(td.TruedagError) as caught:
        td.Model({"x": "normal()", "y": equation})
    assert expected_text in str(caught.value)


@pytest.mark.parametrize(
    ("line", "expected_text"),
    [
        ("y = normal(0, 1)", 'in "quotes"'),
        ("y = .5", "0.5"),
        ("y = 1/3", "no arithmetic"),
        ("y = c(1, 2)", "square brackets"),
        ('y = { equation = "x", latent = TRUE }', "lower case"),
        ('y = { equation = "x", latent = "true" }', "Leave out the quotes"),
        ('y = { equation = "x"', "Close this { table }"),
        ('y = "categorical(["a", "b"], [0.5, 0.5])"', "single quotes"),
        ('y = "x +\nx"', "several lines"),
        ('y\xa0= "x"', "U+00A0"),
        ('x.squared = "x^2"', "Quote a name with a dot"),
        ('größe = "x"', "Quote a name"),
        ("```", "Markdown"),
        ("n = 100", "Move n to the top"),
        ('select = "x > 0"', "Move select to the top"),
        ("[params]\nseed = 1", "Move seed to the top"),
        ("[candidates]\nreplicates = 10", "move replicates to the top"),
    ],
)
def test_a_toml_error_has_a_specific_hint(line, expected_text):
    assert expected_text in capture_error_message(f'[nodes]\nx = "normal()"\n{line}')


def test_a_setting_is_still_a_legal_name():
    model = td.loads(
        'select = "select"\n[params]\nn = 5\n[nodes]\nx = "binomial(n, 0.5)"\n'
        'select = "x > 0"\nseed = "poisson(x)"'
    )
    assert list(model.sample()) == ["x", "select", "seed"]


def test_a_candidate_may_have_a_dot_in_its_name():
    text = COLLIDER.replace("simple =", "model.1 =").replace("everything =", "all.formula =")
    assert list(td.loads(text).analyze(replicates=5)) == ["model.1", "all"]


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        (" \n", "is empty"),
        ("collider", "td.load"),
        ("x,y\n1,2\n", "not valid TOML"),
        ("nodes:\n  x: normal()", "YAML"),
        ('{"format": 1}', "JSON"),
        (f"```toml\n{COLLIDER}```", "Markdown"),
        ("g <- dagitty('dag { x -> y }')", "R code"),
        ("dag { x -> y [beta=0,5] }", "decimal with a point"),
        ("dag { a, b -> y }", "does not group"),
        ("dag { x -> a, b }", "does not group"),
        ("dag { a, b [latent] }", "does not group"),
    ],
)
def test_text_of_another_kind_is_never_misread(text, expected_text):
    assert expected_text in capture_error_message(text)


def test_commas_separate_statements_and_group_members():
    graph = td.Graph.parse("dag { a [latent], a -> b, {a, b} -> c; d, e }")
    assert (len(graph.nodes), len(graph.edges)) == (5, 3)


def test_a_wrong_file_type_is_identified(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("study.toml.txt").write_text(COLLIDER)
    Path("data.csv").write_text("x,y\n1,2\n")
    for name, expected_text in [
        ("study.toml", "Did you mean study.toml.txt"),
        ("data.csv", "a table of data"),
        ("x" * 5000, "no file"),
        (COLLIDER, "td.loads"),
    ]:
        with pytest.raises(td.TruedagError, match=expected_text):
            td.load(name)


@pytest.mark.parametrize(
    "call",
    [
        lambda model: td.load(None),
        lambda model: td.loads(Path("study.toml")),
        lambda model: td.load_result(0),
        lambda model: model.save("a\0.toml"),
        lambda model: model.set("effect"),
        lambda model: model.set({1: 2}),
        lambda model: model.adjust([1]),
        lambda model: model.sweep({"n": [10]}, checkpoint=3),
        lambda model: model.analyze(replicates=5).report("study.toml"),
    ],
)
def test_an_invalid_argument_raises_truedag_error(call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(td.TruedagError):
        call(td.load("collider"))


def test_numpy_values_and_the_home_directory_are_accepted(tmp_path, monkeypatch):
    model = td.load("collider")
    assert model.effect(contrast=np.array([0, 2])).value == 1.5
    assert model.do(temperature=np.True_).sample(1).temperature[0] == 1
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    model.save("~/m.toml")
    assert td.load("~/m.toml").to_dict() == td.load(tmp_path / "m.toml").to_dict()
