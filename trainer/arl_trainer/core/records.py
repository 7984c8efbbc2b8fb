"""The frozen records that pass between the stages of a step."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

from arl_trainer.env_pool.calls import Failure

Ending = Literal["terminated", "truncated", "turn_limit", "context_limit", "failed"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Turn:
    prompt: tuple[int, ...]  # the ids that the engine saw
    reply: tuple[int, ...]  # the ids that it sampled, with the end-of-turn id if it got there
    logprobs: tuple[float, ...]  # the engine's, one for each reply id
    version: int  # the step whose weights sampled it
    observation: str
    state: str  # before the action; the key for step-level groups
    text: str
    action: str
    reward: float  # the environment's own, not yet scaled
    well_formed: bool
    valid: bool  # well formed, and accepted by the environment
    cut_off: bool
    flagged: bool = False  # by the policy's own judgment, as off its strategy and of no use

    def __post_init__(self) -> None:
        if not self.reply or len(self.reply) != len(self.logprobs):
            raise ValueError(f"A reply has {len(self.reply)} tokens and {len(self.logprobs)} log-probs.")


@dataclass(frozen=True, slots=True, kw_only=True)
class Episode:
    task: int  # the environment's seed
    turns: tuple[Turn, ...]
    success: bool | None  # None if the environment did not say
    ending: Ending
    last_observation: str  # or the error, if the environment failed
    failure: Failure | None = None  # the environment's, which a retry may cure
    first_prompt_tokens: int = 0
    goal: str = ""  # the environment's info["task"]
    task_type: str | None = None
    score: float | None = None
    masked: bool = False  # it gives no policy gradient
    env: str | None = None  # its environment's label, in a mix
    strategy: str | None = None
    judged: bool = False  # the policy's judgment of its turns could be read

    @property
    def failed(self) -> bool:
        return self.ending == "failed"

    @property
    def total_reward(self) -> float:
        return sum(turn.reward for turn in self.turns)


@dataclass(frozen=True, slots=True)
class Group:
    """The episodes of one task."""

    episodes: tuple[Episode, ...]
    strategies: tuple[Turn, ...] = ()
    followed: tuple[int, ...] = ()  # each episode's strategy, if there are any

    @property
    def returns(self) -> list[float]:
        return [episode.total_reward for episode in self.episodes]


@dataclass(frozen=True, slots=True, kw_only=True)
class Collected:
    """A step's batch."""

    played: list[Group]  # before filtering
    kept: list[Group]
    failed: list[Episode]  # in no group
    probe: tuple[Turn, ...] = ()  # from the present weights, when the batch itself is from older ones


def with_losses(episodes: Sequence[Episode]) -> list[Episode]:
    """Where an environment tells of success at all, an episode that did not, or that failed, is lost."""
    telling = {episode.env for episode in episodes if episode.success is not None}
    return [replace(one, success=False) if one.success is None and one.env in telling else one for one in episodes]


def scored_returns(episodes: Sequence[Episode]) -> list[float]:
    """A failure must not pay, so its return is at most the lowest of its environment's whole episodes."""
    lowest: dict[str | None, float] = {}
    for episode in episodes:
        if not episode.failed:
            lowest[episode.env] = min(episode.total_reward, lowest.get(episode.env, episode.total_reward))
    return [min(one.total_reward, lowest.get(one.env, 0.0)) if one.failed else one.total_reward for one in episodes]


def episodes_of(groups: Iterable[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


def turns_of(episodes: Iterable[Episode]) -> list[Turn]:
    return [turn for episode in episodes for turn in episode.turns]


def trained_turns(groups: Sequence[Group]) -> list[Turn]:
    """The order of every per-turn and per-token array of a step: the episodes' turns, then the strategies."""
    return turns_of(episodes_of(groups)) + [turn for group in groups for turn in group.strategies]


def units_of(groups: Sequence[Group], *, history: bool) -> list[int]:
    """The sizes of the runs of trained turns that stay in one minibatch. One pass serves a whole growing chat."""
    chats = [len(episode.turns) for episode in episodes_of(groups) if episode.turns] if history else []
    return chats + [1] * (len(trained_turns(groups)) - sum(chats))


@dataclass(frozen=True, slots=True, kw_only=True)
class Needs:
    """The passes that must run before the first update."""

    old_policy: bool
    reference: bool
    values: bool = False


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Scores:
    """One model's view of a step's action tokens, as float32 [tokens] on the host."""

    logprobs: Tensor
    entropy: Tensor


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Passes:
    old_policy: Scores | None = None
    reference: Scores | None = None
    values: Tensor | None = None  # the critic's
    idle: Scores | None = None  # the old policy's view of the turns that training leaves out, and 0 for the rest


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Samples:
    """What the loss needs for each of a step's action tokens, as float32 [tokens] on the host."""

    advantages: Tensor
    old_logprobs: Tensor | None = None  # None when there is one update, whose own log-probs serve
    ref_logprobs: Tensor | None = None
    rollout_logprobs: Tensor | None = None
    old_values: Tensor | None = None
    value_targets: Tensor | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class UpdateStats:
    """One value for each optimizer step."""

    losses: tuple[float, ...]
    grad_norms: tuple[float, ...]  # before clipping; a step whose norm is not finite was skipped
    clipped: tuple[float, ...]  # the share of tokens that a bound held
    tokens: int  # that went through the model in all the steps, prompts included
    scores: Scores  # each token as its last training pass saw it
    loss_scale: float | None = None  # in float16, after the last step
    value_losses: tuple[float, ...] = ()
    critic_grad_norms: tuple[float, ...] = ()
