"""Asking the other server how it is, a few times a second."""

import logging
import math
import threading
import time
from collections.abc import Callable

from rowbank_proto.errors import Busy, Error
from rowbank_proto.v1.pair_pb2 import PairStatus

from .peer import Peer

log = logging.getLogger(__name__)

# A primary stops answering, and gives its standby up, before that standby would take over.
LEASE_SECONDS, TAKEOVER_SECONDS = 5.0, 8.0
_REFUSED_SECONDS = 0.5
_POLL_SECONDS, _ANSWER_SECONDS = 0.2, 2.0


class PeerWatch:
    def __init__(
        self, peer: Peer, status: Callable[[], PairStatus], on_news: Callable[[], None]
    ) -> None:
        self._peer, self._status, self._on_news = peer, status, on_news
        self.last: PairStatus | None = None
        self.trouble = "has not answered yet"
        self.lease = -math.inf  # Until then, the other will not take over for lack of an answer.
        self.has_tried, self.poke = threading.Event(), threading.Event()
        self._heard, self._refused, self._failed = time.monotonic(), math.inf, -math.inf

    @property
    def silence(self) -> float:
        return time.monotonic() - self._heard

    def is_gone(self, patience: float) -> bool:
        """A port that was never heard may be that of a server which has yet to start."""
        has_died = self.last and self._failed > self._refused + _REFUSED_SECONDS
        # It must have been asked lately, since this server may itself have been frozen.
        was_asked = self._failed > self._heard + patience - _ANSWER_SECONDS
        return bool(has_died or (was_asked and self.silence > patience))

    def run(self) -> None:
        while True:
            self.poke.clear()
            self._ask()
            self.has_tried.set()
            self._on_news()
            self.poke.wait(_POLL_SECONDS)

    def _ask(self) -> None:
        asked = time.monotonic()
        try:
            peer = PairStatus.FromString(self._peer.call("Status", self._status(), _ANSWER_SECONDS))
        except Error as error:
            is_refused = isinstance(error, Busy) and self._peer.is_refusing()
            self._refused = min(self._refused, asked) if is_refused else math.inf
            if not isinstance(error, Busy) and str(error) != self.trouble:
                log.error("the peer refuses this server: %s", error)
            self.trouble, self._failed = str(error), asked
            return
        self.last, self.trouble, self._peer.ticket = peer, "", peer.ticket
        self._heard, self._refused = time.monotonic(), math.inf
        if not peer.leads:
            self.lease = asked - peer.silent_seconds + LEASE_SECONDS
