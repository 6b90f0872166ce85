"""Accelerate, with its own checkpoints and with the recipe that uses `cluster.save`."""

import pytest

from tests.models.test_programs import TORCHRUN, run
from tests.public.accelerate_job import stop_and_resume

pytestmark = pytest.mark.models


@pytest.mark.parametrize("apart", [False, True], ids=["save_state", "cluster.save"])
def test_one_process_stops_and_resumes(fresh, tmp_path, apart):
    stop_and_resume(fresh, tmp_path / "saved", apart)


def test_two_ranks_stop_and_resume(cramped, namespace, tmp_path):
    job = ("-m", "tests.public.accelerate_job", tmp_path, namespace)
    output = run(*TORCHRUN, *job, shards=cramped[:2])
    assert "rank 0 agrees" in output and "rank 1 agrees" in output
