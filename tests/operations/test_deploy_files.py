"""The files under deploy/, checked by the programs that read them. Run by `make test-deploy`."""

import json
import re
import shutil

import pytest
import yaml

from rowbank_proto.network import SERVICE
from tests.operations.deploy_files import (
    ALERTS,
    COMPOSE,
    PAIRS_COMPOSE,
    compose,
    final_stage,
    image_environment,
)
from tests.operations.support import DASHBOARD, ROOT, run

pytestmark = pytest.mark.deploy
SHARDS = ["shard-0", "shard-1"]


def test_the_dockerfile_passes_hadolint():
    assert run("hadolint", "--failure-threshold=style", ROOT / "deploy/Dockerfile").stdout == ""


def test_the_image_is_not_root_and_has_a_compiler_and_writable_caches():
    stage, variables = final_stage(), image_environment()
    text = (ROOT / "deploy/Dockerfile").read_text()

    assert text.count("FROM ${BASE_IMAGE}") == 2 and "--from=build" in stage["COPY"]
    assert stage["USER"] == "10001:10001" and "--uid 10001" in stage["RUN"]
    assert " gcc " in stage["RUN"] and f"-o rowbank -g rowbank {stage['VOLUME']}" in stage["RUN"]
    for name in ("HOME", "XDG_CACHE_HOME", "TRITON_CACHE_DIR", "ROWBANK_DATA_DIR"):
        assert variables[name].startswith(stage["VOLUME"])
    assert "ROWBANK_INSECURE" not in variables
    assert variables["LD_LIBRARY_PATH"] == "/usr/local/nvidia/lib64"  # Where GKE puts the driver.


def test_compose_starts_two_durable_cpu_shards():
    services, image_check = compose()["services"], final_stage()["HEALTHCHECK"]
    assert sorted(services) == SHARDS
    for name, service in services.items():
        (volume,) = service["volumes"]
        assert (volume["type"], volume["source"]) == ("volume", name)
        assert volume["target"] == final_stage()["VOLUME"]
        assert service["environment"]["ROWBANK_DEVICE"] == "cpu"
        assert (service["restart"], service["stop_grace_period"]) == ("unless-stopped", "5m0s")
        assert "ulimits" not in service  # An engine refuses a limit above its own.
        assert service["healthcheck"]["test"][1:] == json.loads(image_check.partition("CMD")[2])
        assert (ROOT / service["build"]["dockerfile"]).is_file()


def test_every_profile_publishes_on_loopback_only():
    services = compose("--profile=*")["services"]
    ports = [port for service in services.values() for port in service.get("ports", [])]

    assert sorted(services) == [
        "demo",
        "grafana",
        "mirror",
        "prometheus",
        "serving",
        *SHARDS,
        "shard-2",
    ]
    published = ["3000", "7400", "7401", "7402", "7420", "7500", "7501", "7502", "7520", "9090"]
    assert sorted(port["published"] for port in ports) == published
    for name in [*SHARDS, "serving", "shard-2"]:
        streams, own = services[name]["ports"][1], services[name]["environment"]
        assert streams["published"] == str(streams["target"]) == own["ROWBANK_STREAM_PORT"]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}


def test_the_gpu_file_gives_each_shard_its_own():
    services = compose("--file", ROOT / "deploy/compose.gpu.yaml", SHARD_1_GPU="3")["services"]
    for name, gpu in zip(SHARDS, "03"):
        (device,) = services[name]["deploy"]["resources"]["reservations"]["devices"]
        assert device == {"driver": "nvidia", "device_ids": [gpu], "capabilities": ["gpu"]}
        assert services[name]["environment"]["ROWBANK_DEVICE"] == "cuda"


def test_grafana_is_given_the_dashboard_and_prometheus():
    services = compose("--profile=monitoring")["services"]
    mounts = {v["target"]: ROOT / v["source"] for v in services["grafana"]["volumes"]}
    sources, dashboards = (f"/etc/grafana/provisioning/{n}" for n in ("datasources", "dashboards"))
    (source,) = yaml.safe_load((mounts[sources] / "prometheus.yaml").read_text())["datasources"]
    (provider,) = yaml.safe_load((mounts[dashboards] / "provider.yaml").read_text())["providers"]

    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"
    assert mounts[provider["options"]["path"]] == DASHBOARD.parent
    home = services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert home == f"{dashboards}/{DASHBOARD.name}"


def test_the_pairs_know_each_other_and_only_they_reach_etcd():
    project = compose("--profile=*", command=PAIRS_COMPOSE)
    services, lone = project["services"], compose()["services"]["shard-0"]
    servers = {name: service for name, service in services.items() if "build" in service}
    assert sorted(servers) == ["one-a", "one-b", "two-a", "two-b"]
    for name, service in servers.items():
        own, (volume,) = service["environment"], service["volumes"]
        peer = servers[own["ROWBANK_PEER"].removesuffix(":7400")]["environment"]
        assert peer is not own and peer["ROWBANK_PEER"] == f"{name}:7400"
        assert peer["ROWBANK_PAIR"] == own["ROWBANK_PAIR"] == name[:3]
        assert (volume["source"], volume["target"]) == (name, final_stage()["VOLUME"])
        streams = service["ports"][1]
        assert streams["published"] == str(streams["target"]) == own["ROWBANK_STREAM_PORT"]
        for key in lone.keys() - {"environment", "networks", "ports", "volumes"}:
            assert service[key] == lone[key]

    (network,) = services["etcd"]["networks"]
    assert "ports" not in services["etcd"] and project["networks"][network]["internal"]
    assert {name for name in services if network in services[name]["networks"]} == {
        "etcd",
        *servers,
    }
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}


@pytest.mark.parametrize("command", [COMPOSE, PAIRS_COMPOSE], ids=["lone", "pairs"])
def test_prometheus_is_given_every_server_and_the_alerts(command):
    services = compose("--profile=monitoring", command=command)["services"]
    mounts = {v["target"]: ROOT / v["source"] for v in services["prometheus"]["volumes"]}
    config = mounts["/etc/prometheus/prometheus.yml"]
    settings = yaml.safe_load(config.read_text())
    (rules,), (job,) = settings["rule_files"], settings["scrape_configs"]

    assert mounts[f"/etc/prometheus/{rules}"] == ALERTS
    servers = [f"{name}:9400" for name in sorted(services) if "build" in services[name]]
    assert job["static_configs"] == [{"targets": servers}]
    assert "1 rule files found" in run("promtool", "check", "config", config).stdout


def test_each_alert_fires_when_it_should_and_not_before():
    cases = ROOT / "tests/operations/alert_cases.yaml"
    (group,) = yaml.safe_load(ALERTS.read_text())["groups"]
    checked = run("promtool", "check", "rules", ALERTS).stdout
    assert f"SUCCESS: {len(group['rules'])} rules found" in checked
    assert "SUCCESS" in run("promtool", "test", "rules", cases).stdout
    fired = set(re.findall(r'ALERTS{alertname="(\w+)"', cases.read_text()))
    assert fired == {rule["alert"] for rule in group["rules"]}


def test_grpcurl_needs_no_proto_files(servers):
    (server,) = servers(token="hush")

    def grpcurl(*options, call):
        return run("grpcurl", "-plaintext", *options, server.address, *call.split()).stdout

    assert SERVICE in grpcurl(call="list").split()
    assert "rpc Lookup" in grpcurl(call=f"describe {SERVICE}")
    assert json.loads(grpcurl(call="grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    options = ("-H", "authorization: Bearer hush", "-d", '{"protocol": 2}')
    assert json.loads(grpcurl(*options, call=f"{SERVICE}/Hello"))["durability"] == "log"


def test_installing_the_tools_says_when_micromamba_is_missing(tmp_path):
    for program in ("bash", "mkdir"):
        (tmp_path / program).symlink_to(shutil.which(program))
    script = ROOT / "deploy/install-tools.sh"
    done = run(script, tmp_path / "tools", env={"PATH": str(tmp_path)}, exit_code=1)
    assert "micromamba is not on PATH" in done.stderr
