"""Checkpoints that TorchRec wrote go in, and those that rowbank writes go back."""

import json
import os
import pickle
import shutil
import uuid

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.testing import assert_close

import rowbank as rb
from rowbank.interchange import dcp_writing, sources, torchrec_tables
from rowbank.torchrec import load_checkpoint, save_checkpoint
from tests.models.test_programs import TORCHRUN, run
from tests.public import torchrec_large_job
from tests.public.torchrec_job import BAGS, ROWS, SEQUENCES, Ranker, contents, plain_bags, singles

models = pytest.mark.models
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
KEYS = {name: f"bags.embedding_bags.{name}.weight" for name in BAGS}
KEYS |= {name: f"sequences.embeddings.{name}.weight" for name in SEQUENCES}
EXACTLY = {"rtol": 0, "atol": 0}


@pytest.fixture(scope="module")
def saved(cramped, tmp_path_factory):
    """The folder of the checkpoints that the two ranks of torchrec_job.py wrote."""
    folder = tmp_path_factory.mktemp("torchrec")
    job = ("-m", "tests.public.torchrec_job", folder, uuid.uuid4().hex)
    run(*TORCHRUN, *job, shards=cramped[:2])
    return folder


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Blocks of a few rows, which end inside chunks and reach across them."""
    monkeypatch.setattr(sources, "_BLOCK_BYTES", 800)
    monkeypatch.setattr(torchrec_tables, "_SLOTS_AT_ONCE", 12)
    monkeypatch.setattr(torchrec_tables, "_MAP_ROWS", 7)
    monkeypatch.setattr(dcp_writing, "_FILE_BYTES", 10_000)


def offloaded(cluster, overrides=None, **shape):
    model = rb.offload(Ranker(**shape), cluster, overrides=overrides)
    return model, torch.optim.Adam(model.parameters())


def sums(checkpoint):
    """Each table's statistics as [rows, column shards], whether or not it was data-parallel."""
    states = {name: checkpoint["optimizer"]["state"][key] for name, key in KEYS.items()}
    return {
        name: state.get(f"{name}.momentum1", state.get("sum")).view(-1, ROWS).T
        for name, state in states.items()
    }


def head_state(checkpoint):
    return {key: own for key, own in checkpoint["optimizer"]["state"].items() if "head" in key}


def assert_alike(ours, theirs, **tolerance):
    for part in (lambda own: own["model"], sums, head_state):
        assert_close(part(ours), part(theirs), **tolerance)


@models
@pytest.mark.parametrize("step", [8, 12], ids=["in rowbank", "back in TorchRec"])
def test_two_ranks_carry_on_as_if_unbroken(saved, step):
    unbroken, first = contents(saved / f"unbroken-{step}"), contents(saved / "first")
    assert_alike(contents(saved / f"moved-{step}"), unbroken, rtol=0, atol=1e-5)
    for name, key in KEYS.items():
        assert (unbroken["model"][key] - first["model"][key]).abs().max() > 1e-3
        assert sums(first)[name].max() > 0


@models
@pytest.mark.parametrize(("name", "key"), [("first", None), ("flat", None), ("twice", "app.model")])
def test_any_nesting_loads_bit_for_bit(saved, fresh, tmp_path, name, key):
    halves = {"sharding": rb.sharding.ColumnWise(2)}
    model, optimizer = offloaded(fresh(), {"shops": halves, "bought": halves})
    load_checkpoint(model, saved / name, optimizer, model_key=key)
    save_checkpoint(model, tmp_path / "out", optimizer, column_shards={"shops": 2, "bought": 2})
    assert_alike(contents(tmp_path / "out"), contents(saved / "first"), **EXACTLY)


@models
def test_statistics_pass_to_other_column_slices_as_their_mean(saved, fresh, tmp_path):
    model, _ = offloaded(fresh())
    load_checkpoint(model, saved / "first")
    save_checkpoint(model, tmp_path / "out", column_shards={"users": 4})
    before, after = sums(contents(saved / "first")), sums(contents(tmp_path / "out"))
    assert not torch.equal(*before["shops"].T)
    assert_close(after["shops"], before["shops"].mean(1, keepdim=True), rtol=1e-6, atol=0)
    assert torch.equal(after["users"], before["users"].expand(-1, 4))


@models
def test_a_flat_checkpoint_at_a_url(saved, fresh, tmp_path, namespace):
    model, optimizer = offloaded(fresh())
    load_checkpoint(model, saved / "first", optimizer)
    save_checkpoint(
        model, url := f"memory://{namespace}", optimizer, model_key="", optimizer_key=""
    )
    other, its_optimizer = offloaded(fresh("second"))
    load_checkpoint(other, url, its_optimizer)
    fsspec.filesystem("memory").get(f"/{namespace}", str(tmp_path / "flat"), recursive=True)
    flat = contents(tmp_path / "flat")
    save_checkpoint(other, tmp_path / "out", its_optimizer)
    flat = {"optimizer": {"state": flat.pop("state")}, "model": flat}
    assert_alike(flat, contents(tmp_path / "out"), **EXACTLY)
    assert_close(flat["model"], contents(saved / "first")["model"], **EXACTLY)


@models
def test_managed_collision_comes_in_as_open_ids(saved, fresh, tmp_path):
    ids, rows, trained = torch.load(saved / "managed-rows.pt")
    bounded = rb.offload(nn.ModuleDict({"bags": plain_bags()}), fresh("bounded"))
    with pytest.raises(rb.InvalidInput, match="needs open ids"):
        load_checkpoint(bounded, saved / "managed")
    model, cluster = nn.ModuleDict({"bags": plain_bags()}), fresh()
    rb.offload(model, cluster, overrides={"users": {"num_embeddings": None}})
    load_checkpoint(model, saved / "managed")
    assert len(cluster.table("users")) == len(ids)
    found = model.bags(singles(ids)).values()
    assert torch.equal(found, rows)
    found.square().sum().backward()
    assert_close(cluster.table("users").read(ids), trained, rtol=0, atol=1e-6)
    with pytest.raises(rb.InvalidInput, match="open ids"):
        save_checkpoint(model, tmp_path / "out")


@models
@pytest.mark.parametrize(
    "make",
    [
        lambda own: torch.optim.AdamW(own, lr=0.05, weight_decay=0.1),
        lambda own: torch.optim.Adagrad(own, lr=0.1, lr_decay=0.1, initial_accumulator_value=0.5),
        lambda own: torch.optim.SGD(own, lr=0.1, momentum=0.9, dampening=0.3),
    ],
    ids=["AdamW", "Adagrad", "momentum"],
)
@pytest.mark.parametrize("earlier", [0, 2], ids=["new", "trained"])
def test_a_table_that_follows_the_dense_optimizer(fresh, tmp_path, make, earlier):
    def train(model, optimizer, steps):
        for step in steps:
            model(torch.tensor([step, 7, 3 * step])).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    plain, model = (nn.Sequential(nn.Embedding(30, 8), nn.Linear(8, 1)) for _ in range(2))
    theirs, ours = make(plain.parameters()), make(rb.offload(model, fresh()).parameters())
    train(plain, theirs, range(3))
    train(model, ours, range(earlier))
    dcp.save(dict(zip(["net", "opt"], get_state_dict(plain, theirs))), checkpoint_id=tmp_path / "a")
    with pytest.raises(rb.InvalidInput, match="pass the optimizer"):
        load_checkpoint(model, tmp_path / "a")
    load_checkpoint(model, tmp_path / "a", ours)
    train(plain, theirs, range(3, 6))
    train(model, ours, range(3, 6))
    save_checkpoint(model, tmp_path / "b", ours)
    found, (weights, state) = contents(tmp_path / "b"), get_state_dict(plain, theirs)
    assert_close(found["model"], weights, rtol=0, atol=1e-5)
    for key, own in state["state"].items():
        kept = {name: found["optimizer"]["state"][key][name] for name in own}
        assert_close(kept, own, rtol=1e-5, atol=1e-5)


@models
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rows_keep_their_bits(fresh, tmp_path, dtype):
    plain, model = (nn.Sequential(nn.Embedding(50, 6, dtype=dtype)) for _ in range(2))
    dcp.save(plain.state_dict(), checkpoint_id=tmp_path / "in")
    load_checkpoint(rb.offload(model, fresh()), tmp_path / "in")
    save_checkpoint(model, tmp_path / "out", model_key="")
    assert_close(contents(tmp_path / "out"), dict(plain.state_dict()), **EXACTLY)


def place_of(folder, key):
    places = dcp.FileSystemReader(folder).read_metadata().storage_data
    place = next(place for index, place in places.items() if index.fqn == key)
    return folder / place.relative_path, place


def flip(key):
    """Alters one bit of that tensor's values."""

    def damage(folder):
        file, place = place_of(folder, f"model.{key}")
        data, values = bytearray(file.read_bytes()), contents(folder)["model"][key]
        starts = (row[:4].numpy().tobytes() for row in values.view(-1, 4))
        found = (data.find(own, place.offset, place.offset + place.length) for own in starts)
        data[next(at for at in found if at > 0)] ^= 1
        file.write_bytes(data)

    return damage


def spoil(folder):
    state = contents(folder)
    state["model"][KEYS["bought"]][33, 2] = torch.nan
    shutil.rmtree(folder)
    dcp.save(state, checkpoint_id=folder)


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def plant(folder):
    (folder / ".metadata").write_bytes(pickle.dumps(Payload(folder / "ran")))


def plant_in_state(folder):
    state = contents(folder)
    state["optimizer"]["state"]["head.0.bias"]["step"] = Payload(folder / "ran")
    shutil.rmtree(folder)
    dcp.save(state, checkpoint_id=folder)


def assert_refused(cluster, model, folder, optimizer, error, words):
    cluster.table("users").write([5], torch.ones(1, 16))
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(error, match=words):
        load_checkpoint(model, folder, optimizer)
    assert_close({key: own.clone() for key, own in model.state_dict().items()}, before, **EXACTLY)
    assert not optimizer.state


@models
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: os.truncate(folder / "__1_0.distcp", 9000), "__1_0.distcp is cut"),
        (lambda folder: os.remove(folder / "__0_0.distcp"), "__0_0.distcp is missing"),
        (lambda folder: os.remove(folder / ".metadata"), "there is no checkpoint"),
        (lambda folder: os.truncate(folder / ".metadata", 900), "metadata cannot be read"),
        (flip(KEYS["bought"]), "bought.weight' in .*distcp is damaged"),
        (flip("head.0.weight"), "head.0.weight' in .*distcp is damaged"),
        (spoil, "row 33 of .*bought.* has a NaN"),
        (plant, "mkdir, which is not one of DCP's"),
        (plant_in_state, "holds more than tensors"),
    ],
)
def test_a_damaged_checkpoint_changes_nothing(saved, fresh, tmp_path, damage, words):
    damage(folder := shutil.copytree(saved / "first", tmp_path / "copy"))
    model, optimizer = offloaded(cluster := fresh())
    assert_refused(cluster, model, folder, optimizer, rb.CheckpointError, words)
    assert not (folder / "ran").exists()


@models
@pytest.mark.parametrize(
    ("name", "shape", "error", "words"),
    [
        ("first", {"bags": [*BAGS, "pets"]}, rb.TableNotFound, "lacks table 'pets'"),
        ("first", {"rows": 38}, rb.InvalidInput, "'users' as 37 x 16 .* model as 38 x 16"),
        ("first", {"rule": torch.optim.Adagrad}, rb.InvalidInput, "rule here, Adagrad"),
        ("first", {"rule": None}, rb.InvalidInput, "rule here, Adam"),
        ("twice", {}, rb.InvalidInput, "'app.model', 'average'.*model_key"),
    ],
)
def test_another_model_is_refused(saved, fresh, name, shape, error, words):
    model, optimizer = offloaded(cluster := fresh(), **shape)
    assert_refused(cluster, model, saved / name, optimizer, error, words)


@models
def test_state_is_never_dropped_unasked(saved, fresh, tmp_path):
    model, _ = offloaded(cluster := fresh())
    other = torch.optim.RMSprop(model.parameters())
    assert_refused(cluster, model, saved / "first", other, rb.InvalidInput, "RMSprop needs")
    local = rb.offload(Ranker(), fresh("local"), exclude="goods")
    with pytest.raises(rb.InvalidInput, match="offload that table too"):
        load_checkpoint(local, saved / "first")
    load_checkpoint(model, saved / "first")
    load_checkpoint(model, saved / "unbroken-8", other, weights_only=True)
    save_checkpoint(model, tmp_path / "out")
    found = contents(tmp_path / "out")
    assert_close(found["model"], contents(saved / "unbroken-8")["model"], **EXACTLY)
    assert not other.state and not any(own.any() for own in sums(found).values())


@models
def test_resume_does_not_wipe_loaded_tables(saved, fresh, tmp_path):
    load_checkpoint(offloaded(fresh())[0], saved / "first")
    offloaded(restarted := fresh())
    with pytest.raises(rb.CheckpointError, match="loaded or imported"):
        restarted.resume(tmp_path / "mistyped")


@models
def test_a_save_that_fails_leaves_the_folder_as_it_was(fresh, tmp_path, monkeypatch):
    model, _ = offloaded(fresh())
    with pytest.raises(rb.InvalidInput, match="column_shards"):
        save_checkpoint(model, tmp_path, column_shards={"users": 3})
    with pytest.raises(rb.InvalidInput, match="extra"):
        save_checkpoint(model, tmp_path, extra={"model": 1})

    def fill_up(file):
        if len(os.listdir(tmp_path)) > 2:
            raise OSError("the disk is full")

    with monkeypatch.context() as patch, pytest.raises(rb.CheckpointError, match="disk is full"):
        patch.setattr(dcp_writing, "sync", fill_up)
        save_checkpoint(model, tmp_path)
    assert os.listdir(tmp_path) == []
    save_checkpoint(model, tmp_path)
    files = sorted(os.listdir(tmp_path))
    with pytest.raises(rb.CheckpointError, match="already"):
        save_checkpoint(model, tmp_path)
    assert sorted(os.listdir(tmp_path)) == files


@pytest.mark.large
@pytest.mark.timeout(900)
def test_two_gib_in_one_chunk_go_in_and_out_in_bounded_memory(servers, tmp_path):
    rows, dim, key = torchrec_large_job.ROWS, torchrec_large_job.DIM, "embedding_bags.users.weight"

    def nested(weights, sums):
        return {"model": {key: weights}, "optimizer": {"state": {key: {"users.momentum1": sums}}}}

    def pieces():
        seed = torch.Generator().manual_seed(0)
        return (torch.rand(rows // 64, dim, generator=seed) for _ in range(64))

    (shard,) = servers(hot_memory="256MiB")
    weights, statistics = torch.empty(rows, dim), torch.rand(rows)
    for target, piece in zip(weights.chunk(64), pieces()):
        target.copy_(piece)
    try:
        dcp.save(nested(weights, statistics), checkpoint_id=tmp_path / "in")
        del weights, target
        job = ("-m", "tests.public.torchrec_large_job", tmp_path)
        print(figures := json.loads(run(*job, shards=[shard.address])))
        weights, found = torch.zeros(rows, dim), torch.zeros(rows)
        dcp.load(nested(weights, found), checkpoint_id=tmp_path / "out")
    finally:
        shard.kill()
        shutil.rmtree(tmp_path)
    assert all(map(torch.equal, weights.chunk(64), pieces())) and torch.equal(found, statistics)
    assert max(own["MiB"] for own in figures.values()) < 512
