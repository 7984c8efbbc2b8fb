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
    """A sentence for each input or setting that differs from those of a checkpoint."""
    stamp = checkpoints.stamp(step) or {}
    if "inputs" not in stamp:
        yield (
            "An earlier release saved this run, with no checksums and no record of its input files. Evaluation now "
            "draws a fair sample and counts failures as losses, so eval/* may shift here."
        )
    for name, before in stamp.get("inputs", {}).items():
        if inputs.get(name, before) != before:
            yield f"Since step {step}, {name} has changed, so the steps before and after may not compare."
    keys_that_matter = [key for key in KEYS if not key.startswith(NEUTRAL_KEYS)]
    for line in differences(checkpoints.config(step), config, keys_that_matter):
        yield f"Since step {step}, a setting has changed. {line}"


def last_line(error: BaseException) -> str:
    """The end of an error's message, which names the cause where a library puts a traceback before it."""
    message = str(error).strip() or type(error).__name__
    return message.splitlines()[-1]


def _fault_in_loading(checkpoints: Checkpoints, step: int, load: Callable[[Path], None], ranks: Ranks) -> str | None:
    """Load a checkpoint, and return the first fault that any rank met, or None."""
    fault = None
    try:
        with data_only():
            load(checkpoints.path(step))
    except UsageError:
        raise
    except (CheckpointException, Exception) as error:
        fault = last_line(error)
        # Without checksums, an error is the only sign of damage. With them, it has another cause.
        has_checksums = "sha256" in (checkpoints.stamp(step) or {})
        if has_checksums:
            raise UsageError(f"{checkpoints.path(step)} is whole, but cannot be loaded: {fault}") from error
    faults = [found for found in ranks.gather(fault) if found]
    return faults[0] if faults else None
