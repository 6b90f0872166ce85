import pytest

from rowbank.checkpoint import parts
from rowbank.tables import pages


@pytest.fixture
def small_parts(monkeypatch):
    """Makes a few dozen rows take several pages and parts."""
    monkeypatch.setattr(pages, "_PAGE_BYTES", 2000)
    monkeypatch.setattr(parts, "_PART_BYTES", 1000)
