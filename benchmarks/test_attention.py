"""Tree attention, forward and backward, beside causal attention on the unshared sequences."""

from contextlib import nullcontext
from functools import partial
from statistics import median
from typing import NamedTuple

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from arl_kernels import plan_tree, tree_attention
from benchmarks.meters import MIB, interleaved, peak_bytes
from benchmarks.problem import DEVICE, KIND
from benchmarks.report import target
from tests.kernels.attention.forests import forest, group
from tests.support.reference import relative_error

TRITON = "arl, triton"
FLEX = "arl, flex"
CPU = "arl, cpu"
PLANNING = ", with its plan"  # which a pass pays for once, and not in each layer


class Heads(NamedTuple):
    query: int
    key: int
    size: int

    def __str__(self):
        return f"{self.query}x{self.key}x{self.size}"


class Workload(NamedTuple):
    """Each turn is a sequence: the prompt, and its episode up to the end of that turn."""

    prompt: int
    episodes: int
    turns: int
    turn_tokens: int

    def __str__(self):
        if self.episodes * self.turns == 1:
            return f"one sequence of {self.prompt + self.turn_tokens:,} tokens"
        return f"{self.episodes} episodes of {self.turns} turns of {self.turn_tokens} on a prompt of {self.prompt:,}"

    def ends(self):
        return forest(group(self.prompt, self.episodes, self.turns * self.turn_tokens))

    def paths(self):
        """For each turn, the [episodes, length] places of its sequences' tokens in the tree."""
        episode_starts = self.turns * self.turn_tokens * torch.arange(self.episodes)[:, None]
        depths = [torch.arange(self.prompt + turn * self.turn_tokens) for turn in range(1, self.turns + 1)]
        return [(depth + torch.where(depth < self.prompt, 0, episode_starts)).to(DEVICE) for depth in depths]


WORKLOADS = {"tree": Workload(1000, 8, 8, 128), "sequence": Workload(0, 1, 1, 4096)}
SMALL_WORKLOADS = {"tree": Workload(30, 2, 2, 8), "sequence": Workload(0, 1, 1, 64)}
if DEVICE == "cuda":  # Qwen3-0.6B and Qwen3-8B
    HEADS = [Heads(16, 8, 128), Heads(32, 8, 128)]
else:  # one key head of SmolLM2-135M and of Qwen3-0.6B: on one thread, the time is proportional to their count
    HEADS = [Heads(3, 1, 64), Heads(2, 1, 128)]
DTYPES = {"gpu": ["bfloat16"], "cpu-bf16": ["float32", "bfloat16"], "cpu-float32": ["float32"]}[KIND]


def trained(attend, *tensors):
    """A function that runs both passes on a query, key, value and output gradient, and returns all four results."""
    *states, upstream = (tensor.detach().contiguous() for tensor in tensors)
    for leaf in states:
        leaf.requires_grad_()

    def run():
        out = attend(*states)
        return out.detach(), *torch.autograd.grad(out, states, upstream)

    return run


def over_tree(workload, tensors):
    ends = workload.ends()
    plan = plan_tree(ends, device=DEVICE)
    runs = {}
    for name, backend in ({TRITON: "triton", FLEX: "flex"} if DEVICE == "cuda" else {CPU: "cpu"}).items():
        runs[name] = trained(partial(tree_attention, ends=plan, backend=backend), *tensors)
        runs[name + PLANNING] = trained(partial(tree_attention, ends=ends, backend=backend), *tensors)
    return runs


def causal(workload, tensors):
    """The peers. Each gets its inputs ready in its own layout, and sequences of one length go in one batch."""
    paths = workload.paths()
    attend = partial(scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    batches = [trained(attend, *(tensor[path].transpose(1, 2) for tensor in tensors)) for path in paths]

    def run_batches(context):
        with context():
            return [run() for run in batches]

    if DEVICE == "cpu":
        return {"causal SDPA": partial(run_batches, nullcontext)}
    return {
        "causal SDPA, flash": partial(run_batches, partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION)),
        "causal SDPA, cuDNN": partial(run_batches, partial(sdpa_kernel, SDPBackend.CUDNN_ATTENTION)),
        "causal flash, one varlen call": varlen(paths, tensors),
    }


def varlen(paths, tensors):
    sequences = [sequence for path in paths for sequence in path]
    lengths = [len(sequence) for sequence in sequences]
    bounds = torch.tensor([0, *lengths], device=DEVICE).cumsum(0).int()
    layout = bounds, bounds, max(lengths), max(lengths)

    def attend(*states):
        flash = torch.ops.aten._flash_attention_forward  # the public varlen_attn changes from release to release
        out, *_ = flash(*states, *layout, dropout_p=0.0, is_causal=True, return_debug_mask=False)
        return out

    return trained(attend, *(tensor[torch.cat(sequences)] for tensor in tensors))


def exact_results(workload, tensors):
    """Float32 causal attention on each whole episode. The prompt's output gradient is shared out among them."""
    *states, upstream = (tensor.float() for tensor in tensors)
    upstream = upstream.clone()
    upstream[: workload.prompt] /= workload.episodes
    out, *grads = (torch.zeros_like(tensor) for tensor in (upstream, *states))
    attend = partial(scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    for path in workload.paths()[-1]:
        results = trained(attend, *(tensor[path].transpose(0, 1)[None] for tensor in (*states, upstream)))()
        episode_out, *episode_grads = (result[0].transpose(0, 1) for result in results)
        out[path] = episode_out
        for total, part in zip(grads, episode_grads, strict=True):
            total[path] += part
    return out, *grads


def targets_of(name, times, peer):
    ours = TRITON if DEVICE == "cuda" else CPU
    if name == "sequence":
        return [target(f"{ours} / {peer}", times[ours] / times[peer], at_most=1.15)]
    targets = [target(f"{peer} / {ours}", times[peer] / times[ours], at_least=3)]
    if DEVICE == "cuda":
        targets.append(target(f"{FLEX} / {ours}", times[FLEX] / times[ours], at_least=1.2))
    return targets


@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_attention(heads, dtype, name, report, small, pytestconfig):
    workload = (SMALL_WORKLOADS if small else WORKLOADS)[name]
    torch.manual_seed(0)
    length = len(workload.ends())
    counts = heads.query, heads.key, heads.key, heads.query
    tensors = [torch.randn(length, count, heads.size, dtype=getattr(torch, dtype), device=DEVICE) for count in counts]

    ours = over_tree(workload, tensors)
    exact = exact_results(workload, tensors)
    errors = {contender: max(map(relative_error, run(), exact)) for contender, run in ours.items()}
    assert max(errors.values()) < (1e-5 if dtype == "float32" else 1e-2), "what computes something else is not timed"
    peers = {}
    refusals = []
    for contender, run in causal(workload, tensors).items():
        try:
            run()
            peers[contender] = run
        except RuntimeError as error:  # as cuDNN does on some cards
            refusals.append({"contender": contender, "fails with": str(error).splitlines()[0][:60]})

    runs = ours | peers
    samples = interleaved(runs, pytestconfig.getoption("repeats"))
    times = {contender: median(seconds) for contender, seconds in samples.items()}
    rows = [
        {
            "contender": contender,
            "ms": 1e3 * times[contender],
            "spread": (max(samples[contender]) - min(samples[contender])) / times[contender],
            "peak MiB": peak_bytes(run) / MIB,
            "error": errors.get(contender),
        }
        for contender, run in runs.items()
    ]
    title = f"Attention, forward and backward: {workload}; heads {heads}; {dtype}"
    targets = targets_of(name, times, min(peers, key=times.get))
    report.add(f"attention-{name}-{heads}-{dtype}", title, rows + refusals, targets)
