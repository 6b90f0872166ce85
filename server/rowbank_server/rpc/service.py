"""What every call passes through, whatever carried it: tokens, limits and waiting for ranks."""

import asyncio
import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Any

import numpy as np

from rowbank_proto import errors, limits
from rowbank_proto.calls import CALLS, WRITES
from rowbank_proto.framing import Allocate, Frame, blank_bytes, unframe
from rowbank_proto.specs import check_name, check_protocol
from rowbank_proto.v1 import shard_pb2 as pb

from ..calls.slices import Unfinished
from ..faults import Broken
from ..recovery.progress import Progress
from .access import Access
from .commits import Commits
from .heartbeats import Ranks
from .metrics import Metrics
from .worker import Worker

if TYPE_CHECKING:
    from ..pair.member import Member
    from ..shard.handlers import Shard

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0  # A call waits this long for other ranks; then the client asks again.
_LEAST_PINNED, _MOST_PINNED = 16 << 10, 64 << 20
_NO_PAYLOAD = memoryview(b"")


class Service:
    def __init__(
        self,
        info: pb.ShardInfo,
        access: Access,
        metrics: Metrics,
        recovery: Progress,
        fail: Callable[[str], None],
    ) -> None:
        """`fail` stops the server with a message, from any thread."""
        self.shard: Shard | None = None  # It is None until recovery is over.
        self.member: Member | None = None  # If the server is one of a pair.
        self._worker = Worker(self.tidy)
        self.info, self._recovery = info, recovery
        self.broken = False
        self.access, self._metrics, self._fail = access, metrics, fail
        self._working = threading.Lock()  # Held for all table work, on whichever thread.
        self._counting = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._ranks, self.commits = Ranks(), Commits()
        self._calls = self._call_bytes = 0
        self._progress: dict[str, asyncio.Event] = {}  # By namespace, while ranks wait in it.

    async def run(self, work: Callable[..., Any], *args: Any) -> Any:
        """Run a function on the worker thread, and return its result."""
        self._loop = asyncio.get_running_loop()
        return await self._worker.submit(functools.partial(self.locked, work, *args))

    def tidy(self) -> None:
        """Do the upkeep that cannot wait. Call this once a reply is on its way."""
        self._metrics.count_calls()
        try:
            self.locked(lambda: self._open_shard().do_urgent())
        except errors.Error:
            return  # The shard is starting or stopping.
        except Exception:
            log.exception("upkeep failed")

    def _open_shard(self) -> "Shard":
        if (shard := self.shard) is None:
            raise self._recovery.refusal()
        return shard

    def locked(self, work: Callable[..., Any], *args: Any) -> Any:
        """Run a function on this thread, under the shard's lock."""
        with self._working:
            return self._judge(self._watch_device, work, *args)

    def _watch_device(self, work: Callable[..., Any], *args: Any) -> Any:
        try:
            return work(*args)
        except Exception:
            if shard := self.shard:
                shard.device.check()
            raise

    def pinned(self, size: int) -> memoryview | None:
        """Memory that the shard's GPU copies to and from directly, or None if it is no use."""
        shard = self.shard
        if shard is None or shard.kernels.is_host or not _LEAST_PINNED <= size <= _MOST_PINNED:
            return None
        with contextlib.suppress(MemoryError, RuntimeError):  # The call itself will meet it.
            return shard.kernels.host_empty((size + 3) // 4).view("u1")[:size].data
        return None

    def _judge(self, work: Callable[..., Any], *args: Any) -> Any:
        """Decide what a failure of table work means: a refusal, a retry, or the shard's end."""
        if self.broken:
            raise errors.Busy("the shard is stopping")
        try:
            return work(*args)
        except MemoryError as error:
            log.error("a call ran out of memory, and changed nothing: %s", error)
            raise errors.Busy(f"the shard ran out of memory: {error}") from None
        except BaseException as error:
            if isinstance(error, Exception) and not isinstance(error, Broken):
                raise
            cause = str(error) if isinstance(error, Broken) else repr(error)
            self.broken = True
            self._fail(f"a change failed half-way: {cause}")
            # The change may be in the log, and so take effect on restart. It is not a refusal.
            raise errors.Busy(f"the shard is stopping after a failure: {cause}") from None

    async def serve(self, method: str, data: bytes, authorization: str | None) -> bytes:
        """Answer a call from the event loop, or raise the error to send back."""
        started = time.perf_counter()
        try:
            answer = await self._answer(method, data, self._authorize(method, authorization))
            reply = answer if isinstance(answer, bytes) else answer.SerializeToString()
        except Exception as error:
            self._count("grpc", method, started, data, error)
            raise
        else:
            self._count("grpc", method, started, data, reply)
        finally:
            self._metrics.count_calls()  # Not every such call is followed by `tidy`.
        return reply

    def serve_here(
        self,
        transport: str,
        method: str,
        data: Frame,
        authorization: str | None,
        allocate: Allocate,
    ) -> Frame:
        """The same for a call of a step, worked on the caller's own thread to spare hand-offs."""
        started = time.perf_counter()
        try:
            self._authorize(method, authorization)
            reply = self._answer_here(transport, method, data, allocate)
        except Exception as error:
            self._count(transport, method, started, data, error)
            raise
        self._count(transport, method, started, data, reply)
        return reply

    def member_for_peer(self, authorization: str | None) -> "Member":
        if not (self.access.may_write(authorization) and self.member):
            raise errors.AccessDenied("only a pair's servers, with the read-write token, call this")
        return self.member

    def _answer_here(self, transport: str, method: str, data: Frame, allocate: Allocate) -> Frame:
        self._admit(len(data))
        try:
            # A client could change its memory after the checks, and steps keep their bytes.
            if transport == "shm" and isinstance(data, memoryview):
                data = self._own_copy(method, data)
            request, payload = unframe(CALLS[method].request, data)
            reply = self._take_turn(method, request, payload, data, allocate)
            while isinstance(reply, Unfinished):
                self._judge(reply.outside)
                reply = self.locked(self._resume, reply)
        finally:
            self._called(len(data))
        if method == "Lookup":
            return reply
        if self.member and (confirmation := self.member.leading().confirmation()):
            confirmation.result()
        return self._meet_ranks(method, request, reply).SerializeToString()

    def _count(
        self, transport: str, method: str, started: float, data: Frame, answer: Frame | Exception
    ) -> None:
        outcome, seconds = "ok", time.perf_counter() - started
        if isinstance(answer, errors.Error):
            outcome = type(answer).__name__
        elif isinstance(answer, Exception):
            outcome = "internal"
            log.error("%s failed", method, exc_info=answer)
        sent = 0 if isinstance(answer, Exception) else len(answer)
        self._metrics.call(transport, method, outcome, seconds, len(data), sent)

    def _own_copy(self, method: str, data: memoryview) -> Frame:
        if len(data) < _LEAST_PINNED:
            return bytes(data)
        pinned = self.pinned(len(data)) if method == "Stage" else None
        copy, memory = (pinned, pinned) if pinned else blank_bytes(len(data))
        np.copyto(np.asarray(memory), np.asarray(data))  # It lets other calls work meanwhile.
        return copy

    def _meet_ranks(self, method: str, request: Any, reply: Any) -> Any:
        """Wake other ranks, or wait for them, from a thread other than the event loop's."""
        if not self._loop:
            raise errors.Busy("the shard is starting")
        try:
            if _is_progress(method, reply) and request.header.namespace in self._progress:
                self._loop.call_soon_threadsafe(self._wake, request.header.namespace)
            if question := _question(method, request, reply):
                return asyncio.run_coroutine_threadsafe(self._wait(question), self._loop).result()
        except (CancelledError, RuntimeError) as error:
            if isinstance(error, errors.Error) or self.shard is not None:
                raise
            raise errors.Busy("the shard is stopping") from None  # Its event loop has ended.
        return reply

    def _authorize(self, method: str, authorization: str | None) -> bool:
        may_write = self.access.may_write(authorization)
        if method in WRITES and not may_write:
            raise errors.AccessDenied("the token is read-only, and this call writes")
        if self.member:
            self.member.check()
        return may_write

    async def _answer(self, method: str, data: bytes, may_write: bool) -> Any:
        request, payload = unframe(CALLS[method].request, data)
        if method == "Heartbeat":
            self._ranks.hear(request.job, request.rank, request.goodbye)
            return pb.Done()
        if method == "Hello":
            return self._hello(request, may_write)
        if method == "Switch":
            if not self.member:
                raise errors.InvalidInput("this shard is not a pair, so it has no standby")
            if request.copy == self.member.copy:
                await asyncio.to_thread(self.member.hand_over)
                self.member.check()  # This sends the caller on, to wait for the new primary.
            return pb.Done()
        if method == "Renew":  # Answered here, so that a busy worker does not end the snapshot.
            check_name(request.name, "snapshot name")
            self._open_shard().readers.renew(request.name)
            return pb.Done()
        reply = await self._call(method, request, payload, data)
        if method == "Stats" and self.member:
            reply.values.update(self.member.figures())
        if _is_progress(method, reply):
            self._wake(request.header.namespace)
        question = _question(method, request, reply)
        return await self._wait(question) if question else reply

    def _wake(self, namespace: str) -> None:
        if progress := self._progress.pop(namespace, None):
            progress.set()

    def _hello(self, request: pb.HelloRequest, may_write: bool) -> pb.ShardInfo:
        check_protocol(request.protocol)
        whereabouts = self._open_shard().whereabouts(request.namespace)
        info = pb.ShardInfo(read_only=not may_write, whereabouts=whereabouts)
        info.MergeFrom(self.info)
        if self.member:
            info.pair, info.copy = self.member.name, self.member.copy
        return info

    async def _call(self, method: str, request: Any, payload: memoryview, data: bytes) -> Any:
        self._admit(len(data))
        # A caller that gives up does not take its call out of the queue, so it keeps its place.
        call = functools.partial(self._take_turn, method, request, payload, data)
        reply = await self._worker.submit(call, functools.partial(self._called, len(data)))
        if isinstance(reply, Unfinished):
            self._admit(len(data))
            try:
                while isinstance(reply, Unfinished):
                    await asyncio.to_thread(self._judge, reply.outside)
                    reply = await self.run(self._resume, reply)
            finally:
                self._called(len(data))
        # Any other reply may tell of a change, or give a position, that must outlive this server.
        if method != "Lookup" and self.member and (held := self.member.leading().confirmation()):
            await asyncio.wrap_future(held)
        return reply

    def _resume(self, call: Unfinished) -> Any:
        return self._open_shard().resume(call)

    def _take_turn(self, method: str, *call: Any) -> Any:
        if method != "Finish":
            self.commits.let_pass()
        return self.locked(self._handle, method, *call)

    def _handle(self, *call: Any) -> Any:
        return self._open_shard().handle(*call)  # It may have closed while the call waited.

    def _admit(self, size: int) -> None:
        self._open_shard()
        with self._counting:
            if self._calls >= limits.MAX_CALLS or self._call_bytes + size > limits.MAX_CALL_BYTES:
                raise errors.Busy(f"the shard is overloaded, with {self._calls} calls in flight")
            self._calls += 1
            self._call_bytes += size

    def _called(self, size: int) -> None:
        with self._counting:
            self._calls -= 1
            self._call_bytes -= size

    async def _wait(self, question: pb.AwaitRequest) -> pb.Verdict:
        """Wait for other ranks, holding neither the worker nor a place among the calls."""
        turn, deadline = question.turn, time.monotonic() + _POLL_SECONDS
        while True:
            # Taken before asking, so that no change can slip in between.
            progress = self._progress.setdefault(question.header.namespace, asyncio.Event())
            verdict = await self._call("Await", question, _NO_PAYLOAD, b"")
            if not _is_pending(verdict, question):
                return verdict
            others = [rank for rank in verdict.missing if rank != turn.rank]
            awaited = others if _is_waiting(verdict) else list(verdict.deciders)
            self._ranks.check(turn, awaited)
            started = time.monotonic()
            if started >= deadline:
                return verdict
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(progress.wait(), deadline - started)
            self._metrics.waited(awaited, time.monotonic() - started)


def _is_progress(method: str, reply: Any) -> bool:
    """Whether the call may have ended another rank's wait."""
    return method in WRITES and method != "Await" and not _is_waiting(reply)


def _question(method: str, request: Any, reply: Any) -> pb.AwaitRequest | None:
    """What to wait for before answering, if anything."""
    whole = method == "Stage" and not request.more and request.kind != request.LEAVE
    if not ((whole or method == "Await") and _is_pending(reply, request)):
        return None
    finished = method == "Await" and request.finished
    return pb.AwaitRequest(header=request.header, turn=request.turn, finished=finished)


def _is_waiting(reply: Any) -> bool:
    return isinstance(reply, pb.Verdict) and reply.state == pb.Verdict.WAITING


def _is_pending(verdict: pb.Verdict, request: Any) -> bool:
    wants_end = isinstance(request, pb.AwaitRequest) and request.finished
    return _is_waiting(verdict) or (wants_end and verdict.state == pb.Verdict.READY)
