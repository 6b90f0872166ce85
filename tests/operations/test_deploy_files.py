"""The files under deploy/, checked by the programs that read them. Run by `make test-deploy`."""

import json
import shutil

import pytest
import yaml

from rowbank_proto.network import SERVICE
from tests.operations.deploy_files import compose, final_stage, image_environment, stateful_set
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


@pytest.mark.parametrize("version", ["1.27", "1.34"])
def test_the_kubernetes_manifests_are_valid(version):
    files = sorted((ROOT / "deploy/kubernetes").glob("*.yaml"))
    done = run("kubernetes-validate", "--strict", "-k", version, *files)
    assert (done.stdout + done.stderr).count("passed for resource") == len(files) == 2


def test_the_kubernetes_service_is_headless_and_selects_the_shards():
    service = yaml.safe_load((ROOT / "deploy/kubernetes/service.yaml").read_text())
    spec = stateful_set()["spec"]
    ports = {
        p["name"]: p["containerPort"] for p in spec["template"]["spec"]["containers"][0]["ports"]
    }

    assert (service["spec"]["clusterIP"], service["metadata"]["name"]) == (
        "None",
        spec["serviceName"],
    )
    assert service["spec"]["selector"] == spec["template"]["metadata"]["labels"]
    # A headless service cannot map one port to another.
    assert all(port["port"] == ports[port["targetPort"]] for port in service["spec"]["ports"])
    assert image_environment()["ROWBANK_LISTEN"].endswith(f":{ports['grpc']}")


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
