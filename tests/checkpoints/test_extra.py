"""What `extra` may hold, and loading rows without it."""

import argparse
import collections
import io
import zipfile

import pytest
import torch
import xxhash

import rowbank as rb
from rowbank.cli import checkpoints as commands
from tests.checkpoints.support import assert_same, everything, make_bags, manifest, reseal, train


class Tagged(torch.Tensor):
    pass


@pytest.fixture
def saved(cluster, tmp_path):
    train(make_bags(cluster), range(2))
    cluster.save(tmp_path / "saved", extra=0)
    return tmp_path / "saved"


def pickled(value):
    torch.save(value, out := io.BytesIO())
    return out.getvalue()


def put_extra(folder, data):
    body = manifest(folder)
    (folder / body["extra"]["file"]).write_bytes(data)
    body["extra"].update(bytes=len(data), xxh3=xxhash.xxh3_64_hexdigest(data))
    reseal(folder, body)


def test_everything_that_torch_loads_by_default_comes_back(cluster, saved):
    plain = [None, 2**70, 1j, "é", b"\xff", bytearray(b"a"), {1}, collections.Counter("aab")]
    plain += [torch.Size([2]), torch.bfloat16, torch.device("cpu"), collections.OrderedDict(a=())]
    kinds = (torch.bool, torch.bfloat16, torch.complex64, torch.uint16, torch.int64)
    tensors = [torch.ones(3, 2).to(kind)[1:] for kind in kinds]
    tensors += [torch.empty(0), torch.eye(2).to_sparse(), torch.nn.Parameter(torch.ones(1))]
    cluster.save(saved, extra=(plain, tensors))
    found = cluster.load(saved)
    assert found[0] == plain
    assert_same(found[1], tensors)


@pytest.mark.parametrize("value", [argparse.Namespace(lr=1), torch.ones(2).as_subclass(Tagged)])
def test_what_only_this_process_allows_is_refused(value, cluster, saved):
    with torch.serialization.safe_globals([type(value)]):
        with pytest.raises(rb.CheckpointError, match=f"it holds a .*{type(value).__name__}"):
            cluster.save(saved, extra={"nested": [value]})
        assert cluster.load(saved) == 0
        put_extra(saved, pickled(value))  # A stored one loads where it is allowed.
        assert type(cluster.load(saved)) is type(value)


def test_rows_load_without_extra(cluster, saved, connect, roomy, namespace, tmp_path):
    expected = everything(cluster, tmp_path)
    put_extra(saved, pickled(argparse.Namespace(lr=1)))
    copy = connect(roomy[:2], namespace=f"{namespace}-copy")
    with pytest.raises(rb.CheckpointError, match=r"argparse\.Namespace.*extra=False"):
        copy.load(saved)
    assert copy.tables() == []
    commands.load(saved, ",".join(roomy[:2]), copy.namespace)
    assert_same(everything(copy, tmp_path), expected)

    (saved / manifest(saved)["extra"]["file"]).unlink()
    train(make_bags(cluster), [2])
    assert cluster.load(saved, extra=False) is None
    assert_same(everything(cluster, tmp_path), expected)
    with pytest.raises(rb.InvalidInput, match="extra"):
        cluster.load(saved, extra={})


def rewritten(suffix, change):
    out = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(pickled(torch.ones(4)))) as old,
        zipfile.ZipFile(out, "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith(suffix) else old.read(name))
    return out.getvalue()


def test_a_malformed_file_is_refused(cluster, saved):
    """The first three could corrupt the memory of torch's loader before 2.10 (CVE-2026-24747)."""
    torch.save(0, legacy := io.BytesIO(), _use_new_zipfile_serialization=False)
    for data in [
        rewritten("data/0", lambda data: data[:4]),
        rewritten("data.pkl", lambda data: data[:-1] + b"K\0K\7s."),
        rewritten("data.pkl", lambda data: data[:-1] + b"(K\0K\7u."),
        legacy.getvalue(),
    ]:
        put_extra(saved, data)
        with pytest.raises(rb.CheckpointError, match=r"extra\.pt cannot be loaded safely"):
            cluster.load(saved)
    put_extra(saved, rewritten("data.pkl", lambda data: data))
    assert_same(cluster.load(saved), torch.ones(4))
