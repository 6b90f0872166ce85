"""FSDP2 on two ranks, against one plain process."""

import pytest
import torch

import rowbank as rb
from tests.checkpoints.fsdp_job import MAX_NORM, OPTIMIZERS, Run
from tests.checkpoints.support import assert_same
from tests.models.plain import close
from tests.models.test_programs import TORCHRUN, run


@pytest.mark.programs
def test_a_sharded_job_resumes_on_any_number_of_ranks(cluster, roomy, namespace, tmp_path):
    def job(phase):
        arguments = ("-m", "tests.checkpoints.fsdp_job", tmp_path, f"{namespace}-job", phase)
        run(*TORCHRUN, *arguments, shards=roomy[:2])
        results = [torch.load(tmp_path / f"{phase}-{rank}.pt") for rank in range(2)]
        assert_same(*results)
        return results[0]

    expected = {}
    for kind in OPTIMIZERS:
        plain = Run(cluster, kind)
        plain.train(range(3))
        cluster.save(tmp_path / f"one-{kind}", extra=plain.state())
        expected[kind] = plain.result(range(3, 6))
        assert expected[kind][0].min() > MAX_NORM  # Every step was clipped.

    first, second = job("first"), job("second")
    for kind in OPTIMIZERS:
        close(first[kind], expected[kind])
        assert_same(second["two", kind], first[kind])
        close(second["one", kind], expected[kind])
        plain = Run(cluster, kind, seed=1)
        plain.load(tmp_path / f"two-{kind}")
        close(plain.result(range(3, 6)), expected[kind])

    # These two have DTensors in `extra`, which version 1 of the format allows.
    assert not (tmp_path / "refused" / "manifest.json").exists()
    with pytest.raises(rb.CheckpointError, match="only rank 0's part"):
        cluster.load(tmp_path / "parts")
    assert cluster.load(tmp_path / "parts", extra=False) is None
    assert_same(cluster.table("0").read(range(30)), first["nadam"][1])
    rb.load_dense_state_dict(plain.model[1], cluster.load(tmp_path / "replicated"), strict=False)
    assert plain.model[1].bias.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.programs
def test_an_optimizer_refuses_what_is_not_its_state():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(rb.InvalidInput, match="not the state_dict of an optimizer"):
        rb.load_dense_state_dict(optimizer, model.state_dict())
    with pytest.raises(
        rb.InvalidInput, match=r"groups of \[1\] parameters, and this Adam of \[2\]"
    ):
        rb.load_dense_state_dict(optimizer, rb.dense_state_dict(torch.optim.Adam([model.bias])))
