"""Initial values and rounding noise: pure functions of the table, id, column and step.

Both are formats (docs/formats.md). They are computed on the host for every device.
"""

import numpy as np

from rowbank_kernels.cpu.hashes import GOLDEN32, GOLDEN64, mix64
from rowbank_kernels.cpu.initial import draw
from rowbank_kernels.cpu.jit import I64, U16, OutF32, OutU32, kernel
from rowbank_kernels.cpu.rows import FP16, FP32
from rowbank_kernels.cpu.simd import LANES, load, splat, store, store_bf16, store_fp16
from rowbank_proto.arrays import STORED

from .entries import GRAIN, Cells, Entries


@kernel
def fill_initial(cells: Cells, entries: Entries, data: OutF32, row: OutF32) -> None:
    """Give every entry with no stored row its initial record. `row` is work space."""
    for entry in entries:
        if entry["flags"] & STORED:
            continue
        cell, at = cells[entry["cell"]], entry["place"] * GRAIN
        dim = cell["dim"]
        for word in range(0, cell["words"], LANES):
            store(data, at + word, cell["words"] - word, splat(0.0))
        if cell["has_padding"] and entry["id"] == cell["padding"]:
            continue
        draw(cell["key"], cell["init"], cell["a"], cell["b"], entry["id"], cell["column"], dim, row)
        for column in range(0, dim, LANES):
            values = load(row, column, dim - column)
            if cell["row_type"] == FP32:
                store(data, at + column, dim - column, values)
            elif cell["row_type"] == FP16:
                store_fp16(data, 2 * at + column, dim - column, values)
            else:
                store_bf16(data, 2 * at + column, dim - column, values)


@kernel
def fill_noise(cells: Cells, numbers: U16, ids: I64, noise: OutU32) -> None:
    """The `noise` of `Kernels.update`, shifted so that a column slice draws its own columns."""
    for row in range(len(ids)):
        cell = cells[numbers[row]]
        key = mix64(np.uint64(ids[row]) ^ np.uint64(cell["key"]))
        key = mix64(key + np.uint64(cell["step"]) * GOLDEN64)
        noise[row] = (key >> np.uint64(32)) + np.uint64(cell["column"]) * np.uint64(GOLDEN32)
