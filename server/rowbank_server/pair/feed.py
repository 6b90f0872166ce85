"""A primary's side of the link: it gives out its point and its log, and holds replies back."""

import math
import time
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING

from rowbank_proto.errors import Busy, NotPrimary, SnapshotLost
from rowbank_proto.framing import unframe
from rowbank_proto.v1.pair_pb2 import FetchRequest, FollowRequest, SeedListing

from ..recovery.directory import numbered
from ..recovery.tail import Place, batch_end, find

if TYPE_CHECKING:
    from ..recovery.journal import Journal

_PIECE_BYTES = 16 << 20
_POLL_SECONDS = 0.5  # A call waits this long for new records.
Span = tuple[Path, int, int]  # A file, an offset, and a size.


class Feed:
    """One serves for each time that a server leads. Any thread may use it."""

    def __init__(self, journal: "Journal", required: str) -> None:
        self._journal, self._directory, self._log = journal, journal.directory, journal.log
        self._changed = self._log.grown  # It guards all that follows, too.
        self.required = required  # The copy that must have logged a change before it is answered.
        self.follower = ""  # The copy that last asked for records,
        self.logged = -1  # the sequence number that it has, once it has this start's first record,
        self.is_near = False  # and whether it was given all that there was.
        self._place: Place | None = None
        self._waiting: list[tuple[int, float, Future[None]]] = []
        self._point: tuple[int, list[Path]] = (0, [])
        self._is_closed = False

    @property
    def waited(self) -> float:
        """The seconds for which the oldest reply has been held back."""
        return time.monotonic() - min((own[1] for own in self._waiting.copy()), default=math.inf)

    def confirmation(self) -> "Future[None] | None":
        """What to wait for before answering, unless the standby has every change so far."""
        sequence = self._journal.state.sequence
        with self._changed:
            if self._is_closed:
                raise NotPrimary("this server is no longer the primary")
            if self._has(sequence):
                return None
            (future := Future[None]()).set_running_or_notify_cancel()  # Its waiter may give up.
            self._waiting.append((sequence, time.monotonic(), future))
            return future

    def require(self, copy: str) -> None:
        with self._changed:
            self.required = copy
            self._answer()

    def forget_follower(self) -> None:
        """Stop keeping files for it."""
        self._directory.kept, self.is_near = math.inf, False

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            for *_, future in self._waiting:
                future.set_exception(NotPrimary("this server is no longer the primary"))
            self._waiting = []
        self.forget_follower()

    def seed(self) -> bytes:
        self._directory.kept = 0  # First, or the point could go as it is listed.
        points = numbered(self._directory.points)
        number = self._directory.kept = max(points, default=0)
        files = sorted(filter(Path.is_file, points[number].rglob("*"))) if number else []
        self._point, self.is_near = (number, files), False
        names = (str(file.relative_to(points[number])) for file in files)
        sizes = (file.stat().st_size for file in files)
        return SeedListing(point=number, names=names, sizes=sizes).SerializeToString()

    def fetch(self, data: bytes) -> Span:
        request, (number, files) = unframe(FetchRequest, data)[0], self._point
        if request.point != number or request.file >= len(files) or request.offset >= 2**62:
            raise SnapshotLost("the primary no longer has that recovery point")
        return files[request.file], request.offset, _PIECE_BYTES

    def follow(self, data: bytes) -> Span:
        """Raises PositionLost unless the log leads on from the caller's position."""
        position = (request := unframe(FollowRequest, data)[0]).position
        place = self._place = find(self._log, position.boot, position.sequence, self._place)
        with self._changed:
            if self._is_closed:
                raise Busy("this server is no longer the primary")
            is_ours = position.boot == self._journal.state.history.boot
            self.follower, self.logged = request.copy, position.sequence if is_ours else -1
            self._directory.kept = place.number
            self._answer()
            self._changed.wait_for(lambda: self._log.end > place[:2], _POLL_SECONDS)
        end, last = self._log.end, batch_end(self._log, place, _PIECE_BYTES)
        self.is_near = last[:2] >= end
        return self._log.path(place.number), place.offset, last.offset - place.offset

    def _has(self, sequence: int) -> bool:
        return not self.required or (self.follower == self.required and self.logged >= sequence)

    def _answer(self) -> None:
        for sequence, _, future in self._waiting:
            if self._has(sequence):
                future.set_result(None)
        self._waiting = [own for own in self._waiting if not own[2].done()]
