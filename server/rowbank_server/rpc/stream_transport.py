"""Carrying the calls of a step over stream sockets, with or without shared memory.

Each connection has a thread that reads a call, does its work and answers it. It holds the shard's
lock only for the work, so a client that stalls holds up nobody else.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import secrets
import socket
import threading
import time
import weakref

from rowbank_proto import errors, memfd, streams
from rowbank_proto.framing import Frame
from rowbank_proto.limits import MAX_FRAME_BYTES, MAX_STREAMS
from rowbank_proto.streams import INLINE, REPLY, REQUEST, STREAM_CALLS, receive, receive_into, send
from rowbank_proto.v1 import shard_pb2 as pb

from .ports import as_grpc_listens, resolve
from .service import Service

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.restype = ctypes.c_void_p
_HANDSHAKE_SECONDS = 2.0
_STALL_SECONDS = 60  # In the middle of a message. Between calls a client may be silent for ever.


class Streams:
    """The listening sockets. `offer` tells clients of them, in the reply to Hello."""

    def __init__(self, service: Service, host: str, port: int) -> None:
        self._service, self._places = service, threading.Semaphore(MAX_STREAMS)
        self.offer = pb.StreamOffer(key=secrets.token_bytes(32), user=os.geteuid())
        self._listeners: list[socket.socket] = []
        failures = []
        for family, address in dict.fromkeys(resolve(as_grpc_listens(host), port)):
            own = (address[0], self.offer.port or port, *address[2:])
            both = own[0] == "::" and socket.has_dualstack_ipv6()
            try:
                self._listeners.append(
                    socket.create_server(own, family=family, dualstack_ipv6=both)
                )
                self.offer.port = self._listeners[-1].getsockname()[1]
            except OSError as error:
                failures.append(error.errno or errno.EINVAL)
        if not self._listeners:
            cause = os.strerror(failures[0])
            raise errors.InvalidInput(f"cannot listen on {host}:{port} for --stream-port: {cause}")
        if streams.HAS_SHARED_MEMORY:
            # An abstract name, like the memory itself, ends with its process and leaves no file.
            self.offer.socket = f"rowbank-{secrets.token_hex(12)}"
            self._listeners.append(socket.socket(socket.AF_UNIX))
            self._listeners[-1].bind(f"\0{self.offer.socket}")
        for listener in self._listeners:
            listener.listen(MAX_STREAMS)
            threading.Thread(target=self._accept, args=[listener], daemon=True).start()

    def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                stream = listener.accept()[0]
            except OSError:  # Such as too many open files.
                time.sleep(0.1)
                continue
            if self._places.acquire(blocking=False):
                with contextlib.suppress(RuntimeError):  # There may be no thread to be had.
                    threading.Thread(target=self._serve, args=[stream], daemon=True).start()
                    continue
                self._places.release()
            stream.close()

    def _serve(self, stream: socket.socket) -> None:
        try:
            with stream, contextlib.suppress(OSError, MemoryError):
                try:
                    caller = _Caller(self._service, stream, self.offer.key)
                    while True:
                        caller.serve_one()
                except errors.Error as error:
                    _send_error(stream, error)
        finally:
            self._service.commits.forget(stream)
            self._places.release()


class _Caller:
    """One connection. Whatever it does wrong outside a call ends it."""

    def __init__(self, service: Service, stream: socket.socket, key: bytes) -> None:
        self._service, self._stream = service, stream
        self._transport = "shm" if stream.family == socket.AF_UNIX else "tcp"
        self._buffers: dict[int, memoryview] = {}
        if self._transport == "shm":
            # Otherwise this thread, when woken, may take the core of a client that has yet to
            # write to its other shards.
            with contextlib.suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        streams.tune(stream, _STALL_SECONDS)
        deadline = time.monotonic() + _HANDSHAKE_SECONDS
        send(stream, streams.proof(key, _receive_by(stream, streams.NONCE_BYTES, deadline)))
        (size,) = streams.LENGTH.unpack(_receive_by(stream, streams.LENGTH.size, deadline))
        self._authorization = _receive_by(stream, size, deadline).decode(errors="replace") or None
        service.access.may_write(self._authorization)
        send(stream, REPLY.pack(False, INLINE, 0))
        stream.settimeout(_STALL_SECONDS)

    def serve_one(self) -> None:
        method, data, slot = self._read()
        if method == "Follow":  # An error ends the connection.
            member = self._service.member_for_peer(self._authorization)
            member.answer(method, bytes(data), self._send_file)
            return
        room, lent, commits = self._buffers.get(slot, memoryview(b"")), [], self._service.commits

        def allocate(size: int) -> memoryview | None:
            if size > len(room):
                return self._service.pinned(size)
            if shard := self._service.shard:
                shard.kernels.pin(room)
            lent.append(room[:size])
            return lent[-1]

        try:
            reply = self._service.serve_here(
                self._transport, method, data, self._authorization, allocate
            )
        except Exception as error:
            commits.forget(self._stream)
            _send_error(self._stream, error)
        else:
            commits.forget(self._stream)
            if method == "Stage" and self._transport == "shm":
                commits.expect(self._stream)
            shared = bool(lent) and reply is lent[-1]
            head = REPLY.pack(False, slot if shared else INLINE, len(reply))
            send(self._stream, head, b"" if shared else reply)
        if method == "Finish":
            os.sched_yield()  # A trainer on this core may have more to send before the update.
        self._service.tidy()

    def _send_file(self, fd: int, size: int, offset: int) -> None:
        send(self._stream, REPLY.pack(False, INLINE, size))
        if size:  # Zero would mean all of the file.
            self._stream.sendfile(os.fdopen(fd, "rb", 0, closefd=False), offset, size)

    def _read(self) -> tuple[str, Frame, int]:
        head, files, flags = self._await_head()
        try:
            if flags & socket.MSG_CTRUNC:  # The client sends them again, on a new connection.
                raise OSError(errno.EMFILE, "Linux has dropped the files of a request")
            head = receive(self._stream, REQUEST.size, head)
            call, slot, reply_slot, attached, size = REQUEST.unpack(head)
            if attached or files:
                slots = [own for at, own in enumerate((slot, reply_slot)) if attached >> at & 1]
                if len(slots) != len(files) or max(slots, default=0) >= streams.SLOTS:
                    raise errors.InvalidInput("the files do not match the slots that they are for")
                self._buffers.update(zip(slots, map(_mapped, files)))
        finally:
            for file in files:
                os.close(file)
        if size > MAX_FRAME_BYTES:
            raise errors.LimitExceeded(f"a message of {size} bytes is larger than max allowed")
        buffer = self._buffers.get(slot, b"")
        if call >= len(STREAM_CALLS) or (slot != INLINE and size > len(buffer)):
            raise errors.InvalidInput("the stream names a call or a buffer that does not exist")
        if slot == INLINE:
            into = self._service.pinned(size) if STREAM_CALLS[call] == "Stage" else None
            data = receive_into(self._stream, into) if into else receive(self._stream, size)
            return STREAM_CALLS[call], data, reply_slot
        return STREAM_CALLS[call], buffer[:size], reply_slot

    def _await_head(self) -> tuple[bytes, list[int], int]:
        """The first bytes of the next request, the files that came with them, and the flags."""
        while True:
            try:
                self._service.commits.look_at_next_call(self._stream)
                return socket.recv_fds(self._stream, REQUEST.size, 2)[:3]
            except TimeoutError as error:
                if error.errno:  # TCP has given up on the client, which is not merely idle.
                    raise


def _send_error(stream: socket.socket, error: Exception) -> None:
    body = streams.encode_error(error)
    send(stream, REPLY.pack(True, INLINE, len(body)), body)


def _receive_by(stream: socket.socket, size: int, deadline: float) -> bytes:
    """Unlike a timeout, a deadline also ends a stranger who sends a byte now and then."""
    data = b""
    while len(data) < size:
        if (left := deadline - time.monotonic()) > 0:
            stream.settimeout(left)
        if left <= 0 or not (more := stream.recv(size - len(data))):
            raise TimeoutError
        data += more
    return data


def _map(file: int, size: int) -> memoryview:
    """Python's own mmap would keep a file open for each buffer, and RocksDB needs those."""
    length, access = ctypes.c_size_t(size), mmap.PROT_READ | mmap.PROT_WRITE
    address = _LIBC.mmap(None, length, access, mmap.MAP_SHARED, file, ctypes.c_long(0))
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), "mmap failed")
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, _LIBC.munmap, ctypes.c_void_p(address), length).atexit = False
    return memoryview(memory).cast("B")


def _mapped(file: int) -> memoryview:
    """Only plain memory that cannot shrink is mapped. Touching any other could kill the shard."""
    try:
        sealed = fcntl.fcntl(file, memfd.GET_SEALS) & memfd.SEAL_SHRINK
        with open(memfd.create()) as own:
            found, plain = os.fstat(file), os.fstat(own.fileno())
        if sealed and found.st_dev == plain.st_dev and 0 < found.st_size <= 2 * MAX_FRAME_BYTES:
            return _map(file, found.st_size)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EPERM, errno.EACCES):
            raise
    raise errors.InvalidInput("a shared buffer must be a writable memfd, sealed against shrinking")
