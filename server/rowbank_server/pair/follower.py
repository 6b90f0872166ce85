"""Opening this server's copy and, while the other server leads, keeping it up with that one."""

import functools
import logging
import os
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from rowbank_proto.errors import Busy, Error, PositionLost, SnapshotLost, StorageError
from rowbank_proto.v1.pair_pb2 import FollowRequest, PairStatus

from ..recovery.directory import DataDirectory
from .peer import FOLLOW_SECONDS, Peer
from .replica import Replica
from .rules import is_named

if TYPE_CHECKING:
    from ..shard.handlers import Shard

log = logging.getLogger(__name__)
_warn_once = functools.cache(log.warning)

_REST_SECONDS, _FAILED_SECONDS = 0.02, 2.0


class Host(Protocol):
    """The server around a member of a pair. Any thread may call it."""

    directory: DataDirectory
    traits: PairStatus  # Those fields of its status that never change.

    def open(self) -> "Shard": ...
    def locked(self, work: Callable[[], Any]) -> Any: ...
    def fail(self, message: str) -> None: ...


class Follower:
    def __init__(self, replica: Replica, primary: Peer, host: Host) -> None:
        self._replica, self._primary, self._host = replica, primary, host
        self.shard: Shard | None = None
        self.failure = ""
        self.is_stopped = False

    def run(self, leader: Callable[[], PairStatus | None]) -> None:
        """`leader` gives the other server's status, if etcd and it agree that it is the primary."""
        replica = self._replica
        while not self.is_stopped:
            time.sleep(_FAILED_SECONDS if self.failure else _REST_SECONDS)
            if self._is_named():
                self._open()
            if not (peer := leader()) or (self._is_named() and replica.is_doubtful):
                continue
            if replica.has_data and (own := self._host.directory.identity) != peer.record.identity:
                raise StorageError(
                    f"pair {peer.pair!r} is shard {peer.record.identity}, and this data directory"
                    f" holds shard {own}; give this server an empty one"
                )
            if self._attempt(functools.partial(self._prepare, peer)):
                self._attempt(functools.partial(self._follow, self._open()))

    def _is_named(self) -> bool:
        return is_named(self._replica.state.record, self._replica.state.copy)

    def _open(self) -> "Shard":
        self.shard = self.shard or self._host.locked(self._host.open)
        self._replica.has_data = True
        return self.shard

    def _attempt(self, work: Callable[[], None]) -> bool:
        try:
            work()
        except (Busy, SnapshotLost):  # The primary has gone, or is no longer one.
            return False
        except (Error, OSError) as error:
            if not self.failure:
                log.error("this server cannot follow the primary: %s", error)
            self.failure = str(error)
            return False
        return True

    def _prepare(self, peer: PairStatus) -> None:
        """See to it that the directory has a copy that may follow this primary."""
        replica, own = self._replica, self._host.traits
        self._primary.meet(peer)
        if peer.release != own.release:
            raise Error(f"it runs {peer.release}, and this server {own.release}; make them equal")
        if peer.arithmetic != own.arithmetic:
            text = "the primary has %s, and this server %s, so their rows may differ by rounding"
            _warn_once(text, peer.arithmetic, own.arithmetic)
        if not self._is_named() and (replica.is_doubtful or not replica.has_data):
            if self.shard:
                self._start_over()
            replica.fetch(self._primary, peer.record.identity)

    def _follow(self, shard: "Shard") -> None:
        """Log each batch and say so, and apply it while the next is on its way."""
        journal, copy, data, position = shard.journal, self._replica.state.copy, b"", None

        def receive() -> Any:
            if self.is_stopped:
                raise Busy("the server is stopping")
            return journal.receive(data, position)

        try:
            while True:
                is_first, position = position is None, self._host.locked(receive)
                self.failure = self.failure if is_first else ""  # It has logged a batch.
                request = FollowRequest(copy=copy, position=position)
                reply = self._primary.start("Follow", request, FOLLOW_SECONDS)
                self._host.locked(lambda: None if self.is_stopped else shard.do_urgent())
                data = reply()
        except PositionLost:
            if self._is_named():  # The failure makes the primary take it out of the record first.
                raise
            self._start_over()

    def _start_over(self) -> None:
        """Run the same command anew, which is the one sure way to free a shard's memory."""
        log.warning("this copy cannot carry on from where it is, so it fetches the primary's")
        self._replica.abandon()
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
