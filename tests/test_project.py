"""The manual, the demo and the package's shape."""

import ast
import contextlib
import doctest
import inspect
import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import gramfit as gf
from gramfit.__main__ import main

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src" / "gramfit"
RENDER = runpy.run_path(str(ROOT / "docs" / "render.py"))
PAGES = RENDER["PAGES"]
LAYERS = ["_devices", "_basis", "kernels", "_passes", "_fusing", "_sums", "_solvers"]
LAYERS += ["_inputs", "_streams", "_model", "_api"]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.fixture
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    plt.close("all")


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_the_manual_shows_what_its_examples_print_and_draw(page, tmp_path):
    text = page.read_text("utf-8")
    for library in re.findall(r"^import (torch|jax)", text, re.MULTILINE):
        pytest.importorskip(library)
    assert RENDER["rendered"](page, tmp_path) == text, "Run `python docs/render.py`."
    for name in RENDER["pictures"](page):
        new, shown = (plt.imread(folder / name) for folder in (tmp_path, ROOT / "docs" / "images"))
        # Fonts and antialiasing differ a little between machines.
        assert abs(new - shown).mean() < 0.01, f"{name} is out of date."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        assert (page.parent / target).exists()
        if anchor:
            assert f"# {anchor.replace('-', ' ')}\n" in (page.parent / target).read_text(
                "utf-8"
            ).lower().replace("-", " ")


def public_functions():
    names = [
        getattr(module, name) for module in (gf, gf.kernels, gf.plot) for name in module.__all__
    ]
    classes = [gf.Model, gf.Accumulator, gf.Scaler, gf.sklearn.PolynomialRegression]
    methods = [
        m
        for kind in classes
        for base in kind.__mro__
        if "gramfit" in base.__module__
        for name, m in vars(base).items()
        if not name.startswith("_")
    ]
    return [
        *filter(inspect.isfunction, names + methods),
        *classes,
        gf.GradientDescent,
        gf.Cluster,
        gf.Huber,
        gf.Clip,
        gf.NeweyWest,
    ]


@pytest.mark.parametrize("function", public_functions(), ids=lambda f: f.__qualname__)
def test_every_public_function_has_an_example_that_runs(function, scratch_folder):
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(function), {}, "", None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted
    assert not failed


@pytest.mark.parametrize(
    ("script", "expected"),
    [("closed_form_line.py", "y = 1.0000 + 2.0000 * x"), ("descent_pipeline.py", "R2 1.0000")],
)
def test_the_lessons(script, expected, scratch_folder, monkeypatch, capsys):
    Path("line.csv").write_text("x,y\n" + "".join(f"{k},{1 + 2 * k}\n" for k in range(30)))
    monkeypatch.syspath_prepend(ROOT / "docs" / "examples")
    for arguments in (["--plot", "lesson.png"], ["line.csv", "--x", "x", "--y", "y"]):
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(str(ROOT / "docs" / "examples" / script))
    assert expected in capsys.readouterr().out
    assert Path("lesson.png").stat().st_size > 10_000


@pytest.mark.parametrize(
    ("text", "options", "problem"),
    [
        (",x,y\n" + "0,1,3\n1,2,5\n2,4,9\n" * 3, [], None),
        ("y;x\n" + "3,0;1\n5,0;2\n9,0;4\n" * 3, ["--sep", ";", "--decimal", ","], None),
        ("x;y\n" + "1;3\n" * 9, [], "name two columns"),
        ("1,3\n" * 9, [], "name two columns"),
        ("x,y\n" + "1,3,5\n" * 9, [], "Expected 2 fields"),
        ("x,y\n" + "1,3\n" * 9 + "2,\n", [], "row 10 of 'y'"),
    ],
)
def test_a_lesson_guesses_nothing(text, options, problem, scratch_folder, monkeypatch, capsys):
    Path("line.csv").write_text(text)
    monkeypatch.syspath_prepend(ROOT / "docs" / "examples")
    monkeypatch.setattr(sys, "argv", ["lesson", "line.csv", "--x", "x", "--y", "y", *options])
    with pytest.raises(SystemExit, match=problem) if problem else contextlib.nullcontext():
        runpy.run_path(str(ROOT / "docs" / "examples" / "closed_form_line.py"))
    assert capsys.readouterr().out.startswith("y = 1.0000 + 2.0000 * x") == (problem is None)


def test_the_demo(capsys):
    assert main(["--rows", "5000", "--curves", "100"]) == 0
    assert capsys.readouterr().out.count("rows/s") == 2


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    members = [name for name in dir(gf.Model) if not name.startswith("_")]
    assert [
        name for name in [*gf.__all__, *gf.plot.__all__, *members] if name not in reference
    ] == []


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    higher = set(LAYERS[LAYERS.index(layer) + 1 :])
    for path in (SOURCE / layer).rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text("utf-8")))
        imported = {
            part for n in nodes if isinstance(n, ast.ImportFrom) for part in n.module.split(".")
        }
        assert not imported & higher, path
