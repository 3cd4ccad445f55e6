"""The `xp` fixture, the reference data, and switches that force each path through the engine."""

import importlib.util
import os
from pathlib import Path

import pytest

# scikit-learn's Array API support needs this before SciPy is imported.
os.environ.setdefault("SCIPY_ARRAY_API", "1")
os.environ.setdefault("MPLBACKEND", "Agg")

from support.libraries import LIBRARIES, load_library

from gramfit._backends import HOST
from gramfit._engine import solution


def pytest_addoption(parser):
    parser.addoption(
        "--backends",
        default=os.environ.get("GRAMFIT_BACKENDS"),
        help=f"comma-separated, from {', '.join(LIBRARIES)}. Each must work. The default is all "
        "that are installed.",
    )


def pytest_configure(config):
    asked = config.getoption("--backends")
    names = asked.split(",") if asked else list(LIBRARIES)
    config.libraries = []
    for name in names:
        try:
            if asked or importlib.util.find_spec(LIBRARIES[name]):
                config.libraries.append(load_library(name))
        except Exception as error:
            if asked:
                raise pytest.UsageError(
                    f"The backend {name!r} was asked for, but: {error!r}"
                ) from error


def pytest_report_header(config):
    return f"backends: {', '.join(library.name for library in config.libraries)}"


def pytest_generate_tests(metafunc):
    if "xp" in metafunc.fixturenames:
        libraries = metafunc.config.libraries
        if metafunc.definition.get_closest_marker("many_shapes"):
            libraries = [library for library in libraries if not library.compiles]
        metafunc.parametrize("xp", libraries, ids=[library.name for library in libraries])


@pytest.fixture
def data():
    folder = os.environ.get("GRAMFIT_REFERENCE_DATA")
    if not folder:
        pytest.skip("GRAMFIT_REFERENCE_DATA is not set")
    return Path(folder)


@pytest.fixture
def fast_path(monkeypatch):
    """Treat small inputs as large ones are treated, with no extra care."""
    monkeypatch.setattr(solution, "_SMALL_CALL", -1)


@pytest.fixture(params=["small call", "large call"])
def either_path(request):
    if request.param == "large call":
        request.getfixturevalue("fast_path")


@pytest.fixture
def small_tiles(monkeypatch):
    """Make NumPy cut small inputs into many tiles and slabs."""
    monkeypatch.setattr(HOST, "tile_elements", 2**10)
