"""How fast a move copies."""

import time

from rowbank_proto.v1 import shard_pb2 as pb

from .participants import Participants

_ASK_SECONDS, _QUIET_SECONDS = 0.5, 5.0
_REST = 1.0  # Seconds of rest for each second of copying.


class Pace:
    def __init__(self, participants: Participants, rate: int | None) -> None:
        """Without a `rate`, in bytes a second, it gives way to training and is otherwise fast."""
        self._participants, self._rate = participants, rate
        self._steps = _steps_in([participants.stats[link] for link in participants.old])
        self._due = self._asked = self._woke = time.monotonic()
        self._trained = -_QUIET_SECONDS

    def rest(self, size: int, is_first_pass: bool) -> None:
        """Call this after copying that many bytes."""
        now = time.monotonic()
        if self._rate:
            self._due = max(self._due, now - 1) + size / self._rate
            time.sleep(max(self._due - now, 0))
        elif is_first_pass and self._is_training(now):  # Later passes must outrun the trainers.
            time.sleep(_REST * min(now - self._woke, 1))
        self._woke = time.monotonic()

    def _is_training(self, now: float) -> bool:
        if now > self._asked + _ASK_SECONDS:
            participants, self._asked = self._participants, now
            stats = participants.connection.each(
                lambda x: x.call("Stats", pb.StatsRequest()), participants.old
            )
            if (steps := _steps_in(stats)) != self._steps:
                self._steps, self._trained = steps, now
        return now < self._trained + _QUIET_SECONDS


def _steps_in(stats: list[pb.ShardStats]) -> int:
    return sum(table.step for own in stats for table in own.tables)
