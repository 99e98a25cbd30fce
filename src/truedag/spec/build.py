"""Construction of a validated `Spec` from a document with the keys of the TOML format."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from truedag.errors import ErrorCollector, TruedagError, suggest_closest_name
from truedag.graph.dag import Dag
from truedag.language.parser import parse_expression
from truedag.language.syntax import NAME, Expr, Number, Pi
from truedag.spec.candidates import bind_candidate, parse_candidate
from truedag.spec.equations import Namespace, build_literal
from truedag.spec.event_times import (
    check_event_nodes,
    infer_derived_types,
    list_derived_columns,
    mark_event_times,
)
from truedag.spec.exposure_terms import substitute_exposure_terms
from truedag.spec.groups import build_groups
from truedag.spec.limits import MAX_CELLS, MAX_SOLVED_PARAMS, MAX_VALUE
from truedag.spec.model import Spec
from truedag.spec.nodes import (
    Node,
    apply_intervention,
    build_node,
    check_group_level,
    find_fixed_factor_types,
    infer_variable_types,
)
from truedag.spec.question import build_question
from truedag.spec.schema import Document, QuestionTable, SolveTable
from truedag.spec.source_map import SourceMap
from truedag.spec.targets import parse_target
from truedag.spec.validation import to_toml_types, validate_table
from truedag.spec.variable_types import REAL, VariableType

_INVALID_NAME = re.compile(r"[`\x00-\x1f\x7f-\x9f\ud800-\udfff]|^\s*$")
_GROUP_TYPE = VariableType(levels=("1", "2", "3"))  # placeholder: the levels depend on n


def build_spec(
    document: Mapping[str, Any],
    source_map: SourceMap | None = None,
    source_graph: Dag | None = None,
    solutions: Mapping[str, float] | None = None,
) -> Spec:
    """Validate a document and resolve its equations, question and candidates.

    Parameters
    ----------
    document : mapping
        The spec's keys and values.
    source_map : SourceMap, optional
        Source locations for error messages.
    source_graph : Dag, optional
        The graph for which the equations were generated. Variable types are then provisional,
        because real data may have other types.
    solutions : mapping, optional
        The values of the params that have a `solve` key. Without it they get an initial guess, and
        the spec must pass through `simulation.param_solver.solve_params`.

    Raises
    ------
    TruedagError
        With every independent error in the document.
    """
    source_map, errors = source_map or SourceMap(), ErrorCollector()
    tables = validate_table(Document, to_toml_types(document), source_map, errors)
    if tables is None:
        errors.raise_errors()
    assert tables is not None
    _check_names(tables, source_map, errors)
    values = {
        name: (solutions or {}).get(name, value.start) if isinstance(value, SolveTable) else value
        for name, value in tables.params.items()
    }
    params = {name: build_literal(value) for name, value in values.items()}
    variables = {*tables.nodes, *tables.groups, *({"time"} - {*params})}
    namespace = Namespace(params, variables, tables.groups, tables.nodes)

    groups, natural_nodes, select, question, recover = {}, {}, None, None, {}
    with errors.collect_errors():
        groups = build_groups(tables.groups, values, source_map)
    for name, table in tables.nodes.items():
        with errors.collect_errors():
            try:
                natural_nodes[name] = build_node(name, table, namespace, source_map)
            except TruedagError as error:
                raise _suggest_start(error, tables) if solutions is None else error from None
    natural_nodes = mark_event_times(natural_nodes)
    if tables.select is not None:
        with errors.collect_errors():
            condition = parse_expression(tables.select, source_map.format_location("select"))
            select = namespace.resolve_expression(condition, "select")
    for term, value in tables.recover.items():
        with errors.collect_errors():
            location = source_map.format_location("recover", term)
            recover[term] = _resolve_true_value(value, params, location)
    for name, param in tables.params.items():
        if isinstance(param, SolveTable):
            with errors.collect_errors():
                parse_target(name, param.solve, namespace, natural_nodes, source_map)

    # After an error, placeholder nodes and types let the question and the candidates be checked.
    is_complete = len(natural_nodes) == len(tables.nodes) and len(groups) == len(tables.groups)
    nodes = {name: natural_nodes.get(name, Node(name, Number(0))) for name in tables.nodes}
    variable_types = dict.fromkeys(variables, REAL)
    with errors.collect_errors():
        group_types = dict.fromkeys(groups, _GROUP_TYPE)
        inferred = infer_variable_types(natural_nodes, group_types)
        variable_types = inferred if is_complete else variable_types | inferred
        if is_complete:
            check_event_nodes(nodes, groups, variable_types, select, source_map)
            if tables.do:
                nodes |= _apply_interventions(tables, nodes, variable_types, namespace, source_map)
                fixed_types = group_types | find_fixed_factor_types(nodes, variable_types)
                variable_types = infer_variable_types(nodes, fixed_types)
            for node in nodes.values():
                with errors.collect_errors():
                    check_group_level(node, nodes, groups)
    variable_types |= infer_derived_types(nodes)
    if tables.question:
        with errors.collect_errors():
            keys = tables.question
            if not is_complete:
                keys = QuestionTable(exposure=keys.exposure, outcome=keys.outcome)
            question = build_question(keys, nodes, variable_types, namespace, source_map)
            if not (errors.errors or source_graph or any(node.function for node in nodes.values())):
                question.resolve_mediator_value(variable_types)
                if keys.contrast:
                    question.resolve_contrasts(variable_types, lambda name: 1.0)

    candidates, constants = {}, {} if "pi" in variables else {"pi": Pi()}
    rewrite_formula = partial(
        substitute_exposure_terms,
        exposures=question.exposures if question else (),
        nodes=nodes,
        variable_types=variable_types,
    )
    observed = [name for name, node in nodes.items() if not node.latent]
    observed += list_derived_columns(nodes[name] for name in tuple(observed))
    for name, entry in tables.candidates.items():
        with errors.collect_errors():
            candidates[name] = parse_candidate(
                name,
                entry,
                params,
                source_map,
                constants=constants,
                rewrite_formula=rewrite_formula,
            )
            bind_candidate(candidates[name], variable_types, observed)
    if tables.n * len(tables.nodes) > MAX_CELLS:
        message = f"n times the number of nodes is over the limit of {MAX_CELLS:,}"
        errors.add_error(source_map.build_error(("n",), message, "Lower n."))
    if sum(isinstance(param, SolveTable) for param in tables.params.values()) > MAX_SOLVED_PARAMS:
        message = f"the number of solved params is over the limit of {MAX_SOLVED_PARAMS}"
        errors.add_error(source_map.build_error(("params",), message))
    errors.raise_errors()
    return Spec(
        _normalize_document(tables),
        source_map,
        tables.title,
        tables.description.strip(),
        tables.n,
        tables.replicates,
        tables.seed,
        values,
        groups,
        nodes,
        natural_nodes,
        variable_types,
        select,
        question,
        candidates,
        tables.propose or not candidates,
        recover,
        source_graph,
        is_solved=solutions is not None,
    )


def _suggest_start(error: TruedagError, tables: Document) -> TruedagError:
    """Explain an error in an expression that has the initial guess of a solved param."""
    for name, param in tables.params.items():
        words = re.findall(NAME, error.span.text) if error.span else []
        if isinstance(param, SolveTable) and name in words:
            hint = f"The search for {name} starts at {param.start:g}; give it another start."
            return TruedagError(error.message, error.span, f"{error.hint} {hint}".strip())
    return error


def _check_names(tables: Document, source_map: SourceMap, errors: ErrorCollector) -> None:
    owners: dict[str, str] = {}
    for table in ("nodes", "params", "groups"):
        for name in getattr(tables, table):
            if _INVALID_NAME.search(name):
                message = "a name cannot be blank, or contain a backquote or a control character"
                errors.add_error(source_map.build_error((table, name), message, "Rename it."))
            elif owners.setdefault(name, table) != table:
                message = f"{name} is also under [{owners[name]}]"
                errors.add_error(
                    source_map.build_error((table, name), message, "Rename one of the two.")
                )


def _resolve_true_value(value: float | str, params: Mapping[str, Expr], location: str) -> float:
    expr = Namespace(params).resolve_expression(parse_expression(str(value), location))
    if not isinstance(expr, Number) or abs(expr.value) > MAX_VALUE:
        message = f"a true value must be one number, no larger than {MAX_VALUE:g}"
        raise TruedagError(message, expr.span, "Use numbers and params.")
    return expr.value


def _apply_interventions(
    tables: Document,
    nodes: Mapping[str, Node],
    variable_types: Mapping[str, VariableType],
    namespace: Namespace,
    source_map: SourceMap,
) -> dict[str, Node]:
    changed = {}
    for name, value in tables.do.items():
        if name not in nodes:
            hint = (
                "A param is changed with set."
                if name in tables.params
                else suggest_closest_name(name, nodes)
            )
            raise source_map.build_error(("do", name), f"{name} is not a node", hint)
        changed[name] = apply_intervention(
            nodes[name],
            value,
            variable_types[name],
            namespace,
            source_map.format_location("do", name),
        )
    return changed


def _normalize_document(tables: Document) -> dict[str, Any]:
    """Return the document with lowercase keys, and single-key tables in their shorthand form."""
    document = tables.model_dump(exclude_unset=True, exclude_none=True)
    for table, key in (("nodes", "equation"), ("candidates", "formula")):
        for name, entry in document.get(table, {}).items():
            if len(entry) == 1:
                document[table][name] = entry[key]
    return document
