"""A job on a real local Dask cluster writes what a local job writes."""

import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from distributed import Client

from gpu_iforest import BackendError, DataWarning, InputError, WindowIsolationForest, backends
from gpu_iforest.detectors import Settings
from gpu_iforest.jobs import Cluster, ScoreOptions, fit_files, score_files
from gpu_iforest.tables import ReadOptions, writers
from gpu_iforest.tasks.score import cluster as clusters
from tests.pipeline.test_in_time import steady

ROWS = 6000


def readings(seed, faulty=True):
    """Faults straddle the row groups' edges, and one lasts for several pieces."""
    rng, row = np.random.default_rng(seed), np.arange(ROWS)
    flow, heat = rng.normal(size=(2, ROWS))
    if faulty:
        flow[((row + 4) % 250 < 9) & (row % 3 > 0) | (row > 2000) & (row < 4300)] = 40
        heat[::97] = np.nan
    times = np.datetime64("2025-01-01T00:00:00") + row
    return pa.table({"time": times, "pump": rng.choice(["a", "b"], ROWS), "flow": flow, "heat": heat})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    (folder / "in").mkdir()
    pq.write_table(readings(0, faulty=False), folder / "healthy.parquet")
    pq.write_table(readings(1), folder / "in/large.parquet", row_group_size=250)
    pa.csv.write_csv(readings(2), folder / "in/text.csv")
    pq.write_table(readings(3)[:0], folder / "in/none.parquet")
    for name, by in (("model", None), ("fleet", "pump")):
        fit_files(
            [folder / "healthy.parquet"],
            str(folder / f"{name}.npz"),
            Settings(n_estimators=8, random_state=0),
            ReadOptions(by=by),
            "numpy",
        )
    healthy = readings(0, faulty=False).select(["flow", "heat"])
    WindowIsolationForest(n_estimators=8, random_state=0).fit(healthy).save(folder / "window.npz")
    return folder


@pytest.fixture(scope="module")
def client():
    with clusters.local_cluster(2) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def score(folder, tmp_path, monkeypatch):
    """Runs a job from a folder that the workers are not in, and returns its summary and files."""
    monkeypatch.setattr(clusters, "PIECE_BYTES", 20_000)
    monkeypatch.setattr(writers, "_ROW_GROUP_ROWS", 1000)
    monkeypatch.chdir(folder)

    def run(cluster, inputs=("in",), model="model", output="out.csv", **options):
        place = tmp_path / ("local" if cluster is None else "cluster")
        place.mkdir(exist_ok=True)
        options |= {name: f"{place}/{options[name]}" for name in ("sensors", "report") if name in options}
        options = ScoreOptions(
            f"{place}/{output}",
            "numpy",
            events=f"{place}/events.csv",
            incidents=f"{place}/incidents.csv",
            **options,
        )
        summary = score_files(f"{model}.npz", inputs, options, cluster=cluster).to_dict()
        del summary["seconds"], summary["rows_per_second"]
        files = [path for path in place.rglob("*") if path.is_file() and path.parent.name != ".gpu-iforest"]
        return str(summary).replace(str(place), ""), {path.name: path.read_bytes() for path in files}

    return run


@pytest.mark.parametrize(
    "options",
    [
        {"min_run": 4, "explain": 2},
        {"output": "out/", "keep_features": True, "merge_gap": "2s"},
        {"output": "out.parquet", "inputs": ["in/large.parquet"], "model": "fleet", "merge_gap": "1"},
        {"output": "out.csv.gz", "only_anomalies": True, "threshold": 0.55},
        {"model": "window"},
        {"top": 700, "inputs": ["in/large.parquet", "healthy.parquet"]},
    ],
    ids=lambda options: ",".join(options),
)
def test_results_events_and_summary_are_a_local_jobs(client, score, options):
    assert score(Cluster(client), **options) == score(None, **options)
    assert not any(
        "gpu-iforest" in name
        for names in client.run(lambda dask_worker: list(dask_worker.plugins)).values()
        for name in names
    )


@pytest.mark.parametrize("output", ["out.csv", "out/"])
def test_severity_the_sensors_and_the_report_are_a_local_jobs(client, score, monkeypatch, output):
    monkeypatch.setattr("gpu_iforest.report.page.DRAWN", 1)  # drawing is the slow part
    options = {"model": "fleet", "output": output, "severity": True, "sensors": "s.csv", "report": "r.html"}
    (summary, files), local = score(Cluster(client), **options), score(None, **options)
    # Pieces are binned apart, so the charts may differ by a point.
    pages = [re.sub(rb'src="[^"]*"', b"", each.pop("r.html")) for each in (files, local[1])]
    assert (summary, files) == local and pages[0] == pages[1]
    assert b"read high" in pages[0] and b"Sensors against the reference" in pages[0]


def test_a_bad_input_fails_alone_and_resume_scores_only_that(client, score, tmp_path):
    late = tmp_path / "late.csv"
    late.write_text("flow,heat\n1,2\n3,x\n")
    options = {"inputs": ["in", late], "output": "out/", "resume": True}
    first = score(Cluster(client), **options)
    assert first == score(None, **options) and "'failed'" in first[0]
    late.write_text("flow,heat,anomaly_score\n1,2,3\n")
    with pytest.warns(DataWarning, match="input_anomaly_score"):
        second = score(Cluster(client), **options)
    with pytest.warns(DataWarning):
        assert second == score(None, **options) and second[0].count("'skipped'") == 3


def test_a_local_cluster_is_on_loopback_and_needs_its_key(client):
    processes = [psutil.Process(), *map(psutil.Process, client.run(os.getpid).values())]
    sockets = [socket for process in processes for socket in process.net_connections()]
    assert {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert client.scheduler.address.startswith("tls://")


def test_a_worker_killed_mid_job_loses_and_doubles_no_row(client, score, tmp_path):
    mark = tmp_path / "killed"

    def arm():
        """The first worker to score rows past the 3,000th is killed, with a piece half done."""
        from gpu_iforest.health.watch import Watch

        observe = Watch.observe

        def observe_or_die(watch, block):
            if block.readings.batches[0][1].rows[0] > 3000 and not mark.exists():
                mark.touch()
                psutil.Process().kill()
            return observe(watch, block)

        Watch.observe = observe_or_die

    client.run(arm)
    assert score(Cluster(client)) == score(None)
    assert mark.exists()


def test_what_cannot_be_distributed_is_refused_by_name(folder):
    for cluster, inputs, options, message in [
        (Cluster(workers=2), ["-"], ScoreOptions(), "--workers needs files"),
        (Cluster(devices="all"), [folder / "in"], ScoreOptions(backend="cpu"), "--backend cpu"),
        (Cluster(object()), [folder / "in"], ScoreOptions(), "give -o"),
    ]:
        with pytest.raises(InputError, match=message):
            score_files(folder / "model.npz", inputs, options, cluster=cluster)
    with pytest.raises(InputError, match="one of --scheduler"):
        Cluster(workers=2, devices="all")


def test_a_missing_extra_gives_its_command(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ImportError, match=r'pip install ".\[dask\]"'):
        score_files(folder / "model.npz", [folder / "in"], ScoreOptions(), cluster=Cluster(workers=1))


def test_each_worker_is_shown_one_gpu(client, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(BackendError):
        clusters.visible_gpus("all")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,GPU-7f")
    monkeypatch.setattr(backends, "require", lambda backend: None)
    monkeypatch.setattr(backends, "gpus", lambda: [SimpleNamespace(index=0), SimpleNamespace(index=1)])
    assert clusters.visible_gpus("1") == ["GPU-7f"]
    with pytest.raises(InputError, match="some of 0,1"):
        clusters.visible_gpus("2")
    client.wait_for_workers(2)
    client.register_plugin(clusters.OwnGpu(clusters.visible_gpus("all")))
    assert sorted(client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values()) == ["5", "GPU-7f"]


@pytest.mark.gpu
def test_every_gpu_gives_the_references_results(folder, tmp_path):
    if reason := backends.unusable("cuda"):
        pytest.skip(reason)
    for name, backend, cluster in (("gpus", "auto", Cluster(devices="all")), ("numpy", "numpy", None)):
        options = ScoreOptions(str(tmp_path / name), backend)
        score_files(folder / "model.npz", [folder / "in"], options, cluster=cluster)
    assert (tmp_path / "gpus").read_bytes() == (tmp_path / "numpy").read_bytes()


@pytest.mark.parametrize("machines, way", [(0, 1), (2, 1), (0, -1)])
def test_a_cut_among_workers_keeps_the_past(score, client, tmp_path, monkeypatch, machines, way):
    old, new = (str(tmp_path / f"{name}.parquet") for name in ("old", "new"))
    steady(1000, 0, machines).to_parquet(old)
    rows = steady(7000, 1, machines).drop(index=range(2990, 3000))
    rows[::way].to_parquet(new, index=False, row_group_size=100 * max(machines, 1))
    fit_files([old], tmp_path / "m.npz", Settings("auto", 9), ReadOptions(by="pump" if machines else None))
    monkeypatch.setattr(clusters, "PIECE_BYTES", Path(new).stat().st_size // 4)
    cuts, runs = [], clusters.Workers._cuts
    monkeypatch.setattr(clusters.Workers, "_cuts", lambda *given: cuts.extend(runs(*given)) or cuts)
    how = {"inputs": [new], "model": tmp_path / "m"}
    assert score(Cluster(client), **how) == score(None, **how)
    assert len(cuts) == (4 if way > 0 else 0)
