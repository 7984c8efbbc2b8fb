"""What a critic must do, in any layout, against one process of plain Transformers, autograd and AdamW."""

from itertools import accumulate

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from arl_kernels import LossConfig
from arl_trainer.core.records import Needs
from tests.support.records import Step, prompt_of, reply_of

LR, LOSS = 2e-2, LossConfig(aggregation="seq-mean-token-mean")
VALUES = Needs(old_policy=False, reference=False, values=True)


def check_critic(build, rebuild, folder, scratch, turns, members, barrier):
    learner, trunk = build(), AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()
    work = Step(learner, turns, members)
    starts = list(accumulate((len(reply_of(turn)) for turn in turns), initial=0))
    sft = work.inputs(advantages=torch.ones(starts[-1]))
    stats = learner.update(work.minibatches, sft, LossConfig(objective="pg"), temperature=1.0, lr=1e-3)
    learner.begin_rl()
    trunk.load_state_dict({name: tensor.cpu() for name, tensor in learner.weights()}, strict=False)
    policy = {name: tensor.clone() for name, tensor in learner.weights()}

    head = torch.zeros(trunk.config.hidden_size, requires_grad=True)
    parameters = [*trunk.base_model.parameters(), head]
    groups = [{"params": [one], "weight_decay": 0.5 * (one.dim() > 1 or one is head)} for one in parameters]
    optimizer = torch.optim.AdamW(groups, lr=LR)

    def values(turn):
        hidden = trunk.base_model(torch.tensor([prompt_of(turn) + reply_of(turn)[:-1]])).last_hidden_state
        return hidden[0, len(prompt_of(turn)) - 1 :] @ head

    def step(numbers, old, targets):
        loss, clipped = 0, 0
        for number in numbers:
            span, now = slice(starts[number], starts[number + 1]), values(turns[number])
            plain, held = ((one - targets[span]) ** 2 for one in (now, old[span] + (now - old[span]).clamp(-0.5, 0.5)))
            loss, clipped = (
                loss + torch.maximum(plain, held).mean() / 2 / len(numbers),
                clipped + (held > plain + 1e-3).sum(),
            )
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        return loss.item(), norm.item(), clipped

    targets, clipped = 3 + torch.randn(starts[-1], generator=torch.Generator().manual_seed(0)), 0
    for round_number in range(2):
        learner.sleep()
        learner.wake()
        old = work.whole(learner.forward_passes(work.packed, VALUES, 1.0).values)
        assert_close(old, torch.cat([values(turn) for turn in turns]).detach(), atol=5e-3, rtol=0)
        if round_number:
            scratch.mkdir(exist_ok=True)
            learner.save(scratch)
            barrier()
            learner = rebuild()
            work = Step(learner, turns, members)
            learner.load(scratch)
        inputs = work.inputs(advantages=targets, old_values=old, value_targets=targets)
        got = learner.update_critic(work.minibatches * 2, inputs, LOSS, stats, lr=LR)
        losses, norms, held = zip(*(step(numbers, old, targets) for numbers in members * 2), strict=True)
        assert got.value_losses == pytest.approx(losses, rel=5e-3)
        assert got.critic_grad_norms == pytest.approx(norms, rel=2e-2)
        clipped += sum(held)
    assert clipped > 0
    assert_close(dict(learner.weights()), policy, atol=0, rtol=0)
