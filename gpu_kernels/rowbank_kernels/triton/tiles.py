"""How a launch's rows are divided into tiles, and how a program finds its own.

A program handles one *tile*: `ROWS` rows of one segment, each padded to `BLOCK` columns. Inside a
kernel, a value for each row has shape [ROWS, 1] and a value for each column [1, BLOCK].
"""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

# Eight values a thread is the least that gives 16-bit rows 16-byte loads; more costs occupancy.
_VALUES_PER_THREAD = 8
_WARP = 32

# A narrower block would give each thread a row of its own. Triton then passes every address
# through shared memory, with a barrier inside the summing loop.
_NARROWEST_BLOCK = 16

GPU_TILE_SIZE = 2 * _WARP * _VALUES_PER_THREAD  # Two warps a program are enough to fill an SM.
INTERPRETER_TILE_SIZE = 8192  # The interpreter pays by the operation, hardly by its size.

_FIELDS = tl.constexpr(5)


class TileShape(NamedTuple):
    rows: int
    block: int

    @property
    def warps(self) -> int:
        return max(1, self.rows * self.block // (_WARP * _VALUES_PER_THREAD))


def tile_shape(block: int, tile_size: int) -> TileShape:
    return TileShape(max(1, tile_size // block), block)


def block_widths(dims: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each width rounded up to a power of two."""
    _, bit_lengths = np.frexp(np.maximum(dims, _NARROWEST_BLOCK) - 1)
    return np.left_shift(1, bit_lengths, dtype=np.int64)


def cut(segments: NDArray[np.void], rows: int) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """The segment that owns each tile, and the table of segments that `find_tile` reads."""
    tiles = (segments["count"] + rows - 1) // rows
    owners = np.repeat(np.arange(len(segments), dtype=np.int32), tiles)
    first_tiles = np.cumsum(tiles) - tiles
    fields = [first_tiles, segments["dim"], segments["first"], segments["count"], segments["out"]]
    return owners, np.stack(fields, axis=1)


@triton.jit
def find_tile(owners: tl.tensor, segments: tl.tensor, ROWS: tl.constexpr) -> tuple:
    """This program's segment, its width, and for each row: number, existence and place in `out`."""
    segment = tl.load(owners + tl.program_id(0))
    fields = segments + segment * _FIELDS
    index = (tl.program_id(0) - tl.load(fields)) * ROWS + tl.arange(0, ROWS)[:, None]
    dim = tl.load(fields + 1).to(tl.int32)
    row = tl.load(fields + 2) + index
    exists = index < tl.load(fields + 3)
    return segment, dim, row, exists, tl.load(fields + 4) + index * dim
