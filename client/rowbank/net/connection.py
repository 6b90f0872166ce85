"""The links to all shards of a cluster."""

import collections
import functools
import itertools
import os
import time
import uuid
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from rowbank_proto.errors import AccessDenied, Error, Moved

from .fallback import Fallback
from .fleet import Fleet
from .link import Link
from .options import Options
from .workers import Pulse, Workers, results

T = TypeVar("T")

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


class Connection:
    def __init__(
        self, addresses: list[str], options: Options, fallback: list[str] | None = None
    ) -> None:
        global _grpc_pid
        _check_process()
        _grpc_pid = os.getpid()
        self.options = options
        self.client = uuid.uuid4().hex
        self.closed = False
        self.workers = Workers("rowbank-call", 1024)
        self.write_numbers = itertools.count()
        self.switches = 0  # Rises whenever the tables must be looked for anew.
        self._dialled: list[Link] = []
        self._warnings = Pulse(1.0, functools.partial(_warn_of_waits, self._dialled))
        self._fleet = Fleet(addresses, self._dial, self.workers)
        fleets = [self._fleet, *([Fleet(fallback, self._dial, self.workers)] if fallback else [])]
        self.by_identity = collections.ChainMap(*(fleet.by_identity for fleet in fleets))
        self.fallback = Fallback(fleets[0], fleets[1], self._use) if fallback else None
        _live.add(self)

    @property
    def links(self) -> list[Link]:
        """The shards in use. The list never changes, but another may take its place."""
        return self._fleet.links

    def greet(self) -> None:
        if self.fallback:
            self.fallback.greet(self.options.timeout)
        else:
            self._fleet.greet()

    def check(self) -> None:
        _check_process()
        if self.closed:
            raise Error("the connection is closed")

    def check_writable(self, action: str) -> None:
        self.check()
        if self.options.read_only:
            raise AccessDenied(f"cannot {action}: the connection is read-only")

    def each(self, task: Callable[[Link], T], links: Iterable[Link] | None = None) -> list[T]:
        """Run a task for every shard at once, and wait for them all."""
        self.check()
        links = self.links if links is None else links
        return results([self.workers.submit(task, link) for link in links])

    def broadcast(self, method: str, kind: Callable[..., Any], /, **fields: Any) -> list[Any]:
        return self.each(lambda link: link.call(method, kind(**fields)))

    def following(self, attempt: Callable[[], T]) -> T:
        """Try again for as long as the rows turn out to be elsewhere, up to the timeout."""
        deadline = time.monotonic() + self.options.timeout
        while True:
            try:
                return attempt()
            except Moved:
                if time.monotonic() > deadline:
                    raise

    def is_inherited(self) -> bool:
        return _grpc_pid != os.getpid()

    def close(self) -> None:
        self.closed = True
        self._warnings.stop()
        if self.fallback:
            self.fallback.close()
        for link in self._dialled:
            link.close()
        self.workers.close()

    def _dial(self, address: str) -> Link:
        link = Link(address, self.options, self.workers)
        link.on_failure = self._on_failure
        self._dialled.append(link)
        return link

    def _on_failure(self, link: Link, seconds: float) -> None:
        if self.fallback:
            self.fallback.on_failure(link, seconds)

    def _use(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.switches += 1
