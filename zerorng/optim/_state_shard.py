"""One parameter's state on one rank, as it is saved, loaded and sent to a peer."""

from dataclasses import dataclass, field
from typing import Any

import torch

from zerorng._compat.tensors import is_dtensor
from zerorng._grads.params import ShardedParam
from zerorng.optim._state_codes import CodedMoment
from zerorng.optim._state_slice import plain


@dataclass
class StateShard:
    """One parameter's state on one rank.

    `sharded` holds flat tensors of the parameter's `element_range`; a 16-bit parameter's master is among them.
    `whole` holds the class's other values: step counts, and under partition="tensors" all but the master.
    `kept` holds what the program keeps whole, under keys of its own, also where this rank has no shard.
    """

    sharded: dict[str, torch.Tensor] = field(default_factory=dict)
    whole: dict[str, Any] = field(default_factory=dict)
    kept: dict[str, Any] = field(default_factory=dict)


def for_saving(value: Any) -> Any:
    return value.decoded(torch.bfloat16, torch.device("cpu")) if isinstance(value, CodedMoment) else value


def in_32_bits(value: Any) -> Any:
    if isinstance(value, CodedMoment):
        return value.decoded()
    return plain(value).float() if isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16 else value


def for_a_peer(param: ShardedParam, shard: StateShard) -> StateShard:
    """Every rank has what the program keeps, so only one sends it. A DTensor can't be sent: the asker has its own."""
    kept = {key: value for key, value in shard.kept.items() if param.leads and not is_dtensor(value)}
    return StateShard(shard.sharded, shard.whole, kept)
