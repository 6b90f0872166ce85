"""An installed wheel, run as Compose, Kubernetes and a new user would (`make test-deploy`)."""

import contextlib
import json
import re
import subprocess
import sys
import urllib.parse

import pytest
import torch
import yaml

import rowbank as rb
from rowbank_server.rpc.access import Access
from tests.operations.containers import Containers, compose, stateful_set
from tests.operations.image import copy_build_context, image_health_check, install
from tests.operations.support import (
    ROOT,
    Scrape,
    clean_environment,
    dashboard_targets,
    eventually,
    fetch,
    free_address,
    probe,
    run,
    train,
)

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(900)]
PROMETHEUS = ROOT / "deploy/monitoring/prometheus.yaml"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return copy_build_context(tmp_path_factory.mktemp("install") / "source")


@pytest.fixture(scope="module")
def programs(source):
    run(sys.executable, "-m", "build", "--wheel", "--outdir", source.parent / "dist", source)
    (wheel,) = (source.parent / "dist").iterdir()
    return install(wheel, source.parent / "wheel")


@pytest.fixture
def containers(tmp_path, programs, source):
    with contextlib.closing(Containers(tmp_path, programs, source.parent / "cache")) as containers:
        yield containers


def auc(output):
    return float(re.search(r"held-out AUC (\d\.\d+)", output)[1])


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_demo_runs_outside_the_checkout(origin, source, programs, tmp_path):
    if origin == "git":
        git = ("git", "-C", source, "-c", "user.name=Test", "-c", "user.email=test@example.invalid")
        for command in ("init", "add .", "commit --no-gpg-sign --message=Test"):
            run(*git, *command.split())
        programs = install(f"git+{source.as_uri()}", tmp_path / "venv")
    environment = {"PATH": str(programs), "XDG_CACHE_HOME": str(source.parent / "cache")}
    done = run(programs / "rowbank", "demo", "--epochs=1", env=environment, cwd=tmp_path)
    assert auc(done.stdout) > 0.75


@pytest.mark.parametrize("token", [None, "hush"])
def test_training_on_the_shards_of_the_compose_file(containers, connect, token):
    variables = {"ROWBANK_TOKEN": token, "ROWBANK_HOT_MEMORY": "8m"} if token else {}
    shards = compose("--profile=demo", **variables)["services"]
    demo = shards.pop("demo")

    def is_healthy(name):
        kind, *check = shards[name]["healthcheck"]["test"]
        assert kind == "CMD" and check == image_health_check()
        return containers.run(name, check, shards[name]["environment"]).returncode == 0

    def up():
        for name, shard in shards.items():
            assert not is_healthy(name)
            # On loopback the shard would not mind, so ask what it would say in a container.
            insecure = shard["environment"]["ROWBANK_INSECURE"] == "true"
            Access(token).check_exposure("0.0.0.0", insecure)
            containers.start(name, shard["command"], shard["environment"])
        for name in shards:
            containers.wait_until_serving(name)
            assert is_healthy(name)

    up()
    addresses = [containers.address(name, s["ports"][0]["target"]) for name, s in shards.items()]
    cluster, ids = connect(addresses, token=token), torch.arange(100)
    module = train(cluster, steps=0)
    initial = module(ids).detach()
    module(ids).sum().backward()
    for name in shards:
        containers.stop(name)
        assert list(containers.path(name, shards[name]["volumes"][0]["target"]).rglob("points/*"))
    up()
    module(ids).sum().backward()
    assert torch.equal(cluster.table("items").read(ids), initial - 1 - 1)
    assert all(shard["hot_rows"] for shard in cluster.stats()["shards"])

    if token:
        with pytest.raises(rb.AccessDenied, match="missing"):
            connect(addresses)
        done = containers.run("demo", [*demo["command"], "--epochs=1"], demo["environment"])
        assert done.returncode == 0 and auc(done.stdout) > 0.75, done.stderr
        assert "rowbank-demo" in cluster.namespaces()
    else:
        (job,) = yaml.safe_load(PROMETHEUS.read_text())["scrape_configs"]
        targets = [containers.translate("", name) for name in job["static_configs"][0]["targets"]]
        assert sum(Scrape(target)("rowbank_table_rows") for target in targets) == 100


def test_training_on_a_shard_of_the_stateful_set(containers, connect):
    spec = stateful_set()["spec"]
    (container,) = spec["template"]["spec"]["containers"]
    variables = {entry["name"]: entry.get("value", "node-1") for entry in container["env"]}
    mounts = {m["name"]: containers.path("pod", m["mountPath"]) for m in container["volumeMounts"]}
    mounts["secrets"].mkdir(parents=True)
    (mounts["secrets"] / "token").write_text("hush")
    ports = {p["name"]: containers.address("pod", p["containerPort"]) for p in container["ports"]}

    containers.start("pod", container["command"], variables)
    containers.wait_until_serving("pod")
    for kind in ("startup", "readiness", "liveness"):
        assert probe(containers.address("pod", container[f"{kind}Probe"]["grpc"]["port"]))
    with pytest.raises(rb.AccessDenied, match="missing"):
        connect([ports["grpc"]])
    train(connect([ports["grpc"]], token="hush"))

    assert Scrape(ports["metrics"])("rowbank_table_rows") == 100
    containers.stop("pod")
    assert list(mounts[spec["volumeClaimTemplates"][0]["metadata"]["name"]].rglob("points/*"))
    assert json.loads(containers.log("pod").splitlines()[-1])["message"] == "stopped"


def test_prometheus_answers_every_query_of_the_dashboard(watched, tmp_path):
    config = yaml.safe_load(PROMETHEUS.read_text())
    config["global"]["scrape_interval"] = "1s"
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [watched.metrics]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    address = free_address()

    def query(expression):
        text = urllib.parse.quote(expression.replace("$__rate_interval", "1m"), safe="")
        return json.loads(fetch(f"http://{address}/api/v1/query?query={text}"))["data"]["result"]

    def has_scraped_twice():
        assert process.poll() is None
        with contextlib.suppress(OSError):
            return query("rate(rowbank_requested_rows_total[1m])")

    command = ["prometheus", "--config.file=config.yaml", f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=tmp_path, env=clean_environment()) as process:
        try:
            eventually(has_scraped_twice)
            assert [t["expr"] for t in dashboard_targets() if not query(t["expr"])] == []
        finally:
            process.kill()


def test_the_profiles_for_serving_and_scaling(containers, connect, namespace):
    variables = {"MIRROR_NAMESPACE": namespace, "MIRROR_EVERY": "200ms"}
    services, names = (
        compose("--profile=serving", "--profile=scale", **variables)["services"],
        ("shard-0", "shard-1"),
    )
    for name, service in services.items():
        containers.start(name, service["command"], service["environment"])
    cluster = connect([containers.address(name, 7400) for name in names], timeout=280)
    train(cluster, steps=3)
    serving, ids = connect(containers.address("serving", 7400), read_only=True), torch.arange(100)

    eventually(lambda: serving.stats()["tables"].get("items", {}).get("step") == 3)
    assert torch.equal(serving.table("items").read(ids), cluster.table("items").read(ids))
    for step, to in enumerate(["shard-0:7400,shard-1:7400,shard-2:7400", "shard-0:7400"], 4):
        done = containers.run(
            "host", ["rowbank", "reshard", "--shards=shard-0:7400,shard-1:7400", f"--to={to}"], {}
        )
        assert "the cluster is now" in done.stdout, done.stderr
        train(cluster, steps=1)
        eventually(lambda step=step: serving.table("items").step == step)
    assert torch.equal(serving.table("items").read(ids), cluster.table("items").read(ids))
