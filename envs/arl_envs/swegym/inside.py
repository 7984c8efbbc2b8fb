"""Every change to an episode's tree. This file runs inside the sandbox, so links in the tree lead nowhere.

It uses the instance's interpreter, which may be as old as Python 3.8. The request is JSON on standard input, and the
tree is the working directory.
"""

from __future__ import annotations

import contextlib
import filecmp
import hashlib
import importlib.util
import json
import os
import re
import stat
import subprocess
import sys
from pathlib import Path

_IGNORED = {".git", "__pycache__", ".pytest_cache"}
_CONFIGURATION = re.compile(
    r"(^|/)(conftest\b[^/]*|\.?pytest\.(ini|toml)|tox\.ini|setup\.cfg|pyproject\.toml|[^/]*\.(egg|dist)-info)(/|$)"
)
_TESTS = re.compile(r"(^|/)((tests?|_?testing)(\.py)?|test-data|test_[^/]*|[^/]*_test\.py)(/|$)")
_PAGE_LINES = 100
_MAX_REPLY_LENGTH = 8000
_DELETED = 0  # in place of a file's mode


def restore(start: str) -> None:
    """Replace the tree with a copy of the starting tree."""
    # These programs cope with locked folders and with any depth.
    subprocess.run(["chmod", "-R", "u+rwX", "."], check=False)
    subprocess.run(["find", ".", "-mindepth", "1", "-delete"], check=True)
    subprocess.run(["cp", "-dR", "--preserve=mode,timestamps", f"{start}/.", "."], check=True)


def state(start: str) -> str:
    """A digest of the differences from the starting tree."""
    digest = hashlib.sha256()
    for name, mode in _changes(start).items():
        digest.update(ascii((name, mode)).encode())
        with contextlib.suppress(OSError):
            if stat.S_ISLNK(mode):
                digest.update(os.fsencode(os.readlink(name)))
            elif stat.S_ISREG(mode):
                digest.update(hashlib.sha256(Path(name).read_bytes()).digest())
    return digest.hexdigest()


def view(path: str, first: int, last: int) -> str:
    """A folder's entries, or a file's numbered lines. With `last` at 0, it shows one page."""
    if os.path.isdir(path):
        names = [f"{entry.name}/" if entry.is_dir() else entry.name for entry in os.scandir(path)]
        return "\n".join(sorted(names))
    lines = _read(path).splitlines()
    last = last or first + _PAGE_LINES - 1
    if lines and not 1 <= first <= min(len(lines), last):
        raise ValueError(f"Give a range within the file's {len(lines)} lines.")
    shown = [f"{path} has {len(lines)} lines."]
    for number, line in enumerate(lines[first - 1 : last], first):
        shown.append(f"{number}\t{line.decode(errors='replace')}")
    return "\n".join(shown)


def create(path: str, text: str) -> str:
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError(f"{path} is not a file.")
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text.encode())
    return f"Wrote {path}."


def edit(path: str, old: str, new: str) -> str:
    data = _read(path)
    before = old.encode()
    after = new.encode()
    if before not in data and b"\r\n" in data:  # the viewer does not show line ends
        before = before.replace(b"\n", b"\r\n")
        after = after.replace(b"\n", b"\r\n")
    if data.count(before) != 1:
        raise ValueError(f"The text must occur once in {path}, but occurs {data.count(before)} times.")
    Path(path).write_bytes(data.replace(before, after))
    up_to_the_edit = data[: data.index(before)] + b"."  # the dot stands for the edit's own line
    return f"Edited {path} at line {len(up_to_the_edit.splitlines())}."


def apply(patch: str) -> None:
    result = subprocess.run(["git", "apply", "-"], input=f"{patch}\n".encode(), capture_output=True, check=False)
    if result.returncode:
        raise ValueError(result.stderr.decode(errors="replace").strip())


def rebuild(start: str, patch: str, test_patch: str, control: str, files: list[str]) -> None:
    """Make the tree to grade: a fresh copy, the agent's changes to the source, and the hidden tests.

    Each of `files` also gets a test named `control`, which fails.
    """
    changes = _changes_to_source(start, patch, test_patch)
    restore(start)
    apply(test_patch)
    for name in files:
        if name.endswith(".py") and os.path.isfile(name):
            with open(name, "a") as file:
                file.write(f"\n\ndef {control}():\n    assert len({control!r}) == 3\n")
    for name in changes:
        with contextlib.suppress(OSError):
            os.unlink(name)
    for name, (mode, data) in changes.items():
        if data is None:
            continue
        with contextlib.suppress(OSError):  # such as a file where the fresh copy has a folder
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(data)
            executable_bits = mode & 0o111
            os.chmod(name, 0o644 | executable_bits)


def fingerprints(start: str, patch: str, test_patch: str) -> dict[str, list[int]]:
    """For the tests' code and configuration: what changes if a file is written to, even if it is then put back."""
    tests = _test_files(_listing(start), patch, test_patch)
    found = {}
    for name in _listing("."):
        is_test_code = name in tests and name.endswith(".py")
        if is_test_code or _CONFIGURATION.search(name):
            status = os.lstat(name)
            found[name] = [status.st_ino, status.st_ctime_ns]
    return found


def _changes_to_source(start: str, patch: str, test_patch: str) -> dict[str, tuple[int, bytes | None]]:
    """The mode and content of each source file that the agent changed. Only a plain file has content."""
    original = _listing(start)
    tests = _test_files(original, patch, test_patch)
    test_modules = _modules_of(tests)
    expected = {*original, *_touched(patch)}
    own_packages = {_top_level(name) for name in expected}

    def is_source(name: str) -> bool:
        if name in tests or _CONFIGURATION.search(name):
            return False
        if name in expected:
            return True
        # A new module must not stand in for one that the tests import.
        modules = {name.split(".")[0], os.path.splitext(name)[0], *map(str, Path(name).parents)}
        if modules & test_modules:
            return False
        return _top_level(name) in own_packages or not _is_installed(_top_level(name))

    changes = {}
    for name, mode in _changes(start).items():
        if is_source(name):
            with contextlib.suppress(OSError):
                data = Path(name).read_bytes() if stat.S_ISREG(mode) else None
                changes[name] = (mode, data)
    return changes


def _test_files(original: dict[str, int], patch: str, test_patch: str) -> set[str]:
    """The files named like tests, but for those that the instance's own fix touches, and the hidden tests."""
    named_like_tests = {name for name in original if _TESTS.search(name)}
    return (named_like_tests - _touched(patch)) | _touched(test_patch)


def _modules_of(tests: set[str]) -> set[str]:
    """The paths of the test files without their suffix, and of the test folders that hold them."""
    modules = set()
    for name in tests:
        modules.add(os.path.splitext(name)[0])
        modules.update(str(folder) for folder in Path(name).parents if _TESTS.search(str(folder)))
    return modules


def _is_installed(top: str) -> bool:
    """Whether Python or an installed package has a module of this name."""
    module = os.path.basename(top).split(".")[0]
    if module in ("sitecustomize", "usercustomize"):
        return True
    return module.isidentifier() and (module in sys.modules or importlib.util.find_spec(module) is not None)


def _read(path: str) -> bytes:
    if not os.path.isfile(path):
        raise ValueError(f"There is no file {path}.")
    return Path(path).read_bytes()


def _top_level(name: str) -> str:
    """The package or module that a path belongs to."""
    depth = 2 if name.startswith("src/") else 1
    return "/".join(name.split("/")[:depth])


def _touched(patch: str) -> set[str]:
    """The paths that a patch changes."""
    return set(re.findall(r"^(?:--- a/|\+\+\+ b/|rename (?:from|to) )([^\t\r\n]+)", patch, re.MULTILINE))


def _listing(root: str) -> dict[str, int]:
    """The kind and executable bit of everything but folders."""
    found = {}
    folders = [""]
    while folders:
        folder = folders.pop()
        with contextlib.suppress(OSError):
            for entry in os.scandir(f"{root}/{folder}"):
                if entry.name in _IGNORED:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    folders.append(f"{folder}{entry.name}/")
                else:
                    mode = entry.stat(follow_symlinks=False).st_mode
                    found[folder + entry.name] = stat.S_IFMT(mode) | (mode & stat.S_IXUSR)
    return found


def _changes(start: str) -> dict[str, int]:
    """The mode of each path that differs from the starting tree."""
    before = _listing(start)
    now = _listing(".")
    changes = {}
    for name in sorted({*before, *now}):
        if before.get(name) != now.get(name) or not _same_content(name, f"{start}/{name}", now[name]):
            changes[name] = now.get(name, _DELETED)
    return changes


def _same_content(path: str, other: str, mode: int) -> bool:
    try:
        if stat.S_ISLNK(mode):
            return os.readlink(path) == os.readlink(other)
        return filecmp.cmp(path, other)
    except OSError:
        return False


def main() -> None:
    operation, arguments = json.load(sys.stdin)
    try:
        value = globals()[operation](**arguments)
        succeeded = True
    except (OSError, ValueError, MemoryError) as error:
        value = str(error) or type(error).__name__
        succeeded = False
    if isinstance(value, str) and len(value) > _MAX_REPLY_LENGTH:
        half = _MAX_REPLY_LENGTH // 2
        value = f"{value[:half]}\n[...]\n{value[-half:]}"
    print(json.dumps([succeeded, value]))


if __name__ == "__main__":
    main()
