"""Calls vLLM servers over HTTP. It goes straight to them, whatever proxy the environment names."""

import asyncio
import json
import time
from collections.abc import Collection
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from arl_trainer.core.errors import Outage, UsageError
from arl_trainer.core.signals import requested_stop
from arl_trainer.core.terminal import notify
from arl_trainer.engines.keys import KEY_VARIABLE, server_key

SERVE_FLAGS = "--enable-scale-out --logprobs-mode processed_logprobs --generation-config vllm"
LORA_VARIABLE = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
REQUEST_SECONDS = 3600
RETRY_SECONDS = 1.0
# Each is one half of an NCCL exchange.
_NOT_REPEATABLE = ("init_weight_transfer_engine", "start_weight_update", "update_weights", "finish_weight_update")


class ServerDown(Outage):
    def __init__(self, message: str, was_sent: bool) -> None:
        super().__init__(message)
        self.was_sent = was_sent


class Client:
    """Runs its own event loop, and only while a caller waits. One thread uses it at a time."""

    def __init__(self, urls: list[str], outage_seconds: float = 0.0) -> None:
        self.urls = [url.rstrip("/") for url in urls]
        self.loop = asyncio.new_event_loop()
        self._session = self.loop.run_until_complete(self._connect())
        self._key = server_key()
        self._outage_seconds = outage_seconds
        self._told_of_outage = False

    async def call(self, url: str, route: str, body: Any = None, *, method: str = "POST") -> Any:
        """A server that is down is waited for. A call that may have reached it is repeated only if that is harmless."""
        deadline = None
        while True:
            try:
                result = await self._call_once(url, route, body, method)
            except ServerDown as down:
                deadline = deadline or time.monotonic() + self._outage_seconds
                may_repeat = not down.was_sent or route not in _NOT_REPEATABLE
                if not may_repeat or time.monotonic() >= deadline or requested_stop():
                    raise ServerDown(f"{down} Start it with `arl serve`, then run again.", down.was_sent) from None
                if not self._told_of_outage:
                    notify(f"{down} It is waited for, up to {self._outage_seconds:g} s.")
                self._told_of_outage = True
                await asyncio.sleep(RETRY_SECONDS)
            else:
                if deadline is not None:  # the outage has passed
                    self._told_of_outage = False
                return result

    async def _call_once(self, url: str, route: str, body: Any, method: str) -> Any:
        has_a_password = "@" in urlsplit(url).netloc  # which aiohttp sends itself
        headers = {"Authorization": f"Bearer {self._key}"} if self._key and not has_a_password else {}
        try:
            async with self._session.request(method, f"{url}/{route}", json=body, headers=headers) as response:
                text = await response.text()
        except (aiohttp.ClientError, TimeoutError) as error:
            was_sent = not isinstance(error, aiohttp.ClientConnectorError)
            raise ServerDown(f"The vLLM server at {url} does not answer ({error}).", was_sent) from None
        if response.status in (429, 502, 503, 504):
            raise ServerDown(f"The vLLM server at {url} does not answer (status {response.status}).", was_sent=True)
        if response.status == 401:
            raise UsageError(f"The vLLM server at {url} wants another key. Set {KEY_VARIABLE} to the one that it has.")
        if response.status in (403, 404):
            raise UsageError(f"{url} has no /{route}. Start it with `arl serve` and this run's config.")
        if not response.ok:
            raise UsageError(f"The vLLM server at {url} refused /{route}: {text[:500]}")
        return json.loads(text) if response.content_type == "application/json" and text else text

    def call_all(self, route: str, body: Any = None, *, method: str = "POST") -> list[Any]:
        calls = [self.loop.create_task(self.call(url, route, body, method=method)) for url in self.urls]
        self.loop.run_until_complete(asyncio.wait(calls))
        errors = [call.exception() for call in calls]  # this marks each as seen, so that only the first is shown
        if first_error := next(filter(None, errors), None):
            raise first_error
        return [call.result() for call in calls]

    def cancel(self, tasks: Collection[asyncio.Task[Any]]) -> None:
        for task in tasks:
            task.cancel()
        if tasks:
            self.loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))

    def close(self) -> None:
        self.cancel(asyncio.all_tasks(self.loop))
        self.loop.run_until_complete(self._session.close())
        self.loop.close()

    @staticmethod
    async def _connect() -> aiohttp.ClientSession:
        # The server closes a connection that idles for 5 s, which a reused one would meet in mid-request.
        connector = aiohttp.TCPConnector(limit_per_host=512, limit=0, keepalive_timeout=2)
        return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(REQUEST_SECONDS))
