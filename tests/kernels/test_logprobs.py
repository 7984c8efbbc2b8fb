import math

import pytest
import torch
from torch.testing import assert_close

from arl_kernels import linear_logprobs
from tests.kernels.conftest import Target
from tests.support.reference import assert_gradients_match, exact_logprobs, head_inputs

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def check(target, hidden, weight, labels, *, with_entropy=True, atol=2e-5, rtol=None, workspace_bytes=None, **options):
    got = linear_logprobs(
        hidden, weight, labels, entropy=True, backend=target.backend, workspace_bytes=workspace_bytes, **options
    )
    want = exact_logprobs(hidden, weight, labels, **options)
    assert got[0].dtype == got[1].dtype == torch.float32
    assert_close(got, want, atol=atol, rtol=0, check_dtype=False)
    upstream = torch.randn(2, *labels.shape, device=target.device)  # all ones would hide a backward that ignores it
    used = 2 if with_entropy else 1
    leaves = [leaf for leaf in (hidden, weight, options.get("bias")) if leaf is not None and leaf.requires_grad]
    got_loss = (torch.stack(got[:used]) * upstream[:used]).sum()
    want_loss = (torch.stack(want[:used]) * upstream[:used]).sum()
    assert_gradients_match(got_loss, want_loss, leaves, rtol)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 8, 7), (150, 72, 1031), (67, 301, 97)])
@pytest.mark.parametrize("with_entropy", [False, True])
def test_matches_float64(target, dtype, shape, with_entropy):
    check(target, *head_inputs(*shape, dtype, device=target.device), with_entropy=with_entropy)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("with_entropy", [False, True])
@pytest.mark.parametrize(
    "names", ["temperature", "bias", "logit_scale", "softcap", "bias logit_scale softcap temperature"]
)
def test_options(target, dtype, with_entropy, names):
    options = {
        "temperature": 0.6 + torch.rand(50, device=target.device),
        "bias": torch.randn(331, device=target.device, dtype=dtype, requires_grad=True),
        "logit_scale": 0.7,
        "softcap": 5.0,
    }
    chosen = {name: options[name] for name in names.split()}
    check(target, *head_inputs(50, 72, 331, dtype, device=target.device), with_entropy=with_entropy, **chosen)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("with_entropy", [False, True])
def test_recomputes_beyond_the_budget(target, dtype, with_entropy):
    inputs = head_inputs(50, 24, 1100, dtype, device=target.device)
    check(target, *inputs, with_entropy=with_entropy, workspace_bytes=100_000)


@pytest.mark.parametrize(
    ("dtype", "workspace_bytes", "with_entropy"),
    [  # every pair of settings meets once
        (torch.float32, None, False),
        (torch.float32, 300_000, True),
        (torch.bfloat16, None, True),
        (torch.bfloat16, 300_000, False),
        (torch.float16, 150_000, True),
    ],
)
def test_a_label_far_below_the_top_logit_does_not_overflow(target, dtype, workspace_bytes, with_entropy):
    hidden, weight, labels = head_inputs(300, 40, 300, dtype, device=target.device)
    hidden.data[140:150] *= 16  # only the second row block needs the guard
    assert exact_logprobs(hidden, weight, labels)[0].min() < -150
    options = {"with_entropy": with_entropy, "workspace_bytes": workspace_bytes}
    check(target, hidden, weight, labels, atol=2e-4, rtol=1e-4 if dtype == torch.float32 else None, **options)


@pytest.mark.no_gpu
@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.usefixtures("nan_buffers")
def test_the_16_bit_tile_of_a_card_without_tma(dtype):
    """Left to itself, Triton's interpreter stands for sm_80."""
    target = Target("triton", "cpu")
    hidden, weight, labels = head_inputs(150, 40, 200, dtype)
    bias = torch.randn(200, dtype=dtype, requires_grad=True)
    check(target, hidden, weight, labels, bias=bias, softcap=5.0, logit_scale=0.7, temperature=0.8)

    hidden.data[140:] *= 16  # the second row block now needs the overflow guard
    check(target, hidden, weight, labels, with_entropy=False, atol=2e-4)


def test_confident_rows_keep_their_relative_accuracy(target):
    _, weight, labels = head_inputs(device=target.device)
    hidden = (weight[labels] * 4).detach().requires_grad_()
    got, _ = linear_logprobs(hidden, weight, labels, backend=target.backend)
    want, _ = exact_logprobs(hidden, weight, labels)
    assert want.abs().median() < 1e-6  # float32's 1 - p would be noise here
    assert_close(got.double(), want, atol=1e-14, rtol=1e-3)


def test_temperature_divides_the_logits(target):
    hidden = torch.ones(1, 1, device=target.device)
    weight = torch.tensor([[0.0], [math.log(3)]], device=target.device)
    labels = torch.tensor([1], device=target.device)
    logprob, _ = linear_logprobs(hidden, weight, labels, temperature=0.5, backend=target.backend)
    assert logprob.item() == pytest.approx(math.log(0.9))


def test_masked_rows_reach_nothing(target):
    hidden, weight, labels = head_inputs(24, device=target.device)
    mask = torch.rand(24, device=target.device) < 0.6
    labels[:3] = -100
    live = mask & (labels != -100)
    hidden.data[~live] = torch.nan
    labels[~mask] = 10**6
    shaped = hidden.view(2, 3, 4, -1), weight, labels.view(2, 3, 4)
    got = torch.stack(linear_logprobs(*shaped, mask=mask.view(2, 3, 4), entropy=True, backend=target.backend))
    want = torch.stack(exact_logprobs(hidden[live], weight, labels[live]))
    assert got.shape == (2, 2, 3, 4)
    assert not got.flatten(1)[:, ~live].any()
    assert_close(got.flatten(1)[:, live].double(), want, atol=2e-5, rtol=0)
    upstream = torch.where(live, 1.0, torch.nan).view(2, 3, 4)
    assert_gradients_match((got * upstream).sum(), want.sum(), [hidden, weight])


@pytest.mark.parametrize("rows", [0, 5])
def test_nothing_to_score_still_has_a_gradient(target, rows):
    hidden, weight, labels = head_inputs(rows, device=target.device)
    logprobs, entropy = linear_logprobs(hidden, weight, labels.fill_(-100), backend=target.backend)
    logprobs.sum().backward()
    assert entropy is None
    assert logprobs.tolist() == [0] * rows
    assert not hidden.grad.any()
    assert not weight.grad.any()


def test_vocabulary_padding_is_left_out(target):
    hidden, weight, labels = head_inputs(9, vocab=101, device=target.device)
    padded = torch.cat([weight, weight.new_full((27, 72), torch.nan)]).detach().requires_grad_()
    got, _ = linear_logprobs(hidden, padded, labels, vocab_size=101, backend=target.backend)
    want, _ = exact_logprobs(hidden, padded[:101], labels)
    assert_close(got.double(), want, atol=2e-5, rtol=0)
    assert_gradients_match(got.sum(), want.sum(), [hidden, padded])


def test_a_bias_of_minus_infinity_bans_a_token(target):
    hidden, weight, labels = head_inputs(9, vocab=101, device=target.device)
    bias = torch.zeros(101, device=target.device)
    bias[50:] = -torch.inf
    got = linear_logprobs(hidden, weight, labels % 50, bias=bias, entropy=True, backend=target.backend)
    want = exact_logprobs(hidden, weight[:50], labels % 50)
    assert_close(got, want, atol=2e-5, rtol=0, check_dtype=False)
    assert_gradients_match(sum(got).sum(), sum(want).sum(), [hidden, weight])


def test_nan_in_a_scored_row_shows_in_that_row_alone(target):
    hidden, weight, labels = head_inputs(4, device=target.device)
    hidden.data[2, 5] = torch.nan
    assert linear_logprobs(hidden, weight, labels, backend=target.backend)[0].isnan().tolist() == [0, 0, 1, 0]


def test_strided_inputs(target):
    hidden, weight, labels = head_inputs(40, 144, 90, torch.bfloat16, device=target.device)
    check(target, hidden.view(4, 10, 144).transpose(0, 1)[..., ::2], weight[:, 1:73], labels.view(4, 10).T.int())


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_input_gets_no_gradient(target, frozen):
    inputs = head_inputs(20, device=target.device)
    inputs[frozen].requires_grad_(False)
    check(target, *inputs)


def test_autocast_runs_in_its_dtype_and_keeps_float32_logits(target):
    hidden, weight, labels = head_inputs(20, device=target.device)
    with torch.autocast(target.device, torch.bfloat16):
        got, _ = linear_logprobs(hidden.bfloat16(), weight, labels, backend=target.backend)
    want, _ = exact_logprobs(hidden.bfloat16(), weight.bfloat16(), labels)
    assert_close(got.double(), want, atol=2e-5, rtol=0)
    assert_gradients_match(got.sum(), want.sum(), [hidden, weight], 5e-3)


def test_the_same_inputs_give_the_same_bits(target):
    hidden, weight, labels = head_inputs(dtype=torch.bfloat16, device=target.device)
    with torch.no_grad():
        measured, _ = linear_logprobs(hidden, weight, labels, backend=target.backend)
    results = [linear_logprobs(hidden, weight, labels, entropy=True, backend=target.backend) for _ in range(2)]
    assert torch.equal(measured, results[0][0])  # so an unchanged policy has a ratio of exactly 1
    # The first result is differentiated twice, which must not find its workspace used up.
    grads = [torch.autograd.grad(sum(results[i]).sum(), (hidden, weight), retain_graph=True) for i in (0, 0, 1)]
    assert_close(grads[1:], grads[:2], atol=0, rtol=0)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_weight_gradients_add_up_in_float32(backend):
    """Each of 600 one-row chunks adds 1. A bf16 sum would stall at 256."""
    hidden = torch.full((600, 1), 2.0).bfloat16()
    weight = torch.zeros(2, 1, dtype=torch.bfloat16, requires_grad=True)
    logprobs, _ = linear_logprobs(hidden, weight, torch.zeros(600).long(), workspace_bytes=1, backend=backend)
    logprobs.sum().backward()
    assert weight.grad.flatten().tolist() == [600, -600]
