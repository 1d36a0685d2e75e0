"""A round: every rank's gradients from one backward pass, added to their owners' slices.

Scheduled chunks go out during backward, in the agreed order, each as soon as its gradients are there. A rank that
lacks a gradient sends -0.0, which changes no sum. At the end the ranks compare notes, and a second pass carries
what the schedule did not expect: a newly unfrozen parameter, or a second gradient for a shared one.
"""

from __future__ import annotations

import heapq
import itertools
import math
import operator
from functools import partial
from typing import Any

import numpy as np
import torch

from zerorng._sharding.agreement import Position
from zerorng._sharding.gradients import PLAIN
from zerorng._sharding.masks import Flags, to_flags, to_mask
from zerorng._sharding.order_watch import OrderWatch
from zerorng._sharding.passes import Pass
from zerorng._sharding.plan import Chunk
from zerorng._sharding.store import Store
from zerorng.comm._channel import Channel

_WHAT = "the exchange of gradients"


class Round:
    """`scheduled` are the optimizers whose chunks stream; `stores` are all that the ranks have, by key."""

    def __init__(
        self,
        channel: Channel,
        stores: dict[str, Store],
        scheduled: list[str],
        position: Position,
        watch: OrderWatch,
        timeout_s: float,
    ) -> None:
        self._channel, self._stores, self._position, self._watch = channel, stores, position, watch
        self._timeout_s = timeout_s
        self._arrivals: list[tuple[str, int]] = []
        self._passes = {key: Pass(stores[key], stores[key].schedule.covers, with_squares=True) for key in scheduled}
        queues = [[(part, chunk) for chunk in part.chunks] for part in self._passes.values()]
        self._queue = list(heapq.merge(*queues, key=_due))
        self._next_chunk = 0
        self._next_part: Pass | None = None
        self._missing: set[int] = set()  # The gradients of `_next_part` that the next chunk waits for.
        channel.unfinished = "a backward pass"

    def arrive(self, store: Store, index: int) -> None:
        """Send what can be sent, now that `store` holds a gradient for `index`."""
        self._arrivals.append((store.key, index))
        part = self._passes.get(store.key)
        if part is None:
            store.was_unexpected = True
        elif index in part.awaited:
            self._take(part, index, store.held.pop(index))

    def take_at_once(self, store: Store, index: int, gradient: torch.Tensor) -> bool:
        """As holding a gradient and then `arrive`, if it is awaited."""
        part = self._passes.get(store.key)
        if part is None or index not in part.awaited or index in store.held.tensors:
            return False
        store.fields.show(index)
        self._arrivals.append((store.key, index))
        self._take(part, index, gradient)
        return True

    def finish(self, senders: list[Store]) -> None:
        """Send the rest, with what `senders` hold, and wait until all of it has been added."""
        with self._channel.all_or_fail(_WHAT):
            self._complete(senders)
            notes = self._compare_notes(senders)
            used = {key: self._received(key, taken) for key, (taken, _, _) in notes.items()}
            late = {key: to_flags(int(held, 16), len(used[key])) for key, (_, held, _) in notes.items()}
            self._passes = {key: Pass(self._stores[key], late[key], False) for key in late if late[key].any()}
            self._queue, self._next_chunk = [(part, c) for part in self._passes.values() for c in part.chunks], 0
            self._complete(senders)
            for key in self._passes:
                used[key] |= self._received(key, notes[key][1])
            self._review({key: (used[key], notes[key][2]) for key in notes})
        self._channel.unfinished = None
        for key in notes:
            self._stores[key].reads.forget()
            self._stores[key].show_present()

    def _take(self, part: Pass, index: int, gradient: torch.Tensor) -> None:
        """Take a gradient, and send the chunks that waited for it alone."""
        part.take(index, gradient)
        if part is self._next_part:
            self._missing.discard(index)
        if self._missing:
            return
        ready = self._next_chunk
        while ready < len(self._queue):
            self._next_part, chunk = self._queue[ready]
            if missing := self._next_part.awaited.intersection(chunk.indices):
                self._missing = missing
                break
            ready += 1
        if ready > self._next_chunk:
            with self._channel.all_or_fail(_WHAT):
                self._send_until(ready)

    def _send_until(self, stop: int) -> None:
        """Chunks go in runs, because Python is slow once backward has emptied the cache."""
        entries, self._next_chunk = self._queue[self._next_chunk : stop], stop
        for part, run in itertools.groupby(entries, operator.itemgetter(0)):
            part.send([chunk for _, chunk in run])

    def _complete(self, senders: list[Store]) -> None:
        for part in self._passes.values():
            if part.store in senders:
                for index in sorted(part.awaited & part.store.held.tensors.keys()):
                    part.take(index, part.store.held.pop(index))
        self._send_until(len(self._queue))
        for part in self._passes.values():
            part.finish()

    def _compare_notes(self, senders: list[Store]) -> dict[str, Any]:
        """For each optimizer: what any rank sent, what any still holds, and whether any saw another order."""
        notes = {}
        interleaved_otherwise = False
        if len(self._passes) > 1:
            dues = {key: part.store.schedule.due for key, part in self._passes.items()}
            expected = [dues[key].get(index, 1.0) for key, index in self._arrivals if key in dues]
            interleaved_otherwise = not all(map(operator.lt, expected, expected[1:]))
        for key, store in self._stores.items():
            part, size = self._passes.get(key), len(store.members)
            held = store.held.tensors if store in senders else {}
            if part is not None or held:
                taken = [] if part is None else part.taken
                out_of_order = interleaved_otherwise or (bool(self._arrivals) and taken != list(store.schedule.due))
                notes[key] = [hex(to_mask(taken, size)), hex(to_mask(held, size)), out_of_order]
        return dict(self._channel.reduce(notes, self._merge_notes, "the end of backward()", self._timeout_s))

    def _merge_notes(self, by_rank: list[dict[str, Any]]) -> dict[str, Any]:
        merged = {}
        for key in self._stores:
            rows = [notes.get(key, ["0", "0", False]) for notes in by_rank]
            if any(key in notes for notes in by_rank):
                taken, held = ([int(row[column], 16) for row in rows] for column in (0, 1))
                unions = [self._watch.add_pass(self._stores[key], self._position, masks) for masks in (taken, held)]
                merged[key] = [*map(hex, unions), any(row[2] for row in rows)]
        return merged

    def _received(self, key: str, mask: str) -> Flags:
        store, phase = self._stores[key], self._position[0]
        used = to_flags(int(mask, 16), len(store.members))
        if phase % 2:
            store.gradients.received(used, phase, math.nan)  # The loop's end gives the divisor.
        else:
            store.gradients.received(used, PLAIN, self._channel.size)
        return used

    def _review(self, outcomes: dict[str, tuple[Flags, bool]]) -> None:
        """Learn a better order, if some schedule asks for it."""
        schedules = {key: self._stores[key].schedule for key in outcomes}
        if not np.any([schedules[key].note_round(used, odd) for key, (used, odd) in outcomes.items()]):
            return
        order = list(dict.fromkeys(self._arrivals))
        order = self._channel.reduce(order, partial(max, key=len), "the order of gradients", self._timeout_s)
        for key, schedule in schedules.items():
            schedule.learn({index: turn / len(order) for turn, (owner, index) in enumerate(order) if owner == key})


def _due(entry: tuple[Pass, Chunk]) -> float:
    part, chunk = entry
    return part.store.schedule.due[chunk.spans[-1].index]
