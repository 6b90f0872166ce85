"""Device code that reads, sums and writes tiles of rows. Shapes are as in `tiles`.

Triton emits a 16-byte access only if it can prove that the address is aligned and that the mask is
the same for all 16 bytes. Records are padded for this, so their masks take in the padding.
"""

import triton
import triton.language as tl

from ..layout import RowType

FP32 = tl.constexpr(RowType.FP32.value)
FP16 = tl.constexpr(RowType.FP16.value)

# How many of a sum's rows are fetched at once. Additions keep their order, so this is what hides
# memory latency in a long bag, or in the gradient of a popular id.
_IN_FLIGHT = tl.constexpr(4)


@triton.jit
def locate(arena: tl.tensor, scratch: tl.tensor, address: tl.tensor) -> tl.tensor:
    return tl.multiple_of(tl.where(address >= 0, arena + address, scratch + ~address), (16, 16))


@triton.jit
def weight_columns(dim: tl.tensor, ROW_TYPE: tl.constexpr) -> tl.tensor:
    """How many weights a record has room for, padding included."""
    unit: tl.constexpr = 4 if ROW_TYPE == FP32 else 8
    return (dim + unit - 1) // unit * unit


@triton.jit
def load_weights(
    record: tl.tensor, column: tl.tensor, mask: tl.tensor, ROW_TYPE: tl.constexpr
) -> tl.tensor:
    if ROW_TYPE == FP32:
        weights = tl.load(record + column, mask, other=0.0)
    else:
        half = tl.load(record.to(tl.pointer_type(tl.uint16)) + column, mask, other=0)
        if ROW_TYPE == FP16:
            weights = half.to(tl.float16, bitcast=True).to(tl.float32)
        else:
            # A shift, because the interpreter has no sound BF16 type.
            weights = (half.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return weights


@triton.jit
def round_to_half(
    weights: tl.tensor, noise: tl.tensor, column: tl.tensor, ROW_TYPE: tl.constexpr
) -> tl.tensor:
    """The 16-bit patterns that `Kernels.update` defines."""
    bits = noise.to(tl.uint32, bitcast=True) + column.to(tl.uint32) * 0x9E3779B9
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x846CA68B
    bits ^= bits >> 16

    pattern = weights.to(tl.uint32, bitcast=True)
    magnitude = pattern & 0x7FFFFFFF
    if ROW_TYPE == FP16:
        # The two exponent biases differ by 112.
        normal = (tl.minimum(magnitude + (bits >> 19), 0x477FE000) >> 13) - (112 << 10)
        subnormal = ((tl.abs(weights) * 2.0**37).to(tl.uint32) + (bits >> 19)) >> 13
        half = tl.where(tl.abs(weights) < 2.0**-14, subnormal, normal)
    else:
        half = tl.minimum(magnitude + (bits >> 16), 0x7F7F0000) >> 16
    return (half | ((pattern >> 16) & 0x8000)).to(tl.uint16)


@triton.jit
def sum_rows(
    arena: tl.tensor,
    scratch: tl.tensor,
    addresses: tl.tensor,
    factors: tl.tensor,
    weighted: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    ROW_TYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """For each row of a tile, the weighted sum of `addresses[start : start + length]`, in order.

    Only the columns `inside` are read. Unless `ALIGNED`, the addresses are any words.
    """
    total = tl.full((length.shape[0], column.shape[1]), 0.0, tl.float32)
    longest = tl.max(length)
    done = 0
    # Whole batches first, then single entries: most rows have only one.
    for phase in tl.static_range(2):
        while done + (_IN_FLIGHT if phase == 0 else 1) <= longest:
            for _ in tl.static_range(_IN_FLIGHT if phase == 0 else 1):
                more = done < length
                address = tl.load(addresses + start + done, more, other=0)
                factor = tl.load(factors + start + done, more & (weighted != 0), other=1.0)
                if ALIGNED:
                    row = locate(arena, scratch, address)
                else:
                    row = tl.where(address >= 0, arena + address, scratch + ~address)
                total += factor * load_weights(row, column, more & inside, ROW_TYPE)
                done += 1
    return total
