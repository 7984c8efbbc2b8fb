"""Copies of the metrics for TensorBoard and Weights & Biases. Each runs in a process, which can crash or hang alone."""

import importlib.util
import json
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from arl_trainer.core.errors import UsageError, suggest
from arl_trainer.runs import trackers

ANSWER_SECONDS = 180.0  # for one step, or to start. Training does not wait for it
CLOSE_SECONDS = 60.0  # what the end of a run waits for all sinks together


def check_sinks(names: Iterable[str]) -> None:
    """Refuse a sink that does not exist, or whose package is not installed."""
    for name in names:
        if name not in trackers.TRACKERS:
            raise UsageError(f"run.sinks holds {name!r}, which does not exist. {suggest(name, trackers.TRACKERS)}")
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:  # a folder of logs with that name is no package
            raise UsageError(
                f"run.sinks holds {name}, which is not installed. In arl-trainer's folder, run: pip install '.[{name}]'"
            )


@contextmanager
def open_sinks(
    names: Iterable[str], folder: Path, config: dict[str, Any], say: Callable[[str], None]
) -> Iterator[Callable[[Mapping[str, float]], None]]:
    """Yield a function that takes a step's metrics, with its "step", and never waits. Only this thread calls `say`."""
    news: SimpleQueue[str] = SimpleQueue()
    sinks = [_Sink(name, folder, config, news) for name in dict.fromkeys(names)]

    def pass_on_news() -> None:
        while not news.empty():
            say(news.get())

    def record(metrics: Mapping[str, float]) -> None:
        for sink in sinks:
            sink.send({"metrics": dict(metrics)})
        pass_on_news()

    finished = False
    try:
        yield record
        finished = True
    finally:
        for sink in sinks:
            sink.send({"finished": finished})
        deadline = time.monotonic() + CLOSE_SECONDS
        for sink in sinks:
            sink.wait(deadline)
        pass_on_news()


class _Sink:
    """A tracker's process, and the thread that feeds it."""

    def __init__(self, name: str, folder: Path, config: dict[str, Any], news: SimpleQueue[str]) -> None:
        self._name = name
        self._folder = folder / name
        self._news = news  # for the user
        self._messages: SimpleQueue[dict[str, Any]] = SimpleQueue()
        self._messages.put({"config": config})
        self._process: subprocess.Popen[bytes] | None = None
        self._first_failure = threading.Lock()  # whoever takes it reports the failure
        self._thread = threading.Thread(target=self._run, name=f"sink-{name}", daemon=True)
        self._thread.start()

    def send(self, message: dict[str, Any]) -> None:
        if self._thread.is_alive():
            self._messages.put(message)

    def wait(self, deadline: float) -> None:
        self._thread.join(max(0, deadline - time.monotonic()))
        if self._thread.is_alive():
            self._give_up(f"it did not finish within {CLOSE_SECONDS:g} s")
            self._thread.join(5)  # it reaps the process

    def _run(self) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with (self._folder / "sink.log").open("ab") as log:
                # Its own session spares it a Ctrl-C, so it still flushes. It ends when its input does.
                process = subprocess.Popen(
                    [sys.executable, "-P", trackers.__file__, self._name, str(self._folder.resolve())],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    start_new_session=True,
                )
                self._process = process
        except OSError as error:
            self._give_up(str(error))
            return
        with suppress(BrokenPipeError), process:
            try:
                self._feed(process)
            except Exception as error:
                self._give_up(str(error))

    def _feed(self, process: subprocess.Popen[bytes]) -> None:
        """Pass on each message, up to the one that says that the run has ended."""
        while True:
            message = self._messages.get()
            answer = _ask(process, message)
            if "error" in answer:
                raise RuntimeError(answer["error"])
            if "say" in answer:
                self._news.put(answer["say"])
            if "finished" in message:
                return

    def _give_up(self, cause: str) -> None:
        """Turn the sink off, and tell the user once."""
        if self._first_failure.acquire(blocking=False):
            self._news.put(
                f"The {self._name} sink is off: {cause.rstrip('.')}. Training does not need it, and metrics.jsonl has "
                f"every step. Its log is {self._folder / 'sink.log'}"
            )
        if self._process is not None:
            self._process.kill()


def _ask(process: subprocess.Popen[bytes], message: dict[str, Any]) -> dict[str, str]:
    """Send a line of JSON to a tracker's process, and wait for its answer."""
    assert process.stdin is not None
    assert process.stdout is not None
    with suppress(BrokenPipeError):  # the missing answer says it better
        process.stdin.write(json.dumps(message, default=str).encode() + b"\n")
        process.stdin.flush()
    poll = select.poll()
    poll.register(process.stdout, select.POLLIN)
    if not poll.poll(1000 * ANSWER_SECONDS):
        raise TimeoutError(f"it did not answer within {ANSWER_SECONDS:g} s")
    line = process.stdout.readline()
    return json.loads(line) if line else {"error": "its process ended"}
