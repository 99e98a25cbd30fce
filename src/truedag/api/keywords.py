"""The typed keywords that several methods of `Model` share."""

import inspect
from annotationlib import Format, get_annotations
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from truedag.estimand.definition import EffectKind

type Names = str | Sequence[str]
type Candidates = Mapping[str, Any] | Sequence[Any]


class EstimandKeywords(TypedDict, total=False):
    """The keys of `[question]` that refine an effect. `Model.ask` describes them."""

    contrast: Sequence[float | str] | None
    scale: Literal["difference", "log_ratio", "log_odds"] | None
    horizon: float | None
    population: str | None
    mediator: Names | None
    mediator_value: float | str | None
    conditional: bool | None
    summary: Literal["risk", "restricted_mean", "hazard"] | None


class QuestionKeywords(EstimandKeywords, total=False):
    """All the keywords of `Model.ask`."""

    exposure: Names | None
    outcome: str | None
    effect: EffectKind | None
    candidates: Candidates | None


class SpecKeywords(TypedDict, total=False):
    """The top-level keys of a spec, other than `nodes`. `Model` describes them."""

    title: str
    description: str
    n: int
    replicates: int
    seed: int | None
    select: str | None
    propose: bool
    params: Mapping[str, Any]
    groups: Mapping[str, Mapping[str, Any]]
    do: Mapping[str, float | str]
    question: Mapping[str, Any] | None
    candidates: Mapping[str, Any]
    recover: Mapping[str, float | str]
    format: Literal[1]


def expose_keywords[Method: Callable[..., Any]](keywords: type) -> Callable[[Method], Method]:
    """Return a decorator that lists `keywords` in a method's run-time signature.

    Static tools read `**name: Unpack[keywords]`, but `help` and notebook completion read only
    `inspect.signature`. That evaluates the annotations, so quote any that names a lazy import.

    Parameters
    ----------
    keywords : type
        The TypedDict that the method's last parameter unpacks.
    """
    parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in get_annotations(keywords).items()
    ]

    def set_signature(method: Method) -> Method:
        signature = inspect.signature(method, annotation_format=Format.STRING)
        named = [*signature.parameters.values()][:-1]
        vars(method)["__signature__"] = signature.replace(parameters=[*named, *parameters])
        return method

    return set_signature
