"""The page's static files, and a bundle of results, inlined into one HTML document."""

import base64
import gzip
import hashlib
import json
import re
from importlib.resources import files as package_files


def compress_json(value: object) -> str:
    """Encode `value` as base64, so that no text of the user's is ever parsed as HTML."""
    data = json.dumps(value, allow_nan=False, separators=(",", ":")).encode()
    return base64.b64encode(gzip.compress(data, 6, mtime=0)).decode()


def render_standalone_page(bundle: str) -> str:
    """Inline the live page's own files. An import map gives each module a data URL."""
    directory = package_files("truedag.explore") / "page"

    def encode_data_url(name: str, media_type: str) -> str:
        # A module at a data URL cannot resolve a relative specifier.
        source = re.sub(r'from "\./', 'from "', (directory / name).read_text("utf-8"))
        return (
            f"data:{media_type};charset=utf-8;base64,{base64.b64encode(source.encode()).decode()}"
        )

    names = sorted(file.name for file in directory.iterdir() if file.name.endswith(".js"))
    modules = {name: encode_data_url(name, "text/javascript") for name in names}
    import_map = json.dumps({"imports": modules})
    digest = base64.b64encode(hashlib.sha256(import_map.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; script-src data: 'sha256-{digest}'; style-src data:; img-src data:"
    )
    html = re.sub(
        r'href="(\w+\.(css|svg))"',
        lambda m: (
            f'href="{encode_data_url(m[1], "text/css" if m[2] == "css" else "image/svg+xml")}"'
        ),
        (directory / "index.html").read_text("utf-8"),
    )
    return html.replace(
        '<script type="module" src="main.js"></script>',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        f'<script type="importmap">{import_map}</script>\n'
        f'<script type="text/plain" id="bundle">{bundle}</script>\n'
        f'<script type="module" src="{modules["main.js"]}"></script>',
    )
