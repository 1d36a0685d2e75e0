"""Standing in for NCCL: torch, and so zerorng, find the simulated backend wherever they would find NCCL's."""

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from tests.simulated import device

backends = []  # Every one that this process has made, oldest first. Each has `timeout`, `is_aborted`, `is_shut_down`.


def install():
    """Make "nccl" the device's backend, and replace a rank's gloo group with the one that a job on GPUs has."""

    class ProcessGroupNCCL(device.native.Nccl):
        class Options:
            _timeout = dist.constants.default_pg_timeout

        def __init__(self, store, rank, size, options):
            super().__init__(dist.ProcessGroupGloo(store, rank, size, options._timeout), options._timeout)
            self.options = options
            backends.append(self)

    dist.ProcessGroupNCCL = c10d.ProcessGroupNCCL = ProcessGroupNCCL
    c10d._NCCL_AVAILABLE = True
    dist.Backend.default_device_backend_map[device.DEVICE] = "nccl"
    dist.Backend.backend_capability["nccl"] = [device.DEVICE]

    store, rank, size = dist.PrefixStore("simulated", c10d._get_default_store()), dist.get_rank(), dist.get_world_size()
    dist.destroy_process_group()
    dist.init_process_group(f"cpu:gloo,{device.DEVICE}:nccl", store=store, rank=rank, world_size=size)
