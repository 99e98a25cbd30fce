"""The options that several commands share, and the parsing of their values."""

import json
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

import truedag
from truedag import files
from truedag.cli.progress import show_progress
from truedag.errors import TruedagError
lazy from truedag.api.model import Model
lazy from truedag.render.terminal import print_page

REPORT_EXTENSIONS = ("html", "htm")
TABLE_EXTENSIONS = ("csv", "tsv", "parquet")
_MAX_RANGE_VALUES = 10_000
_COMMA = re.compile(r",(?![^(]*\))")  # but not the one in lag(y, 2)
_ASSIGNMENT = re.compile(r"\s*(?:`([^`]+)`|([^=]*?))\s*=(.*)", re.DOTALL)


def define_integer_option(*flags: str, help: str) -> Any:
    """Return an integer option that also accepts 1e5, as a spec does."""

    def parse_integer(text: str) -> int:
        with suppress(ValueError):
            if (number := float(text)).is_integer():
                return int(number)
        raise BadParameter(f"{text!r} is not an integer, such as 1000 or 1e3.")

    return Option(*flags, parser=parse_integer, metavar="N", help=help)


# Plain aliases, because Typer does not read the options inside a `type` statement.
SpecName = Annotated[
    str, Argument(metavar="SPEC", help="A TOML, dagitty, DOT or GML file, or an example's name.")
]
Rows = Annotated[int | None, define_integer_option("--n", "-n", help="Rows in one data set.")]
Seed = Annotated[int | None, Option(help="Without one, a seed is drawn and reported.")]
Params = Annotated[
    list[str] | None, Option("--set", metavar="NAME=VALUE", help="Change a param. Repeatable.")
]
Replicates = Annotated[int | None, define_integer_option(help="Data sets to simulate.")]
Formulas = Annotated[
    list[str] | None,
    Option(metavar="FORMULA", help="Use this instead of the spec's candidates. Repeatable."),
]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Report = Annotated[
    Path | None, Option(metavar="F.html", help="Also write a self-contained report.")
]


def load_model(spec: str, params: list[str] | None = None) -> Model:
    """Load `spec`, and apply the assignments of `--set`."""
    assignments = parse_assignments(params, "--set")
    return truedag.load(spec).set({name: _parse_param(name, text) for name, text in assignments})


def parse_names(texts: list[str] | None, known: Iterable[str]) -> list[str] | None:
    """Split repeated, comma-separated options into names. A name in `known` is never split."""
    if texts is None:
        return None
    known_names = set(known)
    parts = (
        part for text in texts for part in ([text] if text in known_names else _COMMA.split(text))
    )
    return [
        part if part in known_names else part.strip(" `{}") for part in parts if part.strip(" {}")
    ]


def parse_assignments(texts: list[str] | None, option: str) -> list[tuple[str, str]]:
    """Split each NAME=VALUE of `option` into its name and its value."""
    pairs = []
    for text in texts or ():
        match = _ASSIGNMENT.fullmatch(text)
        if not (match and (name := match[1] or match[2]) and (value := match[3].strip())):
            raise TruedagError(
                f"{option} {text} is not a name and a value", hint=f"Write {option} name=value."
            )
        pairs.append((name, value))
    return pairs


def _parse_param(name: str, text: str) -> float | list[float]:
    values = [float(_parse_number(part, f"--set {name}")) for part in text.strip("[]").split(",")]
    if len(values) > 1 and not text.startswith("["):
        hint = f"Write a decimal with a point, and a list in brackets: {name}=[{text}]."
        raise TruedagError(f"--set {name}: {text} is not one number", hint=hint)
    return values if text.startswith("[") else values[0]


def parse_sweep_values(name: str, text: str) -> list[float]:
    """Parse the values of `--vary`: a comma-separated list, or an inclusive start:stop:step."""
    numbers = [_parse_number(part, f"--vary {name}") for part in re.split("[,:]", text.strip("[]"))]
    if ":" not in text:
        return [*map(float, numbers)]
    if (
        len(numbers) != 3
        or "," in text
        or not numbers[2]
        or (numbers[1] - numbers[0]) / numbers[2] < 0
    ):
        raise TruedagError(
            f"--vary {name}: {text} is not a range", hint="Write start:stop:step, as in 0:1:0.25."
        )
    start, stop, step = numbers
    if (steps := (stop - start) / step) >= _MAX_RANGE_VALUES:
        raise TruedagError(
            f"--vary {name}: the range is over the limit of {_MAX_RANGE_VALUES:,} values"
        )
    return [float(start + i * step) for i in range(int(steps) + 1)]


def _parse_number(text: str, location: str) -> Decimal:
    """Parse as a Decimal, so that 0:0.3:0.1 ends exactly at 0.3."""
    with suppress(InvalidOperation):
        if (number := Decimal(text)).is_finite():
            if abs(number.adjusted()) >= 300:
                raise TruedagError(f"{location}: {text} is too large or too close to 0")
            return number
    raise TruedagError(f"{location}: {text.strip() or 'an empty value'} is not a number")


def check_output(path: Path | None, extensions: Collection[str], *inputs: files.PathLike) -> None:
    """Validate an optional output `path` before any work is done."""
    if path:
        files.check_writable(path, extensions, *inputs)


def emit_result(
    result: Any, as_json: bool, report: Path | None, output: Path | None, **report_options: Any
) -> None:
    """Print `result`, and write `report` and `output` even if standard output is closed."""
    try:
        if as_json:
            print(json.dumps(result.to_dict(), indent=2, allow_nan=False))
        else:
            print_page(result.page)
    finally:
        if output:
            (result.save if output.suffix.lower() == ".json" else result.export)(output)
        if report:
            with show_progress("Writing the report"):
                result.report(report, **report_options)
