"""deploy/compose.pairs.yaml on a real Docker engine (`make test-containers`)."""

import os
import shutil
import subprocess
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rowbank as rb
from tests.operations.deploy_files import PAIRS_COMPOSE, build_image, compose
from tests.operations.support import clean_environment, eventually, run

pytestmark = [pytest.mark.containers, pytest.mark.timeout(3600)]
PROJECT = f"rowbank-test-{uuid.uuid4().hex[:8]}"
SHARDS = "127.0.0.1:7430+127.0.0.1:7431,127.0.0.1:7432+127.0.0.1:7433"
SERVERS = {"127.0.0.1:7430": "one-a", "127.0.0.1:7431": "one-b"}  # Of the first pair.
ROWS = 5000


def can_have(image):
    commands = (["docker", "image", "inspect", image], ["docker", "pull", image])
    return any(subprocess.run(own, capture_output=True).returncode == 0 for own in commands)


def build_etcd(folder, tag):
    """From the static programs that deploy/install-tools.sh installs."""
    for program in ("etcd", "etcdctl"):
        shutil.copy(shutil.which(program), folder)
    (folder / "Dockerfile").write_text("FROM scratch\nCOPY etcd etcdctl /usr/local/bin/\n")
    run("docker", "build", f"--tag={tag}", folder)


@pytest.fixture
def docker_compose(tmp_path):
    """Runs Compose on a project that is up, with a token."""
    given = os.environ.get("ETCD_IMAGE")
    variables = {"ETCD_IMAGE": given or f"{PROJECT}-etcd", "ROWBANK_TOKEN": "hush"}
    services = compose(command=PAIRS_COMPOSE, **variables)["services"]
    tags = [f"{PROJECT}-{name}" for name, service in services.items() if "build" in service]

    def docker_compose(*arguments):
        command = [*PAIRS_COMPOSE, "--project-name", PROJECT, *arguments]
        environment = clean_environment(**variables)
        return subprocess.check_output(command, env=environment, text=True, timeout=1800).strip()

    build_image(tags)
    try:
        if not (given and can_have(given)):
            variables["ETCD_IMAGE"] = f"{PROJECT}-etcd"
            build_etcd(tmp_path, variables["ETCD_IMAGE"])
            tags.append(variables["ETCD_IMAGE"])
        docker_compose("up", "--no-build", "--detach", "--wait")
        yield docker_compose
    finally:
        print(docker_compose("logs", "--tail=40"))
        docker_compose("down", "--volumes")
        run("docker", "rmi", "--no-prune", *tags)


class Job:
    """Each step depends on the rows, so one that is lost or repeated shows in the end."""

    def __init__(self, cluster):
        options = {"optimizer": rb.optim.Adagrad(lr=0.1), "sharding": rb.sharding.RowWise()}
        self._module, self._cluster = rb.Embedding(cluster, "items", 8, **options), cluster
        self._random, self.steps = torch.Generator().manual_seed(0), 0

    def step(self):
        ids = torch.randint(ROWS, [256], generator=self._random)
        (self._module(ids) - torch.randn(256, 8, generator=self._random)).square().sum().backward()
        self.steps += 1

    def rows(self):
        return self._cluster.table("items").read(torch.arange(ROWS))


def test_a_primary_is_lost_with_its_volume_and_then_so_is_its_successor(docker_compose, elsewhere):
    with pytest.raises(rb.AccessDenied):
        elsewhere(SHARDS)
    job, done = Job(elsewhere(SHARDS, token="hush", timeout=120)), threading.Event()
    watcher, lost = elsewhere(SHARDS, token="hush", timeout=120), []

    def first_pair():
        return watcher.stats()["shards"][0]

    def keep_training():
        while not done.wait(0.05):  # The rests leave the processor to the servers that start.
            job.step()

    def let_it_train():
        wanted = job.steps + 20
        eventually(lambda: training.done() or job.steps >= wanted)
        assert not training.done(), training.exception()

    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(keep_training)
        try:
            for _ in range(2):  # After the second, only the first one's replacement has the rows.
                let_it_train()
                lost.append(victim := SERVERS[first_pair()["primary"]])
                run("docker", "rm", "--force", docker_compose("ps", "--quiet", victim))
                run("docker", "volume", "rm", f"{PROJECT}_{victim}")
                let_it_train()
                alone = first_pair()
                assert SERVERS[alone["primary"]] != victim and not alone["pair_in_sync"]
                docker_compose("up", "--no-build", "--detach", "--wait")
                assert first_pair()["pair_in_sync"]
        finally:
            done.set()
        training.result()
    assert sorted(lost) == ["one-a", "one-b"]

    undisturbed = Job(elsewhere(SHARDS, token="hush"))
    for _ in range(job.steps):
        undisturbed.step()
    assert torch.equal(job.rows(), undisturbed.rows())
    assert all(shard["hot_rows"] for shard in watcher.stats()["shards"])
