"""Today's code loads an old release's checkpoints whole, and trains on to its numbers."""

import pytest
import torch

from tests.compat.releases import TODAY
from tests.compat.saved import manifest, tensors
from tests.compat.timeline import BASE, END, INCREMENT

pytestmark = pytest.mark.compat

UNADMITTED, STORED, DELETED = range(3)  # The flags of docs/checkpoints.md.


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
