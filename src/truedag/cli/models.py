"""The commands about a model itself: sample, draw, adjust, convert, examples and schema."""

import json
import sys
import tomllib
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import truedag
from truedag.cli import options as o
from truedag.cli.progress import show_progress
from truedag.cli.question import QuestionOptions
from truedag.errors import TruedagError, suggest_closest_name
lazy from truedag.render.export import export_table, write_csv
lazy from truedag.render.graph import FORMATS
lazy from truedag.render.graph.text import format_adjustment
lazy from truedag.spec.schema import build_json_schema


def sample(
    spec: o.SpecName,
    n: o.Rows = None,
    seed: o.Seed = None,
    params: o.Params = None,
    do: Annotated[
        list[str] | None, Option(metavar="NODE=VALUE", help="Intervene on a node. Repeatable.")
    ] = None,
    latent: Annotated[bool, Option("--latent", help="Include the unobserved nodes.")] = False,
    datasets: Annotated[
        int | None,
        o.define_integer_option(help="Write this many data sets and an answer key to -o DIR."),
    ] = None,
    as_json: o.AsJson = False,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="F", help="A .csv, .tsv or .parquet file.")
    ] = None,
) -> None:
    """Write one simulated data set, as CSV or Parquet.

    Example: truedag sample collider --n 10 --do temperature=1
    """
    model = o.load_model(spec, params).do(dict(o.parse_assignments(do, "--do")))
    if datasets is not None:
        if output is None or as_json:
            raise TruedagError("--datasets writes CSV files", hint="Add -o DIR, without --json.")
        with show_progress("Sampling"):
            model.write_datasets(output, datasets, n=n, seed=seed, latent=latent)
        print(f"Wrote {datasets:,} data sets and answer_key.csv. Do not hand out the key.")
        return
    o.check_output(output, o.TABLE_EXTENSIONS, spec)
    with show_progress("Sampling"):
        frame = model.sample(n, seed, latent)
        if output:
            export_table(frame, output)
    if seed is None and model.spec.seed is None:
        print(f"seed {frame.attrs['seed']}", file=sys.stderr)
    if model.spec.select:
        print(f"{len(frame):,} of {n or model.spec.n:,} rows were selected", file=sys.stderr)
    if as_json:
        print(json.dumps(frame.astype(object).where(frame.notna(), None).to_dict("records")))
    elif not output:
        write_csv(frame, sys.stdout.buffer)


def draw(
    spec: o.SpecName,
    question: QuestionOptions,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="F", help="An .svg, .png, .pdf, .dot, .mmd or .tex file."),
    ] = None,
    adjust: Annotated[
        list[str] | None, Option(metavar="A,B", help="Mark these nodes, and the paths then open.")
    ] = None,
    params: o.Params = None,
) -> None:
    """Draw the graph, with its causal and biasing paths. Without -o, SVG is printed.

    Example: truedag draw collider --adjust pollinators -o collider.svg
    """
    o.check_output(output, FORMATS, spec)
    model = question.apply_to(o.load_model(spec, params))
    with show_progress("Drawing"):
        drawing = model.draw(output, o.parse_names(adjust, model.spec.nodes))
    if output is None:
        sys.stdout.buffer.write(drawing)


def adjust(
    spec: o.SpecName,
    question: QuestionOptions,
    check: Annotated[
        list[str] | None,
        Option(
            metavar="A,B", help='Check this set ("" for none), and exit with 1 if it is not valid.'
        ),
    ] = None,
    as_json: o.AsJson = False,
) -> None:
    """List the valid adjustment sets, from the graph alone.

    Example: truedag adjust confounder --check rainfall
    """
    model = question.apply_to(o.load_model(spec))
    adjustment = model.adjust(o.parse_names(check, model.spec.nodes))
    print(
        json.dumps(adjustment.to_dict(), indent=2)
        if as_json
        else "\n".join(format_adjustment(adjustment))
    )
    if check is not None and not adjustment.valid:
        raise Exit(1)


def convert(
    spec: o.SpecName,
    output: Annotated[
        Path, Option("--output", "-o", metavar="F", help="A .toml or .dagitty file.")
    ],
) -> None:
    """Turn dagitty text into a TOML spec, or the reverse.

    Example: truedag convert collider -o collider.dagitty
    """
    o.check_output(output, ("toml", "dagitty", "txt"), spec)
    truedag.load(spec).save(output)


def examples(
    name: Annotated[str | None, Argument(help="Print this one, to copy and edit.")] = None,
    as_json: o.AsJson = False,
) -> None:
    """List the bundled specs, or print one.

    Example: truedag examples collider > mine.toml
    """
    texts = truedag.examples()
    if name is not None and name not in texts:
        raise TruedagError(f"there is no example {name}", hint=suggest_closest_name(name, texts))
    titles = {key: tomllib.loads(text)["title"] for key, text in texts.items()}
    if as_json:
        print(json.dumps(tomllib.loads(texts[name]) if name else titles, indent=2))
    elif name:
        print(texts[name], end="")
    else:
        width = max(map(len, titles))
        print("\n".join(f"{key:{width}}  {title}" for key, title in titles.items()))


def schema() -> None:
    """Print the JSON Schema of a spec, for editors."""
    print(json.dumps(build_json_schema(), indent=2))
