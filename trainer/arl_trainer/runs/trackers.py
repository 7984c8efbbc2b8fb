"""A sink's process: `python trackers.py NAME FOLDER`. It answers each line of JSON that sinks.py sends."""

import json
import os
import sys
import textwrap
import time
import traceback
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any


class TensorBoard:
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.plugins.text.summary_v2 import text_pb
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self.place = str(folder)
        self._event = Event
        self._restart = SessionLog(status=SessionLog.START)
        self._config = text_pb("config", textwrap.indent(json.dumps(config, indent=2), " " * 4))  # a code block
        self._writer = EventFileWriter(str(folder))
        self._last = float("inf")  # so that the first step counts as a restart

    def log(self, metrics: dict[str, Any]) -> None:
        step = int(metrics.pop("step"))
        if step <= self._last:  # this makes TensorBoard forget what it holds from this step on
            self._add(step, session_log=self._restart)
            self._add(step, summary=self._config)
        self._last = step
        values = [{"tag": key, "simple_value": value} for key, value in metrics.items() if value is not None]
        self._add(step, summary={"value": values})
        self._writer.flush()

    def close(self, finished: bool) -> None:
        self._writer.close()

    def _add(self, step: int, **content: Any) -> None:
        self._writer.add_event(self._event(wall_time=time.time(), step=step, **content))


class WeightsAndBiases:
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        import wandb

        stored = folder / "run_id"
        run_id = stored.read_text().strip() if stored.exists() else ""
        if not run_id:
            run_id = uuid.uuid4().hex
            stored.write_text(run_id)
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "arl-trainer"),
            name=os.environ.get("WANDB_NAME", folder.parent.name),
            id=run_id,
            resume="allow",
            dir=folder.parent,  # it adds wandb/
            config=config,
            allow_val_change=True,
            settings=wandb.Settings(console="off", save_code=False),
        )
        # wandb drops a row whose own step is not new, so ours, which can repeat, is a metric and the x axis.
        self._run.define_metric("*", step_metric="step")
        self.place = str(folder) if self._run.offline or self._run.disabled else self._run.url

    def log(self, metrics: dict[str, Any]) -> None:
        self._run.log(metrics)

    def close(self, finished: bool) -> None:
        self._run.finish(exit_code=0 if finished else 1)


TRACKERS: dict[str, type[TensorBoard | WeightsAndBiases]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}


def serve(name: str, folder: Path) -> None:
    """Start the tracker, log each step's metrics as they arrive, and close it."""
    # The libraries must neither print into the answers nor take a message for a typed password.
    messages = os.fdopen(os.dup(0))
    answers = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def answer(**content: str) -> None:
        with suppress(BrokenPipeError):  # training was killed, and the tracker must still flush
            os.write(answers, json.dumps(content).encode() + b"\n")

    try:
        config = json.loads(messages.readline())["config"]
        tracker = TRACKERS[name](folder, config)
        answer(say=f"The {name} sink writes to {tracker.place}")
        while True:
            message = json.loads(messages.readline() or "{}")  # empty if training was killed
            if "metrics" not in message:
                break
            tracker.log(message["metrics"])
            answer()
        tracker.close(message.get("finished", False))
        answer()
    except Exception as error:
        traceback.print_exc()
        answer(error=f"{type(error).__name__}: {textwrap.shorten(str(error), 300)}")


if __name__ == "__main__":
    serve(sys.argv[1], Path(sys.argv[2]))
