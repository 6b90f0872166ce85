"""The links to all shards of a cluster."""

import itertools
import os
import threading
import uuid
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from rowbank_proto.errors import AccessDenied, Error, InvalidInput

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
    def __init__(self, addresses: list[str], options: Options) -> None:
        global _grpc_pid
        _check_process()
        _grpc_pid = os.getpid()
        self.options = options
        self.client = uuid.uuid4().hex
        self.closed = False
        self.workers = Workers("rowbank-call", 1024)
        self.links = links = [Link(address, options, self.workers) for address in addresses]
        self._warnings = Pulse(1.0, lambda: _warn_of_waits(links))
        self.by_identity: dict[str, Link] = {}
        # A shard applies a client's writes in the order of their numbers.
        self.write_locks = {link: threading.Lock() for link in self.links}
        self.write_numbers = itertools.count()
        _live.add(self)

    def greet(self) -> None:
        self.each(Link.greet)
        for link in self.links:
            twin = self.by_identity.setdefault(link.identity, link)
            if twin is not link:
                raise InvalidInput(
                    f"{twin.address} and {link.address} are the same shard, or copies of one data"
                    " directory; list each shard once"
                )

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

    def is_inherited(self) -> bool:
        return _grpc_pid != os.getpid()

    def close(self) -> None:
        self.closed = True
        self._warnings.stop()
        for link in self.links:
            link.close()
        self.workers.close()
