"""A failure of the log is a refusal only if the record is certainly not there."""

import errno
from unittest import mock

import pytest

from rowbank_kernels.cpu.backend import CpuKernels
from rowbank_proto.errors import StorageError
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_server.faults import Broken
from rowbank_server.recovery.directory import DataDirectory
from rowbank_server.recovery.records import Kind, read_records
from rowbank_server.settings import Durability, Settings
from rowbank_server.shard.handlers import Shard

FAILED = OSError(errno.EIO, "Input/output error")
RECOVERY = "rowbank_server.recovery"


@pytest.fixture
def journal(tmp_path):
    directory = DataDirectory(tmp_path)
    settings = Settings(tmp_path, hot_bytes=8192, durability=Durability.FSYNC)
    journal = Shard(directory, settings, CpuKernels()).journal
    yield journal
    journal.close()
    directory.close()


def claim(journal, epoch):
    request = pb.ClaimRequest(header=pb.Header(namespace="n", epoch=epoch), job=f"job{epoch}")
    journal.commit(Kind.CLAIM, request, request.SerializeToString())


@pytest.mark.parametrize(
    ("failures", "outcome"),
    [
        ({"writev": FAILED}, StorageError),
        ({"writev": FAILED, "ftruncate": FAILED}, Broken),
        ({"writev": MemoryError()}, Broken),
        ({"fdatasync": FAILED}, Broken),
    ],
)
def test_a_failed_append(journal, tmp_path, failures, outcome):
    mocks = {name: mock.Mock(side_effect=error) for name, error in failures.items()}
    with mock.patch.multiple("os", **mocks), pytest.raises(outcome, match="cannot be written"):
        claim(journal, 1)
    (segment,) = (tmp_path / "log").iterdir()
    assert [record.kind for record in read_records(segment)] == [Kind.BOOT]


def test_anything_raised_by_a_logged_change_breaks_the_shard(journal):
    with (
        mock.patch("rowbank_server.state.jobs.Writers.take_over", side_effect=SystemExit),
        pytest.raises(Broken, match="SystemExit"),
    ):
        claim(journal, 1)


@pytest.mark.parametrize(
    ("where", "error", "segments"),
    [
        (f"{RECOVERY}.drafts.write_record", MemoryError(), 2),
        (f"{RECOVERY}.drafts._describe_state", MemoryError(), 1),
        (f"{RECOVERY}.log.sync", [FAILED, None], 1),
        (f"{RECOVERY}.points.sync", MemoryError(), 2),
        (f"{RECOVERY}.drafts.threading.Thread.start", RuntimeError("no more threads"), 2),
    ],
)
def test_a_failed_point_is_given_up(journal, tmp_path, where, error, segments):
    claim(journal, 1)
    with mock.patch(where, side_effect=error), pytest.raises(StorageError, match="no recovery"):
        journal.take_point(wait=True)
    assert len(list((tmp_path / "log").iterdir())) == segments
    assert not list((tmp_path / "points").iterdir())
    claim(journal, 2)
    journal.take_point(wait=True)
    assert not journal.has_changes()
