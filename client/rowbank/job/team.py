"""This process's place among the ranks of its job, and the heartbeats that show it is alive."""

import functools
import logging
import os
import threading
import uuid
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from rowbank_proto.v1 import shard_pb2 as pb

from ..net.connection import Connection
from ..net.link import Link
from ..net.workers import Heartbeat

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


def default_store() -> Any:
    """The key-value store of torch's default process group."""
    assert dist.group.WORLD is not None
    return dist.group.WORLD.get_group_store()


def host_group() -> Any:
    """A group of all ranks that works in host memory. Every rank calls this at the same point.

    NCCL would use the current GPU, which is the same on all ranks until a program sets it.
    """
    return None if "cpu:" in dist.get_backend_config() else _gloo_beside(dist.group.WORLD)


@functools.lru_cache(1)
def _gloo_beside(world: Any) -> Any:
    return dist.new_group(backend="gloo")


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
    store, rank = default_store(), dist.get_rank()
    # torchrun may keep its store when it restarts the ranks.
    prefix = f"rowbank/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{namespace}"
    nth = store.add(f"{prefix}/rank/{rank}", 1)
    job = store.compare_set(f"{prefix}/job/{nth}", "", name).decode()
    return Team(job, rank, dist.get_world_size())


class Heartbeats:
    """A thread for each shard, so that a dead shard delays no other's."""

    def __init__(self, connection: Connection, team: Team) -> None:
        self._connection, self._team = connection, team
        self._pulses: dict[Link, Heartbeat] = {}
        self._lock, self._is_stopped = threading.RLock(), False
        connection.on_switch = self._follow
        self._follow()

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
        for wait in (False, True):
            for heartbeat in self._pulses.values():
                heartbeat.stop(wait)

    def _follow(self) -> None:
        """Beat for the shards that the connection now has."""
        period = min(self._connection.options.rank_timeout / 5, 2.0)
        with self._lock:
            if self._is_stopped:
                return
            links = self._connection.links
            for link in self._pulses.keys() - links:
                self._pulses.pop(link).stop()
            for link in links - self._pulses.keys():
                beats = (functools.partial(self._beat, link, last) for last in (False, True))
                self._pulses[link] = Heartbeat(period, *beats)

    def _beat(self, link: Link, goodbye: bool) -> None:
        if link in self._connection.links:  # A shard that has left may come back.
            request = pb.HeartbeatRequest(job=self._team.job, rank=self._team.rank, goodbye=goodbye)
            link.notify("Heartbeat", request, 2.0)
