"""The key that `arl serve` gives its servers. vLLM's own check leaves out the routes that replace the weights."""

import os
import secrets
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from arl_envs.resources import home

KEY_VARIABLE = "VLLM_API_KEY"


def server_key() -> str | None:
    """From the variable, or else from the file that `arl serve` made."""
    if key := os.environ.get(KEY_VARIABLE):
        return key
    try:
        return _key_file().read_text().strip()
    except (FileNotFoundError, PermissionError):
        return None


def ensure_server_key() -> str:
    if not server_key():
        home().mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=home()) as draft:  # only its owner can read it
            print(secrets.token_urlsafe(32), file=draft, flush=True)
            with suppress(FileExistsError):  # another node was first
                os.link(draft.name, _key_file())
    return os.environ.get(KEY_VARIABLE) or _key_file().read_text().strip()


class RequireKey:
    """ASGI middleware, which vLLM loads by its name. It refuses every request that lacks the key."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app
        self._header = f"Bearer {os.environ[KEY_VARIABLE]}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Callable[[Any], Awaitable[None]]) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or secrets.compare_digest(given, self._header):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        else:
            await send({"type": "http.response.start", "status": 401, "headers": [(b"content-length", b"0")]})
            await send({"type": "http.response.body"})


def _key_file() -> Path:
    return home() / "serve.key"
