"""Downloads, checks and unpacks in a hidden folder, so that nothing partial or unchecked ever takes a real name."""

import os
import shutil
import zipfile
import zlib
from pathlib import Path
from typing import Any

import pooch
from filelock import FileLock
from rich.console import Console

from arl_envs.datasets.sources import DATASETS, NO_DATA, Source
from arl_envs.errors import SetupError
from arl_envs.resources import cache_folder, home

TIMEOUT = 60  # seconds of silence
_CHUNK_BYTES = 2**16


class _BadFile(Exception):
    """A file is not the one that its source describes. The message completes a sentence about the file."""


def fetch(name: str, folder: str | os.PathLike[str] | None = None) -> Path:
    """Put the data of a built-in environment in `folder`, which is returned. What is already there is never replaced.

    An environment that needs no data gets a line that says so, and its folder is not made.
    """
    if name not in DATASETS and name not in NO_DATA:
        raise SetupError(f"There is no built-in environment {name!r}. Those with data are: {', '.join(DATASETS)}.")
    target = home() / name if folder is None else Path(folder).expanduser()
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if name in NO_DATA:
        console.print(f"{name} needs no data: {NO_DATA[name]}.")
        return target
    try:
        with FileLock(cache_folder("data") / f"{zlib.crc32(bytes(target.resolve())):x}.lock"):
            _fill(target, name, console)
    except OSError as error:
        raise SetupError(f"Cannot put the data of {name} in {target}: {error}.") from None
    console.print(f"The data of {name} is in {target}. {DATASETS[name].note}".strip())
    return target


def _fill(target: Path, name: str, console: Console) -> None:
    wanted = [source for source in DATASETS[name].sources if not _is_present(source, target, console)]
    if not wanted:
        return
    target_is_new = not target.exists()
    staging = target / ".partial"
    try:
        shutil.rmtree(staging, ignore_errors=True)  # a killed run's
        staging.mkdir(parents=True)
        ready = []
        for source in wanted:
            ready += _stage(source, target, staging, console)
        for path in ready:
            if not (target / path.name).exists():
                path.rename(target / path.name)
    except ConnectionError as error:
        steps = "".join(f"\n  {source.url}\n    as {target / source.file}" for source in wanted)
        raise SetupError(
            f"{error} Try again, or save these with a browser and then repeat the command, which checks them:{steps}"
        ) from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if target_is_new and target.is_dir() and not any(target.iterdir()):
            target.rmdir()  # an environment would take it for the data
    for source in wanted:
        console.print(f"{source.file}: checked against {source.check}.")


def _is_present(source: Source, target: Path, console: Console) -> bool:
    if not all((target / entry).exists() for entry in source.entries):
        return False
    if source.unpacks:
        console.print(f"{', '.join(source.unpacks)}: already there, and not checked. Delete to fetch again.")
        return True
    try:
        _check_hash(source, target / source.file)
    except _BadFile as fault:
        raise _users_file_is_bad(target / source.file, fault) from None
    console.print(f"{source.file}: already there, and checked against {source.check}.")
    return True


def _stage(source: Source, target: Path, staging: Path, console: Console) -> list[Path]:
    """The checked files and folders that the source gives. A zip that the user saved in `target` is used as it is."""
    saved_by_user = target / source.file
    if saved_by_user.is_file():
        try:
            return _check_and_unpack(source, saved_by_user, staging)
        except _BadFile as fault:
            raise _users_file_is_bad(saved_by_user, fault) from None
    console.print(f"Downloading {source.file}")
    _download(source, staging / source.file)
    try:
        return _check_and_unpack(source, staging / source.file, staging)
    except _BadFile as fault:
        raise ConnectionError(f"The download of {source.file} {fault}.") from None


def _users_file_is_bad(path: Path, fault: _BadFile) -> SetupError:
    return SetupError(f"{path} {fault}. Move it away, or choose another folder.")


def _download(source: Source, path: Path) -> None:
    # Not pooch.retrieve, whose files only their owner can read.
    downloader = pooch.HTTPDownloader(
        progressbar=True, chunk_size=_CHUNK_BYTES, timeout=TIMEOUT, hooks={"response": _refuse_a_web_page}
    )
    try:
        downloader(source.url, path, pooch=None)
    except OSError as error:
        raise ConnectionError(f"The download of {source.file} failed: {error}.") from None


def _refuse_a_web_page(response: Any, **_: Any) -> None:
    is_web_page = response.headers.get("Content-Type", "").lower().startswith("text/html")
    if is_web_page and response.ok and not response.is_redirect:
        raise ConnectionError("the server sent a web page, which usually asks for a login or a click")


def _check_and_unpack(source: Source, path: Path, staging: Path) -> list[Path]:
    _check_hash(source, path)
    if not source.unpacks:
        return [path]
    unpacked = staging / f"{source.file}.unpacked"
    _unzip(path, unpacked)
    for entry in source.unpacks:
        if not (unpacked / source.root / entry).is_dir():
            raise _BadFile(f"has no folder {Path(source.root, entry)}")
    return sorted((unpacked / source.root).iterdir())


def _check_hash(source: Source, path: Path) -> None:
    if source.sha256 is None:
        return
    digest = pooch.file_hash(str(path), alg="sha256")
    if digest != source.sha256:
        raise _BadFile(f"has the SHA-256 {digest}, but should have {source.sha256}")


def _unzip(path: Path, folder: Path) -> None:
    """zipfile checks each CRC, and writes a link as a plain file."""
    try:
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                if name.startswith("/") or ".." in name.split("/"):
                    raise _BadFile(f"holds the path {name!r}, which leaves its folder")
            archive.extractall(folder)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise _BadFile(f"is a damaged zip: {error}") from None
