"""The shard's device, and the share of its memory that a batch in flight may take."""

from collections.abc import Iterable

from rowbank_kernels.interface import Kernels
from rowbank_proto.errors import InvalidInput, LimitExceeded
from rowbank_proto.sizes import format_size

from ..faults import Broken

_FULL_BYTES = 4 << 30  # Enough for every call within the limits.
_ROUND_WORDS = 64 << 20  # A larger update is applied in rounds, to bound the scratch buffer.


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

    def prepare(self, name: str, shapes: Iterable[tuple[int, int, int]]) -> None:
        """Compile the kernels for a table's rows, given by their widths, types and rules."""
        for shape in set(shapes) - self._prepared:
            try:
                self._kernels.prepare(*shape)
            except MemoryError:
                raise
            except Exception as error:
                self.check()
                raise InvalidInput(
                    f"the kernels for table {name!r}, of width {shape[0]}, cannot be compiled on"
                    f" this shard: {str(error)[-1000:]}"
                ) from None
            self._prepared.add(shape)
