"""This process's place among the ranks of its job, and the heartbeats that show it is alive."""

import logging
import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass

import torch.distributed as dist

from rowbank_proto.v1 import shard_pb2 as pb

from ..net.connection import Connection
from ..net.link import Link
from ..net.workers import Pulse

log = logging.getLogger("rowbank")


@dataclass(frozen=True)
class Team:
    job: str
    rank: int = 0
    world: int = 1


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def awaits_group() -> bool:
    """Whether the launcher has made this a rank other than 0, and it has no process group now."""
    if os.environ.get("WORLD_SIZE", "1") == "1" or is_distributed():
        return False
    return any(os.environ.get(name, "0") != "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK"))


def find_team(namespace: str, expects_group: bool) -> Team:
    """Every rank's nth writing connection to a namespace gets the same job name.

    They agree through torch's key-value store, which, unlike a collective, waits for nobody.
    """
    name = uuid.uuid4().hex
    if not is_distributed():
        if expects_group and os.environ.get("WORLD_SIZE", "1") != "1":
            log.warning(
                "torch.distributed is not initialised, so this rank writes to namespace %r as a"
                " job of its own and fences the others; call init_process_group first",
                namespace,
            )
        return Team(name)
    store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()
    # torchrun may keep its store when it restarts the ranks.
    prefix = f"rowbank/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{namespace}"
    nth = store.add(f"{prefix}/rank/{rank}", 1)
    job = store.compare_set(f"{prefix}/job/{nth}", "", name).decode()
    return Team(job, rank, dist.get_world_size())


class Heartbeats:
    """A thread for each shard, so that a dead shard delays no other's."""

    def __init__(self, connection: Connection, team: Team) -> None:
        period = min(connection.options.rank_timeout / 5, 2.0)

        def beat(link: Link, goodbye: bool) -> Callable[[], None]:
            request = pb.HeartbeatRequest(job=team.job, rank=team.rank, goodbye=goodbye)
            return lambda: link.notify("Heartbeat", request, 2.0)

        self._pulses = [Pulse(period, beat(k, False), beat(k, True)) for k in connection.links]

    def stop(self) -> None:
        for wait in (False, True):
            for pulse in self._pulses:
                pulse.stop(wait)
