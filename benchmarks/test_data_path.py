"""What a step of `swegym_grpo`'s shape costs on the host, from collection to micro-batches."""

import json

import pytest

from benchmarks.report import target
from tests.support.processes import torchrun

MIB = 2**20


def measured(ranks, tasks, turns, ranks_per_replica=1):
    arguments = "-m", "benchmarks.data_path.step", tasks, turns, ranks_per_replica
    output = torchrun(ranks, *arguments, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1").stdout
    by_rank = json.loads(output.rpartition("\nfigures ")[2])
    layout = f"{ranks} rank(s)" + (f", TP {ranks_per_replica}" if ranks_per_replica > 1 else "")
    return {
        "step": f"{layout}, {tasks} tasks, {turns} turns",
        "tokens a rank": max(rank["tokens"] for rank in by_rank),
        "received": max(rank["received"] for rank in by_rank),
        "ms": 1e3 * max(rank["seconds"] for rank in by_rank),
        "peak MiB": max(rank["peak"] for rank in by_rank) / MIB,
        "bytes a token": max(rank["peak"] / rank["tokens"] for rank in by_rank),
        "summaries MiB": by_rank[0]["summary_bytes"] / MIB,
    }


@pytest.mark.by_name
def test_data_path(report, small):
    tasks, turns = (4, 4) if small else (32, 40)
    recipe = [measured(ranks, tasks, turns) for ranks in (1, 2, 4)]
    grown = [measured(ranks, ranks * tasks, turns) for ranks in (2, 4)]
    tensor_parallel = measured(4, 2 * tasks, turns, ranks_per_replica=2)
    longer = measured(1, tasks, 10 * turns)
    rows = [*recipe, *grown, tensor_parallel, longer]
    alone = recipe[0]
    targets = [
        target("bytes a distinct token, at the peak", max(row["bytes a token"] for row in rows), at_most=32),
        target("time at ten times the turns", longer["ms"] / alone["ms"], at_most=12),
        target("memory at ten times the turns", longer["peak MiB"] / alone["peak MiB"], at_most=12),
        # The episodes' lengths vary, so the fullest of four ranks holds a few percent more.
        target(
            "a rank's memory at 4 times the ranks and tasks", grown[-1]["peak MiB"] / alone["peak MiB"], at_most=1.05
        ),
    ]
    report.add("data_path", "A step of swegym_grpo's shape, from collection to micro-batches", rows, targets)
