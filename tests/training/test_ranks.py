"""Real ranks under torchrun. One launch runs many scenarios, which are in rank.py and jobs.py."""

import os
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import torch

import rowbank as rb
from tests.training.jobs import RUNS, train
from tests.training.pushes import commit_on_first_shard_only, counter, push, value, values
from tests.training.rank import CHECKS

REPEATED = ["fused", "stepped", "uneven-clipped"]
IN_COMMON = [*RUNS, *(check.__name__ for check in CHECKS)]
both_worlds = pytest.mark.parametrize("world", [2, 3])


class Launch:
    def __init__(self, directory, addresses, world, names):
        self.directory, self.world, self.prefix = directory, world, uuid.uuid4().hex
        cluster = rb.connect(addresses, f"{self.prefix}-restart")
        commit_on_first_shard_only(cluster, counter(cluster))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [
            *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={world}"),
            *("--master-addr=127.0.0.1", f"--master-port={port}", "-m", "tests.training.rank"),
            *(directory, ",".join(addresses), self.prefix, *names),
        ]
        log, env = directory / "log", os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        with open(log, "w") as out:
            root = Path(__file__).parents[2]
            process = subprocess.Popen(command, cwd=root, env=env, stdout=out, stderr=out)
        try:
            assert process.wait(240) == 0, log.read_text()
        finally:
            process.terminate()  # Unlike a kill, this lets torchrun end its ranks.
            process.wait()

    def results(self, name, ranks=None):
        found = [torch.load(self.directory / f"{name}.{r}") for r in range(ranks or self.world)]
        failures = [result for result in found if isinstance(result, str)]
        assert not failures, "\n".join(failures)
        return found


@pytest.fixture(scope="module")
def launch(tmp_path_factory, roomy):
    launches = {}
    scenarios = {
        (2, False): [*IN_COMMON, "long_evaluation", "leaving_early", "pause"],
        (3, False): [*IN_COMMON, "death"],
        (3, True): REPEATED,
    }

    def launch(world, again=False):
        key = (world, again)
        if key not in launches:
            launches[key] = None
            directory = tmp_path_factory.mktemp("ranks")
            launches[key] = Launch(directory, roomy[:2], world, scenarios[key])
        assert launches[key], "torchrun failed in an earlier test"
        return launches[key]

    return launch


@pytest.mark.parametrize("name", RUNS)
@both_worlds
def test_ranks_equal_one_process(launch, cluster, world, name):
    expected = train(RUNS[name], cluster, world)
    assert expected["step"] > 1
    if name.startswith("overflow"):
        assert (expected["step"], expected["scale"]) == (2, 32)
    for result in launch(world).results(name):
        torch.testing.assert_close(result, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", REPEATED)
def test_two_runs_agree_bit_for_bit(launch, name):
    first, second = launch(3).results(name), launch(3, again=True).results(name)
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.mark.parametrize("name", [name for name in RUNS if RUNS[name].prefetch])
@both_worlds
def test_prefetching_changes_no_bit(launch, world, name):
    plain = launch(world).results(name.removesuffix("-prefetched"))
    torch.testing.assert_close(launch(world).results(name), plain, atol=0, rtol=0)


@pytest.mark.parametrize("name", [check.__name__ for check in CHECKS])
@both_worlds
def test_every_rank_passes(launch, world, name):
    assert launch(world).results(name) == [None] * world


@pytest.mark.parametrize("name", ["long_evaluation", "leaving_early", "pause"])
def test_silent_ranks(launch, name):
    assert launch(2).results(name) == [None, None]


def test_a_restart_drops_the_step_that_a_dead_rank_never_staged(launch, connect, roomy):
    assert launch(3).results("death", ranks=2) == [None, None]
    cluster = connect(roomy[:2], namespace=f"{launch(3).prefix}-death")
    before = [shard["staged_bytes"] for shard in cluster.stats()["shards"]]
    push(counter(cluster))
    assert value(cluster) == 2
    assert all(s["staged_bytes"] < old for s, old in zip(cluster.stats()["shards"], before))


@both_worlds
def test_a_restart_completes_a_half_committed_step(launch, connect, roomy, world):
    cluster = connect(roomy[:2], namespace=f"{launch(world).prefix}-half_commit")
    assert values(cluster) == {1, 2}
    rows = counter(cluster)
    assert value(cluster) == 2
    push(rows)
    assert (value(cluster), cluster.table("counter").step) == (3, 3)
