"""WebShop's speed, start-up and memory: `pytest benchmarks -k webshop`, on the sample in ARL_TEST_DATA."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks.report import target
from tests.support.cases import FOLDERS, ROOT, needs_data

DATA = FOLDERS["ARL_TEST_DATA"] / "webshop"
UPSTREAM_STEP_MS = 26  # the original's text mode on the same 1,000 products; quoted, not measured here
# A new process, so that imports count and nothing is shared. Its times are CPU times.
SHOPPER = """
import json, re, sys, time
from pathlib import Path

def timed(function, *args, **options):
    began = time.process_time()
    return function(*args, **options), time.process_time() - began

def status(key):
    return int(re.search(key + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) / 1024

import arl_envs

env = arl_envs.make("webshop", data=sys.argv[1], catalogue="full")
row = {"start s": time.process_time(), "peak MiB": status("VmHWM")}
row["next env ms"] = 1e3 * timed(arl_envs.make, "webshop", data=sys.argv[1], catalogue="full")[1]
resets, searches, steps = [], [], []
for task in range(int(sys.argv[2])):
    (_, info), took = timed(env.reset, seed=task)
    resets.append(took)
    actions = [f"search[{info['task']}]", None, "click[features]", "click[< prev]", "click[buy now]"]
    for turn, action in enumerate(actions):
        (*_, info), took = timed(env.step, action or info["actions"][2])
        assert info["valid"]
        steps.append(took)
        if turn == 0:
            searches.append(took)
if steps:
    row |= {"resets/s": round(len(resets) / sum(resets)), "steps/s": round(len(steps) / sum(steps))}
    row |= {"step ms": 1e3 * sum(steps) / len(steps), "search ms": 1e3 * sum(searches) / len(searches)}
    row |= {"peak MiB": status("VmHWM")}
print(json.dumps(row))
"""


def enlarge(folder, copies):
    """Write the sample `copies` times over, under new ASINs. Returns the number of products."""
    items = json.loads((DATA / "items_shuffle_1000.json").read_bytes())
    labels = json.loads((DATA / "items_ins_v2_1000.json").read_bytes())
    nouns = json.loads((DATA / "recordings/title_nouns.json").read_bytes())
    pairs = [(f"C{number:09}", item) for number, item in enumerate(items * copies)]
    folder.mkdir()
    (folder / "items_shuffle.json").write_text(json.dumps([item | {"asin": asin} for asin, item in pairs]))
    for name, table in (("items_ins_v2.json", labels), ("title_nouns.json", nouns)):
        (folder / name).write_text(json.dumps({asin: table[item["asin"]] for asin, item in pairs}))
    return len(pairs)


@needs_data
@pytest.mark.by_name
def test_webshop(report, small, tmp_path):
    variables = os.environ | {"ARL_HOME": str(tmp_path), "PYTHONPATH": str(ROOT / "envs")}
    rows = []
    for copies in (1, 2 if small else 10):
        folder = tmp_path / str(copies)
        count = enlarge(folder, copies)
        for start, episodes in (("first start", 0), ("cached", 10 if small else 500)):
            command = [sys.executable, "-c", SHOPPER, str(folder), str(episodes)]
            output = subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True).stdout
            rows.append({"catalogue": f"{count:,} products, {start}", **json.loads(output)})
    targets = [
        target(f"our {kind} / upstream's step", rows[1][f"{kind} ms"] / UPSTREAM_STEP_MS, at_most=0.1)
        for kind in ("step", "search")
    ]
    report.add("webshop", "WebShop: search, open, read, go back and buy", rows, targets)
