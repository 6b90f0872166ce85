import gzip
import math

import pytest

import rowbank as rb
from rowbank.demo.criteo import read_criteo

HEADER = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]


def make_row(n):
    counts = [str(260 + n), "-1", "", *["0"] * 10]
    ids = [f"{0x05DB9160 + n:08x}", "", *["00000000"] * 22, "ffffffff", "" if n % 2 else "0000000a"]
    return [str(n % 2), *counts, *ids]


ROWS = [make_row(n) for n in range(10)]


def text(rows, separator=",", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


def read(tmp_path, content, **options):
    path = tmp_path / ("log.txt.gz" if content[:2] == b"\x1f\x8b" else "log.txt")
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_criteo(path, **options)


def with_cell(column, cell):
    rows = [list(row) for row in ROWS]
    rows[2][HEADER.index(column)] = cell
    return text([HEADER, *rows])


PLAIN = text([HEADER, *ROWS])
SAVED_AS = {
    "plain": PLAIN,
    "original": text(ROWS, "\t"),
    "no header, commas": text(ROWS),
    "no header, mark": text(ROWS, "\t").encode("utf-8-sig"),
    "mark and crlf": text([HEADER, *ROWS], end="\r\n").encode("utf-8-sig"),
    "cr": text([HEADER, *ROWS], end="\r"),
    "gzip": gzip.compress(text(ROWS, "\t").encode()),
    "semicolons": "sep=;\n" + text([HEADER, *ROWS], ";").replace(";262;", ";262,0;"),
    "trailing empty columns": text([HEADER, *ROWS], end=",,,\n"),
    "trailing empty columns, no header": text(ROWS, "\t", "\t\t\n"),
    "blank lines": "\n" + text([HEADER, *ROWS], end="\n\n,,,\n"),
    "title": "Clicks, day 1\n\n" + PLAIN,
    "titles, no header": "Clicks, day 1\n2014\t\t\n\n" + text(ROWS, "\t"),
    "a title with many cells": "Clicks, day 1, by Criteo Labs\n10,000 rows\n" + PLAIN,
    "bars": text([HEADER, *ROWS], "|"),
    "reordered": text(row[::-1] for row in [HEADER, *ROWS]),
    "other case": PLAIN.swapcase(),
    "quoted and padded": text(([f'"{c}"' for c in row] for row in [HEADER, *ROWS]), ", "),
    "data frame": text([["", *HEADER], *([str(n), *row] for n, row in enumerate(ROWS))])
    .replace(",262,", ",262.0,")
    .replace(",,", ",NaN,"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_form_gives_the_same_examples(tmp_path, form):
    data = read(tmp_path, SAVED_AS[form])

    assert data.labels.tolist() == [0, 1] * 5
    assert data.held_out.tolist() == [False] * 8 + [True] * 2
    assert data.dense[2].tolist() == pytest.approx([math.log(263), -math.log(2)] + [0] * 11)
    ids = {table.name: data.distinct_ids(table).tolist() for table in data.tables}
    assert ids["C1"] == list(range(0x05DB9160, 0x05DB916A))
    assert (ids["C2"], ids["C3"], ids["C25"], ids["C26"]) == ([], [0], [0xFFFFFFFF], [10])
    assert data.features["C26"].lengths.tolist() == [1, 0] * 5


REFUSED = [
    (with_cell("label", "2"), "line 4: label is '2', not 0 or 1"),
    (with_cell("label", ""), "line 4: label is empty"),
    (with_cell("I3", "0.25"), "line 4: I3 is '0.25', not a whole number"),
    (with_cell("I3", "17.000"), "line 4: I3 is '17.000', not a whole number"),
    (with_cell("I3", "9" * 30), "line 4: I3 is '9+', not a whole number"),
    (with_cell("C4", "2.5E+83"), r"line 4: C4 is '2.5E\+83', not an id"),
    (with_cell("C4", '"0a'), "line 4: not valid CSV"),
    (with_cell("C4", "0a,0b"), "line 4: expected 40 columns, found 41"),
    (text([HEADER, ROWS[0][:20] + ROWS[0][21:], *ROWS]), "line 2: expected 40 columns, found 39"),
    (PLAIN[:-30], "line 11: expected 40 columns, found 3"),
    (text(row[1:] for row in [HEADER, *ROWS]), "line 1: the header has no column label"),
    (text([[*HEADER, "c1"], *ROWS]), "line 1: the header has more than one column C1"),
    (text([ROWS[0], HEADER, *ROWS]), "line 2: label is 'label'"),
    ("name,age\nAda,36\n", "line 1: expected a header or a row with the 40 columns label, I1"),
    (text([HEADER]), "has no rows"),
    ("", "has no rows"),
    (b"PK\x03\x04\x14\x00", "not UTF-8 text.*a workbook"),
    (PLAIN.encode("utf-16"), "not UTF-8 text. Save UTF-16"),
    (PLAIN.encode("utf-16-be"), "not UTF-8 text"),
    (text(ROWS, "\t").replace("\t\n", "\n"), "line 2: expected 40 columns, found 39"),
    ("\nx" + text(ROWS), "line 2: expected a header or a row"),
    (gzip.compress(PLAIN.encode())[:-20], "cannot read the file"),
    (text(ROWS[:5]), "0 of the 1 held-out examples are positive"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=[m for _, m in REFUSED])
def test_an_unusable_file_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(rb.Error, match=rf"log\.txt.*{message}"):
        read(tmp_path, content)


def test_line_numbers_count_titles_and_blank_lines(tmp_path):
    with pytest.raises(rb.Error, match="line 10: label"):
        read(tmp_path, "Title\n\n\n" + with_cell("label", "x").replace("\n", "\r\n\r\n"))


def test_rows_past_the_limit_are_left_out_with_a_note(tmp_path):
    data = read(tmp_path, text(ROWS * 2), max_rows=12)
    assert len(data.labels) == 12
    assert any("first 12 rows" in note for note in data.notes)
    assert not any("first" in note for note in read(tmp_path, PLAIN, max_rows=10).notes)
