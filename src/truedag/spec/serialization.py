"""Reading specs from TOML, dagitty text and the bundled examples, and writing them as TOML."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

lazy import tomlkit

from truedag.errors import Source, Span, TruedagError, format_list, suggest_closest_name
from truedag.files import MAX_TEXT_BYTES, PathLike, normalize_path, read_text
from truedag.spec.build import build_spec
from truedag.spec.candidates import format_function_name
from truedag.spec.error_hints import suggest_toml_fix
from truedag.spec.from_graph import build_spec_from_graph
from truedag.spec.model import Spec
from truedag.spec.schema import NodeTable, SolveTable
from truedag.spec.source_map import SourceMap, scan_keys
lazy from truedag.graph.formats import is_graph_text, parse_graph

_SPEC_TABLE = re.compile(r"^[ \t]*+\[(?:nodes|question)[].]", re.MULTILINE | re.IGNORECASE)
_SPEC_SUFFIXES = (".toml", ".dagitty", ".dot", ".gv", ".gml", ".txt")
_DATA_SUFFIXES = (
    ".csv",
    ".tsv",
    ".xls",
    ".xlsx",
    ".ods",
    ".parquet",
    ".dta",
    ".sav",
    ".sas7bdat",
    ".gz",
)
_MAX_KEY_DEPTH = 100


def list_examples() -> dict[str, Path]:
    """Map each bundled example's name to its path, in the installed package or the checkout."""
    package = Path(__file__).parents[1]
    directory = package / "dags" if (package / "dags").is_dir() else package.parents[1] / "dags"
    return {path.stem: path for path in sorted(directory.glob("*.toml"))}


def load_spec(source: PathLike) -> Spec:
    """Load a spec from a TOML file, a dagitty file or the name of a bundled example."""
    path, bundled = normalize_path(source), list_examples()
    if not os.path.isfile(path) and str(source) in bundled:
        return parse_spec(read_text(bundled[str(source)]), f"{source}.toml")
    if not os.path.exists(path):
        if "\n" in str(source):
            raise TruedagError("this is text, not a file's name", hint="td.loads takes text.")
        siblings = _list_sibling_specs(path)
        extended_names = [name for name in siblings if name.startswith(f"{path}.")]
        hint = (
            f"Did you mean {extended_names[0]}?"
            if extended_names
            else suggest_closest_name(source, [*siblings, *bundled])
        )
        raise TruedagError(f"there is no file or bundled example {source}", hint=hint)
    try:
        return parse_spec(read_text(source), str(source))
    except TruedagError:
        if path.suffix.lower() not in _DATA_SUFFIXES:
            raise
    raise TruedagError(
        f"{source} is a table of data, not a spec",
        hint="Name a TOML or dagitty file first, and the data after it.",
    )


def _list_sibling_specs(path: Path) -> list[str]:
    """List the spec files in the directory of `path`, including .txt, which Notepad appends."""
    files = sorted(path.parent.glob("*"))
    return [str(file) for file in files if file.suffix.lower() in _SPEC_SUFFIXES]


def parse_spec(text: str, file: str = "") -> Spec:
    """Parse TOML or dagitty `text`; `file` is the name used in error locations."""
    if not isinstance(text, str):
        message = f"a spec's text must be a string, not {type(text).__name__}"
        raise TruedagError(message, hint="td.load takes a path.")
    if len(text) > MAX_TEXT_BYTES:
        raise TruedagError(f"the spec is over the limit of {MAX_TEXT_BYTES:,} characters")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    if not text.strip():
        raise TruedagError(
            f"{file or 'the spec'} is empty",
            hint="For one to start from, run: truedag examples collider",
        )
    if _is_toml(text, file):
        source_map = SourceMap.from_text(text, file)
        spec = build_spec(_restore_source_order(_parse_toml(text, file), source_map), source_map)
        _check_misplaced_settings(spec)
        return spec
    return build_spec_from_graph(parse_graph(text, file), file)


def _is_toml(text: str, file: str) -> bool:
    """Test whether `text` is intended as TOML. A lone word, though valid dagitty, counts."""
    is_spec = file.lower().endswith(".toml") or _SPEC_TABLE.search(text)
    return bool(is_spec) or not is_graph_text(text)


def _check_misplaced_settings(spec: Spec) -> None:
    """Reject an unused node or param named like a setting, such as `n = 100` below a [table]."""
    tables = {key: value for key, value in spec.document.items() if isinstance(value, dict)}
    mentions = [
        *spec.document.get("do", ()),
        spec.document.get("select"),
        *(entry for entries in tables.values() for entry in entries.values()),
    ]
    for name in ("n", "seed", "replicates", "select"):
        table = "params" if name in spec.params else "nodes"
        value = tables.get(table, {}).get(name)
        resembles_setting = (
            isinstance(value, str) and spec.variable_types[name].is_binary and not spec.select
            if name == "select"
            else isinstance(value, float)
        )
        if resembles_setting and not re.search(rf"(?<![\w.\\]){name}(?![\w.])", str(mentions)):
            raise spec.source_map.build_error(
                (table, name),
                f"under [{table}], {name} is no setting, and nothing uses it",
                f"Move {name} to the top of the file, above the first [table], or rename it.",
            )


def _parse_toml(text: str, file: str) -> dict[str, Any]:
    too_deep = TruedagError(f"{file or 'the spec'} is nested far more deeply than a spec can be")
    if any(len(table) + len(key) > _MAX_KEY_DEPTH for _, _, table, key in scan_keys(text)):
        raise too_deep
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise _build_syntax_error(error, text, file) from None
    except RecursionError:
        raise too_deep from None
    except ValueError:
        raise TruedagError(f"{file or 'the spec'} contains a number with too many digits") from None
    _join_dotted_names(document, text)
    return document


def _build_syntax_error(error: tomllib.TOMLDecodeError, text: str, file: str) -> TruedagError:
    start = min(error.pos, len(text.rstrip("\n")))
    line_start = text.rfind("\n", 0, start) + 1
    hint = suggest_toml_fix(text[line_start:].partition("\n")[0], start - line_start, error.msg)
    message = f"this is not valid TOML: {error.msg[:1].lower()}{error.msg[1:]}"
    return TruedagError(message, Span(Source(text, file, 1), start, start + 1), hint)


def _join_dotted_names(document: dict[str, Any], text: str) -> None:
    """Flatten dotted keys in place: `birth.weight = …` is one name, not a nested table."""
    tables = {name.lower(): table for name, table in document.items()}
    for _, _, table, key in scan_keys(text):
        if len(table) != 1 or len(key) < 2 or not isinstance(entries := tables.get(table[0]), dict):
            continue
        if table[0] == "candidates":  # whose keys depend on the method
            entry = entries.get(key[0])
            is_key = isinstance(entry, dict) and "formula" in map(str.lower, entry)
        else:
            is_key = table[0] == "nodes" and key[-1].lower() in NodeTable.model_fields
        is_key = is_key or (
            table[0] == "params"
            and key[-1].lower() in SolveTable.model_fields
            and "solve" in map(str.lower, entries.get(key[0], ()))
        )
        if is_key or table[0] not in ("nodes", "params", "do", "recover", "candidates"):
            continue
        parents: list[Any] = [entries]
        for part in key:
            parents.append(parents[-1].get(part) if isinstance(parents[-1], dict) else None)
        if parents[-1] is not None:
            parents[0][".".join(key)] = parents[-1]
            for parent, part in zip(parents[-2::-1], reversed(key), strict=True):
                del parent[part]
                if parent:
                    break


def _restore_source_order(document: dict[str, Any], source_map: SourceMap) -> dict[str, Any]:
    """Sort nodes and candidates by line, because flattening moves a dotted name to the end."""
    for key, table in document.items():
        if key.lower() in ("nodes", "candidates") and isinstance(table, dict):
            lines = {name: source_map.lines.get((key.lower(), name), (0, ""))[0] for name in table}
            document[key] = {name: table[name] for name in sorted(table, key=lines.__getitem__)}
    return document


def to_plain_document(spec: Spec) -> dict[str, Any]:
    """Convert the document to JSON-compatible data, with Python functions replaced by names."""

    def convert_value(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: convert_value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [convert_value(item) for item in value]
        if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
            return int(value)
        return value if isinstance(value, str | int | float) else format_function_name(value)

    return {key: convert_value(value) for key, value in spec.document.items()}


def require_serializable(spec: Spec, purpose: str) -> None:
    """Raise if the spec has Python functions; `purpose` names the target in the message."""
    if spec.functions:
        raise TruedagError(
            f"{purpose} cannot contain the Python function of {format_list(spec.functions)}",
            hint="Write it as an equation or a formula.",
        )


def _is_multiline(value: Any) -> bool:
    # TOML drops a line break that opens a multi-line string.
    return isinstance(value, str) and value.find("\n") > 0 and "\r" not in value


def serialize_spec(spec: Spec) -> str:
    """Write the spec as TOML text. A spec with Python functions is an error."""
    require_serializable(spec, "a spec file")

    def to_toml_item(value: Any) -> Any:
        if isinstance(value, dict):
            table = tomlkit.inline_table()
            table.update({key: to_toml_item(entry) for key, entry in value.items()})
            return table
        quotes = isinstance(value, str) and '"' in value and "'" not in value
        return tomlkit.string(value, literal=True) if quotes and value.isprintable() else value

    document = tomlkit.document()
    for key, value in sorted(
        to_plain_document(spec).items(), key=lambda item: isinstance(item[1], dict)
    ):
        if isinstance(value, dict):
            document[key] = table = tomlkit.table()
            table.update({name: to_toml_item(entry) for name, entry in value.items()})
        else:
            document[key] = tomlkit.string(value, multiline=True) if _is_multiline(value) else value
    return tomlkit.dumps(document)
