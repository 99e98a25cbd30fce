"""The order in which nodes are simulated, and when their columns can be freed."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

lazy import networkx as nx

from truedag.language.syntax import collect_names
from truedag.spec.equations import find_strata
from truedag.spec.model import Spec
from truedag.spec.nodes import find_ancestors, sort_topologically

type Block = tuple[str, ...]  # a single node, or the members of a feedback loop


@dataclass(frozen=True)
class Schedule:
    """The blocks to simulate for some columns.

    Attributes
    ----------
    steps : dict
        The blocks in order, each with the nodes that nothing needs after it.
    peak_column_count : int
        The largest number of node columns that are held at once.
    """

    steps: dict[Block, list[str]]
    peak_column_count: int


def build_schedule(
    spec: Spec, blocks: Iterable[Block], columns: Collection[str], *, all_nodes: bool
) -> Schedule:
    """Schedule the `blocks` that `columns` depend on or, with `all_nodes`, every one."""
    outputs = find_observation_inputs(spec, columns)
    needed = spec.nodes if all_nodes else find_ancestors(spec.nodes, outputs, strata=True)
    steps: dict[Block, list[str]] = {block: [] for block in blocks if block[0] in needed}
    last_uses = {
        name: block
        for block in steps
        for member in block
        for name in (member, *spec.nodes[member].parents, *spec.nodes[member].strata)
    }
    for name, block in last_uses.items():
        if name in spec.nodes and name not in outputs:
            steps[block].append(name)
    peak = column_count = 0
    for block, freed in steps.items():
        peak = max(peak, column_count + len(block))
        column_count += len(block) - len(freed)
    return Schedule(steps, peak)


def find_observation_inputs(spec: Spec, columns: Iterable[str]) -> set[str]:
    """Find the variables that are read to observe `columns` and to compute the row mask."""
    names = {spec.derived_columns.get(name, name) for name in columns}
    nodes = [
        node
        for node in spec.nodes.values()
        if node.name in names or node.terminal or (node.event_time and node.event_time.entry)
    ]
    nodes += [spec.nodes[node.onset] for node in nodes if node.onset]
    for node in nodes:
        names.add(node.name)
        if node.event_time and node.event_time.competing:
            names.add(node.event_time.competing)
    for expr in filter(None, [spec.select, *(expr for node in nodes for expr in node.conditions)]):
        names.update(collect_names(expr), find_strata(expr))
    return names


def find_blocks(spec: Spec) -> list[Block]:
    """List single nodes and feedback loops in topological order."""
    order = sort_topologically(spec.nodes)
    if not spec.lagged_edges:
        return [(name,) for name in order]
    graph: nx.DiGraph[str] = nx.DiGraph()
    graph.add_nodes_from(order)
    nodes = spec.nodes.values()
    graph.add_edges_from(
        (name, node.name)
        for node in nodes
        for name in (*node.parents, *node.strata)
        if name in graph
    )
    loops, indices = nx.condensation(graph), {name: i for i, name in enumerate(order)}
    members = (loops.nodes[loop]["members"] for loop in nx.topological_sort(loops))
    return [tuple(sorted(names, key=indices.__getitem__)) for names in members]
