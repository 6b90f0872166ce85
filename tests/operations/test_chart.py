"""What the Helm chart renders (`make test-deploy`). test_deployments.py runs its pods."""

import itertools
import re

import pytest
import typer
import yaml

from rowbank_server.process.command import app
from tests.operations.deploy_files import CHART, GUARDED_PAIRS, Release, helm, image_environment
from tests.operations.support import ROOT, run

pytestmark = pytest.mark.deploy
PAIRS = {"standbys": {"enabled": True}, "etcd": {"endpoints": ["e1:2379", "e2:2379"]}}
GPUS = {
    "shards": 3,
    "gpu": {"enabled": True},
    "hotMemory": 40_000_000_000,
    "warmMemory": "4Gi",
    "tokens": {"secret": ""},
    "tls": {"secret": "tls", "requireClientCertificates": True},
    "env": {"ROWBANK_THREADS": 4, "ROWBANK_LOG_FORMAT": "plain"},
    "storage": {"className": "local-ssd"},
    "imagePullSecrets": [{"name": "registry"}],
    "nodeSelector": {"pool": "gpus"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
    "disruptionBudget": False,
    "updateStrategy": "OnDelete",
}
CASES = {
    "default": ({}, "1.27"),
    "gpus": (GPUS, "1.34"),
    "pairs": (PAIRS, "1.31"),
    "guarded pairs": (GUARDED_PAIRS, "1.34"),
}


@pytest.mark.parametrize(("values", "version"), CASES.values(), ids=CASES)
def test_it_passes_lint_and_renders_valid_objects_and_real_flags(values, version, tmp_path):
    linted = helm("lint", "--strict", f"--kube-version={version}", CHART, values=values)
    assert "0 chart(s) failed" in linted.stdout

    release, file = Release(values, version=version), tmp_path / "all.yaml"
    file.write_text(yaml.safe_dump_all(release.objects))
    done = run("kubernetes-validate", "--strict", "-k", version, file)
    assert (done.stdout + done.stderr).count("passed for resource") == len(release.objects)

    known = {f"ROWBANK_{flag.name.upper()}" for flag in typer.main.get_command(app).params}
    known |= {"SHARD", "ROWBANK_TLS_CLIENT_CERT", "ROWBANK_TLS_CLIENT_KEY"}
    for pod in release.pods().values():
        assert pod.variables.keys() <= known and len(pod.variables) == len(pod.container["env"])


def test_the_service_is_headless_and_names_servers_that_are_not_ready():
    release = Release(PAIRS)
    (service,) = (found["spec"] for found in release.all("Service"))
    assert service["clusterIP"] == "None" and service["publishNotReadyAddresses"]
    assert {own["spec"]["podManagementPolicy"] for own in release.all("StatefulSet")} == {
        "Parallel"
    }
    for pod in release.pods().values():
        ports = {port["name"]: port["containerPort"] for port in pod.container["ports"]}
        assert pod.matches({"matchLabels": service["selector"]})
        # A headless service cannot map one port to another.
        assert all(port["port"] == ports[port["targetPort"]] for port in service["ports"])
        assert image_environment()["ROWBANK_LISTEN"].endswith(f":{ports['grpc']}")


def test_each_shard_keeps_its_volume_and_address_when_it_gains_a_standby():
    lone, paired = Release({}), Release(PAIRS)
    claims = [f"{pod.claim['metadata']['name']}-{name}" for name, pod in lone.pods().items()]
    assert claims == ["data-rowbank-0", "data-rowbank-1"]  # As before there was a chart.
    assert lone.shards == "rowbank-0.rowbank.ml.svc:7400,rowbank-1.rowbank.ml.svc:7400"
    assert re.sub(r"\+[^,]*", "", paired.shards) == lone.shards

    (before,), (after, _) = lone.all("StatefulSet"), paired.all("StatefulSet")
    del before["spec"]["template"], after["spec"]["template"]
    assert before == after  # Kubernetes would refuse a change to most other fields.


def test_more_shards_restart_no_server():
    few, more = Release(PAIRS).pods(), Release(PAIRS | {"shards": 11}).pods()
    assert len(more) == 22 and all(more[name].spec == pod.spec for name, pod in few.items())


def test_the_servers_of_a_pair_know_each_other_stay_apart_and_share_a_budget():
    release = Release(PAIRS | {"shards": 3}, name="ranker")
    pods = {pod.address: pod for pod in release.pods().values()}
    pairs = [[pods[own] for own in shard.split("+")] for shard in release.shards.split(",")]
    budgets = [budget["spec"] for budget in release.all("PodDisruptionBudget")]
    assert len(pairs) == 3

    for index, (pair, budget) in enumerate(zip(pairs, budgets, strict=True)):
        assert [pod for pod in pods.values() if pod.matches(budget["selector"])] == pair
        assert budget["minAvailable"] == 1
        for pod, peer in itertools.permutations(pair):
            assert pod.variables["ROWBANK_PAIR"] == f"ml.ranker-{index}"
            assert pod.variables["ROWBANK_PEER"] == peer.address
            assert pod.variables["ROWBANK_ARBITER"] == "etcd://e1:2379,e2:2379"
            rules = pod.spec["affinity"]["podAntiAffinity"]
            (rule,) = rules["requiredDuringSchedulingIgnoredDuringExecution"]
            labels = {key: pod.labels[key] for key in rule["matchLabelKeys"]}
            selector = {"matchLabels": rule["labelSelector"]["matchLabels"] | labels}
            assert [other for other in pods.values() if other.matches(selector)] == [peer]
            assert rule["topologyKey"] == "kubernetes.io/hostname"

    for owner in release.all("StatefulSet"):
        assert sum(pod.matches(owner["spec"]["selector"]) for pod in pods.values()) == 3


def test_lone_shards_share_one_budget():
    release = Release({})
    (budget,) = (found["spec"] for found in release.all("PodDisruptionBudget"))
    assert budget["maxUnavailable"] == 1
    assert [pod.matches(budget["selector"]) for pod in release.pods().values()] == [True, True]


def test_a_paired_server_is_not_restarted_for_being_out_of_sync():
    for pod in Release(PAIRS).pods().values():
        probes = [pod.container[f"{kind}Probe"] for kind in ("startup", "liveness", "readiness")]
        assert ["grpc" in probe for probe in probes] == [False, False, True]


def test_gpus_and_other_settings_reach_the_pod():
    release = Release(GPUS)
    pod = release.pods()["rowbank-2"]
    assert pod.container["resources"]["limits"] == {"memory": "8Gi", "nvidia.com/gpu": 1}
    wanted = {"DEVICE": "cuda", "HOT_MEMORY": "40000000000", "THREADS": "4", "LOG_FORMAT": "plain"}
    assert {name: pod.variables[f"ROWBANK_{name}"] for name in wanted} == wanted
    assert "ROWBANK_TOKEN_FILE" not in pod.variables and "ROWBANK_TOKEN" not in release.notes
    for key in ("imagePullSecrets", "nodeSelector", "tolerations"):
        assert pod.spec[key] == GPUS[key]
    assert pod.claim["spec"]["storageClassName"] == "local-ssd"
    assert not release.all("PodDisruptionBudget")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"shards": 0}, "shards"),
        ({"standby": {"enabled": True}}, "standby"),
        ({"tokens": {"secret": ""}}, "a shard needs tokens.secret"),
        (GPUS | {"tokens": {"secret": "", "readKey": "read"}}, "readKey needs tokens.secret"),
        ({"tls": {"requireClientCertificates": True}}, "needs tls.secret"),
        ({"standbys": {"enabled": True}}, "need etcd.endpoints"),
        (PAIRS | {"etcd": {"endpoints": ["http://e1:2379"]}}, "endpoints"),
        (PAIRS | {"durability": "snapshot"}, "cannot be snapshot"),
        (PAIRS | {"etcd": PAIRS["etcd"] | {"user": "me"}}, "go together"),
        (PAIRS | {"etcd": PAIRS["etcd"] | {"clientCertificate": True}}, "needs etcd.tlsSecret"),
        (PAIRS, "need Kubernetes 1.31"),
    ],
)
def test_values_that_cannot_work_are_refused(values, message):
    assert (
        message in helm("template", CHART, "--kube-version=1.30", values=values, exit_code=1).stderr
    )


def test_the_manual_names_only_values_that_exist():
    section = (ROOT / "docs/deployment.md").read_text().split("## Kubernetes")[1].split("\n## ")[0]
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    names = re.findall(r"`(\w+)\.(\w+)[`=]", section)
    assert len(names) > 4 and [name for name in names if name[1] not in values[name[0]]] == []
