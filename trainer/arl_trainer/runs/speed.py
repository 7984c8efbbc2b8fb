"""How much of a step's work was saved, and how fast the rest went."""

from collections.abc import Mapping, Sequence

import torch

from arl_trainer.core.records import Turn

# Dense bf16 TFLOP/s from NVIDIA's data sheets, by a part of the device's name. The first match counts.
PEAKS = {"GB200": 2500, "B200": 2250, "H200 NVL": 835, "H200": 989, "H100 PCIe": 756, "H100 NVL": 835, "H100": 989}
PEAKS |= {"A100": 312, "L40S": 362}


def work_metrics(turns: Sequence[Turn], epochs: int, computed: int) -> dict[str, float]:
    """`computed` is the tokens that the training passes ran on."""
    whole = sum(len(turn.prompt) + len(turn.reply) - 1 for turn in turns)
    return {"batch_tokens": whole, "learner_tokens": computed, "tokens_saved": 1 - computed / (whole * epochs)}


def speed_metrics(
    metrics: Mapping[str, float], flops_per_token: float, device: torch.device, ranks: int
) -> dict[str, float]:
    if "batch_tokens" not in metrics:
        return {}
    speeds = {"tokens_per_second": metrics["batch_tokens"] / (metrics["time/step"] - metrics.get("time/eval", 0))}
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    if peak := next((peak for part, peak in PEAKS.items() if part in name), None):
        speeds["mfu"] = flops_per_token * metrics["learner_tokens"] / metrics["time/update"] / (ranks * peak * 1e12)
    return speeds
