import pytest

from rowbank.checkpoint import parts
from rowbank.tables import pages
from tests.checkpoints.object_store import serving


@pytest.fixture
def small_parts(monkeypatch):
    """Makes a few dozen rows take several pages and parts."""
    monkeypatch.setattr(pages, "_PAGE_BYTES", 2000)
    monkeypatch.setattr(parts, "_PART_BYTES", 1000)


@pytest.fixture
def store():
    with serving() as store:
        yield store
