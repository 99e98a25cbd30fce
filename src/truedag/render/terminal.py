"""Pages on a terminal. Users' text is never read as markup or as control codes."""

import io
import textwrap

from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from truedag.errors import escape_control_characters
from truedag.render.tables import FAULT_SYMBOL, SOUND_SYMBOL, UNKNOWN_SYMBOL, Page, Table

_STYLES = {SOUND_SYMBOL: "bold blue", FAULT_SYMBOL: "bold red", UNKNOWN_SYMBOL: "bold yellow"}
_PROSE_WIDTH = 100
_UNLIMITED_WIDTH = 100_000  # a table is never cut to fit, as that could cut a number


def print_page(page: Page, console: Console | None = None) -> None:
    """Print `page` to `console`, by default standard output. Tables are never wrapped."""
    console = console or Console()
    width = min(console.width, _PROSE_WIDTH) if console.is_terminal else _PROSE_WIDTH
    heading = Text.assemble(
        (escape_control_characters(page.title), "bold"), "    ", (page.subtitle, "dim")
    )
    console.print(heading, soft_wrap=True)
    for index, block in enumerate(page.blocks):
        if index or isinstance(block, Table):
            console.print()
        lines = (
            _render_table_lines(block, console)
            if isinstance(block, Table)
            else _wrap_paragraphs(block, width)
        )
        console.print(Text("\n").join(lines), soft_wrap=True)


def render_text(page: Page) -> str:
    """Render `page` as plain text."""
    buffer = io.StringIO()
    print_page(
        page, Console(file=buffer, force_terminal=False, force_jupyter=False, color_system=None)
    )
    return buffer.getvalue().rstrip("\n")


def _wrap_paragraphs(paragraphs: str, width: int) -> list[Text]:
    wrapper = textwrap.TextWrapper(
        width, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False
    )
    return [Text(wrapper.fill(line)) for line in escape_control_characters(paragraphs).split("\n")]


def _render_table_lines(table: Table, console: Console) -> list[Text]:
    grid = RichTable(box=None, pad_edge=False, header_style="dim")
    for title, numeric in zip(table.titles, table.is_numeric, strict=True):
        grid.add_column(
            Text(escape_control_characters(title)),
            justify="right" if numeric else "left",
            no_wrap=True,
        )
    for row in table.rows:
        grid.add_row(
            *(Text(escape_control_characters(cell), _STYLES.get(cell, "")) for cell in row)
        )
    lines = []
    for segments in console.render_lines(
        grid, console.options.update_width(_UNLIMITED_WIDTH), pad=False
    ):
        lines.append(Text.assemble(*((part.text, part.style or "") for part in segments)))
        lines[-1].rstrip()
    return lines
