"""The ``[question]`` table, and its defaults that depend on variable types."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from truedag.errors import TruedagError, format_list, suggest_closest_name
from truedag.estimand.definition import (
    Contrast,
    EffectKind,
    select_default_contrast,
    select_default_scale,
)
from truedag.estimand.population import Population, PopulationKind
from truedag.estimand.scale import Summary
from truedag.estimation.formula.references import VariableReference
from truedag.language.parser import parse_expression
from truedag.language.syntax import (
    Call,
    Expr,
    Name,
    Number,
    String,
    quote_name,
    substitute_names,
    walk_tree,
)
from truedag.language.values import Array
from truedag.spec.direct_effects import is_mediated_by_person_time
from truedag.spec.equations import SPECIAL_FORMS, GroupNumber, Namespace, find_equation_references
from truedag.spec.limits import MAX_LAG
from truedag.spec.nodes import Node, find_ancestors
from truedag.spec.schema import QuestionTable
from truedag.spec.source_map import SourceMap
from truedag.spec.variable_types import VariableType, infer_expression_type

MEDIATION_EFFECTS = ("natural_direct", "natural_indirect", "controlled_direct")
_MAX_FRACTION_OUTSIDE_SUPPORT = 0.001
# What users write for a population, and the form that defines it; {} is the exposure.
_POPULATION_NAMES = {
    **dict.fromkeys(["att", "atet", "treated", "exposed"], "{} == 1"),
    **dict.fromkeys(["atc", "atu", "untreated", "unexposed", "controls"], "{} == 0"),
    **dict.fromkeys(["late", "cace", "compliers"], "compliers(instrument)"),
    **dict.fromkeys(["ate", "everyone"], "all"),
    "cutoff": "cutoff(running_variable, 0)",
}


@dataclass(frozen=True)
class Question:
    """A validated question. The attributes up to `time_horizon` are those of `Estimand`."""

    exposures: tuple[str, ...]
    outcome: str
    table: QuestionTable
    namespace: Namespace
    source_map: SourceMap
    effect: EffectKind = "total"
    horizon: int = 0
    population: Population | None = None
    mediators: tuple[str, ...] = ()
    conditional: bool = False
    summary: Summary = Summary.MEAN
    time_horizon: float | None = None

    def build_error(self, key: str, message: str, hint: str = "", at: str = "") -> TruedagError:
        """Build an error located at `key` of ``[question]``."""
        return self.source_map.build_error(("question", key), message, hint, at)

    def resolve_scale(self, variable_types: Mapping[str, VariableType]) -> str:
        """Return the given scale, or the default for the outcome's type and summary."""
        outcome_type = variable_types[self.outcome]
        if len(outcome_type.levels) > 2:
            example = f"'{self.outcome} == \"{outcome_type.levels[-1]}\"'"
            hint = f"Add a node such as {example}, and use it as the outcome."
            message = f"{self.outcome} has several levels, and so no mean"
            raise self.build_error("outcome", message, hint)
        is_binary = outcome_type.is_binary or len(outcome_type.levels) == 2
        if self.conditional and is_binary:  # a conditional risk difference is the marginal one
            return self.table.scale or "log_odds"
        is_count = outcome_type.is_count and self.summary is Summary.MEAN
        is_ratio = is_count or self.summary is Summary.HAZARD
        return self.table.scale or select_default_scale(count=is_ratio)

    def resolve_mediator_value(self, variable_types: Mapping[str, VariableType]) -> Expr | None:
        """Resolve the constant at which a controlled direct effect fixes the mediators."""
        value = self.table.mediator_value
        resolved: Expr | None = None
        if self.effect != "controlled_direct" or value is None:
            return None
        for name in self.mediators:
            if variable_types[name].levels:
                resolved = self._resolve_level("mediator_value", value, name, variable_types[name])
                continue
            location = self.source_map.format_location("question", "mediator_value")
            namespace = Namespace(self.namespace.params)
            resolved = namespace.resolve_expression(parse_expression(str(value), location))
        return resolved

    def resolve_contrasts(
        self,
        variable_types: Mapping[str, VariableType],
        compute_sd: Callable[[str], float],
        sample_values: Callable[[str], Array] | None = None,
    ) -> dict[str, Contrast]:
        """Resolve the low and high value of each exposure.

        Parameters
        ----------
        variable_types : mapping
            The type of every variable.
        compute_sd : callable
            Returns the standard deviation of a continuous exposure without an explicit contrast.
        sample_values : callable, optional
            Returns a sample of a discrete exposure without an explicit contrast. If adding 1 leaves
            the support, the default is the sample's median against the adjacent value.
        """
        contrasts = {}
        for name in self.exposures:
            exposure_type = variable_types[name]
            if self.table.contrast:
                low, high = (
                    self._resolve_contrast_value(value, name, exposure_type)
                    for value in self.table.contrast
                )
                if low == high:
                    raise self.build_error("contrast", "the contrast's two values are the same")
                contrasts[name] = low, high
            elif exposure_type.is_integer and exposure_type.high - exposure_type.low == 1:
                contrasts[name] = Number(exposure_type.low), Number(exposure_type.high)
            elif (
                sample_values
                and exposure_type.is_discrete
                and (adjacent := _find_adjacent_values(sample_values(name), exposure_type))
            ):
                contrasts[name] = adjacent
            else:
                levels = exposure_type.levels
                sd = None if exposure_type.is_integer or levels else compute_sd(name)
                try:
                    contrasts[name] = select_default_contrast(
                        name, binary=exposure_type.is_binary, levels=levels, sd=sd
                    )
                except TruedagError as error:
                    raise self.build_error("exposure", error.message, error.hint, name) from None
        return contrasts

    def _resolve_level(
        self, key: str, value: float | str, name: str, variable_type: VariableType
    ) -> String:
        level = value if isinstance(value, str) else f"{value:g}"
        level = level if level in variable_type.levels else level.strip("\"'")
        if level not in variable_type.levels:
            hint = suggest_closest_name(level, variable_type.levels)
            raise self.build_error(key, f"{name} has no level {level}", hint, at=level)
        return String(level)

    def _resolve_contrast_value(
        self, value: float | str, exposure: str, exposure_type: VariableType
    ) -> Expr:
        if exposure_type.levels:
            return self._resolve_level("contrast", value, exposure, exposure_type)
        if not isinstance(value, str):
            return Number(value)
        # One contrast serves every exposure, so any of their names, or x, means each in turn.
        aliases = {"x"} - {*self.namespace.variables, *self.namespace.params} | {*self.exposures}
        namespace = replace(self.namespace, variables={*self.namespace.variables, *aliases})
        location = self.source_map.format_location("question", "contrast")
        expr = namespace.resolve_expression(parse_expression(value, location))
        expr = substitute_names(expr, dict.fromkeys(aliases, Name(exposure)))
        if {*find_equation_references(expr)} - {VariableReference(exposure)}:
            message = "a contrast may only mention the exposure and params"
            raise TruedagError(message, expr.span, f'Write, say, "{exposure} + 1".')
        return expr


def _find_adjacent_values(values: Array, exposure_type: VariableType) -> Contrast | None:
    """Return the median and its neighbor in the support; None if adding 1 stays inside it."""
    support = np.unique(values)
    if len(support) < 2:
        return None
    has_unit_steps = np.isin(support + 1, support).any()
    outside_fraction = np.mean(values + 1 > exposure_type.high)
    if has_unit_steps and outside_fraction <= _MAX_FRACTION_OUTSIDE_SUPPORT:
        return None
    median = np.quantile(values, 0.5, method="lower")
    index = min(int(np.searchsorted(support, median)), len(support) - 2)
    return Number(float(support[index])), Number(float(support[index + 1]))


def build_question(
    table: QuestionTable,
    nodes: Mapping[str, Node],
    variable_types: Mapping[str, VariableType],
    namespace: Namespace,
    source_map: SourceMap,
) -> Question:
    """Validate ``[question]`` against the nodes, and resolve the keys that need no sample."""
    exposures, mediators = _to_names(table.exposure), _to_names(table.mediator or [])
    question = Question(exposures, table.outcome, table, namespace, source_map, table.effect)
    if not exposures:
        raise question.build_error("exposure", "the list of exposures is empty")
    roles: dict[str, str] = {}
    for key, names in {
        "exposure": exposures,
        "outcome": [table.outcome],
        "mediator": mediators,
    }.items():
        for name in names:
            if name not in nodes:
                hint = suggest_closest_name(name, nodes)
                raise question.build_error(key, f"{name} is not a node", hint, at=name)
            if roles.setdefault(name, key) != key:
                message = f"{name} is both the {roles[name]} and the {key}"
                raise question.build_error(key, message, "Name two different nodes.")
            if nodes[name].onset and (key != "exposure" or nodes[name].onset != table.outcome):
                message = f"{name} varies during follow-up, so it can only be an exposure"
                raise question.build_error(
                    key, message, f"Ask for its effect on {nodes[name].onset}."
                )
    question = _resolve_summary(question, nodes[table.outcome])
    for key in ("mediator", "mediator_value"):
        # Beside an explicit effect they may be left over, so that only `effect` needs changing.
        if key in table.model_fields_set and "effect" not in table.model_fields_set:
            hint = f"Set effect to {format_list(MEDIATION_EFFECTS, 'or')}."
            raise question.build_error(key, f"{key} has no meaning for the total effect", hint)
    if table.effect in MEDIATION_EFFECTS:
        question = replace(question, mediators=mediators)
        _check_mediators(question, nodes)
    text = "all" if table.population is None else table.population.strip()
    if table.population in nodes or text.lower() != "all":
        question = replace(question, population=_parse_population(question, nodes, variable_types))
    if question.horizon and (question.population or question.mediators):
        message = "a horizon cannot be combined with a population or a mediator"
        hint = 'Define a node such as earlier = "lag(x)", and use it as the exposure.'
        raise question.build_error("horizon", message, hint)
    is_rate_ratio = (
        question.conditional
        and "effect" not in table.model_fields_set
        and variable_types[table.outcome].is_count
        and table.scale in (None, "log_ratio")
        and is_mediated_by_person_time(nodes, exposures, table.outcome)
    )
    return replace(question, effect="direct") if is_rate_ratio else question


def _to_names(value: str | list[str]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(dict.fromkeys(value))


def _resolve_summary(question: Question, outcome: Node) -> Question:
    """Resolve `summary`, `horizon` and `conditional`, which depend on the outcome's kind."""
    table = question.table
    if not outcome.event_time:
        if table.summary:
            message = f"summary is for an event time, and {outcome.name} is not one"
            hint = "Draw it with weibull_ph(), or give the node the key censor."
            raise question.build_error("summary", message, hint)
        if table.horizon % 1 or table.horizon > MAX_LAG:
            message = f"horizon must be an integer from 0 to {MAX_LAG}, not {table.horizon:g}"
            raise question.build_error("horizon", message)
        return replace(question, horizon=int(table.horizon), conditional=table.conditional)
    summary = Summary(table.summary or ("risk" if table.horizon else "hazard"))
    if summary is Summary.HAZARD:
        hint = "For a marginal effect, set a horizon and ask for the risk."
        if table.scale not in (None, "log_ratio"):
            raise question.build_error("scale", f"a hazard ratio has no scale {table.scale}", hint)
        if "conditional" in table.model_fields_set and not table.conditional:
            raise question.build_error("conditional", "a hazard ratio is always conditional", hint)
        return replace(question, summary=summary, conditional=True)
    if not table.horizon:
        message = f"summary = {summary} needs a horizon above 0"
        raise question.build_error("summary", message, "Add the follow-up time: horizon = 5.")
    if summary is Summary.RESTRICTED_MEAN and table.scale == "log_odds":
        message = "a restricted mean has no log odds"
        raise question.build_error("scale", message, "Choose difference or log_ratio.")
    return replace(
        question, summary=summary, time_horizon=table.horizon, conditional=table.conditional
    )


def _check_mediators(question: Question, nodes: Mapping[str, Node]) -> None:
    if not question.mediators:
        between = [
            name
            for name in sorted(find_ancestors(nodes, [question.outcome]) - {question.outcome})
            if name not in question.exposures
            and find_ancestors(nodes, [name]) & {*question.exposures}
        ]
        hint = (
            f"Set mediator to {format_list(between, 'or')}."
            if between
            else "Set mediator to a node between the exposure and the outcome; this graph has none."
        )
        raise question.build_error("effect", f"effect = {question.effect} needs a mediator", hint)
    if question.effect == "controlled_direct" and question.table.mediator_value is None:
        message = "effect = controlled_direct needs a mediator_value"
        raise question.build_error("effect", message, "Add mediator_value = 0, or another value.")
    if causes := find_ancestors(nodes, question.exposures, lagged=False) & {*question.mediators}:
        message = f"{min(causes)} is a cause of the exposure, so it is not a mediator"
        raise question.build_error("mediator", message, "Name a node that the exposure affects.")


def _parse_population(
    question: Question, nodes: Mapping[str, Node], variable_types: Mapping[str, VariableType]
) -> Population:
    text, namespace = str(question.table.population), question.namespace
    expr = parse_expression(text, question.source_map.format_location("question", "population"))
    match expr:
        case Name(name) if name.lower() in _POPULATION_NAMES and name not in namespace.variables:
            example = _POPULATION_NAMES[name.lower()].format(quote_name(question.exposures[0]))
            raise TruedagError(f"{name} is not a condition", expr.span, f'Write "{example}".')
        case Call("compliers", (Name(name) as operand,), ()):
            population = Population(PopulationKind.COMPLIERS, text, variable=name)
        case Call("cutoff", (Name(name) as operand, value), ()):
            cutoff = Namespace(namespace.params).resolve_expression(value)
            if not isinstance(cutoff, Number):
                raise TruedagError("the cutoff must be a number", value.span, "Write cutoff(r, 0).")
            population = Population(PopulationKind.CUTOFF, text, variable=name, cutoff=cutoff.value)
        case Call("compliers" | "cutoff"):
            hint = "Write compliers(instrument) or cutoff(running_variable, value)."
            raise TruedagError(f"{expr.function} has the wrong arguments", expr.span, hint)
        case _:
            condition = namespace.resolve_expression(expr)
            _check_population_condition(condition, nodes, variable_types)
            return Population(PopulationKind.CONDITION, text, condition)
    allowed = {*nodes, "time"} - {*question.exposures, question.outcome}
    if name not in allowed or (name in nodes and nodes[name].onset):
        message = f"{name} must be a node other than the exposure and the outcome"
        raise TruedagError(message, operand.span, suggest_closest_name(name, allowed))
    if len(question.exposures) > 1 or name not in find_ancestors(nodes, question.exposures):
        message = f"{expr.function}() needs one exposure, of which {name} is a cause"
        raise TruedagError(message, operand.span, 'Or write a condition, such as "z == 1".')
    return population


def _check_population_condition(
    condition: Expr, nodes: Mapping[str, Node], variable_types: Mapping[str, VariableType]
) -> None:
    for expr in walk_tree(condition):
        if isinstance(expr, Call) and expr.function in {*SPECIAL_FORMS} - {"ifelse"}:
            message = f"{expr.function}() is not allowed in a population"
            raise TruedagError(message, expr.span, "Make this a node, and name the node here.")
        if isinstance(expr, GroupNumber):
            message = f"the number of the group {expr.name} is not allowed in a population"
            raise TruedagError(
                message, expr.span, "Make the condition a node, and name the node here."
            )
        if isinstance(expr, Name) and expr.name in nodes and nodes[expr.name].onset:
            message = f"{expr.name} varies during follow-up, so it cannot define a population"
            raise TruedagError(message, expr.span, "Use a baseline variable.")
    if (
        not isinstance(condition, Name)
        and not infer_expression_type(condition, variable_types).is_binary
    ):
        hint = 'Write a comparison such as "x == 1", or compliers(z), or cutoff(r, 0).'
        raise TruedagError("the population must be a condition", condition.span, hint)
