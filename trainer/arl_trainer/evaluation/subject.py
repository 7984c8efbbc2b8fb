"""From a command line to a config for one device, and to the weights that are meant."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from arl_trainer.config.files import load_config, recipes, replace, stored_config
from arl_trainer.config.schema import Config
from arl_trainer.core.errors import UsageError
from arl_trainer.core.ranks import Ranks
from arl_trainer.core.terminal import notify
from arl_trainer.core.user_functions import is_user_function
from arl_trainer.runs.best import Validation
from arl_trainer.runs.checkpoints import Checkpoints
from arl_trainer.runs.folder import RunFolder

WEIGHTS_HELP = "of a run: final, best, latest or a checkpoint's step. By default final, or latest if it is unfinished"
# These come before the user's flags.
_ONE_ENGINE = ("--rollout.engine=auto", "--rollout.urls=[]", "--rollout.lag=0", "--rollout.tp=1")
_AWAKE = "--rollout.sleep=false"


@dataclass(frozen=True, slots=True, kw_only=True)
class Subject:
    config: Config
    run: Path | None = None
    weights: str | None = None  # final, best or checkpoint, for a run
    step: int | None = None
    checkpoint: Path | None = None  # whose weights replace those of model.name

    def __str__(self) -> str:
        return str(self.checkpoint or self.config.model.name)


def is_run(name: str) -> bool:
    return (Path(name) / "config.toml").is_file() and not (Path(name) / "config.json").exists()


def is_config(name: str) -> bool:
    return name.endswith(".toml") or (name in recipes() and not Path(name).is_dir())


def is_set(flags: Sequence[str], key: str) -> bool:
    return any(flag.partition("=")[0] == f"--{key}" for flag in flags)


def settings(source: str | None, flags: Sequence[str]) -> Config:
    """A run's, a file's or a recipe's settings, or the defaults, with any cluster layout taken out."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UsageError("This command uses one device. Run it without torchrun.")
    for flag in flags:
        if flag.startswith("--learner."):
            raise UsageError(f"{flag} has no effect, since nothing is trained. Leave it out.")
    flags = [*_ONE_ENGINE, _AWAKE, *flags]
    if source is None:
        with tempfile.NamedTemporaryFile(suffix=".toml") as empty:
            config = load_config(empty.name, flags)
    else:
        config = load_config(str(Path(source) / "config.toml") if is_run(source) else source, flags)
    if config.rollout.urls:
        raise UsageError("Servers may hold any weights, so they cannot stand for a model. Leave rollout.urls out.")
    alone = {"tp": 1, "pp": 1, "fsdp": False, "attention": "torch", "fp8": "none", "liger": False, "offload": False}
    # Only training calls the user's reward, estimator or filter, so their files are not run.
    algorithm = config.algorithm
    estimator = "grpo" if is_user_function(algorithm.estimator) else algorithm.estimator
    config = replace(config, "algorithm", estimator=estimator, filter="none")
    config = replace(config, "reward", source="environment", model=None)
    return replace(replace(config, "run", sinks=[]), "learner", **alone)


def of_config(source: str | None, flags: Sequence[str], weights: str | None) -> Subject:
    if weights is not None:
        raise UsageError("--weights chooses among a run's weights. Name a run folder, or leave it out.")
    return Subject(config=settings(source, flags))


def of_run(name: str, flags: Sequence[str], weights: str | None) -> Subject:
    """Takes no lock and writes nothing, so the run may be live."""
    folder = RunFolder(Path(name))
    if (folder.path / "checkpoint.json").is_file():
        run, number = folder.path.absolute().parents[1], folder.path.name.removeprefix("step_").lstrip("0") or "0"
        raise UsageError(f"{name} is a checkpoint. Name its run, as in: {run} --weights {number}")
    config, steps = settings(name, flags), folder.checkpoints.steps()
    last = max(steps, default=None)
    # A run that was extended, and then stopped or collapsed, still holds the model/ of its earlier end.
    finished = last is None or (
        last == stored_config(folder.path / "config.toml").run.steps and folder.model_step() in (None, last)
    )
    folders = {"final": folder.model, "best": folder.best}
    choices = [kind for kind, path in folders.items() if path.is_dir()]
    choices += ["latest"] * (last is not None) + list(map(str, steps))
    if not choices:
        raise UsageError(f"{name} has saved no weights yet. Wait for its first checkpoint, or lower checkpoint.every.")
    if weights is None:
        weights = "latest" if last is not None and not (finished and "final" in choices) else choices[0]
    if weights not in choices:
        raise UsageError(f"{name} has no weights {weights!r}. Pass --weights with one of: {', '.join(choices)}.")
    if weights in folders:
        if is_set(flags, "model.name"):
            raise UsageError(f"--model.name would replace the run's weights. Name that model, with --config {name}.")
        config = replace(config, "model", name=str(folders[weights]))
        if config.learner.lora_rank and not is_set(flags, "model.dtype"):  # 16 bits would round the merged update away
            config = replace(config, "model", dtype="float32")
            if not is_set(flags, "rollout.cache_tokens"):  # the same bytes as in the run
                tokens = max(config.rollout.cache_tokens // 2, config.rollout.max_context or 1)
                config = replace(config, "rollout", cache_tokens=tokens)
        step = _step_of_best(folder) if weights == "best" else last if finished else folder.model_step()
        return Subject(config=config, run=folder.path, weights=weights, step=step)
    chosen = _whole_checkpoint(folder.checkpoints, steps if weights == "latest" else [int(weights)])
    checkpoint = folder.checkpoints.path(chosen)
    return Subject(config=config, run=folder.path, weights="checkpoint", step=chosen, checkpoint=checkpoint)


def _whole_checkpoint(checkpoints: Checkpoints, steps: list[int]) -> int:
    alone = Ranks(0, 1, torch.device("cpu"))
    faults: list[str] = []
    for step in reversed(steps):
        if (fault := checkpoints.fault(step, alone)) is None:
            if faults:
                notify(f"warning: {' '.join(faults)} Step {step} takes its place.")
            return step
        faults.append(f"{checkpoints.path(step)} cannot be read: {fault}.")
    raise UsageError(f"{' '.join(faults)} Pass other --weights.")


def _step_of_best(folder: RunFolder) -> int | None:
    result = Validation.read(folder.best)
    if result is not None and result.settings is None:
        notify(f"warning: An earlier release picked {folder.best} on the test tasks, so its result leans high.")
    return None if result is None else result.step
