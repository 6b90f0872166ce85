"""Plain text for the terminal."""

import sys
from collections.abc import Iterator
from itertools import zip_longest

from rich.cells import cell_len


def columns(rows: list[list[str]], left: int) -> Iterator[str]:
    """The first `left` columns are aligned left. Nothing is wrapped or cut, so that grep works."""
    rows = [[inert(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip_longest(*rows, fillvalue="")]
    for row in rows:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths))
        cells = (c + gap if i < left else gap + c for i, (c, gap) in enumerate(zip(row, gaps)))
        yield "  ".join(cells).rstrip()


def inert(text: str) -> str:
    """The text with escapes for whatever a terminal would obey or hide."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def show(text: str) -> None:
    encoding = sys.stdout.encoding
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
