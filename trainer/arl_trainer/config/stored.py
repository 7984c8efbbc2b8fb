"""What is special about the config.toml that a run wrote: its folder, its secrets and its older formats."""

import json
from pathlib import Path
from typing import Any

from arl_trainer.core.errors import UsageError
from arl_trainer.core.redaction import HIDDEN, leaves, mapped, redacted, secrets_in

CONFIG_FILE = "config.toml"
SECRETS_FILE = ".secrets.json"  # only its owner can read it
# The defaults of these have changed between releases, or depend on the machine. So have those of [algorithm].
_KEPT_WHEN_UNSET = ("sft.steps", "rollout.engine", "rollout.max_context", "rollout.keep_task")

Raw = dict[str, dict[str, Any]]


def migrate(raw: Raw, version: int) -> None:
    if version == 1:
        raw["rollout"].setdefault("keep_task", False)


def run_folder_of(file: Path) -> Path | None:
    """The run that holds this config now, wherever it was written."""
    if file.name != CONFIG_FILE:
        return None
    if (file.parent / "checkpoint.json").exists() and file.absolute().parents[1].name == "checkpoints":
        return file.absolute().parents[2]
    return file.parent if any((file.parent / name).exists() for name in ("metrics.jsonl", "checkpoints")) else None


def keep_settings(raw: Raw, stored: Raw) -> None:
    """A resumed run keeps what it ran with, where the command leaves a key to its default."""
    keys = list(_KEPT_WHEN_UNSET)
    if raw["algorithm"].get("preset", "sampo") == stored["algorithm"].get("preset"):
        keys += [f"algorithm.{name}" for name in stored["algorithm"]]
    for section, name in (key.split(".") for key in keys):
        if name in stored[section] and raw[section].get(name, "auto") == "auto":
            raw[section][name] = stored[section][name]


def secrets_as_json(settings: Raw) -> str | None:
    secrets = {_dotted(path): value for path, value in secrets_in(settings)}
    return json.dumps(secrets, indent=1) if secrets else None


def with_secrets(raw: Raw, folder: Path) -> Raw:
    """Put back what `redacted` took out, as far as this user can read it."""
    try:
        secrets = dict(json.loads((folder / SECRETS_FILE).read_bytes()))
    except (OSError, ValueError, TypeError):  # `require_secrets` then names each one that is missing
        return raw
    whole = mapped(raw, lambda path, value: secrets.get(_dotted(path), value))
    as_stored = dict(leaves(redacted(whole)))
    # A value that was edited since stays as it is.
    restored: Raw = mapped(
        raw, lambda path, value: secrets.get(_dotted(path), value) if as_stored[path] == value else value
    )
    return restored


def require_secrets(raw: Raw, file: Path) -> None:
    for path, value in leaves(raw):
        if isinstance(value, str) and HIDDEN in value:
            key = _dotted(path[: next((place for place, part in enumerate(path) if isinstance(part, int)), None)])
            raise UsageError(f"{file} does not hold the secret in {key}. Pass it as --{key} VALUE.")


def _dotted(path: tuple[str | int, ...]) -> str:
    return ".".join(map(str, path))
