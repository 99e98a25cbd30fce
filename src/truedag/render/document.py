"""HTML from plain blocks: a whole document for a report, or a fragment for a notebook.

A block is a string (a paragraph for each line), a `Table`, or one of the classes here. All text
is escaped, and images are embedded, so that the result needs no other file and runs no script.
"""

import base64
import io
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import jinja2
from markupsafe import Markup, escape
lazy import matplotlib
lazy from matplotlib.figure import Figure

from truedag.errors import escape_control_characters
from truedag.render.tables import FAULT_SYMBOL, SOUND_SYMBOL, UNKNOWN_SYMBOL, Page, Table
from truedag.version import VERSION

# matplotlib reads its SVG settings from global state alone.
_SVG_SETTINGS_LOCK = threading.Lock()
_MAX_UNBROKEN_LENGTH = 20


@dataclass(frozen=True)
class Image:
    """An embedded SVG image."""

    svg: bytes
    description: str  # the alt text
    caption: str = ""

    @classmethod
    def from_figure(cls, figure: Figure, caption: str = "") -> Image:
        """Convert `figure` to deterministic SVG whose text elements remain text."""
        svg = io.BytesIO()
        with (
            _SVG_SETTINGS_LOCK,
            matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "truedag"}),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
            figure.savefig(svg, format="svg", dpi=200, metadata={"Date": None, "Creator": None})
        headings = (text.get_text().replace(r"\$", "$") for text in figure.texts)
        return cls(svg.getvalue(), " ".join(". ".join(headings).split()) or caption, caption)

    @property
    def uri(self) -> str:
        """The image as a data URI."""
        return f"data:image/svg+xml;base64,{base64.b64encode(self.svg).decode()}"


@dataclass(frozen=True)
class Code:
    """Preformatted text: a formula, a command or a spec."""

    text: str


@dataclass(frozen=True)
class Definitions:
    """Rows of a name, its equation and an annotation, which may be empty."""

    rows: Sequence[tuple[str, str, str]]


@dataclass(frozen=True)
class Callout:
    """A highlighted sentence."""

    text: str


@dataclass(frozen=True)
class Aside:
    """A secondary paragraph in a smaller font."""

    text: str


@dataclass(frozen=True)
class Card:
    """One candidate: its status symbol, name and verdict, with `blocks` beside its graph."""

    symbol: str
    name: str
    verdict: str
    blocks: Sequence[Block]
    image: Image | None = None


@dataclass(frozen=True)
class Section:
    """Blocks under a heading."""

    heading: str
    blocks: Sequence[Block]


type Block = str | Table | Image | Code | Definitions | Callout | Aside | Card | Section


def render_document(page: Page, extra_blocks: Sequence[Block] = ()) -> str:
    """Render `page` and then `extra_blocks` as a self-contained HTML document."""
    return _render_template("report.html", page, extra_blocks, max_rows=2000)


def render_fragment(page: Page, extra_blocks: Sequence[Block] = ()) -> str:
    """Render one element for a notebook, with scoped styles that inherit the host's colors."""
    return _render_template("fragment.html", page, extra_blocks, max_rows=200)


def _render_template(
    template: str, page: Page, extra_blocks: Sequence[Block], max_rows: int
) -> str:
    return (
        _load_templates()
        .get_template(template)
        .render(page=page, blocks=[*page.blocks, *extra_blocks], max_rows=max_rows)
    )


def _add_word_breaks(text: str) -> Markup:
    """Escape `text`, and let a long snake_case name wrap after its underscores."""
    html = escape(escape_control_characters(text))
    return html.replace("_", Markup("_<wbr>")) if len(text) > _MAX_UNBROKEN_LENGTH else html


@cache
def _load_templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("truedag.render"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: escape_control_characters(value) if type(value) is str else value,
    )
    templates.filters["kind"] = lambda block: type(block).__name__
    templates.filters["add_word_breaks"] = _add_word_breaks
    templates.globals["version"] = VERSION
    templates.globals["status_classes"] = {
        SOUND_SYMBOL: "sound",
        FAULT_SYMBOL: "faulty",
        UNKNOWN_SYMBOL: "unknown",
    }
    return templates
