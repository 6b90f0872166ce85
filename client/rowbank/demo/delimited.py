"""Read named columns from a text table, however it was saved.

The expected columns decide the separator: it is the one under which the header, or the first row
of a file without one, makes sense. Counting characters would mistake `Drama|War` for two cells.
"""

import codecs
import csv
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import rowbank as rb

_SEPARATORS = ("::", "\t", ";", ",", "|")
_HEADER_WITHIN = 50  # Lines searched for a header, to get past titles and comments.
_PADDING = " \t\r\n\xa0\ufeff\x1a"  # Joined files leave marks inside; DOS ends with Ctrl-Z.
# Digits in threes, then perhaps a fraction after a different mark.
_GROUPED = re.compile(
    r"[+-]?[1-9][0-9]{0,2}([.,' \xa0\u202f])[0-9]{3}(\1[0-9]{3})*((?!\1)[.,][0-9]+)?"
)
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # Starts with UTF-16's mark, so it is tried first.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "a workbook; save it as CSV",
    b"PAR1": "a Parquet file; save it as CSV",
    b"BZh": "compressed with bzip2; unpack it",
    b"\xfd7zXZ": "compressed with xz; unpack it",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it",
}


@dataclass(frozen=True)
class Column:
    """`parse` raises ValueError with words that complete "<name> is '<cell>', ..."."""

    name: str
    parse: Callable[[str], Any]
    aliases: tuple[str, ...] = ()
    required: bool = True  # An optional column that the header lacks reads as empty cells.


@dataclass(frozen=True)
class _Dialect:
    separator: str
    positions: list[int | None]  # Of each expected column within a row.
    width: int
    header: list[str] | None = None
    skip: int = 0  # Lines up to and including the header.


class TableFile:
    """The rows of a file, as (line number, parsed values in the order of `columns`).

    Iterating raises `rb.Error` with the file, line and cause at the first row it cannot use.
    Afterwards, `notes` lists whatever was assumed or left out.
    """

    def __init__(self, path: Path, columns: Sequence[Column], max_rows: int | None = None) -> None:
        self.path = path
        self.notes: list[str] = []
        self._columns = columns
        self._max_rows = max_rows

    def error(self, line: int, cause: str) -> rb.Error:
        return rb.Error(f"{self.path}, line {line}: {cause}")

    def __iter__(self) -> Iterator[tuple[int, list[Any]]]:
        try:
            with ExitStack() as stack:
                text = self._open(stack)
                head = list(islice(text, _HEADER_WITHIN))
                layout = self._find_header(head) or self._assume_order(head)
                yield from self._parse(chain(head[layout.skip :], text), layout)
        except (OSError, EOFError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or error
            raise rb.Error(f"{self.path}: cannot read the file: {cause}") from error

    def _open(self, stack: ExitStack) -> TextIO:
        raw: io.BufferedReader | gzip.GzipFile = stack.enter_context(self.path.open("rb"))
        if raw.peek(2).startswith(b"\x1f\x8b"):
            raw = stack.enter_context(gzip.GzipFile(fileobj=raw))
        start = raw.peek(512)[:512]
        for magic, kind in _NOT_TEXT.items():
            if start.startswith(magic):
                raise rb.Error(f"{self.path}: this is {kind}")
        if start[257:262] == b"ustar":
            raise rb.Error(f"{self.path}: this is a tar archive; unpack it")
        # Titles in a legacy encoding do no harm, and a damaged number fails to parse.
        text = io.TextIOWrapper(raw, _encoding(start), errors="backslashreplace", newline="")
        return stack.enter_context(text)

    def _find_header(self, head: list[str]) -> _Dialect | None:
        known = {
            _plain(name): index
            for index, column in enumerate(self._columns)
            for name in (column.name, *column.aliases)
        }
        candidates = [
            (line, separator, _split(text, separator))
            for line, text in enumerate(head, 1)
            for separator in _SEPARATORS
        ]

        def recognised(candidate: tuple[int, str, list[str]]) -> int:
            return len({known[key] for key in map(_plain, candidate[2]) if key in known})

        best = max(candidates, key=recognised, default=None)
        # One match proves nothing: a film may be called "Title", and an id may be c1.
        if best is None or recognised(best) < 2:
            return None
        line, separator, header = best
        positions: list[int | None] = [None] * len(self._columns)
        for position, name in enumerate(header):
            if (index := known.get(_plain(name))) is not None:
                if positions[index] is not None:
                    raise self.error(line, f"two columns are named {self._columns[index].name}")
                positions[index] = position
        missing = [c.name for c, at in zip(self._columns, positions) if at is None and c.required]
        if missing:
            raise self.error(line, f"the header has no column {_listed(missing)}")
        for above, text in enumerate(head[: line - 1], 1):
            cells = _trimmed(_split(text, separator))
            if len(cells) > 1 and cells[0].isdigit():
                raise self.error(above, f"a row of data comes before the header on line {line}")
        return _Dialect(separator, positions, len(_trimmed(header)), header, skip=line)

    def _assume_order(self, head: list[str]) -> _Dialect:
        width = len(self._columns)
        names = _listed([column.name for column in self._columns])
        filled = [(n, text) for n, text in enumerate(head, 1) if text.strip(_PADDING + ",;|")]
        if not filled:
            raise rb.Error(f"{self.path}: the file has no rows")
        line, text = filled[0]
        # The first cell is a number in every supported format, and only the true separator ends it.
        for separator in _SEPARATORS:
            cells = _split(text, separator)
            if len(cells) > 1 and re.fullmatch(r"[+-]?\d+([.,]0+)?", cells[0]):
                self.notes.append(f"{self.path.name} has no header; reading it as {names}")
                return _Dialect(separator, list(range(width)), width)
        raise self.error(
            line,
            f"expected a header or a row with the {width} columns {names}, separated by commas, "
            f"tabs or semicolons, but found {_quoted(text.strip())}",
        )

    def _records(self, lines: Iterable[str], layout: _Dialect) -> Iterator[tuple[int, list[str]]]:
        line = layout.skip + 1
        if layout.separator == "::":  # Too long for the csv module, and never quoted.
            yield from enumerate((text.split("::") for text in lines), line)
            return
        # Without strict, a stray quote swallows the rows that follow it.
        reader = csv.reader(lines, delimiter=layout.separator, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                yield line, cells
                line = layout.skip + reader.line_num + 1
        except csv.Error as error:
            raise self.error(line, f"not valid CSV ({error}); check its quotes") from error

    def _parse(self, lines: Iterable[str], layout: _Dialect) -> Iterator[tuple[int, list[Any]]]:
        width = layout.width
        rows = 0
        first_short: tuple[int, int] | None = None
        keeps_empty_ends = False
        for line, cells in self._records(lines, layout):
            cells = [cell.strip(_PADDING) for cell in cells]
            if not any(cells) or cells == layout.header:
                continue
            if rows == self._max_rows:
                self.notes.append(
                    f"using the first {rows:,} rows of {self.path.name}; --max-rows raises this"
                )
                break
            if any(cells[width:]):
                raise self.error(line, f"expected {width} columns, found {len(_trimmed(cells))}")
            # Editors strip trailing tabs from every line. If any line kept its empty last cell,
            # a short one has lost a cell somewhere, and the rest may sit in the wrong columns.
            keeps_empty_ends = keeps_empty_ends or not cells[-1]
            if len(cells) < width:
                first_short = first_short or (line, len(cells))
                cells += [""] * (width - len(cells))
            if first_short and keeps_empty_ends:
                raise self.error(
                    first_short[0], f"expected {width} columns, found {first_short[1]}"
                )
            yield line, self._values(line, cells, layout)
            rows += 1
        if not rows:
            raise rb.Error(f"{self.path}: the file has no rows")
        if first_short:
            self.notes.append(
                f"{self.path.name} has lines with fewer than {width} columns (the first is line "
                f"{first_short[0]}); reading their last cells as empty"
            )

    def _values(self, line: int, cells: list[str], layout: _Dialect) -> list[Any]:
        values = []
        for column, position in zip(self._columns, layout.positions):
            cell = "" if position is None else cells[position]
            try:
                values.append(column.parse(cell))
            except ValueError as error:
                raise self.error(line, f"{column.name} is {_quoted(cell)}, {error}") from None
        return values


def whole_number(cell: str) -> int:
    """Parse 2600, and the ways other programs write it: 2600.0, 2600,0, 2,600.0 or 2.600e+03."""
    if len(cell) < 19 and cell.isascii() and cell.isdigit():
        return int(cell)
    if re.fullmatch(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}", cell):
        raise ValueError("which may be thousands or a fraction; save it as plain digits")
    if grouped := _GROUPED.fullmatch(cell):
        cell = cell.replace(grouped[1], "")
    if re.fullmatch(r"[+-]?[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]{1,2})?", cell):
        number = Decimal(cell.replace(",", "."))
        # A spreadsheet shows 1260759144 as 1.26E+09, and saves what it shows.
        if len(number.as_tuple().digits) <= number.adjusted():
            raise ValueError("which has lost its last digits; save it as plain digits")
        if number == int(number) and abs(number) < 10**18:
            return int(number)
    raise ValueError("not a whole number of up to 18 digits")


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    if start[:4].count(0) == 2:  # UTF-16 without a mark: every other byte of ASCII text is zero.
        return "utf-16-le" if start[0] else "utf-16-be"
    return "utf-8-sig"


def _split(text: str, separator: str) -> list[str]:
    """The cells of a single line, leniently, for trying out a separator."""
    try:
        cells = (
            text.split("::")
            if separator == "::"
            else next(csv.reader([text], delimiter=separator, skipinitialspace=True))
        )
    except csv.Error:
        return []
    return [cell.strip(_PADDING) for cell in cells]


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max((at for at, cell in enumerate(cells, 1) if cell), default=0)]


def _plain(name: str) -> str:
    """Make userId, user_id and "User ID" the same name."""
    return re.sub(r"[\s_#-]", "", name).lower()


def _listed(names: list[str]) -> str:
    return ", ".join(names if len(names) <= 5 else [*names[:3], "...", names[-1]])


def _quoted(cell: str) -> str:
    return repr(cell if len(cell) <= 60 else cell[:57] + "...") if cell else "empty"
