"""Blocks that reports share: the steps to reproduce a result, and a candidate's card."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from truedag.errors import format_list
from truedag.flags import Flag
from truedag.graph.dag import Dag
from truedag.render.document import Block, Code, Image
from truedag.render.graph.candidate import draw_candidate
from truedag.render.graph.marking import find_weighting_nodes
from truedag.spec.build import build_spec
from truedag.spec.model import Spec
from truedag.spec.serialization import serialize_spec
from truedag.study.records import AnalysisRecord, SweepRecord
from truedag.study.serialization import Record

MAX_CARD_GRAPHS = 40


def rebuild_spec(document: Mapping[str, Any]) -> Spec | None:
    """Build the spec of a record's `document`; None if it had Python objects."""
    for table, key in (("nodes", "equation"), ("candidates", "formula")):
        for entry in document.get(table, {}).values():
            if str(entry[key] if isinstance(entry, Mapping) else entry).startswith("<function "):
                return None
    if any(
        isinstance(keys, Mapping) and "learner" in keys
        for keys in document.get("candidates", {}).values()
    ):
        return None
    return build_spec(document)


def build_reproduction_blocks(record: Record, spec: Spec | None) -> list[Block]:
    """Return the spec file and the commands that repeat the study of `record`."""
    command, vary, keys = _get_command_arguments(record)
    arguments = [*[repr(vary)] * bool(vary), *(f"{key}={value!r}" for key, value in keys.items())]
    call = f"{command}({', '.join(arguments)})"
    versions = format_list(f"{name} {number}" for name, number in record.versions.items())
    caveat = f"It was run with {versions}. Another NumPy may draw other random numbers."
    if spec is None:
        return [*build_function_model_blocks(call), caveat]
    flags = [
        "--vary " + shlex.quote(f"{name}=" + ",".join(repr(v).removesuffix(".0") for v in values))
        for name, values in vary.items()
    ]
    flags += [f"--{key.replace('_', '-')} {shlex.quote(str(value))}" for key, value in keys.items()]
    return [
        "Save this as study.toml:",
        Code(serialize_spec(spec).strip()),
        "Then run it in a terminal, or in Python:",
        Code(f"truedag {command} study.toml {' '.join(flags)} --report report.html"),
        Code(f'import truedag as td\ntd.load("study.toml").{call}.report("report.html")'),
        caveat,
    ]


def _get_command_arguments(record: Record) -> tuple[str, dict[str, list[float]], dict[str, Any]]:
    """The command, what it varies, and its other arguments."""
    if isinstance(record, AnalysisRecord):
        return "analyze", {}, {"n": record.n, "replicates": record.replicates, "seed": record.seed}
    if not isinstance(record, SweepRecord):
        search: dict[str, Any] = {"target": record.target, "n": record.start, "max_n": record.max_n}
        search |= {"replicates": record.replicates} if record.replicates else {}
        search |= {"over": record.over} if record.over else {}
        search |= {"alpha": record.alpha} if record.alpha != 0.05 else {}
        return "power", {}, search | {"seed": record.seed}
    first = record.cells[0]
    vary = {
        name: [*dict.fromkeys(cell.settings[name] for cell in record.cells)]
        for name in first.settings
    }
    keys = _get_command_arguments(first.analysis)[2]
    if "n" in vary and "n" not in record.spec.get("params", {}):
        del keys["n"]
    return "sweep", vary, keys


def build_function_model_blocks(call: str) -> list[Block]:
    """Return the instructions for a model with Python functions, which has no spec file."""
    text = "The model holds Python functions, which this page cannot. With the same model, run:"
    return [text, Code(f"model.{call}")]


def capitalize_messages(messages: Iterable[str], spec: Mapping[str, Any]) -> list[str]:
    """Capitalize each message, unless it starts with a name that the document `spec` defines."""
    names = tuple(
        f"{name}{separator}"
        for table in ("nodes", "groups", "recover")
        for name in spec.get(table, ())
        for separator in " ,"
    )
    return [
        text[0].upper() + text[1:]
        if re.match("[a-z]+[ ,]", text) and not text.startswith(names)
        else text
        for text in messages
    ]


def draw_card_graph(
    dag: Dag,
    adjusted: Sequence[str],
    flags: Sequence[Flag],
    lagged_edges: Sequence[tuple[str, str, int]],
    horizon: int,
    *,
    effect: str = "total",
    keys: str | Mapping[str, Any] = "",
    coefficients: bool = False,
) -> Image:
    """Draw the graph of the candidate with these `keys`, with alt text that describes it."""
    weighted = find_weighting_nodes(keys, adjusted)
    svg = draw_candidate(
        dag,
        adjusted,
        flags,
        lagged_edges,
        horizon=horizon,
        effect=effect,
        weighted=weighted,
        coefficients=coefficients,
    )
    covariates = [name for name in adjusted if name not in weighted]
    description = f"The graph, adjusted for {format_list(covariates) or 'nothing'}"
    if weighted:
        description += f", and weighted by {format_list(sorted(weighted))}"
    paths = "; ".join(flag.path for flag in flags if flag.path)
    return Image(svg, f"{description}. Biasing: {paths}" if paths else description)
