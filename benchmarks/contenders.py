"""Each contender's training step: AdamW with clipping, written as its own manual advises."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

import zerorng
from benchmarks.workload import ADAMW, MAX_GRAD_NORM

Loss = Callable[[nn.Module, int], Tensor]  # of a model, on the micro-batch with that index among all ranks'


class Contender:
    """The usual loop. A subclass builds `model` and `optimizer`, and overrides the parts that differ."""

    label: str
    package = "torch"
    optimizer: Any

    def __init__(self, model: nn.Module, microbatches: int, **options: Any) -> None:
        self.model, self.options = model, options
        self.indices = range(dist.get_rank(), microbatches * dist.get_world_size(), dist.get_world_size())
        self.build()

    @classmethod
    def is_installed(cls) -> bool:
        return importlib.util.find_spec(cls.package) is not None

    @classmethod
    def import_package(cls, device: str) -> None:
        """Import before memory is first read, so that the package's own size is not counted."""
        importlib.import_module(cls.package)

    def build(self) -> None:
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True, **ADAMW)

    def step(self, loss_of: Loss) -> Tensor:
        """Train on this rank's micro-batches, and return the last one's loss."""
        for index in self.indices:
            with contextlib.nullcontext() if index == self.indices[-1] else self.no_sync():
                loss = loss_of(self.model, index)
                (loss / len(self.indices)).backward()
        self.update()
        self.model.zero_grad()
        return loss

    def settle(self) -> None:
        """Wait for whatever the last step has left running."""

    def no_sync(self) -> Any:
        return self.model.no_sync()

    def update(self) -> None:
        nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRAD_NORM, foreach=True)
        self.optimizer.step()


class Fused(Contender):
    label = "torch's fused AdamW with clipping"

    def no_sync(self) -> Any:
        return contextlib.nullcontext()


class Alone(Fused):
    label = "forward and backward alone"

    def build(self) -> None:
        self.optimizer = None

    def update(self) -> None:
        pass


class DDP(Contender):
    label = "DDP, `gradient_as_bucket_view`"

    def build(self) -> None:
        self.model = nn.parallel.DistributedDataParallel(self.model, gradient_as_bucket_view=True, **self.options)
        super().build()


class ZeroRedundancy(Contender):
    label, package = "DDP + `ZeroRedundancyOptimizer`", "torch.distributed.optim"

    def build(self) -> None:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        self.optimizer = ZeroRedundancyOptimizer(
            self.model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, fused=True, **ADAMW
        )
        self.model = nn.parallel.DistributedDataParallel(self.model, gradient_as_bucket_view=True, **self.options)


class FairScale(Contender):
    label, package = "FairScale OSS + ShardedDDP", "fairscale"

    def build(self) -> None:
        from fairscale.nn.data_parallel import ShardedDataParallel
        from fairscale.optim import OSS

        params = list(self.model.parameters())
        self.optimizer = OSS(params, torch.optim.AdamW, fused=True, **ADAMW)
        # Its buckets cost a copy, which pays only between hosts or with very many tensors.
        has_buckets = len(params) > 1000 or int(os.environ["LOCAL_WORLD_SIZE"]) < dist.get_world_size()
        options = ({} if has_buckets else {"reduce_buffer_size": 0}) | self.options
        self.model = ShardedDataParallel(self.model, self.optimizer, auto_refresh_trainable=False, **options)

    def update(self) -> None:
        self.optimizer.clip_grad_norm(MAX_GRAD_NORM)
        self.optimizer.step()


class FSDP2(Contender):
    label, package = "FSDP2, `reshard_after_forward=False`", "torch.distributed.fsdp"

    def build(self) -> None:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh(next(self.model.parameters()).device.type, (dist.get_world_size(),))
        for module in [*self.model.blocks, self.model]:
            fully_shard(module, mesh=mesh, reshard_after_forward=False)
        super().build()

    @contextlib.contextmanager
    def no_sync(self) -> Any:
        switches = (self.model.set_requires_gradient_sync, self.model.set_reshard_after_backward)
        for switch in switches:
            switch(False)
        yield
        for switch in switches:
            switch(True)


class DeepSpeed(Contender):
    """Its ZeRO-2 refuses `no_sync`, so it reduces every micro-batch."""

    label, package = "DeepSpeed ZeRO-2", "deepspeed"

    @classmethod
    def import_package(cls, device: str) -> None:
        # It compiles an extension at first use, with the ninja that pip put beside Python.
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        os.environ.update(DS_ACCELERATOR=device, PATH=path)
        import deepspeed

        logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
        deepspeed.init_distributed()

    def build(self) -> None:
        import deepspeed

        super().build()
        param = next(self.model.parameters())
        # On the CPU, small buckets that are reduced to their owners take less time and memory than its defaults.
        on_cpu = {"reduce_bucket_size": 4_000_000, "use_multi_rank_bucket_allreduce": False}
        tuned = {"overlap_comm": True} if param.is_cuda else on_cpu
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": len(self.indices),
            "gradient_clipping": MAX_GRAD_NORM,
            "bf16": {"enabled": param.dtype == torch.bfloat16},
            "zero_optimization": {"stage": 2, **tuned, **self.options},
        }
        self.model, *_ = deepspeed.initialize(model=self.model, optimizer=self.optimizer, config=config)

    def step(self, loss_of: Loss) -> Tensor:
        for index in self.indices:
            loss = loss_of(self.model, index)
            self.model.backward(loss)
            self.model.step()
        return loss


class Zerorng(Contender):
    label = "zerorng"
    exchanges_once = False
    own_options: ClassVar[dict[str, Any]] = {}

    def build(self) -> None:
        self.optimizer = zerorng.optim.AdamW(
            self.model.parameters(), max_grad_norm=MAX_GRAD_NORM, seed=0, **ADAMW, **self.own_options, **self.options
        )

    def step(self, loss_of: Loss) -> Tensor:
        own, size = len(self.indices), dist.get_world_size()
        # Runs are dealt out whole. Renumbered, they are the micro-batches that this rank has under the peers.
        for index in zerorng.microbatches(own * size, per_exchange=own if self.exchanges_once else 1):
            loss = loss_of(self.model, self.indices[index % own] if self.exchanges_once else index)
            loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss


class ZerorngPerExchange(Zerorng):
    label, exchanges_once = "zerorng, `per_exchange`", True


class Zerorng16Bits(Zerorng):
    label, own_options = "zerorng, `state_bits=16`", {"state_bits": 16}


class Zerorng8Bits(Zerorng):
    label, own_options = "zerorng, `state_bits=8`", {"state_bits": 8}


class ZerorngOffload(Zerorng):
    label, own_options = "zerorng, `offload`", {"offload": True}


class ZerorngOverlap(Zerorng):
    label = "zerorng, `overlap_gather`"

    def build(self) -> None:
        self.options |= {"model": self.model, "overlap_gather": True}
        super().build()

    def settle(self) -> None:
        self.model.state_dict()


class ZerorngNoSync(Zerorng):
    label = "zerorng, `no_sync()`"
    step = Contender.step

    def no_sync(self) -> Any:
        return self.optimizer.no_sync()

    def update(self) -> None:
        self.optimizer.step()


CONTENDERS: dict[str, type[Contender]] = {
    "alone": Alone,
    "fused": Fused,
    "ddp": DDP,
    "zero-redundancy": ZeroRedundancy,
    "fairscale": FairScale,
    "fsdp2": FSDP2,
    "deepspeed": DeepSpeed,
    "zerorng": Zerorng,
    "zerorng-no-sync": ZerorngNoSync,
    "zerorng-per-exchange": ZerorngPerExchange,
    "zerorng-overlap": ZerorngOverlap,
    "zerorng-16": Zerorng16Bits,
    "zerorng-8": Zerorng8Bits,
    "zerorng-offload": ZerorngOffload,
}
SHARDED_PEERS = ("zero-redundancy", "fairscale", "fsdp2", "deepspeed")
PEERS = ("ddp", *SHARDED_PEERS)
