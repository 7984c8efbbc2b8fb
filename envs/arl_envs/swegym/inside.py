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
_PAGE = 100


def restore(start: str) -> None:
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


def view(path: str, first: int, last: int | None) -> str:
    if os.path.isdir(path):
        return "\n".join(sorted(entry.name + "/" * entry.is_dir() for entry in os.scandir(path)))
    lines = _read(path).splitlines()
    if lines and not 1 <= first <= min(len(lines), last or first):
        raise ValueError(f"Give a range within the file's {len(lines)} lines.")
    shown = enumerate(lines[first - 1 : last or first + _PAGE - 1], first)
    return "\n".join(
        [f"{path} has {len(lines)} lines.", *(f"{n}\t{line.decode(errors='replace')}" for n, line in shown)]
    )


def create(path: str, text: str) -> str:
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError(f"{path} is not a file.")
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text.encode())
    return f"Wrote {path}."


def edit(path: str, old: str, new: str) -> str:
    data, before, after = _read(path), old.encode(), new.encode()
    if before not in data and b"\r\n" in data:  # the viewer does not show line ends
        before, after = before.replace(b"\n", b"\r\n"), after.replace(b"\n", b"\r\n")
    if data.count(before) != 1:
        raise ValueError(f"The text must occur once in {path}, but occurs {data.count(before)} times.")
    Path(path).write_bytes(data.replace(before, after))
    return f"Edited {path} at line {len((data[: data.index(before)] + b'.').splitlines())}."


def apply(patch: str) -> None:
    result = subprocess.run(["git", "apply", "-"], input=f"{patch}\n".encode(), capture_output=True, check=False)
    if result.returncode:
        raise ValueError(result.stderr.decode(errors="replace").strip())


def rebuild(start: str, patch: str, test_patch: str, control: str, files: list[str]) -> None:
    """Make the tree to grade: a fresh copy, the agent's changes to the source, and the hidden tests.

    Each of `files` also gets a test named `control`, which fails.
    """
    fixed, hidden, original = _touched(patch), _touched(test_patch), _listing(start)
    tests = _test_files(original, fixed, hidden)
    test_folders = {str(folder) for name in tests for folder in Path(name).parents if _TESTS.search(str(folder))}
    test_modules = {os.path.splitext(name)[0] for name in tests} | test_folders
    known = {_top(name) for name in [*original, *fixed]}

    def is_source(name: str) -> bool:
        if name in tests or _CONFIGURATION.search(name):
            return False
        if name in original or name in fixed:
            return True
        # A new module must not stand in for one that the tests import.
        places = {name.split(".")[0], os.path.splitext(name)[0], *map(str, Path(name).parents)}
        return not places & test_modules and (_top(name) in known or not _is_taken(_top(name)))

    kept = {}
    for name, mode in _changes(start).items():
        if is_source(name):
            with contextlib.suppress(OSError):
                kept[name] = mode, Path(name).read_bytes() if stat.S_ISREG(mode) else None
    restore(start)
    apply(test_patch)
    for name in files:
        if name.endswith(".py") and os.path.isfile(name):
            with open(name, "a") as file:
                file.write(f"\n\ndef {control}():\n    assert len({control!r}) == 3\n")
    for name in kept:
        with contextlib.suppress(OSError):
            os.unlink(name)
    for name, (mode, data) in kept.items():
        with contextlib.suppress(OSError):  # such as a file where the fresh copy has a folder
            if data is not None:
                Path(name).parent.mkdir(parents=True, exist_ok=True)
                Path(name).write_bytes(data)
                os.chmod(name, 0o644 | mode & 0o111)


def seals(start: str, patch: str, test_patch: str) -> dict[str, list[int]]:
    """For the tests' code and configuration: what changes if a file is written to, even if it is then put back."""
    tests = _test_files(_listing(start), _touched(patch), _touched(test_patch))
    names = [name for name in _listing(".") if (name in tests and name.endswith(".py")) or _CONFIGURATION.search(name)]
    return {name: [os.lstat(name).st_ino, os.lstat(name).st_ctime_ns] for name in names}


def _test_files(original: dict[str, int], fixed: set[str], hidden: set[str]) -> set[str]:
    return {name for name in original if _TESTS.search(name) and name not in fixed} | hidden


def _is_taken(top: str) -> bool:
    """Whether Python or an installed package has a module of this name."""
    module = os.path.basename(top).split(".")[0]
    if module in ("sitecustomize", "usercustomize"):
        return True
    return module.isidentifier() and (module in sys.modules or importlib.util.find_spec(module) is not None)


def _read(path: str) -> bytes:
    if not os.path.isfile(path):
        raise ValueError(f"There is no file {path}.")
    return Path(path).read_bytes()


def _top(name: str) -> str:
    return "/".join(name.split("/")[: 2 if name.startswith("src/") else 1])


def _touched(patch: str) -> set[str]:
    return set(re.findall(r"^(?:--- a/|\+\+\+ b/|rename (?:from|to) )([^\t\r\n]+)", patch, re.MULTILINE))


def _listing(root: str) -> dict[str, int]:
    """The kind and executable bit of everything but folders."""
    found, folders = {}, [""]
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
                    found[folder + entry.name] = stat.S_IFMT(mode) | mode & stat.S_IXUSR
    return found


def _changes(start: str) -> dict[str, int]:
    """The mode of each path that differs from the starting tree, which is 0 if it was deleted."""
    before, now = _listing(start), _listing(".")

    def same(name: str) -> bool:
        try:
            if stat.S_ISLNK(now[name]):
                return os.readlink(name) == os.readlink(f"{start}/{name}")
            return filecmp.cmp(name, f"{start}/{name}")
        except OSError:
            return False

    names = sorted({*before, *now})
    return {name: now.get(name, 0) for name in names if before.get(name) != now.get(name) or not same(name)}


def main() -> None:
    operation, arguments = json.load(sys.stdin)
    try:
        value, done = globals()[operation](**arguments), True
    except (OSError, ValueError, MemoryError) as error:
        value, done = str(error) or type(error).__name__, False
    if isinstance(value, str) and len(value) > 8000:
        value = f"{value[:4000]}\n[...]\n{value[-4000:]}"
    print(json.dumps([done, value]))


if __name__ == "__main__":
    main()
