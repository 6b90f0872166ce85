"""A job that the latest release saved, with its dense optimizer, carries on exactly."""

import pytest
import torch

from tests.compat.processes import run
from tests.compat.releases import TODAY

pytestmark = pytest.mark.compat

JOB = """
import sys, torch, rowbank as rb
from torch import nn

mode, action = sys.argv[1:]
torch.manual_seed(action == "resume")
model = nn.ModuleDict(
    {"first": nn.Linear(4, 4), "ids": nn.Embedding(50, 4), "last": nn.Linear(4, 1)}
)
with rb.local_cluster(1) as cluster:
    rule = "follow" if mode == "follow" else rb.optim.Adam(0.05)
    model = rb.offload(model, cluster, rule)
    optimizer = torch.optim.Adagrad(model.parameters(), 0.1, initial_accumulator_value=0.5)

    def train(steps):
        for step in steps:
            ids = torch.arange(step, 50, 3)
            model.last(model.first(model.ids(ids)).tanh()).square().sum().backward()
            optimizer.step(), optimizer.zero_grad()

    if action == "start":
        train([0, 1, 0])
        extra = {"model": rb.dense_state_dict(model), "optimizer": rb.dense_state_dict(optimizer)}
        cluster.save("saved", extra=extra)
    else:
        extra = cluster.load("saved")
        rb.load_dense_state_dict(model, extra["model"])
        rb.load_dense_state_dict(optimizer, extra["optimizer"])
    train([1, 2, 0])
    torch.save({name: value.clone() for name, value in model.state_dict().items()}, action)
"""


@pytest.mark.parametrize("mode", ["rule", "follow"])
def test_it_ends_as_the_unbroken_run_did(mode, latest, tmp_path):
    run(latest, "-c", JOB, mode, "start", cwd=tmp_path)
    run(TODAY, "-c", JOB, mode, "resume", cwd=tmp_path)
    ends = (torch.load(tmp_path / action) for action in ("resume", "start"))
    torch.testing.assert_close(*ends, rtol=0, atol=0)
