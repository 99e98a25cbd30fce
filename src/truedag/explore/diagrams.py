"""The page's diagrams: one layout for a spec, and one styling for each candidate."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from truedag.explore.editing.equations import find_coefficient
from truedag.graph.biasing_edges import BiasingEdges
from truedag.graph.dag import Dag, Edge
from truedag.identification.projection import add_selection_node
from truedag.language.parser import parse_expression
from truedag.language.syntax import collect_names
from truedag.render.graph.candidate import MAX_LABELED_EDGES
from truedag.render.graph.diagram import Diagram, build_diagram
from truedag.render.graph.geometry import Layout
from truedag.render.graph.graphviz_backend import compute_layout, measure_nodes, route_edges
from truedag.render.graph.marking import find_weighting_nodes, mark_biasing_edges, parse_paths
from truedag.render.graph.mechanisms import add_mechanism_nodes, select_mechanism_nodes
from truedag.spec.model import Spec
from truedag.study.records import CandidateResult

_MAX_WIDTH = 520  # points; a wider layout is drawn top to bottom, if that is narrower
_MAX_AUTOMATIC_LABELED_EDGES = 15  # labels enlarge an automatic layout, which shrinks its text
_MIN_EXTENT_IN_POINTS = 40  # the editor writes positions in points; dagitty's span a few units
_UNPINNED_ROW_GAP = 60


def get_equation_text(spec: Spec, name: str) -> str:
    """Return a node's equation as the spec's text has it."""
    entry = spec.document["nodes"][name]
    return str(entry["equation"] if isinstance(entry, Mapping) else entry)


def find_selected_nodes(spec: Spec) -> frozenset[str]:
    """Return the nodes that the spec's `select` condition refers to."""
    names = collect_names(spec.select) if spec.select else ()
    return spec.dag.selected.union(filter(spec.dag.__contains__, names))


@lru_cache(maxsize=8)
def _prepare_graph(spec: Spec) -> tuple[Dag, Mapping[Edge, float]]:
    """Return the graph with the question's roles, and the coefficients that label its edges."""
    dag, question = spec.dag, spec.question
    coefficients = dict(dag.beta)
    for parent, child in () if spec.source_graph else set(dag.edges) - coefficients.keys():
        if coefficient := find_coefficient(get_equation_text(spec, child), parent, spec.params):
            multiplier = spec.params[coefficient.param] if coefficient.param else 1
            if not isinstance(multiplier, list):
                coefficients[parent, child] = coefficient.value * multiplier
    if question:
        dag = dag.replace(exposure=question.exposures, outcome=[question.outcome])
    max_edges = MAX_LABELED_EDGES if dag.pos else _MAX_AUTOMATIC_LABELED_EDGES
    labels = coefficients if len(dag.edges) <= max_edges else {}
    selected = find_selected_nodes(spec)
    if selected.isdisjoint([*dag.exposure, *dag.outcome]):
        dag = dag.replace(selected=selected)
    else:  # their own marks take precedence, so the condition needs a node
        dag = add_selection_node(spec).replace(exposure=dag.exposure, outcome=dag.outcome)
    return add_mechanism_nodes(spec, dag), labels


def build_spec_diagram(spec: Spec) -> Diagram:
    """Style the spec's graph, with no candidate's marks."""
    dag, coefficients = _prepare_graph(spec)
    return build_diagram(dag, coefficients=coefficients, lagged=spec.lagged_edges)


def build_candidate_diagram(
    spec: Spec, entry: str | Mapping[str, Any], result: CandidateResult
) -> Diagram:
    """Style the graph for a candidate; `entry` is its formula or its table of keys."""
    dag, coefficients = _prepare_graph(spec)
    where = entry.get("where") if isinstance(entry, Mapping) else None
    filter_nodes: Collection[str] = collect_names(parse_expression(where)) if where else ()
    filter_nodes = {name for name in filter_nodes if name in dag}
    weighted = find_weighting_nodes(entry, result.adjusted)
    biasing = BiasingEdges()
    if spec.question and (texts := [flag.path for flag in result.faults if flag.path]):
        graph = add_mechanism_nodes(spec, add_selection_node(spec))
        paths = parse_paths(graph, texts)
        graph = select_mechanism_nodes(spec, graph, paths)
        graph = graph.replace(exposure=dag.exposure, outcome=dag.outcome)
        given = {*result.adjusted, *filter_nodes}
        biasing = mark_biasing_edges(graph, paths, given, spec.question.effect, weighted)
        dag = select_mechanism_nodes(spec, dag, paths)
    return build_diagram(
        dag.replace(selected=dag.selected.union(filter_nodes)) if filter_nodes else dag,
        adjusted=result.adjusted,
        weighted=weighted,
        biasing=biasing,
        coefficients=coefficients,
        lagged=spec.lagged_edges,
    )


def compute_spec_layout(spec: Spec) -> Layout:
    """Compute a layout that is independent of the adjustment set and the coefficients' values."""
    diagram = build_spec_diagram(spec)
    arrows = tuple(
        replace(arrow, label="0.00" if arrow.label else "", coefficient=None)
        for arrow in diagram.arrows
    )
    return _compute_cached_layout(replace(diagram, arrows=arrows), spec.source_graph is None)


@lru_cache(maxsize=32)
def _compute_cached_layout(diagram: Diagram, may_use_points: bool) -> Layout:
    """Keep the editor's positions exactly, so that a node stays where it is dropped."""
    positions = {index: node.pos for index, node in enumerate(diagram.nodes) if node.pos}
    extent = max(
        (max(axis) - min(axis) for axis in zip(*positions.values(), strict=True)), default=0
    )
    is_in_points = (
        len(diagram.nodes) == len(positions) == 1 or _MIN_EXTENT_IN_POINTS <= extent < 1e5
    )
    if not (may_use_points and is_in_points):
        return compute_layout(diagram, _MAX_WIDTH)
    sizes = measure_nodes(diagram)
    boxes = {index: replace(sizes[index], center=(x, -y)) for index, (x, y) in positions.items()}
    left, bottom, _, _ = Layout(boxes).compute_bounds()
    for index in sorted(sizes.keys() - boxes.keys()):
        center = (left + sizes[index].width / 2, bottom - _UNPINNED_ROW_GAP)
        boxes[index] = replace(sizes[index], center=center)
        left += sizes[index].width + _UNPINNED_ROW_GAP
    return route_edges(diagram, Layout(boxes))
