"""The sandbox, as users' environments call it."""

from arl_envs.sandbox.limits import Limits
from arl_envs.sandbox.runner import Result, Sandbox


def run_python(code: str, *, timeout: float = 10, sandbox: str = "bubblewrap") -> Result:
    """Run code in a new interpreter that has no network and none of your files.

    The result has `stdout`, `stderr`, `status` and `timed_out`. With `sandbox="none"`, the code runs unprotected.
    """
    return Sandbox(sandbox, Limits(seconds=timeout)).python(code)
