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
from benchmarks.contenders import (
    COMPILED,
    CONFIG,
    EAGER,
    FLOOR,
    FUSED,
    LOGPROBS,
    MASKED,
    PEERS,
    TURNS_PER_ACTION,
    contenders,
    fused,
)
from benchmarks.meters import interleaved, peak_bytes, seconds
from benchmarks.problem import DEVICE, DTYPE, KIND, Problem, Shape
from benchmarks.report import target
from tests.support.reference import relative_error

# Against the floor (at most), the peers' heads and torch.compile (at least).
TARGETS = {"cpu-bf16": (1.0, 1.3, 1.25), "cpu-float32": (1.10, 1.15, 1.0), "gpu": (1.10, 1.2, 1.0)}[KIND]
# Each head's width and vocabulary, and its soft cap if it has one.
GPU_HEADS = [(2560, 151936), (1536, 151936), (4096, 151936), (4096, 128256), (2304, 256000, 30.0)]
# The shorter of MORE_SHAPES is also the 25% case, with the peers given only the action rows.
if DEVICE == "cuda":
    SHAPES = [Shape(8192, *head) for head in GPU_HEADS]
    BONUS_SHAPES = [Shape(8192, 2560, 151936), Shape(8192, 4096, 151936)]
    MORE_SHAPES = [Shape(tokens, *head) for tokens in (2048, 32768) for head in GPU_HEADS]
else:
    SHAPES = [Shape(1024, 576, 49152)]
    BONUS_SHAPES = [Shape(1024, 576, 49152)]
    MORE_SHAPES = [Shape(256, 576, 49152)]
# SAMPO's loss has an entropy bonus. This one is large, so that the check of each gradient would notice its absence.
SHAPES += [replace(shape, entropy_coef=1.0) for shape in BONUS_SHAPES]
MIB = 2**20


def is_ours(name):
    return name.startswith("arl")


def problem_for(shape, small):
    if small:
        shape = replace(shape, tokens=256, width=128, vocab=2048)
    return Problem(shape)


def train(problem, run):
    """One forward and backward pass. Returns the log-probs and the gradients, where the contender has them."""
    loss, logprobs = run()
    if loss is None:
        return logprobs, None
    return logprobs, torch.autograd.grad(loss, (problem.hidden, problem.weight))


def checked_errors(problem, name, logprobs, grads):
    """A contender that computes something else must not be timed. Rounded logits cost the peers about 0.1."""
    logprob_limit = 2e-4 if is_ours(name) else 0.3
    grad_limit = 5e-3 if is_ours(name) else 0.1
    if torch.float32 == DTYPE:
        grad_limit = 1e-4

    exact = problem.exact
    errors = {}
    if logprobs is not None:
        errors["logprob error"] = (logprobs - exact.logprobs).abs().max().item()
        assert errors["logprob error"] < logprob_limit, name
    if grads is not None and name != MASKED:
        grad_hidden, grad_weight = grads
        hidden_error = relative_error(grad_hidden, exact.grad_hidden)
        weight_error = relative_error(grad_weight, exact.grad_weight)
        errors["grad error"] = max(hidden_error, weight_error)
        assert errors["grad error"] < grad_limit, name
    return errors


def fastest_setting(problem, name, settings):
    """Warm up and check each of a contender's settings. Return the fastest one, and its cells in the table."""
    errors = {}
    times = {}
    failures = []
    for setting, run in settings.items():
        try:
            errors[setting] = checked_errors(problem, name, *train(problem, run))
        except Exception as error:
            failures.append(f"{setting}: {type(error).__name__}")
            if is_ours(name) or len(failures) == len(settings):
                raise
            continue
        times[setting] = seconds(partial(train, problem, run)) if len(settings) > 1 else 0
    best = min(times, key=times.get)
    peak = None if name == FLOOR else peak_bytes(partial(train, problem, settings[best])) / MIB
    return settings[best], {"peak MiB": peak, **errors[best], "setting": "; ".join([best, *failures])}


@pytest.mark.parametrize(
    "shape", [*SHAPES, *(pytest.param(shape, marks=pytest.mark.by_name) for shape in MORE_SHAPES)], ids=str
)
def test_throughput(shape, report, small):
    problem = problem_for(shape, small)
    shape = problem.shape
    runs = {}
    details = {}
    for name, build in contenders(problem).items():
        try:
            runs[name], details[name] = fastest_setting(problem, name, build(problem))
        except Exception as error:  # a peer that fails, or runs out of memory, must not cost the other figures
            if is_ours(name):
                raise
            details[name] = {"setting": f"FAILED: {type(error).__name__}"}
            traceback.print_exc()

    times = interleaved({name: partial(train, problem, run) for name, run in runs.items()})
    with torch.no_grad():
        if COMPILED in runs:
            runs[COMPILED]()  # compiles again
        forward_times = interleaved({name: run for name, run in runs.items() if name not in (FUSED, MASKED)})

    took = {name: median(values) for name, values in times.items()}
    rows = []
    for name, detail in details.items():
        row = {"contender": name}
        if name in took:
            tokens = shape.tokens // TURNS_PER_ACTION if name == MASKED else shape.tokens
            row["ms"] = 1e3 * took[name]
            row["spread"] = (max(times[name]) - min(times[name])) / took[name]
            row["tokens/s"] = tokens / took[name]
            row["TFLOP/s"] = 6e-12 * tokens * shape.width * shape.vocab / took[name]  # three GEMMs
            row["× ours"] = took[name] / took[FUSED]
            row["no-grad ms"] = 1e3 * median(forward_times[name]) if name in forward_times else None
        rows.append(row | detail)
    exactness = target("our log-prob error / 2e-5", details[FUSED]["logprob error"] / 2e-5, at_most=1.0)
    report.add(f"throughput-{shape}", title_of(shape), rows, [*targets(took), exactness])


def title_of(shape):
    title = f"Forward and backward: {shape.tokens:,} tokens, H {shape.width:,}, V {shape.vocab:,}"
    if shape.softcap:
        title += ", soft cap"
    if shape.entropy_coef:
        title += ", entropy bonus"
    return title


def targets(took):
    of_floor, over_peers, over_compiled = TARGETS
    wanted_speedups = {EAGER: 1.0, COMPILED: over_compiled} | dict.fromkeys(PEERS, over_peers)
    peers = [name for name in wanted_speedups if name in took]
    rows = []
    if FLOOR in took:
        for name in (FUSED, LOGPROBS):
            rows.append(target(f"{name} / {FLOOR}", took[name] / took[FLOOR], at_most=of_floor))
    for name in peers:
        rows.append(target(f"{name} / ours", took[name] / took[FUSED], at_least=wanted_speedups[name]))
    if peers:
        fastest = min(took[name] for name in peers)
        rows.append(target("fastest peer on every row / ours on 25%", fastest / took[MASKED], at_least=3.5))
    return rows


def test_memory_is_flat(report, small):
    """The width is small on a CPU, to save time. The workspace's size depends on the vocabulary alone."""
    width = 2560 if DEVICE == "cuda" else 16
    vocab = 2048 if small else 151936
    budget = GPU_WORKSPACE_BYTES if DEVICE == "cuda" else CPU_WORKSPACE_BYTES
    rows = []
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
    _, short, long = rows
    growth = target("peak at 40,960 tokens / at 4,096", long["peak MiB"] / short["peak MiB"], at_most=1.25)
    report.add("memory", f"Peak memory, inputs and gradients aside: H {width:,}, V {vocab:,}", [short, long], [growth])
    assert long["peak MiB"] < 1.25 * budget / MIB


@pytest.mark.by_name
def test_profile(report, small):
    """Where the fused loss spends its time, with the entropy bonus."""
    problem = problem_for(SHAPES[-1], small)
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
