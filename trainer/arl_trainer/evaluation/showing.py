"""Plays one episode in the terminal: a person or the expert moves, or a model is watched."""

from collections.abc import Callable

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from arl_trainer.core.errors import UsageError
from arl_trainer.core.terminal import printable
from arl_trainer.engines.base import Completion
from arl_trainer.rollout.chat import Chat
from arl_trainer.rollout.game import Assignment, Game
from arl_trainer.rollout.player import Mover, Player

_PLAIN_TEMPLATE = (
    "{% if tools %}[tools]\n{% for tool in tools %}{{ tool.function | tojson }}\n{% endfor %}<end>\n{% endif %}"
    "{% for message in messages %}[{{ message.role }}]\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)


def plain_chat() -> Chat:
    """For when no model is named: a template that only labels the messages, and a token for each byte."""
    backend = Tokenizer(models.BPE({byte: n for n, byte in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return Chat(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=_PLAIN_TEMPLATE), {})


class Writer:
    """A mover whose replies are text."""

    def __init__(self, chat: Chat, write: Callable[[Game], str], *, asks_expert: bool) -> None:
        self.asks_expert, self._chat, self._write = asks_expert, chat, write
        self._ready: list[Completion] = []

    def ask(self, key: int, game: Game) -> None:
        reply = self._chat.encode_reply(self._write(game))
        self._ready.append(Completion(key=key, tokens=reply, logprobs=(0.0,) * len(reply), version=0))

    def poll(self) -> list[Completion]:
        ready, self._ready = self._ready, []
        return ready


def expert(chat: Chat) -> Mover:
    return Writer(chat, lambda game: game.reply_for(game.seen.expert or ""), asks_expert=True)


def person(chat: Chat) -> Mover:
    def read(game: Game) -> str:
        while True:
            try:
                return game.reply_for(input("action> ").strip())
            except UsageError as error:
                _say(str(error))

    return Writer(chat, read, asks_expert=False)


class Shown:
    """Prints what another mover is given, and what comes of its replies."""

    def __init__(self, mover: Mover, chat: Chat, *, counts_tokens: bool) -> None:
        self.asks_expert, self._mover, self._chat, self._counts = mover.asks_expert, mover, chat, counts_tokens

    def ask(self, key: int, game: Game) -> None:
        before = game.turns[-1].prompt + game.turns[-1].reply if game.turns else ()
        grows = bool(before) and game.prompt[: len(before)] == before
        self.show_last_turn(game)
        size = f", {len(game.prompt)} tokens" * self._counts
        _say(f"\n── turn {len(game.turns) + 1}: prompt{size}{', which goes on from the last reply' * grows} ──")
        _say(self._chat.decode(game.prompt[len(before) * grows :]))
        self._mover.ask(key, game)

    def poll(self) -> list[Completion]:
        replies = self._mover.poll()
        for reply in replies:
            _say(f"── reply ──\n{self._chat.decode(reply.tokens)}")
        return replies

    def show_last_turn(self, game: Game) -> None:
        for turn in game.turns[-1:]:
            verdict = "valid" if turn.valid else "invalid" if turn.well_formed else "malformed"
            _say(f"── action {turn.action!r}: {verdict}{', cut off' * turn.cut_off}, reward {turn.reward:g} ──")


def show(player: Player, mover: Mover, assignment: Assignment, *, counts_tokens: bool = True) -> None:
    shown = Shown(mover, player.chat, counts_tokens=counts_tokens)
    try:
        (game,) = player.play(shown, [assignment])
    except EOFError:
        _say("\nThe input ended before the episode did.")
        return
    episode = game.episode()
    if episode.failed:
        raise UsageError(f"The environment failed on task {episode.task}:\n{episode.last_observation}")
    shown.show_last_turn(game)
    outcome = {True: "Won", False: "Not won", None: "Ended"}[episode.success]
    _say(
        f"{episode.last_observation}\n\n{outcome} after {len(episode.turns)} turn(s), "
        f"with return {episode.total_reward:g}. Ending: {episode.ending}."
    )


def _say(text: str) -> None:
    print(printable(text), flush=True)
