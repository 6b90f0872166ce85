"""Parts: safetensors files of rows. A format (docs/formats.md)."""

import collections
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import safetensors.torch
import torch

from rowbank_kernels.idle.settings import are_changes
from rowbank_proto.arrays import HISTORY, STORED
from rowbank_proto.errors import CheckpointError

from ..net.workers import Task, Workers
from ..tables.idle_rows import NO_CHANGES, Changes
from ..tables.quantising import dequantise, packed_bytes
from ..tables.rows import RowBlock, state_widths
from ..utils.checks import ROW_TYPES
from .files import Draft, read_file
from .manifest import File, Folder, SavedTable

_PART_BYTES = 12 << 20  # A part ends with the block that takes it past this.
_WRITES = 2  # Parts on their way to the disk while the next is fetched.


def _schema(table: SavedTable) -> dict[str, tuple[torch.dtype, list[int]]]:
    """Each tensor's type, and the shape of one of its rows."""
    spec = table.spec
    schema = {"ids": (torch.int64, []), "weights": (ROW_TYPES[spec.row_type], [spec.dim])}
    if table.packing:
        schema["weights"] = (torch.uint8, [packed_bytes(spec.dim, table.packing)])
    if table.aged or not table.exported:
        schema["step"] = (torch.int64, [])
    if not table.exported:
        schema["count"] = (torch.int32, [])
        for name, width in state_widths(spec, table.slices).items():
            schema[f"state.{name}"] = (torch.float32, [width])
    if not table.exported or (table.incremental and not spec.num_embeddings):
        schema["flags"] = (torch.uint8, [])
    return schema


def bytes_a_row(table: SavedTable) -> int:
    return sum(kind.itemsize * math.prod(shape) for kind, shape in _schema(table).values())


def rows_in_a_part(table: SavedTable) -> int:
    return max(_PART_BYTES // bytes_a_row(table), 1)


def _tensor(block: RowBlock, name: str) -> torch.Tensor:
    if name == "weights":
        return block.weights
    if name == "ids":
        return torch.from_numpy(block.ids)
    if name.startswith("state."):
        return torch.from_numpy(block.state[name.removeprefix("state.")])
    assert block.history is not None
    return torch.from_numpy(block.history[name].astype(np.int64))


class PartWriter:
    """Writes parts in the background. Closing it waits for every write."""

    def __init__(self, draft: Draft, advance: Callable[[int], None]) -> None:
        self._draft, self._advance = draft, advance
        self._workers = Workers("rowbank-save", _WRITES)
        self._running: collections.deque[Task[File]] = collections.deque()

    def add(
        self, table: SavedTable, number: int, span: int, blocks: Iterable[RowBlock]
    ) -> list[Task[File]]:
        """Write one span of the table that has this number in the checkpoint."""
        parts: list[Task[File]] = []
        for group, rows in _grouped(blocks, rows_in_a_part(table)):
            if len(self._running) == _WRITES:
                self._running[0].result()
                self._running.popleft()
            name = f"table{number:04}-part{span * 10**7 + len(parts):05}.safetensors"
            parts.append(self._workers.submit(self._write, name, table, group, rows))
            self._running.append(parts[-1])
            self._advance(rows)
        return parts

    def _write(self, name: str, table: SavedTable, blocks: list[RowBlock], rows: int) -> File:
        tensors = {
            key: torch.cat([_tensor(block, key) for block in blocks]).to(kind)
            for key, (kind, _) in _schema(table).items()
        }
        blocks.clear()  # This frees the rows while the file is being written.
        return self._draft.write(name, safetensors.torch.save(tensors), rows)

    def close(self) -> None:
        self._workers.close()
        for task in self._running:
            task.exception()


def _grouped(blocks: Iterable[RowBlock], enough: int) -> Iterator[tuple[list[RowBlock], int]]:
    group, rows = [], 0
    for block in blocks:
        if len(block.ids):
            group.append(block)
            rows += len(block.ids)
        if rows >= enough:
            yield group, rows
            group, rows = [], 0
    if group:
        yield group, rows


def write_changes(draft: Draft, number: int, changes: Changes) -> File | None:
    """The file for a table's changes of settings, if it has any."""
    if not len(changes):
        return None
    arrays = {name: changes[name].astype(np.int64) for name in ("step", "field")}
    arrays["value"] = changes["value"].copy()
    data = safetensors.torch.save({name: torch.from_numpy(own) for name, own in arrays.items()})
    return draft.write(f"table{number:04}-settings.safetensors", data, len(changes))


def read_changes(folder: Folder, table: SavedTable) -> Changes:
    if (file := table.settings) is None:
        return NO_CHANGES
    tensors, kinds = _tensors(folder, file), (torch.int64, torch.int64, torch.float64)
    wanted = {name: (kind, (file.rows,)) for name, kind in zip(("step", "field", "value"), kinds)}
    if {name: (own.dtype, own.shape) for name, own in tensors.items()} == wanted:
        changes = np.empty(file.rows, NO_CHANGES.dtype)
        for name, own in tensors.items():
            changes[name] = own.numpy()
        if are_changes(changes) and changes["step"].max(initial=0) <= table.step + 1:
            return changes
    raise CheckpointError(f"{folder / file.file} is not a history of table {table.spec.name!r}")


def _tensors(folder: Folder, file: File) -> dict[str, torch.Tensor]:
    try:
        return safetensors.torch.load(read_file(folder, file))
    except (safetensors.SafetensorError, KeyError):  # A KeyError is for a type that torch lacks.
        return {}


def read_part(folder: Folder, table: SavedTable, part: File) -> RowBlock:
    tensors = _tensors(folder, part)
    wanted = {name: (kind, (part.rows, *shape)) for name, (kind, shape) in _schema(table).items()}
    if not part.rows or {name: (t.dtype, t.shape) for name, t in tensors.items()} != wanted:
        raise CheckpointError(
            f"{folder / part.file} does not hold {part.rows} rows of table {table.spec.name!r}"
        )
    weights = tensors.pop("weights")
    if table.packing:
        weights = dequantise(weights, table.spec.dim, table.packing)
    arrays = {name.removeprefix("state."): tensor.numpy() for name, tensor in tensors.items()}
    history = np.empty(part.rows, HISTORY)
    for name, usual in (("step", 0), ("count", 0), ("flags", STORED)):
        history[name] = arrays.pop(name, usual)
    return RowBlock(arrays.pop("ids"), weights, arrays, history)
