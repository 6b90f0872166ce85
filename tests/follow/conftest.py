import pytest


@pytest.fixture
def cluster(connect, cramped):
    """Two shards that keep nearly every row in RocksDB."""
    return connect(cramped[:2])
