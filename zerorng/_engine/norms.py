"""Answering a loop over all parameters' norms with one read."""

import torch

from zerorng._compat.callers import is_clipping
from zerorng._compat.tensors import is_dtensor
from zerorng._engine.engine import Engine
from zerorng._engine.lone_reads import UnsentNorms
from zerorng._grads.queries import DeviceNorms, Norms
from zerorng._grads.sharded_grads import ShardedGrads
from zerorng._protocol.requests import Read


class NormCache:
    """Every parameter's norm, fetched at the first question, since stock tools ask for one after another.

    Each is given out once, and not after an edit or another read: a peer may have made another backward pass since.
    """

    def __init__(self, engine: Engine, grads: ShardedGrads) -> None:
        self._engine, self._grads = engine, grads
        self._norms: Norms | DeviceNorms | UnsentNorms  # The last answer. Its key has all that must not change.
        self._key: tuple[Read, int, int] | None = None
        self._stale: set[int] = set()
        self._fetched_after = -1  # reductions
        self._asked = 0  # questions since then
        self.has_shown = False  # to the program, and not just to stock clipping

    def forget(self, index: int) -> None:
        self._stale.add(index)

    def of(self, index: int, order: float) -> float | torch.Tensor | None:
        """One norm; None if fetching all again would not pay, as in a loop that also edits each gradient."""
        engine, grads = self._engine, self._grads
        request, param = Read(grads.optimizer_id, norm_order=order, to_edit=is_clipping()), grads.params[index]
        self.has_shown |= not request.to_edit
        self._asked += 1
        is_live = self._key is not None and isinstance(self._norms, UnsentNorms)
        is_stale = (grads.pending and not is_live) or index in self._stale
        if is_stale or self._key != (request, grads.shards.version, engine.norm_reads):
            is_first = self._fetched_after != engine.reductions or not engine.is_quiet
            if not (is_first or request.to_edit or is_dtensor(param.tensor) or self._asked > len(grads.params) / 2):
                return None
            self._key, self._stale, self._asked = None, set(), 0  # In case the read raises.
            self._norms = engine.read(grads, request, adopts=False)
            self._key, self._fetched_after = (request, grads.shards.version, engine.norm_reads), engine.reductions
        self._stale.add(index)
        return self._norms.of(param)
