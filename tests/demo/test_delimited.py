import pytest

from rowbank.demo.delimited import whole_number


@pytest.mark.parametrize(
    "cell",
    ["2600", "+02600", "2600.0", "2600,00", "2,600.0", "2.600,0", "2\xa0600", "2.600000e+03"],
)
def test_whole_numbers_as_programs_write_them(cell):
    assert whole_number(cell) == 2600


def test_large_numbers_keep_every_digit():
    assert whole_number("1.260.759.144") == whole_number("1,260,759,144") == 1260759144
    assert whole_number("-900719925474099301.0") == -900719925474099301


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("2.600", "thousands or a fraction"),
        ("2,000", "thousands or a fraction"),
        ("1.26E+09", "lost its last digits"),
        *(
            (cell, "not a whole number")
            for cell in ["", "2.5", "2,600,0", "1_000", "inf", "9" * 19]
        ),
    ],
)
def test_doubtful_numbers_are_refused(cell, cause):
    with pytest.raises(ValueError, match=cause):
        whole_number(cell)
