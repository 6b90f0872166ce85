"""The steps of docs/deployment.md, on a real Docker engine (`make test-containers`).

The project has a name of its own, so no volume of yours is touched, but it needs the same ports.
"""

import re
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import yaml

import rowbank as rb
from tests.operations.deploy_files import COMPOSE, PROMETHEUS, build_image, compose
from tests.operations.support import clean_environment, eventually, run, train

pytestmark = [pytest.mark.containers, pytest.mark.timeout(3600)]
PROJECT = f"rowbank-test-{uuid.uuid4().hex[:8]}"
TWO = "127.0.0.1:7400,127.0.0.1:7401"
THREE = f"{TWO},127.0.0.1:7402"
IDS = torch.arange(100)


def docker_compose(*arguments, **variables):
    command = [*COMPOSE, "--project-name", PROJECT, *arguments]
    environment = clean_environment(**variables)
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)


def up(*services, options=(), **variables):
    docker_compose(*options, "up", "--no-build", "--detach", "--wait", *services, **variables)


def container_of(service):
    return docker_compose("--profile=*", "ps", "--all", "--quiet", service).stdout.strip()


def rows_of(cluster):
    return cluster.table("items").read(IDS)


def after(steps, rows):
    """The rows as `train` leaves them, with the same rounding."""
    for _ in range(steps):
        rows = rows - 1
    return rows


@pytest.fixture(scope="module")
def image():
    """Built once, and tagged as Compose would tag each service's."""
    services = compose("--profile=*")["services"]
    tags = [f"{PROJECT}-{name}" for name, service in services.items() if "build" in service]
    build_image(tags)
    try:
        yield
    finally:
        docker_compose("--profile=*", "down", "--volumes")
        run("docker", "rmi", "--no-prune", *tags)


@pytest.fixture(autouse=True)
def shards(image):
    """Two shards. Their volumes last from test to test, as do the kernels compiled there."""
    up()
    yield
    print(docker_compose("--profile=*", "logs", "--tail=40").stdout)


def test_a_killed_shard_only_pauses_training(connect):
    cluster, under_way, killed = connect(TWO, timeout=600), threading.Event(), threading.Event()
    module, steps = train(cluster, steps=0), 0
    initial = rows_of(cluster)

    def keep_training():
        nonlocal steps
        left = 20  # After the kill.
        while left:
            left -= killed.is_set()
            module(IDS).sum().backward()
            if (steps := steps + 1) == 20:
                under_way.set()

    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(keep_training)
        try:
            assert under_way.wait(600)
            run("docker", "kill", container_of("shard-1"))
            assert run("docker", "wait", container_of("shard-1")).stdout.strip() == "137"
        finally:
            killed.set()
        assert not training.done()
        up()
        training.result()
    assert torch.equal(rows_of(cluster), after(steps, initial))
    assert all(shard["hot_rows"] for shard in cluster.stats()["shards"])
    assert "replayed" in docker_compose("logs", "shard-1").stdout


def test_the_demo_profile(connect):
    docker_compose("--profile=demo", "up", "--no-build", "--detach")
    assert run("docker", "wait", container_of("demo")).stdout.strip() == "0"
    output = run("docker", "logs", container_of("demo")).stdout
    assert float(re.findall(r"held-out AUC (\d\.\d+)", output)[-1]) > 0.75
    assert "rowbank-demo" in connect(TWO).namespaces()


def test_the_serving_profile(connect, namespace):
    cluster = connect(TWO)
    module = train(cluster, steps=3)
    variables = {"MIRROR_NAMESPACE": namespace, "MIRROR_EVERY": "200ms"}
    up(options=["--profile=serving"], **variables)
    serving = connect("127.0.0.1:7420", read_only=True)
    for step in (3, 4):
        eventually(lambda step=step: serving.stats()["tables"].get("items", {}).get("step") == step)
        assert torch.equal(rows_of(serving), rows_of(cluster))
        module(IDS).sum().backward()
    docker_compose("--profile=serving", "stop", "mirror", "serving")


def test_a_reshard_up_and_down(connect):
    cluster = connect(TWO, timeout=280)
    module = train(cluster)
    initial = rows_of(cluster)
    up("shard-2")
    for known, wanted in [(TWO, THREE), ("127.0.0.1:7400", TWO)]:
        done = run(sys.executable, "-m", "rowbank", "reshard", "--shards", known, "--to", wanted)
        assert "the cluster is now" in done.stdout
        module(IDS).sum().backward()
        holding = [shard for shard in cluster.stats()["shards"] if shard["hot_rows"]]
        assert len(holding) == len(wanted.split(","))
    docker_compose("stop", "shard-2")
    module(IDS).sum().backward()
    assert torch.equal(rows_of(cluster), after(3, initial))


def test_down_keeps_the_rows_and_a_token_then_guards_them(connect):
    with connect(TWO) as cluster:
        train(cluster, steps=2)
        rows = rows_of(cluster)
    docker_compose("--profile=*", "down")
    assert not container_of("shard-0")
    up(ROWBANK_TOKEN="hush")
    with pytest.raises(rb.AccessDenied):
        connect(TWO)
    cluster = connect(TWO, token="hush")
    assert torch.equal(rows_of(cluster), rows)
    train(cluster)
    assert torch.equal(rows_of(cluster), after(1, rows))


def test_a_container_is_not_root_and_reaches_the_targets_of_prometheus():
    (job,) = yaml.safe_load(PROMETHEUS.read_text())["scrape_configs"]
    inside = ("docker", "exec", container_of("shard-0"))
    assert run(*inside, "id", "-u").stdout.strip() == "10001"
    for target in job["static_configs"][0]["targets"]:
        code = f"import urllib.request as r; print(r.urlopen('http://{target}/metrics').read())"
        assert "rowbank_" in run(*inside, "python", "-c", code).stdout
