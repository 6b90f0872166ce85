"""What the command line decides about a shard's tables and storage."""

from dataclasses import dataclass
from enum import Enum
from pathlib import Path


class Durability(str, Enum):
    LOG = "log"  # Survives a crash of the process.
    FSYNC = "fsync"  # Survives a loss of power, at the cost of a disk flush for each change.
    SNAPSHOT = "snapshot"  # Keeps no log: a crash goes back to the last recovery point.


@dataclass(frozen=True)
class Settings:
    data_dir: Path
    hot_bytes: int = 1 << 30
    warm_bytes: int = 0
    durability: Durability = Durability.LOG
    log_bytes: int | None = None  # Between recovery points; by default it follows the tiers' size.
    host: str = ""
    threads: int = 1  # That share the work of one call.
    work_bytes: int | None = None  # Of a GPU, for batches in flight; None chooses it.
    pair: str = ""  # Its name, if this server is one of a pair.
