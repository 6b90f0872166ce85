"""Seeded faults, on two pairs at once.

A fault is a generator that yields whenever it has to wait, so one thread serves both pairs.
"""

import collections
import contextlib
import functools
import itertools
import os
import random
import shutil
import signal
import time
from pathlib import Path

from rowbank.net.link import Link
from tests.moving.support import stop_at
from tests.pairs.hosts import CLIENTS, ETCD
from tests.pairs.support import is_healthy
from tests.pairs.work import run_command
from tests.recovery.forked import Forked
from tests.recovery.job import PATIENCE

PARTITIONS = ["one-way partition", "two-way partition"]
RESHARD = "fault in a reshard"
KINDS = [
    "primary lost",
    "standby lost",
    "server killed",
    "primary frozen",
    "standby frozen",
    *PARTITIONS,
    "etcd down",
    "fault in a rejoin",
    "fault in a save",
    RESHARD,
]
_MOMENTS = ["BEGIN", "Snapshot", "Write", "Alter", "FREEZE", "SEAL", "PREPARE", "SWITCH"]
_LONG_SHARE = (
    0.4  # Of freezes and partitions last until the roles change, as each kind's first does.
)


class Faults:
    def __init__(self, folder, pairs, network, seed):
        self.counts, self.failovers = collections.Counter(), collections.Counter()
        self.checkpoints, self.reshards = [], 0
        self._folder, self._pairs, self._network = folder, pairs, network
        self._etcd, self._seed = pairs[0].etcd, seed
        self._in_use, self._busy, self._outlasted = pairs, set(), set()
        self._started = time.monotonic()

    def run(self, work, numbered):
        """Each pair takes the next of these numbered kinds, as soon as it is in sync again."""
        self._work, waiting = work, collections.deque(numbered)
        lanes = [self._lane(pair, waiting) for pair in self._pairs]
        while lanes := [lane for lane in lanes if next(lane, "ended") != "ended"]:
            work.check()
            for server in (server for pair in self._pairs for server in pair.servers):
                server.check()
            time.sleep(0.03)

    def _lane(self, pair, waiting):
        while waiting:
            if pair not in self._in_use and waiting[0][1] != RESHARD:  # It has no rows to lose.
                yield
                continue
            number, kind = waiting.popleft()
            chance = random.Random(f"{self._seed} {number}")
            yield from self._in_sync(pair)
            primary, standby = sorted(pair.servers, key=pair.role)
            self._say(f"{number}: {kind} on {pair.name}, led by {primary.data_dir.name}")
            self._work.hurry()
            yield from _rest(chance.uniform(0.05, 0.2))
            fault = getattr(self, "_" + kind.replace(" ", "_").replace("-", "_"))
            yield from fault(pair, primary, standby, chance)
            yield from self._in_sync(pair)
            yield from self._training()
            self.counts[kind] += 1
            self.failovers[kind] += pair.role(standby) == "primary"
            self._say(f"{number}: over, after round {self._work.job.progress.value}")

    def _primary_lost(self, pair, primary, standby, chance):
        yield from self._lose(pair, primary, chance)

    def _standby_lost(self, pair, primary, standby, chance):
        yield from self._lose(pair, standby, chance)

    def _server_killed(self, pair, primary, standby, chance):
        victims = chance.choice([[primary], [primary], [standby], [primary, standby]])
        for victim in victims:
            victim.kill()
        for victim in victims:
            yield from _rest(chance.uniform(0, 1.5))
            victim.launch()

    def _primary_frozen(self, pair, primary, standby, chance):
        with _frozen(primary):
            yield from self._last(pair, "primary frozen", chance)

    def _standby_frozen(self, pair, primary, standby, chance):
        with _frozen(standby):
            yield from self._last(pair, "standby frozen", chance)

    def _one_way_partition(self, pair, primary, standby, chance):
        cut = chance.choice([self._network.dropping, self._network.barring])
        source, target = chance.sample([primary, standby], 2)
        self._say(f"   {cut.__name__} from {source.data_dir.name}")
        with cut(source.host, target.host):
            yield from self._last(pair, "one-way partition", chance)

    def _two_way_partition(self, pair, primary, standby, chance):
        victim, peer = chance.choice([(primary, standby)] * 2 + [(standby, primary)])
        others = [peer.host, ETCD, CLIENTS][: chance.randint(1, 3)]
        if "two-way partition" not in self._outlasted:  # Clients can still reach the deposed one.
            victim, others = primary, [standby.host, ETCD]
        self._say(f"   {victim.data_dir.name} from {others}")
        with contextlib.ExitStack() as cuts:
            for other in others:
                cuts.enter_context(self._network.dropping(victim.host, other))
                if other != ETCD:  # It shares a network card with the clients.
                    cuts.enter_context(self._network.dropping(other, victim.host))
            yield from self._last(pair, "two-way partition", chance)

    def _etcd_down(self, pair, primary, standby, chance):
        """A server may fail meanwhile. Its pair then has to wait."""
        victim = chance.choice([None, primary, standby])
        with (yield from self._alone_with("etcd")):
            self._etcd.kill()
            yield from _rest(chance.uniform(0.2, 1.2))
            if victim:
                victim.kill()
            yield from _rest(chance.uniform(0.2, 1.2))
            self._etcd.start()
        if victim:
            victim.launch()

    def _fault_in_a_rejoin(self, pair, primary, standby, chance):
        joiner, survivor = chance.sample([primary, standby], 2)
        yield from self._destroy(pair, joiner)
        joiner.launch(stop_at=(moment := chance.choice(["Seed", "Fetch", "Follow"])))
        yield from self._until(lambda: _is_stopped(joiner.process), f"a stop at {moment}")
        second = chance.choice(["lost", "killed", "primary killed", "primary frozen"])
        self._say(f"   after {moment}: {second}")
        if second in ("lost", "killed"):
            joiner.kill()
            if second == "lost":
                shutil.rmtree(joiner.data_dir)
            joiner.launch()
        elif second == "primary killed":
            survivor.kill()
            joiner.process.send_signal(signal.SIGCONT)
            yield from _rest(chance.uniform(0, 1.5))
            survivor.launch()
        else:
            with _frozen(survivor):
                joiner.process.send_signal(signal.SIGCONT)
                yield from _rest(chance.uniform(0.5, 3))

    def _fault_in_a_save(self, pair, primary, standby, chance):
        path = self._folder / f"checkpoint-{chance.getrandbits(32)}"
        moment = chance.choice(
            [(stop_at, "Snapshot", 1), (_stop_at_page, 1), (_stop_at_page, 2), (_stop_at_page, 3)]
        )
        arguments = ["save", str(path), "--namespace", self._work.namespace]
        yield from self._interrupt(arguments, moment, pair, chance)
        self.checkpoints.append(path)

    def _fault_in_a_reshard(self, pair, primary, standby, chance):
        """The rows go from both pairs to one, or back."""
        with (yield from self._alone_with("reshard")):
            target = self._pairs if len(self._in_use) == 1 else [chance.choice(self._pairs)]
            arguments = ["reshard", "--to", ",".join(own.address for own in target)]
            moment = stop_at, chance.choice(_MOMENTS), 1
            yield from self._interrupt(arguments, moment, pair, chance)
            self._in_use, self.reshards = target, self.reshards + 1

    def _interrupt(self, arguments, moment, pair, chance):
        """Lose a primary when a command has made that call. The command must still succeed."""
        log = self._folder / f"{pair.name}-commands.log"
        shards = ["--shards", ",".join(own.address for own in self._pairs)]
        command = Forked(log, run_command, functools.partial(*moment), *arguments, *shards)
        self._say(f"   {arguments} at {moment[1:]}")
        try:
            yield from self._until(lambda: _has_ended(command) or _is_stopped(command), moment)
            assert not _has_ended(command), log.read_text()[-5000:]
            yield from self._in_sync(pair)
            primary = min(pair.servers, key=pair.role)
            primary.kill()
            command.send_signal(signal.SIGCONT)
            yield from self._lose(pair, primary, chance)
            yield from self._until(lambda: _has_ended(command), f"the end of {arguments}")
            assert command.poll() == 0, log.read_text()[-5000:]
        finally:
            command.kill()

    def _lose(self, pair, victim, chance):
        """An empty server comes back in its place, before the roles have changed or after."""
        yield from self._destroy(pair, victim)
        if chance.random() < 0.5:
            yield from self._training()
        victim.launch()

    def _destroy(self, pair, victim):
        """Its directory goes only if etcd, asked after its death, names the other copy."""
        other = next(server for server in pair.servers if server is not victim)
        while True:
            victim.kill()
            record = yield from self._until(lambda: self._record(pair), "etcd's answer")
            if other.copy in record:
                return shutil.rmtree(victim.data_dir)
            victim.launch()
            yield from self._in_sync(pair)

    def _last(self, pair, kind, chance):
        """For less than the timeouts, or until the job goes on with one of the servers alone."""
        if chance.random() >= _LONG_SHARE and kind in self._outlasted:
            return (yield from _rest(chance.uniform(0.1, 3)))
        self._outlasted.add(kind)
        yield from self._until(lambda: "" in self._record(pair), f"new roles, with a {kind}")
        yield from self._training()

    def _record(self, pair):
        record = self._etcd.process.poll() is None and self._etcd.record(pair.name)
        return (record.primary, record.standby) if record else ()

    def _in_sync(self, pair):
        def is_in_sync():
            return (
                sorted(map(pair.role, pair.servers)) == ["primary", "standby"]
                and self._record(pair) == tuple(s.copy for s in sorted(pair.servers, key=pair.role))
                and all(map(is_healthy, pair.servers))
            )

        yield from self._until(is_in_sync, f"pair {pair.name} in sync")

    def _training(self):
        progress = self._work.job.progress
        goal = progress.value + 2  # The first may have been all but finished.
        yield from self._until(lambda: progress.value >= goal, "a round of training")

    def _alone_with(self, name):
        yield from self._until(lambda: name not in self._busy, f"a turn at {name}")
        self._busy.add(name)
        (stack := contextlib.ExitStack()).callback(self._busy.remove, name)
        return stack

    def _until(self, condition, what):
        deadline = time.monotonic() + PATIENCE
        while not (found := condition()):
            assert time.monotonic() < deadline, f"{what} never came; the logs are in {self._folder}"
            yield
        return found

    def _say(self, text):
        with open(self._folder / "faults.log", "a") as log:
            print(time.strftime("%X"), f"{time.monotonic() - self._started:6.1f}", text, file=log)


def deal(kinds, count, seed):
    """Each kind comes once before any comes again."""
    chance = random.Random(seed)
    decks = (chance.sample(kinds, len(kinds)) for _ in itertools.count())
    return list(itertools.islice(itertools.chain.from_iterable(decks), count))


def _stop_at_page(count):
    exchange, pages = Link.exchange, itertools.count(1)

    def counted(link, method, *rest, **options):
        reply = exchange(link, method, *rest, **options)
        if method == "Scan" and next(pages) == count:
            os.kill(os.getpid(), signal.SIGSTOP)
        return reply

    Link.exchange = counted


def _rest(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        yield


@contextlib.contextmanager
def _frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    yield
    assert _is_stopped(server.process)
    server.process.send_signal(signal.SIGCONT)


def _has_ended(process):
    return process.poll() is not None


def _is_stopped(process):
    with contextlib.suppress(OSError):
        return "\nState:\tT" in Path(f"/proc/{process.pid}/status").read_text()
    return False
