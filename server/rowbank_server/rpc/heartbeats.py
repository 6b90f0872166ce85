"""Which ranks are alive, by their heartbeats. Lives on the event loop, and is not stored."""

import time
from collections import OrderedDict
from collections.abc import Iterable

from rowbank_proto.errors import RankLost
from rowbank_proto.specs import check_name
from rowbank_proto.v1 import shard_pb2 as pb

_REMEMBERED = 1 << 17
_GONE = float("-inf")
_LONGEST_GAP_SECONDS = 2.0  # Live ranks call at least this often.


class Ranks:
    def __init__(self) -> None:
        self._heard: OrderedDict[tuple[str, int], float] = OrderedDict()
        self._clock, self._read_at = 0.0, time.monotonic()

    def hear(self, job: str, rank: int, goodbye: bool = False) -> None:
        check_name(job, "job")
        if self._heard.get((job, rank)) != _GONE:
            self._heard[job, rank] = _GONE if goodbye else self._now()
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
                    f"rank {rank} failed or closed its connection before step {turn.step};"
                    " ranks with fewer batches must train inside cluster.join()"
                )
            if self._now() - heard > turn.rank_timeout:
                raise RankLost(
                    f"rank {rank} is dead or cut off: it sent no heartbeat for"
                    f" {turn.rank_timeout:g} s"
                )

    def _now(self) -> float:
        """A clock that stops while the shard is stalled or cut off, which is no rank's fault."""
        before, self._read_at = self._read_at, time.monotonic()
        self._clock += min(self._read_at - before, _LONGEST_GAP_SECONDS)
        return self._clock
