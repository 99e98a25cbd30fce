"""Validation of a table's keys and types, with pydantic's errors translated to located errors."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from truedag.errors import ErrorCollector, TruedagError, suggest_closest_name
from truedag.spec.schema import CandidateTable, Document, GroupTable, NodeTable, QuestionTable
from truedag.spec.source_map import KeyPath, SourceMap

_TABLES: Mapping[str, type[BaseModel]] = {
    "nodes": NodeTable,
    "groups": GroupTable,
    "candidates": CandidateTable,
    "question": QuestionTable,
}
_MAX_DEPTH = 8
_LITERAL = re.compile(r"-?\d[\d.]*|true|false")


def to_toml_types(value: Any, depth: int = 0) -> Any:
    """Deep-copy `value` to TOML's types, converting tuples, NumPy values and mappings."""
    if depth > _MAX_DEPTH:
        raise TruedagError(f"the spec is nested beyond the limit of {_MAX_DEPTH} levels")
    if isinstance(value, Mapping):
        return {
            key: to_toml_types(item, depth + 1) for key, item in value.items() if item is not None
        }
    if isinstance(value, list | tuple):
        return [to_toml_types(item, depth + 1) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def validate_table[Model: BaseModel](
    model: type[Model],
    table: dict[str, Any],
    source_map: SourceMap,
    errors: ErrorCollector,
    path: KeyPath = (),
    other_keys: Iterable[str] = (),
) -> Model | None:
    """Validate a table against a pydantic model, and add each problem to `errors`.

    Unknown keys are reported and then ignored, so that later checks still run.

    Parameters
    ----------
    model : type
        The pydantic model.
    table : dict
        The keys and values.
    source_map : SourceMap
        Locates the errors.
    errors : ErrorCollector
        Receives the errors.
    path : tuple of str
        The table's key path in the document.
    other_keys : iterable of str
        Additional keys to consider in spelling suggestions.

    Returns
    -------
    BaseModel or None
        None if a value is missing or invalid.
    """
    try:
        return model.model_validate(table)
    except ValidationError as failure:
        details = failure.errors()
    seen = set()
    for error in details:
        keys, owner = _resolve_error_location(model, tuple(map(str, error["loc"])))
        if keys in seen:  # a union reports each of its members
            continue
        seen.add(keys)
        field = owner.model_fields.get(keys[-1]) or model.model_fields.get(keys[0])
        hint = (field.description or "") if field else ""
        if error["type"] == "extra_forbidden":
            message = f"there is no key {keys[-1]}"
            hint = suggest_closest_name(keys[-1], [*owner.model_fields, *other_keys])
            if len(keys) > 1 and keys[-1] in Document.model_fields:
                hint = f"Move {keys[-1]} to the top of the file, above the first [table]."
        elif error["type"] == "too_long" and len(keys) == 1:
            size, limit = len(error["input"]), error["ctx"]["max_length"]
            message, hint = f"{size:,} {keys[0]} are over the limit of {limit:,}", ""
        elif model is Document and keys[0] == "params" and isinstance(error["input"], dict):
            message = f"{keys[-1]} must be a number, a list, or a table with the key solve"
            hint = 'Write { solve = "mean(y) == 0.1" }.'
        elif error["type"] == "missing":
            message = f"{keys[-1]} is missing"
            if keys == ("nodes",):
                hint = "Put the equations under [nodes], or in Python give nodes={…}."
        else:
            expectation = (
                error["msg"].replace("Input should", "should").replace("dictionary", "table")
            )
            message = f"{keys[-1]} cannot be {repr(error['input'])[:60]}: it {expectation}"
            if not expectation.startswith("should"):
                message = f"{keys[-1]}: {expectation}"
            if len(keys) == 3 and keys[1] in ("n", "seed", "replicates"):
                hint += f" For the setting, move {keys[1]} to the top of the file."
            elif isinstance(error["input"], str) and _LITERAL.fullmatch(error["input"]):
                hint = "Leave out the quotes."
        errors.add_error(source_map.build_error((*path, *keys), message, hint))
    if all(error["type"] == "extra_forbidden" for error in details):
        remaining = to_toml_types(table)
        for keys in seen:
            _delete_key(remaining, keys)
        return (
            validate_table(model, remaining, source_map, errors, path)
            if remaining != table
            else None
        )
    return None


def _resolve_error_location(
    model: type[BaseModel], location: KeyPath
) -> tuple[KeyPath, type[BaseModel]]:
    """Return the key path in a pydantic location, without type names, and its table's model."""
    if model is not Document or len(location) == 1:
        return location[:1], model
    depth = 3 if location[0] in ("nodes", "groups", "candidates") else 2
    if location[0] not in (*_TABLES, "params", "do", "recover"):
        depth = 1
    return location[:depth], _TABLES.get(location[0], model)


def _delete_key(table: dict[str, Any], keys: KeyPath) -> None:
    for key in list(table):
        if key == keys[0] or (keys[0] not in table and str(key).strip().lower() == keys[0]):
            if len(keys) == 1:
                del table[key]
            elif isinstance(table[key], dict):
                _delete_key(table[key], keys[1:])
