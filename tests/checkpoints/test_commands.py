"""`rowbank save`, `load` and `export`."""

import sys

import pytest
import torch

from tests.checkpoints.support import ROWS, assert_same, contents, everything, make_bags, train
from tests.operations.support import clean_environment, run


@pytest.fixture
def rowbank(roomy, tmp_path):
    def rowbank(*arguments, **options):
        environment = clean_environment(ROWBANK_SHARDS=",".join(roomy[:2]))
        command = (sys.executable, "-m", "rowbank", *arguments)
        return run(*command, env=environment, cwd=tmp_path, **options)

    return rowbank


@pytest.mark.programs
def test_saving_and_loading_from_a_shell(rowbank, cluster, connect, roomy, namespace, tmp_path):
    bags = make_bags(cluster)
    train(bags, range(3))
    cluster.save(tmp_path / "base")
    train(bags, [3])
    rowbank("save", "later", "--base=base", f"--namespace={namespace}")
    rowbank("load", "later", f"--namespace={namespace}-copy", f"--shards={roomy[3]}")
    copy = connect(roomy[3:], namespace=f"{namespace}-copy")
    assert_same(everything(copy, tmp_path), everything(cluster, tmp_path))
    train(bags, [4])  # The save fenced nobody.


@pytest.mark.programs
def test_an_export_fills_in_a_bounded_table(rowbank, cluster, namespace, tmp_path):
    train(make_bags(cluster), range(2))
    items, users = cluster.table("items"), cluster.table("users")
    assert 0 < len(items) < ROWS
    rowbank("export", "served", f"--namespace={namespace}")
    found = contents(tmp_path / "served")
    assert found["items"].keys() == {"ids", "weights", "counters"}
    assert torch.equal(found["items"]["ids"], torch.arange(ROWS))
    assert torch.equal(found["items"]["weights"], items.read(range(ROWS)))
    assert_same((found["users"]["ids"], found["users"]["weights"]), next(users.scan()))
    rowbank("load", "served", f"--namespace={namespace}", "--dtype=fp16")
    config = cluster.table("items").config
    assert (config.frozen, config.dtype) == (True, torch.float16)
