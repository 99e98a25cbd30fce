"""The reading options of the commands, and reading back what `truedag sample` writes."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import truedag as td
from truedag.cli import main
from truedag.language.syntax import String, format_expression
from truedag.render.export import export_table

LEVELS = [
    "NA", "na", "null", ".", "a", "A", " a", "1", "01", "1.0", "-1", "+ve", "=1+1", "'b", "true",
    "2024-01-01", "c,d", 'e"f', "é", "?", "total",
]  # fmt: skip
COLUMNS = [
    "normal(0, 1)", "normal(0, 1e-9)", "normal(1e15, 1e3)", "round(normal(5, 2), 3)",
    "categorical([0, 1, 9], [0.45, 0.45, 0.1])", "categorical([1, 2, 999], [0.45, 0.45, 0.1])",
    "8 * bernoulli(0.2) + bernoulli(0.5)", "negbin(1, 0.3)",
]  # fmt: skip


def run_command(capsys, *arguments):
    with pytest.raises(SystemExit) as caught:
        main([*map(str, arguments)])
    return caught.value.code, *capsys.readouterr()


@settings(max_examples=40, deadline=None)
@given(
    levels=st.lists(st.sampled_from(LEVELS), min_size=2, max_size=4, unique=True),
    equation=st.sampled_from(COLUMNS),
    name=st.sampled_from(["z", "-z", "a z", "Y", "z,1"]),
    extension=st.sampled_from(["csv", "tsv", "parquet"]),
)
def test_a_sample_reads_back_whole(levels, equation, name, extension, tmp_path_factory):
    choices = ", ".join(format_expression(String(level)) for level in levels)
    nodes = {
        "g": f"categorical([{choices}], {[1 / len(levels)] * len(levels)})",
        name: {"equation": equation, "missing": "bernoulli(0.1)"},
        "y": "normal(0, 1)",
    }
    model = td.Model(nodes, candidates={"c": f"y ~ g + `{name}`"})
    data = model.sample(60, seed=1)
    export_table(data, path := tmp_path_factory.getbasetemp() / f"sample.{extension}")
    actual = model.fit(path)["c"]
    assert actual.rows == data[name].count()
    assert actual.terms == model.fit(data)["c"].terms


def test_the_level_na_reads_back_without_a_spec(tmp_path):
    nodes = {"g": 'categorical(["NA", "Europe"], [0.5, 0.5])', "y": "normal()"}
    export_table(td.Model(nodes).sample(40, seed=1), tmp_path / "sample.csv")
    assert td.fit("y ~ g", tmp_path / "sample.csv").rows == 40


@pytest.mark.parametrize("command", ["fit", "test", "calibrate"])
def test_each_error_names_the_option_that_settles_it(command, tmp_path, capsys):
    (graph := tmp_path / "g.dagitty").write_text("dag { x [exposure] y [outcome] z -> x -> y }")
    rows = (
        f"{9 if i < 2 else i % 2};0{1 + i % 3}/0{1 + i % 5}/2024;{i % 7 + 1}.125" for i in range(40)
    )
    (table := tmp_path / "t.csv").write_text("\n".join(["x;z;y", *rows]))
    arguments = [command, graph, table]
    for option in (("--decimal", "."), ("--date-format", "%d/%m/%Y"), ("--missing-values", "9")):
        status, _, error = run_command(capsys, *arguments)
        assert status == 2
        assert option[0] in error
        arguments += option
    assert run_command(capsys, *arguments)[0] == 0
