"""Results as tidy DataFrames."""

from dataclasses import fields
from typing import Any

import numpy as np
import pandas as pd

from truedag.study.measures import Measures
from truedag.study.records import AnalysisRecord, PowerRecord, SweepRecord

_MEASURES = [field.name for field in fields(Measures) if field.name != "undercovers"]


def _get_attributes(item: Any, names: list[str]) -> dict[str, Any]:
    values = {name: getattr(item, name) for name in names}
    return {
        name: np.nan if value is None and name not in ("valid", "biased") else value
        for name, value in values.items()
    }


def _build_recovery_rows(record: AnalysisRecord) -> list[dict[str, Any]]:
    return [
        _get_attributes(row, ["candidate", "term", "truth", *_MEASURES, "limit"])
        for row in record.recovery
    ]


def _build_summary_rows(record: AnalysisRecord) -> list[dict[str, Any]]:
    """The candidates' estimates of the effect or, with no question, the recovered terms."""
    if record.truth is None:
        verdicts = {candidate.name: candidate.verdict for candidate in record.candidates}
        return [
            row | {"verdict": verdicts[row["candidate"]]} for row in _build_recovery_rows(record)
        ]
    others = ["limit", "coefficient", "aic_best", "failed", "rows", "valid", "verdict"]
    return [
        {"candidate": c.name, "formula": c.formula, "truth": record.truth.value}
        | _get_attributes(c, [*_MEASURES, *others])
        for c in record.candidates
    ]


def build_study_summary(record: AnalysisRecord | SweepRecord | PowerRecord) -> pd.DataFrame:
    """Return one row for each candidate, and in a sweep for each cell."""
    if isinstance(record, AnalysisRecord):
        return pd.DataFrame(_build_summary_rows(record))
    if isinstance(record, PowerRecord):
        names = ["formula", "n", "low", "high", "power", "valid", "biased", "verdict", "message"]
        if record.over:
            names += ["value", "value_low", "value_high"]
        if any(candidate.events for candidate in record.candidates):
            names.append("events")
        frame = pd.DataFrame(
            {"candidate": c.name} | _get_attributes(c, names) for c in record.candidates
        )
        return frame.astype(dict.fromkeys(("n", "low", "high"), "Int64"))
    # A param may share its name with a measure: power, say, or bias.
    return pd.DataFrame(
        {f"param_{name}" if name in row else name: value for name, value in cell.settings.items()}
        | row
        for cell in record.cells
        for row in _build_summary_rows(cell.analysis)
    )


def build_recovery_frame(record: AnalysisRecord) -> pd.DataFrame:
    """Return one row for each candidate and term of `[recover]`."""
    return pd.DataFrame(_build_recovery_rows(record))


def build_estimates_frame(record: AnalysisRecord) -> pd.DataFrame:
    """Return one row for each replicate, candidate and estimated quantity."""
    tables = [
        pd.DataFrame(
            {
                "replicate": np.arange(len(replicates.estimate)),
                "candidate": name,
                **({"term": term or "effect"} if record.recovery else {}),
                **{key: getattr(replicates, key) for key in ("estimate", "se", "low", "high")},
                "failed": np.isnan(replicates.estimate),
            }
        )
        for (name, term), replicates in record.draws.items()
        if any(name == candidate.name for candidate in record.candidates)
    ]
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
