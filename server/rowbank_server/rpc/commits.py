"""Keeping other calls behind a commit that a trainer on this host has sent and not waited for.

What is sent on a Unix socket is at the other end as soon as the sender goes on. So a call that was
made after that can see the commit there, even if no thread has read it yet.
"""

import select
import socket
import threading

from rowbank_proto.streams import INLINE, MOST_UNAWAITED_BYTES, REQUEST, STEP_CALLS


def _events(stream: socket.socket) -> int:
    poll = select.poll()
    try:
        poll.register(stream, select.POLLIN | select.POLLOUT)
    except ValueError:  # Its thread has just closed it.
        return 0
    return sum(events for _, events in poll.poll(0))


class _Expected:
    def __init__(self) -> None:
        self.has_arrived = False
        self.is_over = threading.Event()


class Commits:
    """Others wait only for the shard's own work, and never for anything that a client must do."""

    def __init__(self) -> None:
        self._expected: dict[socket.socket, _Expected] = {}

    def expect(self, stream: socket.socket) -> None:
        """Call this before answering a Stage."""
        if _events(stream) == select.POLLOUT:  # Otherwise the client is not reading its replies.
            self._expected[stream] = _Expected()

    def look_at_next_call(self, stream: socket.socket) -> None:
        """If a commit is expected, wait for the next call, and note if it is a whole Finish."""
        if stream not in self._expected:
            return
        data = stream.recv(REQUEST.size + MOST_UNAWAITED_BYTES, socket.MSG_PEEK)
        finish = STEP_CALLS.index("Finish")
        if len(data) >= REQUEST.size:
            call, slot, _, attached, size = REQUEST.unpack_from(data)
            if (call, slot, attached) == (finish, INLINE, 0) and len(data) >= REQUEST.size + size:
                self._expected[stream].has_arrived = True
                return
        self.forget(stream)

    def forget(self, stream: socket.socket) -> None:
        """Call this before answering the next call, or when the stream ends."""
        if expected := self._expected.pop(stream, None):
            expected.is_over.set()

    def let_pass(self) -> None:
        """Wait until the shard has taken the commits that were sent by now. Hold no lock."""
        for stream, expected in self._expected.copy().items():
            # In this order, since a stream's thread notes the arrival before it reads the bytes.
            if _events(stream) & select.POLLIN or expected.has_arrived:
                expected.is_over.wait()
