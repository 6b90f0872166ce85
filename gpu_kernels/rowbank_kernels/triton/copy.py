"""The kernel that moves records between buffers."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["count"])
def copy_kernel(
    source: tl.tensor,
    source_at: tl.tensor,
    target: tl.tensor,
    target_at: tl.tensor,
    words: tl.tensor,
    count: tl.int64,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program walks along `ROWS` records, so one launch serves records of every size."""
    record = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    exists = record < count
    source += tl.multiple_of(tl.load(source_at + record, exists, other=0), (4, 4))
    target += tl.multiple_of(tl.load(target_at + record, exists, other=0), (4, 4))
    size = tl.multiple_of(tl.load(words + record, exists, other=0), (4, 4)).to(tl.int32)
    longest = tl.max(size)
    done = 0
    while done < longest:
        # Rounding `done` changes nothing, but shows the compiler its alignment.
        column = done // BLOCK * BLOCK + tl.arange(0, BLOCK)[None, :]
        tl.store(target + column, tl.load(source + column, column < size), column < size)
        done += BLOCK
