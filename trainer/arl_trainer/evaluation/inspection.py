"""Plays an environment in workers, as training would, and notes what is wrong with it. Imports no torch."""

import json
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from statistics import median
from typing import Any, Literal, TypeVar

from arl_envs.sandbox import shorten
from arl_trainer.env_pool.calls import UNLIMITED, EnvSpec, Failure, Make, Observation, Reset, Step, Traits
from arl_trainer.env_pool.schemas import checked_call
from arl_trainer.env_pool.worker import Worker

SLOW_SECONDS = {"reset": 2.0, "step": 0.25}
CHECK_SECONDS = 10  # a check starts no further task after this long
COMPARED = {"train": 500, "test": 100}  # first observations, in the search for shared tasks
NONSENSE = ("no such action", "", "é 😀 <tag> \"'\\ %s\n1")

Item = TypeVar("Item")


@dataclass(frozen=True, slots=True)
class Finding:
    level: Literal["ok", "warning", "error"]
    text: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Played:
    spec: EnvSpec
    task: int
    actions: tuple[str, ...]
    seen: tuple[Observation, ...]  # one more than the actions

    @property
    def course(self) -> list[Observation]:
        return [replace(one, expert=None) for one in self.seen]


class _Broken(Exception):
    """A call failed, so the checks that follow would only repeat it."""


Choose = Callable[[Observation, int], str | None]  # from what was seen and the turn; None stops


def inspect_environment(
    train: EnvSpec, test: EnvSpec, *, tasks: int, max_turns: int, timeout: float
) -> Iterator[Finding]:
    with closing(Worker()) as first, closing(Worker()) as second:
        try:
            yield from _Inspection((first, second), train, test, tasks, max_turns, timeout).findings()
        except _Broken as error:
            yield Finding("error", str(error))


class _Inspection:
    def __init__(
        self, workers: tuple[Worker, Worker], train: EnvSpec, test: EnvSpec, tasks: int, max_turns: int, timeout: float
    ) -> None:
        self._workers, self._max_turns, self._timeout, self._tasks = workers, max_turns, timeout, tasks
        self._specs = {"train": train, "test": test}
        self._traits: dict[EnvSpec, Traits] = {}
        self._seconds: dict[str, list[float]] = defaultdict(list)

    def findings(self) -> Iterator[Finding]:
        for spec in self._specs.values():
            self._traits[spec] = self._make(self._workers[0], spec)
            self._workers[0].release(0)
        traits = self._traits[self._specs["train"]]
        counts = (self._traits[spec].num_tasks for spec in self._specs.values())
        sizes = "{} training and {} test tasks".format(*("unlimited" if n == UNLIMITED else n for n in counts))
        tools = ", ".join(tool["function"]["name"] for tool in traits.tools or ())
        yield Finding(
            "ok", f"It builds, with {sizes}." + f" The schemas of its tools are valid: {tools}." * bool(tools)
        )

        guided = self._sample(_expert, ask_expert=True) if traits.has_expert else []
        wandering = self._sample(_wanderer(traits))
        yield Finding("ok", f"reset and step return what they must, in {len(guided + wandering)} episodes.")
        for text in NONSENSE:
            if text or not traits.tools:  # with tools, an empty reply never reaches the environment
                self._play(self._specs["train"], 0, _script((text,)))
        yield Finding("ok", "Actions that make no sense raise nothing.")
        repeats = self._repeats(guided + wandering)
        yield repeats
        if repeats.level == "ok":
            yield self._splits()
        yield from _outcomes(guided + wandering)
        yield self._expert_wins(guided, traits)
        yield from self._speed()

    def _sample(self, choose: Choose, *, ask_expert: bool = False) -> list[Played]:
        """Tasks from both splits, spread over their whole range as training's are."""
        chance = random.Random(0)
        drawn = {spec: self._drawn(spec, self._tasks, chance) for spec in self._specs.values()}
        order = [(spec, tasks[n]) for n in range(self._tasks) for spec, tasks in drawn.items() if n < len(tasks)]
        return [self._play(spec, task, choose, ask_expert=ask_expert) for spec, task in _in_time(order[: self._tasks])]

    def _drawn(self, spec: EnvSpec, count: int, chance: random.Random) -> list[int]:
        """The first tasks, by turns with any others."""
        total = self._traits[spec].num_tasks
        pairs = zip(range(min(count, total)), chance.sample(range(total), min(count, total)), strict=True)
        return list(dict.fromkeys(task for pair in pairs for task in pair))[:count]

    def _repeats(self, episodes: list[Played]) -> Finding:
        """Another process and order show unseeded chance, hash order and state left by an earlier episode."""
        for played in _in_time(episodes[::-1]):
            again = self._play(played.spec, played.task, _script(played.actions), worker=1)
            for turn, (old, new) in enumerate(zip(played.course, again.course, strict=False)):
                if old != new:
                    field = next(name for name in asdict(old) if getattr(old, name) != getattr(new, name))
                    first, second = (shorten(repr(getattr(one, field)), 200) for one in (old, new))
                    return Finding(
                        "error",
                        f"Seeds do not repeat. On {_place(played.spec, played.task, played.actions[:turn])}, "
                        f"the {field} was {first} and then {second}. Draw the task from random.Random(seed), later "
                        "chance from options['rollout_seed'], and set all state in reset.",
                    )
        return Finding("ok", "The same seed and actions give the same episode, in another process too.")

    def _splits(self) -> Finding:
        starts: dict[str, dict[int, tuple[str | None, ...]]] = {}
        for name, spec in self._specs.items():
            tasks = self._drawn(spec, COMPARED[name], random.Random(1))
            firsts = {task: self._play(spec, task, _script(())).seen[0] for task in _in_time(tasks)}
            starts[name] = {task: (one.instructions, one.task, one.text, one.state) for task, one in firsts.items()}
        hint = "If tasks differ in something hidden, put that in info['state']."
        if len({*starts["train"].values(), *starts["test"].values()}) == 1:
            return Finding("warning", f"Every task starts alike, so test tasks may be training tasks too. {hint}")
        trained = {start: task for task, start in reversed(starts["train"].items())}
        alike = [(task, trained[start]) for task, start in starts["test"].items() if start in trained]
        for task, twin in _in_time(alike):
            traits = self._traits[self._specs["test"]]
            choose = _expert if traits.has_expert else _wanderer(traits)
            played = self._play(self._specs["test"], task, choose, ask_expert=traits.has_expert)
            if self._play(self._specs["train"], twin, _script(played.actions)).course == played.course:
                return Finding(
                    "error",
                    f"Test task {task} is also training task {twin}, and {len(alike)} of {len(starts['test'])} test "
                    "tasks start like a training task. Set num_tasks and give each seed below it a task of its own, "
                    f"or keep the tasks apart by a split argument of the constructor. {hint}",
                )
        counts = len(starts["test"]), len(starts["train"])
        return Finding("ok", "None of {} test tasks is among {} training tasks.".format(*counts))

    def _expert_wins(self, guided: list[Played], traits: Traits) -> Finding:
        if not traits.has_expert:
            return Finding("warning", "There is no expert(), so cloning needs another sft.source, such as format.")
        for played in guided:
            for turn, action in enumerate(played.actions):
                fault = _call_fault(action, traits) or ("invalid" if not played.seen[turn + 1].valid else None)
                if fault:
                    place = _place(played.spec, played.task, played.actions[: turn + 1])
                    return Finding("error", f"The expert's last action is {fault}, on {place}.")
        if not any(played.seen[-1].tells_success for played in guided) and all(map(_is_rewarded, guided)):
            return Finding("ok", f"The expert earns a reward in all {len(guided)} episodes.")
        lost = [played for played in guided if not played.seen[-1].success]
        if not lost:
            longest = max(len(played.actions) for played in guided)
            return Finding("ok", f"The expert wins all {len(guided)} episodes, in at most {longest} turn(s).")
        ended = [played for played in lost if played.seen[-1].terminated or played.seen[-1].truncated]
        first = (ended or lost)[0]
        fix = (
            "Check expert() and info['success']."
            if ended
            else f"If it needs over {self._max_turns} turns, raise env.max_turns."
        )
        return Finding(
            "error" if 2 * len(ended) > len(guided) or len(lost) == len(guided) else "warning",  # chance may beat it
            f"The expert loses {len(lost)} of {len(guided)} episodes, such as "
            f"{_place(first.spec, first.task, first.actions)}. {fix}",
        )

    def _speed(self) -> Iterator[Finding]:
        usual = {call: median(self._seconds[call] or [0.0]) for call in SLOW_SECONDS}
        slow = [call for call, limit in SLOW_SECONDS.items() if usual[call] > limit]
        for call in slow:
            yield Finding(
                "warning",
                f"{call}() is slow: {usual[call]:.2f} s as a rule, and {max(self._seconds[call]):.2f} s at most. "
                "Generation will wait for it. Make it faster, or raise env.workers.",
            )
        if not slow:
            yield Finding(
                "ok",
                "A reset takes {reset:.1f} ms and a step {step:.1f} ms.".format(
                    **{call: 1000 * seconds for call, seconds in usual.items()}
                ),
            )

    def _make(self, worker: Worker, spec: EnvSpec) -> Traits:
        answer = worker.make(Make(key=0, spec=spec), self._timeout).result()
        if isinstance(answer, Failure):
            raise _Broken(f"It cannot be built: {answer.message}")
        return answer

    def _play(self, spec: EnvSpec, task: int, choose: Choose, *, ask_expert: bool = False, worker: int = 0) -> Played:
        place, actions, seen = self._workers[worker], list[str](), list[Observation]()
        self._make(place, spec)
        call: Reset | Step = Reset(key=0, task=task, rollout_seed=1, ask_expert=ask_expert)
        while True:
            began = time.perf_counter()
            answer = place.play(call).result()
            if isinstance(answer, Failure):
                raise _Broken(f"On {_place(spec, task, tuple(actions))}: {answer.message}")
            if not ask_expert:  # whose time would count too
                self._seconds["step" if actions else "reset"].append(time.perf_counter() - began)
            seen.append(answer)
            over = answer.terminated or answer.truncated or len(actions) == self._max_turns
            if over or (action := choose(answer, len(actions))) is None:
                place.release(0)
                return Played(spec=spec, task=task, actions=tuple(actions), seen=tuple(seen))
            actions.append(action)
            call = Step(key=0, action=action, ask_expert=ask_expert)


def _outcomes(episodes: list[Played]) -> Iterator[Finding]:
    ends = [played.seen[-1] for played in episodes]
    if any(end.tells_success for end in ends):
        yield Finding("ok", "info['success'] says whether an episode was won.")
    else:
        # An environment may name the key only when it is won, which these episodes need not have been.
        yield Finding(
            "warning",
            "No episode's last step had info['success'], so runs are judged by their return. Return {'success': won}.",
        )
    returns = {sum(one.reward for one in played.seen) for played in episodes}
    if len(returns) == 1 and len({end.success for end in ends}) == 2:
        yield Finding("error", "Wins and losses earn the same reward, so there is nothing to learn. Pay 1 for a win.")


def _is_rewarded(played: Played) -> bool:
    return sum(one.reward for one in played.seen) > 0


def _expert(seen: Observation, turn: int) -> str | None:
    return seen.expert


def _script(actions: tuple[str, ...]) -> Choose:
    return lambda _, turn: actions[turn] if turn < len(actions) else None


def _wanderer(traits: Traits) -> Choose:
    """Picks among the listed actions. With none, it calls each tool that it can, and then says something."""
    chance = random.Random(0)
    calls = [call for tool in traits.tools or () if not _call_fault(call := _sample_call(tool["function"]), traits)]

    def choose(seen: Observation, turn: int) -> str:
        return chance.choice(seen.actions) if seen.actions else calls[turn] if turn < len(calls) else NONSENSE[0]

    return choose


def _sample_call(function: dict[str, Any]) -> str:
    """With only the required arguments, since a model may leave out the rest."""
    samples = {"integer": 1, "number": 1.5, "boolean": True, "array": [], "object": {}}
    schema, arguments = function["parameters"], {}
    for name in schema.get("required", ()):
        wanted = schema["properties"][name] if isinstance(schema["properties"][name], dict) else {}
        arguments[name] = (wanted.get("enum") or [samples.get(str(wanted.get("type")), "1")])[0]
    return json.dumps({"name": function["name"], "arguments": arguments})


def _call_fault(action: str, traits: Traits) -> str | None:
    if not traits.tools or not action.lstrip().startswith("{"):
        return None
    try:
        checked_call(json.loads(action), traits.tools)
    except ValueError as error:
        return f"no valid call ({error})"
    return None


def _place(spec: EnvSpec, task: int, actions: tuple[str, ...]) -> str:
    last = ", ".join(shorten(repr(action), 80) for action in actions[-3:])
    return f"{spec.split} task {task}" + f" after {'..., ' * (len(actions) > 3)}{last}" * bool(actions)


def _in_time(items: list[Item]) -> Iterator[Item]:
    """At least two, so that both splits have a turn."""
    deadline = time.monotonic() + CHECK_SECONDS
    for number, item in enumerate(items):
        if number >= 2 and time.monotonic() > deadline:
            return
        yield item
