"""The kernel that brings idle rows up to the present step. `Kernels.catch_up` has the formulas."""

import triton
import triton.language as tl

from ..interface import KERNEL_SPAN
from .records import FP16, FP32, load_weights, locate, round_to_half, weight_columns
from .tiles import find_tile
from .update import SKIP

_NAMES = KERNEL_SPAN.names or ()
_FIELDS = tl.constexpr(len(_NAMES))
KEEP = tl.constexpr(_NAMES.index("keep"))
SHRINK = tl.constexpr(_NAMES.index("shrink"))
PULL = tl.constexpr(_NAMES.index("pull"))
LEAK = tl.constexpr(_NAMES.index("leak"))
FIRST = tl.constexpr(_NAMES.index("first"))
SECOND = tl.constexpr(_NAMES.index("second"))
PEAK = tl.constexpr(_NAMES.index("peak"))
HAS_STATE = tl.constexpr(_NAMES.index("has_state"))
FIRST_NODE = tl.constexpr(_NAMES.index("first_node"))
NODES = tl.constexpr(_NAMES.index("nodes"))


@triton.jit
def _nearest_half(weights: tl.tensor, ROW_TYPE: tl.constexpr) -> tl.tensor:
    if ROW_TYPE == FP16:
        half = weights.to(tl.float16).to(tl.uint16, bitcast=True)
    else:  # By hand, because the interpreter has no sound BF16 type.
        bits = weights.to(tl.uint32, bitcast=True)
        half = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16)
    return half


@triton.jit(do_not_specialize=["noisy"])
def catch_up_kernel(
    owners: tl.tensor,
    segments: tl.tensor,
    arena: tl.tensor,
    scratch: tl.tensor,
    addresses: tl.tensor,
    spans: tl.tensor,  # As floats.
    nodes: tl.tensor,
    noise: tl.tensor,
    out: tl.tensor,
    places: tl.tensor,
    noisy: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROW_TYPE: tl.constexpr,
    IN_PLACE: tl.constexpr,
    VECTORS: tl.constexpr,  # The rule's state, as in `update_kernel`.
    SCALARS: tl.constexpr,
    M_AT: tl.constexpr,  # These three are `layout.moments_of`.
    V_AT: tl.constexpr,
    THIRD_AT: tl.constexpr,
    IS_PEAK: tl.constexpr,  # The third is AMSGrad's maximum.
) -> None:
    _, dim, row, exists, _ = find_tile(owners, segments, ROWS)
    column = tl.arange(0, BLOCK)[None, :]
    address = tl.load(addresses + row, exists, other=0)
    live = exists & (address != SKIP)
    span = spans + row * _FIELDS
    has_state = tl.load(span + HAS_STATE, live, other=0.0).to(tl.int32, bitcast=True) != 0
    begin = tl.load(span + FIRST_NODE, live, other=0.0).to(tl.int32, bitcast=True)
    count = tl.load(span + NODES, live, other=0.0).to(tl.int32, bitcast=True)

    record = locate(arena, scratch, address)
    room, stride = weight_columns(dim, ROW_TYPE), (dim + 3) // 4 * 4
    state = record + (room if ROW_TYPE == FP32 else room // 8 * 4)
    in_weights, in_vector = live & (column < room), live & (column < stride)
    w = load_weights(record, column, in_weights, ROW_TYPE)
    known = in_vector & has_state
    m = tl.load(state + M_AT * stride + column, known & (M_AT >= 0), other=0.0)
    v = tl.load(state + V_AT * stride + column, known & (V_AT >= 0), other=0.0)
    third = tl.load(state + THIRD_AT * stride + column, known & (THIRD_AT >= 0), other=0.0)

    second = tl.load(span + SECOND, live, other=0.0)
    if IS_PEAK:
        third = tl.maximum(third, tl.load(span + PEAK, live, other=0.0) * v)
        root = tl.sqrt_rn(third)
    else:
        third *= second
        root = tl.sqrt_rn(v)
    change = tl.load(span + SHRINK, live, other=0.0) * w + tl.load(span + PULL, live, other=0.0) * m
    most = tl.max(count)
    done = 0
    while done < most:
        node = nodes + 2 * (begin + done)
        weight = tl.load(node, done < count, other=0.0)
        change += tl.div_rn(weight * m, root + tl.load(node + 1, done < count, other=1.0))
        done += 1
    new = tl.where(column < dim, tl.load(span + KEEP, live, other=0.0) * w - change, 0.0)

    if IN_PLACE:
        target = record
    else:
        target = tl.multiple_of(out + tl.load(places + row, live, other=0), (16, 16))
    tl.debug_barrier()  # No warp may write a word that another has yet to read.
    if ROW_TYPE == FP32:
        tl.store(target + column, new, in_weights)
    else:
        bits = tl.load(noise + row, live & (noisy != 0), other=0)
        half = tl.where(
            noisy != 0, round_to_half(new, bits, column, ROW_TYPE), _nearest_half(new, ROW_TYPE)
        )
        tl.store(target.to(tl.pointer_type(tl.uint16)) + column, half, in_weights)
    if IN_PLACE:
        m = tl.load(span + LEAK, live, other=0.0) * w + tl.load(span + FIRST, live, other=0.0) * m
        for at in tl.static_range(VECTORS):
            vector = state + at * stride + column
            if at == M_AT:
                tl.store(vector, tl.where(column < dim, m, 0.0), in_vector)
            elif at == V_AT:
                tl.store(vector, second * v, in_vector)
            elif at == THIRD_AT:
                tl.store(vector, third, in_vector)
            else:
                tl.store(vector, 0.0, in_vector & ~has_state)
        if SCALARS > 0:
            tl.store(state + VECTORS * stride + column, 0.0, live & ~has_state & (column < 4))
