"""The text of a turn's user message: our own layout, or the user's Jinja template."""

from collections.abc import Sequence
from functools import cache

import jinja2
from jinja2.sandbox import SandboxedEnvironment

from arl_trainer.core.episodes import Turn
from arl_trainer.core.errors import UsageError


def user_message(
    template: str | None, *, task: str, observation: str, actions: Sequence[str], earlier: Sequence[Turn], quoted: int
) -> str:
    """`earlier` is the turns so far, of which the last `quoted` are shown."""
    history = [
        {"number": number + 1, "observation": earlier[number].observation, "action": earlier[number].action}
        for number in range(len(earlier) - quoted, len(earlier))
    ]
    variables = {"task": task, "observation": observation, "actions": actions, "history": history}
    if template is not None:
        try:
            return _compiled(template).render(variables, turn=len(earlier) + 1).strip()
        except jinja2.TemplateError as error:
            known = ", ".join([*variables, "turn"])
            raise UsageError(f"rollout.template is broken: {error}. Its variables are: {known}.") from None

    paragraphs = []
    if task and (quoted or task != observation):
        paragraphs.append(f"Task: {task}")
    for turn in history:
        paragraphs.append("Observation {number}:\n{observation}\nAction {number}: {action}".format(**turn))
    present = observation
    if quoted:
        present = f"Observation {len(earlier) + 1}:\n{present}"
    if actions:
        present += f"\nAvailable actions: {', '.join(actions)}"
    return "\n\n".join([*paragraphs, present])


@cache
def _compiled(template: str) -> jinja2.Template:
    return SandboxedEnvironment(undefined=jinja2.StrictUndefined, trim_blocks=True).from_string(template)
