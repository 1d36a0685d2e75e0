"""Reading the gradient when the other ranks have gone on into a collective of the program's own.

A read is a request like any other, because a peer may yet make a backward pass that belongs in the answer. A peer that
has started a collective which the reader has yet to start has none left: all that it does from there on comes after
the read. Once that holds for some peer, and the rest are waiting, the reader withdraws its request and asks their
state servers. No shard can change meanwhile, since that takes a decision, and a decision takes the reader.

Gradients that no_sync() has left unsent can't be sent then. The reader adds its own, and gets what DDP would show it.

On an accelerator a collective blocks only the stream, so such a peer may come to the agreement and yet be unable to
compute. There a read that not every rank makes is always answered by the state servers.
"""

import time
from collections.abc import Callable
from typing import Any, cast

import torch

from zerorng._compat.callers import groups_in_a_collective, place_of_a_wait
from zerorng._compat.distributed import collectives_started
from zerorng._errors import PeerError
from zerorng._grads.params import ShardedParam, as_real
from zerorng._grads.powers import merge_powers, own_powers
from zerorng._grads.queries import Norms, as_mean
from zerorng._grads.sharded_grads import ShardedGrads
from zerorng._grads.shards import GradShards
from zerorng._grads.summaries import Summary
from zerorng._plan.masks import Flags
from zerorng._protocol.requests import Decision, Progress, Proposal, Read
from zerorng.comm._state_server import StateServer
from zerorng.comm._streams import SideStream

# Where a peer is: it may yet change the gradient; it waits for a decision and adds nothing; it is past the read.
_BUSY, _WAITING, _PAST = "busy", "waiting", "past"
_BLOCKED_S = 2.0


def is_left_to_the_reader(decision: Decision, shared: dict[str, ShardedGrads]) -> bool:
    """Whether a decision is for a read that the ranks' main threads are neither to serve nor to make edits for."""
    request = decision.request
    if not isinstance(request, Read) or request.to_edit or decision.is_unanimous or request.optimizer_id not in shared:
        return False
    return shared[request.optimizer_id].comms.device.type != "cpu"


def answerers(grads: ShardedGrads, is_waiting: Callable[[], bool], has_left: Callable[[], bool]) -> dict[str, Any]:
    """What a rank's state server is to call when a peer reads alone."""

    first_seen: dict[str, tuple[object, float]] = {}

    def is_past_on_gloo(key: str, own: int, readers: int) -> bool:
        """gloo counts sends and receives too, so the program must be seen in a collective that is not just ending.

        Any other wait, which may be for a receive, counts only if it lasts and there is no pipeline.
        """
        is_inside = key.split()[0] in groups_in_a_collective()
        place = place_of_a_wait(has_started_more=own > readers) if grads.comms.topology.layout.pp_size == 1 else None
        if not is_inside and place is None:
            return False
        if first_seen.get(key, (None,))[0] != (own, place):
            first_seen[key] = (own, place), time.monotonic()
        return (is_inside and own > readers) or time.monotonic() > first_seen[key][1] + _BLOCKED_S

    def has_gone_past(readers: dict[str, int]) -> bool:
        counts = [(key, own, readers[key]) for key, own in collectives_started().items() if key in readers]
        return has_left() or any(is_past_on_gloo(*c) if c[0].endswith("Gloo") else c[1] > c[2] for c in counts)

    def held_up(readers: dict[str, int]) -> tuple[bool, SideStream]:
        return has_gone_past(readers) or grads.comms.data.endpoint.is_waiting, grads.settled_stream

    def whereabouts(version: int, readers: dict[str, int], operands: list[list[Any]]) -> tuple[str, SideStream]:
        is_past = has_gone_past(readers)
        if grads.settled_version != version or any((text, index) not in grads.operands for text, index in operands):
            return _BUSY, grads.settled_stream
        return _PAST if is_past or not grads.is_attached else _WAITING if is_waiting() else _BUSY, grads.settled_stream

    def share(row: list[Any]) -> tuple[Any, SideStream]:
        grads.settled_stream.claim_thread()
        with grads.settled_stream:
            return _share(grads, Proposal.from_json(row))[1], grads.settled_stream

    return {"whereabouts": whereabouts, "held_up": held_up, "share": share}


def is_held_up(grads: ShardedGrads, server: StateServer, peer: int) -> bool:
    """Whether a peer is waiting for other ranks just now, or has left."""
    return bool(server.fetch(grads.comms.data, peer, grads.optimizer_id, "held_up", collectives_started()))


class LoneRead:
    """One read on the rank that makes it, while it waits for a decision."""

    def __init__(self, grads: ShardedGrads, request: Read, server: StateServer) -> None:
        self._grads, self._request, self._server = grads, request, server
        self._peers = [peer for peer in range(grads.comms.data.size) if peer != grads.comms.data.group_rank]

    def is_stranded(self) -> bool:
        """Whether the peers will not come. It asks all only once one is past, so W readers don't cost W squared."""
        if self._grads.pending and self._grads.comms.tensor is not None:  # A split one's norm would need the group.
            return False
        self._peers.append(self._peers.pop(0))
        question = self._grads.shards.version, collectives_started(), list(self._grads.operands)
        try:
            if self._ask(self._peers[0], "whereabouts", *question) != _PAST:
                return False
            return all(self._ask(peer, "whereabouts", *question) != _BUSY for peer in self._peers[1:])
        except PeerError:  # If a rank has failed, the wait raises that. If its port is closed, it may still come.
            return False

    def answer(self) -> tuple[GradShards, Any]:
        """This rank's shards as its unagreed edits leave them, and what a decision would have given."""
        grads, request = self._grads, self._request
        if request.generation is not None:  # The peers may not have made the clear yet.
            return grads.shards, None
        if not grads.pending or (request.index is not None and request.index not in grads.pending):
            return self._answer_of_shards(request)
        shards = grads.shards.edited(grads.log, grads.operands, -1 if request.index is None else 1 << request.index)
        if request.index is None:
            present = shards.present.copy()
            present[list(grads.pending)] = True
            return shards, UnsentNorms(self, present, request.norm_order)
        values = cast(torch.Tensor, self.values(request.index))
        if request.summary is None:
            return shards, values
        summary = Summary.from_text(request.summary)
        return shards, summary.value(summary.share(grads.params[request.index], as_real(values).view(-1), 0, 1.0), 1.0)

    def values(self, index: int) -> torch.Tensor | None:
        """One parameter's mean gradient, plus what this rank has not sent."""
        _, mean = self._answer_of_shards(Read(self._grads.optimizer_id, index))
        if (unsent := self._grads.pending.get(index)) is None:
            return cast(torch.Tensor | None, mean)
        param = self._grads.params[index]
        own = param.typed(unsent.tensor.to(param.sum_dtype, copy=True).view(-1)).view(param.shape)
        return own if mean is None else own.add_(cast(torch.Tensor, mean))

    def _answer_of_shards(self, request: Read) -> tuple[GradShards, Any]:
        grads, comms = self._grads, self._grads.comms
        proposal = Proposal(request, Progress(), {grads.optimizer_id: grads.log})
        shards, own = _share(grads, proposal)
        ranks = range(comms.data.size)
        shares = [self._ask(peer, "share", proposal.to_json()) if peer in self._peers else own for peer in ranks]
        if request.index is None:
            return shards, Norms(shards, comms, request.norm_order, merge_powers(shares, request.norm_order))
        if not shards.present[request.index]:
            return shards, None
        if request.summary is not None:
            summary = Summary.from_text(request.summary)
            return shards, summary.value(summary.merge(shares), shards.divisor(request.index))
        return shards, as_mean(torch.cat([share.to(comms.device) for share in shares]), shards, request.index)

    def _ask(self, peer: int, question: str, *arguments: Any) -> Any:
        grads = self._grads
        return self._server.fetch(grads.comms.data, peer, grads.optimizer_id, question, *arguments)


class UnsentNorms:
    """Norms of a gradient that this rank has not sent in full. Each is worked out from the values on demand."""

    def __init__(self, read: LoneRead, present: Flags, order: float) -> None:
        self._read, self.present, self._order = read, present, order

    def of(self, param: ShardedParam) -> float:
        values = self._read.values(param.index)
        return 0.0 if values is None or not values.numel() else float(torch.linalg.vector_norm(values, self._order))


def _share(grads: ShardedGrads, proposal: Proposal) -> tuple[GradShards, Any]:
    """This rank's part of the answer, after the reader's edits. Every rank makes those, but none has agreed on them."""
    request, logs = proposal.request, proposal.logs
    if not isinstance(request, Read):
        raise TypeError(f"{request} is not a read.")
    mask = -1 if request.index is None else 1 << request.index
    shards = grads.shards.edited(logs[grads.optimizer_id], grads.operands, mask)
    if request.index is None:
        return shards, own_powers(shards, request.norm_order)
    if not shards.present[request.index]:
        return shards, None
    if request.summary is None:
        return shards, shards.values(request.index)
    return shards, Summary.from_text(request.summary).own_share(shards, request.index)
