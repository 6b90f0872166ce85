"""Read named columns from a text table in UTF-8.

The expected columns decide the separator: it is the one under which the header, or the first row
of a file without one, makes sense. Counting characters would mistake `Drama|War` for two cells.
"""

import csv
import gzip
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, product
from pathlib import Path
from typing import Any

import rowbank as rb

_SEPARATORS = ("::", "\t", ";", ",", "|")
_START_WITHIN = 50  # Lines searched for the table's start, to get past titles and empty rows.


@dataclass(frozen=True)
class Column:
    """`parse` raises ValueError with words that complete "<name> is '<cell>', ..."."""

    name: str
    parse: Callable[[str], Any]
    aliases: tuple[str, ...] = ()
    required: bool = True  # An optional column that the header lacks reads as empty cells.


class TableFile:
    """The rows of a file, as (line number, parsed values in the order of `columns`).

    Iterating raises `rb.Error` with the file, line and cause at the first row it cannot use.
    Afterwards, `notes` lists whatever was assumed or left out.
    """

    def __init__(self, path: Path, columns: Sequence[Column], max_rows: int | None = None) -> None:
        self.path = path
        self.notes: list[str] = []
        self._columns, self._max_rows = columns, max_rows
        self._names = {_plain(n): c.name for c in columns for n in (c.name, *c.aliases)}

    def error(self, line: int, cause: str) -> rb.Error:
        return rb.Error(f"{self.path}, line {line}: {cause}")

    def __iter__(self) -> Iterator[tuple[int, list[Any]]]:
        opener: Any = gzip.open if self.path.suffix.lower() == ".gz" else open
        try:
            # Titles in Latin-1 do no harm, and a damaged number fails to parse.
            with opener(self.path, "rt", encoding="utf-8-sig", errors="backslashreplace") as text:
                head = list(islice(text, _START_WITHIN))
                if "\0" in "".join(head):
                    raise rb.Error(
                        f"{self.path}: this is not UTF-8 text. Save UTF-16 or a workbook as CSV in"
                        " UTF-8, unpack an archive, and end a gzip file's name with .gz"
                    )
                skip, separator, header = self._find_start(head)
                yield from self._parse(
                    self._records(chain(head[skip:], text), separator, skip), header
                )
        except (OSError, EOFError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or error
            raise rb.Error(f"{self.path}: cannot read the file: {cause}") from error

    def _find_start(self, head: list[str]) -> tuple[int, str, list[str]]:
        """How many lines come before the first row, the separator, and the columns' names."""
        names = [column.name for column in self._columns]
        listed = ", ".join(names if len(names) <= 5 else [*names[:3], "...", names[-1]])
        unread = None  # The first line that has too many cells for a title.
        for (line, text), separator in product(enumerate(head, 1), _SEPARATORS):
            cells = [cell.strip(' "') for cell in text.rstrip(f"{separator}\n").split(separator)]
            header = [self._names.get(_plain(cell), "") for cell in cells]
            if len(set(header) - {""}) > 1:  # One match proves nothing: a title may be "Title".
                for column in self._columns:
                    if not column.required <= (count := header.count(column.name)) <= 1:
                        many = "more than one" if count else "no"
                        raise self.error(line, f"the header has {many} column {column.name}")
                return line, separator, header
            # The first cell is a number in every supported format.
            if len(cells) > 2 and re.fullmatch(r"[0-9]+([.,]0)?", cells[0]):
                if unread and unread < line:
                    break
                self.notes.append(f"{self.path.name} has no header; reading it as {listed}")
                return line - 1, separator, names
            unread = unread or (line if sum(map(bool, cells)) > 2 else None)
        if not "".join(head).strip():
            raise rb.Error(f"{self.path}: the file has no rows")
        raise self.error(
            unread or 1,
            f"expected a header or a row with the {len(names)} columns {listed}, separated by"
            f" commas, tabs or semicolons, but found {_quoted(head[(unread or 1) - 1].strip())}",
        )

    def _records(
        self, lines: Iterable[str], separator: str, skip: int
    ) -> Iterator[tuple[int, list[str]]]:
        line = skip + 1
        if separator == "::":  # Too long for the csv module, and never quoted.
            yield from enumerate((text.split("::") for text in lines), line)
            return
        # Without strict, a stray quote swallows the rows that follow it.
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                yield line, cells
                line = skip + reader.line_num + 1
        except csv.Error as error:
            raise self.error(line, f"not valid CSV ({error}); check its quotes") from error

    def _parse(
        self, records: Iterable[tuple[int, list[str]]], header: list[str]
    ) -> Iterator[tuple[int, list[Any]]]:
        width, rows = len(header), 0
        places = [header.index(c.name) if c.name in header else None for c in self._columns]
        for line, cells in records:
            if not any(cells := [cell.strip() for cell in cells]):
                continue
            if rows == self._max_rows:
                self.notes.append(
                    f"using the first {rows:,} rows of {self.path.name}; --max-rows raises this"
                )
                break
            if len(cells) < width or any(cells[width:]):
                raise self.error(line, f"expected {width} columns, found {len(cells)}")
            values = []
            for column, place in zip(self._columns, places):
                cell = "" if place is None else cells[place]
                try:
                    values.append(column.parse(cell))
                except ValueError as error:
                    raise self.error(line, f"{column.name} is {_quoted(cell)}, {error}") from None
            yield line, values
            rows += 1
        if not rows:
            raise rb.Error(f"{self.path}: the file has no rows")


def whole_number(cell: str) -> int:
    """Parse 2600, or 2600.0 as a data frame writes it. 2.000 could mean thousands."""
    if found := re.fullmatch(r"([+-]?[0-9]{1,18})([.,]00?)?", cell):
        return int(found[1])
    raise ValueError("not a whole number; save it as up to 18 plain digits")


def _plain(name: str) -> str:
    """Make userId, user_id and "User ID" the same name."""
    return re.sub(r"[\s_#-]", "", name).lower()


def _quoted(cell: str) -> str:
    return repr(cell if len(cell) <= 60 else cell[:57] + "...") if cell else "empty"
