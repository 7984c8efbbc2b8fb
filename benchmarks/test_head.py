"""The fused loss beside its peers: `pytest benchmarks/`."""

import traceback
from dataclasses import replace
from functools import partial
from operator import attrgetter
from statistics import median

import pytest
import torch

from arl_kernels import fused_policy_loss
from arl_kernels.schedule import CPU_WORKSPACE_BYTES, GPU_WORKSPACE_BYTES
from benchmarks.contenders import COMPILED, CONFIG, EAGER, FLOOR, FUSED, LOGPROBS, MASKED, PEERS, contenders, fused
from benchmarks.meters import interleaved, peak_bytes, seconds
from benchmarks.problem import DEVICE, DTYPE, KIND, Problem, Shape
from benchmarks.report import target
from tests.support.reference import relative_error

# Against the floor (at most), the peers' heads and torch.compile (at least).
TARGETS = {"cpu-bf16": (1.0, 1.3, 1.25), "cpu-float32": (1.10, 1.15, 1.0), "gpu": (1.10, 1.2, 1.0)}[KIND]
HEADS = [(2560, 151936), (1536, 151936), (4096, 151936), (4096, 128256), (2304, 256000, 30.0)]
SHAPES = [Shape(8192, *head) for head in HEADS] if DEVICE == "cuda" else [Shape(1024, 576, 49152)]
# SAMPO's loss has an entropy bonus. This one is large, so that the check of each gradient would notice its absence.
SHAPES += [replace(shape, entropy_coef=1.0) for shape in SHAPES[:3:2]]
# The shorter shape is also the 25% case with the peers given only the action rows.
MORE_SHAPES = (
    [Shape(tokens, *head) for tokens in (2048, 32768) for head in HEADS]
    if DEVICE == "cuda"
    else [Shape(256, 576, 49152)]
)
MIB = 2**20


def train(problem, run):
    loss, logprobs = run()
    return logprobs, None if loss is None else torch.autograd.grad(loss, (problem.hidden, problem.weight))


def errors(problem, name, logprobs, grads):
    """A contender that computes something else must not be timed. Rounded logits cost the peers about 0.1."""
    exact, *exact_grads = problem.exact
    found = {}
    if logprobs is not None:
        found["logprob error"] = (logprobs - exact).abs().max().item()
        assert found["logprob error"] < (2e-4 if name.startswith("arl") else 0.3), name
    if grads is not None and name != MASKED:
        found["grad error"] = max(relative_error(*pair) for pair in zip(grads, exact_grads, strict=True))
        assert found["grad error"] < (1e-4 if torch.float32 == DTYPE else 5e-3 if name.startswith("arl") else 0.1), name
    return found


def enter(problem, name, settings):
    """Warm each setting up, and return the fastest with its row."""
    trials, failures = {}, []
    for setting, run in settings.items():
        try:
            checked = errors(problem, name, *train(problem, run))
        except Exception as error:
            if name.startswith("arl") or len(failures) + 1 == len(settings):
                raise
            failures.append(f"{setting}: {type(error).__name__}")
            continue
        trials[setting] = seconds(partial(train, problem, run)) if len(settings) > 1 else 0, checked
    best = min(trials, key=lambda setting: trials[setting][0])
    peak = None if name == FLOOR else peak_bytes(partial(train, problem, settings[best])) / MIB
    return settings[best], {"peak MiB": peak, **trials[best][1], "setting": "; ".join([best, *failures])}


@pytest.mark.parametrize(
    "shape", [*SHAPES, *(pytest.param(shape, marks=pytest.mark.by_name) for shape in MORE_SHAPES)], ids=str
)
def test_throughput(shape, report, small):
    problem, runs, details = Problem(replace(shape, tokens=256, width=128, vocab=2048) if small else shape), {}, {}
    for name, build in contenders(problem).items():
        try:
            runs[name], details[name] = enter(problem, name, build(problem))
        except Exception as error:  # a peer that fails, or runs out of memory, must not cost the other figures
            if name.startswith("arl"):
                raise
            details[name] = {"setting": f"FAILED: {type(error).__name__}"}
            traceback.print_exc()
    times = interleaved({name: partial(train, problem, run) for name, run in runs.items()})
    with torch.no_grad():
        if COMPILED in runs:
            runs[COMPILED]()  # compiles again
        forward = interleaved({name: run for name, run in runs.items() if name not in (FUSED, MASKED)})

    shape, took = problem.shape, {name: median(values) for name, values in times.items()}
    rows = []
    for name, detail in details.items():
        row, tokens = {"contender": name}, shape.tokens // (4 if name == MASKED else 1)
        if name in took:
            row |= {"ms": 1e3 * took[name], "spread": (max(times[name]) - min(times[name])) / took[name]}
            row |= {"tokens/s": tokens / took[name], "TFLOP/s": 6e-12 * tokens * shape.width * shape.vocab / took[name]}
            row |= {
                "× ours": took[name] / took[FUSED],
                "no-grad ms": 1e3 * median(forward[name]) if name in forward else None,
            }
        rows.append(row | detail)
    exactness = target("our log-prob error / 2e-5", details[FUSED]["logprob error"] / 2e-5, at_most=1.0)
    title = f"Forward and backward: {shape.tokens:,} tokens, H {shape.width:,}, V {shape.vocab:,}"
    title += (", soft cap" if shape.softcap else "") + (", entropy bonus" if shape.entropy_coef else "")
    report.add(f"throughput-{shape}", title, rows, [*targets(took), exactness])


def targets(took):
    of_floor, over_peers, over_compiled = TARGETS
    wanted = {EAGER: 1.0, COMPILED: over_compiled} | dict.fromkeys(PEERS, over_peers)
    rows = [
        target(f"{name} / {FLOOR}", took[name] / took[FLOOR], at_most=of_floor)
        for name in (FUSED, LOGPROBS)
        if FLOOR in took
    ]
    rows += [
        target(f"{name} / ours", took[name] / took[FUSED], at_least=bound)
        for name, bound in wanted.items()
        if name in took
    ]
    if peers := [took[name] for name in wanted if name in took]:
        rows.append(target("fastest peer on every row / ours on 25%", min(peers) / took[MASKED], at_least=3.5))
    return rows


def test_memory_is_flat(report, small):
    """The width is small on a CPU, to save time. The workspace's size depends on the vocabulary alone."""
    width, vocab = 2560 if DEVICE == "cuda" else 16, 2048 if small else 151936
    budget, rows = GPU_WORKSPACE_BYTES if DEVICE == "cuda" else CPU_WORKSPACE_BYTES, []
    for tokens in (256, 4096, 40960):  # the first only warms up
        problem = Problem(Shape(tokens, width, vocab))

        def run(problem=problem):
            advantages = problem.labels.float().sin()
            return fused_policy_loss(
                problem.hidden, problem.weight, problem.labels, None, advantages, problem.cu_seqlens, CONFIG
            )

        gradients = problem.hidden.nbytes + 4 * problem.weight.numel()  # the weight's adds up in float32
        peak = peak_bytes(partial(train, problem, run)) - gradients
        rows.append(
            {
                "tokens": tokens,
                "peak MiB": peak / MIB,
                "budget MiB": budget // MIB,
                "float32 logits MiB": 4 * tokens * vocab // MIB,
            }
        )
    growth = target("peak at 40,960 tokens / at 4,096", rows[2]["peak MiB"] / rows[1]["peak MiB"], at_most=1.25)
    report.add("memory", f"Peak memory, inputs and gradients aside: H {width:,}, V {vocab:,}", rows[1:], [growth])
    assert rows[2]["peak MiB"] < 1.25 * budget / MIB


@pytest.mark.by_name
def test_profile(report, small):
    """Where the fused loss spends its time, with the entropy bonus."""
    problem = Problem(replace(SHAPES[-1], tokens=256, width=128, vocab=2048) if small else SHAPES[-1])
    (run,) = fused(problem).values()
    train(problem, run)
    with torch.profiler.profile() as profile:
        seconds(partial(train, problem, run))
    spent = "self_device_time_total" if DEVICE == "cuda" else "self_cpu_time_total"
    kernels = [event for event in profile.key_averages() if event.device_type.name.lower() == DEVICE]
    longest = sorted(kernels, key=attrgetter(spent), reverse=True)[:12]
    rows = [{"kernel": event.key[:60], "calls": event.count, "ms": getattr(event, spent) / 1e3} for event in longest]
    report.add("profile", f"The fused loss's longest kernels: {problem.shape}", rows)
    assert rows
