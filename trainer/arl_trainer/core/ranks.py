"""This process's place among torchrun's ranks."""

import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from arl_trainer.core.errors import Halt, UsageError

Item = TypeVar("Item")
Result = TypeVar("Result")

BASE_TIMEOUT = timedelta(hours=1)


@dataclass(frozen=True, slots=True)
class Ranks:
    rank: int
    size: int
    device: torch.device
    per_node: int = 1
    timeout: timedelta = BASE_TIMEOUT  # how long a rank waits for the others

    @classmethod
    def from_environment(cls) -> "Ranks":
        rank, size, local = (int(os.environ.get(key, 0)) for key in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
        per_node = int(os.environ.get("LOCAL_WORLD_SIZE", size or 1))
        if not torch.cuda.is_available():
            return cls(rank, size or 1, torch.device("cpu"), per_node)
        if per_node > (gpus := torch.cuda.device_count()):
            raise UsageError(f"This node has {per_node} ranks and {gpus} GPUs. Pass torchrun --nproc-per-node {gpus}.")
        return cls(rank, size or 1, torch.device("cuda", local), per_node)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Join the default process group: NCCL on GPUs, gloo on CPU. A lone process gets a group of one."""
        backend = "gloo"
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            # The default on H100 and B200. It builds a plan for each new shape, and nearly every call here has one.
            torch.backends.cuda.enable_cudnn_sdp(False)
            backend = "nccl"
        store = self._meet()
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=self.timeout)
        others_may_wait = self.size > 1  # after an error they may be inside a collective, and a teardown would hang
        try:
            yield
            others_may_wait = False
        finally:
            if not others_may_wait and dist.is_initialized():  # vLLM's shutdown destroys the group itself
                dist.destroy_process_group()

    def _meet(self) -> dist.Store:
        """Return the ranks' store. Left to itself, gloo takes the host name's address, which is often loopback."""
        store: dist.Store = dist.HashStore()
        if "MASTER_ADDR" in os.environ:
            shared, _, _ = next(dist.rendezvous("env://", self.rank, self.size, timeout=self.timeout))
            store = dist.PrefixStore("arl", shared)
        if self.size == self.per_node:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            return store
        # The first node may know its own name as loopback, so the last node looks it up.
        if self.rank == self.size - 1:
            address = socket.getaddrinfo(os.environ["MASTER_ADDR"], None)[0][4][0]
            store.set("first node", str(address))
        if "GLOO_SOCKET_IFNAME" not in os.environ:
            os.environ["GLOO_SOCKET_IFNAME"] = _interface_towards(store.get("first node").decode())
        return store

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier()

    def map(
        self, work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item], every: int = 1
    ) -> list[Result]:
        """Give one rank in `every` a run of the items, and give all ranks all the results, in the items' order."""
        (team, seat), teams = divmod(self.rank, every), max(1, self.size // every)
        mine = [] if seat else items[len(items) * team // teams : len(items) * (team + 1) // teams]
        return [result for part in self.together(lambda: work(mine)) for result in part]

    def together(self, work: Callable[[], Result]) -> list[Result]:
        """Each rank's result. If one rank meets a user's mistake or an outage, all halt with its message."""
        return [_unless_halted(outcome) for outcome in self.gather(_outcome(work))]

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def agreed(self, work: Callable[[], Result]) -> Result:
        """The first rank works it out for all, since a user's function may give each another answer."""
        result: Result = _unless_halted(self.share(_outcome(work) if self.is_first else None))
        return result

    def share(self, value: Any) -> Any:
        """The first rank's value."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values)
        return values[0]


def _outcome(work: Callable[[], Result]) -> Result | Halt:
    try:
        return work()
    except UsageError as error:
        return Halt(str(error))


def _unless_halted(outcome: Any) -> Any:
    if isinstance(outcome, Halt):
        raise outcome
    return outcome


def _interface_towards(address: str) -> str:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, int(os.environ["MASTER_PORT"])))  # picks a route, and sends nothing
        own = probe.getsockname()[0]
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in entries):
            return str(interface)
    raise UsageError(f"No network interface has this node's address, {own}. Name one in GLOO_SOCKET_IFNAME.")
