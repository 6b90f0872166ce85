"""Every order of events under the rules for roles in docs/standby.md, within small bounds.

It follows pair/member.py and pair/rules.py, and allows more than they do wherever they consult a
clock or the other server's status. What keeps it finite:

- A server that is down, frozen or cut off is one that takes no step for a while.
- A copy's id is its server's number. Once it is emptied, whatever named it names `GONE`.
- Revisions are not counted: a reading is of the present one, or it is stale.
- Of the swaps against one revision only one can succeed, so the others are left out. It lands at
  any later time, and its sender finds out only by reading, as if every answer were lost.
- A change is acknowledged as soon as it may be.
"""

import collections
import enum
from typing import NamedTuple

NOBODY, GONE = -1, 2
TWO_PRIMARIES, LOST_CHANGE = "two primaries acknowledge", "an acknowledged change is lost"


class Rule(enum.Enum):
    """The value is its number in the docs, with a letter for each clause."""

    ROLES_CHANGE_BY_COMPARE_AND_SWAP = "0a"
    AN_EMPTIED_COPY_GETS_A_NEW_ID = "0b"
    WAIT_FOR_THE_STANDBY = "1"
    GO_ALONE_ONLY_ONCE_RECORDED = "2"
    ONLY_THE_STANDBY_TAKES_OVER = "3a"
    A_NEW_PRIMARY_STOPS_FOLLOWING = "3b"
    WAIT_BEFORE_NAMING = "4a"
    NAME_ONLY_ONCE_CAUGHT_UP = "4b"
    WAIT_UNTIL_THE_RECORD_CHANGES = "4c"
    SWAP_AFTER_A_RESTART = "5"
    A_DOUBTFUL_STANDBY_IS_NOT_PROMOTED = "6a"
    A_DOUBTFUL_PRIMARY_KEEPS_ITS_STANDBY = "6b"
    A_NAMED_COPY_IS_NOT_OVERWRITTEN = "7"
    A_COPY_NEVER_REMOVES_ITSELF = "8"


class Feed(NamedTuple):
    required: int
    follower: int = NOBODY
    logged: int = -1  # How many changes the follower was last known to have.
    joining: int = 0  # How many it needs, to be named.


class Server(NamedTuple):
    log: tuple[int, ...] = ()
    is_doubtful: bool = False
    record: tuple[int, int] | None = None  # The primary and the standby, as it last read them.
    is_current: bool = False  # That reading has etcd's present revision.
    is_inherited: bool = False  # It is the first since the server started.
    feed: Feed | None = None  # While it leads.
    is_condemned: bool = False  # It has been told that it cannot follow, and has yet to act.


class State(NamedTuple):
    servers: tuple[Server, Server]
    record: tuple[int, int]
    swap: tuple[int, int] | None = None  # On its way to etcd.
    acknowledged: frozenset[int] = frozenset()
    changes: int = 0
    faults: int = 0
    is_ruined: bool = False  # Faults have emptied every copy in sync, or put it in doubt.

    def set(self, me, **fields):
        own, other = self.servers[me]._replace(**fields), self.servers[1 - me]
        return State((other, own) if me else (own, other), *self[1:])


class Outcome(NamedTuple):
    flaw: str | None
    steps: list[str]  # The shortest way to it.
    states: int
    events: set[str]  # Every kind that took place.


class Model:
    def __init__(self, changes, faults, without=None):
        self._changes, self._faults, self._without = changes, faults, without

    def explore(self):
        own = Server(record=(0, 1), is_current=True)
        start = State((own._replace(feed=Feed(1)), own), (0, 1))
        came_from, queue, events = {start: None}, collections.deque([start]), set()
        while queue:
            state = queue.popleft()
            if flaw := self._flaw(state):
                steps = []
                while came_from[state]:
                    state, who, event = came_from[state]
                    steps.insert(0, f"{who} {event}")
                return Outcome(flaw, steps, len(came_from), events)
            for who, event, after in self._steps(state):
                events.add(event)
                if (after := self._acknowledge(after)) not in came_from:
                    came_from[after] = state, who, event
                    queue.append(after)
        return Outcome(None, [], len(came_from), events)

    def _keeps(self, rule):
        return rule is not self._without

    def _flaw(self, state):
        able = [own for me, own in enumerate(state.servers) if self._could_acknowledge(state, me)]
        if len(able) > 1:
            return TWO_PRIMARIES
        has_all = state.acknowledged.issubset
        if able and not has_all(able[0].log):  # Even after a ruin, nothing is lost in silence.
            return LOST_CHANGE
        logs = [own.log for me, own in enumerate(state.servers) if me in state.record]
        if state.acknowledged and not (state.is_ruined or any(map(has_all, logs))):
            return LOST_CHANGE
        return None

    def _could_acknowledge(self, state, me):
        """Whether a new change would be, with no further change of roles."""
        feed = state.servers[me].feed
        return bool(feed) and (
            self._is_alone(feed) or (feed.required == 1 - me and self._can_follow(state, 1 - me))
        )

    def _is_alone(self, feed):
        return feed.required == NOBODY or not self._keeps(Rule.WAIT_FOR_THE_STANDBY)

    def _can_follow(self, state, me):
        own, other = state.servers[me], state.servers[1 - me]
        if not own.record or own.is_doubtful or own.is_condemned:
            return False
        if own.record[0] != 1 - me and self._keeps(Rule.A_NEW_PRIMARY_STOPS_FOLLOWING):
            return False
        return other.log[: len(own.log)] == own.log

    def _acknowledge(self, state):
        for own in state.servers:
            if (feed := own.feed) and (self._is_alone(feed) or feed.required == feed.follower):
                safe = own.log if self._is_alone(feed) else own.log[: max(feed.logged, 0)]
                if not state.acknowledged.issuperset(safe):
                    state = state._replace(acknowledged=state.acknowledged.union(safe))
        return state

    def _steps(self, state):
        if state.swap:
            after = state.set(0, is_current=False).set(1, is_current=False)
            yield "etcd", "swaps", after._replace(record=state.swap, swap=None)
        for me, own in enumerate(state.servers):
            kinds = [self._read] * (not own.is_current)
            kinds += [self._meet_fault] * (state.faults < self._faults)
            if own.record:
                kinds += [self._follow, self._lead if own.feed else self._stand_by]
            for kind in kinds:
                for event, after in kind(state, me, own):
                    yield "ab"[me], event, after

    def _read(self, state, me, own):
        """Member._adopt."""
        (primary, standby), feed = state.record, None
        if own.feed and primary == me:
            feed = own.feed._replace(required=standby, joining=0)
        is_inherited = not own.record and primary == me and self._keeps(Rule.SWAP_AFTER_A_RESTART)
        fields = {"record": state.record, "is_current": True, "is_inherited": is_inherited}
        fields["is_condemned"] = own.is_condemned and primary != me
        yield "reads the record", state.set(me, feed=feed, **fields)

    def _ask(self, state, me, *roles):
        """The swap is left out if it is bound to fail."""
        may_win = state.servers[me].is_current
        may_win |= not self._keeps(Rule.ROLES_CHANGE_BY_COMPARE_AND_SWAP)
        return state._replace(swap=roles) if may_win and not state.swap else state

    def _stand_by(self, state, me, own):
        """Member._wanted, for a server that does not lead."""
        primary, standby = own.record
        if me not in own.record and self._keeps(Rule.ONLY_THE_STANDBY_TAKES_OVER):
            return
        other = standby if primary == me else primary
        if other != NOBODY and self._may_go_alone(state, me, own, other):
            event = "asks to drop its standby" if primary == me else "asks to take over"
            yield event, self._ask(state, me, me, NOBODY)
        if standby == me and not self._keeps(Rule.A_COPY_NEVER_REMOVES_ITSELF):
            yield "asks to leave", self._ask(state, me, primary, NOBODY)
        if own.is_inherited:
            yield "asks to void its old swaps", self._ask(state, me, me, standby)
        elif primary == me and not own.is_doubtful:
            yield "leads", state.set(me, feed=Feed(standby))
        elif own.record == (me, NOBODY):
            after = state.set(me, feed=Feed(NOBODY), is_doubtful=False)
            if state.is_ruined:  # A rollback is no excuse while a sound copy was to be had.
                kept = state.acknowledged.intersection(own.log)
                after = after._replace(acknowledged=kept, is_ruined=False)
                if feed := state.servers[1 - me].feed:  # Or it would acknowledge them anew.
                    after = after.set(1 - me, feed=feed._replace(logged=-1))
            yield "leads, as rolled back", after

    def _may_go_alone(self, state, me, own, other):
        """rules.may_go_alone. A sound copy may take the other for dead at any time."""
        rule = Rule.A_DOUBTFUL_STANDBY_IS_NOT_PROMOTED
        if own.record[0] == me:
            rule = Rule.A_DOUBTFUL_PRIMARY_KEEPS_ITS_STANDBY
        if not (own.is_doubtful and self._keeps(rule)) or other == GONE:
            return True
        peer = state.servers[other]
        return peer.is_doubtful and len(own.log) >= len(peer.log)

    def _lead(self, state, me, own):
        """A client's change, Member._wanted for a primary, and Member.hand_over."""
        feed, standby = own.feed, own.record[1]
        if state.changes < self._changes:
            after = state.set(me, log=(*own.log, state.changes))
            yield "logs a change", after._replace(changes=state.changes + 1)
        if feed.required != NOBODY:
            yield "asks to go alone", self._ask(state, me, me, NOBODY)
            rule = Rule.GO_ALONE_ONLY_ONCE_RECORDED
            if standby == NOBODY:
                rule = Rule.WAIT_UNTIL_THE_RECORD_CHANGES
            if not self._keeps(rule):
                yield "stops waiting", state.set(me, feed=feed._replace(required=NOBODY))
        elif feed.follower != NOBODY:
            waiting = feed._replace(required=feed.follower, joining=len(own.log))
            yield "starts to wait for a standby", state.set(me, feed=waiting)
            if not self._keeps(Rule.WAIT_BEFORE_NAMING) and feed.logged == len(own.log):
                yield "asks to name a standby", self._ask(state, me, me, feed.follower)
        if feed.required == feed.follower != NOBODY:
            has_caught_up = feed.logged >= feed.joining
            if standby == NOBODY:
                if has_caught_up or not self._keeps(Rule.NAME_ONLY_ONCE_CAUGHT_UP):
                    yield "asks to name a standby", self._ask(state, me, me, feed.required)
            elif feed.logged == len(own.log):
                after = state.set(me, feed=None)
                yield "asks to hand over", self._ask(after, me, standby, me)
                yield "fails to hand over", after

    def _follow(self, state, me, own):
        """Follower.run."""
        other = state.servers[1 - me]
        if own.is_condemned:
            if me in own.record and self._keeps(Rule.A_NAMED_COPY_IS_NOT_OVERWRITTEN):
                yield "keeps its copy", state.set(me, is_condemned=False)
            else:
                yield "starts over", self._empty(state, me)
        elif other.feed and self._can_follow(state, me):
            for count in range(len(own.log), len(other.log) + 1):
                after = state.set(1 - me, feed=other.feed._replace(follower=me, logged=count))
                yield "follows", after.set(me, log=other.log[:count])
        elif other.feed and own.record[0] == 1 - me:
            yield "cannot follow", state.set(me, is_condemned=True)

    def _meet_fault(self, state, me, own):
        state = state._replace(faults=state.faults + 1)
        yield "crashes", _replaced(state, me, Server(own.log, own.is_doubtful))
        hit = state._replace(is_ruined=state.is_ruined or _is_last_sound_copy(state, me))
        for kept in range(len(own.log) + 1):
            yield "loses power", _replaced(hit, me, Server(own.log[:kept], is_doubtful=True))
        yield "loses its disk", self._empty(hit, me)

    def _empty(self, state, me):
        state = _replaced(state, me, Server())
        if not self._keeps(Rule.AN_EMPTIED_COPY_GETS_A_NEW_ID):
            return state

        def renamed(copies):
            return copies and tuple(GONE if copy == me else copy for copy in copies)

        other = state.servers[1 - me]
        feed = other.feed and Feed(*renamed(other.feed[:2]), *other.feed[2:])
        state = state.set(1 - me, record=renamed(other.record), feed=feed)
        return state._replace(record=renamed(state.record), swap=renamed(state.swap))


def _replaced(state, me, server):
    return state.set(me, **server._asdict())


def _is_last_sound_copy(state, me):
    """Whether the record, or the one on its way, names this copy and no other that is sound."""
    is_doubtful = state.servers[1 - me].is_doubtful
    records = filter(None, [state.record, state.swap])
    return any(me in roles and (is_doubtful or 1 - me not in roles) for roles in records)
