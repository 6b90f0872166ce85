"""The links to all shards of a cluster."""

import collections
import functools
import itertools
import math
import os
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from rowbank_proto.errors import AccessDenied, DataLost, Error, InvalidInput, Moved, TableNotFound
from rowbank_proto.v1 import shard_pb2 as pb

from .fallback import Fallback
from .fleet import Fleet
from .link import Link, SharedHeader
from .options import Options
from .workers import Heartbeat, Workers, results

T = TypeVar("T")
_WATCH_SECONDS = 0.25

_live: "weakref.WeakSet[Connection]" = weakref.WeakSet()
_inherited: list["Connection"] = []
_grpc_pid: int | None = None  # The process that first used gRPC.

# A forked child that runs gRPC's destructors can hang, so it keeps what it inherits for ever.
os.register_at_fork(after_in_child=lambda: _inherited.extend(_live))


def _check_process() -> None:
    if _grpc_pid not in (None, os.getpid()):
        raise Error(
            "a rowbank connection cannot be used or made across a fork; use the cluster only in"
            " the main process, or start workers with multiprocessing_context='spawn' and"
            " connect in each"
        )


def _warn_of_waits(links: list[Link]) -> None:
    for link in links:
        link.warn_of_wait()


class View(NamedTuple):
    """The shards in use at one moment. A move or a fallback puts another view in its place."""

    links: list[Link]
    roster: int
    switches: int  # How many views came before.

    def header(self, link: Link) -> pb.Header:
        return link.header(self.roster)


class Connection:
    def __init__(
        self,
        addresses: list[str],
        options: Options,
        fallback: list[str] | None = None,
        follows: bool = True,
    ) -> None:
        """Unless it `follows` moves, it keeps to these addresses."""
        global _grpc_pid
        _check_process()
        _grpc_pid = os.getpid()
        self.options = options
        self.client = uuid.uuid4().hex
        self.closed = False
        self.workers = Workers("rowbank-call", 1024)
        self.write_numbers = itertools.count()
        self.on_switch: Callable[[], None] = lambda: None
        self.dialled: list[Link] = []
        self._pulses = [Heartbeat(1.0, functools.partial(_warn_of_waits, self.dialled))]
        on_move, self._follows = self._on_move if follows else None, follows
        fleets = [
            Fleet(own, options, self._dial, self.workers, on_move)
            for own in filter(None, (addresses, fallback))
        ]
        self.fleet, self._switching = fleets[0], threading.Lock()
        self.view = View(self.fleet.links, self.fleet.shared_header.roster, 0)
        self.by_identity = collections.ChainMap(*(fleet.by_identity for fleet in fleets))
        self.fallback = Fallback(fleets[0], fleets[1], self._use) if fallback else None
        _live.add(self)

    @property
    def links(self) -> list[Link]:
        return self.view.links

    def greet(self) -> None:
        if self.fallback:
            self.fallback.greet(self.options.timeout)
        else:
            self.fleet.greet()
        self.view = self.view._replace(
            links=self.fleet.links, roster=self.fleet.shared_header.roster
        )
        if self._follows:
            self._pulses.append(Heartbeat(_WATCH_SECONDS, lambda: self.fleet.watch()))

    def check(self) -> None:
        _check_process()
        if self.closed:
            raise Error("the connection is closed")

    def check_writable(self, action: str) -> None:
        self.check()
        if self.options.read_only:
            raise AccessDenied(f"cannot {action}: the connection is read-only")

    def each(self, task: Callable[[Link], T], links: Iterable[Link] | None = None) -> list[T]:
        """Run a task for these shards at once, and wait for them all. By default for every one."""
        self.check()
        view = self.view
        own = view.links if links is None else links
        found = results([self.workers.submit(task, link) for link in own])
        if links is None and view is not self.view:
            raise Moved("the tables have moved, and a call may have missed their new shards")
        return found

    def broadcast(self, method: str, kind: Callable[..., Any], /, **fields: Any) -> list[Any]:
        return self.each(lambda link: link.call(method, kind(**fields)))

    def following(self, attempt: Callable[[], T]) -> T:
        """Try again for as long as the rows turn out to be elsewhere."""
        deadline = math.inf
        while True:
            view = self.view
            try:
                return attempt()
            except (TableNotFound, InvalidInput, DataLost) as error:
                # Another thread may have followed a move in the middle of the attempt.
                if view is not self.view:
                    deadline = math.inf
                    continue
                deadline = min(deadline, time.monotonic() + self.options.timeout)
                if not (isinstance(error, Moved) and self._follows) or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def is_inherited(self) -> bool:
        return _grpc_pid != os.getpid()

    def close(self) -> None:
        self.closed = True
        for heartbeat in self._pulses:
            heartbeat.stop()
        if self.fallback:
            self.fallback.close()
        for link in self.dialled:
            link.close()
        self.workers.close()

    def _dial(self, address: str, shared_header: SharedHeader) -> Link:
        self.check()
        link = Link(address, self.options, self.workers, shared_header)
        link.on_failure = self._on_failure
        self.dialled.append(link)
        return link

    def _on_failure(self, link: Link, seconds: float) -> None:
        if self.fallback:
            self.fallback.on_failure(link, seconds)

    def _on_move(self, fleet: Fleet) -> None:
        if fleet is self.fleet:
            self._use(fleet)

    def _use(self, fleet: Fleet) -> None:
        with self._switching:
            self.fleet = fleet
            self.view = View(fleet.links, fleet.shared_header.roster, self.view.switches + 1)
            self.on_switch()
