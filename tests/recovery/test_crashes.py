"""Servers killed at scheduled points end with the rows of an undisturbed run, bit for bit."""

import json
import subprocess
import sys

import pytest

from tests.recovery import workload
from tests.recovery.forked import quick_server
from tests.recovery.supervisor import crashing
from tests.recovery.workload import assert_same, contents, train
from tests.servers import addresses, start_all

# Counts start again with each process, and a retry of a logged change is not counted. So after
# the first fault, each "after-log:1" or "before-reply:1" falls on the next change of a round.
IN_THE_BACKGROUND = ["spill:20", "point:1", "replay:3", "point-unpublished:1", "point-published:1"]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    root = tmp_path_factory.mktemp("pair")
    pair = [quick_server(root / str(i), hot_memory="8KiB", log_size="48KiB") for i in range(2)]
    try:
        start_all(pair)
        yield pair
    finally:
        for server in pair:
            server.kill()


def check_one_trainer(pair, connect, namespace, faults, **options):
    calm = connect(addresses(pair), namespace=f"{namespace}-calm", **options)
    train(calm, range(30))
    with crashing(pair[0], faults):
        cluster = connect(addresses(pair), timeout=240, **options)
        train(cluster, range(30))
    assert_same(contents(cluster), contents(calm))
    assert cluster.table("adam").step == 30
    assert all(shard["cold_rows"] for shard in cluster.stats()["shards"])


@pytest.mark.programs
def test_one_trainer(pair, connect, namespace):
    around_the_log = ["before-log:20", *["after-log:1", "before-reply:1"] * 3, "before-log:2"]
    around_the_log += ["before-apply:2"]  # The commit has been answered by then.
    check_one_trainer(pair, connect, namespace, around_the_log + IN_THE_BACKGROUND)


def test_an_asynchronous_trainer_from_its_first_call(pair, connect, namespace):
    # The claim, a table's creation, its publication, and then a stage and a commit.
    faults = ["after-log:1", "before-reply:1", "after-log:1", "before-reply:9", "after-log:1"]
    check_one_trainer(pair, connect, namespace, faults, mode="async")


@pytest.mark.programs
def test_two_ranks(pair, connect, namespace, tmp_path):
    def run(namespace):
        for rank in ranks:
            print(json.dumps([namespace, 30]), file=rank.stdin, flush=True)
        assert [rank.stdout.readline() for rank in ranks] == ["done\n"] * 2

    arguments = [tmp_path / "store", ",".join(addresses(pair))]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ranks = [
        subprocess.Popen([sys.executable, workload.__file__, str(rank), *arguments], **pipes)
        for rank in range(2)
    ]
    try:
        run(f"{namespace}-calm")
        # A round is two stages and a commit, fused and then stepped.
        around_the_log = ["before-log:25", *["after-log:1", "before-reply:1"] * 3]
        with crashing(pair[1], around_the_log + IN_THE_BACKGROUND):
            run(namespace)
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
    cluster = connect(addresses(pair), read_only=True)
    calm = connect(addresses(pair), namespace=f"{namespace}-calm", read_only=True)
    assert_same(contents(cluster), contents(calm))
    assert cluster.table("sliced").step == 30
