"""The options that change a spec's question, for every command that asks one."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option

from truedag.cli.options import parse_names
from truedag.errors import TruedagError
lazy from truedag.api.model import Model

_NUMBER = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"


@dataclass(frozen=True)
class QuestionOptions:
    """The keys of `[question]` as options. None keeps the spec's value."""

    exposure: Annotated[
        list[str] | None, Option(metavar="NODE", help="The exposure; several with commas.")
    ] = None
    outcome: Annotated[str | None, Option(metavar="NODE", help="The outcome.")] = None
    effect: Annotated[
        str | None,
        Option(
            metavar="KIND",
            help="total, direct, natural_direct, natural_indirect or controlled_direct.",
        ),
    ] = None
    contrast: Annotated[
        str | None, Option(metavar="LOW,HIGH", help="The two values of the exposure to compare.")
    ] = None
    scale: Annotated[str | None, Option(help="difference, log_ratio or log_odds.")] = None
    horizon: Annotated[
        float | None, Option(help="Steps to the outcome, or an event time's follow-up time.")
    ] = None
    population: Annotated[
        str | None,
        Option(metavar="ROWS", help='"x == 1" (the ATT), "compliers(z)" or "cutoff(r, 0)".'),
    ] = None
    mediator: Annotated[
        list[str] | None, Option(metavar="NODE", help="For a natural or controlled effect.")
    ] = None
    mediator_value: Annotated[
        str | None, Option(metavar="VALUE", help="Where a controlled effect fixes the mediator.")
    ] = None
    conditional: Annotated[
        bool | None,
        Option("--conditional/--marginal", help="Compare each row's mean, or the population's."),
    ] = None
    summary: Annotated[
        str | None, Option(help="For an event time: risk, restricted_mean or hazard.")
    ] = None

    def apply_to(self, model: Model, candidates: list[str] | None = None) -> Model:
        """Return `model` with these options, and with `candidates` in place of its own."""
        keywords: dict[str, Any] = {**vars(self), "candidates": candidates or None}
        for key in ("exposure", "mediator"):
            names = parse_names(keywords[key], model.spec.nodes)
            keywords[key] = names[0] if names and len(names) == 1 else names
        if self.mediator_value and re.fullmatch(_NUMBER, self.mediator_value):
            keywords["mediator_value"] = float(self.mediator_value)
        keywords["contrast"] = None
        model = model.ask(**keywords)
        if not self.contrast:
            return model
        values = [_parse_contrast_value(text.strip(), model) for text in self.contrast.split(",")]
        if len(values) != 2:
            message = f"--contrast takes two values, not {self.contrast}"
            raise TruedagError(message, hint="Write LOW,HIGH.")
        return model.ask(contrast=values)


def _parse_contrast_value(text: str, model: Model) -> float | str:
    """Parse a number, level or equation. A graph file declares no levels, so quote a word."""
    if re.fullmatch(_NUMBER, text):
        return float(text)
    spec = model.spec
    names = "|".join(map(re.escape, ("x", *(spec.question.exposures if spec.question else ()))))
    is_shift = re.fullmatch(rf"({names})(\s*[-+*/]\s*{_NUMBER})?", text)
    return f'"{text}"' if spec.source_graph and not is_shift and text[:1] not in "\"'" else text
