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
    """Whether an HTTP status says to try again later."""
    return isinstance(status, int) and (status == 429 or 500 <= status < 600)


def is_outage(error: BaseException | None) -> bool:
    """Whether the error, or one of its causes, says that a service is down."""
    for _ in range(_CHAIN):
        if error is None or isinstance(error, BrokenPipeError):  # the second is a child process, or the terminal
            return False
        if _is_network_error(error) or _has_telling_name(error) or _has_passing_status(error):
            return True
        error = error.__cause__ or error.__context__
    return False


def _is_network_error(error: BaseException) -> bool:
    return isinstance(error, socket.gaierror) or getattr(error, "errno", None) in _ERRNOS


def _has_telling_name(error: BaseException) -> bool:
    # Python's own TimeoutError is also what a slow query or program of the policy's gives.
    classes = [kind for kind in type(error).__mro__ if kind is not TimeoutError]
    return any(_NAMES.search(kind.__name__) for kind in classes)


def _has_passing_status(error: BaseException) -> bool:
    """Clients keep the status on the error or on its response, under either of two names."""
    for holder in (error, getattr(error, "response", None)):
        for name in ("status_code", "status"):
            if is_passing_status(getattr(holder, name, None)):
                return True
    return False
