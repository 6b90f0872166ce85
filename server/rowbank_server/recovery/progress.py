"""How far a recovery has got. Clients wait for as long as that rises."""

from collections.abc import Iterator
from dataclasses import dataclass

from rowbank_proto.errors import Busy
from rowbank_proto.sizes import format_size

from .records import FileRecord, record_bytes


@dataclass
class Progress:
    done: int = 0  # Bytes of the recovery point and the log.
    total: int = 0  # Zero before recovery, and after it.

    def count(self, records: Iterator[FileRecord]) -> Iterator[FileRecord]:
        for record in records:
            self.done += record_bytes(len(record.data))
            yield record

    def refusal(self) -> Busy:
        """What a caller is told while the shard does not serve."""
        if not self.total:
            return Busy("the shard is starting or stopping")
        read = f"{format_size(self.done)} of {format_size(self.total)}"
        error = Busy(f"the shard is recovering, and has read {read}")
        error.progress = self.done
        return error
