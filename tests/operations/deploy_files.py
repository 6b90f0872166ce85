"""Reading the files under deploy/."""

import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import yaml

from tests.operations.support import ROOT, run

COMPOSE = ("docker-compose", "--file", ROOT / "deploy/compose.yaml")
PAIRS_COMPOSE = ("docker-compose", "--file", ROOT / "deploy/compose.pairs.yaml")
PROMETHEUS = ROOT / "deploy/monitoring/prometheus.yaml"
ALERTS = ROOT / "deploy/monitoring/alerts.yaml"
CHART = ROOT / "deploy/helm"
GUARDED_PAIRS = {
    "shards": 1,
    "hotMemory": "64Mi",
    "standbys": {"enabled": True},
    "tokens": {"readKey": "read"},
    "tls": {"secret": "tls", "serverName": "shard", "requireClientCertificates": True},
    "etcd": {
        "endpoints": ["etcd:2379"],
        "tlsSecret": "etcd-tls",
        "clientCertificate": True,
        "user": "rowbank",
        "passwordSecret": "etcd-user",
    },
}


def compose(*options, command=COMPOSE, **variables):
    """The project as Compose understands it."""
    environment = {"PATH": os.environ["PATH"], "ETCD_IMAGE": "etcd:3", **variables}
    done = run(*command, *options, "config", "--format=json", env=environment)
    assert not done.stderr
    return json.loads(done.stdout)


def build_image(tags):
    """With those of Compose's build arguments that the environment has."""
    settings = filter(os.environ.get, compose()["services"]["shard-0"]["build"]["args"])
    options = [f"--tag={tag}" for tag in tags] + [f"--build-arg={name}" for name in settings]
    subprocess.run(
        ["docker", "build", "--file=deploy/Dockerfile", *options, "."], cwd=ROOT, check=True
    )


def helm(*arguments, values, exit_code=0):
    with tempfile.TemporaryDirectory() as home:
        (file := Path(home, "values.json")).write_text(json.dumps(values))
        environment = {"PATH": os.environ["PATH"], "HOME": home}
        return run("helm", *arguments, "--values", file, env=environment, exit_code=exit_code)


class Release:
    """What the chart renders. `notes` is what Helm prints after installing it."""

    def __init__(self, values, name="rowbank", version="1.34"):
        with tempfile.TemporaryDirectory() as folder:
            # `helm template` leaves the notes out, so a copy of the chart has them in a manifest.
            chart = shutil.copytree(CHART, Path(folder, "chart"))
            notes = '{{ include (print .Template.BasePath "/NOTES.txt") . | toJson }}'
            (chart / "templates/notes.yaml").write_text(f"kind: Notes\ntext: {notes}\n")
            options = ("--namespace=ml", f"--kube-version={version}")
            text = helm("template", name, chart, *options, values=values).stdout
        self.objects = list(filter(None, yaml.safe_load_all(text)))
        (notes,) = self.all("Notes")
        self.objects.remove(notes)
        self.notes = notes["text"]
        (self.shards,) = re.findall(r"ROWBANK_SHARDS=(\S+)", self.notes)

    def all(self, kind):
        return [found for found in self.objects if found["kind"] == kind]

    def pods(self):
        """By name, as the controller of the StatefulSets would make them."""
        pods = (
            Pod(owner, index)
            for owner in self.all("StatefulSet")
            for index in range(owner["spec"]["replicas"])
        )
        return {pod.name: pod for pod in pods}


class Pod:
    def __init__(self, owner, index):
        spec, self.name = owner["spec"], f"{owner['metadata']['name']}-{index}"
        self.address = f"{self.name}.{spec['serviceName']}.ml.svc:7400"
        self.spec, (self.claim,) = spec["template"]["spec"], spec["volumeClaimTemplates"]
        (self.container,) = self.spec["containers"]
        self.labels = spec["template"]["metadata"]["labels"] | {
            "apps.kubernetes.io/pod-index": str(index),
            "statefulset.kubernetes.io/pod-name": self.name,
        }
        fields = {f"metadata.labels['{key}']": value for key, value in self.labels.items()}
        fields["spec.nodeName"] = f"node-of-{self.name}"
        self.variables = own = {}
        for entry in self.container["env"]:  # $(NAME) stands for an earlier variable.
            if "value" in entry:
                own[entry["name"]] = re.sub(r"\$\((\w+)\)", lambda m: own[m[1]], entry["value"])
            else:
                own[entry["name"]] = fields[entry["valueFrom"]["fieldRef"]["fieldPath"]]

    def matches(self, selector):
        expressions = selector.get("matchExpressions", [])
        assert all(own["operator"] == "In" for own in expressions)
        is_listed = all(self.labels.get(own["key"]) in own["values"] for own in expressions)
        return is_listed and selector.get("matchLabels", {}).items() <= self.labels.items()


def final_stage():
    """The arguments of each instruction of the Dockerfile's last stage."""
    text = re.sub(r"^#.*\n|\\\n", "", (ROOT / "deploy/Dockerfile").read_text(), flags=re.M)
    stage = re.split(r"^FROM .*\n", text, flags=re.M)[-1]
    return dict(line.split(None, 1) for line in stage.splitlines() if line)


def image_environment():
    return dict(word.split("=", 1) for word in shlex.split(final_stage()["ENV"]))
