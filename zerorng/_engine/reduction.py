"""Adding every rank's gradients from one backward pass to their owners' shards."""

from __future__ import annotations

import heapq
import itertools
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from zerorng._engine.chunk_queue import ChunkQueue
from zerorng._engine.shortcut import Arrival, Intake
from zerorng._grads.sharded_grads import ShardedGrads
from zerorng._messages import logger
from zerorng._plan.chunks import Chunk
from zerorng._plan.masks import Flags, to_flags, to_mask, where
from zerorng._protocol import edits
from zerorng._protocol.requests import Progress, Reduce
from zerorng.comm._control.channel import Channel
from zerorng.comm._control.endpoint import ROOT

_WHAT, _END = "the exchange of gradients", "the end of backward()"
_FULL = "full"  # In place of a rank's reports, and then of their union.
_requires_grad = operator.attrgetter("requires_grad")


class ReduceReport(NamedTuple):
    """What one rank, or any, did for one optimizer in a reduction's first wave. Parameters are bits of a mask."""

    sent: int = 0
    pending: int = 0
    out_of_order: bool = False
    has_loose: bool = False

    def to_json(self) -> list[Any]:
        return [hex(self.sent), hex(self.pending), self.out_of_order, self.has_loose]

    @classmethod
    def from_json(cls, row: list[Any]) -> ReduceReport:
        return cls(int(row[0], 16), int(row[1], 16), row[2], row[3])


_NOTHING = ReduceReport()


class OrderWatch:
    """The root's check that, within one lap of a loop, no rank adds to a parameter after a higher rank has."""

    def __init__(self) -> None:
        self._progress: Progress | None = None
        self._from_higher: dict[str, list[int]] = {}
        self._has_spoken = False

    def add_wave(self, grads: ShardedGrads, progress: Progress, masks: Sequence[int]) -> int:
        """Note which parameters each rank sends in one wave of a reduction, and return their union."""
        if progress != self._progress:
            self._progress, self._from_higher = progress, {}
        from_higher = self._from_higher.setdefault(grads.optimizer_id, [0] * len(masks))
        union = 0
        for rank in reversed(range(len(masks))):
            if progress.in_loop and (late := masks[rank] & from_higher[rank]) and not self._has_spoken:
                self._has_spoken = True
                logger.warning(
                    "The gradients of %s were not added in the order of their micro-batches, because one micro-batch "
                    "gave it several, or micro-batches made different backward() calls. The result is right, but its "
                    "rounding depends on the number of replicas. Add up the losses and call backward() once, and "
                    "checkpoint with use_reentrant=False.",
                    grads.params[late.bit_length() - 1].name,
                )
            from_higher[rank] |= union
            union |= masks[rank]
        return union


class Reduction:
    """The reduce-scatter of one backward pass, for all the optimizers of an engine, in two waves.

    First the `request`'s optimizers' chunks go out during backward, in the agreed order, each as soon as its gradients
    are there. A rank that lacks a gradient sends -0.0, which changes no sum. Then the ranks compare reports, and send
    what the order did not expect: a newly unfrozen parameter's gradient, a second one for a shared parameter, or
    a wide one for a narrow chunk.

    A rank that has sent a gradient for every parameter that can have one is *full*: it knows the union of the reports,
    and does not wait for them. There is then no second wave. What a peer has for one stays pending, as after no_sync().

    With one replica it outlives any exception: a later pass goes on with it, unless it `is_finishing`, and `finish`
    may be called until it has returned once.
    """

    def __init__(
        self, channel: Channel, grads: dict[str, ShardedGrads], request: Reduce, at: Progress, watch: OrderWatch
    ) -> None:
        self._channel, self._grads, self._progress, self._watch = channel, grads, at, watch
        self._arrivals: list[tuple[str, int]] = []
        self._arrived: list[Arrival] = []  # by a shortcut, and not yet in their queues
        self._queues = {key: _first_wave(grads[key], request) for key in request.optimizer_ids}
        self._chunks = list(heapq.merge(*([(q, chunk) for chunk in q.chunks] for q in self._queues.values()), key=_due))
        self._next_chunk = 0
        self._missing = {queue: set[int]() for queue in self._queues.values()}  # What the next chunk waits for.
        self._senders: list[ShardedGrads] = []
        self.is_finishing = self._is_finished = False
        channel.endpoint.set_unfinished("a backward pass")

    def arrive(self, grads: ShardedGrads, index: int) -> bool:
        """Send what can be sent, now that a gradient is pending. Returns whether its optimizer was scheduled."""
        self._take_arrived()
        self._arrivals.append((grads.optimizer_id, index))
        queue = self._queues.get(grads.optimizer_id)
        if queue is not None and index in queue.awaited:
            queue.take_pending(index)
            self._missing[queue].discard(index)
            self._send_ready()
        return queue is not None

    def intake(self, grads: ShardedGrads) -> Intake | None:
        """What a `Shortcut` needs, if the optimizer was scheduled."""
        self._take_arrived()
        queue = self._queues.get(grads.optimizer_id)
        return None if queue is None else Intake(queue, self._arrived, self._missing[queue], self._send_ready)

    def finish(self, senders: list[ShardedGrads], *, expects_more: bool = False) -> None:
        """Send the rest, with what is pending in `senders`, and wait until all of it has been added.

        A rank that `expects_more` from its peers than one gradient a parameter always waits for their reports.
        """
        if self._is_finished:
            return
        if not self.is_finishing:
            self._senders, self.is_finishing = senders, True
        senders = self._senders
        self._channel.endpoint.check()
        with self._channel.abort_on_error(_WHAT):
            self._take_arrived()
            self._complete(senders)
            reports = self._compare_reports(senders, expects_more)
            used = {key: self._received(key, report.sent) for key, report in reports.items()}
            late = {key: to_flags(report.pending, len(used[key])) for key, report in reports.items() if report.pending}
            queues = {key: ChunkQueue(self._grads[key], late[key], set(), with_squares=False) for key in late}
            chunks = [(queue, chunk) for queue in queues.values() for chunk in queue.chunks]
            self._queues, self._chunks, self._next_chunk = queues, chunks, 0
            self._complete(senders)
            for key in late:
                used[key] |= self._received(key, reports[key].pending)
            self._review(used, reports)
            for grads in [self._grads[key] for key, report in reports.items() if report.has_loose]:
                has_cleared = bool(edits.touched(grads.log, edits.CLEAR))
                grads.loose.exchange(self._progress, is_sender=grads in senders, has_cleared=has_cleared)
            self._channel.endpoint.set_unfinished(None)
            for key in reports:
                self._grads[key].settle()
                self._grads[key].show_present()
            self._is_finished = True

    def _send_ready(self) -> None:
        """Send the chunks that have all their gradients, and that no earlier one holds up."""
        self._take_arrived()
        if any(self._missing.values()):
            return
        ready = self._next_chunk
        while ready < len(self._chunks):
            queue, chunk = self._chunks[ready]
            if missing := queue.awaited.intersection(chunk.indices):
                self._missing[queue] |= missing
                break
            ready += 1
        if ready > self._next_chunk:
            with self._channel.abort_on_error(_WHAT):
                self._send_until(ready)

    def _take_arrived(self) -> None:
        for queue, index, gradient, loan in self._arrived:
            self._arrivals.append((queue.grads.optimizer_id, index))
            queue.take(index, gradient, loan)
        self._arrived.clear()

    def _send_until(self, stop: int) -> None:
        """Chunks go in runs, because Python is slow once backward has emptied the cache."""
        for queue, run in itertools.groupby(self._chunks[self._next_chunk : stop], operator.itemgetter(0)):
            queue.send([chunk for _, chunk in run])
        self._next_chunk = stop

    def _complete(self, senders: list[ShardedGrads]) -> None:
        for queue in self._queues.values():
            if queue.grads in senders:
                for index in sorted(queue.awaited & queue.grads.pending.keys()):
                    queue.take_pending(index)
        self._send_until(len(self._chunks))
        for queue in self._queues.values():
            queue.finish()

    def _compare_reports(self, senders: list[ShardedGrads], expects_more: bool) -> dict[str, ReduceReport]:
        """For each optimizer that any rank has a gradient for, the union of all ranks' reports."""
        own = self._own_reports(senders)
        if expects_more or not self._is_full(own):
            rows = {key: report.to_json() for key, report in own.items()}
            if (merged := self._channel.reduce(rows, self._merge_reports, _END)) != _FULL:
                return {key: ReduceReport.from_json(row) for key, row in merged.items()}
            for grads in senders:
                grads.pending.outlast_pass(grads.params)
        else:
            self._channel.forestall(_FULL, _FULL, _END)
            if self._progress.in_loop and self._channel.group_rank == ROOT:
                self._merge_reports([_FULL] * self._channel.size)
        return self._full_reports()

    def _is_full(self, own: dict[str, ReduceReport]) -> bool:
        if not self._queues or any(queue.awaited for queue in self._queues.values()):
            return False
        for key, report in own.items():
            if report.pending or report.has_loose or (report.out_of_order and self._grads[key].order.is_review_due):
                return False
        for key, grads in self._grads.items():
            left_out = where(~self._queues[key].covers) if key in self._queues else range(len(grads.params))
            others = itertools.chain(grads.loose.tensors.values(), (grads.params[index].tensor for index in left_out))
            if any(map(_requires_grad, others)):
                return False
        return True

    def _full_reports(self) -> dict[str, ReduceReport]:
        return {key: ReduceReport(to_mask(where(q.covers), len(q.covers))) for key, q in self._queues.items()}

    def _own_reports(self, senders: list[ShardedGrads]) -> dict[str, ReduceReport]:
        own, interleaved_otherwise = {}, False
        if len(self._queues) > 1:
            dues = {key: queue.grads.order.due for key, queue in self._queues.items()}
            expected = [dues[key].get(index, 1.0) for key, index in self._arrivals if key in dues]
            interleaved_otherwise = not all(map(operator.lt, expected, expected[1:]))
        for key, grads in self._grads.items():
            queue, size = self._queues.get(key), len(grads.params)
            pending = grads.pending if grads in senders else ()
            has_loose = grads in senders and grads.loose.is_pending
            if queue is not None or pending or has_loose:
                taken = [] if queue is None else list(queue.taken)
                out_of_order = interleaved_otherwise or (bool(self._arrivals) and taken != list(grads.order.due))
                own[key] = ReduceReport(to_mask(taken, size), to_mask(pending, size), out_of_order, has_loose)
        return own

    def _merge_reports(self, rows: list[Any]) -> Any:
        merged, full = {}, self._full_reports() if _FULL in rows else {}
        by_rank = [full if own == _FULL else {key: ReduceReport.from_json(own[key]) for key in own} for own in rows]
        for key, grads in self._grads.items():
            if any(key in own for own in by_rank):
                reports = [own.get(key, _NOTHING) for own in by_rank]
                sent, pending, out_of_order, has_loose = zip(*reports, strict=True)
                union = partial(self._watch.add_wave, grads, self._progress)
                merged[key] = ReduceReport(union(sent), union(pending), any(out_of_order), any(has_loose)).to_json()
        return _FULL if full else merged

    def _received(self, key: str, mask: int) -> Flags:
        used = to_flags(mask, len(self._grads[key].params))
        self._grads[key].shards.received(used, self._progress)
        return used

    def _review(self, used: dict[str, Flags], reports: dict[str, ReduceReport]) -> None:
        """Learn a better order, if some optimizer's asks for it."""
        orders = {key: self._grads[key].order for key in used}
        if not np.any([order.count(used[key], reports[key].out_of_order) for key, order in orders.items()]):
            return
        own = list(dict.fromkeys(self._arrivals))
        seen = self._channel.reduce(own, partial(max, key=len), "the order of gradients")
        for key, order in orders.items():
            order.learn({index: turn / len(seen) for turn, (owner, index) in enumerate(seen) if owner == key})


def _first_wave(grads: ShardedGrads, request: Reduce) -> ChunkQueue:
    narrow = grads.widths.narrow(int(request.wide.get(grads.optimizer_id, "0"), 16))
    return ChunkQueue(grads, grads.order.covers, narrow, with_squares=True)


def _due(entry: tuple[ChunkQueue, Chunk]) -> float:
    queue, chunk = entry
    return queue.grads.order.due[chunk.indices[-1]]
