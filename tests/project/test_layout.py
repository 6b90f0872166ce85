"""What holds the packages together."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from rowbank_kernels import layout
from rowbank_kernels.cpu import grouping
from rowbank_proto import arrays, limits
from rowbank_proto.errors import InvalidInput
from rowbank_proto.framing import finish, frame, unframe, unpack
from rowbank_proto.sizes import parse_size
from rowbank_proto.v1 import shard_pb2, table_pb2

ROOT = Path(__file__).parents[2]


def test_the_generated_code_is_current(tmp_path):
    sources = sorted(ROOT.glob("proto/rowbank_proto/v1/*.proto"))
    outputs = [f"--python_out={tmp_path}", f"--pyi_out={tmp_path}"]
    compiler = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'proto'}"]
    subprocess.run([*compiler, *outputs, *sources], check=True)
    generated = sorted(tmp_path.rglob("*_pb2.py*"))
    assert len(generated) == 2 * len(sources) > 0
    for path in generated:
        committed = ROOT / "proto" / path.relative_to(tmp_path)
        assert path.read_text() == committed.read_text(), "run make proto"


def test_importing_the_client_loads_nothing_heavy():
    script = "import sys, rowbank; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    heavy = {"rocksdict", "triton", "torchrec", "fbgemm_gpu", "numba", "rowbank_server"}
    assert "rowbank" in loaded.split() and not heavy & set(loaded.split())


def test_no_two_classes_or_dtypes_share_a_name():
    sources = (
        p
        for part in ("client", "gpu_kernels", "proto", "server")
        for p in (ROOT / part).rglob("*.py")
    )
    pattern = r"^class _?(\w+)|^_?(\w+) = (?:np\.dtype|_record)\("
    names = [
        "".join(found) for path in sources for found in re.findall(pattern, path.read_text(), re.M)
    ]
    assert len(names) > 150
    assert {name for name in names if names.count(name) > 1} == set()


def test_kernels_and_protocol_agree_on_their_numbers():
    assert dict(table_pb2.RowType.items()) == {kind.name: kind for kind in layout.RowType}
    assert dict(table_pb2.Optimizer.Rule.items()) == {rule.name: rule for rule in layout.Rule}
    assert (limits.MAX_DIM, arrays.ROWS_FORM) == (layout.MAX_DIM, grouping.ROWS_FORM)


def test_a_frame_is_ordinary_protobuf():
    sent = [np.arange(3), np.empty(0, np.float32), np.arange(5, dtype=np.uint8)]
    data = frame(shard_pb2.LookupRequest(training=True), sent)[0]
    reencoded = shard_pb2.LookupRequest.FromString(data).SerializeToString()
    for encoded in (data, reencoded):
        message, payload = unframe(shard_pb2.LookupRequest, encoded)
        found = unpack(message, payload, np.int64, np.float32, np.uint8)
        assert message.training and all(map(np.array_equal, found, sent))
    with pytest.raises(InvalidInput, match="not a valid"):  # The length runs into the arrays.
        unframe(shard_pb2.LookupRequest, data[:15] + b"\x80" + data[16:])


def test_a_frame_can_be_finished_with_the_longest_names():
    name, most = "n" * limits.MAX_NAME_BYTES, 2**64 - 1
    header = {"namespace": name, "shard": name, "epoch": most, "seen": {"sequence": most}}
    header["roster"] = most
    turn = {"job": name, "session": name, "step": most, "rank_timeout": 1}
    late = shard_pb2.StageRequest(header=header, turn=turn, note="fused")
    data = frame(shard_pb2.StageRequest(piece=3), [np.arange(3)], unfinished=True)[0]
    message, payload = unframe(shard_pb2.StageRequest, finish(data, late))
    assert (message.header, message.turn, message.piece) == (late.header, late.turn, 3)
    assert unpack(message, payload, np.int64)[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("512MiB", 512 << 20),
        ("8g", 8 << 30),
        ("8 GB", 8 * 10**9),
        ("1.5Gi", 3 << 29),
        (" 64kib ", 65536),
        ("100", 100),
        (4096, 4096),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "lots", "-1GiB", "1.5", "1,5GB", "8 GBs"])
def test_what_is_not_a_size(text):
    with pytest.raises(InvalidInput, match="512MiB"):
        parse_size(text)
