"""Where this rank's current step stands."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

from numpy.typing import NDArray

from rowbank_proto.errors import Error
from rowbank_proto.v1 import shard_pb2 as pb

Phase = Enum("Phase", "IDLE STAGING STAGED ENDING FAILED")
# Gives the arrays of a commit. They name cells, so they are made anew after a move.
Overrides = Callable[[], Sequence[NDArray[Any]]]


class Step:
    """Only `Session` moves it on. Each move is one method, which names the phases it may leave."""

    def __init__(self) -> None:
        self.number, self.phase = 0, Phase.IDLE
        self.deciders: Sequence[int] = ()  # The rank that speaks for all, once the step is staged.
        self.horizons: dict[str, int] = {}  # Those that its commit would move.
        self.ending = pb.FinishRequest()  # The commit or abort, which every shard is owed.
        self.overrides: Overrides = tuple
        self.failure = Error()

    def begin(self) -> None:
        self._move(Phase.STAGING, Phase.IDLE)

    def staged(self, deciders: Sequence[int], horizons: dict[str, int]) -> None:
        self.deciders, self.horizons = deciders, horizons
        self._move(Phase.STAGED, Phase.STAGING)

    def decided(self, ending: pb.FinishRequest, overrides: Overrides = tuple) -> None:
        self.ending, self.overrides = ending, overrides
        self._move(Phase.ENDING, Phase.STAGING, Phase.STAGED)

    def ended(self) -> None:
        """Every shard has the ending, from this rank or from the one that it followed."""
        self._move(Phase.IDLE, Phase.ENDING, Phase.STAGED)
        self.number += 1

    def failed(self, failure: Error) -> None:
        """This rank can take no further step, and only a new job can tell how this one ends."""
        self.failure, self.phase = failure, Phase.FAILED

    def _move(self, phase: Phase, *allowed: Phase) -> None:
        assert self.phase in allowed, f"a step cannot go from {self.phase.name} to {phase.name}"
        self.phase = phase
