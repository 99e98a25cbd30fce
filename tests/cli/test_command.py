import dataclasses
import inspect
import io
import json
import os
import signal
import subprocess
import sys
import time
from collections import namedtuple

import numpy as np
import pandas as pd
import pytest

import truedag as td
from truedag.cli import app, main
from truedag.cli.question import QuestionOptions
from truedag.spec.schema import Document, QuestionTable

CommandResult = namedtuple("CommandResult", "status out err")
COMMAND = [sys.executable, "-m", "truedag"]


@pytest.fixture
def run_command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(arguments[0].split() + list(arguments[1:]))
        return CommandResult(stop.value.code, *capsys.readouterr())

    return run_command


def test_analyze_prints_the_truth_the_open_path_and_the_advice(run_command):
    status, out, err = run_command("analyze collider")
    assert (status, err) == (0, "")
    assert "Raising temperature by 1 raises vegetation by 0.750 (exact)." in out
    assert "opens temperature → pollinators ← vegetation" in out
    assert out.endswith("Use: vegetation ~ temperature\n")


def test_json_is_the_results_dictionary(run_command):
    actual = json.loads(run_command("analyze collider --json --n 50 --seed 3 --set effect=0.2").out)
    assert actual == td.load("collider").set(effect=0.2).analyze(50, seed=3).to_dict()
    assert {
        "format",
        "versions",
        "spec",
        "seed",
        "truth",
        "recommended",
        "recovery",
    } <= actual.keys()
    assert actual["candidates"][1]["flags"][0]["path"] == "temperature -> pollinators <- vegetation"


def test_strict_and_check_guard_a_plan(run_command):
    assert run_command("analyze collider --strict").status == 1
    assert (
        run_command("analyze collider --strict --candidate", "vegetation ~ temperature").status == 0
    )
    assert run_command("adjust confounder --check rainfall").status == 0
    assert run_command("adjust confounder --check", "").status == 1
    assert run_command("adjust measurement_error --check diet").status == 1
    assert run_command("adjust mediator --check fitness --effect direct").status == 0
    assert run_command("adjust ar_trend --check lag(rainfall,2),time").status == 0
    answer = json.loads(run_command("adjust confounder --json").out)
    assert answer.items() >= {"sets": [["rainfall"]], "capped": False, "valid": None}.items()


def test_sample_writes_the_same_data_everywhere(run_command):
    expected = td.load("m_bias").do(coffee=0.5).sample(20, latent=True)
    command = "sample m_bias --n 20 --do coffee=0.5 --latent"
    run_command(f"{command} -o d.parquet")
    printed = pd.read_csv(io.StringIO(run_command(command).out))
    for actual in (printed, pd.read_parquet("d.parquet")):
        pd.testing.assert_frame_equal(actual, expected, rtol=1e-14)


def test_convert_goes_both_ways(run_command):
    run_command("convert confounder -o g.dagitty")
    run_command("convert g.dagitty -o back.toml")
    assert td.load("back.toml").effect().value == 0.3
    assert run_command("analyze g.dagitty --strict --replicates 500 --seed 1").status == 0


@pytest.mark.parametrize(
    ("ending", "start"),
    [("svg", b"<"), ("png", b"\x89PNG"), ("pdf", b"%PDF"), ("dot", b"digraph")],
)
def test_draw_takes_the_format_from_the_extension(run_command, tmp_path, ending, start):
    assert run_command(f"draw collider --adjust pollinators -o g.{ending}").status == 0
    assert (tmp_path / f"g.{ending}").read_bytes().startswith(start)


def test_sweep_takes_lists_and_ranges(run_command):
    out = run_command(
        "sweep collider --vary n=20,30 --vary effect=0:0.3:0.1 --replicates 20 --json"
    ).out
    cells = [cell["settings"] for cell in json.loads(out)["cells"]]
    assert cells == [{"n": n, "effect": e} for n in (20, 30) for e in (0, 0.1, 0.2, 0.3)]


def test_power_saves_its_result(run_command):
    assert "95% interval" in run_command("power confounder --replicates 500 -o p.json").out
    assert td.load_result("p.json")["adjusted"].n == pytest.approx(93, abs=15)


def test_examples_can_be_copied(run_command):
    assert "collider " in run_command("examples").out
    assert td.loads(run_command("examples collider").out).to_dict() == td.load("collider").to_dict()


@pytest.mark.parametrize("name", [c.name or c.callback.__name__ for c in app.registered_commands])
def test_every_command_has_help(run_command, name):
    status, out, _ = run_command(f"{name} --help")
    assert (status, f"truedag {name}" in out) == (0, True)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("analyze colider", "Did you mean collider?"),
        ("analyze collider --set efect=1", "Did you mean effect?"),
        ("analyze collider --set effect=0,5", "decimal with a point"),
        ("analyze collider --set effect", "name=value"),
        ("analyze collider --n 0", "n must be"),
        ("analyze collider --replicates 99999999999", "replicates must be"),
        ("analyze collider --exposure temp", "temp is not a node"),
        ("analyze collider --report nowhere/r.html", "directory is missing"),
        ("analyze .", "cannot read"),
        ("sample collider --do effect=1", "changed with set"),
        ("sample collider -o d.xyz", ".csv"),
        ("sweep collider --vary n=1:10", "start:stop:step"),
        ("adjust collider --check bees", "bees"),
        ("examples colider", "Did you mean collider?"),
    ],
)
def test_bad_input_exits_with_2_and_a_hint(run_command, command, words):
    status, out, err = run_command(command)
    assert (status, out) == (2, "")
    assert words in err


def test_a_failed_run_leaves_the_old_file(run_command, tmp_path):
    (tmp_path / "d.csv").write_text("existing")
    assert run_command("sample collider -o d.csv --do temperature=log(normal())").status == 2
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("d.csv", "existing")]


def test_users_text_is_escaped_in_the_terminal(run_command, tmp_path):
    spec = td.examples()["collider"].replace("Pollinators are", "\\u001b[2J [bold]")
    (tmp_path / "s.toml").write_text(spec)
    assert run_command("analyze s.toml").out.startswith("\\x1b[2J [bold] a collider")


def test_the_main_job_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "analyze", "collider"]
    lines = subprocess.run(command, capture_output=True, check=True).stderr.decode().splitlines()
    loaded = {line.split("|")[-1].strip() for line in lines}
    assert "numpy" in loaded
    assert not loaded & {"pandas", "statsmodels", "scipy.stats", "matplotlib", "networkx"}


def test_a_closed_pipe_is_no_error():
    command = [*COMMAND, "sample", "collider", "--n", "200000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"temperature,vegetation,pollinators\n"
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_stops_a_sweep_and_keeps_its_finished_cells(tmp_path):
    sweep = "sweep collider --vary n=10,400000 --replicates 20000 --checkpoint"
    with subprocess.Popen([*COMMAND, *sweep.split(), tmp_path], stderr=subprocess.PIPE) as process:
        deadline = time.monotonic() + 60
        while not any(tmp_path.glob("cell-*")):
            assert process.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 130
        assert b"Traceback" not in process.stderr.read()


@pytest.mark.parametrize(
    ("command", "name"),
    [("convert", "a.toml"), ("convert", "a.txt"), ("draw", "a.dot"), ("analyze", "a.tsv")],
)
def test_no_command_writes_over_its_spec(run_command, tmp_path, command, name):
    text = "# notes\n" + td.examples()["collider"]
    (tmp_path / name).write_text(text)
    status, _, err = run_command(f"{command} {name} -o ./{name}")
    assert (status, (tmp_path / name).read_text()) == (2, text)
    assert "is an input" in err


def test_a_directory_or_a_read_only_file_is_refused_before_the_work(
    run_command, tmp_path, monkeypatch
):
    (tmp_path / "directory.csv").mkdir()
    (tmp_path / "kept.csv").write_text("kept")
    # Root may write to anything, whatever its mode.
    monkeypatch.setattr("os.access", lambda path, mode: mode != os.W_OK or "kept" not in str(path))
    for name, cause in (("directory.csv", "not a regular file"), ("kept.csv", "it is read-only")):
        status, out, err = run_command(f"analyze collider -o {name}")
        assert (status, out) == (2, "")
        assert cause in err


@pytest.mark.parametrize(
    "arguments", ["analyze collider -o r.csv", "sample collider --json -o r.csv", "schema"]
)
def test_a_closed_pipe_is_no_fault_and_loses_no_file(tmp_path, arguments):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        done = subprocess.run(
            [*COMMAND, *arguments.split()], stdout=closed, stderr=subprocess.PIPE, cwd=tmp_path
        )
    assert (done.returncode, done.stderr) == (141, b"")
    assert (tmp_path / "r.csv").exists() == ("-o" in arguments)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_one_line():
    with open("/dev/full", "wb") as full:
        done = subprocess.run([*COMMAND, "examples"], stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr.count(b"\n")) == (2, 1)


def test_counts_may_be_written_as_in_a_spec(run_command):
    assert (
        "10 data sets of 1,000 rows" in run_command("analyze collider --n 1e3 --replicates 1e1").out
    )
    assert "not an integer" in run_command("analyze collider --n 1,000").err


def test_backquotes_set_any_name(run_command):
    td.Model({"a=b": "normal()"}).save("odd.toml")
    assert run_command("sample odd.toml --n 1 --do `a=b`=7").out == "a=b\n7\n"


def test_help_needs_no_numpy():
    code = "import sys, truedag.cli; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_ctrl_c_within_a_lock_is_still_ctrl_c(run_command, monkeypatch):
    def raise_interrupt(spec):
        try:
            raise KeyboardInterrupt
        finally:
            raise RuntimeError("release unlocked lock")

    monkeypatch.setattr(td, "load", raise_interrupt)
    monkeypatch.setattr("os._exit", sys.exit)
    assert run_command("analyze collider").status == 130


def test_each_student_gets_a_data_set_whose_answer_is_in_the_key(run_command, tmp_path):
    assert run_command("sample confounder --datasets 12 --seed 5 -o class").status == 0
    key = pd.read_csv("class/answer_key.csv").set_index(["file", "candidate"])
    files = sorted(path.name for path in (tmp_path / "class").glob("data_*"))
    assert files == [f"data_{number:02}.csv" for number in range(1, 13)]
    assert key["estimate"].is_unique
    for name in files:
        data = pd.read_csv(f"class/{name}")
        design = np.column_stack([data["fertiliser"], data["rainfall"], np.ones(len(data))])
        slope = np.linalg.lstsq(design, data["yield"])[0][0]
        answer = key.loc[name, "adjusted"]
        assert (answer["estimate"], answer["truth"]) == pytest.approx((slope, 0.3), abs=1e-4)
        assert answer["verdict"] == "sound"
    assert "not an empty directory" in run_command("sample confounder --datasets 2 -o class").err


@pytest.mark.skipif(sys.platform == "win32", reason="closes a file descriptor in the child")
def test_a_closed_standard_output_is_one_line(tmp_path):
    def run_closed(*arguments):
        return subprocess.run(
            [*COMMAND, *arguments], stderr=subprocess.PIPE, preexec_fn=lambda: os.close(1)
        )

    done = run_closed("sample", "collider")
    assert (done.returncode, done.stderr) == (2, b"error: standard output is closed\n")
    assert run_closed("sample", "collider", "-o", tmp_path / "d.csv").returncode == 0


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGTERM")
def test_sigterm_while_writing_leaves_no_temporary_directory(tmp_path):
    arguments = ["sample", "collider", "--n", "5e6", "-o", tmp_path / "d.csv"]
    with subprocess.Popen([*COMMAND, *arguments]) as process:
        deadline = time.monotonic() + 120
        while not any(tmp_path.glob(".truedag-*/d.csv")):
            assert process.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.01)
        process.terminate()
        assert process.wait(60) == 143
    assert not any(tmp_path.iterdir())


def test_every_question_key_is_an_option_and_a_keyword():
    keys = {*QuestionTable.model_fields}
    assert keys == {field.name for field in dataclasses.fields(QuestionOptions)}
    for name in ("ask", "effect", "adjust", "analyze", "sweep", "power", "fit"):
        assert keys <= inspect.signature(getattr(td.Model, name)).parameters.keys()
    assert {*Document.model_fields} == {*inspect.signature(td.Model).parameters}
