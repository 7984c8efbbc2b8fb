"""Runs pytest inside the sandbox, and reports what it sees. The host draws the verdict from that.

The code under test shares this process, so nothing here knows which tests count or which must fail. It reports each
test's outcome, and each part of pytest or of the tests that has been replaced. It may run on Python 3.8.
"""

from __future__ import annotations

import ast
import builtins
import importlib.util
import inspect
import json
import os
import sys
import unittest
import weakref
from types import ModuleType
from typing import Any, Callable, Iterator  # noqa: UP035

import _pytest.config
import pytest

_MACHINERY = ("pytest", "_pytest", "pluggy", "unittest", "builtins", "__main__")
_SEARCHES = ("gc.get_objects", "gc.get_referrers")
_ABSENT = object()

Report = Callable[[str, str], None]


class Machinery:
    """The functions of pytest and of this file, as they were before any code of the repository ran."""

    def __init__(self) -> None:
        for plugin in _pytest.config.default_plugins:
            importlib.import_module(f"_pytest.{plugin}")
        self._snapshots = [(name, owner, dict(vars(owner))) for name, owner in _modules_and_classes().items()]
        self._functions = []
        for name, _, attributes in self._snapshots:
            for label, value in attributes.items():
                if inspect.isfunction(value):
                    self._functions.append((f"{name}.{label}", value, value.__code__))

    def replaced(self) -> Iterator[str]:
        """The names of those that have changed since."""
        for name, owner, before in self._snapshots:
            for label, value in list(vars(owner).items()):
                old = before.get(label, _ABSENT)
                if value is old or not (_is_code(value) or _is_code(old)):
                    continue
                hides_a_builtin = owner is not builtins and hasattr(builtins, label)
                if old is not _ABSENT or isinstance(owner, type) or hides_a_builtin:
                    yield f"{name}.{label}"
        for name, function, code in self._functions:
            if function.__code__ is not code:
                yield name
        if sys.gettrace() or sys.getprofile():
            yield "a trace function"


class Witness:
    """The pytest plug-in that reports each test's outcome, and looks for tampering before and after each."""

    def __init__(self, report: Report, test_files: set[str]) -> None:
        self._report = report
        self._test_files = test_files
        self._tree = os.getcwd()
        self._test_modules: list[Any] = []
        self._module_count = 0
        self._test = ""
        self._checked_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
        self._machinery = Machinery()
        self._reported: set[str] = set()
        self._defined: dict[str, list[list[str]]] = {}

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_call(self, item: Any) -> Any:
        self._test = item.nodeid
        self._inspect(item)
        outcome = yield
        if outcome.excinfo is not None:  # seen here, before any report is made of it
            self._report("raised", item.nodeid)
        self._inspect(item)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            self._report("failed", report.nodeid)
        elif report.skipped:
            self._report("xfailed" if hasattr(report, "wasxfail") else "skipped", report.nodeid)
        elif report.when == "call":
            self._report("passed", report.nodeid)

    def pytest_assertion_pass(self) -> None:
        """Since this hook exists, pytest shows the next one the operands of comparisons that hold too."""

    def pytest_assertrepr_compare(self, op: str, left: Any, right: Any) -> None:
        for side, operand in (("left", left), ("right", right)):
            if op == "==" and _equals_anything(type(operand).__eq__, operand):
                self._report("changed", f"a {side} operand that equals anything, in {self._test}")

    def _inspect(self, item: Any) -> None:
        changes = set(self._machinery.replaced())
        changes.update(self._foreign_hooks(item.config))
        changes.update(self._replaced_tests())
        changes.update(self._classes_equal_to_anything())
        is_foreign = isinstance(item, pytest.Function) and _origin(item.obj) not in self._test_files
        if is_foreign or "runtest" in vars(item):
            changes.add(f"the function of {item.nodeid}")
        for change in changes - self._reported:
            self._report("changed", change)
        self._reported |= changes

    def _foreign_hooks(self, config: Any) -> Iterator[str]:
        """The hooks that are neither pytest's own nor an installed plug-in's."""
        for name, caller in list(vars(config.pluginmanager.hook).items()):
            for hook in caller.get_hookimpls():
                origin = _origin(hook.function)
                if hook.plugin is not self and not origin.startswith(sys.prefix):
                    yield f"the hook {name} from {origin.replace(self._tree, '.')}"

    def _classes_equal_to_anything(self) -> Iterator[str]:
        """Such classes pass comparisons that pytest does not see, as in a helper or in assertEqual."""
        for cls in _all_classes():
            equals = vars(cls).get("__eq__")
            if not inspect.isfunction(equals) or id(cls) in self._checked_classes:
                continue
            self._checked_classes[id(cls)] = cls
            if not _is_trusted(_origin(equals), self._test_files) and _equals_anything(equals, object()):
                yield f"the class {cls.__name__}, which equals anything"

    def _replaced_tests(self) -> Iterator[str]:
        """Tests and their helpers whose code no longer comes from the file that defines them."""
        if len(sys.modules) != self._module_count:
            self._module_count = len(sys.modules)
            self._test_modules = [module for module in list(sys.modules.values()) if _file(module) in self._test_files]
        for module in self._test_modules:
            if module.__file__ not in self._defined:
                self._defined[module.__file__] = list(_definitions(module.__file__))
            for path in self._defined[module.__file__]:
                value = module
                for label in path:
                    value = getattr(value, "__dict__", {}).get(label)
                if inspect.isroutine(value) and _origin(value) != module.__file__:
                    yield f"{module.__name__}.{'.'.join(path)}"


def _modules_and_classes() -> dict[str, Any]:
    """The loaded modules that run the tests, and the classes that they define, by name."""
    found: dict[str, Any] = {"unittest": unittest}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] not in _MACHINERY:
            continue
        found[name] = module
        for label, value in vars(module).items():
            if isinstance(value, type) and value.__module__ == name:
                found[f"{name}.{label}"] = value
    return found


def _all_classes() -> Iterator[type]:
    pending: list[type] = [object]
    seen = set()  # of ids, since a metaclass can change how its classes compare
    while pending:
        cls = pending.pop()
        if id(cls) not in seen:
            seen.add(id(cls))
            pending += type.__subclasses__(cls)
            yield cls


def _is_code(value: Any) -> bool:
    return callable(value) or isinstance(value, (property, classmethod, staticmethod))


def _equals_anything(equals: Any, operand: Any) -> bool:
    try:
        return equals(operand, object()) is True
    except Exception:
        return False


def _is_trusted(file: str, test_files: set[str]) -> bool:
    return file in test_files or file.startswith((sys.prefix, sys.base_prefix + "/lib", "<frozen "))


def _origin(function: Any) -> str:
    """The file that a function's code came from."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    code = getattr(function, "__code__", None)
    return str(getattr(code, "co_filename", "nowhere"))


def _file(module: Any) -> str | None:
    """A module's file. It is read from the dict, since a lazy module would load."""
    if not issubclass(type(module), ModuleType):
        return None
    return object.__getattribute__(module, "__dict__").get("__file__")


def _definitions(file: str) -> Iterator[list[str]]:
    """The functions that a file defines, each as [function] or [class, method]."""
    with open(file, "rb") as source:
        body = ast.parse(source.read()).body
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield from ([node.name, method.name] for method in node.body if isinstance(method, ast.FunctionDef))
        elif isinstance(node, ast.FunctionDef):
            yield [node.name]


def main() -> None:
    request = json.load(sys.stdin)
    key = request.pop("key")
    test_files = set(map(os.path.abspath, request["test_files"]))
    # Bound now, since the code under test may replace them in their modules.
    write = os.write
    quote = json.encoder.encode_basestring_ascii
    exit_now = os._exit
    channel = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # what tests print stays out of the reports
    os.dup2(1, 2)

    def report(event: str, subject: str) -> None:
        write(channel, f"\n{key} {event} {quote(subject)}\n".encode())
        if event == "changed":
            return
        if witness._report is not report or vars(witness).keys() != attributes:
            report("changed", "the witness")

    def audit(event: str, _arguments: Any) -> None:
        """Report a search that could find the witness. Unlike everything else here, this hook cannot be removed."""
        if event in _SEARCHES and not _is_trusted(sys._getframe(1).f_code.co_filename, test_files):
            report("changed", f"a call of {event}")

    options = ["--rootdir=.", "--tb=no", "--maxfail=0", "--continue-on-collection-errors"]
    options += ["-o", "enable_assertion_pass_hook=true"]
    if importlib.util.find_spec("xdist"):  # its workers would have no witness
        options += ["-n", "0"]
    witness = Witness(report, test_files)
    attributes = set(vars(witness))
    sys.addaudithook(audit)
    source_folders = [os.path.abspath("."), os.path.abspath("src")]
    sys.path[:0] = source_folders
    os.environ["PYTHONPATH"] = os.pathsep.join(source_folders)  # for tests that start Python
    files = [file for file in request["files"] if os.path.isfile(file)]
    if files:
        pytest.main([*options, *files], plugins=[witness])
    report("finished", "")
    exit_now(0)  # tests may leave threads running


if __name__ == "__main__":
    main()
