"""The command line's way to time a loss of the user's own."""

import re
from argparse import ArgumentTypeError
from itertools import product

import torch

from benchmarks.meters import REPEATS
from benchmarks.problem import DEVICE, DTYPE, TERMS, Shape

OF_THE_LOSS = ("--shape", "--dtype", "--terms", "--action-share")
DTYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}
NO_TERMS = "none"
USUAL_DTYPES = [DTYPE] if DEVICE == "cuda" else list(dict.fromkeys([torch.float32, DTYPE]))


def add_to(parser):
    parser.addoption("--repeats", type=_repeats, default=REPEATS, help="how often the loss and attention are timed")
    parser.addoption("--no-peers", action="store_true", help="time only our loss, its floor and eager PyTorch")
    group = parser.getgroup("loss", "a loss of your own; each option may be repeated, and every combination runs")
    group.addoption("--shape", type=_sizes, action="append", help="TOKENSxWIDTHxVOCAB, such as 4096x1024x151936")
    group.addoption("--dtype", type=_dtype, action="append", help=", ".join(DTYPES))
    group.addoption("--terms", type=_terms, action="append", help=f"{NO_TERMS}, or any of {','.join(TERMS)}")
    group.addoption("--action-share", type=_share, action="append", help="of the tokens, above 0 and up to 1")


def asks_for_own_loss(config):
    return any(config.getoption(name) for name in OF_THE_LOSS)


def own_shapes(config, usual):
    """Every combination of the values given. An option that is left out takes the default run's values."""
    combinations = product(
        config.getoption("--shape") or [(usual.tokens, usual.width, usual.vocab)],
        config.getoption("--dtype") or USUAL_DTYPES,
        config.getoption("--terms") or [(), ("entropy",)],
        config.getoption("--action-share") or [1.0],
    )
    shapes = [Shape(*sizes, dtype, terms, share) for sizes, dtype, terms, share in combinations]
    return list(dict.fromkeys(shapes))


def _sizes(text):
    match = re.fullmatch(r"(\d+)[x×,](\d+)[x×,](\d+)", text.lower())
    if match is None:
        raise ArgumentTypeError(f"{text!r} is not TOKENSxWIDTHxVOCAB. Pass three numbers, such as 4096x1024x151936.")
    tokens, width, vocab = map(int, match.groups())
    if tokens < 1 or width < 1 or vocab < 2:
        raise ArgumentTypeError(f"{text!r} needs at least 1 token, a width of 1 and a vocabulary of 2.")
    return tokens, width, vocab


def _dtype(text):
    if text not in DTYPES:
        raise ArgumentTypeError(f"{text!r} is not one of {', '.join(DTYPES)}.")
    return DTYPES[text]


def _terms(text):
    if text == NO_TERMS:
        return ()
    names = text.split(",")
    for name in names:
        if name not in TERMS:
            raise ArgumentTypeError(f"{name!r} is no term. Pass {NO_TERMS}, or any of {','.join(TERMS)} with commas.")
    return tuple(name for name in TERMS if name in names)


def _share(text):
    refusal = ArgumentTypeError(f"{text!r} is no share above 0 and up to 1. For a quarter of the tokens, pass 0.25.")
    try:
        share = float(text)
    except ValueError:
        raise refusal from None
    if not 0 < share <= 1:
        raise refusal
    return share


def _repeats(text):
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number of 1 or more.")
    return int(text)
