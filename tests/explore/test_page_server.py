"""The command and its server, over real connections to a port of the test's own."""

import asyncio
import json
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

import truedag as td
from truedag.cli import main
from truedag.explore import worker_pool
from truedag.explore.requests import Request

COLLIDER = td.examples()["collider"]
BODY = json.dumps({"text": COLLIDER, "replicates": 20})
# Its first batch alone takes minutes, so there is no point at which it could give up.
ENDLESS = COLLIDER + (
    'slow = { formula = "vegetation ~ temperature + pollinators", method = "horseshoe", '
    "draws = 100000, chains = 8 }"
)


def send_request(address, path, body=None, **headers):
    """As the page itself would, but for `headers`. None leaves one out."""
    location = urlsplit(address).netloc
    headers = {"Host": location, "Origin": f"http://{location}", **headers}
    connection = HTTPConnection(location, timeout=30)
    sent = {name.replace("_", "-"): value for name, value in headers.items() if value is not None}
    connection.request("POST" if body else "GET", path, body, sent)
    with connection.getresponse() as response:
        result = response.status, response.read().decode(), response.headers
    connection.close()
    return result


def test_it_answers_its_own_page(address):
    assert address.startswith("http://127.0.0.1:")
    status, body, _ = send_request(address, "/api/analysis", BODY)
    assert (status, json.loads(body)["replicates"]) == (200, 20)
    tunnel = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    assert send_request(address, "/api/analysis", BODY, **tunnel)[0] == 200
    status, _, headers = send_request(address, "/", Origin=None, Sec_Fetch_Site="cross-site")
    assert status == 200
    assert "default-src 'none'" in headers["Content-Security-Policy"]


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.example", "Origin": "http://other.example"},
        {"Host": "localhost.other.example", "Origin": "http://localhost.other.example"},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Origin": None, "Sec_Fetch_Site": "cross-site"},
        {"Origin": None, "Sec_Fetch_Site": "same-site"},
    ],
)
def test_it_refuses_other_pages(address, headers):
    assert send_request(address, "/api/analysis", BODY, **headers)[0] == 403
    assert send_request(address, "/api/start", **headers)[0] == 403


def test_a_job_needs_an_origin(address):
    assert send_request(address, "/api/analysis", BODY, Origin=None)[0] == 403


@pytest.mark.parametrize("path", ["/../app.py", "/%2e%2e/app.py", "/app.py", "/page/main.js"])
def test_it_serves_no_other_file(address, path):
    assert send_request(address, path)[0] == 404


@pytest.mark.parametrize(
    "body", ["{", "[]", '{"text": 1}', '{"text": "", "path": "a"}', '{"text": "", "n": NaN}']
)
def test_a_malformed_request_is_refused(address, body):
    assert send_request(address, "/api/analysis", body)[0] == 400


def test_a_long_request_is_refused(address):
    assert send_request(address, "/api/outline", json.dumps({"text": "#" * 500_000}))[0] == 413


def test_each_of_many_requests_gets_its_own_answer(address):
    def request_row_count(n):
        body = json.dumps({"text": COLLIDER, "replicates": 20, "n": n})
        return json.loads(send_request(address, "/api/analysis", body)[1])["n"]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(request_row_count, range(20, 32))) == list(range(20, 32))


def test_a_job_that_is_timed_out_or_cancelled_frees_its_worker(monkeypatch):
    monkeypatch.setattr(worker_pool, "_WORKER_COUNT", 1)
    monkeypatch.setattr(worker_pool, "_CANCEL_TIMEOUT_SECONDS", 1.0)

    async def run_scenario():
        pool = worker_pool.WorkerPool()
        await pool.start_workers()
        try:
            job = asyncio.create_task(pool.run_job("analysis", Request(text=COLLIDER, n=100_000)))
            await asyncio.sleep(0)  # the task sends its job, and then waits for the response
            assert pool._idle_workers.empty()
            assert job.cancel()
            after_cancel = await pool.run_job(
                "analysis", Request(text=COLLIDER, n=21, replicates=2)
            )
            with monkeypatch.context() as patch:
                patch.setattr(worker_pool, "TIMEOUT_SECONDS", 0.2)
                with pytest.raises(td.TruedagError, match=r"limit of 0\.2 seconds"):
                    await pool.run_job("analysis", Request(text=ENDLESS))
            after_timeout = await pool.run_job(
                "analysis", Request(text=COLLIDER, n=22, replicates=2)
            )
            return json.loads(after_cancel)["n"], json.loads(after_timeout)["n"]
        finally:
            await pool.stop_workers()

    # On a thread, since a browser that another module left open may hold this one's event loop.
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(asyncio.run, run_scenario()).result() == (21, 22)


@pytest.mark.skipif(sys.platform == "win32", reason="signals a process group")
def test_ctrl_c_ends_it_cleanly_in_the_middle_of_a_job(start_server, tmp_path):
    path = tmp_path / "mine.txt"
    path.write_text("dag { a -> b }")
    with start_server(path) as (process, address), ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(send_request, address, "/api/analysis", json.dumps({"text": ENDLESS}))
        start = json.loads(send_request(address, "/api/start")[1])
        assert start["spec"] == {"name": "mine", "text": "dag { a -> b }"}
        with pytest.raises(TimeoutError):
            waiting.result(0.3)
        os.killpg(process.pid, signal.SIGINT)
        # The workers share this pipe, so it ends only when they have too.
        _, errors = process.communicate(timeout=10)
        assert (process.returncode, len(errors.splitlines())) == (0, 1)
        assert "errors" in waiting.result()[1]


def run_invalid_command(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["explore", *map(str, arguments)])
    assert stop.value.code == 2
    return capsys.readouterr().err


def test_a_port_in_use_is_bad_input(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"cannot listen on port {port}" in run_invalid_command(
            capsys, "collider", "--port", port
        )


def test_a_bad_spec_is_refused_before_anything_starts(capsys, tmp_path):
    assert "Did you mean collider?" in run_invalid_command(capsys, "colider")
    (tmp_path / "bad.toml").write_text('[nodes]\nx = "z"')
    assert "bad.toml, line 2" in run_invalid_command(capsys, tmp_path / "bad.toml")
