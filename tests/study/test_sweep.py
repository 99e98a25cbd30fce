import os
import signal
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pandas as pd
import pytest
from helpers.models import build_model

import truedag as td

GRID = {"n": [50, 100], "effect": [0, 0.5]}
COLLIDER = td.load("collider")


def test_each_cell_is_the_analysis_at_its_settings():
    sweep = COLLIDER.sweep(GRID, replicates=100)
    assert len(sweep.summary) == 8
    for settings, cell in sweep.cells:
        assert cell == COLLIDER.set(effect=settings["effect"]).analyze(settings["n"], 100)
    assert sweep.to_dict()["cells"][1]["settings"] == {"n": 50, "effect": 0.5}


def test_sweeping_a_hidden_confounder_traces_its_bias():
    nodes = {
        "u": {"equation": "normal()", "latent": True},
        "x": "u + normal()",
        "y": "k * u + normal()",
    }
    hidden = td.Model(nodes, params={"k": 0}, seed=1).ask("x", "y")
    assert list(hidden.sweep({"k": range(3)}).summary["limit"]) == pytest.approx([0, 0.5, 1])


def test_a_sweep_keeps_one_step():
    spread = td.Model({"x": "normal(0, sd)", "y": "x + normal()"}, params={"sd": 0.1}).ask("x", "y")
    truths = spread.sweep({"sd": [0.001, 0.1, 10]}, replicates=20).summary["truth"]
    assert list(truths) == pytest.approx([0.1] * 3)


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ({"efect": [1]}, "Did you mean effect"),
        ({"n": [10, 0]}, "n must be"),
        ({"n": []}, "list"),
    ],
)
def test_bad_settings_are_refused(vary, message):
    with pytest.raises(td.TruedagError, match=message):
        COLLIDER.sweep(vary)


def test_an_interrupted_sweep_resumes_with_the_seed_that_it_drew(tmp_path):
    unseeded = td.Model(**COLLIDER.to_dict() | {"seed": None, "replicates": 50})

    def raise_interrupt(fraction):
        if fraction > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        unseeded.sweep(GRID, checkpoint=tmp_path, progress=raise_interrupt)
    modification_times = {path: path.stat().st_mtime_ns for path in tmp_path.glob("cell-*")}
    assert len(modification_times) == 2
    resumed = unseeded.sweep(GRID, checkpoint=tmp_path)
    assert resumed == unseeded.sweep(GRID, seed=resumed.seed)
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}


def test_old_or_damaged_work_is_never_mixed_in(tmp_path):
    COLLIDER.sweep(GRID, replicates=50, checkpoint=tmp_path)
    next(tmp_path.glob("cell-*")).write_text("{")
    other = td.loads(td.examples()["collider"].replace("0.75 * vegetation", "vegetation"))
    for changed, keys in ((COLLIDER, {}), (COLLIDER, {"seed": 2}), (other, {})):
        fresh = changed.sweep(GRID, replicates=50, **keys)
        assert changed.sweep(GRID, replicates=50, checkpoint=tmp_path, **keys) == fresh


def test_a_checkpoint_refuses_a_python_function_by_name(tmp_path):
    own = COLLIDER.ask(candidates={"mine": lambda data: (0, 1)})
    with pytest.raises(td.TruedagError, match="candidate mine"):
        own.sweep(GRID, checkpoint=tmp_path)


def test_python_functions_reach_other_processes():
    nodes = {"x": "normal()", "y": lambda x, rng: rng.normal(x)}
    own = td.Model(nodes, seed=1, n=1000, replicates=600).ask("x", "y")
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        assert own.analyze(executor=pool) == own.analyze()


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="kills a process")
def test_a_cluster_that_loses_a_worker_gives_the_local_result():
    from distributed import Client, LocalCluster

    grid = {"n": range(1000, 1012)}
    cluster = LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    )
    with cluster, Client(cluster) as client:
        pids_to_kill = list(client.run(os.getpid).values())[:1]

        def kill_worker(fraction):
            if pids_to_kill:
                os.kill(pids_to_kill.pop(), signal.SIGKILL)

        executor = client.get_executor(pure=False)
        remote = COLLIDER.sweep(grid, executor=executor, progress=kill_worker)
    assert not pids_to_kill
    assert remote == COLLIDER.sweep(grid)


def test_tables_export_with_every_digit_and_users_text_stays_text(tmp_path):
    result = build_model("y = x + e").analyze(replicates=20, candidates={"=1+1": "y ~ x"})
    result.export(tmp_path / "t.parquet")
    result.export(tmp_path / "t.csv")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "t.parquet"), result.summary)
    row = pd.read_csv(tmp_path / "t.csv").iloc[0]
    assert (row["candidate"], row["estimate"]) == (
        "'=1+1",
        pytest.approx(result["=1+1"].estimate, rel=1e-14),
    )


def test_a_lost_scheduler_is_one_error_and_leaves_the_checkpoint_usable(tmp_path):
    import dask
    from distributed import Client, LocalCluster

    grid = {"n": range(1000, 1040)}
    # Closing the cluster waits this long for its scheduler.
    timeout = dask.config.set({"distributed.comm.timeouts.connect": "1s"})
    cluster = LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
    )
    with timeout, cluster, Client(cluster.scheduler_address, timeout=1) as client:

        def stop_scheduler(fraction):
            cluster.sync(cluster.scheduler.close)

        executor = client.get_executor(pure=False)
        with pytest.raises(td.TruedagError, match="lost its scheduler"):
            COLLIDER.sweep(
                grid,
                replicates=100,
                checkpoint=tmp_path,
                executor=executor,
                progress=stop_scheduler,
            )
    assert 0 < len([*tmp_path.glob("cell-*")]) < 40
    assert COLLIDER.sweep(grid, replicates=100, checkpoint=tmp_path) == COLLIDER.sweep(
        grid, replicates=100
    )


def test_a_param_that_nothing_uses_cannot_be_varied():
    model = build_model("y = x + e", params={"unused": 3})
    with pytest.raises(td.TruedagError, match="cannot vary unused"):
        model.sweep({"unused": [0.2, 2]})
