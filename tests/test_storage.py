"""`save` and `load`."""

import contextlib
import json
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.oracle import answer, assert_close, sample

import gramfit as gf

FIXTURES = Path(__file__).parent / "fixtures"
X, y = sample(60)
TABLE = pd.DataFrame({"a": X[:, 0] + 1e6, "kind": list("pqr") * 20, "é $b$": X[:, 1]})


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
@pytest.mark.parametrize(
    ("data", "options"),
    [
        ((X, y[:, None]), {"degree": 6}),
        ((X, y), {"degree": 0}),
        ((X[:, 0], y), {"degree": 20}),
        ((X[:, :1] + 1e-5 * X + 50, y), {"degree": 3, "intercept": False}),
        ((np.c_[X[:, 0] + 2000, (X[:, 0] + 2000) ** 2], y), {"degree": 3}),
        ((X > 0.5, y), {"degree": 3}),
        ((X[:, [0, 0]], np.c_[y, y * np.nan]), {"axis": 0, "missing": "omit", "intercept": False}),
        (sample(20, 2, (70,)), {"degree": 2, "ridge": [[0], [1]]}),
        ((X[:5], y[:5]), {"degree": 25}),
        (
            (TABLE, pd.DataFrame({"u": y, "v": -y})),
            {"degree": 2, "groups": ["n", "s"] * 30, "linear": "a"},
        ),
        (
            (X, y),
            {
                "solver": gf.GradientDescent(),
                "groups": np.arange(60).astype("M8[D]").astype("M8[M]"),
            },
        ),
    ],
)
def test_a_model_comes_back_whole(tmp_path, data, options):
    model = gf.fit(*data, **options)
    model.save(tmp_path / "model")
    loaded = gf.load(str(tmp_path / "model"))
    groups = options.get("groups")
    for method in ("predict", "predict_interval"):
        np.testing.assert_array_equal(
            *(getattr(m, method)(data[0], groups=groups) for m in (loaded, model)), strict=True
        )
    for name in (
        "coef",
        "status",
        "method",
        "dropped",
        "stderr",
        "rank",
        "n_obs",
        "terms",
        "powers",
        "groups",
        "targets",
        "costs",
    ):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(model, name), strict=True)
    assert loaded.summary() == model.summary()
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_model_from_any_backend_loads_as_numpy(xp, tmp_path):
    model = gf.fit(xp.asarray(X), xp.asarray(y), 2)
    model.save(tmp_path / "model.npz")
    loaded = gf.load(tmp_path / "model.npz")
    assert isinstance(loaded.coef, np.ndarray)
    assert np.array_equal(
        xp.host(loaded.predict(xp.asarray(X))), xp.host(model.predict(xp.asarray(X)))
    )


def test_version_1_files_keep_opening():
    """The fixtures were written by release 0.1.0, and must never be written again."""
    model = gf.load(FIXTURES / "model-v1-frame.npz")
    assert model.terms == ["x", "kind[b]", "x^2"]
    assert (model.targets, model.groups.tolist()) == (["u", "v"], ["north", "south"])
    assert_close(
        answer(model), [[[1, 2, 4, 3], [11, 2, 4, 3]], [[-1, -2, -4, -3], [-11, -2, -4, -3]]]
    )
    new = pd.DataFrame({"kind": ["b", "a"], "x": [1.0, 2.0]})
    assert_close(model.predict(new, groups=["north", "south"]), [[10, -10], [27, -27]])
    assert model.n_obs.tolist() == [[8, 8], [8, 8]]

    # Twin columns with Sxx = 5 and Sxy = 4, at ridges 0 and 10/3: slopes of 0.8 and 0.6 in all.
    model = gf.load(FIXTURES / "model-v1-descent.npz")
    assert model.status.tolist() == [gf.Status.RANK_DEFICIENT, gf.Status.OK]
    assert_close(model.predict([[2.0, 2.0]]), [[[1.9]], [[1.8]]])
    assert_close(model.costs[:, -1], [0.225, 0.325])
    assert_close(model.intercept_stderr, [np.sqrt(0.63), np.nan])


def test_a_version_1_file_gives_what_it_always_gave(tmp_path):
    """Release 0.1.0 shared a flag's effect with its square, and printed these values."""
    gf.load(FIXTURES / "model-v1-deficient.npz").save(tmp_path / "again.npz")
    for path in (FIXTURES / "model-v1-deficient.npz", tmp_path / "again.npz"):
        model, new, nan = gf.load(path), [[1, 3.5], [0.5, 2]], np.nan
        assert_close(model.coef, [174 / 35, 2 / 35, 174 / 35, 0, 0.25], 1e-14)
        errors = [nan, 0.3249467325712729, nan, 0.18545900822494008, 0.03003278092400293]
        assert_close(model.stderr, errors, 1e-14)
        assert_close(model.predict(new), [13.919642857142858, 5.557142857142857], 1e-14)
        assert_close(model.predict_interval(new)[0], [11.142022751039935, nan], 1e-14)
        slopes = [[nan, 0.19478907632760037], [nan, 0.22780083751896965]]
        assert_close(model.slope(new)[1], slopes, 1e-14)
        assert (model.method, model.dropped.any()) == (gf.Method.UNKNOWN, False)


def test_version_2_files_keep_opening():
    """The fixture holds y = t^2 + 3 [kind is c], by shop. The south has no kind a."""
    model = gf.load(FIXTURES / "model-v2-groups.npz")
    assert model.terms == ["t", "kind[b]", "kind[c]", "t^2"]
    assert_close(answer(model), [[0, 0, 0, 3, 1], [0, 0, 0, 3, 1]])
    new = pd.DataFrame({"t": pd.to_timedelta([2, 2], "D"), "kind": ["c", "a"]})
    assert_close(model.predict(new, groups=["south"] * 2), [7, np.nan])
    with pytest.raises(TypeError, match="durations"):
        model.predict(new.assign(t=2), groups=["south"] * 2)


def rewritten(path, **changes):
    with np.load(path) as archive:
        arrays = dict(archive)
    header = json.loads(arrays["header"].item()) | changes.pop("header", {})
    np.savez(path, **(arrays | changes | {"header": json.dumps(header)}))


def declaring_too_much(path):
    with zipfile.ZipFile(path, "w") as archive, archive.open("header.npy", "w") as entry:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
        np.lib.format.write_array_header_1_0(entry, header)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda p: p.write_bytes(p.read_bytes()[:-40]), "truncated"),
        (lambda p: p.write_bytes(b""), "truncated"),
        (lambda p: p.write_text("a,b\n1,2\n"), "not a gramfit model"),
        (lambda p: np.savez(p, x=np.ones(3)), "not a gramfit model"),
        (lambda p: np.savez(p, header=np.array([{}], dtype=object)), "not a gramfit model"),
        (lambda p: rewritten(p, header={"version": 4}), "version 4.*newer"),
        (lambda p: rewritten(p, coef=np.ones((9, 1))), "damaged"),
        (lambda p: rewritten(p, coef=np.full((3, 1), "a")), "type of coef"),
        (lambda p: rewritten(p, status=np.array([99])), "status"),
        (lambda p: rewritten(p, header={"n_columns": 10**9}), "n_columns"),
        (lambda p: rewritten(p, header={"n_columns": 10**6, "kinds": None}), "n_columns"),
        (lambda p: rewritten(p, header={"n_columns": 10**6, "degree": 10**6}), "degree"),
        (lambda p: rewritten(p, header={"batch": [-1]}), "batch"),
        (lambda p: rewritten(p, header={"batch": [10**9]}), "batch"),
        (lambda p: rewritten(p, header={"axis": 7}), "axis"),
        (declaring_too_much, "does not hold"),
    ],
)
def test_bad_files_get_a_clear_error(tmp_path, damage, message):
    path = tmp_path / "model.npz"
    gf.fit(X, y).save(path)
    damage(path)
    with pytest.raises(ValueError, match=message):
        gf.load(path)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "model.npz"
    gf.fit(X, y).save(path)
    before = path.read_bytes()

    def fill_the_disk(file, **_):
        file.write(b"PK")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match=r"No space.*model\.npz"):
        gf.fit(X, y, 2).save(path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_a_flipped_bit_is_refused_or_harmless(tmp_path):
    path, model = tmp_path / "model.npz", gf.fit(X, y)
    model.save(path)
    whole = path.read_bytes()
    for bit in np.random.default_rng(0).integers(8 * whole.index(b"PK\1\2"), 8 * len(whole), 400):
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        with contextlib.suppress(ValueError):
            assert gf.load(path).summary() == model.summary()


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such modes")
def test_saving_over_a_file_keeps_its_mode(tmp_path):
    (path := tmp_path / "model.npz").touch(0o600)
    gf.fit(X, y).save(path)
    assert path.stat().st_mode & 0o777 == 0o600


def test_version_2_files_of_chosen_terms_windows_and_losses_keep_opening():
    """The first holds the values of statsmodels for a clustered fit."""
    model = gf.load(FIXTURES / "model-v2-terms.npz")
    assert model.terms == ["t^2", "t", "t kind[b]"]
    assert_close(answer(model), [0.4548913408, 0.9993957163, -0.0843592253, 3.0115216759], 1e-9)
    assert_close(model.stderr, [0.0310551452, 0.3039328195, 0.0984611054], 1e-8)
    assert "Response price   Errors clustered, 4 clusters" in model.summary()
    t, windows = np.arange(12.0), gf.load(FIXTURES / "model-v2-rolling.npz")
    assert_close(windows.forecast(t)[:, 4:], [t[4:] ** 2 - 8, -t[4:]])
    x = np.arange(20.0)
    np.testing.assert_array_equal(
        gf.load(FIXTURES / "model-v2-clip.npz").outliers(x, x + 90 * (x == 9)), x == 9
    )


@pytest.mark.parametrize("name", ["model-v2-levels.npz", "model-v3-levels.npz"])
def test_files_of_groups_with_empty_levels_keep_their_own_baselines(name):
    """The second group has no rows of level a, and the slope 2 + 1 for b and 2 + 3 for c."""
    model = gf.load(FIXTURES / name)
    assert model.terms == ["x", "g[b]", "g[c]", "x g[b]", "x g[c]"]
    assert model.status.tolist() == [gf.Status.OK] * 2
    np.testing.assert_allclose(model.coef, [[2, 10, 20, 1, 3], [3, 0, 10, 0, 2]], atol=1e-11)
    np.testing.assert_allclose(model.intercept, [0, 10], atol=1e-11)
    # Each level has the residuals 1, -1, -1 and 1 at x = 1 to 4.
    errors = np.sqrt([0.4, np.nan, 6, np.nan, 0.8])
    np.testing.assert_allclose(model.stderr[1], errors, rtol=1e-11)
    points = {"x": [5, 5], "g": ["a", "c"]}
    np.testing.assert_allclose(model.predict(pd.DataFrame(points), groups=[1, 1]), [np.nan, 45])
