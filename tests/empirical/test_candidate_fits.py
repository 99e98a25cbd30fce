"""The candidates on real data, and the commands."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import truedag as td
from truedag.cli import main

E = "normal(0, 1)"
QUESTION = {"exposure": "x", "outcome": "y"}
GRAPH = "dag { x [exposure] y [outcome] z -> x -> y; z -> y }"


def build_model(nodes, **keys):
    return td.Model(nodes=nodes, question=keys.pop("question", QUESTION), **keys)


def interval_covers(candidate, truth):
    return abs(candidate.estimate - truth) < 3.5 * candidate.se


@pytest.mark.parametrize("name", td.examples())
def test_a_table_gives_what_the_same_replicate_of_a_study_gave(name):
    example = td.load(name)
    if example.spec.question is None:
        assert all(c.terms for c in example.fit(example.sample(300)).candidates)
        return
    study = example.analyze(300, 2, seed=5)
    firsts = study.estimates.groupby("candidate", observed=True).first()["estimate"]
    for fitted in example.fit(example.sample(300, seed=5, latent=True), seed=5).candidates:
        assert fitted.estimate == pytest.approx(firsts[fitted.name], rel=1e-4)
        # Only a simulation can check parallel trends.
        assert fitted.valid == (None if fitted.method == "did" else study[fitted.name].valid)


@pytest.mark.parametrize(
    ("outcome", "family", "scale", "truth"),
    [
        ("bernoulli(logistic(-1 + x + 2 * z))", "binomial", "difference", 0.1477),
        ("poisson(exp(0.5 * x + 0.8 * z))", "gaussian", "difference", None),
        ("round(normal(120 + 5 * x + z, 10))", "gaussian", "difference", 5),
        (
            'ifelse(bernoulli(logistic(-1 + x + 2 * z)), "yes", "no")',
            "binomial",
            "difference",
            0.1477,
        ),
    ],
)
def test_a_bare_graph_takes_families_from_the_columns(outcome, family, scale, truth):
    data = build_model({"z": E, "x": "bernoulli(logistic(z))", "y": outcome}).sample(20_000, seed=1)
    data = data.astype({"y": str}) if "yes" in outcome else data
    result = td.loads(GRAPH).fit(data)
    assert (result["everything"].family, result.record.estimand.scale) == (family, scale)
    assert truth is None or interval_covers(result["everything"], truth)
    assert [flag.kind for flag in result["none"].flags] == ["confounding"]
    assert "truth" not in result.to_dict()


def test_the_default_contrast_stays_inside_the_data():
    data = build_model({"z": E, "x": "normal(0.04, 0.02)", "y": "normal(100 * x, 1)"}).sample(
        500, seed=1
    )
    assert interval_covers(td.loads(GRAPH).fit(data)["none"], 1)  # a step of 0.01
    coded = data.assign(x=np.where(data.x > 0.04, 5, 1))
    difference = coded.groupby("x").y.mean().diff().iloc[-1]
    assert td.loads(GRAPH).fit(coded)["none"].estimate == pytest.approx(difference)


def test_a_transform_without_a_column_is_computed_and_moves_with_the_exposure():
    curved = build_model({"x": f"1 + {E}", "x2": "x^2", "y": f"x + 0.5 * x2 + {E}"})
    result = curved.fit(curved.sample(5000, seed=1).drop(columns="x2"), candidates=["y ~ x + x2"])
    assert interval_covers(result.candidates[0], 2.5)
    assert "x2, so it is computed" in repr(result)


def test_a_reading_stands_in_for_its_node():
    noisy = build_model({
        "x": {"equation": E, "latent": True},
        "w": {"equation": f"x + {E}", "measures": "x"},
        "y": f"x + {E}",
    })  # fmt: skip
    result = noisy.fit(noisy.sample(5000, seed=1), candidates={"w": "y ~ w", "oracle": "y ~ x"})
    assert interval_covers(result["w"], 0.5)
    assert [flag.kind for flag in result["w"].flags] == ["measurement_error"]
    assert (result["oracle"].estimate, result["oracle"].failure) == (
        None,
        "the data have no column for x",
    )


def test_groups_may_be_named_and_in_any_order():
    nodes = {name: {"equation": E, "per": "school"} for name in "xu"}
    nodes["u"]["latent"] = True
    schools = build_model(nodes | {"y": f"0.5 * x + u + {E}"}, groups={"school": {"size": 25}})
    data = schools.sample(1000, seed=1)
    expected_estimate = smf.ols("y ~ x", data).fit(
        cov_type="cluster", cov_kwds={"groups": data.school}
    )
    data = data.assign(school=[f"{k}b" if k > 38 else k for k in data.school]).sample(
        frac=1, random_state=0
    )
    assert schools.fit(data)["none"].se == pytest.approx(expected_estimate.bse["x"])
    (naive,) = schools.fit(data, candidates=["y ~ x"]).candidates
    assert 'se = "cluster(school)"' in naive.faults[0].message


def test_inner_groups_may_be_numbered_afresh_in_each_outer_one():
    nested = build_model(
        {"u": {"equation": E, "per": "room", "latent": True}, "x": f"u + {E}", "y": f"x + u + {E}"},
        groups={"school": {"size": 20}, "room": {"size": 5, "within": "school"}},
        candidates={"within": "y ~ within(x, room)"},
    )
    data = nested.sample(400, seed=1)
    again = nested.fit(data.assign(room=data.room % 4))
    assert again["within"].estimate == pytest.approx(nested.fit(data)["within"].estimate)


def test_a_horizon_in_shuffled_series():
    series = build_model(
        {"x": "ar1(0.6)", "y": f"0.5 * lag(y) + x + {E}"},
        groups={"patient": {"size": 50, "series": True}},
        question=QUESTION | {"horizon": 1},
        candidates={"lagged": "y ~ x + lag(x) + lag(y, 2)"},
    )
    fitted = series.fit(series.sample(5000, seed=1).sample(frac=1, random_state=0))["lagged"]
    assert fitted.valid
    assert interval_covers(fitted, 0.5)
    assert fitted.dropped == 200


def test_select_holds_even_if_the_table_has_other_rows():
    nodes = {"x": E, "y": f"x + {E}"}
    data = build_model(nodes).sample(500, seed=1)
    fitted = build_model(nodes, select="y > 0").fit(data)["none"]
    assert fitted.estimate == pytest.approx(smf.ols("y ~ x", data[data.y > 0]).fit().params["x"])
    assert fitted.faults[0].kind == "selection"


def test_dropped_rows_are_counted():
    data = td.loads(GRAPH).sample(100, seed=1)
    data.loc[:6, "z"] = None
    result = td.loads(GRAPH).fit(data)
    assert [(c.rows, c.dropped) for c in result.candidates] == [(100, 0), (93, 7)]
    assert "z in 7" in repr(result)
    assert "missing by chance" in repr(result)


def test_one_failure_leaves_the_others():
    data = td.loads(GRAPH).sample(100, seed=1)
    result = td.loads(GRAPH).fit(data.assign(z=2 * data.x))
    assert result["none"].estimate == pytest.approx(smf.ols("y ~ x", data).fit().params["x"])
    assert result["everything"].estimate is None
    assert "collinearity" in result["everything"].failure


def test_a_python_function_sees_the_table():
    data = td.loads(GRAPH).sample(50, seed=1)
    result = td.loads(GRAPH).fit(data, candidates={"own": lambda d: (d.y.mean(), d.x.std())})
    assert (result["own"].estimate, result["own"].se) == pytest.approx(
        (data.y.mean(), data.x.std())
    )


def test_shrinkage_beside_the_plain_fit(shared):
    names = (
        "X Y lbuild Government_and_Institutional_1000m Residential_1000m Pop_1000m Roads_1000m lNOx"
    )
    formula = f"log(Ethylbenzene) ~ {' + '.join(names.split())}"
    methods = ("regression", "bayes_lasso", "horseshoe")
    graph = td.loads(f"dag {{ {{ {names} }} -> Ethylbenzene }}")
    candidates = {name: {"formula": formula, "method": name} for name in methods}
    result = graph.fit(shared / "reference/fits/data/voc.csv", candidates=candidates, seed=1)
    roads = result.coefficients.set_index(["term", "candidate"]).loc["Roads_1000m"]
    assert (roads.estimate.abs()[1:] < abs(roads.estimate["regression"]) / 2).all()
    assert (roads.ess[1:] > 100).all()
    assert len(result.plot().axes) == 8


def run_command(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main([*map(str, arguments)])
    return stop.value.code, *capsys.readouterr()


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    true_model = build_model({"z": E, "x": f"z + {E}", "y": f"0.5 * x + z + {E}"})
    true_model.sample(2000, seed=1).to_csv("data.csv", index=False)
    (tmp_path / "graph.dagitty").write_text(GRAPH)
    (tmp_path / "wrong.dagitty").write_text("dag { z -> x -> y }")
    return tmp_path


def test_the_commands(working_directory, capsys):
    code, out, _ = run_command(
        capsys, "fit", "graph.dagitty", "data.csv", "--json", "-o", "table.csv"
    )
    fitted = json.loads(out)
    assert (code, fitted["rows"], [c["valid"] for c in fitted["candidates"]]) == (
        0,
        2000,
        [False, True],
    )
    assert fitted["candidates"][1]["estimate"] == pytest.approx(0.5, abs=0.08)
    assert (working_directory / "table.csv").read_text().startswith("candidate,")

    code, out, _ = run_command(capsys, "test", "wrong.dagitty", "data.csv", "--json")
    (test,) = json.loads(out)["tests"]
    assert (code, test["x"], test["y"], test["given"], test["rejected"]) == (
        0,
        "y",
        "z",
        ["x"],
        True,
    )
    code, out, _ = run_command(capsys, "test", "wrong.dagitty", "data.csv", "--strict")
    assert code == 1
    assert "Probably missing: z → y" in out

    assert run_command(capsys, "calibrate", "graph.dagitty", "data.csv", "-o", "model.toml")[0] == 0
    assert td.load("model.toml").effect().value == pytest.approx(0.5, abs=0.08)


def test_two_levels_of_a_factor_in_a_bare_graph(working_directory, capsys):
    levels = 'categorical(["a", "b", "c"], [0.3, 0.3, 0.4])'
    true_model = td.Model(nodes={"z": E, "x": levels, "y": f'5 * (x == "b") + (x == "c") + {E}'})
    true_model.sample(2000, seed=1).to_csv("data.csv", index=False)
    assert run_command(capsys, "fit", "graph.dagitty", "data.csv")[0] == 2
    _, out, _ = run_command(
        capsys, "fit", "graph.dagitty", "data.csv", "--contrast", "c,b", "--json"
    )
    assert json.loads(out)["candidates"][0]["estimate"] == pytest.approx(4, abs=0.2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit", "graph.dagitty", "data.csv", "-o", "data.csv"], "is an input"),
        (["fit", "wrong.dagitty", "data.csv"], "--exposure"),
        (["fit", "collider", "data.csv"], "no column temperature"),
        (["test", "graph.dagitty", "data.csv", "--alpha", "5"], "between 0 and 1"),
        (["calibrate", "collider", "data.csv", "-o", "new.toml"], "no column"),
    ],
)
def test_bad_input_changes_nothing(arguments, message, working_directory, capsys):
    before = {path: path.read_bytes() for path in working_directory.iterdir()}
    code, out, error = run_command(capsys, *arguments)
    assert (code, out) == (2, "")
    assert message in error
    assert {path: path.read_bytes() for path in working_directory.iterdir()} == before


def test_many_groups_beside_a_factor():
    nodes = {
        "u": {"equation": E, "per": "site", "latent": True},
        "g": 'categorical(["a", "b"], [0.5, 0.5])',
        "x": f"u + {E}",
        "y": f'x + u + (g == "b") + {E}',
    }
    sites = build_model(nodes, groups={"site": {"size": 4}})
    assert interval_covers(sites.fit(sites.sample(4000, seed=1))["optimal"], 1)


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d.assign(y=1.0),
        lambda d: d.assign(x="a"),
        lambda d: d.assign(z=0),
        lambda d: d[:2],
        lambda d: d.assign(z=d.z.where(d.index < 30), y=d.y.where(d.index >= 30)),
        lambda d: d.assign(z=d.z * 1j),
        lambda d: d.assign(z=[[1]] * len(d)),
    ],
)
def test_a_degenerate_table_gives_a_result_or_a_message(change):
    chain = td.loads("dag { x [exposure] y [outcome] z -> x -> y }")
    data = change(chain.sample(60, seed=1))
    for work in (chain.fit, chain.test, chain.calibrate):
        try:
            text = json.dumps(work(data).to_dict(), allow_nan=False)
        except td.TruedagError as error:
            text = str(error)
        assert re.search(r"\b[xyz]\b", text)


def test_a_level_without_rows_is_no_level():
    data = td.loads(GRAPH).sample(100, seed=1)
    data["x"] = pd.Categorical(np.where(data.x > 0, "q", "p"), ["o", "p", "q"])
    assert td.loads(GRAPH).fit(data).record.estimand.contrast == ("p", "q")


def test_yes_and_no_serve_where_the_spec_has_1_and_0():
    nodes = {"s": "bernoulli(0.5)", "x": "bernoulli(0.5)", "y": f"x + 2 * s * x + {E}"}
    data = build_model(nodes).sample(400, seed=1)
    typed = data.assign(
        s=data.s.map({0: "No", 1: "Yes"}),
        x=pd.Categorical(data.x.map({0: "no", 1: "yes"}), ["yes", "no"]),
    )
    expected = smf.ols("y ~ x", data[data.s == 1]).fit().params["x"]
    selected = build_model(nodes, select="s", candidates={"a": "y ~ x"})
    filtered = build_model(nodes, candidates={"a": {"formula": "y ~ x", "where": "s == 1"}})
    for study in (selected, filtered):
        for table in (typed, data.astype({"s": "category"})):
            assert study.fit(table)["a"].estimate == pytest.approx(expected)
    with pytest.raises(td.TruedagError, match="levels in and out"):
        selected.fit(data.assign(s=data.s.map({0: "out", 1: "in"})))


@pytest.mark.parametrize("name", ["x", "y"])
def test_a_constant_exposure_or_outcome_is_named(name):
    data = build_model({"z": E, "x": E, "y": E}).sample(30, seed=1).assign(**{name: 1})
    with pytest.raises(td.TruedagError, match=f"{name} is 1 in every row"):
        td.loads(GRAPH).fit(data)


@pytest.mark.parametrize(("contrast", "step"), [("-1,.5", 1.5), ("0,1e1", 10), ("x,x + 2", 2)])
def test_numeric_contrasts_in_a_bare_graph(contrast, step, working_directory, capsys):
    slope = smf.ols("y ~ x", pd.read_csv("data.csv")).fit().params["x"]
    _, out, _ = run_command(
        capsys, "fit", "graph.dagitty", "data.csv", f"--contrast={contrast}", "--json"
    )
    assert json.loads(out)["candidates"][0]["estimate"] == pytest.approx(step * slope)
