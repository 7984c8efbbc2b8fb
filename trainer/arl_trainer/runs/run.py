"""What keeps a run safe: checkpoints, the best policy, signals and the guard's actions. Every rank calls it."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol, Self

from safetensors import SafetensorError
from torch.distributed.checkpoint import CheckpointException

from arl_kernels.backends import choose
from arl_trainer.config.schema import Config
from arl_trainer.errors import COLLAPSED, Stopped, UsageError
from arl_trainer.formats import FORMAT_VERSION, Finding
from arl_trainer.ranks import Ranks
from arl_trainer.runs import guard
from arl_trainer.runs.folder import RunFolder, commit, stage, staging
from arl_trainer.runs.journal import Journal, Sink
from arl_trainer.runs.progress import Log, Silence, progress_view
from arl_trainer.runs.sinks import open_sinks
from arl_trainer.signals import stop_requests

SLOW_ATTENTION = ("megatron", "torch")  # it launches a kernel for each sequence


class Trained(Protocol):
    """What a run saves and restores."""

    @property
    def note(self) -> str | None: ...

    @property
    def flops_per_token(self) -> float: ...

    def save(self, folder: Path, step: int) -> None: ...

    def load(self, folder: Path) -> None: ...

    def export(self, folder: Path) -> None: ...

    def publish(self, version: int) -> None: ...


class Run(Journal):
    def __init__(
        self, config: Config, folder: RunFolder, ranks: Ranks, log: Log, sink: Sink | None, signal: Callable[[], int]
    ) -> None:
        super().__init__(config, folder, ranks, log, sink)
        self._signal = signal
        self._history: list[dict[str, Any]] = []  # whole on the first rank alone
        self._findings: list[Finding] = []

    @classmethod
    @contextmanager
    def opened(cls, config: Config, folder: RunFolder, ranks: Ranks) -> Iterator[Self]:
        ranks.barrier()  # every rank has checked the folder before the first one changes it
        with ExitStack() as stack:
            log: Log = Silence()
            sink = None
            if ranks.is_first:
                stack.enter_context(folder.claimed(config))
                log = stack.enter_context(progress_view())
                sink = stack.enter_context(open_sinks(config.run.sinks, folder.path, config.model_dump(), log.say))
            signal = stack.enter_context(stop_requests())
            kernels = choose(config.learner.kernels, ranks.device)
            log.say(
                f"Training {config.model.name} on {', '.join(config.env.members())} with {config.algorithm.preset}, "
                f"in {config.model.dtype} on {ranks.size} × {ranks.device.type}, with {kernels}.\n"
                f"Run folder: {folder.path}"
            )
            if ranks.device.type == "cuda" and config.rollout.engine == "builtin":
                log.say("The builtin engine is slow on a GPU. Install vLLM, and pass --rollout.engine vllm.")
            if ranks.device.type == "cuda" and (config.learner.backend, config.learner.attention) == SLOW_ATTENTION:
                log.say("Megatron's torch attention is slow on a GPU. Pass --learner.attention flash, or cudnn.")
            yield cls(config, folder, ranks, log, sink, signal)

    def is_due(self, step: int, every: int) -> bool:
        return step == self.config.run.steps or (step > 0 and every > 0 and step % every == 0)

    def rate(self, step: int) -> float:
        """What multiplies the learning rates."""
        return self.config.learner.schedule(step) * self.config.guard.lr_factor ** guard.rollbacks(self._findings)

    def restore(self, trained: Trained) -> int | None:
        """Load the last checkpoint and return the step to go on from, or None for a run that has none."""
        if trained.note:
            self._log.say(trained.note)
        step = self._folder.last_checkpoint()
        self._findings = self._ranks.agreed(lambda: [Finding(**one) for one in self._folder.findings()])
        stopped = bool(self._findings) and (self._findings[-1].action, self._findings[-1].step) == ("stop", step)
        if step is not None:
            finished = step == self.config.run.steps
            more = f"Raise --run.{'budget' if self.config.run.budget else 'steps'} to go on."
            self._log.say(f"Already at step {step}. {more}" if finished else f"Resuming after step {step}.")
        self._return_to(step, trained)
        if step is None or not stopped:
            return step
        self._findings.pop()  # it is judged again, since guard.action may be another now
        return self.safeguard(step, trained, saved=True)

    def log_step(self, step: int, trained: Trained) -> None:
        metrics = self._write_step(step, self.rate(step) * self.config.learner.lr, trained.flops_per_token)
        self._history.append(metrics)
        if result := self._ranks.agreed(lambda: self._new_best(metrics)):
            self.export("best", trained, {"best.json": json.dumps(result)})

    def safeguard(self, step: int, trained: Trained, *, saved: bool = False) -> int:
        """Judge the run, save it if that is due, and return the step to go on from. One rank's signal stops all."""
        config, checkpoints = self.config, self._folder.checkpoint_steps
        finding = self._ranks.agreed(lambda: guard.judge(self._history, self._findings, checkpoints(), config))
        if finding is not None:
            self._log.say(str(finding))
            if finding.to_step is not None:
                return self._roll_back(finding, trained)
            self._set_findings([*self._findings, finding])
        stop = self._reason_to_stop(step, finding)
        due = self.is_due(step, config.checkpoint.every) or (step == 0 and config.guard.action == "rollback")
        if (due or stop) and not saved:
            self._save(step, trained)
        if stop:
            raise stop
        return step

    def export(self, name: str, trained: Trained, notes: dict[str, str] | None = None) -> None:
        with self._staged(self._folder.path / name) as folder:
            trained.export(folder)
            for file, text in (notes or {}).items() if self._ranks.is_first else ():
                (folder / file).write_text(text)
        if self._ranks.is_first:
            commit(self._folder.path / name)

    def finish(self, trained: Trained) -> None:
        self.export(self._folder.model.name, trained)
        self._log.phase("done")
        self._log.say(f"The trained model is in {self._folder.model}")
        if (best := self._folder.best_result()) and best["step"] != self.config.run.steps:
            self._log.say(f"The best one, with {best['success']:.0%} at step {best['step']}, is in {self._folder.best}")

    def _new_best(self, metrics: dict[str, float]) -> dict[str, Any] | None:
        if "eval/success" not in metrics:
            return None
        result: dict[str, Any] = {"format_version": FORMAT_VERSION, "step": metrics["step"]}
        result |= {"success": metrics["eval/success"], "return": metrics["eval/return"]}
        result["eval"] = self.config.eval.model_dump(mode="json", exclude={"every"})
        best = self._folder.best_result()
        if not best or not metrics["step"] or best["eval"] != result["eval"]:  # other tests do not compare
            return result
        return result if (result["success"], result["return"]) > (best["success"], best["return"]) else None

    def _reason_to_stop(self, step: int, finding: Finding | None) -> Stopped | None:
        signal = max(self._ranks.gather(self._signal()))
        if finding is not None and finding.action == "stop":
            why = (
                "no rollback or healthy checkpoint is left"
                if self.config.guard.action == "rollback"
                else "it collapsed"
            )
            return Stopped(
                f"Saved step {step}, and stopped since {why}. The best policy is in {self._folder.best}. "
                "To go on all the same, pass --guard.action warn.",
                COLLAPSED,
            )
        if signal and step < self.config.run.steps:
            return Stopped(f"Saved step {step}, and stopped on a signal. The same command resumes.", 128 + signal)
        return None

    def _roll_back(self, finding: Finding, trained: Trained) -> int:
        """If this is cut short before the finding is written, a resume comes to the same collapse again."""
        assert finding.to_step is not None
        if self._ranks.is_first:
            self._folder.drop_checkpoints(after=finding.to_step)
        self._set_findings([*self._findings, finding])
        share = self.config.guard.lr_factor ** guard.rollbacks(self._findings)
        self._log.say(f"Rolling back to step {finding.to_step}, with the learning rate at {share:g} of its setting.")
        self._return_to(finding.to_step, trained)
        return finding.to_step

    def _return_to(self, step: int | None, trained: Trained) -> None:
        if step is not None:
            try:
                trained.load(self._folder.checkpoint(step))
            except (CheckpointException, OSError) as error:
                raise UsageError(
                    f"{self._folder.checkpoint(step)} cannot be read ({_cause(error)}). "
                    "Move it away to resume from before it."
                ) from None
            trained.publish(step)
        last = -1 if step is None else step
        self._set_findings([one for one in self._findings if one.step <= last or one.action == "rollback"])
        if self._ranks.is_first:
            if aside := self._folder.rewind(step):
                self._log.say(f"Later steps will run again. Their records are now in {aside}.")
            self._history = self._folder.metrics()

    def _set_findings(self, findings: list[Finding]) -> None:
        self._findings = findings
        if self._ranks.is_first:
            self._folder.write_findings(map(asdict, findings))

    def _save(self, step: int, trained: Trained) -> None:
        self._log.phase("save")
        with self._staged(self._folder.checkpoint(step)) as folder:
            trained.save(folder, step)
        if self._ranks.is_first:
            healthy = guard.healthy_checkpoint(self._history, self._folder.checkpoint_steps(), self.config)
            spared = healthy if self.config.guard.action == "rollback" else None
            self._folder.commit_checkpoint(step, self.config, spared)

    @contextmanager
    def _staged(self, folder: Path) -> Iterator[Path]:
        if self._ranks.is_first:
            stage(folder)
        self._ranks.barrier()
        try:
            yield staging(folder)
        except (CheckpointException, OSError, SafetensorError) as error:
            shutil.rmtree(staging(folder), ignore_errors=True)
            raise UsageError(
                f"{folder} cannot be written ({_cause(error)}). If the disk is full, free some space. "
                "The same command then resumes from the last whole checkpoint."
            ) from None
        self._ranks.barrier()


def _cause(error: BaseException) -> str:
    return str(error).strip().splitlines()[-1]
