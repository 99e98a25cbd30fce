"""Graph drawings. Every output format is rendered from one `Diagram`."""

from collections.abc import Collection, Iterable, Mapping

from truedag.errors import TruedagError, suggest_closest_name
from truedag.graph.biasing_edges import BiasingEdges
from truedag.graph.dag import Dag, Edge, normalize_names
from truedag.render.graph.diagram import build_diagram
from truedag.render.graph.marking import mark_biasing_edges, parse_paths
from truedag.render.graph.mermaid import render_mermaid
from truedag.render.graph.tikz import render_tikz
lazy from truedag.render.graph.graphviz_backend import compute_layout, render_dot, render_image

# By file extension.
FORMATS = {
    "svg": "svg",
    "png": "png",
    "pdf": "pdf",
    "dot": "dot",
    "gv": "dot",
    "mmd": "mermaid",
    "mermaid": "mermaid",
    "tex": "tikz",
    "tikz": "tikz",
}
MAX_NODES, MAX_EDGES = 2_000, 10_000


def draw_graph(
    dag: Dag,
    format: str = "svg",
    *,
    exposures: Iterable[str] = (),
    outcome: str | None = None,
    adjusted: Iterable[str] = (),
    weighted: Collection[str] = (),
    biasing: Iterable[str] | BiasingEdges = (),
    effect: str = "total",
    coefficients: Mapping[Edge, float] | None = None,
    lagged: Iterable[tuple[str, str, int]] = (),
    title: str = "",
    legend: bool = True,
) -> bytes:
    """Render a graph.

    Parameters
    ----------
    dag : Dag
        The graph.
    format : str
        A key of `FORMATS`.
    exposures : iterable of str, optional
        Defaults to the graph's own.
    outcome : str, optional
        Defaults to the graph's own.
    adjusted : iterable of str
        Nodes to mark as adjusted. Names that are not in the graph are ignored.
    weighted : collection of str
        Nodes to mark as used for weights.
    biasing : iterable of str, or BiasingEdges
        Paths in the format of `Flag.path`, which `mark_biasing_edges` extends to every open
        biasing path; or the edges themselves. Edges that are not in the graph are ignored.
    effect : str
        The question's effect, which decides whether paths through mediators are biasing.
    coefficients : mapping of (str, str) to float, optional
        Edge labels.
    lagged : iterable of (str, str, int)
        Additional edges, as (tail, head, lag).
    title : str
        Text above the graph.
    legend : bool
        Whether to add a legend.

    Returns
    -------
    bytes
        In SVG, each node's group has the class ``node`` and the id ``node-<index in dag.nodes>``.
    """
    if format not in FORMATS:
        raise TruedagError(
            f"cannot draw as {format}", hint=suggest_closest_name(str(format), FORMATS)
        )
    if len(dag.nodes) > MAX_NODES or len(dag.edges) + len(dag.bidirected) > MAX_EDGES:
        raise TruedagError(f"a drawing is limited to {MAX_NODES:,} nodes and {MAX_EDGES:,} edges")
    dag = dag.replace(
        exposure=dag.require_nodes(exposures) or dag.exposure,
        outcome=dag.outcome if outcome is None else dag.require_nodes([outcome]),
    )
    adjusted = frozenset(normalize_names(adjusted))
    if not isinstance(biasing, BiasingEdges):
        biasing = mark_biasing_edges(dag, parse_paths(dag, biasing), adjusted, effect)
    diagram = build_diagram(
        dag,
        adjusted=adjusted,
        weighted=weighted,
        biasing=biasing,
        coefficients=coefficients or {},
        lagged=lagged,
        title=title,
        legend=legend,
    )
    format = FORMATS[format]
    if format == "mermaid":
        return render_mermaid(diagram).encode()
    if format == "tikz":
        return render_tikz(diagram, compute_layout(diagram)).encode()
    return render_dot(diagram).encode() if format == "dot" else render_image(diagram, format)
