"""Mistakes that the user can fix, which the command line shows without a traceback."""

from arl_envs.errors import suggest as suggest
from arl_trainer.core.redaction import scrubbed

COLLAPSED = 3  # an exit status


class UsageError(Exception):
    """The message names the cause and the fix."""

    def __init__(self, message: str) -> None:
        super().__init__(scrubbed(message))


class Outage(UsageError):
    """Something that the run calls is down. The same call may succeed later, so it is worth a retry."""


class Halt(UsageError):
    """Every rank raises it together, so the run can save before it ends."""


class Stopped(Exception):
    """The run saved a checkpoint and ended early, on a signal or on a collapse."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status
