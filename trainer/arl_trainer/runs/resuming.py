"""Loads the newest checkpoint that is whole, and says what has changed since it was saved."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from torch.distributed.checkpoint import CheckpointException

from arl_trainer.config.schema import KEYS, Config
from arl_trainer.core.errors import UsageError
from arl_trainer.core.formats import NEUTRAL_KEYS
from arl_trainer.core.ranks import Ranks
from arl_trainer.runs.checkpoints import Checkpoints
from arl_trainer.runs.folder import differences
from arl_trainer.runs.pickles import data_only


def load_newest(
    checkpoints: Checkpoints, steps: Sequence[int], load: Callable[[Path], None], ranks: Ranks
) -> tuple[int | None, dict[int, str]]:
    """Return the step that was loaded, and what is wrong with each later one. Every rank calls this."""
    faults: dict[int, str] = {}
    for step in reversed(steps):
        fault = checkpoints.fault(step, ranks) or _fault_in_loading(checkpoints, step, load, ranks)
        if fault is None:
            return step, faults
        faults[step] = fault
    if faults:
        raise checkpoints.none_is_whole(faults)
    return None, {}


def changes_since(checkpoints: Checkpoints, step: int, config: Config, inputs: Mapping[str, str]) -> Iterator[str]:
    stamp = checkpoints.stamp(step) or {}
    if "inputs" not in stamp:
        yield (
            "An earlier release saved this run, with no checksums and no record of its input files. Evaluation now "
            "draws a fair sample and counts failures as losses, so eval/* may shift here."
        )
    for name, before in stamp.get("inputs", {}).items():
        if inputs.get(name, before) != before:
            yield f"Since step {step}, {name} has changed, so the steps before and after may not compare."
    for line in differences(
        checkpoints.config(step), config, [key for key in KEYS if not key.startswith(NEUTRAL_KEYS)]
    ):
        yield f"Since step {step}, a setting has changed. {line}"


def last_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[-1]


def _fault_in_loading(checkpoints: Checkpoints, step: int, load: Callable[[Path], None], ranks: Ranks) -> str | None:
    """Without checksums, an error is the only sign of damage. With them, it has another cause."""
    fault = None
    try:
        with data_only():
            load(checkpoints.path(step))
    except UsageError:
        raise
    except (CheckpointException, Exception) as error:
        fault = last_line(error)
        if "sha256" in (checkpoints.stamp(step) or {}):
            raise UsageError(f"{checkpoints.path(step)} is whole, but cannot be loaded: {fault}") from error
    return next(filter(None, ranks.gather(fault)), None)
