"""Reaching whichever server of a pair is its primary. Only that one answers Hello."""

import contextlib
import logging
import threading
from typing import Any

from rowbank_proto.errors import Error, NotPrimary
from rowbank_proto.framing import Frame

from .options import Options
from .stream_transport import Attempt
from .transport import NoAnswer
from .transports import Transports
from .workers import Workers

log = logging.getLogger("rowbank")

_ASK_SECONDS = 1.0


class PairTransports:
    """Like `Transports`. It keeps to one server until the other says that it is the primary."""

    def __init__(self, address: str, options: Options, workers: Workers) -> None:
        self._open = lambda own: Transports(own, options, workers)
        self._current, self._other = map(self._open, address.split("+"))
        self._looking, self._closed = threading.Lock(), False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._current, name)

    def begin(self, method: str, request: Frame, timeout: float, reply_size: int) -> Attempt | None:
        if attempt := self._current.begin(method, request, timeout, reply_size):
            attempt.is_ahead = False  # A commit is not safe until the standby has it too.
        return attempt

    def send(self, method: str, request: Frame, timeout: float, reply_size: int = 0) -> Frame:
        current = self._current
        try:
            return current.send(method, request, timeout, reply_size)
        except (NoAnswer, NotPrimary) as error:
            refusal = self.look_for_primary() if current is self._current else None
            if current is not self._current:
                return self._current.send(method, request, timeout, reply_size)
            if isinstance(refusal, NotPrimary):
                refusal.args = (f"{self.address}: {error}; {self._other.address}: {refusal}",)
                refusal.progress = max(refusal.progress, getattr(error, "progress", 0))
            if refusal:
                raise refusal from None
            raise

    def look_for_primary(self) -> Error | None:
        """Go over to the other server if it leads, or give its refusal. Not for the main thread."""
        if not self._looking.acquire(blocking=False):
            return None
        try:
            with contextlib.suppress(NoAnswer):
                self._other.hello(_ASK_SECONDS)
                old, self._current = self._current, self._other
                self.doubt()
                self._other = self._open(old.address)
                old.close()  # This ends the calls that wait for a server which has gone silent.
                log.info("the primary is now %s", self.address)
                if self._closed:
                    self.close()
        except Error as error:
            return error
        finally:
            self._looking.release()
        return None

    def close(self) -> None:
        self._closed = True
        self._current.close()
        self._other.close()
