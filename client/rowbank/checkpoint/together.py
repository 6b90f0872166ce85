"""Saving and loading as one job: every rank calls, and rank 0 does the work."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from rowbank_proto.errors import RankLost, by_name

from ..job.job import Job


def together(job: Job, action: Callable[[], None]) -> None:
    """Like `Job.on_rank_zero`, but ranks that have never written do not claim the namespace.

    They meet in torch's key-value store instead, so that an evaluator fences no trainer.
    """
    if job.connection.options.read_only or job.team.world == 1:
        return job.on_rank_zero(action)
    store: Any = dist.distributed_c10d._get_default_store()
    team = job.team
    nth = store.add(f"rowbank/{team.job}/meetings/{team.rank}", 1)
    key, patience = f"rowbank/{team.job}/meeting/{nth}", store.timeout.total_seconds()

    def count(name: str, more: int = 0) -> int:
        return store.add(f"{key}/{name}", more)

    count("writers" if job.epoch else "readers", 1)
    _wait(lambda: count("writers") > 0 or count("readers") == team.world, patience)
    if count("writers"):
        return job.on_rank_zero(action)
    if team.rank:
        # Rank 0 takes as long as the tables are large. If it dies, the launcher ends the job.
        _wait(lambda: store.check([f"{key}/outcome"]), math.inf)
        kind, _, message = store.get(f"{key}/outcome").decode().partition(":")
        count("told", 1)
        if kind:
            raise by_name(kind)(f"on rank 0: {message}")
        return None
    outcome = ":"
    try:
        return action()
    except BaseException as error:
        outcome = f"{type(error).__name__}:{error}"
        raise
    finally:
        store.set(f"{key}/outcome", outcome)
        _wait(lambda: count("told") == team.world - 1, patience)  # This process may host the store.


def _wait(done: Callable[[], bool], seconds: float) -> None:
    started = time.monotonic()
    while not done():
        if (waited := time.monotonic() - started) > seconds:
            raise RankLost(f"not every rank took part in the save or load within {seconds:g} s")
        time.sleep(min(0.005 + waited / 10, 0.2))
