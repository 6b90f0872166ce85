"""Importing .npy and safetensors files."""

import json
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from rowbank.interchange.tensors import open_tensor, tensor_index
from tests.interchange.files import assert_holds, assert_refused, small_blocks  # noqa: F401

FP8 = torch.float8_e4m3fn


def save_sharded(folder, *files):
    names = [f"model-{n + 1:05}-of-{len(files):05}.safetensors" for n in range(len(files))]
    for name, tensors in zip(names, files):
        save_file({key: value.clone() for key, value in tensors.items()}, folder / name)
    places = {key: name for name, tensors in zip(names, files) for key in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return [folder / name for name in names]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("kind", ["<f4", ">f4", "<f2", ">f2", "<f8", ">f8"])
def test_npy(cluster, tmp_path, kind, order):
    rows = np.asarray(torch.randn(53, 5, dtype=torch.float64).numpy(), kind, order)
    rows[3, :3] = -0.0, 65504, 1e-7
    np.save(tmp_path / "rows.npy", rows)
    table = cluster.import_table("t", tmp_path / "rows.npy")
    assert_holds(table, range(53), rows.astype(np.float32))
    wanted = torch.float16 if kind.endswith("2") else torch.float32
    assert (table.config.num_embeddings, table.config.dtype) == (53, wanted)


def test_values_whose_sum_overflows_are_finite(cluster, tmp_path):
    np.save(tmp_path / "rows.npy", rows := np.full((9, 4), 3e38, np.float32))
    assert_holds(cluster.import_table("t", tmp_path / "rows.npy"), range(9), rows)


@pytest.mark.parametrize(
    ("value", "dtype", "words"),
    [
        (np.nan, None, "has the value nan"),
        (-np.inf, "bf16", "has the value -inf"),
        (1e39, None, r"has 1e\+39, which torch.float32 cannot hold"),
        (7e4, "fp16", "has 70000, which torch.float16 cannot hold; choose a wider dtype"),
    ],
)
def test_a_bad_value_is_named_by_its_row(cluster, tmp_path, value, dtype, words):
    rows = np.ones((60, 4))
    rows[47, 2] = value
    np.save(tmp_path / "rows.npy", rows)
    assert_refused(cluster, tmp_path / "rows.npy", f"rows.npy, row 47, {words}", dtype=dtype)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_nothing_is_unpickled(cluster, tmp_path):
    trap = Trap(tmp_path / "sprung")
    np.save(tmp_path / "objects.npy", np.array([[trap]], object))
    (tmp_path / "rows.pt").write_bytes(pickle.dumps(trap))
    (tmp_path / "renamed.npy").write_bytes(pickle.dumps(trap))
    assert_refused(cluster, tmp_path / "objects.npy", "objects.npy holds pickled Python objects")
    assert_refused(cluster, tmp_path / "rows.pt", "rows.pt is not a .npy, safetensors or Parquet")
    assert_refused(cluster, tmp_path / "renamed.npy", "renamed.npy .* is not a .npy file")
    assert not trap.path.exists()


def test_arrays_that_are_no_table(cluster, tmp_path):
    path = tmp_path / "rows.npy"
    for array, words in [
        (np.ones(8), r"shape \[8\]"),
        (np.ones((2, 3, 4)), r"shape \[2, 3, 4\]"),
        (np.ones((0, 4)), "is empty"),
        (np.ones((3, 4), np.int8), "holds int8"),
        (np.ones(3, [("id", "i8"), ("x", "f4")]), "save it as float"),
        (np.ones((2, 5000)), "limit is 4096.*transposed"),
    ]:
        np.save(path, array)
        assert_refused(cluster, path, words)
    with path.open("wb") as file:
        np.save(file, np.ones((3, 4)))
        np.save(file, np.ones((3, 4)))
    assert_refused(cluster, path, "more than the array")
    assert_refused(cluster, path, "leave out key", "weight")
    assert_refused(cluster, path, "no columns to name", id_column="id")
    assert_refused(cluster, tmp_path / "absent.npy", "absent.npy is missing")


@pytest.mark.parametrize("name", ["rows.npy", "rows.safetensors"])
def test_a_file_that_is_cut_anywhere(cluster, tmp_path, name):
    np.save(tmp_path / "rows.npy", np.ones((50, 4), np.float32))
    save_file({"w": torch.ones(50, 4)}, tmp_path / "rows.safetensors")
    whole = (path := tmp_path / name).read_bytes()
    for size in range(0, len(whole), 23):
        path.write_bytes(whole[:size])
        row = (size - len(whole) + 800) // 16
        assert_refused(cluster, path, f"{name} is cut short" + f" at row {row} of 50" * (row >= 0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_safetensors_file(cluster, tmp_path, dtype):
    rows, path = torch.randn(41, 7).to(dtype), tmp_path / "blob"
    save_file({"bias": torch.ones(7), "steps": torch.tensor(3), "w": rows}, path, {"a": "b"})
    assert_holds(table := cluster.import_table("t", path), range(41), rows)
    assert table.config.dtype == dtype
    assert_holds(cluster.import_table("narrow", path, "w", "bf16"), range(41), rows.bfloat16())


@pytest.mark.parametrize("has_index", [True, False])
def test_pieces_join_in_the_order_of_their_numbers(cluster, tmp_path, has_index):
    rows = torch.randn(78, 6)
    pieces = [(f"grams.shard_{n}.weight", own) for n, own in enumerate(rows.split([*range(13)]))]
    files = save_sharded(tmp_path, dict(pieces[::2]), dict(pieces[1::2]), {"head": rows[:3]})
    index = tmp_path / "model.safetensors.index.json"
    if not has_index:
        index.unlink()
    head = tensor_index(tmp_path)["head"]
    assert (head.file, head.shape, head.dtype) == (files[2], (3, 6), torch.float32)
    assert_holds(cluster.import_table("t", tmp_path, "grams.shard_*.weight"), range(78), rows)
    assert_refused(cluster, tmp_path, "14 matrices; choose one.*shard_0.weight' to .*'head'")
    assert_refused(cluster, tmp_path, "no tensor like 'gram'", "gram")
    assert_refused(cluster, tmp_path, "not pieces of one tensor", "*")
    assert_refused(cluster, files[0], "lacks the piece between .*_0.* and .*_2", "grams.*")
    files[2].unlink()
    if has_index:  # Only the files that hold the table are needed.
        assert_holds(cluster.import_table("again", index, "grams.*"), range(78), rows)
        assert_refused(cluster, tmp_path, "00003-of-00003.safetensors is missing", "head")
    else:
        assert_refused(cluster, tmp_path, "only 2 of the 3 files", "grams.*")


def test_faults_of_pieces(cluster, tmp_path):
    good, bad = torch.ones(30, 4), torch.ones(30, 4)
    bad[21, 0] = torch.nan
    first = {"a.0": good, "b.0": good, "ints": torch.ones(3, 4, dtype=torch.int8)}
    save_sharded(tmp_path, first, {"a.1": bad, "b.1": good[:, :3].clone()})
    assert_refused(cluster, tmp_path, "'a.1' of .*00002-of-00002.safetensors, row 21,", "a.*")
    assert_refused(cluster, tmp_path, "'b.1' of .* has 3 columns", "b.*")
    assert_refused(cluster, tmp_path, "holds torch.int8", "ints")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a.0": "../other.safetensors"}}))
    assert_refused(cluster, tmp_path, "not a file in its folder", "a.0")
    index.unlink()
    save_file({"a.0": good}, tmp_path / "copy.safetensors")
    assert_refused(cluster, tmp_path, "'a.0' is in both", "a.0")


@pytest.mark.parametrize(
    ("name", "shape", "grid", "block"),
    [
        ("e.weight_scale", (50, 6), (), (50, 6)),
        ("e.weight_scale", (50, 6), (1,), (50, 6)),
        ("e.weight_scale", (50, 6), (50,), (1, 6)),
        ("e.weight_scale", (50, 6), (50, 1), (1, 6)),
        ("e.scale", (50, 64), (50, 2), (1, 32)),
        ("e.weight_scale_inv", (64, 16), (4, 2), (16, 8)),
        ("e.weight_scale_inv", (50, 19), (4, 3), (16, 8)),
    ],
)
def test_fp8_is_widened_with_its_scale(cluster, tmp_path, name, shape, grid, block):
    rows, scale = (torch.randn(shape) * 40).to(FP8), torch.rand(grid) + 0.1
    save_sharded(tmp_path, {"e.weight": rows}, {name: scale})
    factors = torch.kron(scale.reshape((*grid, 1, 1)[:2]), torch.ones(block))
    expected = rows.float() * factors[: shape[0], : shape[1]]
    assert_holds(cluster.import_table("t", tmp_path), range(shape[0]), expected)


def joined(source, key):
    return torch.cat([block.weights for block in open_tensor(source, key).blocks()])


def test_the_scales_of_pieces(tmp_path):
    rows, scale = torch.randn(40, 4).to(FP8), torch.rand(40, 1)
    pieces = {f"e.shard_{n}.weight": own.clone() for n, own in enumerate(rows.split(15))}
    own = {f"e.shard_{n}.weight_scale": own.clone() for n, own in enumerate(scale.split(15))}
    exponents = torch.tensor([125], dtype=torch.uint8)
    for scales, factors in [
        (own, scale),
        ({"e.weight_scale": scale}, scale),
        ({"e.weight_scale": scale[0].bfloat16()}, scale[0].bfloat16().float()),
        ({"e.weight_scale": exponents}, 0.25),
        ({"e.weight_scale": exponents.view(torch.float8_e8m0fnu)}, 0.25),
    ]:
        save_sharded(tmp_path, pieces, scales)
        assert torch.equal(joined(tmp_path, "e.*"), rows.float() * factors)


def test_a_scale_is_never_guessed(cluster, tmp_path):
    """Three blocks of 300 rows may have 100 rows each, or 128."""
    rows, scale = torch.randn(300, 4).to(FP8), torch.rand(3, 1)
    files = save_sharded(tmp_path, {"e.weight": rows}, {"e.weight_scale_inv": scale})
    assert_refused(cluster, files[0], "is FP8, so it needs .* give their folder")
    assert_refused(cluster, tmp_path, "give their size as weight_block_size")
    for height in (100, 128):
        config = {"quantization_config": {"weight_block_size": [height, 128]}}
        (tmp_path / "config.json").write_text(json.dumps(config))
        expected = rows.float() * scale[torch.arange(300) // height]
        assert torch.equal(joined(tmp_path, None), expected)
