"""Collectives for the CPU test platform."""

from types import SimpleNamespace

import torch
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase


class GlooCommunicator(DeviceCommunicatorBase):
    """Data parallelism the plain way: every rank's experts see every rank's tokens."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.all2all_manager = SimpleNamespace(
            world_size=self.world_size, support_fault_tolerance=False
        )

    def _gathered(self, *tensors):
        parts = [None] * self.world_size
        as_bytes = [tensor.contiguous().view(torch.uint8) for tensor in tensors]
        torch.distributed.all_gather_object(parts, as_bytes, self.cpu_group)
        self._sizes = [len(part[0]) for part in parts]
        return [torch.cat(all).view(own.dtype) for own, *all in zip(tensors, *parts, strict=True)]

    def dispatch_router_logits(self, hidden_states, router_logits, *_, **__):
        return tuple(self._gathered(hidden_states, router_logits))

    def dispatch(self, hidden_states, weights, ids, is_sequence_parallel=False, extra_tensors=None):
        gathered = self._gathered(hidden_states, weights, ids, *(extra_tensors or ()))
        return (*gathered[:3], gathered[3:]) if extra_tensors else tuple(gathered)

    def combine(self, hidden_states, *_, **__):
        return self.all_reduce(hidden_states).split(self._sizes)[self.rank_in_group]
