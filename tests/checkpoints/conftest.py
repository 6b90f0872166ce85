import pytest

from rowbank.checkpoint import parts
from rowbank.tables import snapshot


@pytest.fixture
def small_parts(monkeypatch):
    """Makes a few dozen rows take several pages and parts."""
    monkeypatch.setattr(snapshot, "_PAGE_BYTES", 2000)
    monkeypatch.setattr(parts, "_PART_BYTES", 1000)
