import importlib.util
import os

import pytest
import torch
from hypothesis import settings

from tests.support import cases, triton_on_cpu

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")

if not torch.cuda.is_available():
    triton_on_cpu.install()


def pytest_configure():
    for variable in cases.ABSENT:
        if variable in os.environ:  # a typing mistake must not silently drop tests
            raise pytest.UsageError(f"{variable} is {os.environ[variable]}, which is not a folder.")


def pytest_terminal_summary(terminalreporter):
    for variable in cases.ABSENT:
        folder = cases.FOLDERS[variable]
        terminalreporter.write_line(f"The tests that read {folder} are left out. Set {variable} to run them.")


def pytest_collection_modifyitems(config, items):
    """Tests that this machine cannot run are deselected, since in CI a skip is a failure. Slow ones need `-m slow`."""
    unfit = {"no_gpu" if torch.cuda.is_available() else "gpu"}
    unfit |= {marker for marker in ("slow", "verl") if marker not in config.getoption("markexpr")}
    if config.getoption("markexpr") == "conformance":  # every recording, however long they take
        unfit.remove("slow")
    if importlib.util.find_spec("transformer_engine") is None:
        unfit.add("transformer_engine")
    gpus = torch.cuda.device_count()

    needs_an_absent_folder = [cases.needs(variable).mark for variable in cases.ABSENT]

    def is_unfit(marker):
        if marker in needs_an_absent_folder:
            return True
        return marker.name in unfit or (marker.name == "gpu" and marker.kwargs.get("count", 1) > gpus)

    dropped = {item for item in items if any(map(is_unfit, item.iter_markers()))}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"In CI a skip is a failure: {report.longrepr}"
    return report
