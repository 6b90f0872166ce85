"""Calls to one shard, retried until a deadline."""

import contextlib
import logging
import math
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rowbank_proto import errors
from rowbank_proto.calls import CALLS, CHANGES, NO_ROSTER
from rowbank_proto.framing import Frame, unframe
from rowbank_proto.limits import PROTOCOL_VERSION
from rowbank_proto.v1 import shard_pb2 as pb

from .options import Options
from .pair import PairTransports
from .stream_transport import Attempt
from .tls import diagnose
from .transport import NoAnswer
from .transports import Transports
from .workers import Later, Task, Workers

log = logging.getLogger("rowbank")

_LOG_AFTER_SECONDS, _LOG_EVERY_SECONDS = 0.25, 10.0
_ASK_SECONDS = 1.0
_RECONNECT_SECONDS = 1.0  # Enough for gRPC to notice that a shard is back.
_LAST_SECONDS = 10.0  # The least that is left to a started call when its caller comes for it.
_RETRIES = random.Random()  # Jitter must not disturb the program's seeded generator.

Reply = tuple[Any, memoryview]  # A message and its payload.


@dataclass
class SharedHeader:
    """What the headers to all shards of a cluster have in common."""

    namespace: str
    epoch: int = 0
    roster: int = NO_ROSTER
    mover: str = ""


@dataclass(eq=False)
class _Wait:
    """A call that has no answer yet."""

    started: float
    deadline: float
    cause: str = ""  # Why its last attempt failed.


@dataclass
class _Outgoing:
    method: str
    request: Frame
    timeout: float
    patient: bool = True
    reply_size: int = 0
    failure: Exception | None = None  # That of an attempt which `start` has made already.
    started: float = field(default_factory=time.monotonic)


class Sent(Later[Reply]):
    """A call that is on the fast path. Whoever asks for its result reads the reply."""

    is_ahead = False  # As for an `Attempt`.


class Link:
    """Calls one shard, from any thread. Repeating a call changes nothing, so any can be retried."""

    def __init__(
        self, address: str, options: Options, workers: Workers, shared_header: SharedHeader
    ) -> None:
        self.address, self.shared_header = address, shared_header
        self.info = pb.ShardInfo()
        self.outage = ""  # A new object each time that a call runs out of time.
        self.bytes_sent = self.bytes_received = self.calls = 0
        # Told how long a call has been failing. It raises if the call should go elsewhere.
        self.on_failure: Callable[[Link, float], None] = lambda link, seconds: None
        self.on_moved: Callable[[Link], None] = lambda link: None  # Finds the new roster.
        # A shard applies a client's writes in the order of their numbers.
        self.writing = threading.Lock()
        self._options, self._workers = options, workers
        self._seen = (0, 0)  # A sequence number, and the boot that it is from.
        self._lock = threading.Lock()
        self._closed = False
        self._waits: set[_Wait] = set()
        self._warned = -math.inf
        kind = PairTransports if "+" in address else Transports
        self.transports: Transports | PairTransports = kind(address, options, workers)

    @property
    def identity(self) -> str:
        return self.info.identity

    def is_past(self, position: pb.Position) -> bool:
        """Whether the shard may have acknowledged a change on this link since that position."""
        sequence, boot = self._seen
        return sequence > position.sequence or boot not in (0, position.boot)

    def greet(self, timeout: float | None = None, patient: bool = True) -> None:
        info = self.call("Hello", self._hello(), timeout, patient)
        try:
            self.transports.negotiate(info)
        except NoAnswer as error:
            raise errors.Error(f"shard {self.address}: {error}") from None
        self.info = info

    def ask(self) -> pb.Whereabouts | None:
        """What the shard knows of moves, if it answers at once. Not for the main thread."""
        with contextlib.suppress(NoAnswer, errors.Error):
            data = self.transports.send("Hello", self._hello().SerializeToString(), _ASK_SECONDS)
            if (info := unframe(pb.ShardInfo, data)[0]).identity == self.identity:
                return info.whereabouts
        return None

    def is_failing(self) -> bool:
        """Whether a call is being retried."""
        return any(wait.cause for wait in self._waits.copy())

    def header(self, roster: int = 0) -> pb.Header:
        (sequence, boot), shared_header = self._seen, self.shared_header
        header = pb.Header()  # Setting its fields is quicker than passing them.
        header.namespace, header.shard = shared_header.namespace, self.identity
        header.seen.boot, header.seen.sequence = boot, sequence
        header.epoch, header.roster = shared_header.epoch, roster or shared_header.roster
        header.mover, header.protocol = shared_header.mover, PROTOCOL_VERSION
        return header

    def call(
        self, method: str, request: Any, timeout: float | None = None, patient: bool = True
    ) -> Any:
        """`request` is a message, which gets this link's header unless it has one, or a frame.

        Unless `patient`, it waits for a slow shard but not for one that is down or recovering.
        """
        return self.exchange(method, request, timeout, patient)[0]

    def exchange(
        self, method: str, request: Any, timeout: float | None = None, patient: bool = True
    ) -> Reply:
        """Like `call`, with the reply's payload."""
        call = self._outgoing(method, request, timeout)
        call.patient = patient
        return self._complete(call)

    def start(
        self, method: str, request: Any, timeout: float | None = None, reply_size: int = 0
    ) -> Task[Reply]:
        """Like `exchange`, without waiting. `reply_size` is the most bytes that are expected.

        On the fast path this thread sends the request, and whoever asks for the result reads it.
        """
        call, attempt = self._outgoing(method, request, timeout), None
        call.reply_size = reply_size
        try:
            attempt = self.transports.begin(method, call.request, call.timeout, reply_size)
        except (NoAnswer, errors.Error) as error:
            call.failure = error
        if attempt:
            sent = Sent(self._complete, call, attempt)
            sent.is_ahead = attempt.is_ahead
            return sent
        return self._workers.submit(self._complete, call)

    def notify(self, method: str, request: Any, timeout: float) -> None:
        """One attempt, whose failure does not matter. Not for the main thread."""
        with contextlib.suppress(NoAnswer, errors.Error):
            self.transports.send(method, request.SerializeToString(), timeout)

    def warn_of_wait(self) -> None:
        """Log a call that has had no answer for long, and look for another primary for it.

        Call this every second or so.
        """
        oldest = min(self._waits.copy(), key=lambda wait: wait.started, default=None)
        is_slow = oldest and time.monotonic() > oldest.started + _ASK_SECONDS
        if is_slow and isinstance(self.transports, PairTransports):
            self._workers.submit(self.transports.look_for_primary)
        if oldest and time.monotonic() >= max(oldest.started, self._warned) + _LOG_EVERY_SECONDS:
            self._warn(oldest)

    def close(self) -> None:
        self._closed = True
        self.transports.close()

    def _hello(self) -> pb.HelloRequest:
        return pb.HelloRequest(protocol=PROTOCOL_VERSION, namespace=self.shared_header.namespace)

    def _check_roster(self, call: _Outgoing) -> None:
        """A failing call that was made before a move must not wait for a shard that has left."""
        if (roster := self.shared_header.roster) != NO_ROSTER:
            header = unframe(CALLS[call.method].request, call.request)[0].header
            if header.roster < roster:
                raise errors.Moved(f"the tables have moved while shard {self.address} was called")

    def _warn(self, wait: _Wait) -> None:
        self._warned = now = time.monotonic()
        cause = wait.cause or "it has not answered yet"
        left = wait.deadline - now
        log.warning("waiting up to %.0f s for shard %s: %s", left, self.address, cause)

    def _outgoing(self, method: str, request: Any, timeout: float | None) -> _Outgoing:
        if not isinstance(request, Frame):
            if method != "Hello" and not request.HasField("header"):
                request.header.CopyFrom(self.header())
            request = request.SerializeToString()
        return _Outgoing(method, request, timeout or self._options.timeout)

    def _complete(self, call: _Outgoing, attempt: Attempt | None = None) -> Reply:
        data = self._await(call, attempt) if attempt else None
        if data is None and threading.current_thread() is threading.main_thread():
            return self._workers.submit(self._complete, call).result()  # Keep Ctrl-C from gRPC.
        data = self._retry(call) if data is None else data
        reply, payload = unframe(CALLS[call.method].reply, data)
        with self._lock:
            self.calls += 1
            self.bytes_sent += len(call.request)
            self.bytes_received += len(data)
            if call.method in CHANGES:
                self._seen = max(self._seen, (reply.position.sequence, reply.position.boot))
        return reply, payload

    def _await(self, call: _Outgoing, attempt: Attempt) -> Frame | None:
        """The reply to a call that was started, or None if it must go the way of any other."""
        call.started = max(call.started, time.monotonic() - max(call.timeout - _LAST_SECONDS, 0))
        self._waits.add(wait := _Wait(time.monotonic(), call.started + call.timeout))
        try:
            return attempt.finish(wait.deadline - wait.started)
        except (NoAnswer, errors.Error) as error:
            call.failure = error
            return None
        finally:
            self._waits.discard(wait)

    def _attempt(self, call: _Outgoing, timeout: float) -> Frame:
        failure, call.failure = call.failure, None
        if failure is None:
            return self.transports.send(call.method, call.request, timeout, call.reply_size)
        if isinstance(failure, NoAnswer):
            self.transports.doubt()
        raise failure

    def _retry(self, call: _Outgoing) -> Frame:
        method, timeout, patient = call.method, call.timeout, call.patient
        started, shard = call.started, f"shard {self.address}"
        wait = _Wait(started, started + timeout)
        pause, suspicion, warned, unanswered, progress = 0.002, None, False, False, 0
        self._waits.update([wait] * patient)
        try:
            while not self._closed:
                try:
                    return self._attempt(call, wait.deadline - time.monotonic())
                except errors.Busy as error:
                    wait.cause = str(error)
                    # A shard that keeps dying as it recovers gets no further, and so no more time.
                    if error.progress > progress:
                        progress, wait.deadline = error.progress, time.monotonic() + timeout
                except errors.Error as error:
                    error.args, error.in_doubt = (f"{shard}: {error}",), unanswered
                    if isinstance(error, errors.Moved):
                        self.on_moved(self)
                    raise
                except NoAnswer as error:
                    left, unanswered = wait.deadline - time.monotonic(), True
                    wait.cause = str(error) if left > 0 else wait.cause or str(error)
                    if method == "Hello" and left > 0:
                        # A shard that dies during a handshake looks like a refusal, but not twice.
                        found = diagnose(self.transports.address, self._options.tls, left)
                        if found and found == suspicion:
                            raise errors.AccessDenied(f"{shard}: {found}") from None
                        suspicion = found
                if patient and method != "Hello":
                    self._check_roster(call)
                    self.on_failure(self, time.monotonic() - started)
                now = time.monotonic()
                if now + pause >= wait.deadline:
                    self.outage = f"{shard} did not answer within {timeout:g} s: {wait.cause}"
                    timed_out = errors.ShardUnavailable(self.outage)
                    timed_out.applied = None if method in ("Write", "Alter") else False
                    raise timed_out
                if not patient and not suspicion and now > started + _RECONNECT_SECONDS:
                    raise errors.ShardUnavailable(f"{shard} is not serving: {wait.cause}")
                if patient and not warned and now >= started + _LOG_AFTER_SECONDS:
                    warned = True
                    self._warn(wait)
                time.sleep(pause * _RETRIES.uniform(0.5, 1))
                pause = min(2 * pause, 0.25)
        finally:
            self._waits.discard(wait)
        raise errors.Error("the connection is closed")
