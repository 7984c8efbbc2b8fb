"""Calls vLLM servers over HTTP. It goes straight to them, whatever proxy the environment names."""

import asyncio
import json
from typing import Any

import aiohttp

from arl_trainer.errors import UsageError

SERVE_FLAGS = "--enable-scale-out --logprobs-mode processed_logprobs --generation-config vllm"
LORA_VARIABLE = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
REQUEST_SECONDS = 3600


class Client:
    """Runs its own event loop, and only while a caller waits. One thread uses it at a time."""

    def __init__(self, urls: list[str]) -> None:
        self.urls, self.loop = [url.rstrip("/") for url in urls], asyncio.new_event_loop()
        self._session = self.loop.run_until_complete(self._connect())

    async def call(self, url: str, route: str, body: Any = None, *, method: str = "POST") -> Any:
        try:
            async with self._session.request(method, f"{url}/{route}", json=body) as response:
                text = await response.text()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise UsageError(f"The vLLM server at {url} does not answer ({error}). Start it, then run again.") from None
        if response.status in (403, 404):
            variables = "VLLM_SERVER_DEV_MODE=1" + (f" {LORA_VARIABLE}=1" if "lora" in route else "")
            raise UsageError(f"{url} has no /{route}. Start it as: {variables} vllm serve MODEL {SERVE_FLAGS}")
        if not response.ok:
            raise UsageError(f"The vLLM server at {url} refused /{route}: {text[:500]}")
        return json.loads(text) if response.content_type == "application/json" and text else text

    def call_all(self, route: str, body: Any = None, *, method: str = "POST") -> list[Any]:
        calls = [self.loop.create_task(self.call(url, route, body, method=method)) for url in self.urls]
        self.loop.run_until_complete(asyncio.wait(calls))
        errors = [error for call in calls if (error := call.exception())]
        if errors:
            raise errors[0]
        return [call.result() for call in calls]

    def close(self) -> None:
        tasks = asyncio.all_tasks(self.loop)
        for task in tasks:
            task.cancel()
        self.loop.run_until_complete(
            asyncio.gather(*tasks, self.loop.create_task(self._session.close()), return_exceptions=True)
        )
        self.loop.close()

    @staticmethod
    async def _connect() -> aiohttp.ClientSession:
        # The server closes a connection that idles for 5 s, which a reused one would meet in mid-request.
        connector = aiohttp.TCPConnector(limit_per_host=512, limit=0, keepalive_timeout=2)
        return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(REQUEST_SECONDS))
