"""Today's code loads an old release's checkpoints and exports, and trains on to its numbers."""

import shutil

import pytest
import torch

import rowbank as rb
from tests.compat.releases import TODAY
from tests.compat.saved import assert_same, manifest, tensors
from tests.compat.timeline import BASE, END, INCREMENT, STAGED
from tests.servers import addresses

pytestmark = pytest.mark.compat

UNADMITTED, STORED, DELETED = range(3)  # The flags of docs/formats.md.


def test_the_workload_stores_every_kind_of_row(reference):
    base, kinds = reference / str(BASE), set()
    for table in manifest(base)["tables"]:
        spec, rows = table["spec"], tensors(base, table)
        assert (rows["flags"] == STORED).any() and rows["weights"].isfinite().all(), spec
        rule = spec["optimizer"].get("rule", "SGD")
        kinds |= {(rule, rows["weights"].dtype, len(table["slices"]))}
        kinds |= {(rule, "waiting for admission")} if UNADMITTED in rows["flags"] else set()
        kinds |= {(rule, "expired")} if table["horizon"] > 1 else set()
    rules = {kind[0] for kind in kinds}
    types = (torch.float32, torch.float16, torch.bfloat16)
    assert len(rules) == 9
    assert kinds == {
        *((rule, dtype, slices) for rule in rules for dtype in types for slices in (1, 2)),
        *((rule, policy) for rule in rules for policy in ("waiting for admission", "expired")),
    }

    increment = reference / "increment"
    tables = manifest(increment)["tables"]
    assert all(table["incremental"] for table in tables)
    assert any(table["optimizer_start"] for table in tables)
    assert any(DELETED in tensors(increment, table)["flags"] for table in tables)


@pytest.mark.parametrize(
    ("name", "steps"), [(str(BASE), BASE), ("increment", INCREMENT)], ids=["base", "increment"]
)
def test_it_loads_and_trains_on(
    name, steps, reference, todays_shards, trainer_of, namespace, assert_at
):
    trainer = trainer_of(TODAY)
    trainer.connect(todays_shards, namespace)
    trainer("load", reference / name)
    assert_at(trainer, steps)
    trainer("open")
    trainer("train", steps, END)
    assert_at(trainer, END)
    trainer("close")


def test_a_chain_takes_another_increment_and_is_then_protected(
    reference, todays_shards, trainer_of, connect, namespace, assert_at, tmp_path
):
    names = str(BASE), "increment"
    base, increment = (shutil.copytree(reference / name, tmp_path / name) for name in names)
    trainer = trainer_of(TODAY)
    trainer.connect(todays_shards, namespace)
    trainer("load", increment)
    trainer("open")
    trainer("train", INCREMENT, STAGED)
    trainer("save", tmp_path / "next", increment)
    trainer("close")
    assert all(table["incremental"] for table in manifest(tmp_path / "next")["tables"])
    for folder in (base, increment):
        with pytest.raises(rb.CheckpointError, match="would cut off"):
            connect(addresses(todays_shards), read_only=True).save(folder)
    trainer.connect(todays_shards, f"{namespace}-copy")
    trainer("load", tmp_path / "next")
    assert_at(trainer, STAGED)
    trainer("close")


def test_exports_load(old, reference, todays_shards, elsewhere, tmp_path):
    cluster, export = elsewhere(addresses(todays_shards)), reference / "export"
    cluster.load(export)
    tables = {table["spec"]["name"]: table for table in manifest(export)["tables"]}
    assert cluster.tables() == sorted(tables) != []
    for name, table in tables.items():
        rows = tensors(export, table)
        assert torch.equal(cluster.table(name).read(rows["ids"]), rows["weights"].float())

    for kind in old.export_types:
        cluster, increment = elsewhere(addresses(todays_shards)), reference / f"{kind}-increment"
        # A bounded table whose rows expire is exported whole.
        assert {table["incremental"] for table in manifest(increment)["tables"]} == {True, False}
        cluster.load(increment)
        cluster.save(tmp_path / kind)
        assert_same(tmp_path / kind, reference / f"{kind}-loaded")
