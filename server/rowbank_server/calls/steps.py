"""Claiming a namespace, and the stage and finish of a step (docs/protocol.md)."""

import functools
import time

import numpy as np

from rowbank_proto import limits
from rowbank_proto.arrays import WIRE_HYPER
from rowbank_proto.errors import Fenced, InvalidInput, LimitExceeded, RolledBack
from rowbank_proto.framing import unframe, unpack
from rowbank_proto.specs import check_name
from rowbank_proto.v1 import shard_pb2 as pb

from ..state.hyper import check_hyper
from ..state.jobs import ShardSession, StagedShare, Writers
from ..state.shard_state import Change, ShardState
from ..state.staged_messages import StagedMessage, read_message
from ..state.update import Update
from .row_limits import raise_horizons, report_ages

Kind = pb.StageRequest
_KINDS, _MAX_NOTE = frozenset(Kind.Kind.values()), 1 << 16
_ACTIVITY: dict[int, str] = {
    Kind.FUSED: "a backward pass",
    Kind.STEPPED: "an optimizer step",
    Kind.SKIP: "skip_step",
    Kind.BARRIER: "a call that every rank must make, such as save or load",
}


def fenced(namespace: str) -> Fenced:
    return Fenced(
        f"this job was fenced: a newer job writes to namespace {namespace!r}. Give each job its"
        " own namespace, or connect with read_only=True to read beside a trainer"
    )


def prepare_claim(state: ShardState, request: pb.ClaimRequest, data: bytes) -> Change:
    namespace, epoch = request.header.namespace, request.header.epoch
    writers = state.writers.get(namespace, Writers())
    if (writers.job, writers.epoch) == (request.job, epoch):
        return None
    unused = None
    if not state.replaying:
        unused = _check_claim(state, request, writers)
    elif epoch <= writers.epoch:  # The namespace had been forgotten, to make room for another.
        writers = Writers()

    def change() -> None:
        if unused is not None:
            del state.writers[unused]
        state.writers[namespace] = writers
        writers.take_over(request.job, epoch)

    return change


def _check_claim(state: ShardState, request: pb.ClaimRequest, writers: Writers) -> str | None:
    """Check a claim. Returns a namespace without tables, if one must be forgotten for room."""
    namespace, epoch = request.header.namespace, request.header.epoch
    check_name(request.job, "job")
    if request.job in writers.fenced or epoch <= writers.epoch:
        raise fenced(namespace)
    if epoch > writers.epoch + 2**32:
        raise InvalidInput(f"epoch {epoch} is too far beyond {writers.epoch}")
    if namespace in state.writers or len(state.writers) < limits.MAX_NAMESPACES:
        return None
    unused = next((name for name in state.writers if not state.catalog.tables(name)), None)
    if unused is None:
        raise LimitExceeded(f"a shard holds at most {limits.MAX_NAMESPACES} namespaces")
    return unused


def check_turn(turn: pb.Turn) -> None:
    check_name(turn.session, "session")
    if not turn.rank < turn.world <= limits.MAX_RANKS or turn.step >= 2**63:
        raise InvalidInput(f"rank {turn.rank} of {turn.world} at step {turn.step} is not valid")


def prepare_stage(state: ShardState, request: pb.StageRequest, data: bytes) -> Change:
    turn, namespace = request.turn, request.header.namespace
    if not state.replaying:
        check_turn(turn)
        if request.kind not in _KINDS or len(request.note) > _MAX_NOTE:
            raise InvalidInput(f"a step cannot be of kind {request.kind} or carry so long a note")
    writers = state.writers[namespace]
    known = writers.sessions.get(turn.session)
    if known is None or known.epoch < writers.epoch:
        known = ShardSession(turn.session, writers.epoch, turn.step)
    if known.world not in (0, turn.world):
        raise InvalidInput(f"rank {turn.rank} counts {turn.world} ranks, the others {known.world}")
    share = known.shares.get(turn.rank, StagedShare(request.kind))
    leaving = request.kind == Kind.LEAVE
    if turn.rank in known.left or (
        not leaving and (turn.step < known.step or request.piece in share.requests)
    ):
        return None
    is_early = not request.more and not max(share.requests, default=-1) < request.piece == len(
        share.requests
    )
    if turn.step > known.step or is_early or share.complete:
        raise InvalidInput(
            f"rank {turn.rank} sent message {request.piece} of step {turn.step} out of order;"
            f" the shard is at step {known.step}"
        )
    payload = unframe(pb.StageRequest, data)[1]
    message = read_message(state.recent, request, payload, state.replaying)
    if not state.replaying:
        _check_message(state, request, message, data)
    store = state.store
    if len(message.values) and not store.kernels.is_host:
        # They travel while the other ranks stage. Any that find no room go with the commit.
        room = store.device.gradient_bytes - state.sent_bytes()
        if message.values.nbytes <= room:
            message = message._replace(sent=store.kernels.send(message.values))

    def change() -> None:
        writers.forget_old_epochs()
        session = writers.session(turn.session, turn.step)
        session.world = turn.world
        if leaving:
            session.left.add(turn.rank)
            session.shares.pop(turn.rank, None)
        else:
            _add(session, share, request, data, message)
        judge(state, session)

    return change


def _check_message(
    state: ShardState, request: pb.StageRequest, message: StagedMessage, data: bytes
) -> None:
    segments = message.share.segments
    check_hyper(state.catalog, segments["cell"], message.hyper)
    if len(segments) and request.kind not in (Kind.FUSED, Kind.STEPPED):
        raise InvalidInput(f"a {Kind.Kind.Name(request.kind)} step cannot carry gradients")
    for local in map(state.catalog.owners.__getitem__, set(segments["cell"].tolist())):
        if local.rolled_back:
            raise RolledBack.of(local.namespace, local.name, "trained")
    groups = message.share.groups
    state.check_resident_rows(groups.cells, groups.counts, groups.ids)
    if max(state.catalog.cells["step"][segments["cell"]].tolist(), default=0) >= limits.MAX_STEP:
        raise LimitExceeded(f"a table cannot take more than {limits.MAX_STEP} steps")
    staged = state.staged_bytes()
    if staged + len(data) > limits.MAX_STAGED_BYTES:
        raise LimitExceeded(
            f"uncommitted steps would take {staged + len(data)} bytes of the shard;"
            f" the limit is {limits.MAX_STAGED_BYTES}"
        )


def _add(
    session: ShardSession,
    share: StagedShare,
    request: pb.StageRequest,
    data: bytes,
    message: StagedMessage,
) -> None:
    share.requests[request.piece], share.messages[request.piece] = data, message
    share.complete, share.want_norm, share.note = not request.more, request.want_norm, request.note
    session.shares[request.turn.rank] = share
    session.touched = time.monotonic()


def restore_message(state: ShardState, data: bytes) -> None:
    """Put back a staged message from a recovery point; `judge` its session afterwards."""
    request, payload = unframe(pb.StageRequest, data)
    session = state.writers[request.header.namespace].sessions[request.turn.session]
    share = session.shares.get(request.turn.rank, StagedShare(request.kind))
    _add(session, share, request, data, read_message(state.recent, request, payload, trusted=True))


def judge(state: ShardState, session: ShardSession) -> None:
    """Give the verdict on a step, if every rank is in."""
    if not session.shares or session.missing():
        return
    ranks = sorted(session.shares)
    shares = [session.shares[rank] for rank in ranks]
    verdict = pb.Verdict(state=pb.Verdict.READY)
    doing: dict[int, int] = {}  # Each kind's lowest rank.
    for rank, share in zip(ranks, shares):
        doing.setdefault(share.kind, rank)
    if Kind.BARRIER not in doing:
        doing.pop(Kind.SKIP, None)
    if doing:
        decider = min(doing.values())
        verdict.deciders[:], verdict.note = [decider], session.shares[decider].note
    if len(doing) > 1:
        places = "; ".join(f"rank {rank} is in {_ACTIVITY[kind]}" for kind, rank in doing.items())
        verdict.reason = f"the ranks are out of step: {places}"
    session.update = Update(state.catalog, session.messages())
    names, norms = session.update.judge(any(share.want_norm for share in shares))
    verdict.non_finite[:] = names
    verdict.squared_norms.update(norms)
    report_ages(state, session.messages(), verdict)
    session.verdict = verdict


def prepare_finish(state: ShardState, request: pb.FinishRequest, data: bytes) -> Change:
    namespace = request.header.namespace
    writers = state.writers[namespace]
    known = writers.sessions.get(request.session)
    if (known is None and request.commit) or (known and request.step < known.step):
        return None
    if (known and request.step > known.step) or request.step >= 2**63:
        raise InvalidInput(f"step {request.step} cannot end before the steps before it")
    payload = unframe(pb.FinishRequest, data)[1]
    handles, hyper = unpack(request, payload, np.int64, WIRE_HYPER)
    if len(handles) != len(hyper):
        raise InvalidInput(f"{len(hyper)} sets of hyper-parameters came for {len(handles)} cells")
    numbers = handles
    if len(handles):
        numbers = state.catalog.find(namespace, handles)
        numbers, hyper = numbers[numbers > 0], hyper[numbers > 0]
    if not state.replaying:
        _check_finish(request, known, len(handles))
        if len(numbers):
            check_hyper(state.catalog, numbers, hyper)

    decision = pb.FinishRequest()  # Whole, so that another client can send it to other shards.
    decision.CopyFrom(request)
    decision.payload = bytes(payload)

    def change() -> None:
        session = known or writers.session(request.session, request.step)
        if request.commit and session.update:
            if len(numbers):
                session.update.override(numbers, hyper)
            state.unapplied = functools.partial(apply, session.update, state.sequence)
        session.end(decision)

    def apply(update: Update, sequence: int) -> None:
        update.apply(state.store, sequence, request.scale)
        if request.horizons:
            raise_horizons(state, namespace, request.horizons)

    return change


def _check_finish(request: pb.FinishRequest, known: ShardSession | None, cells: int) -> None:
    check_name(request.session, "session")
    if cells > limits.MAX_SEGMENTS:
        raise LimitExceeded(f"a commit names {cells} cells; the limit is {limits.MAX_SEGMENTS}")
    if len(request.reason) > _MAX_NOTE:
        raise LimitExceeded(f"the reason for an abort is over {_MAX_NOTE} characters")
    if known and request.commit:
        if known.verdict is None or known.verdict.non_finite or known.verdict.reason:
            raise InvalidInput(f"step {request.step} is incomplete or refused; it cannot commit")
        if not 0 <= request.scale <= 1:
            raise InvalidInput(f"a commit's scale must be from 0 to 1, not {request.scale}")


def verdict_on(writers: Writers, name: str, step: int, world: int = 0) -> pb.Verdict:
    session, verdict = writers.sessions.get(name), pb.Verdict()
    if session is None or step > session.step:
        verdict.missing[:] = range(world)
    elif step == session.step:
        verdict.CopyFrom(session.verdict or pb.Verdict(missing=session.missing()))
    elif step == session.step - 1 and session.last_verdict:
        verdict.CopyFrom(session.last_verdict)
    else:  # The later steps ended without the caller, which only aborts can.
        verdict.state, verdict.reason = pb.Verdict.ABORTED, "another rank gave the step up"
    return verdict
