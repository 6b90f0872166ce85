"""A pod's command and a real Prometheus, run as plain processes (`make test-deploy`)."""

import contextlib
import json
import os
import subprocess
import sys
import urllib.parse

import pytest
import yaml

import rowbank as rb
from tests.operations.deploy_files import PROMETHEUS, image_environment, stateful_set
from tests.operations.support import (
    Scrape,
    clean_environment,
    dashboard_targets,
    eventually,
    fetch,
    free_address,
    probe,
    train,
)

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(900)]


def test_training_on_a_shard_of_the_stateful_set(connect, tmp_path):
    spec, addresses = stateful_set()["spec"], {}
    (container,) = spec["template"]["spec"]["containers"]

    def address(port):
        """Each of the pod's ports has one on loopback."""
        while int(port) not in addresses:
            if (free := free_address()) not in addresses.values():
                addresses[int(port)] = free
        return addresses[int(port)]

    def outside(value):
        if value.startswith("0.0.0.0:"):
            return address(value.rpartition(":")[2])
        return f"{tmp_path}{value}" if value.startswith("/") else value

    variables = image_environment() | {
        e["name"]: e.get("value", "node-1") for e in container["env"]
    }
    environment = {name: outside(value) for name, value in variables.items()}
    environment["ROWBANK_STREAM_PORT"] = address(variables["ROWBANK_STREAM_PORT"]).rpartition(":")[
        2
    ]
    environment["PATH"] = os.path.dirname(sys.executable)
    mounts = {m["name"]: tmp_path / m["mountPath"].lstrip("/") for m in container["volumeMounts"]}
    for folder in mounts.values():
        folder.mkdir(parents=True)
    (mounts["secrets"] / "token").write_text("hush")
    ports, log = (
        {p["name"]: address(p["containerPort"]) for p in container["ports"]},
        tmp_path / "log",
    )

    with (
        log.open("wb") as output,
        subprocess.Popen(
            container["command"], env=environment, stdout=output, stderr=output
        ) as pod,
    ):
        try:
            eventually(lambda: pod.poll() is not None or "serving on" in log.read_text())
            assert pod.poll() is None, log.read_text()
            for kind in ("startup", "readiness", "liveness"):
                assert probe(address(container[f"{kind}Probe"]["grpc"]["port"]))
            with pytest.raises(rb.AccessDenied, match="missing"):
                connect([ports["grpc"]])
            train(connect([ports["grpc"]], token="hush"))
            assert Scrape(ports["metrics"])("rowbank_table_rows") == 100
            pod.terminate()
            assert pod.wait(120) == 0
        finally:
            pod.kill()
    assert list(mounts[spec["volumeClaimTemplates"][0]["metadata"]["name"]].rglob("points/*"))
    assert json.loads(log.read_text().splitlines()[-1])["message"] == "stopped"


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
