"""Sends weights to vLLM servers with vLLM's own NCCL transfer."""

import socket
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from torch import Tensor
from vllm.distributed.weight_transfer import ParamMeta, WeightSource, WeightTransferTrainerFactory
from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo
from vllm.utils.network_utils import get_open_port

from arl_trainer.core.errors import UsageError
from arl_trainer.engines.client import Client

CHUNK_BYTES = 1 << 30


class _Chunk(WeightSource):
    def __init__(self, tensors: Sequence[tuple[str, Tensor]] = ()) -> None:
        self._tensors = tensors

    @cached_property
    def metadata(self) -> list[Any]:
        return [ParamMeta(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in self._tensors]

    def iter_full(self) -> Iterator[tuple[str, Tensor]]:
        return iter(self._tensors)


class _Requests:
    """What vLLM's sender asks of one server, from a thread of its own. vLLM's own client would obey http_proxy."""

    def __init__(self, url: str) -> None:
        self._url = url

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._post("init_weight_transfer_engine", {"init_info": init_info})

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._post("update_weights", {"update_info": update_info})

    def start_weight_update(self) -> None:
        """One update spans all the chunks, so `NcclTransfer` opens it."""

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        """`NcclTransfer` finishes it too."""

    def _post(self, route: str, body: dict[str, Any]) -> None:
        with closing(Client([self._url])) as client:
            client.call_all(route, body)


class NcclTransfer:
    """Each server has a communicator of its own. The learner's tensors are gathered once, a chunk at a time."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._senders: list[Any] = []

    def send(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self._senders = self._senders or self._connect()
        self._client.call_all("start_weight_update")
        tensors = []
        size = 0
        for name, tensor in weights:
            tensors.append((name, tensor))
            size += tensor.nbytes
            if size >= CHUNK_BYTES:
                self._broadcast(tensors)
                tensors = []
                size = 0
        if tensors:
            self._broadcast(tensors)
        self._client.call_all("finish_weight_update")

    def close(self) -> None:
        if not self._senders:
            return
        while self._senders:
            self._senders.pop().shutdown()
        with suppress(UsageError):  # a server may be gone, or in mid-update, after the error that ends this run
            self._client.call_all("shutdown_weight_transfer_engine")

    def _broadcast(self, tensors: Sequence[tuple[str, Tensor]]) -> None:
        for sender in self._senders:
            sender.source = _Chunk(tensors)
            sender.send_weights()
            sender.source = _Chunk()  # or the tensors would stay on the device

    def _connect(self) -> list[Any]:
        sizes = self._client.call_all("get_world_size", method="GET")
        return [
            WeightTransferTrainerFactory.trainer_init(
                NCCLTrainerInitInfo(
                    _address_towards(url), get_open_port(), 1 + size["world_size"], packed=False, rank=0
                ),
                client=_Requests(url),
                source=_Chunk(),
            )
            for url, size in zip(self._client.urls, sizes, strict=True)
        ]


def _address_towards(url: str) -> str:
    """This machine's address on the network that reaches the server."""
    server = urlsplit(url)
    with socket.create_connection((server.hostname, server.port or 80)) as connection:
        return str(connection.getsockname()[0])
