"""Where a mask's key comes from, and the check that a recomputation gets the same one.

In eager code the tracker counts it, so other draws can't move it. Otherwise an ordinary `torch.randint` draws it from
the default CPU generator, wherever the tensor is. Stock activation checkpointing puts both back before it recomputes.

A graph can't count safely. A count depends on the order of the calls, which the compiler keeps only for operators that
are declared to have effects, and it runs those again in a checkpoint's backward without putting the generator back.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from zerorng._compat import dispatch
from zerorng._compat.autograd import in_backward
from zerorng.rng._recent import RecentKeys
from zerorng.rng._tokens import CAPACITY
from zerorng.rng._tracker import tracker

_WORDS = struct.Struct("<4I")
_forward_keys = RecentKeys(CAPACITY)  # 64 bits of each, so a wrong key passes once in 2**51 times


def next_key() -> Tensor:
    """Four 32-bit words, as int64 on the CPU."""
    if dispatch.is_transformed():  # vmap's `randomness` acts on draws alone
        return _draw()
    if dispatch.is_traced():
        return torch.ops.zerorng.checked_key.default(_draw())
    if (counted := tracker.next_mask()) is None:
        key = _draw()
        _check(key.tolist())
        return key
    words = _WORDS.unpack_from(bytes.fromhex(counted))
    _check(words)
    return torch.tensor(words, dtype=torch.int64, device="cpu")


def _draw() -> Tensor:
    return torch.randint(2**32, (4,), dtype=torch.int64, device="cpu")


def _check(words: Sequence[int]) -> None:
    """Remember a forward pass's key, and refuse a new one in a backward pass."""
    key = words[0] << 32 | words[1]
    if not in_backward():
        _forward_keys.add(key)
    elif key not in _forward_keys:
        raise RuntimeError(
            "zerorng.nn.dropout ran in a backward pass with a mask that no recent forward pass had, so the gradient "
            "would be wrong. Checkpoint with use_reentrant=False and preserve_rng_state=True, compile a region in both "
            "passes or in neither, and leave torch.compile's activation_memory_budget and aggressive_recomputation at "
            f"their defaults. Run backward before rng.reset(), and within {CAPACITY} masks or {CAPACITY // 2} forks. "
            "For a new mask in a backward hook, use torch.nn.functional.dropout."
        )


def _checked_key(key: Tensor) -> Tensor:
    _check(key.tolist())
    return key.clone()


_library = torch.library.Library("zerorng", "FRAGMENT")
_library.define("checked_key(Tensor key) -> Tensor", tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe))
_library.impl("checked_key", _checked_key, "CompositeExplicitAutograd")
torch.library.register_fake("zerorng::checked_key", lambda key: torch.empty_like(key), lib=_library)
