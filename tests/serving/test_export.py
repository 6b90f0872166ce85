"""Exports, and loading them and increments."""

import pytest
import torch

import rowbank as rb
from tests.checkpoints.support import (
    DIM,
    ROWS,
    assert_same,
    contents,
    everything,
    make_bags,
    manifest,
    train,
)

USERS = (torch.arange(ROWS) - 20) * 2**56


def served(cluster):
    items, users = cluster.table("items"), cluster.table("users")
    return items.read(torch.arange(ROWS)), users.read(USERS), users.contains(USERS)


def rows_in(path):
    return sum(part["rows"] for table in manifest(path)["tables"] for part in table["parts"])


@pytest.mark.parametrize(
    ("dtype", "width", "tolerance"),
    [(None, 24, 0), (torch.float16, 12, 1e-3), ("int8", 14, 5e-3), ("int4", 7, 0.08)],
)
def test_a_chain_of_exports_loads_as_frozen_tables(
    connect, elsewhere, cramped, tmp_path, dtype, width, tolerance
):
    source, target = connect(cramped[:2]), elsewhere(cramped[1:])
    bags = make_bags(source, users={"expire_after_steps": 6}, items={"admit_after": 2})
    train(bags, range(8))
    source.export(tmp_path / "0", dtype=dtype)
    weights = contents(tmp_path / "0")["items"]["weights"]
    assert weights.shape[0] == ROWS and weights[0].nbytes == width
    for step in range(3):
        target.load(tmp_path / str(step))
        torch.testing.assert_close(served(target), served(source), rtol=0, atol=tolerance)
        train(bags, [8 + step])
        for name in ("items", "users"):
            source.table(name).delete(next(source.table(name).scan())[0][:2])
        source.export(tmp_path / str(step + 1), base=tmp_path / str(step))
        assert rows_in(tmp_path / str(step + 1)) <= 28
    assert target.table("users").config.frozen and target.table("users").step == 10
    fresh = elsewhere(cramped[:1])
    fresh.load(tmp_path / "2")
    assert_same(served(fresh), served(target))


def test_an_export_of_some_tables_can_start_a_training_run(cluster, elsewhere, roomy, tmp_path):
    train(make_bags(cluster), range(3))
    cluster.export(tmp_path, tables=["users"])
    other = elsewhere(roomy[:1])
    bags = make_bags(other)
    with pytest.raises(rb.InvalidInput, match="no optimizer state.*weights_only=True"):
        other.load(tmp_path)
    other.load(tmp_path, weights_only=True)
    assert_same(served(other)[1:], served(cluster)[1:])
    train(bags, [3])
    assert (other.table("users").step, other.table("items").step) == (4, 1)


def test_loading_converts_between_row_types(cluster, elsewhere, roomy, tmp_path):
    train(make_bags(cluster), range(3))
    cluster.save(tmp_path)
    named, opened = elsewhere(roomy[:1]), elsewhere(roomy[:1])
    named.load(tmp_path, dtype="bf16")
    bags = make_bags(opened, users={"dtype": torch.bfloat16})
    opened.load(tmp_path)
    for target in (named, opened):
        assert_same(served(target)[1], served(cluster)[1].bfloat16().float())
    train(bags, [3])
    cluster.table("users").write([1], torch.full((1, DIM), 1e6))
    cluster.save(tmp_path)
    with pytest.raises(rb.InvalidInput, match="id 1 of table 'users'"):
        named.load(tmp_path, dtype="fp16")
    assert named.table("users").config.dtype == torch.bfloat16


def test_only_the_increment_is_sent_to_a_cluster_that_holds_its_base(
    connect, elsewhere, roomy, tmp_path
):
    source, target = connect(roomy[:2]), elsewhere(roomy[1:])
    bags = make_bags(source)
    source.table("users").write(torch.arange(20_000), torch.randn(20_000, DIM))
    source.save(tmp_path / "0")

    def sent_to_load(step):
        train(bags, [step])
        source.table("users").delete([step])
        source.save(tmp_path / str(step), base=tmp_path / str(step - 1), extra={"step": step})
        before = target.stats()["client"]["bytes_sent"]
        assert target.load(tmp_path / str(step)) == rb.read_extra(tmp_path / str(step))
        sent = target.stats()["client"]["bytes_sent"] - before
        assert_same(everything(target, tmp_path), everything(source, tmp_path))
        return sent

    assert sent_to_load(1) > 1e6 > 30_000 > max(sent_to_load(2), sent_to_load(3))
    target.table("users").write([5000], torch.ones(1, DIM))  # It must be put back.
    assert sent_to_load(4) < 30_000
    target.table("users").write(torch.arange(15_000), torch.ones(15_000, DIM))
    assert sent_to_load(5) > 1e6
    assert rb.read_extra(tmp_path / "0") is None


def test_bad_input(cluster, tmp_path):
    make_bags(cluster)
    cluster.save(tmp_path / "checkpoint")
    for options, kind, message in [
        ({"dtype": "int2"}, rb.InvalidInput, "dtype must be"),
        ({"tables": "users"}, rb.InvalidInput, "list of names"),
        ({"tables": ["user"]}, rb.TableNotFound, "no table 'user'"),
        ({"base": tmp_path / "checkpoint"}, rb.CheckpointError, "cannot be the base"),
    ]:
        with pytest.raises(kind, match=message):
            cluster.export(tmp_path / "export", **options)
    with pytest.raises(rb.CheckpointError, match="no checkpoint at"):
        rb.read_extra(tmp_path / "export")
