"""Conversion of results to and from strict JSON."""

import json
import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, cast

import numpy as np
from pydantic import ConfigDict, TypeAdapter, ValidationError

from truedag.errors import TruedagError
from truedag.files import PathLike, read_text, write_atomically
from truedag.language.values import Array
from truedag.study.measures import Replicates
from truedag.study.records import FORMAT, AnalysisRecord, PowerRecord, SweepCell, SweepRecord

type Record = AnalysisRecord | SweepRecord | PowerRecord

_RECORD_TYPES: Mapping[str, type[Record]] = {
    "analysis": AnalysisRecord,
    "sweep": SweepRecord,
    "power": PowerRecord,
}
_COLUMNS = ("estimate", "se", "low", "high")
_MAX_BYTES = 2_000_000_000


def to_jsonable(value: Any, *, draws: bool = False) -> Any:
    """Convert to plain data, with None for non-finite numbers. `draws` keeps the replicates."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, SweepCell):
        return {"settings": to_jsonable(value.settings), **to_jsonable(value.analysis, draws=draws)}
    if is_dataclass(value):
        names = (field.name for field in fields(value) if field.name != "draws")
        data = {name: to_jsonable(getattr(value, name), draws=draws) for name in names}
        if draws and isinstance(value, AnalysisRecord):
            data["draws"] = [
                {
                    "candidate": name,
                    "term": term,
                    **{key: _to_nullable_list(getattr(replicates, key)) for key in _COLUMNS},
                }
                for (name, term), replicates in value.draws.items()
            ]
        return data
    if isinstance(value, Mapping):
        return {key: to_jsonable(item, draws=draws) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_jsonable(item, draws=draws) for item in value]
    return value


def _to_nullable_list(values: Array) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values.tolist()]


def record_to_dict(record: Record, *, draws: bool = False) -> dict[str, Any]:
    """Convert `record` to its JSON object, with its format and kind. `draws` keeps replicates."""
    kind = next(name for name, type_ in _RECORD_TYPES.items() if isinstance(record, type_))
    return {"format": FORMAT, "kind": kind, **to_jsonable(record, draws=draws)}


def save_record(record: Record, path: PathLike) -> None:
    """Write `record` as JSON, with every replicate's estimates."""
    write_atomically(path, json.dumps(record_to_dict(record, draws=True), allow_nan=False))


def load_record(path: PathLike) -> Record:
    """Read what `save_record` wrote, in this or any earlier release.

    Raises
    ------
    TruedagError
        If the file is not a saved result, or has a later format.
    """
    text = read_text(path, _MAX_BYTES)
    try:
        data = json.loads(text)
        if (version := data["format"]) != FORMAT:
            message = f"{path} has format {version}, and this truedag reads format {FORMAT}"
            raise TruedagError(message, hint="Upgrade truedag.")
        return cast("Record", _parse_record(data, data["kind"]))
    except TruedagError:
        raise
    except ValidationError as error:
        cause = f"{'.'.join(map(str, error.errors()[0]['loc']))}: {error.errors()[0]['msg']}"
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
    raise TruedagError(
        f"{path} is not a saved result ({cause})", hint="Results are written by save()."
    )


def _parse_record(data: Mapping[str, Any], kind: str) -> Any:
    """Validate one JSON object. Its cells and draws, which have another layout, are built here."""
    cells = [
        SweepCell({**cell["settings"]}, _parse_record(cell, "analysis"))
        for cell in data.get("cells", ())
    ]
    if kind == "sweep" and not cells:
        raise ValueError("it has no cells")
    draws = {
        (entry["candidate"], entry["term"]): Replicates(
            *(np.array(entry[key], float).reshape(data["replicates"]) for key in _COLUMNS)
        )
        for entry in data.get("draws", ())
    }
    adapter = _get_type_adapter(kind)
    return adapter.validate_python({**data, "cells": cells, "draws": draws})


@cache
def _get_type_adapter(kind: str) -> TypeAdapter[Any]:
    # pydantic takes a config for a union, but not for a dataclass.
    record_type: Any = _RECORD_TYPES[kind]
    return TypeAdapter(record_type | None, config=ConfigDict(arbitrary_types_allowed=True))
