"""A cable that delays each direction, for kernels with no netem: `python delay_line.py DELAY_MS TAP TAP`.

It makes two tap devices, prints a line once they exist, and passes frames between them until its input ends, which
a pipe from its parent does however the parent dies. The devices go with it, even from other namespaces.
"""

from __future__ import annotations

import errno
import fcntl
import os
import select
import signal
import struct
import sys
import time
from collections import deque

# From <linux/if_tun.h>.
_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_IFF_TAP, _IFF_NO_PI, _IFF_VNET_HDR = 0x2, 0x1000, 0x4000
_TUN_F_CSUM, _TUN_F_TSO4, _TUN_F_TSO6, _TUN_F_TSO_ECN = 0x1, 0x2, 0x4, 0x8

_BUFFER_BYTES = 2**16 + 64  # the largest IP packet, and the virtio and Ethernet headers before it
_SMALL_BYTES = 2048
_BURST_FRAMES = 8  # A direction moves no more at a time, so that it can't make the other late.


class _Direction:
    """The frames on their way from one tap to the other. There is room for any number, so none is dropped."""

    def __init__(self, source: int, sink: int, delay_s: float) -> None:
        self.source, self._sink, self._delay_s = source, sink, delay_s
        self._frames: deque[tuple[float, bytes | bytearray, int]] = deque()  # when due, buffer, bytes in use
        self._spare: list[bytearray] = []  # Fresh memory for each frame would cost page faults.

    def next_due(self) -> float | None:
        return self._frames[0][0] if self._frames else None

    def take_in(self) -> None:
        for _ in range(_BURST_FRAMES):
            buffer = self._spare.pop() if self._spare else bytearray(_BUFFER_BYTES)
            try:
                size = os.readv(self.source, [buffer])
            except BlockingIOError:
                self._spare.append(buffer)
                return
            due = time.monotonic() + self._delay_s
            if size <= _SMALL_BYTES:  # Too small to tie up a whole buffer.
                self._frames.append((due, bytes(memoryview(buffer)[:size]), size))
                self._spare.append(buffer)
            else:
                self._frames.append((due, buffer, size))

    def deliver(self) -> None:
        for _ in range(_BURST_FRAMES):
            if not self._frames or self._frames[0][0] > time.monotonic():
                return
            _, buffer, size = self._frames.popleft()
            try:
                os.write(self._sink, memoryview(buffer)[:size])
            except OSError as error:
                if error.errno != errno.EIO:  # That end is down, as it is for a moment at the start.
                    raise
            if isinstance(buffer, bytearray):
                self._spare.append(buffer)


def _open_tap(name: str) -> int:
    """With these offloads the kernel neither cuts TCP's 64 kB packets to the MTU nor checksums them, as on a veth.

    It says what it left undone in a virtio header before each frame, and the other tap accepts that header as it is.
    """
    tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TAP | _IFF_NO_PI | _IFF_VNET_HDR))
    fcntl.ioctl(tap, _TUNSETOFFLOAD, _TUN_F_CSUM | _TUN_F_TSO4 | _TUN_F_TSO6 | _TUN_F_TSO_ECN)
    return tap


def _relay(first: int, second: int, delay_s: float, lifeline: int) -> None:
    directions = (_Direction(first, second, delay_s), _Direction(second, first, delay_s))
    while True:
        dues = [due for direction in directions if (due := direction.next_due()) is not None]
        wait_s = max(min(dues) - time.monotonic(), 0) if dues else None
        ready, _, _ = select.select([first, second, lifeline], [], [], wait_s)  # poll would round up to milliseconds.
        if lifeline in ready and not os.read(lifeline, 1):
            return
        for direction in directions:
            if direction.source in ready:
                direction.take_in()
            direction.deliver()


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches the parent too, and one traceback is enough.
    delay_ms, *names = sys.argv[1:]
    first, second = map(_open_tap, names)
    print("ready", flush=True)
    _relay(first, second, float(delay_ms) / 1000, sys.stdin.fileno())


if __name__ == "__main__":
    main()
