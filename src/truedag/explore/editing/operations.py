"""The editor's operations. Each takes a spec's text and returns the edited text."""

from collections.abc import Callable
from dataclasses import dataclass, field

from truedag.errors import TruedagError, format_list
from truedag.explore.editing import equations
from truedag.explore.editing.document import (
    SpecDocument,
    convert_to_toml,
    create_item,
    is_empty_graph,
    match_key,
    set_key,
)
from truedag.explore.requests import Edit
from truedag.graph.dag import Dag, Edge
from truedag.language.parser import parse_expression
from truedag.language.syntax import collect_names, quote_name
from truedag.spec.model import Spec

DEFAULT_COEFFICIENT = 0.5
_RETAINED_QUESTION_KEYS = frozenset({"exposure", "outcome", "effect", "horizon"})


@dataclass(frozen=True)
class EditResult:
    """The edited text, with a sentence for each side effect that the user should know of."""

    text: str
    notices: list[str] = field(default_factory=list)


def apply_edit(text: str, edit: Edit, load_spec: Callable[[str], Spec]) -> EditResult:
    """Apply one edit, and check that the result is a valid spec with the intended graph.

    Parameters
    ----------
    text : str
        TOML or dagitty text. The result is always TOML.
    edit : Edit
        The operation and its arguments.
    load_spec : callable
        Parses and validates a spec's text.

    Returns
    -------
    EditResult

    Raises
    ------
    TruedagError
        If the edit would create a cycle or an invalid spec, or would change other edges.
    """
    spec, notices = None, []
    if not is_empty_graph(text):
        if (toml_text := convert_to_toml(text, load_spec(text))) != text:
            notices.append("The graph was converted to TOML, with its equations written out.")
        text = toml_text
        spec = load_spec(text)
    editor = _Editor(SpecDocument(text), spec, notices)
    for name, position in edit.positions.items():
        if spec and name in spec.nodes:
            editor.document.set_node_key(name, "pos", list(map(round, position)))
    if edit.action not in ("add_node", "move_nodes") and not (spec and edit.node in spec.nodes):
        raise TruedagError(f"the spec has no equation for {edit.node}")
    if edit.action != "move_nodes":
        getattr(editor, edit.action)(edit)
    text = editor.document.serialize_text()
    edges = set() if is_empty_graph(text) else set(load_spec(text).dag.edges)
    if editor.expected_edges is not None and (changed := edges ^ editor.expected_edges):
        changed_text = format_list(f"{tail} -> {head}" for tail, head in sorted(changed))
        message = f"this edit would also change {changed_text}"
        raise TruedagError(message, hint=equations.MANUAL_EDIT_HINT)
    return EditResult(text, notices)


class _Editor:
    """One method for each value of `Edit.action`."""

    def __init__(self, document: SpecDocument, spec: Spec | None, notices: list[str]) -> None:
        self.document, self.spec, self.notices = document, spec, notices
        self.dag = spec.dag if spec else Dag()
        self.expected_edges: set[Edge] | None = set(self.dag.edges)

    def add_node(self, edit: Edit) -> None:
        self._check_new_name(edit.node)
        position = edit.positions.get(edit.node)
        entry = (
            {"equation": equations.NOISE, "pos": list(map(round, position))} if position else None
        )
        self.document.get_table("nodes", True)[edit.node] = create_item(entry or equations.NOISE)

    def rename_node(self, edit: Edit) -> None:
        self._check_new_name(new_name := edit.text.strip())
        assert self.spec
        self._get_equation(edit.node)  # raises an error if the node has no entry of its own
        for column, node in self.spec.derived_columns.items():
            if node == edit.node:
                self.document.rename_variable(column, new_name + column.removeprefix(node))
        self.document.rename_variable(edit.node, new_name)
        self.expected_edges = {
            (new_name if tail == edit.node else tail, new_name if head == edit.node else head)
            for tail, head in self.dag.edges
        }

    def delete_node(self, edit: Edit) -> None:
        assert self.spec
        name, document = edit.node, self.document
        for other in self.spec.nodes.keys() - {name}:
            self._remove_references(other, name, lags=True)
            for key in ("measures", "competing", "onset"):
                if document.get_node_key(other, key) == name:
                    document.set_node_key(other, key, None)
            for key in ("missing", "censor", "entry"):
                if isinstance(condition := document.get_node_key(other, key), str):
                    reduced = equations.remove_references(condition, name, self.dag.nodes, True)
                    if reduced != condition:
                        reduced_or_none = None if reduced == equations.NOISE else reduced
                        document.set_node_key(other, key, reduced_or_none)
        self._remove_selection(name)
        if (question := self.spec.question) and name in (*question.exposures, question.outcome):
            set_key(document.root, "question", None)
            self._remove_candidates()
        self._remove_from_candidates(name)
        for table in map(document.get_table, ("nodes", "do")):
            table.pop(name, None)
        self.expected_edges = {edge for edge in self.dag.edges if name not in edge}

    def add_edge(self, edit: Edit) -> None:
        self.dag.require_nodes([edit.parent])
        if (edit.parent, edit.node) in self.dag.edges:
            raise TruedagError(f"the graph already has {edit.parent} -> {edit.node}")
        edges = [*self.dag.edges, (edit.parent, edit.node)]
        self.expected_edges = set(Dag(self.dag.nodes, edges).edges)  # raises CycleError
        equation = equations.add_term(
            self._get_equation(edit.node), edit.parent, DEFAULT_COEFFICIENT
        )
        self.document.set_node_key(edit.node, "equation", equation)

    def delete_edge(self, edit: Edit) -> None:
        self._remove_references(edit.node, edit.parent, lags=False)
        self.expected_edges = set(self.dag.edges) - {(edit.parent, edit.node)}

    def set_coefficient(self, edit: Edit) -> None:
        assert self.spec
        equation, params = self._get_equation(edit.node), self.document.get_table("params")
        coefficient = equations.find_coefficient(equation, edit.parent, self.spec.params)
        if coefficient is None:
            message = f"{edit.parent} has no single coefficient in {equation}"
            raise TruedagError(message, hint=equations.MANUAL_EDIT_HINT)
        if coefficient.param and isinstance(params.get(coefficient.param), int | float):
            params[coefficient.param] = create_item(edit.value * coefficient.value)
            self.notices.append(f"This coefficient is the param {coefficient.param}.")
            return
        equation = equations.replace_coefficient(
            equation, coefficient.term, edit.parent, edit.value
        )
        self.document.set_node_key(edit.node, "equation", equation)

    def set_type(self, edit: Edit) -> None:
        if edit.text not in equations.NODE_TYPES:
            raise TruedagError(f"the node type must be one of {format_list(equations.NODE_TYPES)}")
        equation = equations.convert_node_type(self._get_equation(edit.node), edit.text)
        self.document.set_node_key(edit.node, "equation", equation)

    def set_equation(self, edit: Edit) -> None:
        self.document.set_node_key(edit.node, "equation", edit.text)
        self.expected_edges = None

    def set_latent(self, edit: Edit) -> None:
        self.document.set_node_key(edit.node, "latent", bool(edit.value) or None)

    def set_selected(self, edit: Edit) -> None:
        assert self.spec
        if not edit.value:
            self._remove_selection(edit.node)
            return
        condition = quote_name(edit.node)
        if equations.infer_node_type(self._get_equation(edit.node)) != "binary":
            condition += " > 0"
        root = self.document.root
        if existing := root.get(match_key(root, "select")):
            condition = f"{f'({existing})' if ' or ' in existing else existing} and {condition}"
        set_key(root, "select", condition)
        self.notices.append(f"Only rows where {condition} reach the data.")

    def set_question(self, edit: Edit) -> None:
        """Make `edit.parent` the exposure and `edit.node` the outcome."""
        question = self.document.get_table("question", create=True)
        for key in list(question):
            if key.lower() not in _RETAINED_QUESTION_KEYS:
                del question[key]
        set_key(question, "exposure", edit.parent)
        set_key(question, "outcome", edit.node)
        if self.spec and self.spec.question:
            self._remove_candidates()

    def _check_new_name(self, name: str) -> None:
        if not name.strip():
            raise TruedagError("a node's name cannot be empty")
        if self.spec and name in (*self.dag.nodes, *self.spec.params, *self.spec.groups):
            raise TruedagError(f"the name {name} is already in use", hint="Choose another name.")
        if "`" in name:
            raise TruedagError("a node's name cannot contain a backquote")

    def _get_equation(self, name: str) -> str:
        return str(self.document.get_node_key(name, "equation"))

    def _remove_references(self, node: str, parent: str, lags: bool) -> None:
        equation = self._get_equation(node)
        reduced = equations.remove_references(equation, parent, self.dag.nodes, lags)
        if reduced != equation:
            self.document.set_node_key(node, "equation", reduced)

    def _remove_selection(self, name: str) -> None:
        root = self.document.root
        if condition := root.get(match_key(root, "select")):
            reduced = equations.remove_references(str(condition), name, self.dag.nodes, True)
            set_key(root, "select", None if reduced == equations.NOISE else reduced)

    def _remove_candidates(self) -> None:
        for key in ("candidates", "recover"):
            if self.document.get_table(key):
                set_key(self.document.root, key, None)
                self.notices.append(f"[{key}] was for the previous question, and was removed.")

    def _remove_from_candidates(self, name: str) -> None:
        """Drop the node from plain formulas, and remove other entries that refer to it."""
        assert self.spec
        candidates, recover = map(self.document.get_table, ("candidates", "recover"))
        for key, entry in list(candidates.items()):
            references = self.spec.candidates[key].references if key in self.spec.candidates else ()
            if all(reference.name != name for reference in references):
                continue
            reduced = equations.NOISE
            if isinstance(entry, str):
                reduced = equations.remove_references(str(entry), name, self.dag.nodes, True)
            if reduced == equations.NOISE:
                del candidates[key]
                self.notices.append(f"The candidate {key} needed {name}, and was removed.")
            else:
                candidates[key] = create_item(reduced)
        for term in list(recover):
            if term == name or name in _collect_term_names(term):
                del recover[term]


def _collect_term_names(term: str) -> tuple[str, ...]:
    try:
        return collect_names(parse_expression(term))
    except TruedagError:
        return ()
