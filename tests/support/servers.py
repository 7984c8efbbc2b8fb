"""The real `vllm serve`, on loopback."""

import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress

import torch

from arl_trainer.cli import main
from arl_trainer.engines.client import SERVE_FLAGS
from tests.support.cases import ROOT
from tests.support.processes import environment, free_port, wait_until


@contextmanager
def vllm_server(model, *flags, launcher=(), **variables):
    port = free_port()
    program = ["tests/cpu_serve.py"]
    if torch.cuda.is_available():
        program = ["-m", "vllm.entrypoints.cli.main", "serve", "--host=127.0.0.1", "--gpu-memory-utilization=0.2"]
    sizes = "--dtype float32 --max-model-len 4096 --kv-cache-memory-bytes 400000000"
    command = [*launcher, sys.executable, *program, model, "--port", port, *f"{sizes} {SERVE_FLAGS}".split(), *flags]
    with tempfile.TemporaryFile("w+") as log:
        variables = environment(VLLM_SERVER_DEV_MODE="1", **variables)
        server = subprocess.Popen(
            list(map(str, command)), cwd=ROOT, env=variables, stdout=log, stderr=log, start_new_session=True
        )
        try:
            deadline = time.monotonic() + 600
            while not _answers(f"http://127.0.0.1:{port}/health"):
                assert server.poll() is None, log.seek(0) or log.read()[-9000:]
                assert time.monotonic() < deadline
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


@contextmanager
def arl_serve(*arguments, log):
    """The command itself. Without a GPU, it starts tests/cpu_serve.py in the place of `vllm serve`."""
    code = "import sys; from arl_trainer import cli; from arl_trainer.launch import serving; "
    if not torch.cuda.is_available():
        code += f"serving.VLLM[1:] = [{str(ROOT / 'tests' / 'cpu_serve.py')!r}]; "
    small = ["--kv-cache-memory-bytes", "400000000", "--gpu-memory-utilization", "0.2"]
    command = [sys.executable, "-c", f"{code}cli.main()", "serve", *arguments, "--", *small]
    with open(log, "w") as file, subprocess.Popen(command, env=environment(), stdout=file, stderr=file) as serving:
        try:
            wait_until(lambda: "Ready" in log.read_text() or serving.poll() is not None, 600)
            assert serving.poll() is None, log.read_text()[-9000:]
            main(["serve", *arguments, "--wait"])
            yield serving
        finally:
            serving.terminate()


def _answers(url):
    with suppress(OSError), urllib.request.urlopen(url, timeout=5):
        return True
    return False
