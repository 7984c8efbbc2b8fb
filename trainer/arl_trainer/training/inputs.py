"""Fingerprints of what decides a run's results beside its config, by which a resume can say what has changed."""

import hashlib
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from arl_envs.registry import BUILTIN
from arl_envs.resources import home
from arl_trainer.config.schema import Config
from arl_trainer.core.errors import UsageError
from arl_trainer.core.redaction import leaves
from arl_trainer.models.pretrained import Pretrained
from arl_trainer.rollout.starts import HeldOut, digest

WHOLE_BYTES = 4 << 30  # of one input. Beyond it, each file is read at this many places
PLACES, PLACE_BYTES = 64, 1 << 16
_PACKAGES = (
    *("arl-trainer", "torch", "transformers", "tokenizers", "peft", "megatron-core", "vllm"),
    *("gymnasium", "alfworld", "textworld", "scienceworld", "bm25s", "sympy", "latex2sympy2-extended"),
)


def fingerprints(config: Config, pretrained: Pretrained, held_out: HeldOut) -> dict[str, str]:
    """By what a message should call each input."""
    run_folder = Path(config.run.dir).resolve()
    found = {name: _of_path(path, run_folder) for name, path in _paths(config) if os.path.exists(path)}
    found["the model's chat template"] = digest(str(pretrained.tokenizer.chat_template))
    found["the environment's tasks"] = held_out.training_digest
    if revision := getattr(pretrained.config, "_commit_hash", None):
        found[f"the hub's {pretrained.name}"] = revision
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[f"the version of {package}"] = metadata.version(package)
    return found


def check_split_is_unchanged(config: Config, recorded: Mapping[str, str]) -> None:
    """A file that is divided into training and test tasks is divided anew once its rows change."""
    members = list(config.env.members().values())
    for member in members[1:] if config.eval.data else members:
        file, before = Path(member.data or "").expanduser(), recorded.get(_label("env.data", member.data or ""))
        if before and file.is_file() and before != _of_path(file, Path(config.run.dir)):
            raise UsageError(
                f"env.data, {file}, has changed since the run was saved. The test is a part of that file, so it could "
                "now hold tasks that were trained on. Restore the file, or name a test of its own with --eval.data."
            )


def _label(key: str, value: str) -> str:
    return f"{key} ({value})"


def _paths(config: Config) -> Iterator[tuple[str, Path]]:
    named = [("model.name", config.model.name), ("reward.model", config.reward.model)]
    named += [("eval.data", config.eval.data), ("sft.data", config.sft.data)]
    if config.algorithm.filter == "farthest-point":
        named.append(("algorithm.encoder", config.algorithm.encoder))
    members = config.env.members().values()
    for member in members:
        fetched = str(home() / member.name) if member.name in BUILTIN else None
        named.append(("env.data", member.data or fetched))
    for path, value in leaves(config.model_dump(include={"env", "eval", "curriculum"})):
        if "options" in path and isinstance(value, str) and _names_data(value):
            named.append((f"the option {path[-1]}", value))
    yield from ((_label(key, value), Path(value).expanduser()) for key, value in named if value)
    own_code = [member.name for member in members if member.name not in BUILTIN]
    own_code += [config.reward.source, config.algorithm.estimator, config.algorithm.filter]
    for name in own_code:
        if ":" in name:
            yield from _source_files(name.rpartition(":")[0])


def _names_data(value: str) -> bool:
    """A folder counts only if it is no general place such as /tmp, or the working one."""
    path = Path(os.path.expanduser(value))
    is_own_folder = (
        os.path.isdir(path) and len(path.resolve().parts) > 2 and not Path.cwd().is_relative_to(path.resolve())
    )
    return os.path.isfile(path) or is_own_folder


def _source_files(place: str) -> Iterator[tuple[str, Path]]:
    """The user's file or module, and the modules beside it that have been imported."""
    file = place if place.endswith(".py") else getattr(sys.modules.get(place), "__file__", None)
    if file is None:
        return
    yield f"the file {place}", Path(file)
    folder = Path(file).resolve().parent
    for name, module in list(sys.modules.items()):
        other = getattr(module, "__dict__", {}).get("__file__")
        is_ours = name.startswith(("arl_", "_arl_"))
        if isinstance(other, str) and other.startswith(f"{folder}/") and not is_ours:
            relative = Path(other).relative_to(folder)
            if "site-packages" not in relative.parts and not other.startswith(sys.base_prefix + "/lib/"):
                yield f"the file {relative} beside {place}", Path(other)


def _of_path(path: Path, run_folder: Path) -> str:
    files = [path] if path.is_file() else sorted(_files_in(path, run_folder))
    whole = sum(file.stat().st_size for file in files) <= WHOLE_BYTES
    total = hashlib.sha256()
    for file in files:
        size = file.stat().st_size
        total.update(ascii((str(file.relative_to(path)), size)).encode())
        with suppress(PermissionError), file.open("rb") as content:
            if whole:
                total.update(hashlib.file_digest(content, "sha256").digest())
                continue
            for offset in range(0, size, max(PLACE_BYTES, size // PLACES)):
                total.update(os.pread(content.fileno(), PLACE_BYTES, offset))
    return total.hexdigest()[:24]


def _files_in(folder: Path, run_folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        left_out = [
            name for name in folders if name.startswith((".", "__")) or Path(parent, name).resolve() == run_folder
        ]
        folders[:] = [name for name in folders if name not in left_out]
        yield from (file for name in names if not name.startswith(".") and (file := Path(parent, name)).is_file())
