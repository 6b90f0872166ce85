"""The chart's pods and a real Prometheus, run as plain processes (`make test-deploy`)."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import urllib.parse

import pytest
import torch
import yaml

import rowbank as rb
from tests.operations.deploy_files import (
    ALERTS,
    GUARDED_PAIRS,
    PROMETHEUS,
    Release,
    image_environment,
)
from tests.operations.support import (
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
from tests.pairs.support import Etcd
from tests.security.certificates import Authority

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(900)]


class LocalPod:
    """Its files are under `root`, and each of its ports has one on loopback."""

    def __init__(self, pod, root, secrets):
        self.pod, self._root, self._log = pod, root, root / "log"
        numbers = [port["containerPort"] for port in pod.container["ports"]]
        with contextlib.ExitStack() as held:
            free = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in numbers]
            self.ports = {n: f"127.0.0.1:{own.getsockname()[1]}" for n, own in zip(numbers, free)}
        self.mounts = {
            mount["name"]: root / mount["mountPath"].lstrip("/")
            for mount in pod.container["volumeMounts"]
        }
        for folder in self.mounts.values():
            folder.mkdir(parents=True)
        for volume in filter(lambda volume: "secret" in volume, pod.spec["volumes"]):
            for key, text in secrets[volume["secret"]["secretName"]].items():
                (self.mounts[volume["name"]] / key).write_text(text)

    @property
    def log(self):
        return self._log.read_text()

    @contextlib.contextmanager
    def running(self, places):
        """`places` gives what stands in for each address outside the pod."""

        def outside(value):
            if value.startswith("0.0.0.0:"):
                return self.ports[int(value.rpartition(":")[2])]
            return f"{self._root}{value}" if value.startswith("/") else places.get(value, value)

        variables = image_environment() | self.pod.variables
        self.environment = own = {name: outside(value) for name, value in variables.items()}
        own["ROWBANK_STREAM_PORT"] = self.ports[int(own["ROWBANK_STREAM_PORT"])].split(":")[1]
        own["PATH"] = os.path.dirname(sys.executable)
        own["XDG_CACHE_HOME"] = str(self._root.parents[1] / "pods-cache")  # They compile once.
        command = self.pod.container["command"]
        with (
            self._log.open("wb") as output,
            subprocess.Popen(command, env=own, stdout=output, stderr=output) as self.process,
        ):
            try:
                yield
            finally:
                self.process.kill()

    def wait_for(self, text):
        eventually(lambda: self.process.poll() is not None or text in self.log)
        assert self.process.poll() is None, self.log

    def passes(self, kind):
        settings = self.pod.container[f"{kind}Probe"]
        if "grpc" in settings:
            return probe(self.ports[settings["grpc"]["port"]]) == "serving\n"
        host, port = self.ports[settings["tcpSocket"]["port"]].split(":")
        with socket.socket() as client:
            return client.connect_ex((host, int(port))) == 0


@contextlib.contextmanager
def prometheus(folder, targets):
    """With the shipped settings and alerts. Gives a function that answers a query."""
    config, address = yaml.safe_load(PROMETHEUS.read_text()), free_address()
    config["global"]["scrape_interval"] = "1s"
    config["scrape_configs"][0]["static_configs"][0]["targets"] = targets
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    (folder / ALERTS.name).write_text(ALERTS.read_text())

    def query(expression):
        text = urllib.parse.quote(expression.replace("$__rate_interval", "1m"), safe="")
        return json.loads(fetch(f"http://{address}/api/v1/query?query={text}"))["data"]["result"]

    def has_scraped_twice():
        assert process.poll() is None
        with contextlib.suppress(OSError):
            return len(query("rate(rowbank_requested_rows_total[1m])")) == len(targets)

    command = ["prometheus", "--config.file=config.yaml", f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=folder, env=clean_environment()) as process:
        try:
            eventually(has_scraped_twice)
            yield query
        finally:
            process.kill()


@pytest.fixture
def guarded_etcd(tmp_path):
    """It needs a client certificate, and a user who may touch only the keys of one release."""
    authority = Authority(tmp_path, "etcd")
    (cert, key), client = authority.issue("server"), authority.issue("client")
    flags = (f"--cert-file={cert}", f"--key-file={key}", f"--trusted-ca-file={authority.path}")
    etcd = Etcd(tmp_path / "etcd", *flags, scheme="https")
    tls = (f"--cacert={authority.path}", f"--cert={client[0]}", f"--key={client[1]}")
    try:
        etcd.start(ca=authority.path, cert=client[0], key=client[1])
        for words in (
            "user add root:unused",
            "user grant-role root root",
            "user add rowbank:sesame",
            "role add pairs",
            "role grant-permission pairs --prefix readwrite /rowbank/pairs/ml.rowbank-",
            "user grant-role rowbank pairs",
            "auth enable",
        ):
            run("etcdctl", f"--endpoints=https://127.0.0.1:{etcd.port}", *tls, *words.split())
        yield (
            etcd.url,
            {"etcd-tls": tls_secret(authority, client), "etcd-user": {"password": "sesame"}},
        )
    finally:
        etcd.kill()


def tls_secret(authority, issued):
    files = zip(("ca.crt", "tls.crt", "tls.key"), (authority.path, *issued))
    return {key: path.read_text() for key, path in files}


def test_training_on_a_lone_shard_of_the_chart(connect, tmp_path):
    pod = LocalPod(Release({}).pods()["rowbank-0"], tmp_path / "a", {"rowbank": {"token": "hush"}})
    with pod.running({}):
        pod.wait_for("serving on")
        assert all(map(pod.passes, ("startup", "readiness", "liveness")))
        with pytest.raises(rb.AccessDenied, match="missing"):
            connect([pod.ports[7400]])
        train(connect([pod.ports[7400]], token="hush"))
        assert Scrape(pod.ports[9400])("rowbank_table_rows") == 100
        pod.process.terminate()
        assert pod.process.wait(120) == 0
    assert list(pod.mounts[pod.pod.claim["metadata"]["name"]].rglob("points/*"))
    assert json.loads(pod.log.splitlines()[-1])["message"] == "stopped"


def test_a_pair_of_the_chart_with_every_guard_fails_over_under_prometheus(
    guarded_etcd, connect, tmp_path
):
    (url, secrets), authority = guarded_etcd, Authority(tmp_path, "shards")
    secrets["rowbank"] = {"token": "hush", "read": "peek"}
    secrets["tls"] = tls_secret(authority, authority.issue("shard"))
    release = Release(GUARDED_PAIRS)
    pods = [LocalPod(pod, tmp_path / name, secrets) for name, pod in release.pods().items()]
    places = {own.pod.address: own.ports[7400] for own in pods} | {"etcd://etcd:2379": url}
    shards = "+".join(places[address] for address in release.shards.split("+"))
    tls = rb.TLS(authority.path, *authority.issue("trainer"))

    with contextlib.ExitStack() as stack:
        stack.enter_context(pods[0].running(places))
        pods[0].wait_for("listening on")  # It waits for its peer, and must not be restarted.
        assert pods[0].passes("startup") and pods[0].passes("liveness")
        assert "starting" in probe(pods[0].ports[7410], exit_code=1)
        stack.enter_context(pods[1].running(places))
        for pod in pods:
            pod.wait_for("serving on")
            assert pod.passes("readiness")
        query = stack.enter_context(prometheus(tmp_path, [pod.ports[9400] for pod in pods]))
        cluster = connect(shards, token="hush", tls=tls)
        module = train(cluster)
        rows = cluster.table("items").read(torch.arange(100))
        with pytest.raises(rb.AccessDenied):
            connect(shards, token="hush", tls=rb.TLS(authority.path))

        def values(part):
            (target,) = [t for t in dashboard_targets(with_pairs=True) if part in t["expr"]]
            return [float(found["value"][1]) for found in query(target["expr"])]

        eventually(lambda: len(query("rowbank_table_rows == 100")) == 2)
        assert values("rowbank_table_rows") == [100]  # The standby's do not count again.
        of_pairs = [t for t in dashboard_targets(with_pairs=True) if t not in dashboard_targets()]
        assert len(of_pairs) == 7 and all(query(target["expr"]) for target in of_pairs)
        assert values("rowbank_pair_in_sync") == [0]
        named = set(re.findall(r"\browbank_pair_\w+", ALERTS.read_text()))
        assert named and all(map(query, named))

        primary, standby = sorted(
            pods, key=lambda pod: -Scrape(pod.ports[9400])("rowbank_pair_primary")
        )
        status = run("rowbank", "status", "--shards", shards, env=standby.environment)
        assert "ml.rowbank-0" in status.stdout  # As `kubectl exec` would run it.
        primary.process.terminate()
        assert primary.process.wait(120) == 0
        module(torch.arange(100)).sum().backward()
        reader = connect(shards, token="peek", tls=tls, read_only=True)
        assert torch.equal(reader.table("items").read(torch.arange(100)), rows - 1)
        eventually(lambda: values("rowbank_pair_in_sync") == [1], 30)


def test_prometheus_answers_every_query_of_the_dashboard_for_a_lone_shard(watched, tmp_path):
    expressions = [target["expr"] for target in dashboard_targets(with_pairs=True)]
    of_pairs = [own for own in expressions if re.search(r"rowbank_\w+", own)[0].count("_pair_")]
    with prometheus(tmp_path, [watched.metrics]) as query:
        assert [own for own in expressions if not query(own)] == of_pairs
