"""Read Criteo Labs' display advertising log: a label, 13 counts and 26 hashed ids a row."""

import re
from array import array
from pathlib import Path

import numpy as np

from rowbank.demo.dataset import Dataset, SparseColumn, TableShape, in_last_fifth
from rowbank.demo.delimited import Column, TableFile, whole_number

_COUNTS = 13
_IDS = 26
_ABSENT = -1
_EMPTY = {"", "na", "n/a", "nan", "null", "none", "\\n"}  # As R, pandas and databases spell it.
_HEXADECIMAL = re.compile(r"[0-9a-fA-F]{1,8}")  # Spreadsheets drop leading zeros.
_LABELS = {"0": 0, "0.0": 0, "0,0": 0, "false": 0, "1": 1, "1.0": 1, "1,0": 1, "true": 1}
_CREDIT = "the display advertising log is by Criteo Labs"


def _label(cell: str) -> int:
    if cell.lower() not in _LABELS:
        raise ValueError("not 0 or 1")
    return _LABELS[cell.lower()]


def _count(cell: str) -> int:
    return 0 if cell.lower() in _EMPTY else whole_number(cell)


def _id(cell: str) -> int:
    if _HEXADECIMAL.fullmatch(cell):
        return int(cell, 16)
    if cell.lower() in _EMPTY:
        return _ABSENT
    raise ValueError("not an id of up to 8 hexadecimal digits")


_COLUMNS = (
    Column("label", _label, aliases=("click", "clicked")),
    *(Column(f"I{n}", _count) for n in range(1, _COUNTS + 1)),
    *(Column(f"C{n}", _id) for n in range(1, _IDS + 1)),
)


def read_criteo(path: Path, max_rows: int | None = None) -> Dataset:
    """Read the log, which is in order of time, holding out its last fifth.

    An empty count is zero, and an empty id is an empty bag.
    """
    file = TableFile(path, _COLUMNS, max_rows)
    cells = array("q")
    for _, values in file:
        cells.extend(values)
    rows = np.frombuffer(cells, np.int64).reshape(-1, len(_COLUMNS))
    counts = rows[:, 1 : 1 + _COUNTS].astype(np.float32)
    features = {
        column.name: SparseColumn.one_hot(ids, present=ids != _ABSENT)
        for column, ids in zip(_COLUMNS[-_IDS:], rows.T[-_IDS:])
    }
    return Dataset(
        description=f"Criteo click log in {path}",
        tables=tuple(TableShape(name, (name,)) for name in features),
        features=features,
        # Counts run into the millions, and a few are negative.
        dense=np.sign(counts) * np.log1p(np.abs(counts)),
        labels=rows[:, 0].astype(np.float32),
        held_out=in_last_fifth(np.arange(len(rows)), len(rows)),
        notes=(*file.notes, _CREDIT),
    )
