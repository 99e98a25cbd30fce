"""The live page in Chromium: from an action to the painted result. No response is cached."""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import Result

import truedag as td

UPDATE_BUDGET_SECONDS, FIRST_PAINT_BUDGET_SECONDS, EXPORT_BUDGET_SECONDS = 0.1, 0.15, 10
# Lessons that least squares alone answers, each with a node to click.
CLICKED_NODES = {"collider": "pollinators", "m_bias": "clubs", "table_2": "age"}

# Performs each action, and returns the seconds until the frame that shows its first result.
MEASURE_ACTIONS = """async (actions) => {
    const seconds = [];
    for (const [kind, name] of actions) {
        const drawn = new Promise((resolve) => {
            const observer = new MutationObserver(() => resolve(observer.disconnect()));
            observer.observe(document.querySelector("#panels"), {childList: true});
        });
        const start = performance.now();
        if (kind === "open") location.hash = name;
        if (kind === "click") {
            const node = document.querySelector(`.node[data-name=${name}]`);
            node.dispatchEvent(new Event("click", {bubbles: true}));
        }
        if (kind === "slide") {
            const slider = document.querySelectorAll("input[type=range]")[1];
            slider.stepDown();
            slider.dispatchEvent(new Event("input"));
        }
        await drawn;
        while (!document.querySelector("#panels table")) await new Promise(requestAnimationFrame);
        await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
        seconds.push((performance.now() - start) / 1000);
    }
    return seconds;
}"""


def measure_first_paints(page):
    names = list(td.examples())
    seconds = page.evaluate(MEASURE_ACTIONS, [("open", name) for name in names])
    ranked = sorted(zip(seconds, names, strict=True), reverse=True)
    rows = [(statistics.median(seconds), f"the median of {len(names)} lessons"), *ranked[:3]]
    for value, name in rows:
        workload = f"live page: opening to first paint, {name}"
        yield Result(workload, "a budget of 150 ms", value, FIRST_PAINT_BUDGET_SECONDS, 1, "update")


def measure_updates(page):
    for name, node in CLICKED_NODES.items():
        actions = [("open", name), *[("slide", ""), ("click", node)] * 8]
        seconds = page.evaluate(MEASURE_ACTIONS, actions)
        for action, values in (("slider", seconds[1::2]), ("click", seconds[2::2])):
            workload, median = f"live page, {name}: {action} to paint", statistics.median(values)
            yield Result(workload, "a budget of 100 ms", median, UPDATE_BUDGET_SECONDS, 1, "update")


def measure_export(command):
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        arguments = ["table_2", "--export", Path(directory, "lesson.html")]
        subprocess.run([*command, *arguments], check=True, capture_output=True)
        seconds = time.perf_counter() - start
    return Result("export table_2", "a budget of 10 s", seconds, EXPORT_BUDGET_SECONDS, 1, "file")


def run():
    from playwright.sync_api import sync_playwright

    names = ("chromium", "chromium-browser", "google-chrome")
    chromium = next(filter(None, map(shutil.which, names)), None)
    if chromium is None:
        return []
    command = [sys.executable, "-m", "truedag", "explore"]
    with (
        tempfile.TemporaryDirectory() as directory,
        sync_playwright() as driver,
    ):
        # The server caches the spec that it starts with, so that must not be a lesson.
        (spec := Path(directory, "start.dagitty")).write_text("dag { x [e] y [o] x -> y }")
        arguments = [spec, "--port", "0"]
        with subprocess.Popen([*command, *arguments], stdout=subprocess.PIPE, text=True) as server:
            try:
                page = driver.chromium.launch(executable_path=chromium).new_page()
                page.goto(server.stdout.readline().strip())
                page.wait_for_selector("#results[aria-busy=false]")
                results = [*measure_first_paints(page), *measure_updates(page)]
            finally:
                server.terminate()
    return [*results, measure_export(command)]


if __name__ == "__main__":
    for result in run():
        print(f"{result.ours * 1000:6.0f} ms  {result.workload}")
