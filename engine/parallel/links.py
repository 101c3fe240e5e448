"""How tensors pass between ranks: NCCL on GPUs and gloo on CPUs.

The groups are made by hand, not by `init_process_group`, so that they touch no global state of the caller's. Every
operation is waited for, which on a GPU only orders it in the current stream. So a rank never has two communicators at
work at once, which NCCL does not promise to survive.
"""

import os
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from kvgate.engine.parallel.layout import Place

_CONNECT_TIMEOUT = timedelta(seconds=60)
_TIMEOUT = timedelta(minutes=10)  # a last resort: a dead or hung rank is found long before

_c10d: Any = distributed  # its stubs lack the options


class Links:
    """Usable after `connect`, which every rank calls at about the same time."""

    def __init__(self, place: Place, device: torch.device) -> None:
        self._place = place
        self._device = device
        # Gloo gives a send the timeout of its connection, and NCCL blocks the host if it is given any.
        self._patience = [_TIMEOUT] if device.type == "cpu" else []
        self._groups: dict[int, Any] = {}  # by size: each is the run of consecutive ranks that has this one

    def connect(self, store_path: str) -> None:
        place, store = self._place, _c10d.FileStore(store_path, -1)
        # Torch takes the first group that it sees for that of all ranks.
        for size in sorted({place.tensor_size, place.stage_size, place.ranks} - {1}, reverse=True):
            self._groups[size] = self._new_group(store, size)
        # NCCL connects, and takes memory, at the first use of each kind. A graph's capture would be too late for that.
        probe = torch.zeros(1, device=self._device)
        for size in self._groups:
            self.sum(probe, size)
            self.gather(probe, size)
        self.broadcast(probe)
        self.scatter(probe, [probe.clone() for _ in range(place.ranks)] if place.rank == 0 else [])
        if not place.first:
            self.receive(probe)
        if not place.last:
            self.send(probe)

    def sum(self, tensor: Tensor, size: int) -> Tensor:
        """In place, over this rank's group of that size."""
        if size > 1:
            self._groups[size].allreduce([tensor]).wait()
        return tensor

    def gather(self, tensor: Tensor, size: int) -> list[Tensor]:
        """Every member's, on the group's first rank. The others get none."""
        parts = [] if self._place.rank % size else [tensor.new_empty(tensor.shape) for _ in range(size)]
        self._groups[size].gather([parts] if parts else [], [tensor.contiguous()], _c10d.GatherOptions()).wait()
        return parts

    def scatter(self, into: Tensor, parts: list[Tensor]) -> Tensor:
        """From the lead, which alone gives `parts`."""
        self._groups[self._place.ranks].scatter([into], [parts] if parts else [], _c10d.ScatterOptions()).wait()
        return into

    def broadcast(self, tensor: Tensor) -> Tensor:
        """From the lead."""
        self._groups[self._place.ranks].broadcast([tensor]).wait()
        return tensor

    def send(self, tensor: Tensor) -> None:
        """To the same place in the next stage."""
        place = self._place
        self._groups[place.ranks].send([tensor.contiguous()], place.rank - place.stage_size, 0).wait(*self._patience)

    def receive(self, into: Tensor) -> Tensor:
        place = self._place
        self._groups[place.ranks].recv([into], place.rank + place.stage_size, 0).wait(*self._patience)
        return into

    def abort(self) -> None:
        """From any thread. Gloo notices a dead peer by itself, whereas NCCL's kernels would wait for ever."""
        if self._device.type == "cuda":
            for group in list(self._groups.values()):
                group.abort()

    def _new_group(self, root_store: Any, size: int) -> Any:
        rank = self._place.rank % size
        members = list(range(self._place.rank - rank, self._place.rank - rank + size))
        store = _c10d.PrefixStore(name := f"ranks-{members[0]}-{members[-1]}", root_store)
        if self._device.type == "cuda":
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            options = _c10d.ProcessGroupNCCL.Options()
            options._timeout, options.global_ranks_in_group, options.group_name = _TIMEOUT, members, name
            return _c10d.ProcessGroupNCCL(store, rank, size, options)
        options = _c10d.ProcessGroupGloo._Options()
        options._devices = [_c10d.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = _CONNECT_TIMEOUT
        group = _c10d.ProcessGroupGloo(store, rank, size, options)
        group._set_default_timeout(_TIMEOUT)
        return group
