"""A smoke test in Firefox. Playwright needs a patched build, so this speaks WebDriver BiDi."""

import itertools
import json
import shutil
import subprocess
import time

import pytest

connect = pytest.importorskip("websockets.sync.client").connect

TIMEOUT_SECONDS = 60
VERDICT = "document.querySelector('#verdict-word')?.textContent"


class FirefoxTab:
    def __init__(self, socket):
        self.socket, self.command_ids = socket, itertools.count()
        self.send_command("session.new", capabilities={})
        self.context = self.send_command("browsingContext.create", type="tab")["context"]

    def send_command(self, method, **params):
        self.socket.send(
            json.dumps({"id": next(self.command_ids), "method": method, "params": params})
        )
        response = json.loads(self.socket.recv(TIMEOUT_SECONDS))
        assert response["type"] == "success", response
        return response["result"]

    def open_url(self, url):
        self.send_command(
            "browsingContext.navigate", context=self.context, url=url, wait="complete"
        )

    def evaluate_script(self, expression):
        arguments = {"target": {"context": self.context}, "awaitPromise": False}
        return self.send_command("script.evaluate", expression=expression, **arguments)["result"]

    def wait_for_value(self, expression, expected):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while (actual := self.evaluate_script(expression).get("value")) != expected:
            assert time.monotonic() < deadline, (expression, actual)
            time.sleep(0.05)

    def click_element(self, selector):
        element = self.evaluate_script(f"document.querySelector({selector!r})")
        origin = {"type": "element", "element": {"sharedId": element["sharedId"]}}
        actions = [
            {"type": "pointerMove", "x": 0, "y": 0, "origin": origin},
            {"type": "pointerDown", "button": 0},
            {"type": "pointerUp", "button": 0},
        ]
        source = {"type": "pointer", "id": "mouse", "actions": actions}
        self.send_command("input.performActions", context=self.context, actions=[source])


@pytest.fixture
def tab(tmp_path):
    path = shutil.which("firefox-esr") or shutil.which("firefox")
    if path is None:
        pytest.skip("needs Firefox on the PATH")
    command = [path, "--headless", "--profile", tmp_path, "--remote-debugging-port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line.split()[-1] for line in process.stderr if "ws://" in line)
            with connect(f"{url}/session", proxy=None, open_timeout=TIMEOUT_SECONDS) as socket:
                yield FirefoxTab(socket)
        finally:
            process.terminate()


def test_the_export_and_the_editor_work_in_firefox(tab, address, exported_lesson):
    for url in (exported_lesson.as_uri(), address):
        tab.open_url(url)
        tab.wait_for_value(VERDICT, "sound")
        tab.click_element(".node[data-name=pollinators]")
        tab.wait_for_value(VERDICT, "collider")
    tab.click_element("#edit-graph")
    tab.click_element("#add-node")
    tab.wait_for_value("document.querySelectorAll('.node').length", 4)
