"""Dask arrays, on threads and on a cluster of worker processes."""

import os
import signal

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from support.oracle import assert_close, assert_same_fit, sample

import gramfit as gf
from gramfit._streams.partial import SufficientStats


@pytest.mark.parametrize("chunks", [(6, 37), (2, 200), (4, 90)], ids=["rows", "batch", "both"])
@pytest.mark.parametrize("shared_x", [False, True])
def test_any_chunking_gives_the_fit_in_memory(chunks, shared_x):
    X, y = sample(200, 2, batch=(6,))
    X, w = X[0] if shared_x else X, np.arange(200) % 3
    y[1, :50] = np.nan
    lazy_X, lazy_y = da.from_array(X, (*chunks, 1)[shared_x:]), da.from_array(y, chunks)
    options = {"degree": 3, "weights": w, "missing": "omit", "ridge": [[0], [1]]}
    model, expected = gf.fit(lazy_X, lazy_y, **options), gf.fit(X, y, **options)
    assert_same_fit(model, expected)
    predicted = model.predict(lazy_X)
    assert isinstance(predicted, da.Array)
    assert_close(predicted, expected.predict(X))
    assert_close(model.score(lazy_X, lazy_y), expected.score(X, y))


def test_a_cube_a_column_and_no_intercept():
    t, cube = np.arange(30.0), np.random.default_rng(0).normal(size=(30, 4, 5)).astype(np.float32)
    model = gf.fit(t, da.from_array(cube, (11, 3, 2)), 2, axis=0, intercept=False)
    assert_same_fit(model, gf.fit(t, cube, 2, axis=0, intercept=False))
    assert_close(model.predict(da.from_array(t, 7)), model.predict(t))
    column = gf.fit(da.from_array(t, 7), cube[:, 0, :1])
    assert_close(column.predict(da.from_array(t, 7)), gf.fit(t, cube[:, 0, :1]).predict(t))


def test_groups():
    X, y = sample(200)
    labels = np.array(list("dacb"))[np.arange(200) // 50]
    lazy = da.from_array(X, (30, 2))
    model, expected = gf.fit(lazy, y, 2, groups=labels), gf.fit(X, y, 2, groups=labels)
    assert_same_fit(model, expected)
    assert_close(model.predict(lazy, groups=labels), expected.predict(X, groups=labels))
    assert_close(model.score(lazy, y, groups=labels), expected.r2)


def test_partitions_are_summarized_on_the_backend(xp):
    X, y = sample(200)
    if xp.backend == "cupy":
        # The simulated CUDA driver cannot build one kernel in two threads at once.
        with dask.config.set(num_workers=1):
            model = gf.fit(*(da.from_array(a, 100).map_blocks(xp.asarray) for a in (X, y)), 2)
    else:
        model = gf.fit(da.from_array(X, 100), y, 2, backend=xp.backend)
    assert_same_fit(model, gf.fit(X, y, 2))


def test_errors_name_the_row_of_the_whole_array():
    X, y = sample(200)
    y[150] = np.nan
    with pytest.raises(ValueError, match="`y` holds NaN at row 150"):
        gf.fit(da.from_array(X, 64), y)
    with pytest.raises(ValueError, match=r"row 150 of problem \(5,\)"):
        gf.fit(X, da.from_array(np.r_[np.ones((5, 200)), [y]], ((2, 0, 2, 2), 64)))
    lazy = da.from_array(y, 64)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        gf.fit(lazy[lazy > 0], lazy[lazy > 0])
    with pytest.raises(ValueError, match="2 were fitted"):
        gf.fit(X, y, missing="omit").predict(lazy)


def test_progress_counts_partitions(capsys):
    X, y = sample(200)
    gf.fit(da.from_array(X, 50), y, progress=True)
    assert "4/4" in capsys.readouterr().err


@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
def test_a_cluster_survives_the_death_of_a_worker(tmp_path, capsys):
    X, y = sample(4000, 3)
    marker = tmp_path / "killed"

    def die_once(block, block_id=None):
        if block_id[0] == 9 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGTERM)
        return block

    settings = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_port": 0,
        "silence_logs": 60,
    }
    settings["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **settings) as cluster,
        Client(cluster),
    ):
        lazy = da.from_array(X, (250, 3)).map_blocks(die_once, meta=X[:0])
        model = gf.fit(lazy, da.from_array(y, 250), 3)
        assert marker.exists()
        assert_same_fit(model, gf.fit(X, y, 3))
        assert_close(model.predict(lazy), model.predict(X))
        assert_same_fit(gf.fit(lazy, y, 3, progress=True), model)
        assert "16/16" in capsys.readouterr().err


def test_thin_chunks_of_a_batch_are_joined_before_they_are_factored(monkeypatch):
    t, lengths, factor = np.arange(300.0), [], SufficientStats.of
    cube = np.random.default_rng(0).normal(size=(300, 4, 5))
    cube[cube > 1.5] = np.nan
    monkeypatch.setattr(
        SufficientStats, "of", lambda p, o: lengths.append(p.rows.n_rows) or factor(p, o)
    )
    model = gf.fit(t, da.from_array(cube, (1, 4, 5)), axis=0, missing="omit")
    assert sorted(lengths) == [44, 128, 128]
    assert_same_fit(model, gf.fit(t, cube, axis=0, missing="omit"))


def test_statistics_of_problems_with_too_few_rows_and_of_weighted_groups():
    x, y = np.arange(200.0), np.random.default_rng(0).normal(size=(2, 200))
    y[0, 10:], lazy = np.nan, da.from_array
    model = gf.fit(x, y, missing="omit", min_obs=20)
    assert_close(model.score(x, lazy(y, (2, 50))), model.score(x, y))
    options = {"groups": x // 70, "weights": 1 + x, "missing": "omit"}
    assert_close(gf.fit(x, lazy(y, (1, 90)), **options).aic, gf.fit(x, y, **options).aic)
