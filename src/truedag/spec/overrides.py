"""Derivation of a spec with other params, interventions, question keys or candidates."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from truedag.errors import ErrorCollector, TruedagError, suggest_closest_name
from truedag.estimand.scale import Summary
from truedag.language.syntax import collect_names
from truedag.spec.build import build_spec
from truedag.spec.from_graph import build_spec_from_graph
from truedag.spec.model import Spec
from truedag.spec.validation import to_toml_types


def merge_assignments(values: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Merge the positional mapping and the keywords of ``set`` or ``do`` into one dict."""
    if values is not None and not hasattr(values, "keys"):
        raise TruedagError(f"expected names with values, not {values!r:.60}", hint="Write x=1.")
    return {**({} if values is None else values), **keywords}


def override_params(spec: Spec, values: Mapping[str, Any]) -> Spec:
    """Return the spec with other values for existing params; an unknown name is an error."""
    errors = ErrorCollector()
    for name in values:
        if name not in spec.params:
            hint = suggest_closest_name(name, spec.params) or "The spec has no [params]."
            if name in spec.nodes:
                hint = "It is a node; use do to set a node."
            elif name in ("n", "seed", "replicates"):
                hint = f"Give it as --{name}, or in Python as an argument of the study."
            errors.add_error(TruedagError(f"there is no param {name}", hint=hint))
    errors.raise_errors()
    return _override_table(spec, "params", values)


def override_interventions(spec: Spec, values: Mapping[str, Any]) -> Spec:
    """Return the spec with `values` added to its ``[do]`` table."""
    values = {name: to_toml_types(value) for name, value in values.items()}
    return _override_table(
        spec, "do", {k: float(v) if isinstance(v, bool) else v for k, v in values.items()}
    )


def override_nodes(spec: Spec, values: Mapping[str, Any]) -> Spec:
    """Return the spec with nodes added or replaced.

    An equation alone keeps the other keys of the node that it replaces; a table replaces them.
    """
    entries, existing = dict(values), spec.document["nodes"]
    for name, value in values.items():
        if isinstance(existing.get(name), dict) and not isinstance(value, Mapping | None):
            entries[name] = existing[name] | {"equation": value}
    return _override_table(spec, "nodes", entries)


def _override_table(spec: Spec, table: str, values: Mapping[str, Any]) -> Spec:
    if not values:
        return spec
    source_map = spec.source_map
    for name, value in values.items():
        if value is None:
            raise TruedagError(f"{name} needs a value, not None")
        source_map = source_map.drop_prefix(table, name)
    return build_spec(
        {**spec.document, table: {**spec.document.get(table, {}), **values}}, source_map
    )


def override_question(
    spec: Spec, candidates: Mapping[str, Any] | Sequence[Any] | None = None, **keys: Any
) -> Spec:
    """Return the spec with other ``[question]`` keys or other candidates.

    Keys that describe a replaced exposure or outcome are reset to their defaults.

    Parameters
    ----------
    spec : Spec
        The spec to derive from. It is returned as is if nothing changes.
    candidates : mapping or sequence, optional
        Replaces the listed candidates.
    **keys
        Keys of ``[question]``. None leaves a key unchanged.
    """
    spec = _mark_graph(spec, keys.get("exposure"), keys.get("outcome"))
    previous = spec.document.get("question", {})
    changed = {
        key: value for key, value in to_toml_types(keys).items() if value != previous.get(key)
    }
    if not changed and candidates is None:
        return spec
    document, source_map = dict(spec.document), spec.source_map
    if changed:
        stale = _find_stale_keys(spec, changed)
        document["question"] = {
            key: previous[key] for key in previous if key not in stale
        } | changed
        source_map = source_map.drop_prefix("question")
        if "outcome" in changed and previous:
            document |= {"candidates": None, "recover": None}
    if candidates is not None:
        document |= {"candidates": _name_candidates(candidates), "propose": None}
        source_map = source_map.drop_prefix("candidates")
    source_graph = spec.source_graph
    if source_graph and _implies_event_time(document):
        document["nodes"] = _declare_event_time(document["nodes"], document["question"]["outcome"])
    solutions: Any = spec.params if spec.is_solved else None
    built = build_spec(document, source_map, source_graph, solutions)
    if source_graph and built.question:
        source_graph = source_graph.replace(
            exposure=built.question.exposures, outcome=[built.question.outcome]
        )
    return replace(built, source_graph=source_graph)


def _find_stale_keys(spec: Spec, changed: Mapping[str, Any]) -> set[str]:
    """Find the keys of the spec's question that describe something that `changed` replaces."""
    question, stale = spec.question, set[str]()
    if question is None:
        return stale
    if "exposure" in changed:
        stale |= {"contrast", "mediator", "mediator_value"}
        if question.mediators:
            stale.add("effect")
        condition = question.population and question.population.condition
        if not condition or {*collect_names(condition)} & {*question.exposures}:
            stale.add("population")
    if "outcome" in changed:
        stale.add("scale")
        outcome = spec.nodes.get(str(changed["outcome"]))
        if bool(outcome and outcome.event_time) != (question.summary is not Summary.MEAN):
            stale |= {"summary", "horizon"}
    if str(changed.get("summary")).lower() == Summary.HAZARD:
        stale |= {"scale", "horizon", "conditional"}
    elif "horizon" in changed and question.summary is Summary.HAZARD:
        stale |= {"summary", "conditional"}
    return stale


def _mark_graph(spec: Spec, exposure: Any, outcome: Any) -> Spec:
    """For a graph without a question, replace the given marks and keep the graph's others."""
    graph = spec.source_graph
    if not graph or spec.question or spec.candidates or not (exposure or outcome):
        return spec
    exposures = _to_nodes(exposure) or [*graph.exposure]
    outcomes = _to_nodes(outcome) or [*graph.outcome]
    if len(outcomes) > 1 and not outcome:
        raise spec.build_missing_question_error()
    names = [name for name in graph.nodes if name in (*exposures, *outcomes)]
    if not (exposures and outcomes) or len(names) != len(exposures) + len(outcomes):
        return spec  # the question's validation names the cause
    marked = graph.replace(exposure=exposures, outcome=outcomes)
    return build_spec_from_graph(marked, spec.source_map.file)


def _implies_event_time(document: Mapping[str, Any]) -> bool:
    """Test whether the question or a candidate makes sense only if the outcome is an event time."""
    question = document.get("question", {})
    outcome, horizon = question.get("outcome"), question.get("horizon")
    nodes = document["nodes"]
    if not isinstance(outcome, str) or outcome not in nodes or f"{outcome}_event" in nodes:
        return False
    # A graph has no lags, so a horizon can only be a follow-up time.
    return bool(horizon or question.get("summary")) or f"{outcome}_event" in str(
        document.get("candidates")
    )


def _declare_event_time(nodes: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Make a generated linear equation the log mean of a censored exponential time."""
    entry = nodes[name] if isinstance(nodes[name], dict) else {"equation": nodes[name]}
    if "censor" not in entry:
        entry = entry | {"equation": f"exponential(exp({entry['equation']}))", "censor": "1"}
    return {**nodes, name: entry}


def declare_event_outcome(spec: Spec) -> Spec:
    """Return a graph's spec with the question's outcome as an event time."""
    assert spec.question
    nodes = _declare_event_time(spec.document["nodes"], spec.question.outcome)
    return build_spec({**spec.document, "nodes": nodes}, spec.source_map, spec.source_graph)


def _to_nodes(value: Any) -> list[Any]:
    return [*value] if isinstance(value, list | tuple) else [] if value is None else [value]


def _name_candidates(candidates: Mapping[str, Any] | Sequence[Any]) -> Any:
    if isinstance(candidates, str) or callable(candidates):
        candidates = [candidates]
    if not isinstance(candidates, list | tuple):
        return candidates
    named: dict[str, Any] = {}
    for index, entry in enumerate(candidates, 1):
        name = entry if isinstance(entry, str) else getattr(entry, "__name__", "<")
        named[f"candidate {index}" if name in named or name[:1] == "<" else name] = entry
    return named
