"""The `xp` fixture, the reference data, and switches that force each path through the engine."""

import collections
import contextlib
import importlib.util
import os
import zlib
from pathlib import Path

import pytest

# scikit-learn's Array API support needs this before SciPy is imported.
os.environ.setdefault("SCIPY_ARRAY_API", "1")
os.environ.setdefault("MPLBACKEND", "Agg")

from support import stand_in
from support.libraries import LIBRARIES, Library, compiling_everything, load_library

from gramfit._devices import HOST, backend_named, borrower_of
from gramfit._sums import centering

# The backends other than NumPy take turns at the cases, so that the suite stays quick.
_TURNS = 3
_IN_FULL = {("stand-in", "test_cuda_kernels.py"), ("cupy", "test_reference.py")}


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="run all cases on every backend")
    parser.addoption(
        "--backends",
        default=os.environ.get("GRAMFIT_BACKENDS"),
        help=f"comma-separated, from {', '.join(LIBRARIES)}. Each must work. The default is all "
        "that are installed.",
    )
    parser.addoption(
        "--compile-everything",
        action="store_true",
        help="compile every call on NumPy arrays, however small",
    )
    parser.addoption(
        "--skip-uninstalled",
        action="store_true",
        help="skip the test files that import a package which is not installed",
    )


class _ModuleIfInstalled(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            # An optional module of gramfit raises an error of its own, from the original one.
            cause = error.__cause__ and (error.__cause__.__cause__ or error.__cause__)
            absent = cause.name if isinstance(cause, ModuleNotFoundError) else "gramfit"
            if absent.startswith(("gramfit", "support")):
                raise
            pytest.skip(f"{self.name} needs {absent}", allow_module_level=True)


def pytest_pycollect_makemodule(module_path, parent):
    if parent.config.getoption("--skip-uninstalled"):
        return _ModuleIfInstalled.from_parent(parent, path=module_path)
    return None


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
    # A process has room for one module named cupy.
    config.has_real_cupy = importlib.util.find_spec("cupy") is not None
    if config.has_real_cupy:
        if "stand-in" in (asked or ""):
            raise pytest.UsageError("The stand-in cannot run where CuPy is installed.")
        config.libraries = [lib for lib in config.libraries if "stand-in" not in lib.name]


def pytest_report_header(config):
    return f"backends: {', '.join(library.name for library in config.libraries)}"


def pytest_generate_tests(metafunc):
    if "xp" in metafunc.fixturenames:
        libraries = metafunc.config.libraries
        if metafunc.definition.get_closest_marker("many_shapes"):
            libraries = [library for library in libraries if not library.compiles]
        if metafunc.definition.get_closest_marker("many_rows"):
            libraries = [library for library in libraries if "small-tiles" not in library.name]
        if metafunc.definition.get_closest_marker("cuda_kernels"):
            libraries = [library for library in libraries if library.name in ("cupy", "stand-in")]
        metafunc.parametrize("xp", libraries, ids=lambda library: library.name, indirect=True)


def pytest_collection_modifyitems(config, items):
    """Run every case on NumPy or on a lone backend. Each other backend runs a part of the cases."""
    names = [library.name for library in config.libraries]
    if config.getoption("--every-case") or len(names) == 1:
        return
    counts, kept = collections.Counter(), []
    for item in items:
        library = getattr(getattr(item, "callspec", None), "params", {}).get("xp")
        name = library.name if isinstance(library, Library) else "numpy"
        number = counts[item.function, name]
        counts[item.function, name] += 1
        if name == "numpy" or (name, item.path.name) in _IN_FULL:
            kept.append(item)
        elif (zlib.crc32(item.originalname.encode()) + number + names.index(name)) % _TURNS == 0:
            # JAX compiles each case anew, so it takes at most the first of each test.
            kept += [item] * (number == 0 or not library.compiles)
    items[:] = kept


@pytest.fixture(autouse=True, scope="session")
def compilation(pytestconfig):
    is_forced = pytestconfig.getoption("--compile-everything")
    with compiling_everything() if is_forced else contextlib.nullcontext():
        yield


@pytest.fixture
def xp(request, monkeypatch):
    library = request.param
    with library.active():
        if library.name.endswith("small-tiles"):
            # This is also how the portable path is tested on a device.
            monkeypatch.setattr(backend_named(library.backend), "tile_elements", 2**13)
            monkeypatch.setattr(backend_named(library.backend), "fusing", None)
            monkeypatch.setattr(backend_named(library.backend), "most_hosted", 0)
        yield library


@pytest.fixture
def cupy(pytestconfig):
    """The stand-in, for tests that count what a device would do."""
    if pytestconfig.has_real_cupy:
        pytest.skip("CuPy itself is installed")
    if not (stand_in.kernels.COMPILER or os.environ.get("GRAMFIT_REQUIRE_COMPILERS")):
        pytest.skip("there is no C compiler")
    with stand_in.installed() as module:
        yield module


@pytest.fixture
def data():
    folder = os.environ.get("GRAMFIT_REFERENCE_DATA")
    if not folder:
        pytest.skip("GRAMFIT_REFERENCE_DATA is not set")
    return Path(folder)


@pytest.fixture(params=["small call", "large call"])
def either_path(request, monkeypatch):
    """Treat small inputs as they are, and then with the survey that large ones get."""
    if request.param == "large call":
        monkeypatch.setattr(centering, "_WORTH_A_SURVEY", 0)


@pytest.fixture
def small_tiles(request, monkeypatch):
    """Make NumPy, and the backend under test, cut small inputs into many tiles and slabs."""
    monkeypatch.setattr(HOST, "tile_elements", 2**10)
    if "xp" in request.fixturenames:
        backend = backend_named(request.getfixturevalue("xp").backend)
        for each in (backend, borrower_of(backend)):
            monkeypatch.setattr(each, "tile_elements", 2**10)
