"""Real `vllm serve` processes on GPUs of their own. The first rank talks to them, and calls no collective to play."""

import asyncio
import re
import shutil
from collections import deque
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import Protocol

from torch import Tensor

from arl_trainer.config.sections import EngineConfig
from arl_trainer.core.errors import UsageError
from arl_trainer.core.ranks import Ranks
from arl_trainer.engines.base import Completion, Request, every_tensor
from arl_trainer.engines.client import LORA_VARIABLE, Client
from arl_trainer.models.adapter import Adapter
from arl_trainer.models.pretrained import Pretrained
from arl_trainer.models.weight_files import write_weights

_INFO = "server_info?config_format=json"
ADAPTER_NAME = "arl-policy"
POLL_SECONDS = 0.02  # then the player looks at its environments again


def served_contexts(urls: list[str]) -> list[int]:
    """The context of each server. If one does not answer, `check_servers` will say so."""
    with suppress(UsageError), closing(Client(urls)) as client:
        reports = client.call_all(_INFO, method="GET")
        return [report["vllm_config"]["model_config"]["max_model_len"] for report in reports]
    return []


def check_servers(config: EngineConfig, pretrained: Pretrained) -> None:
    client = Client(config.rollout.urls)
    try:
        reports = client.call_all(_INFO, method="GET")
        tensors = client.call_all("collective_rpc", {"method": "compute_weight_checksums"})
    finally:
        client.close()
    for url, report, held in zip(client.urls, reports, tensors, strict=True):
        settings = report["vllm_config"]["model_config"]
        # vLLM refuses a tensor of another shape, but only warns of layers that an update leaves out.
        theirs, ours = (len(set(re.findall(r"\.(\d+)\.", str(names)))) for names in (held, list(pretrained.shapes())))
        if theirs != ours:
            raise UsageError(f"{url} serves a model of {theirs} layers, not {ours}. Start it on {pretrained.name}.")
        lora_rank = (report["vllm_config"]["lora_config"] or {}).get("max_lora_rank", 0)
        wrong = {
            f"--dtype {config.model.dtype}": settings["dtype"].removeprefix("torch.") != config.model.dtype,
            f"{LORA_VARIABLE}=1, --enable-lora and a --max-lora-rank of {config.adapter_rank} or more": (
                lora_rank < config.adapter_rank
            ),
            "--logprobs-mode processed_logprobs": settings["logprobs_mode"] != "processed_logprobs",
            f"--max-model-len {config.max_context}": settings["max_model_len"] < config.max_context,
            """--weight-transfer-config '{"backend": "nccl"}'""": config.rollout.weights_via == "nccl"
            and (report["vllm_config"]["weight_transfer_config"] or {}).get("backend") != "nccl",
        }
        if any(wrong.values()):
            raise UsageError(
                f"Start the vLLM server at {url} with {' '.join(filter(wrong.get, wrong))}. `arl serve` does so."
            )


class Transfer(Protocol):
    def send(self, weights: Iterable[tuple[str, Tensor]]) -> None: ...

    def close(self) -> None: ...


class FolderTransfer:
    """Through storage that the servers see under the same path."""

    def __init__(self, client: Client, folder: Path) -> None:
        self._client, self._folder = client, folder.resolve()

    def send(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self.close()
        self._folder.mkdir()
        write_weights(weights, self._folder)
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(self._folder)}}
        self._client.call_all("collective_rpc", reload)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


class ServerEngine:
    def __init__(self, config: EngineConfig, pretrained: Pretrained, ranks: Ranks) -> None:
        self.team_size, self._leads, self._shapes = ranks.size, ranks.is_first, pretrained.shapes()
        self._client, self._version = Client(config.rollout.urls, config.outage_seconds), 0
        self._running: set[asyncio.Task[Completion]] = set()
        self._adapter_folder = config.scratch_folder.resolve() / ".adapter"
        self._has_adapter = False
        self._transfer: Transfer = FolderTransfer(self._client, config.scratch_folder / ".weights")
        if config.rollout.weights_via == "nccl":
            from arl_trainer.engines.nccl import NcclTransfer

            self._transfer = NcclTransfer(self._client)

    def submit(self, request: Request) -> None:
        self._running.add(self._client.loop.create_task(self._generate(request)))

    def poll(self) -> list[Completion]:
        waiting = asyncio.wait(self._running, timeout=POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        done, _ = self._client.loop.run_until_complete(waiting)
        for task in done:
            self._running.remove(task)
            task.exception()  # marks it as seen, so that only the first error is shown
        return [task.result() for task in done]

    def finish(self) -> None:
        """The other ranks have no part in generation."""

    def sleep(self) -> None:
        """The servers share no device with the learner."""

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], *, version: int) -> None:
        # Gathering each tensor is a collective, so every rank goes through all of them, whatever the servers do.
        weights = iter(weights)
        if not self._leads:
            deque(weights, maxlen=0)
            return
        try:
            self._client.call_all("pause?mode=abort")  # a killed job may have left requests behind
            self._transfer.send(every_tensor(weights, self._shapes))
        except UsageError:
            deque(weights, maxlen=0)
            raise
        self._client.call_all("resume")
        self._begin_version(version)

    def load_adapter(self, base: Iterable[tuple[str, Tensor]], adapter: Adapter, *, version: int) -> None:
        if not self._has_adapter:  # an earlier job may have left other weights
            self.load_weights(base, version=version)
        self._has_adapter = True
        if self._leads:
            adapter.save(self._adapter_folder)
            where = {"lora_name": ADAPTER_NAME, "lora_path": str(self._adapter_folder), "load_inplace": True}
            self._client.call_all("v1/load_lora_adapter", where)
            self._begin_version(version)

    def drop_cache(self) -> None:
        if self._leads and not all(result["success"] for result in self._client.call_all("reset_prefix_cache")):
            raise UsageError("A vLLM server kept its prefix cache, so it is serving someone else. Give it to one job.")

    def close(self) -> None:
        if self._leads:
            self._transfer.close()
            shutil.rmtree(self._adapter_folder, ignore_errors=True)
        self._client.close()

    def _begin_version(self, version: int) -> None:
        self._client.call_all("update_weight_version", {"new_version": str(version)})
        self._version = version
        self.drop_cache()

    async def _generate(self, request: Request) -> Completion:
        url = self._client.urls[request.key % len(self._client.urls)]  # an episode stays with its cached prefix
        model = {"model": ADAPTER_NAME} if self._has_adapter else {}
        body = {"token_ids": request.prompt, "sampling_params": request.sampling(), **model}
        (choice,) = (await self._client.call(url, "inference/v1/generate", body))["choices"]
        versions = {span["version"] for span in choice["weight_versions"] or ()}
        if choice["finish_reason"] == "abort" or versions != {str(self._version)}:
            raise UsageError(f"{url} no longer has this run's weights: it was restarted, or another job uses it.")
        logprobs = tuple(entry["logprob"] for entry in choice["logprobs"]["content"])
        return Completion(key=request.key, tokens=tuple(choice["token_ids"]), logprobs=logprobs, version=self._version)
