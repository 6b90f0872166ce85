"""The shard's device, and the share of its memory that a batch in flight may take."""

import sys
import threading

from rowbank_kernels.interface import Kernels
from rowbank_proto.errors import InvalidInput, LimitExceeded
from rowbank_proto.sizes import format_size
from rowbank_proto.v1.table_pb2 import Table

from ..faults import Broken

_FULL_BYTES = 4 << 30  # Enough for every call within the limits.
_ROUND_WORDS = 64 << 20  # A larger update is applied in rounds, to bound the scratch buffer.
# A compiler is mostly Python, and by default would keep the GIL from a call for 5 ms at a time.
_SWITCH_SECONDS = 0.0001


class Device:
    """Divides --work-memory, so that no call that it has let in can run out.

    A sixteenth holds gradients that await their commit. A lookup or a write may take the rest, and
    an update stays within it.
    """

    def __init__(self, kernels: Kernels, work_bytes: int | None) -> None:
        # Trainers and other shards may share a small GPU, so by default it leaves them most of it.
        work_bytes = work_bytes or min(_FULL_BYTES, kernels.free_bytes() // 4)
        self._kernels, self._work_bytes = kernels, work_bytes
        self._prepared: set[tuple[int, int, int]] = set()
        self._compiling = threading.Lock()
        self.gradient_bytes = work_bytes // 16
        self.round_words = _ROUND_WORDS if kernels.is_host else min(_ROUND_WORDS, work_bytes // 32)
        kernels.reserve(work_bytes // 4)

    def check(self) -> None:
        """Stop the shard if the device has failed for good, since only a restart brings it back."""
        try:
            self._kernels.check()
        except Exception as error:
            raise Broken(f"the device has failed: {error}") from error

    def check_room(self, what: str, row_bytes: int, other_bytes: int) -> None:
        """Rows may be there three times: as guests, as their replacements, and on their way out."""
        needed, room = 3 * row_bytes + other_bytes, self._work_bytes - self.gradient_bytes
        if needed > room and not self._kernels.is_host:
            raise LimitExceeded(
                f"{what} may need {format_size(needed)} of the device, where --work-memory leaves"
                f" {format_size(room)}; raise that, or send smaller batches"
            )

    def unprepared(self, table: Table, shard: str) -> set[tuple[int, int, int]]:
        """The widths, types and rules of the shard's cells whose kernels are yet to be compiled."""
        widths = (
            cell.column_end - cell.column_start for cell in table.cells if cell.shard == shard
        )
        kind = int(table.spec.row_type), int(table.spec.optimizer.rule)
        return {(width, *kind) for width in widths} - self._prepared

    def prepare(self, table: Table, shard: str) -> None:
        """Compile those kernels. This needs no lock, and other calls may run beside it."""
        with self._compiling:
            for shape in self.unprepared(table, shard):
                usual = sys.getswitchinterval()
                try:
                    sys.setswitchinterval(_SWITCH_SECONDS)
                    self._kernels.prepare(*shape)
                except MemoryError:
                    raise
                except Exception as error:
                    self.check()
                    raise InvalidInput(
                        f"the kernels for table {table.spec.name!r}, of width {shape[0]}, cannot be"
                        f" compiled on this shard: {str(error)[-1000:]}"
                    ) from None
                finally:
                    sys.setswitchinterval(usual)
                self._prepared.add(shape)
