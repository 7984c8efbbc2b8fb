import json

import pytest

from tests.support.processes import python


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("capability", "shared_kib", "needed"),
    [(80, 99, {"mma.sync", "cp.async"}), (90, 227, {"wgmma", "tma"}), (100, 227, {"tcgen05", "tma"})],
)  # sm_80's tiles also serve the consumer cards, which have 99 KiB
def test_every_kernel_compiles_without_spills(capability, shared_kib, needed):
    output = python("-m", "tests.kernels.compile_for_gpu", capability).stdout
    results = {line["name"]: line["new"] for line in map(json.loads, output.splitlines())}
    assert results.pop("other row counts") == []
    assert sum(name.startswith("gemm") for name in results) == 9
    for name, kernels in results.items():
        assert kernels, name
        for kernel in kernels:
            assert kernel["spilled"] == 0, (name, kernel)
            assert kernel["shared"] <= shared_kib * 1024, (name, kernel)
            assert "atomic" not in kernel["instructions"], (name, kernel)
            assert kernel["kernel"] != "row_pass" or "lg2" in kernel["instructions"], name
        if name.startswith("gemm"):
            (gemm,) = [kernel for kernel in kernels if kernel["kernel"] == "head_forward"]
            assert needed | {"ex2"} <= set(gemm["instructions"]), name
