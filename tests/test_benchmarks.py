"""The benchmark command, at tiny sizes."""

import csv
import importlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
OPTIONAL = "jax matplotlib numba pandas polars_ds psutil sklearn statsmodels torch"
# The peers change their libraries' global settings, so the command gets a process of its own.
LAUNCHER = """
import pathlib, sys
sys.modules.update(dict.fromkeys({hidden}))
from benchmarks import command, report
report.RESULTS = pathlib.Path({folder!r})
sys.exit(command.main({words}))
"""


@pytest.fixture
def run(tmp_path):
    """Run the command with only the named optional packages, and return its CSV's rows."""

    def run(line, *more, packages=(), hidden=(), status=0):
        for package in packages:
            pytest.importorskip(package)
        table = tmp_path / "table.csv"
        script = LAUNCHER.format(
            hidden=[*set(OPTIONAL.split()) - set(packages), *hidden],
            folder=str(tmp_path),
            words=[*line.split(), *more, "--once", "--csv", str(table)],
        )
        done = subprocess.run(
            [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        if status:
            return done.stderr
        rows = list(csv.DictReader(table.read_text("utf-8").splitlines()))
        assert [row for row in rows if row["failed"] != "False"] == []
        return rows

    return run


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: importlib.import_module(f"benchmarks.{name}")


@pytest.mark.parametrize(
    "options", ["--data skewed", "--batch 3 --data correlated --dtype float32"]
)
def test_a_sweep_of_sizes_needs_only_gramfit(run, tmp_path, options):
    rows = run(f"--rows 200 --features 1,3 --degree 1,2 {options}")
    ours = [row["job"] for row in rows if row["by"] == "gramfit on numpy"]
    assert ours == ["normalize"] * 2 + ["descent"] * 2 + ["fit"] * 4 + ["predict"] * 4
    assert all(float(row["rows_per_second"]) > 0 for row in rows)
    assert "Gram matrix" in (tmp_path / "own-sizes.md").read_text("utf-8")


@pytest.mark.parametrize("line", ["--rows 100", "targets -k groups --shrink 1000"])
def test_charts(run, tmp_path, line):
    run(line, "--chart", str(tmp_path / "chart.png"), packages=["matplotlib"])
    assert (tmp_path / "chart.png").stat().st_size > 5000


def test_the_gpu_benchmarks_rehearse_on_the_cpu(run, tmp_path):
    rows = run("gpu --rehearse", packages=["torch", "jax"])
    assert {"jax.jit(vmap)", "cuML's algorithm", "torch index_add_"} <= {row["by"] for row in rows}
    assert max(float(row["error"]) for row in rows if row["job"] == "wampler1") < 1e-13
    assert "says nothing of a GPU" in (tmp_path / "gpu-rehearsal.md").read_text("utf-8")


def test_the_gpu_selection_fails_with_no_gpu(run):
    assert "CuPy finds no GPU" in run("gpu", hidden=["cupy"], status=2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "give --rows"),
        ("--rows 10,x", "'x' is not a whole number"),
        ("--rows 10 --degree 0", "at least 1"),
        ("--rows 10 --features 50 --degree 5", "too many to check"),
        ("--rows 10 --backends numpy:moon", "These can run"),
        ("--rows 10 --csv no/such/folder.csv", "folder that exists"),
        ("--rows 10 --chart chart.txt", "must end in"),
        ("--rows 10 --rehearse", "goes with gpu"),
        ("targets --rows 10", "leave out --rows"),
        ("growth -k nothing", "They are: stream"),
    ],
)
def test_bad_arguments_are_explained(module, capsys, monkeypatch, line, message):
    monkeypatch.setattr("gramfit.available_backends", lambda: ["numpy"])
    with pytest.raises(SystemExit, match="2"):
        module("command").main(line.split())
    assert message in capsys.readouterr().err


def test_the_manual_names_every_job(module):
    manual, selections = (ROOT / "docs" / "benchmarks.md").read_text("utf-8"), module("selections")
    for selection in selections.SELECTIONS:
        for job in selections.selected(selection):
            name = job.name.rsplit("-", 1)[0] if selection == "tables" else job.name
            name = name.split("-")[0] if selection == "sweep" else name
            assert f"`{name}`" in manual


def test_a_wrong_answer_is_a_failure_and_never_the_fastest_peer(module):
    race, work = module("race"), module("work")
    right, wrong = (lambda: np.ones(2)), (lambda: np.array([1, np.nan]))

    def workload(shape, setting):
        return work.Work("ones", right(), {"gramfit": wrong}, {"careless": wrong, "sound": right})

    result = race.race(race.Job("ones", workload, work.Shape(2)), budget=0)
    assert len(result.failures()) == 1
    assert result.fastest_peer == "sound"


def test_a_peer_that_would_fill_the_memory_is_skipped(module, monkeypatch):
    race, work = module("race"), module("work")
    monkeypatch.setattr(module("devices"), "free_host_bytes", lambda: 10_000)
    result = race.race(race.Job("fit", module("workloads.fits").fit, work.Shape(500, 3, 2)), 0)
    assert result.failures(of_peers=True) == []
    assert [result.timings[name].note[:22] for name in result.peers] == ["skipped: it would need"]


@pytest.mark.parametrize("kind", ["correlated", "one 0/1 column"])
def test_a_sample_s_reference_is_that_of_the_whole_table(module, monkeypatch, kind):
    data, reference, work = module("data"), module("reference"), module("work")
    monkeypatch.setattr(data, "_SAMPLE_VALUES", 0)
    sample = data.draw(work.Shape(333, 3, 3), work.Setting(data=kind))
    design, y = reference.monomials(sample.whole(sample.X), 3), sample.whole(sample.y)
    values = reference.fitted_values(sample.X, sample.y, 3, sample.counts)
    assert len(values) < len(y) == 333
    expected = design @ np.linalg.lstsq(design, y)[0]
    np.testing.assert_allclose(values, expected[: len(values)], atol=1e-9)


def test_the_kernels_are_timed_in_rows_and_flops(run):
    rows = run("kernels --shrink 1000 --backends numpy")
    assert {row["job"].split("-")[0] for row in rows} == {"standardize", "descend", "solve"}
    assert all(float(row["gflops"]) > 0 for row in rows)


def test_a_ratio_above_1_means_that_gramfit_is_faster(module):
    race = module("race")
    seconds = {"gramfit on one": 1.0, "gramfit on another": 8.0, "peer": 4.0}
    timings = {name: race.Timing(value) for name, value in seconds.items()}
    result = race.Result(None, "", timings, ("peer",))
    assert [result.ratio(name) for name in seconds] == [4, 0.5, 4]


def test_a_stopped_run_keeps_its_finished_rows(module, monkeypatch, tmp_path):
    measure, calls = module("measure"), iter(range(100))
    timer = measure.best_time

    def interrupted(*args):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return timer(*args)

    monkeypatch.setattr(measure, "best_time", interrupted)
    monkeypatch.setattr(module("report"), "RESULTS", tmp_path)
    table = tmp_path / "table.csv"
    with pytest.raises(KeyboardInterrupt):
        module("command").main(["kernels", "--shrink", "1000", "--once", "--csv", str(table)])
    assert len(table.read_text("utf-8").splitlines()) == 1 + 3
    assert (tmp_path / "kernels-partial.md").read_text("utf-8").count("gramfit on numpy") == 2
