import pytest
import torch

from benchmarks.report import Report

REPORT = pytest.StashKey[Report]()


def pytest_addoption(parser):
    parser.addoption("--results", default="results", help="the folder for each table's JSON, text and plot")
    parser.addoption("--small", action="store_true", help="tiny shapes, to rehearse; the figures mean nothing")


def pytest_configure(config):
    config.stash[REPORT] = Report(config.getoption("results"))


def pytest_collection_modifyitems(config, items):
    """The long benchmarks run only when they are named with -k."""
    if config.getoption("keyword"):
        return
    long = [item for item in items if item.get_closest_marker("by_name")]
    config.hook.pytest_deselected(items=long)
    items[:] = [item for item in items if item not in long]


def pytest_terminal_summary(terminalreporter, config):
    for line in config.stash[REPORT].lines:
        terminalreporter.write_line(line)


@pytest.fixture
def report(request):
    """Where a benchmark adds its tables. It also holds torch to one thread, so that CPU time is the time taken."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield request.config.stash[REPORT]
    torch.set_num_threads(threads)


@pytest.fixture
def small(request):
    return request.config.getoption("small")
