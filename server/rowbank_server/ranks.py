"""Which ranks are alive, by their heartbeats. Lives on the event loop, and is not stored."""

import time
from collections import OrderedDict
from collections.abc import Iterable

from rowbank_proto.errors import RankLost
from rowbank_proto.specs import check_name
from rowbank_proto.v1 import shard_pb2 as pb

_REMEMBERED = 1 << 17
_GONE = float("-inf")


class Ranks:
    def __init__(self) -> None:
        self._heard: OrderedDict[tuple[str, int], float] = OrderedDict()

    def hear(self, job: str, rank: int, goodbye: bool = False) -> None:
        check_name(job, "job")
        if self._heard.get((job, rank)) != _GONE:
            self._heard[job, rank] = _GONE if goodbye else time.monotonic()
            self._heard.move_to_end((job, rank))
        if len(self._heard) > _REMEMBERED:
            self._heard.popitem(last=False)

    def check(self, turn: pb.Turn, ranks: Iterable[int]) -> None:
        """Raise if one of the ranks that a step waits for is gone."""
        for rank in ranks:
            if (turn.job, rank) not in self._heard:  # Its time starts with the first wait.
                self.hear(turn.job, rank)
            heard = self._heard[turn.job, rank]
            if heard == _GONE:
                raise RankLost(
                    f"rank {rank} closed its connection without taking step {turn.step};"
                    " ranks with fewer batches must train inside cluster.join()"
                )
            if time.monotonic() - heard > turn.rank_timeout:
                raise RankLost(
                    f"rank {rank} is dead or cut off: it sent no heartbeat for"
                    f" {turn.rank_timeout:g} s"
                )
