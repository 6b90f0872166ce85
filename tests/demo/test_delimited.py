import pytest

from rowbank.demo.delimited import whole_number


@pytest.mark.parametrize("cell", ["2600", "+02600", "2600.0", "2600,00"])
def test_whole_numbers_as_programs_write_them(cell):
    assert whole_number(cell) == 2600


def test_large_numbers_keep_every_digit():
    assert whole_number("-900719925474099301.0") == -900719925474099301


@pytest.mark.parametrize(
    "cell", ["2.600", "2,000", "1.26E+09", "", "2.5", "2,600.0", "1_000", "inf", "9" * 19]
)
def test_doubtful_numbers_are_refused(cell):
    with pytest.raises(ValueError, match="not a whole number; save it as"):
        whole_number(cell)
