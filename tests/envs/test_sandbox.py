"""Each limit is checked as this user and, under root, as an ordinary one too. Every program here is bounded."""

import contextlib
import errno
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from arl_envs.errors import SetupError
from arl_envs.sandbox import Limits, Result, Sandbox, SandboxError, receive, stop
from tests.support.cases import ROOT

# The sandbox is imported first, since another user may not be able to read this Python.
DRIVER = """
import dataclasses, json, os, pathlib, sys, tempfile
from arl_envs.sandbox import Limits, Sandbox
if (user := int(sys.argv[1])) != os.geteuid():
    os.setgroups([]), os.setgid(user), os.setuid(user)
for line in sys.stdin:
    script, kind, limits = json.loads(line)
    folder = pathlib.Path(tempfile.mkdtemp()) if limits.pop("in_folder", False) else None
    result = Sandbox(kind, Limits(**limits), readable=()).run(["bash", "-c", script], folder=folder)
    if folder:
        os.system(f"chmod -R u+rwx {folder}; rm -r {folder}")
    print(json.dumps(dataclasses.astuple(result)), flush=True)
"""
USERS = [os.geteuid(), *([4321] if os.geteuid() == 0 else [])]


def driver(user):
    variables = os.environ | {"PYTHONPATH": str(ROOT / "envs"), "TMPDIR": "/tmp", "HOST_VARIABLE": "set"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", DRIVER, str(user)], env=variables, cwd="/", **pipes)


@pytest.fixture(scope="module", params=USERS, ids="uid{}".format)
def bash(request):
    with driver(request.param) as process:

        def run(script, kind="bubblewrap", **limits):
            print(json.dumps([script, kind, limits]), file=process.stdin, flush=True)
            return Result(*json.loads(process.stdout.readline()))

        yield run


@pytest.fixture
def nap():
    """A number of seconds by which a test finds its own `sleep`."""
    return f"30.{uuid.uuid4().int % 10**12}"


def processes(word):
    found = {}
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if word in (command := path.read_text(errors="replace")):
                found[int(path.parent.name)] = command
    return found


def soon(condition):
    deadline = time.monotonic() + 15
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def is_napping(nap):
    return f"sleep\0{nap}\0" in processes(nap).values()


def test_output_and_status(bash):
    assert bash("echo out; echo err >&2; exit 3") == Result("out\n", "err\n", 3, False)
    assert bash("kill -SEGV $$").status == 128 + signal.SIGSEGV
    assert bash(r"printf '\xff'").stdout == "\ufffd"


def test_host_files_and_variables_are_absent(bash):
    with tempfile.NamedTemporaryFile("w", dir="/tmp") as file:
        print("host", file=file, flush=True)
        os.chmod(file.name, 0o644)
        assert bash(f"cat {file.name}", "none").stdout == "host\n"
        assert "No such file" in bash(f"cat {file.name}").stderr
    assert bash("echo ${HOST_VARIABLE-unset}").stdout == "unset\n"
    assert bash("for place in / /dev /etc /usr /tmp; do [ -w $place ] && echo $place; done").stdout == "/tmp\n"
    assert bash("touch /tmp/kept").status == 0
    assert bash("ls /tmp").stdout == ""


def test_a_loopback_listener_is_unreachable(bash):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connect = f": > /dev/tcp/127.0.0.1/{listener.getsockname()[1]}"
        assert bash(connect, "none").status == 0
        assert "Connection refused" in bash(connect).stderr


@pytest.mark.parametrize("kind", ["bubblewrap", "none"])
@pytest.mark.heavy
def test_time(bash, kind, nap):
    result = bash(f"echo early; exec >&- 2>&-; sleep {nap} & sleep {nap}", kind, seconds=0.5)
    assert (result.stdout, result.timed_out) == ("early\n", True)
    assert soon(lambda: not processes(nap))


def test_a_background_process_ends_with_the_command(bash, nap):
    assert not bash(f"setsid sleep {nap} & sleep 0.1").timed_out
    assert soon(lambda: not processes(nap))


def test_memory(bash):
    allocate = "dd if=/dev/zero of=/dev/null bs=100M count=1"
    assert bash(allocate).status == 0
    assert bash(allocate, memory=2**26).status != 0


@pytest.mark.parametrize("kind", ["bubblewrap", "none"])
@pytest.mark.heavy
def test_memory_is_limited_for_all_processes_together(bash, kind):
    hold = "for n in $(seq {}); do dd if=/dev/zero bs=40M count=1 2>/dev/null | sleep {} & done; wait"
    assert bash(hold.format(2, 0.3), kind, memory=2**27).status == 0
    result = bash(hold.format(6, 9), kind, memory=2**27)
    assert (result.exceeded, result.timed_out) == ("memory", False)
    assert "more than 128 MiB of memory" in result.stderr


@pytest.mark.heavy
def test_forks_share_their_pages_and_threads_start():
    code = """
import os, threading, time
held = b"x" * (200 << 20)
for _ in range(7):
    if not os.fork():
        time.sleep(0.4), os._exit(0)
for _ in range(50):
    threading.Thread(target=time.sleep, args=(0.4,)).start()
"""
    assert Sandbox().python(code) == Result("", "", 0, False)


def test_shared_maps_count_when_no_process_has_them_resident():
    code = """
import mmap, os, time
os.fork(), os.fork()
held = mmap.mmap(-1, 60 << 20)
time.sleep(5)
"""
    assert Sandbox(limits=Limits(memory=2**27)).python(code).exceeded == "memory"


def test_no_memory_is_held_outside_a_process():
    code = """
import ctypes
libc = ctypes.CDLL(None, use_errno=True)
print(libc.memfd_create(b"a", 0), libc.shmget(0, 4096, 0o600), libc.msgget(0, 0o600))
libc.unshare(0x10020000)  # a user and a mount namespace
print(libc.mount(b"none", b"/tmp", b"tmpfs", 0, None), ctypes.get_errno())
"""
    assert Sandbox().python(code).stdout.split() == ["-1", "-1", "-1", "-1", str(errno.ENOSYS)]


@pytest.mark.parametrize(
    "fill",
    [
        "for n in 1 2 3; do head -c 500000 /dev/zero > $n; done",
        "touch $(seq 400)",
        "for n in 1 2 3; do mkdir $n; head -c 500000 /dev/zero > $n/file; chmod 0 $n; done",
        "for n in 1 2 3; do exec {kept}> file; rm file; head -c 500000 /dev/zero >&$kept; done; sleep 0.5",
    ],
    ids=["several files", "empty files", "locked folders", "deleted files"],
)
@pytest.mark.heavy
def test_the_working_folder_is_limited_in_all(bash, fill):
    assert bash(fill, in_folder=True).status == 0
    assert bash(fill, in_folder=True, disk=2**20).exceeded == "disk"


def test_hidden_paths_look_empty(tmp_path):
    for name in ("seen", "secret/answers", "secret/inner/seen", "file"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{name}\n")
    tmp_path.chmod(0o755)
    hidden = [tmp_path / "secret", tmp_path / "secret/answers", tmp_path / "file"]
    sandbox = Sandbox(readable=[tmp_path, tmp_path / "secret/inner"], hidden=hidden)
    script = f"cd {tmp_path}; cat seen secret/answers secret/inner/seen file; touch secret/new"
    result = sandbox.run(["sh", "-c", script])
    assert result.stdout.split() == ["seen", "secret/inner/seen"]
    assert "Read-only" in result.stderr


@pytest.mark.parametrize("place", ["/tmp", "/dev/shm"])
def test_disk(bash, place):
    fill = f"for n in 1 2 3; do head -c 500000 /dev/zero > {place}/$n; done"
    assert bash(fill).status == 0
    assert "No space" in bash(fill, disk=2**20).stderr


def test_output_keeps_both_ends(bash):
    whole = "".join(f"{number}\n" for number in range(1, 200_001))
    cut = f"{whole[:50]}\n[...]\n{whole[-50:]}"
    assert bash("seq 200000; seq 200000 >&2", output=100) == Result(cut, cut, 0, False)


def test_processes(bash):
    spawn = "exec sh -c 'for n in $(seq 20); do sleep 5 & echo $n; done'"
    assert len(bash(spawn).stdout.split()) == 20
    assert 0 < len(bash(spawn, processes=8).stdout.split()) < 8


def test_sandboxes_do_not_share_the_process_limit():
    sandbox = Sandbox(limits=Limits(processes=8))
    script = "for n in 1 2 3 4 5; do sleep 30 & done; echo full"
    other = sandbox.start(["sh", "-c", f"{script}; wait"])
    try:
        assert receive(other, 5, 15) == b"full\n"
        assert sandbox.run(["sh", "-c", script]).stdout == "full\n"
    finally:
        stop(other)


@pytest.mark.parametrize("user", USERS)
@pytest.mark.parametrize("kind", ["bubblewrap", "none"])
@pytest.mark.heavy
def test_commands_die_with_a_killed_worker(user, kind, nap):
    with driver(user) as worker:
        script = f'[ "$PWD" = /tmp ] || rmdir "$PWD"; sleep {nap} & wait'
        print(json.dumps([script, kind, {"seconds": 60}]), file=worker.stdin, flush=True)
        assert soon(lambda: is_napping(nap))
        worker.kill()
    assert soon(lambda: not processes(nap))


def test_python_and_its_folders(tmp_path):
    for name in ("work", "shown"):
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(0o777)
    assert Sandbox().python("import numpy; open('a', 'w').write('b')", folder=tmp_path / "work").status == 0
    assert (tmp_path / "work/a").read_text() == "b"
    assert "MemoryError" in Sandbox().python("bytearray(2**31)").stderr
    assert "Read-only" in Sandbox(readable=[tmp_path / "shown"]).run(["touch", f"{tmp_path}/shown/a"]).stderr


def test_no_file_stays_open():
    sandbox = Sandbox()
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(20):
        sandbox.run(["true"], stdin="unread" * 100_000)
    assert len(os.listdir("/proc/self/fd")) <= before


def test_a_failure_of_the_sandbox_is_not_a_result(tmp_path, nap, monkeypatch):
    with pytest.raises(SandboxError, match="did not start"):
        Sandbox(readable=[tmp_path / "absent"]).run(["true"])
    sandbox = Sandbox()
    start = sandbox.start

    def start_and_kill(*arguments, **options):
        process = start(*arguments, **options)
        threading.Timer(0.1, os.kill, (process.pid, signal.SIGKILL)).start()
        return process

    monkeypatch.setattr(sandbox, "start", start_and_kill)
    with pytest.raises(SandboxError, match="killed from outside"):
        sandbox.run(["sleep", nap])


def test_refuses_without_a_working_bubblewrap_unless_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SetupError, match=r'apt install bubblewrap.*sandbox = "none"'):
        Sandbox()
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(SetupError, match=r'(?s)No permissions.*user namespaces.*sandbox = "none"'):
        Sandbox()
    with pytest.raises(SetupError, match="bubblewrap or none"):
        Sandbox(False)
    assert Sandbox("none").python("print(6 * 7)").stdout == "42\n"


@pytest.mark.parametrize("kind", ["bubblewrap", "none"])
@pytest.mark.heavy
def test_a_process_outlives_the_thread_that_started_it(kind):
    with ThreadPoolExecutor(1) as thread:
        process = thread.submit(Sandbox(kind).start, ["sh", "-c", "sleep 0.5; printf alive"]).result()
    assert receive(process, 5, 10) == b"alive"
    stop(process)
