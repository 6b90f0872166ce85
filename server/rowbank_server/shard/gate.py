"""Which calls a shard lets in during a move, and after one."""

import time

from rowbank_proto.errors import Busy, Fenced, Moved, SnapshotLost
from rowbank_proto.specs import check_name
from rowbank_proto.v1 import shard_pb2 as pb

from ..recovery.journal import Journal
from ..recovery.records import Kind

Phase = pb.MoveRequest
_PAUSE_SECONDS = 5.0  # After which a mover that has gone silent stops holding up training.


class Gate:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._state, self._moves = journal, journal.state, journal.state.moves
        # The pause is not logged. If it ends early, the shard refuses to prepare that attempt.
        self._attempt, self._is_sealed, self._until = "", False, 0.0

    def check(self, header: pb.Header) -> None:
        """Refuse a caller who may take the tables to be where they no longer are."""
        moves = self._moves
        if moves.attempt and moves.concerns(header.namespace):
            if header.roster != moves.stored.prepared.roster.number:
                raise Busy(
                    "the tables are switching to a new placement; if the command that moves them"
                    " was stopped, run it again"
                )
            # Only a shard that has switched can have told the caller that number.
            switch = pb.MoveRequest(phase=Phase.SWITCH, attempt=moves.attempt)
            self._journal.commit(Kind.MOVE, switch, switch.SerializeToString())
        if header.mover:
            self._check_mover(header)
        elif header.roster < moves.number_of(header.namespace) or moves.is_retired():
            raise Moved("the tables have moved")

    def check_change(self, kind: Kind, header: pb.Header) -> None:
        paused = self._is_paused() and self._moves.concerns(header.namespace) and not header.mover
        if paused and (self._is_sealed or kind != Kind.FINISH):
            raise Busy("the last rows of a move are being copied")

    def move(self, request: pb.MoveRequest, data: bytes) -> pb.MoveReply:
        phase, attempt, reply = request.phase, request.attempt, pb.MoveReply()
        is_current = self._is_paused() and attempt == self._attempt
        if phase in (Phase.FREEZE, Phase.SEAL, Phase.PREPARE):
            self._check_mover(request.header)
            check_name(attempt, "attempt")
            if phase == Phase.FREEZE and attempt != self._attempt:
                self._attempt, self._is_sealed, is_current = attempt, False, True
            if not is_current or (phase == Phase.PREPARE and not self._is_sealed):
                raise SnapshotLost("the shard restarted or stopped waiting before the switch")
            self._is_sealed |= phase == Phase.SEAL
        elif phase == Phase.THAW and is_current and not request.header.mover:
            raise Busy("the mover is still at work")
        if phase not in (Phase.FREEZE, Phase.SEAL):
            self._journal.commit(Kind.MOVE, request, data)
        if phase in (Phase.FREEZE, Phase.SEAL, Phase.PREPARE):
            self._until = time.monotonic() + _PAUSE_SECONDS
        elif is_current or phase in (Phase.BEGIN, Phase.ABORT):
            self._until = 0.0
        if phase in (Phase.BEGIN, Phase.FREEZE, Phase.SEAL):
            for name in filter(self._moves.concerns, self._state.writers):
                reply.namespaces.append(self._state.writers[name].hand_over(name))
                reply.namespaces[-1].has_tables = bool(self._state.catalog.tables(name))
        self._state.position(reply.position)
        reply.switched = attempt in self._moves.stored.switched
        return reply

    def _is_paused(self) -> bool:
        return bool(self._moves.mover) and time.monotonic() < self._until

    def _check_mover(self, header: pb.Header) -> None:
        if not header.mover or header.mover != self._moves.mover:
            raise Fenced(
                "this move was aborted, or another process has taken it over; run one move at a"
                " time, and in a job on one rank"
            )
