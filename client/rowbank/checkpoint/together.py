"""Saving and loading as one job: every rank calls, and rank 0 leads."""

import time
from collections.abc import Callable

from rowbank_proto.errors import RankLost

from ..job.job import EVERY_RANK, Job
from ..job.team import default_store


def meet(job: Job) -> None:
    """Like `Job.barrier`, but ranks that have never written do not claim the namespace.

    They meet in torch's key-value store instead, so that an evaluator fences no trainer.
    """
    if job.connection.options.read_only or job.team.world == 1:
        return job.drain()
    store, team = default_store(), job.team
    nth = store.add(f"rowbank/{team.job}/meetings/{team.rank}", 1)
    key = f"rowbank/{team.job}/meeting/{nth}"
    patience = store.timeout.total_seconds()  # type: ignore[attr-defined]

    def count(name: str, more: int = 0) -> int:
        return store.add(f"{key}/{name}", more)

    count("writers" if job.epoch else "readers", 1)
    wait_until(lambda: count("writers") > 0 or count("readers") == team.world, patience)
    if count("writers"):
        job.barrier(hint=EVERY_RANK)


def wait_until(done: Callable[[], bool], seconds: float) -> None:
    started = time.monotonic()
    while not done():
        if (waited := time.monotonic() - started) > seconds:
            raise RankLost(f"not every rank took part in the save or load within {seconds:g} s")
        time.sleep(min(0.002 + waited / 10, 0.1))
