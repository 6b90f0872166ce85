"""This process's place among the ranks of its job, and the heartbeats that show it is alive."""

import logging
import os
import threading
import uuid
from dataclasses import dataclass

import torch.distributed as dist

from rowbank_proto.v1 import shard_pb2 as pb

from .connection import Connection
from .link import Link

log = logging.getLogger("rowbank")


@dataclass(frozen=True)
class Team:
    job: str
    rank: int = 0
    world: int = 1


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def find_team(namespace: str, synchronous: bool) -> Team:
    """Every rank's nth writing connection to a namespace gets the same job name.

    They agree through torch's key-value store, which, unlike a collective, waits for nobody.
    """
    name = uuid.uuid4().hex
    if not is_distributed():
        if synchronous and os.environ.get("WORLD_SIZE", "1") != "1":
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
        self._team = team
        self._period = min(connection.options.rank_timeout / 5, 2.0)
        self._stop = threading.Event()
        self._threads = [
            threading.Thread(target=self._beat, args=[link], name="rowbank-heartbeat", daemon=True)
            for link in connection.links
        ]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stop.set()
        for thread in self._threads:
            if thread is not threading.current_thread():  # The collector may close a cluster.
                thread.join()

    def _beat(self, link: Link) -> None:
        request = pb.HeartbeatRequest(job=self._team.job, rank=self._team.rank)
        while not request.goodbye:
            link.notify("Heartbeat", request, 2.0)
            request.goodbye = self._stop.wait(self._period)
        link.notify("Heartbeat", request, 2.0)
