"""The fast path to one shard: stream sockets, which shared memory may spare the bulk."""

import contextlib
import os
import socket
import struct
import time
import weakref
from collections.abc import Callable
from typing import Any

from rowbank_proto import streams
from rowbank_proto.framing import Frame
from rowbank_proto.limits import MAX_FRAME_BYTES
from rowbank_proto.streams import INLINE, REPLY, REQUEST, STEP_CALLS, receive, send
from rowbank_proto.v1 import shard_pb2 as pb

from .buffers import BufferPool, SharedBuffer, buffer_of
from .transport import NoAnswer

_SILENT_SECONDS = 8
_PROBE_SECONDS = 2.0  # After each such silence, gRPC is asked whether the shard is still there.
_MOST_IDLE = 8
_FIRST_BYTES = 16 << 10  # A small reply is read with its head, in one system call.
_LEAST_SECONDS = 0.001  # A timeout of zero would mean "never block".


class _ShardSocket(socket.socket):
    """A connection, and the buffers that the shard has mapped for it.

    A `with` block ends it only if the block fails. After a failure or Ctrl-C, nobody knows where
    in a message the stream stands.
    """

    def __init__(self, family: int) -> None:
        self.mapped: dict[int, weakref.ref[SharedBuffer]] = {}
        self.last_call = ""  # Unless it was refused.
        self._pid = os.getpid()
        super().__init__(family)

    def end(self) -> None:
        """Closing alone would tell the shard nothing while a forked child has a copy."""
        with contextlib.suppress(OSError):
            if self._pid == os.getpid():
                self.shutdown(socket.SHUT_RDWR)
        self.close()

    def __exit__(self, *failure: Any) -> None:
        if (error := failure[1]) is not None:
            self.end()
            if isinstance(error, OSError):
                raise NoAnswer(error.strerror or str(error)) from None

    def __del__(self) -> None:
        self.end()


class StreamTransport:
    """Leads to one run of a shard, and carries the calls of a step. Any thread may use it."""

    def __init__(
        self,
        name: str,
        host: str,
        offer: pb.StreamOffer,
        token: str | None,
        timeout: float,
        probe: Callable[[float], None],
    ) -> None:
        """`name` is "shm" or "tcp". Raises NoAnswer if that cannot be had within `timeout`.

        `probe` raises NoAnswer, within the time it is given, if that run of the shard is gone.
        """
        self.name, self._offer, self._token, self.probe = name, offer, token, probe
        self._pool = BufferPool() if name == "shm" else None
        self._all: weakref.WeakSet[_ShardSocket] = weakref.WeakSet()
        self._idle: list[_ShardSocket] = []
        self._closed = False
        if self._pool and not (offer.socket and streams.HAS_SHARED_MEMORY):
            raise NoAnswer("it needs Linux at both ends")
        deadline, failure = time.monotonic() + timeout, NoAnswer()
        for family, address in self._addresses(host):
            self._family, self._address = family, address
            try:
                self._idle.append(self._connect(max(deadline - time.monotonic(), _LEAST_SECONDS)))
                return
            except NoAnswer as error:
                failure = error
        where = "its socket is not on this host" if self._pool else f"port {offer.port}"
        raise NoAnswer(f"{where} ({failure})")

    def allocate(self, size: int) -> memoryview | None:
        return self._pool.lend(size) if self._pool else None

    def begin(self, method: str, request: Frame, timeout: float, reply_size: int) -> "Attempt":
        """Send a request. Its reply needs no copying if it takes at most `reply_size` bytes."""
        try:
            stream = self._idle.pop()
        except IndexError:
            stream = self._connect(min(max(timeout, _LEAST_SECONDS), _SILENT_SECONDS))
        room = self.allocate(reply_size)
        own = buffer_of(request)
        # A frame may come from the pool of an earlier run of the shard, whose slots are not ours.
        own = own if own and self._pool and self._pool.holds(own) else None
        buffers, slots, files, attached = [], [INLINE, INLINE], [], 0
        with stream:
            for at, buffer in enumerate((own, buffer_of(room))):
                if buffer:
                    buffer.calls, slots[at] = buffer.calls + 1, buffer.slot
                    buffers.append(buffer)
                    if stream.mapped.get(buffer.slot, lambda: None)() is not buffer:
                        stream.mapped[buffer.slot] = weakref.ref(buffer)
                        files.append(buffer.file)
                        attached |= 1 << at
            head = REQUEST.pack(STEP_CALLS.index(method), *slots, attached, len(request))
            stream.settimeout(max(timeout, _LEAST_SECONDS))
            send(stream, head, b"" if own else request, files)
        attempt = Attempt(self, stream, buffers, request, room)
        if self._pool and (stream.last_call, method) == ("Stage", "Finish"):
            attempt.is_ahead = not own and len(request) <= streams.MOST_UNAWAITED_BYTES
        stream.last_call = method
        return attempt

    def close(self) -> None:
        """End the attempts that are under way."""
        self._closed, self._idle = True, []
        for stream in list(self._all):
            with contextlib.suppress(OSError):
                stream.shutdown(socket.SHUT_RDWR)

    def give_back(self, stream: _ShardSocket) -> None:
        if len(self._idle) < _MOST_IDLE:
            self._idle.append(stream)

    def _addresses(self, host: str) -> list[tuple[int, object]]:
        if self._pool:
            return [(socket.AF_UNIX, f"\0{self._offer.socket}")]
        try:
            found = socket.getaddrinfo(host.strip("[]"), self._offer.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise NoAnswer(f"cannot resolve {host}: {error}") from None
        return [(entry[0], entry[4]) for entry in found]

    def _connect(self, timeout: float) -> _ShardSocket:
        try:
            stream = _ShardSocket(self._family)
        except OSError as error:
            raise NoAnswer(str(error)) from None
        self._all.add(stream)
        with stream:
            if self._closed:
                raise NoAnswer("its connection was closed")
            streams.tune(stream, _SILENT_SECONDS)
            stream.settimeout(timeout)
            stream.connect(self._address)  # type: ignore[arg-type]
            if self._pool:
                peer = stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                if struct.unpack("3I", peer)[1] not in (self._offer.user, os.geteuid()):
                    raise NoAnswer("another user holds it")
            streams.greet(stream, self._offer.key, self._token)
        return stream


class Attempt:
    """A request that has been sent."""

    def __init__(
        self,
        transport: StreamTransport,
        stream: _ShardSocket,
        buffers: list[SharedBuffer],
        request: Frame,
        room: memoryview | None,
    ) -> None:
        self._transport, self._stream, self._buffers = transport, stream, buffers
        self._request, self._room = request, room  # Holding them keeps their buffers lent.
        self.is_ahead = False  # The shard takes it before any call that anyone makes from now on.

    def finish(self, timeout: float) -> Frame:
        """Read the reply, once. Raises the shard's own error, or NoAnswer."""
        stream, room, deadline = self._stream, self._room, time.monotonic() + timeout
        with stream:
            while True:
                left = max(deadline - time.monotonic(), _LEAST_SECONDS)
                stream.settimeout(min(left, _PROBE_SECONDS))
                try:
                    first = stream.recv(_FIRST_BYTES)
                    break
                except TimeoutError as error:
                    if error.errno or left <= _PROBE_SECONDS:
                        raise
                self._transport.probe(left - _PROBE_SECONDS)
            stream.settimeout(max(deadline - time.monotonic(), _LEAST_SECONDS))
            head, body = first[: REPLY.size], first[REPLY.size :]
            refused, slot, size = REPLY.unpack(receive(stream, REPLY.size, head))
            most, inline = (MAX_FRAME_BYTES, size) if slot == INLINE else (len(room or b""), 0)
            if size > most or len(body) > inline:
                raise NoAnswer("its reply was malformed")
            reply = room[:size] if room and slot != INLINE else receive(stream, size, body)
        for buffer in self._buffers:
            buffer.calls -= 1
        if refused:
            stream.last_call = ""
        self._transport.give_back(stream)
        if refused:
            raise streams.decode_error(reply)
        return reply
