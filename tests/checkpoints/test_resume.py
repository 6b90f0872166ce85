"""A loaded checkpoint carries on as the saved tables would have."""

import logging
import shutil

import pytest
import torch

import rowbank as rb
from rowbank.sharding import ColumnWise, Grid, RowWise, TableRowWise, TableWise
from tests.checkpoints.support import (
    DIM,
    ROWS,
    assert_same,
    batch,
    contents,
    everything,
    make_bags,
    manifest,
    train,
)

pytestmark = pytest.mark.usefixtures("small_parts")

AGEING = {"admit_after": 2, "expire_after_steps": 9}


@pytest.mark.parametrize("tier", ["roomy", "cramped"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_adam_continues_on_other_shards_as_if_unbroken(request, elsewhere, tmp_path, tier, dtype):
    shards = request.getfixturevalue(tier)

    def open_on(count, items, users):
        cluster = elsewhere(shards[:count])
        items, users = {"sharding": items, "dtype": dtype}, {"sharding": users, **AGEING}
        return cluster, make_bags(cluster, items=items, users=users)

    first, bags = open_on(2, RowWise(), ColumnWise())
    train(bags, range(14))
    first.save(tmp_path / "saved")
    train(bags, range(14, 24))
    unbroken = everything(first, tmp_path)
    saved = contents(tmp_path / "saved")["users"]
    assert saved["counters"][1] > 0 and (saved["flags"] == 0).any()  # Expiry and admission ran.
    assert all(len(table["parts"]) > 1 for table in manifest(tmp_path / "saved")["tables"])

    for layout in [(3, ColumnWise(3), RowWise()), (1, TableWise(), ColumnWise(2))]:
        cluster, bags = open_on(*layout)
        plan = bags.plan
        cluster.load(tmp_path / "saved")
        assert bags.plan == plan
        train(bags, range(14, 24))
        assert_same(everything(cluster, tmp_path), unbroken)


@pytest.mark.parametrize("tier", ["roomy", "cramped"])
def test_a_base_and_three_increments_equal_a_full_save(request, elsewhere, tmp_path, tier):
    shards, root = request.getfixturevalue(tier), tmp_path / "run"
    cluster = elsewhere(shards[:2])
    bags = make_bags(cluster, items={"sharding": ColumnWise()}, users=AGEING)
    cluster.table("items").write(range(ROWS), torch.randn(ROWS, DIM))
    train(bags, range(12))
    cluster.save(root / "0")
    for n in (1, 2, 3):
        train(bags, range(10 + 2 * n, 12 + 2 * n))
        cluster.table("items").delete([n, 10 + n, 20])
        cluster.table("users").delete(batch(10 + 2 * n)[0].values()[12:15])
        cluster.table("items").write([n - 1], torch.randn(1, DIM))
        cluster.save(root / str(n), base=root / str(n - 1), extra=n)
        changes = contents(root / str(n))["items"]
        assert len(changes["ids"]) <= 28 and (changes["flags"] == 2).any()
    full = everything(cluster, tmp_path)
    assert set(contents(root / "0")["users"]["ids"].tolist()) - set(full["users"]["ids"].tolist())

    moved = shutil.move(root, tmp_path / "moved")
    other = elsewhere(shards[1:])
    assert other.load(f"{moved}/3") == 3
    assert_same(everything(other, tmp_path), full)
    assert len(other.table("users")) == len(cluster.table("users"))
    assert len(other.table("items")) == len(cluster.table("items"))


def test_an_increment_on_what_was_loaded_holds_only_changes(cluster, elsewhere, roomy, tmp_path):
    adagrad = rb.optim.RowWiseAdagrad(lr=0.1)
    train(make_bags(cluster, adagrad, items={"sharding": ColumnWise(3)}), range(10))
    cluster.save(tmp_path / "base")
    other = elsewhere(roomy[:3])
    bags = make_bags(other, adagrad, items={"sharding": RowWise()})
    other.load(tmp_path / "base")
    other.save(tmp_path / "idle", base=tmp_path / "base")
    assert [table["parts"] for table in manifest(tmp_path / "idle")["tables"]] == [[], []]
    train(bags, [10])
    other.save(tmp_path / "next", base=tmp_path / "idle")
    assert len(contents(tmp_path / "next")["items"]["ids"]) <= 12
    other.save(tmp_path / "full")
    results = []
    for name in ("next", "full"):
        cluster.load(tmp_path / name)
        results.append(everything(cluster, tmp_path))
    assert_same(*results)


def test_new_reset_and_dropped_tables_in_an_increment(cluster, elsewhere, roomy, tmp_path):
    bags = make_bags(cluster)
    rb.Embedding(cluster, "dropped", 2)
    train(bags, range(4))
    cluster.save(tmp_path / "base")
    cluster.drop_table("dropped")
    cluster.table("users").reset_optimizer(rb.optim.Adagrad())
    rb.Embedding(cluster, "../new/\0", 2)
    cluster.table("../new/\0").write([5], [[1, 2]])
    train(bags, range(4, 6))
    cluster.save(tmp_path / "next", base=tmp_path / "base")
    assert [t["incremental"] for t in manifest(tmp_path / "next")["tables"]] == [False, True, False]
    other = elsewhere(roomy[:1])
    other.load(tmp_path / "next")
    assert other.tables() == ["../new/\0", "items", "users"]
    assert_same(everything(other, tmp_path), everything(cluster, tmp_path))
    assert other.table("users").config == cluster.table("users").config


OPTIMIZERS = ["SGD", "Adagrad", "RowWiseAdagrad", "PartialRowWiseLAMB", "LARS", "FTRL"]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_loading_rewinds_open_modules_bit_for_bit(cluster, connect, roomy, tmp_path, name):
    items = {"sharding": ColumnWise(4), "dtype": torch.float16}
    bags = make_bags(cluster, getattr(rb.optim, name)(lr=0.05), items=items)
    reader = rb.EmbeddingBagCollection.open(connect(roomy[:2], read_only=True), ["items", "users"])
    train(bags, range(3))
    cluster.save(tmp_path / "saved")
    then = reader(batch(0)[0]).values()
    train(bags, range(3, 6))
    unbroken = everything(cluster, tmp_path)
    cluster.load(tmp_path / "saved")
    assert_same(reader(batch(0)[0]).values(), then)
    train(bags, range(3, 6))
    assert_same(everything(cluster, tmp_path), unbroken)


def test_statistics_load_onto_other_slices_as_a_weighted_mean(cluster, elsewhere, roomy, tmp_path):
    adagrad = rb.optim.RowWiseAdagrad(lr=0.1)
    train(make_bags(cluster, adagrad, items={"sharding": ColumnWise(4)}), range(5))
    cluster.save(tmp_path / "saved")
    assert manifest(tmp_path / "saved")["tables"][0]["slices"] == [[0, 1], [1, 3], [3, 4], [4, 6]]
    columns = contents(tmp_path / "saved")["items"]["state.sum"][:, [0, 1, 1, 2, 3, 3]]
    for slices in (1, 3):
        other = elsewhere(roomy[:3])
        make_bags(other, adagrad, items={"sharding": ColumnWise(slices)})
        other.load(tmp_path / "saved")
        loaded = everything(other, tmp_path)["items"]["state.sum"]
        torch.testing.assert_close(loaded, columns.view(len(columns), slices, -1).mean(2))


def test_a_cluster_grows_by_saving_and_loading(connect, roomy, tmp_path):
    small = connect(roomy[:2])
    train(make_bags(small, items={"sharding": Grid()}), range(5))
    large = connect(roomy)
    before = everything(large, tmp_path)  # Two of these shards have never seen the namespace.
    large.load(tmp_path / "everything")
    assert {cell.shard for cell in make_bags(large).plan if cell.table == "users"} == {0, 1, 2, 3}
    assert_same(everything(large, tmp_path), before)


def test_a_sharding_that_cannot_be_met_is_planned(elsewhere, roomy, tmp_path, caplog):
    large, small = elsewhere(roomy), elsewhere(roomy[:1])
    bags = make_bags(large, None, {"sharding": TableWise(3)}, {"sharding": TableRowWise("host1")})
    train(bags, range(3))
    before = everything(large, tmp_path)
    with caplog.at_level(logging.WARNING, "rowbank"):
        small.load(tmp_path / "everything")
    assert "asks for shard 3" in caplog.text and "asks for host" in caplog.text
    assert_same(everything(small, tmp_path), before)


def test_untouched_and_padding_rows_read_as_they_did(cluster, elsewhere, roomy, tmp_path):
    saved = rb.Embedding(cluster, "words", 5, 9, padding_idx=2, seed=7, init=rb.init.Normal(0, 2))
    cluster.save(tmp_path / "saved")
    other = elsewhere(roomy[:1])
    loaded = rb.Embedding(other, "words", 5, 9)
    other.load(tmp_path / "saved")
    assert_same(loaded.weight.full_tensor(), saved.weight.full_tensor())
    assert not other.table("words").read([2]).any() and len(other.table("words")) == 0


def test_chosen_tables_and_weights_only(cluster, elsewhere, roomy, tmp_path):
    train(make_bags(cluster), range(5))
    saved = everything(cluster, tmp_path / "a")
    other = elsewhere(roomy[:2])
    bags = make_bags(other, rb.optim.Adagrad(lr=0.1), items={"admit_after": 3})
    train(bags, range(7, 9))
    before, path = everything(other, tmp_path), tmp_path / "a" / "everything"
    with pytest.raises(rb.InvalidInput, match=r"Adam.*Adagrad.*weights_only"):
        other.load(path)
    with pytest.raises(rb.TableNotFound, match="no table 'item'"):
        other.load(path, tables=["item"])
    with pytest.raises(rb.InvalidInput, match="list of table names"):
        other.load(path, tables="items")
    assert_same(everything(other, tmp_path), before)

    other.load(path, tables=["items"], weights_only=True)
    after = everything(other, tmp_path)
    assert_same(after["users"], before["users"])
    assert_same(after["items"]["weights"], saved["items"]["weights"])
    assert not after["items"]["state.sum"].any()
    assert after["items"]["counters"].tolist() == [5, 0, 5]
    assert other.table("items").config.admit_after == 3
    other.save(tmp_path / "next", base=path)
    assert manifest(tmp_path / "next")["base"] is None
    train(bags, [9])
    assert other.table("items").step == 6


def test_another_shape_is_refused_until_the_modules_table_is_dropped(
    cluster, elsewhere, roomy, tmp_path
):
    make_bags(cluster)
    cluster.save(tmp_path / "saved")
    other = elsewhere(roomy[:2])
    rb.Embedding(other, "items", 3)
    with pytest.raises(rb.InvalidInput, match="60 x 6 in FP32, and an open module as open ids x 3"):
        other.load(tmp_path / "saved")
    assert other.tables() == ["items"]
    other.drop_table("items")
    other.load(tmp_path / "saved")
    assert other.table("items").config.embedding_dim == DIM


def test_saving_and_loading_under_prefetch_and_with_pending_gradients(cluster, tmp_path):
    bags = make_bags(cluster)
    outputs = []
    for step, (features, gradient) in enumerate(
        rb.prefetch(map(batch, [0, 1, 2, 3, 2]), bags, features=lambda b: b[0])
    ):
        outputs.append(bags(features).values())
        outputs[-1].backward(gradient)
        if step == 1:
            cluster.save(tmp_path / "saved")
        if step == 3:
            cluster.load(tmp_path / "saved")
    assert_same(outputs[4], outputs[2])
    assert cluster.table("items").step == 3

    stepped = make_bags(cluster, fused=False)
    train(stepped, [0])
    cluster.load(tmp_path / "saved")
    rb.optim.SparseOptimizer(stepped).step()
    assert_same(
        everything(cluster, tmp_path)["items"]["weights"],
        contents(tmp_path / "saved")["items"]["weights"],
    )


def test_a_row_that_training_made_overflow_is_saved_and_loaded(cluster, tmp_path):
    rb.Embedding(cluster, "t", 1, optimizer=rb.optim.SGD(lr=1e10), init=rb.init.Constant(0))
    cluster.table("t").apply_gradients([1, 2], torch.tensor([[1e30], [1.0]]))
    cluster.save(tmp_path)
    cluster.table("t").delete([1, 2])
    cluster.load(tmp_path)
    cluster.table("t").reset_optimizer(rb.optim.Adagrad())
    assert cluster.table("t").read([1, 2]).flatten().tolist() == [-torch.inf, -1e10]
