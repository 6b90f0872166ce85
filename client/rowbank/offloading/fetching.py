"""Bringing tables into this process, all from one step."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

import torch

from rowbank_proto.arrays import STORED
from rowbank_proto.errors import InvalidInput
from rowbank_proto.routing import table_key
from rowbank_proto.sizes import format_size

from ..portable.rows import LocalRows
from ..tables.bound import BoundTable
from ..tables.catalog import Catalog
from ..tables.quantising import PACKINGS, packed_bytes, quantise
from ..tables.rows import converted
from ..tables.snapshot import Snapshot, read_at_one_step
from ..tables.survey import Found
from ..utils.checks import ROW_TYPES, TYPE_NAMES
from ..utils.progress import progress

# A bounded table with more values than this, most of them never stored, keeps only the stored.
_DENSE_VALUES = 1 << 26


def memory_bytes() -> int:
    """The machine's memory, or the container's if that is less."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int(Path("/sys/fs/cgroup", name).read_text()))
    return total


def fetch(catalog: Catalog, kinds: dict[BoundTable, str | None]) -> dict[BoundTable, LocalRows]:
    """`kinds` has each table's type, or None for the one that it is stored in."""

    def read(snapshot: Snapshot) -> dict[BoundTable, LocalRows]:
        copies = {t: _LocalCopy(snapshot.tables[t.name], kind) for t, kind in kinds.items()}
        _check_memory(copies.values())
        return {table: copy.read(snapshot) for table, copy in copies.items()}

    return read_at_one_step(catalog, list(kinds), read, lenient=False)


class _LocalCopy:
    def __init__(self, found: Found, kind: str | None) -> None:
        self._spec = spec = found.table.spec
        kind = kind or TYPE_NAMES[spec.row_type]
        self._packing = kind if kind in PACKINGS else ""
        self._dtype = torch.uint8 if self._packing else ROW_TYPES[TYPE_NAMES.index(kind)]
        self._width = packed_bytes(spec.dim, kind) if self._packing else spec.dim
        every = spec.num_embeddings
        self._dense = every > 0 and (every * spec.dim <= _DENSE_VALUES or every <= 2 * found.rows)
        self._count = every if self._dense else found.rows
        self.bytes = self._count * (self._width * self._dtype.itemsize + 8 * (not self._dense))

    def read(self, snapshot: Snapshot) -> LocalRows:
        spec, done = self._spec, 0
        rows = torch.empty(self._count, self._width, dtype=self._dtype, device="cpu")
        ids = torch.empty(0 if self._dense else self._count, dtype=torch.int64, device="cpu")
        with progress(f"localizing {spec.name!r}", self._count) as advance:
            for block in (snapshot.dense_blocks if self._dense else snapshot.current_blocks)(
                spec.name
            ):
                assert block.history is not None
                block.state = {}
                block = block if self._dense else block.select(block.history["flags"] & STORED > 0)
                own = slice(done, done := done + len(block.ids))
                if self._packing:
                    rows[own] = quantise(spec.name, block.ids, block.weights, self._packing)
                else:
                    rows[own] = converted(spec.name, block, self._dtype)
                if not self._dense:
                    ids[own] = torch.from_numpy(block.ids)
                advance(len(block.ids))
        # They came in unsigned order, which has the negative ids last.
        if (negative := int((ids[:done] < 0).sum())) or done < self._count:
            rows, ids = rows[:done].roll(negative, 0), ids[:done].roll(negative, 0)
        recipe = {"key": table_key(spec.name, spec.seed), "dtype": ROW_TYPES[spec.row_type]}
        recipe |= {"kind": spec.init.kind, "a": spec.init.a, "b": spec.init.b}
        recipe["padding"] = spec.padding_id if spec.HasField("padding_id") else None
        if history := snapshot.history(spec.name):
            first_ids, scales = history.initial_scales()
            recipe["scales"] = list(
                zip(first_ids.view("i8").tolist(), scales.astype("f4").tolist())
            )
        shape = (spec.num_embeddings or None, spec.dim)
        return LocalRows(rows, None if self._dense else ids, shape, self._packing, recipe)


def _check_memory(copies: Iterable[_LocalCopy]) -> None:
    if (size := sum(copy.bytes for copy in copies)) > (memory := memory_bytes()):
        raise InvalidInput(
            f"the localized tables would take {format_size(size)}, and this machine has"
            f" {format_size(memory)}; choose a narrower dtype, or use cluster.export or a mirror"
        )
