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


def summary(folder, outcomes):
    stages = [
        {
            "stage": name,
            "result": outcome,
            "seconds": round(seconds),
            "first error": _first_error(folder, name, outcome),
        }
        for name, (outcome, seconds) in outcomes.items()
    ]
    sections = {
        "Stages": stages,
        "Whole steps, with random weights": [
            row for record in _records(folder, "main-job-*") for row in record["rows"]
        ],
        "The loss, forward and backward": [_throughput(record) for record in _records(folder, "throughput-*")],
    }
    lines = ["# arl-trainer: gpu-check", "", *_machine()]
    for title, rows in sections.items():
        lines += ["", f"## {title}", "", *_table(rows)] if rows else []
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


def _first_error(folder, stage, outcome):
    errors = re.findall(r"^(?:FAILED .*|.*[Ee]rror: .*)", (folder / f"{stage}.log").read_text(), re.MULTILINE)
    return "`{}`".format(re.sub(r"[`|]", " ", errors[0].strip()[:160])) if errors and outcome != "passed" else None


def _throughput(record):
    times = {row["contender"]: row["ms"] for row in record["rows"] if "ms" in row}
    peer = min(times.keys() & {EAGER, COMPILED, *PEERS}, key=times.get, default=None)
    return {
        "shape": record["title"].partition(": ")[2],
        "ours, ms": times[FUSED],
        "ours / bare GEMMs": times[FUSED] / times[FLOOR] if FLOOR in times else None,
        "fastest peer": peer,
        "peer / ours": times[peer] / times[FUSED] if peer else None,
        "targets missed": sum(target["result"] != "met" for target in record["targets"]),
    }


def _table(rows):
    def cell(value):
        return "" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)

    lines = [rows[0], ["---"] * len(rows[0]), *(map(cell, row.values()) for row in rows)]
    return [f"| {' | '.join(line)} |" for line in lines]
