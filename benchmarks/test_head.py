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
from benchmarks import options
from benchmarks.contenders import (
    BUFFER,
    COMPILED,
    CONFIG,
    EAGER,
    EVERY_ROW,
    FLOOR,
    FUSED,
    LOGPROBS,
    MASKED,
    PEERS,
    TURNS_PER_ACTION,
    contenders,
    floor,
    fused,
)
from benchmarks.meters import MIB, interleaved, peak_bytes, seconds
from benchmarks.problem import DEVICE, DTYPE, Problem, Shape, dtype_name
from benchmarks.report import target
from tests.support.reference import relative_error

OF_FLOOR = 1.10  # at most
NO_GRAD_REPEATS = 3
SAMPO = ("entropy",)  # its loss has an entropy bonus
# The shorter of MORE_SHAPES is also the 25% case, with the peers given only the action rows.
if DEVICE == "cuda":
    HEADS = [Shape(8192, *head) for head in ((2560, 151936), (1536, 151936), (4096, 151936), (4096, 128256))]
    HEADS.append(Shape(8192, 2304, 256000, terms=("softcap",)))
    SHAPES = [*HEADS, *(Shape(8192, width, 151936, terms=SAMPO) for width in (2560, 4096))]
    MORE_SHAPES = [replace(head, tokens=tokens) for tokens in (2048, 32768) for head in HEADS]
else:
    SHAPES = [Shape(1024, 576, 49152, dtype, terms) for dtype in options.USUAL_DTYPES for terms in ((), SAMPO)]
    MORE_SHAPES = [Shape(256, 576, 49152)]


def pytest_generate_tests(metafunc):
    if "shape" not in metafunc.fixturenames:
        return
    if options.asks_for_own_loss(metafunc.config):
        shapes = options.own_shapes(metafunc.config, usual=SHAPES[-1])
    else:
        shapes = [*SHAPES, *(pytest.param(shape, marks=pytest.mark.by_name) for shape in MORE_SHAPES)]
    metafunc.parametrize("shape", shapes, ids=str)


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
    if problem.shape.loss_scale != 1:
        loss = loss * problem.shape.loss_scale
    grad_hidden, grad_weight = torch.autograd.grad(loss, (problem.hidden, problem.weight), allow_unused=True)
    return logprobs, (grad_hidden, problem.weight_grad if grad_weight is None else grad_weight)


def checked_errors(problem, name, logprobs, grads):
    """A contender that computes something else must not be timed. Rounded logits cost the peers about 0.1."""
    logprob_limit = 2e-4 if is_ours(name) else 0.3
    grad_limit = 5e-3 if is_ours(name) else 0.1
    if problem.shape.dtype == torch.float32:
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
    return settings[best], {**errors[best], "setting": "; ".join([best, *failures])}


def peak_mib(problem, name, run):
    """Of one pass, with its gradients. The floor is timed with buffers that exist, so here it makes them again."""

    def one_pass():
        function = floor(problem)[""] if name == FLOOR else run
        return train(problem, function) if torch.is_grad_enabled() else function()

    return peak_bytes(one_pass) / MIB


def test_throughput(shape, report, small, pytestconfig):
    problem = problem_for(shape, small)
    shape = problem.shape
    repeats = pytestconfig.getoption("--repeats")
    runs = {}
    details = {}
    for name, build in contenders(problem, peers=not pytestconfig.getoption("--no-peers")).items():
        try:
            runs[name], details[name] = fastest_setting(problem, name, build(problem))
        except Exception as error:  # a peer that fails, or runs out of memory, must not cost the other figures
            if is_ours(name):
                raise
            details[name] = {"setting": f"FAILED: {type(error).__name__}"}
            traceback.print_exc()

    peaks = {name: peak_mib(problem, name, run) for name, run in runs.items()}
    times = interleaved({name: partial(train, problem, run) for name, run in runs.items()}, repeats)
    forwards = {name: run for name, run in runs.items() if name not in (FUSED, BUFFER, MASKED)}
    with torch.no_grad():
        if COMPILED in runs:
            runs[COMPILED]()  # compiles again
        forward_peaks = {name: peak_mib(problem, name, run) for name, run in forwards.items()}
        forward_times = interleaved(forwards, min(repeats, NO_GRAD_REPEATS))

    took = {name: median(values) for name, values in times.items()}
    rows = []
    for name, detail in details.items():
        row = {"contender": name}
        if name in took:
            tokens = shape.actions / TURNS_PER_ACTION if name == MASKED else shape.actions
            row["ms"] = 1e3 * took[name]
            row["peak MiB"] = peaks[name]
            row["spread"] = (max(times[name]) - min(times[name])) / took[name]
            row["tokens/s"] = tokens / took[name]
            row["TFLOP/s"] = 6e-12 * tokens * shape.width * shape.vocab / took[name]  # three GEMMs
            row["× ours"] = took[name] / took[FUSED]
            row["no-grad ms"] = 1e3 * median(forward_times[name]) if name in forwards else None
            row["no-grad peak MiB"] = forward_peaks.get(name)
        rows.append(row | detail)
    exactness = target("our log-prob error / 2e-5", details[FUSED]["logprob error"] / 2e-5, at_most=1.0)
    title = f"The loss, forward and backward: {shape.in_words()}"
    report.add(f"throughput-{shape}", title, rows, [*targets(shape, took), exactness])


def wanted_speedups(shape):
    if DEVICE == "cuda":
        over_peers, over_compiled = 1.2, 1.0
    elif shape.dtype == torch.bfloat16:
        over_peers, over_compiled = 1.3, 1.25
    else:
        over_peers, over_compiled = 1.15, 1.0
    return {EAGER: 1.0, EVERY_ROW: 1.0, COMPILED: over_compiled} | dict.fromkeys(PEERS, over_peers)


def targets(shape, took):
    speedups = wanted_speedups(shape)
    peers = [name for name in speedups if name in took]
    rows = []
    if FLOOR in took:
        for name in (FUSED, BUFFER, LOGPROBS):
            rows.append(target(f"{name} / {FLOOR}", took[name] / took[FLOOR], at_most=OF_FLOOR))
    for name in peers:
        rows.append(target(f"{name} / ours", took[name] / took[FUSED], at_least=speedups[name]))
    if peers and MASKED in took:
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
    title = f"Peak memory, inputs and gradients aside: H {width:,}, V {vocab:,}, {dtype_name(DTYPE)}"
    report.add("memory", title, [short, long], [growth])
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
    peak = f"a peak of {peak_mib(problem, FUSED, run):,.0f} MiB"
    report.add("profile", f"The fused loss's longest kernels, at {peak}: {problem.shape.in_words()}", rows)
    assert rows
