"""Writes to the terminal safely: a model's text must not steer it, and its loss must not cost a run its work."""

import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from io import TextIOWrapper
from typing import IO

from arl_trainer.core import signals
from arl_trainer.core.redaction import scrubbed

# Control codes but the newline and the tab, the marks that reorder a line, and lone surrogates.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with its control codes escaped and its secrets hidden."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), scrubbed(text))


def notify(text: str) -> None:
    """Print to stderr what a user should know at once, from any part of the program."""
    with stopping_if_closed(sys.stderr):
        print(printable(text), file=sys.stderr, flush=True)


@contextmanager
def stopping_if_closed(stream: IO[str]) -> Iterator[None]:
    """If nobody reads the stream any more, a run saves and ends, as on a signal."""
    try:
        yield
    except OSError:
        silence(stream)
        signals.request_stop(signal.SIGPIPE)


def silence(stream: IO[str]) -> None:
    """Send whatever is still written to the stream to the null device."""
    with suppress(OSError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def prepare_streams() -> None:
    """Let the standard streams take any character, and give those that are closed somewhere to go."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
        stream = getattr(sys, name)
        if isinstance(stream, TextIOWrapper):
            with suppress(OSError):  # a stream that has been read from keeps its settings
                stream.reconfigure(errors="replace" if mode == "r" else "backslashreplace")


@contextmanager
def output_to_stderr() -> Iterator[None]:
    """Send standard output to stderr, including what libraries and child processes write to the descriptor."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
