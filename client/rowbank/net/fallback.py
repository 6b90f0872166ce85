"""Reading from a second cluster while the first is out of reach."""

import logging
import threading
import time
from collections.abc import Callable

from rowbank_proto.errors import AccessDenied, Error, Moved, ShardUnavailable
from rowbank_proto.v1 import shard_pb2 as pb

from .fleet import Fleet
from .link import Link
from .workers import Heartbeat

log = logging.getLogger("rowbank")

_PATIENCE_SECONDS = 1.0  # For the first cluster, before the second is tried.
_PROBE_SECONDS = 2.0


class Fallback:
    def __init__(self, first: Fleet, second: Fleet, use: Callable[[Fleet], None]) -> None:
        """`use` is told which cluster to read from."""
        self._first, self._second, self._use = first, second, use
        self.is_in_use = False
        self._lock = threading.Lock()
        self._probes: Heartbeat | None = None

    def greet(self, timeout: float) -> None:
        """Wait until either cluster answers."""
        deadline = time.monotonic() + timeout
        while True:
            try:
                self._first.greet(min(_PROBE_SECONDS, timeout), patient=False)
                break
            except ShardUnavailable as error:
                if not (cause := self._fall_back(str(error))):
                    break
                if time.monotonic() > deadline:
                    raise ShardUnavailable(
                        f"{error}; nor is the fallback usable: {cause}"
                    ) from None
                time.sleep(0.1)
        self._probes = Heartbeat(_PATIENCE_SECONDS, self._try_first)

    def on_failure(self, link: Link, seconds: float) -> None:
        if link in self._first.links and seconds >= _PATIENCE_SECONDS:
            self._fall_back(f"shard {link.address} is out of reach")
        if self.is_in_use == (link in self._first.links):
            now = "fallback" if self.is_in_use else "first cluster"
            raise Moved(f"shard {link.address} is out of reach, and reads now go to the {now}")

    def close(self) -> None:
        if self._probes:
            self._probes.stop()

    def _fall_back(self, why: str) -> str:
        """Use the second cluster, or say why it cannot be."""
        with self._lock:
            if self.is_in_use:
                return ""
            if cause := _objection(self._second):
                return cause
            addresses = ",".join(link.address for link in self._second.links)
            log.warning("reading from the fallback %s, as %s", addresses, why)
            self._use(self._second)
            self.is_in_use = True
            return ""

    def _try_first(self) -> None:
        if self.is_in_use and not _objection(self._first):
            with self._lock:
                log.warning("reading from the first cluster again, and not from the fallback")
                self._use(self._first)
                self.is_in_use = False


def _objection(fleet: Fleet) -> str:
    """Why a cluster cannot be read now. One that came back with empty disks is no use."""
    try:
        if not all(link.identity for link in fleet.links) or not fleet.by_identity:
            fleet.greet(_PROBE_SECONDS, patient=False)
        fleet.look_around()
        listings = [
            link.call("List", pb.ListRequest(), _PROBE_SECONDS, False) for link in fleet.links
        ]
    except Error as error:
        if isinstance(error, AccessDenied):
            log.warning("%s", error)
        return str(error)
    states = [state for listing in listings for state in listing.tables if not state.hidden]
    if not states or {s for state in states for s in state.table.shards} - fleet.by_identity.keys():
        return "it lacks the namespace's tables"
    return ""
