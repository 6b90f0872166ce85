"""One server of a pair: it takes the role that etcd gives it, and asks for another when it must.

It has three threads: this file's deals with etcd, one watches the other server, and one follows it.
"""

import copy
import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any

from rowbank_proto.errors import Busy, Error, InvalidInput, NotPrimary, StorageError
from rowbank_proto.framing import unframe
from rowbank_proto.v1.pair_pb2 import PairRecord, PairStatus

from . import rules
from .arbiter import Arbiter, Revision
from .feed import Feed
from .follower import Follower, Host
from .peer import Peer
from .replica import Replica
from .watch import LEASE_SECONDS, TAKEOVER_SECONDS, PeerWatch

log = logging.getLogger(__name__)

_READ_SECONDS = 1.0  # Between readings of a record that nothing suggests has changed.
_STALL_SECONDS = 20.0  # For a standby that answers, but does not log a change.
_HANDOVER_SECONDS = 3.0
_LEAST_FREE_BYTES = 512 << 20  # Below it, no files are kept for a copy that is not in sync.


class Member:
    def __init__(self, peer: Peer, arbiter: Arbiter, host: Host) -> None:
        self.name, self._directory, self._host = host.traits.pair, host.directory, host
        self._arbiter, self._replica = arbiter, Replica(host.directory)
        self._follower = Follower(self._replica, peer, host)
        self._news, self._acting = threading.Event(), threading.Lock()
        self._watch = PeerWatch(copy.copy(peer), self.status, self._news.set)
        self._feed: Feed | None = None  # While it leads.
        self._reading: Revision | None = None  # The latest, while etcd has a record to go by.
        self._inherited: int | None = None  # The generation that it found as it started.
        self._is_leaving = False
        self._joining = 0  # The sequence number that a standby needs, before it can be named.
        self._read_at, self._trouble = -_READ_SECONDS, "it has yet to read its record in etcd"

    @property
    def copy(self) -> str:
        return self._replica.state.copy

    @property
    def is_ready(self) -> bool:
        """Whether it is the primary, or a standby that is in sync."""
        me = self.status()
        return me.leads or bool(self._reading and rules.is_fit(me, me.record.standby))

    def start(self) -> None:
        for work in (self._watch.run, self._keep_roles, lambda: self._follower.run(self._leader)):
            threading.Thread(target=self._run, args=[work], daemon=True).start()

    def status(self) -> PairStatus:
        replica, shard = self._replica, self._follower.shard
        status = PairStatus(copy=self.copy, record=replica.state.record, leads=bool(self._feed))
        status.MergeFrom(self._host.traits)
        status.has_data, status.is_doubtful = replica.has_data, replica.is_doubtful
        status.is_open, status.sequence = bool(shard), shard.journal.state.sequence if shard else 0
        status.silent_seconds = self._watch.silence
        if not status.leads:
            status.failure = "it is stopping" if self._is_leaving else self._follower.failure
        return status

    def figures(self) -> dict[str, float]:
        me, peer = self.status(), None if self._watch.trouble else self._watch.last
        is_behind = peer and not me.record.standby
        return {
            "pair_primary": me.leads,
            "pair_in_sync": bool(me.record.standby) and self.is_ready,
            "pair_peer_up": bool(peer),
            "pair_lag_changes": abs(me.sequence - peer.sequence) if peer and is_behind else 0,
            "pair_arbiter_up": not self._trouble,
            "pair_generation": me.record.generation,
        }

    def check(self) -> None:
        """Raise unless it may answer clients."""
        if feed := self._feed:
            if feed.required and time.monotonic() > self._watch.lease:
                raise NotPrimary(f"it cannot tell whether it still leads pair {self.name!r}")
            return
        me, recovery = self.status(), self._directory.progress.refusal()
        why = self._trouble or me.failure or (str(recovery) if recovery.progress else "")
        why = why or (self._watch.trouble and f"its peer {self._watch.trouble}")
        if not (why or self._leader() or rules.is_named(me.record, me.copy)):
            why = "its copy is empty or out of date, so it waits for the one that is not"
        error = NotPrimary(f"it is not the primary of pair {self.name!r}{why and ': '}{why}")
        error.progress = recovery.progress * (me.record.primary == me.copy)
        raise error

    def answer(self, method: str, data: bytes, carry: Any = os.pread) -> bytes:
        """A call from the other server. All but Status may block. `carry` gets part of a file."""
        try:
            if method == "Seed":
                return self.leading().seed()
            if method != "Status":
                find = self.leading().fetch if method == "Fetch" else self.leading().follow
                path, offset, size = find(data)
                with open(path, "rb", 0) as file:
                    return carry(file.fileno(), size, offset)
        except OSError as error:
            raise Busy(f"the primary cannot read its files: {error}") from None
        if (peer := unframe(PairStatus, data)[0]).pair != self.name:
            raise InvalidInput(f"is a server of pair {self.name!r}, not {peer.pair!r:.80}")
        if peer.record.generation > self._replica.state.record.generation:
            self._read_at = -_READ_SECONDS
            self._news.set()
        return self.status().SerializeToString()

    def hand_over(self) -> None:
        """Exchange roles with the standby."""
        with self._acting:
            feed, shard = self.leading(), self._follower.shard
            try:
                self._adopt(self._arbiter.read())
                standby = self._replica.state.record.standby
                peer = None if self._watch.trouble else self._watch.last
                if not (shard and self._reading and rules.is_fit(peer, standby)):
                    raise InvalidInput(f"pair {self.name!r} has no standby in sync to switch to")
                self._host.locked(shard.stop_leading)
                try:
                    if wait(filter(None, [feed.confirmation()]), _HANDOVER_SECONDS).not_done:
                        raise Busy("the standby is too slow")
                    self._swap((standby, self.copy))
                finally:
                    self._step_down()
                    self._adopt(self._reading)  # If nothing changed, it leads again.
            except Busy as error:
                raise Error(f"pair {self.name!r} could not switch: {error}") from None

    def leave(self) -> None:
        """Hand over before it stops, and have the other server drop it without a pause.

        It never takes itself out of the record, since the other may have been lost just now.
        """
        try:
            if self._feed and self._replica.state.record.standby:
                self.hand_over()
        except Error as error:
            log.warning("it stops without handing over: %s", error)
        self._is_leaving, deadline = True, time.monotonic() + _HANDOVER_SECONDS
        while self._replica.state.record.standby == self.copy and time.monotonic() < deadline:
            time.sleep(0.01)
        with self._acting:
            self._follower.is_stopped = True

    def leading(self) -> Feed:
        if not (feed := self._feed):
            raise NotPrimary(f"it is not the primary of pair {self.name!r}")
        return feed

    def _leader(self) -> PairStatus | None:
        peer, record = self._watch.last, self._replica.state.record
        is_heard = self._reading and not self._watch.trouble
        return peer if is_heard and peer and peer.leads and peer.copy == record.primary else None

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            if not isinstance(error, Error | OSError):
                log.exception("the pair's work failed")
            self._host.fail(str(error))

    def _note(self, trouble: str) -> None:
        if trouble and trouble[:20] != self._trouble[:20]:
            log.warning("%s", trouble)
        self._trouble = trouble

    def _keep_roles(self) -> None:
        self._watch.has_tried.wait()
        while True:
            self._news.clear()
            if self._watch.last and self._watch.last.copy == self.copy:
                raise InvalidInput(
                    "--peer is this server itself, or has a copy of its data directory; give the"
                    " second server of a pair an empty one"
                )
            with self._acting:
                if self._follower.is_stopped:
                    return
                try:
                    self._review()
                except Busy as error:
                    self._read_at = -_READ_SECONDS  # A swap with no answer may have taken effect.
                    self._note(str(error))
            self._news.wait(_READ_SECONDS)

    def _review(self) -> None:
        if time.monotonic() > self._read_at + _READ_SECONDS or not self._reading:
            self._read_at, reading = time.monotonic(), self._arbiter.read()
            if self._inherited is None:
                self._inherited = reading.record.generation
            me, peer = self.status(), None if self._watch.trouble else self._watch.last
            if not reading.record.generation and rules.may_begin(me, peer):
                first = PairRecord(generation=1, term=1, identity=self._directory.identity)
                first.primary = me.copy
                reading = self._arbiter.swap(reading, first)
            elif rules.is_outdated(reading.record, me) and rules.may_restore(me, peer):
                log.warning("etcd has lost the pair's latest record, which is put back")
                self._inherited = max(self._inherited, me.record.generation * (not me.leads))
                reading = self._arbiter.swap(reading, me.record)
            self._adopt(reading)
        if self._reading:
            if roles := self._wanted():
                self._swap(roles)
            self._adopt(self._reading)  # Its copy may have opened since.

    def _wanted(self) -> rules.Roles | None:
        """The roles to ask etcd for, if any."""
        me, feed, watch = self.status(), self._feed, self._watch
        record, is_gone = me.record, watch.is_gone(LEASE_SECONDS if feed else TAKEOVER_SECONDS)
        peer = None if is_gone else watch.last
        if not (me.is_open and rules.is_named(record, me.copy)):
            return None
        other = feed.required if feed else ({record.primary, record.standby} - {me.copy}).pop()
        if other and (peer or is_gone) and rules.may_go_alone(me, peer, other):
            return me.copy, ""
        if not feed:
            # A swap of an earlier start may still be on its way, and must not take effect now.
            is_inherited = record.primary == me.copy and record.generation == self._inherited
            return (me.copy, record.standby) if is_inherited else None
        is_deaf = peer and peer.silent_seconds > LEASE_SECONDS
        if other and (is_deaf or feed.waited > _STALL_SECONDS):
            return me.copy, ""
        if not other and feed.is_near and not is_deaf and rules.is_fit(peer, feed.follower):
            if not watch.trouble:
                feed.require(feed.follower)  # From here on, nothing is answered without it.
                self._joining = self.status().sequence
        elif not other and (is_gone or self._directory.free < _LEAST_FREE_BYTES):
            feed.forget_follower()
        has_joined = feed.required == feed.follower != record.standby
        return (me.copy, feed.required) if has_joined and feed.logged >= self._joining else None

    def _swap(self, roles: rules.Roles) -> None:
        shard = self._follower.shard
        assert self._reading and shard
        old, (primary, standby) = self._reading.record, roles
        if self._feed and primary == self.copy and not standby:
            # Or a loss of power could leave it with less than the standby that it gives up.
            self._host.locked(shard.journal.log.flush)
        record = PairRecord(identity=old.identity, primary=primary, standby=standby)
        record.generation = old.generation + 1
        record.term = old.term if primary == old.primary else record.generation
        self._adopt(self._arbiter.swap(self._reading, record))

    def _adopt(self, reading: Revision) -> None:
        """Take the role that the record gives."""
        me, record, shard = self.status(), reading.record, self._follower.shard
        if not record.generation or rules.is_outdated(record, me):
            self._reading, state = None, "an outdated" if record.generation else "no"
            return self._note(
                f"etcd has {state} record at {self._arbiter.key}; it waits for its peer"
            )
        if rules.contradicts(record, me):
            raise StorageError(
                f"etcd's record at {self._arbiter.key} overlooks that this server has led since. It"
                " was restored from a backup, and the peer may lack changes that this copy has"
            )
        self._reading, self._trouble = reading, ""
        if record.primary != me.copy:
            self._step_down()
        if record != me.record:
            self._replica.store(record=record)
            leader = f"primary, with {'a' if record.standby else 'no'} standby"
            role = {record.primary: leader, record.standby: "standby"}.get(me.copy, "out of sync")
            log.info("pair %r, generation %d: it is now %s", self.name, record.generation, role)
            self._watch.poke.set()
            if feed := self._feed:
                feed.is_near = False
                feed.require(record.standby)
        is_due = record.primary == me.copy and record.generation != self._inherited
        if is_due and shard and not self._feed and not (me.is_doubtful and record.standby):
            self._host.locked(shard.lead)
            self._feed, self._replica.is_doubtful = Feed(shard.journal, record.standby), False
            self._follower.failure = ""
            self._watch.poke.set()

    def _step_down(self) -> None:
        feed, self._feed = self._feed, None
        if feed and (shard := self._follower.shard):
            feed.close()
            self._host.locked(shard.stop_leading)
