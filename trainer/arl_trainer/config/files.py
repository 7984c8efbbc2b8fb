"""Reads a config from a TOML file or a shipped recipe and the flags on top of it, and writes one back."""

import difflib
import os
import re
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from arl_trainer.config import stored
from arl_trainer.config.flags import Flag, assign, parse_flags, toml_value
from arl_trainer.config.presets import PRESETS, length_defaults, preset_values
from arl_trainer.config.schema import KEYS, SECTIONS, Config
from arl_trainer.config.sections import MixedEnv, Stage
from arl_trainer.config.stored import Raw
from arl_trainer.core.errors import UsageError, suggest
from arl_trainer.core.formats import FORMAT_VERSION, check_version
from arl_trainer.core.redaction import leaves, redacted, remember_secrets
from arl_trainer.core.terminal import printable

LISTS = ("rollout.urls", "run.sinks", "env.mix", "curriculum.stages")
TABLES = ("env.options", "eval.options", "model.template_kwargs")


def recipes() -> dict[str, Path]:
    folder = Path(str(files("arl_trainer"))) / "recipes"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def load_config(source: str, flags: Sequence[str] = (), *, resuming: bool = False) -> Config:
    """`source` is a TOML file or a recipe's name, and `flags` are `--section.key value` pairs.

    With `resuming`, a run that is already in the folder keeps the defaults that it began with.
    """
    path = Path(source) if Path(source).is_file() else recipes().get(source)
    if path is None:
        raise UsageError(f"{source} is neither a file nor a shipped recipe. {suggest(Path(source).stem, recipes())}")
    raw, is_stored = _read(path)
    if is_stored and (folder := stored.run_folder_of(path)):
        raw = stored.with_secrets(raw, folder)
        if Path(str(raw["run"].get("dir"))).resolve() != folder.resolve():
            raw["run"]["dir"] = str(folder)
    remember_secrets(raw)
    _override(raw, _overrides(flags), is_stored=is_stored)
    if is_stored:
        stored.require_secrets(raw, path)
    return _validated(raw, path.stem, resuming=resuming)


def config_from(sections: dict[str, Any], name: str = "run", *, resuming: bool = False) -> Config:
    """From what a TOML file would hold. `name` stands for the recipe's in the default run folder."""
    return _validated(_checked_sections(sections, "The config"), name, resuming=resuming)


def stored_config(file: Path) -> Config:
    """As a run wrote it, without its secrets."""
    return _validated(redacted(_read(file)[0]), file.stem, resuming=False)


def _validated(raw: Raw, name: str, *, resuming: bool) -> Config:
    remember_secrets(raw)
    _check_text(raw)
    if resuming:
        _keep_stored_settings(raw, Path(_folder(raw, name)))
    config = _parsed(raw)
    config = replace(config, "model", name=os.path.expanduser(config.model.name))
    steps = config.affordable_steps() if config.run.budget else config.run.steps
    return replace(config, "run", dir=_folder(raw, name), steps=steps)


def _parsed(raw: Raw) -> Config:
    try:
        return Config.model_validate(raw)
    except ValidationError as error:
        raise UsageError("\n".join(map(_explain, error.errors()))) from None


def _keep_stored_settings(raw: Raw, folder: Path) -> None:
    for file in sorted(folder.glob(f"checkpoints/step_*/{stored.CONFIG_FILE}"), reverse=True):
        with suppress(UsageError):  # the run folder's own check names a damaged one
            stored.keep_settings(raw, _as_tables(stored_config(file)))
            return


def _folder(raw: Raw, name: str) -> str:
    preset, seed = raw["algorithm"].get("preset", "sampo"), raw["run"].get("seed", 0)
    return os.path.expanduser(str(raw["run"].get("dir") or f"runs/{printable(name)}-{preset}-seed{seed}"))


def _check_text(raw: Raw) -> None:
    for path, value in leaves(raw):
        if re.search("[\0\ud800-\udfff]", f"{'.'.join(map(str, path))} {value if isinstance(value, str) else ''}"):
            raise UsageError(f"{'.'.join(map(str, path))} holds a NUL, or a byte that is not UTF-8. Take it out.")


def replace(config: Config, section: str, **values: Any) -> Config:
    return config.model_copy(update={section: getattr(config, section).model_copy(update=values)})


def to_toml(config: Config) -> str:
    """Without its secrets."""
    return tomli_w.dumps({"format_version": FORMAT_VERSION} | redacted(_as_tables(config)))


def _as_tables(config: Config) -> Raw:
    raw = config.model_dump(exclude_none=True)
    raw["algorithm"] = {key: "none" if value is None else value for key, value in config.algorithm}
    return raw


def _read(path: Path) -> tuple[Raw, bool]:
    """Return the sections, and whether a run wrote the file."""
    try:
        raw = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f'{path} is not valid TOML: {error}. Text needs quotes, as in name = "sokoban".') from None
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    version = raw.pop("format_version", None)
    if version is None and stored.run_folder_of(path) and not raw:
        raise UsageError(f"{path} is empty. Each checkpoint holds a copy of it, which can take its place.")
    if version is not None:
        check_version(path, version)
    sections = _checked_sections(raw, str(path))
    if version is not None:
        stored.migrate(sections, version)
    return sections, version is not None


def _checked_sections(raw: dict[str, Any], path: str) -> Raw:
    for name, section in raw.items():
        if not isinstance(section, dict):
            hint = f"Write [{name}] on a line, and its keys below." if name in SECTIONS else _nearest_key(name)
            raise UsageError(f"{path}: {name} stands outside any section. {hint}")
        if name not in SECTIONS:
            raise UsageError(f"{path}: there is no section [{name}]. {suggest(name, SECTIONS)}")
        for key in section:
            _check_key(f"{name}.{key}", f"{path}: there")
    return {name: raw.get(name, {}) for name in SECTIONS}


def _check_key(key: str, opening: str) -> None:
    if key not in KEYS:
        raise UsageError(f"{opening} is no key {key}. {_nearest_key(key)}")


def _nearest_key(key: str) -> str:
    """Prefers the same name in another section, then a like name in the same section, then any like name."""
    section, _, name = key.lower().rpartition(".")
    names = {known: known.partition(".")[2] for known in KEYS}
    candidates = (
        [known for known in KEYS if known == key.lower()]
        or [known for known in KEYS if names[known] == name]
        or difflib.get_close_matches(key.lower(), [known for known in KEYS if known.startswith(f"{section}.")], 1, 0.8)
        or [known for known in KEYS if names[known] in difflib.get_close_matches(name, names.values(), 1)]
    )
    return f"Did you mean {' or '.join(candidates)}?" if candidates else "`arl train --help` lists the keys."


def _overrides(arguments: Sequence[str]) -> list[tuple[list[str], Any]]:
    """Return each flag's path and value. The schema converts text, except in a list or a free table."""
    overrides = []
    for flag in parse_flags(arguments):
        if not isinstance(flag, Flag):
            raise UsageError(f"{flag!r} is not a flag. Write settings as --section.key value.")
        key = ".".join(flag.path[:2])
        if key not in TABLES:  # in which any name is allowed
            _check_key(".".join(flag.path), "There")
        if flag.text is None:
            raise UsageError(
                f"{flag.written} has no value. Write {flag.written} VALUE, with true or false for a switch."
            )
        value = toml_value(flag.text) if key in TABLES or key in LISTS else flag.text
        overrides.append((flag.path, value))
    return overrides


def _override(raw: Raw, flags: list[tuple[list[str], Any]], *, is_stored: bool) -> None:
    given = {".".join(path): value for path, value in flags}
    if given.get("env.name", raw["env"].get("name")) != raw["env"].get("name"):
        raw["env"] = {key: value for key, value in raw["env"].items() if key not in ("options", "data")}
        raw["curriculum"] = {}
        raw["eval"] = {key: value for key, value in raw["eval"].items() if key not in ("options", "data", "split")}
    preset = str(raw["algorithm"].get("preset", "sampo"))
    if is_stored and given.get("algorithm.preset", preset) != preset and preset in PRESETS:
        # A stored config spells out its whole preset. Only what departs from it carries over to another.
        defaults = {key: "none" if value is None else value for key, value in preset_values(preset).items()}
        defaults |= length_defaults(preset, raw["rollout"].get("max_tokens", 0))
        raw["algorithm"] = {key: value for key, value in raw["algorithm"].items() if value != defaults.get(key)}
    for path, value in flags:
        assign(raw, path, value)


def _explain(error: ErrorDetails) -> str:
    key, value = ".".join(map(str, error["loc"])), error["input"]
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    if error["type"] == "extra_forbidden":  # only within a list of tables, since the sections are checked before
        known = (MixedEnv if key.startswith("env.") else Stage).model_fields
        return f"There is no key {key}. {suggest(str(error['loc'][-1]), known)}"
    if error["type"] == "missing" and len(error["loc"]) > 2:
        return f"{key} is not set. Each such table needs it."
    if error["type"] == "missing":
        return f"{key} is not set. Put it in the config file, or pass --{key} VALUE."
    if error["type"] == "literal_error":
        return f"{key} is {value!r}, but must be {error['ctx']['expected']}."
    if error["type"] == "dict_type":
        return f"{key} is {value!r}, but must be a table. Pass --{key}.NAME VALUE."
    return f"{key} is {value!r:.100}. {error['msg']}."
