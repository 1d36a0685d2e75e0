"""Changing an optimizer's state so that nobody ever uses it half changed."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch

from zerorng._compat.interrupts import undisturbed
from zerorng._grads.lifecycle import Lifecycle, Status
from zerorng.comm._control.channel import Channel
from zerorng.comm._streams import SideStream
from zerorng.optim._state_format import Entries

Plan = Callable[[], Callable[[], None]]


class StateChanges:
    """The count of one state's changes. Each is made whole, is not made, or leaves the optimizer broken."""

    def __init__(self, entries: Entries, device: torch.device, lifecycle: Lifecycle) -> None:
        self._entries, self._lifecycle = entries, lifecycle
        self.version = 0
        self._changed = threading.Condition()
        self._stream = SideStream(device)

    def make(self, channel: Channel, what: str, plan: Plan, cancel: Callable[[], None]) -> None:
        """Call `plan`, which allocates, and then the function that it returns, which writes.

        With one replica an exception leaves the change made or not made. Before the writes it means `cancel`, and
        dropping the state that the plan has added. After that the writes are called again, and must finish their work.
        """
        if channel.size > 1:
            with self.making(channel, what):
                plan()()
        else:
            undisturbed(self._make_alone, what, plan, cancel)

    def _make_alone(self, what: str, plan: Plan, cancel: Callable[[], None]) -> None:
        write, known = None, len(self._entries)
        with torch.inference_mode(False), torch.no_grad():
            try:
                write = plan()
                write()
            except BaseException as error:
                try:
                    (write or cancel)()
                except BaseException:
                    self._break(what, error)
                while write is None and len(self._entries) > known:
                    self._entries.popitem()
                raise

    def _break(self, what: str, error: BaseException) -> None:
        self._lifecycle.advance(
            Status.BROKEN,
            f"This optimizer failed during {what} with {error!r}, and is half updated. It will neither step nor "
            "save. Build a new one, and load the last checkpoint.",
        )

    @contextlib.contextmanager
    def making(self, channel: Channel, what: str) -> Iterator[None]:
        """A stretch whose failure leaves the state half changed, so that it must never be used or saved."""
        try:
            with channel.abort_on_error(what), torch.inference_mode(False), torch.no_grad():
                yield
        except BaseException as error:
            self._break(what, error)
            raise
        finally:
            with self._changed:
                self._stream.wait_for_current()
                self.version += 1
                self._changed.notify_all()

    @contextlib.contextmanager
    def reading(self, version: int, timeout_s: float) -> Iterator[SideStream]:
        """For another thread: wait until the state has that version, and enter a stream that is ordered after it."""
        with self._changed:
            self._changed.wait_for(lambda: self.version >= version, timeout_s)
            if self.version != version:
                raise RuntimeError(f"its state has changed {self.version} times, and the asking rank's {version} times")
            with self._stream:
                yield self._stream
