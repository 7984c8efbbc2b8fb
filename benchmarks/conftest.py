import pytest
import torch

from benchmarks import options
from benchmarks.report import Report

REPORT = pytest.StashKey[Report]()


def pytest_addoption(parser):
    parser.addoption("--results", default="results", help="the folder for each table's Markdown, JSON and plot")
    parser.addoption("--small", action="store_true", help="tiny shapes, to rehearse; the figures mean nothing")
    options.add_to(parser)


def pytest_configure(config):
    config.stash[REPORT] = Report(config.getoption("results"))


def pytest_collection_modifyitems(config, items):
    """The long benchmarks run only when they are named with -k. A loss of the user's own runs alone."""
    left_out = []
    if options.asks_for_own_loss(config):
        left_out = [item for item in items if item.originalname != "test_throughput"]
        if items and len(left_out) == len(items):
            raise pytest.UsageError(f"{', '.join(options.OF_THE_LOSS)} apply only to benchmarks/test_head.py.")
    elif not config.getoption("keyword"):
        left_out = [item for item in items if item.get_closest_marker("by_name")]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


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
