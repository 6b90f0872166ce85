"""The library's errors, and how they cross the wire."""

import shlex

# The keys of gRPC's trailing metadata.
CLASS_KEY, PROGRESS_KEY = "rowbank-error", "rowbank-progress"


class Error(Exception):
    """The base of every error that rowbank raises on its own account."""

    status = "FAILED_PRECONDITION"  # The gRPC status that carries it.
    in_doubt = False  # An earlier attempt at the same call got no answer, and may yet arrive.
    progress = 0  # From a shard that is recovering: the bytes of its files that it has read.


class InvalidInput(Error, ValueError):
    """An argument, batch or request cannot be used. Nothing changed."""

    status = "INVALID_ARGUMENT"


class LimitExceeded(InvalidInput):
    """A request is beyond one of the stated limits."""

    status = "OUT_OF_RANGE"


class TableNotFound(Error):
    """The table does not exist, or was dropped or reset since it was opened."""

    status = "NOT_FOUND"


class Moved(TableNotFound):
    """The rows are now to be found elsewhere. Clients look again, and repeat the call."""


class ShardUnavailable(Error):
    """A shard did not answer within the connection's timeout.

    `applied` says what became of the step that the call was taking: True if it is committed and
    must not be repeated, False if it changed nothing, and None if that is not decided yet.
    """

    status = "UNAVAILABLE"
    applied: bool | None = False


class Busy(ShardUnavailable):
    """The shard cannot take the call just now; clients retry."""


class NotPrimary(Busy):
    """This server of a pair is not its primary just now; clients try the other."""


class DataLost(Error):
    """A shard no longer has what it acknowledged: it rolled back, or has another directory."""

    status = "DATA_LOSS"


class PositionLost(DataLost):
    """A shard's history does not lead through the moment that the caller named."""


class RolledBack(DataLost):
    """A table has lost steps, or may have, and nobody has said yet what is to become of it."""

    @classmethod
    def of(cls, namespace: str, table: str, action: str, cause: str = "") -> "RolledBack":
        cause = cause or (
            "a shard has rolled back or may have, after a crash under --durability snapshot or a"
            " loss of power under --durability log"
        )
        return cls(
            f"table {table!r} cannot be {action}: {cause}. Load a checkpoint or, to go on with the"
            f" rows as they are, run: rowbank accept-loss --namespace {shlex.quote(namespace)}"
        )


class StorageError(Error):
    """A shard's disk is full, or a file on it is damaged or of a newer format."""


class SnapshotLost(Error):
    """A shard restarted, or gave up waiting, while its rows were being read."""


class Fenced(Error):
    """A newer job has taken over the namespace."""


class RankLost(Error):
    """Another rank of the job died or left in the middle of training."""

    status = "ABORTED"


class NonFiniteGradient(Error, FloatingPointError):
    """A gradient had a NaN or an infinity. No row changed."""


class AccessDenied(Error):
    """A token or certificate was refused."""

    status = "PERMISSION_DENIED"


class CheckpointError(Error):
    """A checkpoint cannot be written, or is missing, damaged or of a newer format."""


def by_name(name: str) -> type[Error]:
    kind = globals().get(name)
    return kind if isinstance(kind, type) and issubclass(kind, Error) else Error
