"""The implementations of the loss that are timed against each other.

A contender takes a Problem, and returns a function for each of its settings, by name. Each function returns the loss
and the log-probs. Only the fastest setting is timed.
"""

import importlib.metadata
import importlib.util
from dataclasses import replace
from functools import partial

import torch

from arl_kernels import LossConfig, fused_policy_loss, linear_logprobs
from benchmarks.problem import CLIP, DEVICE, TURN, by_turn

FUSED = "arl fused_policy_loss"
BUFFER = "arl fused_policy_loss, into a buffer"
LOGPROBS = "arl linear_logprobs"
MASKED = "arl, 25% action tokens"
FLOOR = "bare GEMMs"
EAGER = "eager"
EVERY_ROW = "eager, on every token"
COMPILED = "torch.compile"
TURNS_PER_ACTION = 4  # in the masked contender
CONFIG = LossConfig(objective="gspo", aggregation="seq-mean-token-mean", clip_low=CLIP, clip_high=CLIP)


def installed(distribution):
    """The package's version, or None."""
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def through_logprobs(problem, function):
    """Add the loss in plain torch to a head, which returns log-probs and, under an entropy bonus, entropies."""

    def run():
        logprobs, entropy = function(problem.action_rows(), problem.weight, problem.labels)
        return problem.loss(logprobs, entropy), logprobs

    return run


def fused(problem, **options):
    shape = problem.shape
    advantages = problem.advantages.repeat_interleave(TURN)[: shape.actions]
    config = replace(CONFIG, entropy_coef=shape.entropy_coef, kl_coef=shape.kl_coef)

    def run():
        inputs = problem.action_rows(), problem.weight, problem.labels, problem.old, advantages, problem.cu_seqlens
        loss, stats = fused_policy_loss(*inputs, config, ref_logprobs=problem.ref, softcap=shape.softcap, **options)
        return loss, stats.logprobs

    return {"": run}


def into_a_buffer(problem):
    """As under Megatron, which holds a float32 buffer for each gradient."""
    problem.weight_grad = torch.zeros_like(problem.weight, dtype=torch.float32)
    return fused(problem, weight_grad=problem.weight_grad, loss_scale=problem.shape.loss_scale)


def ours(problem):
    head = partial(linear_logprobs, softcap=problem.shape.softcap, entropy=problem.has_bonus)
    return {"": through_logprobs(problem, head)}


def masked(problem):
    """Every fourth turn is an action. The rest stand for prompts and observations."""
    turn_numbers = torch.arange(problem.shape.tokens, device=DEVICE) // TURN
    mask = turn_numbers % TURNS_PER_ACTION == 0

    def run():
        inputs = problem.hidden, problem.weight, problem.labels
        logprobs, entropy = linear_logprobs(
            *inputs, mask=mask, softcap=problem.shape.softcap, entropy=problem.has_bonus
        )
        loss = problem.loss(torch.where(mask, logprobs, problem.old), entropy)
        return loss, torch.where(mask, logprobs, problem.exact.logprobs)

    return {"": run}


def floor(problem):
    """The three GEMMs of a linear layer and its backward pass, into buffers that exist. One under no_grad."""
    hidden = problem.action_rows().detach()
    weight = problem.weight.detach()
    logits = hidden.new_zeros(len(hidden), len(weight))
    grad_hidden = torch.zeros_like(hidden)
    grad_weight = torch.zeros_like(weight)

    def run():
        torch.mm(hidden, weight.T, out=logits)
        if torch.is_grad_enabled():
            torch.mm(logits, weight, out=grad_hidden)
            torch.mm(logits.T, hidden, out=grad_weight)
        return None, None

    return {"": run}


def full_logits(hidden, weight, labels, shape):
    logits = (hidden @ weight.T).float()
    if shape.softcap:
        logits = shape.softcap * torch.tanh(logits / shape.softcap)
    if not shape.entropy_coef:
        return -torch.nn.functional.cross_entropy(logits, labels, reduction="none"), None
    all_logprobs = logits.log_softmax(1)
    logprobs = all_logprobs.gather(1, labels[:, None])[:, 0]
    entropy = -(all_logprobs.exp() * all_logprobs).sum(1)
    return logprobs, entropy


def eager(problem):
    return {"": through_logprobs(problem, partial(full_logits, shape=problem.shape))}


def every_row(problem):
    """A head that scores the prompt and the observations too, and masks them afterwards."""
    labels = problem.labels.new_zeros(problem.shape.tokens).index_copy_(0, problem.action_places, problem.labels)

    def run():
        results = full_logits(problem.hidden, problem.weight, labels, problem.shape)
        logprobs, entropy = (None if values is None else values[problem.action_places] for values in results)
        return problem.loss(logprobs, entropy), logprobs

    return {"": run}


def compiled(problem):
    torch.compiler.reset()
    function = torch.compile(full_logits, dynamic=False)
    return {"": through_logprobs(problem, partial(function, shape=problem.shape))}


def trl(problem):
    from trl.kernels import ChunkedLogProbFunction

    def head(chunk, hidden, weight, labels):
        outputs = ("log_probs", "entropy") if problem.has_bonus else ("log_probs",)
        bias = support_ids = score_ids = None
        temperature = logit_scale = 1.0
        options = temperature, chunk, problem.shape.softcap, logit_scale, outputs, support_ids, score_ids
        logprobs, entropy, *_ = ChunkedLogProbFunction.apply(hidden, weight, bias, labels, *options)
        return logprobs, entropy

    chunks = (8192, 32768) if DEVICE == "cuda" else (512, 2048, 32768)
    return {f"chunk {chunk}": through_logprobs(problem, partial(head, chunk)) for chunk in chunks}


def liger(problem):
    from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss
    from liger_kernel.ops import LigerFusedLinearScaledCrossEntropyFunction

    beta = problem.shape.kl_coef
    settings = {"beta": beta, "use_ref_model": beta > 0, "loss_type": "grpo", "importance_sampling_level": "sequence"}
    grpo = LigerFusedLinearGRPOLoss(chunk_size=problem.turns, epsilon_low=CLIP, epsilon_high=CLIP, **settings)

    def chunked_grpo():
        inputs = by_turn(problem.action_rows()), problem.weight, by_turn(problem.labels)
        mask = by_turn(torch.ones_like(problem.labels))
        logprobs = {"old_per_token_logps": by_turn(problem.old)}
        if beta:
            logprobs["ref_per_token_logps"] = by_turn(problem.ref)
        loss, *_ = grpo(*inputs, mask, problem.advantages, **logprobs)
        return loss, None

    def scaled(*inputs):
        result = LigerFusedLinearScaledCrossEntropyFunction.apply(*inputs, return_entropy=problem.has_bonus)
        if not problem.has_bonus:
            return -result, None
        losses, entropy = result
        return -losses, entropy

    heads = {"scaled CE": through_logprobs(problem, scaled)}
    # The chunked loss has no entropy. On a GPU it runs two of its GEMMs in float32, so it is no match for the other.
    if DEVICE == "cpu" and not problem.has_bonus:
        heads["chunked GRPO"] = chunked_grpo
    return heads


def verl(problem):
    # By path: importing the package starts Ray's imports, and the adapter may have replaced the class's forward.
    path = importlib.metadata.distribution("verl").locate_file("verl/utils/experimental/torch_functional.py")
    spec = importlib.util.spec_from_file_location("verl_head", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    chunks = (4096,) if DEVICE == "cuda" else (128, 512, 1024)
    heads = {f"chunk {rows}": module.FusedLinearForPPO(rows) for rows in chunks}
    if DEVICE == "cuda":
        from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy

        heads["triton"] = linear_cross_entropy
    return {name: through_logprobs(problem, head) for name, head in heads.items()}


PEERS = {"Liger": ("liger-kernel", liger), "TRL": ("trl", trl), "verl": ("verl", verl)}


def contenders(problem, *, peers):
    """Those that can run this problem here, by name."""
    chosen = {FUSED: fused, BUFFER: into_a_buffer, LOGPROBS: ours}
    has_observations = problem.shape.actions < problem.shape.tokens
    if not has_observations:
        chosen[MASKED] = masked
    chosen |= {FLOOR: floor, EAGER: eager}
    if has_observations:
        chosen[EVERY_ROW] = every_row
    if not peers:
        return chosen
    chosen[COMPILED] = compiled
    for name, (distribution, build) in PEERS.items():
        lacks_the_cap = problem.shape.softcap and name in ("Liger", "verl")
        if installed(distribution) and not lacks_the_cap:
            chosen[name] = build
    return chosen
