"""A worker process: answers the calls that arrive on the socket named in its arguments."""

import faulthandler
import os
import signal
import subprocess
import sys
from contextlib import closing, suppress
from multiprocessing.connection import Connection

from arl_trainer.core.signals import STOP_SIGNALS, caught
from arl_trainer.env_pool.host import Host
from arl_trainer.env_pool.worker import STACK_FILE

# Its input ends when the trainer does, however that happens. Being a process, it acts even if a call is stuck.
WATCHDOG = 'trap "" TERM INT HUP QUIT USR1 USR2; read _; rm -rf -- "$1"; kill -KILL 0'
# A scheduler signals every process, and the trainer then finishes its step.
IGNORED = [number for number in STOP_SIGNALS if number != signal.SIGUSR2]


def main(descriptor: int, scratch: str) -> None:
    os.set_inheritable(descriptor, False)  # or an environment's child would hide this process's death
    _watchdog = subprocess.Popen(["sh", "-c", WATCHDOG, "sh", scratch])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # the input is the watchdog's alone
    stack = os.open(os.path.join(scratch, STACK_FILE), os.O_WRONLY | os.O_CREAT)
    faulthandler.register(signal.SIGUSR2, stack, all_threads=False)  # tells the trainer where a stuck call is
    with (
        caught(IGNORED, lambda *_: None),
        Connection(descriptor) as trainer,
        closing(Host()) as host,
        suppress(EOFError, ConnectionError),
    ):
        while True:
            call = trainer.recv()
            trainer.send(host.answer(call))


if __name__ == "__main__":
    main(int(sys.argv[1]), os.environ["TMPDIR"])
