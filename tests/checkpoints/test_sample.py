"""The stored sample of version 1 must load in every release."""

import torch

from tests.checkpoints.sample_maker import IDS, SAMPLE, begin, go_on, push
from tests.checkpoints.support import assert_same, everything, manifest


def test_the_sample_loads_and_trains_on(cluster, elsewhere, roomy, tmp_path):
    assert manifest(SAMPLE / "increment")["version"] == 1
    extra = cluster.load(SAMPLE / "increment")
    assert_same(extra, {"epoch": 3, "bias": torch.ones(2)})
    assert cluster.table("half").read([1, 3, 7])[:, 0].tolist() == [0.75, 1, 1]
    assert cluster.table("counted").contains([1, 2, 7]).tolist() == [False, True, False]
    unbroken = elsewhere(roomy[:2])
    begin(unbroken)
    go_on(unbroken)
    for own in (cluster, unbroken):
        push(own, IDS, 3.0)
    assert_same(everything(cluster, tmp_path), everything(unbroken, tmp_path))
