"""Initial values and rounding noise: pure functions of the table, id, column and step.

Both are formats (docs/formats.md). They are computed on the host for every device.
"""

import numpy as np

from rowbank_kernels.cpu.hashes import GOLDEN32, GOLDEN64, mix64
from rowbank_kernels.cpu.initial import draw
from rowbank_kernels.cpu.jit import I64, U16, OutF32, OutI64, OutU32, kernel
from rowbank_kernels.cpu.rows import FP16, FP32
from rowbank_kernels.cpu.simd import LANES, load, splat, store, store_bf16, store_fp16
from rowbank_proto.arrays import STORED

from .entries import GRAIN, Cells, Entries, OutEntries


@kernel
def fill_initial(cells: Cells, entries: Entries, data: OutF32, row: OutF32) -> None:
    """Give every entry with no stored row its initial record. `row` is work space."""
    for entry in entries:
        if entry["flags"] & STORED:
            continue
        cell, at = cells[entry["cell"]], entry["place"] * GRAIN
        dim, is_wide = cell["dim"], cell["row_type"] == FP32
        is_padding = cell["has_padding"] and entry["id"] == cell["padding"]
        for word in range(dim if is_wide and not is_padding else 0, cell["words"], LANES):
            store(data, at + word, cell["words"] - word, splat(0.0))
        if is_padding:
            continue
        out = data[at : at + dim] if is_wide else row
        draw(cell["key"], cell["init"], cell["a"], cell["b"], entry["id"], cell["column"], dim, out)
        for column in range(0, 0 if is_wide else dim, LANES):
            values = load(row, column, dim - column)
            if cell["row_type"] == FP16:
                store_fp16(data, 2 * at + column, dim - column, values)
            else:
                store_bf16(data, 2 * at + column, dim - column, values)


@kernel
def plan_rows(
    cells: Cells,
    numbers: U16,
    ids: I64,
    places: I64,
    use: bool,
    tick: int,
    start: int,
    missing: OutI64,
    blanks: OutEntries,
) -> int:
    """List the keys that have no place, and give them entries whose records follow `start`.

    Returns the words of those records, or -1 if RocksDB may have one of the rows.
    """
    count = words = 0
    for key in range(len(ids)):
        if count == len(missing):
            break
        missing[count] = key
        count += places[key] < 0
    for at in range(count):
        entry, number = blanks[at], numbers[missing[at]]
        if cells[number]["spilled"]:
            return -1
        entry["cell"], entry["id"] = number, ids[missing[at]]
        entry["sequence"] = cells[number]["reset"]  # Its record is of the present layout.
        entry["uses"], entry["tick"], entry["place"] = use, tick, (start + words) // GRAIN
        words += cells[number]["words"]
    return words


@kernel
def fill_noise(cells: Cells, numbers: U16, ids: I64, later: int, noise: OutU32) -> None:
    """The `noise` of `Kernels.update`, shifted so that a column slice draws its own columns."""
    for row in range(len(ids)):
        cell = cells[numbers[row]]
        key = mix64(np.uint64(ids[row]) ^ np.uint64(cell["key"]))
        key = mix64(key + np.uint64(cell["step"] + later) * GOLDEN64)
        noise[row] = (key >> np.uint64(32)) + np.uint64(cell["column"]) * np.uint64(GOLDEN32)
