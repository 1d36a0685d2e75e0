"""Running one rank's collectives in the order that the replicas agree on."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch

from zerorng._compat import ctrl_c, guards
from zerorng._compat.autograd import after_backward, backward_id, will_get_gradient
from zerorng._compat.compiler import outside_compiler
from zerorng._compat.interrupts import to_the_end
from zerorng._compat.tensors import local_tensor
from zerorng._engine.affinity import Affinity
from zerorng._engine.answers import answer_to, has_a_mean, powers_rider
from zerorng._engine.assigned import checksum_of_pending, take_if_possible
from zerorng._engine.lone_reads import LoneRead, answerers, is_left_to_the_reader
from zerorng._engine.reduction import OrderWatch, Reduction
from zerorng._engine.shortcut import Shortcut
from zerorng._grads.checksums import checksum, digest
from zerorng._grads.placeholder import Placeholder
from zerorng._grads.sharded_grads import ShardedGrads
from zerorng._grads.slots import Changes
from zerorng._grads.summaries import NOTHING, Summary
from zerorng._messages import warn
from zerorng._protocol.coordinator import Coordinator, Rider
from zerorng._protocol.decide import GradientConflict
from zerorng._protocol.requests import RESCAN, Barrier, Decision, Joined, Progress, Quit, Read, Reduce, Request, Step
from zerorng.comm._control.channel import Channel, Withdrawn
from zerorng.comm._devices import require_no_capture
from zerorng.comm._state_server import find_server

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
_THREADS = (
    "Optimizers on the same ranks are stepped by different threads. Their collectives must come in one order on every "
    "rank, which holds only if the threads take turns. If they don't, give each training its own processes."
)
_STEP_IN_LOOP = "optimizer.step() was called inside a microbatches() loop. Call it after the loop."
_READ_IN_LOOP = "The gradient was read inside a microbatches() loop, where it is partial. Read it after the loop."

_Adopts = bool | Callable[[torch.Tensor], bool]
_Shared = dict[str, ShardedGrads]  # The optimizers that every rank had at a decision, by id.


class Engine:
    """What DDP calls the reducer: one for all the optimizers of a set of replicas.

    It turns this rank's backward passes, reads and steps into requests, and serves its peers' requests until its own
    is granted. So all ranks run the same collectives in the same order, whatever work each has done.
    """

    def __init__(self, channel: Channel) -> None:
        self.coordinator, self.affinity = Coordinator(), Affinity()
        self._is_waiting = False  # for a decision, and not from inside a backward pass
        self._default_channel = channel
        self._registered: _Shared = {}
        self._ids_given = 0
        self._reduction: Reduction | None = None  # The one that a running backward pass is feeding.
        self._shortcuts: set[Shortcut] = set()  # to that one
        self.reductions = self.norm_reads = self.passes = 0
        self._backward_ids: set[int] = set()
        self._may_repeat = False  # Some rank has run a pass within another, as reentrant checkpointing does.
        self._unexpected: set[str] = set()  # Optimizers that got a gradient from a pass that seemed not to reach them.
        self._pending_since = Progress()  # Where in the program the pending gradients were made.
        self._read_ran_ahead = False  # The last read waited for backward passes that only other ranks had made.
        self._was_read_by_all = False  # Every rank asked for the last read.
        self._watch = OrderWatch()
        self._factor = 1.0  # by which gradients are multiplied as they arrive
        self.may_have_joined = False  # Inside zerorng.join().
        self.is_scanning = False
        self.lock = threading.RLock()  # Autograd has a thread for each device, and on the CPU runs in its caller's.

    @property
    def grads(self) -> list[ShardedGrads]:
        """Each attached optimizer's gradients, oldest first. A copy: the garbage collector may detach one any time."""
        return list(self._registered.values())

    @property
    def channel(self) -> Channel:
        """The replicas' channel, with the shortest timeout of any optimizer."""
        channels = [grads.comms.data for grads in self.grads]
        return min(channels, key=lambda channel: channel.timeout_s, default=self._default_channel)

    @property
    def has_assigned_gradients(self) -> bool:
        """Whether the program has put tensors in `.grad` that no scan has taken in. Any thread may ask."""
        return not self._backward_ids and any(grads.slots.has_assigned() for grads in self.grads)

    @property
    def has_moved(self) -> bool:
        """Whether a loop has started or ended since the pending gradients were made."""
        return not self.coordinator.progress.is_beside(self._pending_since)

    @property
    def is_quiet(self) -> bool:
        """Whether this rank has nothing to send, so that one gradient can be read or edited without a scan of all."""
        is_sending = any(grads.pending or grads.loose.is_pending for grads in self.grads)
        return not is_sending and self._reduction is None and not self.has_moved

    @property
    def has_met_this_pass(self) -> bool:
        """In a backward pass: whether any gradient has come from it, or from one around it."""
        return bool(self._backward_ids)

    @contextlib.contextmanager
    def joinable(self) -> Iterator[None]:
        before, self.may_have_joined = self.may_have_joined, True
        try:
            yield
        finally:
            self.may_have_joined = before

    def new_id(self) -> str:
        """An id for an optimizer that all ranks are building."""
        self._ids_given += 1
        return str(self._ids_given)

    def register(self, grads: ShardedGrads) -> None:
        self._registered[grads.optimizer_id] = grads
        if (server := find_server(grads.comms.data.endpoint)) is not None:
            endpoint = grads.comms.data.endpoint
            answers = answerers(grads, lambda: self._is_waiting, lambda: endpoint.is_exiting)
            server.serve(grads.optimizer_id, answers, grads.comms.data.timeout_s)

    def detach(self, grads: ShardedGrads, reason: str) -> None:
        """Take an optimizer out of training, without waiting. The peers do likewise at the next agreement."""
        self._registered.pop(grads.optimizer_id, None)
        grads.detach(reason)

    def start_lap(self, lap: int) -> None:
        """Go on to a loop's lap. Autograd must round its gradients alike on all ranks, whichever has read one."""
        self.coordinator.start_lap(lap)
        for grads in self.grads:
            grads.slots.narrow()

    def open_shortcut(self, grads: ShardedGrads, shortcut: Shortcut, unusual: set[int]) -> None:
        """After a gradient has come the long way: let the rest of its pass's, but for the `unusual`, go the short.

        The caller holds the lock.
        """
        running = backward_id()
        is_due = shortcut.pass_id != running and running in self._backward_ids and self._factor == 1
        if is_due and self._reduction is not None and (intake := self._reduction.intake(grads)):
            self._shortcuts.add(shortcut)
            shortcut.open(intake, unusual)

    def gradient_arrived(self, grads: ShardedGrads, index: int, gradient: torch.Tensor, is_given_up: bool) -> None:
        """Take any gradient from autograd. The first of a backward pass opens its reduction."""
        with self.lock:
            self._enter_backward(grads, is_reached=True)
            if grads.is_attached:
                if self._factor != 1:
                    wide = torch.promote_types(gradient.dtype, torch.float32)
                    gradient, is_given_up = gradient.detach().to(wide) * self._factor, True
                grads.add_pending(index, gradient, is_given_up=is_given_up)
                self._pending_since = self.coordinator.progress
                if self._reduction is not None and grads.is_syncing and not self._reduction.arrive(grads, index):
                    self._unexpected.add(grads.optimizer_id)
            else:  # Another rank has dropped the optimizer. An older one may have this parameter too.
                for heir in self.grads:
                    if (param := heir.find(grads.params[index].tensor)) is not None:
                        self.gradient_arrived(heir, param.index, gradient, is_given_up)

    def loose_gradient_coming(self, grads: ShardedGrads, name: str) -> None:
        """Prepare for a gradient of the optimizer's model that it does not shard. The reduction's end averages it."""
        with self.lock:
            self._enter_backward(grads, is_reached=False)
            if grads.is_attached:
                grads.loose.set_aside(name)
                self._pending_since = self.coordinator.progress

    def scan(self, adopts: Callable[[torch.Tensor], bool] = lambda _: True, *, is_for_a_read: bool = False) -> None:
        """Take in what the program has done to `.grad`, and its entering or leaving a loop.

        An assigned gradient that it `adopts` counts as one from a backward pass. Any other stays where it is. Unless
        the scan `is_for_a_read`, the gradient may be about to change, so deferred results are worked out.
        """
        for grads in self.grads:
            require_no_capture(grads.comms.device)
        coordinator, progress = self.coordinator, self.coordinator.progress
        for grads in self.grads:
            grads.drop_uncommitted()
            if not is_for_a_read:
                self.fetch_deferred(grads)
                grads.keep_gathered(None)
        found = [(grads, changes) for grads in self.grads if (changes := grads.slots.scan())]
        for grads, changes in found:
            self.fetch_deferred(grads, changes.cleared)
        self._fetch_assigned(found)
        has_moved = self.has_moved
        if found or has_moved or (self._reduction is not None and self._reduction.is_finishing):
            self.finish_failed_pass()
        for grads, changes in found:
            coordinator.report(grads.take_clears(changes, progress, self._pending_since))
        if has_moved:
            self._send_pending()
        self._pending_since = progress
        for grads, changes in found:
            for index, gradient in changes.assigned.items():
                if adopts(gradient):
                    grads.adopt(index, gradient)
        for grads in self.grads:
            coordinator.report(coordinator.fault or grads.slots.lost_edit() or grads.loose.lost_edit(progress))

    def fetch_deferred(self, grads: ShardedGrads, indices: Iterable[int] | None = None) -> None:
        """Work out the deferred results of these gradients, or of all, which are about to change."""
        for index, sources in grads.take_deferred(indices):
            if (mean := self.read_as_it_is(grads, Read(grads.optimizer_id, index))) is not None:
                for source in sources:
                    source.fetch(mean)

    def _fetch_assigned(self, found: list[tuple[ShardedGrads, Changes]]) -> None:
        """Put values in the place of placeholders that the program has assigned, before any gradient is cleared.

        One that has left its own slot shares those values, since an edit of it may be under way.
        """
        assigned = [
            (grads, changes, index, gradient)
            for grads, changes in found
            for index, gradient in changes.assigned.items()
            if isinstance(gradient, Placeholder)
        ]
        if not assigned:
            return
        leaving = {id(grads.params[index]) for grads, changes in found for index in changes.cleared}
        before, self.is_scanning = self.is_scanning, True
        try:
            for grads, changes, index, gradient in assigned:
                source = gradient.source
                if id(source.param) in leaving and source.local_values() is None:
                    source.fetch(source.owner.gather(source.param.index))
                changes.replace(index, grads.params[index].tensor, gradient.values_to_keep())
        finally:
            self.is_scanning = before

    def flush(self, *, adopts: _Adopts = True, lone: LoneRead | None = None, is_for_a_read: bool = False) -> None:
        """Send every gradient that is pending on this rank.

        A tool that is going through a list of gradients may yet edit an assigned one, so it `adopts` none.
        """
        if backward_id() != -1:
            raise RuntimeError(
                "The gradient can't be read, edited or stepped on during backward, while it is on its way to other "
                "ranks. Do it after backward() returns, or use p.register_hook() to see this rank's own gradient."
            )
        self.scan(adopts if callable(adopts) else lambda _: adopts, is_for_a_read=is_for_a_read)
        self.finish_failed_pass()
        self._send_pending(lone)

    def free_cleared(self) -> None:
        """With one replica, make the program's clears now and not at the next backward pass, to free their memory."""
        transient = [grads for grads in self.grads if grads.shards.is_transient]
        if transient and backward_id() == -1 and not self.coordinator.progress.in_loop:
            with self.lock:
                self.scan(lambda _: False)
                for grads in transient if not self.coordinator.fault and self._reduction is None else ():
                    grads.apply(list(grads.log))

    def hold(self, is_held: bool) -> None:
        """Keep the gradients of the backward passes to come on this rank, as no_sync() does, or stop doing so."""
        for grads in self.grads:
            grads.hold(is_held)

    def scale_arrivals(self, factor: float) -> None:
        """Multiply the gradients that autograd hands over from now on."""
        self._factor = factor

    def send_held(self) -> None:
        """Send what a run of micro-batches has left pending, unless the program's own no_sync() keeps all of it."""
        with self.lock:
            self.finish_failed_pass()
            if any(grads.is_syncing and (grads.pending or grads.loose.is_pending) for grads in self.grads):
                self.flush()

    def finish_failed_pass(self) -> None:
        """Send what a backward pass has made, if one has raised. The peers are waiting for it in theirs."""
        if self._reduction is not None:
            self.coordinator.note_mishap("backward() has raised, as it does when memory runs out", is_exact=False)
            self._backward_ids &= {backward_id()}
            self._finish_reduction()

    def barrier(self, request: Step | Barrier, channel: Channel | None = None, rider: Rider | None = None) -> Request:
        """Serve ranks that are behind until all make this request; raise on all if their facts differ.

        An optimizer gives its own `channel`, for its timeout. It returns the request as it was granted.
        """
        with self.lock:
            if isinstance(request, Step):
                self._before_step()
            self.flush()
            return self._await_grant(request, channel=channel, rider=rider)[0].request

    def quit(self, grads: ShardedGrads, error: BaseException) -> None:
        """As a `barrier` before closing, on a rank that is handling `error`. If any is elsewhere, all fail with it.

        It does not raise, and does not wait for ranks that are in a collective of the program's.
        """
        channel, server = grads.comms.data, find_server(grads.comms.data.endpoint)
        lone = LoneRead(grads, Read(grads.optimizer_id), server) if server and grads.is_attached else None
        try:
            with self.lock:
                self.scan()
                self.finish_failed_pass()
                self._await_grant(Quit(repr(error)), channel=channel, lone=lone)
        except Exception:
            channel.endpoint.abort("its program", error)

    def read(self, grads: ShardedGrads, request: Read, *, adopts: _Adopts = True) -> Any:
        """The `Norms`, values or number asked for. The other ranks serve the read at their next call into zerorng.

        If they have gone on without one, their threads do. A rank that reads in order to edit needs them all anyway.
        """
        if self.coordinator.progress.in_loop:
            self.coordinator.report(_READ_IN_LOOP)
        if request.is_scanned or not self.is_quiet:
            return self.read_as_it_is(grads, dataclasses.replace(request, is_scanned=True), adopts)
        require_no_capture(grads.comms.device)
        return self.read_as_it_is(grads, request)

    def read_as_it_is(self, grads: ShardedGrads, request: Read, adopts: _Adopts | None = None) -> Any:
        """As `read`, but with a flush first only if it is told what that `adopts`."""
        server = None if request.to_edit else find_server(grads.comms.data.endpoint)
        lone = None if server is None else LoneRead(grads, request, server)
        reductions, powers = self.reductions, powers_rider(grads, request)
        answer: Any
        try:
            if adopts is not None:
                self.flush(adopts=adopts, lone=lone, is_for_a_read=True)
            reductions, installed = self.reductions, grads.slots.installed_count() if request.to_edit else 0
            decision, shared = self._await_grant(request, at=self._pending_since, lone=lone, rider=powers)
        except Withdrawn:
            self._was_read_by_all = False
            shards, answer = cast(LoneRead, lone).answer()
        else:
            self._was_read_by_all = decision.is_unanimous
            if request.to_edit and grads.slots.installed_count() > installed:
                warn(_UNSEEN, speaker=True)
            if grads.optimizer_id not in shared:
                raise RuntimeError(grads.lifecycle.reason)
            shards, answer = grads.shards, self._serve(decision, shared, powers.result)
        self._read_ran_ahead = not request.to_edit and self.reductions > reductions
        is_sound = request.generation is not None or (not request.is_scanned and has_a_mean(shards, request))
        if not is_sound and (problem := shards.problem()) and not grads.is_cleared_in_parts(shards):
            raise RuntimeError(problem)
        if request.index is not None and request.summary is None:
            grads.note_read()
        return answer

    def adopt_together(self, grads: ShardedGrads, indices: list[int]) -> None:
        """Take in the tensors assigned to these parameters, if every rank offers just the same.

        A rank that did so in a read of its own would go on to show and edit a gradient that has only its share.
        """
        tensors = [cast(torch.Tensor, grads.params[index].tensor.grad) for index in indices]
        offer = digest((indices, self.channel.size > 1 and checksum(list(map(local_tensor, tensors)), grads.comms)))
        self.read(
            grads, Read(grads.optimizer_id, indices[0], summary=Summary(NOTHING).to_text(), offer=offer), adopts=False
        )
        if self._was_read_by_all:
            ids = set(map(id, tensors))
            self.flush(adopts=lambda tensor: id(tensor) in ids, is_for_a_read=True)

    def shadow(self) -> Iterator[Request]:
        """Serve the other ranks until all have joined, and yield each of their requests. The caller takes the steps."""
        self.flush()
        request = Joined(is_last=True)
        while True:
            decision, shared = self._agree(request)
            for grads in shared.values():
                grads.forget_edits()
            if isinstance(decision.request, Joined):
                return
            request = Joined(is_last=False)
            self._serve(decision, shared)
            yield decision.request

    def _before_step(self) -> None:
        last = self.affinity.thread
        is_shared = self.affinity.has_stepped and last is not threading.current_thread() and last.is_alive()
        if is_shared and len(self._registered) > 1:
            warn(_THREADS)
        self.coordinator.report(self.affinity.step())
        if self.coordinator.progress.in_loop:
            self.coordinator.report(_STEP_IN_LOOP)

    def _enter_backward(self, grads: ShardedGrads, *, is_reached: bool) -> None:
        """Note the running backward pass, and open its reduction unless `grads` is inside no_sync()."""
        if (running := backward_id()) not in self._backward_ids:
            self._backward_ids.add(running)
            ctrl_c.forget()
            after_backward(self._backward_ended)
            self.scan()
            self._may_repeat |= len(self._backward_ids) > 1
        if self._reduction is None and grads.is_syncing and grads.is_attached:
            if self._read_ran_ahead and not any(each.log for each in self.grads):
                warn(_RAN_AHEAD, speaker=True)
            request = Reduce(self._expected(grads if is_reached else None), self._may_repeat, wide=self._wide())
            self._reduction = self._start_reduction(*self._await_grant(request))

    def _expected(self, first: ShardedGrads | None) -> list[str]:
        """The optimizers that this backward pass seems to reach. A wrong guess costs time or memory, nothing more."""

        def is_reached(grads: ShardedGrads) -> bool:
            due = list(grads.order.due)
            ends = (grads.params[index].tensor for index in due[:1] + due[-1:])
            return grads.optimizer_id in self._unexpected or any(map(will_get_gradient, ends))

        return [each.optimizer_id for each in self.grads if each is first or (each.is_syncing and is_reached(each))]

    def _wide(self) -> dict[str, str]:
        return {each.optimizer_id: hex(mask) for each in self.grads if (mask := each.widths.wide_mask(each.pending))}

    @outside_compiler
    def _backward_ended(self) -> None:
        with self.lock:
            self.passes += bool(self._backward_ids)
            self._backward_ids.clear()
            self._finish_reduction()
            for grads in self.grads:
                grads.loose.pass_ended()

    def _finish_reduction(self) -> None:
        if self._reduction is not None:
            for shortcut in self._shortcuts:
                shortcut.close()
            self._shortcuts.clear()
            senders = [grads for grads in self.grads if grads.is_syncing]
            self._reduction.finish(senders, expects_more=self._may_repeat)
            self._reduction = None
            guards.release_all()  # Weights that the pass did not use. Their gather came before this reduction.

    def _send_pending(self, lone: LoneRead | None = None) -> None:
        while any(grads.pending or grads.loose.is_pending for grads in self.grads):
            assigned = checksum_of_pending(self.grads, self._pending_since, self.channel.size)
            request = Reduce([], assigned=assigned, wide=self._wide())
            decision, shared = self._await_grant(request, at=self._pending_since, lone=lone)
            is_shared = cast(Reduce, decision.request).assigned is not None
            if is_shared and take_if_possible(list(shared.values()), self.channel.size, decision.joined):
                continue
            self._reduction = self._start_reduction(decision, shared)
            self._reduction.finish(self.grads, expects_more=self._may_repeat)
            self._reduction = None

    def _start_reduction(self, decision: Decision, shared: _Shared) -> Reduction:
        self.reductions += 1
        channel, request = self.channel, cast(Reduce, decision.request)
        self._may_repeat |= request.may_repeat
        for grads in shared.values():
            grads.note_reduction()
        with channel.abort_on_error(Reduce.call):
            return Reduction(channel, shared, request, decision.progress, self._watch)

    def _await_grant(
        self,
        request: Request,
        at: Progress | None = None,
        channel: Channel | None = None,
        lone: LoneRead | None = None,
        rider: Rider | None = None,
    ) -> tuple[Decision, _Shared]:
        while True:
            decision, shared = self._agree(request, at, channel, lone, rider)
            if decision.is_granted:
                return decision, shared
            if decision.request == RESCAN and isinstance(request, Read) and not request.is_scanned:
                self.scan(lambda _: False, is_for_a_read=True)
                request = dataclasses.replace(request, is_scanned=True)
            self._serve(decision, shared)

    def _agree(
        self,
        request: Request,
        at: Progress | None = None,
        channel: Channel | None = None,
        lone: LoneRead | None = None,
        rider: Rider | None = None,
    ) -> tuple[Decision, _Shared]:
        """Make a request, and then the edits that come before whichever request was chosen."""
        shared, channel = {grads.optimizer_id: grads for grads in self.grads}, channel or self.channel
        logs = {key: grads.log for key, grads in shared.items()}
        gives_up = None if lone is None or self.coordinator.fault else lone.is_stranded
        self._is_waiting, self._read_ran_ahead = lone is not None or not isinstance(request, Reduce), False
        try:
            decision = self.coordinator.agree(channel, request, logs, at, gives_up, rider)
        except GradientConflict:
            for grads in shared.values():
                to_the_end(grads.discard)
            raise
        finally:
            self._is_waiting = False
        for key in shared.keys() - decision.logs.keys():
            self.detach(shared.pop(key), _DROPPED)
        if is_left_to_the_reader(decision, shared):
            if decision.is_granted:
                raise Withdrawn
            return decision._replace(request=Barrier(Read.call)), shared
        with channel.abort_on_error("an edit of the gradient"):
            for key, grads in shared.items():
                grads.apply(decision.logs[key])
        return decision, shared

    def _serve(self, decision: Decision, shared: _Shared, powers: Any = None) -> Any:
        """Take part in a reduction with nothing to add, or in a read."""
        request = decision.request
        if isinstance(request, Reduce):
            self._start_reduction(decision, shared).finish([])
        elif isinstance(request, Read) and (grads := shared.get(request.optimizer_id)) is not None:
            self.norm_reads += request.index is None
            return answer_to(request, grads, powers)
        return None
