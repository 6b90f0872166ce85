import pytest

from tests.pairs.support import Etcd, Pair


@pytest.fixture
def etcd(tmp_path):
    etcd = Etcd(tmp_path / "etcd")
    try:
        yield etcd.start()
    finally:
        etcd.kill()


@pytest.fixture
def pairs(tmp_path, etcd):
    """pairs(**flags) makes a pair that is yet to be started. Most of its rows spill."""
    made = []

    def pairs(**flags):
        made.append(Pair(tmp_path, **{"etcd": etcd, "hot_memory": "32KiB"} | flags))
        return made[-1]

    yield pairs
    for pair in made:
        pair.kill()
