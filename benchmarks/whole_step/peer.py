"""Runs TRL's GRPOTrainer for a small step, which is not measured, and then for the step that is."""

import tempfile
from collections import Counter

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.whole_step.work import GROUP, LR, REPLY_TOKENS, SYSTEM, Meter, Script, Work


class Peer(TrainerCallback):
    def __init__(self, work):
        self.script, self.meter = Script(work), Meter()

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
        self._update = self.meter.phase("update")
        self._update.__enter__()
        return [self.script.reward(number) for number in episode]

    def on_step_end(self, args, state, control, **_):
        self._update.__exit__(None, None, None)
        if state.global_step == 1:
            self.script.warm, self.meter = True, Meter()
        else:
            self.meter.report()


def main(work, folder):
    peer, settings = Peer(work), work.settings
    config = GRPOConfig(
        output_dir=folder,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32", "attn_implementation": "sdpa"},
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        learning_rate=LR,
        loss_type="dapo",  # the mean over all of a step's tokens
        beta=0.0,
        num_generations=GROUP,
        gradient_accumulation_steps=work.tasks * GROUP // settings["per_device_train_batch_size"],
        max_completion_length=REPLY_TOKENS,
        generation_kwargs={"min_new_tokens": REPLY_TOKENS},
        max_steps=2,
        report_to="none",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        **settings,
    )
    tasks = Dataset.from_dict({"prompt": [str(task) for task in range(work.tasks)]})
    GRPOTrainer(work.model, peer.reward, config, tasks, callbacks=[peer], rollout_func=peer.play).train()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Work.from_arguments(), scratch)
