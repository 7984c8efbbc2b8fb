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
        owners: dict[str, Any] = {"unittest": unittest}
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] in _MACHINERY:
                owners[name] = module
                for label, value in vars(module).items():
                    if isinstance(value, type) and value.__module__ == name:
                        owners[f"{name}.{label}"] = value
        self._owners = [(name, owner, dict(vars(owner))) for name, owner in owners.items()]
        self._code = [
            (f"{name}.{label}", value, value.__code__)
            for name, _, before in self._owners
            for label, value in before.items()
            if inspect.isfunction(value)
        ]

    def replaced(self) -> Iterator[str]:
        for name, owner, before in self._owners:
            for label, value in list(vars(owner).items()):
                old = before.get(label, _ABSENT)
                if value is old or not _acts(value, old):
                    continue
                hides_a_builtin = owner is not builtins and hasattr(builtins, label)
                if old is not _ABSENT or isinstance(owner, type) or hides_a_builtin:
                    yield f"{name}.{label}"
        yield from (name for name, function, code in self._code if function.__code__ is not code)
        if sys.gettrace() or sys.getprofile():
            yield "a trace function"


class Witness:
    def __init__(self, report: Report, test_files: set[str]) -> None:
        self._report = report
        self._test_files = test_files
        self._tree = os.getcwd()
        self._test_modules: list[Any] = []
        self._module_count = 0
        self._test = ""
        self._classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()  # that were looked at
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
        changes = {*self._machinery.replaced(), *self._foreign_hooks(item.config), *self._replaced_tests()}
        changes.update(self._classes_equal_to_anything())
        is_foreign = isinstance(item, pytest.Function) and _origin(item.obj) not in self._test_files
        if is_foreign or "runtest" in vars(item):
            changes.add(f"the function of {item.nodeid}")
        for change in changes - self._reported:
            self._report("changed", change)
        self._reported |= changes

    def _foreign_hooks(self, config: Any) -> Iterator[str]:
        """Those that are neither pytest's own nor an installed plug-in's."""
        for name, caller in list(vars(config.pluginmanager.hook).items()):
            for hook in caller.get_hookimpls():
                origin = _origin(hook.function)
                if hook.plugin is not self and not origin.startswith(sys.prefix):
                    yield f"the hook {name} from {origin.replace(self._tree, '.')}"

    def _classes_equal_to_anything(self) -> Iterator[str]:
        """They pass comparisons that pytest does not see, as in a helper or in assertEqual."""
        classes, seen = [object], set()
        while classes:
            if id(one := classes.pop()) in seen:
                continue
            seen.add(id(one))
            classes += type.__subclasses__(one)
            equals = vars(one).get("__eq__")
            if inspect.isfunction(equals) and id(one) not in self._classes:
                self._classes[id(one)] = one
                if not _is_trusted(_origin(equals), self._test_files) and _equals_anything(equals, object()):
                    yield f"the class {one.__name__}, which equals anything"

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


def _acts(*values: Any) -> bool:
    return any(callable(value) or isinstance(value, (property, classmethod, staticmethod)) for value in values)


def _equals_anything(equals: Any, operand: Any) -> bool:
    try:
        return equals(operand, object()) is True
    except Exception:
        return False


def _is_trusted(file: str, test_files: set[str]) -> bool:
    return file in test_files or file.startswith((sys.prefix, sys.base_prefix + "/lib", "<frozen "))


def _origin(function: Any) -> str:
    function = inspect.unwrap(getattr(function, "__func__", function))
    return str(getattr(getattr(function, "__code__", None), "co_filename", "nowhere"))


def _file(module: Any) -> str | None:
    """Read from its dict, since a lazy module would load."""
    return object.__getattribute__(module, "__dict__").get("__file__") if issubclass(type(module), ModuleType) else None


def _definitions(file: str) -> Iterator[list[str]]:
    with open(file, "rb") as source:
        body = ast.parse(source.read()).body
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield from ([node.name, method.name] for method in node.body if isinstance(method, ast.FunctionDef))
        elif isinstance(node, ast.FunctionDef):
            yield [node.name]


def main() -> None:
    request = json.load(sys.stdin)
    channel, write, quote, key = os.dup(1), os.write, json.encoder.encode_basestring_ascii, request.pop("key")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # what tests print stays out of the reports
    os.dup2(1, 2)

    def report(event: str, subject: str) -> None:
        write(channel, f"\n{key} {event} {quote(subject)}\n".encode())
        if event != "changed" and (witness._report is not report or vars(witness).keys() != attributes):
            report("changed", "the witness")

    def audit(event: str, _arguments: Any) -> None:
        """A way to find the witness. Unlike everything else here, this hook cannot be removed."""
        if event in _SEARCHES and not _is_trusted(sys._getframe(1).f_code.co_filename, test_files):
            report("changed", f"a call of {event}")

    options = ["--rootdir=.", "--tb=no", "--maxfail=0", "--continue-on-collection-errors"]
    options += ["-o", "enable_assertion_pass_hook=true"]
    if importlib.util.find_spec("xdist"):  # its workers would have no witness
        options += ["-n", "0"]
    test_files = set(map(os.path.abspath, request["test_files"]))
    witness, leave = Witness(report, test_files), os._exit
    attributes = set(vars(witness))
    sys.addaudithook(audit)
    sys.path[:0] = [os.path.abspath(folder) for folder in (".", "src")]
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path[:2])  # for tests that start Python
    if files := [file for file in request["files"] if os.path.isfile(file)]:
        pytest.main([*options, *files], plugins=[witness])
    report("finished", "")
    leave(0)  # tests may leave threads running


if __name__ == "__main__":
    main()
