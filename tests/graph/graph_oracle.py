"""Slow, literal versions of the definitions: list every path, and try every set."""

import random
from itertools import chain, combinations

import networkx as nx

from truedag.graph.dag import Dag


def generate_dag(seed, max_nodes=7):
    """A graph with its exposures and outcome. Its nodes are not listed in causal order."""
    rng = random.Random(seed)
    names = list("abcdefghij"[: rng.randint(4, max_nodes)])
    rng.shuffle(names)
    density = rng.uniform(0.25, 0.6)
    edges = [pair for pair in combinations(names, 2) if rng.random() < density]
    arcs = [pair for pair in combinations(names, 2) if rng.random() < 0.08]
    ends = rng.sample(names, rng.choice([2, 2, 2, 3]))
    if rng.random() < 0.85:
        ends.sort(key=names.index)
    latent = [name for name in names if name not in ends and rng.random() < 0.15]
    return Dag(sorted(names), edges, arcs, latent), ends[:-1], ends[-1]


def list_subsets(nodes):
    nodes = sorted(nodes)
    sizes = range(len(nodes) + 1)
    return [frozenset(s) for s in chain.from_iterable(combinations(nodes, k) for k in sizes)]


def filter_minimal(sets):
    return {s for s in sets if not any(other < s for other in sets)}


def expand_bidirected(dag):
    """As a networkx graph, with a node (a tuple) for each bidirected edge."""
    graph = nx.DiGraph(dag.edges)
    graph.add_nodes_from(dag.nodes)
    graph.add_edges_from((pair, end) for pair in dag.bidirected for end in pair)
    return graph


class PathOracle:
    """The proper paths from `xs` to `y`, and the criteria as they are stated for paths."""

    def __init__(self, dag, xs, y):
        self.graph = graph = expand_bidirected(dag)
        self.xs, self.y = set(xs), y
        self.descendants = {node: nx.descendants(graph, node) | {node} for node in graph}
        self.paths = [
            path
            for x in xs
            for path in nx.all_simple_paths(graph.to_undirected(), x, y)
            if self.xs.isdisjoint(path[1:])
        ]
        self.causal = [path for path in self.paths if nx.is_path(graph, path)]

    def find_colliders(self, path):
        edge = self.graph.has_edge
        triples = zip(path, path[1:], path[2:], strict=False)
        return {b for a, b, c in triples if edge(a, b) and edge(c, b)}

    def is_open(self, path, given):
        colliders = self.find_colliders(path)
        others = set(path[1:-1]) - colliders
        return others.isdisjoint(given) and all(self.descendants[c] & given for c in colliders)

    def find_open_paths(self, given, effect="total"):
        """Those that are not the effect itself."""
        own = [path for path in self.causal if effect == "total" or len(path) == 2]
        return [path for path in self.paths if path not in own and self.is_open(path, given)]

    def is_valid(self, given, effect="total"):
        carriers = {n for path in self.causal for n in path[1:]} if effect == "total" else {self.y}
        forbidden = set().union(*(self.descendants[node] for node in carriers))
        return forbidden.isdisjoint(given) and not self.find_open_paths(given, effect)
