"""One page of Markdown for a bug report. It names no path, user or host."""

import json
import platform
import re
import shutil
import subprocess
import sys
from importlib import metadata

import torch

from benchmarks.contenders import COMPILED, EAGER, FLOOR, FUSED, PEERS
from benchmarks.gpu_check.stages import ON_GPU, ROOT, UNPACKED

PACKAGES = ("torch", "triton", "transformers", "megatron-core", "liger-kernel", "trl", "verl")
ERROR_CHARACTERS = 160


def summary(folder, outcomes):
    stages = []
    for name, (outcome, seconds) in outcomes.items():
        error = None if outcome == "passed" else _first_error(folder / f"{name}.log")
        stages.append({"stage": name, "result": outcome, "seconds": round(seconds), "first error": error})
    whole_steps = []
    for record in _records(folder, "main-job-*"):
        whole_steps += record["rows"]
    sections = {
        "Stages": stages,
        "Whole steps, with random weights": whole_steps,
        "The loss, forward and backward": [_throughput(record) for record in _records(folder, "throughput-*")],
        "The learner alone": [row for record in _records(folder, "learner_alone") for row in record["rows"]],
        "Targets of tree attention and the learner": _targets(folder, "attention*") + _targets(folder, "learner_*"),
    }
    lines = ["# arl-trainer: gpu-check", "", *_machine()]
    for title, rows in sections.items():
        if rows:
            lines += ["", f"## {title}", "", *_table(rows)]
    return "\n".join(lines) + "\n"


def _machine():
    device = "**No GPU: this is a rehearsal on tiny shapes, and its figures mean nothing.**"
    if ON_GPU:
        card = torch.cuda.get_device_properties(0)
        driver = _output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0")
        device = f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB, driver {driver}"
    commit = _output_of("git", "describe", "--always", "--dirty")
    versions = ", ".join(f"{name} {_version(name)}" for name in PACKAGES)
    return [
        f"- {device}",
        f"- Commit {commit}, Python {platform.python_version()}, CUDA {torch.version.cuda}",
        f"- {versions}",
    ]


def _version(package):
    found = metadata.distributions(name=package, path=[str(UNPACKED), *sys.path])
    return next((one.version for one in found), "absent")


def _output_of(*command):
    if shutil.which(command[0]) is None:
        return "unknown"
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip() or "unknown"


def _records(folder, pattern):
    return [json.loads(path.read_bytes()) for path in sorted(folder.glob(f"{pattern}.json"))]


def _targets(folder, pattern):
    return [{"case": record["title"]} | one for record in _records(folder, pattern) for one in record["targets"]]


def _first_error(log):
    """The log's first line about an error, as code that is safe in a table's cell."""
    error = re.search(r"^(?:FAILED .*|.*[Ee]rror: .*)", log.read_text(), re.MULTILINE)
    if error is None:
        return None
    line = error[0].strip()[:ERROR_CHARACTERS]
    without_markup = re.sub(r"[`|]", " ", line)
    return f"`{without_markup}`"


def _throughput(record):
    times = {row["contender"]: row["ms"] for row in record["rows"] if "ms" in row}
    timed_peers = times.keys() & {EAGER, COMPILED, *PEERS}
    peer = min(timed_peers, key=times.get, default=None)
    _, _, shape = record["title"].partition(": ")
    return {
        "shape": shape,
        "ours, ms": times[FUSED],
        "ours / bare GEMMs": times[FUSED] / times[FLOOR] if FLOOR in times else None,
        "fastest peer": peer,
        "peer / ours": times[peer] / times[FUSED] if peer else None,
        "targets missed": sum(target["result"] != "met" for target in record["targets"]),
    }


def _table(rows):
    header = list(rows[0])
    lines = [header, ["---"] * len(header)]
    for row in rows:
        lines.append([_cell(value) for value in row.values()])
    return [f"| {' | '.join(line)} |" for line in lines]


def _cell(value):
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.3g}"
    return str(value)
