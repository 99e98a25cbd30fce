"""The keys of a spec and their types. The JSON Schema and the reference docs follow from these."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from truedag.estimand.definition import EffectKind
from truedag.spec.limits import (
    MAX_CANDIDATES,
    MAX_LIST,
    MAX_NODES,
    MAX_REPLICATES,
    MAX_ROWS,
    MAX_SEED,
)


def _to_lowercase(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _coerce_integer(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value  # n = 1e5


def _accept_shorthand(key: str) -> BeforeValidator:
    """Build a validator that expands a scalar value to a table with the single `key`."""
    return BeforeValidator(lambda value: value if isinstance(value, dict) else {key: value})


_AnyCase = BeforeValidator(_to_lowercase)
_Integer = BeforeValidator(_coerce_integer)  # goes after the bounds, or the JSON Schema loses them
_Function = SkipJsonSchema[Callable[..., Any]]
_Size = Annotated[int, Field(ge=1, le=MAX_ROWS), _Integer]
_Seed = Annotated[int, Field(ge=0, le=MAX_SEED), _Integer]


class Table(BaseModel):
    """Base class of the spec's tables: strict types, no unknown keys, case-insensitive keys."""

    model_config = ConfigDict(
        strict=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=False
    )

    @model_validator(mode="before")
    @classmethod
    def _lowercase_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        lowered = {_to_lowercase(key): value for key, value in table.items()}
        return lowered if len(lowered) == len(table) else table


class NodeTable(Table):
    """An entry of [nodes]."""

    equation: str | float | _Function = Field(description="An equation, in quotes.")
    latent: bool = Field(
        default=False, description="Unobserved: left out of samples and proposed sets."
    )
    label: str | None = Field(default=None, description="The text shown in drawings.")
    pos: list[float] | None = Field(
        default=None,
        min_length=2,
        max_length=2,
        description="[x, y] in drawings; y grows downwards.",
    )
    measures: str | None = Field(
        default=None,
        description="The node of which this is an error-prone measurement.",
    )
    missing: str | None = Field(
        default=None, description="An equation: where it is true, the value is missing in the data."
    )
    per: str | None = Field(
        default=None, description="The group for each of which one value is drawn."
    )
    censor: str | float | None = Field(
        default=None, description="For an event time: an equation for the censoring time."
    )
    competing: str | None = Field(
        default=None, description="For an event time: the node whose event pre-empts it."
    )
    entry: str | float | None = Field(
        default=None, description="For an event time: an equation for the time of delayed entry."
    )
    onset: str | None = Field(
        default=None,
        description="The event time during whose follow-up this exposure starts.",
    )
    terminal: bool = Field(
        default=False, description="For a binary node: its first 1 ends the observed series."
    )


class SolveTable(Table):
    """An entry of [params] whose value is solved for."""

    solve: str = Field(description='A population target, such as "mean(y) == 0.1".')
    start: float = Field(
        default=0.5, description="The first value to try; the model must be valid there."
    )


class GroupTable(Table):
    """An entry of [groups]."""

    size: _Size | str | list[_Size] | None = Field(
        default=None, description="Rows in each group: a number, a param, or a list that cycles."
    )
    count: _Size | str | None = Field(
        default=None,
        description="Instead of size: the number of groups (in each outer group, if nested).",
    )
    within: str | None = Field(default=None, description="The group in which this one is nested.")
    series: bool = Field(default=False, description="Makes each group its own time series.")
    crossed: bool = Field(
        default=False, description="With count: the levels cycle through the rows."
    )


class QuestionTable(Table):
    """The [question] table."""

    exposure: str | list[str] = Field(description="A node, or a list of nodes changed together.")
    outcome: str = Field(description="The node whose mean is compared.")
    effect: Annotated[EffectKind, _AnyCase] = Field(
        default="total",
        description="total, direct, natural_direct, natural_indirect or controlled_direct.",
    )
    contrast: list[float | str] | None = Field(
        default=None,
        min_length=2,
        max_length=2,
        description='The exposure\'s two values: numbers, levels or equations such as "x + 1".',
    )
    scale: Annotated[Literal["difference", "log_ratio", "log_odds"] | None, _AnyCase] = Field(
        default=None, description="difference, log_ratio (the default for a count) or log_odds."
    )
    horizon: float = Field(
        default=0,
        ge=0,
        description="Steps from the intervention to the outcome, or an event's follow-up time.",
    )
    population: str | None = Field(
        default=None,
        description='The rows to average over: "all", "x == 1", "compliers(z)" or "cutoff(r, 0)".',
    )
    mediator: str | list[str] | None = Field(
        default=None, description="The mediator or mediators of a natural or controlled effect."
    )
    mediator_value: float | str | None = Field(
        default=None, description="The value at which controlled_direct fixes the mediators."
    )
    conditional: bool = Field(
        default=False, description="Compares each row's mean on the scale, and then averages."
    )
    summary: Annotated[Literal["risk", "restricted_mean", "hazard"] | None, _AnyCase] = Field(
        default=None,
        description="For an event time: risk, restricted_mean or hazard.",
    )


class CandidateTable(Table):
    """An entry of [candidates]."""

    model_config = ConfigDict(extra="allow")  # the method's own keys, which it checks itself

    formula: str | _Function = Field(description="A regression formula, as in R.")
    family: Annotated[str | None, _AnyCase] = Field(
        default=None, description="The outcome's family; by default, from its distribution."
    )
    link: Annotated[str | None, _AnyCase] = Field(default=None, description="The family's link.")
    se: str = Field(default="model", description='"model", "hc3", "hac" or "cluster(group)".')
    where: str | None = Field(default=None, description="A condition: the rows to keep.")
    weights: str | None = Field(default=None, description="An expression: each row's weight.")
    quadrature: Annotated[int, _Integer] = Field(
        default=1, ge=1, description="A GLMM's quadrature points; 1 is Laplace's approximation."
    )
    ties: Annotated[Literal["efron", "breslow"], _AnyCase] = Field(
        default="efron", description="How a Cox model handles tied times: efron or breslow."
    )
    method: Annotated[str, _AnyCase] = Field(default="regression", description="The estimator.")


class Document(Table):
    """A truedag spec: a structural causal model, a question and candidate analyses."""

    format: Literal[1] = Field(default=1, description="The version of this file format.")
    title: str = Field(default="", description="A heading for results.")
    description: str = Field(default="", description="A few lines on what the model shows.")
    n: _Size = Field(default=500, description="Rows in one data set, before selection.")
    replicates: Annotated[int, _Integer] = Field(
        default=2000, ge=2, le=MAX_REPLICATES, description="Data sets in a study."
    )
    seed: _Seed | None = Field(
        default=None, description="Without one, a seed is drawn and reported."
    )
    select: str | None = Field(
        default=None, description="Only rows where this holds reach the data."
    )
    propose: bool = Field(
        default=False, description="Adds the proposed candidates to those listed."
    )
    params: dict[str, float | Annotated[list[float], Field(max_length=MAX_LIST)] | SolveTable] = (
        Field(default={}, description="Named numbers, lists of numbers, or targets to solve for.")
    )
    groups: dict[str, GroupTable] = Field(default={}, description="Clusters of consecutive rows.")
    nodes: dict[str, Annotated[NodeTable, _accept_shorthand("equation")]] = Field(
        min_length=1, max_length=MAX_NODES, description="Each variable's equation, in any order."
    )
    do: dict[str, float | str] = Field(
        default={},
        description="Interventions: a node, and the number, level or equation it is set to.",
    )
    question: QuestionTable | None = Field(default=None, description="The effect to estimate.")
    candidates: dict[str, Annotated[CandidateTable, _accept_shorthand("formula")]] = Field(
        default={}, max_length=MAX_CANDIDATES, description="The analyses to compare."
    )
    recover: dict[str, float | str] = Field(
        default={}, description="Coefficients or fitted parameters, each with its true value."
    )


def build_json_schema() -> dict[str, Any]:
    """Build the JSON Schema for editors, including the shorthands that the validators accept."""
    schema = Document.model_json_schema()
    for table, scalar_types in (("nodes", ["string", "number"]), ("candidates", ["string"])):
        entry = schema["properties"][table]
        entry["additionalProperties"] = {
            "anyOf": [{"type": scalar_types}, entry["additionalProperties"]]
        }
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "truedag"}
