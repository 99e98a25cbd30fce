"""A spec's TOML as an editable document that keeps its comments, order and spacing."""

import re
import tomllib
from collections.abc import Callable, MutableMapping
from typing import Any

import tomlkit
from tomlkit.items import AbstractTable, Item, SingleKey, Table

from truedag.errors import TruedagError
from truedag.explore.editing.equations import rename_references
from truedag.spec.model import Spec
from truedag.spec.serialization import serialize_spec

type TomlTable = MutableMapping[str, Any]

# Keys whose values are node names, and keys whose values never refer to a node. Any other string
# is an expression.
_NAME_KEYS = frozenset(
    [
        "exposure",
        "outcome",
        "mediator",
        "measures",
        "competing",
        "onset",
        "instruments",
        "auxiliary",
    ]
)
_LITERAL_KEYS = frozenset(
    ["label", "per", "family", "link", "method", "effect", "scale", "summary", "control"]
)
_DAGITTY_COMMENT = re.compile(r'"(?:[^"\\]|\\.)*"|(?:#|//)([^\n]*)')


def is_empty_graph(text: str) -> bool:
    """Return whether `text` is valid TOML with an empty ``[nodes]`` table, or blank."""
    try:
        return tomllib.loads(text).get("nodes") == {} or not text.strip()
    except tomllib.TOMLDecodeError, RecursionError, ValueError:
        return False


def convert_to_toml(text: str, spec: Spec) -> str:
    """Return `text` if it is TOML; otherwise write out the graph's equations and its comments."""
    if spec.source_graph is None:
        return text
    document = tomlkit.parse(serialize_spec(spec))
    document.pop("description", None)  # which says that the graph has no equations
    comments = (match[1] for match in _DAGITTY_COMMENT.finditer(text) if match[1])
    header = "".join(f"# {' '.join(comment.split())}\n" for comment in comments)
    return header + tomlkit.dumps(document).lstrip()


class SpecDocument:
    """The TOML of a spec. As in a spec, the format's own keys match in any letter case.

    Parameters
    ----------
    text : str
        Valid TOML.
    """

    def __init__(self, text: str) -> None:
        self.root = tomlkit.parse(text.removeprefix("\ufeff").replace("\r\n", "\n").rstrip() + "\n")

    def serialize_text(self) -> str:
        """Return the TOML text."""
        return tomlkit.dumps(self.root).lstrip("\n")

    def get_table(self, key: str, create: bool = False) -> TomlTable:
        """Return a top-level table. A missing one is added if `create`, and otherwise detached."""
        key = match_key(self.root, key)
        if create and key not in self.root:
            self.root[key] = tomlkit.table()
        table: TomlTable = self.root.get(key, {})
        return table

    def get_node_key(self, name: str, key: str) -> Any:
        """Return the value of a node's key, or None."""
        entry = self._get_node_entry(name)
        if isinstance(entry, dict):
            return entry.get(match_key(entry, key))
        return entry if key == "equation" else None

    def set_node_key(self, name: str, key: str, value: Any) -> None:
        """Set a node's key, or remove it if `value` is None."""
        entry, nodes = self._get_node_entry(name), self.get_table("nodes")
        if isinstance(entry, dict):
            set_key(entry, key, value)
        elif key == "equation":
            nodes[name] = create_item(value)
        elif value is not None:
            nodes[name] = create_item({"equation": entry.unwrap(), key: value})

    def rename_variable(self, old_name: str, new_name: str) -> None:
        """Rename every reference to a variable, and its entry if it is a node."""

        def rename_value(key: str, value: str) -> str:
            if key in _NAME_KEYS:
                return new_name if value == old_name else value
            return value if key in _LITERAL_KEYS else rename_references(value, old_name, new_name)

        for table in map(self.get_table, ("nodes", "candidates", "do", "recover", "params")):
            for name, entry in list(table.items()):
                _map_strings(table, name, entry, "", rename_value)
        for key in ("question", "select"):
            key = match_key(self.root, key)
            _map_strings(self.root, key, self.root.get(key), "", rename_value)
        for term in list(recover := self.get_table("recover")):
            _rename_key(recover, term, rename_references(term, old_name, new_name))
        for table in map(self.get_table, ("nodes", "do")):
            _rename_key(table, old_name, new_name)

    def _get_node_entry(self, name: str) -> Any:
        if name not in (nodes := self.get_table("nodes")):
            message = f"{name} has no entry of its own under [nodes]"
            raise TruedagError(message, hint="If its name has a dot, put it in quotes.")
        return nodes[name]


def match_key(table: TomlTable, key: str) -> str:
    """Return the spelling of the lowercase `key` in `table`, or `key` if it is absent."""
    return next((other for other in table if other.lower() == key), key)


def set_key(table: TomlTable, key: str, value: Any) -> None:
    """Set one of the format's own keys, or remove it if `value` is None."""
    if value is None:
        table.pop(match_key(table, key), None)
    else:
        table[match_key(table, key)] = create_item(value)


def create_item(value: Any) -> Any:
    """Convert `value` to TOML: inline tables, integral numbers and unescaped quotes."""
    if isinstance(value, dict):
        pairs = (f"{tomlkit.key(k).as_string()} = {_format_item(v)}" for k, v in value.items())
        return tomlkit.value(f"{{ {', '.join(pairs)} }}")
    if isinstance(value, str) and '"' in value and "'" not in value and value.isprintable():
        return tomlkit.string(value, literal=True)
    is_integral = isinstance(value, float) and value.is_integer() and abs(value) < 1e15
    return int(value) if is_integral else value


def _format_item(value: Any) -> str:
    item: Item = tomlkit.item(create_item(value))
    return item.as_string()


def _map_strings(
    parent: Any, index: str | int, value: Any, key: str, function: Callable[[str, str], str]
) -> None:
    """Replace each string within `value`, which is ``parent[index]``, by ``function(key, it)``."""
    if isinstance(value, dict):
        for child_key, child in list(value.items()):
            _map_strings(value, child_key, child, child_key.lower(), function)
    elif isinstance(value, list):
        for position, child in enumerate(value):
            _map_strings(value, position, child, key, function)
    elif isinstance(value, str) and (replacement := function(key, str(value))) != value:
        parent[index] = create_item(replacement)


def _rename_key(table: TomlTable, old_key: str, new_key: str) -> None:
    """Rename a key without moving it. Only `serialize_text` may be called afterwards."""
    if old_key not in table or old_key == new_key:
        return
    body = table.value.body if isinstance(table, AbstractTable) else []
    indices = [index for index, (key, _) in enumerate(body) if key and key.key == old_key]
    if len(indices) != 1 or any(key and key.is_dotted() for key, _ in body):
        table[new_key] = table.pop(old_key)  # the entry is spread over several lines or tables
        return
    item = body[indices[0]][1]
    body[indices[0]] = (SingleKey(new_key), item)
    if isinstance(item, Table):
        item.invalidate_display_name()
