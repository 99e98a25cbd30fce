"""The command that serves the live page."""

import sys
import threading
from contextlib import suppress
from typing import Annotated
lazy import webbrowser

from typer import Option

from truedag.cli import options as o
from truedag.errors import escape_control_characters
lazy from truedag.explore.export import export_lesson
lazy from truedag.explore.server import serve_page


def explore(
    spec: o.SpecName = "collider",
    port: Annotated[
        int | None,
        Option(min=0, max=65535, metavar="P", help="By default 8642, or the next free one."),
    ] = None,
    browser: Annotated[bool, Option(help="Open the page, when run from a terminal.")] = True,
    export: Annotated[
        str | None,
        Option(metavar="FILE.html", help="Write the page as one file that works offline."),
    ] = None,
) -> None:
    """Serve a live page, with a graph to edit, nodes to click and sliders to move.

    Example: truedag explore collider
    """
    if export is not None:
        for limitation in export_lesson(spec, export):
            print(escape_control_characters(limitation), file=sys.stderr)
        return

    def announce_url(url: str) -> None:
        print(url, flush=True)
        print("The page is at that address, for this computer only. Ctrl-C stops.", file=sys.stderr)
        if browser and sys.stdout.isatty():
            threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()

    with suppress(KeyboardInterrupt):  # the normal way to stop the server
        serve_page(spec, port, announce_url)
