"""Taking turns with the other replicas. All optimizers on one set of ranks share one exchange."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from zerorng._compat.autograd import after_backward, backward_id, profiled, will_get_gradient
from zerorng._compat.compiler import outside_compiler
from zerorng._layout import Layout
from zerorng._messages import warn
from zerorng._sharding.agreement import JOINED, READ, ROUND, STEP, GradientConflict, Position, Wish, decide, takes_part
from zerorng._sharding.order_watch import OrderWatch
from zerorng._sharding.reads import TO_EDIT, WHOLE
from zerorng._sharding.round import Round
from zerorng._sharding.store import Store
from zerorng.comm._channel import Channel, is_current, training_channels

_DROPPED = (
    "This optimizer has been dropped on another rank. Keep it until every rank is done with it, "
    "or call optimizer.close() on all ranks, which waits for that."
)
_UNSEEN = (
    "Other ranks made more backward passes than this one, and reached parameters that had no gradient here when "
    "clipping began, so this rank's norm may leave them out. Clip with max_grad_norm= instead."
)
_RAN_AHEAD = (
    "This rank read the gradient between two backward passes while the others went on, so the value included their "
    "later passes. Training is not affected. Read on every rank, or after the last backward pass."
)
_exchanges: dict[Channel, Exchange] = {}


def exchange_of(channel: Channel, layout: Layout) -> Exchange:
    """The exchange on `channel`. Its ranks must all ask for it at the same point in the program."""
    if channel not in _exchanges:
        exchange = _exchanges[channel] = Exchange(channel)
        training_channels[channel] = exchange.meet
        channel.on_close.append(lambda: _exchanges.pop(channel))
    _exchanges[channel].layout = layout
    return _exchanges[channel]


def live_exchanges() -> list[Exchange]:
    """The exchanges that have an optimizer, oldest first."""
    return [exchange for channel, exchange in _exchanges.items() if exchange.stores and is_current(channel)]


class Exchange:
    """Turns a rank's backward passes, reads and steps into wishes, and serves other ranks' until its own is granted."""

    layout: Layout

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.stores: dict[str, Store] = {}
        self.stores_made = 0
        self.position: Position = (0, 0)
        self.fault: str | None = None  # A misuse seen on this rank, which all ranks raise at the next agreement.
        self._round: Round | None = None
        self._rounds = 0
        self._read_ran_ahead = False  # The last read waited for backward passes that only other ranks had made.
        self._watch = OrderWatch()
        self._backward_ids: set[int] = set()
        self._held_at: Position = (0, 0)  # Where in the program the held gradients were made.
        self._lock = threading.RLock()  # Autograd has a thread for each device.

    @property
    def in_loop(self) -> bool:
        return self.position[0] % 2 == 1

    @property
    def holds_from_loop(self) -> bool:
        return self.in_loop and self._held_at[0] == self.position[0]

    @property
    def timeout_s(self) -> float:
        return min((store.peers.timeout_s for store in self._live()), default=self.channel.timeout_s)

    def take_at_once(self, store: Store, index: int, gradient: torch.Tensor) -> bool:
        """A shortcut for the usual gradient, which the open round is waiting for. Small tensors make it matter."""
        with self._lock:
            current = self._round
            return (
                current is not None
                and backward_id() in self._backward_ids
                and current.take_at_once(store, index, gradient)
            )

    def gradient_arrived(self, store: Store, index: int, gradient: torch.Tensor, was_field: bool) -> None:
        """Called from autograd's hook."""
        with self._lock:
            if (running := backward_id()) not in self._backward_ids:
                self._backward_ids.add(running)
                after_backward(self._backward_ended)
                self.notice()
            if self._round is None and store.syncing and store.retired is None:
                if self._read_ran_ahead and not any(each.log for each in self._live()):
                    warn(_RAN_AHEAD, speaker=True)
                self._round = self._await_round(self._expected(store), self.position)
            if store.retired is None:
                store.hold(index, gradient, was_field)
                self._held_at = self.position
                if self._round is not None and store.syncing:
                    self._round.arrive(store, index)

    def notice(self, adopts: Callable[[torch.Tensor], bool] = lambda _: True) -> None:
        """Catch up with what the program did to `.grad` fields, and with its entering or leaving a loop.

        An assigned gradient that it `adopts` counts as one from a backward pass. Any other stays where it is.
        """
        found = [(store, changes) for store in self._live() if (changes := store.fields.find_changes())]
        has_moved = self._held_at[0] != self.position[0]
        if found or has_moved:
            self._finish_round()  # of a backward pass that raised
        for store, changes in found:
            store.take_clears(changes)
        if has_moved:
            self._flush()
        for store, changes in found:
            for index, gradient in changes.assigned.items():
                if adopts(gradient):
                    store.adopt(index, gradient)
        for store in self._live():
            self.fault = self.fault or store.fields.lost_edit()
        self._held_at = self.position

    def settle(self, *, adopts: bool = True) -> None:
        """Send every gradient that this rank still holds.

        A tool that is going through a list of gradients may yet edit an assigned one, so it leaves those in place.
        """
        if backward_id() != -1:
            raise RuntimeError(
                "The gradient can't be read, edited or stepped on during backward, while it is on its way to other "
                "ranks. Do it after backward() returns, or use p.register_hook() to see this rank's own gradient."
            )
        self.notice(lambda _: adopts)
        self._finish_round()
        self._flush()

    def meet(self, call: str, args: Any = None, timeout_s: float | None = None) -> None:
        """Serve ranks that are behind until all are in `call`; raise on all if their `args` differ."""
        if call == STEP and self.in_loop:
            self.fault = "optimizer.step() was called inside a microbatches() loop. Call it after the loop."
        self.settle()
        self._await_turn(call, args, self.position, timeout_s)

    def read(self, store: Store, kind: str, argument: float, purpose: str) -> Any:
        """Have all ranks serve a read, whether or not they want it."""
        if self.in_loop:
            self.fault = (
                "The gradient was read inside a microbatches() loop, where it is partial. Read it after the loop."
            )
        self.settle(adopts=purpose == WHOLE)
        rounds, shown = self._rounds, store.fields.shown_count()
        turn, stores = self._await_turn(READ, [store.key, kind, argument, purpose == TO_EDIT], self.position)
        self._read_ran_ahead = purpose != TO_EDIT and self._rounds > rounds
        if purpose == TO_EDIT and store.fields.shown_count() > shown:
            warn(_UNSEEN, speaker=True)
        if store.key not in stores:
            raise RuntimeError(store.retired)
        return self._serve(turn, stores)

    def follow(self) -> bool:
        """Shadow the other ranks until all have joined. Returns whether this rank was among the last."""
        self.settle()
        is_last = True
        while True:
            _, turn, stores = self._agree(JOINED, is_last, self.position, None)
            for store in stores.values():
                store.log = []
                store.fields.hide(range(len(store.members)))
                store.show_present()
            if turn.call == JOINED:
                return is_last
            is_last = False
            self._serve(turn, stores)

    def _live(self) -> list[Store]:
        return list(self.stores.values())  # A copy: the garbage collector may retire one at any time.

    def _expected(self, first: Store) -> list[str]:
        """The optimizers that this backward pass seems to reach. A wrong guess costs time or memory, nothing more."""

        def is_reached(store: Store) -> bool:
            due = list(store.schedule.due)
            return any(will_get_gradient(store.members[index].param) for index in due[:1] + due[-1:])

        return [s.key for s in self._live() if s is first or (s.syncing and (s.was_unexpected or is_reached(s)))]

    @outside_compiler
    def _backward_ended(self) -> None:
        with self._lock:
            self._backward_ids.clear()
            self._finish_round()

    def _finish_round(self) -> None:
        current, self._round = self._round, None
        if current is not None:
            current.finish([store for store in self._live() if store.syncing])

    def _flush(self) -> None:
        if any(store.held.tensors for store in self._live()):
            self._await_round([], self._held_at).finish(self._live())

    def _await_round(self, keys: list[str], position: Position) -> Round:
        return self._start_round(*self._await_turn(ROUND, keys, position))

    def _start_round(self, turn: Wish, stores: dict[str, Store]) -> Round:
        self._rounds += 1
        with self.channel.all_or_fail(ROUND):
            return Round(self.channel, stores, turn.args, turn.position, self._watch, self.timeout_s)

    def _await_turn(
        self, call: str, args: Any, position: Position, timeout_s: float | None = None
    ) -> tuple[Wish, dict[str, Store]]:
        while True:
            granted, turn, stores = self._agree(call, args, position, timeout_s)
            if granted:
                return turn, stores
            self._serve(turn, stores)

    def _agree(
        self, call: str, args: Any, position: Position, timeout_s: float | None
    ) -> tuple[bool, Wish, dict[str, Store]]:
        """Announce a wish, and make the edits that come before the next turn."""
        stores = {store.key: store for store in self._live()}
        wish = Wish(call, args, position, {key: store.log for key, store in stores.items()}, self.fault)
        self.fault, self._read_ran_ahead = None, False
        with profiled("zerorng.agree"):
            wishes = self.channel.distinct(wish.to_json(), call, timeout_s or self.timeout_s, topic="training")
        try:
            turn = decide(wishes)
        except GradientConflict:
            for store in stores.values():
                store.discard()
            raise
        granted = takes_part(wish, turn)
        for key in stores.keys() - turn.logs.keys():
            stores.pop(key).retire(_DROPPED)
        with self.channel.all_or_fail("an edit of the gradient"), torch.no_grad():
            for key, store in stores.items():
                store.apply(turn.logs[key])
        return granted, turn, stores

    def _serve(self, turn: Wish, stores: dict[str, Store]) -> Any:
        if turn.call == ROUND:
            self._start_round(turn, stores).finish([])
        elif turn.call == READ and (store := stores.get(turn.args[0])) is not None:
            return store.reads.serve(turn.args[1], turn.args[2])
        elif turn.call == STEP:
            stores[turn.args["optimizer"]].follower.step(turn.args["hyperparameters"])
        return None
