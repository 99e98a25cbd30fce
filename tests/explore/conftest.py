import subprocess
import sys
from contextlib import contextmanager

import pytest

import truedag as td
from truedag.explore import export


@contextmanager
def _start_server(*arguments):
    """The real command, in a process group of its own as in a terminal, and the page's address."""
    command = [sys.executable, "-m", "truedag", "explore", "--port", "0", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            if process.poll() is None:
                process.terminate()


@pytest.fixture(scope="session")
def start_server():
    return _start_server


@pytest.fixture(scope="session")
def address():
    with _start_server("collider") as (process, url):
        assert url, process.stderr.read()
        yield url


MARKUP = "</script><img src=x onerror=alert(1)><b id=made>"


@pytest.fixture(scope="session")
def exported_lesson(tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    text = (
        td.examples()["collider"]
        .replace("Pollinators are a collider", MARKUP)
        .replace(
            'temperature = "normal(0, 1)"',
            f'temperature = {{ equation = "normal(0, 1)", label = "{MARKUP}" }}',
        )
    )
    (directory / "lesson.toml").write_text(text, "utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(export, "_TIME_BUDGET", 0)
        patch.setattr(export, "_EXERCISE_COUNTS", {4: 1, 5: 2})
        export.export_lesson(str(directory / "lesson.toml"), str(directory / "lesson.html"))
    return directory / "lesson.html"
