"""One rank's end of the control connections, and the thread that listens to them."""

import contextlib
import multiprocessing.util
import os
import selectors
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from zerorng._compat import ctrl_c
from zerorng._compat.callers import program_line
from zerorng._compat.exits import exit_error, watch_exit_calls
from zerorng._errors import PeerError, PeerTimeoutError
from zerorng._messages import logger, name_ranks
from zerorng.comm._control import wire
from zerorng.comm._control.roll_call import ROLL_CALL_S, RollCall, describe_lateness
from zerorng.comm._control.rounds import ROOT as ROOT
from zerorng.comm._control.rounds import Rounds, branches

POLL_S = 0.1
PATIENCE_S = 45.0  # A wait that lasts longer is reported, and goes on.
_FIRST_POLL_S = 0.005
_LEAVING_S = 10.0  # A rank that may give up waits this long before a peer's exit fails it.
_SEND_S = 60.0
_AFTER_A_DEATH = "See its own output for the cause, then restart the job from its last checkpoint."
_FORKED = (
    "This process is a forked child of rank {}, and has none of its connections to the other ranks. Make this call in "
    "the parent: for example, take optimizer.state_dict() before the fork, and let the child write it."
)

# Events besides messages: any rank has failed; the program is ending without an error; the endpoint is about to
# close, and is closing.
FAILURE, EXIT, CLOSING, CLOSE = "failure", "exit", "closing", "close"


def stopped(who: str, what: str, error: str) -> str:
    """What peers are told of ranks that have raised, and are still alive."""
    return (
        f"{who} stopped during {what} with {error}, so the ranks are out of step. Restart from the last checkpoint, "
        "or build a new optimizer on every rank and load it."
    )


class Endpoint:
    """One rank's control connections to a set of ranks, with all their state: the inbox, the failure, who has left.

    Its thread listens whatever the main thread is doing. It queues data, and deals with a peer's death and with the
    roll call after a long wait. Every message is `[kind, *arguments]`, and a kind that `_handle` does not know goes to
    a subscriber. The root posts to itself as to any other rank. Failure is final, but after one that leaves every rank
    alive they can `regroup`, and then connect anew.
    """

    def __init__(
        self, ranks: tuple[int, ...], rank: int, token: str, connections: dict[int, wire.Connection], timeout_s: float
    ) -> None:
        self.ranks, self.rank, self.group_rank = ranks, rank, ranks.index(rank)
        self.token, self.default_timeout_s = token, timeout_s
        self.closed = self.is_exiting = self.root_is_gone = False
        self.has_lost_a_rank = False  # The failure is that some rank has died or ended.
        self._connections = connections  # by group rank; those within a branch carry only rounds
        self._others = range(1, len(ranks)) if self.group_rank == ROOT else range(1)
        self._changed = threading.Condition()  # Notified after every message but those that leave a round incomplete.
        self._rounds = Rounds(self.group_rank, len(ranks), branches(len(ranks)), self._send)
        self._left: dict[int, int] = {}  # with the rounds that each had done
        self._waits: list[str] = []  # of all threads
        self._unfinished: str | None = None
        self._roll_call = RollCall(ranks)
        self._failure: tuple[str, bool] | None = None
        self._is_beyond_repair = False  # Some rank has died, ended or fallen silent.
        self._regrouping: set[int] = set()  # at the root
        self._pid = os.getpid()
        self._subscribers: dict[str, list[Callable[..., object]]] = defaultdict(list)
        self._thread = threading.Thread(target=self._listen, name="zerorng-control", daemon=True)
        if connections:
            self._alarm, self._bell = map(wire.track, socket.socketpair())
            self._thread.start()
            watch_exit_calls()
            # Unlike atexit, this also runs in a child of multiprocessing, and never in a forked DataLoader worker.
            self.subscribe(CLOSE, multiprocessing.util.Finalize(None, self._exit, exitpriority=0).cancel)

    @property
    def failed(self) -> bool:
        return self._failure is not None

    def subscribe(self, event: str, react: Callable[..., object]) -> None:
        """Call `react` once at each such event or kind of message. Only at the last three events may it wait."""
        if react not in self._subscribers[event]:
            self._subscribers[event].append(react)

    def set_unfinished(self, what: str | None) -> None:
        """Name an exchange that peers would wait on for ever if this rank's program ended now."""
        self._unfinished = what

    def post(self, group_rank: int, *message: Any) -> None:
        """Send to one rank. A broken connection is left for the listening thread to report."""
        self._send([group_rank], list(message))

    def tell_others(self, *message: Any) -> None:
        """Send from the root to every other rank, or from another to the root."""
        self._send(self._others, list(message))

    def say_goodbye(self) -> None:
        """Tell the peers that this rank will take part in no more rounds."""
        self.tell_others("leaving", self._rounds.done)

    def submit(self, value: Any) -> None:
        """Send this rank's value for the next round. The root's is its answer, and goes to all."""
        with self._changed:
            self._rounds.submit(value)

    def receive(self, what: str, timeout_s: float, gives_up: Callable[[], bool] | None) -> list[Any]:
        """The next round's values: at the root every other rank's, and elsewhere the root's answer.

        Once it `gives_up`, the root returns nothing. Another rank asks the root for its own value back, and gets either
        None or, if the root has used that already, the answer.
        """
        rounds, received = self._rounds, list[Any]()
        pause_s = _FIRST_POLL_S if gives_up else POLL_S
        lenient_until = time.monotonic() + (_LEAVING_S if gives_up else 0)

        def all_here() -> bool:
            if not received and rounds.is_complete:
                received.extend(rounds.take())
            if not received and self._left and time.monotonic() >= lenient_until:
                self._fail_if_left(what)
            return bool(received)

        def poll(_: float) -> bool:
            nonlocal gives_up, pause_s
            if self.pause(all_here, pause_s):
                return True
            pause_s = min(2 * pause_s, POLL_S)
            if gives_up is None or self.failed or not gives_up():
                return False
            gives_up = None
            if self.group_rank != ROOT:
                with self._changed:
                    rounds.withdraw()
            return self.group_rank == ROOT

        self.wait(poll, what, timeout_s)
        return received

    def ignore(self) -> None:
        """Drop what the next `receive` would give, without waiting for it."""
        with self._changed:
            self._rounds.ignore()

    @property
    def is_waiting(self) -> bool:
        """Whether some thread is in `wait`."""
        return bool(self._waits)

    def pause(self, condition: Callable[[], bool], seconds: float) -> bool:
        """Block until a message makes `condition` true, a rank fails or the time is up. Returns the condition."""
        with self._changed:
            self._changed.wait_for(lambda: condition() or self.failed, seconds)
            return condition()

    def wait(self, poll: Callable[[float], bool], what: str, timeout_s: float) -> None:
        """Call `poll(seconds it may block)` until it is true. Raise when a peer fails, or at the timeout."""
        start, patience_s = time.monotonic(), PATIENCE_S
        self._waits.append(what)
        try:
            while not poll(POLL_S):
                self.check()
                ctrl_c.raise_if_pressed()
                if (waited_s := time.monotonic() - start) > timeout_s:
                    self._blame(f"Rank {self.rank} waited {timeout_s:g} s for {what}.")
                if waited_s > patience_s and not threading.current_thread().name.startswith("zerorng-"):
                    self._call_the_roll(
                        "stall", f"Rank {self.rank} has been waiting {patience_s:g} s for {what}.", what
                    )
                    patience_s = timeout_s
        finally:
            self._waits.remove(what)

    def fail(self, message: str, timed_out: bool = False, is_mendable: bool = False) -> None:
        """Record the first failure, and pass it on."""
        with self._changed:
            if not is_mendable:
                self._give_up_repair()
            if self._failure is None:
                self._failure, self.has_lost_a_rank = (message, timed_out), not timed_out and not is_mendable
                self.tell_others("failed", message, timed_out, is_mendable)
                self._publish(FAILURE)
                self._changed.notify_all()

    def abort(self, what: str, error: BaseException) -> None:
        """Tell the peers, if there are any, that this rank won't finish `what`."""
        if len(self.ranks) > 1:
            self.fail(stopped(f"Rank {self.rank}", what, repr(error)), is_mendable=True)

    def regroup(self, timeout_s: float) -> None:
        """After a failure, wait until every rank has come here or closed its own endpoint, and close this one.

        It stays failed if some rank will never come. Meeting through the store alone could not tell that.
        """

        def are_all_here() -> bool:
            if self.group_rank != ROOT:
                return ROOT in self._left
            return len(self._regrouping | self._left.keys()) == len(self.ranks)

        self.post(ROOT, "regroup")
        with self._changed:
            if not self._changed.wait_for(lambda: self._is_beyond_repair or are_all_here(), timeout_s):
                self._give_up_repair()
        if not self._is_beyond_repair:
            self.close()

    @property
    def failure(self) -> str:
        return "" if self._failure is None else self._failure[0]

    def require_own_process(self) -> None:
        if self._connections and os.getpid() != self._pid:
            raise RuntimeError(_FORKED.format(self.rank))

    def check(self) -> None:
        """Raise if any rank has failed."""
        if self._failure is not None:
            message, timed_out = self._failure
            raise (PeerTimeoutError if timed_out else PeerError)(message)

    def explain(self, error: Exception) -> None:
        """Raise the failure behind a transport's error, if news of one arrives soon."""
        self.pause(lambda: False, 2.0)
        try:
            self.check()
        except PeerError as failure:
            raise failure from error

    def close(self) -> None:
        """Release the sockets and the thread. Peers that still wait for this rank raise."""
        if self.closed:
            return
        self._publish(CLOSING)
        self.closed = True
        self.say_goodbye()
        self._publish(CLOSE)
        self._subscribers.clear()  # They refer back to this, and would keep their memory until a collection.
        if self._connections:
            self._bell.close()
            self._thread.join()
            self._alarm.close()
        for connection in self._connections.values():
            connection.close()
        self._failure = self._failure or ("This rank has closed its connection to the others.", False)

    def _exit(self) -> None:
        with self._changed:
            self._give_up_repair()
        if (error := exit_error()) is not None:
            self.fail(f"The program of rank {self.rank} has ended with {error!r}. Restart from the last checkpoint.")
        elif self._unfinished is not None:
            self.fail(f"The program of rank {self.rank} has ended during {self._unfinished}. {_AFTER_A_DEATH}")
        else:
            self.is_exiting = True
            self._publish(EXIT)
        self.close()

    def _give_up_repair(self) -> None:
        if not self._is_beyond_repair:
            self._is_beyond_repair = True
            self.tell_others("beyond repair")

    def _fail_if_left(self, what: str) -> None:
        if gone := [self.ranks[sender] for sender, done in self._left.items() if self._rounds.is_missed(done)]:
            self.fail(
                f"The program has ended on {name_ranks(gone)} while others wait for {what}. Make the same "
                "calls on every rank; if data runs out early on some, train inside `with zerorng.join():`."
            )

    def _call_the_roll(self, *message: Any) -> None:
        """Have the root ask where every rank is, and then act on `message`."""
        self.post(ROOT, "roll_call")
        self.pause(lambda: self._roll_call.is_complete, ROLL_CALL_S)
        self.post(ROOT, *message)

    def _blame(self, complaint: str) -> None:
        """Find out who is late, tell everyone, and raise."""
        self._call_the_roll("blame", complaint)
        self.pause(lambda: False, ROLL_CALL_S)
        self.fail(describe_lateness(complaint, [], [self.ranks[ROOT]]), timed_out=True)
        self.check()

    def _publish(self, event: str, *arguments: Any) -> None:
        for react in self._subscribers[event]:
            react(*arguments)

    def _send(self, group_ranks: Sequence[int], message: list[Any]) -> None:
        frame = wire.encode(message)
        for group_rank in group_ranks:
            if group_rank != self.group_rank:
                with contextlib.suppress(OSError):
                    self._connections[group_rank].send(frame)
        if self.group_rank in group_ranks:  # Last, since this rank may close as soon as it has its answer.
            self._handle(self.group_rank, message)

    def _listen(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._alarm, selectors.EVENT_READ)
            for group_rank, connection in self._connections.items():
                connection.socket.settimeout(_SEND_S)
                selector.register(connection.socket, selectors.EVENT_READ, group_rank)
            while True:
                for key, _ in selector.select():
                    if key.data is None:
                        return
                    try:
                        messages = self._connections[key.data].receive_ready()
                    except OSError:
                        selector.unregister(key.fileobj)
                        messages = [["gone"]]
                    for message in messages:
                        self._handle(key.data, message)

    def _handle(self, sender: int, message: list[Any]) -> None:
        with self._changed:
            if self._rounds.handle(sender, message):
                if self._rounds.is_complete:
                    self._changed.notify_all()
                return
            match message:
                case ["failed", *failure]:
                    self.fail(*failure)
                case ["beyond repair"]:
                    self._give_up_repair()
                case ["regroup"]:
                    self._regrouping.add(sender)
                case ["leaving", done]:
                    self._left[sender] = done
                case ["gone"] if sender in self._others:
                    self.root_is_gone |= sender == ROOT
                    if sender not in self._left:
                        self.fail(f"The process of rank {self.ranks[sender]} died. {_AFTER_A_DEATH}")
                case ["roll_call"] if self._roll_call.start():
                    self.tell_others("where")
                    self.post(ROOT, "where")
                case ["where"]:
                    self.post(ROOT, "here", next(iter(self._waits[-1:]), None), program_line())
                case ["here", waiting_for, line]:
                    self._roll_call.note(sender, waiting_for, line)
                case ["stall", complaint, what]:
                    if warning := self._roll_call.stall(sender, complaint, what):
                        logger.warning(warning)
                case ["blame", complaint]:
                    self.fail(self._roll_call.timeout(complaint), timed_out=True)
                case [kind, *arguments]:
                    self._publish(kind, sender, *arguments)
            self._changed.notify_all()
