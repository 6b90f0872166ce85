"""Sharing the streaming of a save or load among a job's ranks, through torch's key-value store.

Rank 0 posts a *round*: a plan, and tasks that any rank may take. A rank that cannot reach the
files takes none, and rank 0 repeats any task that fails elsewhere, so its errors are its own.
"""

import contextlib
import itertools
import logging
import math
import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any

from rowbank_proto.errors import RankLost, by_name

from ..job.job import Job
from ..job.team import default_store
from ..net.workers import Heartbeat, Later, Task, Workers, results
from .together import wait_until

log = logging.getLogger("rowbank")

# Turns a round's plan into a context that gives the function for its tasks, or None if this rank
# cannot do them. A task's result is a list of things that may still be running.
Work = Callable[[Any], list[Task[Any]]]
Start = Callable[[Any], contextlib.AbstractContextManager[Work | None]]
_CHECK_SECONDS = 3.0


class Helpers:
    """Every rank makes one at the same point of its program. In a job of one, it does it all."""

    def __init__(self, job: Job, threads: int = 1) -> None:
        self._job, self._threads, self._rounds = job, threads, 0
        self.has_released = False
        alone = job.connection.options.read_only or job.team.world == 1
        self.ranks, self.is_helper = (1, False) if alone else (job.team.world, job.team.rank > 0)
        if not alone:
            self._store: Any = default_store()  # Its stubs lack that it takes bytes.
            prefix = f"rowbank/{job.team.job}/helpers"
            self._key = f"{prefix}/{self._store.add(f'{prefix}/count/{job.team.rank}', 1)}"

    def share(self, start: Start, plan: Any, tasks: Sequence[Any]) -> list[list[Any]]:
        """Have the tasks done, and return their results. On rank 0."""
        if self.ranks == 1 or len(tasks) < 2:
            done = self._take(start, plan, tasks, itertools.count().__next__)
            return [done[at] for at in range(len(tasks))]
        store, key = self._store, f"{self._key}/{self._rounds}"
        self._rounds += 1
        store.set(f"{key}/plan", pickle.dumps((plan, tasks)))
        try:
            done = self._take(start, plan, tasks, lambda: store.add(f"{key}/next", 1) - 1)
        finally:  # No rank may go on writing after this one has given up.
            store.add(f"{key}/next", len(tasks))
            theirs = self._collect(key)
            store.set(f"{key}/plan", pickle.dumps((None, [])))
        done |= theirs
        missing = [at for at in range(len(tasks)) if at not in done]
        again = self._take(start, plan, [tasks[at] for at in missing], itertools.count().__next__)
        done |= {missing[place]: result for place, result in again.items()}
        return [done[at] for at in range(len(tasks))]

    def run(self, action: Callable[[], None], start: Start) -> None:
        """Rank 0 acts, and the others take the tasks that it shares. All share its fate."""
        if self.is_helper:
            return self._serve(start)
        outcome = ":"
        try:
            action()
        except BaseException as error:
            outcome = f"{type(error).__name__}:{error}"
            raise
        finally:
            if self.ranks > 1:
                self._store.set(f"{self._key}/outcome", outcome)
                with contextlib.suppress(RankLost):  # This process may host the store.
                    wait_until(self._are_told, self._job.connection.options.rank_timeout)

    def release(self) -> None:
        """Let every rank's caller go on, while `run` goes on in the background. On rank 0."""
        if self.ranks > 1:
            self._store.set(f"{self._key}/released", "")
        self.has_released = True

    def is_released(self) -> bool:
        if self.is_helper and not self.has_released:
            with contextlib.suppress(RuntimeError):  # The store has gone, and `run` will say so.
                self.has_released |= self._store.check([f"{self._key}/released"])
        return self.has_released

    def _are_told(self) -> bool:
        return self._store.add(f"{self._key}/told", 0) == self.ranks - 1

    def _serve(self, start: Start) -> None:
        store, ended = self._store, f"{self._key}/outcome"
        for key in (f"{self._key}/{number}" for number in itertools.count()):
            self._wait_for(ended, f"{key}/plan")
            if store.check([ended]):
                break
            plan, tasks = pickle.loads(store.get(f"{key}/plan"))
            if tasks:
                self._help(key, start, plan, tasks)
        kind, _, message = store.get(ended).decode().partition(":")
        self.has_released = store.check([f"{self._key}/released"])
        store.add(f"{self._key}/told", 1)
        if kind:
            raise by_name(kind)(f"on rank 0: {message}")

    def _help(self, key: str, start: Start, plan: Any, tasks: Sequence[Any]) -> None:
        store, done = self._store, {}
        place = store.add(f"{key}/joined", 1)
        try:  # The heartbeat's thread may fail to start, if the program is ending.
            heartbeat = Heartbeat(1.0, lambda: store.add(f"{key}/beats/{place}", 1))
            try:
                done = self._take(start, plan, tasks, lambda: store.add(f"{key}/next", 1) - 1)
            finally:
                heartbeat.stop(wait=True)
        except Exception as error:
            log.info("this rank leaves its part of the streaming to rank 0: %s", error)
        finally:
            store.set(f"{key}/done/{place}", pickle.dumps(done))

    def _collect(self, key: str) -> dict[int, list[Any]]:
        """The results of the ranks that have joined the round. A later one finds no task left."""
        store, patience = self._store, self._job.connection.options.rank_timeout
        done: dict[int, list[Any]] = {}
        for place in range(1, store.add(f"{key}/joined", 0) + 1):
            result, beats = f"{key}/done/{place}", f"{key}/beats/{place}"
            while not store.check([result]):
                heard = store.add(beats, 0)
                wait_until(lambda: store.check([result]) or store.add(beats, 0) > heard, patience)  # noqa: B023
            done |= pickle.loads(store.get(result))
            store.set(result, "")
        return done

    def _wait_for(self, *keys: str) -> None:
        """Rank 0 takes as long as the tables are large. Only a writer's heartbeats are heard."""
        checked = time.monotonic()

        def is_there() -> bool:
            nonlocal checked
            if self._job.epoch and time.monotonic() > checked + _CHECK_SECONDS:
                try:
                    self._job.check_ranks()
                except RankLost:
                    if not self._store.check([keys[0]]):
                        raise
                checked = time.monotonic()
            return any(self._store.check([key]) for key in keys)

        wait_until(is_there, math.inf)

    def _take(
        self, start: Start, plan: Any, tasks: Sequence[Any], claim: Callable[[], int]
    ) -> dict[int, list[Any]]:
        """If several tasks fail, raise the earliest one's error, whichever thread was faster."""
        running: dict[int, list[Task[Any]]] = {}
        failures: dict[int, Exception] = {}
        threads: list[Task[None]] = []
        stopped, workers = False, Workers("rowbank-stream", self._threads)

        def take(work: Work) -> None:
            nonlocal stopped
            try:
                while not stopped and (at := claim()) < len(tasks):
                    try:
                        running[at] = work(tasks[at])
                    except Exception as error:
                        failures[at], stopped = error, True
            except BaseException:
                stopped = True
                raise

        if not tasks:
            return {}
        with start(plan) as work:
            try:
                if work and self._threads == 1:
                    threads.append(Later(take, work))
                elif work:
                    threads.extend(workers.submit(take, work) for _ in range(self._threads))
                results(threads)
                if failures:
                    raise failures[min(failures)]
            finally:  # After an interruption too, nothing may go on writing.
                stopped = True
                workers.close()
                for thread in threads:
                    thread.exception()
        return {at: results(running[at]) for at in sorted(running)}
