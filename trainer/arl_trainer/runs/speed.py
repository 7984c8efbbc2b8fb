"""How much of a step's work was saved, and how fast the rest went."""

from collections.abc import Mapping

import torch

from arl_trainer.core.episodes import TurnTable

# Dense bf16 TFLOP/s from NVIDIA's data sheets, by a part of the device's name. The first match counts.
PEAKS = {
    "GB200": 2500,
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "A100": 312,
    "L40S": 362,
}


def work_metrics(turns: TurnTable, epochs: int, computed: int) -> dict[str, float]:
    """`computed` is the tokens that the training passes ran on."""
    input_lengths = turns["prompt_tokens"] + turns["reply_tokens"] - 1
    whole = int(input_lengths.sum())
    return {"batch_tokens": whole, "learner_tokens": computed, "tokens_saved": 1 - computed / (whole * epochs)}


def speed_metrics(
    metrics: Mapping[str, float], flops_per_token: float, device: torch.device, ranks: int
) -> dict[str, float]:
    if "batch_tokens" not in metrics:
        return {}
    training_seconds = metrics["time/step"] - metrics.get("time/eval", 0)
    speeds = {"tokens_per_second": metrics["batch_tokens"] / training_seconds}
    peak = _peak_flops(device)
    if peak is not None:
        speeds["mfu"] = flops_per_token * metrics["learner_tokens"] / metrics["time/update"] / (ranks * peak)
    return speeds


def _peak_flops(device: torch.device) -> float | None:
    if device.type != "cuda":
        return None
    name = torch.cuda.get_device_name(device)
    for part, teraflops in PEAKS.items():
        if part in name:
            return teraflops * 1e12
    return None
