"""The shards of one cluster."""

from collections.abc import Callable

from rowbank_proto.errors import InvalidInput

from .link import Link
from .workers import Workers, results


class Fleet:
    def __init__(self, addresses: list[str], dial: Callable[[str], Link], workers: Workers) -> None:
        self.links = list(map(dial, addresses))
        self.by_identity: dict[str, Link] = {}
        self._workers = workers

    def greet(self, timeout: float | None = None, patient: bool = True) -> None:
        results([self._workers.submit(link.greet, timeout, patient) for link in self.links])
        known: dict[str, Link] = {}
        for link in self.links:
            twin = known.setdefault(link.identity, link)
            if twin is not link:
                raise InvalidInput(
                    f"{twin.address} and {link.address} are the same shard, or copies of one data"
                    " directory; list each shard once"
                )
        self.by_identity.update(known)
