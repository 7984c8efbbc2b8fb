"""What one loss call asks of a GPU, counted on the fake card: `pytest benchmarks/ -k launches`."""

from benchmarks.meters import MIB
from benchmarks.report import target

SHAPE = {"tokens": 8192, "width": 4096, "vocab": 151936}
CASES = {
    "arl, bfloat16": {},
    "arl, bfloat16, entropy bonus": {"entropy": 0.01},
    "arl, bfloat16, entropy bonus, into a buffer": {"entropy": 0.01, "buffer": True},
    "arl, float16, entropy bonus, scaled": {"entropy": 0.01, "dtype": "float16", "scale": 1024.0},
}


def test_launches(report, tmp_path):
    # Here, since the kernels' benchmarks are collected where the trainer's packages are missing.
    from tests.support.fake_gpu.loss_counts import counted

    results = counted(tmp_path, [SHAPE | case for case in CASES.values()])
    rows = []
    for name, counts in zip(CASES, results, strict=True):
        row = {"call": name, "launches": len(counts["launches"]), "host syncs": len(counts["syncs"])}
        rows.append(row | {"peak MiB": counts["workspace"] / MIB})
    targets = [
        target("launches and copies", max(row["launches"] for row in rows), at_most=60),
        target("host syncs", max(row["host syncs"] for row in rows), at_most=2),
        target("workspace, in GiB", max(row["peak MiB"] for row in rows) / 1024, at_most=1),
    ]
    sizes = "{tokens:,} tokens, H {width:,}, V {vocab:,}".format(**SHAPE)
    report.add("launches", f"One fused loss on a fake H100, inputs and gradients aside: {sizes}", rows, targets)
