"""When a server may ask etcd for other roles. tests/pairs/model.py checks these rules' ideas."""

from rowbank_proto.v1.pair_pb2 import PairRecord, PairStatus

Roles = tuple[str, str]  # The copies that are primary, and standby or "".


def is_named(record: PairRecord, copy: str) -> bool:
    return copy in (record.primary, record.standby)


def is_fit(peer: PairStatus | None, copy: str) -> bool:
    """Whether the other server answers as that copy, with all of its log and able to add to it."""
    return bool(
        peer and peer.copy == copy and peer.is_open and not (peer.is_doubtful or peer.failure)
    )


def may_begin(me: PairStatus, peer: PairStatus | None) -> bool:
    """Whether it may write a pair's first record. An empty copy never wins over one with rows."""
    if (me.has_data and me.record.generation) or (peer and is_named(peer.record, peer.copy)):
        return False
    return me.has_data or bool(peer and not peer.has_data and me.copy < peer.copy)


def is_outdated(record: PairRecord, me: PairStatus) -> bool:
    """Whether etcd has gone back, as after a restore, in a way that concerns this copy."""
    concerns = is_named(record, me.copy) or is_named(me.record, me.copy)
    return concerns and record.generation < me.record.generation


def contradicts(record: PairRecord, me: PairStatus) -> bool:
    """Whether the record says that the other has led since before this copy last did."""
    has_led = me.record.primary == me.copy != record.primary
    return has_led and record.term <= me.record.generation


def may_restore(me: PairStatus, peer: PairStatus | None) -> bool:
    """Whether the record that this server remembers is surely the newest, if etcd has lost it."""
    record = me.record
    if (record.primary, record.standby) == (me.copy, ""):  # Nobody else could have changed it.
        return True
    copies = {record.primary, record.standby}
    return bool(
        peer and copies == {me.copy, peer.copy} and peer.record.generation <= record.generation
    )


def may_go_alone(me: PairStatus, peer: PairStatus | None, other: str) -> bool:
    """Whether a named copy may remove the `other`. `peer` is None if that is long silent."""
    if not me.is_doubtful:
        return not is_fit(peer, other)
    # The other may be the fuller one, so it must be heard.
    if peer is None or peer.copy != other:
        return peer is not None
    own, theirs = ((status.sequence, status.copy) for status in (me, peer))
    return peer.is_open and peer.is_doubtful and own > theirs
