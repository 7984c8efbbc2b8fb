"""TextWorld's PDDL engine, without the work that it repeats. Importing this needs the alfworld extra."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from functools import lru_cache
from typing import Any
from unittest.mock import patch

import fast_downward
from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
from textworld import EnvInfos
from textworld.envs.pddl import PddlEnv, logic, textgen
from textworld.logic import Rule

CACHED_TRANSLATIONS = 16

# The packages' own functions, which `_shortcuts` replaces for a while.
_pddl2sas = fast_downward.pddl2sas
_parse_text = textgen._parse_and_convert

_parse_query = lru_cache(maxsize=1024)(Rule.parse_conjunctive_query)
_game_logic = lru_cache(maxsize=4)(logic.GameLogic)  # all games of a release have one domain and one grammar


@lru_cache(maxsize=CACHED_TRANSLATIONS)
def translate(domain: str, problem: str, for_planner: bool) -> tuple[Any, str]:
    """Translate PDDL for Fast Downward. It is the slow part of a reset, so a group of episodes shares the result."""
    with patch.object(sys, "argv", sys.argv):  # the translator overwrites it
        return _pddl2sas(domain, problem, optimize=for_planner)


def _translate_for_play(domain: str, problem: str, **_: bool) -> tuple[Any, str]:
    """The engine also asks for the planner's translation. That one waits until there is a plan to make."""
    return translate(domain, problem, False)


@lru_cache(maxsize=1024)
def _parsed(text: str, rule_name: str) -> Any:
    return _parse_text(text, rule_name=rule_name)


def _fresh_symbols(text: str, rule_name: str, trace: bool = False) -> list[Any]:
    """Copies of the cached symbols, since the grammar writes to them."""
    return [copy(symbol) for symbol in _parsed(text, rule_name)]


def _copy_context(context: dict[str, Any]) -> dict[str, Any]:
    """The original copies every entity too, though the grammar only reads them."""
    return context | {"variables": dict(context["variables"]), "mapping": dict(context["mapping"])}


@contextmanager
def _shortcuts() -> Iterator[None]:
    """Patch the caches in, since the engine has no hooks. They last for one call, so other users see no change."""
    with (
        patch.object(fast_downward, "pddl2sas", _translate_for_play),
        patch.object(logic, "GameLogic", _game_logic),
        patch.object(Rule, "parse_conjunctive_query", _parse_query),
        patch.multiple(textgen, _parse_and_convert=_fresh_symbols, copy_context=_copy_context),
    ):
        yield


class Engine:
    """Plays one game at a time. Reuse it: each engine maps its own copy of a native library, and never releases it."""

    def __init__(self) -> None:
        self._pddl = PddlEnv(EnvInfos(won=True, admissible_commands=True))
        self._env = AlfredDemangler(self._pddl)
        self._game: dict[str, Any] | None = None

    def start(self, game: dict[str, Any]) -> Any:
        with _shortcuts():
            if game != self._game:
                self._game = None  # in case the load fails
                self._env.load(game)
                self._game = game
            return self._env.reset()

    def step(self, command: str) -> Any:
        with _shortcuts():
            game_state, _score, _done = self._env.step(command)
        return game_state

    def plan(self) -> list[str]:
        """Commands that win from the current state, or none if the planner finds no way."""
        state = self._pddl._pddl_state
        _, task = translate(self._pddl._logic.domain, state.pddl_problem, True)
        state.downward_lib.load_sas_replan(task.encode())
        return state.replan(self._pddl._entity_infos)
