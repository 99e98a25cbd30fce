"""The public graph: the questions that need edges but no numbers."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

lazy import networkx as nx

from truedag import files
from truedag.errors import TruedagError, format_list
from truedag.graph import adjustment, dagitty, networkx_adapter
from truedag.graph.biasing_edges import BiasingEdges, find_biasing_edges
from truedag.graph.criterion import AdjustmentCriterion
from truedag.graph.dag import Dag, Edge
from truedag.graph.formats import parse_graph
from truedag.graph.frontdoor import iterate_frontdoor_sets
from truedag.graph.independencies import Independence, iterate_independencies
from truedag.graph.instruments import Instrument, iterate_instruments
from truedag.graph.paths import ConditionedPath, iterate_paths
from truedag.graph.roles import classify_roles
from truedag.graph.separation import is_d_separated
from truedag.messages.adjustment import (
    Adjustment,
    AdjustmentSetCheck,
    check_set,
    summarize_adjustment,
)
lazy from truedag.render.graph import FORMATS, draw_graph

type Names = str | Iterable[str]


@dataclass(frozen=True, repr=False)
class Graph:
    """A causal graph.

    In every method, `exposure` is a name or a list of names, and `exposure` and `outcome` default
    to the nodes with those marks. Every method but `separated` conditions on the nodes marked
    `selected`. An unknown name raises a `TruedagError`.

    Parameters
    ----------
    dag : Dag
        Use `Graph.parse`, `Graph.read` or `Graph.from_networkx` to create a graph.

    Examples
    --------
    >>> graph = Graph.parse("dag { z -> x -> y; z -> y }")
    >>> list(graph.adjustment_sets("x", "y"))
    [frozenset({'z'})]
    """

    dag: Dag

    def __post_init__(self) -> None:
        if not isinstance(self.dag, Dag):
            raise TruedagError(
                f"cannot make a Graph from a {type(self.dag).__name__}",
                hint="Use Graph.parse(text), Graph.read(path) or Graph.from_networkx(graph).",
            )

    @classmethod
    def parse(cls, text: str) -> Graph:
        """Parse a graph from dagitty, DOT or GML `text`."""
        return cls(parse_graph(text))

    @classmethod
    def read(cls, path: files.PathLike) -> Graph:
        """Read a graph from the dagitty, DOT or GML file at `path`."""
        return cls(parse_graph(files.read_text(path), str(path)))

    @classmethod
    def from_networkx(cls, graph: nx.DiGraph[Any]) -> Graph:
        """Convert a networkx `graph`, with the attributes that `to_networkx` writes."""
        return cls(networkx_adapter.from_networkx(graph))

    def to_networkx(self) -> nx.DiGraph[str]:
        """Convert to networkx.

        Returns
        -------
        networkx.DiGraph
            Marks, `pos`, `label` and `beta` become attributes, and `a <-> b` a latent parent.
        """
        return networkx_adapter.to_networkx(self.dag)

    def to_dagitty(self) -> str:
        """Return the graph as dagitty text."""
        return dagitty.format_dagitty(self.dag)

    @property
    def nodes(self) -> tuple[str, ...]:
        """The names of the nodes."""
        return self.dag.nodes

    @property
    def edges(self) -> tuple[Edge, ...]:
        """The directed edges, as (parent, child)."""
        return self.dag.edges

    @property
    def bidirected(self) -> tuple[Edge, ...]:
        """The pairs of nodes that share an unobserved cause."""
        return self.dag.bidirected

    @property
    def latent(self) -> tuple[str, ...]:
        """The unobserved nodes."""
        return self.dag.sort_nodes(self.dag.latent)

    @property
    def exposure(self) -> tuple[str, ...]:
        """The nodes marked as exposures."""
        return self.dag.exposure

    @property
    def outcome(self) -> tuple[str, ...]:
        """The nodes marked as outcomes."""
        return self.dag.outcome

    @property
    def adjusted(self) -> tuple[str, ...]:
        """The nodes marked as adjusted for."""
        return self.dag.sort_nodes(self.dag.adjusted)

    @property
    def selected(self) -> tuple[str, ...]:
        """The nodes on which the sample is selected."""
        return self.dag.sort_nodes(self.dag.selected)

    def adjust(
        self,
        exposure: Names | None = None,
        outcome: Names | None = None,
        check: Names | None = None,
        effect: str = "total",
    ) -> Adjustment:
        """Summarize how the effect can be identified.

        Parameters
        ----------
        exposure, outcome : str or iterable of str, optional
        check : str or iterable of str, optional
            An adjustment set to check.
        effect : {"total", "direct"}

        Returns
        -------
        Adjustment
            The valid sets or, if there is none, the instruments and front-door sets; and the
            verdict on `check`.
        """
        return summarize_adjustment(
            self.dag, *self._resolve_question(exposure, outcome), check, effect
        )

    def adjustment_sets(
        self,
        exposure: Names | None = None,
        outcome: Names | None = None,
        effect: str = "total",
        *,
        minimal: bool = True,
        include: Names = (),
        exclude: Names = (),
    ) -> Iterator[frozenset[str]]:
        """Iterate lazily over the valid adjustment sets of observed nodes.

        Parameters
        ----------
        exposure, outcome : str or iterable of str, optional
        effect : {"total", "direct"}
        minimal : bool, default True
            Whether to yield only the sets from which no node can be removed.
        include, exclude : str or iterable of str
            Nodes that every set must contain, and that none may. As in dagitty, the nodes marked
            `adjusted` are included too, unless they are excluded.

        Returns
        -------
        iterator of frozenset
            The empty set if no adjustment is needed; nothing if no adjustment suffices.
        """
        dag = self.dag
        criterion = AdjustmentCriterion(
            dag, *self._resolve_question(exposure, outcome), effect, dag.selected
        )
        included, excluded = dag.require_nodes(include), dag.require_nodes(exclude)
        marked = dag.adjusted - dag.latent - dag.selected - {*excluded, *criterion.endpoints}
        included = dag.sort_nodes({*included, *marked})
        for unusable, reason in (
            (dag.latent, "it is latent"),
            (criterion.endpoints, "it is the exposure or the outcome"),
            (excluded, "it is also excluded"),
        ):
            if conflicts := [node for node in included if node in unusable]:
                raise TruedagError(f"cannot include {conflicts[0]}: {reason}")
        return criterion.iterate_valid_sets(included, excluded, minimal)

    def canonical_set(
        self, exposure: Names | None = None, outcome: Names | None = None, effect: str = "total"
    ) -> frozenset[str] | None:
        """Find the set of all observed ancestors of exposure or outcome that may be adjusted for.

        Parameters
        ----------
        exposure, outcome : str or iterable of str, optional
        effect : {"total", "direct"}

        Returns
        -------
        frozenset or None
            None if no set is valid.
        """
        question = self._resolve_question(exposure, outcome)
        return adjustment.find_canonical_set(self.dag, *question, effect, self.dag.selected)

    def optimal_set(
        self, exposure: Names | None = None, outcome: Names | None = None, effect: str = "total"
    ) -> frozenset[str] | None:
        """Find the valid adjustment set with the lowest asymptotic variance.

        Parameters
        ----------
        exposure, outcome : str or iterable of str, optional
        effect : {"total", "direct"}

        Returns
        -------
        frozenset or None
            None if no set is valid.
        """
        question = self._resolve_question(exposure, outcome)
        return adjustment.find_optimal_set(self.dag, *question, effect, self.dag.selected)

    def check(
        self,
        exposure: Names | None = None,
        outcome: Names | None = None,
        adjust: Names | None = None,
        effect: str = "total",
    ) -> AdjustmentSetCheck:
        """Check one adjustment set.

        Parameters
        ----------
        exposure, outcome : str or iterable of str, optional
        adjust : str or iterable of str, optional
            By default, the nodes marked `adjusted`.
        effect : {"total", "direct"}

        Returns
        -------
        AdjustmentSetCheck
            With `.valid` and `.flags`.
        """
        adjustment_set = self.adjusted if adjust is None else adjust
        return check_set(
            self.dag, *self._resolve_question(exposure, outcome), adjustment_set, effect
        )

    def separated(self, x: Names, y: Names, given: Names = ()) -> bool:
        """Test d-separation.

        Parameters
        ----------
        x, y, given : str or iterable of str
            Three disjoint sets of nodes.

        Returns
        -------
        bool
            Whether `given` blocks every path between `x` and `y`.
        """
        exposures, outcomes, conditioning_set = map(self.dag.require_nodes, (x, y, given))
        if shared := {*exposures} & {*outcomes} | {*exposures, *outcomes} & {*conditioning_set}:
            names = format_list(self.dag.sort_nodes(shared))
            raise TruedagError(f"x, y and given must not share nodes, but they share {names}")
        return is_d_separated(self.dag, exposures, outcomes, conditioning_set)

    def paths(
        self,
        exposure: Names | None = None,
        outcome: Names | None = None,
        given: Names = (),
        *,
        directed: bool = False,
    ) -> Iterator[ConditionedPath]:
        """Iterate lazily over the paths from the exposure to the outcome.

        Parameters
        ----------
        exposure, outcome : str or iterable of str, optional
        given : str or iterable of str
            The conditioning set.
        directed : bool, default False
            Whether to yield only directed paths.

        Returns
        -------
        iterator of ConditionedPath
            Each has `.open` and `.is_causal`, and prints as `x <- z -> y`.
        """
        dag = self.dag
        conditioning_set = dag.selected.union(dag.require_nodes(given))
        return (
            ConditionedPath(path.nodes, path.arrows, path.is_open(dag, conditioning_set))
            for path in iterate_paths(dag, *self._resolve_question(exposure, outcome), directed)
        )

    def independencies(self) -> Iterator[Independence]:
        """Iterate lazily over the implied conditional independencies.

        Returns
        -------
        iterator of Independence
            `.x`, `.y` and `.given`, for each minimal separator of each pair of observed nodes.
        """
        return iterate_independencies(self.dag, selected=self.dag.selected)

    def instruments(
        self, exposure: Names | None = None, outcome: Names | None = None
    ) -> list[Instrument]:
        """Find the instrumental variables.

        Parameters
        ----------
        exposure, outcome : str or iterable of str, optional

        Returns
        -------
        list of Instrument
            Each has its `.node`, and the conditioning set `.given`, which may be empty.
        """
        return list(
            iterate_instruments(
                self.dag, *self._resolve_question(exposure, outcome), self.dag.selected
            )
        )

    def frontdoor_sets(
        self, exposure: Names | None = None, outcome: Names | None = None
    ) -> Iterator[frozenset[str]]:
        """Iterate lazily over the minimal sets that meet the front-door criterion.

        Parameters
        ----------
        exposure, outcome : str or iterable of str, optional

        Returns
        -------
        iterator of frozenset
        """
        return iterate_frontdoor_sets(
            self.dag, *self._resolve_question(exposure, outcome), self.dag.selected
        )

    def roles(self, exposure: Names | None = None, outcome: Names | None = None) -> dict[str, str]:
        """Classify each node by its role in the question.

        Parameters
        ----------
        exposure, outcome : str or iterable of str, optional

        Returns
        -------
        dict of str to str
            "confounder", "mediator", "collider" and so on, by node.
        """
        return classify_roles(self.dag, *self._resolve_question(exposure, outcome))

    def draw(
        self,
        path: files.PathLike | None = None,
        adjust: Names | None = None,
        *,
        exposure: Names | None = None,
        outcome: Names | None = None,
        effect: str = "total",
        format: str = "svg",
        title: str = "",
        legend: bool = True,
        lagged: Iterable[tuple[str, str, int]] = (),
        marked: Iterable[tuple[str, str, str]] = (),
    ) -> bytes:
        """Draw the graph, with its causal paths and its open biasing paths.

        Parameters
        ----------
        path : str or path-like, optional
            A file to write. Its extension overrides `format`.
        adjust : str or iterable of str, optional
            The adjustment set; by default, the nodes marked `adjusted`.
        exposure, outcome : str or iterable of str, optional
        effect : {"total", "direct"}
        format : {"svg", "png", "pdf", "dot", "mmd", "tex"}
            "mmd" is Mermaid, and "tex" is TikZ.
        title : str, optional
        legend : bool, default True
        lagged : iterable of (str, str, int)
            Further edges, as (parent, child, lag).
        marked : iterable of (str, str, str)
            Further edges to mark as biasing, as (tail, "->" or "<->", head).

        Returns
        -------
        bytes
        """
        dag = self.dag
        adjustment_set = self.adjusted if adjust is None else dag.require_nodes(adjust)
        exposures, outcome_node, biasing = dag.exposure, None, BiasingEdges(frozenset())
        if exposure is not None or outcome is not None or (exposures and len(dag.outcome) == 1):
            exposures, outcome_node = self._resolve_question(exposure, outcome)
            given = dag.selected.union(adjustment_set)
            AdjustmentCriterion(dag, exposures, outcome_node, effect)  # validates `effect`
            biasing = find_biasing_edges(dag, exposures, outcome_node, given, effect == "direct")
        drawing = draw_graph(
            dag,
            format if path is None else files.check_extension(path, FORMATS),
            exposures=exposures,
            outcome=outcome_node,
            adjusted=adjustment_set,
            biasing=BiasingEdges(biasing.edges.union(marked), biasing.is_complete),
            coefficients=dag.beta,
            lagged=lagged,
            title=str(title or ""),
            legend=legend,
        )
        if path is not None:
            files.write_atomically(path, drawing)
        return drawing

    def __repr__(self) -> str:
        return repr(self.dag).replace("Dag", "Graph")

    def _repr_svg_(self) -> str:
        return self.draw().decode()

    def _resolve_question(
        self, exposure: Names | None, outcome: Names | None
    ) -> tuple[tuple[str, ...], str]:
        exposures = self.exposure if exposure is None else self.dag.require_nodes(exposure)
        outcomes = self.outcome if outcome is None else self.dag.require_nodes(outcome)
        for mark, nodes in (("exposure", exposures), ("outcome", outcomes)):
            if not nodes:
                remedy = f"Name one, or mark it in the graph: name [{mark}]."
                raise TruedagError(f"the question has no {mark}", hint=remedy)
        if len(outcomes) > 1:
            remedy = f"Name one of {format_list(outcomes, 'or')}."
            raise TruedagError("a question has only one outcome", hint=remedy)
        if outcomes[0] in exposures:
            raise TruedagError(f"{outcomes[0]} cannot be both the exposure and the outcome")
        return exposures, outcomes[0]
