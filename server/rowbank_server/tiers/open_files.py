"""The limit on open files, which RocksDB shares with connections and the log."""

import contextlib
import resource

# RocksDB maps each file that it has open, and Linux allows a process 65,530 mappings by default.
_MOST_FOR_ROCKSDB = 32768


def raise_limit() -> None:
    """Raise the soft limit to the hard one. A pod has no setting for either."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * _MOST_FOR_ROCKSDB if hard == resource.RLIM_INFINITY else hard
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(OSError, ValueError):  # RocksDB keeps within the old limit then.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def allowance_for_rocksdb() -> int:
    """How many files RocksDB may keep open. With more than that, it reopens them as needed."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _MOST_FOR_ROCKSDB
    return min(soft // 2, _MOST_FOR_ROCKSDB)
