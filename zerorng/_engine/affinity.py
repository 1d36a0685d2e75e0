"""Telling apart the optimizers of different threads, in a job of one replica."""

import threading
from collections.abc import Collection
from threading import Thread

DOUBT = (
    "zerorng can't tell which thread's microbatches() loop made this gradient, so it does not know what to divide it "
    "by. Build each optimizer in the thread that trains it. The gradient has been discarded."
)


class Affinity:
    """The thread that trains an optimizer: the last one to build or step it.

    A loop over micro-batches takes in the optimizers of its own thread when it starts, and any other once it gives it
    a gradient. Autograd may deliver that in a thread of its own, so the loop must sometimes be guessed. The step shows
    who the trainer really is, and raises if the guess was wrong.
    """

    def __init__(self) -> None:
        self.thread = threading.current_thread()
        self.has_stepped = False
        self._guessed: set[Thread] = set()
        self._passed_over: set[Thread] = set()

    def choose_loop(self, looping: Collection[Thread], idle: Collection[Thread]) -> Thread | None:
        """The thread whose loop is making a gradient, or None. `idle` are the `looping` ones that own none."""
        current = threading.current_thread()
        if current in looping:
            return current
        chosen = None
        if current is not self.thread:
            chosen = self.thread if self.thread in looping else next(iter(idle), None)
            self._guessed |= {chosen} if chosen else set()
        self._passed_over |= set(looping) - {chosen}
        return chosen

    def note_guess(self, thread: Thread, *, is_its: bool) -> None:
        """Note that gradients which the program has assigned were, or were not, taken for that thread's loop's."""
        (self._guessed if is_its else self._passed_over).add(thread)

    def step(self) -> str | None:
        """Note that this thread steps. Returns a fault if that shows a guess to have been wrong."""
        self.thread, self.has_stepped = threading.current_thread(), True
        was_wrong = self.thread in self._passed_over or self._guessed - {self.thread}
        self._guessed, self._passed_over = set(), set()
        return DOUBT if was_wrong else None
