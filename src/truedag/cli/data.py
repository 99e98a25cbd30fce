"""The commands that take real data: fit, test and calibrate."""

# ruff: noqa: PT028  (`test` is a command, and no pytest function)

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from truedag.cli import options as o
from truedag.cli.question import QuestionOptions
from truedag.errors import escape_control_characters

_DataArgument = Annotated[
    Path, Argument(metavar="DATA", help="A table: text, a workbook, Parquet, Stata, SPSS or SAS.")
]


@dataclass(frozen=True)
class _ReadingOptions:
    """The options that resolve ambiguities in a table."""

    missing_values: Annotated[
        list[str] | None,
        Option(metavar="CODES", help="Codes that mean missing, as 9,999 or age=999; or none."),
    ] = None
    decimal: Annotated[str | None, Option(metavar="MARK", help='"." or ",".')] = None
    date_format: Annotated[str | None, Option(metavar="FORMAT", help="Such as %d/%m/%Y.")] = None
    sheet: Annotated[str | None, Option(metavar="NAME", help="A workbook's sheet.")] = None

    def to_keywords(self) -> dict[str, Any]:
        keywords = vars(self) | {"missing_values": ",".join(self.missing_values or ())}
        return {key: value for key, value in keywords.items() if value}


_OutputOption = Annotated[
    Path | None, Option("--output", "-o", metavar="F", help="Save the table (.csv, .parquet).")
]


def fit(
    spec: o.SpecName,
    data: _DataArgument,
    question: QuestionOptions,
    reading: _ReadingOptions,
    candidate: o.Formulas = None,
    seed: Annotated[int | None, Option(help="For the Bayesian methods.")] = None,
    params: o.Params = None,
    as_json: o.AsJson = False,
    report: o.Report = None,
    output: _OutputOption = None,
) -> None:
    """Fit each candidate to real data, beside the graph's verdict.

    Example: truedag fit study.toml survey.csv
    """
    o.check_output(report, o.REPORT_EXTENSIONS, spec, data)
    o.check_output(output, o.TABLE_EXTENSIONS, spec, data)
    result = question.apply_to(o.load_model(spec, params), candidate).fit(
        data, seed=seed, **reading.to_keywords()
    )
    o.emit_result(result, as_json, report, output)


def test(
    spec: o.SpecName,
    data: _DataArgument,
    reading: _ReadingOptions,
    alpha: Annotated[float, Option(help="The chance of rejecting a true graph.")] = 0.05,
    strict: Annotated[bool, Option("--strict", help="Exit with 1 if the data refute it.")] = False,
    as_json: o.AsJson = False,
    output: _OutputOption = None,
) -> None:
    """Test the graph's implied independencies on real data.

    Example: truedag test study.toml survey.csv
    """
    o.check_output(output, o.TABLE_EXTENSIONS, spec, data)
    result = o.load_model(spec).test(data, alpha=alpha, **reading.to_keywords())
    o.emit_result(result, as_json, None, output)
    if strict and result.rejected:
        raise Exit(1)


def calibrate(
    spec: o.SpecName,
    data: _DataArgument,
    question: QuestionOptions,
    reading: _ReadingOptions,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="F.toml", help="Also save the new spec.")
    ] = None,
) -> None:
    """Fit the graph to real data, and write a spec that mimics them.

    Example: truedag calibrate study.toml survey.csv -o model.toml
    """
    o.check_output(output, ("toml",), spec, data)
    model = question.apply_to(o.load_model(spec)).calibrate(data, **reading.to_keywords())
    if output:
        model.save(output)
    print(escape_control_characters(model.to_toml()), end="")
