"""Lets pytest-benchmark run a selection, and ends the run with its tables."""

import pytest

from benchmarks import devices, report, selections

_RESULTS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--selection", default="targets", choices=list(selections.SELECTIONS))
    parser.addoption("--shrink", default=1, type=int, help="divide the rows or problems by this")


def pytest_generate_tests(metafunc):
    name, card = metafunc.config.getoption("--selection"), None
    if name == "gpu" and not ((card := devices.gpu()) and card.arrays):
        raise pytest.UsageError("CuPy finds no GPU.")
    shrink = metafunc.config.getoption("--shrink")
    jobs = [job.shrunk(shrink) for job in selections.selected(name, card=card)]
    metafunc.parametrize("job", jobs, ids=[f"{job.name}:{i}" for i, job in enumerate(jobs)])


@pytest.fixture(scope="session")
def results(pytestconfig):
    return pytestconfig.stash.setdefault(_RESULTS, [])


def pytest_terminal_summary(terminalreporter, config):
    if results := config.stash.get(_RESULTS, []):
        terminalreporter.section("beside the peers")
        terminalreporter.write_line(report.markdown(devices.machine(), results, {}))
