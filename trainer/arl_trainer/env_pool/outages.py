"""Tells an error that waiting may cure from one that it will not, whichever HTTP or database client raised it."""

import errno
import re
import socket

_NAMES = re.compile(r"Connect|Disconnect|Timeout(?!Expired)|RateLimit|Unavailable|Overloaded")
_ERRNOS = (
    errno.EIO,
    errno.ESTALE,
    errno.ENETDOWN,
    errno.ENETUNREACH,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.ETIMEDOUT,
)
_CHAIN = 10  # the most errors that are followed, from each to its cause


def is_passing_status(status: object) -> bool:
    return isinstance(status, int) and (status == 429 or 500 <= status < 600)


def is_outage(error: BaseException | None) -> bool:
    for _ in range(_CHAIN):
        if error is None or isinstance(error, BrokenPipeError):  # the second is a child process, or the terminal
            return False
        if isinstance(error, socket.gaierror) or getattr(error, "errno", None) in _ERRNOS:
            return True
        # Python's own TimeoutError is also what a slow query or program of the policy's gives.
        if any(_NAMES.search(kind.__name__) for kind in type(error).__mro__ if kind is not TimeoutError):
            return True
        holders = error, getattr(error, "response", None)
        if any(is_passing_status(getattr(one, name, None)) for one in holders for name in ("status_code", "status")):
            return True
        error = error.__cause__ or error.__context__
    return False
