"""What an analysis estimated: the question's effect and the terms of [recover], side by side."""

from collections.abc import Iterator
from dataclasses import dataclass

from truedag.errors import format_list
from truedag.render.tables import FAULT_SYMBOL, SOUND_SYMBOL, UNKNOWN_SYMBOL, get_status_symbol
from truedag.study.measures import Measures
from truedag.study.records import AnalysisRecord, TruthRecord

EFFECT = "effect"  # the `terms` option's name for the question's effect


@dataclass(frozen=True)
class EstimateSeries:
    """One candidate's estimates of one true value."""

    candidate: str
    term: str  # "" for the question's effect, as in a record's draws
    truth: float
    measures: Measures
    symbol: str
    verdict: str


def iterate_estimate_series(record: AnalysisRecord) -> Iterator[EstimateSeries]:
    """Yield each candidate's estimates of the effect, then those of the `[recover]` terms."""
    if record.truth:
        for c in record.results:
            # Such a candidate was written for [recover], and has nothing to say of the effect.
            if (c.name, "") in record.draws or c.faulty or not record.recovery:
                yield EstimateSeries(
                    c.name, "", record.truth.value, c, get_status_symbol(c), c.verdict
                )
    for row in record.recovery:
        sign, verdict = (
            (UNKNOWN_SYMBOL, "no verdict") if row.biased is None else (SOUND_SYMBOL, "sound")
        )
        if row.biased or row.undercovers:
            sign, verdict = FAULT_SYMBOL, "biased" if row.biased else "undercoverage"
        yield EstimateSeries(row.candidate, row.term, row.truth, row, sign, verdict)


def describe_quantity(term: str, truth: TruthRecord | None) -> str:
    """What an axis of estimates measures."""
    if term or truth is None:
        return term
    kind = "" if truth.effect == "total" else f"{truth.effect.replace('_', ' ')} "
    qualifiers = [] if truth.name in ("", "ATE", f"{kind}effect") else [truth.name]
    if truth.scale != "difference":
        qualifiers.append("log scale" if qualifiers else truth.scale.replace("_", " "))
    suffix = f" ({', '.join(qualifiers)})" if qualifiers else ""
    return f"{kind}effect of {format_list(truth.exposures)} on {truth.outcome}{suffix}"
