"""Runs TRL's GRPOTrainer for a small step, which is not measured, and then for the step that is."""

import tempfile
from collections import Counter
from functools import partial

import torch
from datasets import Dataset
from torch._dynamo.callback import on_compile_end, on_compile_start
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from arl_trainer.launch.heap import keep_freed_memory
from benchmarks.whole_step.work import GROUP, LR, REPLY_TOKENS, SYSTEM, Meter, Script, Work


class Peer(TrainerCallback):
    def __init__(self, work):
        self.script = Script(work)
        self.meter = Meter()
        self._updates = work.updates
        on_compile_start(lambda _: self.meter.stop())  # a long run compiles only in its first steps
        on_compile_end(lambda _: self.meter.resume())

    def play(self, prompts, trainer):
        """As TRL's own tool loop does: all episodes generate together, and each is then trained as one sequence.

        That loop itself goes on only after a well-formed tool call, which this model does not write.
        """
        chat, started, episodes = self.script.chat, Counter(), []
        for task in map(int, prompts):
            episodes.append((task, started[task]))
            started[task] += 1
        first, *later = zip(*(self.script.observations(*episode) for episode in episodes), strict=True)
        chats = opening = [tuple(chat.start(SYSTEM, text).tolist()) for text in first]
        masks = [[] for _ in chats]
        for texts in [*later, None]:
            with self.meter.phase("rollout"):
                replies = trainer._generate_single_turn([list(ids) for ids in chats], None, {}, GROUP)[0]
            turns = list(zip(chats, map(tuple, replies), strict=True))
            self.meter.replies += turns
            chats = [prompt + reply for prompt, reply in turns]
            for number, text in enumerate(texts or ()):
                chats[number] += tuple(chat.continuation(replies[number], text).tolist())
            for mask, ids, (prompt, reply) in zip(masks, chats, turns, strict=True):
                mask += [1] * len(reply) + [0] * (len(ids) - len(prompt) - len(reply))
        return {
            "prompt_ids": [list(ids) for ids in opening],
            "completion_ids": [list(ids[len(start) :]) for ids, start in zip(chats, opening, strict=True)],
            "logprobs": None,
            "env_mask": masks,
            "episode": [episode for _, episode in episodes],
        }

    def reward(self, episode, **_):
        return [self.script.reward(number) for number in episode]

    def on_step_end(self, args, state, control, **_):
        """TRL calls each update a step."""
        self.meter.updates += 1
        if state.global_step == self._updates:
            self.script.warm = True
            self.meter = Meter()
        elif state.global_step == 2 * self._updates:
            self.meter.report()


def compile_layers(model):
    """All the layers share one compiled graph. Unlike with `torch_compile`, the old policy's pass takes it too."""

    def forward(usual, compiled, *inputs, cache=None, **options):
        generates = cache is not None
        return (usual if generates else compiled)(*inputs, cache=cache, **options)

    for layer in model.model.layers:
        layer.forward = partial(forward, layer.forward, torch.compile(layer.forward, dynamic=True))


def main(work, folder):
    """`work.settings` are GRPOConfig's, but for `compile_layers` and `keep_freed_memory`."""
    settings = {"model_init_kwargs": {"dtype": work.dtype}, "bf16": False, "optim": "adamw_torch_fused"} | work.settings
    compiles_layers = settings.pop("compile_layers", False)
    if settings.pop("keep_freed_memory", False):  # the allocator's setting that our trainer makes for itself
        keep_freed_memory()
    episodes = work.tasks * GROUP
    config = GRPOConfig(
        output_dir=folder,
        use_cpu=True,
        gradient_checkpointing=False,
        learning_rate=LR,
        loss_type="dapo",  # the mean over tokens
        beta=0.0,
        num_generations=GROUP,
        generation_batch_size=episodes,
        gradient_accumulation_steps=episodes // work.updates // settings["per_device_train_batch_size"],
        max_completion_length=REPLY_TOKENS,
        generation_kwargs={"min_new_tokens": REPLY_TOKENS} | settings.pop("generation_kwargs", {}),
        max_steps=2 * work.updates,
        report_to="none",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        **settings,
    )
    peer = Peer(work)
    tasks = Dataset.from_dict({"prompt": [str(task) for task in range(work.tasks)]})
    trainer = GRPOTrainer(work.model, peer.reward, config, tasks, callbacks=[peer], rollout_func=peer.play)
    if compiles_layers:
        compile_layers(trainer.model)
    trainer.train()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Work.from_arguments(), scratch)
