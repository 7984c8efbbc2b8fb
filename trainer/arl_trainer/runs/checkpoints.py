"""A run's checkpoints: their stamps, their checksums, and the reference that they share."""

import hashlib
import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from arl_trainer.config.files import stored_config, to_toml
from arl_trainer.config.schema import Config
from arl_trainer.config.stored import CONFIG_FILE
from arl_trainer.core import files
from arl_trainer.core.errors import UsageError
from arl_trainer.core.formats import FORMAT_VERSION, REFERENCE_FOLDER, check_version
from arl_trainer.core.ranks import Ranks
from arl_trainer.core.snapshot import naming_the_cause
from arl_trainer.runs.pickles import fault_in_indexes

STAMP = "checkpoint.json"


class Checkpoints:
    """A folder of checkpoints, each named by its step."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step_{step:06}"

    def steps(self) -> list[int]:
        numbers = (folder.name.removeprefix("step_") for folder in self.folder.glob("step_*"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def stamp(self, step: int) -> dict[str, Any] | None:
        """The content of a checkpoint's checkpoint.json, or None if it is missing or damaged."""
        file = self.path(step) / STAMP
        try:
            stamp = dict(json.loads(file.read_bytes()))
            version = stamp["format_version"]
        except (OSError, ValueError, KeyError, TypeError):
            return None
        check_version(file, version)
        if stamp.get("step") != step:
            return None
        has_its_tables = isinstance(stamp.get("sha256"), dict) and isinstance(stamp.get("inputs"), dict)
        return stamp if has_its_tables or version == 1 else None  # format 1 had neither

    def newest(self) -> int | None:
        """The last step whose stamp and settings can be read. Its weights are checked when they load."""
        faults = {step: self._fault_in_settings(step) for step in self.steps()}
        readable = [step for step, fault in faults.items() if fault is None]
        if faults and not readable:
            raise self.none_is_whole({step: fault for step, fault in faults.items() if fault})
        return max(readable, default=None)

    def recorded_inputs(self) -> dict[str, str]:
        """The fingerprints of the run's inputs, as the newest checkpoint recorded them."""
        step = self.newest()
        if step is None:
            return {}
        stamp = self.stamp(step) or {}
        return dict(stamp.get("inputs", {}))

    def config(self, step: int) -> Config:
        return stored_config(self.path(step) / CONFIG_FILE)

    def fault(self, step: int, ranks: Ranks) -> str | None:
        """What is wrong with a checkpoint, or None. Every rank calls this, and reads its share of the files."""
        if fault := self._fault_in_settings(step):
            return fault
        stamp = self.stamp(step) or {}
        recorded = stamp.get("sha256", {})
        names = sorted(recorded)
        for name, found in zip(names, _checksums(self.path(step), names, ranks), strict=True):
            if found != recorded[name]:
                return f"{name} is missing" if found is None else f"{name} does not match its checksum"
        return fault_in_indexes(self.path(step))

    def none_is_whole(self, faults: dict[int, str]) -> UsageError:
        """The error for a run whose every checkpoint is damaged."""
        lines = [f"{self.path(step)} cannot be read: {fault}." for step, fault in faults.items()]
        fix = "No earlier checkpoint can take its place. Restore it from a copy, or move it away to start again."
        return UsageError("\n".join([*lines, fix]))

    def link_reference(self, step: int) -> dict[str, str]:
        """Give a staged checkpoint hard links to the newest one's reference, and return those files' checksums.

        There are none if that has no reference, or if the filesystem has no links. It must then be written.
        """
        earlier = [saved for saved in self.steps() if saved < step]
        if not earlier:
            return {}
        source = self.path(earlier[-1])
        recorded = (self.stamp(earlier[-1]) or {}).get("sha256", {})
        linked = {name: recorded[name] for name in recorded if Path(name).parent == Path(REFERENCE_FOLDER)}
        if not linked:
            return {}
        staged = files.staging(self.path(step))
        try:
            (staged / REFERENCE_FOLDER).mkdir()
            for name in linked:
                (staged / name).hardlink_to(source / name)
        except OSError:
            shutil.rmtree(staged / REFERENCE_FOLDER, ignore_errors=True)
            return {}
        return linked

    def commit(
        self, step: int, config: Config, inputs: dict[str, str], linked: Mapping[str, str], ranks: Ranks
    ) -> bool:
        """Stamp a staged checkpoint and give it its name. Every rank calls this.

        Return whether the linked files still have their checksums. The stamp keeps those, so damage is never blessed.
        """
        staged = files.staging(self.path(step))

        @naming_the_cause()
        def add_config_and_list_files() -> list[str]:
            files.write(staged / CONFIG_FILE, to_toml(config))
            return sorted(str(file.relative_to(staged)) for file in staged.rglob("*") if file.is_file())

        names = ranks.agreed(add_config_and_list_files)
        found = dict(zip(names, _checksums(staged, names, ranks), strict=True))

        @naming_the_cause()
        def stamp_and_rename() -> None:
            stamp = {"format_version": FORMAT_VERSION, "step": step, "sha256": {**found, **linked}, "inputs": inputs}
            files.write(staged / STAMP, json.dumps(stamp, indent=1))
            files.commit(self.path(step))

        ranks.agreed(stamp_and_rename)
        return linked.items() <= found.items()

    def drop(self, *, after: int) -> None:
        """Delete the checkpoints after a step, the newest first."""
        for step in reversed(self.steps()):
            if step > after:
                files.remove(self.path(step))

    def _fault_in_settings(self, step: int) -> str | None:
        stamp = self.stamp(step)
        if stamp is None:
            return f"{STAMP} is missing or damaged"
        recorded = stamp.get("sha256", {}).get(CONFIG_FILE)
        if recorded and recorded != _checksum(self.path(step) / CONFIG_FILE):
            return f"{CONFIG_FILE} does not match its checksum"
        try:
            self.config(step)
        except UsageError:
            return f"{CONFIG_FILE} is missing or damaged"
        return None


def _checksums(folder: Path, names: Sequence[str], ranks: Ranks) -> list[str | None]:
    @naming_the_cause()
    def read(mine: Sequence[str]) -> list[str | None]:
        return [_checksum(folder / name) for name in mine]

    return ranks.map(read, names)


def _checksum(file: Path) -> str | None:
    if not file.is_file():
        return None
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
