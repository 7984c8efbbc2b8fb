"""Checks an environment's `tools`, and calls of them. jsonschema is slow to import, so it is imported late."""

import json
import re
from functools import lru_cache
from typing import Any

from arl_envs.errors import SetupError

_FORM = '{"name": ..., "description": ..., "parameters": {"type": "object", "properties": ...}}'


def checked_tools(tools: Any) -> list[dict[str, Any]] | None:
    """In the form that chat templates take."""
    if tools is None:
        return None
    if not isinstance(tools, list | tuple):
        raise SetupError(f"tools is a {type(tools).__name__}, but must be a list of {_FORM}.")
    try:
        text = json.dumps(tools, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise SetupError(f"tools is not JSON ({error}). Write each tool as {_FORM}.") from None
    return _checked(text) or None


def checked_call(call: Any, tools: list[dict[str, Any]], key: str = "arguments") -> dict[str, Any]:
    """The call as an environment gets it. `key` holds its arguments. A ValueError says what is wrong, for the model."""
    from jsonschema import Draft202012Validator
    from jsonschema.exceptions import best_match
    from referencing import Registry

    if not isinstance(call, dict) or not isinstance(call.get("name"), str) or not isinstance(call.get(key), dict):
        raise ValueError(f'a tool call is a JSON object with a string "name" and an object "{key}".')
    name, schemas = call["name"], {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    if name not in schemas:
        raise ValueError(f"there is no tool {name!r}. The tools are: {', '.join(schemas)}.")
    try:
        error = best_match(Draft202012Validator(schemas[name], registry=Registry()).iter_errors(call[key]))
    except (RecursionError, OverflowError):
        raise ValueError(f"the arguments for {name} are too large.") from None
    if error:
        place = f" at {error.json_path.removeprefix('$.')}" if error.path else ""
        raise ValueError(f"wrong arguments for {name}{place}: {error.message}.")
    return {"name": name, "arguments": call[key]}


@lru_cache(maxsize=16)  # every episode's instance is asked
def _checked(text: str) -> list[dict[str, Any]]:
    functions: dict[str, dict[str, Any]] = {}
    for number, tool in enumerate(json.loads(text)):
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        name = function.get("name") if isinstance(function, dict) else None
        if function is None or not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name):
            raise SetupError(f"tools[{number}] needs a name of letters, digits, _, . or -. Write it as {_FORM}.")
        if name in functions:
            raise SetupError(f"Two tools are named {name}. Rename one.")
        for key in sorted(function.keys() - {"type", "name", "description", "parameters", "strict", "return"}):
            raise SetupError(f"The tool {name} has the unknown key {key!r}. Write it as {_FORM}.")
        function.pop("type", None)
        _check_parameters(name, function.setdefault("parameters", {"type": "object", "properties": {}}))
        functions[name] = function
    return [{"type": "function", "function": function} for function in functions.values()]


def _check_parameters(name: str, schema: Any) -> None:
    from jsonschema import Draft202012Validator, SchemaError
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    opening = f"The parameters of the tool {name}"
    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        raise SetupError(f"{opening} are no JSON schema. At {error.json_path}: {error.message}.") from None
    if not isinstance(schema, dict) or schema.get("type") != "object":
        raise SetupError(f'{opening} must be a schema with "type": "object", and the arguments under "properties".')
    for key in sorted(set(schema.get("required", ())) - schema.get("properties", {}).keys()):
        raise SetupError(f'{opening} require {key!r}, which is not among their "properties".')
    parts = [DRAFT202012.create_resource(schema)]
    resolver = Registry().resolver_with_root(parts[0])  # an empty registry fetches nothing
    while parts:
        part = parts.pop()
        parts += part.subresources()
        if isinstance(part.contents, dict) and "$ref" in part.contents:
            try:
                resolver.lookup(part.contents["$ref"])
            except Unresolvable:
                raise SetupError(f"{opening} refer to {part.contents['$ref']}, which they do not hold.") from None
