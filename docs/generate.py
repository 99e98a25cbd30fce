"""Run the manual's examples, and write their real output, tables and figures into it.

    python docs/generate.py [PAGE...]

A page's blocks run in order, in a directory that holds only `dags`:

- `toml` is loaded as a spec, and saved first if it opens with `# name.toml`;
- `python` is executed, in one namespace;
- in `sh`, each truedag command must succeed;
- in `console`, the command after `$` runs, and the rest is replaced by what it printed.

`<!-- table: NAME -->` is followed by `tabulate_NAME` of `tables.py`. A link to `figures/FILE` gets
the file that the examples wrote or else, for an SVG, with the bundled example's graph.
"""

import contextlib
import io
import re
import runpy
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import truedag as td
from truedag.cli import main

DOCS = Path(__file__).resolve().parent
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
TABLES = runpy.run_path(DOCS / "tables.py")
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
TABLE = re.compile(r"^(<!-- table: (\w+) -->\n)(?:\|.*\n)*", re.MULTILINE)


def run_command(line):
    """The exit status of one line of shell, and what it printed."""
    words, printed = shlex.split(line, comments=True)[1:], io.TextIOWrapper(io.BytesIO())
    target = words[-1] if words[-2:-1] == [">"] else None
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        try:
            main(words[:-2] if target else words)
        except SystemExit as stop:
            status = stop.code
    printed.flush()
    if target:
        Path(target).write_bytes(printed.buffer.getvalue())
    return status, printed.buffer.getvalue().decode()


def run_block(language, code, namespace):
    """The block as it should stand in the page."""
    if language == "python":
        exec(code, namespace)
    elif language == "console":
        line = code.partition("\n")[0]
        return f"{line}\n{run_command(line.removeprefix('$ '))[1]}"
    elif language == "toml":
        if name := re.match(r"# (\S+\.toml)\n", code):
            Path(name[1]).write_text(code, "utf-8")
        td.loads(code)
    elif language == "sh":
        for line in re.findall(r"(?:^|&& )(truedag (?!explore).*)", code, re.MULTILINE):
            status, printed = run_command(line)
            assert status == 0, f"{line}\n{printed}"
    return code


def regenerate_page(page, figures):
    """The page's text as the program now makes it. Its figures go to the directory `figures`."""
    text, namespace = page.read_text("utf-8"), {"__name__": "manual"}
    text = TABLE.sub(lambda m: m[1] + format_markdown_table(TABLES[f"tabulate_{m[2]}"]()), text)
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        shutil.copytree(DOCS.parent / "dags", "dags")
        text = BLOCK.sub(lambda m: f"```{m[1]}\n{run_block(m[1], m[2], namespace)}```", text)
        for name in map(Path, re.findall(r"\((?:docs/)?figures/([^)]+)\)", text)):
            if not name.exists():
                td.load(name.stem).draw(name)
            shutil.copy(name, figures)
    return text


def format_markdown_table(rows):
    heading, *body = ([cell.replace("|", "\\|") for cell in row] for row in rows)
    return "".join(f"| {' | '.join(row)} |\n" for row in (heading, ["---"] * len(heading), *body))


if __name__ == "__main__":
    for page in map(Path, sys.argv[1:] or PAGES):
        page.write_text(regenerate_page(page, DOCS / "figures"), "utf-8")
    (DOCS / "spec.schema.json").write_text(run_command("truedag schema")[1], "utf-8")
