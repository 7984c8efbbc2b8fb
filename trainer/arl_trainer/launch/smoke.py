"""`--smoke`: two steps and a resume at the config's real size, with a report of what really ran."""

import shutil
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import torch

from arl_trainer.config.files import replace
from arl_trainer.config.schema import Config
from arl_trainer.core.errors import UsageError
from arl_trainer.launch import job, preflight, self_test
from arl_trainer.learner.learner import Learner
from arl_trainer.runs.folder import RunFolder
from arl_trainer.runs.run import Run
from arl_trainer.training.loop import run_training
from arl_trainer.training.parts import assembled, open_engine, open_player

POLL_SECONDS = 0.02


class PeakMemory:
    """Asks the card. torch's own count would include what a sleeping vLLM has given back."""

    def __init__(self, device: torch.device) -> None:
        self.bytes = 0
        self._device = device
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        while self._device.type == "cuda" and not self._done.wait(POLL_SECONDS):
            free, total = torch.cuda.mem_get_info(self._device)
            self.bytes = max(self.bytes, total - free)


def run(config: Config) -> None:
    config, pretrained, ranks = job.checked(config)
    config = replace(replace(config, "run", sinks=[]), "sft", steps=min(1, config.sft.steps))
    config = replace(replace(config, "eval", episodes=4, samples=1, data=None), "checkpoint", keep=2)
    with ExitStack() as stack:
        player = stack.enter_context(open_player(config, pretrained, ranks))
        preflight.check_tasks(player, config)
        preflight.load_side_models(config, ranks.device)
        self_test.check_kernels(config, pretrained, ranks.device)
        stack.enter_context(ranks.connected())
        scratch = None
        if ranks.is_first:  # beside the real run, so that the same storage is tested
            beside = Path(config.run.dir).parent
            beside.mkdir(parents=True, exist_ok=True)
            scratch = tempfile.mkdtemp(prefix="smoke-", dir=beside)
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        config = replace(config, "run", dir=ranks.share(scratch))
        engine = stack.enter_context(open_engine(config, pretrained, ranks))
        parts = stack.enter_context(assembled(config, pretrained, ranks, player, engine))
        memory = stack.enter_context(PeakMemory(ranks.device))
        folder, sums = RunFolder(Path(config.run.dir)), []
        for steps in (1, 2):  # the second resumes from the first's checkpoint
            with Run.opened(replace(config, "run", steps=steps), folder, ranks) as opened:
                run_training(opened, parts)
            sums.append(_checksum(parts.learner))
        parts.load(folder.checkpoints.path(1))
        if _checksum(parts.learner) != sums[0]:
            raise UsageError("The checkpoint of step 1 did not bring back the weights of step 1.")
        parts.publish(1)  # vLLM cannot shut down in its sleep
        kernels = ranks.gather(parts.learner.policy.kernels())[-1]
        peak = max(ranks.gather(memory.bytes))
        if ranks.is_first:
            _report(folder.metrics()[-1], kernels, peak, ranks.size)


def _checksum(learner: Learner) -> list[float]:
    return [tensor.float().square().sum(dtype=torch.float64).item() for _, tensor in learner.weights()]


def _report(last: dict[str, float], kernels: dict[str, str], peak: int, ranks: int) -> None:
    sampled = last["reply_tokens"] * last["train/turns"] * last["train/episodes"]
    trained = last["learner_tokens"] / last["time/update"]
    lines = {
        "attention": kernels["attention"],
        "FP8": kernels["fp8"],
        "logprob_gap": "not finite" if last["logprob_gap"] is None else f"{last['logprob_gap']:.1e}, after an update",
        "first clip": f"{last['clipped_first']:.1%} of tokens, which should be 0",
        "rounding": f"puts {last['noise_clipped']:.1%} of turns outside the clip band",
        "training": f"{trained:,.0f} tokens a second, {trained / ranks:,.0f} for each rank",
        "sampling": f"{sampled / last.get('time/background', last['time/rollout']):,.0f} tokens a second",
        "resume": "the checkpoint brought the same weights back",
    } | ({"peak memory": f"{peak / 2**30:.1f} GiB of the card"} if peak else {})
    print("\nSmoke test, step 2", *(f"  {name:12} {value}" for name, value in lines.items()), sep="\n")
    if last["logprob_gap"] is None or last["skipped_updates"]:
        raise UsageError("The smoke test met values that are not finite.")
