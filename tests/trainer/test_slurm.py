"""scripts/train.sbatch, with stand-ins for SLURM's commands and the container runtime."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from torch.distributed.run import parse_args

from tests.support.cases import ROOT
from tests.support.processes import environment, free_port, wait_until
from tests.support.runs import flags, metrics

pytestmark = pytest.mark.heavy

RECORD = """
import json, os, signal, subprocess, sys, time
name, arguments = os.path.basename(sys.argv[0]), sys.argv[1:]
def record():
    with open("calls.jsonl", "a") as file:
        seen = {key: os.environ.get(key) for key in ("HF_HUB_OFFLINE", "WANDB_MODE")}
        print(json.dumps({"name": name, "arguments": arguments} | seen), file=file)
"""
STAND_INS = {
    "scontrol": "record()\nif arguments[0] == 'show': print(*arguments[-1].split(','), sep='\\n')",
    # As the real one, it passes SIGUSR1 on and does not outlast SIGTERM.
    "srun": """
record()
command = arguments[next(n for n, argument in enumerate(arguments) if not argument.startswith("--")):]
signal.signal(signal.SIGUSR1, lambda number, _: [task.send_signal(number) for task in tasks])
tasks = []
for node in range(int(os.environ["SLURM_JOB_NUM_NODES"])):
    tasks.append(subprocess.Popen(command, env=os.environ | {"SLURM_NODEID": str(node)}))
sys.exit(max(task.wait() for task in tasks))
""",
    "apptainer": "record()\nos.execvp('bash', arguments[arguments.index('bash'):])",
    # As the real one, it exits with 1 after a signal.
    "torchrun": """
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
record()
if "STATUS" in os.environ:
    sys.exit(int(os.environ["STATUS"]))
signal.sigwait({signal.SIGUSR1})
time.sleep(0.3)
name = "saved"
record()
sys.exit(1)
""",
}
LATE = {"SECONDS": "1000"}  # bash counts on from it


class Cluster:
    def __init__(self, folder):
        self.folder, self.bin, self.jobs = folder, folder / "bin", []
        self.bin.mkdir()
        for name, body in STAND_INS.items():
            (self.bin / name).write_text(f"#!{sys.executable} -S\n{RECORD}\n{body}")
            (self.bin / name).chmod(0o755)

    def start(self, *arguments, **changes):
        job = {"JOB_ID": "77", "JOB_NUM_NODES": "2", "JOB_NODELIST": "127.0.0.1,second", "GPUS_ON_NODE": "8"}
        ours = ("ARL_", "HF_", "WANDB_", "SLURM_", "MASTER_", "XDG_")
        variables = {name: value for name, value in environment().items() if not name.startswith(ours)}
        variables |= {f"SLURM_{name}": value for name, value in job.items()}
        variables |= {"PATH": f"{self.bin}:{os.defpath}", "HOME": str(self.folder)} | changes
        with (self.folder / "log").open("a") as log:
            streams = {"stdout": log, "stderr": log, "start_new_session": True}
            command = [ROOT / "scripts/train.sbatch", *arguments]
            self.jobs.append(subprocess.Popen(command, cwd=self.folder, env=variables, **streams))
        return self.jobs[-1]

    def run(self, *arguments, **changes):
        return self.start(*arguments, **changes).wait(60)

    def calls(self, name=None):
        path = self.folder / "calls.jsonl"
        calls = map(json.loads, path.read_text().splitlines() if path.exists() else [])
        return [call for call in calls if name in (None, call["name"])]

    def requeues(self):
        return [call["arguments"] for call in self.calls("scontrol")].count(["requeue", "77"])

    def log(self):
        return (self.folder / "log").read_text()


@pytest.fixture
def cluster(tmp_path):
    (tmp_path / "a folder").mkdir()
    cluster = Cluster(tmp_path / "a folder")
    yield cluster
    for job in cluster.jobs:
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
        job.wait()


def test_each_node_gets_its_rank_and_the_arguments_as_typed(cluster):
    arguments = ["my config.toml", "--rollout.system", "say $(touch x) 'and' \"*\"", "--run.dir", ""]
    assert cluster.run(*arguments, STATUS="0") == 0
    nodes = [parse_args(call["arguments"]) for call in cluster.calls("torchrun")]
    assert sorted(node.node_rank for node in nodes) == [0, 1]
    assert len({(node.master_addr, node.master_port) for node in nodes}) == 1
    for node in nodes:
        assert (node.nnodes, node.nproc_per_node, node.master_addr) == ("2", "8", "127.0.0.1")
        assert (node.module, node.training_script) == (True, "arl_trainer")
        assert node.training_script_args == ["train", *arguments]
        assert {"SIGTERM", "SIGUSR1"} <= set(node.signals_to_handle.split(","))
        assert node.shutdown_timeout >= 1200
    assert (cluster.requeues(), cluster.calls("torchrun")[0]["HF_HUB_OFFLINE"]) == (0, None)


@pytest.mark.parametrize("image", ["/images/arl.sqsh", "/images/arl.sif"])
def test_an_offline_container_sees_the_folder_and_the_caches(cluster, image):
    (cluster.bin / "torchrun").rename(cluster.folder / "torchrun")  # only the image has it
    (cluster.bin / "bash").write_text('#!/bin/sh\n[ "$1" != -c ] || PATH="$PWD:$PATH"\nexec /bin/bash "$@"')
    (cluster.bin / "bash").chmod(0o755)
    assert cluster.run("quickstart", STATUS="0", ARL_IMAGE=image, ARL_MOUNTS="/data:/data", ARL_OFFLINE="1") == 0
    places = cluster.folder, cluster.folder / ".cache/huggingface", cluster.folder / ".cache/arl", "/data"
    mounts = ",".join(f"{place}:{place}" for place in places)
    if image.endswith(".sif"):
        wanted = ["exec", "--nv", "--bind", mounts, "--pwd", str(cluster.folder), image]
        assert cluster.calls("apptainer")[0]["arguments"][:7] == wanted
    else:
        wanted = {f"--container-image={image}", f"--container-mounts={mounts}", f"--container-workdir={cluster.folder}"}
        assert wanted <= set(cluster.calls("srun")[0]["arguments"])
    assert {(call["HF_HUB_OFFLINE"], call["WANDB_MODE"]) for call in cluster.calls("torchrun")} == {("1", "offline")}


@pytest.mark.parametrize(
    ("numbers", "status", "requeues"),
    [([signal.SIGUSR1], 0, 1), ([signal.SIGTERM], 143, 0), ([signal.SIGTERM, signal.SIGUSR1], 143, 0)],
    ids=["time limit", "cancelled", "cancelled at the limit"],
)
def test_a_signal_waits_for_every_nodes_save(cluster, numbers, status, requeues):
    job = cluster.start("quickstart")
    wait_until(lambda: len(cluster.calls("torchrun")) == 2, 60)
    for number in numbers:
        job.send_signal(number)
    assert (job.wait(60), cluster.requeues()) == (status, requeues)
    assert [call["name"] for call in cluster.calls()][-2 - requeues :] == ["saved"] * 2 + ["scontrol"] * requeues


def test_only_late_failures_are_requeued_and_only_so_often(cluster):
    assert cluster.run("quickstart", STATUS="3") == 3
    assert cluster.run("quickstart", "--smoke", STATUS="3", **LATE) == 3
    assert cluster.requeues() == 0
    assert [cluster.run("quickstart", STATUS="3", **LATE) for _ in range(3)] == [0, 0, 3]
    assert cluster.requeues() == 2
    assert cluster.run("quickstart", STATUS="3", ARL_RETRIES="4", **LATE) == 0


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ([], {}, "usage: sbatch"),
        (["quickstart"], {"SLURM_JOB_ID": ""}, "usage: sbatch"),
        (["quickstart"], {"ARL_RETRIES": "many"}, "ARL_RETRIES is many"),
        (["quickstart"], {"ARL_OFFLINE": "yes"}, "ARL_OFFLINE is yes"),
    ],
)
def test_a_mistake_starts_nothing(cluster, arguments, variables, message):
    assert cluster.run(*arguments, **variables) == 2
    assert message in cluster.log()
    assert not cluster.calls()


@pytest.mark.no_gpu
def test_the_real_torchrun_lets_the_trainer_save_before_the_requeue(cluster, cloned):
    (cluster.bin / "torchrun").unlink()
    (cluster.bin / "torchrun").symlink_to(Path(sys.executable).with_name("torchrun"))
    run = cluster.folder / "run"
    node = {"SLURM_JOB_NUM_NODES": "1", "SLURM_GPUS_ON_NODE": "1", "MASTER_PORT": str(free_port())}
    job = cluster.start("quickstart", *flags(cloned, run, run__steps=9999, sft__steps=0, checkpoint__every=0), **node)
    wait_until(lambda: (run / "episodes/train_000002.jsonl").exists() or job.poll() is not None)
    job.send_signal(signal.SIGUSR1)
    assert (job.wait(120), cluster.requeues()) == (0, 1), cluster.log()
    assert [path.name for path in run.glob("checkpoints/*")] == [f"step_{metrics(run)[-1]['step']:06}"]
